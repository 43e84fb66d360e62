//! The plugin's parameters, and the export that they describe.

use std::ffi::CStr;

use iserd::cli::tool::{Outcome, host_identity};
use iserd::config::{
    Algorithms, Chap, Credential, Export, ExportOptions, Hold, IbAddress, LunAddress, MAX_PATHS,
    MAX_SECRET_LENGTH, Secret, is_chap_name, parse_iscsi_name, refuse_url_with_secret,
};
use iserd::state::HostIdentity;
use iserd::text::{near_miss, quote};

use crate::nbdkit;

pub const HELP: &CStr = c"\
[url=]URL                 (required) TRANSPORT://HOST[:PORT]/TARGET/LUN; repeat it for more paths
user=NAME                 The CHAP user
password=PASSWORD         Its secret: +FILE, - to ask, -FD, or the text itself
target-user=NAME          For mutual CHAP, the target's user
target-password=PASSWORD  The target's secret
chap-algorithms=LIST      Any of SHA3-256, SHA256, SHA1 and MD5, best first; all by default
initiator-name=IQN        Log in under this name instead of the host's
hold=DURATION             How long I/O waits with no path: 120s by default, or forever";

const KEYS: [&str; 8] = [
    "url",
    "user",
    "password",
    "target-user",
    "target-password",
    "chap-algorithms",
    "initiator-name",
    "hold",
];

/// As given so far.
#[derive(Default)]
pub struct Parameters {
    paths: Vec<LunAddress>,
    user: Option<String>,
    password: Option<Secret>,
    target_user: Option<String>,
    target_password: Option<Secret>,
    algorithms: Option<Algorithms>,
    initiator_name: Option<String>,
    hold: Option<Hold>,
}

/// Complete and checked.
#[derive(Clone)]
pub struct Settings {
    pub export: Export,
    pub identity: HostIdentity,
}

fn text(value: &CStr) -> Outcome<&str> {
    Ok(value.to_str().map_err(|_| "it is not UTF-8")?)
}

fn user(value: &CStr) -> Outcome<String> {
    match text(value)? {
        user if is_chap_name(user) => Ok(user.into()),
        _ => Err("it is empty, too long or has control characters".into()),
    }
}

fn password(value: &CStr) -> Outcome<Secret> {
    let secret = nbdkit::read_password(value).ok_or("it cannot be read")?;
    if !(1..=MAX_SECRET_LENGTH).contains(&secret.expose().len()) {
        return Err(format!("it must have 1 to {MAX_SECRET_LENGTH} bytes").into());
    }
    Ok(secret)
}

fn set_once<T>(slot: &mut Option<T>, value: T) -> Outcome<()> {
    slot.replace(value)
        .map_or(Ok(()), |_| Err("it is given twice".into()))
}

fn credential(
    prefix: &str,
    user: Option<String>,
    secret: Option<Secret>,
) -> Outcome<Option<Credential>> {
    match (user, secret) {
        (Some(user), Some(secret)) => Ok(Some(Credential { user, secret })),
        (None, None) => Ok(None),
        _ => Err(format!("give both {prefix}user= and {prefix}password=, or neither").into()),
    }
}

impl Parameters {
    fn add_path(&mut self, address: LunAddress) -> Outcome<()> {
        if self.paths.contains(&address) {
            return Err(format!("{address} is given twice").into());
        }
        if self.paths.len() == MAX_PATHS {
            return Err(format!("a LUN can have at most {MAX_PATHS} paths").into());
        }
        self.paths.push(address);
        Ok(())
    }

    pub fn set(&mut self, key: &str, value: &CStr) -> Outcome<()> {
        if !key.ends_with("password") {
            refuse_url_with_secret(&value.to_string_lossy())?;
        }
        match key {
            "url" => self.add_path(text(value)?.parse()?),
            "user" => set_once(&mut self.user, user(value)?),
            "password" => set_once(&mut self.password, password(value)?),
            "target-user" => set_once(&mut self.target_user, user(value)?),
            "target-password" => set_once(&mut self.target_password, password(value)?),
            "chap-algorithms" => set_once(&mut self.algorithms, text(value)?.parse()?),
            "initiator-name" => set_once(&mut self.initiator_name, parse_iscsi_name(text(value)?)?),
            "hold" => set_once(&mut self.hold, text(value)?.parse()?),
            // nbdkit takes the first field of a bare line of `ibsrpdm -c` for a parameter.
            _ if text(value).is_ok_and(IbAddress::is_meant_by) => {
                self.add_path(format!("{key}={}", text(value)?).parse()?)
            }
            _ => {
                let remedy = match near_miss(key, KEYS) {
                    Some(meant) => format!("did you mean {}?", quote(meant)),
                    None => format!("use {}", KEYS.join(", ")),
                };
                Err(format!("there is no such parameter; {remedy}").into())
            }
        }
    }

    pub fn complete(self) -> Outcome<Settings> {
        let Some(first) = self.paths.first() else {
            return Err("name a LUN, as in: nbdkit iserd iser://HOST/IQN/LUN".into());
        };
        let mut options = ExportOptions::default();
        options.hold = self.hold.unwrap_or(options.hold);
        let initiator = credential("", self.user, self.password)?;
        let target = credential("target-", self.target_user, self.target_password)?;
        options.session.chap = match (initiator, target) {
            (None, None) if self.algorithms.is_some() => {
                return Err("chap-algorithms= also needs user= and password=".into());
            }
            (None, None) => None,
            (None, Some(_)) => return Err("mutual CHAP also needs user= and password=".into()),
            (Some(ours), Some(theirs)) if ours.secret == theirs.secret => {
                return Err("password= and target-password= must differ, or a peer could pass by repeating our answer".into());
            }
            (Some(initiator), target) => Some(Chap {
                initiator,
                target,
                algorithms: self.algorithms.unwrap_or_default(),
            }),
        };
        let has_srp = self.paths.iter().any(|path| path.portal.transport.is_srp());
        if has_srp && options.session.chap.is_some() {
            nbdkit::error("SRP has no authentication, so CHAP does not cover the SRP paths");
        }
        Ok(Settings {
            identity: host_identity(None, self.initiator_name.as_deref())?,
            export: Export {
                name: format!("{}/{}", first.target.lower_case(), first.lun),
                paths: self.paths,
                identity: None,
                attach: false,
                socket: None,
                options,
            },
        })
    }
}
