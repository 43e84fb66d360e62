//! Keeps a link's list of LUNs current.
//!
//! REPORT LUNS goes to LUN 0, which may hang while the others work. So a session neither waits long for
//! the answer, nor ends for the lack of one.
//!
//! After a change every path probes its LUN again. While a script adds LUNs one by one, that would cost more
//! with each. So on a long list those probes are paced, and meanwhile a volume checks its disk before it uses it.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::debug;

use super::SessionLink;
use crate::engine::Link;
use crate::initiator::Failure;
use crate::initiator::probe::{Prober, list_luns};
use crate::proto::scsi::LunList;

/// After this, the link is used with the list that it has.
pub const LISTING_WAIT: Duration = Duration::from_secs(2);
/// The shortest time between two REPORT LUNS that the target has not asked for.
const LISTING_INTERVAL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);
/// A listing also fails when its link closes. That is to be noticed first.
const CLOSE_NOTICE: Duration = Duration::from_millis(100);
const CONTROLLER_WAIT: Duration = Duration::from_secs(1);
/// Up to this many LUNs are probed at every change.
const FEW_LUNS: usize = 32;
/// With more, this much time for each lies between two rounds of probes.
const PAUSE_FOR_EACH_LUN: Duration = Duration::from_millis(20);

/// Which of a session's paths probe their LUNs again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Probers {
    All,
    /// None if the list is the same.
    AllIfChanged,
    /// Those that are not ready.
    Waiting,
}

fn pause_between_probes(up: &SessionLink) -> Duration {
    match up.luns.as_ref().map_or(0, |list| list.luns.len()) {
        ..=FEW_LUNS => Duration::ZERO,
        count => PAUSE_FOR_EACH_LUN * u32::try_from(count).unwrap_or(u32::MAX),
    }
}

/// It only matters whether there is more than one. tgt lists a controller as LUN 0 beside a single disk.
async fn count_disks(link: &Link, list: &LunList) -> usize {
    if let (Some(first), 2) = (list.find(0), list.luns.len())
        && let Ok(Ok(inquiry)) = timeout(CONTROLLER_WAIT, Prober::new(link, first).inquiry()).await
        && !inquiry.is_disk()
    {
        return 1;
    }
    list.luns.len()
}

/// Returns the link with its LUNs listed anew.
pub async fn list(mut up: SessionLink) -> Result<SessionLink, Failure> {
    let luns = list_luns(&up.link).await?;
    if let Some(list) = &luns {
        up.link
            .set_listed_luns(count_disks(&up.link, list).await)
            .await?;
    }
    (up.luns, up.is_listed) = (luns.map(Arc::new), true);
    Ok(up)
}

/// Lists at once, whenever the target has `announced` a change, and when a user has `asked`.
pub async fn follow(
    mut up: SessionLink,
    announced: &Notify,
    asked: &Notify,
    publish: impl Fn(&SessionLink, Probers),
) -> Infallible {
    let probers = |must_notify| match must_notify {
        true => Probers::All,
        false => Probers::AllIfChanged,
    };
    let (mut must_notify, mut next_round, mut is_round_owed) = (true, Instant::now(), false);
    loop {
        let mut listing = pin!(list(up.clone()));
        let listed = match timeout(LISTING_WAIT, &mut listing).await {
            Ok(listed) => listed,
            Err(_) => {
                publish(&up, probers(std::mem::take(&mut must_notify)));
                listing.await
            }
        };
        let has_failed = listed.is_err();
        match listed {
            Ok(listed) => {
                must_notify |= listed.luns != up.luns;
                up = listed;
            }
            Err(failure) => {
                sleep(CLOSE_NOTICE).await;
                debug!("cannot list the LUNs at {}: {failure}", up.portal);
            }
        }
        if !must_notify {
            publish(&up, Probers::AllIfChanged);
        } else if Instant::now() < next_round && up.link.doubt_luns().await.is_ok() {
            publish(&up, Probers::Waiting);
            is_round_owed = true;
        } else {
            publish(&up, Probers::All);
            (next_round, is_round_owed) = (Instant::now() + pause_between_probes(&up), false);
        }
        must_notify = tokio::select! {
            biased;
            () = announced.notified() => true,
            () = sleep_until(next_round), if is_round_owed => true,
            () = async { sleep(LISTING_INTERVAL).await; asked.notified().await } => false,
            () = sleep(RETRY), if has_failed => false,
        };
    }
}
