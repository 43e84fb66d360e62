//! A device without a connection to its export: its I/O waits for `hold`, and then fails.

use std::fmt::Display;

use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep_until};
use tracing::error;

use super::{DeviceSupervisor, Interruption, PAUSE_BEFORE_RECONNECT};
use crate::attach::POWER_OFF_HOLD;
use crate::attach::connection::Connection;
use crate::attach::label::Label;
use crate::config::{ExportOptions, Frontend, Hold};
use crate::initiator::{Device, Export, ExportState, View};

/// A login that is under way is not an outage, even where `hold` is zero.
const LOGIN_GRACE: Duration = Duration::from_secs(10);

/// Whatever answers a device's requests with errors. Dropping it ends that, and the requests that it has
/// not answered go to the next connection.
pub(super) struct Failing {
    connection: Connection,
    _server: Box<dyn Send + Sync>,
}

impl Failing {
    pub fn new(connection: Connection, server: impl Send + Sync + 'static) -> Self {
        let _server = Box::new(server);
        Self {
            connection,
            _server,
        }
    }
}

impl DeviceSupervisor {
    /// Waits until the export has a working path to the device's disk, and at least for `pause`.
    pub(super) async fn wait_for_disk(
        &mut self,
        pause: Duration,
    ) -> Result<(Export, Device), Interruption> {
        let mut changes = self.context.initiator.changes();
        let mut powering_off = self.context.powering_off.subscribe();
        let mut pause_ends = Some(Instant::now() + pause);
        loop {
            let device_size = self.device_size().await;
            let mut export = self.export();
            if let Some(export) = &mut export {
                let view = export.view.borrow_and_update().clone();
                let (hold, found) = (view.config.options.hold, self.disk_in(&view, device_size));
                drop(view);
                self.save_hold(hold).await;
                if let Some(device) = found.filter(|_| pause_ends.is_none()) {
                    if self.failing.take().is_none() {
                        return Ok((export.clone(), device));
                    }
                    // The kernel takes a new socket only when it has seen the old one close.
                    pause_ends = Some(Instant::now() + PAUSE_BEFORE_RECONNECT);
                    self.unserved_since = Instant::now();
                }
            }
            let hold_ends = self.hold_ends().filter(|_| pause_ends.is_none());
            let view_changed = export.as_mut().map(|export| export.view.changed());
            let failing_ended = (self.failing.as_mut()).map(|it| it.connection.ended());
            tokio::select! {
                biased;
                request = self.detach_requests.recv() => self.handle_detach(request).await?,
                Some(()) = OptionFuture::from(pause_ends.map(sleep_until)) => pause_ends = None,
                Ok(()) = changes.changed() => {}
                Ok(()) = powering_off.changed() => {}
                Some(Ok(())) = OptionFuture::from(view_changed) => {}
                Some(ended) = OptionFuture::from(failing_ended) => {
                    self.failing = None;
                    return Err(self.connection_lost(ended));
                }
                Some(()) = OptionFuture::from(hold_ends.map(sleep_until)) => self.fail_requests().await?,
            }
        }
    }

    /// The export's disk, if the export is up and the device was made for that disk.
    fn disk_in(&self, view: &View, device_size: u64) -> Option<Device> {
        if let Some((node, label)) = &self.attached {
            if self.ublk.is_some() {
                self.report_problem(format!(
                    "the kernel lets only a new process serve {node} again; restart iserd"
                ));
                return None;
            }
            let difference = match &view.device {
                Some(device) => difference(label, device_size, device),
                None => view
                    .swapped
                    .then(|| format!("no path leads to the identity {}", label.identity)),
            };
            if let Some(difference) = difference {
                self.report_problem(format!(
                    "{node} belongs to another disk: {difference}; restore that LUN, or unmount and detach"
                ));
                return None;
            }
        }
        let is_up = view.state() == ExportState::Up;
        view.device.clone().filter(|_| is_up)
    }

    /// Whether the export may yet come up at its first attempt.
    fn is_logging_in(&self) -> bool {
        let Some(export) = self.export() else {
            return self.context.initiator.discovers();
        };
        let view = export.view.borrow();
        view.paths.iter().any(|path| path.last_error().is_none())
    }

    /// When waiting requests must fail. `None` if they may wait for ever, or none can be waiting.
    fn hold_ends(&self) -> Option<Instant> {
        if self.attached.is_none() || self.failing.is_some() {
            return None;
        }
        let own = match self.hold.unwrap_or(ExportOptions::default().hold) {
            Hold::For(hold) if self.is_logging_in() => {
                Some(self.unserved_since + hold.max(LOGIN_GRACE))
            }
            Hold::For(hold) => Some(self.unserved_since + hold),
            Hold::Forever => None,
        };
        let powering_off = *self.context.powering_off.borrow();
        let last = powering_off.map(|since| since + POWER_OFF_HOLD);
        own.into_iter().chain(last).min()
    }

    async fn fail_requests(&mut self) -> Result<(), Interruption> {
        let (node, _) = *self.attached.as_ref().ok_or(Interruption::Vanished)?;
        self.failing = Some(match node.frontend {
            Frontend::Nbd => self.fail_nbd().await?,
            Frontend::Ublk => self.fail_ublk().await?,
        });
        let name = &self.name;
        error!("export {name}: not up for longer than hold; I/O on {node} fails until it is");
        self.state.send_modify(|now| {
            let problem = || "its I/O fails, since the export has not come up within hold".into();
            now.problem.get_or_insert_with(problem);
            now.record_outage();
        });
        Ok(())
    }
}

/// Why `found` is not the disk that a device of this label and size was made for.
fn difference(label: &Label, size: u64, found: &Device) -> Option<String> {
    let differs = |what, found: &dyn Display, expected: &dyn Display| {
        Some(format!(
            "the export's {what} is {found} instead of {expected}"
        ))
    };
    if found.identity != label.identity {
        differs("identity", &found.identity, &label.identity)
    } else if found.block_size != label.block_size {
        differs("block size", &found.block_size, &label.block_size)
    } else if found.size < size {
        differs("size", &found.size, &size)
    } else {
        None
    }
}
