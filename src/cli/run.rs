//! `iserd run`: the daemon, from its config to its exit status.

use std::path::Path;
use std::process::ExitCode;

use tracing::{error, warn};

use super::tool::block_on;
use crate::daemon::{logging, process, service};
use crate::state::{ConfigReader, load_config};

pub fn run(path: &Path) -> ExitCode {
    let Some((config, added)) = super::check::report(load_config(path, ConfigReader::Start)) else {
        return ExitCode::FAILURE;
    };
    process::raise_limits();
    process::become_io_flusher();
    let _logs = logging::start(&config.log);
    for warning in &config.warnings {
        warn!("{warning}");
    }
    let outcome =
        block_on(service::run(path, config, added)).unwrap_or_else(|error| Err(error.into()));
    match outcome.inspect_err(|cause| error!("{cause}")) {
        Ok(true) => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
