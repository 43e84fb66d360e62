//! Which parts a change of the config has added or altered. `--wait` answers for those alone.

use std::collections::BTreeMap;

use super::observer::source_of;
use crate::config::{Config, Export, LunAddress, Target};
use crate::control::health::Part;

/// One path makes an export usable. But a path that joins a running export is itself the change.
pub fn of_export(old: Option<&Export>, new: &Export) -> Vec<Part> {
    let export = || new.name.clone();
    let is_added = |path: &&LunAddress| old.is_some_and(|old| !old.paths.contains(path));
    let paths = new.paths.iter().filter(is_added).map(|path| Part::Path {
        export: export(),
        url: path.url(),
        source: source_of(&path.portal),
    });
    Vec::from_iter([Part::Export { export: export() }].into_iter().chain(paths))
}

pub fn of_lun(target: &str, id: u16) -> Part {
    Part::Lun {
        target: target.into(),
        lun: id.to_string(),
    }
}

fn of_target(old: Option<&Target>, new: &Target) -> Vec<Part> {
    let old_luns = BTreeMap::from_iter(old.iter().flat_map(|it| &it.luns).map(|lun| (lun.id, lun)));
    let changed = new
        .luns
        .iter()
        .filter(|lun| old_luns.get(&lun.id) != Some(lun));
    let mut parts = Vec::from_iter(changed.map(|lun| of_lun(&new.name, lun.id)));
    let own = |target: &Target| Target {
        luns: Vec::new(),
        ..target.clone()
    };
    if old.map(own) != Some(own(new)) {
        let target = new.name.clone();
        parts.push(Part::Target { target });
    }
    parts
}

pub fn of_config(old: &Config, new: &Config) -> Vec<Part> {
    let exports = BTreeMap::from_iter(old.exports.iter().map(|it| (&it.name, it)));
    let targets = BTreeMap::from_iter(old.targets.iter().map(|it| (&it.name, it)));
    let mut parts = Vec::new();
    for export in &new.exports {
        let earlier = exports.get(&export.name).copied();
        if earlier != Some(export) {
            parts.extend(of_export(earlier, export));
        }
    }
    for section in new
        .discovers
        .iter()
        .filter(|it| !old.discovers.contains(it))
    {
        let url = section.portal.to_string();
        parts.push(Part::Discovery { url });
    }
    for target in &new.targets {
        parts.extend(of_target(targets.get(&target.name).copied(), target));
    }
    parts
}
