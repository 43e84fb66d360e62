//! Records of paths and lost writes, and which of them belong to an export's disk. No I/O.
//!
//! The state folder stores these types, so their fields cannot change, and a new one needs a default.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::proof::{LostSession, Proof};
use crate::config::{self, LunAddress, Portal};
use crate::initiator::probe::{Disk, place};
use crate::proto::scsi::Gateway;

/// Where at its target a session has arrived.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TargetPort {
    /// The logins that can end the session; `None` if there are none.
    pub scope: Option<String>,
    pub relative_port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<Gateway>,
}

/// A path on which writes go to a disk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PathRecord {
    pub identity: String,
    pub export: String,
    pub path: String,
    /// The initiator name or SRP port ID that logs in there.
    pub initiator: String,
    pub quarantine: Duration,
    /// `None` for a path that is only suspected.
    pub port: Option<TargetPort>,
    /// Each queue has a session ID of its own.
    #[serde(default)]
    pub queue: usize,
}

/// In lower case, since another spelling may lead to the same target.
fn path_text(address: &LunAddress) -> String {
    address.to_string().to_lowercase()
}

impl PathRecord {
    pub fn is_at(&self, address: &LunAddress) -> bool {
        self.path == path_text(address)
    }

    /// Whether both call for the same fence, whatever the export's name and quarantine.
    pub fn is_same_session(&self, other: &Self) -> bool {
        (
            &self.identity,
            &self.path,
            &self.initiator,
            &self.port,
            self.queue,
        ) == (
            &other.identity,
            &other.path,
            &other.initiator,
            &other.port,
            other.queue,
        )
    }
}

/// A disk with a deferred error, and the export that received it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostWrite {
    pub identity: String,
    pub export: String,
}

/// What is known of a daemon that did not stop cleanly, and whose writes may still be on their way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Crash {
    /// It listed its paths.
    pub has_list: bool,
    /// It, or one that crashed before it, may have been an earlier release. Such a release keeps no
    /// list, and leaves a later release's list in place.
    pub may_be_earlier_release: bool,
    /// No login is known to end its sessions. Its list lacks some, or does not say which paths had a
    /// second session to a portal and target.
    pub cannot_fence: bool,
}

impl Crash {
    /// Whether it can have written only by the paths that it listed.
    pub fn has_complete_list(self) -> bool {
        self.has_list && !self.may_be_earlier_release && !self.cannot_fence
    }
}

/// An export and the disk that it serves.
#[derive(Clone, Copy)]
pub struct ExportedDisk<'a> {
    pub config: &'a config::Export,
    pub identity: &'a str,
    pub disk: &'a Disk,
}

impl ExportedDisk<'_> {
    pub fn has_unique_identity(self) -> bool {
        self.disk.info.ambiguity().is_none()
    }

    pub fn record(
        self,
        at: &LunAddress,
        queue: usize,
        initiator: String,
        port: Option<TargetPort>,
    ) -> PathRecord {
        PathRecord {
            identity: self.identity.to_owned(),
            export: self.config.name.clone(),
            path: path_text(at),
            initiator,
            quarantine: self.config.options.quarantine,
            port,
            queue,
        }
    }

    pub fn proof(self, lost: LostSession, address: LunAddress) -> Proof {
        Proof {
            lost,
            address,
            identity: self.identity.to_owned(),
            capacity: (!self.has_unique_identity()).then_some(self.disk.capacity),
        }
    }

    /// An identity that other disks may have too counts only under the same name, or on the same path.
    pub fn matches(self, record: &PathRecord) -> bool {
        record.identity == self.identity
            && (self.has_unique_identity()
                || record.export == self.config.name
                || self.config.paths.iter().any(|path| record.is_at(path)))
    }

    /// Whether a removed export's record may be for this disk, under another name and portal.
    pub fn may_match(self, record: &PathRecord) -> bool {
        let has_its_lun = |old: LunAddress| {
            (self.config.paths.iter())
                .any(|new| new.target.lower_case() == old.target.as_str() && new.lun == old.lun)
        };
        record.identity == self.identity
            && LunAddress::from_written(&record.path).is_some_and(has_its_lun)
    }

    /// `found_at` is the path that led to the disk.
    pub fn matches_lost_write(self, lost: &LostWrite, found_at: &LunAddress) -> bool {
        // Either daemon may have been unable to read the identity.
        let is_unread = self.disk.info.unreadable.is_some() || lost.identity == place(found_at);
        match lost.export == self.config.name {
            true => lost.identity == self.identity || is_unread,
            false => lost.identity == self.identity && self.has_unique_identity(),
        }
    }

    /// The paths by which a crashed daemon may have written to this disk: those that it `listed`, and
    /// this export's. Each comes with its proof, unless only the quarantine can release it.
    pub fn fences_after(
        self,
        crash: Crash,
        listed: Vec<PathRecord>,
        initiator_at: impl Fn(&Portal) -> String,
    ) -> Vec<(PathRecord, Option<Proof>)> {
        let mut records = listed.clone();
        for address in &self.config.paths {
            if !records
                .iter()
                .any(|known| known.queue == 0 && known.is_at(address))
            {
                records.push(self.record(address, 0, initiator_at(&address.portal), None));
            }
        }
        let with_proof = |record: PathRecord| {
            let is_unlikely = crash.has_list && !listed.contains(&record);
            let suspected = LostSession::Suspected { is_unlikely };
            let lost = record.port.clone().map_or(suspected, LostSession::Recorded);
            let address = LunAddress::from_written(&record.path).filter(|address| {
                // An earlier release knows no sources, so its sessions on such paths had other IDs.
                !crash.cannot_fence
                    && (!crash.may_be_earlier_release || record.is_at(address))
                    && initiator_at(&address.portal) == record.initiator
            });
            (record, address.map(|address| self.proof(lost, address)))
        };
        records.into_iter().map(with_proof).collect()
    }
}
