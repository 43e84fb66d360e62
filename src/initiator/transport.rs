//! The one place where a path's transport is chosen.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use super::spelling::{self, Spelling};
use super::{Failure, LocalInitiator, srp};
use crate::config::{
    IbAddress, Keys, Portal, SessionOptions, TargetName, Transport, format_hex_id,
};
use crate::descriptors::{Lease, Purpose};
use crate::engine::{Link, LinkTimeouts, Peer, Rdma, SessionKey, nanoseconds};
use crate::proto::scsi::{Inquiry, LunId, Protocol};

/// One attempt to log in to a target.
#[derive(Clone)]
pub struct Login {
    pub local: Arc<LocalInitiator>,
    pub portal: Portal,
    pub target: TargetName,
    pub options: SessionOptions,
    /// A login ends the target's earlier session with this ID, if it is in the same `scope`.
    pub session_id: [u8; 6],
    /// Like `session_id`, it is kept when the login goes through another portal. Native InfiniBand does
    /// not use it.
    pub(super) srp_port_id: [u8; 16],
    pub(super) is_first: bool,
    /// Which of an export's queues the session serves.
    pub(super) queue: usize,
    /// The names with which this session last logged in.
    pub last_spelling: Option<Spelling>,
    /// Kept between logins, so that a session that has been up can always log in again.
    pub(super) descriptor: Arc<OnceLock<Lease>>,
}

/// A new login ends an old session with the same ID only if both have the same scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// iSCSI, with a digest of the login's names: a target may take another spelling for another host.
    PortalGroup(Option<u16>, [u8; 8]),
    /// SRP, which does not say what other addresses lead to the same port.
    Address(Transport, SocketAddr),
    /// SRP on the native connection manager, with the initiator port ID, which depends on the local port.
    InfiniBand(IbAddress, [u8; 16]),
}

/// The unclean-shutdown marker stores this text, so it cannot change.
impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PortalGroup(group, names) => {
                let tag = group.map_or("none".into(), |tag| tag.to_string());
                write!(
                    formatter,
                    "portal group {tag}, names {}",
                    hex::encode(names)
                )
            }
            Self::Address(transport, address) => write!(formatter, "{transport}://{address}"),
            Self::InfiniBand(address, port_id) => {
                write!(formatter, "{address} as {}", format_hex_id(port_id))
            }
        }
    }
}

pub struct LoggedIn {
    pub link: Link,
    /// `None` if the login ended no earlier session.
    pub scope: Option<Scope>,
    /// The portal of a permanent redirect.
    pub moved_to: Option<Portal>,
    /// `None` on SRP.
    pub spelling: Option<Spelling>,
    /// `None` on plain TCP.
    pub rdma: Option<Rdma>,
}

/// How messages tell a path's queues apart. The first is named as if there were no other.
pub(super) fn queue_suffix(queue: usize) -> String {
    let suffix = (queue > 0).then(|| format!(" (queue {queue})"));
    suffix.unwrap_or_default()
}

impl Login {
    /// `copy` numbers this initiator's sessions to one portal and target.
    pub fn new(
        local: Arc<LocalInitiator>,
        portal: Portal,
        target: TargetName,
        options: SessionOptions,
        copy: u16,
    ) -> Self {
        Self::for_queue(local, portal, target, options, copy, 0)
    }

    pub(super) fn for_queue(
        local: Arc<LocalInitiator>,
        portal: Portal,
        target: TargetName,
        options: SessionOptions,
        copy: u16,
        queue: usize,
    ) -> Self {
        Self {
            session_id: local.queue_session_id(&portal, target.as_str(), copy, queue),
            queue,
            srp_port_id: local.srp_port_id(&portal),
            is_first: copy == 0,
            local,
            portal,
            target,
            options,
            last_spelling: None,
            descriptor: Arc::default(),
        }
    }

    /// How the log names the session.
    pub fn name(&self) -> String {
        let path = self.portal.with_target(&self.target) + &self.portal.origin();
        path + &queue_suffix(self.queue)
    }

    pub async fn run(&self, peer: &Peer) -> Result<LoggedIn, Failure> {
        if self.descriptor.get().is_none() {
            let lease = Lease::take(Purpose::Path, 1).map_err(Failure::lasting)?;
            self.descriptor.get_or_init(|| lease);
        }
        let pacer = self.local.pacer(&self.portal);
        let _turn = pacer.turn().await;
        let mut logged_in = match self.portal.transport.protocol() {
            Protocol::Srp => srp::log_in(self, peer).await?,
            Protocol::Iscsi | Protocol::Iser => spelling::log_in(self, peer).await?,
        };
        let id = self.local.session_id(&self.portal, self.target.as_str(), 0);
        let key = id.iter().fold(0, |key, byte| key << 8 | u64::from(*byte));
        let name = self.name();
        logged_in.link.set_session(SessionKey(key), &name).await?;
        if self.portal.transport != Transport::Iscsi {
            logged_in.rdma = Some(logged_in.link.rdma().await?);
        }
        Ok(logged_in)
    }

    /// For a tool, which has no reconnect loop. A device may fail its first use of a memory window. Then
    /// this logs in again, and that login uses the arena's key, as the daemon's would.
    pub async fn run_and_try_keys(&self, peer: &Peer) -> Result<LoggedIn, Failure> {
        let first = self.run(peer).await?;
        let has_windows = |rdma: &Rdma| rdma.device.is_some() && rdma.keys == Keys::PerCommand;
        if !first.rdma.as_ref().is_some_and(has_windows) {
            return Ok(first);
        }
        let trial = first
            .link
            .execute(LunId::ZERO, &Inquiry::COMMAND, &[])
            .await;
        if trial.is_ok() {
            return Ok(first);
        }
        first.link.0.close().await;
        self.run(peer).await
    }

    /// Advice for the user, when a target ends each session soon after its login.
    pub(super) fn eviction_advice(&self) -> String {
        let identity = self.local.identity();
        if self.portal.infiniband.is_some() {
            "if Linux's ib_srp, another daemon or another path logs in to this target from the same \
             InfiniBand port, give this address an `initiator_ext` of its own"
                .into()
        } else if self.portal.transport.is_srp() {
            format!(
                "if another host has the SRP port ID {}, give it its own, and if two paths lead to \
                 one port of the target, keep only one, or write its address the same way in both and give each a `source`",
                format_hex_id(&self.srp_port_id)
            )
        } else {
            format!(
                "if another host has the initiator name {} and a copy of this state folder, give it its own",
                identity.initiator_name
            )
        }
    }

    pub(super) fn timeouts(&self) -> LinkTimeouts {
        LinkTimeouts {
            silence: nanoseconds(self.options.path_timeout),
            command: nanoseconds(self.options.command_timeout),
        }
    }
}
