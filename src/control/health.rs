//! What is wrong with each part of the daemon, and since when. The fields of [`Health`] and [`Problem`], the
//! codes of causes and the labels of parts are public: see docs/operations.md and docs/metrics.md.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use tokio::time::Instant;

use crate::text::{count, escape};

/// In the order in which a part's problems are listed: those that explain others come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NoPath,
    Down,
    Starting,
    Fenced,
    ReservationConflict,
    StoreFull,
    WriteProtected,
    BadBlock,
    IoError,
    StuckLun,
    SickPath,
    Stalled,
    LimitReached,
    /// From the daemon of a later release.
    #[serde(other)]
    Unknown,
}

impl Cause {
    pub fn words(self) -> &'static str {
        match self {
            Self::NoPath => "no path",
            Self::Down => "down",
            Self::Starting => "starting",
            Self::Fenced => "fenced",
            Self::ReservationConflict => "reservation conflict",
            Self::StoreFull => "store full",
            Self::WriteProtected => "write-protected",
            Self::BadBlock => "bad block",
            Self::IoError => "I/O error",
            Self::StuckLun => "stuck LUN",
            Self::SickPath => "sick path",
            Self::Stalled => "stalled",
            Self::LimitReached => "limit reached",
            Self::Unknown => "problem",
        }
    }
}

/// Its code.
impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Seconds of Unix time. It is written as the log's times are: RFC 3339, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Time {
    fn of(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_secs()))
    }

    /// Times are kept on the monotonic clock, so they stay right if the host's clock is set meanwhile.
    pub fn ago(age: Duration) -> Self {
        Self::of(SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH))
    }

    pub fn now() -> Self {
        Self::ago(Duration::ZERO)
    }

    /// How long before `now` it is, in the two largest units.
    pub fn before(self, now: Self) -> String {
        match now.0.saturating_sub(self.0) {
            seconds @ ..60 => format!("{seconds} s"),
            seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
            seconds @ ..86400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
            seconds => format!("{} d {} h", seconds / 86400, seconds / 3600 % 24),
        }
    }
}

impl From<Instant> for Time {
    fn from(instant: Instant) -> Self {
        Self::ago(instant.elapsed())
    }
}

impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.0)).fmt(formatter)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time = humantime::parse_rfc3339(&String::deserialize(deserializer)?);
        time.map(Self::of).map_err(de::Error::custom)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub cause: Cause,
    /// What happens, and the next step if there is one.
    pub message: String,
    pub since: Time,
    /// `None` while it lasts.
    pub until: Option<Time>,
}

impl Problem {
    pub fn lasts(&self) -> bool {
        self.until.is_none()
    }

    pub fn times(&self, now: Time) -> String {
        let since = self.since;
        match self.until {
            None => format!("since {since}, for {}", since.before(now)),
            Some(until) if until == since => format!("at {until}, {} ago", until.before(now)),
            Some(until) => format!("from {since} until {until}, {} ago", until.before(now)),
        }
    }
}

/// Every part has these fields. An earlier release's daemon sends neither.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    /// None of the part's own problems lasts.
    pub healthy: Option<bool>,
    /// The latest of each cause. Those that last come first.
    #[serde(default)]
    pub problems: Vec<Problem>,
}

impl Health {
    pub fn new(problems: impl IntoIterator<Item = Problem>) -> Self {
        let mut problems = Vec::from_iter(problems);
        problems.sort_by_key(|problem| (!problem.lasts(), problem.cause));
        Self {
            healthy: Some(!problems.iter().any(Problem::lasts)),
            problems,
        }
    }

    /// The first cause that lasts.
    pub fn cause(&self) -> Option<Cause> {
        let lasting = self.problems.iter().find(|problem| problem.lasts());
        lasting.map(|problem| problem.cause)
    }
}

/// Names a part, for a list that has the problems of all parts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Daemon,
    Export {
        export: String,
    },
    Path {
        export: String,
        url: String,
        source: Option<String>,
    },
    Device {
        export: String,
    },
    Socket {
        export: String,
    },
    Discovery {
        url: String,
    },
    DiscoveredTarget {
        url: String,
    },
    Target {
        target: String,
    },
    Portal {
        target: String,
        url: String,
    },
    Lun {
        target: String,
        lun: String,
    },
}

impl Part {
    /// For the metrics. Their values come from the config or from discovery, so their number is bounded.
    pub fn labels(&self) -> Vec<(&'static str, &str)> {
        let (part, names) = match self {
            Self::Daemon => ("daemon", vec![]),
            Self::Export { export } => ("export", vec![("export", export)]),
            Self::Path {
                export,
                url,
                source,
            } => {
                let mut names = vec![("export", export), ("url", url)];
                names.extend(source.iter().map(|source| ("source", source)));
                ("path", names)
            }
            Self::Device { export } => ("device", vec![("export", export)]),
            Self::Socket { export } => ("socket", vec![("export", export)]),
            Self::Discovery { url } => ("discovery", vec![("url", url)]),
            Self::DiscoveredTarget { url } => ("discovered_target", vec![("url", url)]),
            Self::Target { target } => ("target", vec![("target", target)]),
            Self::Portal { target, url } => ("portal", vec![("target", target), ("url", url)]),
            Self::Lun { target, lun } => ("lun", vec![("target", target), ("lun", lun)]),
        };
        let names = names.into_iter().map(|(label, name)| (label, &**name));
        [("part", part)].into_iter().chain(names).collect()
    }
}

pub fn with_source(url: &str, source: &Option<String>) -> String {
    match source {
        Some(source) => format!("{url} from {source}"),
        None => url.into(),
    }
}

/// Not escaped.
impl fmt::Display for Part {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Daemon => write!(out, "daemon"),
            Self::Export { export } => write!(out, "export {export}"),
            Self::Path {
                export,
                url,
                source,
            } => write!(out, "export {export}, path {}", with_source(url, source)),
            Self::Device { export } => write!(out, "device of export {export}"),
            Self::Socket { export } => write!(out, "socket of export {export}"),
            Self::Discovery { url } => write!(out, "discovery at {url}"),
            Self::DiscoveredTarget { url } => write!(out, "discovered target {url}"),
            Self::Target { target } => write!(out, "target {target}"),
            Self::Portal { url, .. } => write!(out, "portal {url}"),
            Self::Lun { target, lun } => write!(out, "{target} LUN {lun}"),
        }
    }
}

/// One line, safe to print, that names the first of these parts and counts the others.
pub fn summary(faults: &[(Part, String)]) -> Option<String> {
    let ((part, fault), others) = faults.split_first()?;
    let others = match others.len() {
        0 => String::new(),
        more => format!(" (and {})", count(more, "other part")),
    };
    Some(escape(&format!("{part}: {fault}{others}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_absolute_and_say_how_long_ago() {
        let times = |until: Option<u64>, now| {
            let problem = Problem {
                cause: Cause::StoreFull,
                message: String::new(),
                since: Time(60),
                until: until.map(Time),
            };
            let json = serde_json::to_string(&problem).unwrap();
            assert!(json.contains(r#""cause":"store_full""#), "{json}");
            assert!(json.contains(r#""since":"1970-01-01T00:01:00Z""#), "{json}");
            assert_eq!(serde_json::from_str::<Problem>(&json).unwrap(), problem);
            problem.times(Time(now)).replace("1970-01-01T", "")
        };
        assert_eq!(times(None, 0), "since 00:01:00Z, for 0 s");
        assert_eq!(times(None, 185), "since 00:01:00Z, for 2 min 5 s");
        assert_eq!(times(Some(60), 3720), "at 00:01:00Z, 1 h 1 min ago");
        assert_eq!(
            times(Some(70), 180_070),
            "from 00:01:00Z until 00:01:10Z, 2 d 2 h ago"
        );
    }

    #[test]
    fn a_summary_is_one_line_whatever_the_names() {
        let export = "a\nREADY=1".into();
        let faults = [Part::Export { export }, Part::Daemon].map(|part| (part, "down".into()));
        assert_eq!(
            summary(&faults).unwrap(),
            r"export a\nREADY=1: down (and 1 other part)"
        );
    }
}
