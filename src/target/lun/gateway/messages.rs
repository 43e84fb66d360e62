//! What the gateways of one image say to each other, through Ceph's watch and notify. It is JSON. Gateways of
//! different releases work together, so a field can only be added, and then needs a default.

use serde::{Deserialize, Serialize};

use super::disputes::Disputes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Standby,
    /// It takes over unless the next round finds an owner, or a gateway with a better right.
    Candidate,
    TakingOver,
    Owner,
    #[serde(other)]
    Unavailable,
}

/// What every gateway must show of the LUN.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub wwid: String,
    pub block_size: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// Random, and new with each Ceph client.
    pub instance: String,
    pub portal_group: u16,
    pub role: Role,
    pub shape: Shape,
    /// Of the reservations that it has in force.
    pub revision: u32,
    /// A command that was aborted there may still write.
    pub is_aborting: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Question {
    /// A host asks for the LUN to move to the sender. `host` has its name or port ID, in hex.
    Claim {
        host: String,
    },
    ReservationsChanged,
    #[serde(other)]
    Ping,
}

#[derive(Serialize, Deserialize)]
pub struct Message {
    pub from: Peer,
    pub question: Question,
}

/// The owner's answer to a claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It is stepping down.
    Granted(Disputes),
    Refused(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub from: Peer,
    pub verdict: Option<Verdict>,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("these types have only text for keys")
}
