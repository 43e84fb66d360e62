//! `iserd perf`: measures a LUN through the engine itself, without NBD.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueEnum, value_parser};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, interval_at};

use super::tool::{LoginFlags, Outcome};
use crate::config::{self, ExportOptions, Hold, Keys, LunAddress, parse_duration, parse_size};
use crate::engine::{LoadArgs, MAX_REQUEST, Measurement, Volume, nanoseconds};
use crate::initiator::{Device, Service, UncleanMarker};
use crate::text::format_size;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
const MAX_IN_FLIGHT: u64 = 2 << 30;
const PAGE: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Pattern {
    /// Random reads
    Randread,
    /// Sequential reads
    Read,
    /// Random writes, which DESTROY the LUN's data
    Randwrite,
    /// Sequential writes, which DESTROY the LUN's data
    Write,
}

#[derive(Args)]
pub struct Arguments {
    /// The LUN, as TRANSPORT://HOST[:PORT]/TARGET/LUN
    url: LunAddress,
    /// What to do; nothing is written unless this names it
    #[arg(long, value_enum, default_value = "randread")]
    pattern: Pattern,
    /// The size of each request
    #[arg(long, default_value = "4KiB", value_parser = parse_size)]
    size: u64,
    /// How many requests are in flight on each queue
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u32).range(1..=1024))]
    depth: u32,
    /// How many cores to use, each with a session of its own, as `queues` in a config
    #[arg(long, default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::new().range(1..=config::MAX_QUEUES as u64))]
    queues: usize,
    /// How long to run; Ctrl-C ends it sooner
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    duration: Duration,
    /// Poll this long after each event before sleeping, as `poll` under [engine] does
    #[arg(long, default_value = "50us", value_parser = parse_duration)]
    poll: Duration,
    /// Do not ask for CRC32C on the built-in iWARP
    #[arg(long)]
    no_crc: bool,
    /// What an RDMA key reaches, as `keys` in a config
    #[arg(long, value_parser = ["per-command", "arena"])]
    keys: Option<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    login: LoginFlags,
}

#[derive(Serialize)]
struct PerfResult {
    url: String,
    pattern: Pattern,
    size: u64,
    depth: u32,
    queues: usize,
    seconds: f64,
    operations: u64,
    iops: f64,
    bytes_per_second: f64,
    latency_us: Latency,
}

#[derive(Serialize)]
struct Latency {
    mean: f64,
    p50: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

fn rates(iops: f64, size: u64) -> String {
    let mebibytes = iops * size as f64 / f64::from(1 << 20);
    format!("{iops:.0} IOPS, {mebibytes:.1} MiB/s")
}

impl Arguments {
    fn writes(&self) -> bool {
        matches!(self.pattern, Pattern::Write | Pattern::Randwrite)
    }

    fn export(&self) -> Outcome<config::Export> {
        let mut session = self.login.session_options()?;
        session.crc = !self.no_crc;
        if self.keys.as_deref() == Some(Keys::Arena.name()) {
            session.keys = Keys::Arena;
        }
        Ok(config::Export {
            name: self.url.to_string(),
            paths: vec![self.url.clone()],
            identity: None,
            attach: false,
            socket: None,
            options: ExportOptions {
                session,
                // Fail at once without a path: a result that includes an outage would mislead.
                hold: Hold::For(Duration::ZERO),
                read_only: !self.writes(),
                queues: self.queues,
                ..Default::default()
            },
        })
    }

    fn load(&self, device: &Device) -> Outcome<LoadArgs> {
        if self.size > device.size || !self.size.is_multiple_of(device.block_size.into()) {
            let (block, size) = (device.block_size, format_size(device.size));
            return Err(format!(
                "--size must be a multiple of the LUN's {block}-byte blocks, and at most its {size}"
            )
            .into());
        }
        if self.writes() && device.read_only {
            return Err("the LUN is write-protected; choose a pattern that reads".into());
        }
        Ok(LoadArgs {
            duration: nanoseconds(self.duration),
            count: u64::MAX,
            size: self.size.try_into()?,
            depth: self.depth,
            writes: self.writes().into(),
            random: matches!(self.pattern, Pattern::Randread | Pattern::Randwrite).into(),
        })
    }

    fn report(&self, measured: &Measurement) -> PerfResult {
        let microseconds = |latency: Duration| latency.as_nanos() as f64 / 1000.0;
        let seconds = measured.elapsed().as_secs_f64();
        let iops = measured.operations() as f64 / seconds;
        PerfResult {
            url: self.url.to_string(),
            pattern: self.pattern,
            size: self.size,
            depth: self.depth,
            queues: self.queues,
            seconds,
            operations: measured.operations(),
            iops,
            bytes_per_second: iops * self.size as f64,
            latency_us: Latency {
                mean: microseconds(measured.mean()),
                p50: microseconds(measured.per_mille(500)),
                p99: microseconds(measured.per_mille(990)),
                p999: microseconds(measured.per_mille(999)),
                max: microseconds(measured.max()),
            },
        }
    }
}

/// Prints each second's rate. On a terminal one line is rewritten.
async fn show_progress(volume: &Volume, size: u64) {
    let start = Instant::now();
    let mut ticks = interval_at(start + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
    let is_terminal = io::stderr().is_terminal();
    let end_of_line = if is_terminal { "\x1b[K\r" } else { "\n" };
    let (mut before, mut then) = (0, start);
    loop {
        ticks.tick().await;
        let Ok(stats) = volume.stats().await else {
            continue;
        };
        let done: u64 = stats.io.kinds.iter().map(|kind| kind.operations).sum();
        let iops = (done - before) as f64 / then.elapsed().as_secs_f64();
        let (seconds, rates) = (start.elapsed().as_secs(), rates(iops, size));
        let _ = write!(io::stderr(), "{seconds:>4} s  {rates}{end_of_line}");
        (before, then) = (done, Instant::now());
    }
}

async fn measure(arguments: &Arguments, service: &Service, name: &str) -> Outcome<Measurement> {
    let export = service.export(name).ok_or("the export did not start")?;
    let device = export.first_attempt().await?;
    // A queue without a session would pass its load to another, and the report would not show that.
    export.wait_for_every_queue().await?;
    let load = arguments.load(&device)?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let stop_when_asked = async {
        interrupt.recv().await;
        service.shutdown().await;
        std::future::pending().await
    };
    let measured = tokio::select! {
        measured = device.volume.load(&load) => measured,
        () = show_progress(&device.volume, arguments.size) => unreachable!(),
        never = stop_when_asked => never,
    };
    measured.map_err(|error| {
        let cause = export.view.borrow().last_error();
        cause.unwrap_or_else(|| format!("{name}: {error}")).into()
    })
}

pub async fn run(arguments: Arguments) -> Outcome {
    let (size, depth) = (arguments.size, arguments.depth);
    let buffer = size.next_multiple_of(PAGE).saturating_mul(depth.into());
    if !(1..=MAX_REQUEST.into()).contains(&size) || buffer > MAX_IN_FLIGHT {
        return Err(
            "--size must be from one block to 32 MiB, and times --depth at most 2 GiB".into(),
        );
    }
    let export = arguments.export()?;
    let local = arguments.login.local(arguments.poll, arguments.queues)?;
    // Up to an eighth of the arena is kept in reserve (csrc/volume/peer.c).
    let service = Service::new(local, buffer + buffer / 4, UncleanMarker::default());
    service.apply(std::slice::from_ref(&export), &[]);
    let measured = measure(&arguments, &service, &export.name).await;
    let flushed = service.shutdown().await;
    let report = arguments.report(&measured?);

    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "\x1b[K");
    }
    let out = &mut io::stdout().lock();
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        let (rates, size) = (rates(report.iops, size), format_size(size));
        let (seconds, latency) = (report.seconds, report.latency_us);
        let depth = match arguments.queues {
            1 => depth.to_string(),
            queues => format!("{depth} on each of {queues} queues"),
        };
        writeln!(out, "{size} at depth {depth} for {seconds:.1} s: {rates}")?;
        writeln!(
            out,
            "latency in µs: mean {:.1}, p50 {:.1}, p99 {:.1}, p99.9 {:.1}, max {:.1}",
            latency.mean, latency.p50, latency.p99, latency.p999, latency.max
        )?;
    }
    if !flushed {
        return Err("the target did not confirm the last flush".into());
    }
    Ok(ExitCode::SUCCESS)
}
