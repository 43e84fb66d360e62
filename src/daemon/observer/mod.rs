//! Reading the running daemon's state and counters, for the control socket and the metrics.
//!
//! A query waits for nothing but the reactors, and for those only briefly. It asks them about all parts at
//! once, so that they answer in batches.

mod named;
mod paths;
mod problems;
mod reservation;
mod status;
mod traffic;

use std::collections::BTreeMap;

use futures_util::future::join_all;
use tokio::time::timeout;
use tracing::debug;

pub use self::status::source_of;
use self::status::{
    device_status, discovery_status, export_status, missing_export, socket_status, target_status,
};
use crate::config::Object;
use crate::control::Answer;
use crate::control::paths::{ChangedPaths, PathRequest};
use crate::control::reservation::{Report, Request};
use crate::control::server::StatusSource;
use crate::control::sessions::{DropSessions, DroppedSessions};
use crate::control::status::{Export, Status};
use crate::control::traffic::Traffic;
use crate::engine::VolumeStats;
use crate::initiator::{self, View};
use crate::problem::REACTOR_TIMEOUT;
use crate::state::StateDir;
use crate::target::{TargetStatus, TargetsWatch};
use crate::{attach, blocking, nbd};

#[derive(Clone)]
pub struct Observer {
    pub initiator: initiator::Service,
    pub devices: attach::Service,
    pub sockets: nbd::ExportSockets,
    pub targets: TargetsWatch,
    pub state: StateDir,
}

struct ExportReading {
    view: View,
    /// Zeroes if it has no volume, and `None` if its reactor does not answer.
    stats: Option<Box<VolumeStats>>,
}

async fn read_export(view: View) -> ExportReading {
    let stats = match &view.device {
        Some(device) => timeout(REACTOR_TIMEOUT, device.volume.stats()).await.ok(),
        None => Some(Ok(VolumeStats::default())),
    };
    // An export that is being removed may have closed its volume meanwhile.
    let failed = |cause: &_| debug!("no counters for export {}: {cause}", view.config.name);
    let stats = stats.map(|stats| stats.inspect_err(failed).unwrap_or_default().into());
    ExportReading { view, stats }
}

impl Observer {
    fn views(&self) -> Vec<View> {
        let exports = self.initiator.exports().into_iter();
        Vec::from_iter(exports.map(|(_, export)| export.view.borrow().clone()))
    }

    async fn read(&self, views: Vec<View>) -> (Vec<ExportReading>, Vec<TargetStatus>) {
        let exports = join_all(views.into_iter().map(read_export));
        tokio::join!(exports, self.targets.status())
    }

    /// Gives each device to its export. Any rows that this needs are added at the end.
    fn add_devices(&self, exports: &mut Vec<Export>) {
        let rows = BTreeMap::from_iter(exports.iter().map(|row| row.name.clone()).zip(0..));
        for (name, state) in self.devices.states() {
            // A device can have been attached under any of its export's names.
            let export = self.devices.export_of(&name);
            let index = export.and_then(|export| rows.get(&export.view.borrow().config.name));
            let device = Some(device_status(&name, &state));
            match index.map(|index: &usize| &mut exports[*index]) {
                Some(row) if row.device.is_none() => row.device = device,
                Some(row) => {
                    let mut row = row.clone();
                    (row.name, row.device, row.socket) = (name, device, None);
                    exports.push(row);
                }
                None => exports.push(missing_export(name, &state)),
            }
        }
    }

    /// Its exports, paths, targets and LUNs are in the order of the readings.
    fn describe(&self, exports: &[ExportReading], targets: &[TargetStatus]) -> Status {
        let mut exports = Vec::from_iter(exports.iter().map(export_status));
        for row in &mut exports {
            row.socket = self.sockets.state(&row.name).map(socket_status);
        }
        self.add_devices(&mut exports);
        let describe = |each| discovery_status(each, |at| self.initiator.is_portal_disabled(at));
        let discovery = self.initiator.discovery().into_iter().map(describe);
        let targets = targets.iter().map(target_status).collect();
        Status::new(problems::of_limits(), exports, discovery.collect(), targets)
    }
}

impl StatusSource for Observer {
    async fn status(&self) -> Status {
        let (exports, targets) = self.read(self.views()).await;
        self.describe(&exports, &targets)
    }

    async fn status_of(&self, name: &str) -> Answer<Status> {
        self.read_named(name).await
    }

    async fn objects(&self) -> Answer<Vec<Object>> {
        let state = self.state.clone();
        let mut objects = blocking::run(move || state.objects())
            .await
            .map_err(|it| it.to_string())?;
        objects
            .iter_mut()
            .for_each(|object| object.settings.hide_secrets());
        Ok(objects)
    }

    async fn drop_sessions(&self, request: DropSessions) -> Answer<DroppedSessions> {
        self.targets.registry.drop_sessions(&request).await
    }

    async fn disable_paths(&self, request: PathRequest) -> Answer<ChangedPaths> {
        paths::disable(&self.initiator, request).await
    }

    async fn enable_paths(&self, request: PathRequest) -> Answer<ChangedPaths> {
        paths::enable(&self.initiator, request).await
    }

    async fn reservation(&self, request: Request) -> Answer<Report> {
        self.run_reservation_request(request).await
    }

    async fn traffic(&self) -> Traffic {
        let views = self.views();
        let sessions = traffic::sessions_by_path(&views);
        let ((exports, targets), paths) =
            tokio::join!(self.read(views), traffic::read_paths(sessions));
        let status = self.describe(&exports, &targets);
        traffic::combine(&status, &exports, paths, &targets)
    }
}
