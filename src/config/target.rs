//! `[[target]]`: storage served to initiators.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use sha2::{Digest, Sha256};

use super::advertise::{self, Advertised};
use super::field::{Field, key};
use super::names::{parse_named_hex_id, parse_own_target_name};
use super::ports::Ports;
use super::spec::{self, List, TextOr};
use super::throttle::{self, Throttle};
use super::validation::{Place, Unique};
use super::{
    Chap, Invalid, Lun, LunMap, MAX_QUEUES, Network, Portal, TargetChap, format_hex_id, lun,
    lun_map, network, parse_hex_id, parse_iscsi_name, target_chap,
};
use crate::text::quote;

/// Each portal group has two relative target ports, whose numbers have 16 bits.
const MAX_PORTAL_GROUP: u16 = u16::MAX / 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// In lower case, since logins may spell it in any way.
    pub name: String,
    /// The name as it was typed, which discovery lists.
    pub spelling: String,
    pub listen: Vec<Portal>,
    /// If there are any, discovery lists these addresses instead of those in `listen`.
    pub advertise: Vec<Advertised>,
    /// All its portals form this one group, so a login through any of them replaces a session. Each gateway
    /// of a target has another.
    pub portal_group: u16,
    pub allow: Vec<Allow>,
    /// The default for `allow`. Logins use [`Allow::chap`], which has it filled in.
    pub chap: Option<TargetChap>,
    /// If set, discovery lists this target only to initiators that authenticated with it.
    pub discovery_chap: Option<TargetChap>,
    /// CRC32C on the built-in iWARP.
    pub crc: bool,
    /// The IP header's ToS byte, the same for all targets on a listener. `None`: the system's.
    pub tos: Option<u8>,
    /// The SRP target port ID is this, twice.
    pub srp_guid: [u8; 8],
    pub srp_without_chap: bool,
    /// Over how many reactors its connections are spread, if the engine has as many.
    pub queues: usize,
    pub luns: Vec<Lun>,
}

impl Target {
    /// Who is kept out, and why, if the daemon started without some of the target's secrets.
    pub fn why_closed(&self) -> Option<String> {
        let cause = |whom: &str, chap: &Option<TargetChap>| {
            let chap = chap.as_ref()?;
            let (which, cause) = match chap.current.why_unusable() {
                Some(cause) => ("", cause),
                None => (
                    " for the old secret",
                    chap.accepted().find_map(Chap::why_unusable)?,
                ),
            };
            Some(format!("closed{whom}{which}: {cause}"))
        };
        let own = self.allow.iter().filter(|allow| allow.chap != self.chap);
        let own = own.filter_map(|allow| cause(&format!(" to {}", allow.initiator), &allow.chap));
        let discovery = cause(" to discovery", &self.discovery_chap);
        let mut closed = cause("", &self.chap)
            .into_iter()
            .chain(own)
            .chain(discovery);
        let first = closed.next()?;
        Some(match closed.count() {
            0 => first,
            more => format!("{first} (the log has {more} more)"),
        })
    }

    /// The initiator's own entry, or else `"*"`. The entry's `from` is yet to be checked.
    pub fn admit(&self, initiator: &InitiatorId) -> Option<&Allow> {
        let entry = |wanted| self.allow.iter().find(|allow| &allow.initiator == wanted);
        entry(initiator).or_else(|| entry(&InitiatorId::Anyone))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allow {
    pub initiator: InitiatorId,
    /// Where it may come from. `None`: anywhere.
    pub from: Option<Vec<Network>>,
    /// `None`: it sees every LUN, under that LUN's `id`.
    pub luns: Option<LunMap>,
    pub read_only: bool,
    /// The entry's own, or else the target's. SRP logins ignore it.
    pub chap: Option<TargetChap>,
    /// For all sessions of the initiator together. With `"*"`, each initiator has its own.
    pub throttle: Throttle,
}

impl Allow {
    pub fn admits_address(&self, address: IpAddr) -> bool {
        (self.from.as_ref()).is_none_or(|from| from.iter().any(|each| each.contains(address)))
    }

    /// The `id` that the initiator reaches with this number, if the target has such a LUN.
    pub fn lun_at(&self, number: u16) -> Option<u16> {
        (self.luns.as_ref()).map_or(Some(number), |luns| luns.get(&number).copied())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum InitiatorId {
    Anyone,
    /// An iSCSI name in lower case.
    Name(String),
    SrpPort([u8; 16]),
}

impl fmt::Display for InitiatorId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anyone => formatter.write_str("*"),
            Self::Name(name) => formatter.write_str(name),
            Self::SrpPort(port_id) => formatter.write_str(&format_hex_id(port_id)),
        }
    }
}

/// What no two targets may have in common.
struct Taken {
    names: Unique<String>,
    guids: Unique<[u8; 8]>,
    luns: lun::Taken,
}

impl Default for Taken {
    fn default() -> Self {
        Self {
            names: Unique::in_all_sources("target"),
            guids: Unique::in_all_sources("guid"),
            luns: lun::Taken::default(),
        }
    }
}

/// What commands have added to a target.
#[derive(Default)]
pub(super) struct AddedParts {
    pub luns: Vec<Lun>,
    /// The entries are validated later, since they need the target.
    pub has_allow: bool,
    /// The target itself is an object, which begins empty.
    pub is_added: bool,
}

/// Each target takes its parts out of `added`.
pub(super) fn targets(
    root: &Field<spec::Config>,
    ports: &mut Ports,
    added: &mut BTreeMap<String, AddedParts>,
) -> Vec<Target> {
    let mut taken = Taken::default();
    key!(root.target).sections("target", |table, _| target(table, ports, &mut taken, added))
}

fn luns(table: &Field<spec::Target>, target: &str, taken: &mut Taken) -> Vec<Lun> {
    let mut ids = Unique::in_all_sources(format!("lun of {target}"));
    key!(table.lun).sections("target.lun", |table, _| {
        lun::validate(table, &mut ids, &mut taken.luns)
    })
}

/// `table` has one LUN, and nothing else.
pub(super) fn added_lun(table: &Field<spec::Target>, target: &str) -> Option<Lun> {
    luns(table, target, &mut Taken::default()).pop()
}

/// `table` has one entry of `allow`, and nothing else.
pub(super) fn add_allow(table: &Field<spec::Target>, target: &mut Target) {
    for entry in allow(
        key!(table.allow),
        &target.name,
        &target.luns,
        target.chap.as_ref(),
    ) {
        let srp = target
            .listen
            .iter()
            .find(|portal| portal.transport.is_srp());
        if let Some(portal) = srp.filter(|_| entry.chap.is_some() && !target.srp_without_chap) {
            refuse_srp_beside_chap(table, portal);
        }
        match target
            .allow
            .iter_mut()
            .find(|old| old.initiator == entry.initiator)
        {
            Some(old) => *old = entry,
            None => target.allow.push(entry),
        }
    }
}

fn refuse_srp_beside_chap(place: &Place, portal: &Portal) {
    place.error(
        format!("this target uses CHAP, but SRP has no authentication, so {portal} would be a way round it"),
        "remove the SRP listener, or accept that with srp_without_chap = true",
    );
}

fn target(
    target: Field<spec::Target>,
    ports: &mut Ports,
    taken: &mut Taken,
    added: &mut BTreeMap<String, AddedParts>,
) -> Option<Target> {
    let field = key!(target.name).required("\"iqn.2026-01.com.example:store\"");
    let spelling = field.parse(parse_own_target_name).filter(|name| {
        let what = format!("the target name {}", quote(name));
        let remedy = "give each target its own";
        (taken.names).claim(&name.to_lowercase(), &field, what, remedy)
    });
    let name = spelling.as_deref().map(str::to_lowercase);
    let tos = key!(target.tos).within(0..=u8::MAX);
    let (listen, items): (Vec<_>, Vec<_>) = listeners(&target, ports, tos).into_iter().unzip();
    let portal_group = key!(target.portal_group).within(1..=MAX_PORTAL_GROUP);
    let advertise = advertise::validate(key!(target.advertise), &listen, portal_group.is_some());
    let chap = target_chap::validate(key!(target.chap));
    let discovery_chap = target_chap::validate(key!(target.discovery_chap));
    let crc = key!(target.crc).or(true);
    let srp_guid = srp_guid(key!(target.srp_guid), name.as_deref(), taken);
    let srp_without_chap = key!(target.srp_without_chap).or(false);
    let queues = key!(target.queues).within(1..=MAX_QUEUES).unwrap_or(1);

    // A target without a usable name shares nothing with another.
    let scope = name
        .clone()
        .unwrap_or_else(|| format!("{:?} {}", target.validation.file, target.key));
    let (mut luns, added) = (
        luns(&target, &scope, taken),
        added.remove(&scope).unwrap_or_default(),
    );
    luns.extend(added.luns);
    if luns.is_empty() && !added.is_added {
        target.warn(
            "this target has no LUN",
            "add a [[target.lun]] below it, or use `iserd lun add`",
        );
    }
    let list = key!(target.allow).required("[\"INITIATOR NAME\"], or [\"*\"] to admit anyone");
    if list.count() == Some(0) && !added.has_allow {
        let problem = "`allow` is empty, so nobody can log in";
        list.warn(
            problem,
            "list initiator names or \"*\", or use `iserd target allow`",
        );
    }
    let allow = allow(list, &scope, &luns, chap.as_ref());

    let has_chap = chap.is_some()
        || discovery_chap.is_some()
        || allow.iter().any(|allow| allow.chap.is_some());
    let srp = (listen.iter().zip(items)).find(|(portal, _)| portal.transport.is_srp());
    if let Some((portal, item)) = srp.filter(|_| has_chap && !srp_without_chap) {
        refuse_srp_beside_chap(&item, portal);
    }
    Some(Target {
        name: name?,
        spelling: spelling?,
        listen,
        advertise,
        portal_group: portal_group.unwrap_or(1),
        allow,
        chap,
        discovery_chap,
        crc,
        tos,
        srp_guid: srp_guid?,
        srp_without_chap,
        queues,
        luns,
    })
}

fn listeners<'a>(
    target: &Field<'a, spec::Target>,
    ports: &mut Ports,
    tos: Option<u8>,
) -> Vec<(Portal, Field<'a, String>)> {
    let list = key!(target.listen).required("[\"iser://0.0.0.0\"]");
    let list = list.not_empty("add a portal such as \"iser://0.0.0.0\"");
    let mut seen = Unique::default();
    list.each(|item| {
        let portal: Portal = item.parse(str::parse)?;
        seen.claim(&portal, &item, &portal, "list it once");
        ports.claim_portal(&portal, tos, &item);
        if let Some(unscoped) = portal.why_unscoped() {
            item.warn(unscoped.problem, unscoped.remedy);
        }
        Some((portal, item))
    })
}

fn srp_guid(field: Field<String>, name: Option<&str>, taken: &mut Taken) -> Option<[u8; 8]> {
    let guid = match field.is_set() {
        true => field.parse(|text| parse_named_hex_id(text, "a GUID"))?,
        false => derive_srp_guid(name?),
    };
    let what = format!("the SRP GUID {}", format_hex_id(&guid));
    let remedy = "give each target its own `srp_guid`";
    taken.guids.claim(&guid, &field, what, remedy);
    Some(guid)
}

/// Initiators have the result in their configs, so this rule can never change.
fn derive_srp_guid(name: &str) -> [u8; 8] {
    let mut guid = [0; 8];
    guid.copy_from_slice(&Sha256::digest(name)[..8]);
    // A locally administered, unicast EUI-64: no vendor's card has it.
    guid[0] = guid[0] & !0x01 | 0x02;
    guid
}

fn allow(
    list: Field<List<TextOr<spec::Allow>>>,
    target: &str,
    luns: &[Lun],
    chap: Option<&TargetChap>,
) -> Vec<Allow> {
    let ids = luns.iter().map(|lun| lun.id).collect();
    let mut seen = Unique::in_all_sources(format!("allow of {target}"));
    list.each(|item| {
        let (name, entry) = item.split();
        let name = name.unwrap_or_else(|| key!(entry.name).required("\"INITIATOR NAME\""));
        let initiator = name.parse(parse_initiator_id);
        if let Some((initiator, text)) = initiator.as_ref().zip(name.peek()) {
            seen.claim(initiator, &name, quote(text), "list each initiator once");
        }
        let from = network::validate(key!(entry.from));
        let luns = lun_map::validate(key!(entry.luns), &ids);
        let read_only = key!(entry.read_only).or(false);
        let chap = target_chap::validate(key!(entry.chap)).or_else(|| chap.cloned());
        let throttle = throttle::validate(key!(entry.iops_limit), key!(entry.bandwidth_limit));
        Some(Allow {
            initiator: initiator?,
            from,
            throttle,
            luns,
            read_only,
            chap,
        })
    })
}

pub fn parse_initiator_id(text: &str) -> Result<InitiatorId, Invalid> {
    if text == "*" {
        return Ok(InitiatorId::Anyone);
    }
    if let Some(port_id) = parse_hex_id(text) {
        return Ok(InitiatorId::SrpPort(port_id));
    }
    parse_iscsi_name(text).map(|name| InitiatorId::Name(name.to_lowercase())).map_err(|error| {
        Invalid::new(error.problem, "write an initiator's whole name (\"iqn. ...\"), an SRP port ID (32 hex digits) or \"*\"")
    })
}
