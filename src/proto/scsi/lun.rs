//! LUNs as the wire has them, and REPORT LUNS.

use super::Command;
use crate::proto::Violation;
use crate::proto::fields::{be32, length32};

const FLAT_ADDRESSING: u16 = 0x4000;
const NUMBER_MASK: u16 = 0x3fff;

/// The eight bytes that address a LUN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LunId(pub [u8; 8]);

impl LunId {
    /// Takes REPORT LUNS even where there is no such LUN.
    pub const ZERO: Self = Self([0; 8]);

    /// The standard's form, for a target that does not list its LUNs. Above 255 targets differ, so
    /// prefer [`LunList::find`].
    pub fn from_number(number: u16) -> Self {
        let method = if number > 255 { FLAT_ADDRESSING } else { 0 };
        Self((u64::from(method | number & NUMBER_MASK) << 48).to_be_bytes())
    }

    /// The number that the administrator gave it, unless it has several levels or is well known.
    /// Above 255 tgt uses flat addressing, and LIO lets the number run into the bus field.
    pub fn number(self) -> Option<u16> {
        let [high, low, rest @ ..] = self.0;
        (high >> 7 == 0 && rest == [0; 6]).then_some(u16::from_be_bytes([high, low]) & NUMBER_MASK)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LunList {
    /// In order of their numbers, each number once.
    pub luns: Vec<(u16, LunId)>,
    /// How many were listed that no number can name.
    pub skipped: usize,
}

impl LunList {
    /// Enough for 511 LUNs. If there are more, [`Self::command_for_all`] says so.
    pub const COMMAND: Command = Self::command(4096);
    /// Enough for every LUN that has a number.
    const LONGEST: u32 = 256 * 1024;

    const fn command(length: u32) -> Command {
        Command::new("REPORT LUNS", &[0xa0], length).allocating(9)
    }

    /// If this answer to [`Self::COMMAND`] is cut. It asks for no more than is there, as Linux does.
    pub fn command_for_all(data: &[u8]) -> Option<Command> {
        let length = be32(data, 0)?.saturating_add(8);
        (length > Self::COMMAND.length).then(|| Self::command(length.min(Self::LONGEST)))
    }

    /// Takes as much of a cut list as there is.
    pub fn parse(data: &[u8]) -> Result<Self, Violation> {
        let (length, list) = length32(data, 0)
            .zip(data.get(8..))
            .ok_or_else(|| Self::COMMAND.malformed())?;
        let ids = list[..length.min(list.len())].as_chunks().0;
        let numbered = |&id| Some((LunId(id).number()?, LunId(id)));
        let mut luns: Vec<_> = ids.iter().filter_map(numbered).collect();
        let skipped = ids.len() - luns.len();
        luns.sort_unstable();
        luns.dedup_by_key(|(number, _)| *number);
        Ok(Self { luns, skipped })
    }

    pub fn find(&self, number: u16) -> Option<LunId> {
        let index = self.luns.binary_search_by_key(&number, |lun| lun.0).ok()?;
        Some(self.luns[index].1)
    }
}
