//! What a volume has recorded of failed and stalled requests, and of sick paths.
//!
//! Times are nanoseconds on the reactor's clock, which is `CLOCK_MONOTONIC` outside the simulation.

use std::fmt;

use super::{REQUEST_STATES, RouteIndex, RouteInvalidations, VolumeStats, sys};
use crate::proto::scsi::Outcome;

/// How a command that did not succeed has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Answered(Outcome),
    TransportFailure,
    Timeout,
    ConnectionLost,
}

impl Ending {
    fn of(answer: &sys::iserd_answer) -> Option<Self> {
        let result = &answer.result;
        Some(match answer.ending.into() {
            sys::ISERD_ENDED_ANSWERED => Self::Answered(Outcome {
                status: result.status,
                sense_key: result.sense_key,
                asc: result.asc,
                ascq: result.ascq,
                deferred: result.deferred != 0,
            }),
            sys::ISERD_ENDED_IN_TRANSPORT => Self::TransportFailure,
            sys::ISERD_ENDED_TIMED_OUT => Self::Timeout,
            sys::ISERD_ENDED_WITH_LINK => Self::ConnectionLost,
            _ => return None,
        })
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Answered(outcome) => return outcome.fmt(formatter),
            Self::TransportFailure => "the transport reported a failure",
            Self::Timeout => "the command timed out",
            Self::ConnectionLost => "the connection ended",
        })
    }
}

/// Why an export's requests fail or stall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportCause {
    MediumError,
    /// The target cannot reach its store, or has failed inside. LIO reports bad blocks so too.
    StoreError,
    NoSpace,
    WriteProtected,
    Reserved,
    /// The LUN does not accept the command, or its answer makes no sense.
    Refused,
    /// No path has served the request, in all its tries.
    GaveUp,
    /// The target has lost a write that it had acknowledged.
    LostWrite,
    /// With the name of the oldest request's state, from [`REQUEST_STATES`].
    Stalled(&'static str),
}

/// The latest episode of one cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExportProblem {
    pub cause: ExportCause,
    pub since: u64,
    pub last: u64,
    pub ongoing: bool,
    /// How many requests have failed.
    pub count: u64,
    /// Of the last request, as an index like [`super::IO_READ`].
    pub kind: u32,
    /// In bytes. It means nothing for a flush.
    pub offset: u64,
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sickness {
    Errors,
    Busy,
    /// Its commands time out, or get no answer.
    Mute,
    Slow,
    Flapping,
}

impl Sickness {
    fn of(sickness: sys::iserd_sickness) -> Option<Self> {
        Some(match sickness {
            sys::ISERD_SICK_ERRORS => Self::Errors,
            sys::ISERD_SICK_BUSY => Self::Busy,
            sys::ISERD_SICK_MUTE => Self::Mute,
            sys::ISERD_SICK_SLOW => Self::Slow,
            sys::ISERD_SICK_FLAPPING => Self::Flapping,
            _ => return None,
        })
    }
}

impl RouteInvalidations {
    /// `None` while the path is well.
    pub fn sickness(&self, route: RouteIndex) -> Option<Sickness> {
        Sickness::of(route.of(&self.sickness))
    }
}

/// A path's latest sickness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathProblem {
    pub sickness: Sickness,
    pub since: u64,
    /// The latest fault, or else the recovery.
    pub last: u64,
    pub ongoing: bool,
    pub relapses: u32,
    pub ending: Option<Ending>,
}

impl sys::iserd_export_problem {
    /// One episode of two queues' own, if both go on. Otherwise the one that goes on, or else the later.
    fn including(self, other: Self) -> Self {
        let rank = |record: &Self| (record.ongoing, record.count > 0, record.last);
        let latest = std::cmp::max_by_key(self, other, rank);
        match self.ongoing & other.ongoing {
            0 => latest,
            _ => Self {
                since: self.since.min(other.since),
                count: self.count + other.count,
                ..latest
            },
        }
    }
}

impl VolumeStats {
    /// With those of another queue. A path has the same route on each.
    pub(super) fn including(mut self, other: &Self) -> Self {
        self.io = self.io.including(&other.io);
        self.clients += other.clients;
        self.held += other.held;
        self.buffer_waits += other.buffer_waits;
        self.unflushed_writes += other.unflushed_writes;
        self.replayed_writes += other.replayed_writes;
        for (sum, more) in self.states.iter_mut().zip(other.states) {
            *sum += more;
        }
        for (own, other) in self.problems.iter_mut().zip(other.problems) {
            *own = own.including(other);
        }
        for (own, other) in self.routes.iter_mut().zip(other.routes) {
            *own = std::cmp::max_by_key(*own, other, |record| (record.ongoing, record.last));
        }
        self
    }

    /// At most one for each cause, whether it goes on or is over.
    pub fn problems(&self) -> impl Iterator<Item = ExportProblem> + '_ {
        (0..).zip(&self.problems).filter_map(|(cause, record)| {
            let cause = match cause {
                sys::ISERD_EXPORT_MEDIUM_ERROR => ExportCause::MediumError,
                sys::ISERD_EXPORT_STORE_ERROR => ExportCause::StoreError,
                sys::ISERD_EXPORT_NO_SPACE => ExportCause::NoSpace,
                sys::ISERD_EXPORT_WRITE_PROTECTED => ExportCause::WriteProtected,
                sys::ISERD_EXPORT_RESERVED => ExportCause::Reserved,
                sys::ISERD_EXPORT_REFUSED => ExportCause::Refused,
                sys::ISERD_EXPORT_GAVE_UP => ExportCause::GaveUp,
                sys::ISERD_EXPORT_LOST_WRITE => ExportCause::LostWrite,
                _ => ExportCause::Stalled(REQUEST_STATES.get(record.awaits as usize)?),
            };
            (record.count > 0).then(|| ExportProblem {
                cause,
                since: record.since,
                last: record.last,
                ongoing: record.ongoing != 0,
                count: record.count,
                kind: record.kind,
                offset: record.offset,
                ending: Ending::of(&record.answer),
            })
        })
    }

    /// `None` if the path has never been sick.
    pub fn path_problem(&self, route: RouteIndex) -> Option<PathProblem> {
        let record = route.of(&self.routes);
        Some(PathProblem {
            sickness: Sickness::of(record.sickness)?,
            since: record.since,
            last: record.last,
            ongoing: record.ongoing != 0,
            relapses: record.relapses,
            ending: Ending::of(&record.answer),
        })
    }
}
