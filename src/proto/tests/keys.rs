//! PDUs, text and addresses.

use proptest::prelude::*;

use super::{assert_says, seeded, wire};
use crate::proto::keys::{Incoming, Keys, MAX_KEYS, MAX_TEXT, Outgoing};
use crate::proto::pdu::Pdu;
use crate::proto::target_address::TargetAddress;

#[test]
fn a_pdu_is_a_header_and_limited_data() {
    let bytes = Pdu::new(0x46, 0x80, 2)
        .with_data(b"CHAP_R".into())
        .to_bytes();
    assert_eq!(
        (&bytes[..2], &bytes[48..]),
        (&[0x46, 0x80][..], &b"CHAP_R"[..])
    );
    let pdu = Pdu::from_bytes(&bytes).unwrap();
    assert_eq!(pdu.to_bytes(), bytes);
    assert!(format!("{pdu:?}").ends_with("00, 6 bytes)"));
    for (length, valid) in [(47, false), (48, true), (8240, true), (8241, false)] {
        assert_eq!(Pdu::from_bytes(&vec![0; length]).is_ok(), valid);
    }
}

#[test]
fn untidy_text_is_read() {
    let keys = Keys::parse(b"A=1=2\0\0\0Alias=caf\xe9\0A=1=2\0Empty=\0Last=x").unwrap();
    let expected = [
        ("A", "1=2"),
        ("Alias", "caf\u{fffd}"),
        ("Empty", ""),
        ("Last", "x"),
    ];
    assert!(keys.iter().eq(expected));
}

#[test]
fn bad_text_is_refused() {
    let many = |count| (0..count).map(|n| format!("K{n}=1 ")).collect::<String>();
    assert!(Keys::parse(&wire(&many(MAX_KEYS))).is_ok());
    for (text, cause) in [
        ("word", "KEY=VALUE"),
        ("=1", "KEY=VALUE"),
        (&format!("{}=1", "K".repeat(64)), "KEY=VALUE"),
        ("A=1 A=2", "two values"),
        (&many(MAX_KEYS + 1), "more than 256 keys"),
    ] {
        assert_says(Keys::parse(&wire(text)).err().unwrap(), cause);
    }
    let mut incoming = Incoming::default();
    incoming.push(&[b'a'; MAX_TEXT], MAX_TEXT).unwrap();
    assert_says(incoming.push(b"a", MAX_TEXT).unwrap_err(), "32 KiB");
}

#[test]
fn numbers_and_binary_values_have_two_spellings() {
    let keys = Keys::parse(&wire(
        "A=0x1F B=31 C=0XaBc D=0bAQI= E=0BAQI F=0x G=256 H=0xzz",
    ))
    .unwrap();
    assert_eq!(
        (keys.require_number("A"), keys.require_number("B")),
        (Ok(31u8), Ok(31u8))
    );
    assert_eq!(keys.require_binary("C"), Ok(vec![0x0a, 0xbc]));
    assert_eq!(keys.require_binary("D"), Ok(vec![1, 2]));
    assert_eq!(keys.require_binary("E"), Ok(vec![1, 2]));
    assert!(keys.require_number::<u8>("G").is_err());
    for key in ["B", "F", "H"] {
        assert_says(keys.require_binary(key).unwrap_err(), "hex or base64");
    }
}

#[test]
fn a_value_cannot_add_a_pair() {
    let mut text = Outgoing::default();
    text.push("A", "1\0B=2");
    assert_eq!(text.next_piece(99), b"A=1B=2\0");
}

#[test]
fn target_addresses_are_normalised() {
    for (text, normal) in [
        ("192.0.2.1", "192.0.2.1:3260"),
        ("192.0.2.1,7", "192.0.2.1:3260,7"),
        ("Store.Example:860,65535", "store.example:860,65535"),
        ("[2001:DB8:0::1]", "[2001:db8::1]:3260"),
        ("[fe80::1%eth0]:1,0", "[fe80::1]:1,0"),
        ("[::ffff:192.0.2.1]:3261,1", "192.0.2.1:3261,1"),
        ("a:,", "a:3260"),
        (" a:1 , 2", "a:1,2"),
        ("a:1,-1", "a:1"),
        ("a,65536", "a:3260"),
        ("[192.0.2.1]:1", "192.0.2.1:1"),
        ("192.000.002.001", "192.0.2.1:3260"),
        ("2001:db8::1:3261,1", "[2001:db8::1]:3261,1"),
        ("2001:db8::1", "[2001:db8::1]:3260"),
        ("2001:db8::1:a", "[2001:db8::1:a]:3260"),
    ] {
        assert_eq!(text.parse::<TargetAddress>().unwrap().to_string(), normal);
    }
    for text in [
        "",
        ",1",
        "a:0",
        "a:65536",
        "a:b",
        "10.1",
        "192.0.2.010",
        "[::1",
        "[::1]x",
        "a b",
        "a/b",
    ] {
        assert!(text.parse::<TargetAddress>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn text_survives_any_splitting(
        sent in prop::collection::btree_map("[A-Z][a-z]{0,9}", "[ -~é]{0,80}", 0..30),
        limit in 1usize..300,
    ) {
        let (mut outgoing, mut incoming) = (Outgoing::default(), Incoming::default());
        for (key, value) in &sent {
            outgoing.push(key, value);
        }
        while !outgoing.is_empty() {
            let piece = outgoing.next_piece(limit);
            prop_assert!((1..=limit).contains(&piece.len()));
            // Only a pair that is longer than a piece is cut.
            prop_assert!(piece.ends_with(&[0]) || !piece.contains(&0));
            incoming.push(&piece, MAX_TEXT).unwrap();
        }
        let received = Keys::parse(&incoming.take()).unwrap();
        prop_assert!(received.iter().eq(sent.iter().map(|(key, value)| (&**key, &**value))));
    }
}
