//! Latency at depth 1 by transport and size, through NBD and without it, the engine's own cost, and
//! what a second queue adds.
//!
//! Target and initiator run in this process. The LUN is a file on tmpfs.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{
    BenchmarkGroup, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main,
};
use iserd::config::Config;
use iserd::engine::{Engine, LoadArgs};
use iserd::initiator::{self, Device, LocalInitiator};
use iserd::state::HostIdentity;
use iserd::{nbd, target};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

const TARGET: &str = "iqn.2026-01.test.bench:store";
const GUID: &str = "0002c90300a1b2c4";
const LUN_SIZE: u64 = 64 << 20;
const SIZES: [u32; 3] = [4 << 10, 64 << 10, 1 << 20];

fn config(folder: &Path, scheme: &str, queues: u32) -> Config {
    let port = TcpListener::bind("127.0.0.1:0")
        .and_then(|free| free.local_addr())
        .expect("a free port");
    let name = if scheme.starts_with("srp") {
        GUID
    } else {
        TARGET
    };
    let text = format!(
        r#"
        state_dir = "state"
        engine.reactors = 2
        nbd.listen = ["unix:{socket}"]

        [[export]]
        name = "disk"
        paths = ["{scheme}://{port}/{name}/1"]
        queues = {queues}

        [[target]]
        name = "{TARGET}"
        srp_guid = "0x{GUID}"
        listen = ["{scheme}://{port}"]
        allow = ["*"]
        queues = {queues}
        lun = [{{ id = 1, path = "disk" }}]
        "#,
        socket = folder.join("nbd").display(),
    );
    std::fs::write(
        folder.join("disk"),
        vec![0xa5; LUN_SIZE.try_into().expect("a small LUN")],
    )
    .expect("room on tmpfs");
    Config::parse(&text, &folder.join("bench.toml")).expect("a valid config")
}

/// A target with an export of its LUN. The fields are dropped in this order.
struct Stack {
    device: Device,
    initiator: initiator::Service,
    targets: target::Service,
    _nbd: nbd::Server,
    folder: TempDir,
}

impl Stack {
    async fn start(scheme: &str, in_memory: bool, queues: u32) -> Self {
        let folder = TempDir::new_in("/dev/shm").expect("a folder on tmpfs");
        let config = config(folder.path(), scheme, queues);
        let engine = if in_memory {
            Engine::in_memory()
        } else {
            Engine::start(&config.engine)
        };
        let engine = engine.expect("an engine");
        let mut targets = target::Service::new(engine.clone(), None);
        targets.apply(&config.targets).await.expect("a target");
        let identity =
            HostIdentity::peek(&config.state_dir, &config.initiator).expect("an identity");
        let local = LocalInitiator::tool(engine, identity).expect("random numbers");
        let initiator = initiator::Service::new(
            local,
            config.initiator.buffer,
            initiator::UncleanMarker::default(),
        );
        initiator.apply(&config.exports, &[]);
        let mut nbd = nbd::Server::new(initiator.clone());
        nbd.commit(nbd.prepare(&config.nbd).await.expect("an NBD socket"))
            .await;
        let export = initiator.export("disk").expect("the export");
        Self {
            device: export.first_attempt().await.expect("a login"),
            initiator,
            targets,
            _nbd: nbd,
            folder,
        }
    }

    /// The time that `count` random requests on each queue take.
    async fn time(&self, count: u64, size: u32, depth: u32, writes: bool) -> Duration {
        let load = LoadArgs {
            duration: u64::MAX,
            count,
            size,
            depth,
            writes: writes.into(),
            random: 1,
        };
        self.device
            .volume
            .load(&load)
            .await
            .expect("no I/O error")
            .elapsed()
    }

    async fn stop(mut self) {
        assert!(self.initiator.shutdown().await);
        self.targets.shutdown().await.expect("a flush");
    }
}

struct NbdClient {
    socket: UnixStream,
    offset: u64,
}

impl NbdClient {
    fn connect(path: &Path) -> std::io::Result<Self> {
        let mut socket = UnixStream::connect(path)?;
        socket.read_exact(&mut [0; 18])?;
        // Fixed newstyle without zeroes, then EXPORT_NAME.
        socket.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\x04disk")?;
        socket.read_exact(&mut [0; 10])?;
        Ok(Self { socket, offset: 0 })
    }

    /// `reply` has room for the 16-byte header and `size` bytes.
    fn read(&mut self, size: u32, reply: &mut [u8]) {
        self.offset = (self.offset + u64::from(size)).next_multiple_of(size.into()) % LUN_SIZE;
        let mut request = [0; 28];
        request[..4].copy_from_slice(&0x2560_9513_u32.to_be_bytes());
        request[16..24].copy_from_slice(&self.offset.to_be_bytes());
        request[24..].copy_from_slice(&size.to_be_bytes());
        self.socket.write_all(&request).expect("an open socket");
        self.socket.read_exact(reply).expect("a reply");
        assert_eq!(reply[4..8], [0; 4]);
    }
}

fn runtime() -> Runtime {
    Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("a runtime")
}

fn by_transport(criterion: &mut Criterion) {
    let runtime = runtime();
    for scheme in ["iser+tcp", "srp+tcp", "iscsi"] {
        let stack = runtime.block_on(Stack::start(scheme, false, 1));
        let socket = stack.folder.path().join("nbd");
        let connected =
            runtime.block_on(runtime.spawn_blocking(move || NbdClient::connect(&socket)));
        let mut client = connected.expect("no panic").expect("a handshake");
        // Gives the handshake's task its turn to hand the socket over.
        runtime.block_on(stack.time(1, SIZES[0], 1, false));

        let mut group = criterion.benchmark_group(scheme);
        for size in SIZES {
            group.throughput(Throughput::Bytes(size.into()));
            let mut reply = vec![0; 16 + size as usize];
            group.bench_function(BenchmarkId::new("read through NBD", size), |bencher| {
                bencher.iter(|| client.read(size, &mut reply));
            });
            group.bench_function(BenchmarkId::new("read", size), |bencher| {
                bencher.iter_custom(|count| runtime.block_on(stack.time(count, size, 1, false)));
            });
        }
        group.finish();
        drop(client);
        runtime.block_on(stack.stop());
    }
}

fn time_deep_loads(group: &mut BenchmarkGroup<WallTime>, runtime: &Runtime, stack: &Stack) {
    for (name, writes) in [("4 KiB read", false), ("4 KiB write", true)] {
        group.bench_function(BenchmarkId::new(name, "depth 32"), |bencher| {
            bencher.iter_custom(|count| runtime.block_on(stack.time(count, SIZES[0], 32, writes)));
        });
    }
}

/// Both roles on one reactor, with no socket between them.
fn engine_alone(criterion: &mut Criterion) {
    let runtime = runtime();
    let stack = runtime.block_on(Stack::start("iser", true, 1));
    let mut group = criterion.benchmark_group("in memory");
    group.throughput(Throughput::Elements(1));
    time_deep_loads(&mut group, &runtime, &stack);
    group.finish();
    runtime.block_on(stack.stop());
}

/// Writes on two queues claim their blocks from each other, at both ends. Reads share nothing.
fn by_queues(criterion: &mut Criterion) {
    let runtime = runtime();
    for queues in [1, 2] {
        let stack = runtime.block_on(Stack::start("iser+tcp", false, queues));
        let mut group = criterion.benchmark_group(format!("queues = {queues}"));
        group.throughput(Throughput::Elements(queues.into()));
        time_deep_loads(&mut group, &runtime, &stack);
        group.finish();
        runtime.block_on(stack.stop());
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20);
    targets = by_transport, engine_alone, by_queues
}
criterion_main!(benches);
