//! Moves this host's reservation to a spare path, once the session that holds it carries no I/O.
//!
//! By the standard, the spare path just preempts the host's own key. LIO refuses that, like every write, from
//! the holder's other sessions to its portal group. So there the holder's session logs in through the spare
//! path's portal, as it would for a fence, and hands the reservation over.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{DiskRegistration, LinkNexus, Registrar};
use crate::config::LunAddress;
use crate::initiator::Failure;
use crate::initiator::probe::{LunInfo, Prober, find_lun};
use crate::initiator::session::{AlternatePortal, Session, SessionLink};

/// The session may first have to give up a login at its own portal.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// A session that may hold the reservation, and the disk's address there.
pub type Holder = (Arc<Session>, LunAddress);

pub struct Takeover {
    pub registrar: Registrar,
    pub disk: Arc<DiskRegistration>,
    /// These four are the spare path's.
    pub nexus: LinkNexus,
    pub session: Arc<Session>,
    pub link: SessionLink,
    pub info: LunInfo,
    pub holders: Vec<Holder>,
}

impl Takeover {
    async fn log_in(&self, session: &Session) -> Option<SessionLink> {
        let (sender, mut logins) = mpsc::unbounded_channel();
        let alternate = AlternatePortal {
            portal: self.link.portal.clone(),
            options: self.session.options(),
            login: self.link.login,
        };
        session.subscribe(&sender, vec![alternate], true);
        let mut link = session.state.borrow().up.clone();
        while link.is_none() {
            link = logins.recv().await?;
        }
        link
    }

    /// Fails unless that session held the reservation.
    async fn hand_over(&self, (session, address): &Holder) -> Option<()> {
        let name = self.session.initiator_port(&self.registrar.context.local)?;
        let link = self.log_in(session).await?;
        let lun = find_lun(link.luns.as_deref(), address.lun).ok()?;
        let info = Prober::new(&link.link, lun).info().await.ok();
        let port = info.filter(|info| *info == self.info)?.relative_port?;
        let holder = self.registrar.nexus(session, &link.link, lun);
        let moved = self.disk.hand_over(&holder, &self.nexus, port, &name);
        (moved.await == Ok(true)).then_some(())
    }

    pub async fn run(self) -> Result<(), Failure> {
        if self.disk.take_over(&self.nexus).await? {
            return Ok(());
        }
        let holders = (self.holders.iter()).filter(|(it, _)| it.target == self.session.target);
        let tries =
            holders.map(|holder| Box::pin(async { self.hand_over(holder).await.ok_or(()) }));
        let tries = Vec::from_iter(tries);
        if !tries.is_empty()
            && matches!(timeout(HANDOVER_TIMEOUT, select_ok(tries)).await, Ok(Ok(_)))
        {
            return Ok(());
        }
        Err(Failure::transient(
            "the target lets this host write only on the path that has reserved the LUN; restore that path, \
             or have another host preempt this one and register again",
        ))
    }
}
