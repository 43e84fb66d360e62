//! The life of one Ceph client among the gateways of an image.
//!
//! Every second it reads the record. Each read that succeeds gives it a *lease*: until that ends, a new owner
//! serves nothing, and a change of reservations that it has missed is not answered.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::Shared;
use super::messages::{Answer, Message, Question, Role, Verdict, encode};
use super::record::Record;
use super::state::State;
use crate::engine::ceph::{CephClient, Notice};
use crate::engine::{self, Error};
use crate::target::lun::identity::random;

/// Gateways of different releases rely on it, so it can never change.
pub const LEASE_SECONDS: u32 = 3;
pub const LEASE: Duration = Duration::from_secs(LEASE_SECONDS as u64);
pub const HEARTBEAT: Duration = Duration::from_secs(1);
const MOST_NOTICES: usize = 64;
const PREEMPT_AND_ABORT: u32 = 5;

/// What each of a member's loops ends in.
pub type Failed = Result<Infallible, Error>;

pub struct Member {
    pub shared: Arc<Shared>,
    pub client: CephClient,
    pub address: String,
    pub instance: String,
    /// It has granted a claim.
    pub must_step_down: Notify,
    /// Held while the record is read and put in force, so that no older one follows a newer.
    refreshing: Mutex<()>,
}

pub fn failure(message: impl Into<String>) -> Error {
    io::Error::other(message.into()).into()
}

impl Member {
    pub fn new(shared: Arc<Shared>, client: CephClient, address: String) -> Result<Self, Error> {
        Ok(Self {
            shared,
            client,
            address,
            instance: hex::encode(random()?),
            must_step_down: Notify::new(),
            refreshing: Mutex::default(),
        })
    }

    pub async fn run(&self) -> Failed {
        let shared = &self.shared;
        {
            let mut state = shared.state();
            state.own.instance.clone_from(&self.instance);
            state.has_adopted = false;
        }
        let serve = async {
            self.await_osds().await?;
            if shared.is_snapshot {
                return self.serve_snapshot().await;
            }
            self.client.watch().await?;
            self.refresh().await?;
            tokio::select! {
                failed = self.keep_lease() => failed,
                failed = self.answer_notices() => failed,
                failed = self.hold_elections() => failed,
                failed = self.save_reservations() => failed,
            }
        };
        tokio::select! {
            failed = serve => failed,
            failed = self.watch_store() => failed,
        }
    }

    /// After a request has timed out, waits until its OSDs answer. Otherwise this gateway would take the LUN
    /// back before one that reaches them, and would add to the blocklist at each timeout.
    async fn await_osds(&self) -> Result<(), Error> {
        let range = self.shared.state().report.timed_out;
        if range.length == 0 {
            return Ok(());
        }
        match self.client.probe(range).await {
            Err(cause) if cause.code == libc::ETIMEDOUT => Err(cause),
            // The image may have shrunk.
            _ => Ok(()),
        }
    }

    /// It also keeps the status current while Ceph does not answer.
    async fn watch_store(&self) -> Failed {
        loop {
            sleep(HEARTBEAT).await;
            self.shared.update(|_| ()).await?;
            let cause = match self.shared.state().report.failure {
                0 => continue,
                libc::ETIMEDOUT => {
                    "Ceph has not answered a request in time; check the network, and `ceph status`"
                }
                _ => "Ceph has blocklisted this gateway's client, or has taken its lock",
            };
            return Err(failure(cause));
        }
    }

    /// A snapshot never changes, so it needs no owner and no lease.
    async fn serve_snapshot(&self) -> Failed {
        let serve = |state: &mut State| {
            (state.own.role, state.error, state.lease_end) = (Role::Owner, None, Duration::MAX);
            state.handle_read(Instant::now());
        };
        self.shared.lun.activate(&self.client).await?;
        loop {
            self.shared.update(serve).await?;
            sleep(HEARTBEAT).await;
            self.client.measure().await?;
        }
    }

    async fn keep_lease(&self) -> Failed {
        loop {
            sleep(HEARTBEAT).await;
            self.client.watch().await?;
            self.refresh().await?;
        }
    }

    /// Reads the record and the image's size, puts them in force, and extends the lease.
    pub async fn refresh(&self) -> Result<(), Error> {
        let _turn = self.refreshing.lock().await;
        let (shared, began) = (&self.shared, engine::time_since(Duration::ZERO));
        let was_recorded = shared.state().is_recorded;
        let record = Record::read(&self.client).await?;
        let is_owner =
            was_recorded && record.is_owned_by(&self.instance) && self.client.has_lock().await?;
        // It may have stepped down meanwhile.
        if was_recorded && !is_owner && shared.state().is_recorded {
            return Err(failure("another client has taken the image's lock"));
        }
        let length = self.client.measure().await?;
        let mut reservations = record.reservations();
        let known = {
            let state = shared.state();
            state.has_adopted.then_some(state.own.revision)
        };
        if known != Some(reservations.revision) {
            // A change that was missed may have been the strictest kind.
            if known != Some(reservations.revision.wrapping_sub(1)) {
                reservations.action = PREEMPT_AND_ABORT;
            }
            shared.lun.adopt(&reservations).await?;
        }
        shared
            .update(|state| {
                (state.has_adopted, state.recorded_owner) = (true, record.owner);
                (state.lease_end, state.length) = (began + LEASE, length);
                state.handle_read(Instant::now());
            })
            .await?;
        // Only now does the state tell whether that has aborted any command.
        shared.state().own.revision = reservations.revision;
        Ok(())
    }

    /// Asks every gateway, and waits at most `seconds` for each.
    pub async fn ask(&self, question: Question, seconds: u32) -> Result<Vec<Answer>, Error> {
        let from = self.shared.state().own.clone();
        let lines = self
            .client
            .notify(&encode(&Message { from, question }), seconds)
            .await?;
        let answers = lines
            .iter()
            .filter_map(|line| serde_json::from_slice(line).ok());
        let answers: Vec<Answer> = answers.collect();
        let (now, mut state) = (Instant::now(), self.shared.state());
        answers.iter().for_each(|it| state.hear(&it.from, now));
        Ok(answers)
    }

    /// `None` unless this gateway is the owner.
    fn judge(&self, host: &str) -> Option<Verdict> {
        let mut state = self.shared.state();
        let is_reserved = state.report.is_reserved != 0;
        let tenure = state.tenure.as_mut()?;
        if is_reserved {
            return Some(Verdict::Refused(
                "a host has reserved it there with RESERVE".into(),
            ));
        }
        let verdict = tenure.judge(host, Instant::now());
        if matches!(verdict, Verdict::Granted(_)) {
            state.tenure = None;
        }
        Some(verdict)
    }

    async fn answer(&self, notice: Notice) -> Result<(), Error> {
        let mut verdict = None;
        match serde_json::from_slice(&notice.1) {
            Err(cause) => debug!("{}: a notice cannot be read: {cause}", self.shared.name),
            Ok(Message { from, question }) => {
                self.shared
                    .update(|state| state.hear(&from, Instant::now()))
                    .await?;
                let fits = from.shape == self.shared.state().own.shape
                    && from.portal_group != self.shared.state().own.portal_group;
                match question {
                    Question::Claim { host } if fits => verdict = self.judge(&host),
                    Question::ReservationsChanged => self.refresh().await?,
                    _ => {}
                }
            }
        }
        // Before it steps down, so that the answer still names it as the owner.
        let from = self.shared.state().own.clone();
        if matches!(verdict, Some(Verdict::Granted(_))) {
            self.must_step_down.notify_one();
        }
        self.client
            .acknowledge(&notice, &encode(&Answer { from, verdict }))
            .await
    }

    /// Side by side, so that a ping never waits for a read of the record.
    async fn answer_notices(&self) -> Failed {
        let (mut answering, mut next) =
            (FuturesUnordered::new(), Box::pin(self.client.next_notice()));
        loop {
            tokio::select! {
                notice = &mut next, if answering.len() < MOST_NOTICES => {
                    answering.push(self.answer(notice?));
                    next = Box::pin(self.client.next_notice());
                }
                Some(answered) = answering.next() => answered?,
            }
        }
    }

    /// librbd passes that on to the owner. Returns the image's size afterwards.
    pub async fn enlarge(&self, size: u64) -> Result<u64, Error> {
        if self.client.measure().await? < size {
            let enlarged = self.client.enlarge(size).await;
            // Another gateway may have been quicker.
            if self.client.measure().await? < size {
                enlarged?;
            }
        }
        self.refresh().await?;
        Ok(self.shared.state().length)
    }
}
