//! A path that stays logged in and answers pings and probes, but serves reads and writes badly.

use std::io;
use std::time::Duration;

use iserd::engine::{SimSickness, nanoseconds};
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{BLOCK, BUSY, SickRun, TASK_SET_FULL, UNCHECKED, holding, sickness_of, with_sense};
use crate::bounds::{
    ABORT, FAULTS_UNTIL_SICK, FIRST_REST, HEALTHY, LAG, MUTE_PATH, RECOVERY, REFUSING_PATH,
    SLOW_PATH, TRIES_WHILE_BUSY,
};
use crate::client::FrontEnd;
use crate::nbd::{Command, Request};
use crate::rng::Rng;
use crate::run::Failure;
use crate::scenario::Transport;

const ABORTED_COMMAND: [u8; 3] = [0x0b, 0x00, 0x00];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Slow,
    Mute,
    Busy,
    Full,
    Aborting,
    /// It passes every test READ, so it keeps coming back.
    AbortingWrites,
}

pub const KINDS: [Kind; 6] = [
    Kind::Slow,
    Kind::Mute,
    Kind::Busy,
    Kind::Full,
    Kind::Aborting,
    Kind::AbortingWrites,
];

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Slow => "slow paths",
            Self::Mute => "mute paths",
            Self::Busy => "paths that answer BUSY",
            Self::Full => "paths that answer TASK SET FULL",
            Self::Aborting => "paths that answer ABORTED COMMAND",
            Self::AbortingWrites => "paths that relapse",
        }
    }
}

impl SickRun<'_> {
    /// The workers of an export's two clients may each have the three commands of an unaligned request.
    fn most_commands(&self) -> u32 {
        2 * 3 * self.world.scenario.workers
    }

    /// Each queue of each export learns by itself that the path is sick, while it may have all its commands there. After
    /// that it sends a test READ each second, and I/O only once those pass and the path has rested.
    fn most_refusals(&self, kind: Kind) -> u64 {
        let until_sick = FAULTS_UNTIL_SICK + u64::from(self.most_commands());
        let seconds = self.duration.as_secs() + 1;
        let relapses = u64::from((seconds / FIRST_REST.as_secs() + 1).ilog2());
        let of_one_export = match kind {
            Kind::AbortingWrites => until_sick + relapses,
            Kind::Aborting => until_sick + seconds,
            _ => (until_sick + 1) * TRIES_WHILE_BUSY + seconds,
        };
        of_one_export * u64::from(self.world.scenario.luns) * self.world.scenario.queues as u64
    }

    /// Once LUN 0's export has found the path sick, a write goes there only on trial: after test READs
    /// have passed, and after a rest that doubles each time. Test READs are no writes, so each second
    /// gets a copy of the sickness that counts only those. Returns how many the copies have refused.
    async fn watch_trials(&self, index: usize, sickness: SimSickness) -> Result<u64, Failure> {
        let (second, end) = (Duration::from_secs(1), Instant::now() + self.duration);
        let of_writes = SimSickness {
            duration: nanoseconds(second),
            lun: 0,
            spares_reads: 1,
            ..sickness
        };
        let (mut sick_since, mut rest, mut refused) = (None::<Instant>, FIRST_REST, 0);
        while Instant::now() + 2 * second < end {
            let start = Instant::now();
            let symptoms = self.world.fabric.sicken(&of_writes).await?;
            refused += symptoms.refused;
            let Some(since) = sick_since else {
                let record = self.host.volumes[0].stats().await?.routes[index];
                sick_since = (record.ongoing != 0).then_some(start);
                continue;
            };
            // Commands that were under way at the verdict may arrive in the next second.
            if symptoms.refused == 0 || start < since + 2 * second {
                continue;
            }
            if sickness.spares_reads == 0 {
                return Err("a sick path got a write, although it passes no test READ".into());
            }
            if since.elapsed() < rest {
                return Err(format!("a sick path got a write before its rest of {rest:?}").into());
            }
            (sick_since, rest) = (Some(start), 2 * rest);
        }
        Ok(refused)
    }

    /// A client that keeps reading must make its export leave the first path, if only for a long comparison.
    async fn read_until_left(&self) -> Result<(), Failure> {
        let (client, start) = (self.connect(0, FrontEnd::Calls)?, Instant::now());
        let mut lost = Duration::ZERO;
        while self.host.volumes[0].stats().await?.routes[0].ongoing == 0
            && start.elapsed() < 3 * SLOW_PATH / 2
        {
            let sent = Instant::now();
            let answer = client.run(Request::new(Command::Read, UNCHECKED, BLOCK));
            answer.await.map_err(io::Error::from_raw_os_error)?;
            lost += sent.elapsed();
            if lost > SLOW_PATH {
                return Err(format!("a client has waited {lost:?} for a slow path").into());
            }
            sleep(LAG / 5).await;
        }
        Ok(())
    }

    /// `is_alone` says that nothing else is sick.
    pub(super) async fn sicken_path(
        &self,
        kind: Kind,
        is_alone: bool,
        mut rng: Rng,
    ) -> Result<(), Failure> {
        let (ports, duration) = (&self.host.ports, self.duration);
        let index = if rng.one_in(4) { ports.len() - 1 } else { 0 };
        let mut path = sickness_of(SimSickness::EVERY_LUN, duration);
        path.initiator[..ports[index].len()].copy_from_slice(&ports[index]);
        path.initiator_length = ports[index].len().try_into()?;
        path.spares_reads = (kind == Kind::AbortingWrites).into();
        let delay = Duration::from_millis(rng.pick(&[100, 700]));
        let refusing = |status| SimSickness { status, ..path };
        let (sickness, to_leave) = match kind {
            Kind::Slow => (holding(path, delay), self.when_slow(delay)),
            // A write may wait for one on each other queue, and each queue finds the path mute by itself.
            Kind::Mute => (
                holding(path, duration),
                MUTE_PATH * self.world.scenario.queues.try_into()? + ABORT * self.most_commands(),
            ),
            Kind::Busy => (refusing(BUSY), REFUSING_PATH),
            Kind::Full => (refusing(TASK_SET_FULL), REFUSING_PATH),
            Kind::Aborting | Kind::AbortingWrites => {
                (with_sense(path, ABORTED_COMMAND), REFUSING_PATH)
            }
        };

        let tries = match kind {
            Kind::Slow | Kind::Mute => 0,
            Kind::Busy | Kind::Full => TRIES_WHILE_BUSY,
            Kind::Aborting | Kind::AbortingWrites => 1,
        };
        self.refusals.set((FAULTS_UNTIL_SICK * tries).try_into()?);
        // After each refusal, an unaligned request may have to read a block again.
        for lun in (0..self.world.scenario.luns).filter(|_| tries > 0) {
            self.add_to_backlog(lun, Duration::ZERO, FAULTS_UNTIL_SICK.try_into()?);
        }

        info!("FAULT: path {index} is {kind:?} for {duration:?}");
        let has_other_path = ports.len() > 1;
        self.was_all_mute.set(kind == Kind::Mute && !has_other_path);
        for progress in &self.progress {
            progress.allow_replays(HEALTHY);
            match has_other_path || kind == Kind::Slow {
                true => progress.allow(duration, to_leave),
                false => progress.excuse(duration + RECOVERY),
            }
        }
        let over = self.world.fabric.sicken(&sickness);
        let is_left = is_alone && has_other_path && kind != Kind::Slow;
        let mut refused = 0;
        // On SRP the sick port is that of every queue, and each tries the path at times of its own.
        let is_one_queue = self.world.scenario.queues == 1
            || self.world.scenario.transports[index] != Transport::Srp;
        if is_left && is_one_queue && matches!(kind, Kind::Aborting | Kind::AbortingWrites) {
            refused = self.watch_trials(index, sickness).await?;
        }
        if kind == Kind::Slow {
            for lun in 0..self.world.scenario.luns {
                self.add_to_backlog(lun, delay, 0);
                self.progress(lun).allow_replays(to_leave);
            }
            let carries_all = index == 0 && self.world.scenario.balance == "failover";
            if is_alone && has_other_path && carries_all && delay > LAG && duration > SLOW_PATH {
                self.read_until_left().await?;
            }
        }
        let symptoms = over.await?;
        refused += symptoms.refused;
        let was_met = symptoms.held + refused > 0;
        self.world.count(kind.name(), was_met.into());
        if !is_left {
            return Ok(());
        }
        let pauses = self.progress(0).pauses();
        if kind == Kind::Mute && pauses as usize > self.world.scenario.queues {
            return Err(format!("one sick path has held up an export {pauses} times").into());
        }
        if refused > self.most_refusals(kind) {
            return Err(format!("a sick path still got {refused} commands in {duration:?}").into());
        }
        Ok(())
    }
}
