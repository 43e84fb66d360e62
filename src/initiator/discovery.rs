//! Which targets a portal has, where each is reached, and which of its LUNs are disks.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::probe::{Disk, Prober, disks_among, list_luns};
use super::transport::{Caller, Login};
use super::{Failure, iscsi};
use crate::config::{Chap, MAX_PATHS, Portal, SessionOptions, TargetName};
use crate::engine::Peer;
use crate::proto::target_address::TargetAddress;

/// Each costs a session and an arena, so a portal cannot be allowed to name any number.
const MAX_TARGETS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoundTarget {
    pub name: TargetName,
    /// The portal that was asked comes first, if it is among them.
    pub portals: Vec<Portal>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Found {
    pub targets: Vec<FoundTarget>,
    /// What was skipped, and why.
    pub warnings: Vec<String>,
}

/// Where a listed address is from here, or `None` if it means something only on the target's own host.
fn locate(listed: &TargetAddress, asked: &Portal, reached: SocketAddr) -> Option<Portal> {
    let host = match listed.host.parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() || ip.to_canonical() == reached.ip().to_canonical() => {
            &asked.host
        }
        Ok(ip) if ip.is_loopback() && !reached.ip().is_loopback() => return None,
        Ok(IpAddr::V6(ip)) if ip.is_unicast_link_local() => return None,
        _ => &listed.host,
    };
    Some(Portal {
        transport: asked.transport,
        host: host.clone(),
        port: listed.port,
    })
}

pub async fn find_targets(
    caller: &Caller,
    portal: &Portal,
    options: &SessionOptions,
    chap: Option<&Chap>,
) -> Result<Found, Failure> {
    // What it found could not be logged in to, so no export would be there to show the cause.
    if let Some(cause) = options.chap.as_ref().and_then(Chap::why_unusable) {
        return Err(Failure::lasting(cause));
    }
    let (listing, reached) = iscsi::send_targets(caller, portal, options, chap).await?;
    let mut warnings = listing.warnings;
    let mut targets = BTreeMap::<String, FoundTarget>::new();
    let mut unusable = Vec::new();
    for entry in listing.targets {
        let name = match TargetName::parse(portal.transport, &entry.name) {
            Ok(name) if targets.len() < MAX_TARGETS => name,
            Ok(_) => {
                warnings.push(format!("skipped the targets after the first {MAX_TARGETS}"));
                break;
            }
            Err(invalid) => {
                unusable.push(invalid);
                continue;
            }
        };
        let portals = Vec::new();
        let target = targets
            .entry(name.to_string())
            .or_insert(FoundTarget { name, portals });
        for found in entry
            .addresses
            .iter()
            .filter_map(|each| locate(each, portal, reached))
        {
            if !target.portals.contains(&found) {
                target.portals.push(found);
                target.portals.sort_by_key(|each| each != portal);
                target.portals.truncate(MAX_PATHS);
            }
        }
    }
    warnings.extend(
        unusable
            .iter()
            .take(16)
            .map(|invalid| format!("skipped a target: {invalid}")),
    );
    let mut targets: Vec<_> = targets.into_values().collect();
    for target in targets
        .iter_mut()
        .filter(|target| target.portals.is_empty())
    {
        target.portals.push(portal.clone());
    }
    Ok(Found { targets, warnings })
}

/// Logs in, looks at every disk, and logs out.
pub async fn survey(login: &Login) -> Result<Vec<(u16, Result<Disk, Failure>)>, Failure> {
    let peer = Peer::create(login.caller.engine.place(), 1).await?;
    let link = login.run(&peer).await?.link;
    let mut disks = Vec::new();
    for (number, lun) in disks_among(&link, list_luns(&link).await?.as_ref()).await? {
        disks.push((number, Prober::new(&link, lun).disk().await));
    }
    super::session::log_out(&link).await;
    Ok(disks)
}
