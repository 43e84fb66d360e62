//! Finding out whether any other process has a ublk device open, without the privilege to look at it.
//! The driver does not say. But the kernel drops a device's cached pages at its last close, so a page that
//! stays cached after our own close shows another opener.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::Instant;

use crate::attach::claim::{PROBE_PAUSE, PROBE_TIMEOUT};
use crate::engine::ublk::write_back;
use crate::sysfs;

/// How much this process has had read from any disk.
fn bytes_read() -> Option<String> {
    let counters = sysfs::read("/proc/self".as_ref(), "io")?;
    let line = counters.lines().find(|it| it.starts_with("read_bytes:"));
    line.map(Into::into)
}

/// Reads the first page. False also if that fails, or the kernel does not count I/O.
fn is_cached(device: &File) -> bool {
    let before = bytes_read();
    device.read_at(&mut [0], 0).is_ok() && before.is_some() && bytes_read() == before
}

/// `None` if somebody else has it open. A device that cannot be read is only checked for unwritten data,
/// for which this waits.
pub fn open_alone(
    open: impl Fn() -> io::Result<File>,
    is_readable: bool,
) -> io::Result<Option<File>> {
    if !is_readable {
        let device = open()?;
        // Data that cannot be written is lost already.
        let _ = write_back(&device);
        return Ok(Some(device));
    }
    is_cached(&open()?);
    let deadline = Instant::now() + PROBE_TIMEOUT;
    while Instant::now() < deadline {
        let device = open()?;
        if !is_cached(&device) {
            return Ok(Some(device));
        }
        drop(device);
        sleep(PROBE_PAUSE);
    }
    Ok(None)
}
