//! From the records of outages and failed I/O to an administrator's words, with the next step.

use std::io;
use std::time::Duration;

use crate::control::health::{Cause, Problem, Time};
use crate::control::status::State;
use crate::control::traffic::Io;
use crate::engine::disk::{LunCause, LunProblem};
use crate::engine::{self, Ending, ExportCause, ExportProblem, PathProblem, Sickness, VolumeStats};
use crate::initiator::{ExportState, View};
use crate::problem::{Outage, REACTOR_TIMEOUT, reached_limits};
use crate::text::count;

/// The problem of a part that is down, or that was down for some cause.
pub fn of_outage(outage: &Outage, state: State, error: Option<&str>) -> Option<Problem> {
    if state.is_good() {
        return Some(Problem {
            cause: Cause::Down,
            message: outage.error.clone()?,
            since: outage.since.into(),
            until: Some(outage.until.map_or_else(Time::now, Time::from)),
        });
    }
    Some(Problem {
        cause: error.map_or(Cause::Starting, |_| Cause::Down),
        message: error.unwrap_or("it has not come up yet").into(),
        // The part's task may be about to record it.
        since: (outage.until).map_or_else(|| outage.since.into(), |_| Time::now()),
        until: None,
    })
}

pub fn of_limits() -> Vec<Problem> {
    let problem = |refusals: Outage| Problem {
        cause: Cause::LimitReached,
        message: refusals.error.unwrap_or_default(),
        since: refusals.since.into(),
        until: refusals.until.map(Time::from),
    };
    reached_limits().into_iter().map(problem).collect()
}

/// Nobody keeps when a reactor stopped, so this begins with the query.
pub fn of_silent_reactor() -> Problem {
    Problem {
        cause: Cause::Stalled,
        message: format!(
            "its reactor has not answered for {} s or more, so no I/O moves; check this host's load and disks",
            REACTOR_TIMEOUT.as_secs()
        ),
        since: Time::ago(REACTOR_TIMEOUT),
        until: None,
    }
}

/// The times are on the reactors' clock.
fn recorded(cause: Cause, message: String, times: [Duration; 2], lasts: bool) -> Problem {
    let [since, last] = times.map(|time| Time::ago(engine::time_since(time)));
    Problem {
        cause,
        message,
        since,
        until: (!lasts).then_some(last),
    }
}

fn requests(number: u64) -> String {
    count(usize::try_from(number).unwrap_or(usize::MAX), "request")
}

fn with_ending(text: &str, ending: Option<Ending>) -> String {
    ending.map_or(text.into(), |ending| format!("{text} (last try: {ending})"))
}

/// The next step is left out once a problem is over.
fn with_remedy(text: String, remedy: &str, lasts: bool) -> String {
    if lasts {
        format!("{text}; {remedy}")
    } else {
        text
    }
}

fn of_lost_paths(view: &View) -> Option<Problem> {
    let state = view.state();
    let up = State::up_if(state == ExportState::Up);
    let mut problem = of_outage(&view.outage, up, view.outage.error.as_deref())?;
    if state == ExportState::Starting && problem.cause == Cause::Starting {
        return Some(problem);
    }
    problem.cause = Cause::NoPath;
    problem.message = match state {
        ExportState::Up => "no path led to its disk",
        ExportState::Starting => "clients are refused until a path leads to its disk",
        ExportState::Holding => "I/O waits until a path returns, or `hold` runs out",
        ExportState::Failed if view.swapped => {
            "I/O fails, since another disk has taken the place of its own; restore that LUN, or unmount and restart iserd"
        }
        ExportState::Failed => "I/O fails until a path returns, since `hold` has run out",
    }
    .into();
    Some(problem)
}

fn of_fence(view: &View) -> Option<Problem> {
    let fenced = view.registration.as_ref()?.fenced.as_ref()?;
    Some(Problem {
        cause: Cause::Fenced,
        message: format!(
            "writes fail, since {}; stop what uses the export, and then unfence this host or run `iserd reservation register`",
            fenced.reason
        ),
        since: fenced.since,
        until: None,
    })
}

/// `awaits` is the state of the oldest request.
fn stall(awaits: &str) -> (Cause, &'static str, &'static str) {
    const CHECK_TARGET: &str = "check the LUN's store on the target, and the target's load";
    match awaits {
        "target" => (Cause::StuckLun, "the target's answer", CHECK_TARGET),
        "retry" => (Cause::StuckLun, "the LUN to accept it", CHECK_TARGET),
        "path" => (Cause::Stalled, "a usable path", "check the paths"),
        "fence" => (
            Cause::Stalled,
            "a lost session to be fenced",
            "restore the lost path, or wait until `quarantine` ends",
        ),
        "replay" | "journal" => (Cause::Stalled, "a replay or its flush", CHECK_TARGET),
        _ => (Cause::Stalled, "earlier requests", CHECK_TARGET),
    }
}

fn of_requests(record: ExportProblem) -> Problem {
    let (cause, reason, remedy) = match record.cause {
        ExportCause::Stalled(awaits) => stall(awaits),
        ExportCause::MediumError => (
            Cause::BadBlock,
            "the target cannot read or write a block",
            "check the target's disk and its free space, and restore lost data from a backup",
        ),
        ExportCause::StoreError => (
            Cause::IoError,
            "the target cannot use its store",
            "look on the target for a bad block, or a full or failed store",
        ),
        ExportCause::NoSpace => (
            Cause::StoreFull,
            "the target has no space left",
            "free or add space on the target",
        ),
        ExportCause::WriteProtected => (
            Cause::WriteProtected,
            "the target refuses writes",
            "make the LUN writable on the target, or set `read_only`",
        ),
        ExportCause::Reserved => (
            Cause::ReservationConflict,
            "another host's reservation shuts this host out",
            "find out why that host holds it before you release it there",
        ),
        ExportCause::Refused => (
            Cause::IoError,
            "the LUN refuses a command",
            "read the target's log",
        ),
        ExportCause::GaveUp => (
            Cause::IoError,
            "every try on every path failed",
            "check the paths, and read the target's log",
        ),
        ExportCause::LostWrite => (
            Cause::IoError,
            "the target has lost a write from its cache",
            "repair the target's store, and check the file system",
        ),
    };
    let last = match record.kind {
        engine::IO_FLUSH => "a flush".into(),
        kind @ (engine::IO_READ | engine::IO_WRITE) => {
            format!("a {} at byte {}", Io::KINDS[kind as usize], record.offset)
        }
        _ => format!("a request at byte {}", record.offset),
    };
    let text = match (record.cause, record.count) {
        (ExportCause::Stalled(_), _) => {
            let verb = if record.ongoing { "waits" } else { "waited" };
            with_ending(&format!("{last} {verb} for {reason}"), record.ending)
        }
        (ExportCause::LostWrite, _) => with_ending(reason, record.ending),
        (_, number) => {
            let failed = match number {
                1 => format!("{last} failed"),
                _ => format!("{} failed, the last {last}", requests(number)),
            };
            // Other answers only repeat the reason.
            let says_more = matches!(cause, Cause::IoError | Cause::BadBlock);
            let ending = record.ending.filter(|_| says_more);
            with_ending(&format!("{reason}, so {failed}"), ending)
        }
    };
    let message = with_remedy(text, remedy, record.ongoing);
    let times = [record.since, record.last].map(Duration::from_nanos);
    recorded(cause, message, times, record.ongoing)
}

/// `stats` is `None` if the export's reactor does not answer.
pub fn of_export(view: &View, stats: Option<&VolumeStats>) -> Vec<Problem> {
    let lost = of_lost_paths(view);
    let mut problems = Vec::from_iter(stats.is_none().then(of_silent_reactor));
    for record in stats.into_iter().flat_map(VolumeStats::problems) {
        let problem = of_requests(record);
        let explains = |lost: &Problem| match (lost.until, problem.until) {
            (None, _) => true,
            (Some(until), ended) => ended.is_some() && problem.since <= until,
        };
        if record.cause != ExportCause::Stalled("path") || !lost.as_ref().is_some_and(explains) {
            problems.push(problem);
        }
    }
    problems.extend(lost);
    problems.extend(of_fence(view));
    problems
}

pub fn of_sick_path(record: PathProblem) -> Problem {
    const CHECK_PORT: &str = "check the target's port and its controller";
    const CHECK_NETWORK: &str = "check the network, and the target's port";
    let (lasting, past, remedy) = match record.sickness {
        Sickness::Errors => ("its commands fail", "its commands failed", CHECK_PORT),
        Sickness::Busy => ("it answers as busy", "it answered as busy", CHECK_PORT),
        Sickness::Mute => (
            "its commands get no answer",
            "its commands got no answer",
            CHECK_NETWORK,
        ),
        Sickness::Slow => ("it is far too slow", "it was far too slow", CHECK_NETWORK),
        Sickness::Flapping => (
            "its connection keeps ending",
            "its connection kept ending",
            CHECK_NETWORK,
        ),
    };
    let ending = record
        .ending
        .filter(|_| record.sickness == Sickness::Errors);
    let mut text = with_ending(if record.ongoing { lasting } else { past }, ending);
    if record.relapses > 0 {
        text += &format!(", after {}", count(record.relapses as usize, "relapse"));
    }
    let message = with_remedy(text, remedy, record.ongoing);
    let times = [record.since, record.last].map(Duration::from_nanos);
    recorded(Cause::SickPath, message, times, record.ongoing)
}

pub fn of_store(record: LunProblem, is_in_ceph: bool) -> Problem {
    let check_store = match is_in_ceph {
        true => "check the network, and `ceph status`",
        false => "check the disk under it, and the kernel's log",
    };
    let (cause, reason, remedy) = match record.cause {
        LunCause::Stuck => (Cause::StuckLun, "", check_store),
        LunCause::Full => (
            Cause::StoreFull,
            "has no space left",
            "free or add space under it",
        ),
        LunCause::WriteProtected => (
            Cause::WriteProtected,
            "refuses writes",
            "make it writable, or set `read_only`",
        ),
        LunCause::ReadError => (Cause::BadBlock, "cannot read a block", check_store),
        LunCause::WriteError => (Cause::IoError, "cannot write", check_store),
    };
    let (requests, offset) = (requests(record.count), record.offset);
    let text = match record.cause {
        LunCause::Stuck if record.ongoing => format!("its store has not answered {requests}"),
        LunCause::Stuck => format!("its store held up {requests}"),
        _ => {
            let error = io::Error::from_raw_os_error(record.errno);
            let last = if record.count == 1 { "" } else { ", the last" };
            format!("its store {reason}, so {requests} failed{last} at byte {offset}: {error}")
        }
    };
    let message = with_remedy(text, remedy, record.ongoing);
    recorded(cause, message, [record.since, record.last], record.ongoing)
}
