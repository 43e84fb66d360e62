//! From two readings of the counters to the lines that `iserd top` shows.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use crossterm::style::Attribute;
use tokio::time::Instant;
use unicode_width::UnicodeWidthStr;

use crate::cli::table::fit;
use crate::control::health::{Cause, Time, with_source};
use crate::control::status::State;
use crate::control::traffic::{Counters, Io, Traffic};
use crate::text::escape;

/// Each figure's heading and width. At 80 columns they leave 28 for the name.
const COLUMNS: [(&str, usize); 8] = [
    ("R/s", 5),
    ("W/s", 5),
    ("RB/s", 6),
    ("WB/s", 6),
    ("AVG", 5),
    ("P99", 5),
    ("QUEUE", 5),
    ("ERR", 4),
];
const NARROWEST_NAME: usize = 12;
/// More would push the tables off the screen.
const MOST_PROBLEMS: usize = 4;

pub const PLAIN: Attribute = Attribute::Reset;
pub const HEADING: Attribute = Attribute::Reverse;
pub const ALARM: Attribute = Attribute::Bold;

pub struct Sample {
    pub traffic: Traffic,
    pub at: Instant,
}

#[derive(Clone, Copy, Default)]
pub enum SortOrder {
    #[default]
    Name,
    Iops,
    Bandwidth,
    Latency,
}

impl SortOrder {
    pub fn next(self) -> Self {
        match self {
            Self::Name => Self::Iops,
            Self::Iops => Self::Bandwidth,
            Self::Bandwidth => Self::Latency,
            Self::Latency => Self::Name,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Name => "name",
            Self::Iops => "IOPS",
            Self::Bandwidth => "bandwidth",
            Self::Latency => "latency",
        }
    }
}

/// Three digits at most, in the first unit that allows it. The first unit takes whole numbers.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(unit > 0 && value < 9.95);
    format!("{value:.decimals$}{}", units[unit])
}

fn amount(value: f64) -> String {
    scaled(value, 1000.0, &["", "k", "M", "G"])
}

fn bytes(value: f64) -> String {
    scaled(value, 1024.0, &["", "Ki", "Mi", "Gi", "Ti"])
}

fn microseconds(value: f64) -> String {
    scaled(value, 1000.0, &["us", "ms", "s"])
}

/// In microseconds. Within its bucket, latencies are taken to be spread evenly.
fn percentile(counters: &Counters, share: f64) -> f64 {
    let mut left = counters.operations as f64 * share;
    let (mut low, mut high) = (0.0, 1.0);
    for count in counters.latency.map(|count| count as f64) {
        if count >= left {
            return low + (high - low) * left / count;
        }
        (left, low, high) = (left - count, high, high * 2.0);
    }
    low
}

struct Row {
    name: String,
    fault: Option<String>,
    /// In the interval. `all` has the other kinds of operation too.
    read: Counters,
    write: Counters,
    all: Counters,
    in_flight: u64,
    /// Since the daemon's start, so that a single error stays visible.
    errors: u64,
}

impl Row {
    fn new(name: String, fault: Option<String>, before: &Io, now: &Io) -> Self {
        let change = |kind: usize| now.kinds[kind].zip(&before.kinds[kind], u64::saturating_sub);
        let add = |sum: Counters, kind| sum.zip(&change(kind), u64::saturating_add);
        Self {
            name: escape(&name),
            fault,
            read: change(0),
            write: change(1),
            all: (0..Io::KINDS.len()).fold(Counters::default(), add),
            in_flight: now.in_flight,
            errors: now.kinds.iter().map(|kind| kind.errors).sum(),
        }
    }

    fn weight(&self, order: SortOrder) -> u64 {
        match order {
            SortOrder::Name => 0,
            SortOrder::Iops => self.all.operations,
            SortOrder::Bandwidth => self.read.bytes + self.write.bytes,
            SortOrder::Latency => self.all.nanoseconds / self.all.operations.max(1),
        }
    }

    fn figures(&self, interval: Duration) -> [String; COLUMNS.len()] {
        let rate = |count: u64| count as f64 / interval.as_secs_f64().max(f64::EPSILON);
        let latency = |value: f64| match self.all.operations {
            0 => "-".into(),
            _ => microseconds(value),
        };
        [
            amount(rate(self.read.operations)),
            amount(rate(self.write.operations)),
            bytes(rate(self.read.bytes)),
            bytes(rate(self.write.bytes)),
            latency(self.weight(SortOrder::Latency) as f64 / 1000.0),
            latency(percentile(&self.all, 0.99)),
            amount(self.in_flight as f64),
            amount(self.errors as f64),
        ]
    }

    fn suffix(&self) -> String {
        (self.fault.as_ref()).map_or(String::new(), |fault| format!(" ({fault})"))
    }
}

fn line(name: String, figures: [impl AsRef<str>; COLUMNS.len()]) -> String {
    let cells = figures.iter().zip(COLUMNS);
    cells.fold(name, |line, (figure, (_, width))| {
        format!("{line} {:>width$}", figure.as_ref())
    })
}

fn figures_width() -> usize {
    COLUMNS.iter().map(|(_, width)| width + 1).sum()
}

/// What is wrong with a part, in a word or two.
fn fault(state: State, cause: Option<Cause>) -> Option<String> {
    match (state.is_good(), cause) {
        (false, _) => Some(state.to_string()),
        // The row has no room for both words.
        (_, Some(Cause::ReservationConflict)) => Some("reserved".into()),
        (_, cause) => cause.map(|cause| cause.words().into()),
    }
}

/// The problems that last, and after them those that ended last. The time comes first, since a long line
/// loses its end.
fn problem_lines(traffic: &Traffic, now: Time) -> Vec<(Attribute, String)> {
    let mut problems = Vec::from_iter(&traffic.problems);
    problems.sort_by_key(|(_, problem)| problem.until.map(Reverse));
    let mut lines = Vec::new();
    for (part, problem) in problems.iter().take(MOST_PROBLEMS) {
        let (style, when) = match problem.until {
            None => (ALARM, format!("for {}", problem.since.before(now))),
            Some(until) => (PLAIN, format!("ended {} ago", until.before(now))),
        };
        let line = format!("{}, {when}: {part}", problem.cause.words());
        lines.push((style, escape(&line)));
    }
    if let more @ 1.. = problems.len() - lines.len() {
        lines.push((PLAIN, format!("and {more} more; see `iserd status`")));
    }
    lines
}

/// The name, fault and counters for each row of one table.
type RowInputs<'a> = Vec<(String, Option<String>, &'a Io)>;

fn row_inputs(traffic: &Traffic) -> [(&'static str, RowInputs<'_>); 4] {
    let exports = traffic
        .exports
        .iter()
        .map(|each| (each.name.clone(), fault(each.state, each.cause), &each.io));
    let paths = traffic.paths.iter().map(|each| {
        let url = format!("{}/{}", each.portal, each.target);
        let state = if each.is_disabled {
            State::Disabled
        } else {
            each.state
        };
        (
            with_source(&url, &each.source),
            fault(state, each.cause),
            &each.io,
        )
    });
    let luns = traffic.targets.iter().flat_map(|target| {
        let luns = target.luns.iter();
        luns.map(|lun| {
            let name = format!("{}/{}", target.name, lun.id);
            (name, fault(lun.state, lun.cause), &lun.io)
        })
    });
    let initiators = traffic.targets.iter().flat_map(|target| {
        let present = target.initiators.iter().filter(|each| each.sessions > 0);
        present.map(|each| match traffic.targets.len() {
            1 => (each.name.clone(), None, &each.io),
            _ => (format!("{} on {}", each.name, target.name), None, &each.io),
        })
    });
    [
        ("EXPORT", exports.collect()),
        ("PATH", paths.collect()),
        ("SERVED LUN", luns.collect()),
        ("INITIATOR", initiators.collect()),
    ]
}

pub struct Screen {
    problems: Vec<(Attribute, String)>,
    tables: Vec<(&'static str, Vec<Row>)>,
    interval: Duration,
}

impl Screen {
    pub fn new(before: &Sample, now: &Sample) -> Self {
        let mut tables = Vec::new();
        let (listed, earlier) = (row_inputs(&now.traffic), row_inputs(&before.traffic));
        for ((title, listed), (_, earlier)) in listed.into_iter().zip(earlier) {
            let earlier = BTreeMap::from_iter(earlier.into_iter().map(|(name, _, io)| (name, io)));
            let row = |(name, fault, io)| {
                let before = earlier.get(&name).copied().unwrap_or(io);
                Row::new(name, fault, before, io)
            };
            if !listed.is_empty() {
                tables.push((title, listed.into_iter().map(row).collect()));
            }
        }
        Self {
            problems: problem_lines(&now.traffic, Time::now()),
            tables,
            interval: now.at - before.at,
        }
    }

    /// The width at which no name is cut short.
    pub fn full_width(&self) -> usize {
        let rows = self.tables.iter().flat_map(|(_, rows)| rows);
        let names = rows.map(|row| row.name.width() + row.suffix().len());
        names.max().unwrap_or(0) + figures_width()
    }

    pub fn lines(&self, width: usize, order: SortOrder) -> Vec<(Attribute, String)> {
        let room = width.saturating_sub(figures_width()).max(NARROWEST_NAME);
        let mut lines = Vec::new();
        if !self.problems.is_empty() {
            lines.push((HEADING, fit("PROBLEM", room + figures_width())));
            lines.extend_from_slice(&self.problems);
        }
        for (title, rows) in &self.tables {
            if !lines.is_empty() {
                lines.push((PLAIN, String::new()));
            }
            let headings = COLUMNS.map(|(heading, _)| heading);
            lines.push((HEADING, line(fit(title, room), headings)));
            let mut rows = Vec::from_iter(rows);
            rows.sort_by_key(|row| Reverse(row.weight(order)));
            for row in rows {
                let is_alarming =
                    (row.fault.as_ref()).is_some_and(|it| *it != State::Disabled.to_string());
                let style = if is_alarming { ALARM } else { PLAIN };
                let (suffix, figures) = (row.suffix(), row.figures(self.interval));
                let name = fit(&row.name, room.saturating_sub(suffix.len()));
                let name = fit(&format!("{}{suffix}", name.trim_end()), room);
                lines.push((style, line(name, figures)));
            }
        }
        if lines.is_empty() {
            let text = "The daemon has no exports and serves no LUNs.";
            lines.push((PLAIN, text.into()));
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_to_their_columns() {
        assert_eq!(
            [0.0, 999.4, 999.5, 9960.0, 1.25e6].map(amount),
            ["0", "999", "1.0k", "10k", "1.2M"]
        );
        assert_eq!([512.0, 1020.0, 5.5e9].map(bytes), ["512", "1.0Ki", "5.1Gi"]);
        assert_eq!(
            [7.4, 1500.0, 1.2e8].map(microseconds),
            ["7us", "1.5ms", "120s"]
        );
    }

    #[test]
    fn rates_are_those_of_the_interval() {
        let (mut before, mut now) = (Io::default(), Io::default());
        before.kinds[0].operations = 1000;
        now.in_flight = 7;
        now.kinds[0] = Counters {
            operations: 1200,
            bytes: 200 * 4096,
            nanoseconds: 200 * 100_000,
            errors: 1,
            ..Default::default()
        };
        // 196 took 64 to 128 µs, and 4 took 1 to 2 ms.
        (now.kinds[0].latency[7], now.kinds[0].latency[11]) = (196, 4);
        let row = Row::new("data".into(), None, &before, &now);
        assert_eq!(
            row.figures(Duration::from_secs(2)),
            ["100", "0", "400Ki", "0", "100us", "1.5ms", "7", "1"]
        );
    }
}
