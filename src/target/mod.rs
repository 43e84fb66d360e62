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
mod prepare;
mod queues;
mod registry;
mod srp;
mod statistics;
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

use self::listener::{Listener, ListenerKey};
pub use self::lun::refuse_stores_on;
use self::lun::{LunScope, LunSet};
pub use self::prepare::PreparedTargets;
use self::queues::Queues;
use self::registry::{EndingSessions, NumberInUse, Registry, wait_until_gone};
pub use self::statistics::InitiatorStatus;
use self::statistics::InitiatorsWatch;
use self::status::Watched;
pub use self::status::{LunStatus, PortalStatus, TargetStatus, TargetsWatch};
use crate::config::{self, Portal};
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
    #[error(
        "a change was still waiting for a store, so a LUN that it removed may not have been flushed"
    )]
    Abandoned,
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
    watch: TargetsWatch,
    /// A commit is under way, or was abandoned.
    is_changing: bool,
}

impl Service {
    /// Without a state folder, serial numbers and reservations last only as long as the service.
    pub fn new(engine: Engine, state: Option<StateDir>) -> Self {
        let registry = Registry::default();
        Self {
            engine,
            state,
            watch: TargetsWatch::new(registry.clone()),
            registry,
            targets: BTreeMap::new(),
            listeners: BTreeMap::new(),
            is_changing: false,
        }
    }

    /// Serves exactly `targets` from now on, and leaves alone what has not changed.
    pub async fn apply(&mut self, targets: &[config::Target]) -> Result<(), Error> {
        let prepared = self.prepare(targets).await?;
        self.commit(prepared).await.map(drop)
    }

    /// Applies what was prepared last. An error does not stop the rest from being applied. Returns the
    /// failures of what it has removed, which are in the log too.
    pub async fn commit(&mut self, mut prepared: PreparedTargets) -> Result<Vec<Error>, Error> {
        self.is_changing = true;
        for listener in prepared
            .closing
            .iter()
            .filter_map(|key| self.listeners.remove(key))
        {
            listener.close().await;
        }
        let mut names = std::mem::take(&mut prepared.removed);
        let removed =
            BTreeMap::from_iter(names.iter().filter_map(|it| self.targets.remove_entry(it)));
        names.extend(prepared.targets.keys().cloned());
        let wanted = prepared.targets.values().flat_map(|each| &each.0.luns);
        let is_moving =
            lun::share_a_store(removed.values().flat_map(|each| &each.config.luns), wanted);
        let stopping = self.stop(removed, "the target was removed");
        let mut stopping = pin!(maybe_done(stopping.inspect_err(|error| warn!("{error}"))));
        if is_moving {
            stopping.as_mut().await;
        }
        let ((), served) = tokio::join!(biased; stopping.as_mut(), self.serve(prepared));
        for name in names {
            let watched = self.targets.get(&name).map(|running| self.watched(running));
            self.watch.update(name, watched);
        }
        self.is_changing = false;
        let mut unflushed = served?;
        unflushed.extend(stopping.take_output().and_then(Result::err));
        Ok(unflushed)
    }

    /// Changes the targets that stay, and starts the new ones and their listeners.
    async fn serve(&mut self, prepared: PreparedTargets) -> Result<Vec<Error>, Error> {
        // Portals get their descriptors before new LUNs can take them all.
        let mut portals = Vec::new();
        for (key, (spec, opened)) in prepared.opening {
            let opened = match opened {
                Some(opened) => opened,
                None => spec.open().await,
            };
            portals.push((key, spec, opened));
        }
        // Concurrently, so that no target's change waits for another's store.
        let mut configs = prepared.targets;
        let span = configs
            .keys()
            .next()
            .cloned()
            .zip(configs.keys().next_back().cloned());
        let running = span.map(|(first, last)| self.targets.range_mut(first..=last));
        let changes = running.into_iter().flatten().filter_map(|(name, running)| {
            Some(running.change(configs.remove(name)?.0, prepared.luns, &self.registry))
        });
        let (ending, unflushed): (Vec<_>, Vec<_>) = join_all(changes).await.into_iter().unzip();
        let outcome = self.start(configs.into_values().collect()).await;
        for (key, spec, opened) in portals {
            let listener = Listener::start(spec, self.registry.clone(), opened);
            self.listeners.insert(key, listener);
        }
        drain(ending.concat()).await;
        outcome.map(|()| unflushed.into_iter().flatten().collect())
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

    /// A LUN that is being served. A simulation reaches its store through this.
    pub fn lun(&self, target: &str, id: u16) -> Option<Arc<DiskLun>> {
        self.targets.get(target)?.luns.lun(id)
    }

    fn watched(&self, running: &RunningTarget) -> Watched {
        let portal = |each: &Portal| {
            Some((
                each.clone(),
                self.listeners.get(&ListenerKey::of(each))?.watch(),
            ))
        };
        Watched {
            error: running.config.why_closed(),
            statistics: InitiatorsWatch::new(running.luns.device(), &running.config),
            outage: running.outage.clone(),
            portals: running.config.listen.iter().filter_map(portal).collect(),
            luns: running.luns.watch(),
        }
    }

    pub fn watch(&self) -> TargetsWatch {
        self.watch.clone()
    }

    /// Closes the portals, ends the sessions and flushes the LUNs, in twice [`TIMEOUT`] at most.
    pub async fn shutdown(&mut self) -> Result<(), Error> {
        for listener in std::mem::take(&mut self.listeners).into_values() {
            listener.close().await;
        }
        let targets = std::mem::take(&mut self.targets);
        for name in targets.keys() {
            self.watch.update(name.clone(), None);
        }
        self.stop(targets, "iserd is stopping").await?;
        match self.is_changing {
            true => Err(Error::Abandoned),
            false => Ok(()),
        }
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

    /// Also returns why a LUN that it has removed may not have been flushed.
    async fn change(
        &mut self,
        config: Arc<config::Target>,
        scope: LunScope,
        registry: &Registry,
    ) -> (EndingSessions, Option<Error>) {
        let previous = std::mem::replace(&mut self.config, config);
        self.record_outage();
        let have_changed = previous.luns != self.config.luns;
        if have_changed {
            drain(self.publish(Some(previous), registry)).await;
        }
        let scope = match scope {
            LunScope::None if have_changed => LunScope::All,
            asked => asked,
        };
        let closed = self.luns.apply(&self.config, scope).await;
        let unflushed = closed
            .err()
            .map(|cause| Error::Flush(self.config.name.clone(), cause));
        (self.publish(None, registry), unflushed)
    }
}

async fn drain(ending: EndingSessions) {
    if timeout(TIMEOUT, wait_until_gone(ending)).await.is_err() {
        warn!("the connection of an ended session has not closed yet; going on");
    }
}
