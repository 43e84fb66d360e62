//! Which links udev is to make for a device and its partitions. The package's rules read that from a file
//! beside the device's own link. udev then follows the partitions as they come and go, also while no daemon
//! runs. Every call on a file blocks.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::node::Node;
use crate::{blocking, sysfs};

/// What udev puts between a disk's link and a partition's number.
pub const PARTITION: &str = "-part";
/// Leaves room for a partition's number in a file name.
const LONGEST_NAME: usize = 255 - PARTITION.len() - 5;
const PARTITIONS_KEY: &str = "ISERD_PARTITIONS";

/// The names that udev gives the same disk under Linux's own initiators, with scsi_id.
fn scsi_names(identity: &str) -> Vec<(&'static str, String)> {
    let is_hex = |digits: &str| digits.bytes().all(|each| each.is_ascii_hexdigit());
    match identity.split_once('.').filter(|(_, id)| is_hex(id)) {
        Some(("naa", id)) if [16, 32].contains(&id.len()) => vec![
            ("ISERD_SCSI", format!("scsi-3{id}")),
            ("ISERD_WWN", format!("wwn-0x{id}")),
        ],
        Some(("eui", id)) if [16, 24, 32].contains(&id.len()) => {
            vec![("ISERD_SCSI", format!("scsi-2{id}"))]
        }
        _ => Vec::new(),
    }
}

/// The target chooses the identity. Whatever that is, the name is one word and one file, and is not that of
/// another identity or of a partition.
fn own_name(identity: &str) -> String {
    let plain = super::link::encode(identity).replace(PARTITION, "%2Dpart");
    super::link::shorten(format!("iserd-{plain}"), identity, LONGEST_NAME)
}

/// `link` is the name after which the partitions are called. `identity` must be that of no other disk.
pub fn properties(link: Option<&str>, identity: Option<&str>) -> String {
    let link = link.filter(|name| name.len() <= LONGEST_NAME);
    let mut all = Vec::from_iter(link.map(|name| (PARTITIONS_KEY, name.to_owned())));
    if let Some(identity) = identity {
        all.push(("ISERD_ID", own_name(identity)));
        all.extend(scsi_names(identity));
    }
    String::from_iter(all.iter().map(|(key, name)| format!("{key}={name}\n")))
}

/// No export's link starts with a dot.
fn prefix(node: Node) -> String {
    format!(".udev-{}-", node.name())
}

/// It has the disk's sequence number, so a file that was left behind says nothing of a later device.
fn path(folder: &Path, node: Node) -> PathBuf {
    let sequence = sysfs::read(&node.sysfs(), "diskseq").unwrap_or_default();
    folder.join(prefix(node) + &sequence)
}

fn read(folder: &Path, node: Node) -> Option<String> {
    fs::read_to_string(path(folder, node)).ok()
}

pub fn names_partitions(folder: &Path, node: Node) -> bool {
    read(folder, node).is_some_and(|text| text.starts_with(PARTITIONS_KEY))
}

/// Returns whether anything has changed.
pub fn write(folder: &Path, node: Node, properties: &str) -> io::Result<bool> {
    if read(folder, node).as_deref() == Some(properties) {
        return Ok(false);
    }
    let (path, temporary) = (path(folder, node), folder.join(prefix(node) + "new"));
    fs::write(&temporary, properties)?;
    fs::rename(&temporary, &path)?;
    remove_except(folder, node, Some(&path));
    Ok(true)
}

pub fn remove(folder: &Path, node: Node) {
    remove_except(folder, node, None);
}

fn remove_except(folder: &Path, node: Node, kept: Option<&Path>) {
    blocking::assert_allowed();
    let prefix = prefix(node);
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_its = (entry.file_name().as_encoded_bytes()).starts_with(prefix.as_bytes());
        if is_its && Some(&*entry.path()) != kept {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_disk_has_the_names_that_scsi_id_would_give_it() {
        assert_eq!(
            properties(Some("data"), Some("naa.5000c50012345678")),
            "ISERD_PARTITIONS=data\nISERD_ID=iserd-naa.5000c50012345678\n\
             ISERD_SCSI=scsi-35000c50012345678\nISERD_WWN=wwn-0x5000c50012345678\n"
        );
        assert_eq!(
            properties(None, Some("eui.0011223344556677")),
            "ISERD_ID=iserd-eui.0011223344556677\nISERD_SCSI=scsi-20011223344556677\n"
        );
        assert_eq!(properties(None, Some("naa.50")), "ISERD_ID=iserd-naa.50\n");
        assert_eq!(properties(Some(&"a".repeat(255)), None), "");
    }

    #[test]
    fn no_identity_can_name_another_file_or_property() {
        let long = "t10.%FF".repeat(200);
        let identities = [
            "t10.a",
            "t10.a-part1",
            "t10.a%2Dpart1",
            "t10.../../sda",
            "t10.a b\nISERD_WWN=\"$kernel\"\\",
            &long,
            &format!("{long}1"),
        ];
        let names = HashSet::from(identities.map(own_name));
        assert_eq!(names.len(), identities.len());
        for name in names {
            let is_plain = |each: u8| each.is_ascii_alphanumeric() || b"-_.%=~".contains(&each);
            assert!(name.bytes().all(is_plain), "{name}");
            assert!(name.len() <= LONGEST_NAME && !name.contains(PARTITION));
        }
    }
}
