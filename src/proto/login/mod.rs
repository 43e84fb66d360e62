//! The iSCSI login (RFC 7143, and RFC 7145 for iSER), as one state machine for each end.
//!
//! Neither waits or keeps time: the caller moves the PDUs, and the reactor holds the deadline.

mod error;
pub mod fallback;
pub mod initiator;
mod initiator_auth;
mod negotiation;
mod status;
pub mod target;
mod target_auth;

pub use error::LoginError;
pub use negotiation::Params;
pub use status::Status;

use super::Violation;
use super::chap::{Algorithm, Challenge, Credential};
use super::keys::{Keys, Outgoing};
use super::pdu::{CONTINUE, FINAL, MAX_DATA};
use crate::text::is_unprintable;

/// The most PDUs that a peer may send in one login. With mutual CHAP it takes four.
pub const MAX_ROUNDS: usize = 64;
/// RFC 7143 limits an iSCSI name to this many bytes.
pub const MAX_NAME_LENGTH: usize = 223;

const VERSION_MIN: usize = 3;
const ISID: usize = 8;
const TSIH: usize = 14;
const STATUS: usize = 36;

/// Whether a peer's iSCSI name is fit to use and to print. Peers in the field carry names that
/// the standard forbids, so any word will do.
pub fn is_usable_name(name: &str) -> bool {
    let unfit = |each: char| {
        each.is_whitespace() || is_unprintable(each) || each == char::REPLACEMENT_CHARACTER
    };
    (1..=MAX_NAME_LENGTH).contains(&name.len()) && !name.contains(unfit)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Security = 0,
    Operational = 1,
    FullFeature = 3,
}

/// The second byte of a login PDU.
#[derive(Clone, Copy, Debug)]
struct Flags {
    stage: Stage,
    /// Set with the T bit.
    next: Option<Stage>,
    continues: bool,
}

impl Flags {
    fn read(byte: u8) -> Result<Self, Violation> {
        let invalid = || Violation(format!("its login flags {byte:#04x} make no sense"));
        let stage = match byte >> 2 & 3 {
            0 => Stage::Security,
            1 => Stage::Operational,
            _ => return Err(invalid()),
        };
        let continues = byte & CONTINUE != 0;
        let next = match (byte & FINAL != 0, continues, byte & 3) {
            (false, ..) => None,
            (true, false, 1) if stage == Stage::Security => Some(Stage::Operational),
            (true, false, 3) => Some(Stage::FullFeature),
            _ => return Err(invalid()),
        };
        Ok(Self {
            stage,
            next,
            continues,
        })
    }

    /// Takes the next piece of `text`, and says how it is flagged: only the last may transit.
    fn for_piece(text: &mut Outgoing, stage: Stage, next: Option<Stage>) -> (Self, Vec<u8>) {
        let piece = text.next_piece(MAX_DATA);
        let continues = !text.is_empty();
        let flags = Self {
            stage,
            next: next.filter(|_| !continues),
            continues,
        };
        (flags, piece)
    }

    fn to_byte(self) -> u8 {
        let transit = self.next.map_or(0, |next| FINAL | next as u8);
        transit | (self.stage as u8) << 2 | if self.continues { CONTINUE } else { 0 }
    }
}

/// Counts a PDU from the peer.
fn count_round(rounds: &mut usize) -> Result<(), Violation> {
    *rounds += 1;
    if *rounds > MAX_ROUNDS {
        return Err(Violation(format!(
            "the login was not over after {MAX_ROUNDS} exchanges"
        )));
    }
    Ok(())
}

fn is_security_key(key: &str) -> bool {
    key == "AuthMethod" || key.starts_with("CHAP_")
}

fn read_challenge(keys: &Keys, algorithm: Algorithm) -> Result<Challenge, Violation> {
    // A peer may print the identifier as a signed byte.
    let signed = keys.get("CHAP_I").and_then(|id| id.parse::<i8>().ok());
    Ok(Challenge {
        algorithm,
        id: signed.map_or_else(
            || keys.require_number("CHAP_I"),
            |id| Ok(id.cast_unsigned()),
        )?,
        bytes: keys.require_binary("CHAP_C")?,
    })
}

fn write_challenge(text: &mut Outgoing, challenge: &Challenge) {
    text.push("CHAP_I", challenge.id);
    text.push_binary("CHAP_C", &challenge.bytes);
}

fn write_proof(text: &mut Outgoing, challenge: &Challenge, credential: &Credential) {
    text.push("CHAP_N", &credential.user);
    text.push_binary("CHAP_R", &challenge.response(&credential.secret));
}
