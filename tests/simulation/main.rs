//! The real engine and both real control planes, on a simulated network with a virtual clock.
//!
//! A seed decides a whole run: the config, the I/O and the faults. `ISERD_SEEDS=7` runs one seed
//! and shows its log, and `ISERD_SEEDS=100..200` runs a range. With `ISERD_FAIL_FAST=1` a range
//! ends at its first failure. With `ISERD_SEVERAL_QUEUES=1` no run has just one queue at either end.

mod bounds;
mod client;
mod faults;
mod model;
mod nbd;
mod progress;
mod rng;
mod run;
mod runner;
mod scenario;
mod sickness;
mod sockets;
mod tcp;
mod workload;
mod world;

use std::env;
use std::fmt::{self, Write};
use std::sync::OnceLock;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Level;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

use self::runner::{chosen_seeds, run_seed, run_seeds};
use self::scenario::{Scenario, forces_several_queues};

const FAILURES_SHOWN: usize = 10;
/// So many seeds have every kind of fault.
const ENOUGH_SEEDS: u64 = 200;
const ALWAYS_COUNTED: [&str; 13] = [
    "requests",
    "connections",
    "faults",
    "late deliveries",
    "TCP connections",
    "TCP faults",
    "late TCP deliveries",
    "NBD clients",
    "replayed writes",
    "crashes",
    "swaps",
    "stuck writes",
    "reloads",
];

#[derive(Default)]
struct VirtualTime(OnceLock<Instant>);

impl FormatTime for VirtualTime {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        let start = self.0.get_or_init(Instant::now);
        write!(writer, "{:8.3}", start.elapsed().as_secs_f64())
    }
}

#[test]
fn every_seed_keeps_the_guarantees() {
    let count = env::var_os("ISERD_SOAK").map_or(ENOUGH_SEEDS, |_| 2_000);
    let seeds = chosen_seeds().unwrap_or(0..count);
    let _log = (seeds.end - seeds.start == 1).then(|| {
        let log = tracing_subscriber::fmt().with_timer(VirtualTime::default());
        let log = log.with_max_level(Level::DEBUG).with_target(false);
        tracing::subscriber::set_default(log.with_test_writer().finish())
    });

    let (summary, mut report) = (run_seeds(seeds.clone()), String::new());
    for (index, (&seed, failure)) in summary.failures.iter().enumerate().take(100) {
        let _ = writeln!(report, "seed {seed}: {failure}");
        if index < FAILURES_SHOWN {
            let _ = writeln!(
                report,
                "  {:?}\n  replay it: ISERD_SEEDS={seed} cargo test --test simulation every_seed",
                Scenario::of(seed)
            );
        }
    }
    let (failed, passed) = (summary.failures.len(), summary.passed);
    assert!(
        failed == 0,
        "of the seeds {seeds:?}, {failed} failed and {passed} passed\n{report}"
    );

    println!("seeds {seeds:?}: {:?}", summary.totals);
    for name in ALWAYS_COUNTED.into_iter().chain(sickness::kinds()) {
        let total = summary.totals.get(name).copied().unwrap_or_default();
        let is_ruled_out = name == "replayed writes" && forces_several_queues();
        assert!(
            total > 0 || is_ruled_out || passed < ENOUGH_SEEDS,
            "no run had any {name}"
        );
    }
}

/// If INQUIRY does not wait on such a target, a fence is worth no more than the answer to its login. So
/// the runs that then fail are those in which an early fence lets an old write land on a newer one.
#[test]
fn a_target_that_ends_sessions_late_gets_no_early_fence() {
    let run = |seed, inquiries_wait| {
        let scenario = Scenario {
            ends_sessions_late: true,
            inquiries_wait,
            quarantine: Duration::from_secs(86_400),
            durability: "target",
            size: 32 << 10,
            workers: 12,
            ..Scenario::of(seed)
        };
        run_seed(seed, scenario)
    };
    let shows_old_write =
        |seed: &u64| run(*seed, false).is_err_and(|it| it.contains("has replaced it"));
    let telling = Vec::from_iter((0..200).step_by(2).filter(shows_old_write).take(2));
    assert_eq!(telling.len(), 2, "no run would notice an early fence");
    for seed in telling {
        run(seed, true).unwrap();
    }
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let count = env::var_os("ISERD_SOAK").map_or(10, |_| 500);
    for seed in chosen_seeds().unwrap_or(0..count) {
        let run = || run_seed(seed, Scenario::of(seed));
        assert_eq!(run(), run(), "seed {seed}");
    }
}
