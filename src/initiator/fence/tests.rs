use std::time::Duration;

use tokio::time::Instant;

use super::machine::{Fence, FenceAction, FenceEnd};
use super::proof::{Evidence, LostSession, Proof};
use super::records::{Crash, PathRecord};
use super::{ExportedDisk, LostWrite, TargetPort, UncleanMarker};
use crate::config;
use crate::initiator::Failure;
use crate::initiator::probe::tests::{address, changed, disk, export, unreadable};
use crate::initiator::probe::{Disk, place};
use crate::initiator::session::{AlternatePortal, LoginInfo, LoginNumber};
use crate::initiator::transport::Scope;
use crate::proto::scsi::Ambiguity;
use crate::state::StateDir;

const QUARANTINE: Duration = Duration::from_secs(30);
const FENCED: Option<FenceAction> = Some(FenceAction::End(FenceEnd::Fenced));

fn login(number: u64, group: Option<u16>, is_direct: bool) -> LoginInfo {
    LoginInfo {
        number: LoginNumber(number),
        scope: group.map(|group| Scope::PortalGroup(Some(group), [1; 8])),
        is_direct,
    }
}

/// Login 1, to portal group 1 and relative target port 1.
fn own_session() -> LostSession {
    LostSession::Own {
        login: login(1, Some(1), true),
        port: Some(1),
    }
}

fn port_7() -> TargetPort {
    TargetPort {
        gateway: None,
        scope: Some("portal group 7, names 0101010101010101".into()),
        relative_port: Some(1),
    }
}

fn default_identity() -> Disk {
    changed(disk("a"), |disk| {
        disk.info.identity.as_mut().unwrap().ambiguity = Some(Ambiguity::Tgt);
    })
}

fn exported<'a>(config: &'a config::Export, disk: &'a Disk) -> ExportedDisk<'a> {
    let identity = "a";
    ExportedDisk {
        config,
        identity,
        disk,
    }
}

fn proof(lost: LostSession, of: &Disk) -> Proof {
    exported(&export("data", 0..1), of).proof(lost, address(0))
}

fn shows(disk: Disk) -> Evidence {
    Evidence::Lun(disk.info, Some(disk.capacity))
}

fn fence() -> (Fence, Instant) {
    let now = Instant::now();
    let proof = proof(own_session(), &disk("a"));
    (Fence::new(Some(proof), now + QUARANTINE), now)
}

fn probes(fence: &mut Fence, now: Instant) -> bool {
    matches!(fence.poll(now), Some(FenceAction::Probe(_)))
}

fn probing(is_direct: bool) -> (Fence, Instant) {
    let (mut fence, now) = fence();
    fence.handle_login(now, Some(login(2, Some(1), is_direct)));
    assert!(probes(&mut fence, now));
    (fence, now)
}

#[test]
fn only_a_later_login_to_the_same_portal_group_replaces_a_link() {
    let lost = |group| LostSession::Own {
        login: login(2, group, true),
        port: None,
    };
    assert!(lost(Some(1)).is_replaced_by(login(3, Some(1), true)));
    assert!(lost(Some(1)).is_replaced_by(login(3, Some(1), false)));
    assert!(!lost(Some(1)).is_replaced_by(login(2, Some(1), true)));
    assert!(!lost(Some(1)).is_replaced_by(login(3, Some(2), true)));
    assert!(!lost(None).is_replaced_by(login(3, None, true)));
}

#[test]
fn a_login_with_other_names_replaces_nothing() {
    assert!(!own_session().is_replaced_by(LoginInfo {
        scope: Some(Scope::PortalGroup(Some(1), [2; 8])),
        ..login(2, Some(1), true)
    }));
}

#[test]
fn only_its_own_portal_replaces_an_earlier_daemons_session() {
    let recorded = LostSession::Recorded(port_7());
    assert!(!recorded.is_replaced_by(login(1, Some(8), true)));
    for lost in [recorded, LostSession::Suspected { is_unlikely: false }] {
        assert!(lost.is_replaced_by(login(1, Some(7), true)));
        assert!(!lost.is_replaced_by(login(1, Some(7), false)));
        assert!(!lost.is_replaced_by(login(1, None, true)));
    }
}

#[test]
fn proof_needs_the_same_disk_through_the_same_target_port() {
    for lost in [own_session(), LostSession::Recorded(port_7())] {
        let proof = proof(lost, &disk("a"));
        let other_node = changed(disk("a"), |disk| disk.info.relative_port = Some(2));
        assert!(proof.check(shows(disk("a"))).is_ok());
        assert!(proof.check(shows(disk("b"))).is_err());
        assert!(proof.check(shows(other_node)).is_err());
        assert!(
            proof
                .check(Evidence::NoLun(Failure::transient("none")))
                .is_err()
        );
    }
}

#[test]
fn the_size_counts_only_where_the_identity_is_a_default_one() {
    let grown = |disk| shows(changed(disk, |disk| disk.capacity.size *= 2));
    let unique = proof(own_session(), &disk("a"));
    assert!(!unique.needs_capacity(&disk("a").info));
    assert!(unique.check(grown(disk("a"))).is_ok());

    let shared = proof(own_session(), &default_identity());
    assert!(shared.needs_capacity(&default_identity().info));
    assert!(!shared.needs_capacity(&disk("b").info));
    assert!(shared.check(shows(default_identity())).is_ok());
    assert!(shared.check(grown(default_identity())).is_err());
    assert!(
        shared
            .check(Evidence::Lun(default_identity().info, None))
            .is_err()
    );
}

#[test]
fn a_path_that_the_crashed_daemon_did_not_list_is_fenced_if_it_lacks_the_disk() {
    for is_unlikely in [false, true] {
        let proof = proof(LostSession::Suspected { is_unlikely }, &disk("a"));
        assert_eq!(proof.check(shows(disk("b"))).is_ok(), is_unlikely);
        let (now, unanswered) = (Instant::now(), Failure::transient("the path was lost"));
        let mut fence = Fence::new(Some(proof), now + QUARANTINE);
        fence.handle_login(now, Some(login(1, Some(1), true)));
        assert!(probes(&mut fence, now));
        assert!(fence.handle_evidence(now, Err(unanswered)).is_err());
        assert!(!fence.is_released());
    }
}

#[test]
fn a_login_releases_nothing_until_a_command_has_shown_the_disk() {
    for is_direct in [true, false] {
        let (mut fence, now) = probing(is_direct);
        let later = now + QUARANTINE / 2;
        assert_eq!(fence.poll(later), None);
        assert!(!fence.is_released() && fence.uses_login());
        fence.handle_evidence(later, Ok(shows(disk("a")))).unwrap();
        assert_eq!(fence.poll(now + QUARANTINE), FENCED);
        assert!(fence.is_released() && !fence.seeks_proof());
    }
}

#[test]
fn a_login_that_replaces_nothing_is_not_probed() {
    let (mut fence, now) = fence();
    for other in [login(1, Some(1), true), login(2, Some(2), true)] {
        fence.handle_login(now, Some(other));
        assert_eq!(fence.poll(now), None);
        assert!(!fence.uses_login());
        fence.handle_evidence(now, Ok(shows(disk("a")))).unwrap();
        assert!(!fence.is_released());
    }
}

#[test]
fn a_direct_login_is_probed_again_with_backoff_until_it_ends() {
    let (mut fence, mut now) = probing(true);
    for pause in [50, 100, 200] {
        assert!(fence.handle_evidence(now, Ok(shows(disk("b")))).is_err());
        assert_eq!(fence.poll(now), None);
        assert_eq!((fence.poll_timeout() - now).as_millis(), pause);
        now = fence.poll_timeout();
        assert!(probes(&mut fence, now));
    }
    assert!(fence.handle_evidence(now, Ok(shows(disk("b")))).is_err());
    fence.handle_login(now, None);
    assert_eq!(fence.poll(now + QUARANTINE / 2), None);
}

#[test]
fn a_login_through_another_portal_gets_one_probe() {
    let (mut fence, now) = probing(false);
    assert!(fence.handle_evidence(now, Ok(shows(disk("b")))).is_err());
    assert!(!fence.uses_login());
    assert_eq!(fence.poll_timeout(), now + QUARANTINE);
}

#[test]
fn a_login_during_a_probe_is_probed_as_soon_as_that_fails() {
    let (mut fence, now) = probing(true);
    fence.handle_login(now, Some(login(3, Some(1), false)));
    assert_eq!(fence.poll(now), None);
    assert!(
        fence
            .handle_evidence(now, Err(Failure::transient("lost")))
            .is_err()
    );
    assert!(fence.uses_login() && probes(&mut fence, now));
}

fn portal(number: usize, group: Option<u16>) -> AlternatePortal {
    AlternatePortal {
        portal: address(number).portal,
        options: Default::default(),
        login: login(1, group, true),
    }
}

#[test]
fn an_export_without_paths_does_not_remove_another_exports_portal() {
    let (mut fence, _) = fence();
    assert!(fence.handle_portals("other", vec![portal(1, Some(1))]));
    assert!(!fence.handle_portals("data", Vec::new()));
    assert_eq!(fence.alternates(), [portal(1, Some(1))]);
    assert!(fence.handle_portals("data", vec![portal(2, Some(1))]));
    assert_eq!(fence.alternates(), [portal(2, Some(1)), portal(1, Some(1))]);
}

#[test]
fn only_portals_of_the_lost_sessions_group_are_tried() {
    let (mut fence, now) = fence();
    assert!(!fence.handle_portals("data", vec![portal(1, Some(2)), portal(2, None)]));
    assert!(fence.handle_portals("data", vec![portal(1, Some(2)), portal(3, Some(1))]));
    assert_eq!(fence.alternates(), [portal(3, Some(1))]);
    assert!(!fence.handle_portals("data", vec![portal(3, Some(1))]));
    // A reload has added a path.
    assert!(fence.handle_portals("data", vec![portal(3, Some(1)), portal(4, Some(1))]));
    assert!(!fence.handle_portals("data", Vec::new()) && fence.alternates().is_empty());

    let crashed = proof(LostSession::Recorded(port_7()), &disk("a"));
    let mut fence = Fence::new(Some(crashed), now + QUARANTINE);
    assert!(!fence.handle_portals("data", vec![portal(1, Some(7))]));
}

#[test]
fn the_quarantine_releases_writes_that_cannot_be_fenced() {
    let (held_by_target, now) = probing(true);
    let mut without_proof = Fence::new(None, now + QUARANTINE);
    without_proof.handle_login(now, Some(login(2, Some(1), true)));
    for mut fence in [held_by_target, without_proof] {
        let end = fence.poll_timeout();
        assert_eq!(end, now + QUARANTINE);
        assert_eq!(fence.poll(end - Duration::from_nanos(1)), None);
        assert!(!fence.is_released());
        assert_eq!(
            fence.poll(end),
            Some(FenceAction::End(FenceEnd::QuarantineOver))
        );
        assert!(fence.is_released());
    }
}

#[test]
fn a_stop_abandons_the_fence_and_keeps_the_blocks_locked() {
    let (mut fence, now) = probing(true);
    fence.handle_stop();
    fence.handle_evidence(now, Ok(shows(disk("a")))).unwrap();
    assert_eq!(
        fence.poll(now + QUARANTINE),
        Some(FenceAction::End(FenceEnd::Abandoned))
    );
    assert!(!fence.is_released());

    let (mut fence, now) = probing(true);
    fence.handle_evidence(now, Ok(shows(disk("a")))).unwrap();
    fence.handle_stop();
    assert_eq!(fence.poll(now), FENCED);
}

fn record(export_name: &str, portal: usize, port: Option<TargetPort>) -> PathRecord {
    let (config, disk) = (export(export_name, 0..1), disk("a"));
    exported(&config, &disk).record(&address(portal), 0, "host".into(), port)
}

#[test]
fn a_default_identity_matches_only_by_the_exports_name_or_a_path() {
    let (config, unique, shared) = (export("data", 0..1), disk("a"), default_identity());
    let elsewhere = record("old", 5, None);
    assert!(exported(&config, &unique).matches(&elsewhere));
    let shared = exported(&config, &shared);
    assert!(shared.matches(&record("data", 5, None)) && shared.matches(&record("old", 0, None)));
    assert!(!shared.matches(&elsewhere) && shared.may_match(&elsewhere));
    let other_disk = PathRecord {
        identity: "b".into(),
        ..record("data", 0, None)
    };
    assert!(!shared.matches(&other_disk) && !shared.may_match(&other_disk));
}

#[test]
fn a_lost_write_follows_its_disk() {
    let config = export("data", 0..1);
    let matches = |disk: Disk, identity: &str, export: &str| {
        let (identity, export) = (identity.into(), export.into());
        exported(&config, &disk).matches_lost_write(&LostWrite { identity, export }, &address(0))
    };
    assert!(matches(disk("a"), "a", "old") && !matches(disk("a"), "b", "data"));
    assert!(matches(default_identity(), "a", "data") && !matches(default_identity(), "a", "old"));
    assert!(matches(unreadable(), "b", "data") && matches(disk("a"), &place(&address(0)), "data"));
}

/// The export has portals 0 and 1, and the crashed daemon listed portals 0 and 5.
fn lost_sessions(crash: Crash, initiator: &str) -> Vec<Option<LostSession>> {
    let listed = [0, 5].map(|portal| record("data", portal, Some(port_7())));
    let (config, disk) = (export("data", 0..2), disk("a"));
    let fences = exported(&config, &disk).fences_after(crash, listed.into(), |_| initiator.into());
    Vec::from_iter(fences.into_iter().map(|(_, proof)| Some(proof?.lost)))
}

#[test]
fn after_a_crash_both_the_listed_and_the_configured_paths_need_a_fence() {
    let recorded = Some(LostSession::Recorded(port_7()));
    let suspected = |is_unlikely| Some(LostSession::Suspected { is_unlikely });
    let mut crash = Crash {
        has_list: true,
        ..Crash::default()
    };
    assert_eq!(
        lost_sessions(crash, "host"),
        [recorded.clone(), recorded, suspected(true)]
    );
    assert_eq!(
        lost_sessions(crash, "renamed"),
        [None, None, suspected(true)]
    );
    crash.has_list = false;
    assert_eq!(lost_sessions(crash, "host")[2], suspected(false));
    crash.cannot_fence = true;
    assert_eq!(lost_sessions(crash, "host"), [None, None, None]);
}

#[tokio::test]
async fn the_marker_tells_the_next_daemon_of_a_crash_and_its_paths() {
    let folder = tempfile::tempdir().unwrap();
    let state = StateDir::open(folder.path()).unwrap();
    let (config, disk) = (export("data", 0..1), disk("a"));
    let disk = exported(&config, &disk);
    let open = || UncleanMarker::open(&state).unwrap();
    let (marker, path) = (open(), record("data", 0, Some(port_7())));
    let _entry = marker.add_path(path.clone());
    assert_eq!(open().crash, None);

    marker.mark_running(false).await.unwrap();
    let expected = Crash {
        has_list: true,
        ..Crash::default()
    };
    assert_eq!(open().crash, Some(expected));
    // A clean stop keeps the marker while an inherited path is in quarantine.
    open().mark_stopped().await.unwrap();
    assert_eq!(open().take_inherited(disk), [path]);

    marker.mark_running(true).await.unwrap();
    assert!(open().crash.unwrap().cannot_fence);

    marker.freeze();
    marker.mark_stopped().await.unwrap();
    assert_eq!(open().crash, None);
    assert_eq!(open().take_inherited(disk), []);
}
