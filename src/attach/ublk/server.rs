//! The queues that serve a ublk device, and how they take it: as a new device, or by a recovery.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::process;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{select_all, try_join_all};
use tokio::time::{Instant, sleep};

use super::ChildStep;
use crate::attach::connection::Connection;
use crate::engine::ublk::{Command, Device, Driver, QUIESCED, Queue, occupy_queues};
use crate::engine::{Engine, Volume};
use crate::{blocking, config};

/// How long the kernel may take to release the last server. Its default timer for requests is 30 s.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(40);
const RELEASE_PAUSE: Duration = Duration::from_millis(50);

pub struct Server {
    pub device: Device,
    /// One for each of the device's hardware queues.
    queues: Vec<Queue>,
}

/// The queues may be the last users of their engine, whose end waits for its thread.
impl Drop for Server {
    fn drop(&mut self) {
        blocking::drop_in_pool(std::mem::take(&mut self.queues));
    }
}

/// The kernel lets it be open only once.
fn open_channel(id: u32) -> io::Result<File> {
    let path = format!("/dev/ublkc{id}");
    let opened = File::options().read(true).write(true).open(&path);
    opened.map_err(|cause| io::Error::new(cause.kind(), format!("cannot open {path}: {cause}")))
}

/// Repeats the step for as long as it finds the device busy.
async fn once_released<T: Send + 'static>(
    step: impl Fn() -> io::Result<T> + Copy + Send + 'static,
) -> io::Result<T> {
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        match blocking::run(step).await {
            Err(cause) if cause.kind() == ErrorKind::ResourceBusy => {}
            outcome => return outcome,
        }
        if Instant::now() > deadline {
            return Err(io::Error::other(
                "the kernel has not released the device from its last daemon",
            ));
        }
        sleep(RELEASE_PAUSE).await;
    }
}

impl Server {
    /// A device keeps its number of queues, so several may share one of the volume's.
    pub async fn open(device: Device, volume: &Volume) -> io::Result<Self> {
        let volumes = volume.queues().iter().cycle().take(device.queues as usize);
        let queues = try_join_all(volumes.map(Queue::open)).await;
        let queues = queues.map_err(io::Error::other)?;
        Ok(Self { device, queues })
    }

    /// Queues that fail every request, on a thread that ends with them.
    pub async fn open_failing(device: Device) -> io::Result<Self> {
        let settings = config::Engine {
            reactors: 1,
            poll: Duration::ZERO,
            cpus: Vec::new(),
        };
        let reactor = Engine::start(&settings)?.place();
        let queues = try_join_all((0..device.queues).map(|_| Queue::open_empty(&reactor))).await;
        let queues = queues.map_err(io::Error::other)?;
        let server = Self { device, queues };
        server.set_failing(true).await.map(|()| server)
    }

    /// Whether the requests that no volume takes fail. Otherwise they wait for the next daemon.
    pub async fn set_failing(&self, fails: bool) -> io::Result<()> {
        let calls = self.queues.iter().map(|queue| queue.set_failing(fails));
        let set = try_join_all(calls).await;
        set.map(drop).map_err(io::Error::other)
    }

    async fn fetch(&self, channel: File) -> io::Result<()> {
        let copies = self.queues.iter().map(|_| channel.try_clone());
        let copies: Vec<File> = copies.collect::<Result<_, _>>()?;
        let queues = (0..).zip(&self.queues).zip(copies);
        let calls = queues.map(|((index, queue), copy)| queue.fetch(index, copy.into()));
        let fetched = try_join_all(calls).await;
        fetched.map(drop).map_err(io::Error::other)
    }

    /// Gives a new device its node.
    pub async fn start(self) -> io::Result<Self> {
        let (id, server) = (self.device.id, process::id());
        // No later daemon can answer the kernel's read of the partition table.
        self.set_failing(true).await?;
        let channel = blocking::run(move || open_channel(id)).await?;
        self.fetch(channel).await?;
        ChildStep::Start { id, server }.run_in_child().await?;
        self.set_failing(false).await.map(|()| self)
    }

    /// Waits until the kernel has taken the device from its last server. A failure changes nothing that
    /// the next attempt cannot undo. Returns the channel for [`Self::end_recovery`].
    pub async fn begin_recovery(&self) -> io::Result<File> {
        let Device { id, queues, .. } = self.device;
        let occupy = move || match Driver::open()?.find(id)? {
            Some(device) if device.state == QUIESCED => occupy_queues(open_channel(id)?, queues),
            Some(_) => Err(ErrorKind::ResourceBusy.into()),
            None => Err(io::Error::other("its device has gone")),
        };
        once_released(occupy).await?;
        once_released(move || Driver::open()?.command(id, Command::BeginRecovery)).await?;
        once_released(move || open_channel(id)).await
    }

    /// The kernel then sends the requests that were unanswered or waiting.
    pub async fn end_recovery(&self, channel: File) -> io::Result<()> {
        self.fetch(channel).await?;
        super::command(self.device.id, Command::EndRecovery(process::id())).await
    }

    /// It lasts until the first queue ends.
    pub fn connection(&self) -> Connection {
        let first = select_all(self.queues.iter().map(Queue::ended));
        Connection::until(first.map(|(ended, ..)| ended))
    }
}
