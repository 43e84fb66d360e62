//! The half of a change that can refuse it: for a whole config, or for one target. It changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::listener::{Listener, ListenerKey, ListenerSpec, Opened};
use super::lun::{LunScope, wwids};
use super::queues::Queues;
use super::{Error, Service, placement};
use crate::config::{Target, Transport};

/// A change that has passed its checks, with its new ports bound. Dropping this frees them.
#[derive(Default)]
#[must_use]
pub struct PreparedTargets {
    /// Those to start or change.
    pub(super) targets: BTreeMap<String, (Arc<Target>, Queues)>,
    /// Which of their stores are looked at again.
    pub(super) luns: LunScope,
    pub(super) removed: Vec<String>,
    /// Each port is bound, or has failed in a way that is worth retrying. `None`: the commit opens it.
    pub(super) opening: BTreeMap<ListenerKey, (ListenerSpec, Option<Opened>)>,
    pub(super) closing: BTreeSet<ListenerKey>,
}

impl Service {
    /// For a whole config. Every store is looked at again, since it may have grown.
    pub async fn prepare(&self, targets: &[Target]) -> Result<PreparedTargets, Error> {
        wwids::check(&Vec::from_iter(targets), self.state.clone()).await?;
        let mut targets = targets.to_vec();
        if self.engine.is_simulated() && self.engine.sim_sockets().is_none() {
            targets.iter_mut().for_each(move_to_fabric);
        }
        let closing = self.listeners.keys().cloned().collect();
        let mut prepared = self.prepare_targets(targets, &[], closing).await?;
        let removed = self
            .targets
            .keys()
            .filter(|name| !prepared.targets.contains_key(*name));
        prepared.removed = removed.cloned().collect();
        Ok(prepared)
    }

    /// For one target, which `None` removes. The others stay as they are. Of its LUNs, only `lun` may differ,
    /// and only that one's store is looked at again.
    pub async fn prepare_target(
        &self,
        name: &str,
        target: Option<Target>,
        lun: Option<u16>,
    ) -> Result<PreparedTargets, Error> {
        let others = || {
            let others = self.targets.iter().filter(|(other, _)| *other != name);
            others.map(|(_, running)| &*running.config)
        };
        if lun.is_some() {
            let mut all = Vec::from_iter(others());
            all.extend(&target);
            wwids::check(&all, self.state.clone()).await?;
        }
        // The targets on a listener share their reactors, so one stands for all.
        let neighbour = |key: &ListenerKey| {
            self.listeners.get(key)?;
            others().find(|other| other.listen.iter().any(|it| ListenerKey::of(it) == *key))
        };
        let keys = |target: &Target| Vec::from_iter(target.listen.iter().map(ListenerKey::of));
        let neighbours = Vec::from_iter(
            target
                .iter()
                .flat_map(keys)
                .filter_map(|key| neighbour(&key)),
        );
        let own = self.targets.get(name).map(|running| keys(&running.config));
        let closing = own
            .into_iter()
            .flatten()
            .filter(|key| neighbour(key).is_none());
        let removed = Vec::from_iter(target.is_none().then(|| name.to_owned()));
        let prepared = self.prepare_targets(Vec::from_iter(target), &neighbours, closing.collect());
        Ok(PreparedTargets {
            luns: lun.map_or(LunScope::None, LunScope::One),
            removed,
            ..prepared.await?
        })
    }

    /// `closing` are the listeners that end, unless one of `targets` needs them as they are.
    async fn prepare_targets(
        &self,
        targets: Vec<Target>,
        neighbours: &[&Target],
        closing: BTreeSet<ListenerKey>,
    ) -> Result<PreparedTargets, Error> {
        for target in &targets {
            self.registry.check_numbers(target)?;
        }
        let places = placement::place(
            &self.engine,
            &Vec::from_iter(targets.iter().chain(neighbours.iter().copied())),
            |name| self.targets.get(name),
            |key| self.listeners.get(key).map(Listener::queues),
        )?;
        let mut prepared = PreparedTargets {
            closing,
            ..PreparedTargets::default()
        };
        for target in targets {
            let (name, queues) = (target.name.clone(), places[&target.name].clone());
            for portal in &target.listen {
                let key = ListenerKey::of(portal);
                let spec = ListenerSpec {
                    portal: portal.clone(),
                    tos: target.tos,
                    queues: queues.clone(),
                };
                if self.listeners.get(&key).is_some_and(|it| it.matches(&spec)) {
                    prepared.closing.remove(&key);
                } else {
                    prepared.opening.entry(key).or_insert((spec, None));
                }
            }
            prepared.targets.insert(name, (Arc::new(target), queues));
        }
        prepared.bind().await?;
        Ok(prepared)
    }
}

impl PreparedTargets {
    /// Binds the new TCP ports. A port that is taken or forbidden refuses the change. A missing device or
    /// address does not, since it may appear later. For that reason RDMA listeners wait for the commit.
    async fn bind(&mut self) -> Result<(), Error> {
        let freed: Vec<u16> = self.closing.iter().map(|key| key.0.port).collect();
        for (key, (spec, opened)) in &mut self.opening {
            if key.0.transport.uses_verbs() {
                continue;
            }
            *opened = match spec.open().await {
                Err(error) if error.code == libc::EADDRINUSE && freed.contains(&key.0.port) => None,
                Err(error) if matches!(error.code, libc::EADDRINUSE | libc::EACCES) => {
                    return Err(Error::Listen(spec.portal.clone(), error));
                }
                tried => Some(tried),
            };
        }
        Ok(())
    }
}

/// A simulated engine without sockets has only a fabric, so every portal becomes iSER or SRP.
fn move_to_fabric(target: &mut Target) {
    for portal in &mut target.listen {
        portal.transport = match portal.transport.is_srp() {
            true => Transport::Srp,
            false => Transport::Iser,
        };
    }
    target.listen.sort_unstable();
    target.listen.dedup();
}
