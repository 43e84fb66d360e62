//! What the served targets are doing, as plain data.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use tokio::sync::watch;

pub use super::lun::LunStatus;
use super::lun::LunWatch;
use super::registry::Registry;
use super::statistics::{InitiatorStatus, InitiatorsWatch};
use crate::config::Portal;
use crate::control::status::Initiator;
use crate::problem::Outage;

#[derive(Clone)]
pub struct TargetStatus {
    pub name: String,
    /// Why it refuses logins that its config admits.
    pub error: Option<String>,
    /// The latest time for which it had such an error.
    pub outage: Outage,
    pub portals: Vec<PortalStatus>,
    pub luns: Vec<LunStatus>,
    /// One for each session, in the order of their logins.
    pub initiators: Vec<Initiator>,
    pub statistics: Vec<InitiatorStatus>,
}

/// A target as its latest change has left it.
pub(super) struct Watched {
    pub error: Option<String>,
    pub outage: Outage,
    pub portals: Vec<(Portal, watch::Receiver<PortalStatus>)>,
    /// In the order of their IDs.
    pub luns: Vec<(u16, LunWatch)>,
    pub statistics: InitiatorsWatch,
}

/// Answers queries at any time, since a change may wait long for a store.
#[derive(Clone)]
pub struct TargetsWatch {
    pub registry: Registry,
    targets: watch::Sender<BTreeMap<String, Watched>>,
}

impl TargetsWatch {
    pub(super) fn new(registry: Registry) -> Self {
        let targets = watch::Sender::default();
        Self { registry, targets }
    }

    pub(super) fn update(&self, name: String, watched: Option<Watched>) {
        self.targets.send_modify(|targets| match watched {
            Some(watched) => drop(targets.insert(name, watched)),
            None => drop(targets.remove(&name)),
        });
    }

    /// Reads all these LUNs at once, so that the reactors answer in batches and no LUN delays another.
    fn read(
        &self,
        name: &str,
        target: &Watched,
        luns: &[(u16, LunWatch)],
    ) -> impl Future<Output = TargetStatus> + use<> {
        let portal = |(portal, state): &(Portal, watch::Receiver<PortalStatus>)| PortalStatus {
            portal: portal.clone(),
            ..state.borrow().clone()
        };
        let mut status = TargetStatus {
            name: name.to_owned(),
            error: target.error.clone(),
            outage: target.outage.clone(),
            portals: target.portals.iter().map(portal).collect(),
            luns: Vec::new(),
            initiators: self.registry.initiators(name),
            statistics: Vec::new(),
        };
        let (luns, statistics) = (luns.to_vec(), target.statistics.clone());
        async move {
            let luns = join_all(luns.iter().map(|(_, lun)| lun.read()));
            (status.luns, status.statistics) = tokio::join!(luns, statistics.read());
            status
        }
    }

    /// In the order of their names.
    pub async fn status(&self) -> Vec<TargetStatus> {
        let read = |(name, target): (&String, &Watched)| self.read(name, target, &target.luns);
        let reading = join_all(self.targets.borrow().iter().map(read));
        reading.await
    }

    /// One target. With `lun`, it must have that LUN, and its others are left out.
    pub async fn status_of(&self, name: &str, lun: Option<u16>) -> Option<TargetStatus> {
        let read = |target: &Watched| {
            let Some(id) = lun else {
                return Some(self.read(name, target, &target.luns));
            };
            let index = target.luns.binary_search_by_key(&id, |lun| lun.0).ok()?;
            Some(self.read(name, target, &target.luns[index..=index]))
        };
        let reading = self.targets.borrow().get(name).and_then(read)?;
        Some(reading.await)
    }

    pub fn names(&self) -> Vec<String> {
        self.targets.borrow().keys().cloned().collect()
    }
}

#[derive(Clone, Debug)]
pub struct PortalStatus {
    pub portal: Portal,
    pub listening: bool,
    /// Why it is down, or why it was down last.
    pub last_error: Option<String>,
    pub outage: Outage,
}
