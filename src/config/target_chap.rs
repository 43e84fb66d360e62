//! A target's `chap` and `discovery_chap`, which can hold old credentials beside the current ones.

use std::time::{Duration, SystemTime};

use toml::value::{Datetime, Offset};

use super::credentials::{self, credential};
use super::field::{Field, key};
use super::spec::{self, Given, Table};
use super::{Chap, Credential, Invalid};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetChap {
    pub current: Chap,
    /// Accepted too, while initiators change over.
    pub old: Option<Chap>,
    /// When `old` stops being accepted. `None`: when it leaves the config.
    pub until: Option<SystemTime>,
}

impl TargetChap {
    fn has_expired(&self) -> bool {
        self.until.is_some_and(|end| end <= SystemTime::now())
    }

    /// What a login may use now.
    pub fn accepted(&self) -> impl Iterator<Item = &Chap> {
        let old = self.old.iter().filter(|_| !self.has_expired());
        [&self.current].into_iter().chain(old)
    }

    /// The old credentials, once their time is over.
    pub fn expired(&self) -> Option<&Chap> {
        self.old.as_ref().filter(|_| self.has_expired())
    }

    /// Whether a login that has passed with `proved` would pass now.
    pub fn accepts(&self, proved: &Chap) -> bool {
        self.accepted()
            .any(|it| it.initiator == proved.initiator && it.algorithms == proved.algorithms)
    }

    pub fn is_current(&self, proved: &Chap) -> bool {
        self.current.initiator == proved.initiator
    }
}

pub(super) fn validate(table: Field<Table<spec::Chap, spec::WithOld>>) -> Option<TargetChap> {
    let (chap, more) = credentials::open(&table);
    let current = credentials::validate_keys(&chap);
    let old = key!(more.old)
        .open("write old = { secret_file = \"FILE\" }")
        .0;
    let until = until(&old);
    let current = current?;
    let old = old.is_set().then(|| old_chap(&old, &current)).flatten();
    Some(TargetChap {
        current,
        old,
        until,
    })
}

/// What `old` leaves out is as in `current`.
fn old_chap(old: &Field<spec::OldChap>, current: &Chap) -> Option<Chap> {
    let keys = [key!(old.user), key!(old.secret), key!(old.secret_file)];
    let initiator = credential(keys, Some(&current.initiator));
    let keys = [
        key!(old.target_user),
        key!(old.target_secret),
        key!(old.target_secret_file),
    ];
    let target = match keys.iter().any(Field::is_set) {
        true => Some(credential(keys, current.target.as_ref())?),
        false => current.target.clone(),
    };
    let (initiator, algorithms) = (initiator?, current.algorithms.clone());
    let is_same = |one: &Credential, other: &Option<Credential>| {
        (other.as_ref()).is_some_and(|other| credentials::share_a_secret(one, other))
    };
    if is_same(&initiator, &target)
        || is_same(&initiator, &current.target)
        || is_same(&current.initiator, &target)
    {
        old.error(
            "with `old`, one secret serves both directions, which lets a peer pass by repeating our answer",
            "give the target secrets that no initiator has, or had",
        );
    }
    if initiator == current.initiator {
        if target != current.target {
            old.error(
                "`old` differs only in the target's credentials, so iserd cannot tell which ones an initiator expects",
                "change the initiator's secret or user at the same time",
            );
        } else {
            let problem = "`old` has the current user and secret, so it has no effect";
            old.warn(problem, "give it the secret that is being replaced");
        }
        return None;
    }
    Some(Chap {
        initiator,
        target,
        algorithms,
    })
}

/// A TOML date, or the same in quotes.
fn until(old: &Field<spec::OldChap>) -> Option<SystemTime> {
    let field = key!(old.until);
    let end = match &old.peek()?.until {
        Some(Given::Date(date)) => field.check(parse_time(&date.to_string()))?,
        _ => field.parse(parse_time)?,
    };
    if end <= SystemTime::now() {
        let problem = "`until` has passed, so the old secret is refused";
        field.warn(problem, "remove `old`");
    }
    Some(end)
}

/// A date alone means its start. Without an offset, the time is in UTC.
fn parse_time(text: &str) -> Result<SystemTime, Invalid> {
    let parse = || {
        let written: Datetime = text.parse().ok()?;
        let time = written.time.map_or("00:00:00".into(), |it| it.to_string());
        let in_utc = humantime::parse_rfc3339(&format!("{}T{time}Z", written.date?)).ok()?;
        let Some(Offset::Custom { minutes }) = written.offset else {
            return Some(in_utc);
        };
        let offset = Duration::from_secs(60) * minutes.unsigned_abs().into();
        Some(if minutes < 0 {
            in_utc + offset
        } else {
            in_utc - offset
        })
    };
    // The text is not repeated, since it stands among secrets.
    parse().ok_or_else(|| {
        let remedy = "write one such as 2027-01-31 or 2027-01-31T18:00:00+01:00; a duration would start again at each restart";
        Invalid::new("this is not a date", remedy)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_with_their_offsets() {
        let noon = humantime::parse_rfc3339("2027-01-31T12:00:00Z").unwrap();
        for text in [
            "2027-01-31T12:00:00Z",
            "2027-01-31 12:00:00",
            "2027-01-31T13:30:00+01:30",
            "2027-01-31 07:00:00-05:00",
        ] {
            assert_eq!(parse_time(text).unwrap(), noon, "{text}");
        }
        let midnight = noon - Duration::from_secs(12 * 3600);
        assert_eq!(parse_time("2027-01-31").unwrap(), midnight);
        for text in ["", "24h", "12:00:00", "2027-02-30", "1969-01-01"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
