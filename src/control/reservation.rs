//! Requests for the persistent reservations on an export's LUN, and their answer. Every name here is
//! public: see docs/reservations.md.

use serde::{Deserialize, Deserializer, Serialize};

use super::health::Time;
use crate::proto::scsi::reservation::{Key, Reservation, Type};

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub export: String,
    #[serde(flatten)]
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    #[serde(deserialize_with = "no_fields")]
    Show,
    Register {
        key: Key,
    },
    #[serde(deserialize_with = "no_fields")]
    Unregister,
    Reserve {
        #[serde(default, rename = "type")]
        kind: Type,
    },
    #[serde(deserialize_with = "no_fields")]
    Release,
    Preempt {
        key: Key,
        #[serde(default)]
        no_abort: bool,
    },
    #[serde(deserialize_with = "no_fields")]
    Clear,
}

/// serde would ignore them, and `clear` with a `key` must not clear every key.
fn no_fields<'de, D: Deserializer<'de>>(fields: D) -> Result<(), D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Nothing {}
    Nothing::deserialize(fields).map(drop)
}

/// The LUN after the action.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub export: String,
    /// This host's. `None` if it has no key for the disk.
    pub registration: Option<Registration>,
    pub reservation: Option<Reservation>,
    pub generation: u32,
    /// Of all hosts, in ascending order.
    pub keys: Vec<RegisteredKey>,
    pub warnings: Vec<String>,
}

impl Report {
    pub fn has_key(&self, key: Key) -> bool {
        self.keys.iter().any(|each| each.key == key)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegisteredKey {
    pub key: Key,
    /// One for each I_T nexus.
    pub registrations: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    pub key: Key,
    /// The registration outlasts a power loss of the target.
    pub aptpl: bool,
    pub fenced: Option<Fenced>,
}

/// The key has gone from the LUN, so the host writes nothing and does not register by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fenced {
    /// When the host found out.
    pub since: Time,
    pub reason: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_has_just_the_fields_of_its_action() {
        let action = |fields: &str| {
            let request =
                serde_json::from_str(&format!(r#"{{"export": "a", "action": {fields}}}"#));
            request.ok().map(|request: Request| request.action)
        };
        let kind = Type::WriteExclusive;
        assert_eq!(action(r#""clear""#), Some(Action::Clear));
        assert_eq!(
            action(r#""reserve", "type": "write-exclusive""#),
            Some(Action::Reserve { kind })
        );
        assert!(action(r#""preempt", "key": "0x2""#).is_some());
        assert_eq!(action(r#""clear", "key": "0x2""#), None);
        assert_eq!(action(r#""preempt", "key": "0x2", "abort": false"#), None);
        assert_eq!(action(r#""register", "key": "0""#), None);
    }
}
