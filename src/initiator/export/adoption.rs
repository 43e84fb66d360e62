//! An export adopts its disk, with the in-doubt and lost writes that earlier exports and daemons left there.

use std::sync::Arc;

use tokio::sync::watch;
use tracing::{error, warn};

use super::{ExportTask, exported, is_continued};
use crate::config::Durability;
use crate::engine::Volume;
use crate::initiator::fence::{LostWrite, VolumeFences};
use crate::initiator::path::AdoptedDisk;
use crate::initiator::view::View;
use crate::initiator::{Failure, lock};

impl ExportTask {
    /// Finds the removed exports that may still write to this disk. Returns whether there are any.
    pub(super) fn find_predecessors(&mut self, new: &AdoptedDisk) -> bool {
        let had_the_disk = |view: &&watch::Receiver<View>| {
            let View { config, device, .. } = &*view.borrow();
            view.has_changed().is_ok()
                && (device.as_ref()).is_some_and(|old| old.identity == new.identity)
                && (new.disk.info.ambiguity().is_none()
                    || config.name == self.set.config.name
                    || is_continued(config, &self.set.config))
        };
        let retiring = lock(&self.remote.context.retiring);
        self.predecessors = retiring.iter().filter(had_the_disk).cloned().collect();
        !self.predecessors.is_empty()
    }

    pub(super) async fn adopt(&mut self, new: AdoptedDisk) -> Result<(), Failure> {
        let (name, marker) = (self.set.config.name.clone(), &self.remote.context.marker);
        let disk = exported(&self.set.config, &new);
        self.lost_write = marker.find_lost_write(disk, &new.found_at);
        self.queues[0].invalidations.lost_write = self.lost_write.is_some().into();
        if self.lost_write.is_some() {
            error!(
                "export {name}: the target has lost a write to this disk, so the next flush fails"
            );
        }
        let mut args = self.volume_args(&new.disk);
        args.lost_write = self.lost_write.is_some().into();
        let mut peers = Vec::new();
        for queue in 0..self.queues.len() {
            peers.push(self.remote.peer(queue).await?);
        }
        let on = Vec::from_iter(peers.iter().map(Arc::as_ref));
        let volume = Arc::new(Volume::with_queues(&on, &name, &args).await?);
        if let Some(cause) = &new.disk.info.unreadable {
            warn!(
                "export {name}: its LUN's identity cannot be read, so a swapped disk would go unnoticed: {cause}"
            );
        } else if let Some(ambiguity) = new.disk.info.ambiguity() {
            warn!(
                "export {name}: its LUN {ambiguity}, so a swapped disk would go unnoticed; {}",
                ambiguity.remedy()
            );
        }
        let (remote, changed) = (self.remote.clone(), &self.fences_changed);
        self.fences = Some(VolumeFences::open(remote, peers, volume.clone(), disk, changed).await?);
        for (index, queue) in self.queues.iter_mut().enumerate() {
            queue.watch = Some(volume.invalidations(index));
        }
        (self.set.adopted, self.volume) = (Some(new), Some(volume.clone()));
        if self.set.config.options.durability == Durability::Replay && marker.crash.is_some() {
            warn!(
                "export {name}: the last daemon's unflushed writes are no longer covered by replay; flushing"
            );
            self.tasks.spawn(async move {
                if let Err(cause) = volume.internal_flush().await {
                    error!("export {name}: that flush failed: {cause}");
                }
            });
        }
        Ok(())
    }

    /// A client that outlasts this export or this daemon must still see a flush fail.
    pub(super) async fn record_lost_write(&mut self, is_unreported: bool) {
        let has_changed = is_unreported != self.lost_write.is_some();
        let Some(adopted) = self.set.adopted.as_ref().filter(|_| has_changed) else {
            return;
        };
        let (name, marker) = (&self.set.config.name, &self.remote.context.marker);
        let lost = self.lost_write.take().unwrap_or(LostWrite {
            identity: adopted.identity.clone(),
            export: name.clone(),
        });
        self.lost_write = is_unreported.then(|| lost.clone());
        if let Err(cause) = marker.set_lost_write(lost, is_unreported).await {
            error!("export {name}: {cause}");
        }
    }
}
