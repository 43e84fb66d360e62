//! A remote target: the sessions and volumes that share one reactor and one arena for each queue.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{OnceCell, watch};

use super::fence::InDoubtTable;
use super::maintenance::DisabledPaths;
use super::reservation::Registrations;
use super::session::{IsidLeases, Session};
use super::view::View;
use super::{Failure, LocalInitiator, UncleanMarker, lock};
use crate::config::{LunAddress, Portal, SessionOptions, TargetName};
use crate::engine::{Peer, Reactor};

/// What all remote targets share.
pub struct Context {
    pub local: Arc<LocalInitiator>,
    /// The size of each arena.
    pub buffer: u64,
    pub marker: UncleanMarker,
    pub disabled: DisabledPaths,
    pub registrations: Registrations,
    pub in_doubt: Arc<InDoubtTable>,
    pub isids: IsidLeases,
    /// Exports that have been removed. Each channel closes once its export can no longer write.
    pub retiring: Mutex<Vec<watch::Receiver<View>>>,
    pub is_stopping: AtomicBool,
}

impl Context {
    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }
}

struct QueuePeer {
    reactor: Reactor,
    peer: OnceCell<Arc<Peer>>,
}

pub struct Remote {
    pub context: Arc<Context>,
    /// By queue, as far as they have been needed.
    peers: Mutex<Vec<Arc<QueuePeer>>>,
    sessions: Mutex<Vec<Weak<Session>>>,
}

impl Remote {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            context,
            peers: Mutex::default(),
            sessions: Mutex::default(),
        })
    }

    fn place(&self, queue: usize) -> Arc<QueuePeer> {
        let mut peers = lock(&self.peers);
        while peers.len() <= queue {
            let taken = Vec::from_iter(peers.iter().map(|each| each.reactor.index()));
            peers.push(Arc::new(QueuePeer {
                reactor: self.context.local.engine.place_apart(&taken),
                peer: OnceCell::new(),
            }));
        }
        peers[queue].clone()
    }

    /// Made at first use, on the reactor that is least loaded then and has no other of its queues.
    pub async fn peer(&self, queue: usize) -> Result<Arc<Peer>, Failure> {
        let place = self.place(queue);
        let create = || async {
            let peer = Peer::create(place.reactor.clone(), self.context.buffer).await;
            peer.map(Arc::new)
        };
        Ok(place.peer.get_or_try_init(create).await?.clone())
    }

    fn sessions_to(&self, portal: &Portal, target: &TargetName) -> Vec<Arc<Session>> {
        let mut sessions = lock(&self.sessions);
        sessions.retain(|session| session.strong_count() > 0);
        let alive = sessions.iter().filter_map(Weak::upgrade);
        (alive.filter(|each| each.portal == *portal && each.target == *target)).collect()
    }

    /// Whether there is a session to this address with these options, or none at all.
    pub fn suits(&self, address: &LunAddress, options: &SessionOptions) -> bool {
        let existing = self.sessions_to(&address.portal, &address.target);
        existing.is_empty() || existing.iter().any(|each| each.options() == *options)
    }

    /// The session with these options. A session whose options nobody `still_wants` is reused.
    pub fn session(
        self: &Arc<Self>,
        portal: &Portal,
        target: &TargetName,
        options: &SessionOptions,
        still_wants: impl Fn(&SessionOptions) -> bool,
    ) -> Arc<Session> {
        let existing = self.sessions_to(portal, target);
        for session in existing.iter().filter(|_| target.is_certain) {
            session.require_exact_spelling();
        }
        if let Some(same) = existing.iter().find(|each| each.options() == *options) {
            return same.clone();
        }
        if let Some(spare) = existing.iter().find(|each| !still_wants(&each.options())) {
            spare.set_options(options.clone());
            return spare.clone();
        }
        let session = Session::start(self.clone(), portal, target.clone(), options.clone());
        lock(&self.sessions).push(Arc::downgrade(&session));
        session
    }

    /// The session to this address whose ID an earlier daemon had too.
    pub fn first_session(&self, address: &LunAddress) -> Option<Arc<Session>> {
        let sessions = self.sessions_to(&address.portal, &address.target);
        sessions.into_iter().find(|session| session.is_first())
    }
}
