//! What the state folder holds of a registration.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::control::health::Time;
use crate::control::reservation as report;
use crate::initiator::Failure;
use crate::proto::scsi::reservation::Key;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub key: Key,
    pub aptpl: bool,
    /// Each was sent a REGISTER that may have followed a preemption, so its registration proves nothing.
    pub unproven: BTreeSet<NexusName>,
    pub fenced: Option<Fenced>,
}

impl Record {
    pub fn doubts(&self, name: &NexusName) -> bool {
        self.unproven.iter().any(|each| each.ports == name.ports)
    }

    pub fn report(&self) -> report::Registration {
        report::Registration {
            key: self.key,
            aptpl: self.aptpl,
            fenced: self.fenced.map(|fenced| report::Fenced {
                since: Time(fenced.since),
                reason: fenced.loss.explain(self.key),
            }),
        }
    }
}

/// It is the same after a new login, and in the next daemon.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NexusName {
    /// Sessions with the same may be one I_T nexus to the target.
    pub ports: String,
    /// Tells those sessions apart.
    pub session: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fenced {
    /// In seconds of Unix time.
    pub since: u64,
    pub loss: Loss,
}

/// What the LUN looked like when the key was found to be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    /// Other keys were left.
    Preempted { holder: Option<Key> },
    /// No key was left. The host may have been preempted before that, so this counts the same.
    Cleared,
}

impl Loss {
    pub fn explain(self, key: Key) -> String {
        match self {
            Self::Preempted { holder: None } => {
                format!("another host has preempted this host's key {key}")
            }
            Self::Preempted {
                holder: Some(holder),
            } => format!(
                "another host has preempted this host's key {key}, and {holder} held the reservation"
            ),
            Self::Cleared => format!(
                "this host's key {key} has gone with all others, since a host has cleared them or the target has lost them"
            ),
        }
    }
}

/// Keeps one disk's record.
pub trait Store: Sync {
    /// `None` removes it. Of several calls the last one counts, even if an earlier one was abandoned.
    fn save(&self, record: Option<Record>) -> impl Future<Output = Result<(), Failure>> + Send;
    /// In seconds of Unix time.
    fn now(&self) -> u64;
    /// For the log.
    fn disk(&self) -> &str;
}
