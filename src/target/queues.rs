//! The reactors of the targets that share portals, and which of them gets each connection.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::engine::{Engine, Reactor};

/// A queue on each of some reactors. Listeners and LUNs belong to the first.
#[derive(Clone)]
pub struct Queues(Arc<Shared>);

struct Shared {
    reactors: Vec<Reactor>,
    connections: Mutex<Connections>,
}

/// How many connections each queue has.
struct Connections {
    all: Vec<usize>,
    /// Only the hosts that have some.
    by_host: BTreeMap<IpAddr, HostConnections>,
}

struct HostConnections {
    counts: Vec<usize>,
    /// The queue of its latest connection.
    latest: Option<usize>,
}

impl Queues {
    /// On the `count` least loaded reactors, which the engine has.
    pub fn place(engine: &Engine, count: usize) -> Self {
        let mut reactors = vec![engine.place()];
        while reactors.len() < count {
            let taken = Vec::from_iter(reactors.iter().map(Reactor::index));
            reactors.push(engine.place_apart(&taken));
        }
        let connections = Mutex::new(Connections {
            all: vec![0; reactors.len()],
            by_host: BTreeMap::new(),
        });
        Self(Arc::new(Shared {
            reactors,
            connections,
        }))
    }

    pub fn first(&self) -> &Reactor {
        &self.0.reactors[0]
    }

    pub fn others(&self) -> &[Reactor] {
        &self.0.reactors[1..]
    }

    pub fn count(&self) -> usize {
        self.0.reactors.len()
    }

    pub fn indices(&self) -> BTreeSet<u32> {
        self.0.reactors.iter().map(Reactor::index).collect()
    }

    fn connections(&self) -> MutexGuard<'_, Connections> {
        let connections = self.0.connections.lock();
        connections.unwrap_or_else(PoisonError::into_inner)
    }

    /// Chooses the queue that has the fewest connections of this host, and then the fewest of all.
    ///
    /// A login may be about to replace a session that still counts. So a tie goes against the host's latest
    /// queue, which keeps its sessions apart when they all log in again.
    pub fn assign(&self, host: IpAddr) -> Assignment {
        let Connections { all, by_host } = &mut *self.connections();
        let own = by_host.entry(host).or_insert_with(|| HostConnections {
            counts: vec![0; all.len()],
            latest: None,
        });
        let rank = |&queue: &usize| (own.counts[queue], own.latest == Some(queue), all[queue]);
        let queue = (0..all.len()).min_by_key(rank).unwrap_or_default();
        own.latest = Some(queue);
        own.counts[queue] += 1;
        all[queue] += 1;
        Assignment {
            queues: self.clone(),
            host,
            queue,
        }
    }
}

/// A connection's place on a queue. Drop it after the connection has closed.
pub struct Assignment {
    queues: Queues,
    host: IpAddr,
    queue: usize,
}

impl Assignment {
    pub fn reactor(&self) -> &Reactor {
        &self.queues.0.reactors[self.queue]
    }

    /// The end of a login's line in the log. It is empty where there is no choice.
    pub fn describe(&self) -> String {
        match self.queues.count() {
            1 => String::new(),
            _ => format!(", on reactor {}", self.reactor().index()),
        }
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        let Connections { all, by_host } = &mut *self.queues.connections();
        all[self.queue] -= 1;
        if let Some(own) = by_host.get_mut(&self.host) {
            own.counts[self.queue] -= 1;
            if own.counts.iter().all(|&count| count == 0) {
                by_host.remove(&self.host);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(number: u8) -> IpAddr {
        [192, 0, 2, number].into()
    }

    #[tokio::test]
    async fn a_hosts_sessions_stay_apart() {
        let queues = Queues::place(&Engine::simulated(2).unwrap(), 2);
        // Other hosts come in between, and are spread too.
        let [a, b, a2, b2] = [1, 2, 1, 2].map(|number| queues.assign(host(number)));
        assert_eq!([a.queue, b.queue, a2.queue, b2.queue], [0, 1, 1, 0]);

        // A discovery leaves no trace, and a lost session's successor takes its place.
        drop(queues.assign(host(1)));
        drop(a);
        let a = queues.assign(host(1));
        assert_eq!(a.queue, 0);

        // Both log in again before the target has noticed their loss, while one queue has more of others.
        let _other = queues.assign(host(3));
        for old in [[a, a2], [b2, b]] {
            let new = old.map(|replaced| queues.assign(replaced.host));
            assert_ne!(new[0].queue, new[1].queue);
        }
        assert_eq!(queues.connections().by_host.len(), 1);
    }
}
