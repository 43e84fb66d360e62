//! Finding out who uses a device, and keeping it from being mounted meanwhile.
//! An exclusive open does both, although it does not notice a process that merely has the device open.
//! A child process does that open, because it may read the partition table. A thread that waits for its
//! own daemon's device cannot be killed, so the daemon would keep the state folder's lock, and no new
//! daemon could ever answer the read.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use super::node::Node;
use super::{THIS_PROGRAM, ublk};
use crate::blocking;
use crate::config::Frontend;
use crate::sysfs::{self, entries};
use crate::text::escape;

/// The hidden command that runs [`hold`].
pub const COMMAND: &str = "hold-device";
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// udev opens a device for a moment after each change to it.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
pub const PROBE_PAUSE: Duration = Duration::from_millis(200);
/// Without CAP_SYS_PTRACE the daemon cannot see what other processes have open.
pub const UNSEEN_OPENER: &str = "is open in another process";
const HELD_IO: &str = "has I/O that is being held; try again once that has ended";

/// The child process. It prints one line, which is empty on success, and keeps the device open until
/// its input ends. `is_readable` says that a read would be answered.
pub fn hold(device: &Path, is_readable: bool) -> io::Result<()> {
    let open = || (File::options().read(true).custom_flags(libc::O_EXCL)).open(device);
    let held = match Node::at(device).map(|node| node.frontend) {
        Some(Frontend::Ublk) => ublk::open_alone(open, is_readable),
        _ => open().map(Some),
    };
    let problem = match &held {
        Ok(Some(_)) => String::new(),
        Ok(None) => UNSEEN_OPENER.into(),
        Err(cause) if cause.kind() == ErrorKind::ResourceBusy => {
            "is mounted in another namespace, or held by the kernel as for swap".into()
        }
        Err(cause) => format!("cannot be opened to see whether it is in use: {cause}"),
    };
    writeln!(io::stdout(), "{problem}")?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}

fn mount_point(node: Node) -> Option<String> {
    let mounts = sysfs::read(Path::new("/proc/self"), "mounts")?;
    mounts.lines().find_map(|line| {
        let mut fields = line.split(' ');
        let (source, place) = (fields.next()?, fields.next()?);
        node.covers(source)
            .then(|| format!("is mounted on {place}"))
    })
}

/// A device that is built on it or on a partition. A loop device need not hold it exclusively.
fn upper_device(node: Node) -> Option<String> {
    let mut parts = node.partitions();
    parts.push(node.sysfs());
    let holders = parts.iter().flat_map(|part| entries(part.join("holders")));
    let loops = sysfs::loop_devices(|file| node.covers(file));
    let upper = holders.chain(loops).next()?;
    Some(format!("is held by {}", sysfs::name(&upper)))
}

fn opener(node: Node, except: Option<u32>) -> Option<String> {
    let is_device =
        |fd: &PathBuf| fs::read_link(fd).is_ok_and(|file| node.covers(&file.to_string_lossy()));
    entries("/proc").iter().find_map(|process| {
        let pid: u32 = sysfs::name(process).parse().ok()?;
        (Some(pid) != except && entries(process.join("fd")).iter().any(is_device)).then(|| {
            let name = sysfs::attribute(process, "comm");
            format!("is open in process {pid} ({name})")
        })
    })
}

/// Adds the process to a refusal that names none. The command often has the privilege to see it,
/// which the daemon lacks.
pub fn name_opener(refusal: String) -> String {
    let named = || {
        let (before, after) = refusal.split_once(UNSEEN_OPENER)?;
        let node = Node::at(Path::new(before.split_whitespace().last()?))?;
        Some(format!("{before}{}{after}", opener(node, None)?))
    };
    named().unwrap_or(refusal)
}

/// An exclusive open of a device. Dropping this closes it.
pub struct Claim {
    child: Child,
}

impl Claim {
    /// The error says who uses the device.
    pub async fn take(node: Node, is_readable: bool) -> Result<Self, String> {
        let claim = Self::try_take(node, is_readable).await;
        claim.map_err(|usage| format!("{node} {}", escape(&usage)))
    }

    async fn try_take(node: Node, is_readable: bool) -> Result<Self, String> {
        let lasting = blocking::run(move || mount_point(node).or_else(|| upper_device(node)));
        if let Some(usage) = lasting.await {
            return Err(usage);
        }
        // The removal of a ublk device would wait for those.
        if node.frontend == Frontend::Ublk
            && !is_readable
            && blocking::run(move || node.has_requests()).await
        {
            return Err(HELD_IO.into());
        }
        let (claim, problem) = timeout(OPEN_TIMEOUT, Self::open(node, is_readable))
            .await
            .map_err(|_| HELD_IO)?
            .map_err(|cause| format!("cannot be checked for users: {cause}"))?;
        let (holder, deadline) = (claim.child.id(), Instant::now() + PROBE_TIMEOUT);
        loop {
            match blocking::run(move || opener(node, holder)).await {
                None if problem.is_empty() => return Ok(claim),
                None => return Err(problem),
                Some(usage) if Instant::now() > deadline => return Err(usage),
                Some(_) => sleep(PROBE_PAUSE).await,
            }
        }
    }

    async fn open(node: Node, is_readable: bool) -> io::Result<(Self, String)> {
        let mut command = Command::new(THIS_PROGRAM);
        command.args([COMMAND, &node.to_string()]);
        command.args(is_readable.then_some("--readable"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        // A spawn waits for the exec, which may read the program from a disk.
        let mut child = blocking::run(move || command.spawn()).await?;
        let output = child.stdout.take().ok_or(ErrorKind::BrokenPipe)?;
        let problem = BufReader::new(output).lines().next_line().await?;
        Ok((Self { child }, problem.ok_or(ErrorKind::UnexpectedEof)?))
    }

    /// Returns once the device has been closed.
    pub async fn release(mut self) {
        let _ = self.child.wait().await;
    }
}
