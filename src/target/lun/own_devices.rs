//! Refuses a store that rests on one of the daemon's own ublk devices. At a stop, the store's last flush
//! would wait for a device that only the next daemon can serve, and that cannot start meanwhile.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use super::access::refusal;
use super::block_device::BlockDevice;

type IsOwn = Box<dyn Fn(&str) -> bool + Send + Sync>;

static IS_OWN: OnceLock<IsOwn> = OnceLock::new();

/// `is_own` gets the kernel's name of a disk, and may block. Only the first call counts.
pub fn refuse_stores_on(is_own: impl Fn(&str) -> bool + Send + Sync + 'static) {
    IS_OWN.get_or_init(|| Box::new(is_own));
}

/// The store need not exist yet.
pub fn check(path: &Path) -> io::Result<()> {
    let found = path.ancestors().find_map(|each| fs::metadata(each).ok());
    let (Some(is_own), Some(found)) = (IS_OWN.get(), found) else {
        return Ok(());
    };
    let is_device = found.file_type().is_block_device();
    let device = BlockDevice::new(if is_device { found.rdev() } else { found.dev() });
    match device.disks().into_iter().find(|disk| is_own(disk)) {
        None => Ok(()),
        Some(disk) => Err(refusal(
            path,
            format_args!(
                "is on /dev/{disk}, which this daemon has attached, so it could never stop; serve it from a second daemon"
            ),
        )),
    }
}
