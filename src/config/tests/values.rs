//! What valid configs mean.

use std::path::Path;
use std::time::Duration;

use super::{EXPORT, TARGET, valid};
use crate::config::{
    Balance, Durability, ExportOptions, Hold, InitiatorId, LunAddress, Secret, format_hex_id,
    parse_duration, parse_size,
};

fn initiator(name: &str) -> InitiatorId {
    InitiatorId::Name(name.into())
}

#[test]
fn an_empty_config_opens_no_port() {
    let config = valid("state_dir = 'state'");
    assert_eq!(config.control, Path::new("/etc/iserd/state/control.sock"));
    let listeners: Vec<_> = config.nbd.listen.iter().map(ToString::to_string).collect();
    assert_eq!(listeners, ["unix:/etc/iserd/state/nbd.sock"]);
    assert!(config.metrics.listen.is_none() && config.warnings.is_empty());
    assert_eq!(valid("").exports, []);
}

#[test]
fn export_options_are_read() {
    assert_eq!(valid(EXPORT).exports[0].options, ExportOptions::default());
    let options = |keys| valid(&format!("{EXPORT}{keys}")).exports.remove(0).options;
    assert_eq!(options("hold = 'Forever'").hold, Hold::Forever);
    assert_eq!(options("hold = 0").hold, Hold::For(Duration::ZERO));
    assert_eq!(
        options("balance = 'queue_depth'").balance,
        Balance::QueueDepth
    );
    assert_eq!(options("durability = 'FUA'").durability, Durability::Fua);
    let session = options("crc = false\ndata_digest = true\npath_timeout = 1.5").session;
    assert!(!session.crc && session.data_digest && !session.header_digest);
    assert_eq!(session.path_timeout, Duration::from_millis(1500));
}

#[test]
fn a_size_has_many_spellings() {
    for size in [
        "'10G'",
        "'10 GiB'",
        "'10gi'",
        "10737418240",
        "10_737_418_240",
        "'10240M'",
        "0x280000000",
    ] {
        let config = valid(&format!("{TARGET}[[target.lun]]\nid = 0\nsize = {size}"));
        assert_eq!(config.targets[0].luns[0].size, Some(10 << 30), "{size}");
    }
    assert_eq!(parse_size("10GB"), Ok(10_000_000_000));
    assert_eq!(parse_size(" 1.5 TiB "), Ok(3 << 39));
    for bad in [
        "", "G", "-1", "1,024", "1.024", "1.2.3G", "10 GiBs", "16EiB", "1e3", "1é",
    ] {
        assert!(parse_size(bad).is_err(), "{bad}");
    }
}

#[test]
fn a_duration_has_many_spellings() {
    for text in ["120", "120s", "2m", "2M", "2 min", "1m 60s", "120000ms"] {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(120)), "{text}");
    }
    for bad in ["", "-1", "nan", "inf", "soon"] {
        assert!(parse_duration(bad).is_err(), "{bad}");
    }
}

#[test]
fn addresses_are_normalised_and_print_as_they_parse() {
    for (text, normal) in [
        ("ISER://Host/iqn.a:b/1/", "iser://host:3260/iqn.a:b/1"),
        (
            "iser+tcp://[2001:DB8:0::1]:1/iqn.a:b/16383",
            "iser+tcp://[2001:db8::1]:1/iqn.a:b/16383",
        ),
        (
            "iscsi://[fe80::1%eth0]/iqn.a%3ab%2fc/0",
            "iscsi://[fe80::1%eth0]:3260/iqn.a:b%2Fc/0",
        ),
        (
            "srp://h/0x0002:C903:00a1:b2c4/1",
            "srp://h:5555/0002c90300a1b2c4/1",
        ),
    ] {
        let address: LunAddress = text.parse().unwrap();
        assert_eq!(address.to_string(), normal);
        assert_eq!(normal.parse(), Ok(address));
    }
}

#[test]
fn names_keep_their_spelling_and_our_target_admits_any() {
    let config = valid(
        "[initiator]\nname = 'IQN.A:Host'\n\
         [[export]]\nname = 'x'\npaths = 'iser://h/IQN.A:Store/1'\n\
         [[target]]\nname = 'IQN.A:Store'\nlisten = 'iser://h'\nallow = 'IQN.A:Host'",
    );
    assert_eq!(config.initiator.name.unwrap(), "IQN.A:Host");
    let remote = &config.exports[0].paths[0].target;
    assert_eq!(
        (&*remote.lower_case(), remote.as_str()),
        ("iqn.a:store", "IQN.A:Store")
    );
    assert_eq!(config.targets[0].name, "iqn.a:store");
    assert_eq!(config.targets[0].spelling, "IQN.A:Store");
    assert!(config.targets[0].admit(&initiator("iqn.a:host")).is_some());
    assert!(config.targets[0].admit(&initiator("iqn.a:other")).is_none());
}

#[test]
fn an_initiators_own_entry_comes_before_the_wildcard() {
    let config = valid(
        "[[target]]\nname = 'iqn.a:b'\nlisten = 'iser://h'\n\
         chap = { user = 'all', secret = ' exact bytes ' }\n\
         allow = [{ name = '*', luns = [2], read_only = true },\n\
                  { name = 'iqn.a:own', chap = { user = 'own', secret = 'another secret' } }]\n\
         lun = [{ id = 1, size = '1M' }, { id = 2, size = '1M' }]",
    );
    let terms = |name| {
        let allow = config.targets[0].admit(&initiator(name)).unwrap();
        let secret = allow.chap.clone().unwrap().current.initiator.secret;
        let sees = |lun| allow.lun_at(lun) == Some(lun);
        (sees(1), sees(2), allow.read_only, secret)
    };
    assert_eq!(
        terms("iqn.a:own"),
        (true, true, false, Secret::new("another secret"))
    );
    assert_eq!(
        terms("iqn.a:any"),
        (false, true, true, Secret::new(" exact bytes "))
    );
    assert!(!format!("{config:?}").contains("exact"));
}

/// Initiators have it in their configs.
#[test]
fn the_default_srp_guid_never_changes() {
    assert_eq!(
        format_hex_id(&valid(TARGET).targets[0].srp_guid),
        "0xd26953c21656e620"
    );
}

#[test]
fn questionable_settings_draw_a_warning() {
    for (text, words) in [
        ("[nbd]\nlisten = '0.0.0.0'".into(), "no authentication"),
        (TARGET.into(), "no LUN"),
        (
            format!("{EXPORT}[[export]]\nname = 'b'\npaths = 'iscsi://host/IQN.A:B/1'"),
            "nothing but case",
        ),
        (
            "[[target]]\nname = 'iqn.a:b'\nlisten = 'iser://[fe80::1]'\nallow = '*'\nlun = [{ id = 1, size = '1M' }]".into(),
            "needs a zone",
        ),
        (
            format!("{EXPORT}chap = {{ user = 'u', secret = 'short' }}"),
            "short enough to guess",
        ),
        (
            EXPORT.replace("iscsi", "iser") + "data_digest = true",
            "iscsi:// only",
        ),
    ] {
        let warnings = valid(&text).warnings;
        assert_eq!(warnings.len(), 1, "{warnings:?}");
        assert!(warnings[0].problem.contains(words), "{warnings:?}");
    }
}
