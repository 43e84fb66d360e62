//! Shares out the process's file descriptors, so that no use of them can take those of another.
//!
//! Whatever keeps a descriptor for long takes a [`Lease`] first. Each [`Purpose`] has a reserved share of
//! `RLIMIT_NOFILE`, and borrows beyond it from what is left. Two more parts are never leased: one for
//! connections that have yet to log in, and one for the state folder, the config, commands and metrics.
//!
//! Nothing is refused before [`enforce`], so the tools and the simulation have no limits.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use rustix::process::{Resource, getrlimit};

use crate::{blocking, problem};

/// The next step, for a message about the limit.
pub const REMEDY: &str =
    "raise RLIMIT_NOFILE with LimitNOFILE= in the systemd unit, or with `ulimit -n`";

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// A served LUN.
    Store,
    /// A portal.
    Listener,
    /// A session of the initiator.
    Path,
    /// A session of a target.
    Session,
    /// An NBD client or an attached device.
    Client,
}

const PURPOSES: usize = Purpose::Client as usize + 1;

#[derive(Debug, thiserror::Error)]
#[error("too few of the daemon's {0} file descriptors are left; {REMEDY}")]
pub struct Exhausted(usize);

impl From<Exhausted> for io::Error {
    fn from(exhausted: Exhausted) -> Self {
        Self::other(exhausted)
    }
}

/// A value of `RLIMIT_NOFILE`, and its parts.
#[derive(Clone, Copy)]
struct Limit(usize);

impl Limit {
    /// It is read each time, so that `prlimit` takes effect on a running daemon.
    fn current() -> Self {
        let soft = getrlimit(Resource::Nofile).current;
        Self(soft.and_then(|it| it.try_into().ok()).unwrap_or(usize::MAX))
    }

    fn share(self) -> usize {
        (self.0 / 32).clamp(4, 512)
    }

    fn for_handshakes(self) -> usize {
        3 * self.share()
    }

    fn for_daemon(self) -> usize {
        (2 * self.share()).max(16)
    }
}

struct Budget {
    /// Descriptors that are open for as long as the daemon runs. `None` until [`enforce`].
    fixed: Option<usize>,
    leased: [usize; PURPOSES],
}

impl Budget {
    /// `overdraft` is how much of the daemon's own part may be used.
    fn has_room(&self, limit: Limit, purpose: Purpose, count: usize, overdraft: usize) -> bool {
        let Some(fixed) = self.fixed else { return true };
        let mut leased = self.leased;
        leased[purpose as usize] += count;
        let claimed: usize = leased.iter().map(|each| limit.share().max(*each)).sum();
        let kept = fixed + limit.for_handshakes() + limit.for_daemon() - overdraft;
        leased[purpose as usize] <= limit.share() || claimed + kept <= limit.0
    }
}

static BUDGET: Mutex<Budget> = Mutex::new(Budget {
    fixed: None,
    leased: [0; PURPOSES],
});

fn budget() -> MutexGuard<'static, Budget> {
    BUDGET.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts to refuse what does not fit. What is open now, and `more` besides, is taken to stay open.
pub fn enforce(more: usize) {
    blocking::assert_allowed();
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    budget().fixed = Some(open + more);
}

fn enforced_limit() -> Option<Limit> {
    budget().fixed.map(|_| Limit::current())
}

/// The most connections, of all listeners together, that may have yet to finish their login or handshake.
pub fn for_handshakes() -> usize {
    enforced_limit().map_or(usize::MAX, Limit::for_handshakes)
}

/// The most clients of the control socket, or of the metrics.
pub fn for_queries() -> usize {
    enforced_limit().map_or(usize::MAX, |limit| limit.for_daemon() / 3)
}

/// Has `status` show that the limit has been reached.
pub fn report_exhaustion() -> Exhausted {
    let exhausted = Exhausted(Limit::current().0);
    problem::limit_reached("RLIMIT_NOFILE", &exhausted);
    exhausted
}

/// The right to keep some descriptors open, until it is dropped.
#[derive(Debug)]
pub struct Lease {
    purpose: Purpose,
    count: usize,
}

impl Lease {
    pub fn take(purpose: Purpose, count: usize) -> Result<Self, Exhausted> {
        Self::take_within(Limit::current(), purpose, count, 0)
    }

    /// For a use that can do without. It leaves a whole share free for the others of its purpose.
    pub fn take_spare(purpose: Purpose) -> Result<Self, Exhausted> {
        let limit = Limit::current();
        let mut lease = Self::take_within(limit, purpose, 1 + limit.share(), 0)?;
        budget().leased[purpose as usize] -= limit.share();
        lease.count = 1;
        Ok(lease)
    }

    /// For a descriptor that replaces one whose lease is about to end.
    pub fn take_in_advance(purpose: Purpose) -> Result<Self, Exhausted> {
        let limit = Limit::current();
        Self::take_within(limit, purpose, 1, limit.for_daemon() / 4)
    }

    fn take_within(
        limit: Limit,
        purpose: Purpose,
        count: usize,
        overdraft: usize,
    ) -> Result<Self, Exhausted> {
        let mut budget = budget();
        if !budget.has_room(limit, purpose, count, overdraft) {
            return Err(report_exhaustion());
        }
        budget.leased[purpose as usize] += count;
        Ok(Self { purpose, count })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        budget().leased[self.purpose as usize] -= self.count;
    }
}

#[cfg(test)]
mod tests {
    use super::Purpose::*;
    use super::*;

    #[test]
    fn whichever_purpose_comes_first_the_others_get_their_shares() {
        for limit in [128, 1024, 20_000].map(Limit) {
            let mut order = [Store, Listener, Path, Session, Client];
            for _ in 0..PURPOSES {
                order.rotate_left(1);
                let mut budget = Budget {
                    fixed: Some(20),
                    leased: [0; PURPOSES],
                };
                for purpose in order {
                    while budget.has_room(limit, purpose, 1, 0) {
                        budget.leased[purpose as usize] += 1;
                    }
                }
                assert!(budget.leased.iter().all(|each| *each >= limit.share()));
                assert!(budget.leased[order[0] as usize] >= limit.0 / 2);
                let unleased = limit.0 - 20 - budget.leased.iter().sum::<usize>();
                assert_eq!(unleased, limit.for_handshakes() + limit.for_daemon());
                assert!(budget.has_room(limit, Session, 1, 1));
            }
        }
    }
}
