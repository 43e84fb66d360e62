//! Changing a shared LUN's reservations, on its owner or on a standby.
//!
//! The change goes into the record, and every gateway adopts it from there. Its command is answered once the
//! owner enforces it, and once each other gateway has either adopted it or lost its lease.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::error;

use super::member::{Failed, LEASE_SECONDS, Member};
use super::messages::{Question, Role};
use super::record::Record;
use crate::engine::Error;
use crate::engine::disk::{Reservations, SaveOutcome};

/// Long enough for a takeover, and shorter than an initiator's usual timeout.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(20);
const CONFIRM_POLL: Duration = Duration::from_millis(50);

impl Member {
    pub async fn save_reservations(&self) -> Failed {
        let lun = &self.shared.lun;
        loop {
            let changed = lun.unsaved_reservations().await?;
            lun.reservations_saved(self.save(&changed).await?);
        }
    }

    async fn save(&self, changed: &Reservations) -> Result<SaveOutcome, Error> {
        let revision = loop {
            let mut record = Record::read(&self.client).await?;
            let revision = record.change_reservations(changed);
            if revision.is_none() || record.write(&self.client).await? {
                break revision;
            }
        };
        self.refresh().await?;
        let Some(revision) = revision else {
            return Ok(SaveOutcome::Busy);
        };
        let deadline = Instant::now() + CONFIRM_TIMEOUT;
        while !self.is_in_force(revision).await? {
            if Instant::now() >= deadline {
                let name = &self.shared.name;
                error!(
                    "{name}: a change of reservations is saved, but has failed since no owner confirms it"
                );
                return Ok(SaveOutcome::Failed);
            }
            sleep(CONFIRM_POLL).await;
        }
        Ok(SaveOutcome::Done)
    }

    async fn is_in_force(&self, revision: u32) -> Result<bool, Error> {
        let answers = self
            .ask(Question::ReservationsChanged, LEASE_SECONDS)
            .await?;
        let mut peers = answers.iter().map(|it| &it.from);
        let have_all_adopted = peers.clone().all(|it| it.revision >= revision);
        // An owner that does not answer may have writes of a preempted host, until it is blocklisted.
        let is_enforced = match &self.shared.state().recorded_owner {
            Some(owner) => peers.any(|it| {
                it.instance == owner.instance && it.role == Role::Owner && !it.is_aborting
            }),
            None => true,
        };
        Ok(have_all_adopted && is_enforced)
    }
}
