//! The status of one export, target or LUN, at a cost that does not depend on the others.

use super::status::{device_status, export_status, missing_export, socket_status, target_status};
use super::{Observer, read_export};
use crate::config::refuse_url_with_secret;
use crate::control::Answer;
use crate::control::status::{Export, Status, Target};
use crate::text::{near_miss, quote};

impl Observer {
    async fn named_export(&self, name: &str) -> Option<Export> {
        let device_name = self.devices.device_name(name);
        let device = self.devices.state(&device_name);
        let Some(export) = self.initiator.export(name) else {
            return device.map(|device| missing_export(device_name, &device));
        };
        let view = export.view.borrow().clone();
        let mut row = export_status(&read_export(view).await);
        row.socket = self.sockets.state(&row.name).map(socket_status);
        row.device = device.map(|device| device_status(&device_name, &device));
        Some(row)
    }

    /// A LUN comes with its target's portals, but without its other LUNs.
    async fn named_target(&self, name: &str) -> Option<Target> {
        let (target, lun) = match name.rsplit_once('/') {
            Some((target, lun)) => (target, Some(lun.parse().ok()?)),
            None => (name, None),
        };
        let status = self
            .targets
            .status_of(&target.trim().to_lowercase(), lun)
            .await?;
        Some(target_status(&status))
    }

    /// If an export and a target both have the name, it has both.
    pub(super) async fn read_named(&self, name: &str) -> Answer<Status> {
        let (export, target) = tokio::join!(self.named_export(name), self.named_target(name));
        if export.is_some() || target.is_some() {
            let (exports, targets) = (Vec::from_iter(export), Vec::from_iter(target));
            return Ok(Status::new(Vec::new(), exports, Vec::new(), targets));
        }
        refuse_url_with_secret(name).map_err(|invalid| invalid.to_string())?;
        let mut known = self.targets.names();
        known.extend(self.initiator.exports().into_iter().map(|(name, _)| name));
        let remedy = match near_miss(name, known.iter().map(String::as_str)) {
            Some(near) => format!("did you mean {}?", quote(near)),
            None => "`iserd status` lists them".into(),
        };
        Err(format!(
            "there is no export, target or LUN named {}; {remedy}",
            quote(name)
        ))
    }
}
