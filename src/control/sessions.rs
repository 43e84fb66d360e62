//! The request behind `iserd session drop`, and its answer.

use serde::{Deserialize, Serialize};

/// Each value is as `status` has it. A session must match all that are given.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DropSessions {
    pub initiator: String,
    pub target: Option<String>,
    /// The initiator's address, with or without its port.
    pub from: Option<String>,
    pub portal: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DroppedSessions {
    /// Never empty.
    pub dropped: Vec<DroppedSession>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DroppedSession {
    pub target: String,
    pub initiator: String,
    pub address: String,
    pub portal: String,
}
