//! The state machine for one set of in-doubt writes. It touches no socket, channel, clock or lock.
//!
//! ```text
//!                  a login that replaces          its time
//!                  the lost session               has come              proof
//!  AwaitingLogin ───────────────────────► ProbeDue ───────► Probing ───────────► Ended(Fenced)
//!     ▲    ▲        the session is down    │    ▲            │   │
//!     │    └───────────────────────────────┘    └────────────┘   │
//!     │                       no proof on a direct login: back off
//!     └──────────────────────────────────────────────────────────┘
//!                             no proof on a login through an alternate portal
//!
//!  From any state:  the quarantine ends ─► Ended(QuarantineOver)    the daemon stops ─► Ended(Abandoned)
//!                   another gateway owns the LUN ─► Ended(Fenced)
//! ```
//!
//! After each `handle_` call and at each [`Fence::poll_timeout`], call [`Fence::poll`].

use tokio::time::Instant;

use super::proof::{Evidence, Proof};
use crate::initiator::Failure;
use crate::initiator::backoff::Backoff;
use crate::initiator::session::{AlternatePortal, LoginInfo, LoginNumber};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FenceEnd {
    /// There is proof that the writes cannot land. Their blocks are released.
    Fenced,
    /// Their blocks are released without proof.
    QuarantineOver,
    /// The daemon stops first. The blocks stay locked, and the next daemon starts as after a crash.
    Abandoned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FenceState {
    AwaitingLogin,
    ProbeDue(Instant),
    /// `is_outdated` if the login has changed since the probe began. A proof from it still counts.
    Probing {
        is_outdated: bool,
    },
    Ended(FenceEnd),
}

#[derive(Debug, PartialEq)]
pub enum FenceAction {
    /// Gather the evidence on the latest login, and pass it to [`Fence::handle_evidence`].
    Probe(Box<Proof>),
    End(FenceEnd),
}

pub struct Fence {
    state: FenceState,
    /// `None` if no login of this daemon can end the lost session, so that only the quarantine counts.
    proof: Option<Proof>,
    quarantine_end: Instant,
    /// The latest login with the lost session's ID, while it may give the proof.
    login: Option<LoginInfo>,
    /// Each with the export that has offered it, the latest offer first.
    alternates: Vec<(String, AlternatePortal)>,
    backoff: Backoff,
}

impl Fence {
    pub fn new(proof: Option<Proof>, quarantine_end: Instant) -> Self {
        Self {
            state: FenceState::AwaitingLogin,
            proof,
            quarantine_end,
            login: None,
            alternates: Vec::new(),
            backoff: Backoff::default(),
        }
    }

    fn accepts(&self, login: LoginInfo) -> bool {
        (self.proof.as_ref()).is_some_and(|proof| proof.lost.is_replaced_by(login))
    }

    /// Whether a login could still make a difference.
    pub fn seeks_proof(&self) -> bool {
        self.proof.is_some() && !matches!(self.state, FenceState::Ended(_))
    }

    /// Whether the latest login is still needed.
    pub fn uses_login(&self) -> bool {
        self.login.is_some()
    }

    pub fn is_released(&self) -> bool {
        matches!(self.state, FenceState::Ended(end) if end != FenceEnd::Abandoned)
    }

    /// The portals through which the session should log in while its own is down.
    pub fn alternates(&self) -> Vec<AlternatePortal> {
        self.alternates.iter().map(|each| each.1.clone()).collect()
    }

    /// Takes an export's working portals in place of its earlier ones, and keeps those that can lead to a
    /// proof. Other exports of the disk keep theirs. Returns whether a portal is new.
    pub fn handle_portals(&mut self, export: &str, mut working: Vec<AlternatePortal>) -> bool {
        working.retain(|portal| {
            self.accepts(LoginInfo {
                number: LoginNumber(u64::MAX),
                scope: portal.login.scope,
                is_direct: false,
            })
        });
        let known = self.alternates();
        let has_new = working.iter().any(|each| !known.contains(each));
        self.alternates.retain(|each| each.0 != export);
        let offered = working.into_iter().map(|each| (export.to_owned(), each));
        self.alternates.splice(..0, offered);
        has_new
    }

    /// The session with the lost one's ID has logged in or has new LUNs, or with `None` has gone down.
    pub fn handle_login(&mut self, now: Instant, login: Option<LoginInfo>) {
        self.login = login.filter(|login| self.accepts(*login));
        match self.state {
            FenceState::Ended(_) => {}
            FenceState::Probing { .. } => self.state = FenceState::Probing { is_outdated: true },
            _ => self.schedule_probe(now),
        }
    }

    fn schedule_probe(&mut self, at: Instant) {
        self.state = (self.login).map_or(FenceState::AwaitingLogin, |_| FenceState::ProbeDue(at));
    }

    /// Takes the outcome of a probe. Fails with the reason why it is no proof.
    pub fn handle_evidence(
        &mut self,
        now: Instant,
        evidence: Result<Evidence, Failure>,
    ) -> Result<(), Failure> {
        let (FenceState::Probing { is_outdated }, Some(proof)) = (self.state, &self.proof) else {
            return Ok(());
        };
        let checked = evidence.and_then(|evidence| proof.check(evidence));
        match &checked {
            Ok(()) => self.state = FenceState::Ended(FenceEnd::Fenced),
            Err(_) if is_outdated => self.schedule_probe(now),
            Err(failure) if self.login.is_some_and(|login| login.is_direct) => {
                self.state = FenceState::ProbeDue(now + self.backoff.after(failure));
            }
            // A login through an alternate portal gets one probe, since the session's own waits for it.
            Err(_) => (self.state, self.login) = (FenceState::AwaitingLogin, None),
        }
        checked
    }

    /// Another gateway has shown that it owns the LUN.
    pub fn handle_other_owner(&mut self) {
        if !matches!(self.state, FenceState::Ended(_)) {
            self.state = FenceState::Ended(FenceEnd::Fenced);
        }
    }

    /// The daemon is stopping.
    pub fn handle_stop(&mut self) {
        if !self.is_released() {
            self.state = FenceState::Ended(FenceEnd::Abandoned);
        }
    }

    pub fn poll(&mut self, now: Instant) -> Option<FenceAction> {
        match self.state {
            FenceState::Ended(end) => Some(FenceAction::End(end)),
            _ if now >= self.quarantine_end => {
                self.state = FenceState::Ended(FenceEnd::QuarantineOver);
                Some(FenceAction::End(FenceEnd::QuarantineOver))
            }
            FenceState::ProbeDue(at) if now >= at => {
                self.state = FenceState::Probing { is_outdated: false };
                Some(FenceAction::Probe(self.proof.clone()?.into()))
            }
            _ => None,
        }
    }

    pub fn poll_timeout(&self) -> Instant {
        match self.state {
            FenceState::ProbeDue(at) => at.min(self.quarantine_end),
            _ => self.quarantine_end,
        }
    }
}
