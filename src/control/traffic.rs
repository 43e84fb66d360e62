//! The daemon's counters at one moment, for `iserd top` and for the metrics.

use serde::{Deserialize, Serialize};

use super::health::{Cause, Part, Problem};
use super::limits::Throttling;
use super::status::State;
use crate::engine::{IO_KINDS, IoStats, LATENCY_BUCKETS};

const BUCKETS: usize = LATENCY_BUCKETS as usize;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub operations: u64,
    pub bytes: u64,
    pub errors: u64,
    pub nanoseconds: u64,
    /// Entry `n` counts latencies from 2^(n-1) up to 2^n microseconds. The last also counts all longer ones.
    pub latency: [u64; BUCKETS],
}

impl Counters {
    /// Combines each counter with the same one of `other`.
    pub fn zip(&self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            operations: combine(self.operations, other.operations),
            bytes: combine(self.bytes, other.bytes),
            errors: combine(self.errors, other.errors),
            nanoseconds: combine(self.nanoseconds, other.nanoseconds),
            latency: std::array::from_fn(|n| combine(self.latency[n], other.latency[n])),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Io {
    /// In the order of [`Io::KINDS`].
    pub kinds: [Counters; 4],
    pub in_flight: u64,
}

impl Io {
    pub const KINDS: [&str; IO_KINDS as usize] = ["read", "write", "flush", "other"];
}

impl From<&IoStats> for Io {
    fn from(stats: &IoStats) -> Self {
        Self {
            kinds: stats.kinds.map(|kind| Counters {
                operations: kind.operations,
                bytes: kind.bytes,
                errors: kind.errors,
                nanoseconds: kind.nanoseconds,
                latency: kind.latency,
            }),
            in_flight: stats.in_flight,
        }
    }
}

/// An export, path or LUN has a `cause` while it is not healthy. One whose reactor does not answer is left
/// out, since zeroes would look like a reset of its counters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// Those of the status, whether they last or not. An earlier release's daemon sends none.
    #[serde(default)]
    pub problems: Vec<(Part, Problem)>,
    pub exports: Vec<Export>,
    pub paths: Vec<Path>,
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    pub name: String,
    pub state: State,
    pub cause: Option<Cause>,
    pub size: u64,
    pub io: Io,
    pub clients: u64,
    pub held: u64,
    /// The requests in each state, in the order of [`crate::engine::REQUEST_STATES`].
    #[serde(default)]
    pub requests: Vec<u64>,
    pub buffer_waits: u64,
    pub unflushed_writes: u64,
    pub replayed_writes: u64,
    #[serde(default)]
    pub throttling: Throttling,
    #[serde(default)]
    pub disabled_paths: u64,
}

/// A portal, a target and perhaps a source address. It sums all exports that use these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Path {
    pub portal: String,
    pub target: String,
    pub source: Option<String>,
    pub state: State,
    pub cause: Option<Cause>,
    /// For every one of those exports.
    #[serde(default)]
    pub is_disabled: bool,
    pub reconnects: u64,
    pub io: Io,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub name: String,
    pub sessions: usize,
    pub luns: Vec<Lun>,
    #[serde(default)]
    pub initiators: Vec<Initiator>,
}

/// It sums all the sessions that an initiator has had with the target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Initiator {
    pub name: String,
    pub sessions: u32,
    pub io: Io,
    pub throttling: Throttling,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lun {
    pub id: u16,
    pub state: State,
    pub cause: Option<Cause>,
    pub size: u64,
    pub io: Io,
    #[serde(default)]
    pub throttling: Throttling,
}
