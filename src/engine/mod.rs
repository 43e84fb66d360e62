//! Safe handles over the C core, and the only unsafe code of the control plane.
//!
//! Every exchange is a call with one reply, and `op` has a typed function for each operation.
//! Dropping a call's future abandons the reply, but the call still runs: a failure is logged, and an
//! object that it made is closed. Dropping a [`Handle`] closes its object.

#![allow(unsafe_code)]

mod call;
pub mod ceph;
mod core;
pub mod disk;
mod endpoint;
mod initiator;
mod iscsi;
mod load;
mod op;
mod sim;
mod srp;
mod sys;
mod target;
mod throttle;
mod types;
pub mod ublk;
mod volume;
mod volume_problems;

pub use self::call::{Error, Handle, Pending, Reply};
pub use self::core::{Engine, Reactor};
pub use self::endpoint::{Carrier, endpoint, socket_address};
pub use self::initiator::{
    Link, LinkEvent, Peer, Rank, Rdma, Route, SessionKey, WriteOrigin, Writes,
};
pub use self::iscsi::IscsiConnection;
pub use self::load::Measurement;
pub use self::sim::{SimListener, SimNetwork, SimSickness, SimSockets, SimSymptoms};
pub use self::srp::SrpChannel;
pub use self::target::{Access, FabricListener, TargetSession};
pub use self::types::*;
pub use self::volume::{Extent, RouteDrain, RouteIndex, Volume};
pub use self::volume_problems::{Ending, ExportCause, ExportProblem, PathProblem, Sickness};

/// A time as the C core counts it. What does not fit means for ever.
pub fn nanoseconds(duration: std::time::Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// How long ago a time on the reactors' clock was. It means nothing in a simulation.
pub fn time_since(then: std::time::Duration) -> std::time::Duration {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call writes only to `now`. It cannot fail, since Linux always has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now) };
    let seconds = u64::try_from(now.tv_sec).unwrap_or(0);
    let nanoseconds = u32::try_from(now.tv_nsec).unwrap_or(0);
    std::time::Duration::new(seconds, nanoseconds).saturating_sub(then)
}
