//! The task behind one LUN: it opens the store, tries again while that fails, applies reloads, watches
//! the store's length, and saves reservations.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{error, info, warn};

use super::backing::{Backing, Change, size_warning};
use super::identity::Identity;
use super::reservations;
use super::shrinkage::{self, Loss};
use super::{Kept, LunStatus};
use crate::config;
use crate::engine::disk::{DiskLun, DiskTarget, Reservations};
use crate::engine::{Error, sys};
use crate::state::StateDir;
use crate::text::{escape_path, format_size};

const RETRY: Duration = Duration::from_secs(2);
/// I/O finds a loss by itself. This is for the log and the record, and for a device that shrinks and
/// grows again while it is idle.
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Wish {
    pub lun: config::Lun,
    pub realm: [u8; 32],
    pub revision: u64,
}

impl Wish {
    fn settings(&self, size: u64) -> sys::iserd_lun_settings {
        sys::iserd_lun_settings {
            size,
            realm: self.realm,
            read_only: self.lun.read_only.into(),
            write_cache: self.lun.write_cache.into(),
        }
    }

    fn status(&self, error: Option<String>) -> LunStatus {
        LunStatus {
            id: self.lun.id,
            path: self.lun.path.clone(),
            block_size: self.lun.block_size,
            error,
            ..LunStatus::default()
        }
    }
}

#[derive(Clone)]
pub struct Condition {
    /// Of the last wish that was tried.
    pub revision: u64,
    pub status: LunStatus,
    pub lun: Option<Arc<DiskLun>>,
    /// Why the last change of reservations was refused. A reload clears it.
    pub save_error: Option<String>,
}

struct Served {
    lun: Arc<DiskLun>,
    backing: Arc<Backing>,
    identity: Identity,
    size: u64,
    /// Less than `size` once the store has shrunk.
    intact: u64,
}

pub struct Keeper {
    name: String,
    target: Arc<DiskTarget>,
    state: Option<StateDir>,
    wishes: watch::Receiver<Wish>,
    condition: watch::Sender<Condition>,
    logged_error: Option<String>,
    logged_warning: Option<String>,
    /// The store is not opened again before the state folder has this.
    unrecorded: Option<Loss>,
    /// Held by blocking work, which may outlast the wait for it.
    turn: Arc<Mutex<()>>,
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

impl Keeper {
    pub fn spawn(
        name: String,
        target: Arc<DiskTarget>,
        state: Option<StateDir>,
        wish: Wish,
    ) -> Kept {
        let (condition, receiver) = watch::channel(Condition {
            revision: 0,
            status: wish.status(Some("its store has not opened yet".into())),
            lun: None,
            save_error: None,
        });
        let (wish, wishes) = watch::channel(wish);
        let keeper = Self {
            name,
            target,
            state,
            wishes,
            condition,
            logged_error: None,
            logged_warning: None,
            unrecorded: None,
            turn: Arc::default(),
        };
        Kept {
            task: tokio::spawn(keeper.run()),
            wish,
            condition: receiver,
        }
    }

    /// Fails if the last store that it served could not be flushed.
    async fn run(mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        while self.wishes.has_changed().is_ok() {
            let wish = self.wishes.borrow_and_update().clone();
            match self.open(&wish).await {
                Ok(None) => {}
                Ok(Some(mut served)) => {
                    self.check_size(&mut served, &wish.lun).await;
                    self.report(&wish, Some(&served), served.backing.shortfall.clone());
                    self.serve(&mut served, wish.clone()).await;
                    self.measure(&mut served).await;
                    self.condition.send_modify(|condition| condition.lun = None);
                    // Our descriptor goes first, so that the last close, which may wait, is the core's.
                    drop(served.backing);
                    let (closed, _) = tokio::join!(served.lun.close(), self.record_loss());
                    outcome = closed.map_err(|cause| Error {
                        message: format!("LUN {}: {cause}", wish.lun.id),
                        ..cause
                    });
                    info!("{} is no longer served", self.name);
                }
                Err(cause) => {
                    self.report(&wish, None, Some(cause.to_string()));
                    tokio::select! {
                        biased;
                        _ = self.wishes.changed() => {}
                        () = sleep(RETRY) => {}
                    }
                }
            }
        }
        outcome
    }

    fn report(&mut self, wish: &Wish, served: Option<&Served>, error: Option<String>) {
        match (&error, served) {
            _ if error == self.logged_error => {}
            (Some(error), None) => {
                error!("{} is down, and will be tried again: {error}", self.name)
            }
            (Some(error), Some(_)) => warn!("{}: {error}", self.name),
            (None, _) => {}
        }
        self.logged_error.clone_from(&error);
        let mut status = wish.status(error);
        if let Some(served) = served {
            status.served = true;
            status.size = served.size;
            status.serial.clone_from(&served.identity.serial);
        }
        self.condition.send_replace(Condition {
            revision: wish.revision,
            status,
            lun: served.map(|served| served.lun.clone()),
            save_error: None,
        });
    }

    /// Runs what may wait for a disk on another thread; in a simulation, which has one thread, here.
    async fn in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(Option<&StateDir>) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if self.target.0.engine().is_simulated() {
            return work(self.state.as_ref());
        }
        let (state, turn) = (self.state.clone(), self.turn.clone().lock_owned().await);
        let work = move || {
            let _turn = turn;
            work(state.as_ref())
        };
        tokio::task::spawn_blocking(work).await?
    }

    /// The same, but `None` if a newer wish comes first: a disk that hangs must not keep old access
    /// rules in force.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Option<&StateDir>) -> io::Result<T> + Send + 'static,
    ) -> Option<io::Result<T>> {
        let mut wishes = self.wishes.clone();
        tokio::select! {
            biased;
            _ = wishes.changed(), if !self.target.0.engine().is_simulated() => None,
            outcome = self.in_turn(work) => Some(outcome),
        }
    }

    /// `None` if a newer wish came first.
    async fn open(&mut self, wish: &Wish) -> io::Result<Option<Served>> {
        self.record_loss().await?;
        let (config, simulated) = (wish.lun.clone(), self.target.0.engine().is_simulated());
        let opening = self.blocking(move |state| {
            let (backing, identity) = Backing::open(config, state, simulated)?;
            let saved = match state.filter(|_| backing.is_lasting()) {
                Some(state) => {
                    reservations::load(state, &identity.serial).map_err(io::Error::other)?
                }
                None => None,
            };
            Ok((backing, identity, saved))
        });
        let Some(opened) = opening.await else {
            return Ok(None);
        };
        let (mut backing, identity, saved) = opened?;
        let args = sys::iserd_lun_args {
            settings: wish.settings(backing.opened_size()),
            id: wish.lun.id,
            saves_reservations: (self.state.is_some() && backing.is_lasting()).into(),
            naa: identity.naa(),
            serial: padded(&identity.serial),
            name: padded(&self.name),
            ..backing.traits()
        };
        let (store, for_flushes) = (backing.descriptor()?, backing.take_flush_descriptor());
        let lun = self
            .target
            .open_lun(&args, store, for_flushes, saved.as_ref());
        let served = Served {
            lun: Arc::new(lun.await.map_err(io::Error::other)?),
            backing: Arc::new(backing),
            identity,
            size: args.settings.size,
            intact: args.settings.size,
        };
        let store = wish
            .lun
            .path
            .as_deref()
            .map_or("memory".into(), escape_path);
        let (size, serial) = (format_size(served.size), &served.identity.serial);
        info!(
            "{} serves {size} of {store}, with serial number {serial}",
            self.name
        );
        Ok(Some(served))
    }

    /// Returns when the LUN must be closed, for good or to be opened again.
    async fn serve(&mut self, served: &mut Served, mut wish: Wish) {
        let mut ticks = interval(MEASURE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                changed = self.wishes.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    wish = self.wishes.borrow_and_update().clone();
                    let error = match self.reload(served, &wish).await {
                        Ok(false) => return,
                        outcome => outcome.err().map(|cause| cause.to_string()),
                    };
                    self.check_size(served, &wish.lun).await;
                    self.report(&wish, Some(served), error);
                }
                unsaved = served.lun.unsaved_reservations() => match unsaved {
                    Ok(reservations) => self.save(served, reservations).await,
                    Err(_) => return,
                },
                _ = ticks.tick(), if served.backing.is_lasting() => {
                    self.check_size(served, &wish.lun).await;
                    // A newer wish does not wait for a state disk that hangs.
                    let mut wishes = self.wishes.clone();
                    tokio::select! {
                        biased;
                        _ = wishes.changed() => {}
                        _ = self.record_loss() => {}
                    }
                }
            }
        }
    }

    async fn check_size(&mut self, served: &mut Served, config: &config::Lun) {
        let length = self.measure(served).await;
        let warning = length.and_then(|length| size_warning(config, served.size, length));
        if let Some(text) = warning.as_ref().filter(|_| warning != self.logged_warning) {
            warn!("{}: {text}", self.name);
        }
        self.logged_warning = warning;
    }

    /// Returns the store's length, and takes note if it has shrunk.
    async fn measure(&mut self, served: &mut Served) -> Option<u64> {
        let stats = served.lun.stats().await.ok()?;
        if stats.intact < served.intact {
            served.intact = stats.intact;
            self.unrecorded = served.backing.loss(served.size, stats.intact);
            let cause = shrinkage::describe(served.size, &stats).unwrap_or_default();
            error!("{}: {cause}", self.name);
        }
        Some(stats.length)
    }

    async fn record_loss(&mut self) -> io::Result<()> {
        if let Some(loss) = self.unrecorded.clone() {
            self.in_turn(move |state| loss.record(state)).await?;
            self.unrecorded = None;
        }
        Ok(())
    }

    /// False if the wish takes another store, or this one opened another way, or this one has shrunk.
    async fn reload(&mut self, served: &mut Served, wish: &Wish) -> io::Result<bool> {
        self.measure(served).await;
        if served.intact < served.size || !served.backing.suits(&wish.lun) {
            return Ok(false);
        }
        // Before the store is asked anything: write protection must not wait for one that hangs.
        let configure = async |size| {
            let settings = wish.settings(size);
            served
                .lun
                .configure(&settings)
                .await
                .map_err(io::Error::other)
        };
        configure(served.size).await?;
        let (backing, config, size) = (served.backing.clone(), wish.lun.clone(), served.size);
        let review = self.blocking(move |state| backing.review(&config, size, state));
        match review.await.unwrap_or(Ok(Change::None))? {
            Change::None => {}
            Change::Grown(size) => {
                configure(size).await?;
                (served.size, served.intact) = (size, size);
                info!("{} has grown to {}", self.name, format_size(size));
            }
            Change::Replaced => return Ok(false),
        }
        Ok(true)
    }

    async fn save(&self, served: &Served, unsaved: Reservations) {
        let serial = served.identity.serial.clone();
        let saving = self.blocking(move |state| {
            let state = state.ok_or_else(|| io::Error::other("there is no state folder"))?;
            reservations::save(state, &serial, unsaved).map_err(io::Error::other)
        });
        // The core offers them again until it is told the outcome.
        let Some(outcome) = saving.await else { return };
        let refusal = outcome
            .err()
            .map(|cause| format!("a change of reservations was refused: {cause}"));
        let is_saved = refusal.is_none();
        self.condition.send_modify(|condition| {
            if let Some(text) = refusal.as_ref().filter(|_| refusal != condition.save_error) {
                error!("{}: {text}", self.name);
            }
            condition.save_error = refusal;
        });
        served.lun.reservations_saved(is_saved);
    }
}
