//! `advertise`: where initiators reach a target that is behind a NAT or a port forward, or has several gateways.

use std::net::IpAddr;

use super::field::Field;
use super::spec::List;
use super::validation::Unique;
use super::{Endpoint, Invalid, Portal, Transport};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Advertised {
    /// `None`: it is listed on every transport.
    pub transport: Option<Transport>,
    pub endpoint: Endpoint,
    /// `None`: the target's own.
    pub portal_group: Option<u16>,
}

/// The tag of an address that is written as iscsiadm prints it: HOST:PORT,TAG.
fn portal_group(text: &str) -> Option<u16> {
    let (address, tag) = text.trim().rsplit_once(',')?;
    let (_, port) = address.rsplit_once([':', ','])?;
    port.parse::<u16>().and(tag.parse()).ok()
}

fn parse(text: &str, listen: &[Portal]) -> Result<Advertised, Invalid> {
    let (transport, endpoint) = if text.contains("://") {
        let portal: Portal = text.parse()?;
        (Some(portal.transport), portal.endpoint())
    } else {
        let port = Transport::Iscsi.default_port();
        (None, Endpoint::parse(text.trim(), port)?)
    };
    let host = &endpoint.host;
    if host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) || host.contains('%') {
        return Err(Invalid::new(
            format!("{endpoint} means nothing to another host"),
            "write the address to which initiators connect, without a zone",
        ));
    }
    let is_served = |transport| listen.iter().any(|portal| portal.transport == transport);
    match transport {
        Some(transport) if transport.is_srp() => Err(Invalid::new(
            "SRP has no discovery, so nothing can be advertised for it",
            "remove this address",
        )),
        Some(transport) if !is_served(transport) => Err(Invalid::new(
            format!("the target does not listen on {transport}://"),
            "name a transport of `listen`, or write HOST:PORT alone",
        )),
        _ => Ok(Advertised {
            transport,
            endpoint,
            portal_group: None,
        }),
    }
}

/// Tags count only on a gateway, since an address may have been pasted from another target with its tag.
pub(super) fn validate(
    list: Field<List<String>>,
    listen: &[Portal],
    is_gateway: bool,
) -> Vec<Advertised> {
    let mut seen = Unique::default();
    list.each(|item| {
        let address = item.parse(|text| parse(text, listen))?;
        seen.claim(&address, &item, &address.endpoint, "list it once");
        let tag = item.text().and_then(portal_group);
        if !is_gateway && tag.is_some_and(|tag| tag != 1) {
            item.warn(
                "discovery lists this address in portal group 1, since the target has no `portal_group`",
                "set `portal_group` if the address is another gateway's, or else leave the tag out",
            );
        }
        Some(Advertised {
            portal_group: tag.filter(|_| is_gateway),
            ..address
        })
    })
}
