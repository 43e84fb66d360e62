//! `[[export]]` and `[[discover]]`: remote LUNs served over NBD.

use std::collections::{HashMap, HashSet};
use std::str::FromStr;
use std::time::Duration;

use super::field::{Field, key};
use super::socket::{self, KnownSockets, Socket};
use super::source::IbSessions;
use super::spec::{self, List, Quantity, TextOr};
use super::throttle::{self, Throttle};
use super::validation::Unique;
use super::{
    Chap, Invalid, LunAddress, MAX_BUFFER, MAX_QUEUES, MIB, Portal, Source, Transport, credentials,
    parse_duration, source,
};
use crate::text::{is_unprintable, quote};

/// The most paths that one export may have.
pub const MAX_PATHS: usize = 8;
const MAX_NAME_LENGTH: usize = 255;
/// Fits in 32 bits of milliseconds.
const LONGEST_WAIT: Duration = Duration::from_secs(30 * 24 * 3600);
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    pub name: String,
    /// In order of preference.
    pub paths: Vec<LunAddress>,
    /// The identity that the LUN must have.
    pub identity: Option<String>,
    pub attach: bool,
    pub socket: Option<Socket>,
    pub options: ExportOptions,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discover {
    /// Never an SRP portal.
    pub portal: Portal,
    pub discovery_chap: Option<Chap>,
    /// Whether each export that is found gets a block device.
    pub attach: bool,
    /// For each export that is found.
    pub options: ExportOptions,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExportOptions {
    pub session: SessionOptions,
    pub hold: Hold,
    pub read_only: bool,
    pub durability: Durability,
    /// Bytes of unflushed writes kept under [`Durability::Replay`].
    pub replay_buffer: u64,
    pub balance: Balance,
    /// How long a write in doubt blocks its range when it cannot be fenced.
    pub quarantine: Duration,
    /// How many reactors serve the export, if the engine has as many.
    pub queues: usize,
    pub frontend: Frontend,
    pub throttle: Throttle,
}

/// The kernel's driver for an attached device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frontend {
    Nbd,
    Ublk,
}

impl Frontend {
    /// As the config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nbd => "nbd",
            Self::Ublk => "ublk",
        }
    }
}

/// The options that belong to a session, and so to every LUN reached through it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionOptions {
    pub chap: Option<Chap>,
    /// CRC32C on the built-in iWARP.
    pub crc: bool,
    /// For `iscsi://` paths only.
    pub header_digest: bool,
    /// For `iscsi://` paths only.
    pub data_digest: bool,
    /// How long a path may be silent before it is given up.
    pub path_timeout: Duration,
    pub command_timeout: Duration,
    pub keys: Keys,
    /// The IP header's ToS byte. `None`: the system's.
    pub tos: Option<u8>,
}

/// How long I/O waits while there is no path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    For(Duration),
    Forever,
}

impl FromStr for Hold {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.eq_ignore_ascii_case("forever") {
            return Ok(Self::Forever);
        }
        match parse_duration(text)? {
            wait if wait <= LONGEST_WAIT => Ok(Self::For(wait)),
            _ => Err(Invalid::new(
                format!("{} is too long", quote(text)),
                "write at most 30 days, or \"forever\"",
            )),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Target,
    Fua,
    Replay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balance {
    Failover,
    QueueDepth,
}

/// What the RDMA key that a target is given can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    /// One command's buffer, where the device can do that; otherwise as `Arena`.
    PerCommand,
    Arena,
}

impl Keys {
    /// As the config spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::PerCommand => "per-command",
            Self::Arena => "arena",
        }
    }
}

impl ExportOptions {
    /// The memory that holds writes for a replay, if there is any.
    pub fn journal_size(&self) -> Option<u64> {
        (self.durability == Durability::Replay).then_some(self.replay_buffer)
    }
}

impl Default for ExportOptions {
    fn default() -> Self {
        Self {
            session: SessionOptions::default(),
            hold: Hold::For(Duration::from_secs(120)),
            read_only: false,
            durability: Durability::Target,
            replay_buffer: 32 * MIB,
            balance: Balance::Failover,
            quarantine: Duration::from_secs(30),
            queues: 1,
            frontend: Frontend::Nbd,
            throttle: Throttle::default(),
        }
    }
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            chap: None,
            crc: true,
            header_digest: false,
            data_digest: false,
            path_timeout: Duration::from_secs(8),
            command_timeout: Duration::from_secs(30),
            keys: Keys::PerCommand,
            tos: None,
        }
    }
}

/// The paths of all exports so far.
#[derive(Default)]
struct KnownPaths {
    /// Without their sources.
    addresses: Unique<LunAddress>,
    /// Each address by its text in lower case.
    spellings: HashMap<String, LunAddress>,
    ib_sessions: IbSessions,
}

pub(super) fn exports(root: &Field<spec::Config>, sockets: &mut KnownSockets) -> Vec<Export> {
    let mut names = Unique::in_all_sources("export");
    let mut known = KnownPaths {
        addresses: Unique::in_all_sources("path"),
        ..KnownPaths::default()
    };
    key!(root.export).sections("export", |export, shared| {
        let field = key!(export.name).required("\"data\"");
        let name = field.text().and_then(|name| field.check(check_name(name)));
        if let Some(name) = &name {
            let what = format!("the export name {}", quote(name));
            names.claim(name, &field, what, "give each export its own");
        }
        let paths = paths(key!(export.paths), &mut known);
        let identity = key!(export.identity).parse(check_identity);
        let attach = key!(export.attach).or(false);
        let socket = socket::validate(key!(export.socket), sockets);
        let transports = Vec::from_iter(paths.iter().map(|path| path.portal.transport));
        let options = options(&shared, &transports);
        Some(Export {
            name: name?.to_owned(),
            paths,
            identity,
            attach,
            socket,
            options,
        })
    })
}

/// Sets what a path has because of the other paths to its target.
pub(super) fn relate(exports: &mut [Export]) {
    note_certain_spellings(exports);
    source::assign_port_ids(exports);
}

/// False only if [`relate`] does the same to each export without the other.
pub(super) fn are_related(one: &Export, other: &Export) -> bool {
    let source = |path: &LunAddress| path.portal.source.map(|source| source.ip);
    let are_related = |a: &LunAddress, b: &LunAddress| match (a.target.as_str(), b.target.as_str())
    {
        (x, y) if x == y => a.portal.transport.is_srp() && source(a) != source(b),
        (x, y) if x.is_ascii() && y.is_ascii() => x.eq_ignore_ascii_case(y),
        _ => a.target.lower_case() == b.target.lower_case(),
    };
    (one.paths.iter()).any(|a| other.paths.iter().any(|b| are_related(a, b)))
}

/// A config that spells a target's name in two ways at one portal means two targets.
fn note_certain_spellings(exports: &mut [Export]) {
    let mut spellings = HashMap::<_, HashSet<_>>::new();
    for path in exports.iter().flat_map(|export| &export.paths) {
        let names = spellings.entry(path.destination()).or_default();
        names.insert(path.target.clone());
    }
    for path in exports.iter_mut().flat_map(|export| &mut export.paths) {
        path.target.is_certain = spellings[&path.destination()].len() > 1;
    }
}

pub(super) fn discovers(root: &Field<spec::Config>) -> Vec<Discover> {
    let mut portals = Unique::in_all_sources("discover");
    key!(root.discover).sections("discover", |discover, shared| {
        let field = key!(discover.portal).required("\"iser://HOST\"");
        let portal = field.parse(Portal::from_str);
        if let Some(portal) = &portal {
            if portal.transport.is_srp() {
                field.error("SRP has no discovery", "write an [[export]] for each LUN");
            }
            portals.claim(portal, &field, portal, "discover each portal once");
        }
        let discovery_chap = credentials::validate(key!(discover.discovery_chap));
        let transport = portal.as_ref().map(|portal| portal.transport);
        let attach = key!(discover.attach).or(false);
        let options = options(&shared, transport.as_slice());
        Some(Discover {
            portal: portal?,
            discovery_chap,
            attach,
            options,
        })
    })
}

fn check_name(name: &str) -> Result<&str, Invalid> {
    let has_valid_length = (1..=MAX_NAME_LENGTH).contains(&name.len());
    if !has_valid_length || name.contains(is_unprintable) || name != name.trim() {
        return Err(Invalid::new(
            format!("{} cannot name an export", quote(name)),
            format!(
                "use 1 to {MAX_NAME_LENGTH} bytes of visible text, with no space at either end"
            ),
        ));
    }
    Ok(name)
}

fn check_identity(identity: &str) -> Result<String, Invalid> {
    if identity.is_empty() || identity.contains(is_unprintable) {
        return Err(Invalid::new(
            format!("{} is not a LUN's identity", quote(identity)),
            "copy it from `iserd discover`, or remove the key",
        ));
    }
    Ok(identity.to_owned())
}

fn path(item: &Field<TextOr<spec::Path>>) -> Option<LunAddress> {
    let (url, path) = item.split();
    let url = url.unwrap_or_else(|| key!(path.url).required("\"iser://HOST/IQN/LUN\""));
    let mut address = url.parse(LunAddress::from_str)?;
    let source = key!(path.source);
    if source.is_set() {
        address.portal.source = Some(source.parse(|text| Source::parse(text, &address.portal))?);
    }
    Some(address)
}

fn paths(list: Field<List<TextOr<spec::Path>>>, known: &mut KnownPaths) -> Vec<LunAddress> {
    let list = list.required("[\"iser://HOST/IQN/LUN\"]");
    let list = list.not_empty("add an address such as \"iser://HOST/IQN/LUN\"");
    if let Some(count) = list.count().filter(|&count| count > MAX_PATHS) {
        let problem = format!("`paths` has {count} addresses");
        list.error(problem, format!("list at most {MAX_PATHS}"));
    }
    let mut sources = HashMap::new();
    list.each(|item| {
        let address = path(&item)?;
        let remedy = "list each address once; any number of NBD clients can share one export";
        let mut lun = address.clone();
        let source = lun.portal.source.take();
        // One export may have an address from several sources, but no other export may have it.
        let own = sources.entry(lun).or_insert_with_key(|lun| {
            known.addresses.claim(lun, &item, lun, remedy);
            Unique::default()
        });
        own.claim(&source, &item, &address, remedy);
        known.ib_sessions.claim(&address, &item);
        if let Some(unscoped) = address.portal.why_unscoped() {
            item.warn(unscoped.problem, unscoped.remedy);
        }
        let lower_case = address.to_string().to_lowercase();
        let earlier = known.spellings.insert(lower_case, address.clone());
        if let Some(earlier) = earlier.filter(|earlier| *earlier != address) {
            item.warn(
                format!("this address differs from {earlier} in nothing but case"),
                "keep only one, unless the server has a target under each spelling",
            );
        }
        Some(address)
    })
}

fn options(table: &Field<spec::ExportOptions>, transports: &[Transport]) -> ExportOptions {
    let durabilities = [
        ("target", Durability::Target),
        ("fua", Durability::Fua),
        ("replay", Durability::Replay),
    ];
    let balances = [
        ("failover", Balance::Failover),
        ("queue-depth", Balance::QueueDepth),
    ];
    let default = ExportOptions::default();
    let (sizes, waits) = (4 * MIB..=MAX_BUFFER, Duration::ZERO..=LONGEST_WAIT);
    let frontends = [Frontend::Nbd, Frontend::Ublk].map(|each| (each.name(), each));
    let options = ExportOptions {
        session: session(table, transports),
        hold: hold(key!(table.hold)).unwrap_or(default.hold),
        read_only: key!(table.read_only).or(default.read_only),
        durability: (key!(table.durability).choice(&durabilities)).unwrap_or(default.durability),
        replay_buffer: (key!(table.replay_buffer).size(sizes)).unwrap_or(default.replay_buffer),
        balance: (key!(table.balance).choice(&balances)).unwrap_or(default.balance),
        quarantine: (key!(table.quarantine).duration(waits)).unwrap_or(default.quarantine),
        queues: (key!(table.queues).within(1..=MAX_QUEUES)).unwrap_or(default.queues),
        frontend: (key!(table.frontend).choice(&frontends)).unwrap_or(default.frontend),
        throttle: throttle::validate(key!(table.iops_limit), key!(table.bandwidth_limit)),
    };
    if options.queues > 1 && options.durability == Durability::Replay {
        key!(table.queues).error(
            "durability = \"replay\" keeps its writes in one order, so it works with one queue only",
            "remove `queues`, or use durability = \"fua\"",
        );
    }
    options
}

fn hold(field: Field<Quantity>) -> Option<Hold> {
    let is_forever = |text: &str| text.trim().eq_ignore_ascii_case("forever");
    match field.peek() {
        Some(Quantity::Text(text)) if is_forever(text) => Some(Hold::Forever),
        _ => field.duration(Duration::ZERO..=LONGEST_WAIT).map(Hold::For),
    }
}

fn session(table: &Field<spec::ExportOptions>, transports: &[Transport]) -> SessionOptions {
    let timeout = |field: Field<Quantity>| field.duration(SHORTEST_TIMEOUT..=LONGEST_WAIT);
    let digest = |field: Field<bool>, default| {
        let is_on = field.or(default);
        if is_on && !transports.is_empty() && !transports.contains(&Transport::Iscsi) {
            let problem = format!("`{}` applies to iscsi:// only", field.name());
            field.warn(problem, "remove it; RDMA has checksums of its own");
        }
        is_on
    };
    let keys = [Keys::PerCommand, Keys::Arena].map(|keys| (keys.name(), keys));
    let default = SessionOptions::default();
    let session = SessionOptions {
        chap: credentials::validate(key!(table.chap)),
        crc: key!(table.crc).or(default.crc),
        header_digest: digest(key!(table.header_digest), default.header_digest),
        data_digest: digest(key!(table.data_digest), default.data_digest),
        path_timeout: timeout(key!(table.path_timeout)).unwrap_or(default.path_timeout),
        command_timeout: timeout(key!(table.command_timeout)).unwrap_or(default.command_timeout),
        keys: key!(table.keys).choice(&keys).unwrap_or(default.keys),
        tos: key!(table.tos).within(0..=u8::MAX),
    };
    if session.chap.is_some() && transports.iter().any(|each| each.is_srp()) {
        key!(table.chap).warn(
            "SRP has no authentication, so `chap` does not cover the SRP paths",
            "remove those paths if the target must prove itself",
        );
    }
    session
}
