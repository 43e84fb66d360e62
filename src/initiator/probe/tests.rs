//! Probe results and configs for the unit tests of paths and fences.

use super::{Disk, LunInfo};
use crate::config::{self, LunAddress};
use crate::proto::scsi::{Capacity, Identity, Inquiry};

pub const SIZE: u64 = 1 << 20;

/// One LUN, through the portal with this number.
pub fn address(portal: usize) -> LunAddress {
    let url = format!(
        "iscsi://192.0.2.{}/iqn.2026-01.com.example:store/1",
        portal + 1
    );
    url.parse().unwrap()
}

pub fn export(name: &str, portals: std::ops::Range<usize>) -> config::Export {
    config::Export {
        name: name.into(),
        paths: portals.map(address).collect(),
        identity: None,
        attach: false,
        socket: None,
        options: config::ExportOptions::default(),
    }
}

/// A disk with a unique identity, on relative target port 1.
pub fn disk(identity: &str) -> Disk {
    Disk {
        info: LunInfo {
            inquiry: Inquiry::parse(&[0]).unwrap(),
            identity: Some(Identity {
                text: identity.into(),
                ambiguity: None,
            }),
            unreadable: None,
            relative_port: Some(1),
            port_group: None,
            gateway: None,
        },
        capacity: Capacity {
            size: SIZE,
            block_size: 512,
            physical_block_size: 512,
            thin: false,
            holes_zero: false,
            protection_type: 0,
        },
        limits: Default::default(),
        provisioning: None,
        mode: Default::default(),
        access: None,
        groups: Default::default(),
    }
}

pub fn changed(mut disk: Disk, change: impl FnOnce(&mut Disk)) -> Disk {
    change(&mut disk);
    disk
}

pub fn unreadable() -> Disk {
    changed(disk(""), |disk| {
        (disk.info.identity, disk.info.unreadable) = (None, Some("INQUIRY failed".into()));
    })
}
