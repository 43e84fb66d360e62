//! Finds listeners that cannot be bound side by side.

use std::collections::HashMap;
use std::net::IpAddr;

use super::validation::Place;
use super::{Endpoint, Invalid, KeyPath, Portal};

/// What a listener speaks. Listeners of one protocol may share an address.
#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    /// iSCSI and iSER, which the first byte tells apart.
    Iscsi,
    Srp,
    Nbd,
    Metrics,
}

/// What the listeners of one source must agree on, each with its value and the first key that has it.
#[derive(Default)]
pub struct Ports(HashMap<String, (String, KeyPath)>);

impl Ports {
    /// Returns whether `value` agrees with those of this source. Other sources are checked later.
    fn agree(&mut self, key: String, value: String, place: &Place, conflict: Invalid) -> bool {
        let Some((first_value, first)) = self.0.get(&key) else {
            self.0
                .insert(key.clone(), (value.clone(), place.key.clone()));
            place.claim(key, Some(value), conflict);
            return true;
        };
        if *first_value != value {
            let problem = format!("{} in {}", conflict.problem, place.refer_to(first));
            place.error(problem, conflict.remedy);
        }
        *first_value == value
    }

    pub fn claim_portal(&mut self, portal: &Portal, tos: Option<u8>, place: &Place) {
        let (verbs, endpoint) = (portal.transport.uses_verbs(), portal.endpoint());
        let conflict = Invalid::new(
            format!("{portal} has another `tos`"),
            "give the same `tos` to all targets that share a port, or give each its own port",
        );
        self.agree(
            format!("tos {verbs} {endpoint:?}"),
            format!("{tos:?}"),
            place,
            conflict,
        );
        match portal.transport.is_srp() {
            true => self.claim(Protocol::Srp, verbs, &endpoint, place),
            false => self.claim(Protocol::Iscsi, verbs, &endpoint, place),
        }
    }

    pub fn claim_tcp(&mut self, protocol: Protocol, endpoint: &Endpoint, place: &Place) {
        self.claim(protocol, false, endpoint, place);
    }

    fn claim(&mut self, protocol: Protocol, verbs: bool, endpoint: &Endpoint, place: &Place) {
        let (host, number) = (&endpoint.host, endpoint.port);
        // TCP and the RDMA connection manager have separate port spaces, and so do IPv4 and IPv6.
        let port = format!("{verbs} {} {number}", host.contains(':'));
        let conflict = Invalid::new(
            format!("port {number} is already used for another protocol"),
            "choose another port; only iscsi:// and iser+tcp:// can share one",
        );
        if self.agree(
            format!("protocol {port} {host}"),
            format!("{protocol:?}"),
            place,
            conflict,
        ) {
            let wildcard = host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
            let conflict = Invalid::new(
                format!(
                    "port {number} cannot be bound both to one address and to all, as here and"
                ),
                "write the same address in both places, or choose another port",
            );
            self.agree(
                format!("wildcard {port}"),
                wildcard.to_string(),
                place,
                conflict,
            );
        }
    }
}
