//! Reads secret files, also from a file system that hangs.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use zeroize::Zeroizing;

use super::{Invalid, Secret};
use crate::text::escape_path;

pub const MAX_SECRET_LENGTH: usize = 1024;
/// How long the daemon's start waits for a secret file.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Once a file has hung, others probably will too. Full waits would add up to more than systemd allows.
const TIMEOUT_AFTER_HANG: Duration = Duration::from_secs(1);
/// A single file can hang, so a folder is skipped only after this many of its files have.
const MAX_HANGS_IN_A_FOLDER: usize = 5;

/// The secret, and whether every user may read it.
type Fetched = Result<(Secret, bool), Invalid>;

/// Reads secret files under a timeout.
#[derive(Default)]
pub(super) struct SecretFiles {
    /// The folder of each file that timed out.
    hung: Vec<PathBuf>,
}

impl SecretFiles {
    pub fn fetch(&mut self, path: &Path, has_folder: bool) -> Fetched {
        let folder = path.parent().unwrap_or(path);
        let timeout = match self.hung.is_empty() {
            true => TIMEOUT,
            false => TIMEOUT_AFTER_HANG,
        };
        if self.hung.iter().filter(|each| *each == folder).count() < MAX_HANGS_IN_A_FOLDER {
            let ((sender, receiver), owned) = (mpsc::channel(), path.to_owned());
            // After a timeout the thread stays blocked, and nobody receives its result.
            let read = move || drop(sender.send(fetch(&owned, has_folder)));
            if thread::Builder::new().spawn(read).is_err() {
                return fetch(path, has_folder);
            }
            match receiver.recv_timeout(timeout) {
                Ok(fetched) => return fetched,
                Err(_) => self.hung.push(folder.to_owned()),
            }
        }
        let problem = "cannot read the file: it does not answer";
        Err(Invalid::new(problem, "check its file system"))
    }
}

/// `has_folder`: the path was written with a slash.
pub(super) fn fetch(path: &Path, has_folder: bool) -> Fetched {
    let secret = read_secret_file(path).map_err(|error| {
        // What does not look like a real path may be the secret itself, under the wrong key.
        let name = match path.exists() || (has_folder && path.parent().is_some_and(Path::exists)) {
            true => escape_path(path),
            false => "the file".into(),
        };
        Invalid::new(
            format!("cannot read {name}: {error}"),
            "name a file that holds the secret and that iserd may read; a relative path starts at the config's folder",
        )
    })?;
    Ok((secret, is_public(path)))
}

pub(super) fn is_public(file: &Path) -> bool {
    file.metadata().is_ok_and(|it| it.mode() & 0o004 != 0)
}

pub fn read_secret_file(path: &Path) -> io::Result<Secret> {
    // Opening a pipe that nobody writes to would block a reload for ever.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    read_secret(file)
}

/// Reads a secret: every byte, except for the byte order mark and the one final line ending that editors
/// and `echo` add. A secret need not be text, so it is never decoded.
pub fn read_secret(file: impl Read) -> io::Result<Secret> {
    // Allocated once, so that growth leaves no copy behind.
    let limit = 2 * MAX_SECRET_LENGTH;
    let mut bytes = Zeroizing::new(Vec::with_capacity(limit + 1));
    if file.take(limit as u64).read_to_end(&mut bytes)? == limit {
        let problem = format!("it is longer than {MAX_SECRET_LENGTH} bytes");
        return Err(io::Error::other(problem));
    }
    let secret = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes);
    let line = secret.strip_suffix(b"\r\n").or(secret.strip_suffix(b"\n"));
    Ok(Secret::new(line.unwrap_or(secret)))
}
