//! The task that keeps one export's block device connected, and resizes it when its disk grows.
//!
//! A call into the kernel is never abandoned, so the task always knows what the kernel has.

mod nbd;
mod notes;
mod ublk;
mod waiting;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use self::waiting::Failing;
use super::claim::Claim;
use super::connection::Connection;
use super::label::Label;
use super::node::Node;
use super::ublk::Server;
use super::{AttachContext, SupervisorHandle, link, record};
use crate::config::{Frontend, Hold};
use crate::descriptors::{Lease, Purpose};
use crate::initiator::{Device, Export, ExportState, View};
use crate::problem::Outage;
use crate::text::format_size;
use crate::{blocking, engine};

const PAUSE_BEFORE_RECONNECT: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct DeviceState {
    pub node: Option<Node>,
    /// The identity of the disk that the device was made for.
    pub identity: Option<String>,
    pub connected: bool,
    /// Why it is not connected, unless it only waits for its export.
    pub problem: Option<String>,
    pub outage: Outage,
    /// What its driver cannot do, and where it differs from the config.
    pub notes: Vec<String>,
}

impl DeviceState {
    /// Call it after a change of `connected` or `problem`.
    fn record_outage(&mut self) {
        self.outage.record(!self.connected, self.problem.clone());
    }
}

pub struct DetachRequest {
    /// `None` removes the device even if it is open.
    pub claim: Option<Claim>,
    pub done: oneshot::Sender<io::Result<()>>,
}

pub(super) struct DeviceSupervisor {
    name: String,
    context: Arc<AttachContext>,
    /// The device that exists in the kernel, if any.
    attached: Option<(Node, Label)>,
    state: watch::Sender<DeviceState>,
    /// When this closes, the task ends and leaves the device to the next daemon.
    detach_requests: mpsc::Receiver<DetachRequest>,
    /// The value in the device's record.
    hold: Option<Hold>,
    unserved_since: Instant,
    failing: Option<Failing>,
    /// The queues of a ublk device. No others can take their place while the daemon runs.
    ublk: Option<Server>,
    /// Kept between connections, so that no NBD client takes the place of a device in use.
    descriptors: Option<Lease>,
}

/// Why the supervisor stopped serving a connection.
enum Interruption {
    ConnectionLost,
    Failed(io::Error),
    /// Somebody else has disconnected the device.
    Vanished,
    /// The device was detached on request, or the daemon is stopping.
    Stopped,
}

impl From<io::Error> for Interruption {
    fn from(cause: io::Error) -> Self {
        Self::Failed(cause)
    }
}

async fn exists(node: Node, label: &Label) -> bool {
    let label = label.clone();
    blocking::run(move || node.has(&label)).await
}

/// Creates the link, and sends udev another event. Its first came before the link existed, and perhaps
/// before the device had a size.
fn publish(name: &str, node: Node, wishes: link::Wishes, is_new: bool) {
    let has_news = link::make(name, node, wishes).unwrap_or_else(|cause| {
        warn!("cannot make {}: {cause}", link::path(name).display());
        true
    });
    if (is_new || has_news)
        && let Err(cause) = node.announce()
    {
        warn!("cannot tell udev of {node}: {cause}");
    }
}

impl DeviceSupervisor {
    /// Starts the task. If the device exists already, its export accepts only that device's disk.
    pub fn spawn(
        context: Arc<AttachContext>,
        name: &str,
        attached: Option<(Node, Label)>,
    ) -> SupervisorHandle {
        let identity = attached.as_ref().map(|(_, label)| label.identity.clone());
        context.initiator.expect_disk(name, identity.clone());
        let (state, watched) = watch::channel(DeviceState {
            node: attached.as_ref().map(|(node, _)| *node),
            identity,
            ..Default::default()
        });
        let (sender, detach_requests) = mpsc::channel(1);
        let supervisor = Self {
            name: name.to_owned(),
            context,
            attached,
            state,
            detach_requests,
            hold: None,
            unserved_since: Instant::now(),
            failing: None,
            ublk: None,
            descriptors: None,
        };
        tokio::spawn(supervisor.run());
        SupervisorHandle {
            state: watched,
            detach_requests: sender,
        }
    }

    async fn run(mut self) {
        if self.attached.is_some() {
            self.hold = record::read(&self.context.state_dir, &self.name).await;
        }
        let mut pause = Duration::ZERO;
        loop {
            let Err(end) = self.serve(pause).await;
            pause = PAUSE_BEFORE_RECONNECT;
            if self.state.borrow().connected {
                self.state.send_modify(|now| {
                    now.connected = false;
                    now.record_outage();
                });
                self.unserved_since = Instant::now();
            }
            match end {
                Interruption::ConnectionLost => match &self.attached {
                    Some((node, label)) if !exists(*node, label).await => break,
                    _ => {}
                },
                Interruption::Failed(cause) => {
                    self.report_problem(cause.to_string());
                    pause = PAUSE_AFTER_FAILURE;
                }
                Interruption::Vanished => break,
                Interruption::Stopped => return,
            }
        }
        if let Some((node, _)) = self.attached {
            let name = &self.name;
            match *self.context.powering_off.borrow() {
                Some(_) => info!("export is detached: {name} from {node}"),
                None => warn!("export {name}: something else has disconnected {node}"),
            }
        }
        self.clean_up().await;
    }

    fn export(&self) -> Option<Export> {
        self.context.export_of(&self.name, &self.state.borrow())
    }

    /// 0 if there is no device.
    async fn device_size(&self) -> u64 {
        match self.attached {
            Some((node, _)) => blocking::run(move || node.size()).await,
            None => 0,
        }
    }

    /// Removes the link and the record of a device that has gone.
    async fn clean_up(&mut self) {
        self.context.initiator.expect_disk(&self.name, None);
        if let Some((node, _)) = self.attached {
            let name = self.name.clone();
            blocking::run(move || link::remove(&name, node)).await;
            if node.frontend == Frontend::Ublk {
                blocking::run(move || super::ublk::forget_if_gone(node)).await;
            }
            record::remove(&self.context.state_dir, &self.name).await;
        }
    }

    async fn save_hold(&mut self, hold: Hold) {
        if self.attached.is_some() && self.hold.replace(hold) != Some(hold) {
            record::write(&self.context.state_dir, &self.name, hold).await;
        }
    }

    fn report_problem(&self, problem: String) {
        self.state.send_modify(|now| {
            if now.problem.as_ref() != Some(&problem) {
                warn!("cannot attach {}: {problem}", self.name);
            }
            now.problem = Some(problem);
            now.record_outage();
        });
    }

    fn connection_lost(&self, ended: Result<(), engine::Error>) -> Interruption {
        if let (Err(problem), Some((node, _))) = (ended, &self.attached) {
            let name = &self.name;
            warn!("export {name}: lost the connection to {node}: {problem}");
        }
        Interruption::ConnectionLost
    }

    fn node(&self) -> Option<Node> {
        self.attached.as_ref().map(|(node, _)| *node)
    }

    /// The label for a new device. Fails if another daemon has its link.
    async fn new_label(&self, device: &Device) -> io::Result<Label> {
        let label = Label {
            owner: self.context.owner.clone(),
            export: self.name.clone(),
            identity: device.identity.clone(),
            block_size: device.block_size,
        };
        blocking::run(move || link::check_free(&label).map(|()| label)).await
    }

    fn lease_descriptors(&mut self, count: usize) -> io::Result<()> {
        if self.descriptors.is_none() {
            self.descriptors = Some(Lease::take(Purpose::Client, count)?);
        }
        Ok(())
    }

    /// Connects the device, and first creates it if there is none. One that exists keeps its driver.
    async fn connect(
        &mut self,
        export: &Export,
        device: &Device,
    ) -> Result<(Node, Connection), Interruption> {
        let (known, options) = (self.node(), export.view.borrow().config.options.clone());
        let connection = match known.map_or(options.frontend, |node| node.frontend) {
            Frontend::Nbd => self.connect_nbd(device, options.hold).await?,
            Frontend::Ublk => self.connect_ublk(device).await?,
        };
        let (name, node) = (self.name.clone(), self.node());
        let node = node.ok_or(Interruption::Vanished)?;
        if known.is_some() && blocking::run(move || node.is_read_only()).await != device.read_only {
            warn!("{node} and export {name} differ in being read-only; detach and attach it");
        }
        let is_partitions = |other: &str| link::disk_of_partition(other) == Some(&name);
        let wishes = link::Wishes {
            for_partitions: !self.context.initiator.has_export(&name, is_partitions),
            identity: device.is_unique.then(|| device.identity.clone()),
        };
        blocking::run(move || publish(&name, node, wishes, known.is_none())).await;
        self.state.send_modify(|now| {
            (now.node, now.identity) = (Some(node), Some(device.identity.clone()));
            (now.connected, now.problem) = (true, None);
            now.record_outage();
        });
        // Last, so that whoever follows the log finds the links.
        let again = if known.is_some() { " again" } else { "" };
        info!("export is attached{again}: {} as {node}", self.name);
        Ok((node, connection))
    }

    /// One connection, from waiting for the export to its end.
    async fn serve(&mut self, pause: Duration) -> Result<Infallible, Interruption> {
        let (mut export, device) = self.wait_for_disk(pause).await?;
        let mut resizable_at = Instant::now();
        let is_new = self.attached.is_none();
        let (node, mut connection) = self.connect(&export, &device).await?;
        if !is_new && node.frontend == Frontend::Nbd {
            resizable_at += nbd::PAUSE_BEFORE_RESIZE;
        }
        let mut kernel_hold = None;
        loop {
            let device_size = self.device_size().await;
            let view = export.view.borrow_and_update().clone();
            let hold = view.config.options.hold;
            if node.frontend == Frontend::Nbd && kernel_hold.replace(hold) != Some(hold) {
                self.set_nbd_hold(hold).await?;
            }
            let size = view.device.as_ref().map_or(0, |device| device.size);
            let can_grow = self.ublk.as_ref().is_none_or(|it| it.device.can_grow != 0);
            let may_grow = can_grow && size > device_size && view.state() == ExportState::Up;
            self.update_notes(node, &view, device_size);
            drop(view);
            self.save_hold(hold).await;
            tokio::select! {
                biased;
                request = self.detach_requests.recv() => self.handle_detach(request).await?,
                ended = connection.ended() => return Err(self.connection_lost(ended)),
                changed = export.view.changed() => changed.map_err(|_| Interruption::ConnectionLost)?,
                () = sleep_until(resizable_at), if may_grow => {
                    if self.resize(node, size).await? {
                        info!("{node} has grown to {}", format_size(size));
                    }
                    resizable_at = Instant::now() + PAUSE_BEFORE_RECONNECT;
                }
            }
        }
    }

    /// Returns whether the device has the new size.
    async fn resize(&mut self, node: Node, size: u64) -> Result<bool, Interruption> {
        match node.frontend {
            Frontend::Nbd => self.resize_nbd(size).await.map(|()| true),
            Frontend::Ublk => Ok(self.resize_ublk(node, size).await),
        }
    }

    fn update_notes(&self, node: Node, view: &View, device_size: u64) {
        let ublk = self.ublk.as_ref().map(|server| &server.device);
        let warnings = notes::differences(node, ublk, view, device_size);
        self.state.send_modify(|now| {
            for new in warnings.iter().filter(|each| !now.notes.contains(each)) {
                warn!("export {}: {node}: {new}", self.name);
            }
            now.notes = notes::limits(ublk, view);
            now.notes.extend(warnings);
        });
    }

    /// `Ok` means that the detach failed, so the supervisor goes on. `None` means that the daemon stops.
    async fn handle_detach(&mut self, request: Option<DetachRequest>) -> Result<(), Interruption> {
        let DetachRequest { claim, done } = request.ok_or(Interruption::Stopped)?;
        let removed = self.remove(claim).await;
        let has_failed = removed.is_err();
        let _ = done.send(removed);
        has_failed.then_some(()).ok_or(Interruption::Stopped)
    }

    async fn remove(&mut self, claim: Option<Claim>) -> io::Result<()> {
        let Some((node, label)) = self.attached.clone() else {
            return Ok(());
        };
        match node.frontend {
            Frontend::Nbd => nbd::remove(node, label, claim).await?,
            Frontend::Ublk => ublk::remove(node, label, claim).await?,
        }
        self.clean_up().await;
        info!("export is detached: {} from {node}", self.name);
        // Closing a device writes its pages back, but does not flush the disk's cache.
        let export = self.export();
        if let Some(device) = export.and_then(|export| export.view.borrow().device.clone())
            && let Err(_) | Ok(Err(_)) = timeout(FLUSH_TIMEOUT, device.volume.flush()).await
        {
            let name = &self.name;
            warn!("export {name}: the target confirmed no flush after the detach");
        }
        Ok(())
    }
}
