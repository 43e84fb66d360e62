//! An object that a command has added: an export, a target, a LUN or an entry of `allow`.
//!
//! The control protocol and the state folder both use these types, so their fields cannot change.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Invalid;
use super::names::parse_own_target_name;
use super::{parse_initiator_id, refuse_url_with_secret};
use crate::text::{HIDDEN, escape, quote};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum ObjectName {
    Export { name: String },
    Target { name: String },
    Lun { target: String, id: u16 },
    Allow { target: String, name: String },
}

impl ObjectName {
    /// The one spelling of all that mean this object.
    pub fn normalized(&self) -> Result<Self, Invalid> {
        let lowered = |name: &str| {
            refuse_url_with_secret(name)?;
            parse_own_target_name(name.trim()).map(|name| name.to_lowercase())
        };
        Ok(match self {
            Self::Export { name } => refuse_url_with_secret(name).map(|()| self.clone())?,
            Self::Target { name } => Self::Target {
                name: lowered(name)?,
            },
            Self::Lun { target, id } => Self::Lun {
                target: lowered(target)?,
                id: *id,
            },
            Self::Allow { target, name } => Self::Allow {
                target: lowered(target)?,
                name: parse_initiator_id(name.trim())?.to_string(),
            },
        })
    }

    /// The target that it is, or that it belongs to.
    pub fn target(&self) -> Option<&str> {
        match self {
            Self::Export { .. } => None,
            Self::Target { name } => Some(name),
            Self::Lun { target, .. } | Self::Allow { target, .. } => Some(target),
        }
    }

    /// The key that names it in a config, with its value.
    pub(super) fn key(&self) -> (&'static str, Value) {
        match self {
            Self::Lun { id, .. } => ("id", (*id).into()),
            Self::Export { name } | Self::Target { name } | Self::Allow { name, .. } => {
                ("name", name.as_str().into())
            }
        }
    }
}

/// Safe to print.
impl fmt::Display for ObjectName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Export { name } => write!(out, "export {}", quote(name)),
            Self::Target { name } => write!(out, "target {}", escape(name)),
            Self::Lun { target, id } => write!(out, "LUN {id} of {}", escape(target)),
            Self::Allow { target, name } => {
                write!(out, "the access of {} to {}", quote(name), escape(target))
            }
        }
    }
}

/// The keys of an object's section in a config, but for the one that names it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings(pub Map<String, Value>);

/// Only the keys, since a value may be a secret.
impl fmt::Debug for Settings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_set().entries(self.0.keys()).finish()
    }
}

/// Whether a key's value is a secret itself, and not the name of a file.
pub fn is_secret_key(key: &str) -> bool {
    key == "secret" || key.ends_with("_secret")
}

impl Settings {
    pub fn hide_secrets(&mut self) {
        fn hide(table: &mut Map<String, Value>) {
            for (key, value) in table {
                match value {
                    _ if is_secret_key(key) => *value = HIDDEN.into(),
                    Value::Object(inner) => hide(inner),
                    _ => {}
                }
            }
        }
        hide(&mut self.0);
    }

    /// The keys that only one of the two has, or that they write differently.
    pub fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let keys = self.0.keys().chain(other.0.keys()).map(String::as_str);
        keys.filter(|&key| self.0.get(key) != other.0.get(key))
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// As it was typed.
    #[serde(rename = "object")]
    pub name: ObjectName,
    pub settings: Settings,
}
