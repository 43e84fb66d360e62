//! Which paths a command means.

use std::net::IpAddr;

use crate::config::{Endpoint, IbAddress, Invalid, LunAddress, Portal, Source, TargetName};
use crate::text::{hide_secret, quote};

/// Each part that is present must match.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub export: Option<String>,
    portal: Option<Portal>,
    host: Option<String>,
    port: Option<u16>,
    target: Option<TargetName>,
    lun: Option<u16>,
    source: Option<IpAddr>,
}

fn parse_source(text: &str) -> Result<IpAddr, String> {
    Source::parse_ip(text.trim()).ok_or_else(|| {
        let shown = quote(&hide_secret(text));
        format!("{shown} is not an IP address; give a path's source as `iserd status` shows it")
    })
}

impl Selection {
    /// `address` may end in ` from SOURCE`, as `iserd status` shows a path.
    pub fn parse(
        address: Option<&str>,
        source: Option<&str>,
        export: Option<String>,
    ) -> Result<Self, String> {
        let (address, pasted) = match address.and_then(|text| text.rsplit_once(" from ")) {
            Some((address, source)) => (Some(address), Some(source)),
            None => (address, None),
        };
        if pasted.is_some() && source.is_some() {
            return Err("the source is given twice; leave one out".into());
        }
        if address.or(source).or(export.as_deref()).is_none() {
            return Err("no path is named; give an address, a source or an export".into());
        }
        let place = address.map_or(Ok(Self::default()), |text| Self::of_address(text.trim()));
        Ok(Self {
            export,
            source: source.or(pasted).map(parse_source).transpose()?,
            ..place.map_err(|invalid| invalid.to_string())?
        })
    }

    fn of_address(text: &str) -> Result<Self, Invalid> {
        let mut own = Self::default();
        if let Ok(ip) = text.parse::<IpAddr>() {
            own.host = Some(ip.to_string());
        } else if !text.contains("://") && !IbAddress::is_meant_by(text) {
            let Endpoint { host, port } = Endpoint::parse(text, 3260)?;
            let has_port = Endpoint::parse(text, 1)?.port == port;
            (own.host, own.port) = (Some(host), has_port.then_some(port));
        } else if let Ok(portal) = text.parse() {
            own.portal = Some(portal);
        } else {
            let (portal, target) = Portal::parse_with_target(text)?;
            (own.portal, own.target) = (Some(portal), target);
            own.lun = text.parse().ok().map(|path: LunAddress| path.lun);
        }
        Ok(own)
    }

    /// Whatever its export.
    pub fn matches(&self, path: &LunAddress) -> bool {
        let (portal, source) = (&path.portal, path.portal.source.map(|it| it.ip));
        let is_target = |target: &TargetName| target.lower_case() == path.target.lower_case();
        (self.portal.as_ref()).is_none_or(|own| own.to_string() == portal.to_string())
            && self.host.as_ref().is_none_or(|host| *host == portal.host)
            && self.port.is_none_or(|port| port == portal.port)
            && self.target.as_ref().is_none_or(is_target)
            && self.lun.is_none_or(|lun| lun == path.lun)
            && self.source.is_none_or(|own| Some(own) == source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_selects_as_much_as_it_names() {
        let mut paths = [
            "iser://192.0.2.1/iqn.2026-01.com.example:a/1",
            "iser://192.0.2.1/iqn.2026-01.com.example:a/2",
            "iscsi://192.0.2.1:3261/iqn.2026-01.com.example:B/1",
            "srp://[2001:db8::1]/0002c90300a1b2c0/1",
        ]
        .map(|text| text.parse::<LunAddress>().unwrap());
        paths[1].portal.source = Some(Source {
            ip: [192, 0, 2, 12].into(),
            has_own_port_id: false,
        });
        let selected = |text: &str| {
            let selection = Selection::parse(Some(text), None, None).unwrap();
            Vec::from_iter((0..paths.len()).filter(|index| selection.matches(&paths[*index])))
        };
        for (index, path) in paths.iter().enumerate() {
            assert_eq!(selected(&path.to_string()), [index]);
        }
        for (text, expected) in [
            ("192.0.2.1", &[0, 1, 2][..]),
            ("192.0.2.1:3260", &[0, 1]),
            ("192.0.2.1:3261,1", &[2]),
            ("192.0.2.1 from 192.0.2.12", &[1]),
            ("192.0.2.10", &[]),
            ("iser://192.0.2.1/iqn.2026-01.com.example:a/x", &[]),
            ("ISER://192.0.2.1/", &[0, 1]),
            ("iser://192.0.2.1/iqn.2026-01.com.example:a", &[0, 1]),
            ("iscsi://192.0.2.1:3261/iqn.2026-01.com.example:b", &[2]),
            ("2001:DB8:0::1", &[3]),
            ("[2001:db8::1]", &[3]),
            ("srp://[2001:db8::1]", &[3]),
        ] {
            assert_eq!(selected(text), expected, "{text}");
        }
    }

    #[test]
    fn what_names_no_path_is_refused() {
        for (address, source) in [
            (None, None),
            (Some(""), None),
            (Some("192.0.2.1 192.0.2.2"), None),
            (Some("nfs://192.0.2.1"), None),
            (Some("192.0.2.1 from 192.0.2.2"), Some("192.0.2.3")),
            (None, Some("eth0")),
        ] {
            let parsed = Selection::parse(address, source, None);
            assert!(parsed.is_err(), "{address:?}: {parsed:?}");
        }
    }
}
