//! What the commands that run once and exit have in common.

use std::error::Error;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use tokio::runtime::{Builder, Runtime};

use crate::config::{
    self, Algorithms, Chap, Config, Credential, SessionOptions, parse_iscsi_name, read_secret_file,
};
use crate::daemon::process;
use crate::engine::Engine;
use crate::initiator::LocalInitiator;
use crate::state::HostIdentity;
use crate::text::escape_path;

pub type Outcome<T = ExitCode> = Result<T, Box<dyn Error>>;

pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// Runs `task` to its end, on a new Tokio runtime with one thread.
pub fn block_on<T>(task: impl Future<Output = T>) -> io::Result<T> {
    let runtime = runtime()?;
    let result = runtime.block_on(task);
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_secs(1));
    Ok(result)
}

/// A failure to print it is ignored: a closed stderr must not change a command's result.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {message}");
}

/// Runs a command to its end, and prints its error.
pub fn run(command: impl Future<Output = Outcome>) -> ExitCode {
    process::raise_limits();
    let outcome = block_on(command).unwrap_or_else(|error| Err(error.into()));
    outcome.unwrap_or_else(|error| {
        let kind = error.downcast_ref().map(io::Error::kind);
        if kind != Some(io::ErrorKind::BrokenPipe) {
            for line in error.to_string().lines() {
                let _ = writeln!(io::stderr(), "error: {line}");
            }
        }
        ExitCode::FAILURE
    })
}

pub fn random_bytes(length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// The identity of the daemon with `config`, or with the default config if that can be read.
pub fn host_identity(config: Option<&Path>, name: Option<&str>) -> Outcome<HostIdentity> {
    let config = match config {
        Some(path) => Some(Config::load(path)?),
        None => Config::load(Path::new(super::DEFAULT_CONFIG)).ok(),
    };
    let (state_dir, mut initiator) = config.map_or_else(
        || (config::default_state_dir(), config::Initiator::default()),
        |config| (config.state_dir, config.initiator),
    );
    initiator.name = name.map(str::to_owned).or(initiator.name);
    Ok(HostIdentity::peek(&state_dir, &initiator)?)
}

/// Starts an engine for a tool. It logs in under `identity` with session IDs of its own, so the
/// daemon's sessions are not ended.
pub fn local(identity: HostIdentity, poll: Duration, reactors: usize) -> Outcome<LocalInitiator> {
    let settings = config::Engine {
        reactors,
        poll,
        cpus: Vec::new(),
    };
    LocalInitiator::tool(Engine::start(&settings)?, identity)
        .map_err(|error| error.to_string().into())
}

/// How a command logs in. Secrets come from files, since anyone can read a command line.
#[derive(Args)]
#[command(next_help_heading = "Login")]
pub struct LoginFlags {
    /// Use the initiator name and SRP port ID of the daemon with this config [default: /etc/iserd/iserd.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Log in under this iSCSI name
    #[arg(long, value_name = "IQN", value_parser = parse_iscsi_name)]
    initiator_name: Option<String>,
    /// The CHAP user
    #[arg(long, requires = "secret_file")]
    pub user: Option<String>,
    /// A file with that user's secret
    #[arg(long, value_name = "FILE", requires = "user")]
    pub secret_file: Option<PathBuf>,
    /// For mutual CHAP, the target's user
    #[arg(long, value_name = "USER", requires_all = ["user", "target_secret_file"])]
    pub target_user: Option<String>,
    /// A file with the target's secret
    #[arg(long, value_name = "FILE", requires = "target_user")]
    pub target_secret_file: Option<PathBuf>,
    /// The CHAP algorithms to offer, best first: any of SHA3-256, SHA256, SHA1 and MD5, with commas [default: all]
    #[arg(long, value_name = "LIST", requires = "user")]
    pub chap_algorithms: Option<Algorithms>,
}

type UserAndFile<'a> = (&'a Option<String>, &'a Option<PathBuf>);

fn credential((user, file): UserAndFile) -> Outcome<Option<Credential>> {
    let Some((user, file)) = user.clone().zip(file.as_deref()) else {
        return Ok(None);
    };
    let secret = read_secret_file(file)
        .map_err(|error| format!("cannot use the secret file {}: {error}", escape_path(file)))?;
    Ok(Some(Credential { user, secret }))
}

impl LoginFlags {
    /// CHAP from a user and a secret file for each direction, with the algorithms of these flags.
    pub fn chap(&self, initiator: UserAndFile, target: UserAndFile) -> Outcome<Option<Chap>> {
        let target = credential(target)?;
        Ok(credential(initiator)?.map(|initiator| Chap {
            initiator,
            target,
            algorithms: self.chap_algorithms.clone().unwrap_or_default(),
        }))
    }

    pub fn session_options(&self) -> Outcome<SessionOptions> {
        let target = (&self.target_user, &self.target_secret_file);
        Ok(SessionOptions {
            chap: self.chap((&self.user, &self.secret_file), target)?,
            ..Default::default()
        })
    }

    pub fn local(&self, poll: Duration, reactors: usize) -> Outcome<LocalInitiator> {
        let name = self.initiator_name.as_deref();
        local(host_identity(self.config.as_deref(), name)?, poll, reactors)
    }
}
