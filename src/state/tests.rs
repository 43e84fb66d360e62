use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::{HostIdentity, Record, StateDir, StateError, file_name};
use crate::config::Initiator;

const NOTES: Record = Record {
    folder: "notes",
    version: 1,
};

fn open() -> (tempfile::TempDir, StateDir) {
    let parent = tempfile::tempdir().unwrap();
    let state = StateDir::open(&parent.path().join("new/state")).unwrap();
    (parent, state)
}

#[test]
fn records_are_written_replaced_and_removed() {
    let (_parent, state) = open();
    assert_eq!(state.read_all::<u32>(NOTES).unwrap(), [0; 0]);
    for (key, value) in [("a", 1), ("../b", 2), ("a", 3)] {
        state.write(NOTES, key, &value).unwrap();
    }
    assert_eq!(state.read(NOTES, "a").unwrap(), Some(3));
    state.remove(NOTES, "a").unwrap();
    state.remove(NOTES, "a").unwrap();
    assert_eq!(state.read::<u32>(NOTES, "a").unwrap(), None);
    assert_eq!(state.read_all::<u32>(NOTES).unwrap(), [2]);
    assert_eq!(
        state.path().metadata().unwrap().permissions().mode() & 0o777,
        0o700
    );
}

#[test]
fn a_write_that_changes_nothing_leaves_the_file_alone() {
    let (_parent, state) = open();
    let inode = |value| {
        state.write(NOTES, "a", &value).unwrap();
        state.file(NOTES, "a").metadata().unwrap().ino()
    };
    let first = inode(1);
    assert_eq!(inode(1), first);
    assert_ne!(inode(2), first);
}

#[test]
fn a_write_that_was_cut_short_leaves_the_old_record() {
    let (_parent, state) = open();
    state.write(NOTES, "a", &1).unwrap();
    fs::write(state.path().join("notes/a.new"), "{\"vers".repeat(99)).unwrap();
    assert_eq!(state.read_all::<u32>(NOTES).unwrap(), [1]);
    state.write(NOTES, "a", &2).unwrap();
    assert_eq!(state.read_all::<u32>(NOTES).unwrap(), [2]);
}

#[test]
fn a_newer_or_damaged_record_is_neither_read_nor_touched() {
    let (_parent, state) = open();
    state.write(NOTES, "a", &1).unwrap();
    let path = state.path().join("notes/a.json");
    for (stored, words) in [
        (
            r#"{"version": 2, "other": []}"#,
            "a.json has version 2, but this iserd knows version 1",
        ),
        (r#"{"version": 1, "da"#, "a.json is damaged"),
        ("", "a.json is damaged"),
    ] {
        fs::write(&path, stored).unwrap();
        for result in [
            state.read::<u32>(NOTES, "a").map(drop),
            state.read_all::<u32>(NOTES).map(drop),
            state.write(NOTES, "a", &2),
            state.remove(NOTES, "a"),
        ] {
            assert!(result.unwrap_err().to_string().contains(words));
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), stored);
    }
}

#[test]
fn one_daemon_at_a_time_has_the_folder() {
    let (_parent, state) = open();
    let path = state.path().to_owned();
    let error = StateDir::open(&path).unwrap_err();
    assert!(matches!(error, StateError::Locked { .. }));
    assert!(
        error
            .to_string()
            .contains(&format!("process {}", std::process::id()))
    );
    // As on a disk that had no room for the file.
    fs::remove_file(path.join("lock")).unwrap();
    assert!(matches!(
        StateDir::open(&path),
        Err(StateError::Locked { .. })
    ));
    drop(state);
    StateDir::open(&path).unwrap();
}

#[test]
fn the_identity_is_known_beforehand_and_outlives_a_move() {
    let parent = tempfile::tempdir().unwrap();
    let [first, second, link] = ["first", "second", "link"].map(|name| parent.path().join(name));
    let peek = |path| HostIdentity::peek(path, &Initiator::default()).unwrap();
    let foretold = peek(&first);
    assert!(!first.exists());
    symlink(parent.path(), &link).unwrap();
    let through_link = link.join("first");
    assert_eq!(peek(&through_link), foretold);
    assert_ne!(peek(&second).initiator_name, foretold.initiator_name);

    let stored = StateDir::open(&first)
        .unwrap()
        .identity(&Initiator::default(), &[]);
    assert_eq!(stored.unwrap(), foretold);
    fs::rename(&first, &second).unwrap();
    assert_eq!(peek(&second), foretold);
}

/// Every later release must read this.
#[test]
fn version_1_of_the_identity_is_read_and_the_config_overrides_it() {
    let (_parent, state) = open();
    let stored = r#"{"version": 1, "data": {"initiator_name": "iqn.a:b",
        "srp_port_id": "07070707070707070707070707070707", "isid_seed": 18446744073709551615}}"#;
    fs::write(state.path().join("identity.json"), stored).unwrap();
    let named = Initiator {
        name: Some("iqn.a:c".into()),
        ..Initiator::default()
    };
    for (configured, name) in [(named, "iqn.a:c"), (Initiator::default(), "iqn.a:b")] {
        let expected = HostIdentity {
            initiator_name: name.into(),
            srp_port_id: [7; 16],
            isid_seed: u64::MAX,
            lowered_names: Vec::new(),
        };
        assert_eq!(state.identity(&configured, &[]).unwrap(), expected);
    }
}

#[test]
fn only_the_name_that_an_earlier_release_had_stays_in_lower_case() {
    let prefers_lower_case = |state: &StateDir, name: &str| {
        let configured = Initiator {
            name: Some(name.into()),
            ..Initiator::default()
        };
        let foretold = HostIdentity::peek(state.path(), &configured).unwrap();
        assert_eq!(state.identity(&configured, &[]).unwrap(), foretold);
        foretold.prefers_lower_case()
    };
    let (_parent, state) = open();
    assert!(!prefers_lower_case(&state, "iqn.a:Host"));
    assert!(!prefers_lower_case(&state, "iqn.a:Host"));

    let earlier = r#"{"version": 1, "data": {"initiator_name": "iqn.a:b",
        "srp_port_id": "07070707070707070707070707070707", "isid_seed": 1}}"#;
    fs::write(state.path().join("identity.json"), earlier).unwrap();
    assert!(prefers_lower_case(&state, "iqn.a:Host"));
    assert!(!prefers_lower_case(&state, "iqn.a:Other"));
    assert!(prefers_lower_case(&state, "iqn.a:Host"));

    fs::write(state.path().join("identity.json"), earlier).unwrap();
    assert!(!prefers_lower_case(&state, "iqn.a:host"));
    assert!(!prefers_lower_case(&state, "iqn.a:Host"));
}

#[test]
fn each_key_has_a_harmless_file_name_of_its_own() {
    assert_eq!(file_name("iqn.2026-01.a:b/1"), "iqn.2026-01.a:b%2F1");
    let long = "é".repeat(300);
    let keys = [
        "",
        ".",
        "..",
        "/",
        "%2F",
        "-a",
        "a\0",
        &long,
        &format!("{long}x"),
    ];
    let names: HashSet<_> = keys.map(file_name).into();
    assert_eq!(names.len(), keys.len());
    for name in names {
        assert!((1..=200).contains(&name.len()) && !name.starts_with(['.', '-']));
        assert!(!name.contains(['/', '\0']));
    }
}
