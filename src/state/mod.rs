//! The state folder: what the daemon must remember across restarts.
//!
//! Each record is a JSON file, `{"version": N, "data": ...}`, that is replaced atomically. A
//! record of a version that this build does not know is neither read nor overwritten.
//!
//! Whatever reads or writes a record blocks, so async code calls it through [`blocking::run`].

mod autosave;
mod error;
mod identity;
mod lock;
mod objects;
#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{FallocateFlags, fallocate};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::error::{StateError, is_full};
use self::error::{failed, unless_missing};
pub use self::identity::HostIdentity;
use self::lock::Lock;
pub use self::objects::{ConfigReader, load_config};
use crate::blocking;

type Result<T> = std::result::Result<T, StateError>;

/// A file that reserves disk space for records that must be written even when the disk is full.
const SPARE: &str = "spare";
const SPARE_SIZE: u64 = 64 * 1024;

/// A kind of record: the sub-folder that holds them, and the version of their format.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub folder: &'static str,
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    data: T,
}

impl Record {
    fn path(self, root: &Path, key: &str) -> PathBuf {
        root.join(self.folder).join(file_name(key) + ".json")
    }

    fn read<T: DeserializeOwned>(self, path: &Path) -> Result<Option<T>> {
        blocking::assert_allowed();
        let Some(bytes) = unless_missing(fs::read(path)).map_err(failed("read", path))? else {
            return Ok(None);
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
        let versioned: Versioned<T> = serde_json::from_slice(&bytes).map_err(damaged)?;
        Ok(Some(versioned.data))
    }

    /// Each with its file.
    fn read_all<T: DeserializeOwned>(self, root: &Path) -> Result<Vec<(PathBuf, T)>> {
        let folder = root.join(self.folder);
        blocking::assert_allowed();
        let entries = unless_missing(fs::read_dir(&folder)).map_err(failed("list", &folder))?;
        let mut all = Vec::new();
        for entry in entries.into_iter().flatten() {
            let path = entry.map_err(failed("list", &folder))?.path();
            if path.extension() == Some("json".as_ref()) {
                all.extend(self.read(&path)?.map(|data| (path, data)));
            }
        }
        Ok(all)
    }
}

/// The state folder, locked until the last clone is dropped.
#[derive(Clone, Debug)]
pub struct StateDir {
    path: PathBuf,
    /// The lock keeps other daemons out. The mutex serializes this daemon's own writers.
    lock: Arc<Mutex<Lock>>,
}

impl StateDir {
    /// Creates the folder if need be, open to its owner only, and locks it.
    pub fn open(path: &Path) -> Result<Self> {
        create_folder(path)?;
        Ok(Self {
            path: path.to_owned(),
            lock: Arc::new(Mutex::new(Lock::take(path)?)),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file that holds the record under `key`, for a message.
    pub fn file(&self, record: Record, key: &str) -> PathBuf {
        record.path(&self.path, key)
    }

    fn lock_for_writing(&self) -> MutexGuard<'_, Lock> {
        blocking::assert_allowed();
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The record under `key`, which may be any text.
    pub fn read<T: DeserializeOwned>(&self, record: Record, key: &str) -> Result<Option<T>> {
        record.read(&self.file(record, key))
    }

    /// Every record of a kind, in no particular order. Keys are not returned, so a record that
    /// needs its key must hold it.
    pub fn read_all<T: DeserializeOwned>(&self, record: Record) -> Result<Vec<T>> {
        let all = record.read_all(&self.path)?;
        Ok(all.into_iter().map(|(_, data)| data).collect())
    }

    /// Replaces the record under `key`. It is on stable storage when this returns. A write that changes
    /// nothing needs no room on the disk.
    pub fn write<T: Serialize>(&self, record: Record, key: &str, data: &T) -> Result<()> {
        let _writing = self.lock_for_writing();
        self.replace(record, key, data)
    }

    /// Like [`Self::write`], but on a full disk it uses the space that [`Self::set_room_aside`] reserved.
    pub fn write_urgently<T: Serialize>(&self, record: Record, key: &str, data: &T) -> Result<()> {
        let _writing = self.lock_for_writing();
        let mut outcome = self.replace(record, key, data);
        if matches!(&outcome, Err(StateError::Io { cause, .. }) if is_full(cause))
            && fs::remove_file(self.path.join(SPARE)).is_ok()
        {
            // Some file systems reuse freed blocks only after a sync. If it fails, the write tells.
            let _ = sync_folder(&self.path);
            outcome = self.replace(record, key, data);
        }
        self.fill_spare();
        outcome
    }

    /// Reserves space for [`Self::write_urgently`], as much as the disk has.
    pub fn set_room_aside(&self) {
        let _writing = self.lock_for_writing();
        self.fill_spare();
    }

    fn fill_spare(&self) {
        const STEP: u64 = 4096;
        let path = self.path.join(SPARE);
        let Ok(file) = private_file().create(true).open(path) else {
            return;
        };
        let mut size = file.metadata().map_or(0, |metadata| metadata.len());
        while size < SPARE_SIZE && fallocate(&file, FallocateFlags::empty(), size, STEP).is_ok() {
            size += STEP;
        }
    }

    /// The caller holds the writers' mutex.
    fn replace<T: Serialize>(&self, record: Record, key: &str, data: &T) -> Result<()> {
        let path = self.file(record, key);
        // Refuses to overwrite a record that is damaged or has another version.
        record.read::<IgnoredAny>(&path)?;
        let folder = self.path.join(record.folder);
        create_folder(&folder)?;
        let temporary = path.with_extension("new");
        let replace = || {
            let version = record.version;
            let mut bytes = serde_json::to_vec_pretty(&Versioned { version, data })?;
            bytes.push(b'\n');
            if fs::read(&path).is_ok_and(|stored| stored == bytes) {
                return Ok(());
            }
            let mut options = private_file();
            let mut file = options.create(true).truncate(true).open(&temporary)?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            fs::rename(&temporary, &path)
        };
        replace()
            .inspect_err(|_| drop(fs::remove_file(&temporary)))
            .map_err(failed("write", &path))?;
        // Even if nothing changed, since the last write may have failed at this step.
        sync_folder(&folder)
    }

    /// Gives a record another key, which takes no room on the disk. Returns whether there was one.
    pub fn rename(&self, record: Record, from: &str, to: &str) -> Result<bool> {
        let _writing = self.lock_for_writing();
        let path = self.file(record, from);
        let renamed = unless_missing(fs::rename(&path, self.file(record, to)));
        if renamed.map_err(failed("rename", &path))?.is_none() {
            return Ok(false);
        }
        sync_folder(&self.path.join(record.folder)).map(|()| true)
    }

    /// Removes the record under `key`, if there is one.
    pub fn remove(&self, record: Record, key: &str) -> Result<()> {
        let _writing = self.lock_for_writing();
        let path = self.file(record, key);
        if record.read::<IgnoredAny>(&path)?.is_none() {
            return Ok(());
        }
        fs::remove_file(&path).map_err(failed("remove", &path))?;
        sync_folder(&self.path.join(record.folder))
    }
}

/// Writes every byte as `%XX`, except letters, digits, those in `anywhere`, and those in `not_first`
/// after the first byte.
pub fn percent_encode(text: &str, anywhere: &[u8], not_first: &[u8]) -> String {
    let encode = |(index, byte): (usize, u8)| {
        let is_plain = anywhere.contains(&byte) || (index > 0 && not_first.contains(&byte));
        match is_plain || byte.is_ascii_alphanumeric() {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        }
    };
    text.bytes().enumerate().map(encode).collect()
}

/// A file name for any key: a different one for each, never hidden, and at most 200 bytes long.
fn file_name(key: &str) -> String {
    const LONGEST_PLAIN: usize = 160;
    let mut name = percent_encode(key, b"_:", b".-");
    if name.is_empty() || name.len() > LONGEST_PLAIN {
        name.truncate(LONGEST_PLAIN);
        name += &format!("+{}", hex::encode(&Sha256::digest(key)[..16]));
    }
    name
}

fn create_folder(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = folder_of(path);
    fs::create_dir_all(parent).map_err(failed("create", path))?;
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.map_err(failed("create", path))?;
    sync_folder(parent)
}

/// "." for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// For reading and writing. A file that this creates is open to its owner only.
pub fn private_file() -> OpenOptions {
    File::options().read(true).write(true).mode(0o600).clone()
}

fn sync_folder(path: &Path) -> Result<()> {
    let synced = File::open(path).and_then(|folder| folder.sync_all());
    synced.map_err(failed("sync", path))
}
