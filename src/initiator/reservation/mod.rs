//! This host's registrations for persistent reservations: one key for each disk, on every I_T nexus.
//!
//! `admission` registers the paths that come up, and notices when the host has been preempted. `actions` has
//! what an administrator asks for. Neither does I/O or reads a clock: they work on any [`Nexus`] and
//! [`Store`], and `driver` has the real ones. `command` runs an action on an export, and
//! `takeover` keeps a reservation on a path that works.

mod actions;
mod admission;
mod command;
mod driver;
mod nexus;
mod record;
mod takeover;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use tokio::sync::{Mutex, watch};

pub use self::command::{LentPaths, PathsRequest};
pub use self::driver::{DiskRegistration, LinkNexus, Registrar, Registrations};
use self::nexus::Nexus;
use self::record::{Record, Store};
pub use self::takeover::{Holder, Takeover};
use crate::proto::scsi::reservation::{Key, Reservation};

/// What the reservation lets a registered nexus do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Full,
    /// This host holds the reservation, but only through another nexus may it write.
    Spare,
    /// Another host's reservation admits no registrant.
    ShutOut,
}

/// A nexus that is known to be registered, and not just since a preemption.
#[derive(Clone)]
struct Member<N> {
    nexus: N,
    access: Access,
    /// The reservation that `access` was found for.
    under: Option<Reservation>,
}

pub struct State<N> {
    /// `None` while this host has no key for the disk.
    pub record: Option<Record>,
    /// Counts the changes of `record`.
    revision: u64,
    /// Counts the events after which every path must be checked again.
    pub upheavals: u64,
    members: Vec<Member<N>>,
}

impl<N: Nexus> State<N> {
    fn member(&self, nexus: &N) -> Option<&Member<N>> {
        self.members.iter().find(|each| each.nexus.is(nexus))
    }

    /// `None` if the nexus is not known to be registered.
    pub fn access(&self, nexus: &N) -> Option<Access> {
        self.member(nexus).map(|member| member.access)
    }

    /// The record, unless the host is fenced.
    pub fn registered(&self) -> Option<&Record> {
        self.record.as_ref().filter(|it| it.fenced.is_none())
    }
}

/// This host's registration on one disk. The disk's exports and their paths share it.
pub struct Registration<N, S> {
    pub state: watch::Sender<State<N>>,
    store: S,
    /// Held by whoever adds or removes a registration, or concludes that the host is fenced.
    turn: Mutex<()>,
    /// Held by a command. A second preemption must not find the key gone while the first still aborts writes.
    commands: Mutex<()>,
    /// Each key whose PREEMPT AND ABORT has had no answer, with the time until which its writes may still land.
    aborts_in_doubt: std::sync::Mutex<BTreeMap<Key, u64>>,
}

impl<N: Nexus, S: Store> Registration<N, S> {
    fn new(record: Option<Record>, store: S) -> Self {
        Self {
            state: watch::Sender::new(State {
                record,
                revision: 0,
                upheavals: 0,
                members: Vec::new(),
            }),
            store,
            turn: Mutex::default(),
            commands: Mutex::default(),
            aborts_in_doubt: Default::default(),
        }
    }

    pub fn record(&self) -> Option<Record> {
        self.state.borrow().record.clone()
    }

    fn registered(&self) -> Option<Record> {
        self.state.borrow().registered().cloned()
    }

    /// The change holds in memory even if it cannot be saved.
    async fn set_record(&self, record: Option<Record>) -> Result<(), super::Failure> {
        self.state.send_modify(|state| {
            state.record.clone_from(&record);
            state.revision += 1;
            if state.registered().is_none() {
                state.members.clear();
            }
        });
        self.store.save(record).await
    }

    fn check_paths_again(&self) {
        self.state.send_modify(|state| state.upheavals += 1);
    }
}
