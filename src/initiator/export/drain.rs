//! Drains an export's disabled paths: their commands end, their writes are flushed, and none is in doubt.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{error, info, warn};

use super::{ExportTask, PathIo};
use crate::engine::{self, RouteDrain};
use crate::initiator::path::{Path, PathId, ProbeResult};
use crate::initiator::view::Drain;

/// Nothing announces the end of a route's commands.
const POLL: Duration = Duration::from_millis(20);

/// How far the drain of one path on one queue has come.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) enum Step {
    #[default]
    Commands,
    OwnFlush,
    /// The path could not flush its writes, so the volume does that on another.
    VolumeFlush,
    /// With the outcome of the flush.
    Fence(Result<(), String>),
    Ended(Result<(), String>),
}

impl Step {
    /// Whether the core still has the path's route.
    fn keeps_route(&self) -> bool {
        matches!(self, Self::Commands | Self::OwnFlush)
    }
}

/// Of one address, on all queues. `None` if it is enabled.
pub(super) fn progress(queues: &[Path<PathIo>]) -> Option<Drain> {
    let of_queue = |path: &Path<PathIo>| match &path.io.drain {
        Step::Commands => Drain::Commands,
        Step::OwnFlush | Step::VolumeFlush => Drain::Flush,
        Step::Fence(_) => Drain::Fence,
        Step::Ended(Err(cause)) => Drain::Failed(cause.clone()),
        Step::Ended(Ok(())) => Drain::Done,
    };
    queues
        .iter()
        .filter(|it| it.is_disabled)
        .map(of_queue)
        .min()
}

impl ExportTask {
    /// Takes over which paths are disabled.
    pub(super) fn follow_disabled(&mut self) {
        self.disabled.mark_unchanged();
        let (name, disabled) = (&self.set.config.name, &self.remote.context.disabled);
        for path in &mut self.set.paths {
            let is_disabled = disabled.contains(&path.address);
            if is_disabled == path.is_disabled {
                continue;
            }
            path.is_disabled = is_disabled;
            path.io.drain = Step::default();
            path.io.session_use = path.io.session.use_for_path(is_disabled);
            if is_disabled {
                continue;
            }
            let address = &path.address;
            match path.probe {
                _ if path.io.route.queue > 0 => {}
                ProbeResult::SessionDown => {
                    warn!("export {name}: path is enabled, but down: {address}")
                }
                _ => info!("export {name}: path is enabled: {address}"),
            }
            // No command has gone there that would have met the news of a swapped disk.
            (path.probe, path.wants_probe) = (ProbeResult::Unknown, true);
            // At once, or a command that disables it again could take the last drain for its own.
            self.view.send_modify(|view| {
                let shown = view
                    .paths
                    .iter_mut()
                    .filter(|it| it.address == path.address);
                shown.for_each(|it| it.drain = None);
            });
        }
    }

    pub(super) fn handle_drain_flush(&mut self, id: PathId, outcome: Result<(), engine::Error>) {
        let path = self.set.get_mut(id);
        if let Some(path) = path.filter(|path| path.io.drain == Step::VolumeFlush) {
            path.io.drain = Step::Fence(outcome.map_err(|cause| cause.to_string()));
        }
    }

    /// Takes the next step with each route that is being drained. The other routes have been set.
    pub(super) async fn drain_routes(&mut self) {
        let (mut unflushed, mut is_busy) = (Vec::new(), false);
        for path in &mut self.set.paths {
            if !path.is_disabled || !path.io.drain.keeps_route() {
                continue;
            }
            let Some(volume) = self.volume.clone() else {
                path.io.drain = Step::Fence(Ok(()));
                continue;
            };
            path.io.drain = match volume.drain_route(path.io.route).await {
                // After an error the core is asked again.
                Ok(RouteDrain::Commands) | Err(_) => Step::Commands,
                Ok(RouteDrain::Flush) => Step::OwnFlush,
                Ok(RouteDrain::Done) => Step::Fence(Ok(())),
                Ok(RouteDrain::Lost) => Step::Fence(Err("the target may have lost them".into())),
                Ok(RouteDrain::Unflushed) => {
                    path.io.drain = Step::OwnFlush;
                    unflushed.push((path, volume));
                    continue;
                }
            };
            is_busy |= path.io.drain.keeps_route();
        }
        // Another drain may yet flush those writes, and leave no path for a flush of the volume.
        if is_busy {
            return self.update_at(Instant::now() + POLL);
        }
        for (path, volume) in unflushed {
            let id = path.id;
            (self.drain_flushes).spawn(async move { (id, volume.internal_flush().await) });
            path.io.drain = Step::VolumeFlush;
        }
    }

    /// Ends the drains that only waited for fences. The fences have been updated.
    pub(super) async fn end_drains(&mut self) {
        let is_due = |path: &Path<PathIo>| matches!(path.io.drain, Step::Fence(_));
        let has_doubts = || self.fences.as_ref().is_some_and(|it| it.has_doubts());
        if self.set.paths.iter().any(is_due) && !has_doubts() {
            // After a crash, a path on record would need a fence through a portal that is off.
            for path in self.set.paths.iter_mut().filter(|path| is_due(path)) {
                (path.io.entry, path.io.recorded_port) = (None, None);
            }
            if let Err(cause) = self.remote.context.marker.save().await {
                warn!("the unclean-shutdown marker is out of date: {cause}");
            }
            for queues in self.set.paths.chunks_mut(self.queues.len()) {
                let before = progress(queues);
                for path in queues.iter_mut() {
                    if let Step::Fence(outcome) = &path.io.drain {
                        path.io.drain = Step::Ended(outcome.clone());
                    }
                }
                let (name, address) = (&self.set.config.name, &queues[0].address);
                match progress(queues).filter(|now| Some(now) != before.as_ref()) {
                    Some(Drain::Done) => info!("export {name}: path is disabled: {address}"),
                    Some(Drain::Failed(cause)) => error!(
                        "export {name}: path is disabled: {address}; the flush of its writes failed: {cause}"
                    ),
                    _ => {}
                }
            }
        }
        if self.set.paths.iter().any(|path| path.is_disabled) {
            self.publish();
        }
    }
}
