//! A remote target's memory, and the links to it.

use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Duration;

use super::{Error, Handle, IscsiConnection, Reactor, Volume, op, sys};
use crate::config::Keys;
use crate::proto::scsi::{Command, LunId, Outcome};
use crate::text::escape_bytes;

/// One remote target: an arena that its links may expose, and from which its volumes take buffers.
pub struct Peer {
    pub(super) handle: Handle,
    _reactor: Reactor,
}

impl Peer {
    pub async fn create(reactor: Reactor, buffer_size: u64) -> Result<Self, Error> {
        let args = sys::iserd_peer_args { buffer_size };
        Ok(Self {
            handle: op::peer_create(&reactor, &args).await?,
            _reactor: reactor,
        })
    }

    /// Unlocks the blocks of the origin's unanswered writes, which can no longer land.
    pub async fn fenced(&self, origin: WriteOrigin) -> Result<(), Error> {
        op::peer_fenced(&self.handle, &origin.ids).await
    }

    /// What has become of the origin's writes. Ask only once the link is no longer a route of the volume.
    pub async fn writes(&self, origin: WriteOrigin) -> Result<Writes, Error> {
        let writes = op::peer_in_doubt(&self.handle, &origin.ids).await?;
        let ranges = writes.ranges.iter().take(writes.count as usize);
        Ok(match (writes.in_flight, writes.count) {
            (0, 0) => Writes::Answered,
            (0, _) => Writes::InDoubt(
                ranges.map(|range| range.start..range.end).collect(),
                Duration::from_nanos(writes.quarantine_left),
            ),
            _ => Writes::InFlight,
        })
    }
}

/// One volume's use of one link. It stays valid after either has closed.
#[derive(Clone, Copy)]
pub struct WriteOrigin {
    ids: sys::iserd_write_origin,
    /// An ID is unique only on its reactor.
    reactor: u32,
}

impl WriteOrigin {
    /// The link is a route of that queue.
    pub fn new(volume: &Volume, queue: usize, link: &Link) -> Self {
        let ids = sys::iserd_write_origin {
            link: link.0.id(),
            volume: volume.queues()[queue].id(),
        };
        let reactor = link.0.reactor;
        Self { ids, reactor }
    }

    pub fn uses(self, link: &Link) -> bool {
        (self.reactor, self.ids.link) == (link.0.reactor, link.0.id())
    }
}

pub enum Writes {
    Answered,
    InFlight,
    /// The link ended before they were answered. With their bytes in the volume, and the quarantine left.
    InDoubt(Vec<Range<u64>>, Duration),
}

impl IscsiConnection {
    /// Starts to connect. With no peer, the connection can carry no command.
    pub async fn connect(
        reactor: &Reactor,
        peer: Option<&Peer>,
        args: &sys::iserd_connect_args,
        socket: Option<OwnedFd>,
    ) -> Result<Self, Error> {
        let on = (reactor, peer.map(|peer| &peer.handle));
        op::iscsi_connect(on, args).fd(socket).await.map(Self)
    }

    /// Hands a connection that has logged in over to the core.
    pub async fn into_link(self, args: &sys::iserd_start_initiator_args) -> Result<Link, Error> {
        op::iscsi_start_initiator(&self.0, args).await?;
        Ok(Link(self.0))
    }
}

/// A session or channel that carries SCSI commands, whatever its transport.
pub struct Link(pub Handle);

/// The same for every link to one portal and target, and never 0.
pub struct SessionKey(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkEvent {
    LogoutRequested,
    LunsChanged,
}

/// How a link on RDMA lets its target reach this host's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rdma {
    /// `None` on the built-in iWARP.
    pub device: Option<String>,
    /// The mode in force.
    pub keys: Keys,
    /// Why that is not the mode that was asked for.
    pub fallback: Option<String>,
}

impl Rdma {
    pub fn device_name(&self) -> &str {
        self.device.as_deref().unwrap_or("built-in iWARP")
    }
}

impl fmt::Display for Rdma {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (device, keys) = (self.device_name(), self.keys.name());
        write!(formatter, "{device}, keys {keys}")
    }
}

impl Link {
    /// Means nothing for a link on plain TCP.
    pub async fn rdma(&self) -> Result<Rdma, Error> {
        let rdma = op::link_rdma(&self.0).await?;
        let text = |field: &[u8]| {
            let text = field.split(|&byte| byte == 0).next()?;
            (!text.is_empty()).then(|| escape_bytes(text))
        };
        Ok(Rdma {
            device: text(&rdma.device),
            keys: match rdma.per_command_keys {
                0 => Keys::Arena,
                _ => Keys::PerCommand,
            },
            fallback: text(&rdma.fallback),
        })
    }

    /// Runs a command once, and returns what it read. One that has `parameters` reads nothing.
    pub async fn execute(
        &self,
        lun: LunId,
        command: &Command,
        parameters: &[u8],
    ) -> Result<(Outcome, Vec<u8>), Error> {
        let args = sys::iserd_execute_args {
            cdb: command.cdb,
            lun: lun.0,
            length: command.length,
        };
        let (result, data) = op::link_execute(&self.0, &args).data(parameters).await?;
        let outcome = Outcome {
            status: result.status,
            sense_key: result.sense_key,
            asc: result.asc,
            ascq: result.ascq,
            deferred: result.deferred != 0,
        };
        Ok((outcome, data))
    }

    pub async fn set_session(&self, key: SessionKey, name: &str) -> Result<(), Error> {
        let call = op::link_set_session(&self.0, &key.0);
        call.data(name.as_bytes()).await
    }

    /// With more than one, the link keeps room for the LUNs that are not exported yet.
    pub async fn set_listed_luns(&self, count: usize) -> Result<(), Error> {
        op::link_set_listed_luns(&self.0, &count.try_into().unwrap_or(u32::MAX)).await
    }

    /// Each volume on the link checks the identity of its LUN before its next request.
    pub async fn doubt_luns(&self) -> Result<(), Error> {
        op::link_doubt_luns(&self.0).await
    }

    /// The next event, or why the link has closed. Abandoning the wait may lose an event.
    pub async fn watch(&self) -> Result<LinkEvent, Error> {
        let events = op::link_watch(&self.0).await?;
        Ok(if events & sys::ISERD_LINK_LOGOUT_REQUESTED != 0 {
            LinkEvent::LogoutRequested
        } else {
            LinkEvent::LunsChanged
        })
    }

    /// Lets the commands already sent finish, logs out, and returns once the link has closed.
    pub async fn log_out(&self) {
        op::link_logout(&self.0).post();
        while self.watch().await.is_ok() {}
    }

    pub async fn stats(&self) -> Result<sys::iserd_io_stats, Error> {
        op::link_stats(&self.0).await
    }
}

impl sys::iserd_io_stats {
    pub fn including(mut self, other: &Self) -> Self {
        self.in_flight += other.in_flight;
        for (sum, more) in self.kinds.iter_mut().zip(&other.kinds) {
            sum.operations += more.operations;
            sum.bytes += more.bytes;
            sum.errors += more.errors;
            sum.nanoseconds += more.nanoseconds;
            for (sum, more) in sum.latency.iter_mut().zip(more.latency) {
                *sum += more;
            }
        }
        self
    }
}

/// A route's preference. The routes with the lowest rank carry the I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(pub u32);

/// A link that was found to lead to a volume's disk.
pub struct Route<'a> {
    pub link: &'a Link,
    pub lun: LunId,
    pub rank: Rank,
    /// The route's count in [`super::Volume::invalidations`] when the check began.
    pub invalidations: u32,
    /// The check met a unit attention.
    pub was_reset: bool,
    /// The LUN's page of designators, if that alone shows which disk it is. Otherwise empty.
    pub identity_page: &'a [u8],
}
