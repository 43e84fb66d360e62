//! `iserd path`: taking paths out of use for maintenance, and bringing them back.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};

use super::control::DaemonFlags;
use super::table::TextTable;
use super::tool::{Outcome, warn};
use crate::config::parse_duration;
use crate::control::health::with_source;
use crate::control::paths::{ChangedPaths, PathRequest};
use crate::control::{Request, client};

#[derive(Subcommand)]
pub enum Command {
    /// Move I/O off some paths, and return once their portal can be switched off
    Disable {
        #[command(flatten)]
        paths: Paths,
        /// Do it even if an export is left with no usable path
        #[arg(long)]
        force: bool,
        /// Fail if the paths have not drained in this time; they stay disabled [default: 60s]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        wait: Option<Duration>,
    },
    /// Let disabled paths carry I/O again
    Enable {
        #[command(flatten)]
        paths: Paths,
        /// Fail if the paths are not usable in this time; they stay enabled
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        wait: Option<Duration>,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true).multiple(true)))]
pub struct Paths {
    /// A path as `iserd status` shows it, or a portal or host for all paths through it
    #[arg(group = "which", value_name = "ADDRESS", num_args = 1..=3)]
    address: Vec<String>,
    /// Only the paths of this export
    #[arg(long, group = "which", value_name = "NAME")]
    export: Option<String>,
    /// Only the paths that have this address of this host as their `source`
    #[arg(long, group = "which", value_name = "IP")]
    source: Option<String>,
    #[command(flatten)]
    flags: DaemonFlags,
}

fn table(changed: &ChangedPaths) -> TextTable {
    let mut table = TextTable::default();
    table.row(&["EXPORT", "STATE", "PATH"]);
    for path in &changed.paths {
        let address = with_source(&path.url, &path.source);
        table.row(&[&path.export, &path.state.to_string(), &address]);
    }
    table
}

pub async fn run(command: Command) -> Outcome {
    let (paths, force, wait, kind): (_, _, _, fn(_) -> _) = match command {
        Command::Disable { paths, force, wait } => (paths, force, wait, Request::DisablePaths),
        Command::Enable { paths, wait } => (paths, false, wait, Request::EnablePaths),
    };
    let request = kind(PathRequest {
        // `status` shows a path with a source as three words.
        address: (!paths.address.is_empty()).then(|| paths.address.join(" ")),
        export: paths.export,
        source: paths.source,
        force,
        wait_seconds: wait.map(|wait| wait.as_secs_f64()),
    });
    let changed: ChangedPaths = client::ask(&paths.flags.socket.path()?, &request).await?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    if paths.flags.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&changed)?)?;
    } else {
        changed.warnings.iter().for_each(warn);
        for line in table(&changed).lines() {
            writeln!(out, "{line}")?;
        }
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
