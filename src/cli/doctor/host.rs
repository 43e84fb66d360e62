//! The nbd and ublk modules, privileges, and the files and addresses that the daemon must be able to take.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{TcpListener, ToSocketAddrs, UdpSocket};
use std::path::Path;

use rustix::fs::{Access, access};
use rustix::thread::CapabilitySet;

use super::Report;
use super::process::Process;
use crate::attach::ublk;
use crate::config::{Config, Frontend, Lun, Portal};
use crate::text::escape_path;

fn attaches(config: Option<&Config>) -> bool {
    config.is_some_and(|config| config.exports.iter().any(|export| export.attach))
}

fn attaches_by(config: Option<&Config>, frontend: Frontend) -> bool {
    let mut exports = config.into_iter().flat_map(|config| &config.exports);
    exports.any(|export| export.attach && export.options.frontend == frontend)
}

fn is_loaded(module: &str) -> bool {
    Path::new("/sys/module").join(module).exists()
}

fn is_installed(module: &str) -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let index = fs::read_to_string(format!("/lib/modules/{release}/modules.dep"));
    let is_it = |file: &str| file.starts_with(&format!("{module}.ko"));
    index.is_ok_and(|modules| modules.split(['/', '\n']).any(is_it))
}

pub fn check_nbd(report: &mut Report, config: Option<&Config>) {
    if !config.is_none_or(Config::has_exports) {
        return;
    }
    if is_loaded("nbd") {
        report.ok("the nbd module is loaded");
    } else if is_installed("nbd") {
        report.ok("the nbd module is installed, and loads on first use");
    } else {
        report.fault(
            attaches_by(config, Frontend::Nbd),
            "this kernel has no nbd module, so no export can become an NBD device",
            "install the running kernel's modules, or from a container run `modprobe nbd` on the host; \
             QEMU and nbdcopy work without it",
        );
    }
}

pub fn check_ublk(report: &mut Report, config: &Config) {
    let exports = config.exports.iter().map(|export| &export.options);
    let mut all = exports.chain(config.discovers.iter().map(|section| &section.options));
    if !all.any(|options| options.frontend == Frontend::Ublk) {
        return;
    }
    let is_needed = attaches_by(Some(config), Frontend::Ublk);
    for export in &config.exports {
        if export.options.frontend == Frontend::Ublk && !export.attach {
            let name = &export.name;
            report.ok(format_args!(
                "export {name} has no `attach`, so it uses ublk only after `iserd attach`"
            ));
        }
    }
    match ublk::check_driver().map_err(|cause| (cause.kind(), cause.to_string())) {
        Ok(()) => report.ok("the ublk driver is loaded, and has what iserd needs"),
        Err((ErrorKind::NotFound, _)) if is_installed("ublk_drv") => report.fault(
            is_needed,
            "the ublk_drv module is installed, but not loaded",
            "run `modprobe ublk_drv`, and name it in a file in /etc/modules-load.d",
        ),
        Err((ErrorKind::NotFound, _)) => report.fault(
            is_needed,
            "this kernel has no ublk_drv module, or this container no /dev/ublk-control",
            "use Linux 6.12 or later with CONFIG_BLK_DEV_UBLK, or frontend = \"nbd\"",
        ),
        // The privileges have a check of their own, which looks at the daemon if it runs.
        Err((ErrorKind::PermissionDenied, _)) => report.ok("the ublk driver is loaded"),
        Err((_, cause)) => {
            let unknown = (&*cause, "use frontend = \"nbd\"");
            let (finding, remedy) = cause.split_once("; ").unwrap_or(unknown);
            report.fault(is_needed, finding, remedy);
        }
    }
}

/// Whether this user can write to `path`, or else create it.
fn can_write_or_create(path: &Path) -> io::Result<()> {
    let is_missing = |each: &&Path| matches!(each.try_exists(), Ok(false));
    let nearest = path.ancestors().find(|each| !is_missing(each));
    Ok(access(nearest.unwrap_or(path), Access::WRITE_OK)?)
}

fn check_capabilities(report: &mut Report, attaches: bool, process: &Process) {
    const NO_ATTACH: &str = "it cannot attach an export";
    const DEADLOCK: &str = "an export mounted on this host can deadlock it when memory runs short";
    let mut lacking = vec![
        (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN", NO_ATTACH),
        (CapabilitySet::SYS_RESOURCE, "CAP_SYS_RESOURCE", DEADLOCK),
    ];
    if process.memlock.is_some() {
        lacking.push((CapabilitySet::IPC_LOCK, "CAP_IPC_LOCK", DEADLOCK));
    }
    lacking.retain(|&(capability, ..)| !process.has(capability));
    if lacking.is_empty() {
        report.ok(format!("{process} has the privileges for block devices"));
    }
    for (capability, name, consequence) in lacking {
        report.fault(
            attaches && capability == CapabilitySet::SYS_ADMIN,
            format_args!("{process} lacks {name}, so {consequence}"),
            "run it as root or through the packaged systemd unit; give a container that capability",
        );
    }
}

pub fn check_privileges(report: &mut Report, config: Option<&Config>, process: &Process) {
    if config.is_none_or(Config::has_exports) {
        check_capabilities(report, attaches(config), process);
    }
    let Some(config) = config.filter(|_| !process.is_daemon) else {
        return;
    };
    let control_folder = config.control.parent().unwrap_or(&config.control);
    for (key, folder) in [
        ("state_dir", &*config.state_dir),
        ("control", control_folder),
    ] {
        if let Err(error) = can_write_or_create(folder) {
            report.problem(
                format_args!("cannot write to {}: {error}", escape_path(folder)),
                format_args!(
                    "run this as the daemon's user, or set `{key}` to a place of your own"
                ),
            );
        }
    }
}

fn check_store(report: &mut Report, lun: &Lun, path: &Path) {
    let rights = match lun.read_only {
        true => Access::READ_OK,
        false => Access::READ_OK | Access::WRITE_OK,
    };
    let usable = match (access(path, rights), path.parent()) {
        (Err(rustix::io::Errno::NOENT), Some(folder)) if lun.size.is_some() => {
            access(folder, Access::WRITE_OK)
        }
        (usable, _) => usable,
    };
    let store = format!("the store {}", escape_path(path));
    match usable {
        Ok(()) => report.ok(format_args!("{store} is within reach")),
        Err(error) => report.problem(
            format_args!("cannot use {store}: {error}"),
            "check `path` and its permissions; to have a file created, make its folder and set `size`",
        ),
    }
}

/// Only the address is checked if the running daemon has the port, or if it is an RDMA port.
fn check_listener(report: &mut Report, portal: &Portal, process: &Process) {
    let try_address = |mut address: std::net::SocketAddr| {
        if process.is_daemon || portal.transport.uses_verbs() {
            address.set_port(0);
            UdpSocket::bind(address).map(drop)
        } else {
            TcpListener::bind(address).map(drop)
        }
    };
    let addresses = (&*portal.host, portal.port).to_socket_addrs();
    let Err(error) = addresses.and_then(|mut each| each.try_for_each(try_address)) else {
        return report.ok(format_args!("{portal} can be served from this host"));
    };
    let remedy = match error.kind() {
        ErrorKind::AddrInUse => "stop the target that has this port, or choose another",
        ErrorKind::PermissionDenied => "run as root, or choose a port above 1023",
        _ => "name an address of this host in `listen`; `ip address` lists them",
    };
    report.problem(format_args!("cannot listen at {portal}: {error}"), remedy);
}

pub fn check_targets(report: &mut Report, config: &Config, process: &Process) {
    let mut seen = Vec::new();
    for target in &config.targets {
        for portal in &target.listen {
            if !seen.contains(&portal) {
                seen.push(portal);
                check_listener(report, portal, process);
            }
        }
        for lun in &target.luns {
            if let Some(path) = &lun.path {
                check_store(report, lun, path);
            }
        }
    }
}
