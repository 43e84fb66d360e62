//! The initiator role: `[[export]]` and `[[discover]]` sections, as volumes with paths.
//!
//! A `session` task keeps each portal and target logged in. A `path` task probes the LUN behind each
//! path of an export. An `export` task receives their reports, and sets the volume's routes. A `fence`
//! task runs for each set of in-doubt writes. The `reconciler` starts and stops the exports.

mod backoff;
mod connect;
pub mod discovery;
mod error;
mod export;
mod fence;
mod ib_ports;
mod iscsi;
mod limits;
mod local;
pub mod maintenance;
mod naming;
mod overrides;
mod path;
mod probe;
mod reconciler;
mod remote;
mod reservation;
mod session;
mod spelling;
mod srp;
mod transport;
mod view;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{error, info};

pub use self::error::Failure;
pub use self::fence::UncleanMarker;
pub use self::ib_ports::IbPort;
pub use self::limits::link_limits;
pub use self::local::LocalInitiator;
use self::maintenance::DisabledPaths;
use self::naming::Names;
pub use self::probe::Disk;
pub use self::reconciler::Discovery;
use self::reconciler::Reconciler;
use self::remote::Context;
use self::reservation::Registrations;
use self::spelling::ProvenSpellings;
pub use self::transport::{LoggedIn, Login};
pub use self::view::{Device, Drain, Export, ExportState, PathStatus, PathView, View};
use crate::config::{self, Hold, LunAddress};
use crate::state::{HostIdentity, StateDir, StateError};
use crate::text::escape;

const LOGOUT_TIMEOUT: Duration = Duration::from_secs(5);
/// At a stop, how long a fence that is under way may still take.
const FENCE_GRACE: Duration = Duration::from_secs(2);

/// A panic aborts the process, so no lock is ever left poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
pub struct Service {
    context: Arc<Context>,
    reconciler: Arc<Mutex<Reconciler>>,
}

impl Service {
    /// `buffer` is the memory for each remote target.
    pub fn new(local: LocalInitiator, buffer: u64, marker: UncleanMarker) -> Self {
        let (disabled, registrations) = Default::default();
        Self::with_records(local, buffer, marker, disabled, registrations)
    }

    fn with_records(
        local: LocalInitiator,
        buffer: u64,
        marker: UncleanMarker,
        disabled: DisabledPaths,
        registrations: Registrations,
    ) -> Self {
        let context = Arc::new(Context {
            local: Arc::new(local),
            buffer,
            marker,
            registrations,
            disabled,
            in_doubt: Arc::default(),
            isids: Default::default(),
            retiring: Mutex::default(),
            is_stopping: false.into(),
        });
        Self {
            reconciler: Reconciler::new(context.clone()),
            context,
        }
    }

    /// For a daemon, which continues from what earlier ones left in the state folder. This reads that
    /// folder, and so blocks.
    pub fn with_state(
        mut local: LocalInitiator,
        buffer: u64,
        state: &StateDir,
    ) -> Result<Self, StateError> {
        local.proven = ProvenSpellings::load(state)?;
        let (marker, disabled) = (UncleanMarker::open(state)?, DisabledPaths::load(state)?);
        let registrations = Registrations::load(state)?;
        let service = Self::with_records(local, buffer, marker, disabled, registrations);
        lock(&service.reconciler).names = Names::load(state)?;
        Ok(service)
    }

    /// Fails if these exports cannot replace the running ones.
    pub fn check(
        &self,
        exports: &[config::Export],
        discovers: &[config::Discover],
    ) -> Result<(), Failure> {
        let by_name = BTreeMap::from_iter(exports.iter().map(|each| (&each.name, each)));
        for (name, export) in self.exports() {
            // One of the same name is preferred anyway, and this spares a search for each export.
            let candidates =
                (by_name.get(&name)).map_or(exports, |same| std::slice::from_ref(same));
            self.check_running(&name, &export, candidates, discovers)?;
        }
        Ok(())
    }

    /// Like [`Self::check`] for one export.
    pub fn check_export(&self, new: &config::Export) -> Result<(), Failure> {
        let check =
            |running| self.check_running(&new.name, &running, std::slice::from_ref(new), &[]);
        self.export(&new.name).map_or(Ok(()), check)
    }

    fn check_running(
        &self,
        name: &str,
        export: &Export,
        candidates: &[config::Export],
        discovers: &[config::Discover],
    ) -> Result<(), Failure> {
        let Some(new) = self.successor(name, candidates, discovers) else {
            return Ok(());
        };
        let view = export.view.borrow();
        if view.config.options.journal_size() != new.options.journal_size() {
            return Err(Failure::lasting(format_args!(
                "export {name} cannot begin, end or resize replay while it runs; restart iserd for this change"
            )));
        }
        let queues = |config: &config::Export| {
            (self.context.local.engine).limit_queues(config.options.queues)
        };
        if queues(&view.config) != queues(&new) {
            return Err(Failure::lasting(format_args!(
                "export {name} cannot change `queues` while it runs; restart iserd for this change"
            )));
        }
        if let Some((pinned, disk)) = new.identity.as_ref().zip(view.device.as_ref())
            && *pinned != disk.identity
        {
            return Err(Failure::lasting(format_args!(
                "export {name} serves the disk {}, not {}; correct `identity`, or unmount and restart iserd",
                disk.identity,
                escape(pinned)
            )));
        }
        Ok(())
    }

    /// Fails if the host cannot take this identity's initiator name now. Writes are fenced under the
    /// name that sent them, and under another name a target may show other disks.
    pub fn check_name(&self, new: &HostIdentity) -> Result<(), Failure> {
        let mut views = lock(&self.context.retiring).clone();
        views.extend(self.exports().into_iter().map(|(_, export)| export.view));
        let is_iscsi = |path: &LunAddress| !path.portal.transport.is_srp();
        let name = new.initiator_name.to_lowercase();
        let is_other = self.context.local.identity().initiator_name.to_lowercase() != name;
        let serving = views.iter().find_map(|watched| {
            let view = watched.borrow();
            let depends = (is_other && view.config.paths.iter().any(is_iscsi))
                || (view.paths.iter()).any(|path| path.session.depends_on_other_name(new));
            let has_disk = watched.has_changed().is_ok() && view.device.is_some();
            (has_disk && depends).then(|| view.config.name.clone())
        });
        let unfenced = self.context.in_doubt.matching(|set| {
            is_other
                && LunAddress::from_written(&set.record.path).is_some_and(|path| is_iscsi(&path))
        });
        match serving.or(unfenced.first().map(|set| set.record.export.clone())) {
            None => Ok(()),
            Some(export) => Err(Failure::lasting(format_args!(
                "`name` under [initiator] cannot change while export {export} has sessions under the \
                 old one; remove the iSCSI and iSER exports with one reload first, or restart iserd"
            ))),
        }
    }

    /// Sessions under another name log in again.
    pub fn set_name(&self, new: HostIdentity) {
        self.context.local.identity.send_if_modified(|own| {
            let is_new = own.initiator_name != new.initiator_name;
            if is_new {
                info!("initiator name {}", new.initiator_name);
                own.initiator_name = new.initiator_name;
            }
            is_new
        });
    }

    /// Serves exactly these from now on, and changes only what differs. It does not wait.
    pub fn apply(&self, exports: &[config::Export], discovers: &[config::Discover]) {
        lock(&self.reconciler).apply(exports, discovers);
    }

    /// Like [`Self::apply`] for one export, which is new or changed.
    pub fn put(&self, export: &config::Export) {
        lock(&self.reconciler).put(export);
    }

    /// Like [`Self::apply`] without this export. The future says whether it has closed with every write
    /// flushed, and none in doubt.
    pub fn remove(&self, name: &str) -> impl Future<Output = bool> + use<> {
        let closed = OptionFuture::from(lock(&self.reconciler).remove(name));
        async { closed.await.is_none_or(|is_clean| is_clean == Ok(true)) }
    }

    /// Makes the export of this name wait for that disk, as if its config pinned it. `None` ends that.
    pub fn expect_disk(&self, name: &str, identity: Option<String>) {
        let mut reconciler = lock(&self.reconciler);
        let identities = &mut reconciler.overrides.identities;
        let earlier = match identity.clone() {
            Some(identity) => identities.insert(name.to_owned(), identity),
            None => identities.remove(name),
        };
        if earlier != identity {
            reconciler.apply_overrides(name);
        }
    }

    /// From now on no running export holds I/O for longer, and one whose I/O fails holds none.
    pub fn limit_hold(&self, longest: Duration) {
        let exports = self.exports();
        let mut reconciler = lock(&self.reconciler);
        for (name, export) in exports {
            let view = export.view.borrow();
            let hold = match view.config.options.hold {
                Hold::For(hold) if hold <= longest => continue,
                _ if view.state() == ExportState::Failed => Duration::ZERO,
                _ => longest,
            };
            reconciler.overrides.holds.insert(name, Hold::For(hold));
        }
        reconciler.reconcile();
    }

    /// By any of its names.
    pub fn export(&self, name: &str) -> Option<Export> {
        lock(&self.reconciler).export(name).cloned()
    }

    /// The export for a block device that was made under this name, for the disk of this identity.
    pub fn export_of_device(&self, name: &str, identity: &str) -> Option<Export> {
        let reconciler = lock(&self.reconciler);
        reconciler.export_of_device(name, identity).cloned()
    }

    /// In order of their names.
    pub fn exports(&self) -> Vec<(String, Export)> {
        let reconciler = lock(&self.reconciler);
        let exports = reconciler.exports();
        Vec::from_iter(exports.map(|(name, export)| (name.clone(), export.clone())))
    }

    /// Whether exports may appear without a change of the config.
    pub fn discovers(&self) -> bool {
        lock(&self.reconciler).discovers()
    }

    /// Each `[[discover]]` section's portal.
    pub fn discovery(&self) -> Vec<Discovery> {
        lock(&self.reconciler).discovery()
    }

    /// What [`Self::apply`] would make of a running export. `None` if its clients would lose it.
    pub fn successor(
        &self,
        name: &str,
        exports: &[config::Export],
        discovers: &[config::Discover],
    ) -> Option<config::Export> {
        lock(&self.reconciler).successor(name, exports, discovers)
    }

    /// Notified whenever exports may have come or gone.
    pub fn changes(&self) -> watch::Receiver<()> {
        lock(&self.reconciler).changes.subscribe()
    }

    /// Drains every export and logs out, within 25 seconds. Returns whether all was flushed, and no
    /// write is in doubt. Otherwise the next daemon starts as after a crash.
    pub async fn shutdown(&self) -> bool {
        let context = &self.context;
        context.is_stopping.store(true, Ordering::Relaxed);
        context.marker.freeze();
        self.apply(&[], &[]);
        let retiring = std::mem::take(&mut lock(&self.reconciler).retiring);
        let mut is_clean = true;
        for export in retiring {
            is_clean &= export.await.unwrap_or(false);
        }
        let grace = if is_clean {
            FENCE_GRACE
        } else {
            Duration::ZERO
        };
        is_clean &= context.in_doubt.stop(grace).await;
        lock(&context.retiring).clear();
        let _ = timeout(LOGOUT_TIMEOUT, context.isids.all_returned()).await;
        if is_clean && let Err(cause) = context.marker.mark_stopped().await {
            error!("{cause}");
        }
        is_clean
    }
}
