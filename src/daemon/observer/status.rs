//! From readings of the daemon's parts to what `iserd status` shows.

use super::{ExportReading, problems};
use crate::attach::{self, DeviceState};
use crate::config::Portal;
use crate::control::health::{Cause, Health, Problem};
use crate::control::limits::{Limits, Statistics};
use crate::control::status::{self, Address, State};
use crate::engine::VolumeStats;
use crate::initiator::{Discovery, Drain, ExportState, PathStatus, PathView, View};
use crate::nbd::SocketState;
use crate::problem::Outage;
use crate::target::{LunStatus, TargetStatus};
use crate::text::escape_path;

fn export_state(view: &View) -> State {
    match view.state() {
        ExportState::Starting => State::Starting,
        ExportState::Up => State::Up,
        ExportState::Holding => State::Holding,
        ExportState::Failed => State::Failed,
    }
}

fn lun_state(lun: &LunStatus) -> State {
    State::up_if(lun.served && lun.error.is_none())
}

pub fn source_of(portal: &Portal) -> Option<String> {
    portal.source.map(|source| source.ip.to_string())
}

fn health(outage: &Outage, state: State, error: &Option<String>) -> Health {
    Health::new(problems::of_outage(outage, state, error.as_deref()))
}

fn address(url: String, state: State, last_error: Option<String>, outage: &Outage) -> Address {
    Address {
        url,
        state,
        health: health(outage, state, &last_error),
        last_error,
    }
}

pub fn path_state(path: &PathView) -> State {
    match path.state {
        PathStatus::Active => State::Active,
        PathStatus::Standby => State::Standby,
        PathStatus::Down => State::Down,
        PathStatus::Disabled => match path.drain {
            Some(Drain::Done | Drain::Failed(_)) => State::Disabled,
            _ => State::Draining,
        },
    }
}

fn path_status(path: &PathView, stats: Option<&VolumeStats>) -> status::Path {
    let state = path_state(path);
    let last_error = path.last_error();
    let of_all_queues = State::up_if(!path.is_impaired());
    let outage = problems::of_outage(&path.outage, of_all_queues, last_error.as_deref());
    let sickness = stats.and_then(|stats| stats.path_problem(path.route));
    let sickness = sickness.filter(|_| path.state != PathStatus::Disabled);
    let rdma = path.session.state.borrow().rdma.clone();
    status::Path {
        address: Address {
            url: path.address.url(),
            state,
            health: Health::new(
                outage
                    .into_iter()
                    .chain(sickness.map(problems::of_sick_path)),
            ),
            last_error,
        },
        source: source_of(&path.address.portal),
        rdma: rdma.map(|rdma| status::Rdma {
            device: rdma.device_name().into(),
            keys: rdma.keys.name().into(),
            fallback: rdma.fallback,
        }),
    }
}

pub fn device_status(name: &str, device: &DeviceState) -> status::Device {
    let state = State::up_if(device.connected);
    status::Device {
        node: device.node.map(|node| node.to_string()),
        link: escape_path(&attach::link_path(name)),
        state,
        health: health(&device.outage, state, &device.problem),
        last_error: device.problem.clone(),
        frontend: device.node.map(|node| node.frontend.name().into()),
        notes: device.notes.clone(),
    }
}

pub fn socket_status(socket: SocketState) -> status::Socket {
    let state = match socket.problem {
        None if !socket.listening => State::Starting,
        _ => State::up_if(socket.listening),
    };
    status::Socket {
        path: escape_path(&socket.path),
        state,
        health: health(&socket.outage, state, &socket.problem),
        last_error: socket.problem,
    }
}

pub fn export_status(ExportReading { view, stats }: &ExportReading) -> status::Export {
    let (disk, stats) = (view.device.as_ref(), stats.as_deref());
    status::Export {
        name: view.config.name.clone(),
        state: export_state(view),
        health: Health::new(problems::of_export(view, stats)),
        size: disk.map(|disk| disk.size),
        block_size: disk.map(|disk| disk.block_size),
        identity: disk.map(|disk| disk.identity.clone()),
        read_only: disk.map_or(view.config.options.read_only, |disk| disk.read_only),
        limits: view.config.options.throttle.into(),
        clients: stats.map_or(0, |stats| stats.clients),
        device: None,
        registration: view.registration.clone(),
        socket: None,
        paths: Vec::from_iter(view.paths.iter().map(|path| path_status(path, stats))),
    }
}

pub fn missing_export(name: String, device: &DeviceState) -> status::Export {
    let problem = Problem {
        cause: Cause::NoPath,
        message: "the config has no such export; put it back, or detach its device".into(),
        since: device.outage.since.into(),
        until: None,
    };
    status::Export {
        device: Some(device_status(&name, device)),
        socket: None,
        name,
        state: State::Missing,
        health: Health::new([problem]),
        size: None,
        block_size: None,
        identity: None,
        read_only: false,
        limits: Limits::default(),
        clients: 0,
        registration: None,
        paths: Vec::new(),
    }
}

fn attempt_status(url: String, works: bool, error: Option<String>, outage: &Outage) -> Address {
    let state = match error {
        None if !works => State::Starting,
        _ => State::up_if(works),
    };
    address(url, state, error, outage)
}

/// A portal is expected to be off if all paths through it are disabled.
fn unless_disabled(mut status: Address, is_disabled: impl FnOnce() -> bool) -> Address {
    if !status.state.is_good() && is_disabled() {
        (status.state, status.health, status.last_error) = (State::Disabled, Health::new([]), None);
    }
    status
}

pub fn discovery_status(
    discovery: Discovery,
    is_disabled: impl Fn(&Portal) -> bool,
) -> status::Discovery {
    let (portal, progress) = (discovery.portal.to_string(), discovery.progress);
    let named = discovery.targets.into_iter().map(|target| {
        let url = format!("{}/{}", target.portal, target.name);
        let mut status = attempt_status(url, target.works, target.last_error, &target.outage);
        let stuck = target.stuck_luns;
        let problem = stuck.error.map(|message| Problem {
            cause: Cause::StuckLun,
            message,
            since: stuck.since.into(),
            until: stuck.until.map(Into::into),
        });
        status.health = Health::new(status.health.problems.into_iter().chain(problem));
        unless_disabled(status, || is_disabled(&target.portal))
    });
    let misnamed = progress.misnamed.into_iter().map(|cause| {
        attempt_status(
            format!("{portal}/"),
            false,
            Some(cause),
            &progress.misnaming,
        )
    });
    let targets = named.chain(misnamed).collect();
    let portal = attempt_status(
        portal,
        progress.works,
        progress.last_error,
        &progress.outage,
    );
    status::Discovery {
        targets,
        portal: unless_disabled(portal, || is_disabled(&discovery.portal)),
    }
}

fn lun_status(lun: &LunStatus) -> status::Lun {
    let state = lun_state(lun);
    let mut all = Vec::from_iter(problems::of_outage(
        &lun.outage,
        state,
        lun.error.as_deref(),
    ));
    match &lun.stats {
        Some(stats) => {
            let describe = |record| problems::of_store(record, lun.image.is_some());
            all.extend(stats.problems().into_iter().map(describe));
        }
        None => all.push(problems::of_silent_reactor()),
    }
    status::Lun {
        lun: lun.id,
        state,
        health: Health::new(all),
        path: lun.path.as_deref().map(escape_path),
        rbd: lun.image.as_ref().map(ToString::to_string),
        gateway: lun.ownership,
        wwid: lun.wwid.as_ref().map(ToString::to_string),
        size: lun.served.then_some(lun.size),
        block_size: lun.served.then_some(lun.block_size),
        last_error: lun.error.clone(),
        limits: lun.throttle.into(),
    }
}

pub fn target_status(target: &TargetStatus) -> status::Target {
    let portals = target.portals.iter().map(|each| {
        let (url, state) = (each.portal.to_string(), State::up_if(each.listening));
        address(url, state, each.last_error.clone(), &each.outage)
    });
    let statistics = target.statistics.iter().map(|each| {
        Statistics::new(
            each.name.clone(),
            each.sessions,
            each.throttle.into(),
            &each.io,
        )
    });
    let state = State::up_if(target.error.is_none());
    status::Target {
        name: target.name.clone(),
        health: health(&target.outage, state, &target.error),
        last_error: target.error.clone(),
        portals: portals.collect(),
        luns: target.luns.iter().map(lun_status).collect(),
        initiators: target.initiators.clone(),
        statistics: statistics.collect(),
    }
}
