//! Socket set-up, and what the listeners of the daemon's services share.

mod owned;

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{TcpSocket, UnixListener, UnixSocket, UnixStream};
use tokio::sync::{OnceCell, watch};
use tokio::task::{AbortHandle, JoinSet};
use tracing::{error, info, warn};

pub use self::owned::{OwnedListener, UnnamedListener};
use crate::state::is_full;
use crate::text::escape_path;
use crate::{blocking, descriptors};

const BACKLOG: u32 = 1024;
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

/// A socket of that address's family. What a listener accepts inherits its ToS.
pub fn tcp_socket(address: SocketAddr, tos: Option<u8>) -> io::Result<TcpSocket> {
    let socket = match address.is_ipv6() {
        true => TcpSocket::new_v6()?,
        false => TcpSocket::new_v4()?,
    };
    match tos.map(u32::from) {
        Some(class) if address.is_ipv6() => socket.set_tclass_v6(class)?,
        Some(tos) => socket.set_tos_v4(tos)?,
        None => {}
    }
    Ok(socket)
}

/// Has a receiver for each socket file that is being removed.
static REMOVALS: LazyLock<watch::Sender<()>> = LazyLock::new(watch::Sender::default);

/// Returns once the file of every Unix listener that has been dropped is gone.
pub async fn wait_for_removals() {
    REMOVALS.closed().await;
}

/// A listener that removes its file before it closes.
struct BoundSocket(UnixListener, PathBuf);

impl Drop for BoundSocket {
    fn drop(&mut self) {
        // If the file stays, the next bind removes it.
        let _ = fs::remove_file(&self.1);
    }
}

/// A Unix socket that only its owner can reach. Dropping it removes its file, in the blocking pool.
pub struct PrivateListener {
    /// Empty while the disk has no room for the file.
    socket: OnceCell<BoundSocket>,
    path: PathBuf,
}

fn unix_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        flags,
        None,
    )?)
}

/// Makes the folders above `path` that are missing. Whatever the umask, every user can enter them, since
/// each socket's own mode decides who may use it.
fn make_folder(path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent().filter(|folder| !folder.is_dir()) else {
        return Ok(());
    };
    make_folder(folder)?;
    match DirBuilder::new().mode(0o755).create(folder) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(cause) => Err(cause),
        Ok(()) => {
            let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
            let made = File::options()
                .read(true)
                .custom_flags(flags)
                .open(folder)?;
            made.set_permissions(Permissions::from_mode(0o755))
        }
    }
}

/// Whether a crashed daemon has left a socket there. Anything else at that path is an error.
fn is_stale(path: &Path) -> io::Result<bool> {
    let in_the_way = |what| Err(io::Error::other(format!("{what} is in the way")));
    match fs::symlink_metadata(path) {
        Err(_) => Ok(false),
        Ok(found) if found.is_symlink() => in_the_way("a symbolic link"),
        Ok(found) if found.is_dir() => in_the_way("a folder"),
        Ok(found) if !found.file_type().is_socket() => in_the_way("a file"),
        // The socket does not block, since a listener's backlog may stay full.
        Ok(_) => match rustix::net::connect(unix_socket()?, &SocketAddrUnix::new(path)?) {
            Ok(()) | Err(Errno::AGAIN | Errno::PROTOTYPE) => {
                Err(io::Error::other("another process listens there"))
            }
            Err(Errno::CONNREFUSED) => Ok(true),
            Err(cause) => Err(cause.into()),
        },
    }
}

fn remove_stale(path: &Path) -> io::Result<()> {
    match is_stale(path)? {
        true => fs::remove_file(path),
        false => Ok(()),
    }
}

async fn listen(path: PathBuf) -> io::Result<BoundSocket> {
    // A removal that came later would take the new file.
    wait_for_removals().await;
    let bind = move || {
        make_folder(&path)?;
        remove_stale(&path)?;
        let socket = UnixSocket::new_stream()?;
        socket.bind(&path)?;
        // Nobody can connect before `listen`, so the mode is set in time.
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(BoundSocket(socket.listen(BACKLOG)?, path))
    };
    blocking::run(bind).await
}

impl PrivateListener {
    /// Succeeds on a full disk, since the rest of the daemon works without this socket.
    /// [`Self::accept`] then keeps trying to bind.
    pub async fn bind(path: &Path) -> io::Result<Self> {
        let socket = match listen(path.to_owned()).await {
            Err(cause) if is_full(&cause) => {
                let at = escape_path(path);
                error!("cannot listen at {at} until its disk has room: {cause}");
                None
            }
            other => Some(other?),
        };
        Ok(Self {
            socket: OnceCell::new_with(socket),
            path: path.to_owned(),
        })
    }

    async fn bind_when_there_is_room(&self) -> io::Result<BoundSocket> {
        loop {
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            match listen(self.path.clone()).await {
                Err(cause) if is_full(&cause) => {}
                bound => {
                    return bound.inspect(|_| info!("listening at {}", escape_path(&self.path)));
                }
            }
        }
    }

    pub async fn accept(&self) -> io::Result<UnixStream> {
        let bind = || self.bind_when_there_is_room();
        let BoundSocket(listener, _) = self.socket.get_or_try_init(bind).await?;
        Ok(listener.accept().await?.0)
    }
}

impl Drop for PrivateListener {
    fn drop(&mut self) {
        // A tuple is dropped in order, so the receiver outlives the file.
        blocking::drop_in_pool((self.socket.take(), REMOVALS.subscribe()));
    }
}

/// The next connection. A failure, such as running out of descriptors, is logged and retried.
pub async fn next_connection<T, Accepting>(service: &str, accept: impl Fn() -> Accepting) -> T
where
    Accepting: Future<Output = io::Result<T>>,
{
    loop {
        // Connections that were ended to make room are closed first, so a flood cannot pile them up.
        tokio::task::yield_now().await;
        match accept().await {
            Ok(connection) => return connection,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                let cause = match error.raw_os_error() {
                    Some(libc::EMFILE) => descriptors::report_exhaustion().into(),
                    _ => error,
                };
                warn!("cannot accept a connection for {service}: {cause}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

/// The tasks that serve the clients of the control socket or the metrics. At the limit a new client ends
/// the oldest at once, so idle clients cannot even delay others. Dropping this ends them all.
pub struct ClientTasks {
    limit: usize,
    tasks: JoinSet<()>,
    by_age: VecDeque<AbortHandle>,
}

impl ClientTasks {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            tasks: JoinSet::new(),
            by_age: VecDeque::new(),
        }
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        while self.tasks.try_join_next().is_some() {}
        self.by_age.retain(|task| !task.is_finished());
        while self.by_age.len() >= self.limit.min(descriptors::for_queries()) {
            self.by_age.pop_front().inspect(AbortHandle::abort);
        }
        self.by_age.push_back(self.tasks.spawn(task));
    }
}
