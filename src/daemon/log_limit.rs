//! Limits the rate of log lines that a peer or a client can cause, and counts those that it leaves out.
//!
//! Lines are limited by their *kind*, which is the place that logs them, and by their *subject*, such as
//! an export. So a flood hides neither lines of another kind, nor the same line about something else.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use tracing::field::{Field, Visit};
use tracing::{Event, Level};

/// So many lines at once, and then one for each interval.
#[derive(Clone, Copy)]
struct Rate {
    burst: u32,
    interval: Duration,
}

const OF_SUBJECT: Rate = Rate {
    burst: 50,
    interval: Duration::from_millis(500),
};
/// A peer can make subjects come and go. The burst covers as many exports as discovery adds, twice.
const OF_KIND: Rate = Rate {
    burst: 32_768,
    interval: Duration::from_millis(20),
};

/// How the subject of a module's lines is found.
#[derive(Clone, Copy)]
enum Subject {
    /// Only an administrator causes them.
    Unlimited,
    /// Each export, path, session, device and LUN has a task of its own.
    Task,
    /// One task speaks of many things, and does not repeat itself without cause.
    Text,
    /// A line of the C core names its subject before the first colon.
    Prefix,
    /// Strangers cause them, under any name.
    None,
}

/// The first match counts.
const SUBJECTS: [(&str, Subject); 11] = [
    ("iserd::daemon", Subject::Unlimited),
    ("iserd::cli", Subject::Unlimited),
    ("iserd::engine::core", Subject::Prefix),
    ("iserd::initiator::reconciler", Subject::Text),
    ("iserd::initiator::discovery", Subject::Text),
    ("iserd::initiator", Subject::Task),
    ("iserd::attach::supervisor", Subject::Task),
    ("iserd::attach", Subject::Text),
    ("iserd::nbd::export_sockets", Subject::Task),
    ("iserd::target::lun", Subject::Task),
    ("iserd::target::portal_state", Subject::Text),
];

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, _: &Field, value: &dyn fmt::Debug) {
        let _ = write!(self.0, "{value:?}");
    }
}

/// A line that may be left out.
pub struct Line {
    kind: u64,
    subject: Option<u64>,
    level: Level,
    text: String,
}

impl Line {
    /// `None` if such lines are not limited.
    pub fn of(event: &Event<'_>) -> Option<Self> {
        let (metadata, mut message) = (event.metadata(), Message(String::new()));
        let (module, level) = (metadata.target(), *metadata.level());
        let known = SUBJECTS.iter().find(|each| module.starts_with(each.0));
        if level > Level::INFO {
            return None;
        }
        event.record(&mut message);
        let (text, mut kind) = (message.0, digest(metadata.callsite()));
        let subject = match known.map_or(Subject::None, |each| each.1) {
            Subject::Unlimited => return None,
            Subject::Task => Some(tokio::task::try_id().map_or_else(|| digest(&text), digest)),
            Subject::Text => Some(digest(&text)),
            Subject::Prefix => {
                // All of the core's lines come through one place, so their first words tell the kind.
                let (prefix, rest) = text.split_once(": ").unwrap_or(("", &text));
                let words = rest.split(' ').filter(|it| !it.contains(char::is_numeric));
                kind = digest((kind, Vec::from_iter(words.take(4))));
                Some(digest(prefix))
            }
            Subject::None => None,
        };
        Some(Self {
            kind,
            subject,
            level,
            text,
        })
    }
}

/// Lines that were left out.
pub struct Omission {
    pub count: u64,
    pub level: Level,
    pub last: String,
}

struct Account {
    /// When the whole burst is available again.
    full_at: Instant,
    omission: Option<Omission>,
}

#[derive(Default)]
pub struct LogLimit {
    /// By kind and subject. The account of a whole kind has no subject.
    accounts: HashMap<(u64, Option<u64>), Account>,
    /// How many served targets there are. A session to each may begin or end at once.
    pub targets: u32,
}

impl LogLimit {
    /// Whether the line is to be written.
    pub fn admit(&mut self, line: Line, now: Instant) -> bool {
        let mut charges = match line.subject {
            Some(_) => vec![(line.subject, OF_SUBJECT), (None, OF_KIND)],
            None => vec![(None, OF_SUBJECT)],
        };
        if line.subject.is_none() && line.level == Level::INFO {
            charges[0].1.burst += 2 * self.targets;
        }
        for (subject, rate) in charges {
            let fresh = Account {
                full_at: now,
                omission: None,
            };
            let account = self.accounts.entry((line.kind, subject)).or_insert(fresh);
            let full_at = account.full_at.max(now) + rate.interval;
            if full_at > now + rate.burst * rate.interval {
                account.omission = Some(Omission {
                    count: account.omission.as_ref().map_or(0, |it| it.count) + 1,
                    level: line.level,
                    last: line.text,
                });
                return false;
            }
            account.full_at = full_at;
        }
        true
    }

    /// What has been left out since the last call. Call it often, since it also frees memory.
    pub fn take_omissions(&mut self, now: Instant) -> Vec<Omission> {
        let accounts = self.accounts.values_mut();
        let omissions = accounts.filter_map(|each| each.omission.take()).collect();
        self.accounts.retain(|_, account| account.full_at > now);
        omissions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(kind: u64, subject: Option<u64>) -> Line {
        Line {
            kind,
            subject,
            level: Level::WARN,
            text: "text".into(),
        }
    }

    #[test]
    fn a_flood_is_counted_and_hides_nothing_else() {
        let (mut limit, now) = (LogLimit::default(), Instant::now());
        for subject in [None, Some(0)] {
            let kind = subject.map_or(1, |_| 2);
            let written = (0..100_000).filter(|_| limit.admit(line(kind, subject), now));
            assert_eq!(written.count(), 50);
        }
        assert!((1..5000).all(|subject| limit.admit(line(2, Some(subject)), now)));
        assert!(limit.admit(line(3, None), now));
        let counts = limit.take_omissions(now).into_iter().map(|each| each.count);
        assert_eq!(Vec::from_iter(counts), [99_950; 2]);

        let later = now + OF_SUBJECT.interval;
        assert!(limit.admit(line(1, None), later) && !limit.admit(line(1, None), later));
        assert_eq!(
            limit.take_omissions(now + Duration::from_secs(999)).len(),
            1
        );
        assert!(limit.accounts.is_empty());
    }

    #[test]
    fn ever_new_subjects_are_limited_too() {
        let (mut limit, now) = (LogLimit::default(), Instant::now());
        let written = (0..40_000).filter(|subject| limit.admit(line(1, Some(*subject)), now));
        assert_eq!(written.count(), OF_KIND.burst as usize);
    }
}
