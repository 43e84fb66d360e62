//! What sysfs says about block devices, and which boot this is.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

use super::identity::file_fingerprint;
use crate::sysfs::{self, read};

/// The attributes in which drivers keep a name that moves with the medium, best first.
const NAMES: [&str; 6] = [
    "dm/uuid",
    "md/uuid",
    "wwid",
    "device/wwid",
    "serial",
    "device/serial",
];

/// Differs for each boot of the machine.
pub fn boot_id() -> Option<String> {
    read(Path::new("/proc/sys/kernel/random"), "boot_id")
}

pub struct BlockDevice {
    own: PathBuf,
    /// The whole disk's folder. It differs from `own` for a partition.
    disk: PathBuf,
}

impl BlockDevice {
    pub fn new(number: u64) -> Self {
        let (major, minor) = (major(number), minor(number));
        Self::at(format!("/sys/dev/block/{major}:{minor}").into())
    }

    fn at(own: PathBuf) -> Self {
        let disk = match own.join("partition").exists() {
            true => own.join(".."),
            false => own.clone(),
        };
        Self { own, disk }
    }

    /// The kernel's names of its disk, and of each disk that device-mapper or md has built that on.
    pub fn disks(&self) -> Vec<String> {
        let own = self.disk.canonicalize().map(|disk| sysfs::name(&disk));
        let lower = sysfs::entries(self.disk.join("slaves")).into_iter();
        let lower = lower.flat_map(|each| Self::at(each).disks());
        own.into_iter().chain(lower).collect()
    }

    /// 0 if there is no such limit.
    pub fn queue_limit(&self, name: &str) -> u64 {
        let text = read(&self.disk.join("queue"), name);
        text.and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub fn is_read_only(&self) -> bool {
        read(&self.own, "ro").as_deref() == Some("1")
    }

    /// Identifies the medium, as far as its driver can. Another medium under the same device name differs.
    pub fn fingerprint(&self) -> String {
        let medium = NAMES
            .iter()
            .find_map(|name| read(&self.disk, name))
            .or_else(|| self.loop_medium())
            .or_else(|| self.volatile_medium());
        let medium = medium.unwrap_or_default();
        let start = read(&self.own, "start").unwrap_or("0".into());
        format!("device {medium}, from sector {start}")
    }

    fn loop_medium(&self) -> Option<String> {
        let path = PathBuf::from(read(&self.disk, "loop/backing_file")?);
        let file = fs::metadata(&path).ok()?;
        let offset = read(&self.disk, "loop/offset")?;
        Some(format!("{} + {offset}", file_fingerprint(&path, &file)))
    }

    /// A RAM disk is blank after each boot.
    fn volatile_medium(&self) -> Option<String> {
        let disk = self.disk.canonicalize().ok()?;
        let name = disk.file_name()?.to_str()?;
        (name.starts_with("ram") || name.starts_with("zram")).then(boot_id)?
    }
}

/// The name of a loop device that is backed by this file. A file is mounted through one.
pub fn loop_device_on(path: &Path) -> Option<String> {
    let path = path.canonicalize().ok()?;
    let devices = sysfs::loop_devices(|file| Path::new(file) == path);
    devices.first().map(|device| sysfs::name(device))
}
