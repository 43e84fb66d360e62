//! A client of a Ceph cluster, with one image open. `csrc/ceph/client.h` says what each call does.

use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

use super::{Engine, Error, Handle, Reactor, op, sys};
use crate::config::Rbd;
use crate::threads::Reservation;

/// What a client starts as it opens, with Ceph's default settings.
const THREADS: u64 = 16;

/// One for each client that has not finished closing. That can take minutes while its cluster is away, and an
/// engine that stopped would wait for it.
fn engines_in_use() -> MutexGuard<'static, Vec<Engine>> {
    static ENGINES: Mutex<Vec<Engine>> = Mutex::new(Vec::new());
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it last. If threads of Ceph's libraries still run, it ends the process at once: a normal exit would
/// destroy the libraries' static objects under them.
pub fn exit_if_in_use(succeeded: bool) {
    if !engines_in_use().is_empty() {
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit((!succeeded).into()) }
    }
}

/// An image or a snapshot, as it was opened.
#[derive(Clone, Debug)]
pub struct Image {
    /// The same on every gateway and after a rename, and never that of another image.
    pub id: String,
    pub size: u64,
    /// The pool of its header, and that of its data.
    pub pools: [i64; 2],
    /// The address of the client that has opened it. It may have a prefix that a [`LockHolder`]'s lacks.
    pub client: String,
}

pub struct LockHolder {
    pub address: String,
    pub is_watching: bool,
}

/// A message that waits for [`CephClient::acknowledge`].
pub struct Notice(sys::iserd_ceph_notice, pub Vec<u8>);

/// Dropping it closes it, in the background.
pub struct CephClient {
    pub(super) handle: Handle,
    is_closed: watch::Sender<bool>,
}

impl Drop for CephClient {
    fn drop(&mut self) {
        let (closing, is_closed) = (self.handle.close(), self.is_closed.clone());
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                closing.await;
                let engine = engines_in_use().pop();
                drop(engine);
                is_closed.send_replace(true);
            });
        }
    }
}

fn text(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded)
        .trim_end_matches('\0')
        .into()
}

impl CephClient {
    /// One that no LUN can use. [`super::disk::DiskTarget::ceph_client`] gives the others.
    pub async fn create(reactor: &Reactor) -> Result<Self, Error> {
        op::ceph_create((reactor, None)).await.map(Self::new)
    }

    pub(super) fn new(handle: Handle) -> Self {
        engines_in_use().push(handle.engine().clone());
        let is_closed = watch::Sender::new(false);
        Self { handle, is_closed }
    }

    /// Ends once the client has been dropped, and has closed.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut is_closed = self.is_closed.subscribe();
        async move { drop(is_closed.wait_for(|it| *it).await) }
    }

    pub async fn open(&self, config: &Rbd) -> Result<Image, Error> {
        let (conf, image) = (config.conf.as_deref(), &config.image);
        let names = [
            conf.map_or(&[][..], |path| path.as_os_str().as_bytes()),
            config.user.as_bytes(),
            image.pool.as_bytes(),
            image.namespace.as_deref().unwrap_or_default().as_bytes(),
            image.name.as_bytes(),
            image.snapshot.as_deref().unwrap_or_default().as_bytes(),
        ];
        let _threads = Reservation::take(THREADS).await?;
        let found = op::ceph_open(&self.handle).data(&names.join(&0)).await?;
        let (cluster, id) = (text(&found.cluster), text(&found.id));
        Ok(Image {
            // Serial numbers follow from it, so this rule can never change.
            id: format!("{cluster}/{}/{id}@{}", found.pool, found.snapshot),
            size: found.size,
            client: text(&found.client),
            pools: [found.pool, found.data_pool],
        })
    }

    pub async fn measure(&self) -> Result<u64, Error> {
        op::ceph_measure(&self.handle).await
    }

    pub async fn enlarge(&self, size: u64) -> Result<(), Error> {
        op::ceph_enlarge(&self.handle, &size).await
    }

    pub async fn probe(&self, range: sys::iserd_image_range) -> Result<(), Error> {
        op::ceph_probe(&self.handle, &range).await
    }

    /// The command and its answer are JSON.
    pub async fn ask_monitors(&self, command: &str) -> Result<Vec<u8>, Error> {
        let answer = op::ceph_ask(&self.handle).data(command.as_bytes()).await?;
        Ok(answer.bytes().to_vec())
    }

    pub async fn lock_holder(&self) -> Result<Option<LockHolder>, Error> {
        let (is_watching, address) = op::ceph_lock_holder(&self.handle).await?;
        Ok((!address.is_empty()).then(|| LockHolder {
            address: text(&address),
            is_watching: is_watching != 0,
        }))
    }

    pub async fn has_lock(&self) -> Result<bool, Error> {
        Ok(op::ceph_has_lock(&self.handle).await? != 0)
    }

    pub async fn acquire_lock(&self) -> Result<(), Error> {
        op::ceph_acquire_lock(&self.handle).await
    }

    pub async fn release_lock(&self) -> Result<(), Error> {
        op::ceph_release_lock(&self.handle).await
    }

    pub async fn break_lock(&self, address: &str) -> Result<(), Error> {
        op::ceph_break_lock(&self.handle)
            .data(address.as_bytes())
            .await
    }

    pub async fn blocklist(&self, address: &str) -> Result<(), Error> {
        op::ceph_blocklist(&self.handle)
            .data(address.as_bytes())
            .await
    }

    /// Empty if there is none.
    pub async fn read_record(&self) -> Result<Vec<u8>, Error> {
        Ok(op::ceph_read_record(&self.handle).await?.bytes().to_vec())
    }

    /// Returns false, and changes nothing, if the record is no longer `old`.
    pub async fn replace_record(&self, old: &[u8], new: &[u8]) -> Result<bool, Error> {
        // The core refuses a length that does not fit.
        let length = u32::try_from(old.len()).unwrap_or(u32::MAX);
        match op::ceph_replace_record(&self.handle, &length)
            .data(&[old, new].concat())
            .await
        {
            Err(error) if error.code == libc::ECANCELED => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Starts the watch for notices, or starts it again if Ceph has dropped it. One call at a time.
    pub async fn watch(&self) -> Result<(), Error> {
        op::ceph_watch(&self.handle).await
    }

    /// Returns the answers that came in time, among them this client's own. They must have no line break.
    pub async fn notify(&self, message: &[u8], seconds: u32) -> Result<Vec<Vec<u8>>, Error> {
        let lines = op::ceph_notify(&self.handle, &seconds)
            .data(message)
            .await?;
        Ok(Vec::from_iter(
            lines
                .bytes()
                .split(|byte| *byte == b'\n')
                .map(<[u8]>::to_vec),
        ))
    }

    /// Cancelling it may lose a notice.
    pub async fn next_notice(&self) -> Result<Notice, Error> {
        let (sender, message) = op::ceph_next_notice(&self.handle).await?;
        Ok(Notice(sender, message))
    }

    pub async fn acknowledge(&self, notice: &Notice, answer: &[u8]) -> Result<(), Error> {
        op::ceph_acknowledge(&self.handle, &notice.0)
            .data(answer)
            .await
    }
}
