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
use crate::blocking;
use crate::state::percent_encode;

pub const FOLDER: &str = "/dev/iserd";
const NAME_MAX: usize = 255;
const DIGEST_BYTES: usize = 8;

/// Held from reading a link to removing it, so that no supervisor removes a link that another has
/// just made.
static CHANGING: Mutex<()> = Mutex::new(());

/// Each export gets a different file name, which cannot leave the folder and is one word in fstab.
pub fn path(export: &str) -> PathBuf {
    let mut name = percent_encode(export, b"-_:+@=,", b".");
    if name.len() > NAME_MAX {
        name.truncate(NAME_MAX - 1 - 2 * DIGEST_BYTES);
        let digest = hex::encode(&Sha256::digest(export)[..DIGEST_BYTES]);
        name = format!("{name}~{digest}");
    }
    Path::new(FOLDER).join(name)
}

fn destination(link: &Path) -> Option<Node> {
    blocking::assert_allowed();
    Node::at(&fs::read_link(link).ok()?)
}

/// Fails if another daemon on this host has attached an export of the same name.
pub fn check_free(label: &Label) -> io::Result<()> {
    let link = path(&label.export);
    let is_theirs = |other: Label| other.export == label.export && other.owner != label.owner;
    match destination(&link).filter(|node| node.label().is_ok_and(is_theirs)) {
        None => Ok(()),
        Some(node) => Err(io::Error::other(format!(
            "{} leads to {node}, which another daemon attached; rename one of the two exports",
            link.display()
        ))),
    }
}

/// Also removes other links to the node. They are left from a device that went while no daemon ran.
pub fn make(export: &str, node: Node) -> io::Result<()> {
    let link = path(export);
    let _changing = CHANGING.lock();
    fs::create_dir_all(FOLDER)?;
    for entry in fs::read_dir(FOLDER)? {
        let other = entry?.path();
        if (other == link) != (destination(&other) == Some(node)) {
            fs::remove_file(other)?;
        }
    }
    if link.is_symlink() {
        return Ok(());
    }
    symlink(node.to_string(), link)
}

pub fn leads_to(export: &str, node: Node) -> bool {
    destination(&path(export)) == Some(node)
}

/// A link that stays is removed when its name or its node is next used.
pub fn remove(export: &str, node: Node) {
    let _changing = CHANGING.lock();
    if leads_to(export, node) {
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
