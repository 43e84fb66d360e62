//! The NBD server's listeners. The handshake runs here, and then the core takes the socket.

mod client;
mod export_sockets;
mod places;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tracing::warn;

use self::client::{ClientStream, Clients};
pub use self::export_sockets::{ExportSockets, PreparedExportSockets, SocketError, SocketState};
use self::places::SharedPlaces;
use crate::config::{self, NbdListen};
use crate::handshakes::Handshakes;
use crate::initiator;
use crate::socket::PrivateListener;

/// The most handshakes that one listener runs at once.
const MAX_HANDSHAKES: usize = 512;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen for NBD clients on {0}: {1}; change `listen` under [nbd]")]
pub struct Error(NbdListen, io::Error);

enum NbdListener {
    Unix(PrivateListener),
    Tcp(TcpListener),
}

impl NbdListener {
    async fn bind(address: &NbdListen) -> io::Result<Self> {
        Ok(match address {
            NbdListen::Unix(path) => Self::Unix(PrivateListener::bind(path).await?),
            NbdListen::Tcp(at) => Self::Tcp(TcpListener::bind((&*at.host, at.port)).await?),
        })
    }

    async fn accept(&self) -> io::Result<(ClientStream, Option<IpAddr>)> {
        Ok(match self {
            Self::Unix(socket) => (ClientStream::Unix(socket.accept().await?), None),
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                (ClientStream::Tcp(stream), Some(peer.ip()))
            }
        })
    }

    async fn serve(self, clients: Arc<Clients>) {
        let handshakes = Handshakes::new("NBD".into(), MAX_HANDSHAKES);
        clients.serve(handshakes, || self.accept()).await;
    }
}

/// The listeners that reach every export.
pub struct Server {
    clients: Arc<Clients>,
    places: Arc<SharedPlaces>,
    listeners: Vec<(NbdListen, JoinHandle<()>)>,
}

/// The sockets that a new config adds, bound but not yet served. Dropping this closes them.
#[must_use]
pub struct PreparedSockets {
    settings: config::Nbd,
    opened: Vec<(NbdListen, NbdListener)>,
}

impl Server {
    pub fn new(initiator: initiator::Service) -> Self {
        let places = Arc::<SharedPlaces>::default();
        Self {
            clients: Arc::new(Clients::of_all_exports(initiator, places.clone())),
            places,
            listeners: Vec::new(),
        }
    }

    /// The half of a change that can fail. It leaves the running listeners alone.
    pub async fn prepare(&self, settings: &config::Nbd) -> Result<PreparedSockets, Error> {
        let mut opened = Vec::new();
        for address in &settings.listen {
            if self.listeners.iter().all(|(running, _)| running != address) {
                let socket = NbdListener::bind(address).await;
                let socket = socket.map_err(|cause| Error(address.clone(), cause))?;
                opened.push((address.clone(), socket));
            }
        }
        Ok(PreparedSockets {
            settings: settings.clone(),
            opened,
        })
    }

    /// Closing a listener does not disconnect the clients that came through it.
    pub async fn commit(&mut self, prepared: PreparedSockets) {
        let settings = prepared.settings;
        self.places.set_limit(settings.max_clients);
        self.close_unless(|at| settings.listen.contains(at)).await;
        for (address, socket) in prepared.opened {
            if matches!(&address, NbdListen::Tcp(endpoint) if !endpoint.is_loopback()) {
                warn!(
                    "NBD on {address} has no authentication, so whoever reaches it can read and write every \
                     export; for TLS, use the nbdkit plugin"
                );
            }
            self.listeners
                .push((address, tokio::spawn(socket.serve(self.clients.clone()))));
        }
    }

    async fn close_unless(&mut self, keep: impl Fn(&NbdListen) -> bool) {
        for (_, task) in self.listeners.extract_if(.., |each| !keep(&each.0)) {
            task.abort();
            let _ = task.await;
        }
    }

    pub async fn close(&mut self) {
        self.close_unless(|_| false).await;
    }
}
