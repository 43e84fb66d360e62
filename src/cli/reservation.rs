//! `iserd reservation`: persistent reservations on an export.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::control::{DaemonFlags, SocketFlags};
use super::table::TextTable;
use super::tool::{Outcome, warn};
use crate::control::reservation::{self, Action, Report};
use crate::control::{Request, client};
use crate::proto::scsi::reservation::{Key, Type};
use crate::text::count;

#[derive(Args)]
pub struct Common {
    /// The export
    name: String,
    #[command(flatten)]
    flags: DaemonFlags,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the LUN's keys and reservation, and whether this host is fenced
    Show(Common),
    /// Register this host on every path, now and whenever one returns; this also unfences it
    Register {
        #[command(flatten)]
        common: Common,
        /// This host's key: up to 16 hexadecimal digits. Each host needs its own.
        key: Key,
    },
    /// Remove this host's key from the LUN, and forget it
    Unregister(Common),
    /// Reserve the LUN under this host's key
    Reserve {
        #[command(flatten)]
        common: Common,
        /// write-exclusive or exclusive-access, alone or with -registrants-only or -all-registrants; or its number
        #[arg(long = "type", value_name = "TYPE", default_value_t)]
        kind: Type,
    },
    /// End this host's reservation, and keep its key
    Release(Common),
    /// Fence another host: remove its key, abort its commands, and take over its reservation
    Preempt {
        #[command(flatten)]
        common: Common,
        /// That host's key
        key: Key,
        /// For a target that lacks PREEMPT AND ABORT. Writes that it has already accepted may still land.
        #[arg(long)]
        no_abort: bool,
    },
    /// Remove the reservation and the keys of all hosts
    Clear(Common),
}

pub async fn ask(socket: &SocketFlags, export: &str, action: Action) -> Outcome<Report> {
    let export = export.to_owned();
    let request = Request::Reservation(reservation::Request { export, action });
    Ok(client::ask(&socket.path()?, &request).await?)
}

fn describe(report: &Report) -> TextTable {
    let mut table = TextTable::default();
    let mut line = |label: &str, text: &str| table.note(&format!("{label:<13}{text}"));
    let own = report.registration.as_ref();
    line(
        "this host",
        &match own.map(|it| (it.key, &it.fenced)) {
            None => "has no key".into(),
            Some((key, None)) => format!("registered as {key}"),
            Some((_, Some(fenced))) => format!("fenced since {}: {}", fenced.since, fenced.reason),
        },
    );
    let reservation = report.reservation.map(|it| it.to_string());
    line("reservation", reservation.as_deref().unwrap_or("none"));
    for each in &report.keys {
        let registrations = count(each.registrations, "registration");
        line("key", &format!("{}, {registrations}", each.key));
    }
    line("generation", &report.generation.to_string());
    table
}

pub async fn run(command: Command) -> Outcome {
    let (common, action) = match command {
        Command::Show(common) => (common, Action::Show),
        Command::Register { common, key } => (common, Action::Register { key }),
        Command::Unregister(common) => (common, Action::Unregister),
        Command::Reserve { common, kind } => (common, Action::Reserve { kind }),
        Command::Release(common) => (common, Action::Release),
        Command::Preempt {
            common,
            key,
            no_abort,
        } => (common, Action::Preempt { key, no_abort }),
        Command::Clear(common) => (common, Action::Clear),
    };
    let report = ask(&common.flags.socket, &common.name, action).await?;
    report.warnings.iter().for_each(warn);
    let text = match common.flags.json {
        true => serde_json::to_string_pretty(&report)?,
        false => Vec::from_iter(describe(&report).lines()).join("\n"),
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}
