//! The config: what was written goes in, and checked values with their defaults come out.
//!
//! 1. `document` turns a TOML file into the serde types of [`spec`].
//! 2. `daemon`, `export`, `target` and `credentials` validate a spec, with the checks of `field`.
//!    They know no TOML, and report each problem under its [`KeyPath`].
//! 3. `document` finds the line of a key path.
//! 4. `load` joins that file with those that it includes, and with the objects that commands have added.
//!    `claims` finds clashes between them, and `edit` changes one object.
//!
//! The results hold no line numbers, so a reload can compare them to see what changed. The only
//! files read are the config, its includes and its secret files, and nothing is created.

mod added;
mod address;
mod advertise;
mod claims;
mod credentials;
mod daemon;
mod document;
mod edit;
mod error;
mod export;
mod field;
mod include;
mod infiniband;
mod load;
mod lun;
mod lun_map;
mod names;
mod network;
mod object;
mod pasted;
mod ports;
mod rbd;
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

pub use self::added::Added;
pub use self::address::{
    Endpoint, LunAddress, MAX_LUN, NbdListen, Portal, Transport, refuse_url_with_secret,
};
pub use self::credentials::is_chap_name;
pub use self::daemon::{
    Engine, Initiator, Log, LogFormat, MAX_SOCKET_PATH, Metrics, Nbd, default_control_socket,
    default_state_dir,
};
use self::document::{Document, read_text};
pub use self::edit::{Draft, Edit, Outcome};
pub use self::error::{ConfigError, Diagnostic, Invalid, KeyPath, Step};
pub use self::export::{
    Balance, Discover, Durability, Export, ExportOptions, Frontend, Hold, Keys, MAX_PATHS,
    SessionOptions,
};
use self::field::Field;
pub use self::infiniband::{IbAddress, port_guid};
pub use self::load::Loader;
pub use self::lun::Lun;
pub use self::lun_map::LunMap;
pub use self::names::{TargetName, format_hex_id, parse_hex_id, parse_iscsi_name};
pub use self::network::Network;
pub use self::object::{Object, ObjectName, Settings, is_secret_key};
pub use self::rbd::{Rbd, RbdImage};
pub use self::secret_file::{MAX_SECRET_LENGTH, read_secret, read_secret_file};
pub use self::socket::{Account, Socket};
pub use self::source::Source;
pub use self::target::{Allow, InitiatorId, Target, parse_initiator_id};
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
    /// Without the objects that commands have added.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Ok(Loader::default().load(path)?.0)
    }

    /// Parses `text`. `path` is named in errors, and relative paths start at its folder.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        Ok(Loader::default().parse(text, path)?.0)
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
        match validation.findings.take().errors {
            errors if errors.is_empty() => Ok(control),
            errors => Err(ConfigError::new(errors)),
        }
    }
}
