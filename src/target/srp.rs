//! One SRP channel of a target: its login, the channels that it replaces, and its end.

use std::net::SocketAddr;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tracing::{info, warn};

use super::connection::{Incoming, LoginPermit};
use super::registry::{AdmissionError, SessionRequest, SessionSlot};
use crate::config::{InitiatorId, Portal, format_hex_id};
use crate::engine::{self, Handle, SrpChannel};

pub async fn serve(incoming: Incoming, handle: Handle, mut permit: LoginPermit) {
    let channel = Arc::new(SrpChannel(handle));
    let slot = run(&incoming, &channel, &mut permit).await;
    channel.0.close().await;
    drop((slot, permit));
}

/// Stands in for an ISID. A host has one port ID for all its paths, so a login replaces only the
/// channels that came to the same address. Linux's target does the same for each port of a card.
fn scope(portal: &Portal, local: SocketAddr) -> [u8; 6] {
    let hash = Sha256::digest(format!("{}://{local}", portal.transport.scheme()));
    std::array::from_fn(|index| hash[index])
}

/// The same codes as Linux's target, since its users know them.
fn rejection(error: AdmissionError) -> engine::SrpRejection {
    use AdmissionError::*;
    match error {
        NotFound => engine::SRP_NO_SUCH_TARGET,
        Forbidden | WrongAddress | Unauthenticated => engine::SRP_CHANNEL_LIMIT,
        Full | NoChannel | SecretMissing => engine::SRP_NO_RESOURCES,
    }
}

/// A target's port ID is its GUID, twice.
fn find_target(incoming: &Incoming, port_id: &[u8; 16]) -> Option<String> {
    let (guid, again) = port_id.split_first_chunk()?;
    let found = incoming.registry.srp_target(&incoming.portal, *guid);
    found.filter(|_| guid == again)
}

/// Runs the login and the session, and logs their end. The caller keeps the permit and the slot until
/// the channel has closed.
async fn run(
    incoming: &Incoming,
    channel: &Arc<SrpChannel>,
    permit: &mut LoginPermit,
) -> Option<SessionSlot> {
    let (registry, portal) = (&incoming.registry, &incoming.portal);
    let request = tokio::select! {
        biased;
        reason = permit.revoked() => Err(reason.to_owned()),
        request = channel.request() => request.map_err(|error| error.message),
    };
    let (login, reported) = request.map_err(|error| incoming.log_dropped(error)).ok()?;
    let (local, remote) = incoming.addresses.unwrap_or(reported);
    let initiator = InitiatorId::SrpPort(login.initiator_port);
    let who = format!("{initiator} at {remote}");
    let name = find_target(incoming, &login.target_port);
    let target = (name.clone()).unwrap_or_else(|| format_hex_id(&login.target_port));
    let register = |target| {
        let request = SessionRequest {
            target,
            initiator,
            isid: scope(portal, local),
            replaces: login.multi_channel == 0,
            portal: portal.clone(),
            address: remote,
            proved: None,
        };
        let channel = channel.clone();
        let on_access = Box::new(move |access: &_, changed| channel.set_access(access, changed));
        registry.register(request, on_access)
    };
    let slot = match name.ok_or(AdmissionError::NotFound).and_then(register) {
        Ok(slot) => slot,
        Err(error) => {
            warn!("refused the login of {who} to {target} on {portal}: {error}");
            channel.reject(rejection(error)).await;
            return None;
        }
    };
    if let Err(cause) = permit.admit(slot.has_predecessors()) {
        warn!("refused the login of {who} to {target} on {portal}: {cause}");
        channel.reject(engine::SRP_NO_RESOURCES).await;
        return Some(slot);
    }
    let mut logged_in = false;
    let session = async {
        if let Err(cause) = accept(channel, &slot).await {
            return cause;
        }
        logged_in = true;
        let queue = incoming.queue.describe();
        info!("{who} logged in to {target} on {portal}{queue}");
        channel.closed().await.message
    };
    let end = tokio::select! {
        biased;
        reason = slot.terminated() => reason,
        end = session => end,
    };
    match logged_in {
        true => info!("the session of {who} with {target} ended: {end}"),
        false => warn!("dropped the login of {who} to {target} on {portal}: {end}"),
    }
    Some(slot)
}

async fn accept(channel: &SrpChannel, slot: &SessionSlot) -> Result<(), String> {
    tokio::select! {
        biased;
        () = slot.wait_for_predecessors() => {}
        end = channel.closed() => {
            return Err(format!("its old channel was still closing, and then {end}"));
        }
    }
    let access = slot.access();
    let accepted = channel.accept(slot.disk, &access, slot.has_predecessors());
    accepted.await.map_err(|error| error.message)
}
