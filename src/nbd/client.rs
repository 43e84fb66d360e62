//! One NBD client, from its greeting to the hand-over of its socket.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{debug, warn};

use super::places::{OwnPlaces, Place, SharedPlaces};
use crate::engine::NbdArgs;
use crate::handshakes::{self, Handshakes};
use crate::initiator::{self, Device, Export};
use crate::proto::nbd::{Agreement, Handshake, Step};
use crate::socket::next_connection;
use crate::text::quote;

/// For each step of the handshake, not for the whole: listing a thousand exports takes many steps.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client that comes right after the start waits for its export.
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);

pub enum ClientStream {
    Unix(UnixStream),
    Tcp(TcpStream),
}

/// Which exports a listener's clients can reach.
enum Scope {
    All(Arc<SharedPlaces>),
    One(String, OwnPlaces),
}

pub struct Clients {
    initiator: initiator::Service,
    started: Instant,
    scope: Scope,
}

struct SelectedExport {
    name: String,
    /// While this lives, a discovered export stays even if its LUN vanishes.
    _export: Export,
    device: Device,
    _place: Place,
}

impl Clients {
    fn new(initiator: initiator::Service, scope: Scope) -> Self {
        Self {
            initiator,
            started: Instant::now(),
            scope,
        }
    }

    pub fn of_all_exports(initiator: initiator::Service, places: Arc<SharedPlaces>) -> Self {
        Self::new(initiator, Scope::All(places))
    }

    /// They learn nothing of other exports, not even whether a name is in use.
    pub fn of_export(initiator: initiator::Service, name: String, places: OwnPlaces) -> Self {
        Self::new(initiator, Scope::One(name, places))
    }

    fn exports(&self) -> Vec<(String, Export)> {
        match &self.scope {
            Scope::All(_) => self.initiator.exports(),
            Scope::One(own, _) => Vec::from_iter(self.named(own)),
        }
    }

    fn named(&self, name: &str) -> Option<(String, Export)> {
        Some((name.to_owned(), self.initiator.export(name)?))
    }

    /// The empty name means the only export, if there is just one.
    async fn find(&self, name: &str) -> Option<(String, Export)> {
        if let Scope::One(own, _) = &self.scope {
            return self.named(own).filter(|_| name.is_empty() || name == own);
        }
        let mut changes = self.initiator.changes();
        loop {
            let found = match name {
                "" => (self.exports().try_into().ok()).map(|[only]: [_; 1]| only),
                _ => self.named(name),
            };
            if found.is_some() || !self.initiator.discovers() {
                return found;
            }
            let deadline = self.started + EXPORT_TIMEOUT;
            timeout_at(deadline, changes.changed()).await.ok()?.ok()?;
        }
    }

    async fn select(&self, name: &str) -> Result<SelectedExport, String> {
        let unknown = || format!("there is no export named {}", quote(name));
        let (name, export) = self.find(name).await.ok_or_else(unknown)?;
        let Ok(Some(device)) = timeout(EXPORT_TIMEOUT, export.device()).await else {
            let cause = match self.scope {
                Scope::All(_) => export.view.borrow().last_error(),
                // The error has the target's address and name, which other exports may share.
                Scope::One(..) => Some("`iserd status` says why".into()),
            };
            let cause = cause.unwrap_or("no answer yet".into());
            return Err(format!("{name} is not up: {cause}"));
        };
        let place = match &self.scope {
            Scope::All(places) => places.take(),
            Scope::One(_, places) => places.take(),
        };
        let place = place.map_err(|refusal| {
            warn!("refused an NBD client of {name}: {}", refusal.cause);
            refusal.answer
        })?;
        Ok(SelectedExport {
            name,
            _export: export,
            device,
            _place: place,
        })
    }

    /// `None` if the client ends the handshake without opening an export.
    async fn negotiate(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> io::Result<Option<(SelectedExport, Agreement)>> {
        let mut handshake = Handshake::default();
        let mut selected = None;
        loop {
            match handshake.next_step() {
                Step::Write(bytes) => timeout(STEP_TIMEOUT, stream.write_all(&bytes)).await??,
                Step::Read(length) => {
                    selected = None;
                    let mut bytes = vec![0; length];
                    timeout(STEP_TIMEOUT, stream.read_exact(&mut bytes)).await??;
                    handshake.handle_bytes(&bytes);
                }
                Step::List => {
                    let exports = self.exports().into_iter();
                    let up = exports.filter(|(_, export)| export.view.borrow().device.is_some());
                    handshake.handle_list(up.map(|(name, _)| name));
                }
                Step::LookUp(name) => {
                    let chosen = self.select(&name).await;
                    let chosen = chosen.inspect_err(|why| debug!("refused an NBD client: {why}"));
                    let offer = chosen.as_ref().map(|it| it.device.offer(&it.name));
                    handshake.handle_export(offer.as_ref().map_err(|cause| cause.as_str()));
                    selected = chosen.ok();
                }
                Step::Transmit(agreement) => return Ok(selected.zip(Some(agreement))),
                Step::Close(None) => return Ok(None),
                Step::Close(Some(violation)) => {
                    warn!("closed an NBD client: {violation}");
                    return Ok(None);
                }
            }
        }
    }

    async fn handshake(
        &self,
        stream: ClientStream,
    ) -> io::Result<(Option<(SelectedExport, Agreement)>, OwnedFd)> {
        match stream {
            ClientStream::Unix(mut stream) => {
                let outcome = self.negotiate(&mut stream).await?;
                Ok((outcome, stream.into_std()?.into()))
            }
            ClientStream::Tcp(mut stream) => {
                stream.set_nodelay(true)?;
                // A client whose host has died would otherwise keep its slot for ever.
                rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
                let outcome = self.negotiate(&mut stream).await?;
                Ok((outcome, stream.into_std()?.into()))
            }
        }
    }

    /// Serves a listener. Dropping this ends the handshakes, but not the clients that are past theirs.
    pub async fn serve<Accepting>(
        self: Arc<Self>,
        handshakes: Handshakes,
        accept: impl Fn() -> Accepting,
    ) -> Infallible
    where
        Accepting: Future<Output = io::Result<(ClientStream, Option<IpAddr>)>>,
    {
        let mut tasks = JoinSet::new();
        loop {
            let (stream, peer) = next_connection("NBD", &accept).await;
            let place = handshakes.begin(peer).await;
            while tasks.try_join_next().is_some() {}
            tasks.spawn(self.clone().accept(stream, place));
        }
    }

    /// Returns once the handshake is over.
    async fn accept(self: Arc<Self>, stream: ClientStream, place: handshakes::Handshake) {
        let outcome = tokio::select! {
            biased;
            outcome = self.handshake(stream) => outcome,
            () = place.evicted() => return,
        };
        let (selected, agreement, socket) = match outcome {
            Ok((Some((selected, agreement)), socket)) => (selected, agreement, socket),
            Ok((None, _)) => return,
            Err(error) => return debug!("an NBD client left during the handshake: {error}"),
        };
        place.succeed();
        let args = NbdArgs {
            structured_replies: agreement.structured_replies.into(),
            block_status: agreement.block_status.into(),
        };
        let served = selected.device.volume.serve_nbd(socket, &args);
        tokio::spawn(async move {
            if let Err(problem) = served.await {
                warn!("closed an NBD client of {}: {problem}", selected.name);
            }
            drop(selected);
        });
    }
}
