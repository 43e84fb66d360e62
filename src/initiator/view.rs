//! An export as the rest of the daemon sees it.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::reservation::PathsRequest;
use super::session::Session;
use crate::config::{self, Hold, LunAddress};
use crate::control::reservation::Registration;
use crate::engine::{RouteIndex, Volume};
use crate::problem::Outage;
use crate::proto::nbd;

/// The block device behind an export. It stays while paths come and go.
#[derive(Clone)]
pub struct Device {
    pub volume: Arc<Volume>,
    pub identity: String,
    /// No other disk has that identity, as far as can be told.
    pub is_unique: bool,
    pub size: u64,
    pub block_size: u32,
    pub physical_block_size: u32,
    pub read_only: bool,
    pub can_trim: bool,
}

impl Device {
    pub fn offer(&self, name: &str) -> nbd::Export {
        nbd::Export {
            name: name.to_owned(),
            size: self.size,
            block_size: self.physical_block_size,
            read_only: self.read_only,
            can_trim: self.can_trim,
        }
    }
}

/// What `iserd status` shows of a path's state. The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathStatus {
    /// It carries I/O.
    Active,
    /// It is ready to carry I/O.
    Standby,
    Down,
    /// By command, whatever else is true of it.
    Disabled,
}

/// What a disabled path still waits for, in that order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Drain {
    Commands,
    Flush,
    Fence,
    /// Nothing, but the flush has failed.
    Failed(String),
    Done,
}

#[derive(Clone)]
pub struct PathView {
    pub address: LunAddress,
    pub state: PathStatus,
    /// `None` unless it is disabled.
    pub drain: Option<Drain>,
    /// No queue lacks it, not even one that is still connecting.
    pub is_on_every_queue: bool,
    /// On every queue that has it.
    pub is_sick: bool,
    /// Its place in the volume's statistics.
    pub route: RouteIndex,
    /// Why the LUN cannot be used, although the session is up. If the path is not down: why a queue lacks it.
    pub problem: Option<String>,
    /// The first queue's, and then those of the others.
    pub session: Arc<Session>,
    pub other_sessions: Vec<Arc<Session>>,
    pub outage: Outage,
}

impl PathView {
    /// Copies of it, each with the session of another queue.
    pub fn for_each_queue(&self) -> impl Iterator<Item = Self> {
        let sessions = std::iter::once(&self.session).chain(&self.other_sessions);
        sessions.map(|session| Self {
            session: session.clone(),
            other_sessions: Vec::new(),
            ..self.clone()
        })
    }

    /// Whether any queue can use it.
    pub fn is_usable(&self) -> bool {
        self.state <= PathStatus::Standby
    }

    /// Whether any queue cannot use it, although it is enabled.
    pub fn is_impaired(&self) -> bool {
        self.state == PathStatus::Down || self.problem.is_some()
    }

    /// Why it is down, or else why it last was.
    pub fn last_error(&self) -> Option<String> {
        let of_session = || self.session.state.borrow().last_error.clone();
        let error = self.problem.clone().or_else(of_session);
        error.filter(|_| self.state != PathStatus::Disabled)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportState {
    /// No path has led to its disk yet.
    Starting,
    Up,
    /// I/O waits for a path.
    Holding,
    /// I/O fails until a path returns.
    Failed,
}

#[derive(Clone)]
pub struct View {
    pub config: Arc<config::Export>,
    pub device: Option<Device>,
    pub paths: Vec<PathView>,
    pub(super) down_since: Option<Instant>,
    /// The latest time for which it had no path.
    pub outage: Outage,
    /// Another disk has taken the place of its own.
    pub swapped: bool,
    /// This host's, for persistent reservations.
    pub registration: Option<Registration>,
    /// A LUN is starting, or a path is about to be activated.
    pub(super) expects_path: bool,
}

impl View {
    /// Continues the outages of the view that this one replaces.
    pub(super) fn follow(&mut self, earlier: &Self) {
        for path in &mut self.paths {
            if let Some(same) = earlier.paths.iter().find(|it| it.address == path.address) {
                path.outage.clone_from(&same.outage);
            }
            (path.outage).record(path.is_impaired(), path.last_error());
        }
        self.outage.clone_from(&earlier.outage);
        let is_down = self.state() != ExportState::Up;
        let error = self.last_error();
        self.outage.record(is_down, error);
    }

    pub fn state(&self) -> ExportState {
        match (&self.device, self.down_since, self.config.options.hold) {
            (None, ..) => ExportState::Starting,
            (_, None, _) => ExportState::Up,
            _ if self.swapped => ExportState::Failed,
            (_, Some(since), Hold::For(hold)) if since.elapsed() >= hold => ExportState::Failed,
            _ => ExportState::Holding,
        }
    }

    /// The first error of a path, with its address. Paths that are down come first.
    pub fn last_error(&self) -> Option<String> {
        let error_of = |path: &PathView| Some(format!("{}: {}", path.address, path.last_error()?));
        let is_down = |path: &&PathView| path.state == PathStatus::Down;
        let down = self.paths.iter().filter(is_down);
        let disabled = (self.paths.iter()).find(|path| path.state == PathStatus::Disabled);
        let disabled = disabled.filter(|_| self.paths.iter().all(|path| path.drain.is_some()));
        (down.chain(&self.paths).find_map(error_of))
            .or_else(|| Some(format!("{}: it is disabled", disabled?.address)))
    }
}

/// A reference to an export. It does not keep the export from being removed.
#[derive(Clone)]
pub struct Export {
    /// Closes once the export is gone.
    pub view: watch::Receiver<View>,
    pub(super) users: Arc<()>,
    pub(super) paths_requests: mpsc::Sender<PathsRequest>,
}

impl Export {
    /// Whether anybody but the reconciler holds it.
    pub(super) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.users) > 1
    }

    /// Tells apart the exports that exist at one time, whatever their names.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.users).addr()
    }

    pub fn is(&self, other: &Self) -> bool {
        self.id() == other.id()
    }

    /// Waits until a path has led to the disk. `None` if the export is removed first.
    pub async fn device(&self) -> Option<Device> {
        let mut view = self.view.clone();
        let view = view.wait_for(|view| view.device.is_some()).await.ok()?;
        view.device.clone()
    }

    /// Like [`Self::device`], but gives up once every path has failed, and says why.
    pub async fn first_attempt(&self) -> Result<Device, String> {
        let mut view = self.view.clone();
        let all_failed = |view: &View| {
            let has_failed = |path: &PathView| path.last_error().is_some() || path.drain.is_some();
            !view.expects_path && view.paths.iter().all(has_failed)
        };
        let view = view.wait_for(|view| view.device.is_some() || all_failed(view));
        let view = view.await.map_err(|_| "the export was removed")?;
        (view.device.clone()).ok_or_else(|| view.last_error().unwrap_or_default())
    }

    /// Waits until every queue has every path. Gives up once one of them has failed, and says why.
    pub async fn wait_for_every_queue(&self) -> Result<(), String> {
        let mut view = self.view.clone();
        let is_complete = |view: &View| view.paths.iter().all(|path| path.is_on_every_queue);
        let has_failed = |view: &View| view.paths.iter().any(PathView::is_impaired);
        let view = view.wait_for(|view| is_complete(view) || has_failed(view));
        let view = view.await.map_err(|_| "the export was removed")?;
        match is_complete(&view) {
            true => Ok(()),
            false => Err(view.last_error().unwrap_or_default()),
        }
    }
}
