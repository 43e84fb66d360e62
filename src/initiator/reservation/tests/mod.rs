//! The protocol against a model of a LUN, on which something happens before any chosen command.

mod model;

use futures_util::FutureExt;

use self::model::{Event, Host, OTHER, OWN, Port};
use super::Access;
use super::actions::ABORT_QUARANTINE;
use super::record::Loss;
use crate::control::reservation::Action;
use crate::proto::scsi::reservation::{Key, Keys, Order, Reservation, Type};

const REGISTER: Action = Action::Register { key: OWN };
/// More than any exchange takes.
const STEPS: usize = 16;

fn reserve(kind: Type) -> Action {
    Action::Reserve { kind }
}

/// Registered on these ports, beside another host that holds the reservation.
fn registered(ports: &[u8]) -> (Host, Vec<Port>) {
    let host = Host::new();
    host.lun().register_other(Some(Type::default()));
    let ports = Vec::from_iter(ports.iter().map(|id| host.log_in(*id)));
    host.perform(&ports, REGISTER).unwrap();
    (host, ports)
}

#[test]
fn keys_types_and_answers_are_parsed() {
    assert_eq!(" 0X00aB ".parse(), Ok(Key::new(0xab).unwrap()));
    for bad in ["", "0x", "0", "+1", "-1", "0x1g", "10000000000000000"] {
        assert!(bad.parse::<Key>().is_err(), "{bad}");
    }
    assert_eq!("7".parse(), Ok(Type::WriteExclusiveAllRegistrants));
    assert_eq!("Exclusive_Access".parse(), Ok(Type::ExclusiveAccess));
    assert!(
        "2".parse::<Type>()
            .unwrap_err()
            .contains("write-exclusive (1)")
    );

    let keys = hex::decode("00000007000000080000000000000001ffff").unwrap();
    let parsed = Keys::parse(&keys).unwrap();
    assert_eq!((parsed.generation, parsed.keys), (7, vec![OWN]));
    let held = hex::decode("000000070000001000000000000000010000000000050000").unwrap();
    let expected = "write-exclusive-registrants-only, held by 0x1";
    assert_eq!(
        Reservation::parse(&held).unwrap().unwrap().to_string(),
        expected
    );
    assert!((0..16).all(|length| Keys::parse(&keys[..length]).is_err()));
    assert!((0..22).all(|length| Reservation::parse(&held[..length]).is_err()));

    let order = Order::preempt(OWN, OTHER, Type::default(), true);
    assert_eq!(
        hex::encode(&order.command.cdb[..10]),
        "5f050500000000001800"
    );
    assert_eq!((order.parameters[7], order.parameters[15]), (1, 2));
}

#[test]
fn a_new_path_is_registered_even_if_it_is_the_only_one_left() {
    let (host, _) = registered(&[0]);
    let host = host.restart();
    let new = host.log_in(1);
    assert_eq!(host.admit(&new), Some(Access::Full));
    assert_eq!(host.lun().ports_of(OWN), [0, 1]);
    assert!(host.stored().unwrap().unproven.is_empty());
}

#[test]
fn other_hosts_changes_are_not_taken_for_a_preemption() {
    for (step, lists_keys_once) in (0..STEPS).flat_map(|step| [(step, false), (step, true)]) {
        let (host, _ports) = registered(&[0]);
        host.lun().lists_keys_once = lists_keys_once;
        host.plan(step, Event::OtherRegisters);
        assert_eq!(host.admit(&host.log_in(1)), Some(Access::Full), "{step}");
    }
}

/// The path is lost, or the daemon dies, at any step too. Then the paths return in either order.
#[test]
fn no_order_of_events_lets_a_preempted_host_register_again() {
    let mishaps = [Event::CutBefore, Event::CutAfter, Event::Delay];
    let steps = || (0..STEPS).flat_map(|a| (0..STEPS).map(move |b| (a, b)));
    for (preempted_at, cut_at) in steps() {
        for (mishap, order) in mishaps
            .iter()
            .flat_map(|it| [(it, [0, 1, 2]), (it, [1, 2, 0]), (it, [2, 1, 0])])
        {
            for crashes in [false, true] {
                let case = format!("{preempted_at} {mishap:?} {cut_at} {order:?} {crashes}");
                let (mut host, _ports) = registered(&[0]);
                host.plan(preempted_at, Event::Preempt);
                host.plan(cut_at, *mishap);
                let new = host.log_in(1);
                let is_admitted = host.admit(&new).is_some();
                assert!(!is_admitted || !host.lun().has_come_back, "{case}");
                host.lun().run_the_rest();
                if crashes {
                    host = host.restart();
                }
                for port in order.map(|id| host.log_in(id)) {
                    let is_admitted = host.admit(&port).is_some();
                    assert!(!is_admitted, "{case}");
                }
                assert!(host.stored().unwrap().fenced.is_some(), "{case}");
                assert_eq!(host.lun().ports_of(OWN), [0u8; 0], "{case}");
            }
        }
    }
}

#[test]
fn a_preemption_without_an_answer_counts_only_once_the_writes_have_had_their_time() {
    let preempt = Action::Preempt {
        key: OTHER,
        no_abort: false,
    };
    // It follows READ KEYS and READ RESERVATION.
    for (mishap, is_repeatable) in [(Event::CutAfter, false), (Event::CutBefore, true)] {
        let (mut host, ports) = registered(&[0, 1]);
        host.plan(2, mishap);
        assert!(host.perform(&ports, preempt).is_err());
        assert_eq!(host.lun().ports_of(OTHER).is_empty(), !is_repeatable);
        host.wait(ABORT_QUARANTINE - 1);
        assert_eq!(host.perform(&ports, preempt).is_ok(), is_repeatable);
        host.wait(1);
        host.perform(&ports, preempt).unwrap();
    }
}

#[test]
fn a_registration_that_is_cut_short_fences_nobody() {
    for step in 0..STEPS {
        for (mishap, order) in [Event::CutBefore, Event::CutAfter]
            .into_iter()
            .flat_map(|it| [(it, [0, 1]), (it, [1, 0])])
        {
            let (host, _) = registered(&[0]);
            host.plan(step, mishap);
            host.admit(&host.log_in(1));
            host.lun().planned.clear();
            let host = host.restart();
            for id in order {
                assert_eq!(host.admit(&host.log_in(id)), Some(Access::Full), "{step}");
            }
        }
    }
}

#[test]
fn a_preemption_during_the_command_to_register_is_not_undone() {
    for step in 0..3 * STEPS {
        let host = Host::new();
        host.lun().register_other(Some(Type::default()));
        let ports = [0, 1, 2].map(|id| host.log_in(id));
        host.plan(step, Event::Preempt);
        let result = host.perform(&ports, REGISTER);
        let was_preempted = host.lun().was_preempted;
        assert_eq!(
            host.lun().ports_of(OWN).len(),
            if was_preempted { 0 } else { 3 },
            "{step}"
        );
        assert!(result.is_ok() || was_preempted, "{step}");
    }
}

#[test]
fn a_fenced_host_stays_so_until_it_is_told_to_register() {
    let (host, ports) = registered(&[0, 1]);
    host.lun().happen(Event::Preempt);
    assert_eq!(host.admit(&ports[0]), None);
    let holder = Some(OTHER);
    assert_eq!(
        host.stored().unwrap().fenced.unwrap().loss,
        Loss::Preempted { holder }
    );
    let preempt = Action::Preempt {
        key: OTHER,
        no_abort: false,
    };
    for action in [
        preempt,
        reserve(Type::default()),
        Action::Release,
        Action::Clear,
    ] {
        let failure = host.perform(&ports, action).unwrap_err();
        assert!(
            failure.message.starts_with("this host is fenced"),
            "{failure}"
        );
    }
    host.perform(&ports, REGISTER).unwrap();
    assert_eq!(host.lun().ports_of(OWN), [0, 1]);
    host.perform(&ports, preempt).unwrap();
    assert_eq!(host.lun().ports_of(OTHER), [0u8; 0]);
}

#[test]
fn a_target_that_has_lost_every_key_gets_none_back() {
    let (host, _) = registered(&[0]);
    host.lun().happen(Event::PowerLoss);
    assert_eq!(host.admit(&host.log_in(0)), None);
    assert_eq!(host.stored().unwrap().fenced.unwrap().loss, Loss::Cleared);
    assert_eq!(host.lun().ports_of(OWN), [0u8; 0]);
}

#[test]
fn a_registration_that_one_path_refuses_or_that_cannot_be_saved_is_rolled_back() {
    for is_disk_full in [false, true] {
        let host = Host::new();
        host.lun().room = if is_disk_full { usize::MAX } else { 2 };
        host.set_disk_full(is_disk_full);
        let ports = [0, 1, 2].map(|id| host.log_in(id));
        assert!(host.perform(&ports, REGISTER).is_err());
        assert_eq!(host.lun().ports_of(OWN), [0u8; 0]);
        assert_eq!((host.stored(), host.registration.record()), (None, None));
    }
}

#[test]
fn no_path_is_registered_before_the_next_daemon_would_doubt_it() {
    let (host, _ports) = registered(&[0]);
    host.set_disk_full(true);
    assert_eq!(host.admit(&host.log_in(1)), None);
    assert_eq!(host.lun().ports_of(OWN), [0]);
}

#[test]
fn a_reservation_is_released_through_its_holder_or_without_it() {
    for survivors in [&[1, 0][..], &[1]] {
        let host = Host::new();
        let ports = [0, 1].map(|id| host.log_in(id));
        for action in [
            REGISTER,
            REGISTER,
            reserve(Type::default()),
            reserve(Type::default()),
        ] {
            host.perform(&ports, action).unwrap();
        }
        let survivors = Vec::from_iter(survivors.iter().map(|id| ports[*id].clone()));
        host.perform(&survivors, Action::Release).unwrap();
        assert_eq!(host.lun().holder, None);
        assert_eq!(host.lun().ports_of(OWN).len(), survivors.len());
        assert_eq!(host.admit(&host.log_in(0)), Some(Access::Full));
    }
}

#[test]
fn a_reservation_for_one_nexus_moves_to_a_spare_one() {
    let host = Host::new();
    let ports = [0, 1].map(|id| host.log_in(id));
    host.perform(&ports, REGISTER).unwrap();
    host.perform(&ports, reserve(Type::WriteExclusive)).unwrap();
    let access = || ports.each_ref().map(|port| host.admit(port).unwrap());
    assert_eq!(access(), [Access::Full, Access::Spare]);
    assert_eq!(
        host.registration.take_over(&ports[1]).now_or_never(),
        Some(Ok(true))
    );
    assert_eq!(access(), [Access::Spare, Access::Full]);
}

#[test]
fn unregistering_reaches_the_paths_that_are_down() {
    let (host, ports) = registered(&[0, 1, 2]);
    let another = Action::Register { key: OTHER };
    assert!(
        host.perform(&ports, another)
            .unwrap_err()
            .message
            .contains("unregister")
    );
    for _ in 0..2 {
        host.perform(&ports[1..2], Action::Unregister).unwrap();
        assert_eq!(host.lun().ports_of(OWN), [0u8; 0]);
        assert_eq!((host.stored(), host.lun().ports_of(OTHER).len()), (None, 1));
    }
}
