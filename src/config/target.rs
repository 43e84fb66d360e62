//! `[[target]]`: local storage served to initiators.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use super::advertise::{self, Advertised};
use super::field::{Field, key};
use super::names::{parse_named_hex_id, parse_own_target_name};
use super::ports::Ports;
use super::spec::{self, List, Quantity, TextOr};
use super::throttle::{self, Throttle};
use super::validation::{Place, Unique};
use super::{
    Chap, Invalid, LunMap, MAX_LUN, MAX_QUEUES, Naa, Network, Portal, TargetChap, Wwid,
    format_hex_id, lun_map, network, parse_hex_id, parse_iscsi_name, target_chap, wwid,
};
use crate::text::{escape_path, quote};

/// Room for a UUID.
const MAX_SERIAL_LENGTH: usize = 36;
/// The largest file offset.
const MAX_LUN_SIZE: u64 = i64::MAX.unsigned_abs();

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// In lower case, since logins may spell it in any way.
    pub name: String,
    /// The name as it was typed, which discovery lists.
    pub spelling: String,
    pub listen: Vec<Portal>,
    /// If there are any, discovery lists these addresses instead of those in `listen`.
    pub advertise: Vec<Advertised>,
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lun {
    pub id: u16,
    /// A file or a block device. `None`: memory, and then `size` is set.
    pub path: Option<PathBuf>,
    /// A multiple of `block_size`.
    pub size: Option<u64>,
    pub block_size: u32,
    pub read_only: bool,
    pub direct: bool,
    pub write_cache: bool,
    /// Printable ASCII, as given or as it follows from `wwid`. Without `wwid` it sets the LUN's identity.
    pub serial: Option<String>,
    pub wwid: Option<Wwid>,
    /// Printable ASCII, like the next.
    pub vendor: Option<String>,
    pub product: Option<String>,
    /// `format = "raw"`: the store is served even if it looks like an image.
    pub raw: bool,
    pub throttle: Throttle,
}

impl Lun {
    /// Whether the config sets its identity, which then stays when the store is replaced.
    pub fn has_fixed_identity(&self) -> bool {
        self.serial.is_some() || self.wwid.is_some()
    }
}

/// What no two targets may have in common.
struct Taken {
    names: Unique<String>,
    guids: Unique<[u8; 8]>,
    stores: Unique<PathBuf>,
    serials: Unique<String>,
    wwids: Unique<Naa>,
}

impl Default for Taken {
    fn default() -> Self {
        Self {
            names: Unique::in_all_sources("target"),
            guids: Unique::in_all_sources("guid"),
            stores: Unique::in_all_sources("store"),
            serials: Unique::in_all_sources("serial"),
            wwids: Unique::in_all_sources("wwid"),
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
    key!(table.lun).sections("target.lun", |table, _| lun(table, &mut ids, taken))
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
    let advertise = advertise::validate(key!(target.advertise), &listen);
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

fn lun(lun: Field<spec::Lun>, ids: &mut Unique<u16>, taken: &mut Taken) -> Option<Lun> {
    let id_key = key!(lun.id).required("1");
    let id = id_key.within(0..=MAX_LUN).inspect(|id| {
        let remedy = "give each LUN of a target its own `id`";
        ids.claim(id, &id_key, format_args!("LUN {id}"), remedy);
    });
    let (path_key, size_key) = (key!(lun.path), key!(lun.size));
    if !path_key.is_set() && !size_key.is_set() {
        lun.error(
            "this LUN has neither `path` nor `size`",
            "add path = \"FILE OR DEVICE\", or size = \"1GiB\" alone for a LUN in memory",
        );
    }
    let path = path_key.path().inspect(|path| {
        let remedy = "serve a store as one LUN; a target can have many listeners and initiators";
        (taken.stores).claim(path, &path_key, escape_path(path), remedy);
    });
    let block_size = block_size(key!(lun.block_size)).unwrap_or(512);
    let size = lun_size(size_key, block_size.into());
    let (serial, wwid) = identity(&lun, taken);
    // The other keys are checked even if the ID is unusable.
    let checked = Lun {
        id: id.unwrap_or_default(),
        path,
        size,
        block_size,
        read_only: key!(lun.read_only).or(false),
        direct: key!(lun.direct).or(false),
        write_cache: key!(lun.write_cache).or(true),
        serial,
        wwid,
        vendor: inquiry_text(key!(lun.vendor), 8),
        product: inquiry_text(key!(lun.product), 16),
        raw: key!(lun.format).parse(check_format).is_some(),
        throttle: throttle::validate(key!(lun.iops_limit), key!(lun.bandwidth_limit)),
    };
    id.map(|_| checked)
}

fn identity(lun: &Field<spec::Lun>, taken: &mut Taken) -> (Option<String>, Option<Wwid>) {
    let (serial_key, wwid_key) = (key!(lun.serial), key!(lun.wwid));
    let needs_path = |field: &Place, what: &str| {
        if !key!(lun.path).is_set() {
            field.error(
                format!("a LUN in memory is blank at each start, so it cannot keep {what}"),
                format!("remove `{}`, or add a `path`", field.name()),
            );
        }
    };
    let wwid = wwid_key.parse(wwid::parse);
    let (wwid, implied) = wwid.inspect(|_| needs_path(&wwid_key, "a WWID")).unzip();
    let given = serial_key.parse(check_serial);
    let given = given.inspect(|_| needs_path(&serial_key, "a serial number"));
    let (serial, serial_place): (_, &Place) = match serial_key.is_set() {
        true => (given, &serial_key),
        false => (implied.flatten(), &wwid_key),
    };
    let naa = match &wwid {
        Some(wwid) => Some((wwid.naa.clone(), &wwid_key)),
        None => (serial.as_deref()).map(|serial| (Naa::of_serial(serial), &serial_key)),
    };
    let remedy = "give each LUN its own, or initiators take them for one disk";
    let mut claim_serial = || {
        let what = |serial| format!("the serial {}", quote(serial));
        (serial.as_ref()).is_none_or(|it| taken.serials.claim(it, serial_place, what(it), remedy))
    };
    let mut claim_wwid = || {
        (naa.as_ref()).is_none_or(|(naa, field)| {
            (taken.wwids).claim(naa, field, format_args!("the WWID {naa}"), remedy)
        })
    };
    // One may follow from the other, and then one error is enough.
    let _ = match wwid {
        Some(_) => claim_wwid() && claim_serial(),
        None => claim_serial() && claim_wwid(),
    };
    (serial, wwid)
}

/// A field of the standard INQUIRY data, which has `length` bytes.
fn inquiry_text(field: Field<String>, length: usize) -> Option<String> {
    field.parse(|text| match wwid::is_ascii_field(text, length) {
        true => Ok(text.to_owned()),
        false => Err(Invalid::new(
            format!("{} does not fit SCSI's field", quote(text)),
            format!("use 1 to {length} ASCII characters, as `lsscsi` or `sg_inq` shows them"),
        )),
    })
}

fn block_size(field: Field<Quantity>) -> Option<u32> {
    field.check(match field.size(0..=u64::MAX)? {
        512 => Ok(512),
        4096 => Ok(4096),
        other => Err(Invalid::new(
            format!("blocks of {other} bytes are not supported"),
            "write 512 or 4096",
        )),
    })
}

fn lun_size(field: Field<Quantity>, block_size: u64) -> Option<u64> {
    let size = field.size(block_size..=MAX_LUN_SIZE)?;
    field.check(match size.next_multiple_of(block_size) {
        whole if whole == size => Ok(size),
        whole => Err(Invalid::new(
            format!("{size} bytes is not a whole number of {block_size}-byte blocks"),
            format!("write {whole}, or a whole number of MiB or GiB"),
        )),
    })
}

fn check_format(format: &str) -> Result<(), Invalid> {
    match format.eq_ignore_ascii_case("raw") {
        true => Ok(()),
        false => Err(Invalid::new(
            format!("iserd cannot serve the format {}", quote(format)),
            "convert the image with `qemu-img convert -O raw`; the only value is \"raw\"",
        )),
    }
}

fn check_serial(serial: &str) -> Result<String, Invalid> {
    if !(1..=MAX_SERIAL_LENGTH).contains(&serial.len())
        || !serial.bytes().all(|byte| byte.is_ascii_graphic())
    {
        return Err(Invalid::new(
            format!("{} cannot be a serial number", quote(serial)),
            format!("use 1 to {MAX_SERIAL_LENGTH} ASCII characters, without spaces"),
        ));
    }
    Ok(serial.to_owned())
}
