//! Latency at depth 1 through an attached device, with each of the kernel's drivers.
//!
//! One daemon is both target and initiator, and the LUN is in memory. It needs root and the drivers, so
//! only `cargo bench --bench attached` runs it.

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::process::{Child, Command, Output};
use std::thread::sleep;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tempfile::TempDir;

const ISERD: &str = env!("CARGO_BIN_EXE_iserd");
const EXPORT: &str = "criterion";
const TARGET: &str = "iqn.2026-01.test.bench:store";
const LUN_SIZE: u64 = 64 << 20;
const SIZES: [usize; 3] = [4 << 10, 64 << 10, 1 << 20];

/// Direct I/O needs an aligned buffer.
#[repr(align(4096))]
struct Buffer([u8; 1 << 20]);

struct Daemon {
    process: Child,
    config: PathBuf,
    _folder: TempDir,
}

impl Daemon {
    fn start(frontend: &str) -> Self {
        let folder = TempDir::new().expect("a folder");
        let portal = TcpListener::bind("127.0.0.1:0")
            .and_then(|free| free.local_addr())
            .expect("a free port");
        let text = format!(
            r#"
            state_dir = "{folder}/state"
            control = "{folder}/control"
            nbd.listen = ["unix:{folder}/nbd"]

            [[export]]
            name = "{EXPORT}"
            paths = ["iser+tcp://{portal}/{TARGET}/1"]
            frontend = "{frontend}"

            [[target]]
            name = "{TARGET}"
            listen = ["iser+tcp://{portal}"]
            allow = ["*"]
            lun = [{{ id = 1, size = {LUN_SIZE} }}]
            "#,
            folder = folder.path().display(),
        );
        let config = folder.path().join("bench.toml");
        std::fs::write(&config, text).expect("room for the config");
        let mut run = Command::new(ISERD);
        let process = run.args(["run", "--config"]).arg(&config).spawn();
        let daemon = Self {
            process: process.expect("a daemon"),
            config,
            _folder: folder,
        };
        let is_up = |_| {
            sleep(Duration::from_millis(100));
            daemon.command(&["status"]).status.success()
        };
        assert!((0..100).any(is_up), "the export has not come up");
        daemon
    }

    fn command(&self, words: &[&str]) -> Output {
        let mut command = Command::new(ISERD);
        let output = command.args(words).arg("--config").arg(&self.config);
        output.output().expect("a command")
    }

    fn attach(&self) -> File {
        let attached = self.command(&["attach", EXPORT]);
        let problem = String::from_utf8_lossy(&attached.stderr);
        assert!(attached.status.success(), "{problem}");
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_DIRECT);
        let device = options.open(format!("/dev/iserd/{EXPORT}"));
        device.expect("the device")
    }
}

impl Drop for Daemon {
    /// A device would outlive the daemon.
    fn drop(&mut self) {
        self.command(&["detach", EXPORT]);
        self.process.kill().expect("a child");
        self.process.wait().expect("a child");
    }
}

fn by_frontend(criterion: &mut Criterion) {
    let mut buffer = Box::new(Buffer([0xa5; _]));
    for frontend in ["ublk", "nbd"] {
        let daemon = Daemon::start(frontend);
        let device = daemon.attach();
        let mut group = criterion.benchmark_group(frontend);
        for size in SIZES {
            group.throughput(Throughput::Bytes(size as u64));
            let data = &mut buffer.0[..size];
            let mut offsets = (0..LUN_SIZE).step_by(size).cycle();
            let mut next = || offsets.next().expect("a cycle");
            group.bench_function(BenchmarkId::new("write", size), |bencher| {
                bencher.iter(|| device.write_all_at(data, next()).expect("a write"));
            });
            group.bench_function(BenchmarkId::new("read", size), |bencher| {
                bencher.iter(|| device.read_exact_at(data, next()).expect("a read"));
            });
        }
        group.finish();
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20);
    targets = by_frontend
}
criterion_main!(benches);
