//! A run in which parts stay up and misbehave, several at once, while every export has healthy clients.
//!
//! Each sickness says which deadlines it extends. Those of all other requests stay as they are.

mod clients;
mod luns;
mod paths;
mod stores;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, try_join_all};
use iserd::engine::{SIM_CUT, SimSickness, nanoseconds};
use tokio::time::{Instant, sleep};

use crate::bounds::{FENCE_WAIT, LONGEST_SICKNESS, NEW_LOGIN, RECOVERY};
use crate::client::{Client, FrontEnd};
use crate::progress::Progress;
use crate::rng::Rng;
use crate::run::{Failure, Tasks, finish};
use crate::scenario::Shortage;
use crate::workload::Workload;
use crate::world::{Host, LARGE_LUN, World};

// The parts of a LUN. The healthy clients' models cover its start.
/// Blocks that go bad for a while.
const BAD: usize = 512 << 10;
const BLOCK: usize = 4096;
/// Blocks whose content nobody checks.
const UNCHECKED: usize = 1 << 20;
/// From here on every block is bad, so that the largest reads hold memory and then move no data.
const UNREADABLE: usize = LARGE_LUN / 2;

/// Each sickness begins within this time.
const ONSET: Duration = Duration::from_secs(2);
/// About how many requests the healthy clients of all exports send.
const REQUESTS: u32 = 400;

const CHECK_CONDITION: u8 = 0x02;
const BUSY: u8 = 0x08;
const TASK_SET_FULL: u8 = 0x28;
const MEDIUM_ERROR: [u8; 3] = [0x03, 0x11, 0x00];

/// A long enough range of seeds must have each of these.
pub fn kinds() -> impl Iterator<Item = &'static str> {
    let of_paths = paths::KINDS.iter().map(|kind| kind.name());
    let of_luns = luns::KINDS.iter().map(|kind| kind.name());
    let of_clients = clients::KINDS.iter().map(|kind| kind.name());
    let of_floods = clients::FLOODS.iter().map(|kind| kind.name());
    (of_paths.chain(of_luns).chain(of_clients).chain(of_floods))
        .chain(stores::KINDS)
        .chain(["logins beside sickness"])
}

/// What the sicknesses of one run share.
struct SickRun<'a> {
    world: &'a World,
    host: &'a Host,
    /// By LUN.
    progress: Vec<Rc<Progress>>,
    /// Of each sickness.
    duration: Duration,
    /// How often a path that has fallen sick may refuse the commands of one request.
    refusals: Cell<u32>,
    /// By LUN.
    backlogs: Vec<Backlog>,
    /// The only path has been mute, so that not even LUN 0 worked.
    was_all_mute: Cell<bool>,
}

/// What a request to a slow LUN has to wait for, besides its own commands.
#[derive(Default)]
struct Backlog {
    /// For each command.
    delay: Cell<Duration>,
    /// How often it may have to wait so long.
    turns: Cell<u32>,
}

/// For now it refuses every command of the LUN, with no status.
fn sickness_of(lun: u16, duration: Duration) -> SimSickness {
    SimSickness {
        duration: nanoseconds(duration),
        end: u64::MAX,
        lun,
        ..Default::default()
    }
}

fn with_sense(sickness: SimSickness, [sense_key, asc, ascq]: [u8; 3]) -> SimSickness {
    SimSickness {
        status: CHECK_CONDITION,
        sense_key,
        asc,
        ascq,
        ..sickness
    }
}

fn holding(sickness: SimSickness, time: Duration) -> SimSickness {
    SimSickness {
        room: u32::MAX,
        hold: nanoseconds(time),
        ..sickness
    }
}

impl SickRun<'_> {
    fn connect(&self, lun: u16, front_end: FrontEnd) -> Result<Client, Failure> {
        let volume = &self.host.volumes[usize::from(lun)];
        self.world.connect(volume, front_end)
    }

    fn progress(&self, lun: u16) -> &Progress {
        &self.progress[usize::from(lun)]
    }

    /// One sickness may make a LUN slow while another adds turns, in either order.
    fn add_to_backlog(&self, lun: u16, delay: Duration, turns: u32) {
        let backlog = &self.backlogs[usize::from(lun)];
        let time = || backlog.delay.get() * backlog.turns.get();
        let before = time();
        backlog.delay.update(|it| it + delay);
        backlog.turns.update(|it| it + turns);
        self.progress(lun).allow(self.duration, time() - before);
    }

    async fn connections(&self) -> Result<u64, Failure> {
        let on_fabric = self.world.fabric.stats().await?.connections;
        Ok(on_fabric + self.world.tcp.stats().connections)
    }

    /// The new sessions replace those whose commands the sick LUNs still have.
    async fn cut_connections(&self, mut rng: Rng) -> Result<(), Failure> {
        sleep(rng.up_to(self.duration - ONSET)).await;
        self.world.count("logins beside sickness", 1);
        // One queue may still see another path up when all are cut, and so offer its portal to a fence.
        let may_fence_first = self.world.scenario.queues > 1 && self.world.portals.len() > 1;
        let pause = NEW_LOGIN + FENCE_WAIT * may_fence_first.into();
        self.progress.iter().for_each(|it| it.excuse(pause));
        // A write may have to start over when a path goes, and again when it returns.
        let commands = self.commands_in_a_row();
        for lun in 0..self.world.scenario.luns {
            self.add_to_backlog(lun, Duration::ZERO, 2 * commands);
        }
        let portals = &self.world.portals;
        let cut = &portals[..=rng.below(portals.len())];
        self.world.outage(cut, SIM_CUT, Duration::ZERO).await
    }

    fn start_healthy_clients(
        &self,
        tasks: &mut Tasks,
        rng: &mut Rng,
    ) -> Result<Vec<Rc<Workload>>, Failure> {
        let (scenario, mut workloads) = (&self.world.scenario, Vec::new());
        for lun in 0..scenario.luns {
            for number in 0..rng.pick(&[1, 1, 2]) {
                let client = self.connect(lun, FrontEnd::pick(rng))?;
                let mut workload = Workload::new(client, scenario, lun.into(), number);
                workload.progress = Some(self.progress[usize::from(lun)].clone());
                workloads.push(Rc::new(workload));
            }
        }
        let time = ONSET + self.duration + RECOVERY;
        let workers = u32::try_from(workloads.len())? * scenario.workers;
        let (until, pause) = (Instant::now() + time, 2 * time * workers / REQUESTS);
        for workload in &workloads {
            for _ in 0..scenario.workers {
                let (workload, rng) = (workload.clone(), rng.fork());
                tasks.spawn_local(async move { workload.work_steadily(rng, pause, until).await });
            }
        }
        Ok(workloads)
    }

    /// LUN 0 and one path stay healthy.
    async fn fall_sick(&self, mut rng: Rng) -> Result<(), Failure> {
        let mut all: Vec<LocalBoxFuture<'_, _>> = Vec::new();
        let has_sick_path = rng.one_in(3);
        let one_lun_in = rng.pick(if has_sick_path {
            &[2, 99, 99]
        } else {
            &[1, 1, 2]
        });
        let sick_luns = (1..self.world.scenario.luns).filter(|_| rng.one_in(one_lun_in));
        let sick_luns = Vec::from_iter(sick_luns);
        let is_cut = !has_sick_path && rng.one_in(3);
        let (mut keeps_sessions, mut has_stuck_store) = (!is_cut, false);

        let same_kind = rng.one_in(2).then(|| rng.pick(&luns::KINDS));
        for &lun in &sick_luns {
            let kind = same_kind.unwrap_or_else(|| rng.pick(&luns::KINDS));
            let is_undisturbed = !has_sick_path && !is_cut;
            has_stuck_store |= kind.ignores_aborts();
            // If a disk works on another path, a new login is the last step against commands that hang.
            let seems_to_work = kind == luns::Kind::PartlyStuck || has_sick_path;
            if kind.ignores_aborts() && seems_to_work && self.world.portals.len() > 1 {
                keeps_sessions = false;
                for progress in &self.progress {
                    progress.allow(ONSET + self.duration, NEW_LOGIN);
                }
            }
            all.push((self.sicken_lun(lun, kind, is_undisturbed, rng.fork())).boxed_local());
        }
        if has_sick_path {
            let (kind, is_alone) = (rng.pick(&paths::KINDS), sick_luns.is_empty());
            all.push(self.sicken_path(kind, is_alone, rng.fork()).boxed_local());
        } else if all.is_empty() || rng.one_in(4) {
            let kind = rng.pick(&clients::KINDS);
            all.push(self.sicken_clients(kind, rng.fork()).boxed_local());
        }
        if is_cut {
            all.push(self.cut_connections(rng.fork()).boxed_local());
        }

        let before = self.connections().await?;
        let after_onset = all.into_iter().map(|sickness| {
            let onset = rng.up_to(ONSET);
            sleep(onset).then(|()| sickness)
        });
        try_join_all(after_onset).await?;
        // If no LUN works on a session, a new login is the step after an abort that fails.
        // LUN 0's clients may leave one of several queues idle.
        let may_be_idle = self.was_all_mute.get() || self.world.scenario.queues > 1;
        keeps_sessions &= !(has_stuck_store && may_be_idle);
        match self.connections().await? - before {
            new @ 1.. if keeps_sessions => {
                Err(format!("{new} sessions were replaced, although LUN 0 worked on them").into())
            }
            _ => Ok(()),
        }
    }
}

pub async fn run_with_sickness(
    world: &World,
    host: &Host,
    rng: &mut Rng,
) -> Result<Vec<Rc<Workload>>, Failure> {
    let longest = rng.pick(&[LONGEST_SICKNESS / 4, LONGEST_SICKNESS]);
    let run = SickRun {
        world,
        host,
        progress: Vec::from_iter(host.volumes.iter().map(Progress::of).map(Rc::new)),
        duration: longest - rng.up_to(longest / 2),
        refusals: Cell::new(0),
        backlogs: host.volumes.iter().map(|_| Backlog::default()).collect(),
        was_all_mute: Cell::new(false),
    };
    world.set_fault_rate(0, rng).await?;
    for disk in &world.disks {
        disk.simulate(&world.normal_store(rng)).await?;
    }
    let unreadable = SimSickness {
        start: UNREADABLE as u64,
        ..sickness_of(SimSickness::EVERY_LUN, Duration::MAX)
    };
    drop(world.fabric.sicken(&with_sense(unreadable, MEDIUM_ERROR)));

    if let Some(Shortage::Window | Shortage::Tags) = world.scenario.shortage {
        return run.fill_window(rng.fork()).await;
    }
    let mut tasks = Tasks::new();
    let workloads = run.start_healthy_clients(&mut tasks, rng)?;
    let sickness = match world.scenario.shortage {
        Some(_) => run.fill_buffers(rng.fork()).boxed_local(),
        None => run.fall_sick(rng.fork()).boxed_local(),
    };
    tokio::try_join!(biased; sickness, finish(tasks))?;
    Ok(workloads)
}
