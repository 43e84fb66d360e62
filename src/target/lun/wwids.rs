//! No two stores are served with one WWID, since multipath would take them for paths to one disk.
//! The config's checks cover the WWIDs that it sets. This also covers those that iserd has generated.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::identity::StoreRecord;
use super::{TIMEOUT, name_of};
use crate::blocking;
use crate::config::{Lun, Naa, Target};
use crate::state::StateDir;

/// A LUN that is closing keeps its WWID for a moment.
const ATTEMPTS: u32 = 30;
const PAUSE: Duration = Duration::from_millis(30);

/// What a generated WWID belongs to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Store {
    Path(PathBuf),
    /// Memory or an RBD image, neither of which has a record in the state folder. Holds the LUN's name.
    Unrecorded(String),
}

impl Store {
    /// `None` if the config sets the LUN's identity.
    fn with_generated_wwid(name: &str, lun: &Lun) -> Option<Self> {
        let unrecorded = || Self::Unrecorded(name.into());
        (!lun.has_fixed_identity()).then(|| lun.path.clone().map_or_else(unrecorded, Self::Path))
    }
}

struct Holder {
    name: String,
    generated_for: Option<Store>,
}

/// For the whole process, like the core's directory in which a copy looks its LUNs up.
fn holders() -> MutexGuard<'static, BTreeMap<Naa, Holder>> {
    static HOLDERS: Mutex<BTreeMap<Naa, Holder>> = Mutex::new(BTreeMap::new());
    HOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{name} would have the WWID {naa}, which belongs to {owner}, so hosts would take two stores for one disk; remove one of the LUNs, or change the `wwid` or `serial`"
)]
pub struct WwidTaken {
    name: String,
    naa: Naa,
    owner: String,
}

/// An open LUN's right to its WWID. Drop it once the LUN has closed.
pub struct WwidClaim(pub Naa);

impl WwidClaim {
    pub async fn take(naa: Naa, name: &str, lun: &Lun) -> io::Result<Self> {
        let mut owner = String::new();
        for _ in 0..ATTEMPTS {
            match holders().entry(naa.clone()) {
                Entry::Occupied(taken) => owner.clone_from(&taken.get().name),
                Entry::Vacant(free) => {
                    free.insert(Holder {
                        name: name.into(),
                        generated_for: Store::with_generated_wwid(name, lun),
                    });
                    return Ok(Self(naa));
                }
            }
            sleep(PAUSE).await;
        }
        let name = "it".into();
        Err(io::Error::other(WwidTaken { name, naa, owner }))
    }
}

impl Drop for WwidClaim {
    fn drop(&mut self) {
        holders().remove(&self.0);
    }
}

/// Refuses a config that gives a LUN the WWID that was generated for another. Otherwise whichever store
/// opened first would get it. Only the records of stores that are not open are read.
pub async fn check(targets: &[&Target], state: Option<StateDir>) -> Result<(), WwidTaken> {
    let luns = || (targets.iter()).flat_map(|&it| it.luns.iter().map(move |lun| (it, lun)));
    let fixed = |(target, lun): (&Target, &Lun)| {
        let naa = match &lun.wwid {
            Some(wwid) => Some(wwid.naa.clone()).filter(Naa::is_local)?,
            // A serial number that iserd has generated has 32 hex digits.
            None => Naa::of_serial(lun.serial.as_ref().filter(|it| it.len() == 32)?),
        };
        Some((naa, name_of(target, lun)))
    };
    let fixed = BTreeMap::from_iter(luns().filter_map(fixed));
    if fixed.is_empty() {
        return Ok(());
    }
    let owners = BTreeMap::from_iter(luns().filter_map(|(target, lun)| {
        let name = name_of(target, lun);
        Some((Store::with_generated_wwid(&name, lun)?, name))
    }));
    let open = |(naa, it): (&Naa, &Holder)| Some((it.generated_for.clone()?, naa.clone()));
    let mut generated = Vec::from_iter(holders().iter().filter_map(open));
    let open = BTreeSet::from_iter(generated.iter().map(|(store, _)| store));
    let closed = Vec::from_iter(owners.keys().filter(|it| !open.contains(it)).cloned());
    if let Some(state) = state.filter(|_| !closed.is_empty()) {
        // A LUN whose record cannot be read does not open, and the claims still keep the two apart.
        let read = move || Vec::from_iter(closed.into_iter().filter_map(|it| recorded(&state, it)));
        let recorded = timeout(TIMEOUT, blocking::run(read)).await;
        generated.extend(recorded.unwrap_or_default());
    }
    for (store, naa) in generated {
        if let Some((name, owner)) = fixed.get(&naa).cloned().zip(owners.get(&store).cloned()) {
            return Err(WwidTaken { name, naa, owner });
        }
    }
    Ok(())
}

fn recorded(state: &StateDir, store: Store) -> Option<(Store, Naa)> {
    let Store::Path(path) = &store else {
        return None;
    };
    let record = StoreRecord::load(Some(state), path).ok()??;
    Some((store, Naa::of_serial(&record.serial())))
}
