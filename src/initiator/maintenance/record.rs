//! The set of disabled paths, in memory and in the state folder.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use crate::blocking;
use crate::config::{LunAddress, Source};
use crate::state::{Record, StateDir, StateError};

const RECORD: Record = Record {
    folder: "",
    version: 1,
};
const KEY: &str = "disabled-paths";

/// A path as `iserd status` shows it. Exports that have the same one share it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PathKey {
    url: String,
    source: Option<IpAddr>,
}

impl PathKey {
    pub fn of(address: &LunAddress) -> Self {
        Self {
            url: address.url(),
            source: address.portal.source.map(|source| source.ip),
        }
    }

    /// `None` if the record was damaged.
    pub fn address(&self) -> Option<LunAddress> {
        let mut address: LunAddress = self.url.parse().ok()?;
        address.portal.source = self.source.map(|ip| Source {
            ip,
            has_own_port_id: false,
        });
        Some(address)
    }
}

/// Each with the name of its export, if discovery made that.
pub type PathSet = BTreeMap<PathKey, Option<String>>;

#[derive(Serialize, Deserialize)]
struct StoredPath {
    #[serde(flatten)]
    path: PathKey,
    discovered_as: Option<String>,
}

/// The default is that of a tool, which stores nothing.
#[derive(Clone, Default)]
pub struct DisabledPaths {
    paths: watch::Sender<PathSet>,
    /// Whoever changes the set holds this.
    state: Arc<Mutex<Option<StateDir>>>,
}

/// A change of the set. There is one at a time, so that a check made meanwhile still holds when it is saved.
pub struct Edit {
    pub paths: PathSet,
    shared: watch::Sender<PathSet>,
    state: OwnedMutexGuard<Option<StateDir>>,
}

impl DisabledPaths {
    /// Reads the state folder, and so blocks.
    pub fn load(state: &StateDir) -> Result<Self, StateError> {
        let stored: Vec<StoredPath> = state.read(RECORD, KEY)?.unwrap_or_default();
        let paths = stored.into_iter().map(|it| (it.path, it.discovered_as));
        Ok(Self {
            paths: watch::Sender::new(paths.collect()),
            state: Arc::new(Mutex::new(Some(state.clone()))),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.paths.borrow().is_empty()
    }

    pub fn contains(&self, address: &LunAddress) -> bool {
        !self.is_empty() && self.paths.borrow().contains_key(&PathKey::of(address))
    }

    pub fn subscribe(&self) -> watch::Receiver<PathSet> {
        self.paths.subscribe()
    }

    pub async fn edit(&self) -> Edit {
        let state = self.state.clone().lock_owned().await;
        Edit {
            paths: self.paths.borrow().clone(),
            shared: self.paths.clone(),
            state,
        }
    }
}

impl Edit {
    /// The exports see the change once it is on stable storage. It completes even if the caller is cancelled.
    pub async fn save(self) -> Result<(), StateError> {
        if self.paths == *self.shared.borrow() {
            return Ok(());
        }
        let save = async move {
            let stored = self.paths.clone().into_iter();
            let stored = Vec::from_iter(stored.map(|(path, discovered_as)| StoredPath {
                path,
                discovered_as,
            }));
            if let Some(state) = self.state.clone() {
                blocking::run(move || match stored.is_empty() {
                    true => state.remove(RECORD, KEY),
                    false => state.write(RECORD, KEY, &stored),
                })
                .await?;
            }
            self.shared.send_replace(self.paths);
            drop(self.state);
            Ok(())
        };
        // The task is cancelled only with the runtime, and a panic aborts the process.
        (tokio::spawn(save).await).expect("the caller does not outlive the runtime")
    }
}
