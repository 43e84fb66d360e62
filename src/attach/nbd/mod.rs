//! One /dev/nbdN: making it, changing it and removing it. Every call but `serve` blocks.
//! A device has one connection and no request timeout. The kernel resends a request only when the
//! request's timer fires, even if its socket died long before. With a request timeout, or with several
//! connections, that timer would have to be longer than `hold`, so each restart of the daemon would pause
//! I/O for longer than `hold`. With neither, the timer fails nothing and can be short: it resends the
//! request if the socket has been replaced, and otherwise lets it wait.

mod failing_volume;
mod netlink;

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use tracing::warn;

pub use self::failing_volume::FailingVolume;
use self::netlink::NbdCommand;
pub use self::netlink::Setting;
use super::connection::Connection;
use super::label::Label;
use super::node::{Node, kernel_block_size};
use crate::config::Frontend;
use crate::engine::Volume;

/// How often the kernel looks at an unanswered request. It logs a line each time.
pub const RESEND_INTERVAL: Duration = Duration::from_secs(5);

/// The kernel's largest request. Every transport can carry it in one SCSI command.
const REQUEST_SIZE: u32 = 512 << 10;

/// Another program may take the same free device number at the same moment.
const CONNECT_ATTEMPTS: usize = 8;
/// No driver, or no privilege: another number would fail too.
const FINAL_ERRORS: [ErrorKind; 2] = [ErrorKind::NotFound, ErrorKind::PermissionDenied];

/// Keeps the devices that discovery finds together from all trying the same numbers.
static CREATING: Mutex<()> = Mutex::new(());

/// Starts to serve one end of a socket pair, and returns the other end for the kernel.
pub fn serve(volume: &Volume) -> io::Result<(Connection, OwnedFd)> {
    let (ours, kernels) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    // The default holds less than one large write. The kernel caps this at wmem_max.
    rustix::net::sockopt::set_socket_send_buffer_size(&kernels, 4 * REQUEST_SIZE as usize)?;
    let served = volume.serve_nbd(ours.into(), &Default::default());
    Ok((Connection::until(served), kernels.into()))
}

/// Creates a new device, and never takes one that the module made when it loaded. Scripts rely on
/// those, and a new device's settings vanish with it. `socket` must be served already.
pub fn create(
    label: &Label,
    size: u64,
    flags: u16,
    dead_timeout: Duration,
    socket: OwnedFd,
) -> io::Result<Node> {
    let settings = [
        Setting::Size(size),
        Setting::BlockSize(kernel_block_size(label)),
        Setting::Flags(flags),
        Setting::NoRequestTimeout,
        Setting::DeadTimeout(dead_timeout),
        Setting::DisconnectOnClose(false),
        Setting::Backend(label.text()),
        Setting::Socket(socket),
    ];
    let mut refusal = io::Error::from(ErrorKind::ResourceBusy);
    let (frontend, _creating) = (Frontend::Nbd, CREATING.lock());
    let nodes = (0..).map(|index| Node { frontend, index });
    let free = nodes.filter(|node| !node.sysfs().exists());
    for node in free.take(CONNECT_ATTEMPTS) {
        match netlink::send(NbdCommand::Connect, node.index, &settings) {
            Ok(()) => return finish(node, label).map(|()| node),
            Err(cause) if FINAL_ERRORS.contains(&cause.kind()) => return Err(cause),
            Err(cause) => refusal = cause,
        }
    }
    Err(refusal)
}

fn finish(node: Node, label: &Label) -> io::Result<()> {
    if !node.has(label) {
        netlink::send(NbdCommand::Disconnect, node.index, &[])?;
        return Err(io::Error::other(
            "the kernel shows no backend identifier in /sys; attaching needs Linux 5.14 or later",
        ));
    }
    for (attribute, value) in [
        ("queue/io_timeout", RESEND_INTERVAL.as_millis()),
        ("queue/max_sectors_kb", u128::from(REQUEST_SIZE / 1024)),
    ] {
        if let Err(warning) = node.tune(attribute, value) {
            warn!("{warning}");
        }
    }
    Ok(())
}

/// Returns whether the device is still there. Its number may belong to another device by now.
fn send(
    node: Node,
    command: NbdCommand,
    label: &Label,
    extra: Option<Setting>,
) -> io::Result<bool> {
    if !node.has(label) {
        return Ok(false);
    }
    let settings = Vec::from_iter(extra.into_iter().chain([Setting::Backend(label.text())]));
    match netlink::send(command, node.index, &settings) {
        // It has been disconnected, and lingers while somebody has it open.
        Err(cause) if cause.kind() == ErrorKind::InvalidInput => Ok(false),
        sent => sent.map(|()| true),
    }
}

/// Changes one setting, and returns whether the device is still there.
///
/// A new size waits for every request in flight, and meanwhile the kernel takes no new socket.
pub fn set(node: Node, label: &Label, setting: Setting) -> io::Result<bool> {
    send(node, NbdCommand::Reconfigure, label, Some(setting))
}

/// Makes the kernel requeue the requests that a closed connection left unanswered. They then wait
/// for a daemon as long as new requests do, instead of for ever.
pub fn requeue_requests(node: Node, label: &Label) -> io::Result<()> {
    let (closed, _) = UnixStream::pair()?;
    set(node, label, Setting::Socket(closed.into())).map(drop)
}

/// Whoever has the device open gets errors from now on.
pub fn remove(node: Node, label: &Label) -> io::Result<()> {
    send(node, NbdCommand::Disconnect, label, None).map(drop)
}
