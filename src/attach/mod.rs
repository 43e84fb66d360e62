//! Exports as block devices of this host, through the kernel's NBD or ublk driver.
//!
//! A device outlives the daemon. The next one finds it by its label, and connects it again.

pub mod claim;
mod connection;
mod discovered;
mod label;
mod link;
mod nbd;
mod node;
mod record;
mod supervisor;
pub mod ublk;
mod udev;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Mutex, RwLock, mpsc, oneshot, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::warn;

use self::claim::Claim;
use self::label::{Label, LabelError};
pub use self::link::path as link_path;
use self::node::Node;
pub use self::supervisor::DeviceState;
use self::supervisor::{DetachRequest, DeviceSupervisor};
use crate::config::{self, Config, ExportOptions, Frontend};
use crate::engine::Engine;
use crate::state::StateDir;
use crate::text::{escape_path, near_miss, quote};
use crate::{blocking, initiator};

/// How long a command waits for an export to come up, and again for the kernel.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a start or a reload waits for its devices, so that a mount can follow at once.
const START_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the daemon's exit waits for a call into the kernel.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest `hold` once the host is powering off. Each path is tried at least once in that time.
const POWER_OFF_HOLD: Duration = Duration::from_secs(10);

/// This path is still the running program after an upgrade has replaced its file.
const THIS_PROGRAM: &str = "/proc/self/exe";

/// Both channels close when the supervisor's task ends.
#[derive(Clone)]
struct SupervisorHandle {
    state: watch::Receiver<DeviceState>,
    detach_requests: mpsc::Sender<DetachRequest>,
}

impl SupervisorHandle {
    fn is_running(&self) -> bool {
        !self.detach_requests.is_closed()
    }

    /// Waits until the device is connected or has a problem. The error says why it is not connected.
    async fn connected(mut self, deadline: Instant) -> Result<(), String> {
        let is_tried = |now: &DeviceState| now.connected || now.problem.is_some();
        match timeout_at(deadline, self.state.wait_for(is_tried)).await {
            Ok(Ok(now)) => now.problem.clone().map_or(Ok(()), Err),
            Ok(Err(_)) => Err("its device has gone".into()),
            Err(_) => Err("the export is not up".into()),
        }
    }
}

/// Devices that were detached for a new config. Dropping it attaches them again.
#[must_use]
pub struct DetachedDevices {
    service: Service,
    detached: Vec<String>,
}

impl DetachedDevices {
    pub fn commit(mut self) {
        self.detached.clear();
    }
}

impl Drop for DetachedDevices {
    fn drop(&mut self) {
        for name in &self.detached {
            self.service.supervise(name, None);
        }
    }
}

/// What all supervisors share.
struct AttachContext {
    owner: String,
    initiator: initiator::Service,
    engine: Engine,
    state_dir: StateDir,
    /// When the host began to power off.
    powering_off: watch::Sender<Option<Instant>>,
    /// Read-locked while the kernel starts a ublk device. It never recovers one whose daemon ends then.
    starting: RwLock<()>,
    /// Keeps what discovery does to the devices apart from commands and reloads.
    changing: Mutex<()>,
    /// The task that follows discovery, and how to tell it of a reload.
    follower: OnceLock<(AbortHandle, watch::Sender<()>)>,
}

impl AttachContext {
    fn export_of(&self, name: &str, device: &DeviceState) -> Option<initiator::Export> {
        match &device.identity {
            Some(identity) => self.initiator.export_of_device(name, identity),
            None => self.initiator.export(name),
        }
    }
}

/// Make one change at a time. A clone may read the devices' states meanwhile.
#[derive(Clone)]
pub struct Service {
    context: Arc<AttachContext>,
    supervisors: Arc<watch::Sender<BTreeMap<String, SupervisorHandle>>>,
}

/// Removes a device of any iserd daemon, running or not, even if it is in use.
pub fn disconnect(device: &Path) -> io::Result<()> {
    let found = Node::at(device).and_then(|node| Some((node, node.label().ok()?)));
    let (node, label) = found.ok_or_else(|| {
        io::Error::other(format!("iserd has not attached {}", escape_path(device)))
    })?;
    match node.frontend {
        Frontend::Nbd => nbd::remove(node, &label)?,
        Frontend::Ublk => ublk::remove_at_any_cost(node)?,
    }
    link::remove(&label.export, node);
    Ok(())
}

/// Whether the disk of this kernel name is a ublk device of that owner.
pub fn is_ublk_of(owner: &str, disk: &str) -> bool {
    let node = Node::at(disk.as_ref()).filter(|node| node.frontend == Frontend::Ublk);
    node.is_some_and(|node| node.label().is_ok_and(|label| label.owner == owner))
}

/// The devices of that owner, by the names of their exports.
fn devices_of(owner: &str) -> BTreeMap<String, (Node, Label)> {
    let mut found = BTreeMap::new();
    for node in Node::all() {
        match node.label() {
            Ok(label) if label.owner == owner => {
                // Of two devices with one name, the one with the link counts. The other was
                // disconnected, and lingers while it is open.
                let name = label.export.clone();
                if !found.contains_key(&name) || link::leads_to(&name, node) {
                    found.insert(name, (node, label));
                }
            }
            Err(LabelError::OtherRelease) => warn!(
                "{node} was attached by another release of iserd, and only that can take it back"
            ),
            _ => {}
        }
    }
    found
}

impl Service {
    /// `owner` is the same for every daemon that has this state folder, and for no other.
    pub fn new(
        initiator: initiator::Service,
        engine: Engine,
        state_dir: StateDir,
        owner: String,
    ) -> Self {
        let context = AttachContext {
            owner,
            initiator,
            engine,
            state_dir,
            powering_off: watch::Sender::default(),
            starting: RwLock::default(),
            changing: Mutex::default(),
            follower: OnceLock::new(),
        };
        Self {
            context: Arc::new(context),
            supervisors: Arc::default(),
        }
    }

    /// Connects the devices that earlier daemons left, each once its export is up.
    pub async fn adopt_devices(&self) {
        let owner = self.context.owner.clone();
        let found = blocking::run(move || {
            ublk::remove_unstarted(&owner);
            devices_of(&owner)
        });
        for (name, attached) in found.await {
            self.supervise(&name, Some(attached));
        }
    }

    fn supervise(&self, name: &str, attached: Option<(Node, Label)>) -> SupervisorHandle {
        let handle = DeviceSupervisor::spawn(self.context.clone(), name, attached);
        self.supervisors.send_modify(|all| {
            all.retain(|_, each| each.is_running());
            all.insert(name.to_owned(), handle.clone());
        });
        handle
    }

    fn get(&self, name: &str) -> Option<SupervisorHandle> {
        let found = self.supervisors.borrow().get(name).cloned();
        found.filter(SupervisorHandle::is_running)
    }

    /// `None` unless a device of this name is attached, or is to be.
    pub fn state(&self, name: &str) -> Option<DeviceState> {
        Some(self.get(name)?.state.borrow().clone())
    }

    /// Each export that is attached, or is to be.
    pub fn states(&self) -> BTreeMap<String, DeviceState> {
        let all = self.supervisors.borrow();
        let running = all.iter().filter(|(_, each)| each.is_running());
        BTreeMap::from_iter(running.map(|(name, it)| (name.clone(), it.state.borrow().clone())))
    }

    /// The export of the device that has this name.
    pub fn export_of(&self, name: &str) -> Option<initiator::Export> {
        self.context.export_of(name, &self.state(name)?)
    }

    /// The name under which the export is attached, or else `name`. An export can have several names,
    /// but only one device.
    pub fn device_name(&self, name: &str) -> String {
        let export = self.context.initiator.export(name);
        // Only an export that is named IQN/LUN has other names.
        let export = export.filter(|_| self.get(name).is_none() && name.contains('/'));
        let is_its = |export: &initiator::Export, device: &String| {
            (self.export_of(device)).is_some_and(|other| export.is(&other))
        };
        let found =
            export.and_then(|it| self.states().into_keys().find(|device| is_its(&it, device)));
        found.unwrap_or_else(|| name.to_owned())
    }

    pub fn unknown(&self, name: &str) -> String {
        let exports = self.context.initiator.exports();
        let remedy = near_miss(name, exports.iter().map(|(name, _)| &**name)).map_or_else(
            || "`iserd status` lists them".into(),
            |near| format!("did you mean {}?", quote(near)),
        );
        format!("there is no export named {}; {remedy}", quote(name))
    }

    /// Returns the device's link. Attaching what is attached changes nothing.
    pub async fn attach(&self, name: &str) -> Result<PathBuf, String> {
        let _changing = self.context.changing.lock().await;
        let export = self.context.initiator.export(name);
        let export = export.ok_or_else(|| self.unknown(name))?;
        let name = &self.device_name(name);
        let served = self.export_of(name);
        if served.is_some_and(|served| !served.is(&export)) {
            return Err(format!(
                "cannot attach {name}: a device of that name serves a target that spells it otherwise; detach that first"
            ));
        }
        let known = self.get(name);
        let handle = known.clone().unwrap_or_else(|| self.supervise(name, None));
        let Err(mut problem) = handle.connected(Instant::now() + COMMAND_TIMEOUT).await else {
            return Ok(link::path(name));
        };
        if known.is_none() {
            let detached = self.request_detach(name, None).await;
            detached.map_err(|cause| format!("cannot detach {name}: {cause}"))?;
        }
        let view = export.view.borrow();
        let is_up = view.state() == initiator::ExportState::Up;
        if let Some(cause) = view.last_error().filter(|_| !is_up) {
            problem = format!("{problem}: {cause}");
        }
        Err(format!("cannot attach {name}: {problem}"))
    }

    pub async fn detach(&self, name: &str) -> Result<(), String> {
        let _changing = self.context.changing.lock().await;
        let name = &self.device_name(name);
        if self.get(name).is_none() {
            return Err(match self.context.initiator.export(name) {
                Some(_) => format!("{name} is not attached"),
                None => self.unknown(name),
            });
        }
        let detached = self.detach_device(name).await;
        detached.map_err(|cause| format!("cannot detach {name}: {cause}"))
    }

    /// The error says who uses the device.
    async fn detach_device(&self, name: &str) -> Result<(), String> {
        let Some(handle) = self.get(name) else {
            return Ok(());
        };
        let state = handle.state.borrow().clone();
        let claim = self.claim(name, &state).await?;
        self.request_detach(name, claim).await?;
        if self.context.initiator.has_vanished(name) {
            // The supervisor keeps the export in use until it has ended.
            handle.detach_requests.closed().await;
            self.context.initiator.remove_vanished();
        }
        Ok(())
    }

    async fn claim(&self, name: &str, state: &DeviceState) -> Result<Option<Claim>, String> {
        let node = state.node;
        let found = blocking::run(move || node.filter(|node| node.label().is_ok()));
        let Some(node) = found.await else {
            return Ok(None);
        };
        let is_up = |it: initiator::Export| it.view.borrow().state() == initiator::ExportState::Up;
        let is_readable = state.connected && self.export_of(name).is_some_and(is_up);
        Claim::take(node, is_readable).await.map(Some)
    }

    async fn request_detach(&self, name: &str, claim: Option<Claim>) -> Result<(), String> {
        let Some(handle) = self.get(name) else {
            return Ok(());
        };
        let (done, answer) = oneshot::channel();
        let request = DetachRequest { claim, done };
        let detached = async {
            let _ = handle.detach_requests.send(request).await;
            // A supervisor ends without an answer only if something else has removed its device.
            answer.await.unwrap_or(Ok(()))
        };
        match timeout(COMMAND_TIMEOUT, detached).await {
            Ok(removed) => removed.map_err(|cause| cause.to_string()),
            Err(_) => Err("the kernel has not answered yet, and may still detach it".into()),
        }
    }

    /// Detaches the devices that a config removes or changes, and refuses the config if one is in use.
    /// Only a detach proves that nobody has a device open. So if one fails, those that were detached
    /// before it are attached again.
    pub async fn prepare(&self, config: &Config) -> Result<DetachedDevices, String> {
        let _changing = self.context.changing.lock().await;
        self.detach_changed(self.states(), &config.exports, &config.discovers)
            .await
    }

    /// Like [`Self::prepare`] for one configured export, at a cost that does not depend on the others.
    /// `new` is `None` if it is removed.
    pub async fn prepare_export(
        &self,
        name: &str,
        new: Option<&config::Export>,
        discovers: &[config::Discover],
    ) -> Result<DetachedDevices, String> {
        let _changing = self.context.changing.lock().await;
        let name = self.device_name(name);
        let device = BTreeMap::from_iter(self.state(&name).map(|state| (name, state)));
        let exports = new.map_or(&[][..], std::slice::from_ref);
        self.detach_changed(device, exports, discovers).await
    }

    async fn detach_changed(
        &self,
        devices: BTreeMap<String, DeviceState>,
        exports: &[config::Export],
        discovers: &[config::Discover],
    ) -> Result<DetachedDevices, String> {
        let mut ending = Vec::new();
        for (name, state) in devices {
            let Some(export) = self.export_of(&name) else {
                continue;
            };
            let old = export.view.borrow().config.clone();
            let initiator = &self.context.initiator;
            let change = match initiator.successor(&name, exports, discovers) {
                None => "remove it or give it another LUN",
                Some(new) if old.attach && !new.attach => "detach it",
                Some(new) if old.options.read_only != new.options.read_only => "change `read_only`",
                Some(new) if changes_frontend(&state, &old.options, &new.options) => {
                    "change `frontend`"
                }
                Some(_) => continue,
            };
            let refusal = format!("export {name} is in use, and this config would {change}");
            let claim = self.claim(&name, &state).await;
            let claim = claim.map_err(|usage| format!("{refusal}: {usage}"))?;
            ending.push((name, claim, refusal));
        }
        let mut devices = DetachedDevices {
            service: self.clone(),
            detached: Vec::new(),
        };
        for (name, claim, refusal) in ending {
            let detached = self.request_detach(&name, claim).await;
            detached.map_err(|usage| format!("{refusal}: {usage}"))?;
            devices.detached.push(name);
        }
        Ok(devices)
    }

    /// Attaches what the config asks for. Call it after the exports have changed. It waits briefly, and
    /// returns a warning for each device that is not there yet.
    pub async fn attach_configured(&self, config: &Config) -> Vec<String> {
        config.exports.iter().for_each(|export| self.start(export));
        if config.discovers.iter().any(|section| section.attach) {
            let (_, reloads) = self.context.follower.get_or_init(|| {
                let (reloads, told) = watch::channel(());
                let task = tokio::spawn(self.clone().follow_discovery(told));
                (task.abort_handle(), reloads)
            });
            reloads.send_replace(());
        }
        let deadline = Instant::now() + START_TIMEOUT;
        let mut warnings = Vec::new();
        for name in self.states().into_keys() {
            warnings.extend(self.warning(&name, deadline).await);
        }
        warnings
    }

    /// Like [`Self::attach_configured`] for one export, but it does not wait.
    pub fn start(&self, export: &config::Export) {
        if export.attach && self.get(&self.device_name(&export.name)).is_none() {
            self.supervise(&export.name, None);
        }
    }

    async fn warning(&self, name: &str, deadline: Instant) -> Option<String> {
        let problem = self.get(name)?.connected(deadline).await.err()?;
        Some(format!("{name} is not attached yet: {problem}"))
    }

    /// The host is powering off, and must not wait long for a target that is down.
    pub fn shorten_hold(&self) {
        self.context.powering_off.send_replace(Some(Instant::now()));
        self.context.initiator.limit_hold(POWER_OFF_HOLD);
    }

    /// Leaves every device as it is, for the next daemon. The exports' own shutdown ends the connections.
    pub async fn shutdown(&self) {
        if let Some((task, _)) = self.context.follower.get() {
            task.abort();
        }
        let supervisors = self.supervisors.send_replace(BTreeMap::new()).into_values();
        let states = Vec::from_iter(supervisors.map(|handle| handle.state));
        let ended = async {
            for mut state in states {
                while state.changed().await.is_ok() {}
            }
        };
        let _ = timeout(EXIT_TIMEOUT, ended).await;
    }

    /// Limits how long unanswered requests wait for the next daemon. Call it after the exports have closed.
    pub async fn requeue_requests(&self) {
        drop(timeout(EXIT_TIMEOUT, self.context.starting.write()).await);
        let owner = self.context.owner.clone();
        let requeued = blocking::run(move || {
            for node in Node::all() {
                if node.frontend == Frontend::Nbd
                    && let Some(label) = node.label().ok().filter(|label| label.owner == owner)
                    && let Err(cause) = nbd::requeue_requests(node, &label)
                {
                    warn!("unanswered requests on {node} will wait for the next daemon: {cause}");
                }
            }
        });
        let _ = timeout(EXIT_TIMEOUT, requeued).await;
    }
}

/// A device that an earlier daemon left may have another driver than the config names, and keeps it.
fn changes_frontend(device: &DeviceState, old: &ExportOptions, new: &ExportOptions) -> bool {
    old.frontend != new.frontend && (device.node).is_some_and(|node| node.frontend != new.frontend)
}
