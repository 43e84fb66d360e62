//! The requests of `iserd path disable` and `iserd path enable`, and their answer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Answer;
use super::status::State;

/// For a drain, unless the request says otherwise. It covers a command's timeout and a fence.
const DEFAULT_WAIT: Duration = Duration::from_secs(60);
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// It concerns the paths that match all of `address`, `export` and `source`. At least one is needed.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PathRequest {
    /// A path's URL, a portal with or without a target, or a host with or without a port.
    pub address: Option<String>,
    pub export: Option<String>,
    /// This host's address.
    pub source: Option<String>,
    /// Disables even the last usable path of an export.
    pub force: bool,
    /// How long the paths may take to drain, or to become usable.
    pub wait_seconds: Option<f64>,
}

impl PathRequest {
    pub fn wait(&self) -> Answer<Duration> {
        let wait = (self.wait_seconds).map_or(Ok(DEFAULT_WAIT), Duration::try_from_secs_f64);
        (wait.ok().filter(|wait| *wait <= LONGEST_WAIT))
            .ok_or_else(|| "the time to wait must be from 0 to 24 hours".into())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChangedPath {
    pub export: String,
    pub url: String,
    pub source: Option<String>,
    pub state: State,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChangedPaths {
    pub paths: Vec<ChangedPath>,
    pub warnings: Vec<String>,
}
