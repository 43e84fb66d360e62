//! The task that drives one path's [`Checker`], and reports each result to the export.

use std::mem::replace;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::PathId;
use super::checker::{Checker, CheckerAction, ProbeResult};
use crate::config::LunAddress;
use crate::engine::{RouteIndex, RouteInvalidations};
use crate::initiator::Failure;
use crate::initiator::probe::{Disk, Prober, find_lun};
use crate::initiator::reservation::Registrar;
use crate::initiator::session::{Session, SessionLink};
use crate::proto::scsi::LunId;

/// An idle host gets no unit attention, and would not learn that it has been preempted.
const REGISTRATION_POLL: Duration = Duration::from_secs(10);
const REPROBE_PAUSE: Duration = Duration::from_millis(20);
const REGISTRATION_RETRY: Duration = Duration::from_secs(2);

/// The link and LUN on which a probe was answered: SCSI's I_T_L nexus.
pub struct Nexus {
    pub link: SessionLink,
    pub lun: LunId,
    /// The route's count when the check began. The volume refuses the route if it has risen since.
    pub invalidations: u32,
    /// The check met a unit attention.
    pub was_reset: bool,
    /// With this, the core can check for a swapped disk by itself.
    pub identity_page: Vec<u8>,
    /// Why the host's key could not be registered there.
    pub unregistered: Option<String>,
}

pub struct PathReport {
    pub id: PathId,
    pub result: ProbeResult,
    /// Always present with a result that is ready or inactive.
    pub nexus: Option<Nexus>,
}

pub struct PathTask {
    pub id: PathId,
    pub session: Arc<Session>,
    pub address: LunAddress,
    pub route: RouteIndex,
    /// Those of the route's queue. Each notification asks for another check, even if the counts are the same.
    pub invalidations: watch::Receiver<RouteInvalidations>,
    pub reports: mpsc::Sender<PathReport>,
    pub registrar: Registrar,
}

impl PathTask {
    /// Has the nexus registered, if the host has a key for its disk. Returns when to check the path
    /// again, which is soon if the LUN may now answer a probe differently.
    async fn admit(&self, disk: &Disk, nexus: &mut Nexus, has_changed: bool) -> Option<Duration> {
        let registration = self.registrar.of(&disk.info, &self.address);
        registration.record()?;
        let on = (self.registrar).nexus(&self.session, &nexus.link.link, nexus.lun);
        let admitted = registration
            .admit(&on, has_changed || nexus.was_reset)
            .await;
        nexus.was_reset |= on.has_met_attention();
        nexus.unregistered = admitted.as_ref().err().map(Failure::to_string);
        Some(match admitted {
            Err(_) => REGISTRATION_RETRY,
            Ok(is_new) if is_new || on.has_met_attention() => REPROBE_PAUSE,
            Ok(_) => REGISTRATION_POLL,
        })
    }

    async fn check(
        &self,
        checker: &mut Checker,
        link: SessionLink,
        counts: RouteInvalidations,
    ) -> Result<(ProbeResult, Option<Nexus>), Failure> {
        checker.begin_check(Instant::now(), self.route.of(&counts.stops));
        let lun = find_lun(link.luns.as_deref(), self.address.lun)?;
        let mut prober = Prober::new(&link.link, lun);
        let result = loop {
            let readiness = prober.probe().await?;
            let is_logged = match checker.handle_probe(Instant::now(), readiness) {
                CheckerAction::Report(result) => break result,
                CheckerAction::StartUnit { is_logged } => is_logged,
            };
            let (at, answer) = (&self.address, prober.start().await?);
            match answer.is_good() {
                true if is_logged => info!("{at} was stopped, and has been sent START UNIT"),
                false if is_logged => warn!("{at} is stopped, and START UNIT failed: {answer}"),
                _ => {}
            }
            checker.handle_start(answer);
        };
        let nexus = Nexus {
            was_reset: prober.met_attention,
            identity_page: prober.identity_page,
            unregistered: None,
            invalidations: self.route.of(&counts.counts),
            link,
            lun,
        };
        Ok((result, Some(nexus)))
    }

    pub async fn run(mut self) {
        let (id, session) = (self.id, self.session.clone());
        let mut checker = Checker::new(self.route.of(&self.invalidations.borrow().stops));
        let mut admitted_at = self.route.of(&self.invalidations.borrow().counts);
        loop {
            let (changed, relisted) = (session.changed(), session.relisted());
            let state = session.state.borrow().clone();
            let counts = *self.invalidations.borrow_and_update();
            let is_up = state.up.is_some();
            let (result, mut nexus) = match state.up {
                None if state.last_error.is_none() => (ProbeResult::Unknown, None),
                None => (checker.handle_session_down(), None),
                Some(link) => (self.check(&mut checker, link, counts).await)
                    .unwrap_or_else(|failure| (ProbeResult::Failed(failure), None)),
            };
            // A unit attention or an unusable LUN may mean that the target's LUNs have changed.
            if is_up && (result.disk().is_none() || nexus.as_ref().is_some_and(|on| on.was_reset)) {
                session.relist();
            }
            let is_ready = result.disk().is_some();
            let mut next = checker.next_check(Instant::now(), &result);
            if let Some((disk, nexus)) = result.disk().zip(nexus.as_mut()) {
                let has_changed = replace(&mut admitted_at, nexus.invalidations) != admitted_at;
                let pause = self.admit(disk, nexus, has_changed).await;
                next = next
                    .into_iter()
                    .chain(pause.map(|it| Instant::now() + it))
                    .min();
            }
            if (self.reports.send(PathReport { id, result, nexus }).await).is_err() {
                return;
            }
            tokio::select! {
                biased;
                () = changed => {}
                () = relisted, if !is_ready => {}
                Ok(()) = self.invalidations.changed() => {}
                () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
            }
        }
    }
}
