//! Reading what each initiator has done on a target. The core keeps the counters.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use tokio::time::timeout;

use crate::config::{self, Throttle};
use crate::engine::disk::DiskTarget;
use crate::engine::{IoStats, Throttled};
use crate::problem::REACTOR_TIMEOUT;

#[derive(Clone, Debug, Default)]
pub struct InitiatorStatus {
    pub name: String,
    pub sessions: u32,
    pub throttle: Throttle,
    pub throttled: Throttled,
    pub io: IoStats,
}

/// A reference to a target device. It does not keep the device from being closed.
#[derive(Clone)]
pub struct InitiatorsWatch {
    disk: Weak<DiskTarget>,
    config: Arc<config::Target>,
}

impl InitiatorsWatch {
    pub(super) fn new(disk: &Arc<DiskTarget>, config: &Arc<config::Target>) -> Self {
        Self {
            disk: Arc::downgrade(disk),
            config: config.clone(),
        }
    }

    /// Those that have logged in and are still admitted, by name. None if the reactor does not answer.
    pub async fn read(&self) -> Vec<InitiatorStatus> {
        let Some(asked) = self.disk.upgrade().map(|disk| disk.initiators()) else {
            return Vec::new();
        };
        let answer = timeout(REACTOR_TIMEOUT, asked).await;
        // Two names that were cut or mangled may read the same, and a metric must not appear twice.
        let mut by_name = BTreeMap::new();
        for (initiator, stats) in answer.into_iter().flatten().flatten() {
            let Some(allow) = self.config.admit(&initiator) else {
                continue;
            };
            let name = initiator.to_string();
            let status = InitiatorStatus {
                name: name.clone(),
                sessions: stats.sessions,
                throttle: allow.throttle,
                throttled: stats.throttled,
                io: stats.io,
            };
            by_name.entry(name).or_insert(status);
        }
        by_name.into_values().collect()
    }
}
