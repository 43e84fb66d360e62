//! From the daemon's counters to Prometheus's text format. Every name here is public: see
//! docs/metrics.md.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder as Out, EncodeGaugeValue, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::control::health::{Part, Problem};
use crate::control::limits::Throttling;
use crate::control::traffic::{Counters, Export, Io, Path, Target, Traffic};
use crate::engine::REQUEST_STATES;

/// Buckets end at 2^n microseconds: narrow at RDMA's latencies, and wider above a millisecond.
const BUCKET_EXPONENTS: [u8; 15] = [3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20, 22, 24];

type Labels<'a> = Vec<(&'static str, &'a str)>;

/// The exports, paths, targets, LUNs or initiators that share a prefix of metric names, each with its labels.
struct Family<'a, T> {
    subject: &'static str,
    members: Vec<(Labels<'a>, &'a T)>,
}

impl<'a, T> Family<'a, T> {
    fn new(subject: &'static str, members: impl IntoIterator<Item = (Labels<'a>, &'a T)>) -> Self {
        let members = members.into_iter().collect();
        Self { subject, members }
    }

    fn number(
        &self,
        out: &mut Out,
        name: &str,
        help: &str,
        value: impl Fn(&T) -> u64,
    ) -> fmt::Result {
        self.series(out, name, help, value)
    }

    /// A name that ends in `_total` is a counter's.
    fn series<N: EncodeGaugeValue>(
        &self,
        out: &mut Out,
        name: &str,
        help: &str,
        value: impl Fn(&T) -> N,
    ) -> fmt::Result {
        let kind = match name.ends_with("_total") {
            true => MetricType::Counter,
            false => MetricType::Gauge,
        };
        let name = format!("iserd_{}_{name}", self.subject);
        let mut metric = out.encode_descriptor(&name, help, None, kind)?;
        for (labels, member) in &self.members {
            // `encode_counter` would write OpenMetrics' form of a counter, which promtool refuses.
            metric.encode_family(labels)?.encode_gauge(&value(member))?;
        }
        Ok(())
    }

    fn io(&self, out: &mut Out, io: fn(&T) -> &Io) -> fmt::Result {
        let help = "Operations begun and not yet finished.";
        self.number(out, "in_flight", help, |member| io(member).in_flight)?;
        let kinds = self.members.iter().flat_map(|(labels, member)| {
            let label = |(counters, kind)| ([&labels[..], &[("op", kind)]].concat(), counters);
            io(member).kinds.iter().zip(Io::KINDS).map(label)
        });
        let kinds = Family::new(self.subject, kinds);
        let help = "Operations finished, including those that failed.";
        kinds.number(out, "operations_total", help, |kind| kind.operations)?;
        let help = "Bytes covered by operations that succeeded.";
        kinds.number(out, "bytes_total", help, |kind| kind.bytes)?;
        let help = "Operations that failed.";
        kinds.number(out, "errors_total", help, |kind| kind.errors)?;
        kinds.latency(out)
    }

    /// A limit that is not set has no series.
    fn throttling(&self, out: &mut Out, throttling: fn(&T) -> &Throttling) -> fmt::Result {
        let mut set = Vec::new();
        for (labels, member) in &self.members {
            let it = throttling(member);
            for (name, limit, nanoseconds) in [
                ("iops", it.limits.iops_limit, it.iops_nanoseconds),
                (
                    "bandwidth",
                    it.limits.bandwidth_limit,
                    it.bandwidth_nanoseconds,
                ),
            ] {
                let labels = || [&labels[..], &[("limit", name)]].concat();
                set.extend(limit.map(|limit| (labels(), (limit, nanoseconds as f64 / 1e9))));
            }
        }
        let members = set.iter().map(|(labels, it)| (labels.clone(), it));
        let all = Family::new(self.subject, members);
        let help = "The most operations or bytes in a second.";
        all.number(out, "limit", help, |it| it.0)?;
        let help = "For how long the limit has made I/O wait.";
        all.series(out, "throttled_seconds_total", help, |it| it.1)
    }
}

impl Family<'_, Counters> {
    /// Histograms make up most of the page, so each appears only with its first operation.
    fn latency(&self, out: &mut Out) -> fmt::Result {
        let name = format!("iserd_{}_latency_seconds", self.subject);
        let help = "How long operations took.";
        let mut metric = out.encode_descriptor(&name, help, None, MetricType::Histogram)?;
        for (labels, kind) in self.members.iter().filter(|(_, kind)| kind.operations > 0) {
            let seconds = kind.nanoseconds as f64 / 1e9;
            let (mut member, buckets) = (metric.encode_family(labels)?, buckets(kind));
            member.encode_histogram::<NoLabelSet>(seconds, kind.operations, &buckets, None)?;
        }
        Ok(())
    }
}

/// Each bucket's upper bound in seconds, and its count, which is not cumulative.
fn buckets(counters: &Counters) -> Vec<(f64, u64)> {
    let mut buckets = Vec::new();
    let mut start = 0;
    for exponent in BUCKET_EXPONENTS {
        let end = usize::from(exponent) + 1;
        let bound = f64::from(1 << exponent) / 1e6;
        buckets.push((bound, counters.latency[start..end].iter().sum()));
        start = end;
    }
    buckets.push((f64::INFINITY, counters.latency[start..].iter().sum()));
    buckets
}

fn encode_exports(out: &mut Out, exports: &[Export]) -> fmt::Result {
    let labelled = exports.iter().map(|it| (vec![("export", &*it.name)], it));
    let all = Family::new("export", labelled);
    let help = "Whether a path leads to the disk.";
    all.number(out, "up", help, |it| it.state.is_good().into())?;
    let help = "Whether it is up, and its I/O neither fails nor stalls.";
    all.number(out, "healthy", help, |it| it.cause.is_none().into())?;
    all.number(out, "size_bytes", "The disk's size.", |it| it.size)?;
    let help = "NBD connections, including that of an attached device.";
    all.number(out, "clients", help, |it| it.clients)?;
    let help = "Paths that a command has disabled.";
    all.number(out, "disabled_paths", help, |it| it.disabled_paths)?;
    let help = "Operations that wait for a path or a fence.";
    all.number(out, "held", help, |it| it.held)?;
    let states = all.members.iter().flat_map(|(labels, it)| {
        let label = |(count, state)| ([&labels[..], &[("state", state)]].concat(), count);
        it.requests.iter().zip(REQUEST_STATES).map(label)
    });
    let help = "Requests by what they wait for.";
    Family::new("export", states).number(out, "requests", help, |count| *count)?;
    let help = "Times that a request to this export's target found the buffer full.";
    all.number(out, "buffer_waits_total", help, |it| it.buffer_waits)?;
    let help = "Writes that were acknowledged and not yet flushed when a session was lost.";
    all.number(out, "unflushed_writes_total", help, |it| {
        it.unflushed_writes
    })?;
    let help = "Writes that were sent again from the replay buffer.";
    all.number(out, "replayed_writes_total", help, |it| it.replayed_writes)?;
    all.throttling(out, |it| &it.throttling)?;
    all.io(out, |it| &it.io)
}

fn encode_paths(out: &mut Out, paths: &[Path]) -> fmt::Result {
    let labelled = paths.iter().map(|it| {
        let mut labels = vec![("portal", &*it.portal), ("target", &*it.target)];
        labels.extend(it.source.as_deref().map(|source| ("source", source)));
        (labels, it)
    });
    let all = Family::new("path", labelled);
    let help = "Whether it is logged in.";
    all.number(out, "up", help, |it| it.state.is_good().into())?;
    let help = "Whether it is neither down nor sick for any export.";
    all.number(out, "healthy", help, |it| it.cause.is_none().into())?;
    let help = "Whether a command has disabled it for all its exports.";
    all.number(out, "disabled", help, |it| it.is_disabled.into())?;
    let help = "Logins after the first.";
    all.number(out, "reconnects_total", help, |it| it.reconnects)?;
    all.io(out, |it| &it.io)
}

fn encode_targets(out: &mut Out, targets: &[Target]) -> fmt::Result {
    let labelled = targets.iter().map(|it| (vec![("target", &*it.name)], it));
    let help = "Sessions that are logged in.";
    Family::new("target", labelled).number(out, "sessions", help, |it| it.sessions as u64)?;

    let luns = Vec::from_iter(targets.iter().flat_map(|target| {
        (target.luns.iter()).map(|lun| (&*target.name, lun.id.to_string(), lun))
    }));
    let labelled = luns
        .iter()
        .map(|(target, id, lun)| (vec![("target", *target), ("lun", &**id)], *lun));
    let all = Family::new("lun", labelled);
    let help = "Whether it is served as configured.";
    all.number(out, "up", help, |it| it.state.is_good().into())?;
    let help = "Whether it is served as configured, and its store neither fails nor stalls.";
    all.number(out, "healthy", help, |it| it.cause.is_none().into())?;
    all.number(out, "size_bytes", "Its size.", |it| it.size)?;
    all.throttling(out, |it| &it.throttling)?;
    all.io(out, |it| &it.io)
}

fn encode_initiators(out: &mut Out, targets: &[Target]) -> fmt::Result {
    let labelled = targets.iter().flat_map(|target| {
        let all = target.initiators.iter();
        all.map(|it| {
            (
                vec![("target", &*target.name), ("initiator", &*it.name)],
                it,
            )
        })
    });
    let all = Family::new("initiator", labelled);
    let help = "Its sessions that are logged in.";
    all.number(out, "sessions", help, |it| it.sessions.into())?;
    all.throttling(out, |it| &it.throttling)?;
    all.io(out, |it| &it.io)
}

fn encode_problems(out: &mut Out, problems: &[(Part, Problem)]) -> fmt::Result {
    // Problems can have the same labels, as two limits do, and Prometheus refuses a page that repeats a series.
    let (mut starts, mut ends) = (BTreeMap::new(), BTreeMap::new());
    for (part, problem) in problems {
        let key = (part, problem.cause.to_string());
        let (times, time, choose): (_, _, fn(u64, u64) -> u64) = match problem.until {
            None => (&mut starts, problem.since.0, u64::min),
            Some(until) => (&mut ends, until.0, u64::max),
        };
        let kept = times.entry(key).or_insert(time);
        *kept = choose(*kept, time);
    }
    let help = "Whether no part has a problem that lasts, so that `iserd status` exits with 0.";
    let mut healthy = out.encode_descriptor("iserd_healthy", help, None, MetricType::Gauge)?;
    healthy.encode_gauge(&u64::from(starts.is_empty()))?;
    for (name, help, times) in [
        (
            "start_time_seconds",
            "When a problem that lasts began.",
            starts,
        ),
        (
            "end_time_seconds",
            "When a problem that is over ended.",
            ends,
        ),
    ] {
        let labelled = times.iter().map(|((part, cause), time)| {
            ([part.labels(), vec![("cause", &**cause)]].concat(), time)
        });
        Family::new("problem", labelled).number(out, name, help, |time| *time)?;
    }
    Ok(())
}

impl Collector for Traffic {
    fn encode(&self, mut out: Out) -> fmt::Result {
        let version = vec![("version", env!("CARGO_PKG_VERSION"))];
        Family::new("build", [(version, &())]).number(&mut out, "info", "The release.", |()| 1)?;
        encode_problems(&mut out, &self.problems)?;
        encode_exports(&mut out, &self.exports)?;
        encode_paths(&mut out, &self.paths)?;
        encode_targets(&mut out, &self.targets)?;
        encode_initiators(&mut out, &self.targets)
    }
}

pub fn encode(traffic: Traffic) -> Result<String, fmt::Error> {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(traffic));
    let mut page = String::new();
    text::encode_registry(&mut page, &registry)?;
    Ok(page)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::health::{Cause, Time};

    #[test]
    fn problems_with_the_same_labels_make_one_series() {
        let limit = |(since, until): (u64, Option<u64>)| Problem {
            cause: Cause::LimitReached,
            message: String::new(),
            since: Time(since),
            until: until.map(Time),
        };
        let times = [(7, None), (5, None), (1, Some(2)), (1, Some(3))];
        let traffic = Traffic {
            problems: times.map(|times| (Part::Daemon, limit(times))).into(),
            ..Traffic::default()
        };
        let page = encode(traffic).unwrap();
        let series = page.lines().filter(|line| line.starts_with("iserd_"));
        assert_eq!(
            Vec::from_iter(series.skip(1)),
            [
                "iserd_healthy 0",
                r#"iserd_problem_start_time_seconds{part="daemon",cause="limit_reached"} 5"#,
                r#"iserd_problem_end_time_seconds{part="daemon",cause="limit_reached"} 3"#,
            ]
        );
    }

    #[test]
    fn each_latency_falls_in_the_first_bucket_that_holds_it() {
        let mut counters = Counters::default();
        // Under 1 µs, under 8 µs, under 2 ms, and beyond 16 s.
        for entry in [0, 3, 11, 25] {
            counters.latency[entry] = 1;
        }
        let mut filled = buckets(&counters);
        filled.retain(|(_, count)| *count > 0);
        assert_eq!(filled, [(8e-6, 2), (4096e-6, 1), (f64::INFINITY, 1)]);
    }
}
