//! Leases on session IDs (ISIDs). Two logins with one ID end each other, so one session holds it at a time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::watch;

use crate::config::{Portal, TargetName};
use crate::initiator::lock;

/// Tells apart this daemon's sessions to one portal and target. The session ID derives from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionIndex(pub u16);

impl SessionIndex {
    /// Every daemon gives this one to its first session, so only this one can fence a crashed daemon's.
    pub const FIRST: Self = Self(0);
}

/// The target's name is in lower case, since two spellings may lead to one target. The last is the queue.
type Key = (Portal, String, SessionIndex, usize);

/// The sessions that have one ID: at most one in use, and earlier ones that are logging out.
#[derive(Default)]
struct Lessees {
    /// Dead once the latest session is only logging out.
    in_use: Weak<()>,
    /// Dead once all of them have logged out.
    turn: Weak<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
pub struct IsidLeases {
    table: Mutex<BTreeMap<Key, Lessees>>,
    /// Each lease holds a receiver.
    alive: watch::Sender<()>,
}

impl IsidLeases {
    /// Leases the lowest index that is not in use. It is in use for as long as `user` lives.
    ///
    /// So a path that is removed and added again gets its old ID, even while the old session is still
    /// logging out. Fences and reservations depend on that.
    pub fn lease(&self, portal: &Portal, target: &TargetName, user: &Arc<()>) -> IsidLease {
        let mut table = lock(&self.table);
        // Not for each lease, since that would take time that grows with the square of their number.
        if table.len() > 2 * self.alive.receiver_count() {
            table.retain(|_, lessees| lessees.turn.strong_count() > 0);
        }
        let mut key = (portal.clone(), target.lower_case(), SessionIndex::FIRST, 0);
        while (table.get(&key)).is_some_and(|lessees| lessees.in_use.strong_count() > 0) {
            key.2.0 += 1;
        }
        self.enter(&mut table, key, user)
    }

    /// For another queue of the session that has leased this index.
    pub fn lease_queue(
        &self,
        portal: &Portal,
        target: &TargetName,
        index: SessionIndex,
        queue: usize,
    ) -> IsidLease {
        let key = (portal.clone(), target.lower_case(), index, queue);
        self.enter(&mut lock(&self.table), key, &Arc::default())
    }

    fn enter(&self, table: &mut BTreeMap<Key, Lessees>, key: Key, user: &Arc<()>) -> IsidLease {
        let (index, lessees) = (key.2, table.entry(key).or_default());
        let turn = lessees.turn.upgrade().unwrap_or_default();
        (lessees.in_use, lessees.turn) = (Arc::downgrade(user), Arc::downgrade(&turn));
        IsidLease {
            index,
            turn,
            _alive: self.alive.subscribe(),
        }
    }

    /// Waits until every session has logged out.
    pub async fn all_returned(&self) {
        self.alive.closed().await;
    }
}

pub struct IsidLease {
    pub index: SessionIndex,
    /// A session holds this from its first login to its logout, so that it waits for earlier ones.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    _alive: watch::Receiver<()>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::LunAddress;

    fn lease(leases: &IsidLeases, name: &str, user: &Arc<()>) -> IsidLease {
        let url = format!("iscsi://192.0.2.1/iqn.2026-01.com.example:{name}/1");
        let address: LunAddress = url.parse().unwrap();
        leases.lease(&address.portal, &address.target, user)
    }

    #[test]
    fn sessions_to_one_target_get_their_own_ids_in_any_spelling() {
        let (leases, user) = (IsidLeases::default(), Arc::new(()));
        let all = ["store", "STORE", "other"].map(|name| lease(&leases, name, &user));
        assert_eq!(all.each_ref().map(|each| each.index.0), [0, 1, 0]);
        drop(all);
        let _next = lease(&leases, "next", &user);
        assert_eq!(lock(&leases.table).len(), 1);
    }

    #[tokio::test]
    async fn a_path_that_is_added_again_gets_its_old_id_after_the_logout() {
        let (leases, old_user, new_user) = (IsidLeases::default(), Arc::new(()), Arc::new(()));
        let old = lease(&leases, "store", &old_user);
        let logging_out = old.turn.clone().lock_owned().await;
        drop(old_user);
        let new = lease(&leases, "store", &new_user);
        assert_eq!(new.index, SessionIndex::FIRST);
        assert!(new.turn.try_lock().is_err());
        drop((logging_out, old));
        assert!(new.turn.try_lock().is_ok());
        assert_eq!(lease(&leases, "store", &new_user).index.0, 1);
    }
}
