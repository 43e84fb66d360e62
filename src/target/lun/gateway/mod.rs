//! This daemon as a gateway of one RBD image: it owns the LUN, or stands by. `docs/ceph.md` has the behaviour.
//!
//! | File | Job | I/O |
//! |---|---|---|
//! | `messages`, `state` | What gateways say to each other, and what one knows | None |
//! | `election`, `disputes` | When to take the LUN, and when to give it up | None |
//! | `record` | The owner and the reservations, in RADOS | Ceph |
//! | `member` | The life of one Ceph client: the lease, and answers to other gateways | Ceph, the core |
//! | `ownership`, `reservations` | Taking over and stepping down; changing reservations | Ceph, the core |
//!
//! Any failure of a client ends it. The next client starts as a standby, and fences its predecessor as it
//! would any other gateway.

mod disputes;
mod election;
mod member;
mod messages;
mod ownership;
mod record;
mod reservations;
mod state;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use self::member::Member;
pub use self::messages::{Role, Shape};
use self::state::State;
pub use self::state::{GatewayStatus, SLOW_AFTER, unanswered};
use crate::config::Rbd;
use crate::engine::Error;
use crate::engine::ceph::{CephClient, Image};
use crate::engine::disk::{DiskLun, DiskTarget, SaveOutcome};

const RECONNECT_PAUSE: Duration = Duration::from_secs(2);
/// Clients that may be closing beside the one in use. A close waits for the cluster.
const MOST_CLOSING: usize = 2;
/// To step down and then to close, so a busy cluster may use all of it for the former. A stop gives a LUN five
/// seconds.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(4);

pub async fn connect(target: &DiskTarget, config: &Rbd) -> Result<(CephClient, Image), Error> {
    let client = target.ceph_client().await?;
    let image = client.open(config).await?;
    Ok((client, image))
}

/// What outlasts a client.
struct Shared {
    name: String,
    lun: Arc<DiskLun>,
    is_snapshot: bool,
    state: Mutex<State>,
    status: watch::Sender<GatewayStatus>,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and tells the core and the supervisor.
    async fn update(&self, change: impl FnOnce(&mut State)) -> Result<(), Error> {
        let updated = {
            let (now, mut state) = (Instant::now(), self.state());
            change(&mut state);
            let status = state.status(now);
            (self.status).send_if_modified(|old| std::mem::replace(old, status.clone()) != status);
            self.lun.update(&state.view(now))
        };
        let report = updated.await?;
        self.state().handle_report(report, Instant::now());
        Ok(())
    }

    async fn become_unavailable(&self, cause: String) -> Result<(), Error> {
        self.update(|state| (state.own.role, state.error) = (Role::Unavailable, Some(cause)))
            .await
    }
}

pub struct Gateway {
    shared: Arc<Shared>,
    member: Mutex<Option<Arc<Member>>>,
}

impl Gateway {
    pub fn new(
        name: &str,
        lun: Arc<DiskLun>,
        config: &Rbd,
        portal_group: u16,
        shape: Shape,
        length: u64,
    ) -> Self {
        let mut state = State::new(portal_group, shape, length);
        let shared = Shared {
            name: name.into(),
            lun,
            is_snapshot: config.image.snapshot.is_some(),
            status: watch::Sender::new(state.status(Instant::now())),
            state: Mutex::new(state),
        };
        Self {
            shared: shared.into(),
            member: Mutex::default(),
        }
    }

    pub fn status(&self) -> watch::Receiver<GatewayStatus> {
        self.shared.status.subscribe()
    }

    fn member(&self) -> MutexGuard<'_, Option<Arc<Member>>> {
        self.member.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Serves through `client` until that fails. Then no request uses it any more.
    async fn serve(&self, client: CephClient, address: String) -> Result<(), Error> {
        let shared = &self.shared;
        let member = Arc::new(Member::new(shared.clone(), client, address)?);
        *self.member() = Some(member.clone());
        let Err(cause) = member.run().await;
        let forget = |state: &mut State| {
            (state.own.role, state.error) = (Role::Unavailable, Some(cause.message));
            (state.lease_end, state.tenure, state.is_recorded) = (Duration::ZERO, None, false);
        };
        shared.update(forget).await?;
        shared.lun.reservations_saved(SaveOutcome::Failed);
        *self.member() = None;
        shared.lun.deactivate().await?;
        // For the report of what has timed out meanwhile.
        shared.update(|_| ()).await
    }

    /// Serves the LUN through one client after another. Returns when the LUN must be opened again: its name no
    /// longer leads to `image`.
    pub async fn run(
        &self,
        target: &DiskTarget,
        config: &Rbd,
        mut client: CephClient,
        image: &Image,
    ) -> Result<(), Error> {
        let (mut closing, mut address) = (VecDeque::new(), image.client.clone());
        loop {
            closing.push_back(client.closed());
            let began = Instant::now();
            self.serve(client, address).await?;
            if closing.len() > MOST_CLOSING
                && let Some(oldest) = closing.pop_front()
            {
                oldest.await;
            }
            sleep(RECONNECT_PAUSE.saturating_sub(began.elapsed())).await;
            (client, address) = loop {
                match connect(target, config).await {
                    Ok((client, found)) if found.id == image.id => break (client, found.client),
                    Ok(_) => return Ok(()),
                    Err(cause) if cause.code == libc::ENXIO => return Ok(()),
                    Err(cause) => self.shared.become_unavailable(cause.message).await?,
                }
                sleep(RECONNECT_PAUSE).await;
            };
        }
    }

    /// The administrator has looked at the config, and may have retired the gateway that it clashed with.
    pub fn handle_reload(&self) {
        self.shared.state().mismatch = None;
    }

    /// Returns the image's size afterwards.
    pub async fn enlarge(&self, size: u64) -> Result<u64, Error> {
        let member = self.member().clone();
        let member = member.ok_or_else(|| std::io::Error::other("it has no connection to Ceph"))?;
        member.enlarge(size).await
    }

    /// Call it once [`Self::run`] has been dropped. If Ceph answers, the next owner need not fence this one.
    /// The result ends when the client has closed, which is after the LUN.
    pub async fn leave(self) -> impl Future<Output = ()> + use<> {
        let member = self.member().take();
        let deadline = Instant::now() + LEAVE_TIMEOUT;
        if let Some(member) = &member {
            let _ = timeout_at(deadline, member.step_down()).await;
        }
        let closed = member.map(|it| it.client.closed());
        async move {
            if let Some(closed) = closed {
                let _ = timeout_at(deadline, closed).await;
            }
        }
    }
}
