//! The target role: `[[target]]` sections, served.
//!
//! [`Service`] owns the listeners and each target's LUNs. Each connection runs in a task of its own,
//! which shares only the registry with the service.

mod connection;
mod discovery;
mod iscsi;
mod listener;
pub mod lun;
mod placement;
mod queues;
mod registry;
mod srp;
mod status;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{TryFutureExt, join_all, maybe_done};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::warn;

use self::listener::{Listener, ListenerKey, ListenerSpec, Opened};
use self::lun::LunSet;
use self::queues::Queues;
pub use self::registry::Registry;
use self::registry::{EndingSessions, NumberInUse, wait_until_gone};
pub use self::status::{LunStatus, PortalStatus, TargetStatus, TargetWatch};
use crate::config::{self, Portal, Transport};
use crate::engine::disk::{DiskLun, DiskTarget};
use crate::engine::{self, Engine};
use crate::problem::Outage;
use crate::state::StateDir;

/// How long a change waits for ended sessions to close, and again for a stalled store to flush.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {0}: {1}; choose another port, or free this one")]
    Listen(Portal, engine::Error),
    #[error(
        "{0} and {1} run on different reactors, so they cannot begin to share a portal; restart iserd for this change"
    )]
    Apart(String, String),
    #[error(
        "`queues` of {target} cannot change the number of reactors behind its portals from {has} to {wanted} while they serve a target; restart iserd for this change"
    )]
    Queues {
        target: String,
        has: usize,
        wanted: usize,
    },
    #[error("cannot start the target {0}: {1}")]
    Start(String, engine::Error),
    #[error("the LUNs of {0} may not have been flushed: {1}")]
    Flush(String, String),
    #[error(transparent)]
    Number(#[from] NumberInUse),
    #[error(transparent)]
    Wwid(#[from] lun::wwids::WwidTaken),
}

struct RunningTarget {
    config: Arc<config::Target>,
    queues: Queues,
    luns: LunSet,
    /// The latest time for which it refused logins that its config admits.
    outage: Outage,
}

pub struct Service {
    engine: Engine,
    state: Option<StateDir>,
    registry: Registry,
    targets: BTreeMap<String, RunningTarget>,
    listeners: BTreeMap<ListenerKey, Listener>,
}

/// A config that has passed its checks, with its new ports bound. Dropping this frees them.
#[derive(Default)]
#[must_use]
pub struct PreparedTargets {
    targets: BTreeMap<String, (Arc<config::Target>, Queues)>,
    listeners: BTreeMap<ListenerKey, (ListenerSpec, ListenerAction)>,
}

enum ListenerAction {
    Keep,
    /// The port is bound, or failed in a way that is worth retrying.
    Start(Opened),
    /// The port is held by a listener that this change closes.
    OpenAtCommit,
}

impl Service {
    /// Without a state folder, serial numbers and reservations last only as long as the service.
    pub fn new(engine: Engine, state: Option<StateDir>) -> Self {
        Self {
            engine,
            state,
            registry: Registry::default(),
            targets: BTreeMap::new(),
            listeners: BTreeMap::new(),
        }
    }

    /// Serves exactly `targets` from now on, and leaves alone what has not changed.
    pub async fn apply(&mut self, targets: &[config::Target]) -> Result<(), Error> {
        let prepared = self.prepare(targets).await?;
        self.commit(prepared).await
    }

    /// The half of [`Self::apply`] that can refuse a config. It changes nothing.
    pub async fn prepare(&self, targets: &[config::Target]) -> Result<PreparedTargets, Error> {
        for target in targets {
            self.registry.check_numbers(target)?;
        }
        lun::wwids::check(targets, self.state.clone()).await?;
        let mut targets = targets.to_vec();
        if self.engine.is_simulated() && self.engine.sim_sockets().is_none() {
            targets.iter_mut().for_each(move_to_fabric);
        }
        let places = placement::place(
            &self.engine,
            &targets,
            |name| self.targets.get(name),
            |key| self.listeners.get(key).map(Listener::queues),
        )?;
        let mut prepared = PreparedTargets::default();
        for target in targets {
            let (name, queues) = (target.name.clone(), places[&target.name].clone());
            for portal in &target.listen {
                let key = ListenerKey::of(portal);
                let spec = ListenerSpec {
                    portal: portal.clone(),
                    tos: target.tos,
                    queues: queues.clone(),
                };
                let action = match self.listeners.get(&key) {
                    Some(running) if running.matches(&spec) => ListenerAction::Keep,
                    _ => ListenerAction::OpenAtCommit,
                };
                prepared.listeners.entry(key).or_insert((spec, action));
            }
            prepared.targets.insert(name, (Arc::new(target), queues));
        }
        self.bind(&mut prepared).await?;
        Ok(prepared)
    }

    /// Binds the new TCP ports. A port that is taken or forbidden refuses the change. A missing device or
    /// address does not, since it may appear later. For that reason RDMA listeners wait for the commit.
    async fn bind(&self, prepared: &mut PreparedTargets) -> Result<(), Error> {
        let closing = self.listeners.keys().filter(|key| !prepared.keeps(key));
        let freed: Vec<u16> = closing.map(|key| key.0.port).collect();
        for (key, (spec, action)) in &mut prepared.listeners {
            if matches!(action, ListenerAction::Keep) || key.0.transport.uses_verbs() {
                continue;
            }
            *action = match spec.open().await {
                Err(error) if error.code == libc::EADDRINUSE && freed.contains(&key.0.port) => {
                    ListenerAction::OpenAtCommit
                }
                Err(error) if matches!(error.code, libc::EADDRINUSE | libc::EACCES) => {
                    return Err(Error::Listen(spec.portal.clone(), error));
                }
                tried => ListenerAction::Start(tried),
            };
        }
        Ok(())
    }

    /// Applies what was prepared last. An error does not stop the rest from being applied.
    pub async fn commit(&mut self, prepared: PreparedTargets) -> Result<(), Error> {
        for (key, listener) in std::mem::take(&mut self.listeners) {
            if prepared.keeps(&key) {
                self.listeners.insert(key, listener);
            } else {
                listener.close().await;
            }
        }
        let (kept, removed): (_, BTreeMap<_, _>) = std::mem::take(&mut self.targets)
            .into_iter()
            .partition(|(name, _)| prepared.targets.contains_key(name));
        self.targets = kept;
        let wanted = prepared.targets.values().flat_map(|each| &each.0.luns);
        let is_moving =
            lun::share_a_store(removed.values().flat_map(|each| &each.config.luns), wanted);
        let stopping = self.stop(removed, "the target was removed");
        let mut stopping = pin!(maybe_done(stopping.inspect_err(|error| warn!("{error}"))));
        if is_moving {
            stopping.as_mut().await;
        }
        tokio::join!(biased; stopping, self.serve(prepared)).1
    }

    /// Changes the targets that stay, and starts the new ones and their listeners.
    async fn serve(&mut self, prepared: PreparedTargets) -> Result<(), Error> {
        // Portals get their descriptors before new LUNs can take them all.
        let mut portals = Vec::new();
        for (key, (spec, action)) in prepared.listeners {
            let opened = match action {
                ListenerAction::Keep => continue,
                ListenerAction::Start(opened) => opened,
                ListenerAction::OpenAtCommit => spec.open().await,
            };
            portals.push((key, spec, opened));
        }
        // Concurrently, so that no target's change waits for another's store.
        let mut configs = prepared.targets;
        let changes = self.targets.iter_mut().filter_map(|(name, running)| {
            Some(running.change(configs.remove(name)?.0, &self.registry))
        });
        let ending = join_all(changes).await.concat();
        let outcome = self.start(configs.into_values().collect()).await;
        for (key, spec, opened) in portals {
            let listener = Listener::start(spec, self.registry.clone(), opened);
            self.listeners.insert(key, listener);
        }
        drain(ending).await;
        outcome
    }

    /// Starts them concurrently, so that the waits for slow stores do not add up.
    async fn start(&mut self, targets: Vec<(Arc<config::Target>, Queues)>) -> Result<(), Error> {
        let mut starting = JoinSet::new();
        for (config, queues) in targets {
            let state = self.state.clone();
            starting.spawn(async move {
                let created = DiskTarget::create(queues.first(), queues.others()).await;
                let disk = created.map_err(|error| Error::Start(config.name.clone(), error))?;
                let luns = LunSet::start(disk, state, &config).await;
                Ok(RunningTarget {
                    config,
                    queues,
                    luns,
                    outage: Outage::default(),
                })
            });
        }
        let mut outcome = Ok(());
        for started in starting.join_all().await {
            match started {
                Ok(mut running) => {
                    running.record_outage();
                    // A new target has no sessions to end.
                    running.publish(None, &self.registry);
                    self.targets.insert(running.config.name.clone(), running);
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    /// Their sessions are told to end at once.
    fn stop(
        &self,
        targets: BTreeMap<String, RunningTarget>,
        reason: &str,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let unpublish = |name: &String| self.registry.unpublish(name, reason);
        let ending = targets.keys().flat_map(unpublish).collect();
        let close = |(name, running): (String, RunningTarget)| async move {
            match timeout(TIMEOUT, running.luns.close()).await {
                Ok(closed) => closed.map_err(|error| Error::Flush(name, error.to_string())),
                Err(_) => Err(Error::Flush(name, "a store does not answer".into())),
            }
        };
        async move {
            drain(ending).await;
            let closing: JoinSet<_> = targets.into_iter().map(close).collect();
            closing.join_all().await.into_iter().collect()
        }
    }

    pub fn registry(&self) -> Registry {
        self.registry.clone()
    }

    /// A LUN that is being served. A simulation reaches its store through this.
    pub fn lun(&self, target: &str, id: u16) -> Option<Arc<DiskLun>> {
        self.targets.get(target)?.luns.lun(id)
    }

    /// In the order of their names.
    pub fn watch(&self) -> Vec<TargetWatch> {
        let watch = |(name, running): (&String, &RunningTarget)| {
            let portal = |each| Some(self.listeners.get(&ListenerKey::of(each))?.status(each));
            TargetWatch {
                name: name.clone(),
                error: running.config.why_closed(),
                outage: running.outage.clone(),
                portals: running.config.listen.iter().filter_map(portal).collect(),
                luns: running.luns.watch(),
                initiators: self.registry.initiators(name),
            }
        };
        self.targets.iter().map(watch).collect()
    }

    pub async fn status(&self) -> Vec<TargetStatus> {
        TargetWatch::read_all(self.watch()).await
    }

    /// Closes the portals, ends the sessions and flushes the LUNs, in twice [`TIMEOUT`] at most.
    pub async fn shutdown(&mut self) -> Result<(), Error> {
        for listener in std::mem::take(&mut self.listeners).into_values() {
            listener.close().await;
        }
        let targets = std::mem::take(&mut self.targets);
        self.stop(targets, "iserd is stopping").await
    }
}

impl PreparedTargets {
    fn keeps(&self, key: &ListenerKey) -> bool {
        matches!(self.listeners.get(key), Some((_, ListenerAction::Keep)))
    }
}

impl RunningTarget {
    fn record_outage(&mut self) {
        let error = self.config.why_closed();
        self.outage.record(error.is_some(), error);
    }

    fn publish(&self, old: Option<Arc<config::Target>>, registry: &Registry) -> EndingSessions {
        registry.publish(self.config.clone(), old, self.luns.disk())
    }

    async fn change(&mut self, config: Arc<config::Target>, registry: &Registry) -> EndingSessions {
        let previous = std::mem::replace(&mut self.config, config);
        self.record_outage();
        if previous.luns != self.config.luns {
            drain(self.publish(Some(previous), registry)).await;
        }
        // Even if the config is the same, since a store may have grown.
        self.luns.apply(&self.config).await;
        self.publish(None, registry)
    }
}

async fn drain(ending: EndingSessions) {
    if timeout(TIMEOUT, wait_until_gone(ending)).await.is_err() {
        warn!("the connection of an ended session has not closed yet; going on");
    }
}

/// A simulated engine without sockets has only a fabric, so every portal becomes iSER or SRP.
fn move_to_fabric(target: &mut config::Target) {
    for portal in &mut target.listen {
        portal.transport = match portal.transport.is_srp() {
            true => Transport::Srp,
            false => Transport::Iser,
        };
    }
    target.listen.sort_unstable();
    target.listen.dedup();
}
