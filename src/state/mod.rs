//! The state folder: what the daemon must remember across restarts.
//!
//! Each record is a JSON file, `{"version": N, "data": ...}`, that is replaced atomically. A
//! record of a version that this build does not know is neither read nor overwritten.

#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::fs::{FlockOperation, flock};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::config::Initiator;
use crate::text::{escape, escape_path};

const IDENTITY: Record = Record {
    folder: "",
    version: 1,
};
const IDENTITY_KEY: &str = "identity";

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("cannot {action} {}: {cause}; `state_dir` must be a folder that iserd may write to", escape_path(.path))]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("the state folder {} is in use by {holder}; stop that daemon, or give this one its own `state_dir`", escape_path(.path))]
    Locked { path: PathBuf, holder: String },
    #[error("{} has version {found}, but this iserd knows version {known}; run the release that wrote it", escape_path(.path))]
    Version {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    #[error("{} is damaged: {}; restore it from a backup, or remove it to forget what it held", escape_path(.path), escape(&.cause.to_string()))]
    Damaged {
        path: PathBuf,
        cause: serde_json::Error,
    },
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> StateError {
    move |cause| StateError::Io {
        action,
        path: path.to_owned(),
        cause,
    }
}

/// A kind of record: the sub-folder that holds them, and the version of their format.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub folder: &'static str,
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    data: T,
}

impl Record {
    fn path(self, root: &Path, key: &str) -> PathBuf {
        root.join(self.folder).join(file_name(key) + ".json")
    }

    fn read<T: DeserializeOwned>(self, path: &Path) -> Result<Option<T>, StateError> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.map_err(failed("read", path))?,
        };
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let damaged = |cause| StateError::Damaged {
            path: path.to_owned(),
            cause,
        };
        let Header { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
        if version != self.version {
            return Err(StateError::Version {
                path: path.to_owned(),
                found: version,
                known: self.version,
            });
        }
        let envelope: Envelope<T> = serde_json::from_slice(&bytes).map_err(damaged)?;
        Ok(Some(envelope.data))
    }
}

/// The state folder, locked until the last clone is dropped. Its methods wait for the disk.
#[derive(Clone, Debug)]
pub struct StateDir {
    path: PathBuf,
    /// Holds the lock against other daemons. The mutex orders this daemon's own writers.
    lock: Arc<Mutex<File>>,
}

impl StateDir {
    /// Creates the folder if need be, open to its owner only, and locks it.
    pub fn open(path: &Path) -> Result<Self, StateError> {
        create_folder(path)?;
        let lock_path = path.join("lock");
        let mut lock = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&lock_path)
            .map_err(failed("open", &lock_path))?;
        match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::WOULDBLOCK) => {
                return Err(StateError::Locked {
                    path: path.to_owned(),
                    holder: lock_holder(&mut lock),
                });
            }
            other => other
                .map_err(io::Error::from)
                .map_err(failed("lock", &lock_path))?,
        }
        // Padded, so that it covers whatever an earlier holder wrote.
        let pid = format!("{:<10}\n", std::process::id());
        lock.write_all_at(pid.as_bytes(), 0)
            .map_err(failed("write", &lock_path))?;
        Ok(Self {
            path: path.to_owned(),
            lock: Arc::new(Mutex::new(lock)),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file that holds the record under `key`, for a message.
    pub fn file(&self, record: Record, key: &str) -> PathBuf {
        record.path(&self.path, key)
    }

    /// The record under `key`, which may be any text.
    pub fn read<T: DeserializeOwned>(
        &self,
        record: Record,
        key: &str,
    ) -> Result<Option<T>, StateError> {
        record.read(&record.path(&self.path, key))
    }

    /// Every record of a kind, in no particular order. Keys are not returned, so a record that
    /// needs its key must hold it.
    pub fn read_all<T: DeserializeOwned>(&self, record: Record) -> Result<Vec<T>, StateError> {
        let folder = self.path.join(record.folder);
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.map_err(failed("list", &folder))?,
        };
        let mut all = Vec::new();
        for entry in entries {
            let path = entry.map_err(failed("list", &folder))?.path();
            if path
                .extension()
                .is_some_and(|extension| extension == "json")
            {
                all.extend(record.read(&path)?);
            }
        }
        Ok(all)
    }

    /// Replaces the record under `key`. It is on stable storage when this returns.
    pub fn write<T: Serialize>(
        &self,
        record: Record,
        key: &str,
        data: &T,
    ) -> Result<(), StateError> {
        let _writing = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        let path = record.path(&self.path, key);
        record.read::<IgnoredAny>(&path)?;
        let folder = self.path.join(record.folder);
        create_folder(&folder)?;
        let temporary = path.with_extension("new");
        let replace = || {
            let mut bytes = serde_json::to_vec_pretty(&Envelope {
                version: record.version,
                data,
            })?;
            bytes.push(b'\n');
            let mut file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&temporary)?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            fs::rename(&temporary, &path)
        };
        replace().map_err(failed("write", &path))?;
        sync_folder(&folder)
    }

    /// Removes the record under `key`, if there is one.
    pub fn remove(&self, record: Record, key: &str) -> Result<(), StateError> {
        let _writing = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        let path = record.path(&self.path, key);
        if record.read::<IgnoredAny>(&path)?.is_none() {
            return Ok(());
        }
        fs::remove_file(&path).map_err(failed("remove", &path))?;
        sync_folder(&self.path.join(record.folder))
    }

    /// Gives a record another key, which takes no room on the disk. Returns whether there was one.
    pub fn rename(&self, record: Record, from: &str, to: &str) -> Result<bool, StateError> {
        let _writing = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        let path = record.path(&self.path, from);
        match fs::rename(&path, record.path(&self.path, to)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            other => other.map_err(failed("rename", &path))?,
        }
        sync_folder(&self.path.join(record.folder)).map(|()| true)
    }

    /// The daemon's identity. The default is stored on first use, so that it outlives a change of
    /// host name or a move of the folder.
    pub fn identity(&self, configured: &Initiator) -> Result<HostIdentity, StateError> {
        let identity = match self.read(IDENTITY, IDENTITY_KEY)? {
            Some(stored) => stored,
            None => {
                let derived = HostIdentity::derive(&self.path);
                self.write(IDENTITY, IDENTITY_KEY, &derived)?;
                derived
            }
        };
        Ok(identity.overridden_by(configured))
    }
}

/// Who this host is to its targets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostIdentity {
    pub initiator_name: String,
    #[serde(with = "hex")]
    pub srp_port_id: [u8; 16],
    /// The source of ISIDs that stay the same across restarts.
    pub isid_seed: u64,
}

impl HostIdentity {
    /// What [`StateDir::identity`] returns, or will on its first run. Takes no lock and creates
    /// nothing.
    pub fn peek(state_dir: &Path, configured: &Initiator) -> Result<Self, StateError> {
        let stored = IDENTITY.read(&IDENTITY.path(state_dir, IDENTITY_KEY))?;
        Ok(stored
            .unwrap_or_else(|| Self::derive(state_dir))
            .overridden_by(configured))
    }

    /// A hash, since the machine ID is not meant to be seen on the network. The host name tells
    /// apart clones of one image, and the folder tells apart daemons on one host.
    fn derive(state_dir: &Path) -> Self {
        let machine_id = fs::read("/etc/machine-id").unwrap_or_default();
        let system = rustix::system::uname();
        let folder = resolve_links(state_dir);
        let mut hash = Sha256::new();
        for part in [
            b"iserd",
            machine_id.trim_ascii(),
            system.nodename().to_bytes(),
            folder.as_os_str().as_encoded_bytes(),
        ] {
            hash.update(part);
            hash.update([0]);
        }
        let hash: [u8; 32] = hash.finalize().into();
        Self {
            initiator_name: format!("iqn.2026-01.local.iserd:{}", hex::encode(&hash[..8])),
            srp_port_id: std::array::from_fn(|index| hash[8 + index]),
            isid_seed: u64::from_be_bytes(std::array::from_fn(|index| hash[24 + index])),
        }
    }

    fn overridden_by(self, configured: &Initiator) -> Self {
        Self {
            initiator_name: configured.name.clone().unwrap_or(self.initiator_name),
            srp_port_id: configured.srp_port_id.unwrap_or(self.srp_port_id),
            isid_seed: self.isid_seed,
        }
    }
}

/// A file name for any key: a different one for each, never hidden, and at most 200 bytes long.
pub fn file_name(key: &str) -> String {
    const LONGEST_PLAIN: usize = 160;
    let mut name = String::new();
    for (index, byte) in key.bytes().enumerate() {
        if byte.is_ascii_alphanumeric()
            || b"_:".contains(&byte)
            || (index > 0 && b".-".contains(&byte))
        {
            name.push(byte.into());
        } else {
            name += &format!("%{byte:02X}");
        }
    }
    if name.is_empty() || name.len() > LONGEST_PLAIN {
        name.truncate(LONGEST_PLAIN);
        name += &format!("+{}", hex::encode(&Sha256::digest(key)[..16]));
    }
    name
}

/// The canonical form of a path whose last parts may not exist yet.
fn resolve_links(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let resolve = |base: &Path| {
        Some(
            base.canonicalize()
                .ok()?
                .join(path.strip_prefix(base).ok()?),
        )
    };
    path.ancestors()
        .find_map(resolve)
        .unwrap_or_else(|| path.clone())
        .components()
        .collect()
}

fn lock_holder(lock: &mut File) -> String {
    let mut text = String::new();
    match lock
        .read_to_string(&mut text)
        .ok()
        .and_then(|_| text.trim().parse::<u32>().ok())
    {
        Some(pid) => format!("another iserd (process {pid})"),
        None => "another iserd".into(),
    }
}

fn create_folder(path: &Path) -> Result<(), StateError> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    fs::create_dir_all(parent).map_err(failed("create", path))?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .map_err(failed("create", path))?;
    sync_folder(parent)
}

fn sync_folder(path: &Path) -> Result<(), StateError> {
    File::open(path)
        .and_then(|folder| folder.sync_all())
        .map_err(failed("sync", path))
}
