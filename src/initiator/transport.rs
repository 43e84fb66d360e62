//! The one place where a path's transport is chosen.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{Failure, iscsi, srp};
use crate::config::{Portal, SessionOptions, TargetName, Transport, format_hex_id};
use crate::engine::{Engine, Link, Peer, nanoseconds, sys};
use crate::state::HostIdentity;

/// Who logs in, and with what.
pub struct Caller {
    pub engine: Engine,
    pub identity: HostIdentity,
    /// A tool runs beside a daemon of the same identity, and must not evict its sessions.
    pub is_tool: bool,
}

impl Caller {
    /// For `discover`, `perf`, `doctor` and the plugin: the host's name, but sessions of its own.
    pub fn tool(engine: Engine, identity: HostIdentity) -> Result<Self, getrandom::Error> {
        Ok(Self {
            engine,
            identity: HostIdentity {
                isid_seed: getrandom::u64()?,
                ..identity
            },
            is_tool: true,
        })
    }

    /// Who this host is to that portal.
    pub fn name_at(&self, portal: &Portal) -> String {
        match portal.transport.is_srp() {
            true => format_hex_id(&self.identity.srp_port_id),
            false => self.identity.initiator_name.clone(),
        }
    }

    /// The same for one path in every run, so that a login ends whatever an earlier one left.
    /// `copy` tells apart sessions to one portal and target.
    pub fn session_id(&self, portal: &Portal, target: &str, copy: u16) -> [u8; 6] {
        let hash = Sha256::new()
            .chain_update(self.identity.isid_seed.to_be_bytes())
            .chain_update(format!("{portal}/{target}/{copy}"))
            .finalize();
        // 0x80 marks an ISID as random.
        [0x80, hash[0], hash[1], hash[2], hash[3], hash[4]]
    }
}

/// One attempt to log in to a target.
#[derive(Clone)]
pub struct Login {
    pub caller: Arc<Caller>,
    pub portal: Portal,
    pub target: TargetName,
    pub options: SessionOptions,
    /// A login ends the target's earlier session with this ID, if it is in the same `scope`.
    pub session_id: [u8; 6],
}

/// The portals through which one login ends another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// iSCSI.
    PortalGroup(Option<u16>),
    /// SRP, which does not say what other addresses lead to the same port.
    Address(Transport, SocketAddr),
}

/// The ledger stores this text, so it cannot change.
impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PortalGroup(Some(group)) => write!(formatter, "portal group {group}"),
            Self::PortalGroup(None) => formatter.write_str("portal group"),
            Self::Address(transport, address) => write!(formatter, "{transport}://{address}"),
        }
    }
}

pub struct LoggedIn {
    pub link: Link,
    /// `None` if the login ended no earlier session.
    pub scope: Option<Scope>,
    /// Where the target has moved for good.
    pub moved_to: Option<Portal>,
}

impl Login {
    pub async fn run(&self, peer: &Peer) -> Result<LoggedIn, Failure> {
        let logged_in = match self.portal.transport.is_srp() {
            true => srp::log_in(self, peer).await?,
            false => iscsi::log_in(self, peer).await?,
        };
        let id = self.caller.session_id(&self.portal, &self.target, 0);
        let path = id.iter().fold(0, |path, byte| path << 8 | u64::from(*byte));
        logged_in.link.set_path(path).await?;
        Ok(logged_in)
    }

    /// What may lie behind a target that ends each session soon after its login.
    pub(super) fn eviction_advice(&self) -> String {
        let identity = &self.caller.identity;
        if self.portal.transport.is_srp() {
            format!(
                "if another host has the SRP port ID {}, give it its own, and if two paths lead to \
                 one port of the target, keep only one",
                format_hex_id(&identity.srp_port_id)
            )
        } else {
            format!(
                "if another host has the initiator name {} and a copy of this state folder, give it its own",
                identity.initiator_name
            )
        }
    }

    pub(super) fn timeouts(&self) -> sys::iserd_link_timeouts {
        sys::iserd_link_timeouts {
            silence: nanoseconds(self.options.path_timeout),
            command: nanoseconds(self.options.command_timeout),
        }
    }
}
