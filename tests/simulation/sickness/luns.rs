//! A LUN that is sick on every path.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use futures_util::future::try_join_all;
use iserd::engine::{SimSickness, SimulateArgs, nanoseconds};
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{
    BAD, BLOCK, BUSY, MEDIUM_ERROR, SickRun, TASK_SET_FULL, UNCHECKED, holding, sickness_of,
    with_sense,
};
use crate::bounds::{HEALTHY, LEAST_SHARE, LIO_ERROR, RECOVERY, STALL};
use crate::client::FrontEnd;
use crate::nbd::{Command, Request};
use crate::rng::Rng;
use crate::run::Failure;

/// NOT READY, LOGICAL UNIT COMMUNICATION FAILURE: what LIO answers to any error of its store.
const LIO_SENSE: [u8; 3] = [0x02, 0x08, 0x00];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Slow,
    /// It answers only aborts and probes.
    Mute,
    /// Its store has the commands, so they cannot be aborted.
    Stuck,
    /// Its store keeps the commands of the first seconds, and would let later ones overtake them.
    PartlyStuck,
    Unmapped,
    Busy,
    /// It has a short queue, and refuses what does not fit.
    Shallow,
    MediumError,
    LioError,
}

pub const KINDS: [Kind; 9] = [
    Kind::Slow,
    Kind::Mute,
    Kind::Stuck,
    Kind::PartlyStuck,
    Kind::Unmapped,
    Kind::Busy,
    Kind::Shallow,
    Kind::MediumError,
    Kind::LioError,
];

impl Kind {
    pub fn ignores_aborts(self) -> bool {
        matches!(self, Self::Stuck | Self::PartlyStuck)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Slow => "slow LUNs",
            Self::Mute => "mute LUNs",
            Self::Stuck => "stuck stores",
            Self::PartlyStuck => "partly stuck stores",
            Self::Unmapped => "unmapped LUNs",
            Self::Busy => "LUNs that answer BUSY",
            Self::Shallow => "LUNs with a short queue",
            Self::MediumError => "bad blocks with a medium error",
            Self::LioError => "bad blocks with LIO's error",
        }
    }
}

impl SickRun<'_> {
    /// An unaligned write needs four commands and a flush, and waits for those of the client's other workers
    /// that it overlaps.
    pub(super) fn commands_in_a_row(&self) -> u32 {
        5 * self.world.scenario.workers
    }

    /// How much longer a request may take if each command takes `delay`.
    pub(super) fn when_slow(&self, delay: Duration) -> Duration {
        delay * self.commands_in_a_row()
    }

    /// Returns whether any command met the sickness.
    async fn suffer(&self, sickness: SimSickness) -> Result<bool, Failure> {
        let symptoms = self.world.fabric.sicken(&sickness).await?;
        Ok(symptoms.held + symptoms.refused > 0)
    }

    async fn stick_store(&self, lun: u16, rng: &mut Rng) -> Result<bool, Failure> {
        let (disk, normal) = (
            &self.world.disks[usize::from(lun)],
            self.world.normal_store(rng),
        );
        let stalled = SimulateArgs {
            stalled: 1,
            ..normal
        };
        disk.simulate(&stalled).await?;
        let sickness = SimSickness {
            ignores_aborts: 1,
            ..holding(sickness_of(lun, self.duration), self.duration)
        };
        let was_met = self.suffer(sickness).await?;
        disk.simulate(&normal).await?;
        Ok(was_met)
    }

    async fn stick_first_writes(&self, lun: u16, rng: &mut Rng) -> Result<bool, Failure> {
        let (disk, normal) = (
            &self.world.disks[usize::from(lun)],
            self.world.normal_store(rng),
        );
        let first = self.duration / 8;
        let slow = SimulateArgs {
            write_delay: nanoseconds(self.duration - first),
            ..normal
        };
        disk.simulate(&slow).await?;
        sleep(first).await;
        disk.simulate(&normal).await?;
        sleep(self.duration - first).await;
        Ok(true)
    }

    async fn unmap(&self, lun: u16) -> Result<bool, Failure> {
        self.world.set_mapped(lun, false).await?;
        sleep(self.duration).await;
        self.world.set_mapped(lun, true).await?;
        Ok(true)
    }

    /// The export can do nothing but wait, and so takes what it can of all that it shares.
    async fn hang(&self, lun: u16, kind: Kind, mut rng: Rng) -> Result<bool, Failure> {
        self.progress(lun).excuse(self.duration + RECOVERY);
        let (whole, flood) = (sickness_of(lun, self.duration), self.flood(lun, rng.fork()));
        let sickness = async {
            match kind {
                Kind::Mute => self.suffer(holding(whole, self.duration)).await,
                Kind::Stuck => self.stick_store(lun, &mut rng).await,
                Kind::PartlyStuck => self.stick_first_writes(lun, &mut rng).await,
                Kind::Unmapped => self.unmap(lun).await,
                _ => {
                    self.suffer(SimSickness {
                        status: BUSY,
                        ..whole
                    })
                    .await
                }
            }
        };
        Ok(tokio::try_join!(biased; sickness, flood)?.0)
    }

    async fn slow_down(&self, lun: u16, rng: &mut Rng) -> Result<bool, Failure> {
        let delay = Duration::from_millis(rng.pick(&[100, 700, 2000]));
        // A command meets the latest sickness first, so an earlier one's refusals are slow too.
        let extra = self.when_slow(delay) + self.refusals.get() * delay;
        // A LUN that is this slow counts as stalled, so its commands may be aborted for others.
        let tries = if delay > STALL { 2 } else { 1 };
        self.progress(lun).allow(self.duration, tries * extra);
        self.add_to_backlog(lun, delay, 0);
        self.progress(lun).allow_replays(HEALTHY + tries * extra);
        let slow = holding(sickness_of(lun, self.duration), delay);
        self.suffer(slow).await
    }

    /// A client at full depth gets the LUN's whole speed, and its requests take turns.
    async fn shorten_queue(&self, lun: u16, checks: bool, rng: &mut Rng) -> Result<bool, Failure> {
        const DEPTH: u32 = 128;
        const ROUNDS: u32 = 4;
        let (room, service) = (rng.pick(&[4, 8, 16]), Duration::from_millis(20));
        let sickness = SimSickness {
            room,
            status: rng.pick(&[TASK_SET_FULL, TASK_SET_FULL, BUSY]),
            ..holding(sickness_of(lun, self.duration), service)
        };
        let over = self.world.fabric.sicken(&sickness);
        let (client, progress) = (self.connect(lun, FrontEnd::Nbd)?, self.progress(lun));
        // The LUN serves a round in `DEPTH / room` turns. Half of its queue may be unused.
        let round = 2 * service * DEPTH / room;
        progress.allow(self.duration, self.when_slow(round));
        self.add_to_backlog(lun, Duration::ZERO, ROUNDS * DEPTH / LEAST_SHARE);
        let (sent, ended, most_passed) = (Cell::new(0), Cell::new(0), Cell::new(0));
        let worker = async || {
            for _ in 0..ROUNDS {
                let place = sent.replace(sent.get() + 1);
                let read = Request::new(Command::Read, UNCHECKED, BLOCK);
                let answer = progress.watch(client.run(read)).await;
                let answer =
                    answer.map_err(|late| format!("LUN {lun}: a deep client's {read} {late}"))?;
                answer.map_err(|error| {
                    format!("LUN {lun}: a deep client's {read} failed: {error}")
                })?;
                let passed = u32::saturating_sub(ended.replace(ended.get() + 1), place);
                most_passed.update(|most: u32| most.max(passed));
            }
            Ok::<_, Failure>(())
        };
        try_join_all((0..DEPTH).map(|_| worker())).await?;
        // The requests of the first round are equally old. Each session has a queue of its own.
        let sessions = self.world.portals.len() * self.world.scenario.queues;
        if checks && sessions == 1 && most_passed.get() > DEPTH {
            let count = most_passed.get();
            return Err(format!("LUN {lun}: {count} later requests passed a refused one").into());
        }
        // The first round finds the limit. After that only an attempt to raise the depth is refused, and
        // each queue makes its own.
        let symptoms = over.await?;
        let (served, refused) = (symptoms.held, symptoms.refused);
        let attempts = served / 2 * self.world.scenario.queues as u64;
        if checks && refused > u64::from(DEPTH) + attempts {
            return Err(
                format!("LUN {lun} had to refuse {refused} commands to serve {served}").into(),
            );
        }
        Ok(refused > 0)
    }

    /// The export's other requests keep their deadlines.
    async fn spoil_blocks(&self, lun: u16, sense: [u8; 3], rng: &mut Rng) -> Result<bool, Failure> {
        let longest_wait = if sense == LIO_SENSE {
            LIO_ERROR
        } else {
            HEALTHY
        };
        let until = Instant::now() + self.duration / 2;
        let bad = SimSickness {
            start: BAD as u64,
            end: (BAD + BLOCK) as u64,
            ..sickness_of(lun, Duration::MAX)
        };
        drop(self.world.fabric.sicken(&with_sense(bad, sense)));
        let client = self.connect(lun, FrontEnd::pick(rng))?;
        while Instant::now() < until {
            let request = match rng.one_in(3) {
                true => Request {
                    data: &[0; BLOCK],
                    ..Request::new(Command::Write, BAD, BLOCK)
                },
                false => Request::new(Command::Read, BAD - BLOCK, 3 * BLOCK),
            };
            let answer = self
                .progress(lun)
                .watch_for(longest_wait, client.run(request));
            let wrong = match answer.await {
                Ok(Err(libc::EIO)) => None,
                Ok(Err(error)) => Some(io::Error::from_raw_os_error(error).to_string()),
                Ok(Ok(_)) => Some("success".into()),
                Err(late) => Some(format!("no answer: it {late}")),
            };
            if let Some(wrong) = wrong {
                return Err(format!("LUN {lun}: {request}, on a bad block, got {wrong}").into());
            }
            sleep(rng.up_to(Duration::from_secs(2))).await;
        }
        Ok(true)
    }

    /// `is_undisturbed` says that every path stays healthy.
    pub(super) async fn sicken_lun(
        &self,
        lun: u16,
        kind: Kind,
        is_undisturbed: bool,
        mut rng: Rng,
    ) -> Result<(), Failure> {
        info!("FAULT: LUN {lun} is {kind:?} for {:?}", self.duration);
        let was_met = match kind {
            Kind::Slow => self.slow_down(lun, &mut rng).await?,
            Kind::Shallow => self.shorten_queue(lun, is_undisturbed, &mut rng).await?,
            Kind::MediumError => self.spoil_blocks(lun, MEDIUM_ERROR, &mut rng).await?,
            Kind::LioError => self.spoil_blocks(lun, LIO_SENSE, &mut rng).await?,
            Kind::Mute | Kind::Stuck | Kind::PartlyStuck | Kind::Unmapped | Kind::Busy => {
                self.hang(lun, kind, rng).await?
            }
        };
        self.world.count(kind.name(), was_met.into());
        Ok(())
    }
}
