//! `iserd target`.

use clap::{Args, Subcommand};

use super::settings::{ChapFlags, LimitFlags, Settings};
use super::{AddFlags, list, remove};
use crate::cli::control::{DaemonFlags, WaitFlag};
use crate::cli::tool::Outcome;
use crate::config::ObjectName;

#[derive(Subcommand)]
pub enum Command {
    /// Start a target, as a [[target]] section would. It has no LUN, and admits nobody yet
    Add(Box<Add>),
    /// End a target's sessions, and remove it with its LUNs. Their files and devices stay as they are
    Remove {
        /// The target
        name: String,
        #[command(flatten)]
        flags: DaemonFlags,
    },
    /// Let an initiator log in to a target
    Allow(Box<Allow>),
    /// Take back what `allow` gave, and end the sessions that are no longer admitted
    Deny {
        #[command(flatten)]
        entry: Entry,
        #[command(flatten)]
        flags: DaemonFlags,
    },
    /// Show the targets that commands have added and the initiators that they have allowed, with their settings
    List(DaemonFlags),
}

#[derive(Args)]
pub struct Add {
    /// Its name, such as iqn.2026-01.com.example:store
    name: String,
    /// A portal, such as iser://0.0.0.0. Repeat the flag for more
    #[arg(long, required = true, value_name = "URL")]
    listen: Vec<String>,
    /// A number that differs on each gateway of the target [default: 1]
    #[arg(long, value_name = "NUMBER")]
    portal_group: Option<u16>,
    #[command(flatten)]
    wait: WaitFlag,
    #[command(flatten)]
    flags: AddFlags,
    #[command(flatten)]
    chap: ChapFlags,
}

#[derive(Args)]
pub struct Entry {
    /// The target's name
    target: String,
    /// The initiator's name or SRP port ID, or '*' for anyone who has no entry of their own
    initiator: String,
}

impl From<Entry> for ObjectName {
    fn from(Entry { target, initiator }: Entry) -> Self {
        Self::Allow {
            target,
            name: initiator,
        }
    }
}

/// The number that the initiator sees, and the LUN's own.
fn parse_lun(text: &str) -> Result<(u16, u16), &'static str> {
    let (number, id) = text.split_once('=').unwrap_or((text, text));
    let parsed = number.trim().parse().ok().zip(id.trim().parse().ok());
    parsed.ok_or("write a LUN's number, or NUMBER=ID to show it under another")
}

#[derive(Args)]
pub struct Allow {
    #[command(flatten)]
    entry: Entry,
    /// The LUNs that it sees, with commas. 0=12 shows LUN 12 as 0 [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_lun)]
    luns: Vec<(u16, u16)>,
    /// The addresses or networks from which it may come, with commas [default: any]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    from: Vec<String>,
    /// Refuse its writes
    #[arg(long)]
    read_only: bool,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    flags: AddFlags,
    #[command(flatten)]
    chap: ChapFlags,
}

async fn add(add: Add) -> Outcome {
    let mut settings = Settings::default();
    settings.set("listen", Some(add.listen))?;
    settings.set("portal_group", add.portal_group)?;
    add.chap.add_to(&mut settings)?;
    let name = ObjectName::Target { name: add.name };
    add.flags.add(name, settings, add.wait).await
}

async fn allow(allow: Allow) -> Outcome {
    let mut settings = Settings::default();
    for (number, id) in allow.luns {
        settings.set(&format!("luns.{number}"), Some(id))?;
    }
    settings.set("from", Some(allow.from).filter(|from| !from.is_empty()))?;
    settings.switch("read_only", allow.read_only)?;
    allow.limits.add_to(&mut settings)?;
    allow.chap.add_to(&mut settings)?;
    (allow
        .flags
        .add(allow.entry.into(), settings, WaitFlag::default()))
    .await
}

pub async fn run(command: Command) -> Outcome {
    let is_listed =
        |name: &ObjectName| matches!(name, ObjectName::Target { .. } | ObjectName::Allow { .. });
    match command {
        Command::Add(arguments) => add(*arguments).await,
        Command::Remove { name, flags } => remove(ObjectName::Target { name }, flags).await,
        Command::Allow(arguments) => allow(*arguments).await,
        Command::Deny { entry, flags } => remove(entry.into(), flags).await,
        Command::List(flags) => list(flags, is_listed).await,
    }
}
