//! The types of the values in a [`spec`](super::spec).
//!
//! A wrong type or an unknown key does not fail to deserialize. It is kept for validation to report,
//! because serde would stop at the first mistake and quote the value, which may be a secret.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use toml::value::Datetime;

/// `None`: the key is not set.
pub type Key<T> = Option<Given<T>>;

/// A `T`, or else whatever was written in its place. The first variant that fits is taken.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Given<T> {
    /// It comes first because a date reaches serde as a table.
    Date(Datetime),
    Expected(T),
    Text(String),
    Number(Integer),
    Fraction(f64),
    Flag(bool),
    List(Vec<IgnoredAny>),
    Table {},
}

impl<T> Given<T> {
    /// The value, or what messages call the type that was found instead.
    pub(super) fn expected(&self) -> Result<&T, &'static str> {
        match self {
            Self::Expected(value) => Ok(value),
            Self::Date(_) => Err("a date or time"),
            Self::Text(_) => Err("text"),
            Self::Number(_) => Err("a number"),
            Self::Fraction(_) => Err("a fraction"),
            Self::Flag(_) => Err("true or false"),
            Self::List(_) => Err("a list"),
            Self::Table {} => Err("a table"),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Integer {
    Unsigned(u64),
    Negative(i64),
}

/// A size or a duration: text with a unit, or a number of bytes or seconds.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Quantity {
    Text(String),
    Whole(Integer),
    Fraction(f64),
}

/// A single value stands for a list of one.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum List<T> {
    Many(Vec<Given<T>>),
    One(T),
}

/// A list, or a table whose keys the user chooses.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum ListOrMap<T> {
    List(List<T>),
    Map(BTreeMap<String, Given<T>>),
}

/// A table, or only the text of its main key.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum TextOr<T> {
    Text(String),
    Table(Table<T>),
}

/// A table with the keys of `T`, and those of `Shared` if it has some in common with another section.
#[derive(Deserialize)]
pub struct Table<T, Shared = NoKeys> {
    #[serde(flatten)]
    pub own: Box<T>,
    #[serde(flatten)]
    pub shared: Box<Shared>,
    #[serde(flatten)]
    pub unknown: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
pub struct NoKeys {}
