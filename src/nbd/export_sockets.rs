//! The sockets that each reach one export. A task for each keeps it listening.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use super::client::{ClientStream, Clients};
use super::places::OwnPlaces;
use crate::config::{self, Socket};
use crate::handshakes::Handshakes;
use crate::initiator;
use crate::problem::Outage;
use crate::socket::{OwnedListener, UnnamedListener};
use crate::text::escape_path;

/// Few, since all listeners share the places for handshakes.
const MAX_HANDSHAKES: usize = 4;
/// How long a change waits for the sockets that it asks for, before it is refused.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a start or a change waits for its sockets to listen, before it goes on without them.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const NO_ANSWER: &str = "the look-up of its owner or group, or its folder, does not answer; check the name service and that file system";

#[derive(Debug, thiserror::Error)]
#[error("export {export} cannot listen at {}: {cause}", escape_path(.path))]
pub struct SocketError {
    export: String,
    path: PathBuf,
    cause: String,
}

impl SocketError {
    fn new(export: &str, socket: &Socket, cause: impl ToString) -> Self {
        Self {
            export: export.to_owned(),
            path: socket.path.clone(),
            cause: cause.to_string(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct SocketState {
    pub path: PathBuf,
    pub listening: bool,
    /// Why it does not listen, once an attempt has failed.
    pub problem: Option<String>,
    pub outage: Outage,
}

/// A socket with all that it needs, so that little can still fail.
struct ReadySocket {
    listener: UnnamedListener,
    places: OwnPlaces,
}

impl ReadySocket {
    async fn create(socket: &Socket, replaces: bool) -> io::Result<Self> {
        Ok(Self {
            places: OwnPlaces::reserve()?,
            listener: UnnamedListener::create(socket, replaces).await?,
        })
    }
}

struct SocketTask {
    export: String,
    socket: Socket,
    initiator: initiator::Service,
    state: watch::Sender<SocketState>,
}

impl SocketTask {
    async fn run(self, mut ready: Option<ReadySocket>) {
        loop {
            match self.listen(ready.take()).await {
                Ok((listener, places)) => self.serve(listener, places).await,
                Err(cause) => {
                    self.report(Some(cause.to_string()));
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    fn report(&self, problem: Option<String>) {
        self.state.send_modify(|now| {
            match &problem {
                _ if problem == now.problem => {}
                Some(cause) => warn!("{}", SocketError::new(&self.export, &self.socket, cause)),
                None => info!(
                    "export {} now listens at {}",
                    self.export,
                    escape_path(&now.path)
                ),
            }
            now.listening = problem.is_none();
            now.outage.record(!now.listening, problem.clone());
            now.problem = problem;
        });
    }

    /// An attempt that hangs is awaited, since each further one would take another thread.
    async fn listen(&self, ready: Option<ReadySocket>) -> io::Result<(OwnedListener, OwnPlaces)> {
        let mut attempt = pin!(async {
            let ready = match ready {
                Some(ready) => ready,
                None => ReadySocket::create(&self.socket, false).await?,
            };
            Ok((ready.listener.publish().await?, ready.places))
        });
        if let Ok(outcome) = timeout(LISTEN_TIMEOUT, &mut attempt).await {
            return outcome;
        }
        self.report(Some(NO_ANSWER.into()));
        attempt.await
    }

    /// Returns if the socket's file is lost.
    async fn serve(&self, listener: OwnedListener, places: OwnPlaces) {
        self.report(None);
        let clients = Clients::of_export(self.initiator.clone(), self.export.clone(), places);
        let handshakes = Handshakes::new(escape_path(&self.socket.path), MAX_HANDSHAKES);
        let accept = || async { Ok((ClientStream::Unix(listener.accept().await?), None)) };
        let watch_file = async {
            while !listener.has_lost_file().await {
                sleep(FILE_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            never = Arc::new(clients).serve(handshakes, accept) => match never {},
            () = watch_file => self.report(Some("something has removed or replaced its file".into())),
        }
    }
}

struct Entry {
    socket: Socket,
    state: watch::Receiver<SocketState>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct Table {
    by_export: BTreeMap<String, Entry>,
    /// The export that has each path.
    by_path: HashMap<PathBuf, String>,
}

impl Table {
    fn remove(&mut self, export: &str) -> Option<JoinHandle<()>> {
        let entry = self.by_export.remove(export)?;
        if self.by_path.get(&entry.socket.path).map(String::as_str) == Some(export) {
            self.by_path.remove(&entry.socket.path);
        }
        entry.task.abort();
        Some(entry.task)
    }
}

/// A socket that a change adds or alters.
struct NewSocket {
    export: String,
    socket: Socket,
    /// Whether it takes the place of one that listens.
    replaces: bool,
}

/// The sockets that a change closes and opens. Dropping it leaves everything as it was.
#[must_use]
#[derive(Default)]
pub struct PreparedExportSockets {
    closing: Vec<String>,
    /// One that is not ready is made in the background.
    opening: Vec<(String, Socket, Option<ReadySocket>)>,
}

/// Make one change at a time. A clone may read the sockets' states meanwhile.
#[derive(Clone)]
pub struct ExportSockets {
    initiator: initiator::Service,
    table: Arc<Mutex<Table>>,
}

impl ExportSockets {
    pub fn new(initiator: initiator::Service) -> Self {
        let table = Arc::default();
        Self { initiator, table }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if the export has no socket of its own.
    pub fn state(&self, export: &str) -> Option<SocketState> {
        Some(self.table().by_export.get(export)?.state.borrow().clone())
    }

    /// For the daemon's start, where one socket must not take every disk down. Each that cannot be made
    /// keeps trying.
    pub fn prepare_start(exports: &[config::Export]) -> PreparedExportSockets {
        let socket_of = |it: &config::Export| Some((it.name.clone(), it.socket.clone()?, None));
        PreparedExportSockets {
            closing: Vec::new(),
            opening: exports.iter().filter_map(socket_of).collect(),
        }
    }

    /// For a whole config. It fails if a new or changed socket cannot be made.
    pub async fn prepare(
        &self,
        exports: &[config::Export],
    ) -> Result<PreparedExportSockets, SocketError> {
        let running = Vec::from_iter(self.table().by_export.keys().cloned());
        let mut wanted = BTreeMap::from_iter(running.iter().map(|name| (name.as_str(), None)));
        wanted.extend(exports.iter().map(|it| (&*it.name, it.socket.as_ref())));
        self.prepare_changes(wanted).await
    }

    /// For one export, at a cost that does not depend on the others. `None` closes its socket.
    pub async fn prepare_export(
        &self,
        export: &str,
        socket: Option<&Socket>,
    ) -> Result<PreparedExportSockets, SocketError> {
        self.prepare_changes([(export, socket)].into()).await
    }

    async fn prepare_changes(
        &self,
        wanted: BTreeMap<&str, Option<&Socket>>,
    ) -> Result<PreparedExportSockets, SocketError> {
        let (mut prepared, new) = self.compare(&wanted)?;
        let deadline = Instant::now() + PREPARE_TIMEOUT;
        let create = async |NewSocket {
                                export,
                                socket,
                                replaces,
                            }| {
            let created = timeout_at(deadline, ReadySocket::create(&socket, replaces)).await;
            match created.unwrap_or_else(|_| Err(io::Error::other(NO_ANSWER))) {
                Ok(ready) => Ok((export, socket, Some(ready))),
                Err(cause) => Err(SocketError::new(&export, &socket, cause)),
            }
        };
        let created = try_join_all(new.into_iter().map(create)).await?;
        prepared.opening.extend(created);
        Ok(prepared)
    }

    /// Returns what needs no check, and the sockets that must be made first.
    fn compare(
        &self,
        wanted: &BTreeMap<&str, Option<&Socket>>,
    ) -> Result<(PreparedExportSockets, Vec<NewSocket>), SocketError> {
        let table = self.table();
        let (mut prepared, mut changed) = (PreparedExportSockets::default(), Vec::new());
        for (&export, &socket) in wanted {
            let running = table.by_export.get(export);
            match running.filter(|entry| Some(&entry.socket) == socket) {
                Some(same) if same.state.borrow().listening => continue,
                // Its cause may have been put right just now. It is no reason to refuse the change.
                Some(down) => (prepared.opening).push((export.into(), down.socket.clone(), None)),
                None => changed.extend(socket.map(|socket| (export, socket))),
            }
            prepared.closing.extend(running.map(|_| export.to_owned()));
        }
        let mut taken = HashSet::new();
        let check = |(export, socket): (&str, &'_ Socket)| {
            let holder = table.by_path.get(&socket.path);
            let keeps_it = |holder: &&String| {
                let is_same = |new: &Socket| new.path == socket.path;
                *holder != export
                    && (wanted.get(&***holder)).is_none_or(|it| it.is_some_and(is_same))
            };
            let rival = holder.filter(keeps_it);
            if rival.is_some() || !taken.insert(socket.path.clone()) {
                let rival = rival.map_or("another export".into(), |it| format!("export {it}"));
                let cause = format!("{rival} has that socket; give each export its own");
                return Err(SocketError::new(export, socket, cause));
            }
            let replaces = holder.is_some_and(|it| table.by_export[it].state.borrow().listening);
            Ok(NewSocket {
                export: export.to_owned(),
                socket: socket.clone(),
                replaces,
            })
        };
        let new = changed.into_iter().map(check).collect::<Result<_, _>>()?;
        Ok((prepared, new))
    }

    /// Call it right after the exports have changed. It waits briefly, and returns a warning for each of
    /// these sockets that does not listen. Closing a socket does not disconnect its clients.
    pub async fn commit(&self, prepared: PreparedExportSockets) -> Vec<String> {
        self.close_these(&prepared.closing).await;
        let open = |(export, socket, ready)| self.open(export, socket, ready);
        let opened = Vec::from_iter(prepared.opening.into_iter().map(open));
        let deadline = Instant::now() + LISTEN_TIMEOUT;
        let mut warnings = Vec::new();
        for (export, mut state) in opened {
            let is_tried = |now: &SocketState| now.listening || now.problem.is_some();
            drop(timeout_at(deadline, state.wait_for(is_tried)).await);
            let now = state.borrow();
            if !now.listening {
                let cause = now.problem.as_deref().unwrap_or(NO_ANSWER).to_owned();
                let path = now.path.clone();
                warnings.push(
                    SocketError {
                        export,
                        path,
                        cause,
                    }
                    .to_string(),
                );
            }
        }
        warnings
    }

    fn open(
        &self,
        export: String,
        socket: Socket,
        ready: Option<ReadySocket>,
    ) -> (String, watch::Receiver<SocketState>) {
        let (sender, state) = watch::channel(SocketState {
            path: socket.path.clone(),
            ..Default::default()
        });
        let task = SocketTask {
            export: export.clone(),
            socket: socket.clone(),
            initiator: self.initiator.clone(),
            state: sender,
        };
        let mut table = self.table();
        (table.by_path.entry(socket.path.clone())).or_insert_with(|| export.clone());
        let entry = Entry {
            socket,
            state: state.clone(),
            task: tokio::spawn(task.run(ready)),
        };
        table.by_export.insert(export.clone(), entry);
        (export, state)
    }

    async fn close_these(&self, exports: &[String]) {
        let tasks = Vec::from_iter(exports.iter().filter_map(|it| self.table().remove(it)));
        for task in tasks {
            let _ = task.await;
        }
    }

    pub async fn close(&self) {
        let all = Vec::from_iter(self.table().by_export.keys().cloned());
        self.close_these(&all).await;
    }
}
