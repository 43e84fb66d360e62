//! A Unix socket for another user. It is made under a temporary name, and gets its own only once it has its
//! owner, group and mode, and listens.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, RenameFlags, Uid};
use rustix::io::Errno;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use super::{BACKLOG, REMOVALS, is_stale, make_folder, remove_stale, wait_for_removals};
use crate::blocking;
use crate::config::{self, Account, MAX_SOCKET_PATH};
use crate::text::{escape_path, quote};

/// A file system that hangs takes no more threads of the pool than this.
static LOOKS: Semaphore = Semaphore::const_new(4);

fn user_id(user: &Account) -> io::Result<Uid> {
    let find = |name: &str| Some(uzers::get_user_by_name(name)?.uid());
    look_up(user, find, "user", "owner").map(Uid::from_raw)
}

fn group_id(group: &Account) -> io::Result<Gid> {
    let find = |name: &str| Some(uzers::get_group_by_name(name)?.gid());
    look_up(group, find, "group", "group").map(Gid::from_raw)
}

fn look_up(
    account: &Account,
    find: impl Fn(&str) -> Option<u32>,
    kind: &str,
    key: &str,
) -> io::Result<u32> {
    blocking::assert_allowed();
    match account {
        Account::Id(id) => Ok(*id),
        Account::Name(name) => find(name).filter(|id| *id != u32::MAX).ok_or_else(|| {
            let name = quote(name);
            io::Error::other(format!(
                "this host has no {kind} {name}; create that, or correct `{key}`"
            ))
        }),
    }
}

/// It is the same each time, so the next daemon removes one that a crash has left.
fn temporary_path(path: &Path) -> PathBuf {
    let mut bytes = path.as_os_str().as_bytes().to_vec();
    bytes.truncate(MAX_SOCKET_PATH - 1);
    bytes.push(b'~');
    OsString::from_vec(bytes).into()
}

fn in_folder(cause: io::Error) -> io::Error {
    match cause.raw_os_error() {
        None => cause,
        Some(_) => io::Error::other(format!("{cause}; choose a folder that iserd can write to")),
    }
}

fn path_is_taken(cause: impl Display) -> io::Error {
    io::Error::other(format!("{cause}; remove that, or change `socket`"))
}

/// A file's device and inode.
type FileId = (u64, u64);

fn file_at(path: &Path) -> io::Result<FileId> {
    blocking::assert_allowed();
    fs::symlink_metadata(path).map(|found| (found.dev(), found.ino()))
}

/// The right to a name in a folder, however the folder is spelled. A socket that does not listen yet looks
/// stale, so without this another export's could take its place, and get its owner.
struct NameClaim((FileId, OsString));

fn claimed_names() -> MutexGuard<'static, BTreeSet<(FileId, OsString)>> {
    static NAMES: Mutex<BTreeSet<(FileId, OsString)>> = Mutex::new(BTreeSet::new());
    NAMES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl NameClaim {
    fn take(path: &Path) -> io::Result<Self> {
        let folder = file_at(&path.with_file_name(".")).map_err(in_folder)?;
        let name = (folder, path.file_name().unwrap_or_default().to_owned());
        match claimed_names().insert(name.clone()) {
            true => Ok(Self(name)),
            false => Err(io::Error::other(
                "another socket is being made there; give each export its own",
            )),
        }
    }
}

impl Drop for NameClaim {
    fn drop(&mut self) {
        claimed_names().remove(&self.0);
    }
}

/// Dropping it removes its file, unless another has taken that place. So it must be dropped where that
/// may block.
struct BoundFile {
    path: PathBuf,
    id: FileId,
}

impl Drop for BoundFile {
    fn drop(&mut self) {
        if file_at(&self.path).is_ok_and(|found| found == self.id) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl BoundFile {
    /// Also returns the socket, which listens.
    fn create(config: &config::Socket) -> io::Result<(Self, OwnedFd)> {
        let owner = config.owner.as_ref().map(user_id).transpose()?;
        let group = config.group.as_ref().map(group_id).transpose()?;
        let path = temporary_path(&config.path);
        make_folder(&path).map_err(in_folder)?;
        let _claim = NameClaim::take(&path)?;
        remove_stale(&path)
            .map_err(|cause| path_is_taken(format!("at {}, {cause}", escape_path(&path))))?;
        let socket = super::unix_socket()?;
        let address = rustix::net::SocketAddrUnix::new(&path)?;
        rustix::net::bind(&socket, &address).map_err(|cause| in_folder(cause.into()))?;

        // Others may be able to write to the folder. So the file is changed through a descriptor, and
        // never through a name that could by now be a link to something else.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = fs::File::from(rustix::fs::open(&path, flags, Mode::empty())?);
        let found = file.metadata()?;
        let is_own = found.uid() == rustix::process::geteuid().as_raw() && found.nlink() == 1;
        if !found.file_type().is_socket() || !is_own {
            return Err(io::Error::other(
                "the new socket does not belong to iserd; choose a local folder that no other user can write to",
            ));
        }
        let bound = Self {
            path,
            id: (found.dev(), found.ino()),
        };
        // The mode comes first, since changing that of another user's file takes one more capability.
        let by_descriptor = format!("/proc/self/fd/{}", file.as_raw_fd());
        fs::set_permissions(by_descriptor, Permissions::from_mode(config.mode))?;
        rustix::fs::chownat(&file, "", owner, group, AtFlags::EMPTY_PATH).map_err(|cause| {
            io::Error::other(format!(
                "it cannot be given to that owner and group: {cause}; run iserd as root with CAP_CHOWN"
            ))
        })?;
        rustix::net::listen(&socket, BACKLOG.cast_signed())?;
        Ok((bound, socket))
    }

    fn rename(mut self, path: PathBuf) -> io::Result<Self> {
        remove_stale(&path).map_err(path_is_taken)?;
        match rustix::fs::renameat_with(CWD, &self.path, CWD, &path, RenameFlags::NOREPLACE) {
            // The file system does not know the flag.
            Err(Errno::INVAL) => fs::rename(&self.path, &path)?,
            renamed => renamed?,
        }
        self.path = path;
        Ok(self)
    }
}

/// Dropping it removes the file, in the blocking pool.
struct SocketFile(Option<BoundFile>);

impl SocketFile {
    fn take(&mut self) -> BoundFile {
        self.0.take().expect("it is taken once")
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if let Some(file) = self.0.take() {
            // A tuple is dropped in order, so the receiver outlives the file.
            blocking::drop_in_pool((file, REMOVALS.subscribe()));
        }
    }
}

/// A socket that lacks only its name.
pub struct UnnamedListener {
    file: SocketFile,
    socket: OwnedFd,
    path: PathBuf,
}

impl UnnamedListener {
    /// `replaces` says that another listener of this daemon has the path, and will be dropped first.
    /// A name service or a file system may hang, so this may never return.
    pub async fn create(config: &config::Socket, replaces: bool) -> io::Result<Self> {
        let (config, path) = (config.clone(), config.path.clone());
        wait_for_removals().await;
        let create = move || {
            if !replaces {
                is_stale(&config.path).map_err(path_is_taken)?;
            }
            BoundFile::create(&config)
        };
        let (file, socket) = blocking::run_apart(create).await??;
        let file = SocketFile(Some(file));
        Ok(Self { file, socket, path })
    }

    pub async fn publish(self) -> io::Result<OwnedListener> {
        wait_for_removals().await;
        let (mut file, path) = (self.file, self.path);
        let file = blocking::run_apart(move || file.take().rename(path)).await??;
        let (path, id) = (file.path.clone(), file.id);
        let file = SocketFile(Some(file));
        Ok(OwnedListener {
            socket: UnixListener::from_std(self.socket.into())?,
            path,
            id,
            _file: file,
        })
    }
}

pub struct OwnedListener {
    socket: UnixListener,
    path: PathBuf,
    id: FileId,
    _file: SocketFile,
}

impl OwnedListener {
    pub async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.socket.accept().await?.0)
    }

    /// Whether something has removed or replaced its file, so that no client can find it.
    pub async fn has_lost_file(&self) -> bool {
        let (path, _turn) = (self.path.clone(), LOOKS.acquire().await);
        match blocking::run(move || file_at(&path)).await {
            Ok(found) => found != self.id,
            Err(cause) => [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&cause.kind()),
        }
    }
}
