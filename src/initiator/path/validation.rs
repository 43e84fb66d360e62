//! Path validation: which disk is an export's, and which of its paths lead there. No I/O.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{error, info, warn};

use super::{Path, PathSet, PathState, ProbeResult};
use crate::config::{Balance, LunAddress};
use crate::engine::{ROUTES, Rank};
use crate::initiator::probe::{Disk, LunInfo};
use crate::proto::scsi::AccessState;
use crate::text::format_size;

/// At the start, a path waits this long for those listed before it, so that the first one names the disk.
pub const HEAD_START: Duration = Duration::from_secs(1);

/// The disk that an export serves.
pub struct AdoptedDisk {
    /// It never changes. If the LUN's own identity could not be read at first, this is only its place.
    pub identity: String,
    pub disk: Disk,
    /// The path that first led to the disk.
    pub found_at: LunAddress,
    /// The identity that paths must show. `None` while it has never been read: until then, only the path
    /// `found_at` is known to lead to this disk.
    expected: Option<String>,
    was_unreadable: bool,
}

impl<Io> PathSet<Io> {
    /// When [`Self::candidate`] may change without a report from a path.
    pub fn head_start_end(&self, now: Instant) -> Option<Instant> {
        Some(self.started + HEAD_START).filter(|end| self.adopted.is_none() && now < *end)
    }

    /// The disk that the export may adopt: that of the first ready path that the config allows.
    pub fn candidate(&self, now: Instant) -> Option<AdoptedDisk> {
        let pinned = self.config.identity.as_ref();
        let waits = self.head_start_end(now).is_some() && pinned.is_none();
        let has_reported =
            |path: &&Path<Io>| !(waits && matches!(path.probe, ProbeResult::Unknown));
        self.enabled().take_while(has_reported).find_map(|path| {
            let disk = path.probe.disk().filter(|_| self.adopted.is_none())?;
            let identity = disk.info.identity_at(&path.address);
            let was_unreadable = disk.info.unreadable.is_some();
            (pinned.is_none_or(|pinned| *pinned == identity)).then(|| AdoptedDisk {
                expected: (!was_unreadable).then(|| identity.clone()),
                identity,
                disk: disk.clone(),
                found_at: path.address.clone(),
                was_unreadable,
            })
        })
    }

    /// The state of a path whose LUN, going by its identity, cannot be taken for the export's disk.
    pub(super) fn identity_mismatch(&self, at: &LunAddress, info: &LunInfo) -> Option<PathState> {
        let adopted = self.adopted.as_ref();
        if let Some(AdoptedDisk { found_at, .. }) = adopted.filter(|it| it.expected.is_none()) {
            return (at != found_at).then(|| {
                PathState::Unidentified(format!(
                    "it may lead to another disk than {found_at}, whose identity cannot be read"
                ))
            });
        }
        // If the identity was unreadable at first, a pin names only the disk's place.
        let pinned = self.config.identity.as_ref();
        let pinned = pinned.filter(|_| !adopted.is_some_and(|it| it.was_unreadable));
        let found = info.identity_at(at);
        let expected = (pinned.into_iter())
            .chain(adopted.and_then(|it| it.expected.as_ref()))
            .find(|expected| **expected != found)?;
        Some(match &info.unreadable {
            Some(cause) => PathState::Unidentified(format!("its identity cannot be read: {cause}")),
            None => PathState::WrongDisk(format!(
                "it leads to another disk, with the identity {found} instead of {expected}; restore the \
                 LUN, or unmount and restart iserd if the change was meant"
            )),
        })
    }

    /// Like [`Self::identity_mismatch`], but also for another block size. A disk's size may change.
    fn mismatch(&self, at: &LunAddress, disk: &Disk) -> Option<PathState> {
        self.identity_mismatch(at, &disk.info).or_else(|| {
            let adopted = self.adopted.as_ref()?;
            let (found, expected) = (disk.capacity.block_size, adopted.disk.capacity.block_size);
            let state = match adopted.expected.is_some() && disk.info.unreadable.is_none() {
                true => PathState::WrongDisk,
                false => PathState::Unidentified,
            };
            (found != expected)
                .then(|| state(format!("its block size is {found} instead of {expected}")))
        })
    }

    /// The disk as this path shows it, if the path is enabled, and the LUN is ready and is the export's.
    pub fn matching_disk<'a>(&self, path: &'a Path<Io>) -> Option<&'a Disk> {
        let disk = path.probe.disk().filter(|_| !path.is_disabled);
        disk.filter(|disk| self.mismatch(&path.address, disk).is_none())
    }

    /// An identity that could not be read at first counts from the moment that it can be read.
    pub fn learn_identity(&mut self) {
        if let Some(adopted) = self.adopted.as_mut().filter(|it| it.expected.is_none()) {
            let path = (self.paths.iter()).find(|path| path.address == adopted.found_at);
            let disk = path.and_then(|path| path.probe.disk());
            let readable = disk.filter(|disk| disk.info.unreadable.is_none());
            adopted.expected = readable.map(|disk| disk.info.identity_at(&adopted.found_at));
        }
    }

    /// Takes over what the paths say of the disk. Its size changes once no path reports the old one.
    pub(super) fn refresh_disk(&mut self) {
        let Some(old) = self.adopted.as_ref().map(|it| it.disk.capacity.size) else {
            return;
        };
        let disks = self.paths.iter().filter_map(|it| self.matching_disk(it));
        let latest = disks.min_by_key(|disk| disk.capacity.size != old).cloned();
        if let Some((adopted, disk)) = self.adopted.as_mut().zip(latest) {
            let (name, new) = (&self.config.name, disk.capacity.size);
            if new > old {
                let (old, new) = (format_size(old), format_size(new));
                info!("export {name} has grown from {old} to {new}");
            } else if new < old {
                error!(
                    "export {name} has shrunk from {old} to {new} bytes; I/O past the new end fails"
                );
            }
            adopted.disk = disk;
        }
    }

    fn next_state(&self, path: &Path<Io>, position: u32) -> PathState {
        let disk = match &path.probe {
            _ if path.is_disabled => return PathState::Disabled,
            ProbeResult::Unknown => return PathState::Connecting,
            ProbeResult::SessionDown => return PathState::SessionDown,
            ProbeResult::Failed(failure) => return PathState::Failed(failure.to_string()),
            ProbeResult::Pending(failure) => return PathState::NotReady(failure.to_string()),
            ProbeResult::Inactive(lun, _) => {
                let is_standby_gateway = lun.info.gateway.is_some()
                    && lun.state == AccessState::Standby
                    && self.identity_mismatch(&path.address, &lun.info).is_none()
                    && self.paths.iter().any(|it| self.matching_disk(it).is_some());
                return match is_standby_gateway {
                    true => PathState::StandbyGateway,
                    false => PathState::Inactive(path.activation.explain(lun)),
                };
            }
            ProbeResult::Ready(disk) => disk,
        };
        let blocked = || path.blocker.clone().map(PathState::Blocked);
        if let Some(state) = self.mismatch(&path.address, disk).or_else(blocked) {
            return state;
        }
        // Every optimized path goes before every other. Under failover, the config's order comes next.
        let is_slower = disk.access == Some(AccessState::NonOptimized);
        let is_failover = self.config.options.balance == Balance::Failover;
        let rank = Rank(u32::from(is_slower) * ROUTES + if is_failover { position } else { 0 });
        let found = disk.capacity.size;
        match self.adopted.as_ref().map(|it| it.disk.capacity.size) {
            None => PathState::AwaitingDisk,
            Some(size) if size != found => PathState::WrongSize(format!(
                "its size is {found} bytes, and on another path {size}"
            )),
            Some(_) => path.withheld.clone().unwrap_or(PathState::Routed(rank)),
        }
    }

    /// Sets each path's state.
    pub(super) fn validate(&mut self) {
        let mut position = 0;
        for index in 0..self.paths.len() {
            let earlier = index.checked_sub(1).map(|earlier| &self.paths[earlier]);
            let on_other_queue = earlier.filter(|it| it.address == self.paths[index].address);
            let logged_there = on_other_queue.and_then(|it| it.state.problem().cloned());
            position += u32::from(earlier.is_some() && on_other_queue.is_none());
            let state = self.next_state(&self.paths[index], position);
            let logged = self.paths[index].state.problem().cloned();
            // The disk may have been resized, and the other paths not yet told.
            if matches!(state, PathState::WrongSize(_)) && logged.is_none() {
                (self.paths.iter_mut()).for_each(|path| path.wants_probe = true);
            }
            let (name, path) = (&self.config.name, &mut self.paths[index]);
            let is_new = |it: &&String| ![&logged, &logged_there].contains(&&Some((*it).clone()));
            if let Some(problem) = state.problem().filter(is_new) {
                warn!("export {name}: cannot use {}: {problem}", path.address);
            }
            path.was_routed |= state.rank().is_some();
            path.state = state;
        }
    }

    /// Whether another disk has taken the place of the export's, so that I/O need not wait for a path.
    /// An unidentified LUN does not count, since it may still be the right disk.
    pub fn is_swapped(&self) -> bool {
        let is_wrong = |path: &Path<Io>| matches!(path.state, PathState::WrongDisk(_));
        let was_replaced = |path: &Path<Io>| is_wrong(path) && path.was_routed;
        let are_all_wrong = self.enabled().next().is_some() && self.enabled().all(is_wrong);
        are_all_wrong || self.paths.iter().any(was_replaced)
    }
}
