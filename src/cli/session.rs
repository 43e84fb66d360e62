//! `iserd session`: the sessions that initiators have with this daemon's targets.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Args, Subcommand};

use super::control::DaemonFlags;
use super::tool::Outcome;
use crate::control::sessions::{DropSessions, DroppedSession, DroppedSessions};
use crate::control::{Request, client};

#[derive(Subcommand)]
pub enum Command {
    /// End an initiator's sessions; it may log in again at once
    Drop(DropArguments),
}

#[derive(Args)]
pub struct DropArguments {
    /// The initiator's name or SRP port ID, as `iserd status` shows it
    initiator: String,
    /// Only its sessions with this target
    #[arg(long, value_name = "NAME")]
    target: Option<String>,
    /// Only those from this address; with a port, that is one session
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    from: Option<String>,
    /// Only those through this portal
    #[arg(long, value_name = "URL")]
    portal: Option<String>,
    #[command(flatten)]
    flags: DaemonFlags,
}

pub async fn run(Command::Drop(arguments): Command) -> Outcome {
    let request = Request::DropSessions(DropSessions {
        initiator: arguments.initiator,
        target: arguments.target,
        from: arguments.from,
        portal: arguments.portal,
    });
    let answer: DroppedSessions = client::ask(&arguments.flags.socket.path()?, &request).await?;
    let mut out = io::stdout().lock();
    if arguments.flags.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&answer)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    for DroppedSession {
        target,
        initiator,
        address,
        portal,
    } in answer.dropped
    {
        writeln!(
            out,
            "dropped {initiator} from {address} to {target} on {portal}"
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
