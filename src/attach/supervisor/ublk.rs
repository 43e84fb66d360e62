//! The supervisor's steps for a ublk device.

use std::future::pending;
use std::io;

use tracing::warn;

use super::{DeviceSupervisor, Failing, Interruption, exists};
use crate::attach::claim::Claim;
use crate::attach::connection::Connection;
use crate::attach::label::Label;
use crate::attach::node::{Node, kernel_block_size};
use crate::attach::ublk::{self, ChildStep, Server};
use crate::blocking;
use crate::engine::ublk::{Command, Disk};
use crate::initiator::Device;

/// An io_uring, and for a moment the device's channel.
const DESCRIPTORS_PER_QUEUE: usize = 2;

/// The claim has found no other opener, and keeps the device from being mounted meanwhile.
pub async fn remove(node: Node, label: Label, claim: Option<Claim>) -> io::Result<()> {
    if exists(node, &label).await {
        ChildStep::Remove { id: node.index }.run_in_child().await?;
    }
    if let Some(claim) = claim {
        claim.release().await;
    }
    Ok(())
}

impl DeviceSupervisor {
    pub(super) async fn connect_ublk(&mut self, disk: &Device) -> Result<Connection, Interruption> {
        if self.attached.is_none() {
            return Ok(self.create_ublk(disk).await?);
        }
        let device = self.find_ublk().await?;
        self.lease_descriptors(DESCRIPTORS_PER_QUEUE * device.queues as usize)?;
        let server = Server::open(device, &disk.volume).await?;
        let channel = server.begin_recovery().await?;
        let server = self.ublk.insert(server);
        server.end_recovery(channel).await?;
        Ok(server.connection())
    }

    async fn find_ublk(&self) -> Result<crate::engine::ublk::Device, Interruption> {
        let (node, label) = self.attached.clone().ok_or(Interruption::Vanished)?;
        let found = blocking::run(move || ublk::find(node, &label)).await?;
        found.ok_or(Interruption::Vanished)
    }

    async fn create_ublk(&mut self, device: &Device) -> io::Result<Connection> {
        let queues = device.volume.queues().len();
        self.lease_descriptors(DESCRIPTORS_PER_QUEUE * queues)?;
        let label = self.new_label(device).await?;
        let disk = Disk {
            size: device.size,
            block_size: kernel_block_size(&label),
            physical_block_size: device.physical_block_size,
            read_only: device.read_only.into(),
            can_trim: device.can_trim.into(),
        };
        let add = move || ublk::add(&label, &disk, queues).map(|added| (added, label));
        let (added, label) = blocking::run(add).await?;
        let _starting = self.context.starting.read().await;
        let started = async { Server::open(added, &device.volume).await?.start().await };
        match started.await {
            Ok(server) => {
                self.attached = Some((ublk::node(added.id), label));
                Ok(self.ublk.insert(server).connection())
            }
            Err(cause) => {
                let _ = blocking::run(move || ublk::delete_unstarted(added.id)).await;
                Err(cause)
            }
        }
    }

    /// The kernel hands a queue over only when its thread has ended. So unless the daemon's reactors have
    /// the queues already, a thread of its own fails the requests.
    pub(super) async fn fail_ublk(&self) -> Result<Failing, Interruption> {
        if let Some(server) = &self.ublk {
            server.set_failing(true).await?;
            return Ok(Failing::new(Connection::until::<()>(pending()), ()));
        }
        let server = Server::open_failing(self.find_ublk().await?).await?;
        server.end_recovery(server.begin_recovery().await?).await?;
        Ok(Failing::new(server.connection(), server))
    }

    /// A failure must not end the connection, since no other can follow it.
    pub(super) async fn resize_ublk(&mut self, node: Node, size: u64) -> bool {
        let resized = ublk::command(node.index, Command::Resize(size)).await;
        if let (Err(cause), Some(server)) = (&resized, &mut self.ublk) {
            warn!("export {}: cannot resize {node}: {cause}", self.name);
            server.device.can_grow = 0;
        }
        resized.is_ok()
    }
}
