//! Objects that commands add, and files that the config includes.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{EXPORT, FILE, valid};
use crate::config::{Added, Config, Draft, Edit, Loader, Object};

const TARGET: &str = "[[target]]\nname = 'iqn.a:b'\nlisten = 'iscsi://127.0.0.1'\nallow = []\n";

fn object(name: Value, settings: Value) -> Object {
    serde_json::from_value(json!({"object": name, "settings": settings})).unwrap()
}

fn export(name: &str, settings: Value) -> Object {
    object(json!({"kind": "export", "name": name}), settings)
}

fn target(name: &str, settings: Value) -> Object {
    object(json!({"kind": "target", "name": name}), settings)
}

fn lun(target: &str, id: u16, settings: Value) -> Object {
    object(json!({"kind": "lun", "target": target, "id": id}), settings)
}

fn allow(target: &str, name: &str, settings: Value) -> Object {
    object(
        json!({"kind": "allow", "target": target, "name": name}),
        settings,
    )
}

fn load(text: &str, objects: &[Object]) -> Result<(Config, Added), String> {
    let records = Vec::from_iter(
        objects
            .iter()
            .map(|it| (PathBuf::from("/record"), it.clone())),
    );
    let loader = Loader {
        secrets_are_optional: false,
        objects: &|_| Ok(records.clone()),
    };
    loader
        .parse(text, Path::new(FILE))
        .map_err(|errors| errors.to_string())
}

/// Returns whether that changed anything.
fn put((config, added): &mut (Config, Added), object: Object) -> Result<bool, String> {
    let draft = Draft::put(object, (config, added), Path::new(FILE), |_| {
        "/record".into()
    })?;
    let edit = draft.validate()?;
    added.check(&edit)?;
    let differs = edit.differs;
    added.commit(edit, config);
    Ok(differs)
}

fn remove((config, added): &mut (Config, Added), object: &Object) -> Result<(), String> {
    let edit = Edit::remove(&object.name, config, added)?;
    added.commit(edit, config);
    Ok(())
}

#[test]
fn an_object_means_what_its_section_means() {
    let data = export(
        "data",
        json!({"paths": ["iscsi://host/iqn.a:b/1"], "hold": 5, "tos": null}),
    );
    let mut running = load("", &[]).unwrap();
    assert_eq!(put(&mut running, data), Ok(true));
    assert_eq!(running.0, valid(&format!("{EXPORT}hold = 5")));
    let again = export(
        "data",
        json!({"paths": "iscsi://host:3260/iqn.a:b/1", "hold": "5s"}),
    );
    assert_eq!(put(&mut running, again), Ok(false));
}

#[test]
fn edits_lead_where_a_load_leads() {
    let chap = |secret: &str| json!({"user": "u", "secret": secret});
    let srp = |lun, source| json!({"paths": [{"url": format!("srp://192.0.2.1/0200000000000001/{lun}"), "source": source}]});
    let mut objects = vec![
        export("a", srp(1, "192.0.2.8")),
        export("b", srp(2, "192.0.2.7")),
        export("c", json!({"paths": ["iscsi://host/iqn.a:B/2"]})),
        target(
            "iqn.a:C",
            json!({"listen": "iscsi://127.0.0.1", "chap": chap("first secret")}),
        ),
        lun("iqn.a:b", 1, json!({"size": "1MiB"})),
        lun("IQN.a:c", 1, json!({"path": "relative"})),
        allow("iqn.a:b", "*", json!({"luns": {"0": 1}})),
        allow("iqn.a:c", "iqn.a:Host", json!({})),
    ];
    let text = format!("{EXPORT}{TARGET}");
    let mut running = load(&text, &[]).unwrap();
    let check = |running: &(Config, Added), objects: &[Object]| {
        let (loaded, _) = load(&text, objects).unwrap();
        assert_eq!(
            (&running.0.exports, &running.0.targets),
            (&loaded.exports, &loaded.targets)
        );
    };
    for count in 1..=objects.len() {
        put(&mut running, objects[count - 1].clone()).unwrap();
        check(&running, &objects[..count]);
    }
    // The entry of `allow` takes the new secret too.
    objects[3].settings.0["chap"] = chap("second secret");
    put(&mut running, objects[3].clone()).unwrap();
    check(&running, &objects);
    while let Some(last) = objects.pop() {
        remove(&mut running, &last).unwrap();
        check(&running, &objects);
    }
}

#[test]
fn what_one_source_has_no_other_may_have() {
    let text =
        format!("{EXPORT}socket = '/s'\n{TARGET}[[target.lun]]\nid = 1\npath = '/a'\nserial = 'x'");
    let paths = json!(["iscsi://host/iqn.a:b/2"]);
    for (clash, words) in [
        (
            export("other", json!({"paths": ["iscsi://host/iqn.a:b/1"]})),
            "is already used",
        ),
        (
            export("other", json!({"paths": paths, "socket": "/s"})),
            "the socket /s is",
        ),
        (export("data", json!({"paths": paths})), "\"data\" is"),
        (lun("iqn.a:b", 1, json!({"path": "/b"})), "LUN 1 "),
        (
            lun("iqn.a:b", 2, json!({"path": "/a"})),
            "/a is already used",
        ),
        (
            lun("iqn.a:b", 2, json!({"path": "/b", "serial": "x"})),
            "the serial",
        ),
        (
            target("iqn.a:B", json!({"listen": "iscsi://127.0.0.1"})),
            "iqn.a:b",
        ),
        (
            target("iqn.a:c", json!({"listen": "iscsi://0.0.0.0"})),
            "and to all",
        ),
        (
            target("iqn.a:c", json!({"listen": "iscsi://127.0.0.1", "tos": 4})),
            "`tos`",
        ),
        (
            target("iqn.a:c", json!({"listen": "srp+tcp://127.0.0.1:3260"})),
            "another protocol",
        ),
    ] {
        let refusal = put(&mut load(&text, &[]).unwrap(), clash.clone()).unwrap_err();
        let error = load(&text, &[clash]).err().unwrap();
        assert!(
            refusal.contains(words) && error.contains(words),
            "{refusal}\n{error}"
        );
        assert!(
            error.starts_with(FILE) && error.contains("which a command added (/record)"),
            "{error}"
        );
    }
}

#[test]
fn a_removal_frees_what_the_object_had() {
    let [own, first] = [
        target("iqn.a:c", json!({"listen": "iscsi://h"})),
        lun("iqn.a:c", 1, json!({"path": "/a"})),
    ];
    let entry = allow("iqn.a:c", "*", json!({"luns": [1]}));
    let mut running = load(TARGET, &[own.clone(), first.clone(), entry]).unwrap();
    let second = lun("iqn.a:b", 1, json!({"path": "/a"}));
    assert!(
        put(&mut running, second.clone())
            .unwrap_err()
            .contains("LUN 1 of iqn.a:c")
    );
    assert!(
        remove(&mut running, &first)
            .unwrap_err()
            .contains("`luns` of *")
    );
    remove(&mut running, &own).unwrap();
    put(&mut running, second).unwrap();
    put(&mut running, own).unwrap();
    let again = running.0.target("iqn.a:c").unwrap();
    assert!(again.luns.is_empty() && again.allow.is_empty());
}

#[test]
fn parts_wait_for_a_target_that_has_left_the_config() {
    let parts = [
        lun("iqn.a:b", 1, json!({"size": 512})),
        allow("iqn.a:b", "*", json!({})),
    ];
    let mut running = load("", &parts).unwrap();
    assert!(
        running
            .0
            .warnings
            .iter()
            .all(|it| it.problem.contains("no such target"))
    );
    assert_eq!(running.0.warnings.len(), 2);
    put(
        &mut running,
        target("iqn.a:b", json!({"listen": "iscsi://127.0.0.1"})),
    )
    .unwrap();
    assert_eq!(running.0.targets, load(TARGET, &parts).unwrap().0.targets);
}

#[test]
fn chap_for_one_initiator_is_refused_beside_srp() {
    let mut running = load(&TARGET.replace("iscsi", "srp+tcp"), &[]).unwrap();
    let entry = allow(
        "iqn.a:b",
        "iqn.a:h",
        json!({"chap": {"user": "u", "secret": "long enough, this"}}),
    );
    assert!(put(&mut running, entry).unwrap_err().contains("way round"));
}

#[test]
fn included_files_add_sections_and_have_their_own_lines_and_folders() {
    let root = tempfile::Builder::new().prefix("[a]").tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(root.path().join(name), text).unwrap();
    let load = |include: &str| {
        write("iserd.toml", &format!("include = {include}\n{EXPORT}"));
        Config::load(&root.path().join("iserd.toml")).map_err(|errors| errors.to_string())
    };
    assert!(
        load("'conf.d/*.toml'").unwrap().warnings[0]
            .problem
            .contains("no folder")
    );
    fs::create_dir(root.path().join("conf.d")).unwrap();
    assert_eq!(load("'conf.d/*.toml'").unwrap().warnings, []);
    write(
        "conf.d/a.toml",
        &format!("{TARGET}[[target.lun]]\nid = 1\npath = 'disk'"),
    );
    write("conf.d/.#a.toml", "an editor's lock");
    write("conf.d/a.toml.dpkg-old", "left over");
    let config = load("['conf.d/*.toml', '*.toml', './conf.d/a.toml']").unwrap();
    assert_eq!((config.exports.len(), config.targets.len()), (1, 1));
    assert_eq!(
        config.targets[0].luns[0].path,
        Some(root.path().join("conf.d/disk"))
    );

    for (text, words) in [
        (
            &*format!("\n{EXPORT}"),
            "b.toml:3: the export name \"data\" is already used in ",
        ),
        ("[nbd]", "b.toml:1: an included file cannot have `nbd`"),
        (
            "include = 'a.toml'",
            "b.toml:1: an included file cannot have `include`",
        ),
        ("\n[[export]", "b.toml:2: this is not valid TOML"),
    ] {
        write("conf.d/b.toml", text);
        let error = load("'conf.d/*.toml'").unwrap_err();
        assert!(
            error.contains(words) && error.lines().count() == 1,
            "{error}"
        );
    }
    assert!(load("'conf.d'").unwrap_err().contains("conf.d/*.toml"));
    assert!(
        load("'missing.toml'")
            .unwrap_err()
            .contains("missing.toml: cannot read")
    );
    assert!(
        load("'conf.d/[.toml'")
            .unwrap_err()
            .contains("iserd.toml:1")
    );
}
