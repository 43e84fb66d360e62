//! A remote LUN as a block device.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use futures_util::future::{join_all, try_join_all};

use super::call::Call;
use super::{Error, Handle, NbdArgs, Peer, Pending, Reply, Route, VolumeArgs, op, sys};

/// An export's disk. The core has a volume for each of its queues, and keeps them consistent.
pub struct Volume {
    queues: Vec<Handle>,
    /// For each queue. Each of its NBD clients holds a clone.
    clients: Vec<Arc<()>>,
    next_queue: AtomicUsize,
}

/// A place in the table of routes that one of a volume's queues has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteIndex {
    index: u32,
    pub queue: usize,
}

impl RouteIndex {
    pub const FIRST: Self = Self { index: 0, queue: 0 };

    /// Those of the first queue.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..sys::ISERD_ROUTES).map(|index| Self { index, queue: 0 })
    }

    pub fn on(self, queue: usize) -> Self {
        Self { queue, ..self }
    }

    /// This route's element of a table that has one for each route.
    pub fn of<T: Copy>(self, table: &[T; sys::ISERD_ROUTES as usize]) -> T {
        table[self.index as usize]
    }

    /// Whether this route is in a set that has one bit for each.
    pub fn is_in(self, set: u32) -> bool {
        set & 1 << self.index != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub length: u32,
    pub hole: bool,
    pub zero: bool,
}

/// What a route that is being drained still has in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteDrain {
    Commands,
    Flush,
    Done,
    /// Nothing, but the volume has writes that the route has not flushed.
    Unflushed,
    /// Nothing, but the store has failed the route's flush.
    Lost,
}

impl Volume {
    /// With one queue.
    pub async fn create(peer: &Peer, name: &str, args: &VolumeArgs) -> Result<Self, Error> {
        Self::with_queues(&[peer], name, args).await
    }

    /// With a queue on each of these peers. There is at least one.
    pub async fn with_queues(
        peers: &[&Peer],
        name: &str,
        args: &VolumeArgs,
    ) -> Result<Self, Error> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
        let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
        let size = u32::try_from(peers.len()).unwrap_or(u32::MAX);
        let mut queues = Vec::new();
        for (index, peer) in (0..).zip(peers) {
            let args = VolumeArgs {
                group: sys::iserd_volume_group { key, index, size },
                lost_write: if index == 0 { args.lost_write } else { 0 },
                ..*args
            };
            let call = op::volume_create(&peer.handle, &args);
            queues.push(call.data(name.as_bytes()).await?);
        }
        Ok(Self {
            clients: queues.iter().map(|_| Arc::default()).collect(),
            queues,
            next_queue: AtomicUsize::new(0),
        })
    }

    /// The core's volume on each queue's reactor. A front end may send any request to any of them.
    pub fn queues(&self) -> &[Handle] {
        &self.queues
    }

    /// Sends a call to every queue at once.
    pub(super) async fn on_each_queue<'a, T>(
        &'a self,
        make: impl Fn(&'a Handle) -> Call<'a, T>,
    ) -> Result<Vec<T>, Error> {
        try_join_all(self.queues.iter().map(|queue| make(queue).send())).await
    }

    /// It is sent at once.
    pub fn configure(&self, args: &VolumeArgs) -> impl Future<Output = Result<(), Error>> + use<> {
        let send = |queue| op::volume_configure(queue, args).send();
        let sent = try_join_all(self.queues.iter().map(send));
        async { sent.await.map(drop) }
    }

    /// Sets the route, or with `None` clears it.
    pub fn set_route(&self, at: RouteIndex, route: Option<Route>) -> Pending<()> {
        let mut args = sys::iserd_route_args {
            index: at.index,
            ..Default::default()
        };
        let mut page: &[u8] = &[];
        if let Some(route) = route {
            args.link = route.link.0.id();
            args.lun = route.lun.0;
            args.rank = route.rank.0;
            args.invalidations = route.invalidations;
            args.was_reset = route.was_reset.into();
            page = route.identity_page;
        }
        let call = op::volume_set_route(&self.queues[at.queue], &args);
        call.data(page).send()
    }

    /// Clears the route and forgets its health, since the next path at this index is another.
    pub async fn remove_route(&self, at: RouteIndex) -> Result<(), Error> {
        let args = sys::iserd_route_args {
            index: at.index,
            is_removed: 1,
            ..Default::default()
        };
        op::volume_set_route(&self.queues[at.queue], &args).await
    }

    /// Gives the route no new commands, and flushes through it once the others have ended. Call it again until
    /// the route has nothing in flight.
    pub async fn drain_route(&self, at: RouteIndex) -> Result<RouteDrain, Error> {
        let state = op::volume_drain_route(&self.queues[at.queue], &at.index).await?;
        Ok(match state {
            sys::ISERD_DRAIN_COMMANDS => RouteDrain::Commands,
            sys::ISERD_DRAIN_FLUSH => RouteDrain::Flush,
            sys::ISERD_DRAIN_DONE => RouteDrain::Done,
            sys::ISERD_DRAIN_LOST => RouteDrain::Lost,
            _ => RouteDrain::Unflushed,
        })
    }

    /// Locks these bytes, which others have left in doubt, and unlocks those of the last such call.
    pub async fn inherit_in_doubt(
        &self,
        ranges: impl Iterator<Item = &Range<u64>>,
    ) -> Result<(), Error> {
        let bounds = ranges.flat_map(|range| [range.start, range.end]);
        let data = Vec::from_iter(bounds.flat_map(u64::to_ne_bytes));
        let set = self.on_each_queue(|queue| op::volume_set_in_doubt(queue).data(&data));
        set.await.map(drop)
    }

    /// Waits until the queue asks for a probe, or its lost writes or sick routes change. Returns how
    /// often it has asked for each route. Abandoning the wait may lose an event.
    pub fn invalidations(&self, queue: usize) -> Pending<sys::iserd_invalidations> {
        op::volume_watch(&self.queues[queue]).send()
    }

    /// Refuses new requests, finishes the others, and flushes.
    pub async fn drain(&self) -> Result<(), Error> {
        let drains = self
            .queues
            .iter()
            .map(|queue| op::volume_drain(queue).send());
        let errors = join_all(drains).await.into_iter().filter_map(Result::err);
        // A lost write must be recorded, whatever else has gone wrong.
        (errors.min_by_key(|error| error.code != libc::ENODATA)).map_or(Ok(()), Err)
    }

    /// Closes it now, so later calls fail. The future ends once all that it held is released.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        let closed = join_all(self.queues.iter().map(Handle::close));
        async { drop(closed.await) }
    }

    /// Of all queues together.
    pub async fn stats(&self) -> Result<sys::iserd_volume_stats, Error> {
        let each = self.on_each_queue(op::volume_stats).await?;
        let all = each.into_iter().reduce(|sum, more| sum.including(&more));
        Ok(all.unwrap_or_default())
    }

    /// Serves an NBD client that has finished its handshake, until it leaves. It goes to the queue that
    /// has the fewest, and such queues take turns.
    pub fn serve_nbd(
        &self,
        socket: OwnedFd,
        args: &NbdArgs,
    ) -> impl Future<Output = Result<Reply, Error>> + use<> {
        let (count, first) = (
            self.queues.len(),
            self.next_queue.load(Ordering::Relaxed) % self.queues.len(),
        );
        let queue = (first..first + count).map(|queue| queue % count);
        let queue = queue.min_by_key(|&queue| Arc::strong_count(&self.clients[queue]));
        let queue = queue.unwrap_or_default();
        self.next_queue.store(queue + 1, Ordering::Relaxed);
        let client = self.clients[queue].clone();
        let served = op::nbd_serve(&self.queues[queue], args).fd(socket).send();
        async move {
            let _client = client;
            served.await
        }
    }

    /// The queue for the next single request.
    fn take_turn(&self) -> &Handle {
        &self.queues[self.next_queue.fetch_add(1, Ordering::Relaxed) % self.queues.len()]
    }

    /// For a request that reads nothing.
    async fn request(&self, args: sys::iserd_io_args, data: &[u8]) -> Result<(), Error> {
        op::volume_io(self.take_turn(), &args)
            .data(data)
            .await
            .map(drop)
    }

    pub async fn read(&self, offset: u64, length: u64) -> Result<Reply, Error> {
        op::volume_io(
            self.take_turn(),
            &io(sys::ISERD_VOLUME_READ, offset, length, false),
        )
        .await
    }

    pub async fn write(&self, offset: u64, data: &[u8], fua: bool) -> Result<(), Error> {
        let args = io(sys::ISERD_VOLUME_WRITE, offset, data.len() as u64, fua);
        self.request(args, data).await
    }

    /// Like [`Self::read`] with one copy fewer, for a thread that may block.
    pub fn blocking_read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let args = io(sys::ISERD_VOLUME_READ, offset, buffer.len() as u64, false);
        // SAFETY: the buffer is borrowed exclusively for the whole call.
        unsafe { op::volume_io(self.take_turn(), &args).lend(buffer) }
    }

    /// Like [`Self::write`] with one copy fewer, for a thread that may block.
    pub fn blocking_write(&self, offset: u64, data: &[u8], fua: bool) -> Result<(), Error> {
        let args = io(sys::ISERD_VOLUME_WRITE, offset, data.len() as u64, fua);
        // SAFETY: the data is borrowed for the whole call, and a write only reads it.
        unsafe { op::volume_io(self.take_turn(), &args).lend(ptr::from_ref(data).cast_mut()) }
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
        let reply = op::volume_io(self.take_turn(), &args).await?;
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
