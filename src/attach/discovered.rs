//! The devices of a `[[discover]]` section with `attach`. Each is made when its LUN is found, and removed
//! when its LUN has gone and nothing uses it.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{debug, info};

use super::Service;
use crate::config::Frontend;
use crate::initiator::ExportState;

/// Nothing tells when a device's last user has gone.
const REMOVAL_INTERVAL: Duration = Duration::from_secs(2);

impl Service {
    /// Runs until it is aborted. `reloads` brings back the devices that a command has detached.
    pub(super) async fn follow_discovery(self, reloads: watch::Receiver<()>) {
        let devices = watch::Sender::default();
        tokio::join!(
            self.attach_found(reloads, &devices),
            self.remove_abandoned(&devices)
        );
    }

    /// Adds the name of each of discovery's devices to `devices`.
    async fn attach_found(
        &self,
        mut reloads: watch::Receiver<()>,
        devices: &watch::Sender<BTreeSet<String>>,
    ) {
        let mut changes = self.context.initiator.changes();
        // Each export is attached once, so that `iserd detach` lasts.
        let mut seen = BTreeSet::new();
        loop {
            let changing = self.context.changing.lock().await;
            let mut wanted = self.context.initiator.discovered_to_attach();
            seen.retain(|name| wanted.contains_key(name));
            wanted.retain(|name, _| !seen.contains(name));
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
                devices.send_if_modified(|all| all.insert(device));
                seen.insert(name);
            }
            drop(changing);
            tokio::select! {
                Ok(()) = changes.changed() => {}
                Ok(()) = reloads.changed() => seen.clear(),
                else => return,
            }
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

    async fn remove_abandoned(&self, devices: &watch::Sender<BTreeSet<String>>) {
        let mut watched = devices.subscribe();
        while watched.wait_for(|all| !all.is_empty()).await.is_ok() {
            sleep(REMOVAL_INTERVAL).await;
            devices.send_modify(|all| all.retain(|name| self.get(name).is_some()));
            let names = devices.borrow().clone();
            for name in names.into_iter().filter(|name| self.is_abandoned(name)) {
                let _changing = self.context.changing.lock().await;
                if self.is_abandoned(&name) {
                    match self.detach_device(&name).await {
                        Ok(()) => info!("the LUN of {name} has gone, and nothing used its device"),
                        Err(usage) => debug!("the LUN of {name} has gone, but {usage}"),
                    }
                }
            }
        }
    }
}
