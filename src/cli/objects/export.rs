//! `iserd export`.

use clap::{Args, Subcommand};
use serde_json::Value;

use super::settings::{ChapFlags, LimitFlags, Settings, parse_value};
use super::{AddFlags, list, remove};
use crate::cli::control::{DaemonFlags, WaitFlag};
use crate::cli::tool::Outcome;
use crate::config::ObjectName;

#[derive(Subcommand)]
pub enum Command {
    /// Export a remote LUN, as an [[export]] section would
    Add(Box<Add>),
    /// Flush and close an export, and disconnect its clients
    Remove {
        /// The export
        name: String,
        #[command(flatten)]
        flags: DaemonFlags,
    },
    /// Show the exports that commands have added, with their settings
    List(DaemonFlags),
}

#[derive(Args)]
pub struct Add {
    /// The name by which clients know it
    name: String,
    /// Its paths, best first, such as iser://HOST/IQN/LUN
    #[arg(required = true, value_name = "URL")]
    paths: Vec<String>,
    /// Make a block device of it, with the link /dev/iserd/NAME
    #[arg(long)]
    attach: bool,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// Accept only the disk with this identity
    #[arg(long)]
    identity: Option<String>,
    /// Give it an NBD socket of its own, which reaches no other export
    #[arg(id = "own_socket", long = "socket", value_name = "PATH")]
    socket: Option<String>,
    /// That socket's owner
    #[arg(long, value_name = "USER", requires = "own_socket")]
    socket_owner: Option<String>,
    /// That socket's group
    #[arg(long, value_name = "GROUP", requires = "own_socket")]
    socket_group: Option<String>,
    /// That socket's mode, such as 0660
    #[arg(long, value_name = "MODE", requires = "own_socket")]
    socket_mode: Option<String>,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    wait: WaitFlag,
    #[command(flatten)]
    flags: AddFlags,
    #[command(flatten)]
    chap: ChapFlags,
}

async fn add(add: Add) -> Outcome {
    let path = |text: &String| match text.trim_start().starts_with('{') {
        true => parse_value(text),
        false => Ok(text.as_str().into()),
    };
    let mut settings = Settings::default();
    let paths: Value = add.paths.iter().map(path).collect::<Outcome<_>>()?;
    settings.set("paths", Some(paths))?;
    settings.switch("attach", add.attach)?;
    settings.switch("read_only", add.read_only)?;
    settings.set("identity", add.identity)?;
    let socket = add.socket.as_deref();
    settings.set_path(
        "socket.path",
        socket.map(|it| it.trim_start_matches("unix:")),
    )?;
    settings.set("socket.owner", add.socket_owner)?;
    settings.set("socket.group", add.socket_group)?;
    settings.set("socket.mode", add.socket_mode)?;
    add.limits.add_to(&mut settings)?;
    add.chap.add_to(&mut settings)?;
    let name = ObjectName::Export { name: add.name };
    add.flags.add(name, settings, add.wait).await
}

pub async fn run(command: Command) -> Outcome {
    match command {
        Command::Add(arguments) => add(*arguments).await,
        Command::Remove { name, flags } => remove(ObjectName::Export { name }, flags).await,
        Command::List(flags) => list(flags, |name| name.target().is_none()).await,
    }
}
