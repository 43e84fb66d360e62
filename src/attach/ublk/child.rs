//! The commands that wait for a device's own I/O. They run in a child process: a thread that waits so
//! cannot be killed, and would keep a dead daemon's queues and its state folder from the next one.

use std::io::{self, Read, Write};
use std::process::{self, ExitCode, Stdio};
use std::time::Duration;

use clap::Subcommand;
use rustix::process::{Signal, set_parent_process_death_signal};
use tracing::warn;

use crate::attach::THIS_PROGRAM;
use crate::blocking;
use crate::engine::ublk::{Command, Driver};
use crate::text::escape_bytes;

/// The hidden command that runs [`run_step`].
pub const COMMAND: &str = "ublk-step";
const DONE: &str = "done:";
/// If a daemon ends while it has every request of a queue, Linux 6.12 notices that only by this timer.
/// While a daemon runs, the timer does nothing.
const REQUEST_TIMER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Subcommand)]
pub enum ChildStep {
    Start { id: u32, server: u32 },
    Remove { id: u32 },
}

impl ChildStep {
    pub(in crate::attach) async fn run_in_child(self) -> io::Result<()> {
        let words = match self {
            Self::Start { id, server } => format!("{COMMAND} start {id} {server}"),
            Self::Remove { id } => format!("{COMMAND} remove {id}"),
        };
        let mut command = process::Command::new(THIS_PROGRAM);
        command.args(words.split(' '));
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let said = escape_bytes(blocking::run(move || output(command)).await?.trim_ascii());
        match said.strip_prefix(DONE).map(str::trim) {
            Some("") => {}
            Some(warnings) => warn!("{warnings}"),
            None if said.is_empty() => return Err(io::Error::other("a child process has died")),
            None => return Err(io::Error::other(said)),
        }
        Ok(())
    }
}

/// There is no exit status if whoever started the daemon had it ignore SIGCHLD.
fn output(mut command: process::Command) -> io::Result<Vec<u8>> {
    let (mut child, mut said) = (command.spawn()?, Vec::new());
    let read = (child.stdout.take()).map(|mut stdout| stdout.read_to_end(&mut said));
    let _ = child.wait();
    read.transpose().map(|_| said)
}

/// Returns warnings.
fn start(id: u32, server: u32) -> io::Result<Vec<String>> {
    // Linux 6.12 must not start a device whose server has ended: it would use commands that it has freed.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if std::os::unix::process::parent_id() != server {
        return Err(io::Error::other("the daemon has ended"));
    }
    let node = super::node(id);
    let started = Driver::open()?.command(id, Command::Start(server));
    started.map_err(|cause| io::Error::other(format!("cannot start {node}: {cause}")))?;
    let settings = [
        ("queue/io_timeout", REQUEST_TIMER.as_millis().to_string()),
        // The target orders requests for its own disks.
        ("queue/scheduler", "none".into()),
    ];
    let failure = |(attribute, value)| node.tune(attribute, value).err();
    Ok(settings.into_iter().filter_map(failure).collect())
}

/// The child process. It prints its error, or else [`DONE`] and its warnings.
pub fn run_step(step: ChildStep) -> ExitCode {
    let outcome = match step {
        ChildStep::Start { id, server } => start(id, server),
        ChildStep::Remove { id } => super::remove(id).map(|()| Vec::new()),
    };
    let (said, status) = match outcome {
        Ok(warnings) => (format!("{DONE} {}", warnings.join("; ")), ExitCode::SUCCESS),
        Err(cause) => (cause.to_string(), ExitCode::FAILURE),
    };
    let _ = writeln!(io::stdout(), "{said}");
    status
}
