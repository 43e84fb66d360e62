//! When an owner that works gives its LUN up. No I/O.
//!
//! Two hosts that each reach one gateway would take the LUN from each other for ever, since Linux asks again
//! every few seconds. So a move that undoes another host's is a *dispute*. Each must wait longer than the last,
//! and after a few the LUN stays with the host that is using it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::messages::Verdict;

const FIRST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// After this many, only an idle owner gives way.
const MOST_DISPUTES: u32 = 3;
const IDLE_AFTER: Duration = Duration::from_secs(60);
/// Disputes are forgotten once no host has asked for this long.
const MEMORY: Duration = Duration::from_secs(3600);

/// It passes from each owner to the next. An owner's death ends it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disputes {
    count: u32,
    /// The host that asked for the last move.
    host: Option<String>,
}

/// One gateway's time as the owner.
pub struct Tenure {
    disputes: Disputes,
    began: Instant,
    claimed_at: Instant,
    used_at: Instant,
}

impl Tenure {
    pub fn new(disputes: Disputes, now: Instant) -> Self {
        Self {
            disputes,
            began: now,
            claimed_at: now,
            used_at: now,
        }
    }

    /// Hosts have read or written.
    pub fn note_use(&mut self, now: Instant) {
        self.used_at = now;
    }

    pub fn judge(&mut self, host: &str, now: Instant) -> Verdict {
        if now - std::mem::replace(&mut self.claimed_at, now) >= MEMORY {
            self.disputes = Disputes::default();
        }
        let Disputes { count, host: last } = &self.disputes;
        let is_dispute = last.as_ref().is_some_and(|last| last != host);
        let wait = FIRST_WAIT
            .saturating_mul(1 << count.min(&16))
            .min(LONGEST_WAIT);
        if is_dispute && now < self.began + wait {
            let seconds = wait.as_secs();
            Verdict::Refused(format!(
                "another host has moved it there, so it stays for {seconds} s"
            ))
        } else if is_dispute && *count >= MOST_DISPUTES && now < self.used_at + IDLE_AFTER {
            Verdict::Refused(
                "hosts have moved it to and fro, so it stays while it is in use".into(),
            )
        } else {
            Verdict::Granted(Disputes {
                count: count.saturating_add(is_dispute.into()),
                host: Some(host.into()),
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which the LUN moves, if the host that lacks it asks every five.
    fn moves(hosts: [&str; 2], is_busy: bool, seconds: u64) -> Vec<u64> {
        let start = Instant::now();
        let (mut tenure, mut moves) = (Tenure::new(Disputes::default(), start), Vec::new());
        for second in (5..=seconds).step_by(5) {
            let now = start + Duration::from_secs(second);
            if is_busy {
                tenure.note_use(now);
            }
            if let Verdict::Granted(disputes) = tenure.judge(hosts[moves.len() % 2], now) {
                tenure = Tenure::new(disputes, now);
                moves.push(second);
            }
        }
        moves
    }

    #[test]
    fn two_busy_hosts_move_it_four_times_in_a_week() {
        assert_eq!(moves(["a", "b"], true, 7 * 86400), [5, 35, 95, 215]);
    }

    #[test]
    fn an_idle_owner_still_gives_way_but_rarely() {
        assert_eq!(
            moves(["a", "b"], false, 2200),
            [5, 35, 95, 215, 455, 935, 1535, 2135]
        );
    }

    #[test]
    fn one_host_may_follow_its_own_paths_at_once() {
        assert_eq!(moves(["a", "a"], true, 20), [5, 10, 15, 20]);
    }

    #[test]
    fn old_disputes_are_forgotten() {
        let (start, host) = (Instant::now(), Some("a".into()));
        let mut tenure = Tenure::new(Disputes { count: 9, host }, start);
        tenure.note_use(start + MEMORY);
        let verdict = tenure.judge("b", start + MEMORY);
        assert!(matches!(
            verdict,
            Verdict::Granted(Disputes { count: 0, .. })
        ));
    }
}
