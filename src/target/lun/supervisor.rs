//! The task behind one LUN: it opens the store, tries again while that fails, applies reloads, watches
//! the store's length, and saves reservations. `rbd` does all that for a store in Ceph.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{error, info, warn};

use super::backing::{BackingStore, StoreChange, size_warning};
use super::identity::StoreRecord;
use super::inquiry::{self, padded};
use super::status::damage;
use super::wwids::WwidClaim;
use super::{LunHandle, LunStatus, reservations, shrinkage};
use crate::config::Naa;
use crate::control::status::Ownership;
use crate::descriptors::{Lease, Purpose};
use crate::engine::disk::{DiskLun, DiskTarget, Reservations, SaveOutcome};
use crate::engine::{Error, LunArgs, LunSettings};
use crate::problem::Outage;
use crate::state::StateDir;
use crate::text::{escape_path, format_size};
use crate::{blocking, config};

const RETRY: Duration = Duration::from_secs(2);
/// How often the store's length is checked. I/O detects shrinkage by itself. The timer is for the log and
/// the record, and for a device that shrinks and grows again while it is idle.
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);

/// What the config asks of a LUN. Each reload makes a new revision, even if nothing differs.
#[derive(Clone)]
pub struct DesiredLun {
    pub lun: config::Lun,
    pub realm: [u8; 32],
    pub portal_group: u16,
    pub revision: u64,
}

impl DesiredLun {
    pub fn settings(&self, size: u64) -> LunSettings {
        LunSettings {
            size,
            realm: self.realm,
            throttle: self.lun.throttle.into(),
            read_only: self.lun.read_only.into(),
            write_cache: self.lun.write_cache.into(),
        }
    }

    fn status(&self, error: Option<String>) -> LunStatus {
        LunStatus {
            id: self.lun.id,
            path: self.lun.path.clone(),
            image: self.lun.rbd.as_ref().map(|it| it.image.clone()),
            block_size: self.lun.block_size,
            throttle: self.lun.throttle,
            error,
            ..LunStatus::default()
        }
    }
}

#[derive(Clone)]
pub struct LunState {
    /// The last desired state that the supervisor has tried to reach.
    pub revision: u64,
    pub status: LunStatus,
    pub lun: Option<Arc<DiskLun>>,
    /// Why the last change of reservations was refused. A reload clears it.
    pub save_error: Option<String>,
    /// What the latest look at the open store found.
    damage: Option<String>,
    pub outage: Outage,
}

impl LunState {
    /// Call it after a change of any of the errors.
    fn record_outage(&mut self) {
        let errors = [&self.damage, &self.status.error, &self.save_error];
        let error = errors.into_iter().find_map(Clone::clone);
        self.outage.record(error.is_some(), error);
    }
}

/// What `status` shows of a LUN that is open, whatever its store.
pub struct Serving {
    pub lun: Arc<DiskLun>,
    pub size: u64,
    pub serial: String,
    pub wwid: Naa,
    pub ownership: Option<Ownership>,
}

struct OpenLun {
    serving: Serving,
    backing: Arc<BackingStore>,
    _wwid: WwidClaim,
    portal_group: u16,
    /// Less than `size` once the store has shrunk.
    intact: u64,
}

pub struct LunSupervisor {
    pub(super) name: String,
    pub(super) target: Arc<DiskTarget>,
    state: Option<StateDir>,
    pub(super) desired_state: watch::Receiver<DesiredLun>,
    actual: watch::Sender<LunState>,
    logged_error: Option<String>,
    logged_warning: Option<String>,
    /// The store is not opened again until this has been saved.
    unsaved_shrinkage: Option<StoreRecord>,
    /// Kept while the store is opened again, so that no waiting LUN takes its place.
    descriptors: Option<Lease>,
    /// Serializes this LUN's blocking work, which goes on even if the supervisor stops waiting for it.
    blocking_lock: Arc<Mutex<()>>,
}

impl LunSupervisor {
    pub fn spawn(
        name: String,
        target: Arc<DiskTarget>,
        state: Option<StateDir>,
        desired: DesiredLun,
    ) -> LunHandle {
        let (actual, receiver) = watch::channel(LunState {
            revision: 0,
            status: desired.status(Some("its store has not opened yet".into())),
            lun: None,
            save_error: None,
            damage: None,
            outage: Outage::default(),
        });
        let (desired, desired_state) = watch::channel(desired);
        let supervisor = Self {
            name,
            target,
            state,
            desired_state,
            actual,
            logged_error: None,
            logged_warning: None,
            unsaved_shrinkage: None,
            descriptors: None,
            blocking_lock: Arc::default(),
        };
        LunHandle {
            task: tokio::spawn(supervisor.run()),
            desired,
            actual: receiver,
        }
    }

    /// Runs until the handle is dropped. Fails if the last store that it served could not be flushed.
    async fn run(mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        while self.desired_state.has_changed().is_ok() {
            let mut desired = self.desired_state.borrow_and_update().clone();
            let opened = match desired.lun.rbd.clone() {
                Some(rbd) => {
                    self.descriptors = None;
                    // Boxed, so that the task of every other LUN stays small.
                    Box::pin(self.serve_image(&mut desired, &rbd))
                        .await
                        .map(|()| None)
                }
                None => self.open(&desired).await,
            };
            match opened {
                Ok(None) => {}
                Ok(Some(mut served)) => {
                    self.check_size(&mut served, &desired.lun).await;
                    self.report(
                        &desired,
                        Some(&served.serving),
                        served.backing.shortfall.clone(),
                    );
                    self.serve(&mut served, desired.clone()).await;
                    outcome = self.close(served, desired.lun.id).await;
                }
                Err(cause) => {
                    self.descriptors = None;
                    self.report(&desired, None, Some(cause.to_string()));
                    tokio::select! {
                        biased;
                        _ = self.desired_state.changed() => {}
                        () = sleep(RETRY) => {}
                    }
                }
            }
        }
        outcome
    }

    async fn close(&mut self, mut served: OpenLun, id: u16) -> Result<(), Error> {
        self.measure(&mut served).await;
        self.withdraw();
        // Both descriptors must be closed before another LUN can lock the store. Ours closes on
        // another thread, and the LUN goes offline without waiting for it.
        let (backing, is_simulated) = (served.backing, self.is_simulated());
        let release = async {
            if !is_simulated {
                // If this fails, dropping the store tries another way.
                let _ = blocking::run_apart(move || drop(backing)).await;
            }
        };
        let ((), closed, saved) =
            tokio::join!(release, served.serving.lun.close(), self.save_shrinkage());
        let name = &self.name;
        if let Err(cause) = saved {
            warn!("{name}: the loss of its blocks is not on record: {cause}");
        }
        info!("{name} is no longer served");
        closed.map_err(|cause| {
            error!("{name}: the last flush of its store failed: {cause}");
            let message = format!("LUN {id}: {cause}");
            Error { message, ..cause }
        })
    }

    /// The LUN is about to close.
    pub(super) fn withdraw(&self) {
        self.actual.send_modify(|actual| actual.lun = None);
    }

    pub(super) fn log_opening(&self, serving: &Serving, store: &str) {
        let Serving { wwid, serial, .. } = serving;
        let (name, size) = (&self.name, format_size(serving.size));
        info!("{name} serves {size} of {store}, with WWID {wwid} and serial number {serial}");
    }

    fn is_simulated(&self) -> bool {
        self.target.engine().is_simulated()
    }

    pub(super) fn report(
        &mut self,
        desired: &DesiredLun,
        served: Option<&Serving>,
        error: Option<String>,
    ) {
        let name = &self.name;
        match error.as_ref().filter(|_| error != self.logged_error) {
            Some(error) if served.is_some() => warn!("{name}: {error}"),
            Some(error) => error!("{name} is down, and will be tried again: {error}"),
            None => {}
        }
        self.logged_error.clone_from(&error);
        let mut status = desired.status(error);
        if let Some(served) = served {
            status.served = true;
            status.size = served.size;
            status.serial.clone_from(&served.serial);
            status.wwid = Some(served.wwid.clone());
            status.ownership = served.ownership;
        }
        self.actual.send_modify(|actual| {
            *actual = LunState {
                revision: desired.revision,
                status,
                lun: served.map(|served| served.lun.clone()),
                save_error: None,
                damage: actual.damage.take().filter(|_| served.is_some()),
                outage: actual.outage.clone(),
            };
            actual.record_outage();
        });
    }

    /// Runs `work` on another thread. A simulation must stay on one thread, so there it runs in place.
    async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Option<&StateDir>) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if self.is_simulated() {
            return work(self.state.as_ref());
        }
        let (state, lock) = (self.state.clone(), self.blocking_lock.clone());
        let guard = lock.lock_owned().await;
        // A tuple is dropped in order, so an abandoned store is closed before the next open begins.
        let work = move || (work(state.as_ref()), guard);
        blocking::run_apart(work).await?.0
    }

    /// Like [`Self::run_blocking`], but `None` if the desired state changes first. A disk that hangs must
    /// not keep old access rules in force.
    async fn run_unless_changed<T: Send + 'static>(
        &self,
        work: impl FnOnce(Option<&StateDir>) -> io::Result<T> + Send + 'static,
    ) -> Option<io::Result<T>> {
        let mut desired_state = self.desired_state.clone();
        tokio::select! {
            biased;
            _ = desired_state.changed(), if !self.is_simulated() => None,
            outcome = self.run_blocking(work) => Some(outcome),
        }
    }

    /// `None` if the desired state changed meanwhile.
    async fn open(&mut self, desired: &DesiredLun) -> io::Result<Option<OpenLun>> {
        self.save_shrinkage().await?;
        self.descriptors = None;
        let count = BackingStore::descriptor_count(&desired.lun);
        self.descriptors = Some(Lease::take(Purpose::Store, count)?);
        let (config, simulated) = (desired.lun.clone(), self.is_simulated());
        let opening = self.run_unless_changed(move |state| {
            let backing = BackingStore::open(config, state, simulated)?;
            let state = state.filter(|_| backing.is_persistent());
            let saved = state.map_or(Ok(None), |state| {
                reservations::load(state, &backing.reservations_key())
            });
            Ok((backing, saved.map_err(io::Error::other)?))
        });
        let Some(opened) = opening.await else {
            return Ok(None);
        };
        let (mut backing, saved) = opened?;
        let naa = inquiry::naa(&desired.lun, &backing.serial);
        let wwid = WwidClaim::take(naa, &self.name, &desired.lun).await?;
        let size = backing.traits.settings.size;
        let args = LunArgs {
            settings: desired.settings(size),
            id: desired.lun.id,
            saves_reservations: (self.state.is_some() && backing.is_persistent()).into(),
            name: padded(&self.name),
            ..inquiry::describe(desired, &backing.serial, backing.traits)
        };
        let [store, for_flushes] = backing.descriptors()?;
        let lun = (self.target).open_lun(&args, store, for_flushes, saved.as_ref());
        let lun = lun.await.map_err(io::Error::other)?;
        let store = (desired.lun.path.as_deref()).map_or("memory".into(), escape_path);
        let serving = Serving {
            lun: Arc::new(lun),
            size,
            serial: backing.serial.clone(),
            wwid: wwid.0.clone(),
            ownership: None,
        };
        self.log_opening(&serving, &store);
        Ok(Some(OpenLun {
            serving,
            backing: Arc::new(backing),
            _wwid: wwid,
            portal_group: desired.portal_group,
            intact: size,
        }))
    }

    /// Returns when the LUN must be closed, for good or to be opened again.
    async fn serve(&mut self, served: &mut OpenLun, mut desired: DesiredLun) {
        let mut ticks = interval(MEASURE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                changed = self.desired_state.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    desired = self.desired_state.borrow_and_update().clone();
                    let error = match self.reload(served, &desired).await {
                        Ok(false) => return,
                        outcome => outcome.err().map(|cause| cause.to_string()),
                    };
                    self.check_size(served, &desired.lun).await;
                    self.report(&desired, Some(&served.serving), error);
                }
                unsaved = served.serving.lun.unsaved_reservations() => match unsaved {
                    Ok(reservations) => self.save_reservations(served, reservations).await,
                    Err(cause) => return warn!("{} will be opened again: {cause}", self.name),
                },
                _ = ticks.tick(), if served.backing.is_persistent() => {
                    self.check_size(served, &desired.lun).await;
                    // A reload must not wait for a state folder that hangs. The next tick retries a failure.
                    let mut desired_state = self.desired_state.clone();
                    tokio::select! {
                        biased;
                        _ = desired_state.changed() => {}
                        _ = self.save_shrinkage() => {}
                    }
                }
            }
        }
    }

    async fn check_size(&mut self, served: &mut OpenLun, config: &config::Lun) {
        let length = self.measure(served).await;
        let warning = length.and_then(|length| size_warning(config, served.serving.size, length));
        if let Some(text) = warning.as_ref().filter(|_| warning != self.logged_warning) {
            warn!("{}: {text}", self.name);
        }
        self.logged_warning = warning;
    }

    /// Returns the store's length. If it has shrunk, that is logged and left for [`Self::save_shrinkage`].
    async fn measure(&mut self, served: &mut OpenLun) -> Option<u64> {
        let failed = |cause| warn!("{}: cannot measure its store: {cause}", self.name);
        let stats = served.serving.lun.stats().await.map_err(failed).ok()?;
        if stats.intact < served.intact {
            served.intact = stats.intact;
            self.unsaved_shrinkage = served.backing.shrinkage(served.serving.size, stats.intact);
            let cause = shrinkage::describe(served.serving.size, &stats).unwrap_or_default();
            error!("{}: {cause}", self.name);
        }
        let damage = damage(served.serving.size, &stats);
        if damage != self.actual.borrow().damage {
            self.actual.send_modify(|actual| {
                actual.damage = damage;
                // Until the store is reported as served, the LUN stays down.
                if actual.lun.is_some() {
                    actual.record_outage();
                }
            });
        }
        Some(stats.length)
    }

    async fn save_shrinkage(&mut self) -> io::Result<()> {
        if let Some(record) = self.unsaved_shrinkage.clone() {
            self.run_blocking(move |state| record.save(state)).await?;
            self.unsaved_shrinkage = None;
        }
        Ok(())
    }

    /// Applies a new desired state to the open LUN. False if the store must be opened again: the config
    /// names another one or needs other flags, or it has shrunk.
    async fn reload(&mut self, served: &mut OpenLun, desired: &DesiredLun) -> io::Result<bool> {
        self.measure(served).await;
        if served.intact < served.serving.size
            || !served.backing.matches(&desired.lun)
            || served.portal_group != desired.portal_group
        {
            return Ok(false);
        }
        // Settings come before any access to the store: write protection must not wait for one that hangs.
        let configure = async |size| {
            let configured = served.serving.lun.configure(&desired.settings(size)).await;
            configured.map_err(io::Error::other)
        };
        configure(served.serving.size).await?;
        let (backing, config, size) = (
            served.backing.clone(),
            desired.lun.clone(),
            served.serving.size,
        );
        let refresh = self.run_unless_changed(move |state| backing.refresh(&config, size, state));
        match refresh.await.unwrap_or(Ok(StoreChange::None))? {
            StoreChange::None => {}
            StoreChange::Grown(size) => {
                configure(size).await?;
                (served.serving.size, served.intact) = (size, size);
                info!("{} has grown to {}", self.name, format_size(size));
            }
            StoreChange::Replaced => return Ok(false),
        }
        Ok(true)
    }

    async fn save_reservations(&self, served: &OpenLun, unsaved: Reservations) {
        let key = served.backing.reservations_key();
        let saving = self.run_unless_changed(move |state| {
            let state = state.ok_or_else(|| io::Error::other("there is no state folder"))?;
            reservations::save(state, &key, unsaved).map_err(io::Error::other)
        });
        // The core offers them again until it is told the outcome.
        let Some(outcome) = saving.await else { return };
        let refused = |cause| format!("a change of reservations was refused: {cause}");
        let refusal = outcome.err().map(refused);
        let outcome = refusal
            .as_ref()
            .map_or(SaveOutcome::Done, |_| SaveOutcome::Failed);
        self.actual.send_modify(|actual| {
            if let Some(text) = refusal.as_ref().filter(|_| refusal != actual.save_error) {
                error!("{}: {text}", self.name);
            }
            actual.save_error = refusal;
            actual.record_outage();
        });
        served.serving.lun.reservations_saved(outcome);
    }
}
