//! Turns an export's paths and disk into the view that the rest of the daemon sees.

use tokio::time::Instant;
use tracing::{info, warn};

use super::{ExportTask, PathIo, drain};
use crate::initiator::limits::can_trim;
use crate::initiator::path::{AdoptedDisk, Path, PathState};
use crate::initiator::view::{Device, PathStatus, PathView, View};
use crate::problem::Outage;
use crate::text::format_size;

impl ExportTask {
    /// Lower is better. `None` if the path cannot be used.
    pub(super) fn preference(&self, path: &Path<PathIo>) -> Option<impl Ord + use<>> {
        let route = path.io.route;
        let is_avoided = route.is_in(self.queues[route.queue].invalidations.avoided);
        Some((is_avoided, path.state.rank()?))
    }

    fn status_of(&self, path: &Path<PathIo>) -> PathStatus {
        let others = (self.set.paths.iter()).filter(|it| it.io.route.queue == path.io.route.queue);
        match self.preference(path) {
            _ if path.is_disabled => PathStatus::Disabled,
            None if matches!(path.state, PathState::Spare | PathState::StandbyGateway) => {
                PathStatus::Standby
            }
            None => PathStatus::Down,
            own if own == others.filter_map(|it| self.preference(it)).min() => PathStatus::Active,
            _ => PathStatus::Standby,
        }
    }

    /// One address, on all queues. It has the best of their states.
    fn view_of(&self, queues: &[Path<PathIo>]) -> PathView {
        let first = &queues[0];
        let states = queues.iter().map(|path| self.status_of(path));
        let state = states.min().unwrap_or(PathStatus::Down);
        let why_lacking = |path: &Path<PathIo>| {
            let session = path.io.session.state.borrow();
            let of_session = || session.last_error.clone().filter(|_| session.up.is_none());
            let cause = path.state.problem().cloned().or_else(of_session)?;
            let queue = path.io.route.queue;
            Some(format!("queue {queue} cannot use it: {cause}"))
        };
        let is_partly_up = state < PathStatus::Down;
        let is_sick = |path: &Path<PathIo>| {
            let route = path.io.route;
            (self.queues[route.queue].invalidations.sickness(route)).is_some()
        };
        let routed = queues.iter().filter(|path| path.state.rank().is_some());
        let mut routed = routed.peekable();
        PathView {
            address: first.address.clone(),
            state,
            drain: drain::progress(queues),
            is_on_every_queue: queues.iter().all(|path| path.state.rank().is_some()),
            is_sick: routed.peek().is_some() && routed.all(is_sick),
            route: first.io.route,
            problem: match is_partly_up {
                true => queues.iter().find_map(why_lacking),
                false => first.state.problem().cloned(),
            },
            session: first.io.session.clone(),
            other_sessions: queues[1..].iter().map(|it| it.io.session.clone()).collect(),
            outage: Outage::default(),
        }
    }

    pub(super) fn publish(&self) {
        let (config, paths) = (&self.set.config, &self.set.paths);
        let is_up = paths.iter().any(|path| path.state.rank().is_some());
        let served = self.volume.clone().zip(self.set.adopted.as_ref());
        let device = served.map(|(volume, AdoptedDisk { identity, disk, .. })| Device {
            volume,
            identity: identity.clone(),
            is_unique: disk.info.ambiguity().is_none(),
            size: disk.capacity.size,
            block_size: disk.capacity.block_size,
            physical_block_size: disk.capacity.physical_block_size,
            read_only: config.options.read_only || disk.mode.write_protected,
            can_trim: can_trim(disk),
        });
        let by_address = paths.chunks(self.queues.len());
        self.view.send_modify(|view| {
            let name = &config.name;
            let was_up = view.device.is_some() && view.down_since.is_none();
            match &device {
                Some(device) if is_up && !was_up => info!(
                    "export is up: {name} ({}, blocks of {}, identity {})",
                    format_size(device.size),
                    device.block_size,
                    device.identity
                ),
                Some(_) if !is_up && was_up => warn!("export has no path: {name}"),
                _ => {}
            }
            let mut new = View {
                outage: Outage::default(),
                config: config.clone(),
                down_since: (!is_up).then(|| view.down_since.unwrap_or_else(Instant::now)),
                device,
                paths: by_address.map(|queues| self.view_of(queues)).collect(),
                swapped: self.set.is_swapped(),
                registration: self.reserving.registration.clone(),
                expects_path: self.set.expects_path(),
            };
            new.follow(view);
            *view = new;
        });
    }
}
