//! From readings of the daemon's parts to the counters for `iserd top` and the metrics.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::ExportReading;
use super::status::source_of;
use crate::control::limits::Throttling;
use crate::control::status::{self, State, Status};
use crate::control::traffic::{self, Traffic};
use crate::engine::IoStats;
use crate::initiator::{PathView, View};
use crate::problem::REACTOR_TIMEOUT;
use crate::target::{InitiatorStatus, LunStatus, TargetStatus};

/// A portal, a target and perhaps a source address.
type PathKey = (String, String, Option<String>);

fn key_of(PathView { session, .. }: &PathView) -> PathKey {
    let (portal, target) = (&session.portal, session.target.lower_case());
    (portal.to_string(), target, source_of(portal))
}

/// One view for each session. Exports with different options have separate sessions on one path.
pub fn sessions_by_path(views: &[View]) -> BTreeMap<PathKey, Vec<PathView>> {
    let mut by_path = BTreeMap::<_, Vec<PathView>>::new();
    let paths = views.iter().flat_map(|view| &view.paths);
    for path in paths.flat_map(PathView::for_each_queue) {
        let known = by_path.entry(key_of(&path)).or_default();
        if !known
            .iter()
            .any(|it| Arc::ptr_eq(&it.session, &path.session))
        {
            known.push(path);
        }
    }
    by_path
}

/// Sums the counters of each path's sessions.
pub async fn read_paths(
    sessions: BTreeMap<PathKey, Vec<PathView>>,
) -> BTreeMap<PathKey, traffic::Path> {
    let read = |(key, sessions): (PathKey, Vec<PathView>)| async move {
        let (mut io, mut reconnects, mut is_up) = (IoStats::default(), 0, true);
        for PathView { session, .. } in sessions {
            io = io.including(&timeout(REACTOR_TIMEOUT, session.stats()).await.ok()?);
            let state = session.state.borrow();
            reconnects += state.logins.saturating_sub(1);
            is_up &= state.up.is_some();
        }
        let (portal, target, source) = key.clone();
        let path = traffic::Path {
            portal,
            target,
            source,
            state: State::up_if(is_up),
            cause: None,
            is_disabled: true,
            reconnects,
            io: (&io).into(),
        };
        Some((key, path))
    };
    let paths = join_all(sessions.into_iter().map(read)).await;
    paths.into_iter().flatten().collect()
}

fn export_traffic((reading, shown): (&ExportReading, &status::Export)) -> Option<traffic::Export> {
    let stats = reading.stats.as_ref()?;
    Some(traffic::Export {
        name: shown.name.clone(),
        state: shown.state,
        cause: shown.health.cause(),
        size: shown.size.unwrap_or(0),
        io: (&stats.io).into(),
        clients: stats.clients,
        held: stats.held,
        requests: stats.states.into(),
        buffer_waits: stats.buffer_waits,
        unflushed_writes: stats.unflushed_writes,
        replayed_writes: stats.replayed_writes,
        throttling: Throttling::new(shown.limits, stats.throttled),
        disabled_paths: reading
            .view
            .paths
            .iter()
            .filter(|it| it.drain.is_some())
            .count() as u64,
    })
}

fn lun_traffic((lun, shown): (&LunStatus, &status::Lun)) -> Option<traffic::Lun> {
    let stats = lun.stats.as_ref()?;
    Some(traffic::Lun {
        id: lun.id,
        state: shown.state,
        cause: shown.health.cause(),
        size: lun.size,
        io: (&stats.io).into(),
        throttling: Throttling::new(shown.limits, stats.throttled),
    })
}

fn initiator_traffic(initiator: &InitiatorStatus) -> traffic::Initiator {
    traffic::Initiator {
        name: initiator.name.clone(),
        sessions: initiator.sessions,
        io: (&initiator.io).into(),
        throttling: Throttling::new(initiator.throttle.into(), initiator.throttled),
    }
}

fn target_traffic((target, shown): (&TargetStatus, &status::Target)) -> traffic::Target {
    let luns = target.luns.iter().zip(&shown.luns);
    traffic::Target {
        name: target.name.clone(),
        sessions: target.initiators.len(),
        luns: luns.filter_map(lun_traffic).collect(),
        initiators: target.statistics.iter().map(initiator_traffic).collect(),
    }
}

/// `status` describes the same readings, so the two never disagree.
pub fn combine(
    status: &Status,
    exports: &[ExportReading],
    mut paths: BTreeMap<PathKey, traffic::Path>,
    targets: &[TargetStatus],
) -> Traffic {
    let exports = exports.iter().zip(&status.exports);
    for (reading, shown) in exports.clone() {
        for (path, shown) in reading.view.paths.iter().zip(&shown.paths) {
            if let Some(total) = paths.get_mut(&key_of(path)) {
                total.cause = total.cause.or(shown.address.health.cause());
                total.is_disabled &= path.drain.is_some();
            }
        }
    }
    let mut problems = Vec::new();
    for (part, _, own) in status.troubled_parts() {
        problems.extend(own.iter().map(|problem| (part.clone(), problem.clone())));
    }
    Traffic {
        problems,
        exports: exports.filter_map(export_traffic).collect(),
        paths: paths.into_values().collect(),
        targets: Vec::from_iter(targets.iter().zip(&status.targets).map(target_traffic)),
    }
}
