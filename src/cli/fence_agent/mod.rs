//! The fence agent for Pacemaker, which is this program under the name [`NAME`].
//!
//! It does what fence_mpath does, through the daemon: every node registers a key of its own, one holds a
//! reservation that admits only registrants, and a node is fenced by preempting its key.

mod metadata;
mod options;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

pub use self::options::Options;
use self::options::{Operation, key_of};
use super::reservation::ask;
use super::tool::{self, Outcome, warn};
use crate::control::reservation::{Action, Report};
use crate::proto::scsi::reservation::{Key, Type};
use crate::text::escape;

pub const NAME: &str = "fence_iserd";
/// What `status` exits with if the node is fenced. So a mistake in the options must give 1, and not 2.
const OFF: u8 = 2;
/// The daemon serves only so many commands at once.
const EXPORTS_AT_ONCE: usize = 8;

pub fn is_invoked() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_name() == Some(NAME.as_ref())
}

/// One export.
#[derive(Clone, Copy)]
struct Disk<'a> {
    options: &'a Options,
    export: &'a str,
}

impl Disk<'_> {
    async fn ask(self, action: Action) -> Outcome<Report> {
        let report = ask(&self.options.socket, self.export, action).await?;
        if self.options.verbose > 0 {
            let _ = writeln!(
                io::stderr(),
                "{}",
                serde_json::to_string(&(action, &report))?
            );
        }
        for warning in report.warnings.iter().filter(|_| !self.options.quiet) {
            warn(format_args!("export {}: {warning}", escape(self.export)));
        }
        Ok(report)
    }

    /// Without a reservation, keys keep nobody out. Any node's will do.
    async fn ensure_reservation(self, report: Report) -> Outcome<Report> {
        if report.reservation.is_some() {
            return Ok(report);
        }
        let kind = Type::WriteExclusiveRegistrantsOnly;
        match self.ask(Action::Reserve { kind }).await {
            // Another node may have been quicker.
            Err(error) => {
                let report = self.ask(Action::Show).await?;
                report.reservation.map(|_| report).ok_or(error)
            }
            reserved => reserved,
        }
    }

    /// Fails unless this node is registered, and just the registered nodes may write.
    fn verify(self, report: &Report) -> Outcome<()> {
        let own = (report.registration.as_ref()).filter(|it| it.fenced.is_none());
        let problem = match (own, report.reservation) {
            (None, _) => "this node has been fenced meanwhile".into(),
            (_, None) => "its reservation has been released meanwhile; try again".into(),
            (_, Some(held)) if !held.kind.admits_registrants() => {
                format!("its reservation ({held}) admits only one node; release it")
            }
            _ => return Ok(()),
        };
        Err(format!("export {}: {problem}", escape(self.export)).into())
    }

    async fn unfence(self, key: Key) -> Outcome<()> {
        let report = self.ask(Action::Register { key }).await?;
        self.verify(&self.ensure_reservation(report).await?)
    }

    /// The reservation comes first, so that no write can follow the abort.
    async fn fence(self, key: Key) -> Outcome<()> {
        self.ensure_reservation(self.ask(Action::Show).await?)
            .await?;
        let no_abort = false;
        let report = self.ask(Action::Preempt { key, no_abort }).await?;
        if report.has_key(key) {
            let export = escape(self.export);
            return Err(format!("export {export}: the key {key} has come back; try again").into());
        }
        self.verify(&report)
    }
}

/// Every export is tried, so that a node is kept off as many disks as possible.
async fn on_each<'a, T, F: Future<Output = Outcome<T>>>(
    options: &'a Options,
    work: impl Fn(Disk<'a>) -> F,
) -> Outcome<Vec<T>> {
    let (mut results, mut errors) = (Vec::new(), Vec::new());
    for exports in options.exports()?.chunks(EXPORTS_AT_ONCE) {
        let disks = exports.iter().map(|export| work(Disk { options, export }));
        for result in join_all(disks).await {
            match result {
                Ok(value) => results.push(value),
                Err(error) => errors.push(error.to_string()),
            }
        }
    }
    errors.dedup();
    match errors.is_empty() {
        true => Ok(results),
        false => Err(errors.join("\n").into()),
    }
}

async fn run(options: &Options) -> Outcome {
    let show = || on_each(options, |disk| disk.ask(Action::Show));
    let (line, status) = match options.action {
        Operation::Metadata => (metadata::xml(), 0),
        Operation::ValidateAll => {
            options.exports()?;
            options.node().map(key_of).transpose()?;
            return Ok(ExitCode::SUCCESS);
        }
        // A fenced node passes, since Pacemaker may start its fence device before it unfences the node.
        Operation::Monitor => return show().await.map(|_| ExitCode::SUCCESS),
        Operation::Status => {
            let key = options.key()?;
            match show().await?.iter().any(|report| report.has_key(key)) {
                true => ("Status: ON".into(), 0),
                false => ("Status: OFF".into(), OFF),
            }
        }
        Operation::On => {
            let key = options.key()?;
            on_each(options, |disk| disk.unfence(key)).await?;
            ("Success: Powered ON".into(), 0)
        }
        Operation::Off => {
            let key = options.key()?;
            sleep(Duration::from_secs(options.delay.into())).await;
            on_each(options, |disk| disk.fence(key)).await?;
            ("Success: Powered OFF".into(), 0)
        }
    };
    writeln!(io::stdout(), "{line}")?;
    Ok(status.into())
}

pub fn main() -> ExitCode {
    match Options::read() {
        Ok(options) => tool::run(run(&options)),
        Err(error) => {
            let _ = error.print();
            u8::from(error.use_stderr()).into()
        }
    }
}
