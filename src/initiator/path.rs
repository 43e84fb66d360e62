//! One path of one export: a task that looks at the LUN whenever it may have changed.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::Failure;
use super::backoff::Backoff;
use super::probe::{Disk, Prober, find_lun};
use super::session::{Session, Up};
use crate::proto::scsi::LunId;

/// For what a target need not announce: a change of ALUA state on an idle path, or on LIO another disk.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

/// The disk that a link led to.
pub struct Sighting {
    pub up: Up,
    pub lun: LunId,
    pub disk: Disk,
    pub withdrawals: u32,
    pub was_reset: bool,
}

pub enum Finding {
    /// The session has not yet tried to log in, or the LUN has not yet been looked at.
    Unknown,
    SessionDown,
    Unusable(Failure),
    Seen(Box<Sighting>),
}

pub struct Report {
    pub watcher: u64,
    pub finding: Finding,
}

pub struct Watcher {
    pub id: u64,
    pub session: Arc<Session>,
    pub lun: u16,
    /// The route's count of withdrawals. Any change or touch asks for another look.
    pub withdrawals: watch::Receiver<u32>,
    pub reports: mpsc::Sender<Report>,
}

impl Watcher {
    async fn look(&self, up: Up, withdrawals: u32) -> Result<Sighting, Failure> {
        let lun = find_lun(up.luns.as_deref(), self.lun)?;
        let mut prober = Prober::new(&up.link, lun);
        let disk = prober.disk().await?;
        Ok(Sighting {
            was_reset: prober.met_attention,
            up,
            lun,
            disk,
            withdrawals,
        })
    }

    pub async fn run(mut self) {
        let session = self.session.clone();
        let mut backoff = Backoff::default();
        loop {
            let news = session.changed.notified();
            let current = session.state.borrow().clone();
            let withdrawals = *self.withdrawals.borrow_and_update();
            let mut again = None;
            let finding = match current.up {
                None if current.last_error.is_none() => Finding::Unknown,
                None => Finding::SessionDown,
                Some(up) => match self.look(up, withdrawals).await {
                    Ok(sighting) => {
                        backoff = Backoff::default();
                        let disk = &sighting.disk;
                        again = (disk.access.is_some() || disk.nameplate.inquiry.swaps_silently())
                            .then_some(POLL_INTERVAL);
                        if sighting.was_reset {
                            self.session.relist();
                        }
                        Finding::Seen(sighting.into())
                    }
                    Err(failure) => {
                        again = Some(backoff.after(&failure));
                        self.session.relist();
                        Finding::Unusable(failure)
                    }
                },
            };
            let report = Report {
                watcher: self.id,
                finding,
            };
            if self.reports.send(report).await.is_err() {
                return;
            }
            tokio::select! {
                biased;
                () = news => {}
                Ok(()) = self.withdrawals.changed() => {}
                () = sleep(again.unwrap_or_default()), if again.is_some() => {}
            }
        }
    }
}
