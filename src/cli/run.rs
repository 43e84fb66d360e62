//! `iserd run`: the daemon, from its config to its exit status.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use tracing::{error, warn};

use super::tool::runtime;
use crate::config::Config;
use crate::daemon::{logging, process, service};

pub fn run(path: &Path) -> ExitCode {
    let Some(config) = super::check::report(Config::load_for_start(path)) else {
        return ExitCode::FAILURE;
    };
    process::raise_limits();
    process::become_io_flusher();
    let _logs = logging::start(&config.log);
    config
        .warnings
        .iter()
        .for_each(|warning| warn!("{warning}"));
    let outcome = runtime().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(service::run(path, config));
        // A name look-up that hangs must not hold up the exit.
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    });
    match outcome.inspect_err(|cause| error!("{cause}")) {
        Ok(true) => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
