//! An export's part in persistent reservations: it keeps I/O off the paths that are not registered, stops the
//! writes of a fenced host, and lends its paths to commands.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::{ExportTask, PathIo};
use crate::control::reservation as report;
use crate::engine::VolumeArgs;
use crate::initiator::Failure;
use crate::initiator::path::{Path, PathState};
use crate::initiator::reservation::{
    Access, DiskRegistration, Holder, LentPaths, LinkNexus, PathsRequest, Registrar, State,
    Takeover,
};

/// Between two attempts to move the reservation to a path that works.
const TAKEOVER_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Reserving {
    pub registrar: Registrar,
    /// That of the adopted disk.
    disk: Option<(Arc<DiskRegistration>, watch::Receiver<State<LinkNexus>>)>,
    upheavals: u64,
    /// As of the last update.
    pub registration: Option<report::Registration>,
    /// A conflict is to be expected, since another host's reservation admits no registrant.
    is_shut_out: bool,
    pub requests: (mpsc::Sender<PathsRequest>, mpsc::Receiver<PathsRequest>),
    /// It is answered after the next update.
    request: Option<oneshot::Sender<LentPaths>>,
    /// Its session may hold the reservation, and so is kept even if its path is removed.
    last_routed: Option<Holder>,
    /// At most one.
    takeover: JoinSet<Result<(), Failure>>,
    takeover_error: Option<String>,
    next_takeover: Instant,
}

impl Reserving {
    pub fn new(registrar: Registrar) -> Self {
        Self {
            registrar,
            disk: None,
            upheavals: 0,
            registration: None,
            is_shut_out: false,
            requests: mpsc::channel(1),
            request: None,
            last_routed: None,
            takeover: JoinSet::new(),
            takeover_error: None,
            next_takeover: Instant::now(),
        }
    }

    /// It is safe to cancel.
    pub async fn next_event(&mut self) {
        let changed = async { self.disk.as_mut()?.1.changed().await.ok() };
        tokio::select! {
            biased;
            Some(()) = changed => {}
            Some(request) = self.requests.1.recv() => self.request = Some(request),
            Some(Ok(result)) = self.takeover.join_next() => {
                self.takeover_error = result.err().map(|it| it.message);
                self.next_takeover = Instant::now() + TAKEOVER_PAUSE;
            }
        }
    }

    /// Lets go of every session.
    pub async fn close(&mut self) {
        self.takeover.shutdown().await;
        self.last_routed = None;
    }

    pub fn restrict(&self, args: VolumeArgs) -> VolumeArgs {
        let is_fenced = self.registration.as_ref().map(|it| it.fenced.is_some());
        VolumeArgs {
            fenced: (is_fenced == Some(true)).into(),
            probes_conflicts: (is_fenced == Some(false) && !self.is_shut_out).into(),
            ..args
        }
    }

    fn nexus(&self, path: &Path<PathIo>) -> Option<LinkNexus> {
        let nexus = path.io.nexus.as_ref()?;
        Some((self.registrar).nexus(&path.io.session, &nexus.link.link, nexus.lun))
    }
}

impl ExportTask {
    /// Withholds each path on which the host, although it has a key, is not registered or may not write.
    pub(super) fn apply_registration(&mut self) {
        let (own, Some(adopted)) = (&mut self.reserving, &self.set.adopted) else {
            return;
        };
        let disk = own.registrar.of(&adopted.disk.info, &adopted.found_at);
        let mut changes = disk.state.subscribe();
        let state = changes.borrow_and_update();
        let must_check = std::mem::replace(&mut own.upheavals, state.upheavals) != state.upheavals;
        own.registration = state.record.as_ref().map(|record| record.report());
        own.is_shut_out = false;
        for path in &mut self.set.paths {
            path.wants_probe |= must_check;
            let nexus = state.registered().and_then(|_| own.nexus(path));
            path.withheld = nexus.and_then(|nexus| {
                let problem = match state.access(&nexus) {
                    Some(Access::Full) => return None,
                    Some(Access::ShutOut) => {
                        own.is_shut_out = true;
                        return None;
                    }
                    Some(Access::Spare) => own.takeover_error.clone(),
                    None => (path.io.nexus.as_ref()).and_then(|it| it.unregistered.clone()),
                };
                Some(problem.map_or(PathState::Spare, PathState::Blocked))
            });
        }
        drop(state);
        own.disk = Some((disk, changes));
    }

    /// Moves the host's reservation to a spare path if no other is left.
    pub(super) fn keep_reservation_usable(&mut self) {
        let (own, paths) = (&mut self.reserving, &self.set.paths);
        let Some((disk, _)) = own.disk.as_ref().filter(|_| own.registration.is_some()) else {
            own.last_routed = None;
            return;
        };
        let holder = |path: &Path<PathIo>| (path.io.session.clone(), path.address.clone());
        if let Some(routed) = paths.iter().find(|it| it.state.rank().is_some()) {
            (own.takeover_error, own.next_takeover) = (None, Instant::now());
            own.last_routed = Some(holder(routed));
            return;
        }
        let access = |path| {
            own.nexus(path)
                .and_then(|it| disk.state.borrow().access(&it))
        };
        let (spares, others): (Vec<_>, _) =
            (paths.iter()).partition(|it| access(it) == Some(Access::Spare));
        let takeover = spares.into_iter().find_map(|spare| {
            let is_usable = spare.withheld.as_ref() == Some(&spare.state);
            (is_usable && own.takeover.is_empty()).then_some(Takeover {
                registrar: own.registrar.clone(),
                disk: disk.clone(),
                nexus: own.nexus(spare)?,
                session: spare.io.session.clone(),
                link: spare.io.nexus.as_ref()?.link.clone(),
                info: spare.probe.disk()?.info.clone(),
                holders: (others.iter().copied().map(holder))
                    .chain(own.last_routed.clone())
                    .collect(),
            })
        });
        match (takeover, own.next_takeover) {
            (None, _) => {}
            (Some(_), due) if Instant::now() < due => self.update_at(due),
            (Some(takeover), _) => drop(own.takeover.spawn(takeover.run())),
        }
    }

    /// Call this last in an update, so that the volume is as the registration says when a command goes on.
    pub(super) fn lend_paths(&mut self) {
        let Some(request) = self.reserving.request.take() else {
            return;
        };
        let (own, set) = (&self.reserving, &self.set);
        let mut paths = Vec::from_iter(
            set.paths
                .iter()
                .filter(|it| set.matching_disk(it).is_some()),
        );
        paths.sort_by_key(|path| (path.state.rank().is_none(), self.preference(path)));
        let _ = request.send(LentPaths {
            disk: own.disk.as_ref().map(|(disk, _)| disk.clone()),
            paths: paths.into_iter().filter_map(|it| own.nexus(it)).collect(),
            is_moving: !own.takeover.is_empty(),
            is_identified: (set.adopted.as_ref())
                .is_some_and(|it| it.disk.info.unreadable.is_none()),
        });
    }
}
