//! The value of `TargetAddress`, in a redirect or in the answer to SendTargets.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use super::Violation;
use super::keys::{bad_value, parse_number};

const DEFAULT_PORT: u16 = 3260;
const MAX_HOST_LENGTH: usize = 254;

/// `HOST[:PORT][,GROUP]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TargetAddress {
    /// A name in lower case, or an address in its shortest form and without brackets. It may be a
    /// wildcard, which some targets report for "the address that you reached me at".
    pub host: String,
    pub port: u16,
    /// The target portal group tag.
    pub group: Option<u16>,
}

impl fmt::Display for TargetAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(formatter, "[{}]:{}", self.host, self.port)?;
        } else {
            write!(formatter, "{}:{}", self.host, self.port)?;
        }
        self.group
            .map_or(Ok(()), |group| write!(formatter, ",{group}"))
    }
}

impl FromStr for TargetAddress {
    type Err = Violation;

    fn from_str(text: &str) -> Result<Self, Violation> {
        parse(text).ok_or_else(|| bad_value("TargetAddress", text))
    }
}

fn parse(text: &str) -> Option<TargetAddress> {
    // Nothing depends on the tag, so one that makes no sense costs no address.
    let (endpoint, group) = match text.split_once(',') {
        Some((endpoint, group)) => (endpoint.trim_ascii(), parse_number(group)),
        None => (text.trim_ascii(), None),
    };
    let (host, port) = match (endpoint.strip_prefix('['), endpoint.rsplit_once(':')) {
        (Some(rest), _) => match rest.split_once(']')? {
            (host, "") => (parse_host(host)?, ""),
            (host, rest) => (parse_host(host)?, rest.strip_prefix(':')?),
        },
        // As for Linux, the last colon of an IPv6 address without brackets begins the port if it can.
        (None, Some((host, port))) => match parse_host(host) {
            Some(host) if port.bytes().all(|byte| byte.is_ascii_digit()) => (host, port),
            _ => (parse_host(endpoint)?, ""),
        },
        (None, None) => (parse_host(endpoint)?, ""),
    };
    let port = match port {
        "" => DEFAULT_PORT,
        _ => parse_number(port).filter(|&port| port != 0)?,
    };
    Some(TargetAddress { host, port, group })
}

fn parse_host(text: &str) -> Option<String> {
    if text.contains(':') {
        // A zone names an interface of the target's host, which means nothing here.
        let address: Ipv6Addr = text.split('%').next()?.parse().ok()?;
        return Some(address.to_canonical().to_string());
    }
    if is_host(text) {
        return Some(text.to_ascii_lowercase());
    }
    // Zeroes that pad an IPv4 address are dropped where octal and decimal agree.
    let unpad = |part: &str| {
        let number = part.parse::<u8>().ok()?;
        (number < 8 || number.to_string() == part).then_some(number)
    };
    let parts: Vec<u8> = text.split('.').map(unpad).collect::<Option<_>>()?;
    Some(Ipv4Addr::from(<[u8; 4]>::try_from(parts).ok()?).to_string())
}

/// Whether this is an IPv4 address or a host name.
pub fn is_host(text: &str) -> bool {
    // The resolver would read "10.1" as 10.0.0.1 and "010.0.0.1" as 8.0.0.1.
    let numeric = |byte: u8| byte.is_ascii_digit() || byte == b'.';
    if text.bytes().all(numeric) {
        return text.parse::<Ipv4Addr>().is_ok();
    }
    text.len() <= MAX_HOST_LENGTH && text.bytes().all(is_host_byte)
}

pub fn is_host_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b".-_".contains(&byte)
}
