//! The links under /dev/iserd, which keep their names whatever number a device gets. Reading or
//! changing one blocks.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use sha2::{Digest, Sha256};

use super::label::Label;
use super::node::Node;
use super::udev;
use crate::state::percent_encode;
use crate::{blocking, sysfs};

pub const FOLDER: &str = "/dev/iserd";
const NAME_MAX: usize = 255;
const DIGEST_BYTES: usize = 8;

/// Held from reading a link to removing it, so that no supervisor removes a link that another has
/// just made.
static CHANGING: Mutex<()> = Mutex::new(());

/// Different for each text. It cannot leave its folder, and is one word in fstab.
pub fn encode(text: &str) -> String {
    percent_encode(text, b"-_:+@=,", b".")
}

/// Replaces the end of a name that is too long with a digest of the text that it was made from.
pub fn shorten(mut name: String, text: &str, longest: usize) -> String {
    if name.len() > longest {
        name.truncate(longest - 1 - 2 * DIGEST_BYTES);
        let digest = hex::encode(&Sha256::digest(text)[..DIGEST_BYTES]);
        name = format!("{name}~{digest}");
    }
    name
}

fn file_name(export: &str) -> String {
    shorten(encode(export), export, NAME_MAX)
}

pub fn path(export: &str) -> PathBuf {
    Path::new(FOLDER).join(file_name(export))
}

/// If a link of this name could be a partition's, the name of that disk's link.
pub fn disk_of_partition(name: &str) -> Option<&str> {
    let (disk, number) = name.rsplit_once(udev::PARTITION)?;
    let is_number = !number.is_empty() && number.bytes().all(|each| each.is_ascii_digit());
    is_number.then_some(disk)
}

fn destination(link: &Path) -> Option<Node> {
    blocking::assert_allowed();
    Node::at(&fs::read_link(link).ok()?)
}

/// Fails if the export's link belongs to something else: an export that another daemon on this host has
/// attached, or a partition.
pub fn check_free(label: &Label) -> io::Result<()> {
    let link = path(&label.export);
    let is_theirs = |other: Label| other.export == label.export && other.owner != label.owner;
    let cause = match destination(&link).filter(|node| node.label().is_ok_and(is_theirs)) {
        Some(node) => {
            format!("leads to {node}, which another daemon attached; rename one of the two exports")
        }
        None => match disk_of_partition(&label.export) {
            Some(disk) if is_partitions(&link, disk) => format!(
                "is the name for a partition of {}; rename the export",
                path(disk).display()
            ),
            _ => return Ok(()),
        },
    };
    Err(io::Error::other(format!("{} {cause}", link.display())))
}

/// Whether udev has made that link for a partition of `disk`, or would.
fn is_partitions(link: &Path, disk: &str) -> bool {
    let is_named = |node: Node| {
        node.label().is_ok_and(|label| label.export == disk)
            && udev::names_partitions(FOLDER.as_ref(), node)
    };
    // The daemon's own links are absolute.
    let is_udevs = fs::read_link(link).is_ok_and(|to| to.is_relative()) && link.exists();
    is_udevs || destination(&path(disk)).is_some_and(is_named)
}

/// The links that udev is to make for a device.
pub struct Wishes {
    /// Not if an export has the name that a partition would get.
    pub for_partitions: bool,
    /// Unless other disks may have it too.
    pub identity: Option<String>,
}

/// Also removes other links to the node. They are left from a device that went while no daemon ran.
/// Returns whether udev has anything new to learn.
pub fn make(export: &str, node: Node, mut wishes: Wishes) -> io::Result<bool> {
    let (link, name) = (path(export), file_name(export));
    let _changing = CHANGING.lock();
    fs::create_dir_all(FOLDER)?;
    for entry in fs::read_dir(FOLDER)? {
        let other = entry?.path();
        let leads_to = destination(&other);
        if (other == link) != (leads_to == Some(node)) {
            fs::remove_file(other)?;
        } else if leads_to.is_some() && disk_of_partition(&sysfs::name(&other)) == Some(&name) {
            wishes.for_partitions = false;
        }
    }
    let is_new = !link.is_symlink();
    if is_new {
        symlink(node.to_string(), link)?;
    }
    let partitions = wishes.for_partitions.then_some(&*name);
    let properties = udev::properties(partitions, wishes.identity.as_deref());
    Ok(udev::write(FOLDER.as_ref(), node, &properties)? || is_new)
}

pub fn leads_to(export: &str, node: Node) -> bool {
    destination(&path(export)) == Some(node)
}

/// A link that stays is removed when its name or its node is next used.
pub fn remove(export: &str, node: Node) {
    let _changing = CHANGING.lock();
    if leads_to(export, node) {
        udev::remove(FOLDER.as_ref(), node);
        let _ = fs::remove_file(path(export));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_is_one_file_in_the_folder() {
        for (export, link) in [
            ("data", "data"),
            (
                "iqn.2026-01.com.example:store/1",
                "iqn.2026-01.com.example:store%2F1",
            ),
            ("../a b%", "%2E.%2Fa%20b%25"),
        ] {
            assert_eq!(path(export), Path::new(FOLDER).join(link));
        }
        let [one, other] = ["1", "2"].map(|end| path(&("/".repeat(254) + end)));
        assert_eq!(one.file_name().unwrap().len(), NAME_MAX);
        assert_ne!(one, other);
    }
}
