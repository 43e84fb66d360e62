//! The SCSI commands that probe a LUN (SPC-4, SBC-3), and their answers.
//!
//! Each type has the `COMMAND` that fetches it, and a `parse` that takes any bytes.

mod alua;
mod capacity;
mod defaults;
mod gateway;
mod identity;
mod inquiry;
mod lun;
mod mode;
mod outcome;
mod quirks;
pub mod reservation;

pub use alua::{AccessState, PortGroups};
pub use capacity::{BlockLimits, Capacity, Provisioning};
pub use defaults::Ambiguity;
pub use gateway::{Gateway, GatewayPage};
pub use identity::{Identification, Identity, Serial};
pub use inquiry::{Inquiry, SupportedPages};
pub use lun::{LunId, LunList};
pub use mode::{Mode, WriteCache};
pub use outcome::Outcome;
pub use quirks::{LinkLimits, Protocol, Quirk};

use super::Violation;
use super::fields::be16;

pub type Parse<T> = fn(&[u8]) -> Result<T, Violation>;

/// A command that moves at most `length` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command {
    /// For messages.
    pub name: &'static str,
    pub cdb: [u8; 16],
    pub length: u32,
}

impl Command {
    pub const TEST_UNIT_READY: Self = Self::new("TEST UNIT READY", &[0x00], 0);
    pub const START_UNIT: Self = Self::new("START UNIT", &[0x1b, 0, 0, 0, 0x01], 0);
    /// With IMMED: it is answered before the LUN has started.
    pub const START_UNIT_AT_ONCE: Self = Self::new("START UNIT", &[0x1b, 0x01, 0, 0, 0x01], 0);

    const fn new(name: &'static str, start: &[u8], length: u32) -> Self {
        let mut cdb = [0; 16];
        cdb.split_at_mut(start.len()).0.copy_from_slice(start);
        Self { name, cdb, length }
    }

    /// Puts the length in the CDB's allocation length field, whose last byte is at `end`.
    const fn allocating(mut self, end: usize) -> Self {
        let (mut index, mut rest) = (end, self.length);
        while rest != 0 {
            self.cdb[index] = rest.to_le_bytes()[0];
            (index, rest) = (index - 1, rest >> 8);
        }
        self
    }

    const fn vpd(name: &'static str, page: u8, length: u32) -> Self {
        Self::new(name, &[0x12, 0x01, page], length).allocating(4)
    }

    /// Asks for the same VPD page, with an allocation length that fits one byte.
    pub fn short_vpd(&self) -> Self {
        Self::vpd(self.name, self.cdb[2], 255)
    }

    pub fn is_whole_vpd(data: &[u8]) -> bool {
        be16(data, 2).is_some_and(|length| 4 + usize::from(length) <= data.len())
    }

    fn malformed(&self) -> Violation {
        Violation(format!("its answer to {} is malformed", self.name))
    }

    /// The page that this INQUIRY asked for, header included, without whatever pads it.
    fn vpd_page<'a>(&self, data: &'a [u8]) -> Result<&'a [u8], Violation> {
        let length = be16(data, 2).filter(|_| data[1] == self.cdb[2]);
        let end = 4 + usize::from(length.ok_or_else(|| self.malformed())?);
        Ok(&data[..end.min(data.len())])
    }
}

/// A text field without the spaces and zeros that pad it.
fn trim(field: &[u8]) -> &[u8] {
    let is_text = |byte: &u8| !matches!(byte, 0 | b' ');
    let end = field.iter().rposition(is_text).map_or(0, |last| last + 1);
    &field[field.iter().position(is_text).unwrap_or(0)..end]
}
