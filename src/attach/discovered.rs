//! The devices of a `[[discover]]` section with `attach`. Each is made when its LUN is found, and removed
//! when its LUN has gone and nothing uses it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval};
use tracing::{debug, info};

use super::Service;
use crate::config::Frontend;
use crate::initiator::ExportState;

const REMOVAL_INTERVAL: Duration = Duration::from_secs(2);
/// Nothing tells when a device's last user has gone, and each look starts a process.
const PAUSE_WHILE_IN_USE: Duration = Duration::from_secs(20);

#[derive(Default)]
struct Followed {
    /// The exports that have been given a device. Each gets one once, so that `iserd detach` lasts.
    exports: BTreeSet<String>,
    /// The names of their devices, and of those whose LUNs have gone since. Each has the time from which
    /// its removal may be tried.
    devices: BTreeMap<String, Instant>,
}

impl Service {
    /// Runs until it is aborted. `reloads` brings back the devices that a command has detached.
    pub(super) async fn follow_discovery(self, mut reloads: watch::Receiver<()>) {
        let mut changes = self.context.initiator.changes();
        let mut followed = Followed::default();
        let mut removals = interval(REMOVAL_INTERVAL);
        removals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.attach_found(&mut followed).await;
        loop {
            tokio::select! {
                Ok(()) = changes.changed() => self.attach_found(&mut followed).await,
                Ok(()) = reloads.changed() => {
                    followed.exports.clear();
                    self.attach_found(&mut followed).await;
                }
                _ = removals.tick(), if !followed.devices.is_empty() => {
                    self.remove_abandoned(&mut followed).await;
                }
                else => return,
            }
        }
    }

    async fn attach_found(&self, followed: &mut Followed) {
        let _changing = self.context.changing.lock().await;
        // The shutdown may already have removed the other devices, and would leave a new one behind.
        if self.context.powering_off.borrow().is_some() {
            return;
        }
        let mut wanted = self.context.initiator.discovered_to_attach();
        followed.exports.retain(|name| wanted.contains_key(name));
        wanted.retain(|name, _| !followed.exports.contains(name));
        let mut served = match wanted.is_empty() {
            true => HashMap::new(),
            false => self.devices_by_export(),
        };
        for (name, export) in wanted {
            let device = match served.remove(&export.id()) {
                Some(device) => device,
                // A device of that name serves another export, and must go first.
                None if self.get(&name).is_some() => continue,
                None => {
                    self.supervise(&name, None);
                    name.clone()
                }
            };
            followed.devices.insert(device, Instant::now());
            followed.exports.insert(name);
        }
    }

    /// The name of each export's device, by the export's ID. It may be any of the export's names.
    fn devices_by_export(&self) -> HashMap<usize, String> {
        let with_export = |device: String| Some((self.export_of(&device)?.id(), device));
        self.states().into_keys().filter_map(with_export).collect()
    }

    /// Whether the device has no more use, unless something has it open.
    fn is_abandoned(&self, name: &str) -> bool {
        let Some(handle) = self.get(name) else {
            return false;
        };
        let node = handle.state.borrow().node;
        let Some(export) = self.export_of(name) else {
            return node.is_none();
        };
        let may_go = match node.map(|node| node.frontend) {
            None => true,
            // Within `hold` the LUN may return, and a mount that comes meanwhile waits for that.
            Some(Frontend::Nbd) => export.view.borrow().state() == ExportState::Failed,
            // Only a read shows that nobody has it open, and the disk cannot be read.
            Some(Frontend::Ublk) => false,
        };
        may_go && self.context.initiator.has_vanished(name)
    }

    async fn remove_abandoned(&self, followed: &mut Followed) {
        followed.devices.retain(|name, _| self.get(name).is_some());
        let now = Instant::now();
        let due = followed.devices.iter().filter(|(_, from)| **from <= now);
        let abandoned = due.map(|(name, _)| name).filter(|it| self.is_abandoned(it));
        for name in Vec::from_iter(abandoned.cloned()) {
            let changing = self.context.changing.lock().await;
            if !self.is_abandoned(&name) {
                continue;
            }
            let export = (self.export_of(&name)).map(|it| it.view.borrow().config.name.clone());
            match self.detach_device(&name).await {
                Ok(()) => {
                    info!("the LUN of {name} has gone, and nothing used its device");
                    // Its name may pass to a new disk at once.
                    followed.exports.remove(&export.unwrap_or(name));
                }
                Err(usage) => {
                    debug!("the LUN of {name} has gone, but {usage}");
                    followed
                        .devices
                        .insert(name, Instant::now() + PAUSE_WHILE_IN_USE);
                }
            }
            drop(changing);
            // A look at a device that is open takes seconds, and new LUNs must not wait for all of those.
            self.attach_found(followed).await;
        }
    }
}
