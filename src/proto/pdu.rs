//! The iSCSI PDUs that the control plane handles, as they cross the seam.
//!
//! The reactor fills in DataSegmentLength and every sequence number, so they stay zero here.

use std::fmt;

use super::Violation;

pub const HEADER_SIZE: usize = 48;
/// The most data in one PDU: the limit during login, and the size of the reactor's mailboxes.
pub const MAX_DATA: usize = 8192;
/// The most in a PDU of a list of targets on TCP. istgt sends only what fits into one.
pub const MAX_DISCOVERY_DATA: u32 = 256 * 1024;
/// The value of a task tag or transfer tag that names nothing.
pub const NO_TAG: u32 = u32::MAX;

/// Goes with an initiator's opcode: the PDU takes no place in the command window.
pub const IMMEDIATE: u8 = 0x40;
/// F, or in a login T.
pub const FINAL: u8 = 0x80;
/// C: the text goes on in the next PDU.
pub const CONTINUE: u8 = 0x40;

pub mod opcode {
    pub const NOP_OUT: u8 = 0x00;
    pub const TASK_REQUEST: u8 = 0x02;
    pub const LOGIN_REQUEST: u8 = 0x03;
    pub const TEXT_REQUEST: u8 = 0x04;
    pub const LOGOUT_REQUEST: u8 = 0x06;
    pub const NOP_IN: u8 = 0x20;
    pub const LOGIN_RESPONSE: u8 = 0x23;
    pub const TEXT_RESPONSE: u8 = 0x24;
    pub const LOGOUT_RESPONSE: u8 = 0x26;
    pub const ASYNC_MESSAGE: u8 = 0x32;
    pub const REJECT: u8 = 0x3f;
}

const LUN: usize = 8;
const TASK_TAG: usize = 16;
const TRANSFER_TAG: usize = 20;

#[derive(Clone, PartialEq, Eq)]
pub struct Pdu {
    pub header: [u8; HEADER_SIZE],
    pub data: Vec<u8>,
}

impl Pdu {
    pub fn new(opcode: u8, flags: u8, task_tag: u32) -> Self {
        let mut pdu = Self {
            header: [0; HEADER_SIZE],
            data: Vec::new(),
        };
        pdu.set_field(0, [opcode, flags]);
        pdu.set_field(TASK_TAG, task_tag.to_be_bytes());
        pdu
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Violation> {
        Self::from_bytes_within(bytes, MAX_DATA)
    }

    pub fn from_bytes_within(bytes: &[u8], max_data: usize) -> Result<Self, Violation> {
        match bytes.split_first_chunk() {
            Some((header, data)) if data.len() <= max_data => Ok(Self {
                header: *header,
                data: data.to_vec(),
            }),
            _ => Err(Violation(format!(
                "a PDU of {} bytes is not a header and at most {max_data} bytes of data",
                bytes.len()
            ))),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.header[..], &self.data].concat()
    }

    /// Without the [`IMMEDIATE`] bit.
    pub fn opcode(&self) -> u8 {
        self.header[0] & 0x3f
    }

    pub fn has_flag(&self, flag: u8) -> bool {
        self.header[1] & flag != 0
    }

    pub fn task_tag(&self) -> u32 {
        u32::from_be_bytes(self.field(TASK_TAG))
    }

    pub fn transfer_tag(&self) -> u32 {
        u32::from_be_bytes(self.field(TRANSFER_TAG))
    }

    pub fn with_transfer_tag(mut self, tag: u32) -> Self {
        self.set_field(TRANSFER_TAG, tag.to_be_bytes());
        self
    }

    /// Echoes the transfer tag of a target's PDU, and the LUN field that belongs to it.
    pub fn answering(mut self, other: &Self) -> Self {
        self.set_field(LUN, other.field::<8>(LUN));
        self.with_transfer_tag(other.transfer_tag())
    }

    pub fn with_data(self, data: Vec<u8>) -> Self {
        Self { data, ..self }
    }

    pub(super) fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.header[offset + index])
    }

    pub(super) fn set_field<const N: usize>(&mut self, offset: usize, value: [u8; N]) {
        self.header[offset..offset + N].copy_from_slice(&value);
    }
}

/// Leaves out the data: a CHAP exchange in a log would allow guessing the secret offline.
impl fmt::Debug for Pdu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = hex::encode(self.header);
        write!(formatter, "Pdu({header}, {} bytes)", self.data.len())
    }
}
