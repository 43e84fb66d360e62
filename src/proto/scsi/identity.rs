//! What tells one disk from another, on whichever path it is reached.
//!
//! Users pin identities in their configs, so the rules and spellings here can never change.

use std::cmp::Reverse;

use super::defaults::Designators;
use super::{Ambiguity, Command, Inquiry, trim};
use crate::proto::Violation;
use crate::proto::fields::be16;

const LOGICAL_UNIT: u8 = 0;
const TARGET_PORT: u8 = 1;

const T10: u8 = 1;
const EUI64: u8 = 2;
const NAA: u8 = 3;
const RELATIVE_PORT: u8 = 4;
const PORT_GROUP: u8 = 5;
const SCSI_NAME: u8 = 8;

/// VPD page 0x80.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Serial(Vec<u8>);

impl Serial {
    pub const COMMAND: Command = Command::vpd("INQUIRY for the serial number", 0x80, 512);

    pub fn parse(data: &[u8]) -> Result<Self, Violation> {
        Ok(Self(trim(&Self::COMMAND.vpd_page(data)?[4..]).to_vec()))
    }
}

/// VPD page 0x83.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identification {
    /// The type and value of each designator of the LUN itself.
    designators: Vec<(u8, Vec<u8>)>,
    /// The target port group of this path.
    pub port_group: Option<u16>,
    /// Which of the target's ports this path comes through.
    pub relative_port: Option<u16>,
}

impl Identification {
    pub const COMMAND: Command = Command::vpd("INQUIRY for the identity", 0x83, 4096);

    /// Also returns the page's bytes, without whatever pads it.
    pub fn parse_with_page(data: &[u8]) -> Result<(Self, Vec<u8>), Violation> {
        Ok((Self::parse(data)?, Self::COMMAND.vpd_page(data)?.to_vec()))
    }

    /// Blank designators, and a last one that is cut short, are left out.
    pub fn parse(data: &[u8]) -> Result<Self, Violation> {
        let mut page = Self::default();
        let mut rest = &Self::COMMAND.vpd_page(data)?[4..];
        while let [_, kind, _, length, tail @ ..] = rest
            && let Some((value, tail)) = tail.split_at_checked((*length).into())
        {
            match (kind >> 4 & 3, kind & 0xf) {
                (LOGICAL_UNIT, kind) if !trim(value).is_empty() => {
                    page.designators.push((kind, value.to_vec()));
                }
                (TARGET_PORT, RELATIVE_PORT) => page.relative_port = be16(value, 2),
                (TARGET_PORT, PORT_GROUP) => page.port_group = be16(value, 2),
                _ => {}
            }
            rest = tail;
        }
        Ok(page)
    }

    /// The longest of a type, and of those the lowest, so that their order does not matter.
    fn best(&self, kind: u8) -> Option<&[u8]> {
        let of_kind = self.designators.iter().filter(|each| each.0 == kind);
        of_kind
            .map(|each| &*each.1)
            .min_by_key(|&value| (Reverse(value.len()), value))
    }

    /// Whether the serial number has a part in the identity, or in how far that is trusted.
    pub fn needs_serial(&self, inquiry: &Inquiry) -> bool {
        let has = |kind| self.best(kind).is_some();
        ![NAA, EUI64, SCSI_NAME, T10].into_iter().any(has)
            || self.is_from_tgt()
            || inquiry.has(super::Quirk::IdentityFromName)
    }

    /// tgt gives a local NAA (3) made of the target's and the LUN's numbers, and a registered one
    /// (6) that keeps only the hex digits of `scsi_id`. Neither changes with `scsi_sn`.
    fn is_from_tgt(&self) -> bool {
        let has_naa = |format| {
            let is_it = |(kind, value): &(u8, Vec<u8>)| *kind == NAA && value[0] >> 4 == format;
            self.designators.iter().any(is_it)
        };
        has_naa(3)
            && self.designators.len() == 3
            && self.best(NAA).is_some_and(|naa| naa.len() == 16)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Printable ASCII without spaces or quotes, such as `naa.6001405...`.
    pub text: String,
    /// Why another disk may have it too.
    pub ambiguity: Option<Ambiguity>,
}

impl Identity {
    /// Pass the default for a page that the LUN does not have. `None`: it has no identity.
    pub fn of(inquiry: &Inquiry, page: &Identification, serial: &Serial) -> Option<Self> {
        if let Some(id) = page.best(T10).filter(|_| page.is_from_tgt()) {
            return Some(Self {
                text: format!("t10.{}/{}", printable(id), printable(&serial.0)),
                ambiguity: (id.starts_with(b"IET     ") && serial.0.starts_with(b"beaf"))
                    .then_some(Ambiguity::Tgt),
            });
        }
        let binary = |kind, prefix| Some(format!("{prefix}.{}", hex::encode(page.best(kind)?)));
        let text = |kind, prefix| Some(format!("{prefix}.{}", printable(page.best(kind)?)));
        // A serial number is unique only among the products of one vendor.
        let by_serial = || {
            let (vendor, product) = (inquiry.vendor.as_bytes(), inquiry.product.as_bytes());
            let parts = [vendor, product, &serial.0];
            (!serial.0.is_empty()).then(|| format!("serial.{}", parts.map(printable).join("/")))
        };
        let text = binary(NAA, "naa")
            .or_else(|| binary(EUI64, "eui"))
            .or_else(|| text(SCSI_NAME, "name"))
            .or_else(|| text(T10, "t10"))
            .or_else(by_serial)?;
        let names = Designators {
            naa: page.best(NAA),
            eui: page.best(EUI64),
            name: page.best(SCSI_NAME),
            t10: page.best(T10),
            serial: &serial.0,
        };
        Some(Self {
            text,
            ambiguity: Ambiguity::of(inquiry, &names),
        })
    }
}

/// Padding within the text becomes one `+`, and unusual bytes become `%NN`.
fn printable(field: &[u8]) -> String {
    let mut text = String::new();
    for &byte in trim(field) {
        match byte {
            0 | b' ' if text.ends_with('+') => {}
            0 | b' ' => text.push('+'),
            _ if byte.is_ascii_alphanumeric() || b".-_:,".contains(&byte) => text.push(byte.into()),
            _ => text += &format!("%{byte:02X}"),
        }
    }
    text
}
