//! The records of the objects that commands have added, one for each.
//!
//! Writing or removing a record is the moment at which a command takes effect. A target's LUNs and entries of
//! `allow` have records of their own. To remove them all at one moment, the target's record first lists them
//! as removed, and goes last.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Record, Result, StateDir, StateError};
use crate::config::{Added, Config, ConfigError, Diagnostic, KeyPath, Loader, Object, ObjectName};

const OBJECTS: Record = Record {
    folder: "objects",
    version: 1,
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Added(Object),
    /// The names are normalized, and the target's own is the last.
    Removed(Vec<ObjectName>),
}

/// Of a normalized name. Records are found by it, so this rule can never change.
fn key(name: &ObjectName) -> String {
    match name {
        ObjectName::Export { name } => format!("export:{name}"),
        ObjectName::Target { name } => format!("target:{name}"),
        ObjectName::Lun { target, id } => format!("lun:{id}:{target}"),
        ObjectName::Allow { target, name } => format!("allow:{name} {target}"),
    }
}

/// Each object with its file. It takes no lock, so a command may read beside the daemon.
fn read(root: &Path) -> Result<Vec<(PathBuf, Object)>> {
    let (mut objects, mut removed) = (Vec::new(), BTreeSet::new());
    for (file, entry) in OBJECTS.read_all(root).map_err(without_values)? {
        match entry {
            Entry::Added(object) => objects.push((file, object)),
            Entry::Removed(names) => {
                removed.extend(names.iter().map(|it| OBJECTS.path(root, &key(it))))
            }
        }
    }
    objects.retain(|(file, _)| !removed.contains(file));
    Ok(objects)
}

/// serde quotes a value that has the wrong type, and that may be a secret.
fn without_values(error: StateError) -> StateError {
    match error {
        StateError::Damaged { path, cause } if cause.is_data() => StateError::Damaged {
            path,
            cause: serde::de::Error::custom(format_args!(
                "line {} is not as iserd wrote it",
                cause.line()
            )),
        },
        other => other,
    }
}

/// Who loads a config, which decides what it can do without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConfigReader {
    /// It goes on without secret files.
    Start,
    Reload,
    /// It goes on without the objects, if its user may not read them.
    Check,
}

/// Loads a config with the objects in its state folder.
pub fn load_config(
    path: &Path,
    reader: ConfigReader,
) -> std::result::Result<(Config, Added), ConfigError> {
    let is_forbidden = Cell::new(false);
    let objects = &|root: &Path| match read(root) {
        Err(StateError::Io { cause, .. })
            if reader == ConfigReader::Check && cause.kind() == ErrorKind::PermissionDenied =>
        {
            is_forbidden.set(true);
            Ok(Vec::new())
        }
        // The daemon's start says what is wrong with such a folder.
        Err(StateError::Io { cause, .. }) if cause.kind() == ErrorKind::NotADirectory => {
            Ok(Vec::new())
        }
        objects => objects.map_err(|error| {
            let text = error.to_string();
            let (problem, remedy) = text.rsplit_once("; ").unwrap_or((&text, ""));
            diagnostic(path, problem, remedy)
        }),
    };
    let loader = Loader {
        secrets_are_optional: reader == ConfigReader::Start,
        objects,
    };
    let (mut config, added) = loader.load(path)?;
    if is_forbidden.get() {
        let problem =
            "this user may not read the state folder, so what commands have added is left out";
        config
            .warnings
            .push(diagnostic(path, problem, "run this as the daemon's user"));
    }
    Ok((config, added))
}

fn diagnostic(file: &Path, problem: &str, remedy: &str) -> Diagnostic {
    Diagnostic {
        file: file.to_owned(),
        line: None,
        key: KeyPath::default(),
        problem: problem.into(),
        remedy: remedy.into(),
    }
}

/// Each name is normalized.
impl StateDir {
    pub fn object_file(&self, name: &ObjectName) -> PathBuf {
        self.file(OBJECTS, &key(name))
    }

    pub fn objects(&self) -> Result<Vec<Object>> {
        let mut objects = Vec::from_iter(read(&self.path)?.into_iter().map(|(_, object)| object));
        objects.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(objects)
    }

    /// After a failure the record is as `earlier`, as far as the disk allows.
    pub fn write_object(
        &self,
        name: &ObjectName,
        object: Object,
        earlier: Option<Object>,
    ) -> Result<()> {
        if let Some(target) = name.target() {
            self.finish_removal(target)?;
        }
        let write = |object| self.write(OBJECTS, &key(name), &Entry::Added(object));
        // The write may have failed at its last step, with the new record in place.
        write(object).inspect_err(|_| match earlier {
            Some(earlier) => drop(write(earlier)),
            None => drop(self.remove(OBJECTS, &key(name))),
        })
    }

    /// `parts` are a target's. After a failure the record is as `earlier`, as far as the disk allows.
    pub fn remove_object(
        &self,
        name: &ObjectName,
        earlier: Object,
        mut parts: Vec<ObjectName>,
    ) -> Result<()> {
        let removed = if parts.is_empty() {
            self.remove(OBJECTS, &key(name))
        } else {
            parts.push(name.clone());
            self.write_urgently(OBJECTS, &key(name), &Entry::Removed(parts))
        };
        removed.inspect_err(|_| drop(self.write(OBJECTS, &key(name), &Entry::Added(earlier))))?;
        if let ObjectName::Target { name } = name {
            // What is left counts as removed, and the next command for this target tries again.
            let _ = self.finish_removal(name);
        }
        Ok(())
    }

    fn finish_removal(&self, target: &str) -> Result<()> {
        let own = key(&ObjectName::Target {
            name: target.into(),
        });
        if let Some(Entry::Removed(names)) = self.read(OBJECTS, &own).map_err(without_values)? {
            for name in names {
                self.remove(OBJECTS, &key(&name))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const TARGET: &str = "iqn.a:b";

    fn target() -> ObjectName {
        ObjectName::Target {
            name: TARGET.into(),
        }
    }

    fn lun(id: u16) -> ObjectName {
        let target = TARGET.into();
        ObjectName::Lun { target, id }
    }

    fn add(state: &StateDir, name: ObjectName) {
        let object = serde_json::from_value(json!({"object": name, "settings": {"a": 1}}));
        state.write_object(&name, object.unwrap(), None).unwrap();
    }

    fn names(state: &StateDir) -> Vec<ObjectName> {
        Vec::from_iter(state.objects().unwrap().into_iter().map(|it| it.name))
    }

    #[test]
    fn version_1_of_the_record_stays_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        add(&StateDir::open(folder.path()).unwrap(), lun(7));
        let stored = std::fs::read(folder.path().join("objects/lun:7:iqn.a:b.json")).unwrap();
        let added =
            json!({"object": {"kind": "lun", "target": TARGET, "id": 7}, "settings": {"a": 1}});
        let stored: serde_json::Value = serde_json::from_slice(&stored).unwrap();
        assert_eq!(stored, json!({"version": 1, "data": {"added": added}}));
    }

    #[test]
    fn a_removal_that_was_cut_short_has_happened_and_nothing_returns_with_the_name() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::open(folder.path()).unwrap();
        [target(), lun(1), lun(2)]
            .into_iter()
            .for_each(|name| add(&state, name));
        let removed = Entry::Removed(vec![lun(1), lun(2), target()]);
        state.write(OBJECTS, &key(&target()), &removed).unwrap();
        state.remove(OBJECTS, &key(&lun(1))).unwrap();
        assert_eq!(names(&state), []);
        add(&state, target());
        assert_eq!(names(&state), [target()]);
    }

    #[test]
    fn a_damaged_record_is_named_and_not_quoted() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::open(folder.path()).unwrap();
        let entry = json!({"added": {"object": target(), "settings": "hunter2"}});
        state.write(OBJECTS, "broken", &entry).unwrap();
        let error = state.objects().unwrap_err().to_string();
        assert!(error.contains("broken.json is damaged") && !error.contains("hunter2"));
    }
}
