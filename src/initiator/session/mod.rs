//! A session to one portal and target, as its users see it. The LUNs of a target share it.
//!
//! It serves the first queue of their exports. Each further queue has a session of its own, which follows
//! the first one's settings.

mod channels;
mod isid;
mod listing;
mod task;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::{Notify, mpsc, watch};
use tokio::time::timeout;

pub use self::isid::IsidLeases;
use self::isid::SessionIndex;
use super::spelling::Spelling;
use super::transport::Scope;
use super::{LocalInitiator, lock};
use crate::config::{Portal, SessionOptions, TargetName};
use crate::engine::{IoStats, Link, Rdma};
use crate::problem::Outage;
use crate::proto::scsi::LunList;
use crate::state::HostIdentity;

const LOGOUT_TIMEOUT: Duration = Duration::from_secs(3);

/// Counts the logins with one session ID. Each began after the link of the one before had closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoginNumber(pub u64);

impl LoginNumber {
    fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// What decides which earlier sessions a login has replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginInfo {
    pub number: LoginNumber,
    /// `None` if the login ends no earlier session.
    pub scope: Option<Scope>,
    /// It went to the session's own portal, and not to an [`AlternatePortal`].
    pub is_direct: bool,
}

/// The link that one login made.
#[derive(Clone)]
pub struct SessionLink {
    pub link: Arc<Link>,
    /// `None` if the target does not list them.
    pub luns: Option<Arc<LunList>>,
    /// False until REPORT LUNS has an answer on this link. `luns` is then that of an earlier login.
    pub(super) is_listed: bool,
    pub(super) portal: Portal,
    pub(super) login: LoginInfo,
    /// The target's name was not found as typed, and this is the target that has it in lower case.
    pub(super) is_respelled: bool,
    /// A login through an alternate portal lasts until every fence has dropped this.
    _in_use: Option<watch::Receiver<()>>,
}

/// Another path's working portal, through which a session that is down can log in for a fence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AlternatePortal {
    pub portal: Portal,
    pub options: SessionOptions,
    /// That other path's own login.
    pub login: LoginInfo,
}

/// Receives each login, each change of its LUNs, and `None` when the session goes down.
pub type LoginSender = mpsc::UnboundedSender<Option<SessionLink>>;

/// A fence's subscription to the session's logins. It ends when the channel closes.
struct Subscriber {
    logins: LoginSender,
    /// While the session is down, it tries these before its own portal.
    alternates: Vec<AlternatePortal>,
}

#[derive(Clone, Default)]
pub struct SessionState {
    pub up: Option<SessionLink>,
    /// Why it is down, or else why it last was.
    pub last_error: Option<String>,
    pub outage: Outage,
    pub logins: u64,
    /// Of its latest login.
    pub rdma: Option<Rdma>,
    /// The names in its latest login.
    spelling: Option<Spelling>,
    /// The latest list, which outlasts its link.
    luns: Option<Arc<LunList>>,
    /// The sum over the links that have ended.
    earlier_stats: IoStats,
}

/// What a session and its task share.
#[derive(Default)]
struct Signals {
    /// Notified whenever the state changes. Unlike a watch channel, it wakes its waiters in a fixed
    /// order, which the simulation needs to repeat a seed.
    changed: Notify,
    /// Notified instead, for a change of LUNs that paths which are ready need not hear of yet.
    relisted: Notify,
    relist: Notify,
    /// Each export that may have writes on the present link holds a receiver.
    link_users: watch::Sender<()>,
    subscribers: watch::Sender<Vec<Subscriber>>,
    /// The target is known to have its name in this spelling.
    is_certain: watch::Sender<bool>,
    /// On SRP: another queue needs a later login than this one for a fence.
    outdated: watch::Sender<LoginNumber>,
    /// Each export's path holds a clone of one of these.
    enabled_paths: Arc<()>,
    disabled_paths: Arc<()>,
}

impl Signals {
    /// Whether it has paths, and all are disabled. Its portal is then expected to go away.
    fn is_disabled(&self) -> bool {
        Arc::strong_count(&self.enabled_paths) == 1 && Arc::strong_count(&self.disabled_paths) > 1
    }
}

/// It logs out when the last reference goes.
pub struct Session {
    pub portal: Portal,
    pub target: TargetName,
    /// Also changes whenever the target says that its LUNs have changed.
    pub state: watch::Receiver<SessionState>,
    pub(super) queue: usize,
    index: SessionIndex,
    signals: Arc<Signals>,
    /// The task ends when this closes.
    options: watch::Sender<SessionOptions>,
    /// Marks the ISID lease as in use.
    _lease_user: Arc<()>,
    /// The first queue's session has those of the others, and each of those keeps it alive.
    other_queues: Mutex<BTreeMap<usize, Weak<Session>>>,
    first_queue: Option<Arc<Session>>,
}

impl Session {
    /// An earlier daemon's first session to this portal and target had the same ID on this queue.
    pub(super) fn is_first(&self) -> bool {
        self.index == SessionIndex::FIRST
    }

    pub(super) fn first_queue(&self) -> &Self {
        self.first_queue.as_deref().unwrap_or(self)
    }

    fn on_all_queues(&self, change: impl Fn(&Self)) {
        change(self);
        let others = Vec::from_iter(lock(&self.other_queues).values().filter_map(Weak::upgrade));
        others.iter().for_each(|other| change(other));
    }

    /// Of all its links so far.
    pub async fn stats(&self) -> IoStats {
        let state = self.state.borrow().clone();
        if let Some(up) = state.up
            && let Ok(current) = up.link.stats().await
        {
            return current.including(&state.earlier_stats);
        }
        self.state.borrow().earlier_stats
    }

    /// Ready at the first change of the state after this call.
    pub(super) fn changed(&self) -> impl Future<Output = ()> {
        self.signals.changed.notified()
    }

    /// Like [`Self::changed`], for what only a path that is not ready must know at once.
    pub(super) fn relisted(&self) -> impl Future<Output = ()> {
        self.signals.relisted.notified()
    }

    /// Delays the next login, for up to a second, until the caller knows which of its writes on the
    /// present link need a fence.
    pub(super) fn use_link(&self) -> watch::Receiver<()> {
        self.signals.link_users.subscribe()
    }

    /// Counts a path among the session's, until the result is dropped.
    pub(super) fn use_for_path(&self, is_disabled: bool) -> Arc<()> {
        match is_disabled {
            true => self.signals.disabled_paths.clone(),
            false => self.signals.enabled_paths.clone(),
        }
    }

    /// Adds or replaces a subscription. With `retry_now`, a session that is down cuts its backoff short.
    pub(super) fn subscribe(&self, to: &LoginSender, via: Vec<AlternatePortal>, retry_now: bool) {
        self.signals.subscribers.send_if_modified(|all| {
            all.retain(|old| !old.logins.is_closed() && !old.logins.same_channel(to));
            let (logins, alternates) = (to.clone(), via);
            all.push(Subscriber { logins, alternates });
            retry_now
        });
    }

    pub(super) fn options(&self) -> SessionOptions {
        self.options.borrow().clone()
    }

    /// New credentials apply at the next login. Any other change causes a new login.
    pub(super) fn set_options(&self, options: SessionOptions) {
        self.on_all_queues(|each| drop(each.options.send_replace(options.clone())));
    }

    /// From now on, the target's name is not tried in lower case.
    pub(super) fn require_exact_spelling(&self) {
        self.on_all_queues(|each| _ = each.signals.is_certain.send_replace(true));
    }

    /// Whether it has logged in to the target that has its name in lower case.
    pub(super) fn is_respelled(&self) -> bool {
        let state = self.state.borrow();
        (state.spelling.as_ref()).is_some_and(|used| used.respells(&self.target))
    }

    /// SCSI's name for this end of an iSCSI session that has logged in.
    pub(super) fn initiator_port(&self, local: &LocalInitiator) -> Option<String> {
        let target = self.target.as_str();
        let id = local.queue_session_id(&self.portal, target, self.index.0, self.queue);
        let state = self.state.borrow();
        let name = &state.spelling.as_ref()?.initiator;
        Some(format!("{name},i,0x{}", hex::encode(id)))
    }

    /// Whether it has logged in under a name that this identity would not send.
    pub(super) fn depends_on_other_name(&self, identity: &HostIdentity) -> bool {
        let state = self.state.borrow();
        (state.spelling.as_ref()).is_some_and(|used| !used.suits(identity))
    }

    /// Asks for another REPORT LUNS soon.
    pub(super) fn relist(&self) {
        self.signals.relist.notify_one();
    }
}

/// Closes the link even if the target does not answer the logout.
pub(super) async fn log_out(link: &Link) {
    let _ = timeout(LOGOUT_TIMEOUT, link.log_out()).await;
    link.0.close().await;
}
