//! An export's `socket`: a Unix socket that reaches that export alone.

use std::fmt;
use std::path::{Path, PathBuf};

use super::daemon::check_socket_path;
use super::field::{Field, key};
use super::spec::{self, Integer, Quantity, TextOr};
use super::validation::Unique;
use super::{Invalid, Nbd, NbdListen};
use crate::text::{escape_path, is_unprintable, quote};

const MAX_ACCOUNT_NAME: usize = 256;
/// The modes that are taken as TOML's octal numbers, such as `0o660`. Nobody means these in decimal.
const USUAL_MODES: [u64; 6] = [0o600, 0o660, 0o666, 0o700, 0o770, 0o777];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Socket {
    pub path: PathBuf,
    /// `None`: the daemon's.
    pub owner: Option<Account>,
    /// `None`: the daemon's.
    pub group: Option<Account>,
    pub mode: u32,
}

/// A user or a group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Account {
    Id(u32),
    Name(String),
}

impl fmt::Display for Account {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}

/// The sockets that the config has named so far.
pub(super) struct KnownSockets {
    daemons: Vec<(PathBuf, &'static str)>,
    exports: Unique<PathBuf>,
}

impl KnownSockets {
    pub fn new(control: &Path, nbd: &Nbd) -> Self {
        let mut daemons = vec![(control.to_owned(), "the control socket")];
        for address in &nbd.listen {
            if let NbdListen::Unix(path) = address {
                daemons.push((path.clone(), "the NBD socket of all exports"));
            }
        }
        let exports = Unique::in_all_sources("socket");
        Self { daemons, exports }
    }
}

pub(super) fn validate(
    field: Field<TextOr<spec::Socket>>,
    known: &mut KnownSockets,
) -> Option<Socket> {
    if !field.is_set() {
        return None;
    }
    let (text, table) = field.split();
    let owner = account(key!(table.owner));
    let group = account(key!(table.group));
    let mode = mode(key!(table.mode)).unwrap_or(if group.is_some() { 0o660 } else { 0o600 });
    if mode & 0o002 != 0 {
        key!(table.mode).warn(
            "with this mode, every user who can reach the socket can use the export",
            "set `owner` or `group`, and write \"0660\"",
        );
    }
    let field = text.unwrap_or_else(|| key!(table.path).required("\"/run/iserd/NAME.sock\""));
    let text = field.text()?;
    let path = field.resolve(text.strip_prefix("unix:").unwrap_or(text))?;
    check_socket_path(&path, &field, "`socket`");
    let remedy = "give each export a socket of its own";
    if let Some((_, taken)) = known.daemons.iter().find(|(other, _)| *other == path) {
        field.error(format!("`socket` names {taken}"), remedy);
    }
    let what = format!("the socket {}", escape_path(&path));
    known.exports.claim(&path, &field, what, remedy);
    Some(Socket {
        path,
        owner,
        group,
        mode,
    })
}

fn account(field: Field<Quantity>) -> Option<Account> {
    let remedy = "write a name such as \"qemu\", or a numeric ID";
    let text = field.text("a name or an ID", remedy)?;
    field.check(parse_account(text.trim()).ok_or_else(|| {
        let problem = format!("{} is neither a name nor an ID", quote(&text));
        Invalid::new(problem, remedy)
    }))
}

/// A leading `+` marks an ID, as in chown and libvirt.
fn parse_account(text: &str) -> Option<Account> {
    if text.parse::<f64>().is_ok_and(f64::is_finite) {
        // chown takes the largest ID to mean no change.
        let id = text.parse().ok().filter(|id| *id != u32::MAX)?;
        return Some(Account::Id(id));
    }
    let is_name = (1..=MAX_ACCOUNT_NAME).contains(&text.len())
        && !text.contains(|each| each == ':' || is_unprintable(each));
    is_name.then(|| Account::Name(text.to_owned()))
}

fn mode(field: Field<Quantity>) -> Option<u32> {
    let remedy = "write octal digits in quotes, such as \"0660\"";
    let text = match field.peek() {
        Some(Quantity::Whole(Integer::Unsigned(number))) if USUAL_MODES.contains(number) => {
            format!("{number:o}")
        }
        Some(Quantity::Whole(Integer::Unsigned(..600))) => {
            field.error("`mode` could be octal or decimal", remedy);
            return None;
        }
        _ => field.text("a mode", remedy)?,
    };
    let digits = text.trim().trim_start_matches("0o");
    field.check(match u32::from_str_radix(digits, 8) {
        Ok(mode @ ..=0o777) if mode & 0o222 != 0 => Ok(mode),
        Ok(..=0o777) => Err(Invalid::new(
            "nobody can connect to a socket without the right to write",
            "write \"0600\" or \"0660\"; `read_only` protects the disk",
        )),
        _ => Err(Invalid::new(
            format!("{} is not a socket's mode", quote(&text)),
            remedy,
        )),
    })
}
