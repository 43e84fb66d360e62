//! What the sources of a config may not have in common, such as a name, a store or a port.
//!
//! A source is a file, or an object that a command has added. Each is validated by itself, and lists its
//! claims. So one object can be checked against all others without a look at each of them.

use std::collections::{BTreeMap, HashMap};

use super::{Diagnostic, ObjectName};

pub struct Claim {
    pub key: String,
    /// Sources may share a key if they give it the same value. `None`: they may not.
    pub value: Option<String>,
    /// The error if another source has the key. Its problem goes on with "in" and that source.
    pub conflict: Diagnostic,
}

struct Holder {
    value: Option<String>,
    location: String,
}

/// By key, and then by object. `None` stands for the first file that has the key.
#[derive(Default)]
pub struct Claims(HashMap<String, BTreeMap<Option<ObjectName>, Holder>>);

impl Claims {
    /// An object does not conflict with its own earlier settings.
    pub fn conflicts(&self, owner: Option<&ObjectName>, claims: &[Claim]) -> Vec<Diagnostic> {
        let conflict = |claim: &Claim| {
            let mut holders = self.0.get(&claim.key)?.iter();
            let (other, holder) =
                holders.find(|(other, _)| owner.is_none() || other.as_ref() != owner)?;
            if claim.value.is_some() && claim.value == holder.value {
                return None;
            }
            let mut error = claim.conflict.clone();
            error.problem += &match other {
                Some(object) => {
                    format!(" in {object}, which a command added ({})", holder.location)
                }
                None => format!(" in {}", holder.location),
            };
            Some(error)
        };
        let mut errors = Vec::from_iter(claims.iter().filter_map(conflict));
        // The later conflicts of a section usually follow from its first.
        errors.dedup_by(|later, first| later.key.0.get(..2) == first.key.0.get(..2));
        errors
    }

    /// Returns the keys, for [`Self::release`].
    pub fn insert(&mut self, owner: Option<&ObjectName>, claims: Vec<Claim>) -> Vec<String> {
        let insert = |claim: Claim| {
            let holders = self.0.entry(claim.key.clone()).or_default();
            holders.entry(owner.cloned()).or_insert(Holder {
                value: claim.value,
                location: claim.conflict.location(),
            });
            claim.key
        };
        claims.into_iter().map(insert).collect()
    }

    pub fn release(&mut self, owner: &ObjectName, keys: &[String]) {
        let owner = Some(owner.clone());
        for key in keys {
            if let Some(holders) = self.0.get_mut(key) {
                holders.remove(&owner);
                if holders.is_empty() {
                    self.0.remove(key);
                }
            }
        }
    }
}
