//! A target's LUNs. Each has its own supervisor task, so a store that is missing or hangs affects no other.

mod access;
mod alignment;
mod backing;
mod block_device;
mod gateway;
mod identity;
mod image;
mod inquiry;
mod own_devices;
mod rbd;
mod reservations;
mod shrinkage;
mod status;
mod supervisor;
pub mod wwids;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::maybe_done;
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout, timeout_at};

pub use self::identity::expect_new_store;
pub use self::own_devices::refuse_stores_on;
pub use self::status::{LunStatus, LunWatch};
use self::supervisor::{DesiredLun, LunState, LunSupervisor};
use crate::config;
use crate::engine::Error;
use crate::engine::disk::{DiskLun, DiskTarget};
use crate::state::StateDir;

/// How long a start or a reload waits for stores. One that takes longer is served when it is ready.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a reload waits for a store whose config is the same, and which at most has grown.
const UNCHANGED_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping this closes the LUN.
struct LunHandle {
    desired: watch::Sender<DesiredLun>,
    actual: watch::Receiver<LunState>,
    task: JoinHandle<Result<(), Error>>,
}

pub struct LunSet {
    target: Arc<DiskTarget>,
    state: Option<StateDir>,
    luns: BTreeMap<u16, LunHandle>,
    realm: [u8; 32],
    portal_group: u16,
    revision: u64,
}

/// The LUNs that a change concerns.
#[derive(Clone, Copy, Default)]
pub enum LunScope {
    #[default]
    All,
    One(u16),
    None,
}

impl LunScope {
    fn ids(self) -> Range<u16> {
        match self {
            Self::All => 0..u16::MAX,
            Self::One(id) => id..id.saturating_add(1),
            Self::None => 0..0,
        }
    }
}

impl LunSet {
    /// With no state folder, nothing is remembered: identities last as long as the process.
    pub async fn start(
        target: DiskTarget,
        state: Option<StateDir>,
        config: &config::Target,
    ) -> Self {
        let mut luns = Self {
            target: Arc::new(target),
            state,
            luns: BTreeMap::new(),
            realm: realm(config),
            portal_group: config.portal_group,
            revision: 0,
        };
        // It removes nothing, so it cannot fail.
        let _ = luns.apply(config, LunScope::All).await;
        luns
    }

    pub fn device(&self) -> &Arc<DiskTarget> {
        &self.target
    }

    /// The ID of the target device.
    pub fn disk(&self) -> u64 {
        self.target.id()
    }

    /// Adds, changes and removes LUNs. Stores are looked at again, since they may have grown.
    /// The error says why one that was removed may not have been flushed.
    pub async fn apply(&mut self, config: &config::Target, scope: LunScope) -> Result<(), String> {
        let (realm, portal_group) = (realm(config), config.portal_group);
        let concerns_all = (self.realm, self.portal_group) != (realm, portal_group);
        (self.realm, self.portal_group) = (realm, portal_group);
        let ids = if concerns_all { LunScope::All } else { scope }.ids();
        let wanted = Vec::from_iter(config.luns.iter().filter(|lun| ids.contains(&lun.id)));
        let mut gone = BTreeSet::from_iter(self.luns.range(ids.clone()).map(|(id, _)| *id));
        wanted.iter().for_each(|lun| _ = gone.remove(&lun.id));
        let old = BTreeMap::from_iter(gone.iter().filter_map(|id| self.luns.remove_entry(id)));
        let removed = Vec::from_iter(old.values().map(|each| each.desired.borrow().lun.clone()));
        // A supervisor logs its own failure.
        let mut closing = pin!(maybe_done(timeout(TIMEOUT, close_all(old))));
        if share_a_store(&removed, wanted.iter().copied()) {
            closing.as_mut().await;
        }

        let (began, mut unchanged) = (Instant::now(), BTreeSet::new());
        self.revision += 1;
        for lun in wanted {
            let desired = DesiredLun {
                lun: lun.clone(),
                realm,
                portal_group,
                revision: self.revision,
            };
            if let Some(handle) = self.luns.get(&lun.id) {
                if handle.desired.send_replace(desired).lun == *lun {
                    unchanged.insert(lun.id);
                }
            } else {
                let name = name_of(config, lun);
                let handle =
                    LunSupervisor::spawn(name, self.target.clone(), self.state.clone(), desired);
                self.luns.insert(lun.id, handle);
            }
        }
        closing.as_mut().await;
        for (id, handle) in self.luns.range_mut(ids) {
            let longest_wait = match unchanged.contains(id) {
                true => UNCHANGED_TIMEOUT,
                false => TIMEOUT,
            };
            let tried = handle.actual.wait_for(|now| now.revision == self.revision);
            let _ = timeout_at(began + longest_wait, tried).await;
        }
        match closing.take_output() {
            Some(Ok(closed)) => closed.map_err(|cause| cause.to_string()),
            _ => Err("a store does not answer".into()),
        }
    }

    /// The LUN, while it is served. A simulation reaches its store through this.
    pub fn lun(&self, id: u16) -> Option<Arc<DiskLun>> {
        self.luns.get(&id)?.actual.borrow().lun.clone()
    }

    pub fn watch(&self) -> Vec<(u16, LunWatch)> {
        Vec::from_iter((self.luns.iter()).map(|(id, it)| (*id, LunWatch(it.actual.clone()))))
    }

    /// Flushes and releases every store. Fails if one could not be flushed.
    pub async fn close(self) -> Result<(), Error> {
        close_all(self.luns).await
    }
}

fn name_of(target: &config::Target, lun: &config::Lun) -> String {
    format!("{} LUN {}", target.name, lun.id)
}

/// They begin to close at once.
fn close_all(luns: BTreeMap<u16, LunHandle>) -> impl Future<Output = Result<(), Error>> {
    let closing: Vec<_> = luns.into_values().map(|handle| handle.task).collect();
    async {
        let mut outcome = Ok(());
        for task in closing {
            outcome = outcome.and(task.await.unwrap_or(Ok(())));
        }
        outcome
    }
}

/// Whether a store moves from a removed LUN to another. Only then must a change wait for the removals,
/// which may hang.
pub fn share_a_store<'a>(
    removed: impl IntoIterator<Item = &'a config::Lun>,
    wanted: impl IntoIterator<Item = &'a config::Lun>,
) -> bool {
    let store = |lun: &'a config::Lun| {
        (lun.path.is_some() || lun.rbd.is_some())
            .then_some((&lun.path, lun.rbd.as_ref().map(|it| &it.image)))
    };
    let freed = HashSet::<_>::from_iter(removed.into_iter().filter_map(store));
    !freed.is_empty()
        && wanted
            .into_iter()
            .filter_map(store)
            .any(|it| freed.contains(&it))
}

/// A digest of a target's portals, and of the addresses and CHAP credentials that it admits. XCOPY is
/// allowed between targets with the same digest: whoever can log in to one as some initiator can log in to
/// the other too, so a copy grants no new access.
fn realm(target: &config::Target) -> [u8; 32] {
    let digest = |allow: &config::Allow| {
        let credential = |chap: &config::Chap| {
            let secret = Sha256::digest(chap.initiator.secret.expose());
            (chap.initiator.user.clone(), hex::encode(secret))
        };
        let chap = allow.chap.as_ref().map(|chap| {
            let old = chap.old.as_ref().map(credential);
            (credential(&chap.current), old, chap.until)
        });
        (chap, allow.from.clone())
    };
    let is_uniform = (target.allow.windows(2)).all(|pair| digest(&pair[0]) == digest(&pair[1]));
    let proofs = target.allow.iter().map(|allow| {
        let initiator = (!is_uniform).then_some(&allow.initiator);
        format!("{initiator:?} {:?}", digest(allow))
    });
    let portals = target.listen.iter().map(ToString::to_string);
    let facts = Vec::from_iter(BTreeSet::from_iter(portals.chain(proofs)));
    Sha256::digest(facts.join("\n")).into()
}
