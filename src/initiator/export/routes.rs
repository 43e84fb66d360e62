//! The I/O behind the paths' states: the unclean-shutdown marker, ALUA commands and the volume's routes.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{error, info, warn};

use super::{ExportTask, PathIo, exported};
use crate::engine::{Route, RouteInvalidations, Sickness, VolumeArgs};
use crate::initiator::fence::{RoutedPath, TargetPort};
use crate::initiator::limits::volume_args;
use crate::initiator::path::{ActivationAction, Path};
use crate::initiator::probe::{Disk, Prober};
use crate::initiator::transport::queue_suffix;

/// After the marker could not be written, or the volume has refused a call.
const RETRY: Duration = Duration::from_secs(2);

fn symptom(sickness: Sickness) -> &'static str {
    match sickness {
        Sickness::Errors => "it fails commands",
        Sickness::Busy => "it answers that it is busy",
        Sickness::Mute => "it does not answer commands",
        Sickness::Slow => "it is much slower than another path",
        Sickness::Flapping => "it keeps losing its connection",
    }
}

/// `None` if its LUN has not answered a probe.
fn routed_path(path: &Path<PathIo>) -> Option<RoutedPath> {
    Some(RoutedPath {
        link: path.io.nexus.as_ref()?.link.clone(),
        address: path.address.clone(),
        session: path.io.session.clone(),
        relative_port: path.probe.disk().and_then(|disk| disk.info.relative_port),
        gateway: path.probe.disk().and_then(|disk| disk.info.gateway),
        lun: path.io.nexus.as_ref()?.lun,
        entry: path.io.entry.clone(),
    })
}

impl ExportTask {
    pub(super) fn handle_volume_change(&mut self, queue: usize, new: RouteInvalidations) {
        let old = std::mem::replace(&mut self.queues[queue].invalidations, new);
        let name = &self.set.config.name;
        for Path { address, io, .. } in &self.set.paths {
            // A change that one path has seen may concern the others, so all of them probe again.
            if new.counts != old.counts {
                (io.invalidations).send_replace(self.queues[io.route.queue].invalidations);
            }
            if io.route.queue != queue {
                continue;
            }
            let address = format!("{address}{}", queue_suffix(queue));
            match (old.sickness(io.route), new.sickness(io.route)) {
                (None, Some(sickness)) => {
                    warn!(
                        "export {name}: path is sick: {address}: {}",
                        symptom(sickness)
                    )
                }
                (Some(_), None) => info!("export {name}: path works again: {address}"),
                _ => {}
            }
        }
    }

    /// What the marker must say of this path before it may be a route, unless it says that already.
    fn unrecorded_port(&self, path: &Path<PathIo>) -> Option<TargetPort> {
        let (disk, nexus) = self.set.matching_disk(path).zip(path.io.nexus.as_ref())?;
        // Which export has a second session's ID depends on the order of reloads, so no login fences it.
        let scope = (nexus.link.login.scope).filter(|_| path.io.session.is_first());
        let port = TargetPort {
            scope: scope.map(|scope| scope.to_string()),
            relative_port: disk.info.relative_port,
            gateway: disk.info.gateway,
        };
        (!self.set.config.options.read_only && path.io.recorded_port.as_ref() != Some(&port))
            .then_some(port)
    }

    /// A path is blocked until the next daemon would know of it after a crash.
    pub(super) async fn record_paths(&mut self) {
        for index in 0..self.set.paths.len() {
            let port = self.unrecorded_port(&self.set.paths[index]);
            let (context, path) = (&self.remote.context, &mut self.set.paths[index]);
            path.blocker = path.io.route_error.clone();
            let Some(adopted) = self.set.adopted.as_ref().filter(|_| port.is_some()) else {
                continue;
            };
            let initiator = context.local.name_at(&path.address.portal);
            let (disk, marker) = (exported(&self.set.config, adopted), &context.marker);
            let queue = path.io.route.queue;
            path.io.entry =
                marker.add_path(disk.record(&path.address, queue, initiator, port.clone()));
            let saved = marker
                .mark_running(!path.io.session.is_first() || queue > 0)
                .await;
            path.io.recorded_port = port.filter(|_| saved.is_ok());
            if let Err(cause) = saved {
                path.blocker = Some(cause.to_string());
                self.update_at(Instant::now() + RETRY);
            }
        }
    }

    /// Has the paths validated, and starts the probes and the ALUA command that they ask for.
    pub(super) async fn poll_paths(&mut self) {
        let load = match &self.volume {
            Some(volume) if self.set.needs_load() => volume.stats().await.ok().map(|it| it.io),
            _ => None,
        };
        match self.set.poll(Instant::now(), load.as_ref()) {
            None => {}
            Some(ActivationAction::PollAt(then)) => self.update_at(then),
            Some(ActivationAction::Activate(attempt, seen)) => {
                let path = self.set.get_mut(attempt.path);
                let nexus = path.and_then(|path| path.io.nexus.as_ref());
                let nexus = nexus.expect("an inactive path has been probed");
                let (link, lun) = (nexus.link.link.clone(), nexus.lun);
                self.attempt.spawn(async move {
                    let mut prober = Prober::new(&link, lun);
                    (attempt, prober.activate(attempt.group, &seen).await)
                });
            }
        }
        for path in &mut self.set.paths {
            if std::mem::take(&mut path.wants_probe) {
                path.io.invalidations.send_modify(|_| ());
            }
        }
    }

    /// The volume's settings for this disk, within the limits of every routed path.
    pub(super) fn volume_args(&self, disk: &Disk) -> VolumeArgs {
        let routed = (self.set.paths.iter()).filter(|path| path.state.rank().is_some());
        let disks = routed.filter_map(|path| path.probe.disk());
        (self.reserving).restrict(volume_args(disk, disks, &self.set.config))
    }

    /// This comes first in an update, since a new path may have been given the same route.
    pub(super) async fn clear_removed_routes(&mut self) {
        for route in std::mem::take(&mut self.removed_routes) {
            if let Some(volume) = &self.volume
                && let Err(cause) = volume.remove_route(route).await
            {
                let name = &self.set.config.name;
                error!("export {name}: a removed path is still in use: {cause}");
                self.removed_routes.push(route);
                self.update_at(Instant::now() + RETRY);
            }
        }
    }

    /// Sends the settings and all routes without a wait in between, so that the volume sees them together.
    ///
    /// A path whose route is refused is blocked. If the settings are refused, all paths are, since the
    /// old settings may not suit them: with a wrong cache mode, for one, flushes would be skipped.
    pub(super) async fn update_routes(&mut self) {
        let (Some(volume), Some(adopted)) = (self.volume.clone(), &self.set.adopted) else {
            return self.publish();
        };
        let configured = volume.configure(&VolumeArgs {
            refuse_waits: self.set.is_swapped().into(),
            ..self.volume_args(&adopted.disk)
        });
        // Routes are set before others are cleared, so that the volume is never without one in between.
        let mut paths = Vec::from_iter(self.set.paths.iter_mut().enumerate());
        paths.sort_by_key(|(_, path)| path.state.rank().is_none());
        let (mut calls, mut routed, mut spare) = (Vec::new(), Vec::new(), Vec::new());
        for (index, path) in paths {
            if path.is_disabled {
                // Without its entry, which goes when the drain ends.
                let portal = routed_path(path).map(|it| RoutedPath { entry: None, ..it });
                spare.extend(portal.filter(|_| path.probe.disk().is_some()));
                // Its drain clears the route.
                continue;
            }
            routed.extend(path.state.rank().and_then(|_| routed_path(path)));
            let route =
                (path.state.rank().zip(path.io.nexus.as_mut())).map(|(rank, nexus)| Route {
                    was_reset: std::mem::take(&mut nexus.was_reset),
                    link: &nexus.link.link,
                    lun: nexus.lun,
                    rank,
                    invalidations: nexus.invalidations,
                    identity_page: &nexus.identity_page,
                });
            calls.push((index, volume.set_route(path.io.route, route)));
        }
        if let Some(fences) = &mut self.fences {
            fences.set_routes(routed, spare);
        }
        self.publish();
        let configured = configured.await;
        for (index, call) in calls {
            let error = configured.clone().and(call.await).err();
            let path = &mut self.set.paths[index];
            let old_error = std::mem::replace(&mut path.io.route_error, error.map(|it| it.message));
            if path.io.route_error.is_some() && path.state.rank().is_some() {
                self.update_at(Instant::now());
            } else if path.io.route_error.is_some() || old_error.is_some() {
                self.update_at(Instant::now() + RETRY);
            }
        }
    }
}
