//! All LUNs but the first hang together. What each may keep of a session then adds up.

use std::rc::Rc;

use futures_util::future::try_join_all;
use iserd::engine::SimSickness;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::clients::Flood;
use super::{ONSET, SickRun, UNCHECKED, holding, sickness_of};
use crate::bounds::{HEALTHY, OVERDUE, RECLAIM, RECOVERY};
use crate::client::FrontEnd;
use crate::nbd::{Command, Request};
use crate::rng::Rng;
use crate::run::Failure;
use crate::scenario::Shortage;
use crate::workload::Workload;

pub const KINDS: [&str; 3] = [FULL_BUFFERS, FULL_WINDOW, FULL_TAGS];
const FULL_BUFFERS: &str = "stuck stores that keep all buffers";
const FULL_WINDOW: &str = "stuck stores that fill the window";
const FULL_TAGS: &str = "mute LUNs that keep all tags";

impl SickRun<'_> {
    /// The stores keep the floods' commands. No healthy client uses those blocks.
    async fn stick_stores(&self, kind: &'static str) -> Result<(), Failure> {
        info!("FAULT: {kind} for {:?}", self.duration);
        for progress in &self.progress[1..] {
            progress.excuse(self.duration + RECOVERY);
        }
        let every_lun = sickness_of(SimSickness::EVERY_LUN, self.duration);
        let sickness = SimSickness {
            start: UNCHECKED as u64,
            ignores_aborts: (kind != FULL_TAGS).into(),
            ..holding(every_lun, self.duration)
        };
        let symptoms = self.world.fabric.sicken(&sickness).await?;
        self.world.count(kind, (symptoms.held > 0).into());
        Ok(())
    }

    /// Large reads take the memory of both ends.
    pub(super) async fn fill_buffers(&self, mut rng: Rng) -> Result<(), Failure> {
        sleep(rng.up_to(ONSET)).await;
        let stuck = 1..self.world.scenario.luns;
        self.progress(0).allow(self.duration, OVERDUE);
        let floods = stuck.map(|lun| self.flood_with(lun, Flood::Buffers, rng.fork()));
        tokio::try_join!(biased; self.stick_stores(FULL_BUFFERS), try_join_all(floods))?;
        Ok(())
    }

    /// One read of each stuck LUN takes the whole window. LUN 0 is idle until then, so that the initiator
    /// keeps no place for it.
    pub(super) async fn fill_window(&self, mut rng: Rng) -> Result<Vec<Rc<Workload>>, Failure> {
        let scenario = &self.world.scenario;
        let read = [Request::new(Command::Read, UNCHECKED, scenario.block_size)];
        let reads = (1..scenario.luns).map(|lun| self.send_all(lun, FrontEnd::Calls, &read));
        let client = self.connect(0, FrontEnd::pick(&mut rng))?;
        let mut workload = Workload::new(client, scenario, 0, 0);
        workload.progress = Some(self.progress[0].clone());
        let mut kind = FULL_WINDOW;
        if scenario.shortage == Some(Shortage::Tags) {
            kind = FULL_TAGS;
            self.progress(0).allow(self.duration, RECLAIM);
        } else if scenario.queues > 1 {
            // Reads that time out move to another queue, and fill its window when LUN 0 is under way.
            self.progress(0).allow(self.duration, OVERDUE);
        }
        let until = Instant::now() + self.duration;
        let healthy = async {
            sleep(ONSET + rng.up_to(ONSET)).await;
            workload.work_steadily(rng, HEALTHY, until).await
        };
        tokio::try_join!(biased; self.stick_stores(kind), try_join_all(reads), healthy)?;
        Ok(vec![Rc::new(workload)])
    }
}
