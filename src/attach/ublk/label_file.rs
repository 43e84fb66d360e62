//! The label of a ublk device. The driver keeps only 64 bits for a server, so those are a digest of the
//! label, and its text is the file /dev/iserd/.ublkbN. Like the device, that does not survive a reboot.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use sha2::{Digest, Sha256};

use crate::attach::label::{Label, LabelError};
use crate::attach::link::FOLDER;
use crate::attach::node::Node;
use crate::{blocking, sysfs};

/// Keeps the label of a new device from being removed in place of an older one with the same number.
static CHANGING: Mutex<()> = Mutex::new(());

/// No export's link starts with a dot.
fn path(node: Node) -> PathBuf {
    blocking::assert_allowed();
    Path::new(FOLDER).join(format!(".{}", node.name()))
}

pub fn mark(label: &Label) -> u64 {
    let digest = Sha256::digest(label.text());
    (digest[..8].iter()).fold(0, |mark, byte| mark << 8 | u64::from(*byte))
}

pub fn read(node: Node) -> Result<Label, LabelError> {
    Label::parse(&fs::read_to_string(path(node)).unwrap_or_default())
}

pub fn write(node: Node, label: &Label) -> io::Result<()> {
    let (path, _changing) = (path(node), CHANGING.lock());
    let temporary = path.with_extension("new");
    let written = fs::create_dir_all(FOLDER)
        .and_then(|()| fs::write(&temporary, label.text()))
        .and_then(|()| fs::rename(&temporary, &path));
    written.map_err(|cause| io::Error::other(format!("cannot write {}: {cause}", path.display())))
}

pub fn remove_if(node: Node, is_stale: impl FnOnce(&Label) -> bool) {
    let _changing = CHANGING.lock();
    if read(node).is_ok_and(|label| is_stale(&label)) {
        let _ = fs::remove_file(path(node));
    }
}

/// Those that have a label.
pub fn nodes() -> impl Iterator<Item = Node> {
    let node_of = |file: PathBuf| Node::at(sysfs::name(&file).strip_prefix('.')?.as_ref());
    sysfs::entries(FOLDER).into_iter().filter_map(node_of)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel keeps the mark, so a release that computed another could adopt no device.
    #[test]
    fn the_mark_of_a_label_never_changes() {
        let text = r#"iserd 1 {"owner":"0f","export":"a","identity":"naa.6","block_size":512}"#;
        assert_eq!(mark(&Label::parse(text).unwrap()), 0x456c_022f_6b88_65f8);
    }
}
