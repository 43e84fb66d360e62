//! What a wrong config is told.

use super::{EXPORT, FILE, TARGET, errors};

/// There is one error, on the last line, and it has these words.
#[track_caller]
fn assert_last_line_says(text: &str, words: &str) {
    let errors = errors(text);
    let place = format!("{FILE}:{}: ", text.lines().count());
    assert!(
        matches!(&errors[..], [error] if error.starts_with(&place) && error.contains(words)),
        "{text}\n{errors:#?}"
    );
}

#[test]
fn every_error_comes_at_once_with_file_line_and_remedy() {
    let text = "[[export]]\nname = 'a'\npaths = [\n 'iser://h/iqn.a:b/1',\n 'isre://h/iqn.a:b/1',\n]\n\
        hodl = '1s'\n[log]\nlevel = 'inof'\n[[export]]\nname = 'a'";
    let expected = [
        "5: `paths`: unknown transport \"isre\"; did you mean iser://?",
        "7: unknown key \"hodl\" in `export`; did you mean `hold`?",
        "9: `level`: \"inof\" is not one of its values; did you mean \"info\"?",
        "10: `export` has no `paths`; add paths = [\"iser://HOST/IQN/LUN\"]",
        "11: the export name \"a\" is already used in line 2; give each export its own",
    ]
    .map(|error| format!("{FILE}:{error}"));
    assert_eq!(errors(text), expected);
    assert_eq!(
        errors(&format!("\u{feff}{}", text.replace('\n', "\r\n"))),
        expected
    );
}

#[test]
fn mistakes_in_the_daemons_settings() {
    for (text, words) in [
        ("[[exports]]", "did you mean `export`?"),
        ("[nbd]\nstate_dir = '/x'", "above the first [section]"),
        ("[engine]\nthreads = 2", "did you mean `reactors`?"),
        ("[engine]\nreactors = 0", "from 1 to 64"),
        ("[engine]\nreactors = '2'", "without quotes"),
        ("[engine]\ncpus = [1, 1]", "CPU 1 is already used"),
        ("[initiator]\nname = 'host 1'", "holds a space"),
        ("[initiator]\nbuffer = '1M'", "at least \"36 MiB\""),
        ("[initiator]\nbuffer = 10G", "in straight \"quotes\""),
        (
            "[initiator]\nname = \u{201c}iqn.a:b\u{201d}",
            "in straight \"quotes\"",
        ),
        ("state_dir =\u{a0}'x'", "no-break space"),
        ("\u{200b}state_dir = 'x'", "invisible character"),
        ("# a\r[log]\r", "LF or CRLF"),
        ("[log]\n[log]", "keep one of the two"),
        ("state_dir = '~/x'", "not expanded"),
        (&format!("control = '/{}'", "x".repeat(107)), "107 bytes"),
        ("[nbd]\nlisten = 'nbd.sock'", "unix:PATH"),
        ("[nbd]\nlisten = '::1'", "brackets"),
        (
            "[nbd]\nlisten = '127.0.0.1:1'\n[metrics]\nlisten = '127.0.0.1:1'",
            "in line 2",
        ),
        ("[[discover]]\nportal = 'srp://h'", "SRP has no discovery"),
        (
            "[[discover]]\nportal = 'iser://h/iqn.a:b'",
            "write \"iser://h:3260\"",
        ),
    ] {
        assert_last_line_says(text, words);
    }
}

#[test]
fn mistakes_in_an_export() {
    for (path, words) in [
        ("h/iqn.a:b/1", "names no transport"),
        ("iser://h/iqn.a:b", "both a target and a LUN"),
        ("iser://h/iqn.a:b/16384", "0 to 16383"),
        ("iser://h/iqn.a:b/16684", "is LUN 300"),
        ("iser://h:0/iqn.a:b/1", "1 to 65535"),
        ("iser://10.1/iqn.a:b/1", "not a host"),
        ("iser://h/iqn a/1", "holds a space"),
        ("srp://h/iqn.a:b/1", "16 hex digits"),
    ] {
        assert_last_line_says(&format!("[[export]]\nname = 'a'\npaths = '{path}'"), words);
    }
    for (key, words) in [
        ("hold = 'long'", "not a duration"),
        ("hold = -1", "not a duration"),
        ("read_only = 'yes'", "true or false"),
        ("queues = 0", "1 to 32"),
        ("durability = 'replay'\nqueues = 2", "one queue only"),
        ("frontend = 'loop'", "\"nbd\", \"ublk\""),
        ("durability = 'safe'", "\"target\", \"fua\", \"replay\""),
        ("\"a\\nb\" = 1", r#"unknown key "a\nb""#),
        ("chap = { user = 'u' }", "no secret"),
        ("chap = { user = 'u', secret = '' }", "empty"),
        (
            "chap = { user = 'u', secret = 's', algorithms = [] }",
            "SHA256",
        ),
        (
            "chap = { user = 'u', secret = 's', algorithms = ['md4'] }",
            "not a CHAP algorithm",
        ),
        (
            "chap = { user = 'u', secret = 's', secret_file = 'f' }",
            "keep one",
        ),
        (
            "chap = { user = 'u', secret = 's', target_user = 't', target_secret = 's' }",
            "both directions",
        ),
        (
            "[[export]]\nname = 'b'\npaths = 'ISCSI://HOST:3260/iqn.a:b/1'",
            "already used in line 3",
        ),
    ] {
        assert_last_line_says(&format!("{EXPORT}{key}"), words);
    }
    assert!(errors(&EXPORT.replace("[[export]]", "[export]"))[0].contains("double brackets"));
}

#[test]
fn mistakes_in_a_target() {
    for (rest, words) in [
        ("lun = [{ id = 1 }]", "neither `path` nor `size`"),
        ("lun = [{ id = 1, size = 1000 }]", "write 1024"),
        (
            "lun = [{ id = 1, size = '1M', block_size = 520 }]",
            "512 or 4096",
        ),
        (
            "lun = [{ id = 1, size = '1M', serial = 'a b' }]",
            "without spaces",
        ),
        (
            "lun = [{ id = 1, size = '1M', serial = 'a' }]",
            "cannot keep a serial number",
        ),
        (
            "lun = [{ id = 1, path = 'a' }, { id = 1, path = 'b' }]",
            "LUN 1 is already used",
        ),
        (
            "lun = [{ id = 1, path = 'a' }, { id = 2, path = './a' }]",
            "/etc/iserd/a is already used",
        ),
        ("[[lun]]", "[[target.lun]]"),
    ] {
        assert_last_line_says(&format!("{TARGET}{rest}"), words);
    }
    for (rest, words) in [
        ("listen = 'iser://h'\nallow = 'iqn.a:*'", "whole name"),
        (
            "listen = 'iser://h'\nallow = { name = '*', luns = 3 }",
            "does not have",
        ),
        (
            "listen = 'iser://h'\nallow = '192.0.2.0/24'",
            "a network address",
        ),
        (
            "listen = 'iser://h'\nallow = '2001:db8::1'",
            "a network address",
        ),
        ("listen = 'iser://h'\nallow = 'ALL'", "a keyword"),
        ("listen = 'iser://h'\nallow = 'host1,host2'", "a list"),
        (
            "listen = 'iser://h'\nallow = '0x0002c90300a1b2c4'",
            "an SRP GUID",
        ),
        (
            "listen = 'iser://h'\nallow = '*'\nadvertise = '0.0.0.0'",
            "means nothing to another host",
        ),
        (
            "listen = 'iser://h'\nallow = '*'\nadvertise = 'iscsi://h'",
            "does not listen on iscsi://",
        ),
        (
            "listen = 'srp://h'\nallow = '*'\nadvertise = 'srp://h'",
            "SRP has no discovery",
        ),
        (
            "listen = 'iser://h'\nallow = '*'\nadvertise = ['h', 'H:3260']",
            "list it once",
        ),
        ("allow = '*'\nlisten = []", "is empty"),
        (
            "allow = '*'\nlisten = ['iscsi://h:1', 'srp+tcp://h:1']",
            "another protocol",
        ),
        (
            "allow = '*'\nlisten = ['iscsi://0.0.0.0', 'iscsi://192.0.2.1']",
            "one address and to all",
        ),
        (
            "allow = '*'\nchap = { user = 'u', secret = 's' }\nlisten = 'srp://h'",
            "srp_without_chap",
        ),
    ] {
        assert_last_line_says(&format!("[[target]]\nname = 'iqn.a:b'\n{rest}"), words);
    }
    assert!(errors(&TARGET.replace("allow = '*'", ""))[0].contains("has no `allow`"));
}

#[test]
fn mistakes_in_an_entry_of_allow() {
    let target = TARGET.replace(
        "allow = '*'",
        "lun = [{ id = 1, size = '1M' }, { id = 2, size = '1M' }]",
    );
    for (keys, words) in [
        ("from = []", "remove `from`"),
        ("from = 'host1'", "no host name"),
        ("from = ['192.0.2.0/33']", "from 0 to 32"),
        ("luns = { 0 = 3 }", "LUN 3, which this target does not have"),
        ("luns = { boot = 1 }", "is not a LUN number"),
        ("luns = { 16384 = 1 }", "from 0 to 16383"),
        ("luns = { 0 = '1' }", "without quotes"),
        ("luns = { 0 = 1, 5 = 1 }", "LUN 1 is already used"),
        ("luns = { 0 = 1, 00 = 2 }", "the number 0 is already used"),
    ] {
        assert_last_line_says(
            &format!("{target}allow = [{{ name = '*', {keys} }}]"),
            words,
        );
    }
}

#[test]
fn mistakes_in_an_old_secret() {
    let current = "user = 'u', secret = 'new', target_user = 't', target_secret = 'ours'";
    for (keys, words) in [
        ("user = 'former'", "no secret for `user`"),
        ("secret = 'ours'", "both directions"),
        ("secret = 'old', target_secret = 'new'", "both directions"),
        ("secret = 'old', target_secret = 'old'", "both directions"),
        ("secret = 'new', target_secret = 'former'", "cannot tell"),
        ("secret = 'old', until = '24h'", "a duration would"),
        ("secret = 'old', until = 12:00:00", "not a date"),
    ] {
        assert_last_line_says(
            &format!("{TARGET}chap = {{ {current}, old = {{ {keys} }} }}"),
            words,
        );
    }
    let on_export = format!("{EXPORT}chap = {{ {current}, old = {{ secret = 'old' }} }}");
    assert_last_line_says(&on_export, "unknown key");
}

#[test]
fn mistakes_in_a_luns_identity() {
    let second = |first: &str| {
        format!(
            "{TARGET}[[target.lun]]\nid = 1\npath = '/a'\n{first}\n[[target.lun]]\nid = 2\npath = '/b'\n"
        )
    };
    let lio = "wwid = '36001405a1b2c3d4e5f60718293a4b5c6'";
    // The first 60 bits of SHA-256("abc").
    let of_abc = "wwid = 'naa.3a7816bf8f01cfea'";
    for (first, key, words) in [
        (
            lio,
            "wwid = 'a1b2c3d4-e5f6-0718-293a-4b5c6d7e8f90'",
            "WWID 36001405a1b2",
        ),
        ("serial = 'abc'", of_abc, "is already used in line 8"),
        (of_abc, "serial = 'abc'", "is already used in line 8"),
        ("", "wwid = 'mpatha'", "multipath -ll"),
        ("", "vendor = 'more than 8'", "1 to 8 ASCII"),
        ("", "product = ''", "1 to 16 ASCII"),
    ] {
        assert_last_line_says(&format!("{}{key}", second(first)), words);
    }
    let in_memory = format!("{TARGET}[[target.lun]]\nid = 1\nsize = '1M'\n{lio}");
    assert_last_line_says(&in_memory, "cannot keep a WWID");
}

#[test]
fn a_value_of_any_wrong_type_is_named_by_its_type() {
    for (value, found) in [
        ("1", "a number"),
        ("0x0002c90300a1b2c30002c90300a1b2c3", "a number"),
        (&"9".repeat(50), "a number"),
        ("-1e999", "a number"),
        ("-inf", "a fraction"),
        ("nan", "a fraction"),
        ("true", "true or false"),
        ("1979-05-27", "a date or time"),
        ("['u', 's']", "a list"),
    ] {
        for (key, expected) in [("identity", "text"), ("chap", "a table")] {
            let words = format!("`{key}` takes {expected}, not {found}");
            assert_last_line_says(&format!("{EXPORT}{key} = {value}"), &words);
        }
    }
    assert_last_line_says(&format!("{EXPORT}crc = {{ a = 1 }}"), "not a table");
    assert_last_line_says("[initiator]\nbuffer = 64000000.0", "not a whole number");
}

#[test]
fn no_error_repeats_a_secret() {
    for line in [
        "chap = 'hunter2'",
        "chap = { user = 'u', secret = hunter2 }",
        "chap = { user = 'u', secret = 'hunter2 }",
        "chap = { user = 'u', secret = ['hunter2'] }",
        "chap = { user = 'u', password = 'hunter2' }",
        "chap = { user = 'u', secret_file = 'hunter2' }",
        "[[discover]]\nportal = 'iscsi://u%hunter2@h'",
        "[[discover]]\nportal = 'iscsi://u%hunter2'",
        "[[discover]]\nportal = 'iscsi://u:hunter2'",
        "[[discover]]\nportal = 'iscsi://h?password=hunter2'",
    ] {
        let said = errors(&format!("{EXPORT}{line}")).concat();
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[test]
fn no_key_path_holds_a_secret() {
    let text = format!("{EXPORT}'iscsi://u%hunter2@h/iqn.a:b/1' = 1");
    let failure = crate::config::Config::parse(&text, super::FILE.as_ref()).unwrap_err();
    let error = &failure.errors[0];
    assert_eq!(error.line, Some(4));
    assert_eq!(error.key.to_string(), "export[0].iscsi:***");
    assert!(!error.to_string().contains("hunter2"));
}

#[test]
fn a_hopeless_file_gets_a_bounded_answer() {
    let keys: String = (0..3000).map(|number| format!("k{number} = 1\n")).collect();
    let flood = errors(&keys);
    assert_eq!(flood.len(), 1001);
    assert!(flood[1000].contains("more than these 1000"));
    assert!(errors(&format!("a = {}", "[".repeat(100_000)))[0].contains("not valid TOML"));
}
