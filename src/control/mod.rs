//! The control socket: how commands reach the daemon, and what it tells them.
//!
//! A client sends one line of JSON, and reads one JSON value up to the end of the stream. Only
//! [`status::Status`] is public, through `iserd status --json`; the rest may change with [`VERSION`].

pub mod client;
pub mod health;
pub mod paths;
pub mod server;
pub mod sessions;
pub mod status;
pub mod traffic;

use serde::{Deserialize, Serialize};

/// Checked in each request, because after an upgrade a new command may talk to the old daemon.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct VersionedRequest<T> {
    version: u32,
    request: T,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`status::Status`].
    Status,
    /// Answered with a [`traffic::Traffic`].
    Traffic,
    /// Answered with a [`sessions::DroppedSessions`].
    DropSessions(sessions::DropSessions),
    /// Answered with a [`Done`].
    Change(Change),
    /// Answered with [`paths::ChangedPaths`], once they have drained.
    DisablePaths(paths::PathRequest),
    /// Answered with [`paths::ChangedPaths`].
    EnablePaths(paths::PathRequest),
}

/// The daemon makes one change at a time.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Reload,
    Attach(String),
    Detach(String),
    /// The host is powering off.
    ShortenHold,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Done {
    pub message: String,
    pub warnings: Vec<String>,
}

/// An error holds one cause on each line.
pub type Answer<T> = Result<T, String>;
