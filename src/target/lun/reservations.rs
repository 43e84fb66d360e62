//! Persistent reservations in the state folder. A restart of the daemon is no power loss, so all of them
//! are kept. Those without APTPL count only during the boot that made them.
//! Records are keyed by serial number or WWID, so that they stay with the disk, and no other disk inherits them.

use serde::{Deserialize, Serialize};

use super::block_device::boot_id;
use crate::engine::disk::Reservations;
use crate::state::{Record, StateDir, StateError};

/// A disk has both records only if a command that changed APTPL was interrupted. This one then wins.
const WITH_APTPL: Record = Record {
    folder: "reservations",
    version: 1,
};
const WITHOUT_APTPL: Record = Record {
    folder: "boot-reservations",
    version: 1,
};

#[derive(Serialize, Deserialize)]
struct ReservationsRecord {
    #[serde(flatten)]
    reservations: Reservations,
    boot_id: Option<String>,
}

impl ReservationsRecord {
    /// True if either boot ID is unknown. A stale reservation can be cleared, but a lost one would let
    /// a fenced node in.
    fn is_from_this_boot(&self) -> bool {
        let both = self.boot_id.as_ref().zip(boot_id());
        both.is_none_or(|(then, now)| *then == now)
    }
}

pub fn load(state: &StateDir, key: &str) -> Result<Option<Reservations>, StateError> {
    // A cluster must be able to fence a node even when the state folder's disk is full.
    state.set_room_aside();
    if let Some(mut saved) = state.read::<ReservationsRecord>(WITH_APTPL, key)? {
        saved.reservations.through_power_loss = true;
        if !saved.is_from_this_boot() {
            saved.reservations.generation = 0;
        }
        return Ok(Some(saved.reservations));
    }
    match state.read::<ReservationsRecord>(WITHOUT_APTPL, key)? {
        Some(saved) if !saved.is_from_this_boot() => {
            // If the removal fails, the next load ignores the record again.
            let _ = state.remove(WITHOUT_APTPL, key);
            Ok(None)
        }
        saved => Ok(saved.map(|saved| saved.reservations)),
    }
}

pub fn save(state: &StateDir, key: &str, reservations: Reservations) -> Result<(), StateError> {
    let saved = ReservationsRecord {
        reservations,
        boot_id: boot_id(),
    };
    if saved.reservations.through_power_loss {
        state.write_urgently(WITH_APTPL, key, &saved)?;
        // The change is durable even if this removal fails, since the record above wins.
        let _ = state.remove(WITHOUT_APTPL, key);
        Ok(())
    } else {
        state.write_urgently(WITHOUT_APTPL, key, &saved)?;
        state.remove(WITH_APTPL, key)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Every later release must read this.
    #[test]
    fn a_record_of_the_first_release_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::open(folder.path()).unwrap();
        fs::create_dir(folder.path().join("reservations")).unwrap();
        let stored = r#"{"version": 1, "data": {"reservation_type": 3, "registrations": [{"key":
            "00000000000000a1", "transport_id": "04ff", "holder": true, "all_target_ports": false}]}}"#;
        fs::write(folder.path().join("reservations/disk.json"), stored).unwrap();
        let found = load(&state, "disk").unwrap().unwrap();
        assert!(found.through_power_loss && found.registrations[0].holder);
        assert_eq!((found.reservation_type, found.generation), (3, 0));
        assert_eq!(found.registrations[0].key, 0xa1_u64.to_be_bytes());
        assert_eq!(found.registrations[0].transport_id, [4, 0xff]);
    }
}
