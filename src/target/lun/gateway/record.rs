//! What the gateways of an image keep in RADOS: who may have written last, and the reservations.
//! It is one JSON value, which is only ever replaced as a whole, and only if nobody else has changed it.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::messages::encode;
use crate::engine::Error;
use crate::engine::ceph::CephClient;
use crate::engine::disk::Reservations;
use crate::text::escape;

const VERSION: u32 = 1;

/// It stays in the record until it has stepped down with no write in doubt, or has been blocklisted. The lock
/// cannot tell that: librbd releases it when it closes an image, also after a write has timed out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub instance: String,
    pub portal_group: u16,
    /// Its Ceph client's address.
    pub client: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub owner: Option<Owner>,
    /// The client of the last gateway that has gone for the lock. So it is known as a gateway if it dies with
    /// the lock, before it has become the owner.
    pub candidate: Option<String>,
    /// Counts the changes of the reservations.
    revision: u32,
    last_action: u32,
    aptpl: bool,
    reservations: Reservations,
    /// What a later release has added within this version.
    #[serde(flatten)]
    unknown: Map<String, Value>,
    /// As it was read.
    #[serde(skip)]
    stored: Vec<u8>,
}

impl Record {
    fn parse(stored: Vec<u8>) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        if stored.is_empty() {
            return Ok(Self {
                version: VERSION,
                ..Self::default()
            });
        }
        let damaged = |cause: serde_json::Error| {
            io::Error::other(format!(
                "the gateways' record of the image is damaged: {}; stop every gateway, and remove the object \
                 iserd.IMAGE-ID from the pool, which drops the reservations",
                escape(&cause.to_string())
            ))
        };
        match serde_json::from_slice(&stored).map_err(damaged)? {
            Head { version: VERSION } => {}
            Head { version } => {
                return Err(io::Error::other(format!(
                    "the gateways' record of the image has version {version}; upgrade iserd on this gateway"
                )));
            }
        }
        let record = serde_json::from_slice(&stored).map_err(damaged)?;
        Ok(Self { stored, ..record })
    }

    pub async fn read(client: &CephClient) -> Result<Self, Error> {
        Ok(Self::parse(client.read_record().await?)?)
    }

    /// Returns false, and changes nothing, if another gateway has written since this was read.
    pub async fn write(&self, client: &CephClient) -> Result<bool, Error> {
        client.replace_record(&self.stored, &encode(self)).await
    }

    pub fn is_owned_by(&self, instance: &str) -> bool {
        self.owner
            .as_ref()
            .is_some_and(|it| it.instance == instance)
    }

    pub fn reservations(&self) -> Reservations {
        Reservations {
            through_power_loss: self.aptpl,
            revision: self.revision,
            action: self.last_action,
            ..self.reservations.clone()
        }
    }

    /// Returns the new revision, or `None` if `changed` was made from other reservations than these.
    pub fn change_reservations(&mut self, changed: &Reservations) -> Option<u32> {
        (changed.revision == self.revision).then(|| {
            self.revision = self.revision.wrapping_add(1);
            (self.aptpl, self.last_action) = (changed.through_power_loss, changed.action);
            self.reservations = changed.clone();
            self.revision
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must read this.
    const FIRST: &str = r#"{"version":1,"owner":{"instance":"0f","portal_group":2,"client":"192.0.2.1:0/7"},
        "candidate":"192.0.2.1:0/7","revision":5,"last_action":1,"aptpl":true,"reservations":{"reservation_type":3,"registrations":[{"key":
        "00000000000000a1","transport_id":"04ff","holder":true,"all_target_ports":false,"portal_group":2}],
        "generation":4},"added_later":[1]}"#;

    #[test]
    fn version_1_is_read_and_written_whole() {
        let record = Record::parse(FIRST.into()).unwrap();
        let found = record.reservations();
        assert!(record.is_owned_by("0f") && found.through_power_loss);
        assert_eq!((found.revision, found.action, found.generation), (5, 1, 4));
        assert_eq!(found.registrations[0].portal_group, Some(2));
        let value = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        assert_eq!(value(&encode(&record)), value(FIRST.as_bytes()));
    }

    #[test]
    fn a_change_of_outdated_reservations_is_refused() {
        let mut record = Record::parse(FIRST.into()).unwrap();
        let changed = record.reservations();
        assert_eq!(record.change_reservations(&changed), Some(6));
        assert_eq!(record.change_reservations(&changed), None);
    }

    #[test]
    fn a_record_that_cannot_be_read_is_not_taken_for_an_empty_one() {
        for (stored, cause) in [
            (r#"{"version":2}"#, "upgrade"),
            (r#"{"version":1}"#, "damaged"),
            ("?", "damaged"),
        ] {
            assert!(
                Record::parse(stored.into())
                    .unwrap_err()
                    .to_string()
                    .contains(cause)
            );
        }
    }
}
