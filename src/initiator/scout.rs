//! The tasks behind `[[discover]]`: they keep learning what a portal offers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Failure;
use super::backoff::Backoff;
use super::discovery::{FoundTarget, find_targets};
use super::naming::UniqueIdentity;
use super::probe::{Prober, disks_among};
use super::session::{Session, Up};
use super::transport::Caller;
use crate::config::Discover;
use crate::proto::scsi::Ambiguity;

/// Nothing announces a new target, and an idle session may not hear of a new LUN.
const INTERVAL: Duration = Duration::from_secs(60);

/// How discovery at a portal is going.
#[derive(Clone, Default)]
pub struct Progress {
    /// Whether the latest round succeeded.
    pub works: bool,
    /// Why it does not work, or else why it last did not.
    pub last_error: Option<String>,
}

/// Reports the portal's targets after each round that succeeds.
pub async fn watch_portal(
    caller: Arc<Caller>,
    section: Discover,
    progress: watch::Sender<Progress>,
    report: impl Fn(Vec<FoundTarget>),
) {
    let (portal, chap) = (&section.portal, section.discovery_chap.as_ref());
    let mut backoff = Backoff::default();
    let mut logged = Vec::new();
    loop {
        let (warnings, pause) =
            match find_targets(&caller, portal, &section.options.session, chap).await {
                Ok(found) => {
                    backoff = Backoff::default();
                    progress.send_modify(|now| now.works = true);
                    report(found.targets);
                    (found.warnings, INTERVAL)
                }
                Err(failure) => {
                    progress.send_replace(Progress {
                        works: false,
                        last_error: Some(failure.message.clone()),
                    });
                    (vec![failure.message.clone()], backoff.after(&failure))
                }
            };
        for warning in warnings.iter().filter(|warning| !logged.contains(*warning)) {
            warn!("discovery at {portal}: {warning}");
        }
        logged = warnings;
        sleep(pause).await;
    }
}

/// The disks of a session, by number.
pub type Luns = BTreeMap<u16, UniqueIdentity>;

/// A disk whose identity cannot be read keeps the one that is `known`, or else counts as having none.
async fn scan(up: &Up, known: &Luns) -> Result<Luns, Failure> {
    let mut luns = Luns::new();
    for (number, lun) in disks_among(&up.link, up.luns.as_deref()).await? {
        let mut prober = Prober::new(&up.link, lun);
        let identity = match prober.nameplate().await {
            Ok(nameplate) => nameplate.unique_identity(),
            Err(_) => {
                // If this fails too, the fault is the session's and not the LUN's.
                prober.inquiry().await?;
                known
                    .get(&number)
                    .cloned()
                    .unwrap_or(Err(Ambiguity::Absent))
            }
        };
        luns.insert(number, identity);
    }
    Ok(luns)
}

/// Reports a session's disks whenever they may have changed.
pub async fn watch_luns(session: Arc<Session>, mut known: Luns, report: impl Fn(Luns)) {
    let mut state = session.state.clone();
    loop {
        let up = state.borrow_and_update().up.clone();
        if let Some(up) = up
            && let Ok(luns) = scan(&up, &known).await
        {
            known = luns;
            report(known.clone());
        }
        match timeout(INTERVAL, state.changed()).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return,
            Err(_) => session.relist(),
        }
    }
}
