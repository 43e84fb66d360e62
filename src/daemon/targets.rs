//! The target role, shared between reloads and status queries.

use std::sync::Arc;

use tokio::sync::{RwLock, watch};
use tracing::error;

use crate::config;
use crate::target::{Error, PreparedTargets, Registry, Service, TargetStatus, TargetWatch};

pub struct SharedTargets {
    service: RwLock<Service>,
    /// The sessions, which can be reached during a change.
    pub registry: Registry,
    /// Answers queries while a change holds the lock, since a change may wait long for a store.
    before_change: watch::Sender<Option<Vec<TargetWatch>>>,
}

impl SharedTargets {
    pub fn new(service: Service) -> Arc<Self> {
        Arc::new(Self {
            registry: service.registry(),
            service: RwLock::new(service),
            before_change: watch::Sender::default(),
        })
    }

    fn watch(&self) -> Vec<TargetWatch> {
        match self.service.try_read() {
            Ok(service) => service.watch(),
            Err(_) => self.before_change.borrow().clone().unwrap_or_default(),
        }
    }

    pub async fn status(&self) -> Vec<TargetStatus> {
        TargetWatch::read_all(self.watch()).await
    }

    pub async fn prepare(&self, targets: &[config::Target]) -> Result<PreparedTargets, Error> {
        self.service.read().await.prepare(targets).await
    }

    pub async fn commit(&self, prepared: PreparedTargets) -> Result<(), Error> {
        self.before_change.send_replace(Some(self.watch()));
        let outcome = self.service.write().await.commit(prepared).await;
        self.before_change.send_replace(None);
        outcome
    }

    /// Returns whether every LUN was flushed.
    pub async fn shutdown(&self) -> bool {
        let was_changing = self.before_change.borrow().is_some();
        if was_changing {
            error!(
                "a reload was still waiting for a store, so a LUN that it removed may not have been flushed"
            );
        }
        let stored = self.service.write().await.shutdown().await;
        stored.inspect_err(|cause| error!("{cause}")).is_ok() && !was_changing
    }
}
