//! A remote LUN as a block device.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;

use super::{Error, Handle, NbdArgs, Peer, Pending, Reply, Route, VolumeArgs, op, sys};

pub struct Volume(pub Handle);

/// A place in a volume's table of routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteIndex(u32);

impl RouteIndex {
    pub const FIRST: Self = Self(0);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..sys::ISERD_ROUTES).map(Self)
    }

    /// This route's element of a table that has one for each route.
    pub fn of<T: Copy>(self, table: &[T; sys::ISERD_ROUTES as usize]) -> T {
        table[self.0 as usize]
    }

    /// Whether this route is in a set that has one bit for each.
    pub fn is_in(self, set: u32) -> bool {
        set & 1 << self.0 != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub length: u32,
    pub hole: bool,
    pub zero: bool,
}

impl Volume {
    pub async fn create(peer: &Peer, name: &str, args: &VolumeArgs) -> Result<Self, Error> {
        let call = op::volume_create(&peer.handle, args);
        call.data(name.as_bytes()).await.map(Self)
    }

    /// The core's volume on each queue's reactor. A front end may send any request to any of them.
    pub fn queues(&self) -> &[Handle] {
        std::slice::from_ref(&self.0)
    }

    pub fn configure(&self, args: &VolumeArgs) -> Pending<()> {
        op::volume_configure(&self.0, args).send()
    }

    /// Sets the route, or with `None` clears it.
    pub fn set_route(&self, index: RouteIndex, route: Option<Route>) -> Pending<()> {
        let mut args = sys::iserd_route_args {
            index: index.0,
            ..Default::default()
        };
        if let Some(route) = route {
            args.link = route.link.0.id();
            args.lun = route.lun.0;
            args.rank = route.rank.0;
            args.invalidations = route.invalidations;
            args.was_reset = route.was_reset.into();
        }
        op::volume_set_route(&self.0, &args).send()
    }

    /// Clears the route and forgets its health, since the next path at this index is another.
    pub async fn remove_route(&self, index: RouteIndex) -> Result<(), Error> {
        let args = sys::iserd_route_args {
            index: index.0,
            is_removed: 1,
            ..Default::default()
        };
        op::volume_set_route(&self.0, &args).await
    }

    /// Locks these bytes, which others have left in doubt, and unlocks those of the last such call.
    pub async fn inherit_in_doubt(
        &self,
        ranges: impl Iterator<Item = &Range<u64>>,
    ) -> Result<(), Error> {
        let bounds = ranges.flat_map(|range| [range.start, range.end]);
        let data = Vec::from_iter(bounds.flat_map(u64::to_ne_bytes));
        op::volume_set_in_doubt(&self.0).data(&data).await
    }

    /// Waits until the volume asks for a probe, or its lost writes or sick routes change. Returns how
    /// often it has asked for each route. Abandoning the wait may lose an event.
    pub fn invalidations(&self) -> Pending<sys::iserd_invalidations> {
        op::volume_watch(&self.0).send()
    }

    /// Refuses new requests, finishes the others, and flushes.
    pub async fn drain(&self) -> Result<(), Error> {
        op::volume_drain(&self.0).await
    }

    pub async fn stats(&self) -> Result<sys::iserd_volume_stats, Error> {
        op::volume_stats(&self.0).await
    }

    /// Serves an NBD client that has finished its handshake, until it leaves.
    pub fn serve_nbd(&self, socket: OwnedFd, args: &NbdArgs) -> Pending<Reply> {
        op::nbd_serve(&self.0, args).fd(socket).send()
    }

    /// For a request that reads nothing.
    async fn request(&self, args: sys::iserd_io_args, data: &[u8]) -> Result<(), Error> {
        op::volume_io(&self.0, &args).data(data).await.map(drop)
    }

    pub async fn read(&self, offset: u64, length: u64) -> Result<Reply, Error> {
        op::volume_io(&self.0, &io(sys::ISERD_VOLUME_READ, offset, length, false)).await
    }

    pub async fn write(&self, offset: u64, data: &[u8], fua: bool) -> Result<(), Error> {
        let args = io(sys::ISERD_VOLUME_WRITE, offset, data.len() as u64, fua);
        self.request(args, data).await
    }

    /// Like [`Self::read`] with one copy fewer, for a thread that may block.
    pub fn blocking_read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let args = io(sys::ISERD_VOLUME_READ, offset, buffer.len() as u64, false);
        // SAFETY: the buffer is borrowed exclusively for the whole call.
        unsafe { op::volume_io(&self.0, &args).lend(buffer) }
    }

    /// Like [`Self::write`] with one copy fewer, for a thread that may block.
    pub fn blocking_write(&self, offset: u64, data: &[u8], fua: bool) -> Result<(), Error> {
        let args = io(sys::ISERD_VOLUME_WRITE, offset, data.len() as u64, fua);
        // SAFETY: the data is borrowed for the whole call, and a write only reads it.
        unsafe { op::volume_io(&self.0, &args).lend(ptr::from_ref(data).cast_mut()) }
    }

    pub async fn flush(&self) -> Result<(), Error> {
        let args = io(sys::ISERD_VOLUME_FLUSH, 0, 0, false);
        self.request(args, &[]).await
    }

    /// A flush that no client asked for. A deferred error that it meets still fails the clients' next flush.
    pub async fn internal_flush(&self) -> Result<(), Error> {
        let mut args = io(sys::ISERD_VOLUME_FLUSH, 0, 0, false);
        args.internal = 1;
        self.request(args, &[]).await
    }

    pub async fn trim(&self, offset: u64, length: u64, fua: bool) -> Result<(), Error> {
        let args = io(sys::ISERD_VOLUME_TRIM, offset, length, fua);
        self.request(args, &[]).await
    }

    pub async fn zero(&self, offset: u64, length: u64, fua: bool, trim: bool) -> Result<(), Error> {
        let mut args = io(sys::ISERD_VOLUME_ZERO, offset, length, fua);
        args.keep_allocated = (!trim).into();
        self.request(args, &[]).await
    }

    /// At least one extent from `offset` on, covering at most `length` bytes.
    pub async fn extents(&self, offset: u64, length: u64) -> Result<Vec<Extent>, Error> {
        let args = io(sys::ISERD_VOLUME_STATUS, offset, length, false);
        let reply = op::volume_io(&self.0, &args).await?;
        let (extents, _) = reply.bytes().as_chunks();
        let read = |&[a, b, c, d, hole, zero, ..]: &[u8; size_of::<sys::iserd_extent>()]| Extent {
            length: u32::from_ne_bytes([a, b, c, d]),
            hole: hole != 0,
            zero: zero != 0,
        };
        Ok(extents.iter().map(read).collect())
    }
}

fn io(op: sys::iserd_volume_op, offset: u64, length: u64, fua: bool) -> sys::iserd_io_args {
    sys::iserd_io_args {
        offset,
        length,
        op,
        fua: fua.into(),
        ..Default::default()
    }
}
