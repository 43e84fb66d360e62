//! SRP's calls: a channel at the initiator, and one at the target.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use super::{Access, Error, Handle, Peer, op, socket_address, sys};

impl Peer {
    /// Connects and logs in. If the target accepts, the handle is a link's.
    pub async fn srp_login(
        &self,
        args: &sys::iserd_srp_connect_args,
        socket: Option<OwnedFd>,
    ) -> Result<(Handle, sys::iserd_srp_answer), Error> {
        let channel = op::srp_connect(&self.handle, args).fd(socket).await?;
        let answer = op::srp_answer(&channel).await?;
        Ok((channel, answer))
    }
}

/// A target's end of a channel.
pub struct SrpChannel(pub Handle);

impl SrpChannel {
    /// The login, and on a listener's channel the local and the remote address.
    pub async fn request(&self) -> Result<(sys::iserd_srp_login, (SocketAddr, SocketAddr)), Error> {
        let sys::iserd_srp_request { login, addresses } = op::srp_request(&self.0).await?;
        let (local, remote) = (&addresses.local, &addresses.remote);
        Ok((login, (socket_address(local), socket_address(remote))))
    }

    /// Returns once the rejection has been sent, or the channel has closed.
    pub async fn reject(&self, rejection: sys::iserd_srp_rejection) {
        op::srp_reject(&self.0, &rejection).post_and_wait().await;
    }

    /// `disk` is the ID of a target device that has a queue on the channel's reactor.
    pub async fn accept(&self, disk: u64, access: &Access, replaced: bool) -> Result<(), Error> {
        let (access, luns) = access.encode();
        let args = sys::iserd_srp_start_args {
            disk,
            access,
            closed_channels: replaced.into(),
        };
        op::srp_start_target(&self.0, &args).data(&luns).await
    }

    /// Takes effect before any later call to the same reactor.
    pub fn set_access(&self, access: &Access, luns_changed: bool) {
        let (args, luns) = access.encode_change(luns_changed);
        op::srp_set_access(&self.0, &args).data(&luns).post();
    }

    /// Returns why the channel has closed.
    pub async fn closed(&self) -> Error {
        loop {
            if let Err(end) = op::srp_watch(&self.0).await {
                return end;
            }
        }
    }
}
