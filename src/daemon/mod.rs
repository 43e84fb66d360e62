//! The daemon: both roles and the NBD server, started from one config and stopped together.

mod changed_parts;
mod log_limit;
pub mod logging;
mod objects;
mod observer;
pub mod process;
mod reload;
mod resize;
pub mod service;

use std::io;
use std::path::PathBuf;

use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tracing::{error, info};

use self::observer::Observer;
use crate::config::{self, Added, Config, Endpoint, format_hex_id};
use crate::engine::Engine;
use crate::initiator::{self, LocalInitiator};
use crate::state::{StateDir, StateError};
use crate::{attach, blocking, descriptors, metrics, nbd, socket, target};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    State(#[from] StateError),
    #[error("cannot start the reactors: {0}; check [engine] against this machine's CPUs")]
    Engine(io::Error),
    #[error(transparent)]
    Nbd(#[from] nbd::Error),
    #[error(transparent)]
    Socket(#[from] nbd::SocketError),
    #[error(transparent)]
    Initiator(#[from] initiator::Failure),
    #[error(transparent)]
    Target(#[from] target::Error),
    #[error(transparent)]
    Metrics(#[from] metrics::Error),
    #[error("{0}; unmount or release it first")]
    InUse(String),
}

pub struct Daemon {
    pub initiator: initiator::Service,
    targets: target::Service,
    state: StateDir,
    devices: attach::Service,
    nbd: nbd::Server,
    sockets: nbd::ExportSockets,
    metrics: Option<(Endpoint, JoinHandle<()>)>,
    /// Target names that are still listed in lower case, because initiators know them so.
    lowered_names: Vec<String>,
}

/// The config in force, and where it comes from.
pub struct Sources {
    pub path: PathBuf,
    pub config: Config,
    pub added: Added,
}

/// A config that has passed every check, with the ports that it opened and the devices that it
/// detached. Dropping this undoes both.
struct PreparedConfig {
    devices: attach::DetachedDevices,
    nbd: nbd::PreparedSockets,
    sockets: nbd::PreparedExportSockets,
    targets: target::PreparedTargets,
    metrics: Option<TcpListener>,
}

impl Daemon {
    /// Returns once every listener is open, and block devices have had a few seconds to appear. Logins
    /// go on in the background.
    pub async fn start(config: &Config) -> Result<Self, Error> {
        let state = StateDir::open(&config.state_dir)?;
        let identity = state.identity(&config.initiator, &config.targets)?;
        if config.has_exports() {
            info!(
                "initiator name {}, SRP port ID {}",
                identity.initiator_name,
                format_hex_id(&identity.srp_port_id)
            );
        }
        let engine = Engine::start(&config.engine).map_err(Error::Engine)?;
        let owner = format!("{:016x}", identity.isid_seed);
        let this_daemon = owner.clone();
        target::refuse_stores_on(move |disk| attach::is_ublk_of(&this_daemon, disk));
        let lowered_names = identity.lowered_names.clone();
        let local = LocalInitiator::new(engine.clone(), identity);
        let initiator = initiator::Service::with_state(local, config.initiator.buffer, &state)?;
        // Each reactor may yet open an io_uring, and a channel for an RDMA device's completions.
        descriptors::enforce(2 * config.engine.reactors);
        // From here on this thread serves clients.
        blocking::forbid_on_this_thread();
        let mut daemon = Self {
            nbd: nbd::Server::new(initiator.clone()),
            sockets: nbd::ExportSockets::new(initiator.clone()),
            devices: attach::Service::new(initiator.clone(), engine.clone(), state.clone(), owner),
            initiator,
            targets: target::Service::new(engine, Some(state.clone())),
            state,
            metrics: None,
            lowered_names,
        };
        let sockets = nbd::ExportSockets::prepare_start(&config.exports);
        let prepared = daemon.prepare(config, Some(sockets)).await?;
        daemon.devices.adopt_devices().await;
        daemon.commit(config, prepared).await?;
        daemon.initiator.forget_removed_paths();
        daemon.devices.attach_configured(config).await;
        Ok(daemon)
    }

    fn observer(&self) -> Observer {
        Observer {
            initiator: self.initiator.clone(),
            devices: self.devices.clone(),
            sockets: self.sockets.clone(),
            targets: self.targets.watch(),
            state: self.state.clone(),
        }
    }

    fn serves_metrics_as_in(&self, config: &Config) -> bool {
        self.metrics.as_ref().map(|(at, _)| at) == config.metrics.listen.as_ref()
    }

    fn as_listed(&self, target: &config::Target) -> config::Target {
        let mut target = target.clone();
        if self.lowered_names.contains(&target.spelling) {
            target.spelling = target.name.clone();
        }
        target
    }

    /// A daemon without exports does not listen for NBD clients.
    async fn prepare_nbd(
        &self,
        config: &Config,
        has_exports: bool,
    ) -> Result<nbd::PreparedSockets, Error> {
        let mut nbd = config.nbd.clone();
        if !has_exports {
            nbd.listen.clear();
        }
        Ok(self.nbd.prepare(&nbd).await?)
    }

    /// The half of a change that can refuse a config. It leaves alone whatever is in use.
    /// The daemon's start brings `sockets` that refuse nothing.
    async fn prepare(
        &self,
        config: &Config,
        sockets: Option<nbd::PreparedExportSockets>,
    ) -> Result<PreparedConfig, Error> {
        self.initiator.check(&config.exports, &config.discovers)?;
        let targets = Vec::from_iter(config.targets.iter().map(|it| self.as_listed(it)));
        Ok(PreparedConfig {
            nbd: self.prepare_nbd(config, config.has_exports()).await?,
            sockets: match sockets {
                Some(sockets) => sockets,
                None => self.sockets.prepare(&config.exports).await?,
            },
            targets: self.targets.prepare(&targets).await?,
            metrics: match &config.metrics.listen {
                Some(at) if !self.serves_metrics_as_in(config) => Some(metrics::listen(at).await?),
                _ => None,
            },
            devices: self.devices.prepare(config).await.map_err(Error::InUse)?,
        })
    }

    /// Applies whatever differs in `config`. An error does not stop the rest from being applied.
    /// Returns warnings.
    async fn commit(
        &mut self,
        config: &Config,
        prepared: PreparedConfig,
    ) -> Result<Vec<String>, target::Error> {
        logging::expect_targets(config.targets.len());
        prepared.devices.commit();
        let served = self.targets.commit(prepared.targets).await;
        self.initiator.apply(&config.exports, &config.discovers);
        let warnings = self.sockets.commit(prepared.sockets).await;
        self.nbd.commit(prepared.nbd).await;
        if !self.serves_metrics_as_in(config) {
            self.close_metrics().await;
            let serve = |listener| tokio::spawn(metrics::serve(listener, self.observer()));
            let serving = prepared.metrics.map(serve);
            self.metrics = config.metrics.listen.clone().zip(serving);
        }
        served.map(|_| warnings)
    }

    async fn close_metrics(&mut self) {
        if let Some((_, task)) = self.metrics.take() {
            task.abort();
            let _ = task.await;
        }
    }

    /// Returns whether every flush was confirmed. Exports stop first, since they may use our own targets.
    pub async fn shutdown(mut self) -> bool {
        self.close_metrics().await;
        self.nbd.close().await;
        self.sockets.close().await;
        self.devices.shutdown().await;
        let flushed = self.initiator.shutdown().await;
        self.devices.requeue_requests().await;
        let stored = self.targets.shutdown().await;
        let stored = stored.inspect_err(|cause| error!("{cause}")).is_ok();
        // Before the state folder is unlocked, or the next daemon would find its sockets taken.
        socket::wait_for_removals().await;
        stored && flushed
    }
}
