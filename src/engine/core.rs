//! The engine's life, and the task that carries its replies to those who wait.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, oneshot};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::call::{Handle, Operation, Outcome, Reply, Undelivered};
use super::{SimSockets, nanoseconds, sys};
use crate::config;
use crate::text::escape_bytes;

/// The running C core. It stops when the last clone, [`Reactor`] and handle are gone.
#[derive(Clone)]
pub struct Engine(Arc<Core>);

/// The calls that have no reply yet, by their tokens.
type Waiting = BTreeMap<u64, (Operation, oneshot::Sender<Outcome>)>;

struct Core {
    raw: NonNull<sys::iserd_engine>,
    /// For each reactor, how many targets live on it.
    loads: Vec<AtomicUsize>,
    next_token: AtomicU64,
    waiting: Mutex<Waiting>,
    /// Wakes a simulated engine, which has no thread to notice a call.
    submitted: Option<Arc<Notify>>,
    pump: OnceLock<AbortHandle>,
    sim_carrier: bool,
    sim_sockets: OnceLock<Arc<dyn SimSockets>>,
}

// SAFETY: the C engine is tied to no thread.
unsafe impl Send for Core {}
// SAFETY: submitting and taking replies are locked in C, and only the one pump task steps.
unsafe impl Sync for Core {}

impl Drop for Core {
    fn drop(&mut self) {
        if let Some(pump) = self.pump.get() {
            pump.abort();
        }
        // SAFETY: this was the last reference, so nothing else uses the engine now or later.
        unsafe { sys::iserd_engine_stop(self.raw.as_ptr()) }
    }
}

impl Engine {
    /// Starts the reactors. Replies arrive through a task on the current runtime.
    pub fn start(settings: &config::Engine) -> io::Result<Self> {
        Self::start_threads(settings, false)
    }

    /// One reactor on the real clock, whose portals are on the sim carrier: for benchmarks.
    pub fn in_memory() -> io::Result<Self> {
        let settings = config::Engine {
            reactors: 1,
            ..Default::default()
        };
        Self::start_threads(&settings, true)
    }

    fn start_threads(settings: &config::Engine, sim_carrier: bool) -> io::Result<Self> {
        let narrow = |number: usize| u32::try_from(number).map_err(io::Error::other);
        let cpus = settings.cpus.iter().copied().map(narrow);
        let cpus: Vec<u32> = cpus.collect::<Result<_, _>>()?;
        let config = sys::iserd_engine_config {
            reactors: narrow(settings.reactors)?,
            cpu_count: narrow(cpus.len())?,
            cpus: cpus.as_ptr(),
            poll_time: nanoseconds(settings.poll),
            simulated: 0,
        };
        let engine = Self::create(&config, sim_carrier)?;
        // SAFETY: the engine is alive, and keeps this descriptor open until it stops.
        let fd = unsafe { BorrowedFd::borrow_raw(sys::iserd_reply_fd(engine.0.raw.as_ptr())) };
        let fd = fd.try_clone_to_owned()?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as its owner lives.
        let ready = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?;
        engine.spawn_pump(pump(Arc::downgrade(&engine.0), ready));
        Ok(engine)
    }

    /// An engine with no thread, whose clock is the current runtime's. Pause that clock.
    pub fn simulated(reactors: u32) -> io::Result<Self> {
        let config = sys::iserd_engine_config {
            reactors,
            simulated: 1,
            ..Default::default()
        };
        let engine = Self::create(&config, true)?;
        if let Some(submitted) = engine.0.submitted.clone() {
            engine.spawn_pump(simulate(Arc::downgrade(&engine.0), submitted));
        }
        Ok(engine)
    }

    fn create(config: &sys::iserd_engine_config, sim_carrier: bool) -> io::Result<Self> {
        // SAFETY: `config` and the `cpu_count` numbers at `cpus` are only read, during the call.
        let raw = unsafe { sys::iserd_engine_start(config) };
        Ok(Self(Arc::new(Core {
            raw: NonNull::new(raw).ok_or_else(io::Error::last_os_error)?,
            loads: (0..config.reactors).map(|_| AtomicUsize::new(0)).collect(),
            next_token: AtomicU64::new(1),
            waiting: Mutex::default(),
            submitted: (config.simulated != 0).then(Arc::default),
            pump: OnceLock::new(),
            sim_carrier,
            sim_sockets: OnceLock::new(),
        })))
    }

    fn spawn_pump(&self, pump: impl Future<Output = ()> + Send + 'static) {
        let spawn = || tokio::spawn(pump).abort_handle();
        self.0.pump.get_or_init(spawn);
    }

    /// If so, no network is used: every portal is on the sim carrier, or on [`Self::sim_sockets`].
    pub fn is_simulated(&self) -> bool {
        self.0.sim_carrier
    }

    /// From now on a simulated engine runs iSCSI on these sockets. `make` gets the signal by which they
    /// tell the core that they have used their ends.
    pub fn simulate_sockets<S: SimSockets + 'static>(
        &self,
        make: impl FnOnce(Arc<Notify>) -> S,
    ) -> Arc<S> {
        let wake = self.0.submitted.clone().expect("the engine is simulated");
        let sockets = Arc::new(make(wake));
        let is_first = self.0.sim_sockets.set(sockets.clone()).is_ok();
        assert!(is_first, "an engine has one set of sockets");
        sockets
    }

    pub fn sim_sockets(&self) -> Option<&dyn SimSockets> {
        self.0.sim_sockets.get().map(Arc::as_ref)
    }

    /// The least loaded reactor. Its load is one higher while the result or a clone of it lives.
    pub fn place(&self) -> Reactor {
        self.place_apart(&[])
    }

    /// How many queues an export or target gets that asks for this many: one for each reactor at most.
    pub fn limit_queues(&self, wanted: usize) -> usize {
        const _: () = assert!(config::MAX_QUEUES == sys::ISERD_MAX_QUEUES as usize);
        wanted.min(self.0.loads.len())
    }

    /// Like [`Self::place`], but not one with these indices, unless there is no other.
    pub fn place_apart(&self, taken: &[u32]) -> Reactor {
        let (index, load) = (0..)
            .zip(&self.0.loads)
            .min_by_key(|(index, load)| (taken.contains(index), load.load(Ordering::Relaxed)))
            .expect("an engine has a reactor");
        load.fetch_add(1, Ordering::Relaxed);
        Reactor(Arc::new(Placement(Handle::new(self, index, 0))))
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        let waiting = self.0.waiting.lock();
        waiting.unwrap_or_else(PoisonError::into_inner)
    }

    /// Fills in the token and submits the request.
    ///
    /// # Safety
    /// `args` and `data` point to as many bytes as the request says, and its descriptors are given away.
    /// `lent` is null, or valid until the reply.
    pub(super) unsafe fn submit(
        &self,
        operation: Operation,
        mut request: sys::iserd_request,
    ) -> oneshot::Receiver<Outcome> {
        let (sender, receiver) = oneshot::channel();
        request.token = self.0.next_token.fetch_add(1, Ordering::Relaxed);
        self.waiting().insert(request.token, (operation, sender));
        // SAFETY: the engine is alive, and the caller vouches for the request.
        let error = unsafe { sys::iserd_submit(self.0.raw.as_ptr(), &request) };
        if error != 0 {
            let error = io::Error::from_raw_os_error(error).into();
            self.complete(request.token, |_| Err(Undelivered(operation, Some(error))));
        } else if let Some(submitted) = &self.0.submitted {
            submitted.notify_one();
        }
        receiver
    }

    fn complete(&self, token: u64, outcome: impl FnOnce(Operation) -> Outcome) {
        // The lock is released first: dropping an outcome may close an object, which submits a call.
        let waiter = self.waiting().remove(&token);
        if let Some((operation, sender)) = waiter {
            // If the caller has gone, the outcome is dropped here, and a failure logs itself.
            drop(sender.send(outcome(operation)));
        }
    }

    /// Returns whether there were any, other than log lines.
    fn deliver_replies(&self) -> bool {
        let mut replied = false;
        // SAFETY: the engine is alive.
        while let Some(raw) = NonNull::new(unsafe { sys::iserd_next_reply(self.0.raw.as_ptr()) }) {
            // SAFETY: the engine has just given this reply away.
            let reply = unsafe { Reply::from_raw(raw, self) };
            replied |= reply.raw().token != 0;
            match reply.raw().token {
                0 => log(&reply),
                token => self.complete(token, |operation| reply.into_outcome(operation)),
            }
        }
        replied
    }
}

fn log(line: &Reply) {
    let text = escape_bytes(line.bytes());
    match line.raw().error.cast_unsigned() {
        sys::ISERD_LOG_ERROR => tracing::error!("{text}"),
        sys::ISERD_LOG_WARN => tracing::warn!("{text}"),
        sys::ISERD_LOG_INFO => tracing::info!("{text}"),
        _ => tracing::debug!("{text}"),
    }
}

async fn pump(core: Weak<Core>, ready: AsyncFd<OwnedFd>) {
    while let Ok(mut guard) = ready.readable().await {
        guard.clear_ready();
        let Some(core) = core.upgrade() else { return };
        Engine(core).deliver_replies();
    }
}

async fn simulate(core: Weak<Core>, submitted: Arc<Notify>) {
    let start = Instant::now();
    while let Some(engine) = core.upgrade().map(Engine) {
        let now = nanoseconds(start.elapsed());
        // Only a reply gives another task something to do, so there is no other reason to yield.
        let due = loop {
            // SAFETY: the engine is alive and simulated, and no other task steps it.
            let due = unsafe { sys::iserd_engine_step(engine.0.raw.as_ptr(), now) };
            if engine.deliver_replies() || due > now {
                break due;
            }
        };
        if let Some(sockets) = engine.sim_sockets().filter(|_| due > now) {
            sockets.poll();
        }
        drop(engine);
        if due <= now {
            tokio::task::yield_now().await;
        } else {
            let wait = Duration::from_nanos(due - now);
            let _ = tokio::time::timeout(wait, submitted.notified()).await;
        }
    }
}

/// A place on one reactor. Objects that work together must be made through the same one.
#[derive(Clone)]
pub struct Reactor(Arc<Placement>);

struct Placement(Handle);

impl Drop for Placement {
    fn drop(&mut self) {
        self.0.engine().0.loads[self.0.reactor as usize].fetch_sub(1, Ordering::Relaxed);
    }
}

impl Reactor {
    pub fn engine(&self) -> &Engine {
        self.handle().engine()
    }

    pub fn index(&self) -> u32 {
        self.handle().reactor
    }

    /// For the calls that act on no object.
    pub(super) fn handle(&self) -> &Handle {
        &self.0.0
    }
}
