//! Man pages and shell completions, for the package.

use std::path::Path;
use std::process::ExitCode;

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::tool::Outcome;
use super::{Cli, fence_agent};

/// Completions would offer hidden commands too.
fn public_commands() -> Command {
    let all = Cli::command();
    let public = all.get_subcommands().filter(|each| !each.is_hide_set());
    Command::new("iserd")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help("The config file is described in iserd.toml(5), and the manual is in /usr/share/doc/iserd.")
        .subcommand_required(true)
        .subcommands(public.cloned())
}

pub async fn write(folder: &Path) -> Outcome {
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut public_commands(), "iserd", folder)?;
    }
    clap_mangen::generate_to(public_commands(), folder)?;
    let agent = clap_mangen::Man::new(fence_agent::Options::command());
    agent.section("8").generate_to(folder)?;
    Ok(ExitCode::SUCCESS)
}
