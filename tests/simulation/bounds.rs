//! How long a request may take beside sick parts. Each time follows from one that the manual gives.

use std::time::Duration;

/// With nothing in its way, a request needs some dozen of the simulation's delays of 3 or 5 ms. This is
/// below every timeout of the product, so a request that has to wait for one of them is late.
pub const HEALTHY: Duration = Duration::from_millis(400);

/// A login after a pause of 50 ms, the probes that follow, and a fence.
pub const NEW_LOGIN: Duration = Duration::from_secs(1);
/// A session first logs in through another portal for a fence, and waits this long for a stuck LUN there.
pub const FENCE_WAIT: Duration = Duration::from_secs(3);

/// After a sickness: the longest pause between two logins or two probes, and then a login.
pub const RECOVERY: Duration = Duration::from_secs(6);

/// LIO's error is tried for 10 s, whatever `hold` is. A medium error gets one try on each path.
pub const LIO_ERROR: Duration = Duration::from_secs(11);

/// A refused command is tried on its link with 130 ms of pauses and seven round trips, and then on another
/// path. An unaligned request has several commands, and each pays that until the path is sick.
pub const REFUSING_PATH: Duration = Duration::from_millis(FAULTS_UNTIL_SICK * (130 + 7 * 10));
/// How often a refused command is sent on one link.
pub const TRIES_WHILE_BUSY: u64 = 7;
/// A path is sick once another has served so many commands in its place.
pub const FAULTS_UNTIL_SICK: u64 = 3;
/// A sick path rests for this long, and twice as long after each relapse.
pub const FIRST_REST: Duration = Duration::from_secs(5);

/// Commands leave a path that answers only pings and aborts after about 4 s.
pub const MUTE_PATH: Duration = Duration::from_secs(5);
/// A LUN's commands are aborted one after another, and the simulation's target takes this long for each.
pub const ABORT: Duration = Duration::from_millis(100);

/// Each of six LUNs is sure of so many commands: an equal part of half of the session's.
pub const LEAST_SHARE: u32 = 10;
/// A LUN that answers nothing for this long has stalled, and its commands may be aborted for others.
pub const STALL: Duration = Duration::from_secs(1);
/// If stalled LUNs keep the tags that a command needs, some of theirs are aborted within this.
pub const RECLAIM: Duration = Duration::from_secs(1);
/// A slow path is sick after about 6 s of steady I/O. Other clients' slow commands can add a comparison.
pub const SLOW_PATH: Duration = Duration::from_secs(8);
/// A path may be slow if its commands take this long.
pub const LAG: Duration = Duration::from_millis(250);

/// If stuck stores keep the buffers that a command needs, the target finds it others within this.
pub const OVERDUE: Duration = Duration::from_millis(750);

/// A request fails after a minute without progress. No sickness is so long, so none excuses an error.
pub const LONGEST_SICKNESS: Duration = Duration::from_secs(50);
