//! The kernel's ublk driver: the commands to its devices, which block, and the queues that reactors serve.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};

pub use super::sys::{
    ISERD_UBLK_LIVE as LIVE, ISERD_UBLK_QUIESCED as QUIESCED, ISERD_UBLK_STOPPED as STOPPED,
    iserd_ublk_device as Device, iserd_ublk_disk as Disk,
};
use super::{Error, Handle, Pending, Reactor, op, sys};
use crate::blocking;

const CONTROL: &str = "/dev/ublk-control";

#[derive(Clone, Copy, Debug)]
pub enum Command {
    /// Makes the block device. It waits until the server, this process ID, has read the partition table.
    Start(u32),
    /// Removes the block device. It waits for the requests that the server has, and fails all others.
    Stop,
    Delete,
    BeginRecovery,
    EndRecovery(u32),
    /// In bytes.
    Resize(u64),
}

fn result(code: i32) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::other(format!(
            "ublk needs io_uring, which this process cannot use: {}; \
             check the sysctl kernel.io_uring_disabled, and any seccomp filter",
            io::Error::from_raw_os_error(-code)
        ))),
    }
}

fn explain(cause: io::Error) -> io::Error {
    let message = match cause.kind() {
        ErrorKind::NotFound => "the kernel's ublk driver is not loaded; run `modprobe ublk_drv`",
        ErrorKind::PermissionDenied => "block devices need CAP_SYS_ADMIN; run the daemon as root",
        ErrorKind::Unsupported => {
            "this kernel's ublk driver is too old; use Linux 6.12 or later, or frontend = \"nbd\""
        }
        _ => return cause,
    };
    io::Error::new(cause.kind(), message)
}

pub struct Driver(File);

impl Driver {
    pub fn open() -> io::Result<Self> {
        blocking::assert_allowed();
        let control = File::options().read(true).write(true).open(CONTROL);
        control.map(Self).map_err(explain)
    }

    /// Fails if the driver lacks something that iserd needs.
    pub fn check(&self) -> io::Result<()> {
        // SAFETY: the call takes no pointer, and the descriptor stays open meanwhile.
        result(unsafe { sys::iserd_ublk_check(self.0.as_raw_fd()) }).map_err(explain)
    }

    /// Makes a stopped device. The kernel gives it at most one queue for each CPU.
    pub fn add(&self, disk: &Disk, queues: u32, mark: u64) -> io::Result<Device> {
        let mut device = Device {
            mark,
            queues,
            ..Default::default()
        };
        // SAFETY: both pointers come from references, and are used only during the call.
        let code = unsafe { sys::iserd_ublk_add(self.0.as_raw_fd(), disk, &raw mut device) };
        result(code).map(|()| device).map_err(explain)
    }

    pub fn find(&self, id: u32) -> io::Result<Option<Device>> {
        let mut device = Device {
            id,
            ..Default::default()
        };
        // SAFETY: the pointer is to a live value, and is used only during the call.
        match unsafe { sys::iserd_ublk_get(self.0.as_raw_fd(), &raw mut device) } {
            libc::ENODEV => Ok(None),
            code => result(code).map(|()| Some(device)).map_err(explain),
        }
    }

    pub fn command(&self, id: u32, command: Command) -> io::Result<()> {
        let (command, value) = match command {
            Command::Start(server) => (sys::ISERD_UBLK_START, server.into()),
            Command::Stop => (sys::ISERD_UBLK_STOP, 0),
            Command::Delete => (sys::ISERD_UBLK_DELETE, 0),
            Command::BeginRecovery => (sys::ISERD_UBLK_BEGIN_RECOVERY, 0),
            Command::EndRecovery(server) => (sys::ISERD_UBLK_END_RECOVERY, server.into()),
            Command::Resize(size) => (sys::ISERD_UBLK_RESIZE, size),
        };
        // SAFETY: the call takes no pointer, and the descriptor stays open meanwhile.
        result(unsafe { sys::iserd_ublk_command(self.0.as_raw_fd(), id, command, value) })
    }
}

/// Leaves each queue of a quiesced device with a server that has ended, as a recovery needs them.
/// `channel` is its /dev/ublkcN.
pub fn occupy_queues(channel: File, queues: u32) -> io::Result<()> {
    blocking::assert_allowed();
    // SAFETY: the call takes no pointer, and the thread owns the descriptor.
    let occupy = move || unsafe { sys::iserd_ublk_occupy_queues(channel.as_raw_fd(), queues) };
    let ended = std::thread::Builder::new().spawn(occupy)?.join();
    result(ended.unwrap_or(libc::EIO))
}

/// Waits until the file's dirty pages are written. Unlike a sync, it does no I/O if there are none.
pub fn write_back(file: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes no pointer, and the descriptor stays open meanwhile.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The server of one hardware queue. Once it has fetched, no other thread can serve that queue until its
/// engine has stopped.
pub struct Queue(Handle);

impl Queue {
    /// `volume` is one of [`super::Volume::queues`].
    pub async fn open(volume: &Handle) -> Result<Self, Error> {
        op::ublk_open(volume).await.map(Self)
    }

    pub async fn open_empty(reactor: &Reactor) -> Result<Self, Error> {
        op::ublk_open_empty(reactor).await.map(Self)
    }

    /// `channel` is the device's /dev/ublkcN.
    pub fn fetch(&self, index: u32, channel: OwnedFd) -> Pending<()> {
        op::ublk_fetch(&self.0, &index).fd(channel).send()
    }

    /// Whether the requests that no volume takes fail. Otherwise they wait for the next daemon.
    pub fn set_failing(&self, fails: bool) -> Pending<()> {
        op::ublk_set_failing(&self.0, &fails.into()).send()
    }

    /// Waits until the volume drains or the device is stopped.
    pub fn ended(&self) -> Pending<()> {
        op::ublk_watch(&self.0).send()
    }
}
