//! One /dev/ublkbN: making it, finding it and removing it. Every call that is not async blocks.

mod child;
mod label_file;
mod openers;
mod server;

use std::io;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

pub use self::child::{COMMAND, ChildStep, run_step};
pub(super) use self::openers::open_alone;
pub(super) use self::server::Server;
use super::label::{Label, LabelError};
use super::node::Node;
use crate::blocking;
use crate::config::Frontend;
use crate::engine::ublk::{Command, Device, Disk, Driver, LIVE, STOPPED};

/// A daemon that works ends every request within this time, once `hold` is over.
const LONGEST_REQUEST: Duration = Duration::from_secs(75);

pub(super) fn node(index: u32) -> Node {
    let frontend = Frontend::Ublk;
    Node { frontend, index }
}

/// Fails with the reason why this process could not attach a device.
pub fn check_driver() -> io::Result<()> {
    Driver::open()?.check()
}

/// The device that has this node and label, even if it is stopped.
fn find_any(node: Node, label: &Label) -> io::Result<Option<Device>> {
    let found = Driver::open()?.find(node.index)?;
    Ok(found.filter(|device| device.mark == label_file::mark(label)))
}

pub(super) fn find(node: Node, label: &Label) -> io::Result<Option<Device>> {
    Ok(find_any(node, label)?.filter(|device| device.state != STOPPED))
}

/// If the driver cannot be asked, the device counts as ours. No second device then takes its link, and
/// nothing is done to it without asking again.
pub(super) fn label(node: Node) -> Result<Label, LabelError> {
    let label = label_file::read(node)?;
    match find(node, &label) {
        Ok(Some(_)) => Ok(label),
        Err(_) if node.sysfs().exists() => Ok(label),
        _ => Err(LabelError::NotOurs),
    }
}

/// Makes a device that has no node until it is started.
pub(super) fn add(label: &Label, disk: &Disk, queues: usize) -> io::Result<Device> {
    let (driver, queues) = (Driver::open()?, queues.try_into().unwrap_or(u32::MAX));
    let device = driver.add(disk, queues, label_file::mark(label))?;
    if let Err(cause) = label_file::write(node(device.id), label) {
        let _ = driver.command(device.id, Command::Delete);
        return Err(cause);
    }
    Ok(device)
}

pub(super) async fn command(id: u32, command: Command) -> io::Result<()> {
    blocking::run(move || Driver::open()?.command(id, command)).await
}

/// The label goes first, while no other device can get the same number.
pub(super) fn delete_unstarted(id: u32) -> io::Result<()> {
    label_file::remove_if(node(id), |_| true);
    Driver::open()?.command(id, Command::Delete)
}

/// Whoever has the device open gets errors from now on. Never call it in the device's server.
fn remove(id: u32) -> io::Result<()> {
    Driver::open()?.command(id, Command::Stop)?;
    delete_unstarted(id)
}

/// For a host that powers off. The kernel waits for the requests that the daemon has, so a daemon that
/// does not end them is killed.
pub(super) fn remove_at_any_cost(node: Node) -> io::Result<()> {
    let (done, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || done.send(remove(node.index)))?;
    if let Ok(removed) = outcome.recv_timeout(LONGEST_REQUEST) {
        return removed;
    }
    let live = Driver::open()?.find(node.index)?;
    let server = live.filter(|device| device.state == LIVE);
    if let Some(pid) = server.and_then(|it| Pid::from_raw(it.server_pid.cast_signed())) {
        kill_process(pid, Signal::KILL)?;
    }
    let removed = outcome.recv_timeout(LONGEST_REQUEST);
    removed.map_err(|_| io::Error::other(format!("the kernel does not remove {node}")))?
}

/// Removes the label of a device that another program has deleted.
pub(super) fn forget_if_gone(node: Node) {
    label_file::remove_if(node, |label| matches!(find_any(node, label), Ok(None)));
}

/// Clears away what a daemon of this owner left when it ended in the middle of an attach or a detach.
pub(super) fn remove_unstarted(owner: &str) {
    for node in label_file::nodes() {
        let label = label_file::read(node).ok().filter(|it| it.owner == owner);
        match label.map(|label| find_any(node, &label)) {
            Some(Ok(Some(device))) if device.state == STOPPED => drop(delete_unstarted(device.id)),
            Some(Ok(None)) => forget_if_gone(node),
            _ => {}
        }
    }
}
