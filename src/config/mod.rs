//! The config: what was written goes in, and checked values with their defaults come out.
//!
//! 1. `document` turns a TOML file into the serde types of [`spec`].
//! 2. `daemon`, `export`, `target` and `credentials` validate a spec, with the checks of `field`.
//!    They know no TOML, and report each problem under its [`KeyPath`].
//! 3. `document` finds the line of a key path.
//!
//! The results hold no line numbers, so a reload can compare them to see what changed. The only
//! files read are the config and its secret files, and nothing is created.

mod address;
mod advertise;
mod credentials;
mod daemon;
mod document;
mod error;
mod export;
mod field;
mod infiniband;
mod lun_map;
mod names;
mod network;
mod pasted;
mod ports;
mod remedy;
mod secret_file;
mod socket;
mod source;
pub mod spec;
mod target;
mod target_chap;
#[cfg(test)]
mod tests;
mod throttle;
mod units;
mod validation;
mod value;
mod wwid;

use std::path::{Path, PathBuf};

pub use self::address::{
    Endpoint, LunAddress, MAX_LUN, NbdListen, Portal, Transport, refuse_url_with_secret,
};
pub use self::credentials::is_chap_name;
pub use self::daemon::{
    Engine, Initiator, Log, LogFormat, MAX_SOCKET_PATH, Metrics, Nbd, default_control_socket,
    default_state_dir,
};
use self::document::{Document, read_text};
pub use self::error::{ConfigError, Diagnostic, Invalid, KeyPath, Step};
pub use self::export::{
    Balance, Discover, Durability, Export, ExportOptions, Frontend, Hold, Keys, MAX_PATHS,
    SessionOptions,
};
use self::field::{Field, key};
pub use self::infiniband::{IbAddress, port_guid};
pub use self::lun_map::LunMap;
pub use self::names::{TargetName, format_hex_id, parse_hex_id, parse_iscsi_name};
pub use self::network::Network;
use self::ports::Ports;
pub use self::secret_file::{MAX_SECRET_LENGTH, read_secret_file};
use self::socket::KnownSockets;
pub use self::socket::{Account, Socket};
pub use self::source::Source;
pub use self::target::{Allow, InitiatorId, Lun, Target, parse_initiator_id};
pub use self::target_chap::TargetChap;
pub use self::throttle::Throttle;
pub use self::units::{parse_duration, parse_size};
use self::validation::Validation;
pub use self::wwid::{Naa, TGT_TEXT_LENGTH, Wwid};
pub use crate::proto::chap::{Algorithms, Chap, Credential, Secret};

/// The most reactors that one export or target may use.
pub const MAX_QUEUES: usize = 32;
const MIB: u64 = 1 << 20;
const MAX_BUFFER: u64 = 2048 * MIB;

/// A whole config. Every path in it is absolute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub state_dir: PathBuf,
    pub control: PathBuf,
    pub engine: Engine,
    pub log: Log,
    pub initiator: Initiator,
    pub nbd: Nbd,
    pub metrics: Metrics,
    pub exports: Vec<Export>,
    pub discovers: Vec<Discover>,
    pub targets: Vec<Target>,
    /// What is allowed but probably unwanted, for the caller to show.
    pub warnings: Vec<Diagnostic>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&read_text(path)?, path)
    }

    /// For the daemon's start, where one secret file must not take every disk down. If one cannot be
    /// used, that is a warning, and its secret is [`Secret::missing`].
    pub fn load_for_start(path: &Path) -> Result<Self, ConfigError> {
        Self::from_toml(&read_text(path)?, path, true)
    }

    /// Parses `text`. `path` is named in errors, and relative paths start at its folder.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        Self::from_toml(text, path, false)
    }

    /// Validates a spec from any source, such as a command or JSON. Its diagnostics have a key path
    /// and no line.
    pub fn from_spec(spec: &spec::Table<spec::Config>, path: &Path) -> Result<Self, ConfigError> {
        Self::validate(spec, &Validation::new(path, &|_| None))
    }

    fn from_toml(text: &str, path: &Path, secrets_are_optional: bool) -> Result<Self, ConfigError> {
        let (document, syntax) = Document::parse(text, path);
        // What a parser guesses after a syntax error would yield errors that are not there.
        if !syntax.errors.is_empty() {
            return Err(syntax);
        }
        let line_of = |key: &KeyPath| document.line_of(key);
        let mut validation = Validation::new(path, &line_of);
        validation.optional_secrets = secrets_are_optional.then(Default::default);
        Self::validate(&document.to_spec(path)?, &validation)
    }

    fn validate(spec: &spec::Table<spec::Config>, run: &Validation) -> Result<Self, ConfigError> {
        let root = Field::root(run, spec).section();
        let mut ports = Ports::default();
        let (state_dir, control) = daemon::paths(&root);
        let nbd = daemon::nbd(key!(root.nbd).section(), &control, &mut ports);
        Ok(Self {
            engine: daemon::engine(key!(root.engine).section()),
            log: daemon::log(key!(root.log).section()),
            initiator: daemon::initiator(key!(root.initiator).section()),
            exports: export::exports(&root, &mut KnownSockets::new(&control, &nbd)),
            nbd,
            discovers: export::discovers(&root),
            targets: target::targets(&root, &mut ports),
            metrics: daemon::metrics(key!(root.metrics).section(), &mut ports),
            state_dir,
            control,
            warnings: run.finish()?,
        })
    }

    /// Whether the daemon is an initiator, and so an NBD server.
    pub fn has_exports(&self) -> bool {
        !self.exports.is_empty() || !self.discovers.is_empty()
    }

    /// Only the control socket of the config at `path`, so that the daemon can be reached while
    /// the rest of the file is wrong or its secrets are unreadable.
    pub fn load_control_socket(path: &Path) -> Result<PathBuf, ConfigError> {
        let text = read_text(path)?;
        let (document, syntax) = Document::parse(&text, path);
        // A broken line among the top-level keys may be the one that names the socket.
        let is_header = |line: &str| line.trim_start_matches('\u{feff}').trim().starts_with('[');
        let top_lines = text.lines().take_while(|line| !is_header(line)).count();
        if syntax.errors.iter().any(|it| it.line <= Some(top_lines)) {
            return Err(syntax);
        }
        let line_of = |key: &KeyPath| document.line_of(key);
        let validation = Validation::new(path, &line_of);
        let spec = document.to_spec(path)?;
        let (_, control) = daemon::paths(&Field::root(&validation, &*spec.own));
        validation.finish().map(|_| control)
    }
}
