//! The table of all in-doubt writes, and the task that drives the [`Fence`] of each set.

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{debug, error, info, warn};

use super::machine::{Fence, FenceAction, FenceEnd};
use super::marker::MarkerEntry;
use super::proof::{Evidence, Proof, is_witness, shows_other_owner};
use super::records::PathRecord;
use crate::config::LunAddress;
use crate::engine::{Peer, WriteOrigin};
use crate::initiator::probe::{Prober, find_lun};
use crate::initiator::session::{AlternatePortal, LoginSender, Session, SessionLink};
use crate::initiator::transport::queue_suffix;
use crate::initiator::{Failure, lock};
use crate::proto::scsi::{Gateway, LunId};

/// An owner cannot confirm that it is one while Ceph is slow.
const WITNESS_RETRY: Duration = Duration::from_millis(500);

/// A path that is one of the volume's routes.
#[derive(Clone)]
pub struct RoutedPath {
    pub address: LunAddress,
    pub session: Arc<Session>,
    pub link: SessionLink,
    pub lun: LunId,
    pub relative_port: Option<u16>,
    pub gateway: Option<Gateway>,
    pub entry: Option<Arc<MarkerEntry>>,
}

/// The unanswered writes of one lost session to one disk. They belong to the disk, and so outlast the
/// path and the export that sent them.
pub struct InDoubtWrites {
    /// Which disk, and by which path.
    pub record: PathRecord,
    /// In bytes.
    pub ranges: Vec<Range<u64>>,
    /// The export that sent the writes has been removed.
    pub is_orphan: AtomicBool,
    fence: Mutex<Fence>,
    /// Has the lost session's ID. This reference keeps it logging in until the fence ends.
    session: Mutex<Option<Arc<Session>>>,
    logins: LoginSender,
    /// Set if the lost session was to one of iserd's gateways. The witness is then a route to another.
    gateway: Option<Gateway>,
    witness: watch::Sender<Option<(SessionLink, LunId)>>,
}

/// Takes as long as the target holds the new session's commands.
async fn gather_evidence(proof: Box<Proof>, on: SessionLink) -> Result<Evidence, Failure> {
    let mut prober = match find_lun(on.luns.as_deref(), proof.address.lun) {
        Ok(lun) => Prober::new(&on.link, lun),
        Err(absent) => return Ok(Evidence::NoLun(absent)),
    };
    let info = prober.info().await?;
    let capacity = match proof.needs_capacity(&info) {
        true => Some(prober.capacity().await?),
        false => None,
    };
    Ok(Evidence::Lun(info, capacity))
}

impl InDoubtWrites {
    pub fn is_released(&self) -> bool {
        lock(&self.fence).is_released()
    }

    pub fn needs_session(&self) -> bool {
        lock(&self.fence).seeks_proof() && lock(&self.session).is_none()
    }

    /// Seeks the proof on the logins of this session, which must have the lost one's ID.
    pub fn set_session(&self, session: Arc<Session>) {
        if self.logins.send(session.state.borrow().up.clone()).is_ok() {
            session.subscribe(&self.logins, Vec::new(), true);
            *lock(&self.session) = Some(session);
        }
    }

    /// `routes` are the working paths of an export of this disk.
    pub fn offer_portals(&self, export: &str, routes: &[RoutedPath]) {
        let witness = self.gateway.and_then(|lost| {
            let mut gateways = routes
                .iter()
                .filter(|it| it.gateway.is_some_and(|other| is_witness(lost, other)));
            gateways.next().map(|it| (it.link.clone(), it.lun))
        });
        self.witness.send_if_modified(|old| {
            let login =
                |it: &Option<(SessionLink, LunId)>| it.as_ref().map(|it| Arc::as_ptr(&it.0.link));
            login(&witness) != login(&std::mem::replace(old, witness.clone()))
        });
        if let Some(own) = &*lock(&self.session) {
            // The other queues of its own path offer no other way.
            let is_other = |other: &Arc<Session>| {
                let is_same_path = other.portal == own.portal && other.queue != own.queue;
                other.target == own.target && !Arc::ptr_eq(other, own) && !is_same_path
            };
            let others = routes.iter().filter(|path| is_other(&path.session));
            let portals = others.map(|path| AlternatePortal {
                portal: path.link.portal.clone(),
                options: path.session.options(),
                login: path.link.login,
            });
            let mut fence = lock(&self.fence);
            let has_new = fence.handle_portals(export, portals.collect());
            own.subscribe(&self.logins, fence.alternates(), has_new);
        }
    }

    /// Returns once a witness has shown that it owns the LUN.
    async fn await_other_owner(&self, lost: Gateway) {
        let mut witnesses = self.witness.subscribe();
        loop {
            let witness = witnesses.borrow_and_update().clone();
            let ask = async {
                let (on, lun) = witness?;
                loop {
                    match Prober::new(&on.link, lun).gateway_page().await {
                        Ok(Some(page)) if shows_other_owner(lost, page) => return Some(()),
                        _ => sleep(WITNESS_RETRY).await,
                    }
                }
            };
            tokio::select! {
                biased;
                _ = witnesses.changed() => {}
                Some(()) = ask => return,
            }
        }
    }

    async fn drive(&self, mut logins: mpsc::UnboundedReceiver<Option<SessionLink>>) -> FenceEnd {
        let (mut latest, mut probe) = (None::<SessionLink>, JoinSet::new());
        let mut other_owner = pin!(OptionFuture::from(
            self.gateway.map(|it| self.await_other_owner(it).fuse())
        ));
        loop {
            let deadline = {
                let mut fence = lock(&self.fence);
                latest = latest.filter(|_| fence.uses_login());
                match (fence.poll(Instant::now()), &latest) {
                    (Some(FenceAction::End(end)), _) => return end,
                    (Some(FenceAction::Probe(proof)), Some(up)) => {
                        probe.spawn(gather_evidence(proof, up.clone()));
                    }
                    _ => {}
                }
                fence.poll_timeout()
            };
            tokio::select! {
                biased;
                Some(Ok(evidence)) = probe.join_next() => {
                    if let Err(failure) = lock(&self.fence).handle_evidence(Instant::now(), evidence) {
                        debug!("no fence of {} yet: {failure}", self.record.path);
                    }
                }
                Some(up) = logins.recv() => {
                    lock(&self.fence).handle_login(Instant::now(), up.as_ref().map(|up| up.login));
                    latest = up;
                }
                Some(()) = &mut other_owner => lock(&self.fence).handle_other_owner(),
                () = sleep_until(deadline) => {}
            }
        }
    }
}

/// Every set of in-doubt writes that has not been released.
#[derive(Default)]
pub struct InDoubtTable {
    sets: watch::Sender<Vec<Arc<InDoubtWrites>>>,
    /// Each with the identity of its disk.
    listeners: Mutex<Vec<(String, Weak<Notify>)>>,
}

impl InDoubtTable {
    /// `changed` is notified whenever a set on a disk of this identity is added or released.
    pub fn listen(&self, identity: &str, changed: &Arc<Notify>) {
        let mut listeners = lock(&self.listeners);
        listeners.retain(|each| each.1.strong_count() > 0);
        listeners.push((identity.to_owned(), Arc::downgrade(changed)));
    }

    fn notify(&self, identity: &str) {
        let listeners = lock(&self.listeners);
        let of_disk = listeners.iter().filter(|each| each.0 == identity);
        for changed in of_disk.filter_map(|each| each.1.upgrade()) {
            changed.notify_one();
        }
    }

    /// Keeps a new set until its fence ends, and `entry` with it, which tells the next daemon.
    /// `origin` is the core's own record of the writes, if this daemon sent them.
    pub fn insert(
        self: &Arc<Self>,
        record: PathRecord,
        gateway: Option<Gateway>,
        ranges: Vec<Range<u64>>,
        fence: Fence,
        entry: Option<Arc<MarkerEntry>>,
        origin: Option<(Arc<Peer>, WriteOrigin)>,
    ) -> Arc<InDoubtWrites> {
        let (logins, inbox) = mpsc::unbounded_channel();
        let writes = Arc::new(InDoubtWrites {
            record,
            ranges,
            is_orphan: AtomicBool::new(false),
            fence: Mutex::new(fence),
            session: Mutex::default(),
            logins,
            gateway,
            witness: watch::Sender::default(),
        });
        self.sets.send_modify(|sets| sets.push(writes.clone()));
        self.notify(&writes.record.identity);
        let (table, set) = (self.clone(), writes.clone());
        tokio::spawn(async move {
            let end = set.drive(inbox).await;
            table.finish(&set, end);
            // The core ends a quarantine by itself, so only a fence needs a call.
            if let Some((peer, origin)) = origin.filter(|_| end == FenceEnd::Fenced)
                && let Err(cause) = peer.fenced(origin).await
            {
                error!(
                    "export {}: the blocks in doubt stay locked until the quarantine ends: {cause}",
                    set.record.export
                );
            }
            drop(entry);
        });
        writes
    }

    fn finish(&self, set: &Arc<InDoubtWrites>, end: FenceEnd) {
        *lock(&set.session) = None;
        set.witness.send_replace(None);
        let PathRecord {
            export,
            path,
            queue,
            ..
        } = &set.record;
        let path = format!("{path}{}", queue_suffix(*queue));
        match end {
            FenceEnd::Abandoned => return,
            FenceEnd::Fenced => info!("export {export}: the lost session of {path} is fenced"),
            FenceEnd::QuarantineOver => warn!(
                "export {export}: the lost session of {path} could not be fenced, and its quarantine is over"
            ),
        }
        (self.sets).send_modify(|sets| sets.retain(|each| !Arc::ptr_eq(each, set)));
        self.notify(&set.record.identity);
    }

    pub fn matching(&self, wanted: impl Fn(&InDoubtWrites) -> bool) -> Vec<Arc<InDoubtWrites>> {
        let sets = self.sets.borrow();
        sets.iter().filter(|set| wanted(set)).cloned().collect()
    }

    /// Gives the fences `grace` to finish, and abandons the rest. Returns whether no write is in doubt.
    pub async fn stop(&self, grace: Duration) -> bool {
        let _ = timeout(grace, self.sets.subscribe().wait_for(Vec::is_empty)).await;
        let sets = self.sets.borrow();
        for set in sets.iter() {
            let PathRecord { export, path, .. } = &set.record;
            error!(
                "export {export}: an unanswered write may still land, since its session on {path} was not fenced"
            );
            lock(&set.fence).handle_stop();
            // This wakes its task, unless that has ended.
            let _ = set.logins.send(None);
        }
        sets.is_empty()
    }
}
