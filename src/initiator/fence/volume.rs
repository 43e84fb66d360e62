//! One volume's part in fencing. It adds the writes that the volume's links lose to the table, and has
//! the volume lock the blocks that other exports and a crashed daemon have left in doubt.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::driver::{InDoubtWrites, RoutedPath};
use super::machine::Fence;
use super::proof::LostSession;
use super::records::{ExportedDisk, PathRecord};
use crate::config::MAX_QUEUES;
use crate::engine::{self, Peer, Volume, WriteOrigin, Writes};
use crate::initiator::Failure;
use crate::initiator::remote::Remote;

/// For writes on a link that is no longer a route. Nothing announces their answers.
const IN_FLIGHT_POLL: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(2);

/// A link that may have writes of the volume. It keeps its session alive, so that they can be fenced.
struct UsedLink {
    origin: WriteOrigin,
    path: RoutedPath,
    _in_use: watch::Receiver<()>,
}

pub struct VolumeFences {
    remote: Arc<Remote>,
    /// By queue.
    peers: Vec<Arc<Peer>>,
    volume: Arc<Volume>,
    routes: Vec<RoutedPath>,
    /// The routes, and then the disabled paths that still work. A fence may log in through any of them.
    portals: Vec<RoutedPath>,
    links: Vec<UsedLink>,
    /// The core locks the blocks of these by itself.
    own: Vec<Arc<InDoubtWrites>>,
    /// The volume has been told to lock the blocks of these.
    inherited: Vec<Arc<InDoubtWrites>>,
}

impl VolumeFences {
    /// Locks the blocks that others have left in doubt, so call it before the volume has a route.
    /// From then on, `changed` is notified whenever [`Self::update`] is due.
    pub async fn open(
        remote: Arc<Remote>,
        peers: Vec<Arc<Peer>>,
        volume: Arc<Volume>,
        disk: ExportedDisk<'_>,
        changed: &Arc<Notify>,
    ) -> Result<Self, Failure> {
        let (table, marker) = (&remote.context.in_doubt, &remote.context.marker);
        table.listen(disk.identity, changed);
        let listed = marker.take_inherited(disk);
        if let Some((crash, end)) = marker.crash.zip(marker.quarantine_end(disk.config)) {
            let initiator_at = |portal: &_| remote.context.local.name_at(portal);
            // A path leaves the list once it has drained, and its portal may be off by now.
            let has_drained = |record: &PathRecord| {
                let is_disabled = |at| record.is_at(at) && remote.context.disabled.contains(at);
                crash.has_complete_list()
                    && !listed.contains(record)
                    && disk.config.paths.iter().any(is_disabled)
            };
            let mut fences = disk.fences_after(crash, listed.clone(), initiator_at);
            fences.retain(|(record, _)| !has_drained(record));
            for (record, proof) in fences {
                // The record was stored, so a damaged one may name any queue.
                let proof = proof.filter(|_| record.queue < MAX_QUEUES);
                // Nothing says which blocks the crashed daemon was writing.
                let whole_disk = std::iter::once(0..u64::MAX).collect();
                let entry = marker.add_path(record.clone());
                let gateway = record.port.as_ref().and_then(|port| port.gateway);
                table.insert(
                    record,
                    gateway,
                    whole_disk,
                    Fence::new(proof, end),
                    entry,
                    None,
                );
            }
        }
        let inherited = table.matching(|set| {
            let is_orphan = set.is_orphan.load(Ordering::Relaxed);
            disk.matches(&set.record) || (is_orphan && disk.may_match(&set.record))
        });
        lock_blocks(&volume, &inherited).await?;
        Ok(Self {
            peers,
            remote,
            volume,
            routes: Vec::new(),
            portals: Vec::new(),
            links: Vec::new(),
            own: Vec::new(),
            inherited,
        })
    }

    /// Call this whenever the volume is given its routes, with no wait in between.
    pub fn set_routes(&mut self, routes: Vec<RoutedPath>, disabled: Vec<RoutedPath>) {
        for path in &routes {
            if !(self.links.iter()).any(|used| used.origin.uses(&path.link.link)) {
                self.links.push(UsedLink {
                    origin: WriteOrigin::new(&self.volume, path.session.queue, &path.link.link),
                    path: path.clone(),
                    _in_use: path.session.use_link(),
                });
            }
        }
        self.portals = routes.iter().cloned().chain(disabled).collect();
        self.routes = routes;
    }

    /// Whether any write is in doubt, or is in flight on a link that is no longer a route. As of the last update.
    pub fn has_doubts(&self) -> bool {
        let is_route =
            |used: &UsedLink| self.routes.iter().any(|it| used.origin.uses(&it.link.link));
        !(self.own.is_empty() && self.inherited.is_empty() && self.links.iter().all(is_route))
    }

    /// Starts a fence for each link that has ended with unanswered writes. Returns whether a link that
    /// is no longer a route still has writes in flight.
    async fn collect_in_doubt(&mut self, disk: ExportedDisk<'_>) -> bool {
        let mut is_waiting = false;
        for used in std::mem::take(&mut self.links) {
            if (self.routes.iter()).any(|path| used.origin.uses(&path.link.link)) {
                self.links.push(used);
                continue;
            }
            let queue = used.path.session.queue;
            match self.peers[queue].writes(used.origin).await {
                Ok(Writes::Answered) => {}
                // After an error the writes count as in flight, and the core is asked again.
                Ok(Writes::InFlight) | Err(_) => {
                    is_waiting = true;
                    self.links.push(used);
                }
                Ok(Writes::InDoubt(ranges, quarantine_left)) => {
                    let (context, path) = (&self.remote.context, used.path);
                    let initiator = context.local.name_at(&path.address.portal);
                    let record = disk.record(&path.address, queue, initiator, None);
                    let (login, port) = (path.link.login, path.relative_port);
                    let proof = disk.proof(LostSession::Own { login, port }, path.address);
                    let fence = Fence::new(Some(proof), Instant::now() + quarantine_left);
                    let origin = Some((self.peers[queue].clone(), used.origin));
                    let set = (context.in_doubt).insert(
                        record,
                        path.gateway,
                        ranges,
                        fence,
                        path.entry,
                        origin,
                    );
                    path.session.require_login_after(login.number);
                    // Both come before `used` is dropped, which lets the session log in again.
                    set.set_session(path.session);
                    set.offer_portals(&disk.config.name, &self.portals);
                    self.own.push(set);
                }
            }
        }
        is_waiting
    }

    /// Unlocks the sets that have been released, and locks any that another export of the disk has added.
    async fn refresh_inherited(&mut self, disk: ExportedDisk<'_>) -> Result<(), engine::Error> {
        let new = self.remote.context.in_doubt.matching(|set| {
            let mut known = self.inherited.iter().chain(&self.own);
            disk.matches(&set.record) && !known.any(|each| std::ptr::eq(&**each, set))
        });
        if !new.is_empty() || self.inherited.iter().any(|set| set.is_released()) {
            let kept = self.inherited.iter().filter(|set| !set.is_released());
            let inherited = Vec::from_iter(kept.cloned().chain(new));
            lock_blocks(&self.volume, &inherited).await?;
            self.inherited = inherited;
        }
        Ok(())
    }

    /// Brings the table, the volume and the fences up to date. Returns when to call it again.
    pub async fn update(&mut self, disk: ExportedDisk<'_>) -> Option<Duration> {
        let mut again = self.collect_in_doubt(disk).await.then_some(IN_FLIGHT_POLL);
        self.own.retain(|set| !set.is_released());
        if let Err(cause) = self.refresh_inherited(disk).await {
            let name = &disk.config.name;
            warn!("export {name}: cannot update its blocks in doubt: {cause}");
            again = again.or(Some(RETRY));
        }
        for set in self.inherited.iter().filter(|set| set.needs_session()) {
            let address = disk.config.paths.iter().find(|at| set.record.is_at(at));
            if let Some(session) = address.and_then(|at| self.remote.first_session(at)) {
                // The crashed daemon may have had more queues than this one.
                set.set_session(session.for_queue(&self.remote, set.record.queue));
            }
        }
        // Portals are offered only for writes that are known to be this disk's. Otherwise they could
        // belong to another server.
        let sets = self.inherited.iter().chain(&self.own);
        for set in sets.filter(|set| disk.matches(&set.record)) {
            set.offer_portals(&disk.config.name, &self.portals);
        }
        again
    }

    /// Call this once the volume is closing. It waits until each write has been answered or is in the
    /// table, which may take until its command times out. Returns false if the daemon stops first.
    pub async fn close(mut self, disk: ExportedDisk<'_>) -> bool {
        self.set_routes(Vec::new(), Vec::new());
        while self.collect_in_doubt(disk).await && !self.remote.context.is_stopping() {
            sleep(IN_FLIGHT_POLL).await;
        }
        for set in &self.own {
            set.is_orphan.store(true, Ordering::Relaxed);
        }
        self.links.is_empty()
    }
}

async fn lock_blocks(volume: &Volume, sets: &[Arc<InDoubtWrites>]) -> Result<(), engine::Error> {
    let ranges = sets.iter().flat_map(|set| &set.ranges);
    volume.inherit_in_doubt(ranges).await
}
