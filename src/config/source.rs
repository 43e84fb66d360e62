//! `source`: the local address from which a path connects.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::validation::Place;
use super::{Export, Invalid, KeyPath, LunAddress, Portal, TargetName};
use crate::text::quote;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Source {
    /// For a line of `ibsrpdm -c`, the GID of a port.
    pub ip: IpAddr,
    /// An SRP target keeps one nexus for each port ID. This is set if another source already logs in
    /// to this portal with the host's port ID.
    pub has_own_port_id: bool,
}

/// Session IDs derive from this text and the unclean-shutdown marker stores it, so it cannot change.
impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, " from {}", self.ip)?;
        match self.has_own_port_id {
            true => formatter.write_str(" (own port ID)"),
            false => Ok(()),
        }
    }
}

impl Source {
    /// For the source of a line of `ibsrpdm -c`.
    pub fn gid(self) -> Option<Ipv6Addr> {
        match self.ip {
            IpAddr::V6(gid) => Some(gid),
            IpAddr::V4(_) => None,
        }
    }

    /// Takes an address as `ip address` prints it, or in brackets. Its zone is ignored, since the
    /// portal's applies.
    pub fn parse_ip(text: &str) -> Option<IpAddr> {
        let address = text.trim_start_matches('[').trim_end_matches(']');
        let address = address.split(['/', '%']).next().unwrap_or_default();
        address.parse::<IpAddr>().ok().map(|ip| ip.to_canonical())
    }

    pub(super) fn parse(text: &str, portal: &Portal) -> Result<Self, Invalid> {
        if let Some(target) = &portal.infiniband {
            return Ok(Self {
                ip: target.parse_source(text)?.into(),
                has_own_port_id: false,
            });
        }
        let ip = Self::parse_ip(text);
        let Some(ip) = ip.filter(|ip| !ip.is_unspecified() && !ip.is_multicast()) else {
            return Err(Invalid::new(
                format!("{} is not an address of a port", quote(text)),
                "write one of this host's IP addresses, as `ip -brief address` lists them",
            ));
        };
        let remote = portal.host.split('%').next().unwrap_or_default();
        if (remote.parse()).is_ok_and(|remote: IpAddr| remote.is_ipv4() != ip.is_ipv4()) {
            return Err(Invalid::new(
                format!("{ip} cannot reach {remote}"),
                "use IPv4 for both, or IPv6 for both",
            ));
        }
        Ok(Self {
            ip,
            has_own_port_id: false,
        })
    }
}

/// The paths so far on the native connection manager, by the target's port.
#[derive(Default)]
pub(super) struct IbSessions(HashMap<(Ipv6Addr, TargetName), Vec<(Portal, KeyPath)>>);

impl IbSessions {
    /// Warns if two sessions to one target port may get the same port ID. That happens, for example,
    /// because `ibsrpdm` prints a port once for each partition.
    pub(super) fn claim(&mut self, path: &LunAddress, place: &Place) {
        let Some(address) = &path.portal.infiniband else {
            return;
        };
        let port = (address.dgid, path.target.clone());
        let known = self.0.entry(port).or_default();
        if known.iter().any(|(portal, _)| *portal == path.portal) {
            return;
        }
        let shares_id = |other: &Portal| {
            // A path without a source may use any local port, including that of the other path.
            let ports = [&path.portal, other].map(|portal| portal.source.and_then(Source::gid));
            let named = ports[0].or(ports[1]).unwrap_or(Ipv6Addr::UNSPECIFIED);
            let [own, others] = ports.map(|gid| gid.unwrap_or(named));
            (other.infiniband.as_ref()).is_some_and(|other| {
                other.initiator_port_id(others) == address.initiator_port_id(own)
            })
        };
        if let Some((_, first)) = known.iter().find(|(other, _)| shares_id(other)) {
            let first = place.refer_to(first);
            place.warn(
                format!("this path and the one in {first} can log in to one port of the target with one port ID, and then end each other's channels"),
                "give each another `source` or `initiator_ext`, or write both the same way",
            );
        }
        known.push((path.portal.clone(), place.key.clone()));
    }
}

/// Only one of the sources that reach an SRP portal and target may log in with the host's port ID.
/// Paths without a source get it, or else the lowest source does, so that the order of the paths does
/// not matter. On the native connection manager, each local port has its own ID anyway.
pub(super) fn assign_port_ids(exports: &mut [Export]) {
    let mut holders = HashMap::new();
    for path in exports.iter().flat_map(|export| &export.paths) {
        let ip = path.portal.source.map(|source| source.ip);
        let holder = holders.entry(path.destination()).or_insert(ip);
        *holder = ip.min(*holder);
    }
    for path in exports.iter_mut().flat_map(|export| &mut export.paths) {
        let holder = holders[&path.destination()];
        let uses_hosts_id = path.portal.transport.is_srp() && path.portal.infiniband.is_none();
        if let Some(source) = &mut path.portal.source {
            source.has_own_port_id = uses_hosts_id && holder != Some(source.ip);
        }
    }
}
