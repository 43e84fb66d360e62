//! Both ends of discovery.

use proptest::prelude::*;

use super::{assert_says, pairs, seeded, wire};
use crate::proto::Violation;
use crate::proto::pdu::{CONTINUE, FINAL, NO_TAG, Pdu, opcode};
use crate::proto::send_targets::{Entry, Listing, MAX_LISTING, Query, Reply, Responder, Step};

fn entries(count: usize) -> Vec<Entry> {
    let addresses = ["192.0.2.1:3260,1", "[2001:db8::1]:3261,2"].map(|text| text.parse().unwrap());
    let entry = |number| Entry {
        name: format!("iqn.a:{number}"),
        addresses: addresses[..number % 3].to_vec(),
    };
    (0..count).map(entry).collect()
}

fn response(flags: u8, transfer_tag: u32) -> Pdu {
    let task_tag = Query::start().1.task_tag();
    Pdu::new(opcode::TEXT_RESPONSE, flags, task_tag).with_transfer_tag(transfer_tag)
}

fn read(text: &str) -> Result<Listing, Violation> {
    let response = response(FINAL, NO_TAG).with_data(wire(text));
    match Query::start().0.handle_response(&response)? {
        Step::Done(listing) => Ok(listing),
        other => panic!("{other:?}"),
    }
}

fn ask(responder: &mut Responder, request: &Pdu, targets: usize) -> Pdu {
    match responder.handle_request(request, || entries(targets)) {
        Ok(Reply::Send(response)) => response,
        other => panic!("{other:?}"),
    }
}

fn question(flags: u8, text: &[u8]) -> Pdu {
    let request = Pdu::new(opcode::TEXT_REQUEST, flags, 9);
    request.with_transfer_tag(NO_TAG).with_data(text.into())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_list_arrives_whole(count in 0usize..300, segment in 16u32..20_000) {
        let mut responder = Responder::new(segment);
        let (mut query, mut request) = Query::start();
        let listing = loop {
            let response = ask(&mut responder, &request, count);
            prop_assert!(response.data.len() <= segment.min(8192) as usize);
            match query.handle_response(&response).unwrap() {
                Step::Send(next) => request = next,
                Step::Done(listing) => break listing,
                Step::Wait => panic!("nothing more is coming"),
            }
        };
        prop_assert_eq!(listing, Listing { targets: entries(count), warnings: vec![] });
    }
}

#[test]
fn unusable_entries_are_skipped_with_their_addresses() {
    let listing = read(
        "TargetName=iqn.a:0 TargetName=iqn.\x07 TargetAddress=192.0.2.8 \
         TargetName=iqn.a:1 TargetAddress=[nonsense X-a=1 garbage TargetAddress=192.0.2.1,1 \
         TargetName:iqn.a:2 TargetAddress=192.0.2.9",
    )
    .unwrap();
    assert_eq!((listing.targets, listing.warnings.len()), (entries(2), 4));
    assert_says(&listing.warnings[0], r"iqn.\u{7}");
    assert_says(&listing.warnings[1], "an address of iqn.a:1");

    let flood = read(&"TargetName= ".repeat(100)).unwrap().warnings;
    assert_eq!(flood[32..], ["skipped 68 more unusable entries"]);
    assert_says(read("SendTargets=Reject").unwrap_err(), "Reject");
}

#[test]
fn a_response_without_a_transfer_tag_is_the_last() {
    for flags in [0, CONTINUE, FINAL | CONTINUE] {
        for (rest, warnings) in [("", 0), ("TargetName=iqn.a:1", 1)] {
            let text = format!("TargetName=iqn.a:0\0{rest}");
            let last = Pdu::new(opcode::TEXT_RESPONSE, flags, 77).with_transfer_tag(NO_TAG);
            let step = Query::start()
                .0
                .handle_response(&last.with_data(text.into()));
            let Ok(Step::Done(listing)) = step else {
                panic!("{step:?}");
            };
            assert_eq!(
                (listing.targets, listing.warnings.len()),
                (entries(1), warnings)
            );
        }
    }
}

#[test]
fn an_endless_list_is_refused() {
    for (size, expected, words) in [
        (8192, MAX_LISTING / 8192, "8 MiB"),
        (0, 65536, "65536 PDUs"),
    ] {
        let piece = response(CONTINUE, 1).with_data(vec![b'a'; size]);
        let (mut query, _) = Query::start();
        for _ in 0..expected {
            query.handle_response(&piece).unwrap();
        }
        assert_says(query.handle_response(&piece).unwrap_err(), words);
    }
}

#[test]
fn pings_and_events_do_not_end_a_query() {
    let (mut query, _) = Query::start();
    let mut handle = |opcode, tag| {
        query.handle_response(&Pdu::new(opcode, FINAL, NO_TAG).with_transfer_tag(tag))
    };
    assert!(matches!(handle(opcode::NOP_IN, NO_TAG), Ok(Step::Wait)));
    assert!(matches!(handle(opcode::ASYNC_MESSAGE, 0), Ok(Step::Wait)));
    assert!(matches!(handle(opcode::NOP_IN, 4), Ok(Step::Wait)));
    assert_says(handle(opcode::REJECT, 0).unwrap_err(), "rejected");
}

#[test]
fn one_target_can_be_asked_for_in_pieces() {
    let mut responder = Responder::new(8192);
    let more = ask(&mut responder, &question(CONTINUE, b"X=1\0SendTarg"), 3);
    assert_eq!((more.header[1], more.data.len()), (0, 0));
    let rest = question(FINAL, b"ets=IQN.A:1\0").answering(&more);
    let answer = ask(&mut responder, &rest, 3);
    assert_eq!((answer.header[1], answer.transfer_tag()), (FINAL, NO_TAG));
    assert_eq!(
        pairs(&answer),
        "X=NotUnderstood TargetName=iqn.a:1 TargetAddress=192.0.2.1:3260,1"
    );
    assert_says(
        responder.handle_request(&rest, Vec::new).unwrap_err(),
        "not open",
    );
}

#[test]
fn a_new_question_drops_the_old_answer() {
    let mut responder = Responder::new(512);
    let all = question(FINAL, b"SendTargets=All\0");
    assert_eq!(ask(&mut responder, &all, 100).header[1], CONTINUE);
    assert_eq!(pairs(&ask(&mut responder, &all, 1)), "TargetName=iqn.a:0");
}

#[test]
fn a_discovery_session_takes_pings_and_logout_only() {
    let mut responder = Responder::new(8192);
    let pong = ask(
        &mut responder,
        &Pdu::new(opcode::NOP_OUT, FINAL, 3).with_data(vec![7]),
        0,
    );
    assert_eq!(
        (pong.opcode(), pong.task_tag(), pong.data),
        (opcode::NOP_IN, 3, vec![7])
    );
    let command = Pdu::new(0x01, FINAL, 4);
    let reject = ask(&mut responder, &command, 0);
    assert_eq!(
        (reject.opcode(), &reject.data[..]),
        (opcode::REJECT, &command.header[..])
    );
    let logout = Pdu::new(opcode::LOGOUT_REQUEST, FINAL, 5);
    let reply = responder.handle_request(&logout, Vec::new);
    assert!(matches!(reply, Ok(Reply::SendAndClose(pdu)) if pdu.header[..3] == [0x26, FINAL, 0]));
}
