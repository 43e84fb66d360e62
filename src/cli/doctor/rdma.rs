//! RDMA devices, their ports, and the memory that they lock.

use std::path::Path;

use rustix::fs::{Access, access};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::devices::{PortSetup, RdmaDevice};
use super::process::Process;
use super::routes::Routes;
use super::{Report, iwpmd, numa, ports, roce, tos};
use crate::config::{self, Config};
use crate::rdma::LinkLayer;
use crate::sysfs::{entries, name};
use crate::text::{count, escape_path, format_size};

const MIB: u64 = 1 << 20;
/// Each path registers its target's whole arena: `buffer` and 6.5 MiB (csrc/volume/peer.c). The rest
/// is for message buffers and queues.
const PATH_OVERHEAD: u64 = 8 * MIB;
/// A served session registers an arena of up to 10 MiB (csrc/iscsi/target.c), and also has message
/// buffers and queues.
const SERVED_SESSION: u64 = 12 * MIB;

pub const NO_DEVICE_REMEDY: &str = "load the card's driver, add a software device with `rdma link add rxe0 \
    type rxe netdev eth0`, or use iser+tcp://, srp+tcp:// or iscsi://";

fn check_state(report: &mut Report, port: &PortSetup) {
    let (port_name, state) = (format!("RDMA port {port} ({})", port.kind()), &port.state);
    let remedy = match &**state {
        "active" => return report.ok(format_args!("{port_name} is active")),
        "init" | "armed" => "start a subnet manager on the fabric, such as opensm",
        _ if port.link_layer == LinkLayer::InfiniBand => "check its cable and its switch port",
        _ => "bring its network interface up with `ip link set`, and check the cable",
    };
    report.warning(
        format_args!("{port_name} is not active, but {state}"),
        remedy,
    );
}

/// The ports that iSER and SRP could run on.
pub fn active_ports(devices: &[RdmaDevice]) -> Vec<&PortSetup> {
    let ports = devices.iter().flat_map(|device| &device.ports);
    ports.filter(|port| port.is_usable()).collect()
}

/// Of a port that the config does not use, only the state is checked: it may serve another purpose.
fn check_ports(report: &mut Report, devices: &[RdmaDevice], routes: Option<&Routes>) {
    let active = active_ports(devices);
    let is_any_meant = routes.is_none_or(|routes| routes.lacks_port(&active));
    let mut cards: Vec<&RdmaDevice> = Vec::new();
    for device in devices {
        let mut is_wanted = false;
        for port in &device.ports {
            check_state(report, port);
            if !port.is_usable() {
                continue;
            }
            let is_used = routes.is_some_and(|routes| routes.uses(port));
            if is_used || (is_any_meant && ports::check_address(report, port)) {
                check_set_up(report, device, port, &active, routes);
                is_wanted |= is_used || routes.is_none();
            }
        }
        cards.extend(is_wanted.then_some(device));
    }
    let engine = routes.map(|routes| &routes.config.engine);
    let cpus = engine.map(|engine| &engine.cpus[..engine.cpus.len().min(engine.reactors)]);
    numa::check(report, &cards, cpus.unwrap_or_default());
}

fn check_set_up(
    report: &mut Report,
    device: &RdmaDevice,
    port: &PortSetup,
    active: &[&PortSetup],
    routes: Option<&Routes>,
) {
    ports::check_mtu(report, port);
    match port.link_layer {
        LinkLayer::InfiniBand => ports::check_subnet_manager(report, port),
        LinkLayer::Roce => {
            let defaults = roce::CmDefaults::read(port);
            ports::check_roce_version(report, port, &defaults);
            ports::check_gids(report, port, &defaults, active);
            tos::show_configured(report, port, routes);
            tos::check_default(report, device, port, &defaults, routes);
        }
        LinkLayer::Iwarp => {
            tos::show_configured(report, port, routes);
            if device.is_card() {
                iwpmd::check(report, port, routes);
            }
        }
        LinkLayer::Other => {}
    }
}

fn check_access(report: &mut Report, needed: bool) {
    let mut verbs = entries("/sys/class/infiniband_verbs");
    verbs.retain(|entry| entry.join("ibdev").exists());
    let first = verbs.is_empty().then(|| "uverbs0".to_owned());
    let nodes = verbs.iter().map(|entry| name(entry)).chain(first);
    for node in nodes.chain(["rdma_cm".into()]) {
        let node = Path::new("/dev/infiniband").join(node);
        let path = escape_path(&node);
        match access(&node, Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => {}
            Err(Errno::NOENT) => report.fault(
                needed,
                format_args!("{path} is missing"),
                "run `modprobe -a ib_uverbs rdma_ucm`; in a container, pass /dev/infiniband in",
            ),
            Err(error) => report.fault(
                needed,
                format_args!("cannot open {path}: {error}"),
                "run as root, or install rdma-core, whose udev rules open it to everyone",
            ),
        }
    }
    let drivers = ["/etc/libibverbs.d", "/usr/local/etc/libibverbs.d"];
    if drivers.iter().all(|folder| entries(folder).is_empty()) {
        report.warning(
            "/etc/libibverbs.d names no userspace driver",
            "install them (on Debian: ibverbs-providers)",
        );
    }
}

/// `needed`: the config has an address that needs an RDMA device.
pub fn check(report: &mut Report, devices: &[RdmaDevice], routes: Option<&Routes>, needed: bool) {
    if devices.is_empty() {
        return report.fault(
            needed,
            "this host has no RDMA device, which iser:// and srp:// need",
            NO_DEVICE_REMEDY,
        );
    }
    check_ports(report, devices, routes);
    let mut ports = devices.iter().flat_map(|device| &device.ports);
    if needed && !ports.any(|port| port.is_active()) {
        report.problem("no RDMA port is active", "bring up one of those above");
    }
    check_access(report, needed);
}

fn compare_memlock(
    report: &mut Report,
    process: &Process,
    need: u64,
    what: &str,
    is_problem: bool,
) {
    let need_text = format!("{} for {what}", format_size(need));
    match process.memlock.filter(|_| !process.has(CapabilitySet::IPC_LOCK)) {
        None => report.ok(format_args!("{process} may lock any amount of memory; it needs {need_text}")),
        Some(limit) if limit >= need => report.ok(format_args!(
            "{process} may lock {} of memory; it needs {need_text}",
            format_size(limit)
        )),
        Some(limit) => report.fault(
            is_problem,
            format_args!("{process} may lock only {} of memory; it needs {need_text}", format_size(limit)),
            format_args!(
                "raise the memlock limit with `ulimit -l {}`, in /etc/security/limits.conf, or with \
                 LimitMEMLOCK=infinity in the systemd unit",
                need.div_ceil(1024)
            ),
        ),
    }
}

/// Expects each entry of `allow` to log in once through each listener.
pub fn check_memlock(report: &mut Report, config: &Config, paths: usize, process: &Process) {
    let sessions = |target: &config::Target| {
        let listeners = target
            .listen
            .iter()
            .filter(|portal| portal.transport.uses_verbs());
        // An initiator has a session for each of its own queues, and is taken to have as many.
        listeners.count() * target.allow.len() * target.queues.min(config.engine.reactors)
    };
    let served: usize = config.targets.iter().map(sessions).sum();
    let need =
        paths as u64 * (config.initiator.buffer + PATH_OVERHEAD) + served as u64 * SERVED_SESSION;
    let parts = [(paths, "RDMA path"), (served, "served RDMA session")];
    let parts = parts.iter().filter(|(number, _)| *number > 0);
    let what: Vec<_> = parts.map(|&(number, noun)| count(number, noun)).collect();
    compare_memlock(report, process, need, &what.join(" and "), true);
}

pub fn check_memlock_for_one_path(report: &mut Report, process: &Process) {
    let need = config::Initiator::default().buffer + PATH_OVERHEAD;
    compare_memlock(report, process, need, "each RDMA path", false);
}
