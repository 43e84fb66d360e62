//! One run: I/O through a storm, then in the calm, and at last an audit of what the target has kept.

use std::error::Error;
use std::rc::Rc;
use std::time::Duration;

use iserd::engine::sys;
use iserd::initiator::PathState;
use tokio::runtime;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use crate::dice::Dice;
use crate::faults::{LONGEST_OUTAGE, Storm, crash};
use crate::scenario::Scenario;
use crate::workload::Workload;
use crate::world::{Host, World};

pub type Failure = Box<dyn Error>;

/// With the outages that it leaves behind, this stays within the default `hold`.
const STORM: Duration = Duration::from_secs(50);
/// After the last outage, every path must be back within this.
const RECOVERY: Duration = Duration::from_secs(30);
const SHUTDOWN: Duration = Duration::from_secs(25);
const WHOLE_RUN: Duration = Duration::from_secs(600);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub requests: u64,
    pub connections: u64,
    pub faults: u64,
    pub late_deliveries: u64,
    pub replayed_writes: u64,
    pub crashes: u64,
    pub swaps: u64,
    pub stuck_writes: u64,
    pub reloads: u64,
    trace: u64,
}

pub fn run(seed: u64) -> Result<Outcome, String> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    let runtime = runtime.map_err(|error| error.to_string())?;
    let whole = async { timeout(WHOLE_RUN, play(seed)).await };
    match LocalSet::new().block_on(&runtime, whole) {
        Ok(outcome) => outcome.map_err(|failure| failure.to_string()),
        Err(_) => Err("the run is stuck: a request or a shutdown never ended".into()),
    }
}

async fn weather_storm(
    world: &mut World,
    user: &mut Host,
    workload: &Rc<Workload>,
    dice: &mut Dice,
) -> Result<Outcome, Failure> {
    let (until, workers) = (Instant::now() + STORM, world.scenario.workers);
    let mut tasks = JoinSet::new();
    for _ in 0..workers {
        let (workload, dice) = (workload.clone(), dice.fork());
        tasks.spawn_local(async move { workload.work(dice, workers, until).await });
    }
    let finished = async {
        while let Some(outcome) = tasks.join_next().await {
            outcome??;
        }
        Ok(())
    };
    let mut storm = Storm::new(world, user, dice.fork());
    let scan = workload.scan(until + LONGEST_OUTAGE);
    tokio::try_join!(biased; storm.rage(workload, until), finished, scan)?;
    Ok(Outcome {
        crashes: storm.crashes,
        swaps: storm.swaps,
        stuck_writes: storm.stuck_writes,
        reloads: storm.reloads,
        ..Outcome::default()
    })
}

/// Service resumes unaided, and then nothing may fail.
async fn enjoy_calm(user: &Host, workload: &Workload, dice: &mut Dice) -> Result<(), Failure> {
    sleep(RECOVERY).await;
    info!("the calm begins");
    let view = user.export.view.borrow().clone();
    if view.paths.iter().any(|path| path.state == PathState::Down) {
        return Err(format!("a path has not come back: {:?}", view.last_error()).into());
    }
    workload.may_fail.set(false);
    workload.read_all().await?;
    for _ in 0..12 {
        workload.one_request(dice).await?;
    }
    Ok(())
}

async fn audit(world: &World, user: Host, workload: &Workload) -> Result<(), Failure> {
    if !world.scenario.ends_cleanly {
        crash(world, WHOLE_RUN).await?;
    }
    let flushed = timeout(SHUTDOWN, user.service.shutdown()).await;
    let all = workload.model.borrow().all();
    if flushed.map_err(|_| "the initiator's shutdown took too long")? {
        let covered = workload.model.borrow().acknowledged(all.clone());
        workload.model.borrow_mut().flushed(&covered);
    } else if world.scenario.ends_cleanly {
        return Err("the initiator's last flush failed".into());
    }
    world.disk().crash().await?;

    let auditor = world.start_auditor().await?;
    let floor = workload.model.borrow().durable();
    let outcome = workload.read_from(&auditor.device.volume, all, floor).await;
    outcome.map_err(|failure| format!("after a last crash, {failure}"))?;
    auditor.service.shutdown().await;
    Ok(())
}

async fn check_impostor(world: &World) -> Result<(), Failure> {
    let kinds = world.impostors_disk().stats().await?.io.kinds;
    let used = [sys::ISERD_IO_READ, sys::ISERD_IO_WRITE, sys::ISERD_IO_FLUSH];
    match used.map(|kind| kinds[kind as usize].operations) {
        [0, 0, 0] => Ok(()),
        counts => Err(format!("the wrong disk got reads, writes and flushes: {counts:?}").into()),
    }
}

async fn play(seed: u64) -> Result<Outcome, Failure> {
    let dice = &mut Dice::new(seed);
    let mut world = World::start(Scenario::of(seed)).await?;
    let mut user = world.start_user().await?;
    let workload = Rc::new(Workload::new(user.device.volume.clone(), &world.scenario));

    let storm = weather_storm(&mut world, &mut user, &workload, dice).await;
    check_impostor(&world).await?;
    let storm = storm?;
    enjoy_calm(&user, &workload, dice).await?;
    let replayed_writes = user.device.volume.stats().await?.replayed_writes;
    audit(&world, user, &workload).await?;

    let network = world.network.stats().await?;
    world.shut_down().await?;
    if network.violations > 0 {
        return Err("a key, a bound or a receive credit was violated; see the log".into());
    }
    Ok(Outcome {
        requests: workload.requests.get(),
        connections: network.connections,
        faults: network.faults,
        late_deliveries: network.late_deliveries,
        replayed_writes,
        trace: network.trace,
        ..storm
    })
}
