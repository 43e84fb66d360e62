//! Explicit ALUA: when and where to activate a target port group if no path is active. No I/O.
//!
//! Every host of a LUN may do that, and the hosts cannot talk to each other. So they choose the same group
//! from the same facts, and each waits long before it undoes what another has done.

use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use super::ProbeResult::{self, Failed, Inactive, Pending, Unknown};
use super::{Path, PathId, PathSet};
use crate::engine::IoStats;
use crate::initiator::Failure;
use crate::initiator::probe::InactiveLun;
use crate::proto::scsi::AccessState;

/// Lets all paths report, so that the choice among them does not depend on their speed.
const REPORT_TIMEOUT: Duration = Duration::from_millis(250);
/// For a path to a group that is still reported as active. It may only be logging in again.
const RETURN_TIMEOUT: Duration = Duration::from_secs(3);
/// For what may still happen by itself: the target's own failover, a first login, or a LUN's start.
const TARGET_TIMEOUT: Duration = Duration::from_secs(10);
/// For a path's own transition. Linux waits as long.
const TRANSITION_TIMEOUT: Duration = Duration::from_secs(60);

/// Between attempts.
const RETRIES: Throttle = Throttle::new(Duration::from_millis(500), 30, 120);
/// Before a takeover, which moves the LUN away from a group that someone else has activated.
const TAKEOVERS: Throttle = Throttle::new(Duration::from_secs(30), 600, 3600);
/// A path gets this many attempts without effect before the next is tried. A refusal uses them all.
const TRIES_PER_PATH: u32 = 4;

/// A pause that doubles with each event, and starts again from `first` after `memory` without one.
struct Throttle {
    first: Duration,
    longest: Duration,
    memory: Duration,
    count: u32,
    last: Option<Instant>,
}

impl Throttle {
    const fn new(first: Duration, longest_seconds: u64, memory_seconds: u64) -> Self {
        Self {
            first,
            longest: Duration::from_secs(longest_seconds),
            memory: Duration::from_secs(memory_seconds),
            count: 0,
            last: None,
        }
    }

    fn recent(&self, now: Instant) -> u32 {
        let is_recent = self.last.is_some_and(|last| now < last + self.memory);
        if is_recent { self.count } else { 0 }
    }

    fn pause(&self, now: Instant) -> Duration {
        (self.first * (1 << self.recent(now).min(16))).min(self.longest)
    }

    fn record(&mut self, now: Instant) {
        (self.count, self.last) = (self.recent(now).saturating_add(1), Some(now));
    }
}

/// One SET TARGET PORT GROUPS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub path: PathId,
    pub group: u16,
    pub is_takeover: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ActivationAction {
    PollAt(Instant),
    /// Send the command if the LUN's groups are still these, and then call [`PathSet::handle_attempt`].
    Activate(Attempt, Box<InactiveLun>),
}

/// A time in which no path is active.
struct Outage {
    /// Checks that began before this are out of date.
    began: Instant,
    /// The last change of `active`, or the end of the last attempt.
    stable_since: Instant,
    /// The other groups that the LUN reports as active.
    active: Vec<u16>,
    /// The volume's count of finished requests when a takeover was first considered.
    requests: Option<u64>,
}

pub(super) struct Activation {
    outage: Option<Outage>,
    /// The groups that were active while a path was, or that this host activated, and that still are.
    undisputed: Option<Vec<u16>>,
    /// The path that was last activated, until some path works.
    activated: Option<PathId>,
    retries: Throttle,
    takeovers: Throttle,
    is_attempting: bool,
    /// A path is about to be activated, and no failure or other host suggests that this will not help.
    pub is_expected: bool,
}

impl Activation {
    pub const NEW: Self = Self {
        outage: None,
        undisputed: None,
        activated: None,
        retries: RETRIES,
        takeovers: TAKEOVERS,
        is_attempting: false,
        is_expected: false,
    };
}

/// What the present outage has shown of one path.
#[derive(Default)]
pub(super) struct PathActivation {
    tries: u32,
    refusal: Option<Failure>,
    /// The group that someone else has activated.
    other_group: Option<u16>,
}

impl PathActivation {
    /// Why the path cannot be used.
    pub fn explain(&self, lun: &InactiveLun) -> String {
        let state = lun.failure();
        match (&self.refusal, self.other_group) {
            (Some(refusal), _) => {
                format!("{state}, and {refusal}; activate one of its port groups on the target")
            }
            (_, Some(group)) => format!(
                "{state}, and the target or another host has activated port group {group}; give this \
                 host a working path to that group"
            ),
            _ if self.tries > 1 => format!(
                "{state}, although it accepts SET TARGET PORT GROUPS; activate one of its port groups \
                 on the target"
            ),
            _ => state.message,
        }
    }
}

/// How long nothing must have changed before this LUN's group is activated.
fn activation_delay<Io>(paths: &[Path<Io>], lun: &InactiveLun, any_active: bool) -> Duration {
    let any =
        |is: fn(&ProbeResult) -> bool| paths.iter().any(|it| !it.is_disabled && is(&it.probe));
    // The target sees nothing wrong with a disabled path's group, and that path will not return by itself.
    let has_left_active =
        (paths.iter()).any(|path| path.is_disabled && path.probe.disk().is_some());
    // iserd's gateways settle among themselves who takes over, so asking one early does no harm.
    let may_fail_over = lun.info.inquiry.implicit_alua && lun.info.gateway.is_none();
    let is_untried = any(|probe| matches!(probe, Unknown));
    if any(|probe| matches!(probe, Inactive(lun, _) if lun.state == AccessState::Transitioning)) {
        TRANSITION_TIMEOUT
    } else if has_left_active {
        REPORT_TIMEOUT
    } else if may_fail_over
        || lun.state == AccessState::Unavailable
        || lun.groups.is_any_transitioning()
        || any(|probe| matches!(probe, Pending(_)))
        || (any_active && is_untried)
    {
        TARGET_TIMEOUT
    } else if any_active || is_untried {
        RETURN_TIMEOUT
    } else {
        REPORT_TIMEOUT
    }
}

impl<Io> PathSet<Io> {
    /// The path to activate, by its position, with its group, its LUN and the time of that check.
    /// The config's order only breaks ties within a group, since it differs between hosts.
    fn choose_inactive(&self) -> Option<(usize, u16, InactiveLun, Instant)> {
        let candidates = self.paths.iter().enumerate().filter_map(|(index, path)| {
            let Inactive(lun, checked_at) = &path.probe else {
                return None;
            };
            let group = lun.info.port_group.filter(|_| {
                !path.is_disabled
                    && lun.info.inquiry.explicit_alua
                    && lun.state != AccessState::Offline
                    && self.identity_mismatch(&path.address, &lun.info).is_none()
            })?;
            let order = (
                path.activation.tries / TRIES_PER_PATH,
                lun.state == AccessState::Unavailable,
                !lun.groups.is_preferred(group),
                group,
            );
            Some((order, (index, group, lun.clone(), *checked_at)))
        });
        candidates.min_by_key(|each| each.0).map(|each| each.1)
    }

    /// Whether [`Self::poll`] may need the volume's load.
    pub fn needs_load(&self) -> bool {
        self.activation.outage.is_some()
    }

    /// Asks for a new probe of every inactive path. Nothing is activated on the older results.
    fn restart_outage(&mut self, now: Instant) {
        self.activation.outage = Some(Outage {
            began: now,
            stable_since: now,
            active: Vec::new(),
            requests: None,
        });
        for path in &mut self.paths {
            path.wants_probe |= matches!(path.probe, Inactive(..));
        }
    }

    pub(super) fn poll_activation(
        &mut self,
        now: Instant,
        load: Option<&IoStats>,
    ) -> Option<ActivationAction> {
        let working = self.paths.iter().find_map(|path| self.matching_disk(path));
        let working = working.map(|disk| disk.groups.active());
        let choice = self.choose_inactive();
        let own = &mut self.activation;
        own.is_expected = false;
        if working.is_some() {
            (own.outage, own.activated, own.undisputed) = (None, None, working);
            // Attempts that have worked do not slow down the next failover.
            own.retries.count = own.retries.count.min(1);
            for path in &mut self.paths {
                path.activation = PathActivation::default();
            }
            return None;
        }
        // If the LUN is unusable even on the controller that has just taken it, moving it will not help.
        let shows_lun_fault = |path: &Path<Io>| {
            Some(path.id) == own.activated && matches!(path.probe, Failed(_) | Pending(_))
        };
        let choice = choice.filter(|_| !self.paths.iter().any(shows_lun_fault));
        let Some((index, group, lun, checked_at)) = choice else {
            own.outage = None;
            return None;
        };
        own.is_expected = self.paths[index].activation.tries < TRIES_PER_PATH;
        let Some(outage) = &mut own.outage else {
            self.restart_outage(now);
            return None;
        };
        if checked_at < outage.began || own.is_attempting {
            return None;
        }
        let mut active = lun.groups.active();
        active.retain(|other| *other != group);
        if active != outage.active {
            (outage.active, outage.stable_since) = (active.clone(), now);
        }
        let undisputed = own.undisputed.get_or_insert_with(|| active.clone());
        undisputed.retain(|known| active.contains(known));
        let is_stable = lun.state != AccessState::Transitioning;
        let other_group = (active.iter()).find(|other| is_stable && !undisputed.contains(other));
        self.paths[index].activation.other_group = other_group.copied();

        let mut due = outage.stable_since + activation_delay(&self.paths, &lun, !active.is_empty());
        if let Some(last) = own.retries.last {
            due = due.max(last + own.retries.pause(now));
        }
        if other_group.is_some() {
            own.is_expected = false;
            due = due.max(outage.stable_since + own.takeovers.pause(now));
            // An idle host leaves the LUN where it is. Inactive paths keep reporting, so this is polled
            // again. An export without a disk cannot have had a request yet, so it does not count as idle.
            let is_busy = |load: &IoStats| {
                let ended = load.kinds.iter().map(|it| it.operations + it.errors).sum();
                *outage.requests.get_or_insert(ended) != ended || load.in_flight > 0
            };
            if self.adopted.is_some() && !load.is_some_and(is_busy) {
                return None;
            }
        }
        if now < due {
            return Some(ActivationAction::PollAt(due));
        }
        own.is_attempting = true;
        let attempt = Attempt {
            path: self.paths[index].id,
            group,
            is_takeover: other_group.is_some(),
        };
        Some(ActivationAction::Activate(attempt, lun.into()))
    }

    /// `done` is false if nothing was sent or done, because the groups' states had changed.
    pub fn handle_attempt(&mut self, now: Instant, attempt: Attempt, done: Result<bool, Failure>) {
        let own = &mut self.activation;
        own.is_attempting = false;
        own.retries.record(now);
        if done == Ok(true) {
            (own.undisputed, own.activated) = (Some(vec![attempt.group]), Some(attempt.path));
            if attempt.is_takeover {
                own.takeovers.record(now);
            }
        }
        if let Some(path) = self.paths.iter_mut().find(|path| path.id == attempt.path) {
            let shown = &mut path.activation;
            match done {
                Ok(false) => {}
                Ok(true) => {
                    if shown.refusal.take().is_some() || shown.tries == 0 {
                        info!(
                            "export {}: no path was active, so port group {} has been activated through {}",
                            self.config.name, attempt.group, path.address
                        );
                    }
                    shown.tries += 1;
                }
                Err(refusal) => {
                    shown.tries += TRIES_PER_PATH;
                    shown.refusal = Some(refusal);
                }
            }
        }
        self.restart_outage(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takeovers_grow_rare_and_are_forgotten() {
        let (mut takeovers, mut now) = (TAKEOVERS, Instant::now());
        for seconds in [30, 60, 120, 240, 480, 600, 600] {
            let pause = takeovers.pause(now);
            assert_eq!(pause.as_secs(), seconds);
            // The other host waits as long.
            now += 2 * pause;
            takeovers.record(now);
        }
        assert_eq!(takeovers.pause(now + takeovers.memory), takeovers.first);
    }
}
