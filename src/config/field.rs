//! A value of a [`spec`](super::spec) with its key path, and the checks that many keys share.
//!
//! A check that returns `None` has reported why, unless the key is not set. Callers go on with a
//! default, so that the rest of the config is checked too.

use std::fmt::Display;
use std::ops::{Deref, RangeInclusive};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_aux::serde_introspection::serde_introspect;

use super::spec::{Given, Integer, Key, List, ListOrMap, Quantity, Table, TextOr};
use super::validation::{Place, Validation};
use super::{Invalid, KeyPath, Step, parse_duration, parse_size, refuse_url_with_secret, remedy};
use crate::text::{format_size, has_secret, near_miss, quote};

/// `key!(table.name)` is the [`Field`] of that key in a table's `Field`.
macro_rules! key {
    ($table:ident.$key:ident) => {
        $table.child(stringify!($key), |table| &table.$key)
    };
}
pub(super) use key;

pub struct Field<'a, T> {
    place: Place<'a>,
    /// `None`: not set. `Err`: the type that was found instead of a `T`.
    value: Option<Result<&'a T, &'static str>>,
}

impl<'a, T> Deref for Field<'a, T> {
    type Target = Place<'a>;

    fn deref(&self) -> &Place<'a> {
        &self.place
    }
}

impl<'a, T> Field<'a, T> {
    pub fn root(validation: &'a Validation, value: &'a T) -> Self {
        let (key, value) = (KeyPath::default(), Some(Ok(value)));
        let place = Place { validation, key };
        Self { place, value }
    }

    pub fn child<U>(&self, key: &str, select: fn(&T) -> &Key<U>) -> Field<'a, U> {
        let given = self.peek().and_then(|table| select(table).as_ref());
        Field {
            place: self.join(Step::Key(key.into())),
            value: given.map(Given::expected),
        }
    }

    fn with<U>(&self, value: Option<Result<&'a U, &'static str>>) -> Field<'a, U> {
        let place = self.place.clone();
        Field { place, value }
    }

    pub fn is_set(&self) -> bool {
        self.value.is_some()
    }

    pub fn required(self, example: &str) -> Self {
        if !self.is_set() {
            let (key, table) = (self.name(), self.names().nth(1).unwrap_or_default());
            let remedy = format!("add {key} = {example}");
            self.error(format!("`{table}` has no `{key}`"), remedy);
        }
        self
    }

    /// The value if it has the right type. This reports nothing.
    pub fn peek(&self) -> Option<&'a T> {
        self.value?.ok()
    }

    /// The error names the type that was found and never the value, which may be a misplaced secret.
    fn get(&self, expected: &str, remedy: &str) -> Option<&'a T> {
        if let Err(found) = self.value? {
            let key = self.name();
            self.error(format!("`{key}` takes {expected}, not {found}"), remedy);
        }
        self.peek()
    }
}

impl<'a, T: DeserializeOwned, Shared: DeserializeOwned> Field<'a, Table<T, Shared>> {
    /// Reports the unknown keys. In a table that is not set or not usable, no key is set.
    pub fn open(&self, remedy: &str) -> (Field<'a, T>, Field<'a, Shared>) {
        let table = self.get("a table", remedy);
        for key in table.iter().flat_map(|table| table.unknown.keys()) {
            let known = [serde_introspect::<T>(), serde_introspect::<Shared>()].concat();
            let problem = match self.name() {
                "" => format!("unknown key {}", quote(key)),
                table => format!("unknown key {} in `{table}`", quote(key)),
            };
            let place = self.join(Step::Key(key.clone()));
            place.error(problem, remedy::for_unknown_key(key, &known));
        }
        let own = self.with(table.map(|table| Ok(&*table.own)));
        (own, self.with(table.map(|table| Ok(&*table.shared))))
    }

    pub fn section(&self) -> Field<'a, T> {
        let remedy = format!("write [{}], with its keys below", self.name());
        self.open(&remedy).0
    }
}

impl<'a, T: DeserializeOwned, Shared: DeserializeOwned> Field<'a, List<Table<T, Shared>>> {
    /// Validates each table of a `[[header]]` list, and keeps those that are usable.
    pub fn sections<U>(
        &self,
        header: &str,
        mut validate: impl FnMut(Field<'a, T>, Field<'a, Shared>) -> Option<U>,
    ) -> Vec<U> {
        let remedy = format!("write [[{header}]], with double brackets, above each one");
        if let Some(List::One(_)) = self.peek() {
            self.error(format!("`{}` is a list of sections", self.name()), &remedy);
        }
        self.each(|item| {
            let (own, shared) = item.open(&remedy);
            own.is_set().then(|| validate(own, shared))?
        })
    }
}

impl<'a, T> Field<'a, List<T>> {
    /// Validates each item, and keeps those that are usable.
    pub fn each<U>(&self, mut validate: impl FnMut(Field<'a, T>) -> Option<U>) -> Vec<U> {
        let item = |(index, item): (usize, &'a Given<T>)| Field {
            place: self.join(Step::Index(index)),
            value: Some(item.expected()),
        };
        match self.value {
            None => Vec::new(),
            Some(Err(found)) => Vec::from_iter(validate(self.with(Some(Err(found))))),
            Some(Ok(List::One(value))) => Vec::from_iter(validate(self.with(Some(Ok(value))))),
            Some(Ok(List::Many(items))) => {
                Vec::from_iter(items.iter().enumerate().map(item).filter_map(validate))
            }
        }
    }

    /// The number of items, if the key is set.
    pub fn count(&self) -> Option<usize> {
        match self.value? {
            Ok(List::Many(items)) => Some(items.len()),
            _ => Some(1),
        }
    }

    pub fn not_empty(self, remedy: &str) -> Self {
        if self.count() == Some(0) {
            self.error(format!("`{}` is empty", self.name()), remedy);
        }
        self
    }
}

impl<'a, T: DeserializeOwned> Field<'a, TextOr<T>> {
    /// The text, unless this is a table, and the table, in which no key is set unless it is one.
    pub fn split(&self) -> (Option<Field<'a, String>>, Field<'a, T>) {
        let text = match self.value {
            Some(Ok(TextOr::Table(table))) => return (None, self.with(Some(Ok(table))).section()),
            Some(Ok(TextOr::Text(text))) => Some(Ok(text)),
            _ => self.value.and_then(Result::err).map(Err),
        };
        (Some(self.with(text)), self.with(None))
    }
}

impl<'a, T> Field<'a, ListOrMap<T>> {
    /// The list, which is not set if this is a map, and the map's values. Each is named by its key.
    pub fn split(&self) -> (Field<'a, List<T>>, Vec<Field<'a, T>>) {
        let entry = |(key, value): (&String, &'a Given<T>)| Field {
            place: self.join(Step::Key(key.clone())),
            value: Some(value.expected()),
        };
        match self.value {
            Some(Ok(ListOrMap::Map(map))) => (self.with(None), map.iter().map(entry).collect()),
            Some(Ok(ListOrMap::List(list))) => (self.with(Some(Ok(list))), Vec::new()),
            other => (self.with(other.and_then(Result::err).map(Err)), Vec::new()),
        }
    }
}

impl Field<'_, bool> {
    pub fn or(&self, default: bool) -> bool {
        *(self.get("true or false", "write one of the two, without quotes")).unwrap_or(&default)
    }
}

impl Field<'_, Integer> {
    pub fn within<T: TryFrom<u64> + Ord + Display>(&self, range: RangeInclusive<T>) -> Option<T> {
        let (least, most) = (range.start(), range.end());
        let remedy = format!("write a number from {least} to {most}, without quotes");
        let number = match *self.get("a whole number", &remedy)? {
            Integer::Unsigned(number) => T::try_from(number).ok().filter(|it| range.contains(it)),
            Integer::Negative(_) => None,
        };
        self.check(number.ok_or_else(|| Invalid::new("the number is out of range", remedy)))
    }
}

impl Field<'_, Quantity> {
    pub fn size(&self, range: RangeInclusive<u64>) -> Option<u64> {
        let size = parse_size(&self.text("a size", "write one such as \"64MiB\"")?);
        self.check(size.and_then(|size| check_range(size, range, format_size)))
    }

    pub fn duration(&self, range: RangeInclusive<Duration>) -> Option<Duration> {
        let duration = parse_duration(&self.text("a duration", "write one such as \"30s\"")?);
        let show = humantime::format_duration;
        self.check(duration.and_then(|duration| check_range(duration, range, show)))
    }

    pub fn text(&self, expected: &str, remedy: &str) -> Option<String> {
        Some(match self.get(expected, remedy)? {
            Quantity::Text(text) => text.clone(),
            Quantity::Whole(Integer::Unsigned(number)) => number.to_string(),
            Quantity::Whole(Integer::Negative(number)) => number.to_string(),
            // This keeps the decimal point: 4.000 may mean 4000, so it must not pass as a size.
            Quantity::Fraction(number) => format!("{number:?}"),
        })
    }
}

fn check_range<T: Ord + Copy, Shown: Display>(
    value: T,
    range: RangeInclusive<T>,
    show: fn(T) -> Shown,
) -> Result<T, Invalid> {
    let (problem, side, limit) = match range.into_inner() {
        (least, _) if value < least => ("too small", "least", least),
        (_, most) if value > most => ("too large", "most", most),
        _ => return Ok(value),
    };
    let problem = format!("{} is {problem}", show(value));
    let remedy = format!("write at {side} \"{}\"", show(limit));
    Err(Invalid::new(problem, remedy))
}

impl<'a> Field<'a, String> {
    pub fn secret(&self) -> Option<&'a str> {
        Some(self.get("text", "put it in \"quotes\"")?)
    }

    /// Text that messages and logs may repeat.
    pub fn text(&self) -> Option<&'a str> {
        let text = self.secret()?;
        self.check(refuse_url_with_secret(text).map(|()| text))
    }

    /// Parses the text without the spaces around it.
    pub fn parse<T>(&self, parser: impl FnOnce(&'a str) -> Result<T, Invalid>) -> Option<T> {
        self.check(parser(self.text()?.trim()))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        self.parse(|text| {
            let word = text.to_lowercase().replace('_', "-");
            if let Some(&(_, choice)) = choices.iter().find(|(name, _)| *name == word) {
                return Ok(choice);
            }
            let names = choices.iter().map(|&(name, _)| name);
            let all = Vec::from_iter(names.clone().map(quote)).join(", ");
            let remedy = match near_miss(text, names) {
                Some(near) => format!("did you mean \"{near}\"?"),
                None => format!("write one of {all}"),
            };
            let problem = format!("{} is not one of its values", quote(text));
            Err(Invalid::new(problem, remedy))
        })
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.resolve(self.text()?)
    }

    /// Makes `text`, a part of this value, an absolute path.
    pub fn resolve(&self, text: &str) -> Option<PathBuf> {
        let path: PathBuf = self.validation.folder.join(text).components().collect();
        // An address without its scheme would be taken for a relative path, and logged.
        let is_address =
            !text.starts_with('/') && has_secret(text) && !path.parent().is_some_and(Path::is_dir);
        let (problem, remedy) = if text.is_empty() || text.contains('\0') || is_address {
            (
                "this is not a file name",
                "write a path such as \"/srv/name\"",
            )
        } else if text.starts_with("~/") {
            ("\"~\" is not expanded here", "write the folder out in full")
        } else {
            return Some(path);
        };
        self.check(Err(Invalid::new(problem, remedy)))
    }
}
