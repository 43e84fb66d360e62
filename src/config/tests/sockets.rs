//! An export's `socket`.

use super::{EXPORT, errors, valid};
use crate::config::{Account, Socket};

fn socket(value: &str) -> Socket {
    let config = valid(&format!("{EXPORT}socket = {value}"));
    config.exports[0].socket.clone().unwrap()
}

#[test]
fn a_plain_path_is_a_private_socket() {
    let expected = Socket {
        path: "/etc/iserd/a.sock".into(),
        owner: None,
        group: None,
        mode: 0o600,
    };
    for value in [
        "'a.sock'",
        "'unix:/etc//iserd/a.sock'",
        "{ path = './a.sock' }",
    ] {
        assert_eq!(socket(value), expected);
    }
}

#[test]
fn accounts_and_modes_are_taken_as_people_write_them() {
    let with = |keys: &str| socket(&format!("{{ path = '/a', {keys} }}"));
    for owner in ["107", "'107'", "'+107'"] {
        assert_eq!(
            with(&format!("owner = {owner}")).owner,
            Some(Account::Id(107))
        );
    }
    for name in ["libvirt-qemu", "nan", "1st", "user@example.com"] {
        let found = with(&format!("group = '{name}'"));
        assert_eq!(
            (found.group, found.mode),
            (Some(Account::Name(name.into())), 0o660)
        );
    }
    for mode in ["'0660'", "'660'", "'0o660'", "0o660", "660"] {
        assert_eq!(with(&format!("mode = {mode}")).mode, 0o660, "{mode}");
    }
}

#[test]
fn mistakes_are_named() {
    let long = format!("path = '/{}'", "a".repeat(107));
    for (keys, cause) in [
        ("owner = 'qemu'", "has no `path`"),
        (&long, "longer than Linux's limit"),
        (
            "path = '/a', owner = 'qemu:kvm'",
            "neither a name nor an ID",
        ),
        ("path = '/a', owner = -1", "neither a name nor an ID"),
        (
            "path = '/a', group = 4294967295",
            "neither a name nor an ID",
        ),
        ("path = '/a', mode = 440", "octal or decimal"),
        ("path = '/a', mode = '0440'", "the right to write"),
        ("path = '/a', mode = '4660'", "not a socket's mode"),
        ("path = '/a', mode = 'rw'", "not a socket's mode"),
    ] {
        let found = errors(&format!("{EXPORT}socket = {{ {keys} }}"));
        assert!(found.len() == 1 && found[0].contains(cause), "{found:?}");
    }
    let open = valid(&format!(
        "{EXPORT}socket = {{ path = '/a', mode = '0666' }}"
    ));
    assert!(open.warnings[0].to_string().contains("every user"));
}
