//! Limits, and each initiator's statistics, as the status and the counters give them. Every name here is
//! public: see docs/throttling.md.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::Throttle;
use crate::engine::{IoStats, Throttled};
use crate::text::format_size;

/// `None`: no limit. An earlier release's daemon sends neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub iops_limit: Option<u64>,
    /// In bytes a second.
    pub bandwidth_limit: Option<u64>,
}

impl Limits {
    pub fn is_set(self) -> bool {
        self != Self::default()
    }
}

impl From<Throttle> for Limits {
    fn from(throttle: Throttle) -> Self {
        Self {
            iops_limit: throttle.iops,
            bandwidth_limit: throttle.bandwidth,
        }
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let iops = self.iops_limit.map(|iops| format!("{iops} IOPS"));
        let bytes = self.bandwidth_limit.map(|bytes| format_size(bytes) + "/s");
        formatter.write_str(&Vec::from_iter(iops.into_iter().chain(bytes)).join(" and "))
    }
}

/// Limits, and for how long each has made I/O wait.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Throttling {
    #[serde(flatten)]
    pub limits: Limits,
    pub iops_nanoseconds: u64,
    pub bandwidth_nanoseconds: u64,
}

impl Throttling {
    pub fn new(limits: Limits, throttled: Throttled) -> Self {
        Self {
            limits,
            iops_nanoseconds: throttled.iops,
            bandwidth_nanoseconds: throttled.bandwidth,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Totals {
    pub operations: u64,
    pub bytes: u64,
    pub errors: u64,
}

/// What one initiator has done on one target, in all its sessions so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statistics {
    /// An iSCSI name or an SRP port ID, safe to print.
    pub name: String,
    pub sessions: u32,
    #[serde(flatten)]
    pub limits: Limits,
    pub read: Totals,
    pub write: Totals,
    pub flush: Totals,
    pub other: Totals,
}

impl Statistics {
    pub fn new(name: String, sessions: u32, limits: Limits, io: &IoStats) -> Self {
        let [read, write, flush, other] = io.kinds.map(|kind| Totals {
            operations: kind.operations,
            bytes: kind.bytes,
            errors: kind.errors,
        });
        Self {
            name,
            sessions,
            limits,
            read,
            write,
            flush,
            other,
        }
    }
}
