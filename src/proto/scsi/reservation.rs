//! Persistent reservations (SPC-4): keys, types, and the commands that read and change them.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;

use serde::de::value::StrDeserializer;
use serde::{Deserialize, Serialize};

use super::Command;
use crate::proto::Violation;
use crate::proto::fields::{be32, be64, length32};
use crate::text::quote;

/// What a host registers. It is written in hexadecimal, as sg_persist takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Key(pub NonZeroU64);

impl Key {
    pub fn new(value: u64) -> Option<Self> {
        NonZeroU64::new(value).map(Self)
    }
}

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.strip_prefix("0x").unwrap_or(&lower);
        let value = u64::from_str_radix(digits, 16).ok();
        let value = value.filter(|_| !digits.starts_with('+'));
        value.and_then(Self::new).ok_or_else(|| {
            let text = quote(text);
            format!(
                "{text} is not a key; give up to 16 hexadecimal digits, not all zero, such as 0x1"
            )
        })
    }
}

impl TryFrom<String> for Key {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        key.to_string()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Type {
    WriteExclusive = 1,
    ExclusiveAccess = 3,
    #[default]
    WriteExclusiveRegistrantsOnly = 5,
    ExclusiveAccessRegistrantsOnly = 6,
    WriteExclusiveAllRegistrants = 7,
    ExclusiveAccessAllRegistrants = 8,
}

impl Type {
    const ALL: [Self; 6] = [
        Self::WriteExclusive,
        Self::ExclusiveAccess,
        Self::WriteExclusiveRegistrantsOnly,
        Self::ExclusiveAccessRegistrantsOnly,
        Self::WriteExclusiveAllRegistrants,
        Self::ExclusiveAccessAllRegistrants,
    ];

    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|each| *each as u8 == code)
    }

    /// Whether other I_T nexuses than the holder may write, if they are registered.
    pub fn admits_registrants(self) -> bool {
        self as u8 >= Self::WriteExclusiveRegistrantsOnly as u8
    }

    pub fn is_held_by_all(self) -> bool {
        self as u8 >= Self::WriteExclusiveAllRegistrants as u8
    }
}

/// Takes a name, or SPC's number for it.
impl FromStr for Type {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let named = Self::deserialize(StrDeserializer::<serde::de::value::Error>::new(&name));
        let numbered = name.parse().ok().and_then(Self::from_code);
        named.ok().or(numbered).ok_or_else(|| {
            let all = Self::ALL.map(|each| format!("{each} ({})", each as u8));
            format!("the types are {}", all.join(", "))
        })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The answer to READ KEYS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keys {
    /// Rises by one with each change of the registrations.
    pub generation: u32,
    /// One for each registration.
    pub keys: Vec<Key>,
}

impl Keys {
    pub const COMMAND: Command = Command::new("READ KEYS", &[0x5e, 0x00], 8192).allocating(8);

    /// A list that is cut short is refused, since it would make a key look preempted.
    pub fn parse(data: &[u8]) -> Result<Self, Violation> {
        let list = length32(data, 4).and_then(|length| data[8..].get(..length));
        match be32(data, 0).zip(list.map(<[u8]>::as_chunks)) {
            Some((generation, (keys, []))) => Ok(Self {
                generation,
                keys: Vec::from_iter(
                    keys.iter()
                        .filter_map(|it| Key::new(u64::from_be_bytes(*it))),
                ),
            }),
            _ => Err(Self::COMMAND.malformed()),
        }
    }

    pub fn count(&self, key: Key) -> usize {
        self.keys.iter().filter(|each| **each == key).count()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    /// `None` if all registrants hold it.
    pub key: Option<Key>,
    #[serde(rename = "type")]
    pub kind: Type,
}

impl Reservation {
    pub const COMMAND: Command = Command::new("READ RESERVATION", &[0x5e, 0x01], 24).allocating(8);

    pub fn parse(data: &[u8]) -> Result<Option<Self>, Violation> {
        if length32(data, 4) == Some(0) {
            return Ok(None);
        }
        let kind = data.get(21).and_then(|byte| Type::from_code(byte & 0x0f));
        let (key, kind) = (be64(data, 8).zip(kind)).ok_or_else(|| Self::COMMAND.malformed())?;
        let key = Key::new(key).filter(|_| !kind.is_held_by_all());
        Ok(Some(Self { key, kind }))
    }

    /// For a key that is registered.
    pub fn is_held_by(self, key: Key) -> bool {
        self.kind.is_held_by_all() || self.key == Some(key)
    }
}

impl fmt::Display for Reservation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.key {
            Some(key) => write!(formatter, "{}, held by {key}", self.kind),
            None => self.kind.fmt(formatter),
        }
    }
}

/// A command with its parameter list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order {
    pub command: Command,
    pub parameters: Vec<u8>,
}

impl Order {
    const PREEMPT_AND_ABORT: u8 = 5;

    fn new(name: &'static str, action: u8, kind: Option<Type>, keys: [Option<Key>; 2]) -> Self {
        let kind = kind.map_or(0, |kind| kind as u8);
        let keys = keys.map(|key| key.map_or(0, |key| key.0.get()).to_be_bytes());
        Self {
            command: Command::new(name, &[0x5f, action, kind], 24).allocating(8),
            parameters: [keys[0], keys[1], [0; 8]].concat(),
        }
    }

    /// APTPL asks that the LUN's registrations outlast a power loss. The latest registration decides that.
    fn with_aptpl(mut self, aptpl: bool) -> Self {
        self.parameters[20] = aptpl.into();
        self
    }

    /// Registers the nexus under `key`, whatever it had before.
    pub fn register(key: Key, aptpl: bool) -> Self {
        Self::new("REGISTER", 6, None, [None, Some(key)]).with_aptpl(aptpl)
    }

    /// Succeeds only on a nexus that is registered under `key`, and leaves it so.
    pub fn confirm(key: Key, aptpl: bool) -> Self {
        Self::new("REGISTER", 0, None, [Some(key), Some(key)]).with_aptpl(aptpl)
    }

    /// It meets a conflict on a nexus that is not registered under `key`.
    pub fn unregister(key: Key, aptpl: bool) -> Self {
        Self::new("REGISTER", 0, None, [Some(key), None]).with_aptpl(aptpl)
    }

    pub fn reserve(key: Key, kind: Type) -> Self {
        Self::new("RESERVE", 1, Some(kind), [Some(key), None])
    }

    /// It succeeds and does nothing on a nexus that is not the holder.
    pub fn release(key: Key, kind: Type) -> Self {
        Self::new("RELEASE", 2, Some(kind), [Some(key), None])
    }

    pub fn clear(key: Key) -> Self {
        Self::new("CLEAR", 3, None, [Some(key), None])
    }

    /// If `victim` holds the reservation, the nexus takes it over as one of this type.
    pub fn preempt(key: Key, victim: Key, kind: Type, abort: bool) -> Self {
        let (name, action) = match abort {
            true => ("PREEMPT AND ABORT", Self::PREEMPT_AND_ABORT),
            false => ("PREEMPT", 4),
        };
        Self::new(name, action, Some(kind), [Some(key), Some(victim)])
    }

    /// From the holder, to the iSCSI initiator port `name` at this relative target port. Both stay registered.
    pub fn move_to(key: Key, aptpl: bool, port: u16, name: &str) -> Self {
        const ISCSI_PORT: u8 = 0x45;
        let mut name = name.as_bytes().to_vec();
        name.resize((name.len() + 1).next_multiple_of(4), 0);
        let length = u16::try_from(name.len()).unwrap_or(u16::MAX);
        let key = key.0.get().to_be_bytes();
        let parameters = [
            &key[..],
            &key,
            &[0, aptpl.into()],
            &port.to_be_bytes(),
            &(u32::from(length) + 4).to_be_bytes(),
            &[ISCSI_PORT, 0],
            &length.to_be_bytes(),
            &name,
        ];
        let command = Command::new("REGISTER AND MOVE", &[0x5f, 7], u32::from(length) + 28);
        Self {
            command: command.allocating(8),
            parameters: parameters.concat(),
        }
    }

    /// Meets a conflict wherever a write would, and changes nothing: its list is too short to be valid.
    pub fn write_test() -> Self {
        Self {
            command: Command::new("MODE SELECT", &[0x15, 0x10], 2).allocating(4),
            parameters: vec![0; 2],
        }
    }

    /// Such a command ends only once the target's store has ended the writes of the preempted host.
    pub fn aborts_commands(&self) -> bool {
        self.command.cdb[..2] == [0x5f, Self::PREEMPT_AND_ABORT]
    }
}

impl From<Command> for Order {
    fn from(command: Command) -> Self {
        let parameters = Vec::new();
        Self {
            command,
            parameters,
        }
    }
}
