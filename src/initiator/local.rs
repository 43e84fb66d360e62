//! The names and IDs with which this host logs in to targets.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use sha2::{Digest, Sha256};
use tokio::sync::watch;

use super::lock;
use super::spelling::ProvenSpellings;
use crate::config::{Portal, format_hex_id};
use crate::engine::Engine;
use crate::pacing::Pacer;
use crate::state::HostIdentity;

/// Logins that go to one portal at a time. More would overflow its backlog, and then wait for timeouts.
const LOGINS_AT_ONCE: usize = 32;

/// This host as an initiator.
pub struct LocalInitiator {
    pub engine: Engine,
    /// Only its initiator name ever changes.
    pub(super) identity: watch::Sender<HostIdentity>,
    pub(super) proven: ProvenSpellings,
    /// A tool runs beside a daemon of the same identity, and must not evict its sessions.
    pub(super) is_tool: bool,
    /// For each portal that a login is going to.
    pacers: Mutex<BTreeMap<Portal, Weak<Pacer>>>,
}

impl LocalInitiator {
    pub fn new(engine: Engine, identity: HostIdentity) -> Self {
        Self {
            engine,
            identity: watch::Sender::new(identity),
            proven: ProvenSpellings::default(),
            is_tool: false,
            pacers: Mutex::default(),
        }
    }

    /// For `discover`, `perf`, `doctor` and the plugin: the host's name, but sessions of its own.
    pub fn tool(engine: Engine, identity: HostIdentity) -> Result<Self, getrandom::Error> {
        let identity = HostIdentity {
            isid_seed: getrandom::u64()?,
            ..identity
        };
        Ok(Self {
            is_tool: true,
            ..Self::new(engine, identity)
        })
    }

    pub fn identity(&self) -> HostIdentity {
        self.identity.borrow().clone()
    }

    /// Keep it until the login has ended.
    pub(super) fn pacer(&self, portal: &Portal) -> Arc<Pacer> {
        let mut pacers = lock(&self.pacers);
        if let Some(pacer) = pacers.get(portal).and_then(Weak::upgrade) {
            return pacer;
        }
        if pacers.len().is_power_of_two() {
            pacers.retain(|_, pacer| pacer.strong_count() > 0);
        }
        let pacer = Arc::new(Pacer::new(LOGINS_AT_ONCE));
        pacers.insert(portal.clone(), Arc::downgrade(&pacer));
        pacer
    }

    /// The initiator name, or on SRP the port ID, in the form that the unclean-shutdown marker stores.
    pub fn name_at(&self, portal: &Portal) -> String {
        let identity = self.identity.borrow();
        match portal.transport.is_srp() {
            true => format_hex_id(&identity.srp_port_id),
            false => identity.initiator_name.to_lowercase(),
        }
    }

    /// The host's port ID, or one derived from it if the portal's source needs its own. Targets' ACLs
    /// name these IDs, so the rule cannot change.
    pub fn srp_port_id(&self, portal: &Portal) -> [u8; 16] {
        let mut id = self.identity.borrow().srp_port_id;
        if let Some(source) = portal.source.filter(|source| source.has_own_port_id) {
            let hash = Sha256::new()
                .chain_update(id)
                .chain_update(source.ip.to_string());
            id[..8].copy_from_slice(&hash.finalize()[..8]);
        }
        id
    }

    /// The ISID. A path has the same one in every run and release, so that its login ends the session of
    /// an earlier run. `copy` numbers the sessions to one portal and target. Case does not matter.
    pub fn session_id(&self, portal: &Portal, target: &str, copy: u16) -> [u8; 6] {
        self.queue_session_id(portal, target, copy, 0)
    }

    /// The same for one of that session's queues. The first has the session's own.
    pub fn queue_session_id(
        &self,
        portal: &Portal,
        target: &str,
        copy: u16,
        queue: usize,
    ) -> [u8; 6] {
        let suffix = (queue > 0).then(|| format!("/queue {queue}"));
        let hash = Sha256::new()
            .chain_update(self.identity.borrow().isid_seed.to_be_bytes())
            .chain_update(format!("{portal}/{}/{copy}", target.to_lowercase()))
            .chain_update(portal.origin())
            .chain_update(suffix.unwrap_or_default())
            .finalize();
        // 0x80 marks an ISID as random.
        [0x80, hash[0], hash[1], hash[2], hash[3], hash[4]]
    }
}
