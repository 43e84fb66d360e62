//! REPORT and SET TARGET PORT GROUPS: which paths a LUN wants to be reached by.

use std::fmt;

use super::Command;
use crate::proto::Violation;
use crate::proto::fields::length32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessState {
    Optimized,
    NonOptimized,
    Standby,
    Unavailable,
    Offline,
    Transitioning,
}

impl AccessState {
    fn from_code(code: u8) -> Self {
        match code {
            0x0 => Self::Optimized,
            // 4 means that it depends on the block, and any block can be reached.
            0x1 | 0x4 => Self::NonOptimized,
            0x2 => Self::Standby,
            0xe => Self::Offline,
            0xf => Self::Transitioning,
            _ => Self::Unavailable,
        }
    }

    pub fn takes_io(self) -> bool {
        matches!(self, Self::Optimized | Self::NonOptimized)
    }
}

impl fmt::Display for AccessState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Optimized => "optimized",
            Self::NonOptimized => "non-optimized",
            Self::Standby => "standby",
            Self::Unavailable => "unavailable",
            Self::Offline => "offline",
            Self::Transitioning => "transitioning",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct PortGroup {
    id: u16,
    state: AccessState,
    is_preferred: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortGroups(Vec<PortGroup>);

impl PortGroups {
    pub const COMMAND: Command =
        Command::new("REPORT TARGET PORT GROUPS", &[0xa3, 0x0a], 16384).allocating(9);

    pub fn parse(data: &[u8]) -> Result<Self, Violation> {
        let length = length32(data, 0).ok_or_else(|| Self::COMMAND.malformed())?;
        let mut rest = &data[4..][..length.min(data.len() - 4)];
        // The extended header, which a target may send unasked. No descriptor starts with these bits.
        if rest.first().is_some_and(|format| format & 0x70 == 0x10) {
            rest = rest.get(4..).unwrap_or_default();
        }
        let mut groups = Vec::new();
        while let &[state, _, high, low, _, _, _, ports, ..] = rest {
            groups.push(PortGroup {
                id: u16::from_be_bytes([high, low]),
                state: AccessState::from_code(state & 0xf),
                is_preferred: state & 0x80 != 0,
            });
            rest = rest.get(8 + 4 * usize::from(ports)..).unwrap_or_default();
        }
        Ok(Self(groups))
    }

    /// The state of a path's group, which its [`super::Identification`] names.
    pub fn state(&self, group: u16) -> Option<AccessState> {
        let found = self.0.iter().find(|each| each.id == group);
        found.map(|each| each.state)
    }

    pub fn is_preferred(&self, group: u16) -> bool {
        (self.0.iter()).any(|each| each.id == group && each.is_preferred)
    }

    pub fn is_any_transitioning(&self) -> bool {
        (self.0.iter()).any(|each| each.state == AccessState::Transitioning)
    }

    /// Those that take I/O.
    pub fn active(&self) -> Vec<u16> {
        let active = self.0.iter().filter(|each| each.state.takes_io());
        active.map(|each| each.id).collect()
    }

    /// The command that makes a group optimized, and its parameter list. As with Linux, the target
    /// decides what becomes of the other groups.
    pub fn activating(group: u16) -> (Command, [u8; 8]) {
        let [high, low] = group.to_be_bytes();
        let command = Command::new("SET TARGET PORT GROUPS", &[0xa4, 0x0a], 8).allocating(9);
        (command, [0, 0, 0, 0, 0, 0, high, low])
    }
}
