//! Configs and secrets as they lie on disk.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::EXPORT;
use crate::config::{Config, Secret, read_secret_file};

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("iserd.toml");
    let load = |text: &str| {
        fs::write(&path, text).unwrap();
        Config::load(&path).unwrap()
    };
    let windows = format!("\u{feff}{}", EXPORT.replace('\n', "\r\n"));
    let plain = load(EXPORT);
    assert_eq!(load(&windows), plain);
    for bytes_of in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(bytes_of));
        fs::write(&path, utf16).unwrap();
        assert_eq!(Config::load(&path).unwrap(), plain);
    }
}

#[test]
fn a_file_that_is_no_config_is_named_as_such() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("iserd.toml");
    let error = || Config::load(&path).unwrap_err().to_string();
    assert!(error().contains("iserd.toml: cannot read the config: No such file"));
    for (bytes, words) in [
        (&b"[\0l\0o\0g\0]\0"[..], "the config is UTF-16"),
        (b"\xff\xfe\n\0\0\xd8", ":2: this line is not UTF-16LE"),
        (b"\n# caf\xe9", ":2: this line is not UTF-8"),
        (&vec![b'\n'; (8 << 20) + 1], "larger than 8 MiB"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert!(error().contains(words), "{}", error());
    }
}

#[test]
fn the_control_socket_is_found_in_a_broken_config() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("iserd.toml");
    let values = "oops 1.0inf 1e1inf -1.inf Inf 1.e 0x 1__0 0b2 1979-13-45 25:61 {a= [1, 'a";
    for value in values.split(' ') {
        let text = format!("control = 'c.sock'\n[[export]]\nname = {value}");
        fs::write(&path, text).unwrap();
        let found = Config::load_control_socket(&path);
        assert_eq!(found, Ok(folder.path().join("c.sock")), "{value}");
    }
    fs::write(&path, "control = c.sock").unwrap();
    assert!(Config::load_control_socket(&path).is_err());
}

#[test]
fn a_secret_file_loses_only_what_editors_add() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("secret");
    for (stored, secret) in [
        (&b" a\xff\0b "[..], &b" a\xff\0b "[..]),
        (b"a\n", b"a"),
        (b"a\n\n", b"a\n"),
        (b"\xef\xbb\xbfa\r\n", b"a"),
    ] {
        fs::write(&path, stored).unwrap();
        assert_eq!(read_secret_file(&path).unwrap(), Secret::new(secret));
    }
    fs::write(&path, [b'a'; 4096]).unwrap();
    assert!(read_secret_file(&path).is_err() && read_secret_file(folder.path()).is_err());
}

#[test]
fn a_start_goes_on_without_a_secret_file_but_not_with_a_bad_config() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("iserd.toml");
    let load = |chap: &str| {
        fs::write(&path, format!("{EXPORT}chap = {{ user = 'u', {chap} }}")).unwrap();
        assert!(Config::load(&path).is_err());
        let loader = crate::config::Loader {
            secrets_are_optional: true,
            ..Default::default()
        };
        loader.load(&path).map(|(config, _)| config)
    };
    let config =
        load("secret_file = 'hunter2', target_user = 't', target_secret_file = 'b'").unwrap();
    let chap = config.exports[0].options.session.chap.clone().unwrap();
    let cause = chap.why_unusable().unwrap();
    assert!(
        cause.contains("No such file") && !cause.contains("hunter2"),
        "{cause}"
    );
    assert_eq!(config.warnings.len(), 2);
    assert!(load("secret = ''").is_err() && load("secret_file = 'a', typo = 1").is_err());
}

#[test]
fn a_path_may_have_the_marks_of_an_address() {
    let folder = tempfile::tempdir().unwrap();
    let load = |text: String| Config::parse(&text, &folder.path().join("iserd.toml"));
    for path in [
        "vm:1@snap",
        "100%@a",
        "/srv/what?x=1",
        "/srv/nopassword=1/a",
    ] {
        let config = load(format!("state_dir = '{path}'")).unwrap();
        assert_eq!(config.state_dir, folder.path().join(path));
    }
    assert!(load("[nbd]\nlisten = 'unix:///run/iserd@a/nbd.sock'".into()).is_ok());
    assert!(load("state_dir = 'user%secret@host/iqn.a:b/1'".into()).is_err());
}

#[test]
fn a_secret_that_all_can_read_draws_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let secret = folder.path().join("secret");
    fs::write(&secret, "long enough to pass").unwrap();
    let text = format!("{EXPORT}chap = {{ user = 'u', secret_file = 'secret' }}");
    for (mode, warnings) in [(0o640, 0), (0o644, 1)] {
        fs::set_permissions(&secret, Permissions::from_mode(mode)).unwrap();
        let config = Config::parse(&text, &folder.path().join("iserd.toml")).unwrap();
        assert_eq!(config.warnings.len(), warnings);
    }
}
