//! `iserd discover`: the targets and LUNs behind a portal, as a table, JSON or config.

mod explore;
mod print;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use serde::Serialize;

use super::tool::{LoginFlags, Outcome, warn};
use crate::config::{Chap, Portal, SessionOptions, TargetName};
use crate::initiator::discovery::FoundTarget;

#[derive(Args)]
pub struct Arguments {
    /// TRANSPORT://HOST[:PORT], or with /TARGET to look at that one alone, as SRP requires; or a line of `ibsrpdm -c`
    #[arg(value_parser = Portal::parse_with_target)]
    portal: (Portal, Option<TargetName>),
    /// Print JSON
    #[arg(long, conflicts_with = "toml")]
    json: bool,
    /// Print [[export]] sections for a config
    #[arg(long)]
    toml: bool,
    #[command(flatten)]
    login: LoginFlags,
    #[command(flatten)]
    discovery: DiscoveryFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Login for discovery, where it has a CHAP secret of its own")]
struct DiscoveryFlags {
    /// The CHAP user
    #[arg(long, value_name = "USER", requires = "discovery_secret_file")]
    discovery_user: Option<String>,
    /// A file with that user's secret
    #[arg(long, value_name = "FILE", requires = "discovery_user")]
    discovery_secret_file: Option<PathBuf>,
    /// For mutual CHAP, the portal's user
    #[arg(long, value_name = "USER", requires_all = ["discovery_user", "discovery_target_secret_file"])]
    discovery_target_user: Option<String>,
    /// A file with the portal's secret
    #[arg(long, value_name = "FILE", requires = "discovery_target_user")]
    discovery_target_secret_file: Option<PathBuf>,
}

impl DiscoveryFlags {
    fn chap(&self, login: &LoginFlags) -> Outcome<Option<Chap>> {
        let initiator = (&self.discovery_user, &self.discovery_secret_file);
        let target_file = &self.discovery_target_secret_file;
        login.chap(initiator, (&self.discovery_target_user, target_file))
    }
}

#[derive(Default, Serialize)]
struct Inventory {
    targets: Vec<TargetEntry>,
}

#[derive(Serialize)]
struct TargetEntry {
    name: String,
    portals: Vec<String>,
    luns: Vec<LunEntry>,
    /// Why its LUNs are unknown.
    error: Option<String>,
    /// The settings with which the login worked.
    #[serde(skip)]
    options: SessionOptions,
}

#[derive(Serialize)]
struct LunEntry {
    lun: u16,
    size: u64,
    block_size: u32,
    read_only: bool,
    identity: Option<String>,
    paths: Vec<String>,
    /// No other disk has its identity.
    #[serde(skip)]
    is_unique: bool,
}

pub async fn run(arguments: Arguments) -> Outcome {
    let options = arguments.login.session_options()?;
    let discovery_chap = arguments.discovery.chap(&arguments.login)?;
    let local = Arc::new(arguments.login.local(Duration::ZERO, 1)?);
    let (portal, named) = arguments.portal;
    let (found, misnamed) = match named.clone() {
        Some(name) => {
            let portals = vec![portal.clone()];
            (vec![FoundTarget { name, portals }], 0)
        }
        None => {
            let found =
                explore::targets_at(&local, &portal, &options, discovery_chap.as_ref()).await;
            let found = found.map_err(|cause| format!("{portal}: {cause}"))?;
            found.warnings.iter().for_each(warn);
            if let Some(note) = found.note_on_forwarding() {
                warn(format_args!("{portal}: {note}"));
            }
            (found.targets, found.misnamed.len())
        }
    };

    let mut listing = Inventory::default();
    for (target, warnings) in
        explore::describe_all(&local, portal.transport, &found, &options).await
    {
        match &target.error {
            Some(cause) if named.is_some() => return Err(cause.clone().into()),
            Some(cause) => warn(format_args!("skipped the LUNs of {cause}")),
            None => warnings.iter().for_each(warn),
        }
        listing.targets.push(target);
    }

    let out = &mut io::stdout().lock();
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&listing)?)?;
    } else if !arguments.toml {
        print::table(out, &listing)?;
    } else if listing.targets.iter().any(|target| !target.luns.is_empty()) {
        print::config(out, &listing, &arguments.login)?;
    } else if found.len() + misnamed > 0 {
        return Err(
            format!("{portal}: no target there has a disk that this initiator can use").into(),
        );
    } else {
        warn(format_args!(
            "{portal}: no target is open to this initiator"
        ));
    }
    Ok(ExitCode::SUCCESS)
}
