//! How many NBD clients are served at once. The clients of an export's own socket have places of their
//! own, so they can neither take those of other clients nor lose theirs to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::descriptors::{Exhausted, Lease, Purpose};
use crate::problem::limit_reached;

/// Enough for a connection to each of the most queues that an export can have.
const MAX_OWN_CLIENTS: usize = crate::config::MAX_QUEUES;
/// The listener, a connection that waits for its handshake, and one client.
const RESERVED_DESCRIPTORS: usize = 3;

/// A client's place, until it is dropped.
#[derive(Default)]
pub struct Place {
    _count: Arc<()>,
    _descriptor: Option<Lease>,
    _reserve: Option<Arc<Lease>>,
}

/// Why a client gets no place: for the log, and for the client.
pub struct Refusal {
    pub cause: String,
    pub answer: String,
}

impl Refusal {
    fn at_limit(limit: usize, remedy: &str) -> Self {
        Self {
            cause: format!("there are {limit} already; {remedy}"),
            answer: format!("the server has its limit of {limit} clients"),
        }
    }
}

impl From<Exhausted> for Refusal {
    fn from(cause: Exhausted) -> Self {
        Self {
            cause: cause.to_string(),
            answer: cause.to_string(),
        }
    }
}

/// For the listeners that reach every export.
#[derive(Default)]
pub struct SharedPlaces {
    limit: AtomicUsize,
    /// Each client holds a clone.
    count: Arc<()>,
}

impl SharedPlaces {
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Ordering::Relaxed);
    }

    pub fn take(&self) -> Result<Place, Refusal> {
        let limit = self.limit.load(Ordering::Relaxed);
        if Arc::strong_count(&self.count) > limit {
            let refusal = Refusal::at_limit(limit, "raise max_clients under [nbd]");
            let message = format!("an NBD client was refused: {}", refusal.cause);
            limit_reached("max_clients", message);
            return Err(refusal);
        }
        Ok(Place {
            _descriptor: Some(Lease::take(Purpose::Client, 1)?),
            _count: self.count.clone(),
            _reserve: None,
        })
    }
}

/// For one export's own socket.
pub struct OwnPlaces {
    /// Each client holds a clone.
    count: Arc<()>,
    /// The client that uses the reserved descriptor holds a clone.
    reserve: Arc<Lease>,
}

impl OwnPlaces {
    pub fn reserve() -> Result<Self, Exhausted> {
        Ok(Self {
            count: Arc::default(),
            reserve: Lease::take(Purpose::Client, RESERVED_DESCRIPTORS)?.into(),
        })
    }

    /// A full socket is no problem of the daemon's, or any of its users could make the host unhealthy.
    pub fn take(&self) -> Result<Place, Refusal> {
        if Arc::strong_count(&self.count) > MAX_OWN_CLIENTS {
            let remedy = "that is the most for an export's own socket";
            return Err(Refusal::at_limit(MAX_OWN_CLIENTS, remedy));
        }
        let mut place = Place {
            _count: self.count.clone(),
            ..Place::default()
        };
        match Arc::strong_count(&self.reserve) {
            1 => place._reserve = Some(self.reserve.clone()),
            _ => place._descriptor = Some(Lease::take_spare(Purpose::Client)?),
        }
        Ok(place)
    }
}
