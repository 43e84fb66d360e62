//! Passes a reservation request to its export.

use super::Observer;
use crate::control::Answer;
use crate::control::reservation::{Report, Request};
use crate::text::escape;

impl Observer {
    pub(super) async fn run_reservation_request(&self, request: Request) -> Answer<Report> {
        let name = &request.export;
        let export = (self.initiator.export(name)).ok_or_else(|| self.devices.unknown(name))?;
        let report = export.reservation(request.action).await;
        report.map_err(|cause| format!("export {}: {cause}", escape(name)))
    }
}
