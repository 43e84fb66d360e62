//! Reading a LUN's state and counters, without waiting for its supervisor or its store.

use std::io;
use std::path::PathBuf;

use tokio::sync::watch;
use tokio::time::timeout;
use tracing::debug;

use super::shrinkage;
use super::supervisor::LunState;
use crate::config::{Naa, RbdImage, Throttle};
use crate::control::status::Ownership;
use crate::engine::LunStats;
use crate::problem::{Outage, REACTOR_TIMEOUT};

#[derive(Clone, Debug, Default)]
pub struct LunStatus {
    pub id: u16,
    /// With neither this nor `image`, the store is memory.
    pub path: Option<PathBuf>,
    pub image: Option<RbdImage>,
    /// For an RBD image that is served, unless it is a snapshot.
    pub ownership: Option<Ownership>,
    /// Whether initiators see it. If not, `size` is 0 and `serial` is empty.
    pub served: bool,
    pub size: u64,
    pub block_size: u32,
    pub throttle: Throttle,
    pub serial: String,
    pub wwid: Option<Naa>,
    /// Why it is not served, or not as configured, or what has gone wrong with its store or its records.
    pub error: Option<String>,
    pub outage: Outage,
    /// Zeroes if it is not served, and `None` if its reactor does not answer.
    pub stats: Option<Box<LunStats>>,
}

/// Why the store of a LUN of `size` bytes may have lost data.
pub(super) fn damage(size: u64, stats: &LunStats) -> Option<String> {
    shrinkage::describe(size, stats).or_else(|| {
        let code = i32::try_from(stats.flush_error).ok();
        let cause = io::Error::from_raw_os_error(code.filter(|code| *code > 0)?);
        Some(format!(
            "a flush failed, so writes may have been lost: {cause}"
        ))
    })
}

/// A reference to a LUN. It does not keep the LUN from being closed.
#[derive(Clone)]
pub struct LunWatch(pub(super) watch::Receiver<LunState>);

impl LunWatch {
    pub async fn read(&self) -> LunStatus {
        let actual = self.0.borrow().clone();
        let mut status = actual.status;
        status.error = status.error.or(actual.save_error);
        status.outage = actual.outage;
        status.stats = Some(Box::default());
        let Some(lun) = actual.lun else { return status };
        match timeout(REACTOR_TIMEOUT, lun.stats()).await {
            // The supervisor may not have noticed the damage yet.
            Ok(Ok(stats)) => {
                status.error = damage(status.size, &stats).or(status.error);
                status.stats = Some(stats.into());
            }
            // The LUN may have closed meanwhile.
            Ok(Err(cause)) => debug!("no counters for LUN {}: {cause}", status.id),
            Err(_) => status.stats = None,
        }
        status
    }
}
