//! The calls on a LUN that gateways share. `csrc/include/iserd/disk.h` documents their types.

use std::time::Duration;

use super::{DiskLun, DiskTarget, Reservations};
use crate::engine::ceph::CephClient;
use crate::engine::{Error, nanoseconds, op, sys};

pub const MAX_OTHER_GATEWAYS: usize = sys::ISERD_OTHER_GATEWAYS_MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum AluaState {
    Optimized = 0x0,
    Standby = 0x2,
    Unavailable = 0x3,
    Transitioning = 0xf,
}

const _: () = assert!(
    AluaState::Optimized as u32 == sys::ISERD_ACCESS_OPTIMIZED
        && AluaState::Standby as u32 == sys::ISERD_ACCESS_STANDBY
        && AluaState::Unavailable as u32 == sys::ISERD_ACCESS_UNAVAILABLE
        && AluaState::Transitioning as u32 == sys::ISERD_ACCESS_TRANSITIONING
);

pub struct GatewayView {
    /// On the clock of [`crate::engine::time_since`].
    pub lease_end: Duration,
    pub length: u64,
    pub inactive_state: AluaState,
    pub takes_claims: bool,
    /// By portal group.
    pub others: Vec<(u16, AluaState)>,
}

impl DiskTarget {
    /// For one of its LUNs.
    pub async fn ceph_client(&self) -> Result<CephClient, Error> {
        let created = op::ceph_create((&self.first, Some(&self.handle))).await;
        created.map(CephClient::new)
    }
}

impl DiskLun {
    /// It is sent at once, so views take effect in the order of these calls.
    pub fn update(
        &self,
        view: &GatewayView,
    ) -> impl Future<Output = Result<sys::iserd_gateway_report, Error>> + use<> {
        let mut args = sys::iserd_gateway_view {
            lease_end: nanoseconds(view.lease_end),
            length: view.length,
            inactive_state: view.inactive_state as u32,
            takes_claims: view.takes_claims.into(),
            ..Default::default()
        };
        for (slot, &(id, state)) in args.others.iter_mut().zip(&view.others) {
            (slot.id, slot.state) = (id, state as u16);
            args.other_count += 1;
        }
        op::disk_lun_update(&self.0, &args).send()
    }

    pub async fn adopt(&self, reservations: &Reservations) -> Result<(), Error> {
        op::disk_lun_adopt(&self.0)
            .data(&reservations.encode())
            .await
    }

    pub async fn activate(&self, client: &CephClient) -> Result<(), Error> {
        op::disk_lun_activate(&self.0, &client.handle.id()).await
    }

    /// Waits until the store has no request. Returns false if a write that has failed may still land.
    pub async fn deactivate(&self) -> Result<bool, Error> {
        Ok(op::disk_lun_deactivate(&self.0).await? == 0)
    }

    /// Waits until a host asks for the LUN, and returns its name or port ID. Cancelling this loses nothing.
    pub async fn next_claim(&self) -> Result<Vec<u8>, Error> {
        Ok(op::disk_lun_next_claim(&self.0).await?.bytes().to_vec())
    }

    pub fn refuse_claims(&self) {
        op::disk_lun_refuse_claims(&self.0).post();
    }
}
