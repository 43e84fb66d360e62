//! The control socket: how commands reach the daemon, and what it tells them.
//!
//! A client sends one line of JSON, and reads one JSON value up to the end of the stream. What
//! docs/control.md describes is public, so within a [`VERSION`] it may only gain requests and fields.

pub mod client;
pub mod health;
pub mod limits;
pub mod paths;
pub mod reservation;
pub mod server;
pub mod sessions;
pub mod status;
pub mod traffic;
mod usable;

use serde::{Deserialize, Serialize};

use self::health::Part;
use crate::config::{ObjectName, Settings};

/// Checked in each request, because after an upgrade a new command may talk to the old daemon.
const VERSION: u32 = 1;
/// The start of the error for a request that was not begun, and can be sent again.
const BUSY: &str = "busy: ";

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
    /// Answered with a [`status::Status`] that has only this export, target or `TARGET/LUN`.
    StatusOf { name: String },
    /// Answered with each [`Object`](crate::config::Object) that a command has added, without its secrets.
    Objects,
    /// Answered with a [`traffic::Traffic`].
    Traffic,
    /// Answered with a [`sessions::DroppedSessions`].
    DropSessions(sessions::DropSessions),
    /// Answered with a [`reservation::Report`]. It does not wait for changes, since a cluster fences with it.
    Reservation(reservation::Request),
    /// Answered with a [`Done`].
    Change(Change),
    /// Answered with [`paths::ChangedPaths`], once they have drained.
    DisablePaths(paths::PathRequest),
    /// Answered with [`paths::ChangedPaths`].
    EnablePaths(paths::PathRequest),
}

impl Request {
    /// Whether it changes nothing.
    fn is_query(&self) -> bool {
        matches!(
            self,
            Self::Status | Self::StatusOf { .. } | Self::Objects | Self::Traffic
        )
    }
}

/// The daemon makes one change at a time.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Change {
    Reload,
    Attach(String),
    Detach(String),
    Add {
        object: ObjectName,
        #[serde(default)]
        settings: Settings,
        /// It may exist with other settings.
        #[serde(default)]
        replace: bool,
    },
    Remove {
        object: ObjectName,
    },
    /// Without a size, the LUN takes that of its store.
    Resize {
        target: String,
        id: u16,
        size: Option<u64>,
    },
    /// The host is powering off.
    ShortenHold,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Done {
    pub message: String,
    pub warnings: Vec<String>,
    /// False if all was as asked already. Only for a change of an object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed: Option<bool>,
    /// What the change has added or altered, and so what to wait for. An earlier release's daemon sends none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parts: Option<Vec<Part>>,
}

/// An error holds one cause on each line.
pub type Answer<T> = Result<T, String>;
