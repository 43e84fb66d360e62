//! What proves that a lost session can no longer write to a LUN. Nothing else decides that.
//!
//! A login with the lost session's ID obliges the target to end that session, but its answer proves
//! nothing. SCST and FreeBSD's ctld answer first, and hold the new session's commands until the old
//! one is gone. Another server with the target's name ends nothing at all. So the proof is a command
//! that the new session has completed on that LUN, and that has shown the same disk.
//!
//! A session to one of iserd's gateways has a second proof: another gateway of the same image, asked after the
//! loss, is the owner. It has blocklisted the first, or has seen it finish its writes. And if the first becomes
//! the owner again, it serves no session that its host has given up.

use super::records::TargetPort;
use crate::config::LunAddress;
use crate::initiator::Failure;
use crate::initiator::probe::LunInfo;
use crate::initiator::session::LoginInfo;
use crate::proto::scsi::{Capacity, Gateway, GatewayPage};

/// The session whose writes are in doubt.
#[derive(Clone, Debug, PartialEq)]
pub enum LostSession {
    /// One of this daemon's, and the relative target port through which it reached the LUN.
    Own { login: LoginInfo, port: Option<u16> },
    /// A crashed daemon's, as the unclean-shutdown marker describes it.
    Recorded(TargetPort),
    /// A crashed daemon may have had one on this path. `is_unlikely` if it listed its paths without
    /// this one. An earlier release, which keeps no list, may still have run since.
    Suspected { is_unlikely: bool },
}

impl LostSession {
    /// Whether this login, made with the lost session's ID, obliges the target to end that session.
    pub fn is_replaced_by(&self, later: LoginInfo) -> bool {
        later.scope.is_some_and(|scope| match self {
            Self::Own { login, .. } => later.number > login.number && login.scope == Some(scope),
            Self::Recorded(old) => later.is_direct && old.scope == Some(scope.to_string()),
            Self::Suspected { .. } => later.is_direct,
        })
    }

    /// Every node of an SCST cluster has portal group 1, but each has a target port of its own.
    fn came_through(&self, relative_port: Option<u16>) -> bool {
        match self {
            Self::Own { port, .. } => *port == relative_port,
            Self::Recorded(old) => old.relative_port == relative_port,
            Self::Suspected { .. } => true,
        }
    }
}

/// Whether `other` could show that the sessions of the gateway `lost` write nothing more.
pub fn is_witness(lost: Gateway, other: Gateway) -> bool {
    other.image == lost.image && other.portal_group != lost.portal_group
}

/// `page` must have been asked for after the session to `lost` had ended.
pub fn shows_other_owner(lost: Gateway, page: GatewayPage) -> bool {
    page.is_owner && is_witness(lost, page.gateway)
}

/// What the target answered on the new session.
pub enum Evidence {
    /// Its list of LUNs lacks this one.
    NoLun(Failure),
    /// The answer to INQUIRY, with the capacity if [`Proof::needs_capacity`].
    Lun(LunInfo, Option<Capacity>),
}

/// The proof that is required for one LUN and one lost session.
#[derive(Clone, Debug, PartialEq)]
pub struct Proof {
    pub lost: LostSession,
    pub address: LunAddress,
    pub identity: String,
    /// Set only if another disk may have the same identity, since a disk can be resized.
    pub capacity: Option<Capacity>,
}

impl Proof {
    fn mismatch(&self, info: &LunInfo, capacity: Option<Capacity>) -> Option<&'static str> {
        let shape = |capacity: Capacity| (capacity.size, capacity.block_size);
        if info.identity_at(&self.address) != self.identity {
            Some("it leads to another disk")
        } else if !self.lost.came_through(info.relative_port) {
            Some("it leads to another port of the target")
        } else if self.capacity.is_some() && self.capacity.map(shape) != capacity.map(shape) {
            Some("it leads to a disk of another size")
        } else {
            None
        }
    }

    /// Whether the outcome still depends on the capacity after this answer to INQUIRY.
    pub fn needs_capacity(&self, info: &LunInfo) -> bool {
        self.capacity.is_some() && self.mismatch(info, self.capacity).is_none()
    }

    /// Fails with the reason why the evidence is no proof.
    pub fn check(&self, evidence: Evidence) -> Result<(), Failure> {
        match evidence {
            // Either the target has shown the disk, or it lacks the disk and nothing says that this
            // path was ever used.
            _ if self.lost == (LostSession::Suspected { is_unlikely: true }) => Ok(()),
            Evidence::NoLun(failure) => Err(failure),
            Evidence::Lun(info, capacity) => {
                (self.mismatch(&info, capacity)).map_or(Ok(()), |why| Err(Failure::lasting(why)))
            }
        }
    }
}
