//! What `status` says about a device that works.

use crate::attach::node::Node;
use crate::engine::ublk;
use crate::initiator::View;
use crate::text::format_size;

/// What the kernel cannot do for a ublk device, and what the disk is not fit for.
pub fn limits(ublk: Option<&ublk::Device>, view: &View) -> Vec<String> {
    let waits = ublk.map(|_| "while no daemon runs, its I/O waits without a limit");
    let fixed = ublk.filter(|device| device.can_grow == 0);
    let fixed = fixed.map(|_| "this kernel cannot resize a ublk device");
    let nameless = view.device.as_ref().filter(|disk| !disk.is_unique);
    let nameless = nameless
        .map(|_| "it has no link in /dev/disk/by-id, since its LUN has no identity of its own");
    let all = [waits, fixed, nameless].into_iter().flatten();
    all.map(Into::into).collect()
}

/// Where the device is not what its export would get now.
pub fn differences(node: Node, ublk: Option<&ublk::Device>, view: &View, size: u64) -> Vec<String> {
    const REMEDY: &str = "unmount, detach and attach it";
    let mut notes = Vec::new();
    let wanted = view.config.options.frontend;
    if node.frontend != wanted {
        let (has, wanted) = (node.frontend.name(), wanted.name());
        notes.push(format!("it still uses {has}; for {wanted}, {REMEDY}"));
    }
    let Some(disk) = &view.device else {
        return notes;
    };
    let queues = disk.volume.queues().len();
    match ublk {
        None if queues > 1 => notes.push(format!(
            "an NBD device uses one of the export's {queues} queues; frontend = \"ublk\" uses all"
        )),
        Some(device) if (device.queues as usize) < queues => notes.push(format!(
            "it uses {} of the export's {queues} queues; a device keeps the number that it was \
             made with, which is at most one for each CPU",
            device.queues
        )),
        _ => {}
    }
    if ublk.is_some_and(|device| device.can_grow == 0) && disk.size > size {
        let size = format_size(disk.size);
        notes.push(format!(
            "its disk has grown to {size}; to use that, {REMEDY}"
        ));
    }
    notes
}
