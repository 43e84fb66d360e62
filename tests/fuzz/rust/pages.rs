//! Fuzzes the parsers of SCSI pages and sense, and the NBD handshake.
#![no_main]

use iserd_fuzz::assert_printable;
use iserd_fuzz::proto::nbd::{Export, Handshake, MAX_OPTION_LENGTH, Step};
use iserd_fuzz::proto::scsi::{
    BlockLimits, Capacity, Identification, Identity, Inquiry, LunList, Mode, Outcome, PortGroups,
    Provisioning, Serial, SupportedPages,
};
use libfuzzer_sys::fuzz_target;

fn probe(data: &[u8]) {
    for capacity in [Capacity::parse_16(data), Capacity::parse_10(data)] {
        match capacity {
            Ok(capacity) => {
                assert!(capacity.size > 0 && capacity.size % u64::from(capacity.block_size) == 0);
                assert!(capacity.physical_block_size.is_power_of_two());
                assert!(capacity.physical_block_size >= capacity.block_size);
            }
            Err(violation) => assert_printable(violation),
        }
    }
    if let Ok(list) = LunList::parse(data) {
        for &(number, id) in &list.luns {
            assert_eq!((list.find(number), id.number()), (Some(id), Some(number)));
        }
    }
    if let Ok(inquiry) = Inquiry::parse(data) {
        assert_printable(format!(
            "{} {} {}",
            inquiry.vendor,
            inquiry.product,
            inquiry.kind()
        ));
        let page = Identification::parse(data).unwrap_or_default();
        let serial = Serial::parse(&data[data.len() / 2..]).unwrap_or_default();
        if let Some(identity) = Identity::of(&inquiry, &page, &serial) {
            assert!(
                identity
                    .text
                    .bytes()
                    .all(|byte| byte.is_ascii_graphic() && byte != b'"')
            );
        }
    }
    if let &[status, sense_key, asc, ascq, ..] = data {
        assert_printable(Outcome {
            status,
            sense_key,
            asc,
            ascq,
            deferred: data.len() % 2 == 1,
        });
    }
    // Any result will do for these, short of a panic.
    let _ = std::hint::black_box((
        LunList::command_for_all(data),
        SupportedPages::parse(data).map(|pages| pages.has(&BlockLimits::COMMAND)),
        BlockLimits::parse(data),
        Provisioning::parse(data),
        Mode::parse_6(data),
        Mode::parse_10(data),
        PortGroups::parse(data).map(|groups| groups.state(1)),
    ));
}

fn shake_hands(mut input: &[u8]) {
    let export = Export {
        name: "data".into(),
        size: 1 << 40,
        block_size: 512,
        read_only: input.len().is_multiple_of(2),
        can_trim: input.len().is_multiple_of(3),
    };
    let mut handshake = Handshake::default();
    let mut found = false;
    loop {
        match handshake.next_step() {
            Step::Write(bytes) => assert!(!bytes.is_empty()),
            Step::Read(length) => {
                assert!((1..=MAX_OPTION_LENGTH).contains(&length));
                let Some(bytes) = input.split_off(..length) else {
                    return;
                };
                handshake.handle_bytes(bytes);
            }
            Step::List => handshake.handle_list([&export.name]),
            Step::LookUp(name) => {
                found = name.len() % 2 == 0;
                handshake.handle_export(if found { Ok(&export) } else { Err(&name) });
            }
            Step::Transmit(agreement) => {
                return assert!(found && (agreement.structured_replies || !agreement.block_status));
            }
            Step::Close(cause) => return cause.into_iter().for_each(assert_printable),
        }
    }
}

fuzz_target!(|input: &[u8]| match input {
    [kind, rest @ ..] if kind % 2 == 0 => probe(rest),
    [_, rest @ ..] => shake_hands(rest),
    [] => {}
});
