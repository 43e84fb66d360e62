//! The `chap` and `discovery_chap` tables.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::field::{Field, key};
use super::secret_file::{self, MAX_SECRET_LENGTH, is_public};
use super::spec::{self, List, Table};
use super::validation::Place;
use super::{Algorithms, Chap, Credential, Invalid, Secret};
use crate::proto::chap::UnknownAlgorithm;
use crate::text::escape_path;

const MAX_USER_LENGTH: usize = 255;
/// RFC 7143 asks for 96 bits, and some peers insist.
const ADVISED_SECRET_LENGTH: usize = 12;

pub(super) fn validate(table: Field<Table<spec::Chap>>) -> Option<Chap> {
    validate_keys(&open(&table).0)
}

pub(super) fn open<'a, More: DeserializeOwned>(
    table: &Field<'a, Table<spec::Chap, More>>,
) -> (Field<'a, spec::Chap>, Field<'a, More>) {
    let key = table.name();
    table.open(&format!(
        "write {key} = {{ user = \"NAME\", secret_file = \"FILE\" }}"
    ))
}

pub(super) fn validate_keys(chap: &Field<spec::Chap>) -> Option<Chap> {
    let key = chap.is_set().then(|| chap.name())?;
    let initiator = [key!(chap.user), key!(chap.secret), key!(chap.secret_file)];
    let initiator = credential(initiator, None);
    let target = [
        key!(chap.target_user),
        key!(chap.target_secret),
        key!(chap.target_secret_file),
    ];
    let is_mutual = target.iter().any(Field::is_set);
    let target = is_mutual.then(|| credential(target, None)).flatten();
    if let (Some(ours), Some(theirs)) = (&initiator, &target)
        && share_a_secret(ours, theirs)
    {
        chap.error(
            format!("`{key}` has one secret for both directions, which lets a peer pass by repeating our answer"),
            "give the target a secret of its own",
        );
    }
    let algorithms = algorithms(key!(chap.algorithms)).unwrap_or_default();
    Some(Chap {
        initiator: initiator?,
        target,
        algorithms,
    })
}

pub(super) fn share_a_secret(one: &Credential, other: &Credential) -> bool {
    one.secret == other.secret && one.secret.why_missing().is_none()
}

/// A list of names, or one text with commas as in `iscsid.conf`.
fn algorithms(list: Field<List<String>>) -> Option<Algorithms> {
    let parse = |names: &str| {
        let parsed = names.parse::<Algorithms>();
        parsed.map_err(|unknown| Invalid::new(unknown.problem, UnknownAlgorithm::REMEDY))
    };
    let list = Some(list.not_empty(UnknownAlgorithm::REMEDY)).filter(Field::is_set)?;
    let lists = list.each(|item| Some(item.parse(parse)?.allowed().to_vec()));
    Some(lists.into_iter().flatten().collect())
}

/// The three keys of one direction. The user may be left out if there is a `default` to take it from.
pub(super) fn credential(
    [user, inline, file]: [Field<String>; 3],
    default: Option<&Credential>,
) -> Option<Credential> {
    let user_key = user.name().to_owned();
    let name = match default.filter(|_| !user.is_set()) {
        Some(default) => Some(default.user.clone()),
        None => user_name(&user.required("\"NAME\"")),
    };
    let (inline_key, file_key) = (inline.name(), file.name());
    let secret = match (inline.is_set(), file.is_set()) {
        (true, false) => inline_secret(&inline)?,
        (false, true) => file_secret(&file)?,
        (true, true) => {
            let problem = format!("both `{inline_key}` and `{file_key}` are set");
            file.error(problem, "keep one");
            return None;
        }
        (false, false) => {
            inline.error(
                format!("there is no secret for `{user_key}`"),
                format!("add {file_key} = \"FILE\" or {inline_key} = \"TEXT\""),
            );
            return None;
        }
    };
    name.map(|user| Credential { user, secret })
}

pub fn is_chap_name(user: &str) -> bool {
    (1..=MAX_USER_LENGTH).contains(&user.len()) && !user.contains(char::is_control)
}

fn user_name(field: &Field<String>) -> Option<String> {
    let user = field.text()?;
    if !is_chap_name(user) {
        field.error(
            format!("`{}` is not a CHAP name", field.name()),
            format!("use 1 to {MAX_USER_LENGTH} bytes, without control characters"),
        );
    }
    is_chap_name(user).then(|| user.to_owned())
}

fn inline_secret(field: &Field<String>) -> Option<Secret> {
    let (secret, file) = (Secret::new(field.secret()?), field.validation.file);
    field.check(check_secret(field, secret, is_public(file).then_some(file)))
}

fn file_secret(field: &Field<String>) -> Option<Secret> {
    let (path, has_folder) = (field.path()?, field.text()?.contains('/'));
    let optional = field.validation.optional_secrets;
    let found = match optional {
        Some(files) => files.borrow_mut().fetch(&path, has_folder),
        None => secret_file::fetch(&path, has_folder),
    };
    let check =
        |(secret, is_public): (_, bool)| check_secret(field, secret, is_public.then_some(&path));
    match found.and_then(check) {
        Err(Invalid { problem, remedy }) if optional.is_some() => {
            let problem = format!("`{}`: {problem}", field.name());
            let warning = field.warn(problem, format!("{remedy}; then reload"));
            Some(Secret::missing(warning.to_string()))
        }
        other => field.check(other),
    }
}

/// `public` is the file that holds the secret, if every user may read it.
fn check_secret(place: &Place, secret: Secret, public: Option<&Path>) -> Result<Secret, Invalid> {
    let key = place.name();
    if let Some(file) = public.map(escape_path) {
        place.warn(
            format!("`{key}`: every user may read the secret"),
            format!("take that right away from {file} (chmod o-r)"),
        );
    }
    let remedy = format!("use {ADVISED_SECRET_LENGTH} to {MAX_SECRET_LENGTH} bytes");
    match secret.expose().len() {
        0 => Err(Invalid::new("the secret is empty", remedy)),
        1..ADVISED_SECRET_LENGTH => {
            place.warn(
                format!("`{key}`: the secret is short enough to guess"),
                remedy,
            );
            Ok(secret)
        }
        ADVISED_SECRET_LENGTH..=MAX_SECRET_LENGTH => Ok(secret),
        _ => Err(Invalid::new("the secret is too long", remedy)),
    }
}
