//! On SRP, the queues of a path are channels with one port ID. A login cannot replace just one of them: the
//! first queue's login ends them all, and the others' end none.
//!
//! So each further channel belongs to one login of the first queue. It begins after that login, ends with
//! it, and has its number. A lost channel is then fenced by a channel with a higher number, like any session.

use std::sync::Arc;

use tokio::sync::watch;

use super::{LoginInfo, LoginNumber, Session, SessionState, Signals};
use crate::initiator::Failure;

impl Session {
    /// Writes of this login are in doubt. A further queue on SRP then has the first log in again, unless
    /// it has since. That interrupts every queue, so it is done only for a fence.
    pub(in crate::initiator) fn require_login_after(&self, lost: LoginNumber) {
        if self.queue > 0 && self.portal.transport.is_srp() {
            let outdated = &self.first_queue().signals.outdated;
            outdated.send_modify(|known| *known = lost.max(*known));
        }
    }
}

/// The first queue's session, as another queue's task sees it.
pub struct FirstChannel {
    state: watch::Receiver<SessionState>,
    signals: Arc<Signals>,
}

impl FirstChannel {
    pub fn of(first: &Session) -> Self {
        Self {
            state: first.state.clone(),
            signals: first.signals.clone(),
        }
    }

    /// It is cleared before the next login begins.
    fn current(&self) -> Option<LoginInfo> {
        Some(self.state.borrow().up.as_ref()?.login)
    }

    pub fn is_at(&self, number: LoginNumber) -> bool {
        self.current().is_some_and(|login| login.number == number)
    }

    /// Waits for a login that is not outdated. `waiting` is told why there is none, whenever that is known.
    pub async fn login(&self, waiting: impl Fn(Failure)) -> LoginInfo {
        loop {
            let changed = self.signals.changed.notified();
            match (self.current(), self.state.borrow().last_error.clone()) {
                (Some(login), _) if login.number > *self.signals.outdated.borrow() => return login,
                (None, Some(cause)) => waiting(Failure::transient(cause)),
                _ => {}
            }
            changed.await;
        }
    }

    /// Returns once this login is over.
    pub async fn ended(&self, number: LoginNumber) {
        loop {
            let changed = self.signals.changed.notified();
            if !self.is_at(number) {
                return;
            }
            changed.await;
        }
    }
}
