//! What SendTargets tells an initiator.

use std::net::SocketAddr;
use std::sync::Arc;

use super::registry::Caller;
use crate::config::{Chap, Portal, Target, TargetChap};
use crate::proto::login::target::Policy;
use crate::proto::send_targets::Entry;
use crate::proto::target_address::TargetAddress;

/// The initiator may authenticate with the `discovery_chap` of any target that allows it. CHAP is
/// optional only if one of those targets has none.
pub fn policy(targets: &[Arc<Target>], caller: Caller) -> Policy {
    let admitting = targets.iter().filter(|it| caller.entry(it).is_ok());
    policy_of(admitting.map(|target| target.discovery_chap.as_ref()))
}

/// The policy that passes whoever meets one of these. `None` asks for nothing.
pub fn policy_of<'a>(choices: impl IntoIterator<Item = Option<&'a TargetChap>>) -> Policy {
    let mut policy = Policy::default();
    for choice in choices {
        policy.chap_optional |= choice.is_none();
        for chap in choice.into_iter().flat_map(TargetChap::accepted) {
            if !policy.chap.contains(chap) {
                policy.chap.push(chap.clone());
            }
        }
        let expired = choice.and_then(TargetChap::expired);
        policy
            .expired
            .extend(expired.map(|it| it.initiator.clone()));
    }
    policy
}

pub fn is_listed(target: &Target, caller: Caller, proved: &[Chap]) -> bool {
    let is_proved = |chap: &TargetChap| proved.iter().any(|it| chap.accepts(it));
    caller.entry(target).is_ok() && target.discovery_chap.as_ref().is_none_or(is_proved)
}

/// Whether some target is listed only because of its old secret.
pub fn used_old_secret(targets: &[Arc<Target>], caller: Caller, proved: &[Chap]) -> bool {
    let listed = targets.iter().filter(|it| is_listed(it, caller, proved));
    let mut required = listed.filter_map(|target| target.discovery_chap.as_ref());
    required.any(|chap| !proved.iter().any(|it| chap.is_current(it)))
}

/// The target's entry for an initiator that reached `portal` at `local`.
///
/// A TargetAddress names no transport, so only the addresses of that initiator's transport are listed.
pub fn entry(target: &Target, portal: &Portal, local: SocketAddr) -> Entry {
    let advertised = target.advertise.iter();
    let advertised =
        advertised.filter(|each| each.transport.is_none_or(|own| own == portal.transport));
    let advertised = advertised.map(|each| TargetAddress {
        host: each.endpoint.host.clone(),
        port: each.endpoint.port,
        group: each.portal_group.or(Some(target.portal_group)),
    });
    let mut addresses = Vec::from_iter(advertised);
    if addresses.is_empty() {
        addresses = listening_addresses(target, portal, local);
    }
    Entry {
        name: target.spelling.clone(),
        addresses,
    }
}

fn listening_addresses(target: &Target, portal: &Portal, local: SocketAddr) -> Vec<TargetAddress> {
    let here = local.ip();
    let host = |other: &Portal| match other.ip() {
        _ if other == portal => Some(here.to_string()),
        Some(ip) if ip.is_unspecified() => {
            (ip.is_ipv6() == here.is_ipv6()).then(|| here.to_string())
        }
        Some(ip) => (!ip.is_loopback() || here.is_loopback()).then(|| ip.to_string()),
        None if other.host == "localhost" && !here.is_loopback() => None,
        // A zone names an interface of this host.
        None => other.host.split('%').next().map(str::to_owned),
    };
    let others = target.listen.iter();
    let others = others.filter(|other| other.transport == portal.transport && *other != portal);
    let listed = |each: &Portal| {
        Some(TargetAddress {
            host: host(each)?,
            port: each.port,
            group: Some(target.portal_group),
        })
    };
    let portals = [portal].into_iter().chain(others);
    portals.filter_map(listed).collect()
}
