//! Limits, between the config's form and the core's.

use super::sys;
use crate::config::Throttle;

impl From<Throttle> for sys::iserd_throttle {
    fn from(limits: Throttle) -> Self {
        Self {
            iops: limits.iops.unwrap_or(0),
            bandwidth: limits.bandwidth.unwrap_or(0),
        }
    }
}

impl From<sys::iserd_throttle> for Throttle {
    fn from(limits: sys::iserd_throttle) -> Self {
        let if_set = |limit| Some(limit).filter(|&limit| limit > 0);
        Self {
            iops: if_set(limits.iops),
            bandwidth: if_set(limits.bandwidth),
        }
    }
}
