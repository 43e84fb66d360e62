//! SRP logins: the request, smaller requests after a rejection, and the messages for rejections.

use std::time::Duration;

use tokio::time::timeout;

use super::transport::{LoggedIn, Login, Scope};
use super::{Failure, connect};
use crate::config::{Portal, format_hex_id};
use crate::engine::{self, Handle, Link, Peer, SrpAnswer, SrpConnectArgs, SrpLogin};

/// The target may first have to end an old channel.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// IU lengths, in the order tried: a command with 8 KiB, 4 KiB, a sector, and no immediate data.
const IU_LENGTHS: [u32; 4] = [8272, 4176, 592, 64];
const DIRECT: u32 = engine::SRP_DIRECT;
const INDIRECT: u32 = engine::SRP_INDIRECT;

/// Lowers the request, if that can overcome the rejection. Each field only ever shrinks.
fn ask_for_less(request: &mut SrpLogin, answer: &SrpAnswer) -> bool {
    match answer.rejection {
        engine::SRP_IU_TOO_LARGE => {
            let shorter = IU_LENGTHS.iter().find(|&&length| length < request.max_iu);
            shorter.map(|&length| request.max_iu = length).is_some()
        }
        engine::SRP_BAD_FORMATS if request.formats == DIRECT | INDIRECT => {
            let only_indirect = answer.formats & request.formats == INDIRECT;
            request.formats = if only_indirect { INDIRECT } else { DIRECT };
            true
        }
        _ => false,
    }
}

fn explain(portal: &Portal, request: &SrpLogin, rejection: u32) -> Failure {
    let refused = |cause: &str| format!("the target rejected the login: {cause}");
    match rejection {
        engine::SRP_NO_CHANNEL => {
            Failure::transient(refused("it cannot establish a channel; see its log"))
        }
        engine::SRP_NO_RESOURCES => Failure::transient(refused(
            "insufficient resources; Linux also says so while its target port is disabled",
        )),
        engine::SRP_IU_TOO_LARGE => Failure::lasting(refused(&format!(
            "it does not take IUs of even {} bytes; raise its limit",
            request.max_iu
        ))),
        engine::SRP_NO_SUCH_TARGET => Failure::lasting(refused(&format!(
            "it has no target port {}; on Linux the GUID is in \
             /sys/module/ib_srpt/parameters/srpt_service_guid, and `iserd check` prints iserd's",
            format_hex_id(&request.target_port)
        ))),
        engine::SRP_BAD_FORMATS => Failure::lasting(refused(
            "it supports none of the descriptor formats that iserd offered",
        )),
        engine::SRP_NO_MULTI_CHANNEL => Failure::lasting(refused(&format!(
            "it allows an initiator only one channel, and this login must not end the daemon's; use {}",
            match portal.infiniband {
                Some(_) => "an address with another initiator_ext",
                None => "a config with another srp_port_id",
            }
        ))),
        engine::SRP_CHANNEL_LIMIT => Failure::lasting(refused(&format!(
            "channel limit reached, which from Linux and iserd means that this host is not \
             allowed in; add an ACL or an `allow` entry for the port ID {}",
            format_hex_id(&request.initiator_port)
        ))),
        other => Failure::lasting(refused(&format!("reason {other:#010x}; see its log"))),
    }
}

/// A login that the target has answered.
struct Answered {
    channel: Handle,
    answer: SrpAnswer,
    /// As it was sent.
    request: SrpLogin,
    scope: Scope,
}

async fn ask(login: &Login, peer: &Peer, request: SrpLogin) -> Result<Answered, Failure> {
    let Login {
        local,
        portal,
        options,
        ..
    } = login;
    let send = |connect, socket, request, scope| async move {
        let args = SrpConnectArgs {
            connect,
            timeouts: login.timeouts(),
            login: request,
        };
        let answered = timeout(ANSWER_TIMEOUT, peer.srp_login(&args, socket)).await;
        let silent = "the portal does not answer; check that it speaks this transport";
        let (channel, answer) = answered.map_err(|_| Failure::transient(silent))??;
        Ok(Answered {
            channel,
            answer,
            request,
            scope,
        })
    };
    let Some(&target) = portal.infiniband.as_deref() else {
        let to_address = |connected: connect::Connected| {
            let scope = Scope::Address(portal.transport, connected.address);
            send(connected.args, connected.socket, request, scope)
        };
        return connect::each_address(&local.engine, portal, options, to_address).await;
    };
    let from_port = |connect, gid| {
        let initiator_port = target.initiator_port_id(gid);
        let request = SrpLogin {
            initiator_port,
            ..request
        };
        send(
            connect,
            None,
            request,
            Scope::InfiniBand(target, initiator_port),
        )
    };
    connect::each_ib_port(target, portal.source, options, from_port).await
}

pub(super) async fn log_in(login: &Login, peer: &Peer) -> Result<LoggedIn, Failure> {
    let target = &login.target;
    // All sessions of a path share a port ID. Only the first may ask the target to end the others.
    // Its other queues count as replacing too, since `session/channels.rs` has them follow such a login.
    let replaces = login.is_first && !login.local.is_tool;
    let mut request = SrpLogin {
        initiator_port: login.srp_port_id,
        target_port: target
            .srp_port_id()
            .ok_or_else(|| Failure::lasting(format_args!("{target} is not an SRP target")))?,
        max_iu: IU_LENGTHS[0],
        formats: DIRECT | INDIRECT,
        multi_channel: (!replaces || login.queue > 0).into(),
    };
    loop {
        let answered = ask(login, peer, request).await?;
        if answered.answer.rejection == engine::SRP_ACCEPTED {
            return Ok(LoggedIn {
                link: Link(answered.channel),
                scope: replaces.then_some(answered.scope),
                moved_to: None,
                spelling: None,
                rdma: None,
            });
        }
        // Closed first, so that two attempts never have the arena registered at once.
        answered.channel.close().await;
        if !ask_for_less(&mut request, &answered.answer) {
            return Err(explain(
                &login.portal,
                &answered.request,
                answered.answer.rejection,
            ));
        }
    }
}
