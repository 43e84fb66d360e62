//! The `chap` and `discovery_chap` tables, and secret files.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use zeroize::Zeroizing;

use super::reader::{Table, Value};
use crate::proto::chap::{Chap, Credential, Secret};
use crate::text::escape_path;

pub const MAX_SECRET_LENGTH: usize = 1024;
const MAX_USER_LENGTH: usize = 255;
/// RFC 7143 asks for 96 bits, and some peers insist.
const ADVISED_SECRET_LENGTH: usize = 12;

/// The keys of one direction.
struct Keys {
    user: &'static str,
    secret: &'static str,
    file: &'static str,
}

const INITIATOR: Keys = Keys {
    user: "user",
    secret: "secret",
    file: "secret_file",
};
const TARGET: Keys = Keys {
    user: "target_user",
    secret: "target_secret",
    file: "target_secret_file",
};

pub(super) fn read(parent: &mut Table, key: &'static str) -> Option<Chap> {
    let example = format!("write {key} = {{ user = \"NAME\", secret_file = \"FILE\" }}");
    let mut table = parent.get(key)?.table(&example)?;
    let initiator = read_direction(&mut table, &INITIATOR);
    let given = [TARGET.user, TARGET.secret, TARGET.file].map(|key| table.get(key).is_some());
    let target = given
        .contains(&true)
        .then(|| read_direction(&mut table, &TARGET))
        .flatten();
    if initiator
        .as_ref()
        .zip(target.as_ref())
        .is_some_and(|(ours, theirs)| ours.secret == theirs.secret)
    {
        table.place.error(
            format!("`{key}` has one secret for both directions, which lets a peer pass by repeating our answer"),
            "give the target a secret of its own",
        );
    }
    table.finish();
    Some(Chap {
        initiator: initiator?,
        target,
    })
}

fn read_direction(table: &mut Table, keys: &Keys) -> Option<Credential> {
    let user = table.require(keys.user, "\"NAME\"").and_then(read_user);
    let (value, secret) = match (table.get(keys.secret), table.get(keys.file)) {
        (Some(value), None) => (value, read_inline(value)?),
        (None, Some(value)) => (value, read_from_file(value)?),
        (Some(_), Some(value)) => {
            value.place.error(
                format!("both `{}` and `{}` are set", keys.secret, keys.file),
                "keep one",
            );
            return None;
        }
        (None, None) => {
            table.place.error(
                format!("there is no secret for `{}`", keys.user),
                format!("add {} = \"FILE\" or {} = \"TEXT\"", keys.file, keys.secret),
            );
            return None;
        }
    };
    let problem = |what| format!("`{}`: the secret is {what}", value.key);
    let remedy = || format!("use {ADVISED_SECRET_LENGTH} to {MAX_SECRET_LENGTH} bytes");
    match secret.expose().len() {
        0 => value.place.error(problem("empty"), remedy()),
        1..ADVISED_SECRET_LENGTH => value.place.warn(problem("short enough to guess"), remedy()),
        ADVISED_SECRET_LENGTH..=MAX_SECRET_LENGTH => {}
        _ => value.place.error(problem("too long"), remedy()),
    }
    Some(Credential {
        user: user?,
        secret,
    })
}

pub fn is_chap_name(user: &str) -> bool {
    (1..=MAX_USER_LENGTH).contains(&user.len()) && !user.contains(char::is_control)
}

fn read_user(value: Value) -> Option<String> {
    let user = value.string()?;
    if !is_chap_name(user) {
        value.place.error(
            format!("`{}` is not a CHAP name", value.key),
            format!("use 1 to {MAX_USER_LENGTH} bytes, without control characters"),
        );
        return None;
    }
    Some(user.to_owned())
}

fn read_inline(value: Value) -> Option<Secret> {
    let secret = Secret::new(value.secret()?);
    warn_if_public(value, value.file());
    Some(secret)
}

fn read_from_file(value: Value) -> Option<Secret> {
    let path = value.path()?;
    match read_secret_file(&path) {
        Ok(secret) => {
            warn_if_public(value, &path);
            Some(secret)
        }
        Err(error) => {
            // What does not look like a real path may be the secret itself, under the wrong key.
            let real = path.exists()
                || (value.string()?.contains('/') && path.parent().is_some_and(Path::exists));
            let name = if real {
                escape_path(&path)
            } else {
                "the file".into()
            };
            value.place.error(
                format!("`{}`: cannot read {name}: {error}", value.key),
                "name a file that holds the secret and that iserd may read; a relative path starts at the config's folder",
            );
            None
        }
    }
}

fn warn_if_public(value: Value, file: &Path) {
    if file
        .metadata()
        .is_ok_and(|metadata| metadata.mode() & 0o004 != 0)
    {
        value.place.warn(
            format!("`{}`: every user may read the secret", value.key),
            format!(
                "take that right away from {} (chmod o-r)",
                escape_path(file)
            ),
        );
    }
}

/// Reads a secret: every byte of the file, but for the byte order mark and the one final line
/// ending that editors and `echo` add.
pub fn read_secret_file(path: &Path) -> io::Result<Secret> {
    // Opening a pipe that nobody writes to would block a reload for ever.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Sized once, so that growth leaves no copy behind.
    let limit = 2 * MAX_SECRET_LENGTH;
    let mut bytes = Zeroizing::new(Vec::with_capacity(limit + 1));
    if file.take(limit as u64).read_to_end(&mut bytes)? == limit {
        return Err(io::Error::other(format!(
            "it is longer than {MAX_SECRET_LENGTH} bytes"
        )));
    }
    let secret = bytes
        .strip_prefix(super::BYTE_ORDER_MARK.as_bytes())
        .unwrap_or(&bytes);
    let line = secret.strip_suffix(b"\r\n").or(secret.strip_suffix(b"\n"));
    Ok(Secret::new(line.unwrap_or(secret)))
}
