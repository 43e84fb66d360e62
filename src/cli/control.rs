//! Finding the daemon, asking it for a change, and reporting the outcome.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use futures_util::future::OptionFuture;
use serde::Serialize;

use super::status::NOT_HEALTHY;
use super::tool::{Outcome, warn};
use super::wait;
use crate::attach::claim;
use crate::config::{self, Config, parse_duration};
use crate::control::status::Status;
use crate::control::{Change, Done, Request, client};

#[derive(Args)]
pub struct SocketFlags {
    /// The daemon's config, which names its socket [default: /etc/iserd/iserd.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl SocketFlags {
    pub fn path(&self) -> Outcome<PathBuf> {
        let default = Path::new(super::DEFAULT_CONFIG);
        let file = self.config.as_deref();
        // If this user may not look for the default config, assume it exists: the daemon is then
        // the system's, and the default socket of this user would be the wrong one.
        match file.or(default.try_exists().unwrap_or(true).then_some(default)) {
            Some(file) => Ok(Config::load_control_socket(file)?),
            None => Ok(config::default_control_socket(&config::default_state_dir())),
        }
    }

    pub async fn change(self, change: Change) -> Outcome {
        let flags = DaemonFlags {
            json: false,
            socket: self,
        };
        flags.change(change, WaitFlag::default()).await
    }
}

#[derive(Args, Default)]
pub struct WaitFlag {
    /// Wait this long, such as 30s, until what has changed is usable; exit with 3 if it is not
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    wait: Option<Duration>,
}

#[derive(Args)]
pub struct DaemonFlags {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub socket: SocketFlags,
}

/// What `--json` prints.
#[derive(Serialize)]
struct Report<'a> {
    message: &'a str,
    changed: Option<bool>,
    warnings: &'a [String],
    /// Why it is not usable. `None` without `--wait`.
    obstacles: Option<&'a [String]>,
}

/// Returns why the change cannot be used, if it still cannot after `time`.
async fn await_usable(socket: &Path, done: &Done, time: Duration) -> Vec<String> {
    let Some(parts) = &done.parts else {
        return vec!["the daemon is of a release that cannot tell; restart it".into()];
    };
    if parts.is_empty() {
        return Vec::new();
    }
    let is_usable = |status: &Status| status.obstacles(parts).is_empty();
    match wait::poll(socket, &wait::query_for(parts), time, is_usable).await {
        Ok(status) => status.obstacles(parts),
        Err(cause) => vec![cause],
    }
}

impl DaemonFlags {
    pub async fn change(self, change: Change, WaitFlag { wait }: WaitFlag) -> Outcome {
        let socket = self.socket.path()?;
        let answer = client::ask(&socket, &Request::Change(change)).await;
        let done: Done = answer.map_err(claim::name_opener)?;
        let obstacles =
            OptionFuture::from(wait.map(|time| await_usable(&socket, &done, time))).await;
        done.warnings.iter().for_each(warn);
        if self.json {
            let report = Report {
                message: &done.message,
                changed: done.changed,
                warnings: &done.warnings,
                obstacles: obstacles.as_deref(),
            };
            writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
        } else if !done.message.is_empty() {
            writeln!(io::stdout(), "{}", done.message)?;
        }
        let Some(obstacles) = obstacles.filter(|obstacles| !obstacles.is_empty()) else {
            return Ok(ExitCode::SUCCESS);
        };
        let outlook = "the change is made, but is not usable yet; iserd keeps trying".to_owned();
        for line in obstacles.iter().chain([&outlook]) {
            let _ = writeln!(io::stderr(), "error: {line}");
        }
        Ok(NOT_HEALTHY.into())
    }
}

#[derive(Args)]
pub struct ReloadArguments {
    #[command(flatten)]
    wait: WaitFlag,
    #[command(flatten)]
    flags: DaemonFlags,
}

impl ReloadArguments {
    pub async fn run(self) -> Outcome {
        self.flags.change(Change::Reload, self.wait).await
    }
}

#[derive(Args)]
pub struct ExportArguments {
    /// The export
    name: String,
    #[command(flatten)]
    socket: SocketFlags,
}

impl ExportArguments {
    pub async fn change(self, change: fn(String) -> Change) -> Outcome {
        self.socket.change(change(self.name)).await
    }
}
