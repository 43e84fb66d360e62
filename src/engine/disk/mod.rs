//! A served target's SCSI device and its LUNs.

mod file;
mod gateway;
mod initiators;
mod problems;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

pub use self::file::{file_handle, lock_description};
pub use self::gateway::{AluaState, GatewayView, MAX_OTHER_GATEWAYS};
pub use self::problems::{LunCause, LunProblem};
use super::{Engine, Error, Handle, Reactor, op, sys};

const ID_SPACE: usize = sys::ISERD_TRANSPORT_ID_MAX as usize;
/// What precedes the TransportID in a `struct iserd_registration`.
const REGISTRATION_HEAD: usize = 16;
const _: () = assert!(size_of::<sys::iserd_registration>() == REGISTRATION_HEAD + ID_SPACE);

/// Persistent reservations that outlive the daemon. The state folder holds them in this form.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservations {
    /// SPC's code; 0 if there are only registrations.
    pub reservation_type: u16,
    pub registrations: Vec<Registration>,
    /// PRgeneration. Records of the first release have none.
    #[serde(default)]
    pub generation: u32,
    /// APTPL. It is not stored, because it follows from the folder that holds the record.
    #[serde(skip)]
    pub through_power_loss: bool,
    /// These two are for gateways, whose record has them. An unsaved change has the revision of its base.
    #[serde(skip)]
    pub revision: u32,
    /// The service action of the last change.
    #[serde(skip)]
    pub action: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum SaveOutcome {
    Failed = sys::ISERD_SAVE_FAILED,
    Done = sys::ISERD_SAVE_DONE,
    /// Nothing has changed, and the initiator should try again.
    Busy = sys::ISERD_SAVE_BUSY,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    #[serde(with = "hex")]
    pub key: [u8; 8],
    #[serde(with = "hex")]
    pub transport_id: Vec<u8>,
    pub holder: bool,
    pub all_target_ports: bool,
    /// That of the gateway through which it was made, if the LUN is shared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub portal_group: Option<u16>,
}

impl Registration {
    fn encode(&self, bytes: &mut Vec<u8>) {
        let end = bytes.len() + REGISTRATION_HEAD + ID_SPACE;
        // The core refuses a length that does not fit.
        let length = u16::try_from(self.transport_id.len()).unwrap_or(u16::MAX);
        bytes.extend(u64::from_be_bytes(self.key).to_ne_bytes());
        bytes.extend(length.to_ne_bytes());
        bytes.extend(self.portal_group.unwrap_or(0).to_ne_bytes());
        bytes.extend(u16::from(self.holder).to_ne_bytes());
        bytes.extend(u16::from(self.all_target_ports).to_ne_bytes());
        bytes.extend(&self.transport_id);
        bytes.resize(end, 0);
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (key, bytes) = bytes.split_first_chunk()?;
        let (length, bytes) = bytes.split_first_chunk()?;
        let (portal_group, bytes) = bytes.split_first_chunk()?;
        let (holder, bytes) = bytes.split_first_chunk()?;
        let (all_target_ports, id) = bytes.split_first_chunk()?;
        Some(Self {
            key: u64::from_ne_bytes(*key).to_be_bytes(),
            transport_id: id.get(..usize::from(u16::from_ne_bytes(*length)))?.to_vec(),
            holder: *holder != [0, 0],
            all_target_ports: *all_target_ports != [0, 0],
            portal_group: Some(u16::from_ne_bytes(*portal_group)).filter(|it| *it != 0),
        })
    }
}

impl Reservations {
    fn encode(&self) -> Vec<u8> {
        let count = u32::try_from(self.registrations.len()).unwrap_or(u32::MAX);
        let mut bytes = count.to_ne_bytes().to_vec();
        bytes.extend(self.reservation_type.to_ne_bytes());
        bytes.extend(u16::from(self.through_power_loss).to_ne_bytes());
        for word in [self.generation, self.revision, self.action] {
            bytes.extend(word.to_ne_bytes());
        }
        bytes.resize(size_of::<sys::iserd_reservations>(), 0);
        for registration in &self.registrations {
            registration.encode(&mut bytes);
        }
        bytes
    }
}

pub struct DiskTarget {
    handle: Handle,
    first: Reactor,
    id: u64,
}

impl DiskTarget {
    /// It has a queue on `first`, and one on each of the `others`.
    pub async fn create(first: &Reactor, others: &[Reactor]) -> Result<Self, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let args = sys::iserd_disk_target_args {
            id,
            // The core refuses a count that is too large.
            more_queues: u32::try_from(others.len()).unwrap_or(u32::MAX),
            reactors: std::array::from_fn(|index| others.get(index).map_or(0, Reactor::index)),
        };
        let handle = op::disk_target_create(first, &args).await?;
        Ok(Self {
            handle,
            first: first.clone(),
            id,
        })
    }

    /// Names it for a session on any of its reactors.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn engine(&self) -> &Engine {
        self.handle.engine()
    }

    /// With no descriptor, the store is a shared or a simulated one.
    pub async fn open_lun(
        &self,
        args: &sys::iserd_lun_args,
        store: Option<OwnedFd>,
        for_flushes: Option<OwnedFd>,
        saved: Option<&Reservations>,
    ) -> Result<DiskLun, Error> {
        let saved = saved.map(Reservations::encode).unwrap_or_default();
        let call = op::disk_lun_open(&self.handle, args).data(&saved);
        call.fd(store).second_fd(for_flushes).await.map(DiskLun)
    }
}

pub struct DiskLun(Handle);

impl DiskLun {
    pub async fn configure(&self, settings: &sys::iserd_lun_settings) -> Result<(), Error> {
        op::disk_lun_configure(&self.0, settings).await
    }

    pub async fn stats(&self) -> Result<sys::iserd_lun_stats, Error> {
        op::disk_lun_stats(&self.0).await
    }

    /// Waits for reservations that must be saved. The command that changed them then waits for
    /// [`Self::reservations_saved`]. Cancelling this loses nothing, since the next call gets them again.
    pub async fn unsaved_reservations(&self) -> Result<Reservations, Error> {
        let (head, rest) = op::disk_lun_watch(&self.0).await?;
        let registrations = rest
            .chunks(REGISTRATION_HEAD + ID_SPACE)
            .map(Registration::decode)
            .collect::<Option<_>>()
            .ok_or_else(|| io::Error::other("the engine's reply is too short"))?;
        Ok(Reservations {
            reservation_type: head.type_,
            registrations,
            generation: head.generation,
            through_power_loss: head.persistent != 0,
            revision: head.revision,
            action: head.action,
        })
    }

    pub fn reservations_saved(&self, outcome: SaveOutcome) {
        op::disk_lun_saved(&self.0, &(outcome as u32)).post();
    }

    /// Sets how a LUN on a simulated store behaves.
    pub async fn simulate(&self, behaviour: &sys::iserd_simulate_args) -> Result<(), Error> {
        op::disk_lun_simulate(&self.0, behaviour).await
    }

    /// Makes a simulated store lose its unflushed writes. Sessions are not told.
    pub async fn crash(&self) -> Result<(), Error> {
        op::disk_lun_crash(&self.0).await
    }

    /// Waits until the LUN's tasks have ended, and its store is flushed and released. Fails if
    /// the flush did.
    pub async fn close(&self) -> Result<(), Error> {
        op::close(&self.0).await
    }
}
