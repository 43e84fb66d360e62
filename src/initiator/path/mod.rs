//! The paths of an export. Only `task` does I/O; the other files are given events and the time.
//!
//! For each path, a `checker` decides when to probe the LUN and turns the answers into a [`ProbeResult`].
//! `validation` compares that with the export's disk, and so sets the path's one [`PathState`].
//! `activation` chooses a path to activate when ALUA leaves none active.
//! `docs/states.md` has a diagram of the states.

mod activation;
mod checker;
mod start_unit;
mod task;
#[cfg(test)]
mod tests;
mod validation;

use std::sync::Arc;

use tokio::time::Instant;

use self::activation::{Activation, PathActivation};
pub use self::activation::{ActivationAction, Attempt};
pub use self::checker::ProbeResult;
pub use self::task::{Nexus, PathReport, PathTask};
pub use self::validation::{AdoptedDisk, HEAD_START};
use crate::config::{self, LunAddress};
use crate::engine::{IoStats, Rank};

/// Names a path within its export. It is never reused, so a removed path's late report reaches no other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathId(u64);

/// The text in a state says why the path cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathState {
    Disabled,
    Connecting,
    SessionDown,
    Failed(String),
    NotReady(String),
    Inactive(String),
    WrongDisk(String),
    Unidentified(String),
    Blocked(String),
    AwaitingDisk,
    WrongSize(String),
    /// Nothing is wrong with it, but it is yet to be registered, or the reservation admits only another path.
    Spare,
    /// It leads to one of iserd's gateways, which is ready to take over from the one that is in use.
    StandbyGateway,
    /// It is one of the volume's routes.
    Routed(Rank),
}

impl PathState {
    pub fn rank(&self) -> Option<Rank> {
        match self {
            Self::Routed(rank) => Some(*rank),
            _ => None,
        }
    }

    /// Why the LUN cannot be used, although the session is up.
    pub fn problem(&self) -> Option<&String> {
        use PathState::*;
        match self {
            Disabled | Connecting | SessionDown | AwaitingDisk | Spare | StandbyGateway
            | Routed(_) => None,
            Failed(why) | NotReady(why) | Inactive(why) | WrongDisk(why) => Some(why),
            Unidentified(why) | Blocked(why) | WrongSize(why) => Some(why),
        }
    }
}

/// `Io` is what the export's task keeps for the path. Nothing in this folder looks at it.
pub struct Path<Io> {
    pub id: PathId,
    pub address: LunAddress,
    pub io: Io,
    /// Input: the checker's latest report.
    pub probe: ProbeResult,
    /// Input: why this host cannot use the path, whatever its LUN says.
    pub blocker: Option<String>,
    /// Input: a command has taken it out of use. What its LUN says then counts for nothing.
    pub is_disabled: bool,
    /// Input: the state that persistent reservations leave it in, if it would otherwise be routed.
    pub withheld: Option<PathState>,
    /// Output of [`PathSet::poll`].
    pub state: PathState,
    /// Output: the export's task is to ask the checker for another probe, and reset this.
    pub wants_probe: bool,
    was_routed: bool,
    activation: PathActivation,
}

/// The paths of one export, and the disk that they must lead to.
pub struct PathSet<Io> {
    pub config: Arc<config::Export>,
    /// In the order of the config. With several queues, an address has a path for each, one after another.
    pub paths: Vec<Path<Io>>,
    pub adopted: Option<AdoptedDisk>,
    activation: Activation,
    started: Instant,
    last_id: PathId,
}

impl<Io> PathSet<Io> {
    pub fn new(config: Arc<config::Export>, now: Instant) -> Self {
        Self {
            config,
            paths: Vec::new(),
            adopted: None,
            activation: Activation::NEW,
            started: now,
            last_id: PathId::default(),
        }
    }

    pub fn add(&mut self, address: LunAddress, io: impl FnOnce(PathId) -> Io) {
        self.last_id.0 += 1;
        self.paths.push(Path {
            id: self.last_id,
            address,
            io: io(self.last_id),
            probe: ProbeResult::Unknown,
            blocker: None,
            withheld: None,
            is_disabled: false,
            state: PathState::Connecting,
            wants_probe: false,
            was_routed: false,
            activation: PathActivation::default(),
        });
    }

    /// Sets each path's state, and says what to do if none is active. Call it after every change of an
    /// input. `load` is the volume's I/O, if that is known.
    pub fn poll(&mut self, now: Instant, load: Option<&IoStats>) -> Option<ActivationAction> {
        self.refresh_disk();
        let action = self.poll_activation(now, load);
        self.validate();
        action
    }

    /// Whether a LUN is starting, or a path is about to be activated.
    pub fn expects_path(&self) -> bool {
        let is_starting = |path: &Path<Io>| matches!(path.state, PathState::NotReady(_));
        self.activation.is_expected || self.paths.iter().any(is_starting)
    }

    fn enabled(&self) -> impl Iterator<Item = &Path<Io>> + Clone {
        self.paths.iter().filter(|path| !path.is_disabled)
    }

    pub fn get_mut(&mut self, id: PathId) -> Option<&mut Path<Io>> {
        self.paths.iter_mut().find(|path| path.id == id)
    }
}
