//! The addresses and networks in `from`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::Invalid;
use super::field::Field;
use super::spec::List;
use crate::text::quote;

/// An IPv4-mapped IPv6 address counts as the IPv4 address, both here and in a peer's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Network {
    base: IpAddr,
    host_bits: u32,
}

fn without_host(address: IpAddr, host_bits: u32) -> IpAddr {
    match address {
        IpAddr::V4(v4) => Ipv4Addr::from(v4.to_bits() & u32::MAX.unbounded_shl(host_bits)).into(),
        IpAddr::V6(v6) => Ipv6Addr::from(v6.to_bits() & u128::MAX.unbounded_shl(host_bits)).into(),
    }
}

fn width(address: IpAddr) -> u32 {
    if address.is_ipv4() { 32 } else { 128 }
}

impl Network {
    pub fn contains(&self, address: IpAddr) -> bool {
        without_host(address.to_canonical(), self.host_bits) == self.base
    }
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let length = width(self.base) - self.host_bits;
        write!(formatter, "{}/{length}", self.base)
    }
}

/// From a prefix length, or from an IPv4 netmask.
fn host_bits(address: IpAddr, suffix: &str) -> Option<u32> {
    match suffix.parse().map(Ipv4Addr::to_bits) {
        Ok(mask) if address.is_ipv4() && mask.leading_ones() == mask.count_ones() => {
            Some(mask.count_zeros())
        }
        _ => width(address).checked_sub(suffix.parse().ok()?),
    }
}

/// Also returns the address as it was written.
fn parse(text: &str) -> Result<(Network, IpAddr), Invalid> {
    let (host, suffix) = text.split_once('/').unzip();
    let host = host.unwrap_or(text);
    let bare = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let Ok(written) = bare.unwrap_or(host).parse::<IpAddr>() else {
        return Err(Invalid::new(
            format!("{} is not an IP address or a network", quote(text)),
            "write one such as \"192.0.2.7\", \"192.0.2.0/24\" or \"2001:db8::/64\", with no host name, port or zone",
        ));
    };
    let address = written.to_canonical();
    let host_bits = suffix.map_or(Some(0), |suffix| host_bits(written, suffix));
    let Some(host_bits) = host_bits.filter(|bits| *bits <= width(address)) else {
        let (least, most) = (width(written) - width(address), width(written));
        return Err(Invalid::new(
            format!("{} has no valid prefix length", quote(text)),
            format!("write a number from {least} to {most} after the slash"),
        ));
    };
    let base = without_host(address, host_bits);
    Ok((Network { base, host_bits }, address))
}

/// Sorted. `None` if the key is not set.
pub(super) fn validate(list: Field<List<String>>) -> Option<Vec<Network>> {
    let list = list.not_empty("list an address or a network, or remove `from` to admit any");
    let mut networks = list.each(|item| {
        let (network, address) = item.parse(parse)?;
        if address != network.base {
            item.warn(
                format!("`from` admits all of {network}, and not only {address}"),
                format!("write \"{network}\" or \"{address}\""),
            );
        }
        Some(network)
    });
    networks.sort_unstable();
    list.is_set().then_some(networks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_holds_its_addresses_in_either_spelling() {
        for (text, inside, outside) in [
            ("192.0.2.7", "192.0.2.7", "192.0.2.6"),
            ("192.0.2.7", "::ffff:192.0.2.7", "::192.0.2.7"),
            ("192.0.2.9/25", "192.0.2.127", "192.0.2.128"),
            ("192.0.2.0/255.255.255.0", "192.0.2.255", "192.0.3.0"),
            ("::ffff:192.0.2.0/120", "192.0.2.1", "192.0.1.255"),
            ("0.0.0.0/0", "255.255.255.255", "::"),
            ("::/0", "2001:db8::1", "::ffff:192.0.2.7"),
            ("[2001:DB8::]/64", "2001:db8::1:2", "2001:db8:0:1::"),
            ("[::1]", "::1", "0.0.0.1"),
        ] {
            let (network, _) = parse(text).unwrap();
            assert!(network.contains(inside.parse().unwrap()), "{text}");
            assert!(!network.contains(outside.parse().unwrap()), "{text}");
        }
    }

    #[test]
    fn what_is_no_network_is_refused() {
        let wrong = "host1 * 192.0.2 192.0.2.7:3260 192.0.2.0/ 192.0.2.0/33 192.0.2.0/-1 ::/129 \
            192.0.2.0/0.0.0.255 ::/255.0.0.0 fe80::1%eth0 ::ffff:192.0.2.0/24 010.0.0.1 /24";
        for text in wrong.split(' ').chain([""]) {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
