//! What release `cdd9613` accepts must load in every later one, with the same meaning.

use std::fs;
use std::path::Path;
use std::time::Duration;

use crate::config::{
    Balance, Config, Durability, Hold, InitiatorId, Keys, LogFormat, Secret, format_hex_id,
};

/// Every key of that release, in the less usual spellings that it takes.
const EVERY_KEY: &str = r#"
# café, and a replacement character that was typed: �
"state_dir" = './state/'
control = "unix:/run/x/control.sock"
engine = { reactors = +2, poll = 0.001, cpus = 0b11 }
log.level = " DEBUG "
log.format = '''Json'''
initiator = { name = "iqn.a:host", srp_port_id = "0X0000000000000001:0000000000000002", buffer = 0x400_0000 }
nbd = { listen = ["/run/x/a", " unix:/run/x/b ", "localhost"], max_clients = 0o10 }
metrics.listen = "[::1]"
discover = [{ portal = "ISER://Host/", discovery_chap = { user = "d", secret_file = "secret" }, hold = 1e1 }]

[[export]]
name = "caf\u00e9 1"
paths = " iscsi://h/iqn.a:b%2Fc/1/ "
identity = " naa.1 "
attach = true
chap.user = " u "
chap.secret = """
 a secret\twith spaces """
chap.target_user = "t"
chap.target_secret_file = "./secret"
crc = false
header_digest = true
data_digest = true
path_timeout = 1.5
command_timeout = "1M 30S"
keys = "Arena"
hold = " FOREVER "
read_only = true
durability = "Replay"
replay_buffer = "0.5 gi"
balance = "queue_depth"
quarantine = 0

[[target]]
name = "IQN.A:Store"
listen = "srp+tcp://h"
crc = false
srp_guid = "00:02:c9:03:00:a1:b2:c4"
srp_without_chap = true
discovery_chap = { user = "d", secret_file = "secret" }

[target.allow]
name = "IQN.A:Host"
luns = 7
read_only = true
chap = { user = "u", secret_file = "secret" }

[[target.lun]]
id = 7
path = "/srv//disk"
size = 1_048_576
block_size = "4K"
serial = " S1 "
read_only = true
direct = true
write_cache = false
"#;

/// A secret is bytes. These would be UTF-16 if they were decoded.
const SECRET: &[u8] = b"\xff\xfes\0e\0c\0r\0e\0t\0";

fn load(folder: &Path, bytes: impl AsRef<[u8]>) -> Config {
    fs::write(folder.join("secret"), SECRET).unwrap();
    fs::write(folder.join("iserd.toml"), bytes).unwrap();
    Config::load(&folder.join("iserd.toml")).unwrap()
}

#[test]
fn every_key_keeps_its_meaning() {
    let folder = tempfile::tempdir().unwrap();
    let config = load(folder.path(), EVERY_KEY);
    assert_eq!(config.state_dir, folder.path().join("state"));
    assert_eq!(config.control, Path::new("/run/x/control.sock"));
    assert_eq!((config.engine.reactors, config.engine.cpus), (2, vec![3]));
    assert_eq!(config.engine.poll, Duration::from_millis(1));
    assert_eq!(config.log.level, tracing::Level::DEBUG);
    assert_eq!(config.log.format, LogFormat::Json);
    assert_eq!(config.initiator.name.unwrap(), "iqn.a:host");
    let port_id = config.initiator.srp_port_id.map(u128::from_be_bytes);
    assert_eq!(port_id, Some(1 << 64 | 2));
    assert_eq!(config.initiator.buffer, 64 << 20);
    assert_eq!(
        Vec::from_iter(config.nbd.listen.iter().map(ToString::to_string)),
        ["unix:/run/x/a", "unix:/run/x/b", "localhost:10809"]
    );
    assert_eq!(config.nbd.max_clients, 8);
    assert_eq!(config.metrics.listen.unwrap().to_string(), "[::1]:9326");

    let discover = &config.discovers[0];
    assert_eq!(discover.portal.to_string(), "iser://host:3260");
    assert_eq!(discover.options.hold, Hold::For(Duration::from_secs(10)));
    let chap = discover.discovery_chap.as_ref().unwrap();
    assert_eq!(chap.initiator.secret, Secret::new(SECRET));

    let export = &config.exports[0];
    assert_eq!((&*export.name, export.attach), ("café 1", true));
    assert_eq!(export.paths[0].target.as_str(), "iqn.a:b/c");
    assert_eq!(export.identity.as_deref(), Some("naa.1"));
    let (options, session) = (&export.options, &export.options.session);
    let chap = session.chap.as_ref().unwrap();
    assert_eq!(chap.initiator.user, " u ");
    assert_eq!(chap.initiator.secret.expose(), b" a secret\twith spaces ");
    assert_eq!(chap.target.as_ref().unwrap().secret.expose(), SECRET);
    assert!(!session.crc && session.header_digest && session.data_digest && options.read_only);
    assert_eq!(session.path_timeout, Duration::from_millis(1500));
    assert_eq!(session.command_timeout, Duration::from_secs(90));
    assert_eq!((session.keys, options.hold), (Keys::Arena, Hold::Forever));
    assert_eq!(options.durability, Durability::Replay);
    assert_eq!(options.replay_buffer, 512 << 20);
    assert_eq!(options.balance, Balance::QueueDepth);
    assert_eq!(options.quarantine, Duration::ZERO);

    let target = &config.targets[0];
    assert_eq!(target.name, "iqn.a:store");
    assert_eq!(target.listen[0].to_string(), "srp+tcp://h:5555");
    assert_eq!(format_hex_id(&target.srp_guid), "0x0002c90300a1b2c4");
    assert!(!target.crc && target.srp_without_chap && target.discovery_chap.is_some());
    let (allow, lun) = (&target.allow[0], &target.luns[0]);
    assert_eq!(allow.initiator, InitiatorId::Name("iqn.a:host".into()));
    assert_eq!(allow.luns, Some([(7, 7)].into()));
    assert!(allow.read_only && allow.chap.is_some());
    assert_eq!((lun.id, lun.size, lun.block_size), (7, Some(1 << 20), 4096));
    assert_eq!(lun.path.as_deref(), Some(Path::new("/srv/disk")));
    assert_eq!(lun.serial.as_deref(), Some("S1"));
    assert!(lun.read_only && lun.direct && !lun.write_cache);
}

/// That release takes UTF-8 of up to 8 MiB, after any number of byte order marks.
#[test]
fn every_form_of_the_file_loads() {
    let folder = tempfile::tempdir().unwrap();
    let load = |text: &str| load(folder.path(), text);
    let plain = load(EVERY_KEY);
    for marks in 0..5 {
        let text = "\u{feff}".repeat(marks) + EVERY_KEY;
        assert_eq!(load(&text), plain);
        assert_eq!(load(text.trim_end()), plain);
        assert_eq!(load(&text.replace('\n', "\r\n")), plain);
    }
    let comment = "#".repeat((8 << 20) - EVERY_KEY.len());
    assert_eq!(load(&format!("{EVERY_KEY}{comment}")), plain);
    assert_eq!(load("\u{feff}"), load(""));
}
