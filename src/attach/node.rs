//! One /dev/nbdN or /dev/ublkbN, and what sysfs shows of it. Every call that reads blocks.

use std::fmt;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::label::{Label, LabelError};
use super::ublk;
use crate::config::Frontend;
use crate::sysfs::{self, DISKS};

const SECTOR: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub frontend: Frontend,
    pub index: u32,
}

fn prefix(frontend: Frontend) -> &'static str {
    match frontend {
        Frontend::Nbd => "nbd",
        Frontend::Ublk => "ublkb",
    }
}

/// The kernel's block size is at most a page. The volume serves partial I/O to larger blocks.
pub fn kernel_block_size(label: &Label) -> u32 {
    let page = u32::try_from(rustix::param::page_size()).unwrap_or(u32::MAX);
    label.block_size.min(page)
}

impl fmt::Display for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "/dev/{}", self.name())
    }
}

impl Node {
    pub fn at(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        [Frontend::Nbd, Frontend::Ublk]
            .into_iter()
            .find_map(|frontend| {
                let index = name.strip_prefix(prefix(frontend))?.parse().ok()?;
                Some(Self { frontend, index })
            })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (sysfs::entries(DISKS).into_iter()).filter_map(|disk| Self::at(&disk))
    }

    pub fn name(self) -> String {
        format!("{}{}", prefix(self.frontend), self.index)
    }

    /// Whether `path` names this device or one of its partitions.
    pub fn covers(self, path: &str) -> bool {
        let is_partition = |rest: &str| {
            rest.strip_prefix('p')
                .is_some_and(|number| number.parse::<u32>().is_ok())
        };
        path.strip_prefix(&self.to_string())
            .is_some_and(|rest| rest.is_empty() || is_partition(rest))
    }

    pub fn sysfs(self) -> PathBuf {
        Path::new(DISKS).join(self.name())
    }

    fn read(self, attribute: &str) -> Option<String> {
        sysfs::read(&self.sysfs(), attribute)
    }

    /// A device works without any such setting, so the error is only a warning.
    pub fn tune(self, attribute: &str, value: impl fmt::Display) -> Result<(), String> {
        let path = self.sysfs().join(attribute);
        let written = fs::write(&path, value.to_string());
        written.map_err(|cause| format!("cannot set {} to {value}: {cause}", path.display()))
    }

    pub fn label(self) -> Result<Label, LabelError> {
        match self.frontend {
            Frontend::Nbd => Label::parse(&self.read("backend").unwrap_or_default()),
            Frontend::Ublk => ublk::label(self),
        }
    }

    pub fn has(self, label: &Label) -> bool {
        self.label().as_ref() == Ok(label)
    }

    pub fn size(self) -> u64 {
        let sectors = self.read("size").and_then(|text| text.parse().ok());
        sectors.unwrap_or(0) * SECTOR
    }

    pub fn is_read_only(self) -> bool {
        self.read("ro").as_deref() == Some("1")
    }

    pub fn has_requests(self) -> bool {
        let counts = self.read("inflight").unwrap_or_default();
        counts.split_whitespace().any(|count| count != "0")
    }

    /// Their folders in sysfs.
    pub fn partitions(self) -> Vec<PathBuf> {
        let mut parts = sysfs::entries(self.sysfs());
        parts.retain(|part| part.join("partition").exists());
        parts
    }

    /// Sends udev another `add` event, also for each partition. LVM's rules activate volumes only on that
    /// event.
    pub fn announce(self) -> io::Result<()> {
        crate::blocking::assert_allowed();
        fs::write(self.sysfs().join("uevent"), "add")?;
        for partition in self.partitions() {
            // It may have gone since.
            let _ = fs::write(partition.join("uevent"), "add");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_covers_its_partitions_and_no_other_disk() {
        for name in ["/dev/nbd1", "/dev/ublkb1"] {
            let node = Node::at(name.as_ref()).unwrap();
            for (end, covered) in [("", true), ("p12", true), ("6", false), ("p", false)] {
                assert_eq!(node.covers(&format!("{name}{end}")), covered, "{name}{end}");
            }
        }
        assert_eq!(Node::at("/dev/ublkc1".as_ref()), None);
    }
}
