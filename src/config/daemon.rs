//! Settings of the daemon as a whole: its folders and sockets, engine, log and identity.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tracing::Level;

use super::field::{Field, key};
use super::names::parse_named_hex_id;
use super::ports::{Ports, Protocol};
use super::validation::{Place, Unique};
use super::{Endpoint, MAX_BUFFER, MIB, NbdListen, parse_iscsi_name, spec};
use crate::text::escape_path;

const SYSTEM_STATE_DIR: &str = "/var/lib/iserd";
const SYSTEM_RUNTIME_DIR: &str = "/run/iserd";
const CONTROL_SOCKET: &str = "control.sock";
/// `sun_path` without its final zero.
pub const MAX_SOCKET_PATH: usize = 107;
const NBD_PORT: u16 = 10809;
const METRICS_PORT: u16 = 9326;
const MAX_REACTORS: usize = 64;
/// The size of glibc's `cpu_set_t`.
const MAX_CPUS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Engine {
    pub reactors: usize,
    /// How long a reactor under load polls after its last event before it sleeps.
    pub poll: Duration,
    /// Reactor `n` is pinned to `cpus[n % cpus.len()]`. Empty: not pinned.
    pub cpus: Vec<usize>,
}

impl Default for Engine {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            reactors: cores.min(8),
            poll: Duration::from_micros(50),
            cpus: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Log {
    pub level: Level,
    pub format: LogFormat,
}

/// What is `None` here comes from the state folder: see [`crate::state::HostIdentity`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Initiator {
    pub name: Option<String>,
    pub srp_port_id: Option<[u8; 16]>,
    /// Bytes of I/O memory for each remote target.
    pub buffer: u64,
}

impl Default for Initiator {
    fn default() -> Self {
        Self {
            name: None,
            srp_port_id: None,
            buffer: 64 * MIB,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nbd {
    pub listen: Vec<NbdListen>,
    pub max_clients: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metrics {
    pub listen: Option<Endpoint>,
}

/// The state folder of a config that names none.
pub fn default_state_dir() -> PathBuf {
    if rustix::process::geteuid().is_root() {
        return SYSTEM_STATE_DIR.into();
    }
    let home = || std::env::home_dir().map(|home| home.join(".local/state"));
    let base = xdg_dir("XDG_STATE_HOME").or_else(home);
    base.map_or_else(|| SYSTEM_STATE_DIR.into(), |base| base.join("iserd"))
}

/// The control socket that goes with a state folder. Each folder has its own, so daemons that
/// differ only in `state_dir` do not collide.
pub fn default_control_socket(state_dir: &Path) -> PathBuf {
    let runtime_dir = if state_dir == Path::new(SYSTEM_STATE_DIR) {
        Some(SYSTEM_RUNTIME_DIR.into())
    } else if state_dir == default_state_dir() {
        xdg_dir("XDG_RUNTIME_DIR").map(|base| base.join("iserd"))
    } else {
        None
    };
    runtime_dir
        .as_deref()
        .unwrap_or(state_dir)
        .join(CONTROL_SOCKET)
}

/// Named after the control socket, since two daemons may keep theirs in one folder.
fn default_nbd_socket(control: &Path) -> PathBuf {
    if control.ends_with(CONTROL_SOCKET) {
        return control.with_file_name("nbd.sock");
    }
    let mut path = control.as_os_str().to_owned();
    path.push(".nbd");
    path.into()
}

fn xdg_dir(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}

/// `state_dir` and `control`.
pub(super) fn paths(root: &Field<spec::Config>) -> (PathBuf, PathBuf) {
    let (state_key, control_key) = (key!(root.state_dir), key!(root.control));
    let state_dir = state_key.path().unwrap_or_else(default_state_dir);
    let resolve = |text: &str| control_key.resolve(text.strip_prefix("unix:").unwrap_or(text));
    let control = control_key.text().and_then(resolve);
    let control = control.unwrap_or_else(|| default_control_socket(&state_dir));
    let cause = Some(control_key).filter(Field::is_set).unwrap_or(state_key);
    check_socket_path(&control, &cause, "`control`");
    (state_dir, control)
}

pub(super) fn check_socket_path(path: &Path, place: &Place, key: &str) {
    if path.as_os_str().len() > MAX_SOCKET_PATH {
        let path = escape_path(path);
        place.error(
            format!(
                "the socket path {path} is longer than Linux's limit of {MAX_SOCKET_PATH} bytes"
            ),
            format!("set {key} to a shorter path"),
        );
    }
}

pub(super) fn engine(engine: Field<spec::Engine>) -> Engine {
    let default = Engine::default();
    let reactors = key!(engine.reactors).within(1..=MAX_REACTORS);
    let poll = key!(engine.poll).duration(Duration::ZERO..=Duration::from_secs(60));
    let mut seen = Unique::default();
    let cpus = key!(engine.cpus).each(|item| {
        let cpu = item.within(0..=MAX_CPUS - 1)?;
        seen.claim(&cpu, &item, format_args!("CPU {cpu}"), "list it once");
        Some(cpu)
    });
    let default_reactors = match cpus.len() {
        0 => default.reactors,
        count => count.min(MAX_REACTORS),
    };
    Engine {
        reactors: reactors.unwrap_or(default_reactors),
        poll: poll.unwrap_or(default.poll),
        cpus,
    }
}

pub(super) fn log(log: Field<spec::Log>) -> Log {
    let levels = [
        ("error", Level::ERROR),
        ("warn", Level::WARN),
        ("info", Level::INFO),
        ("debug", Level::DEBUG),
        ("trace", Level::TRACE),
    ];
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    Log {
        level: key!(log.level).choice(&levels).unwrap_or(Level::INFO),
        format: (key!(log.format).choice(&formats)).unwrap_or(LogFormat::Text),
    }
}

pub(super) fn initiator(initiator: Field<spec::Initiator>) -> Initiator {
    let port_id = |text| parse_named_hex_id(text, "an SRP port ID");
    // The least that holds the largest NBD request, 32 MiB, with room for others beside it.
    let buffer = key!(initiator.buffer).size(36 * MIB..=MAX_BUFFER);
    Initiator {
        name: key!(initiator.name).parse(parse_iscsi_name),
        srp_port_id: key!(initiator.srp_port_id).parse(port_id),
        buffer: buffer.unwrap_or(Initiator::default().buffer),
    }
}

pub(super) fn nbd(nbd: Field<spec::Nbd>, control: &Path, ports: &mut Ports) -> Nbd {
    let (list, mut seen) = (key!(nbd.listen), Unique::default());
    let mut listen = list.each(|item| {
        let listener = nbd_listener(&item, control, ports)?;
        seen.claim(&listener, &item, &listener, "list it once");
        Some(listener)
    });
    if !list.is_set() {
        let path = default_nbd_socket(control);
        if control.as_os_str().len() <= MAX_SOCKET_PATH {
            check_socket_path(&path, &list, "`listen` under [nbd]");
        }
        listen.push(NbdListen::Unix(path));
    }
    Nbd {
        listen,
        max_clients: key!(nbd.max_clients).within(1..=65536).unwrap_or(1024),
    }
}

fn nbd_listener(item: &Field<String>, control: &Path, ports: &mut Ports) -> Option<NbdListen> {
    let text = item.text()?.trim();
    let absolute = text.starts_with('/').then_some(text);
    if let Some(path) = text.strip_prefix("unix:").or(absolute) {
        let path = item.resolve(path)?;
        check_socket_path(&path, item, "`listen`");
        if path == control {
            let problem = "`listen` names the control socket";
            item.error(problem, "give NBD a socket of its own");
        }
        return Some(NbdListen::Unix(path));
    }
    if text.contains('/') || text.ends_with(".sock") {
        let problem = "`listen`: this is not an NBD address";
        item.error(problem, "write \"unix:PATH\" or \"HOST:PORT\"");
        return None;
    }
    let endpoint = item.check(Endpoint::parse(text, NBD_PORT))?;
    ports.claim_tcp(Protocol::Nbd, &endpoint, item);
    if !endpoint.is_loopback() {
        item.warn(
            format!(
                "NBD has no authentication, so whoever reaches {endpoint} can use every export"
            ),
            "listen on loopback or a Unix socket, or serve through the nbdkit plugin with TLS",
        );
    }
    Some(NbdListen::Tcp(endpoint))
}

pub(super) fn metrics(metrics: Field<spec::Metrics>, ports: &mut Ports) -> Metrics {
    let field = key!(metrics.listen);
    let listen = field.parse(|text| Endpoint::parse(text, METRICS_PORT));
    if let Some(endpoint) = &listen {
        ports.claim_tcp(Protocol::Metrics, endpoint, &field);
    }
    Metrics { listen }
}
