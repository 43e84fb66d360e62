//! Addresses as users type them: portals, LUNs, NBD listeners and SRP identifiers.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::Deref;
use std::path::PathBuf;
use std::str::FromStr;

use super::Invalid;
use crate::proto::login::MAX_NAME_LENGTH;
use crate::proto::target_address::{is_host, is_host_byte};
use crate::text::{escape_path, has_secret, is_unprintable, near_miss, quote};

/// The highest LUN number that single-level addressing can express.
pub const MAX_LUN: u16 = 16383;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Transport {
    /// iSER on rdma-core.
    Iser,
    /// iSER on the built-in iWARP.
    IserTcp,
    /// iSCSI on TCP.
    Iscsi,
    /// SRP on rdma-core.
    Srp,
    /// SRP on the built-in iWARP.
    SrpTcp,
}

impl Transport {
    pub const ALL: [Self; 5] = [
        Self::Iser,
        Self::IserTcp,
        Self::Iscsi,
        Self::Srp,
        Self::SrpTcp,
    ];

    pub fn scheme(self) -> &'static str {
        match self {
            Self::Iser => "iser",
            Self::IserTcp => "iser+tcp",
            Self::Iscsi => "iscsi",
            Self::Srp => "srp",
            Self::SrpTcp => "srp+tcp",
        }
    }

    pub fn default_port(self) -> u16 {
        if self.is_srp() { 5555 } else { 3260 }
    }

    pub fn is_srp(self) -> bool {
        matches!(self, Self::Srp | Self::SrpTcp)
    }

    pub fn is_iser(self) -> bool {
        matches!(self, Self::Iser | Self::IserTcp)
    }

    /// Whether it needs an RDMA device, as opposed to a TCP socket.
    pub fn uses_verbs(self) -> bool {
        matches!(self, Self::Iser | Self::Srp)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.scheme())
    }
}

impl FromStr for Transport {
    type Err = Invalid;

    fn from_str(scheme: &str) -> Result<Self, Invalid> {
        let known = Self::ALL
            .into_iter()
            .find(|each| each.scheme().eq_ignore_ascii_case(scheme));
        known.ok_or_else(|| {
            let remedy = match near_miss(scheme, Self::ALL.map(Self::scheme)) {
                Some(near) => format!("did you mean {near}://?"),
                None => "use iser://, iser+tcp://, iscsi://, srp:// or srp+tcp://".into(),
            };
            Invalid::new(format!("unknown transport {}", quote(scheme)), remedy)
        })
    }
}

/// `TRANSPORT://HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Portal {
    pub transport: Transport,
    /// A name in lower case, or an address in its shortest form. IPv6 has no brackets here, so
    /// `(host, port)` can be resolved as it is.
    pub host: String,
    pub port: u16,
}

impl Portal {
    /// The host, if it is a literal address without a zone.
    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    /// Parses `PORTAL[/TARGET]`. SRP has no discovery, so there the target is required.
    pub fn parse_with_target(text: &str) -> Result<(Self, Option<TargetName>), Invalid> {
        let (portal, path) = split_url(text)?;
        let target = if path.is_empty() && !portal.transport.is_srp() {
            None
        } else {
            Some(TargetName::parse(portal.transport, &percent_decode(path)?)?)
        };
        Ok((portal, target))
    }
}

impl fmt::Display for Portal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}://", self.transport)?;
        write_endpoint(formatter, &self.host, self.port)
    }
}

impl FromStr for Portal {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match split_url(text)? {
            (portal, "") => Ok(portal),
            (portal, _) => Err(Invalid::new(
                "a portal names no target or LUN",
                format!("write \"{portal}\""),
            )),
        }
    }
}

/// The name of a remote target: an iSCSI name, or an SRP target port ID as 32 hex digits.
///
/// It compares, prints and dereferences in lower case, as the standard has it. Some targets
/// compare names byte for byte, so the spelling that was given is kept for the login.
#[derive(Clone, Debug)]
pub struct TargetName {
    canonical: String,
    spelled: String,
}

impl TargetName {
    pub fn parse(transport: Transport, text: &str) -> Result<Self, Invalid> {
        if transport.is_srp() {
            let guid_twice = parse_hex_id::<8>(text).map(|guid| hex::encode(guid).repeat(2));
            let port_id = guid_twice.or_else(|| parse_hex_id::<16>(text).map(hex::encode));
            let canonical = port_id.ok_or_else(|| {
                Invalid::new(
                    format!("{} is not an SRP target", quote(text)),
                    "after the host, give the target's GUID (16 hex digits) or its port ID (32)",
                )
            })?;
            let spelled = match canonical.split_at(16) {
                (extension, guid) if extension == guid => guid.to_owned(),
                _ => canonical.clone(),
            };
            return Ok(Self { canonical, spelled });
        }
        // Targets in the field carry names that the standard forbids, so any word will do.
        check_name_shape(text)?;
        Ok(Self {
            canonical: text.to_lowercase(),
            spelled: text.to_owned(),
        })
    }

    pub fn as_str(&self) -> &str {
        &self.canonical
    }

    /// The name as it was given. Log in with this first, and with [`Self::as_str`] if that
    /// differs and the target was not found.
    pub fn spelled(&self) -> &str {
        &self.spelled
    }

    /// The target port ID, for a name that was parsed for SRP.
    pub fn srp_port_id(&self) -> Option<[u8; 16]> {
        parse_hex_id(&self.canonical)
    }
}

impl Deref for TargetName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.canonical
    }
}

impl PartialEq for TargetName {
    fn eq(&self, other: &Self) -> bool {
        self.canonical == other.canonical
    }
}

impl Eq for TargetName {}

impl Hash for TargetName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.canonical.hash(state);
    }
}

impl fmt::Display for TargetName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.canonical)
    }
}

/// `PORTAL/TARGET/LUN`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LunAddress {
    pub portal: Portal,
    pub target: TargetName,
    /// The number that the target's administrator gave it, at most [`MAX_LUN`].
    pub lun: u16,
}

impl fmt::Display for LunAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/", self.portal)?;
        for character in self.target.spelled().chars() {
            match character {
                '%' | '/' | '?' | '@' => write!(formatter, "%{:02X}", u32::from(character))?,
                _ => write!(formatter, "{character}")?,
            }
        }
        write!(formatter, "/{}", self.lun)
    }
}

impl FromStr for LunAddress {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (portal, path) = split_url(text)?;
        let Some((target, lun)) = path.rsplit_once('/') else {
            let target = if portal.transport.is_srp() {
                "GUID"
            } else {
                "IQN"
            };
            return Err(Invalid::new(
                "the address needs both a target and a LUN",
                format!("write {portal}/{target}/LUN; `iserd discover` lists them"),
            ));
        };
        let target = TargetName::parse(portal.transport, &percent_decode(target)?)?;
        let lun = lun
            .parse()
            .ok()
            .filter(|&lun| lun <= MAX_LUN)
            .ok_or_else(|| {
                Invalid::new(
                    format!("{} is not a LUN number", quote(lun)),
                    format!("end the address with a number from 0 to {MAX_LUN}"),
                )
            })?;
        Ok(Self {
            portal,
            target,
            lun,
        })
    }
}

/// `HOST:PORT` of a TCP listener. The host is in the form of [`Portal::host`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, Invalid> {
        refuse_credentials(text)?;
        let (host, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, port)) => (parse_ipv6(host)?, port),
            None if text.matches(':').count() > 1 && text.parse::<Ipv6Addr>().is_ok() => {
                return Err(Invalid::new(
                    "an IPv6 address needs brackets",
                    format!("write [{text}], with any port after them"),
                ));
            }
            None => {
                let (host, port) = text.split_at(text.find(':').unwrap_or(text.len()));
                (parse_host(host)?, port)
            }
        };
        if port.is_empty() {
            return Ok(Self {
                host,
                port: default_port,
            });
        }
        // The text is not repeated: `user:secret` with the host forgotten ends up here.
        let port = port.strip_prefix(':').and_then(|port| port.parse().ok());
        let port = port.filter(|&port| port != 0).ok_or_else(|| {
            Invalid::new(
                "the port is not a number from 1 to 65535",
                format!("write HOST:PORT or [IPV6]:PORT, or leave the port out for {default_port}"),
            )
        })?;
        Ok(Self { host, port })
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_endpoint(formatter, &self.host, self.port)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NbdListen {
    Unix(PathBuf),
    Tcp(Endpoint),
}

impl fmt::Display for NbdListen {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(formatter, "unix:{}", escape_path(path)),
            Self::Tcp(endpoint) => endpoint.fmt(formatter),
        }
    }
}

/// Checks an iSCSI name that is ours to use or to admit, and returns it in lower case.
pub fn parse_iscsi_name(text: &str) -> Result<String, Invalid> {
    let name = text.to_lowercase();
    check_name_shape(&name)?;
    match name.split_once('.') {
        Some(("iqn" | "eui" | "naa", rest))
            if !rest.is_empty() && !rest.contains(['/', '*', ',']) =>
        {
            Ok(name)
        }
        _ => Err(Invalid::new(
            format!("{} is not an iSCSI name", quote(text)),
            "write one such as \"iqn.2026-01.com.example:store\", without '/', '*' or ','",
        )),
    }
}

/// Exactly `N` bytes in hex, with or without `0x` and with or without colons.
pub fn parse_hex_id<const N: usize>(text: &str) -> Option<[u8; N]> {
    let digits = text
        .strip_prefix("0x")
        .or(text.strip_prefix("0X"))
        .unwrap_or(text);
    let mut id = [0; N];
    hex::decode_to_slice(digits.replace(':', ""), &mut id).ok()?;
    Some(id)
}

/// An SRP GUID or port ID as the config and Linux's configfs spell it.
pub fn format_hex_id(id: &[u8]) -> String {
    format!("0x{}", hex::encode(id))
}

fn check_name_shape(name: &str) -> Result<(), Invalid> {
    let problem = if name.is_empty() {
        "is empty".into()
    } else if name.len() > MAX_NAME_LENGTH {
        format!("is longer than {MAX_NAME_LENGTH} bytes")
    } else if name
        .chars()
        .any(|each| each.is_whitespace() || is_unprintable(each))
    {
        "holds a space or an invisible character".into()
    } else {
        return Ok(());
    };
    Err(Invalid::new(
        format!("the name {} {problem}", quote(name)),
        "an iSCSI name looks like \"iqn.2026-01.com.example:store\"",
    ))
}

/// libiscsi takes secrets before the host and after a question mark. This check comes before any
/// other, because the other errors repeat parts of the address.
fn refuse_credentials(text: &str) -> Result<(), Invalid> {
    if text.contains(['@', '?']) || has_secret(text) {
        return Err(Invalid::new(
            "an address may not carry credentials or options ('@' or '?')",
            "give the user and the secret as CHAP settings, where they stay out of logs",
        ));
    }
    Ok(())
}

/// Refuses a URL with a secret, for values of any kind: as a name, it would be taken and logged.
pub fn refuse_url_with_secret(text: &str) -> Result<(), Invalid> {
    if text.contains("://") && !text.starts_with("unix:") && has_secret(text) {
        return refuse_credentials(text);
    }
    Ok(())
}

/// The portal, and what follows it without the slashes around.
fn split_url(text: &str) -> Result<(Portal, &str), Invalid> {
    refuse_credentials(text)?;
    let (scheme, rest) = text.trim().split_once("://").ok_or_else(|| {
        Invalid::new(
            "the address names no transport",
            "begin it with iser://, iser+tcp://, iscsi://, srp:// or srp+tcp://",
        )
    })?;
    let transport: Transport = scheme.parse()?;
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let Endpoint { host, port } = Endpoint::parse(authority, transport.default_port())?;
    Ok((
        Portal {
            transport,
            host,
            port,
        },
        path.trim_matches('/'),
    ))
}

fn parse_ipv6(text: &str) -> Result<String, Invalid> {
    let (address, zone) = text.split_at(text.find('%').unwrap_or(text.len()));
    let plain_zone = zone.len() != 1 && zone.bytes().skip(1).all(is_host_byte);
    match address.parse::<Ipv6Addr>() {
        Ok(address) if plain_zone => Ok(format!("{address}{zone}")),
        _ => Err(Invalid::new(
            format!("{} is not an IPv6 address", quote(text)),
            "write one such as [2001:db8::1] or [fe80::1%eth0]",
        )),
    }
}

fn parse_host(text: &str) -> Result<String, Invalid> {
    if is_host(text) {
        return Ok(text.to_ascii_lowercase());
    }
    // Without its host, libiscsi's `user%secret` would be repeated whole.
    let shown = text.split_inclusive('%').next().unwrap_or_default();
    Err(Invalid::new(
        format!("{} is not a host name or address", quote(shown)),
        "write a name, an address such as 192.0.2.1 or [2001:db8::1], or 0.0.0.0 to listen on all",
    ))
}

fn percent_decode(text: &str) -> Result<String, Invalid> {
    let decode = || {
        let mut parts = text.split('%');
        let mut bytes = parts.next()?.as_bytes().to_vec();
        for part in parts {
            let (digits, rest) = part.split_at_checked(2)?;
            bytes.extend(hex::decode(digits).ok()?);
            bytes.extend(rest.as_bytes());
        }
        String::from_utf8(bytes).ok()
    };
    decode().ok_or_else(|| {
        Invalid::new(
            "the target's name has a bad '%' escape",
            "write a percent sign as %25",
        )
    })
}

fn write_endpoint(formatter: &mut fmt::Formatter<'_>, host: &str, port: u16) -> fmt::Result {
    if host.contains(':') {
        write!(formatter, "[{host}]:{port}")
    } else {
        write!(formatter, "{host}:{port}")
    }
}
