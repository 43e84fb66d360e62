//! A portal's listener. It reopens when a lost device or address returns, and limits pending logins.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use futures_util::future::{FutureExt, select_all};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::connection::{Incoming, LoginPermit};
use super::queues::Queues;
use super::registry::Registry;
use super::status::PortalStatus;
use super::{iscsi, srp};
use crate::config::{Portal, Transport};
use crate::descriptors::{Lease, Purpose};
use crate::engine::{self, Carrier, Endpoint, FabricListener, Handle, socket_address};
use crate::handshakes::Handshakes;
use crate::problem::Outage;
use crate::proto::scsi::Protocol;
use crate::socket::{next_connection, tcp_socket};

/// The most connections without a session that one listener has. Discovery sessions count too.
pub const MAX_PENDING_LOGINS: usize = 256;
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
const TCP_BACKLOG: u32 = 1024;
/// As in `portal_ops.c`. Each of these connections has a descriptor already.
pub const FABRIC_BACKLOG: usize = 64;
/// The log's name for the lines about a portal's state, which no peer can cause.
const PORTAL_STATE: &str = "iserd::target::portal_state";
/// An MPA request begins with "MPA ID Req Frame"; no iSCSI login begins like that.
const MPA_FIRST_BYTE: u8 = b'M';

/// Identifies a listener. Portals that share a socket, as iSCSI and iSER on TCP do, have the same key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListenerKey(pub Portal);

impl ListenerKey {
    pub fn of(portal: &Portal) -> Self {
        let mut key = portal.clone();
        if key.transport == Transport::IserTcp {
            key.transport = Transport::Iscsi;
        }
        Self(key)
    }
}

pub enum ListenSocket {
    Tcp(TcpListener),
    Fabric(FabricListener),
    Simulated(engine::SimListener, SocketAddr),
}

/// One for each address of the portal's host, so at least one. They are not yet accepting.
pub struct ListenSockets {
    sockets: Vec<ListenSocket>,
    _descriptors: Lease,
}

pub type Opened = Result<ListenSockets, engine::Error>;

/// What the config asks of a listener.
#[derive(Clone)]
pub struct ListenerSpec {
    /// The first portal that asked for this listener. It names the listener in the log.
    pub portal: Portal,
    pub tos: Option<u8>,
    pub queues: Queues,
}

fn listen_tcp(address: SocketAddr, tos: Option<u8>) -> io::Result<TcpListener> {
    let socket = tcp_socket(address, tos)?;
    if address.is_ipv6() {
        // So that `[::]` and `0.0.0.0` are two portals, whatever the system's default.
        rustix::net::sockopt::set_ipv6_v6only(&socket, true)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(TCP_BACKLOG)
}

impl ListenerSpec {
    pub async fn open(&self) -> Opened {
        let (ListenerKey(portal), tos) = (ListenerKey::of(&self.portal), self.tos);
        let protocol = match portal.transport.protocol() {
            Protocol::Srp => engine::PROTOCOL_SRP,
            Protocol::Iscsi | Protocol::Iser => engine::PROTOCOL_ISER,
        };
        let (reactor, spreads) = (self.queues.first(), self.queues.count() > 1);
        let carrier = Carrier::of(portal.transport, reactor.engine());
        let addresses = BTreeSet::from_iter(lookup_host((&*portal.host, portal.port)).await?);
        // Each socket also holds the connections that wait for a permit.
        let waiting = 1 + usize::from(!carrier.needs_socket()) * FABRIC_BACKLOG;
        let descriptors = Lease::take(Purpose::Listener, addresses.len() * (1 + waiting));
        let _descriptors = descriptors.map_err(io::Error::from)?;
        let mut sockets = Vec::new();
        for address in addresses {
            sockets.push(if carrier.needs_socket() {
                match reactor.engine().sim_sockets() {
                    None => ListenSocket::Tcp(listen_tcp(address, tos)?),
                    Some(sockets) => ListenSocket::Simulated(sockets.listen(address)?, address),
                }
            } else {
                let opened =
                    FabricListener::open(reactor, carrier, address, protocol, tos, spreads);
                ListenSocket::Fabric(opened.await?)
            });
        }
        Ok(ListenSockets {
            sockets,
            _descriptors,
        })
    }
}

/// What the tasks of one listener share.
#[derive(Clone)]
struct Acceptor {
    spec: ListenerSpec,
    registry: Registry,
    pending_logins: Handshakes,
    open: watch::Receiver<()>,
    state: watch::Sender<PortalStatus>,
}

pub struct Listener {
    acceptor: Acceptor,
    task: JoinHandle<()>,
    _open: watch::Sender<()>,
}

impl Listener {
    /// Serves `opened`, or else keeps trying to open.
    pub fn start(spec: ListenerSpec, registry: Registry, opened: Opened) -> Self {
        let (_open, open) = watch::channel(());
        let state = watch::Sender::new(PortalStatus {
            portal: spec.portal.clone(),
            listening: false,
            last_error: None,
            outage: Outage::default(),
        });
        let acceptor = Acceptor {
            pending_logins: Handshakes::new(spec.portal.to_string(), MAX_PENDING_LOGINS),
            spec,
            registry,
            open,
            state,
        };
        let sockets = acceptor.record_state(opened);
        let task = tokio::spawn(acceptor.clone().keep_open(sockets));
        Self {
            acceptor,
            task,
            _open,
        }
    }

    pub fn queues(&self) -> &Queues {
        &self.acceptor.spec.queues
    }

    pub fn matches(&self, spec: &ListenerSpec) -> bool {
        self.queues().indices() == spec.queues.indices() && self.acceptor.spec.tos == spec.tos
    }

    pub fn watch(&self) -> watch::Receiver<PortalStatus> {
        self.acceptor.state.subscribe()
    }

    /// Frees the port, and ends the connections that have no session.
    pub async fn close(mut self) {
        self.task.abort();
        let _ = (&mut self.task).await;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Acceptor {
    /// Records and logs a change of state.
    fn record_state(&self, opened: Opened) -> Option<ListenSockets> {
        let (portal, mut before) = (&self.spec.portal, self.state.borrow().clone());
        let error = opened.as_ref().err().map(ToString::to_string);
        match &error {
            None => info!(target: PORTAL_STATE, "listening on {portal}"),
            Some(_) if !before.listening && error == before.last_error => {}
            Some(error) => {
                warn!(target: PORTAL_STATE, "not listening on {portal}: {error}; will keep trying")
            }
        }
        before.outage.record(error.is_some(), error.clone());
        self.state.send_replace(PortalStatus {
            listening: error.is_none(),
            last_error: error.or(before.last_error),
            ..before
        });
        opened.ok()
    }

    async fn keep_open(self, mut sockets: Option<ListenSockets>) {
        loop {
            if let Some(sockets) = sockets {
                self.record_state(Err(self.accept_all(sockets).await));
            }
            sleep(RETRY).await;
            sockets = self.record_state(self.spec.open().await);
        }
    }

    /// Returns why one of the sockets stopped working. They all run in this one task, so that
    /// aborting it frees every port.
    async fn accept_all(&self, opened: ListenSockets) -> engine::Error {
        let accept = |socket| match socket {
            ListenSocket::Tcp(listener) => self.accept_tcp(listener).boxed(),
            ListenSocket::Fabric(listener) => self.accept_fabric(listener).boxed(),
            ListenSocket::Simulated(listener, at) => self.accept_simulated(listener, at).boxed(),
        };
        select_all(opened.sockets.into_iter().map(accept)).await.0
    }

    async fn permit(&self, peer: Option<IpAddr>) -> LoginPermit {
        LoginPermit::new(self.pending_logins.begin(peer).await, self.open.clone())
    }

    /// While no permit is free, the listener's short backlog fills, and the core rejects further connections.
    async fn accept_fabric(&self, listener: FabricListener) -> engine::Error {
        loop {
            let remote = match listener.wait().await {
                Ok(remote) => remote,
                Err(lost) => return lost,
            };
            let incoming = self.incoming(self.spec.portal.clone(), remote, None);
            match listener.accept(incoming.queue.reactor()).await {
                Ok(handle) => drop(tokio::spawn(serve(
                    incoming,
                    handle,
                    self.permit(None).await,
                ))),
                Err(error) => incoming.log_dropped(error),
            }
        }
    }

    /// A TCP listener survives the loss of its address, so this never returns.
    async fn accept_tcp(&self, listener: TcpListener) -> engine::Error {
        let name = self.spec.portal.to_string();
        loop {
            let (stream, remote) = next_connection(&name, || listener.accept()).await;
            let permit = self.permit(Some(remote.ip())).await;
            tokio::spawn(self.clone().serve_tcp(stream, remote, permit));
        }
    }

    /// These sockets carry only iSCSI, and Tokio must not wait for them.
    async fn accept_simulated(
        &self,
        mut listener: engine::SimListener,
        address: SocketAddr,
    ) -> engine::Error {
        let local = engine::endpoint(Carrier::Tcp, address, false);
        while let Some((socket, remote)) = listener.recv().await {
            let permit = self.permit(Some(remote.ip())).await;
            let incoming = self.incoming(self.spec.portal.clone(), remote, Some(address));
            match incoming.queue.reactor().adopt(socket, &local, false).await {
                Ok(handle) => drop(tokio::spawn(serve(incoming, handle, permit))),
                Err(error) => incoming.log_dropped(error),
            }
        }
        io::Error::from(io::ErrorKind::NetworkDown).into()
    }

    /// Gives the connection its queue. A fabric reports the local address later.
    fn incoming(&self, portal: Portal, remote: SocketAddr, local: Option<SocketAddr>) -> Incoming {
        Incoming {
            registry: self.registry.clone(),
            portal,
            queue: self.spec.queues.assign(remote.ip()),
            addresses: local.map(|local| (local, remote)),
        }
    }

    async fn serve_tcp(self, stream: TcpStream, remote: SocketAddr, permit: LoginPermit) {
        let identified = tokio::select! {
            biased;
            _ = permit.revoked() => return,
            identified = self.identify(stream, remote) => identified,
        };
        let (portal, socket, local) = match identified {
            Ok(Some(found)) => found,
            Ok(None) => return,
            // Health checks and port scans do this often, so it is no warning.
            Err(error) => return debug!("{remote} said nothing on {}: {error}", self.spec.portal),
        };
        let is_srp = portal.transport.is_srp();
        let incoming = self.incoming(portal, remote, Some(socket_address(&local)));
        match incoming.queue.reactor().adopt(socket, &local, is_srp).await {
            Ok(handle) => serve(incoming, handle, permit).await,
            Err(error) => incoming.log_dropped(error),
        }
    }

    /// Finds the portal from the peer's first byte, since iSCSI and iSER can share a TCP port.
    async fn identify(
        &self,
        stream: TcpStream,
        remote: SocketAddr,
    ) -> io::Result<Option<(Portal, OwnedFd, Endpoint)>> {
        let mut first = [0];
        if timeout(FIRST_BYTE_TIMEOUT, stream.peek(&mut first)).await?? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let ListenerKey(mut portal) = ListenerKey::of(&self.spec.portal);
        if portal.transport == Transport::Iscsi && first[0] == MPA_FIRST_BYTE {
            portal.transport = Transport::IserTcp;
        }
        // MPA negotiates its CRC before the login names a target, so any target here can ask for it.
        let Some(crc) = self.registry.wants_crc(&portal) else {
            warn!("dropped {remote}: it wants {portal}, which is in no target's `listen`");
            return Ok(None);
        };
        let carrier = Carrier::of(portal.transport, self.spec.queues.first().engine());
        let local = engine::endpoint(carrier, stream.local_addr()?, crc);
        Ok(Some((portal, stream.into_std()?.into(), local)))
    }
}

async fn serve(incoming: Incoming, handle: Handle, permit: LoginPermit) {
    match incoming.portal.transport.protocol() {
        Protocol::Srp => srp::serve(incoming, handle, permit).await,
        Protocol::Iscsi | Protocol::Iser => iscsi::serve(incoming, handle, permit).await,
    }
}
