//! A store's serial number, and its record in the state folder. Initiators resend writes to any disk
//! with an identity that they know, so a different store must never inherit one.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tracing::warn;

use crate::engine::disk::file_handle;
use crate::state::{Record, StateDir};
use crate::text::escape_path;

/// Keyed by path, so that a disk keeps its identity under another LUN or target.
const STORES: Record = Record {
    folder: "stores",
    version: 1,
};

pub fn random() -> io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(bytes)
}

/// Distinguishes a file from one that replaces it. Inode numbers alone are reused, and device numbers
/// change.
pub fn file_fingerprint(path: &Path, metadata: &Metadata) -> String {
    let created = metadata.created().ok();
    let born = created.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    // A handle holds the inode's generation, but on some file systems it does not outlast a mount.
    if born.is_none()
        && let Some(handle) = file_handle(path)
    {
        return format!("inode {}, handle {}", metadata.ino(), hex::encode(handle));
    }
    let born = born.unwrap_or_default().as_nanos();
    format!("inode {}, born {born}", metadata.ino())
}

/// Lets a new file be created at `path`, if the one that was served from there has been deleted. The salt
/// stays, so the old store gets its identity back if it was only out of reach. This blocks.
pub fn expect_new_store(state: &StateDir, path: &Path) -> io::Result<()> {
    match StoreRecord::load(Some(state), path)? {
        Some(mut last) if !path.try_exists()? => {
            (last.fingerprint, last.size) = (String::new(), 0);
            last.save(Some(state))
        }
        _ => Ok(()),
    }
}

/// What was last served from a path.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreRecord {
    #[serde(skip)]
    key: String,
    #[serde(with = "hex")]
    salt: [u8; 16],
    pub fingerprint: String,
    pub size: u64,
    /// Set once the store has been seen to shrink: how much of it is known to be left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intact: Option<u64>,
}

impl StoreRecord {
    pub fn load(state: Option<&StateDir>, path: &Path) -> io::Result<Option<Self>> {
        let key = path.to_string_lossy().into_owned();
        let found = state.map_or(Ok(None), |state| state.read(STORES, &key));
        let found = found.map_err(io::Error::other)?;
        Ok(found.map(|found| Self { key, ..found }))
    }

    /// False after [`expect_new_store`].
    pub fn has_store(&self) -> bool {
        !self.fingerprint.is_empty()
    }

    /// The file that holds this record.
    pub fn file(&self, state: &StateDir) -> PathBuf {
        state.file(STORES, &self.key)
    }

    /// The record for a store at `path` that is not the disk that `last` describes.
    pub fn for_new_disk(
        last: Option<&Self>,
        path: &Path,
        fingerprint: String,
        size: u64,
    ) -> io::Result<Self> {
        let shown = escape_path(path);
        let salt = match last {
            None => random()?,
            Some(last) if last.fingerprint != fingerprint => {
                if last.has_store() {
                    warn!("{shown} is not the store that was last served from there");
                }
                // With the same salt, the old store gets its identity back if it returns.
                match last.intact {
                    None => last.salt,
                    Some(_) => random()?,
                }
            }
            Some(_) => {
                warn!("{shown} has been cut short since it was last served, so it is a new disk");
                random()?
            }
        };
        Ok(Self {
            key: path.to_string_lossy().into_owned(),
            salt,
            fingerprint,
            size,
            intact: None,
        })
    }

    pub fn with_size(&self, size: u64) -> Self {
        Self {
            size,
            ..self.clone()
        }
    }

    /// What must be remembered of a store of which only the first `intact` bytes are left.
    pub fn shrunk_to(mut self, intact: u64) -> Self {
        self.intact = Some(intact);
        self
    }

    pub fn save(&self, state: Option<&StateDir>) -> io::Result<()> {
        match (state, self.intact) {
            (None, _) => Ok(()),
            (Some(state), None) => state.write(STORES, &self.key, self),
            // A full disk is a likely reason for someone to truncate a file.
            (Some(state), Some(_)) => state.write_urgently(STORES, &self.key, self),
        }
        .map_err(io::Error::other)
    }

    /// Hosts name the disk by it, so this rule can never change.
    pub fn serial(&self) -> String {
        let salted = [&self.salt[..], self.fingerprint.as_bytes()].concat();
        hex::encode(&Sha256::digest(salted)[..16])
    }
}
