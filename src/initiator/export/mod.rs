//! The task that owns an export. It passes its paths' reports to the state machines in `path` and `fence`,
//! and applies their decisions to the volume.

mod adoption;
mod drain;
mod publish;
mod reservation;
mod routes;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::{AbortHandle, JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{error, info};

use self::reservation::Reserving;
use super::Failure;
use super::fence::{ExportedDisk, LostWrite, MarkerEntry, TargetPort, VolumeFences};
use super::maintenance::DisabledSet;
pub use super::path::HEAD_START;
use super::path::{AdoptedDisk, Attempt, Nexus, Path, PathId, PathReport, PathSet, PathTask};
use super::remote::Remote;
use super::reservation::Registrar;
use super::session::Session;
use super::view::{Export, View};
use crate::config::{self, LunAddress, MAX_PATHS};
use crate::engine::{self, Pending, RouteIndex, RouteInvalidations, Volume};
use crate::problem::Outage;

/// With the logouts and the target's own shutdown, this keeps SIGTERM within 30 seconds.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(12);
/// Covers a logout that is not answered, and the clients' last replies.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(6);

/// What an export should be. There is a session for each path, which is that of the first queue.
#[derive(Clone)]
pub struct DesiredExport {
    pub config: Arc<config::Export>,
    pub sessions: Vec<Arc<Session>>,
}

/// The reconciler's end of an export. Once `plan` is dropped, the export drains and closes.
pub struct Running {
    pub export: Export,
    pub remote: Arc<Remote>,
    pub plan: watch::Sender<DesiredExport>,
    /// Returns whether every write was flushed, or else is in the table of in-doubt writes.
    pub task: JoinHandle<bool>,
}

/// What the task keeps for a path, beside its state.
struct PathIo {
    session: Arc<Session>,
    /// It stays the same while other paths come and go.
    route: RouteIndex,
    /// Asks the path's task for another check.
    invalidations: watch::Sender<RouteInvalidations>,
    task: AbortHandle,
    nexus: Option<Nexus>,
    entry: Option<Arc<MarkerEntry>>,
    /// What the unclean-shutdown marker says of this path.
    recorded_port: Option<TargetPort>,
    /// Why the volume refused its settings or this route at the last update.
    route_error: Option<String>,
    /// It counts only while the path is disabled.
    drain: drain::Step,
    session_use: Arc<()>,
}

/// What the task knows of one of the volume's queues.
#[derive(Default)]
struct Queue {
    invalidations: RouteInvalidations,
    /// The pending wait for their next change.
    watch: Option<Pending<RouteInvalidations>>,
}

/// The next queue whose wait has ended. It is safe to cancel.
async fn next_change(queues: &mut [Queue]) -> (usize, Result<RouteInvalidations, engine::Error>) {
    poll_fn(|context| {
        for (index, queue) in queues.iter_mut().enumerate() {
            if let Some(Poll::Ready(change)) = queue.watch.as_mut().map(|it| it.poll_unpin(context))
            {
                queue.watch = None;
                return Poll::Ready((index, change));
            }
        }
        Poll::Pending
    })
    .await
}

struct ExportTask {
    remote: Arc<Remote>,
    set: PathSet<PathIo>,
    /// Both are present once `set` has adopted a disk.
    volume: Option<Arc<Volume>>,
    fences: Option<VolumeFences>,
    /// The routes of removed paths, until the volume has cleared them.
    removed_routes: Vec<RouteIndex>,
    /// Removed exports that may still write to the disk. Nothing would order their writes and ours.
    predecessors: Vec<watch::Receiver<View>>,
    /// The marker's record of a deferred error that no flush has reported.
    lost_write: Option<LostWrite>,
    /// Their number never changes.
    queues: Vec<Queue>,
    reserving: Reserving,
    view: watch::Sender<View>,

    // The sources of events.
    reports: (mpsc::Sender<PathReport>, mpsc::Receiver<PathReport>),
    /// At most one.
    attempt: JoinSet<(Attempt, Result<bool, Failure>)>,
    fences_changed: Arc<Notify>,
    disabled: watch::Receiver<DisabledSet>,
    drain_flushes: JoinSet<(PathId, Result<(), engine::Error>)>,
    next_update: Option<Instant>,
    tasks: JoinSet<()>,
}

pub fn start(remote: Arc<Remote>, desired: DesiredExport) -> Running {
    let (name, wanted) = (&desired.config.name, desired.config.options.queues);
    let queues = remote.context.local.engine.limit_queues(wanted);
    if queues < wanted {
        info!("export {name} gets {queues} of its {wanted} queues, one for each reactor");
    }
    let mut task = ExportTask {
        remote: remote.clone(),
        set: PathSet::new(desired.config.clone(), Instant::now()),
        volume: None,
        fences: None,
        removed_routes: Vec::new(),
        predecessors: Vec::new(),
        lost_write: None,
        reserving: Reserving::new(Registrar {
            context: remote.context.clone(),
            export: name.as_str().into(),
        }),
        view: watch::Sender::new(View {
            config: desired.config.clone(),
            device: None,
            paths: Vec::new(),
            down_since: None,
            outage: Outage::default(),
            swapped: false,
            registration: None,
            expects_path: false,
        }),
        reports: mpsc::channel(MAX_PATHS),
        queues: (0..queues).map(|_| Queue::default()).collect(),
        attempt: JoinSet::new(),
        fences_changed: Arc::default(),
        disabled: remote.context.disabled.subscribe(),
        drain_flushes: JoinSet::new(),
        next_update: None,
        tasks: JoinSet::new(),
    };
    task.apply(&desired);
    task.publish();
    let (plan, changes) = watch::channel(desired);
    Running {
        export: Export {
            view: task.view.subscribe(),
            users: Arc::default(),
            paths_requests: task.reserving.requests.0.clone(),
        },
        remote,
        plan,
        task: tokio::spawn(task.run(changes)),
    }
}

/// Whether an export's clients can stay, because it still names a LUN that it named before.
pub fn is_continued(old: &config::Export, new: &config::Export) -> bool {
    let same_lun = |a: &LunAddress, b: &LunAddress| a.target == b.target && a.lun == b.lun;
    (old.paths.iter()).any(|a| new.paths.iter().any(|b| same_lun(a, b)))
}

fn exported<'a>(config: &'a config::Export, adopted: &'a AdoptedDisk) -> ExportedDisk<'a> {
    ExportedDisk {
        config,
        identity: &adopted.identity,
        disk: &adopted.disk,
    }
}

/// Waits until these exports have ended, and empties the list. Returns false if it was empty.
async fn all_ended(views: &mut Vec<watch::Receiver<View>>) -> bool {
    for view in views.iter_mut() {
        while view.changed().await.is_ok() {}
    }
    !std::mem::take(views).is_empty()
}

impl ExportTask {
    async fn run(mut self, mut desired: watch::Receiver<DesiredExport>) -> bool {
        loop {
            tokio::select! {
                biased;
                changed = desired.changed() => match changed {
                    Ok(()) => self.apply(&desired.borrow_and_update().clone()),
                    Err(_) => break,
                },
                () = self.next_event() => {}
            }
            self.update().await;
        }
        drop(desired);
        // Its disabled paths are about to be forgotten, and the last flush must not use them.
        self.disabled = watch::Sender::default().subscribe();

        if let Some(volume) = self.volume.clone() {
            return self.close(&volume).await;
        }
        // Those who still hold the view must not keep the sessions alive.
        self.view.send_modify(|view| view.paths.clear());
        let (context, config) = (&self.remote.context, &self.set.config);
        let in_doubt = context.is_stopping() && context.marker.quarantine_end(config).is_some();
        if in_doubt {
            error!(
                "export {}: a write of the last daemon may still land, since its session was not fenced",
                config.name
            );
        }
        !in_doubt
    }

    async fn close(mut self, volume: &Volume) -> bool {
        // The routes are still kept up to date, since the last flush may need a new one.
        let mut drained = std::pin::pin!(timeout(DRAIN_TIMEOUT, volume.drain()));
        let drained = loop {
            tokio::select! {
                biased;
                drained = &mut drained => break drained,
                () = self.next_event() => self.update().await,
            }
        };
        if let Ok(outcome) = &drained {
            let is_unreported = matches!(outcome, Err(cause) if cause.code == libc::ENODATA);
            self.record_lost_write(is_unreported).await;
        }
        let name = &self.set.config.name;
        match &drained {
            Ok(Ok(())) => info!("export is closed: {name}"),
            Ok(Err(cause)) => error!("export {name}: {cause}"),
            Err(_) => {
                error!("export {name}: the target confirmed no last flush, so writes may be lost")
            }
        }
        let closed = volume.close();
        self.tasks.shutdown().await;
        self.attempt.shutdown().await;
        self.reserving.close().await;
        self.drain_flushes.shutdown().await;
        self.set.paths.clear();
        self.view.send_modify(|view| view.paths.clear());
        let mut is_clean = matches!(drained, Ok(Ok(())));
        if let Some((fences, adopted)) = self.fences.zip(self.set.adopted.as_ref()) {
            is_clean &= fences.close(exported(&self.set.config, adopted)).await;
        }
        // Commands that the target does not answer come back only when their sessions end.
        let _ = timeout(CLOSE_TIMEOUT, closed).await;
        is_clean
    }

    /// Waits for something that may change the routes, and records it. It is safe to cancel.
    async fn next_event(&mut self) {
        tokio::select! {
            biased;
            Some(report) = self.reports.1.recv() => {
                if let Some(path) = self.set.get_mut(report.id) {
                    (path.probe, path.io.nexus) = (report.result, report.nexus);
                }
            }
            (queue, counts) = next_change(&mut self.queues) => {
                match counts {
                    Ok(counts) => self.handle_volume_change(queue, counts),
                    Err(cause) => return error!("export {}: {cause}", self.set.config.name),
                }
                self.queues[queue].watch = self.volume.as_ref().map(|it| it.invalidations(queue));
            }
            Some(Ok((attempt, result))) = self.attempt.join_next() => {
                self.set.handle_attempt(Instant::now(), attempt, result);
            }
            () = sleep_until(self.next_update.unwrap_or_else(Instant::now)), if self.next_update.is_some() => {}
            () = self.fences_changed.notified() => {}
            () = self.reserving.next_event() => {}
            Ok(()) = self.disabled.changed() => self.follow_disabled(),
            Some(Ok((id, outcome))) = self.drain_flushes.join_next() => self.handle_drain_flush(id, outcome),
            true = all_ended(&mut self.predecessors) => {}
        }
    }

    fn update_at(&mut self, then: Instant) {
        self.next_update = Some(self.next_update.map_or(then, |earlier| earlier.min(then)));
    }

    fn apply(&mut self, desired: &DesiredExport) {
        let (old, new) = (&self.set.config, &desired.config);
        // A reload that asks for this is refused, but another section may come to find the target.
        if self.volume.is_some() && old.options.journal_size() != new.options.journal_size() {
            let name = &old.name;
            error!("export {name} keeps its old replay settings until iserd is restarted");
        }
        if self
            .remote
            .context
            .local
            .engine
            .limit_queues(new.options.queues)
            != self.queues.len()
        {
            error!(
                "export {} keeps its number of queues until iserd is restarted",
                old.name
            );
        }
        self.set.config = new.clone();
        let wanted = || new.paths.iter().zip(&desired.sessions);
        let is = |path: &Path<PathIo>, (address, session): (&LunAddress, &Arc<Session>)| {
            path.address == *address && std::ptr::eq(path.io.session.first_queue(), &**session)
        };
        let position = |path: &Path<PathIo>| wanted().position(|each| is(path, each));
        for path in (self.set.paths).extract_if(.., |path| position(path).is_none()) {
            path.io.task.abort();
            self.removed_routes.push(path.io.route);
        }
        while self.tasks.try_join_next().is_some() {}
        for each in wanted() {
            if !self.set.paths.iter().any(|path| is(path, each)) {
                self.add_path(each.0, each.1);
            }
        }
        self.set.paths.sort_by_key(position);
        self.follow_disabled();
    }

    fn add_path(&mut self, address: &LunAddress, session: &Arc<Session>) {
        let route = RouteIndex::all()
            .find(|route| self.set.paths.iter().all(|path| path.io.route != *route))
            .expect("an export has no more paths than a volume has routes");
        for queue in 0..self.queues.len() {
            self.add_route(
                address,
                session.for_queue(&self.remote, queue),
                route.on(queue),
            );
        }
    }

    fn add_route(&mut self, address: &LunAddress, session: Arc<Session>, route: RouteIndex) {
        let (invalidations, receiver) = watch::channel(self.queues[route.queue].invalidations);
        self.set.add(address.clone(), |id| {
            let task = PathTask {
                id,
                session: session.clone(),
                address: address.clone(),
                route,
                invalidations: receiver,
                reports: self.reports.0.clone(),
                registrar: self.reserving.registrar.clone(),
            };
            PathIo {
                drain: drain::Step::default(),
                session_use: session.use_for_path(false),
                session,
                route,
                invalidations,
                task: self.tasks.spawn(task.run()),
                nexus: None,
                entry: None,
                recorded_port: None,
                route_error: None,
            }
        });
    }

    /// Brings the volume, the view and the fences into line with the paths' reports.
    async fn update(&mut self) {
        let now = Instant::now();
        self.next_update = self.set.head_start_end(now);
        self.clear_removed_routes().await;
        if let Some(disk) = self.set.candidate(now)
            && !self.find_predecessors(&disk)
            && let Err(failure) = self.adopt(disk).await
        {
            error!("export {}: {failure}", self.set.config.name);
        }
        self.set.learn_identity();
        self.record_paths().await;
        self.apply_registration();
        self.poll_paths().await;
        self.update_routes().await;
        self.keep_reservation_usable();
        self.lend_paths();
        self.drain_routes().await;
        if let Some((fences, adopted)) = self.fences.as_mut().zip(self.set.adopted.as_ref())
            && let Some(pause) = fences.update(exported(&self.set.config, adopted)).await
        {
            self.update_at(Instant::now() + pause);
        }
        let is_unreported = (self.queues.iter()).any(|it| it.invalidations.lost_write != 0);
        self.record_lost_write(is_unreported).await;
        self.end_drains().await;
    }
}
