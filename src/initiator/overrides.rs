//! What the rest of the daemon asks of exports, beyond their config.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::{self, Hold};

#[derive(Default)]
pub struct Overrides {
    /// The disk that an export's block device belongs to. A pin in the config goes first.
    pub identities: BTreeMap<String, String>,
    pub holds: BTreeMap<String, Hold>,
}

impl Overrides {
    /// `is_unmistakable` says whether a device of the export's name can only be that export's.
    pub fn apply(
        &self,
        mut export: Arc<config::Export>,
        is_unmistakable: impl FnOnce() -> bool,
    ) -> Arc<config::Export> {
        if let (None, Some(identity)) = (&export.identity, self.identities.get(&export.name))
            && is_unmistakable()
        {
            Arc::make_mut(&mut export).identity = Some(identity.clone());
        }
        if let Some(&hold) = self.holds.get(&export.name) {
            Arc::make_mut(&mut export).options.hold = hold;
        }
        export
    }
}
