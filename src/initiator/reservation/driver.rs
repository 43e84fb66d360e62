//! The I/O behind registrations: commands on links, and records in the state folder.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Registration;
use super::nexus::Nexus;
use super::record::{NexusName, Record, Store};
use crate::blocking;
use crate::config::{LunAddress, format_hex_id};
use crate::control::health::Time;
use crate::engine::Link;
use crate::initiator::probe::LunInfo;
use crate::initiator::remote::Context;
use crate::initiator::session::Session;
use crate::initiator::{Failure, lock};
use crate::proto::scsi::reservation::Order;
use crate::proto::scsi::{LunId, Outcome};
use crate::state::{self, StateDir, StateError};

const RECORD: state::Record = state::Record {
    folder: "registrations",
    version: 1,
};
/// Then another path is tried, well within the minute that Pacemaker gives a fence.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const BUSY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct LinkNexus {
    name: NexusName,
    /// A member must not keep its link open.
    link: Weak<Link>,
    lun: LunId,
    met_attention: Arc<AtomicBool>,
}

impl LinkNexus {
    pub fn has_met_attention(&self) -> bool {
        self.met_attention.load(Ordering::Relaxed)
    }
}

impl Nexus for LinkNexus {
    fn name(&self) -> &NexusName {
        &self.name
    }

    fn is(&self, other: &Self) -> bool {
        self.link.ptr_eq(&other.link) && self.lun == other.lun
    }

    fn has_ended(&self) -> bool {
        self.link.strong_count() == 0
    }

    async fn send(&self, order: &Order) -> Result<(Outcome, Vec<u8>), Failure> {
        let link = (self.link.upgrade()).ok_or_else(|| Failure::transient("the path was lost"))?;
        let sent = link.execute(self.lun, &order.command, &order.parameters);
        let answer = match order.aborts_commands() {
            true => sent.await?,
            false => timeout(ANSWER_TIMEOUT, sent).await.map_err(|_| {
                let name = order.command.name;
                Failure::transient(format_args!("the target does not answer {name}"))
            })??,
        };
        if answer.0.is_attention() {
            self.met_attention.store(true, Ordering::Relaxed);
        } else if answer.0.is_transient() {
            sleep(BUSY_PAUSE).await;
        }
        Ok(answer)
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    disk: String,
    #[serde(flatten)]
    record: Record,
}

pub struct FolderStore {
    /// The tools and the plugin have none.
    folder: Option<StateDir>,
    disk: String,
    latest: Arc<Mutex<Option<Record>>>,
    /// Held in the pool, from reading `latest` until that is written.
    writing: Arc<Mutex<()>>,
}

impl Store for FolderStore {
    async fn save(&self, record: Option<Record>) -> Result<(), Failure> {
        let Some(folder) = self.folder.clone() else {
            return Err(Failure::lasting("only the daemon can keep a key"));
        };
        *lock(&self.latest) = record;
        let (disk, latest, writing) =
            (self.disk.clone(), self.latest.clone(), self.writing.clone());
        let saved = blocking::run(move || {
            let _writing = lock(&writing);
            let latest = lock(&latest).clone();
            match latest {
                Some(record) => {
                    folder.write_urgently(RECORD, &disk.clone(), &Stored { disk, record })
                }
                None => folder.remove(RECORD, &disk),
            }
        });
        saved.await.map_err(Failure::transient)
    }

    fn now(&self) -> u64 {
        Time::now().0
    }

    fn disk(&self) -> &str {
        &self.disk
    }
}

pub type DiskRegistration = Registration<LinkNexus, FolderStore>;

/// The disks that have a record, and those of the exports.
#[derive(Default)]
pub struct Registrations {
    folder: Option<StateDir>,
    disks: Mutex<BTreeMap<String, Arc<DiskRegistration>>>,
}

impl Registrations {
    /// This reads the state folder, and so blocks.
    pub fn load(folder: &StateDir) -> Result<Self, StateError> {
        let all = Self {
            folder: Some(folder.clone()),
            disks: Mutex::default(),
        };
        for Stored { disk, record } in folder.read_all(RECORD)? {
            lock(&all.disks).insert(disk.clone(), all.open(disk, Some(record)));
        }
        Ok(all)
    }

    fn open(&self, disk: String, record: Option<Record>) -> Arc<DiskRegistration> {
        let store = FolderStore {
            folder: self.folder.clone(),
            disk,
            latest: Arc::default(),
            writing: Arc::default(),
        };
        Arc::new(Registration::new(record, store))
    }

    fn get(&self, disk: String) -> Arc<DiskRegistration> {
        let mut disks = lock(&self.disks);
        if let Some(known) = disks.get(&disk) {
            return known.clone();
        }
        // Not for each disk, since that would take time that grows with the square of their number.
        if disks.len().is_power_of_two() {
            disks.retain(|_, it| Arc::strong_count(it) > 1 || it.record().is_some());
        }
        let new = self.open(disk.clone(), None);
        disks.insert(disk, new.clone());
        new
    }
}

/// How an export and its paths reach the registrations.
#[derive(Clone)]
pub struct Registrar {
    pub context: Arc<Context>,
    pub export: Arc<str>,
}

impl Registrar {
    /// A disk whose identity others may have too is known by its export as well.
    pub fn of(&self, info: &LunInfo, at: &LunAddress) -> Arc<DiskRegistration> {
        self.context.registrations.get(match info.ambiguity() {
            None => info.identity_at(at),
            Some(_) => format!("{} of export {}", info.identity_at(at), self.export),
        })
    }

    pub fn nexus(&self, session: &Session, link: &Arc<Link>, lun: LunId) -> LinkNexus {
        let (portal, target) = (&session.portal, session.target.lower_case());
        let of_session = format!("{portal}{}, queue {}", portal.origin(), session.queue);
        // Each iSCSI session is an initiator port. On SRP, all channels with one port ID are.
        let port = match portal.transport.is_srp() {
            true => format_hex_id(&self.context.local.srp_port_id(portal)),
            false => of_session.clone(),
        };
        LinkNexus {
            name: NexusName {
                ports: format!("{port}, to {target}"),
                session: of_session,
            },
            link: Arc::downgrade(link),
            lun,
            met_attention: Arc::default(),
        }
    }
}
