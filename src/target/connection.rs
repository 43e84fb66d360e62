//! What a listener hands to the task that runs a connection's login, on iSCSI or on SRP.

use std::fmt::Display;
use std::net::SocketAddr;

use futures_util::future::OptionFuture;
use tokio::sync::watch;
use tracing::warn;

use super::queues::Assignment;
use super::registry::Registry;
use crate::config::Portal;
use crate::descriptors::{Exhausted, Lease, Purpose};
use crate::handshakes::Handshake;

/// The local and the remote address.
pub type Addresses = (SocketAddr, SocketAddr);

/// Where a connection came in.
pub struct Incoming {
    pub registry: Registry,
    pub portal: Portal,
    pub queue: Assignment,
    /// A fabric may report them only once the peer's first message has come.
    pub addresses: Option<Addresses>,
}

impl Incoming {
    /// Logs the end of a connection whose peer has not given its name.
    pub fn log_dropped(&self, cause: impl Display) {
        let peer = (self.addresses).map_or("a peer".into(), |(_, remote)| remote.to_string());
        warn!("dropped {peer} on {}: {cause}", self.portal);
    }
}

/// A connection's place among its listener's pending logins, and then its descriptor. Drop it after the
/// connection has closed.
pub struct LoginPermit {
    pending: Option<Handshake>,
    _descriptor: Option<Lease>,
    listener_open: watch::Receiver<()>,
}

impl LoginPermit {
    pub fn new(pending: Handshake, listener_open: watch::Receiver<()>) -> Self {
        Self {
            pending: Some(pending),
            _descriptor: None,
            listener_open,
        }
    }

    /// Returns, with the reason, when a connection that has no session must be closed.
    pub async fn revoked(&self) -> &'static str {
        let mut listener_open = self.listener_open.clone();
        let evicted = OptionFuture::from(self.pending.as_ref().map(Handshake::evicted));
        tokio::select! {
            biased;
            _ = listener_open.changed() => "its portal was closed",
            Some(()) = evicted => "it had no session yet, and a newer connection needed its place",
        }
    }

    /// Counts the connection as a session from now on. One that replaces another takes over its descriptor.
    pub fn admit(&mut self, replaces: bool) -> Result<(), Exhausted> {
        self._descriptor = Some(match replaces {
            true => Lease::take_in_advance(Purpose::Session)?,
            false => Lease::take(Purpose::Session, 1)?,
        });
        if let Some(pending) = self.pending.take() {
            pending.succeed();
        }
        Ok(())
    }
}
