//! The storm: outages, stalled stores, crashes, swapped disks and reloads, on top of the fabric's own faults.

use std::time::Duration;

use iserd::engine::{nanoseconds, sys};
use tokio::time::{Instant, sleep};
use tracing::info;

use crate::dice::Dice;
use crate::run::Failure;
use crate::workload::Workload;
use crate::world::{Door, Host, World};

pub const LONGEST_OUTAGE: Duration = Duration::from_secs(20);
/// By then a target's sessions have closed, and its store has finished what they gave it.
const LAST_BREATH: Duration = Duration::from_secs(3);

pub struct Storm<'a> {
    world: &'a mut World,
    user: &'a mut Host,
    dice: Dice,
    pub crashes: u64,
    pub swaps: u64,
    pub stuck_writes: u64,
    pub reloads: u64,
}

async fn outage(
    world: &World,
    doors: &[Door],
    kind: sys::iserd_sim_outage_kind,
    duration: Duration,
) -> Result<(), Failure> {
    for door in doors {
        info!(
            "FAULT: outage of kind {kind} on port {} for {duration:?}",
            door.port
        );
        world
            .network
            .start_outage(door.port, kind, duration)
            .await?;
    }
    Ok(())
}

/// The target stops without a word and loses its cache. Its doors stay shut for `downtime` more.
pub async fn crash(world: &World, downtime: Duration) -> Result<(), Failure> {
    outage(
        world,
        &world.doors,
        sys::ISERD_SIM_CRASH,
        LAST_BREATH + downtime,
    )
    .await?;
    sleep(LAST_BREATH - Duration::from_millis(10)).await;
    info!("FAULT: the target loses its cache");
    Ok(world.disk().crash().await?)
}

impl<'a> Storm<'a> {
    pub fn new(world: &'a mut World, user: &'a mut Host, dice: Dice) -> Self {
        Self {
            world,
            user,
            dice,
            crashes: 0,
            swaps: 0,
            stuck_writes: 0,
            reloads: 0,
        }
    }

    async fn set_fault_rate(&mut self, rate: u32) -> Result<(), Failure> {
        let scenario = &self.world.scenario;
        let faults = sys::iserd_sim_faults {
            seed: self.dice.roll(),
            max_delay: nanoseconds(scenario.max_delay),
            max_stall: nanoseconds(scenario.lateness()),
            cut_rate: rate,
            one_sided_cut_rate: rate,
            failed_post_rate: rate,
            stall_rate: rate,
            no_per_command_keys: self.dice.one_in(4).into(),
        };
        Ok(self.world.network.set_faults(&faults).await?)
    }

    async fn set_store(&mut self, stalled: bool, write_delay: Duration) -> Result<(), Failure> {
        let scenario = &self.world.scenario;
        let behaviour = sys::iserd_simulate_args {
            seed: self.dice.roll(),
            max_delay: nanoseconds(scenario.store_delay),
            write_delay: nanoseconds(write_delay),
            stalled: stalled.into(),
            orders_inquiries: scenario.ends_sessions_late.into(),
        };
        Ok(self.world.disk().simulate(&behaviour).await?)
    }

    fn some_doors(&mut self) -> Vec<Door> {
        if self.dice.one_in(3) {
            self.world.doors.clone()
        } else {
            vec![self.dice.pick(&self.world.doors)]
        }
    }

    async fn stall_store(&mut self, duration: Duration) -> Result<(), Failure> {
        info!("FAULT: the store stalls for {duration:?}");
        self.set_store(true, Duration::ZERO).await?;
        sleep(duration / 2).await;
        if self.dice.one_in(2) {
            let doors = self.some_doors();
            outage(self.world, &doors, sys::ISERD_SIM_CUT, Duration::ZERO).await?;
        }
        sleep(duration / 2).await;
        self.set_store(false, Duration::ZERO).await
    }

    /// Some writes stay in the store while their sessions are cut, and later ones overtake them.
    async fn stick_writes(
        &mut self,
        duration: Duration,
        downtime: Duration,
    ) -> Result<(), Failure> {
        info!("FAULT: writes take {duration:?}");
        self.stuck_writes += 1;
        self.set_store(false, duration).await?;
        sleep(duration / 4).await;
        self.set_store(false, Duration::ZERO).await?;
        let (doors, downtime) = (
            self.some_doors(),
            self.dice.pick(&[Duration::ZERO, downtime]),
        );
        outage(self.world, &doors, sys::ISERD_SIM_CUT, downtime).await?;
        sleep(duration).await;
        Ok(())
    }

    /// While writes are stranded, the export loses all paths but one, or is removed. Then it is restored.
    async fn reload(&mut self, workload: &Workload, lateness: Duration) -> Result<(), Failure> {
        self.reloads += 1;
        let (all, stranded) = (self.world.doors.clone(), self.some_doors());
        // A removal gives up the journal, and with it any promise about the target's cache.
        let removes = self.world.scenario.durability != "replay" && self.dice.one_in(2);
        let kept = Vec::from_iter((!removes).then(|| self.dice.pick(&all)));
        workload.may_fail.set(workload.may_fail.get() || removes);
        outage(self.world, &stranded, sys::ISERD_SIM_SILENCE, lateness).await?;
        sleep(lateness / 4).await;
        outage(self.world, &stranded, sys::ISERD_SIM_STRAND, lateness / 2).await?;
        for doors in [kept, all] {
            sleep(self.dice.up_to(lateness / 4)).await;
            info!("FAULT: a reload leaves the export {} paths", doors.len());
            self.user.reload(&doors).await?;
        }
        workload.volume.replace(self.user.device.volume.clone());
        Ok(())
    }

    async fn swap(&mut self, duration: Duration) -> Result<(), Failure> {
        self.swaps += 1;
        let doors = self.some_doors();
        for taken in [&doors[..], &[]] {
            info!("FAULT: {} of the paths lead to another disk", taken.len());
            self.world.give_impostor(taken).await?;
            outage(self.world, &doors, sys::ISERD_SIM_CUT, Duration::ZERO).await?;
            sleep(duration / 2).await;
        }
        Ok(())
    }

    async fn strike(&mut self, workload: &Workload) -> Result<(), Failure> {
        let scenario = &self.world.scenario;
        let longest = self.dice.pick(&[LONGEST_OUTAGE / 10, LONGEST_OUTAGE]);
        let (long, late) = (
            self.dice.up_to(longest),
            self.dice.up_to(scenario.lateness()),
        );
        let (crashes, swaps) = (scenario.survives_crashes(), scenario.swaps);
        let (is_late, reloads) = (scenario.ends_sessions_late, scenario.reloads);
        let doors = self.some_doors();
        if is_late && self.dice.one_in(2) {
            return self.stick_writes(late, long).await;
        }
        if reloads && self.dice.one_in(3) {
            return self.reload(workload, late).await;
        }
        match self.dice.below(8) {
            0 => outage(self.world, &doors, sys::ISERD_SIM_CUT, long).await,
            1 => outage(self.world, &doors, sys::ISERD_SIM_SILENCE, late).await,
            2 => self.stall_store(late).await,
            3 | 4 if crashes => {
                self.crashes += 1;
                crash(self.world, long).await
            }
            5 | 6 if swaps => {
                workload.may_fail.set(true);
                self.swap(long).await
            }
            _ => outage(self.world, &doors, sys::ISERD_SIM_STRAND, late).await,
        }
    }

    /// Leaves the delays on. The last faults may last beyond `until`.
    pub async fn rage(&mut self, workload: &Workload, until: Instant) -> Result<(), Failure> {
        self.set_store(false, Duration::ZERO).await?;
        self.set_fault_rate(self.world.scenario.fault_rate).await?;
        loop {
            sleep(self.dice.up_to(Duration::from_secs(12))).await;
            if Instant::now() >= until {
                return self.set_fault_rate(0).await;
            }
            self.strike(workload).await?;
        }
    }
}
