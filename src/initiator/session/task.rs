//! The task that keeps a session logged in.
//!
//! It makes every login with the session's ID, including those through other portals for a fence,
//! because two at once would end each other.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::channels::FirstChannel;
use super::isid::IsidLease;
use super::listing::{self, LISTING_WAIT, Probers};
use super::{
    AlternatePortal, LoginInfo, LoginNumber, Session, SessionLink, SessionState, Signals,
    Subscriber, log_out,
};
use crate::config::{Portal, SessionOptions, TargetName};
use crate::engine::{Link, LinkEvent, Peer, Rdma};
use crate::initiator::backoff::{Backoff, Evictions};
use crate::initiator::remote::Remote;
use crate::initiator::transport::{LoggedIn, Login};
use crate::initiator::{Failure, lock};
use crate::state::HostIdentity;

/// How long the exports of a link that has ended may take to say which of their writes need a fence.
const LINK_USERS_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a login through another portal may keep the session from trying its own. The target may hold
/// a fence's INQUIRY for as long as that one LUN is stuck. The time doubles while the own portal stays down.
const FIRST_FENCE_WAIT: Duration = Duration::from_secs(3);
const LONGEST_FENCE_WAIT: Duration = Duration::from_secs(12);

const FIRST_CHANNEL_ENDED: &str = "the channel of the first queue has ended";

struct SessionTask {
    name: String,
    remote: Arc<Remote>,
    /// The session's own. `login` has another after a permanent redirect.
    portal: Portal,
    login: Login,
    state: watch::Sender<SessionState>,
    signals: Arc<Signals>,
    subscribers: watch::Receiver<Vec<Subscriber>>,
    options: watch::Receiver<SessionOptions>,
    identity: watch::Receiver<HostIdentity>,
    evictions: Evictions,
    /// The link to log out of if the session is dropped.
    link: Option<Arc<Link>>,
    last_login: LoginNumber,
    fence_wait: Duration,
    /// For a further queue on SRP.
    first_channel: Option<FirstChannel>,
}

impl Session {
    pub(in crate::initiator) fn start(
        remote: Arc<Remote>,
        portal: &Portal,
        target: TargetName,
        options: SessionOptions,
    ) -> Arc<Self> {
        let lease_user = Arc::new(());
        let lease = remote.context.isids.lease(portal, &target, &lease_user);
        Self::spawn(remote, portal, target, options, (lease, lease_user), None)
    }

    /// The session of this path for that queue. This one is the first queue's.
    pub(in crate::initiator) fn for_queue(
        self: &Arc<Self>,
        remote: &Arc<Remote>,
        queue: usize,
    ) -> Arc<Self> {
        if queue == 0 {
            return self.clone();
        }
        let mut others = lock(&self.other_queues);
        if let Some(running) = others.get(&queue).and_then(Weak::upgrade) {
            return running;
        }
        let (portal, mut target) = (&self.portal, self.target.clone());
        target.is_certain = *self.signals.is_certain.borrow();
        let lease = (remote.context.isids).lease_queue(portal, &target, self.index, queue);
        let (lease, first) = ((lease, Arc::default()), Some((self.clone(), queue)));
        let session = Self::spawn(remote.clone(), portal, target, self.options(), lease, first);
        others.insert(queue, Arc::downgrade(&session));
        session
    }

    /// `beside` is the first queue's session and this one's queue, unless this is the first.
    fn spawn(
        remote: Arc<Remote>,
        portal: &Portal,
        target: TargetName,
        options: SessionOptions,
        (lease, lease_user): (IsidLease, Arc<()>),
        beside: Option<(Arc<Self>, usize)>,
    ) -> Arc<Self> {
        let (state, index) = (watch::Sender::default(), lease.index);
        let (first_queue, queue) = beside.unzip();
        let first_channel = first_queue.as_deref().filter(|_| portal.transport.is_srp());
        let first_channel = first_channel.map(FirstChannel::of);
        let session = Arc::new(Self {
            portal: portal.clone(),
            target: target.clone(),
            state: state.subscribe(),
            queue: queue.unwrap_or_default(),
            index,
            signals: Arc::default(),
            options: watch::Sender::new(options.clone()),
            _lease_user: lease_user,
            other_queues: Mutex::default(),
            first_queue,
        });
        session.signals.is_certain.send_replace(target.is_certain);
        let local = remote.context.local.clone();
        let identity = local.identity.subscribe();
        let login = Login::for_queue(
            local,
            portal.clone(),
            target,
            options,
            index.0,
            session.queue,
        );
        let task = SessionTask {
            name: login.name(),
            identity,
            login,
            remote,
            portal: portal.clone(),
            state,
            signals: session.signals.clone(),
            subscribers: session.signals.subscribers.subscribe(),
            options: session.options.subscribe(),
            evictions: Evictions::default(),
            link: None,
            last_login: LoginNumber::default(),
            fence_wait: FIRST_FENCE_WAIT,
            first_channel,
        };
        tokio::spawn(task.run(lease));
        session
    }
}

impl SessionTask {
    async fn run(mut self, lease: IsidLease) {
        let _turn = lease.turn.lock().await;
        let mut until_dropped = self.options.clone();
        tokio::select! {
            biased;
            () = async { while until_dropped.changed().await.is_ok() {} } => {}
            () = self.stay_logged_in() => {}
        }
        if let Some(link) = &self.link {
            log_out(link).await;
        }
    }

    /// Changes the state. The session's users are told only if `change` returns true.
    fn update(&self, change: impl FnOnce(&mut SessionState) -> bool) {
        let change = |state: &mut SessionState| {
            let is_told = change(state);
            (state.outage).record(state.up.is_none(), state.last_error.clone());
            is_told
        };
        if self.state.send_if_modified(change) {
            self.signals.changed.notify_waiters();
            self.tell_fences(self.state.borrow().up.clone());
        }
    }

    fn tell_fences(&self, login: Option<SessionLink>) {
        self.signals.subscribers.send_if_modified(|all| {
            all.retain(|each| each.logins.send(login.clone()).is_ok());
            false
        });
    }

    fn report_down(&self, cause: &Failure) {
        self.update(|state| {
            let is_new =
                state.up.take().is_some() || state.last_error.as_ref() != Some(&cause.message);
            if is_new {
                match self.signals.is_disabled() {
                    true => debug!("disabled path is down: {}: {cause}", self.name),
                    false => warn!("path is down: {}: {cause}", self.name),
                }
                state.last_error = Some(cause.message.clone());
            }
            is_new
        });
    }

    async fn stay_logged_in(&mut self) {
        let mut backoff = Backoff::default();
        loop {
            let up = match self.log_in().await {
                Ok(up) => up,
                Err(failure) => {
                    self.report_down(&failure);
                    // Even a permanent redirect is forgotten once its portal fails.
                    self.login.portal = self.portal.clone();
                    self.evictions = Evictions::default();
                    tokio::select! {
                        biased;
                        _ = self.options.changed() => {}
                        _ = self.identity.changed() => {}
                        _ = self.subscribers.changed() => {}
                        () = sleep(backoff.after(&failure)) => {}
                    }
                    continue;
                }
            };
            let (link, since) = (up.link.clone(), Instant::now());
            let mut cause = self.monitor(up).await;
            if self.evictions.count(since.elapsed()) {
                cause.message = format!(
                    "the session keeps ending soon after each login ({cause}); {}",
                    self.login.eviction_advice()
                );
            }
            let was_usable = self.state.borrow().up.is_some();
            if let Ok(last) = link.stats().await {
                self.update(|state| {
                    state.earlier_stats = last.including(&state.earlier_stats);
                    state.earlier_stats.in_flight = 0;
                    false
                });
            }
            self.report_down(&cause);
            link.0.close().await;
            self.link = None;
            let _ = timeout(LINK_USERS_TIMEOUT, self.signals.link_users.closed()).await;

            if was_usable {
                backoff = Backoff::default();
            } else {
                sleep(backoff.after(&cause)).await;
            }
            if let Some(pause) = self.evictions.pause() {
                sleep(pause).await;
            }
        }
    }

    async fn log_in(&mut self) -> Result<SessionLink, Failure> {
        let peer = self.remote.peer(self.login.queue).await?;
        self.login.options = self.options.borrow_and_update().clone();
        self.login.target.is_certain = *self.signals.is_certain.borrow();
        self.identity.mark_unchanged();
        let (mut logged_in, number) = match &self.first_channel {
            Some(first) => self.add_channel(first, &peer).await?,
            None => {
                self.try_alternates(&peer).await;
                (self.login.run(&peer).await?, self.last_login.next())
            }
        };
        self.fence_wait = FIRST_FENCE_WAIT;
        let is_new = |rdma: &&Rdma| self.state.borrow().rdma.as_ref() != Some(rdma);
        if let Some(rdma) = logged_in.rdma.as_ref().filter(is_new) {
            match &rdma.fallback {
                None => info!("{} runs on {rdma}", self.name),
                Some(cause) => warn!(
                    "{} runs on {rdma}, since {cause}: the target can reach all buffers of its exports; \
                     set keys = \"arena\" to accept that",
                    self.name
                ),
            }
        }
        self.update(|state| {
            state.logins += 1;
            (state.spelling, state.rdma) = (logged_in.spelling.clone(), logged_in.rdma.clone());
            false
        });
        self.login.portal = (logged_in.moved_to.take()).unwrap_or(self.login.portal.clone());
        self.login.last_spelling = logged_in.spelling.take();
        Ok(self.register(logged_in, number, self.login.portal.clone(), true))
    }

    /// Returns the channel with the number of the login that it belongs to.
    async fn add_channel(
        &self,
        first: &FirstChannel,
        peer: &Peer,
    ) -> Result<(LoggedIn, LoginNumber), Failure> {
        let login = first.login(|cause| self.report_down(&cause)).await;
        let mut logged_in = self.login.run(peer).await?;
        if !first.is_at(login.number) {
            logged_in.link.0.close().await;
            return Err(Failure::transient(FIRST_CHANNEL_ENDED));
        }
        logged_in.scope = logged_in.scope.filter(|own| Some(*own) == login.scope);
        Ok((logged_in, login.number))
    }

    /// Counts a login, and keeps its link for the logout. The LUNs are still to be listed.
    fn register(
        &mut self,
        logged_in: LoggedIn,
        number: LoginNumber,
        portal: Portal,
        is_direct: bool,
    ) -> SessionLink {
        self.last_login = number;
        let spelling = self.login.last_spelling.as_ref();
        SessionLink {
            link: self.link.insert(Arc::new(logged_in.link)).clone(),
            luns: self.state.borrow().luns.clone(),
            is_listed: false,
            portal,
            login: LoginInfo {
                number: self.last_login,
                scope: logged_in.scope,
                is_direct,
            },
            is_respelled: spelling.is_some_and(|used| used.respells(&self.login.target)),
            _in_use: None,
        }
    }

    fn next_alternate(&mut self, tried: &[Portal]) -> Option<AlternatePortal> {
        let all = self.subscribers.borrow_and_update();
        let waiting = all.iter().filter(|each| !each.logins.is_closed());
        let mut alternates = waiting.flat_map(|each| &each.alternates);
        (alternates.find(|each| !tried.contains(&each.portal))).cloned()
    }

    /// Logs in once through each portal that a fence asks for, since the session's own may stay down
    /// for long.
    async fn try_alternates(&mut self, peer: &Peer) {
        let mut tried = Vec::new();
        while let Some(alternate) = self.next_alternate(&tried) {
            let portal = alternate.portal.clone();
            if let Err(failure) = self.log_in_through(peer, alternate).await {
                debug!("cannot fence {} through {portal}: {failure}", self.name);
            }
            if let Some(link) = self.link.take() {
                log_out(&link).await;
            }
            tried.push(portal);
        }
    }

    /// Returns once every fence has finished with the login, or has had its time. They probe concurrently,
    /// since the target may hold one LUN's commands for longer than another's.
    async fn log_in_through(&mut self, peer: &Peer, via: AlternatePortal) -> Result<(), Failure> {
        let login = Login {
            portal: via.portal,
            options: via.options,
            ..self.login.clone()
        };
        let logged_in = login.run(peer).await?;
        let mut up = self.register(logged_in, self.last_login.next(), login.portal, false);
        let users = watch::Sender::new(());
        if let Ok(listed) = timeout(LISTING_WAIT, listing::list(up.clone())).await {
            up = listed?;
        }
        up._in_use = Some(users.subscribe());
        self.tell_fences(Some(up));
        if timeout(self.fence_wait, users.closed()).await.is_ok() {
            return Ok(());
        }
        self.fence_wait = LONGEST_FENCE_WAIT.min(2 * self.fence_wait);
        // A logout would wait for the same commands.
        if let Some(link) = self.link.take() {
            link.0.close().await;
        }
        Err(Failure::transient("a LUN has not answered"))
    }

    fn publish(&self, up: &SessionLink, probers: Probers) {
        if probers == Probers::Waiting {
            self.state
                .send_modify(|state| (state.luns, state.up) = (up.luns.clone(), Some(up.clone())));
            self.signals.relisted.notify_waiters();
            return self.tell_fences(Some(up.clone()));
        }
        self.update(|state| {
            let is_same = (state.up.as_ref())
                .is_some_and(|old| (&old.luns, old.is_listed) == (&up.luns, up.is_listed));
            state.luns.clone_from(&up.luns);
            if state.up.replace(up.clone()).is_none() && !self.signals.is_disabled() {
                info!("path is up: {}", self.name);
            }
            probers == Probers::All || !is_same
        });
    }

    /// Publishes the link and keeps its list of LUNs current. Returns why the link has ended.
    async fn monitor(&mut self, up: SessionLink) -> Failure {
        let (link, is_respelled) = (up.link.clone(), up.is_respelled);
        let mut is_certain = self.signals.is_certain.subscribe();
        let (mut options, mut identity) = (self.options.clone(), self.identity.clone());
        let (current, spelling) = (&self.login.options, &self.login.last_spelling);
        let is_renamed =
            |new: &HostIdentity| spelling.as_ref().is_some_and(|used| !used.suits(new));
        let needs_login = |new: &SessionOptions| {
            let (new, chap) = (new.clone(), current.chap.clone());
            SessionOptions { chap, ..new } != *current
        };
        let (number, mut outdated) = (up.login.number, self.signals.outdated.subscribe());
        let first_ended =
            OptionFuture::from(self.first_channel.as_ref().map(|it| it.ended(number)));
        let announced = Notify::new();
        let logout_request = async {
            while link.watch().await? == LinkEvent::LunsChanged {
                announced.notify_one();
            }
            Ok::<_, Failure>(())
        };
        let publish = |up: &SessionLink, probers| self.publish(up, probers);
        let reason = tokio::select! {
            biased;
            requested = logout_request => match requested {
                Ok(()) => "the target asked for a logout",
                Err(closed) => return closed,
            },
            true = async { options.wait_for(needs_login).await.is_ok() } => "its settings have changed",
            true = async { identity.wait_for(is_renamed).await.is_ok() } => "the initiator name has changed",
            true = async { is_certain.wait_for(|is| *is).await.is_ok() }, if is_respelled => {
                "there is a target with exactly this spelling, so the one in lower case was another"
            }
            Some(()) = first_ended => FIRST_CHANNEL_ENDED,
            true = async { outdated.wait_for(|last| *last >= number).await.is_ok() } => {
                "another queue has lost writes, and only a new login ends its channel at the target"
            }
            never = listing::follow(up, &announced, &self.signals.relist, publish) => match never {},
        };
        self.evictions = Evictions::default();
        link.log_out().await;
        Failure::transient(reason)
    }
}
