//! The target's calls: listeners on a fabric, and its end of an iSCSI connection.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use super::{
    Carrier, Endpoint, Error, Handle, IscsiConnection, Reactor, endpoint, op, socket_address, sys,
};
use crate::config::Throttle;

/// A listener on verbs or the sim carrier.
pub struct FabricListener(Handle);

impl FabricListener {
    /// Only with `spreads` may its connections go to other reactors than this one.
    pub async fn open(
        reactor: &Reactor,
        carrier: Carrier,
        address: SocketAddr,
        protocol: sys::iserd_protocol,
        tos: Option<u8>,
        spreads: bool,
    ) -> Result<Self, Error> {
        let args = sys::iserd_listen_args {
            endpoint: endpoint(carrier, address, false).with_tos(tos),
            protocol,
            spreads: spreads.into(),
        };
        op::portal_listen(reactor, &args).await.map(Self)
    }

    /// Where the next connection comes from, or why the listener has stopped.
    pub async fn wait(&self) -> Result<SocketAddr, Error> {
        Ok(socket_address(&op::portal_wait(&self.0).await?))
    }

    /// Puts the connection that [`Self::wait`] has reported on this reactor.
    pub async fn accept(&self, reactor: &Reactor) -> Result<Handle, Error> {
        op::portal_accept(&self.0, &reactor.index()).await
    }
}

impl Reactor {
    /// Takes over a socket that was accepted at `local`. The handle is like one from
    /// [`FabricListener::accept`]: an SRP channel, or an iSCSI connection on TCP or iSER.
    pub async fn adopt(
        &self,
        socket: OwnedFd,
        local: &Endpoint,
        srp: bool,
    ) -> Result<Handle, Error> {
        match srp {
            true => op::srp_adopt(self, local).fd(socket).await,
            false => op::iscsi_adopt(self, local).fd(socket).await,
        }
    }
}

/// What one initiator may use of a target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    /// The ID of the LUN behind each number. `None` means all LUNs, including those added later, each
    /// under its ID.
    pub luns: Option<BTreeMap<u16, u16>>,
    pub read_only: bool,
    /// For all sessions of the initiator together.
    pub throttle: Throttle,
    /// It has an entry of its own in `allow`.
    pub is_named: bool,
}

impl Access {
    /// As a call's argument and its data.
    pub fn encode(&self) -> (sys::iserd_access, Vec<u8>) {
        let luns = || self.luns.iter().flatten();
        let renumbered = luns().any(|(number, id)| number != id);
        let flags = sys::iserd_access {
            read_only: self.read_only.into(),
            all_luns: self.luns.is_none().into(),
            renumbered: renumbered.into(),
            throttle: self.throttle.into(),
            is_named: self.is_named.into(),
        };
        let numbers = luns().filter(|_| renumbered).map(|(number, _)| number);
        let data = luns().map(|(_, id)| id).chain(numbers);
        (flags, data.flat_map(|each| each.to_ne_bytes()).collect())
    }

    /// As the argument and the data of a call that changes a session's access.
    pub(super) fn encode_change(
        &self,
        luns_changed: bool,
    ) -> (sys::iserd_set_access_args, Vec<u8>) {
        let (access, luns) = self.encode();
        let args = sys::iserd_set_access_args {
            access,
            luns_changed: luns_changed.into(),
        };
        (args, luns)
    }
}

/// An initiator that has logged in, with its negotiated parameters and its access.
pub struct TargetSession<'a> {
    /// The ID of a target device that has a queue on the connection's reactor.
    pub disk: u64,
    /// In lower case.
    pub initiator_name: &'a str,
    pub isid: [u8; 6],
    pub params: sys::iserd_iscsi_params,
    pub access: &'a Access,
}

impl IscsiConnection {
    /// The local and the remote address of a listener's connection that has received a PDU.
    pub async fn addresses(&self) -> Result<(SocketAddr, SocketAddr), Error> {
        let both = op::iscsi_addresses(&self.0).await?;
        Ok((socket_address(&both.local), socket_address(&both.remote)))
    }

    /// Prepares the connection for SCSI commands. Send the last login response after this.
    pub async fn start_target(&self, session: &TargetSession<'_>) -> Result<(), Error> {
        let (access, luns) = session.access.encode();
        let mut args = sys::iserd_start_target_args {
            disk: session.disk,
            params: session.params,
            access,
            isid: session.isid,
            ..Default::default()
        };
        let room = args.initiator_name.len() - 1;
        let places = args.initiator_name[..room].iter_mut();
        for (place, byte) in places.zip(session.initiator_name.bytes()) {
            *place = byte;
        }
        op::iscsi_start_target(&self.0, &args).data(&luns).await
    }

    /// Takes effect before any later call to the same reactor.
    pub fn set_access(&self, access: &Access, luns_changed: bool) {
        let (args, luns) = access.encode_change(luns_changed);
        op::iscsi_set_access(&self.0, &args).data(&luns).post();
    }
}
