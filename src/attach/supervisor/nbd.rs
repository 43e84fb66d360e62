//! The supervisor's steps for an NBD device.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{DeviceSupervisor, Failing, Interruption, exists};
use crate::attach::claim::{self, Claim};
use crate::attach::connection::Connection;
use crate::attach::label::Label;
use crate::attach::nbd::{self, FailingVolume, RESEND_INTERVAL, Setting};
use crate::attach::node::Node;
use crate::blocking;
use crate::config::Hold;
use crate::initiator::Device;

/// How much longer than `hold` I/O waits for a daemon, so that even `hold = "0s"` outlasts a restart.
const RESTART_ALLOWANCE: Duration = Duration::from_secs(60);
/// The kernel has no setting for an unlimited wait.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// A resize waits for all requests, so after a reconnection their timers must first resend the old ones.
pub const PAUSE_BEFORE_RESIZE: Duration = RESEND_INTERVAL.saturating_add(Duration::from_secs(2));

fn dead_timeout(hold: Hold) -> Duration {
    match hold {
        Hold::For(hold) => hold + RESTART_ALLOWANCE,
        Hold::Forever => FOREVER,
    }
}

/// Only the kernel knows every opener, so it is told to disconnect the device at the last close.
async fn disconnect_unless_open(node: Node, label: &Label, claim: Claim) -> io::Result<()> {
    let arm = |armed| {
        let label = label.clone();
        blocking::run(move || nbd::set(node, &label, Setting::DisconnectOnClose(armed)))
    };
    arm(true).await?;
    claim.release().await;
    let deadline = Instant::now() + claim::PROBE_TIMEOUT;
    while exists(node, label).await && Instant::now() < deadline {
        sleep(claim::PROBE_PAUSE).await;
    }
    match arm(false).await? {
        true => Err(io::Error::other(format!("{node} {}", claim::UNSEEN_OPENER))),
        false => Ok(()),
    }
}

pub async fn remove(node: Node, label: Label, claim: Option<Claim>) -> io::Result<()> {
    match claim {
        Some(claim) => disconnect_unless_open(node, &label, claim).await,
        None => blocking::run(move || nbd::remove(node, &label)).await,
    }
}

impl DeviceSupervisor {
    pub(super) async fn connect_nbd(
        &mut self,
        device: &Device,
        hold: Hold,
    ) -> Result<Connection, Interruption> {
        self.lease_descriptors(1)?;
        let (connection, socket) = nbd::serve(&device.volume)?;
        if self.attached.is_some() {
            return self.reconnect(socket).await.map(|()| connection);
        }
        let label = self.new_label(device).await?;
        let (size, flags) = (device.size, device.offer(&self.name).flags());
        let create = move || {
            nbd::create(&label, size, flags, dead_timeout(hold), socket).map(|node| (node, label))
        };
        self.attached = Some(blocking::run(create).await?);
        Ok(connection)
    }

    pub(super) async fn fail_nbd(&self) -> Result<Failing, Interruption> {
        let started = FailingVolume::start(&self.context.engine, &self.name);
        let (volume, connection, socket) = started.await?;
        self.reconnect(socket).await?;
        Ok(Failing::new(connection, volume))
    }

    pub(super) async fn set_nbd_hold(&self, hold: Hold) -> Result<(), Interruption> {
        self.set(Setting::DeadTimeout(dead_timeout(hold))).await
    }

    pub(super) async fn resize_nbd(&self, size: u64) -> Result<(), Interruption> {
        self.set(Setting::Size(size)).await
    }

    async fn reconnect(&self, socket: OwnedFd) -> Result<(), Interruption> {
        // The last daemon may have died in the middle of a detach.
        self.set(Setting::DisconnectOnClose(false)).await?;
        self.set(Setting::Socket(socket)).await
    }

    async fn set(&self, setting: Setting) -> Result<(), Interruption> {
        let (node, label) = self.attached.clone().ok_or(Interruption::Vanished)?;
        let is_there = blocking::run(move || nbd::set(node, &label, setting)).await?;
        is_there.then_some(()).ok_or(Interruption::Vanished)
    }
}
