//! Taking a LUN over, and giving it up.
//!
//! A new owner has the last owner blocklisted, takes the image's lock, puts itself into the record, and waits
//! out the last owner's lease. Only then does it serve. An owner that steps down spares it two of those steps.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::disputes::{Disputes, Tenure};
use super::election::{Decision, decide};
use super::member::{Failed, HEARTBEAT, LEASE, Member, failure};
use super::messages::{Question, Role};
use super::record::{Owner, Record};
use super::state::State;
use crate::engine::Error;
use crate::engine::ceph::LockHolder;
use crate::text::escape;

/// How long a round waits for each gateway.
const ROUND_SECONDS: u32 = 2;
/// An owner that has agreed to step down is fenced after this.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
const HANDOVER_POLL: Duration = Duration::from_millis(50);
/// After a failed takeover, which leaves other gateways time for theirs.
const RETRY: Duration = Duration::from_secs(4);

/// After these a client is of no more use, or a call of it may still take effect.
fn ends_client(error: &Error) -> bool {
    matches!(error.code, libc::ESHUTDOWN | libc::ETIMEDOUT)
}

impl Member {
    async fn set_role(&self, role: Role) -> Result<(), Error> {
        self.shared
            .update(|state| (state.own.role, state.error) = (role, None))
            .await
    }

    pub async fn hold_elections(&self) -> Failed {
        let shared = &self.shared;
        // An owner with this portal group is an earlier client of this gateway, so one round is enough.
        let is_first_in_line = |state: &State| {
            (state.recorded_owner.as_ref())
                .is_none_or(|it| it.portal_group == state.own.portal_group)
        };
        let mut is_candidate = is_first_in_line(&shared.state());
        self.set_role(Role::Standby).await?;
        let (mut pause, mut logged_refusal) = (Duration::ZERO, None);
        loop {
            let claim = tokio::select! {
                biased;
                host = shared.lun.next_claim() => Some(hex::encode(host?)),
                () = sleep(pause) => None,
            };
            if is_candidate || claim.is_some() {
                shared
                    .update(|state| state.own.role = Role::Candidate)
                    .await?;
            }
            let (own, last) = {
                let state = shared.state();
                (state.own.clone(), state.recorded_owner.clone())
            };
            let is_claimed = claim.is_some();
            let question = claim.map_or(Question::Ping, |host| Question::Claim { host });
            let answers = self.ask(question, ROUND_SECONDS).await?;
            if !answers.iter().any(|it| it.from.role == Role::Owner) {
                shared.state().forget_owner();
                // With no owner to pass it on to, librbd takes the lock for a resize.
                if self.client.has_lock().await? {
                    self.client.release_lock().await?;
                }
            }
            (is_candidate, pause) = (false, HEARTBEAT);
            let decision = decide(&own, &answers, &mut shared.state().mismatch);
            match decision {
                Decision::StandBy => self.set_role(Role::Standby).await?,
                Decision::Suspect => {
                    (is_candidate, pause) = (true, Duration::ZERO);
                    continue;
                }
                Decision::Refused(reason) => {
                    if logged_refusal.replace(reason.clone()).as_ref() != Some(&reason) {
                        warn!(
                            "{}: a host asks for it here, but its owner keeps it: {}; give every host a path to every gateway",
                            shared.name,
                            escape(&reason)
                        );
                    }
                    self.set_role(Role::Standby).await?;
                }
                Decision::Unfit(cause) => shared.become_unavailable(cause).await?,
                Decision::TakeOver(handed) => match self.get_lock(last, handed.is_some()).await {
                    Ok(fenced) => {
                        self.own(fenced, handed.unwrap_or_default()).await?;
                        logged_refusal = None;
                        continue;
                    }
                    Err(cause) if ends_client(&cause) => return Err(cause),
                    Err(cause) => {
                        shared
                            .become_unavailable(format!("cannot take it over: {cause}"))
                            .await?;
                        pause = RETRY;
                    }
                },
            }
            if is_claimed {
                shared.lun.refuse_claims();
            }
        }
    }

    /// `last` is the owner that the round has found silent, or that `is_stepping_down`. Returns the address of
    /// the client that has been blocklisted for it, if any.
    async fn get_lock(
        &self,
        last: Option<Owner>,
        is_stepping_down: bool,
    ) -> Result<Option<String>, Error> {
        // An earlier failure stays in the status until this attempt has succeeded.
        self.shared
            .update(|state| state.own.role = Role::TakingOver)
            .await?;
        let (client, deadline) = (&self.client, Instant::now() + HANDOVER_TIMEOUT);
        let mut record = Record::read(client).await?;
        while is_stepping_down && record.owner.is_some() && Instant::now() < deadline {
            sleep(HANDOVER_POLL).await;
            record = Record::read(client).await?;
        }
        if record.owner.is_some() && record.owner != last {
            return Err(failure("another gateway has been quicker"));
        }
        let mut fenced = None;
        if let Some(LockHolder {
            address,
            is_watching,
        }) = client.lock_holder().await?
        {
            let is_gateway = record.owner.is_some_and(|it| it.client == address)
                || record.candidate.is_some_and(|it| it.ends_with(&address));
            if is_watching && !is_gateway {
                return Err(failure(format!(
                    "the Ceph client at {} has locked the image; stop what uses the image there",
                    escape(&address)
                )));
            }
            client.blocklist(&address).await?;
            client.break_lock(&address).await?;
            fenced = Some(address);
        }
        loop {
            let mut record = Record::read(client).await?;
            record.candidate = Some(self.address.clone());
            if record.write(client).await? {
                break;
            }
        }
        client.acquire_lock().await.map(|()| fenced)
    }

    /// With the lock: becomes the owner, and returns once it has stepped down.
    async fn own(&self, mut fenced: Option<String>, disputes: Disputes) -> Result<(), Error> {
        let (shared, client) = (&self.shared, &self.client);
        let holder = client.lock_holder().await?;
        let own = Owner {
            instance: self.instance.clone(),
            portal_group: shared.state().own.portal_group,
            client: holder
                .ok_or_else(|| failure("another client has removed the image's lock"))?
                .address,
        };
        let last = loop {
            let mut record = Record::read(client).await?;
            let last = record.owner.replace(own.clone());
            // Before the record forgets it.
            if let Some(last) = last
                .as_ref()
                .filter(|it| Some(&it.client) != fenced.as_ref())
            {
                client.blocklist(&last.client).await?;
                fenced = Some(last.client.clone());
            }
            if record.write(client).await? {
                break last;
            }
        };
        shared.state().is_recorded = true;
        if let Some(Owner {
            portal_group,
            client,
            ..
        }) = last
        {
            let (name, client) = (&shared.name, escape(&client));
            info!(
                "{name}: its last owner, of portal group {portal_group} at {client}, is blocklisted"
            );
            sleep(LEASE).await;
        }
        self.refresh().await?;
        shared.lun.activate(client).await?;
        shared.state().tenure = Some(Tenure::new(disputes, Instant::now()));
        self.set_role(Role::Owner).await?;
        info!("{}: this gateway is its owner", shared.name);
        self.must_step_down.notified().await;
        self.step_down().await?;
        info!("{}: a host has moved it to another gateway", shared.name);
        Ok(())
    }

    /// Does nothing unless this gateway is the owner.
    pub async fn step_down(&self) -> Result<(), Error> {
        let (shared, client) = (&self.shared, &self.client);
        if shared.is_snapshot || shared.state().own.role != Role::Owner {
            return Ok(());
        }
        shared.state().tenure = None;
        self.set_role(Role::Standby).await?;
        if !shared.lun.deactivate().await? {
            return Err(failure(
                "a write of this gateway has failed, so the next owner must blocklist its client",
            ));
        }
        shared.state().is_recorded = false;
        client.release_lock().await?;
        loop {
            let mut record = Record::read(client).await?;
            let was_own = record
                .owner
                .take_if(|it| it.instance == self.instance)
                .is_some();
            if !was_own || record.write(client).await? {
                return Ok(());
            }
        }
    }
}
