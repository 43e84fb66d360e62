//! Runs a reservation command on an export. It runs in its client's task, so nothing else waits for it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::actions::Survey;
use super::nexus::read_keys;
use super::{DiskRegistration, LinkNexus};
use crate::config::Durability;
use crate::control::reservation::{Action, RegisteredKey, Report};
use crate::initiator::{Export, Failure};

/// A cluster unfences a node as soon as it has booted, when its logins may still be under way.
const PATH_TIMEOUT: Duration = Duration::from_secs(10);
const PATH_POLL: Duration = Duration::from_millis(100);
const PROMPT: Duration = Duration::from_secs(1);
/// For an earlier command on the same disk.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);

pub type PathsRequest = oneshot::Sender<LentPaths>;

pub struct LentPaths {
    /// `None` until the export has a disk.
    pub disk: Option<Arc<DiskRegistration>>,
    /// Those that lead to it, best first.
    pub paths: Vec<LinkNexus>,
    pub is_identified: bool,
    /// The reservation is being moved to one of them. Until then LIO refuses them all.
    pub is_moving: bool,
}

/// Otherwise each step of a fence would wait for a path that is connected but mute.
async fn prompt_ones_first(paths: Vec<LinkNexus>) -> Vec<LinkNexus> {
    let tried = paths.into_iter().map(|nexus| async {
        let is_slow = timeout(PROMPT, read_keys(&nexus)).await.is_err();
        (is_slow, nexus)
    });
    let mut tried = join_all(tried).await;
    tried.sort_by_key(|(is_slow, _)| *is_slow);
    Vec::from_iter(tried.into_iter().map(|(_, nexus)| nexus))
}

fn warnings(action: Action, before: Option<&Survey<LinkNexus>>, after: &Report) -> Vec<String> {
    let was_reserved = before.is_some_and(|lun| lun.reservation.is_some());
    let warning = match (action, after.reservation) {
        (Action::Register { .. }, _) if after.registration.as_ref().is_some_and(|it| !it.aptpl) => {
            "the LUN refuses APTPL, so a power loss of its target will fence every host"
        }
        (Action::Preempt { .. }, None) => {
            "the LUN has no reservation, so the target lets any host write; run `iserd reservation reserve`"
        }
        (Action::Unregister, None) if was_reserved => {
            "the reservation has ended with this host's key; make it again on another host"
        }
        _ => return Vec::new(),
    };
    vec![warning.into()]
}

impl Export {
    /// Returns once the export's task has applied the registration as it is now.
    async fn borrow_paths(&self) -> Result<LentPaths, Failure> {
        let (request, answer) = oneshot::channel();
        // If this fails, so does the answer.
        let _ = self.paths_requests.send(request).await;
        (answer.await).map_err(|_| Failure::transient("it has been removed"))
    }

    async fn await_paths(&self) -> Result<(Arc<DiskRegistration>, LentPaths), Failure> {
        let deadline = Instant::now() + PATH_TIMEOUT;
        loop {
            let mut lent = self.borrow_paths().await?;
            let is_late = Instant::now() >= deadline;
            let is_ready = !lent.paths.is_empty() && (!lent.is_moving || is_late);
            if let Some(disk) = lent.disk.take().filter(|_| is_ready) {
                return Ok((disk, lent));
            }
            if is_late {
                let cause = self.view.borrow().last_error();
                let cause = cause.unwrap_or_else(|| "`iserd status` says why".into());
                return Err(Failure::transient(format_args!(
                    "it has no usable path: {cause}"
                )));
            }
            sleep(PATH_POLL).await;
        }
    }

    fn check_key_can_be_kept(&self, lent: &LentPaths) -> Result<(), Failure> {
        if self.view.borrow().config.options.durability == Durability::Replay {
            return Err(Failure::lasting(
                "a replay would undo the writes of other hosts; choose another `durability` for a shared LUN",
            ));
        }
        match lent.is_identified {
            true => Ok(()),
            false => Err(Failure::transient(
                "its disk's identity cannot be read, so a key cannot be tied to it; check the target",
            )),
        }
    }

    pub async fn reservation(&self, action: Action) -> Result<Report, Failure> {
        let (disk, lent) = self.await_paths().await?;
        if matches!(action, Action::Register { .. }) {
            self.check_key_can_be_kept(&lent)?;
        }
        let _turn = match action {
            Action::Show => None,
            _ => Some(timeout(TURN_TIMEOUT, disk.commands.lock()).await.map_err(|_| {
                Failure::transient("an earlier reservation command has not ended; check the target's store")
            })?),
        };
        let paths = prompt_ones_first(self.borrow_paths().await?.paths).await;
        let mut before = None;
        if action != Action::Show {
            before = disk.inspect(&paths).await.ok();
            // If the host has been preempted, its held writes must have failed before it registers again.
            self.borrow_paths().await?;
            disk.perform(&paths, action).await?;
        }
        let after = disk.inspect(&paths).await;
        self.borrow_paths().await?;
        let mut report = Report {
            export: self.view.borrow().config.name.clone(),
            registration: disk.record().map(|record| record.report()),
            reservation: None,
            generation: 0,
            keys: Vec::new(),
            warnings: Vec::new(),
        };
        match after {
            Ok(mut lun) => {
                lun.keys.keys.sort();
                let same_keys = lun.keys.keys.chunk_by(|a, b| a == b);
                report.keys = Vec::from_iter(same_keys.map(|same| RegisteredKey {
                    key: same[0],
                    registrations: same.len(),
                }));
                (report.reservation, report.generation) = (lun.reservation, lun.keys.generation);
                report.warnings = warnings(action, before.as_ref(), &report);
            }
            // A LUN that has no reservations must not keep a host from giving its key up.
            Err(cause) if action == Action::Unregister && !cause.transient => {
                report.warnings.push(cause.message);
            }
            Err(cause) => return Err(cause),
        }
        Ok(report)
    }
}
