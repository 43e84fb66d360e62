//! A LUN's supervisor, while its store is an RBD image: it connects, applies reloads, and follows the image's
//! size. `gateway` does the rest.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use super::gateway::{self, Gateway, Role, SLOW_AFTER, Shape};
use super::inquiry::{self, padded};
use super::shrinkage::whole_blocks;
use super::supervisor::{DesiredLun, LunSupervisor, Serving};
use super::wwids::WwidClaim;
use crate::config::Rbd;
use crate::control::status::{GatewayRole, Ownership};
use crate::descriptors::{Lease, Purpose};
use crate::engine::ceph::{CephClient, Image};
use crate::engine::{self, LunArgs};
use crate::text::format_size;

/// Those of a client's threads, and a few sockets. It opens one more for each further OSD.
const DESCRIPTORS: usize = 16;
/// What Linux's own RBD driver reports. OSDs free smaller ranges poorly.
const UNMAP_GRANULARITY: u32 = 64 * 1024;

/// Whether a LUN that was opened for `old` can go on.
fn can_stay_open(old: &DesiredLun, new: &DesiredLun) -> bool {
    old.portal_group == new.portal_group && old.lun.is_same_disk(&new.lun)
}

impl LunSupervisor {
    /// Takes the latest desired state. False if the LUN must be closed for it.
    fn follow(&mut self, desired: &mut DesiredLun) -> bool {
        let latest = self.desired_state.borrow().clone();
        let can_stay = self.desired_state.has_changed().is_ok() && can_stay_open(desired, &latest);
        *desired = latest;
        can_stay
    }

    /// `None` if `work` is slow, or if the desired state changes first.
    async fn briefly<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut desired_state = self.desired_state.clone();
        tokio::select! {
            biased;
            _ = desired_state.changed() => None,
            outcome = timeout(SLOW_AFTER, work) => outcome.ok(),
        }
    }

    /// `None` if the LUN is no longer wanted like this.
    async fn connect(
        &mut self,
        desired: &mut DesiredLun,
        rbd: &Rbd,
    ) -> io::Result<Option<(CephClient, Image)>> {
        let (target, slow_at) = (self.target.clone(), Instant::now() + SLOW_AFTER);
        let (mut connecting, mut is_slow) = (pin!(gateway::connect(&target, rbd)), false);
        loop {
            tokio::select! {
                biased;
                _ = self.desired_state.changed() => if !self.follow(desired) {
                    return Ok(None);
                },
                connected = &mut connecting => return connected.map(Some).map_err(io::Error::other),
                () = sleep_until(slow_at), if !is_slow => is_slow = true,
            }
            if is_slow {
                self.report(desired, None, Some(gateway::unanswered()));
            }
        }
    }

    async fn open_image(
        &self,
        desired: &DesiredLun,
        rbd: &Rbd,
        image: &Image,
    ) -> io::Result<(Serving, WwidClaim)> {
        let config = &desired.lun;
        let size = whole_blocks(image.size, config);
        if size == 0 {
            return Err(io::Error::other(
                "the image holds no whole block; enlarge it with `rbd resize`",
            ));
        }
        // Hosts name the disk by it, so this rule can never change.
        let image_id: [u8; 16] = padded(Sha256::digest(&image.id));
        let serial = (config.serial.clone()).unwrap_or_else(|| hex::encode(image_id));
        let wwid = WwidClaim::take(inquiry::naa(config, &serial), &self.name, config).await?;
        let is_snapshot = rbd.image.snapshot.is_some();
        let sharing = if is_snapshot {
            engine::SHARED_SNAPSHOT
        } else {
            engine::SHARED_IMAGE
        };
        let args = LunArgs {
            settings: desired.settings(size),
            id: config.id,
            block_size: config.block_size,
            unmap_granularity: UNMAP_GRANULARITY,
            writable: (!is_snapshot).into(),
            saves_reservations: (!is_snapshot).into(),
            sharing: sharing.to_le_bytes()[0],
            image_id,
            name: padded(&self.name),
            ..LunArgs::default()
        };
        let args = inquiry::describe(desired, &serial, args);
        let lun = self.target.open_lun(&args, None, None, None).await;
        let serving = Serving {
            lun: Arc::new(lun.map_err(io::Error::other)?),
            size,
            serial,
            wwid: wwid.0.clone(),
            ownership: None,
        };
        self.log_opening(&serving, &format!("the RBD image {}", rbd.image));
        Ok((serving, wwid))
    }

    /// Returns when the LUN has been closed, for good or to be opened again. Fails if it cannot be opened.
    pub(super) async fn serve_image(
        &mut self,
        desired: &mut DesiredLun,
        rbd: &Rbd,
    ) -> io::Result<()> {
        let _descriptors = Lease::take(Purpose::Store, DESCRIPTORS)?;
        let Some((client, image)) = self.connect(desired, rbd).await? else {
            return Ok(());
        };
        let (mut serving, _wwid) = self.open_image(desired, rbd, &image).await?;
        let shape = Shape {
            wwid: serving.wwid.to_string(),
            block_size: desired.lun.block_size,
        };
        let (lun, target) = (serving.lun.clone(), self.target.clone());
        let gateway = Gateway::new(
            &self.name,
            lun.clone(),
            rbd,
            desired.portal_group,
            shape,
            image.size,
        );
        let outcome = tokio::select! {
            outcome = gateway.run(&target, rbd, client, &image) => outcome,
            outcome = self.supervise(&gateway, &mut serving, desired) => outcome,
        };
        self.withdraw();
        let client_closed = gateway.leave().await;
        // The store has no cache, so no flush can fail.
        if let Err(cause) = outcome.and(lun.close().await) {
            warn!("{} will be opened again: {cause}", self.name);
        }
        client_closed.await;
        info!("{} is no longer served", self.name);
        Ok(())
    }

    async fn supervise(
        &mut self,
        gateway: &Gateway,
        serving: &mut Serving,
        desired: &mut DesiredLun,
    ) -> Result<(), engine::Error> {
        let mut statuses = gateway.status();
        // A start or a command waits for the first report, so that comes with a role if one is found soon.
        let settled = async { drop(statuses.wait_for(|it| it.has_settled).await) };
        self.briefly(settled).await;
        let (mut tried_to_enlarge, mut size_error, mut has_shrunk) = (None, None, false);
        loop {
            let mut status = statuses.borrow_and_update().clone();
            let wanted = desired
                .lun
                .size
                .filter(|wanted| *wanted > status.length && !has_shrunk);
            if let Some(size) = wanted
                .filter(|_| status.error.is_none() && tried_to_enlarge != Some(desired.revision))
            {
                tried_to_enlarge = Some(desired.revision);
                match self.briefly(gateway.enlarge(size)).await {
                    Some(Ok(length)) => status.length = length,
                    Some(Err(cause)) => {
                        size_error = Some(format!("cannot enlarge the image: {cause}"))
                    }
                    None => size_error = Some(gateway::unanswered()),
                }
            }
            let size = whole_blocks(status.length, &desired.lun);
            if size < serving.size && !std::mem::replace(&mut has_shrunk, true) {
                warn!(
                    "{}: its image has shrunk to {}",
                    self.name,
                    format_size(size)
                );
            } else if size > serving.size && !has_shrunk {
                serving.lun.configure(&desired.settings(size)).await?;
                serving.size = size;
                info!("{} has grown to {}", self.name, format_size(size));
            }
            size_error = size_error.filter(|_| wanted.is_some_and(|wanted| wanted > size));
            let is_snapshot = desired
                .lun
                .rbd
                .as_ref()
                .is_some_and(|it| it.image.snapshot.is_some());
            let role = match status.role {
                Role::Owner => GatewayRole::Owner,
                Role::Standby | Role::Candidate => GatewayRole::Standby,
                Role::TakingOver => GatewayRole::TakingOver,
                Role::Unavailable => GatewayRole::Unavailable,
            };
            serving.ownership = (!is_snapshot).then_some(Ownership {
                role,
                owner: status.owner,
            });
            self.report(desired, Some(serving), status.error.or(size_error.clone()));
            tokio::select! {
                biased;
                _ = self.desired_state.changed() => {
                    if !self.follow(desired) || has_shrunk {
                        return Ok(());
                    }
                    gateway.handle_reload();
                    serving.lun.configure(&desired.settings(serving.size)).await?;
                }
                _ = statuses.changed() => {}
            }
        }
    }
}
