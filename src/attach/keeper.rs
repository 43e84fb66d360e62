//! The task that keeps one export's block device connected, and as large as its disk.
//!
//! A call into the kernel is never abandoned, so the task always knows what the kernel has.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::claim::Claim;
use super::label::Label;
use super::link;
use super::netlink::Setting;
use super::node::{Node, RESEND_INTERVAL, Shape};
use crate::config::Hold;
use crate::engine::{self, Reply, sys};
use crate::initiator::{self, Device, Export, ExportState, View};
use crate::text::format_size;

/// How much longer than `hold` I/O waits for a daemon, so that even `hold = "0s"` outlasts a restart.
const RESTART_ALLOWANCE: Duration = Duration::from_secs(60);
/// The kernel has no word for it.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const PAUSE_BEFORE_RECONNECT: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct Condition {
    pub node: Option<Node>,
    pub connected: bool,
    /// Why it is not connected, unless it only waits for its export.
    pub problem: Option<String>,
}

/// Asks for the device to be removed. It is claimed, if there is one.
pub struct Dismissal {
    pub claim: Option<Claim>,
    pub done: oneshot::Sender<io::Result<()>>,
}

pub struct Keeper {
    pub name: String,
    pub owner: String,
    pub initiator: initiator::Service,
    /// What the kernel has.
    pub attached: Option<(Node, Label)>,
    pub condition: watch::Sender<Condition>,
    /// When this closes, the task ends and leaves the device to the next daemon.
    pub dismissals: mpsc::Receiver<Dismissal>,
}

/// Why a round of service ended.
enum End {
    LinkDead,
    Failed(io::Error),
    /// Somebody else has disconnected the device.
    Vanished,
    Told(Option<Dismissal>),
}

impl From<io::Error> for End {
    fn from(cause: io::Error) -> Self {
        Self::Failed(cause)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(work).await?
}

fn patience(view: &View) -> Duration {
    match view.config.options.hold {
        Hold::For(hold) => hold + RESTART_ALLOWANCE,
        Hold::Forever => FOREVER,
    }
}

/// Waits until there is an export of this name with a working path.
async fn wait_until_up(initiator: &initiator::Service, name: &str) -> (Export, Device) {
    let mut changes = initiator.changes();
    loop {
        if let Some(mut export) = initiator.export(name) {
            let up = export.view.wait_for(|view| view.state() == ExportState::Up);
            if let Some(device) = up.await.ok().and_then(|view| view.device.clone()) {
                return (export, device);
            }
        }
        if changes.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// The kernel's end of a new connection, and the serving of the other, which has begun.
fn connection(
    device: &Device,
) -> io::Result<(
    OwnedFd,
    impl Future<Output = Result<Reply, engine::Error>> + use<>,
)> {
    let (ours, kernels) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    // The default holds less than one large write. The kernel caps this at wmem_max.
    rustix::net::sockopt::set_socket_send_buffer_size(
        &kernels,
        4 * sys::ISERD_MAX_TRANSFER as usize,
    )?;
    let args = sys::iserd_nbd_args::default();
    Ok((kernels.into(), device.volume.serve_nbd(ours.into(), &args)))
}

impl Keeper {
    pub async fn run(mut self) {
        let mut pause = Duration::ZERO;
        loop {
            let end = match self.serve(pause).await {
                Ok(end) | Err(end) => end,
            };
            pause = PAUSE_BEFORE_RECONNECT;
            self.condition.send_modify(|now| now.connected = false);
            match end {
                End::LinkDead => {}
                End::Failed(cause) => {
                    self.complain(cause.to_string());
                    pause = PAUSE_AFTER_FAILURE;
                }
                End::Vanished => {
                    if let Some((node, _)) = self.attached {
                        warn!(
                            "export {}: something else has disconnected {node}",
                            self.name
                        );
                        link::remove(&self.name, node);
                    }
                    return;
                }
                End::Told(None) => return,
                End::Told(Some(Dismissal { claim, done })) => {
                    let removed = self.remove(claim).await;
                    let is_over = removed.is_ok();
                    let _ = done.send(removed);
                    if is_over {
                        return;
                    }
                }
            }
        }
    }

    fn complain(&self, problem: String) {
        self.condition.send_modify(|now| {
            if now.problem.as_ref() != Some(&problem) {
                warn!("cannot attach {}: {problem}", self.name);
            }
            now.problem = Some(problem);
        });
    }

    /// One connection, from waiting for the export to its end.
    async fn serve(&mut self, pause: Duration) -> Result<End, End> {
        let (mut export, device) = tokio::select! {
            biased;
            told = self.dismissals.recv() => return Ok(End::Told(told)),
            up = async { sleep(pause).await; wait_until_up(&self.initiator, &self.name).await } => up,
        };
        let mut told_patience = None;
        let mut resizable_at = Instant::now();
        let (socket, served) = connection(&device)?;
        let node = match self.attached.clone() {
            Some((node, label)) => {
                self.reconnect(node, &label, &device, socket).await?;
                // A resize would wait for requests that only their timers send again.
                resizable_at += RESEND_INTERVAL + Duration::from_secs(2);
                node
            }
            None => {
                let patience = *told_patience.insert(patience(&export.view.borrow()));
                self.create(&device, patience, socket).await?
            }
        };
        if let Err(cause) = link::make(&self.name, node) {
            warn!("cannot make {}: {cause}", link::path(&self.name).display());
        }
        self.condition.send_replace(Condition {
            node: Some(node),
            connected: true,
            problem: None,
        });

        let mut served = pin!(served);
        loop {
            let view = export.view.borrow_and_update().clone();
            let patience = patience(&view);
            if told_patience.replace(patience) != Some(patience) {
                self.set(Setting::DeadConnectionTimeout(patience)).await?;
            }
            let size = view.device.as_ref().map_or(0, |device| device.size);
            let may_grow = size > node.size() && view.state() == ExportState::Up;
            drop(view);
            tokio::select! {
                biased;
                told = self.dismissals.recv() => return Ok(End::Told(told)),
                ended = &mut served => {
                    if let Err(problem) = ended {
                        warn!("export {}: lost the connection to {node}: {problem}", self.name);
                    }
                    return Ok(End::LinkDead);
                }
                changed = export.view.changed() => changed.map_err(|_| End::LinkDead)?,
                () = sleep_until(resizable_at), if may_grow => {
                    self.set(Setting::Size(size)).await?;
                    info!("{node} has grown to {}", format_size(size));
                    resizable_at = Instant::now() + PAUSE_BEFORE_RECONNECT;
                }
            }
        }
    }

    async fn create(
        &mut self,
        device: &Device,
        patience: Duration,
        socket: OwnedFd,
    ) -> io::Result<Node> {
        let label = Label {
            owner: self.owner.clone(),
            export: self.name.clone(),
            identity: device.identity.clone(),
            block_size: device.block_size,
        };
        link::check_free(&label)?;
        let shape = Shape {
            size: device.size,
            flags: device.offer(&self.name).flags(),
            patience,
        };
        let create = move || Ok((Node::create(&label, &shape, &socket)?, label));
        let &mut (node, _) = self.attached.insert(blocking(create).await?);
        info!("export is attached: {} as {node}", self.name);
        Ok(node)
    }

    async fn reconnect(
        &self,
        node: Node,
        label: &Label,
        device: &Device,
        socket: OwnedFd,
    ) -> Result<(), End> {
        if node.label().as_ref() != Ok(label) {
            return Err(End::Vanished);
        }
        if let Some(difference) = difference(label, node.size(), device) {
            return Err(End::Failed(io::Error::other(format!(
                "{node} belongs to another disk: {difference}; restore that LUN and restart iserd, or \
                 unmount and detach"
            ))));
        }
        let label = label.clone();
        if !blocking(move || node.set(&label, Setting::Socket(socket.as_fd()))).await? {
            return Err(End::Vanished);
        }
        info!("export is attached again: {} as {node}", self.name);
        if node.is_read_only() != device.read_only {
            warn!(
                "{node} and export {} differ in being read-only; detach and attach it",
                self.name
            );
        }
        Ok(())
    }

    async fn set(&self, setting: Setting<'static>) -> Result<(), End> {
        let (node, label) = self.attached.clone().ok_or(End::Vanished)?;
        let is_there = blocking(move || node.set(&label, setting)).await?;
        is_there.then_some(()).ok_or(End::Vanished)
    }

    async fn remove(&self, claim: Option<Claim>) -> io::Result<()> {
        let Some((node, label)) = self.attached.clone() else {
            return Ok(());
        };
        blocking(move || node.remove(&label)).await?;
        link::remove(&self.name, node);
        if let Some(claim) = claim {
            claim.release().await;
        }
        info!("export is detached: {} from {node}", self.name);
        // Closing a device writes its pages back, but does not flush the disk's cache.
        let export = self.initiator.export(&self.name);
        if let Some(device) = export.and_then(|export| export.view.borrow().device.clone())
            && !matches!(
                timeout(FLUSH_PATIENCE, device.volume.flush()).await,
                Ok(Ok(()))
            )
        {
            warn!(
                "export {}: the target confirmed no flush after the detach",
                self.name
            );
        }
        Ok(())
    }
}

/// Why `found` is not the disk that a device of this label and size was made for.
fn difference(label: &Label, size: u64, found: &Device) -> Option<String> {
    let (what, found, expected) = if found.identity != label.identity {
        ("identity", found.identity.clone(), label.identity.clone())
    } else if found.block_size != label.block_size {
        (
            "block size",
            found.block_size.to_string(),
            label.block_size.to_string(),
        )
    } else if found.size < size {
        ("size", found.size.to_string(), size.to_string())
    } else {
        return None;
    };
    Some(format!(
        "the export's {what} is {found} instead of {expected}"
    ))
}
