//! Tests of the protocols, through the interfaces that the daemon uses.

mod initiator;
mod keys;
mod login;
mod nbd;
mod scsi;
mod send_targets;
mod target;

use proptest::test_runner::{Config, RngSeed};

use super::chap::{Algorithms, Chap, Credential, Secret};
use super::login::initiator::Settings;
use super::pdu::Pdu;

const HOST: &str = "iqn.2026-01.com.example:host";
const STORE: &str = "iqn.2026-01.com.example:store";

/// The same cases in every run.
fn seeded() -> Config {
    Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(7143),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Text as the wire has it, from pairs with spaces between them.
fn wire(pairs: &str) -> Vec<u8> {
    let terminated = |pair: &str| [pair.as_bytes(), b"\0"].concat();
    pairs.split_whitespace().flat_map(terminated).collect()
}

/// The reverse of [`wire`].
fn pairs(pdu: &Pdu) -> String {
    let text = String::from_utf8_lossy(&pdu.data);
    text.trim_end_matches('\0').replace('\0', " ")
}

fn chap(secret: &str, target_secret: Option<&str>) -> Chap {
    let credential = |user: &str, secret: &str| Credential {
        user: user.into(),
        secret: Secret::new(secret),
    };
    Chap {
        initiator: credential("host", secret),
        target: target_secret.map(|secret| credential("store", secret)),
        algorithms: Algorithms::default(),
    }
}

fn settings() -> Settings {
    Settings {
        initiator_name: HOST.into(),
        target_name: Some(STORE.into()),
        isid: [0x80, 1, 2, 3, 4, 5],
        ..Settings::default()
    }
}

#[track_caller]
fn assert_says(message: impl ToString, part: &str) {
    let message = message.to_string();
    assert!(message.contains(part), "{message:?} lacks {part:?}");
}
