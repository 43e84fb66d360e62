//! From discovered LUNs to exports: LUNs that are one disk are joined, and each export gets its names.
//!
//! A LUN's key is `TARGET/LUN`, spelled as the target does. `@HOST:PORT` is added where several disks
//! would have that key. A client can open an export by the key of any of its LUNs, or by that key in lower
//! case. The lower-case form is the export's own name, unless two targets' names differ only in case.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::config::{self, ExportOptions, TargetName};
use crate::initiator::discovery::same_disk::{self, Geometry, pick_evenly};

/// One LUN of one target.
pub struct FoundLun {
    /// Its name is the LUN's key.
    pub config: config::Export,
    /// No other disk has the identity in `config`.
    pub is_unique: bool,
    pub geometry: Option<Geometry>,
}

/// An export that should exist, with all its names.
pub struct NamedExport {
    pub config: Arc<config::Export>,
    /// Empty for a configured export.
    pub keys: Vec<String>,
    /// Its other names.
    pub aliases: Vec<String>,
    /// Its identity is unique, so it is the same export through whichever target it is reached.
    pub follows_identity: bool,
    /// Discovery no longer finds its LUN. It stays while it is in use.
    pub has_vanished: bool,
}

impl NamedExport {
    /// If a configured export has the name that discovery would give it, its LUN's key is an alias.
    pub fn aliases_of(config: &config::Export) -> Vec<String> {
        let keys = config
            .paths
            .iter()
            .map(|path| plain_key(&path.target, path.lun));
        keys.filter(|key| key.to_lowercase() == config.name)
            .collect()
    }

    pub fn configured(config: Arc<config::Export>) -> Self {
        Self {
            aliases: Self::aliases_of(&config),
            config,
            keys: Vec::new(),
            follows_identity: false,
            has_vanished: false,
        }
    }

    pub fn is_discovered(&self) -> bool {
        !self.keys.is_empty()
    }
}

/// Why no LUN has a key that one had earlier.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Absence {
    /// Its target has not answered yet, or its export is in use.
    Temporary,
    /// No portal lists its target, or its disk has the plain key now. The key still opens that disk.
    Unlisted,
    /// Its target has no such LUN.
    Gone,
}

pub struct AbsentKey {
    pub key: String,
    pub identity: Option<String>,
    pub absence: Absence,
}

/// A LUN's key without a portal.
pub fn plain_key(target: &TargetName, lun: u16) -> String {
    format!("{target}/{lun}")
}

pub fn target_of(key: &str) -> &str {
    key.rsplit_once('/').map_or(key, |(target, _)| target)
}

/// Why two LUNs with one identity cannot be one export.
fn conflict(first: &FoundLun, other: &FoundLun) -> Option<&'static str> {
    let same_session = ExportOptions {
        session: first.config.options.session.clone(),
        ..other.config.options.clone()
    };
    let geometries = first
        .geometry
        .zip(other.geometry)
        .and_then(|(one, another)| one.conflict(another));
    geometries.or((same_session != first.config.options).then_some(
        "their [[discover]] sections have different options; use only one of the two exports",
    ))
}

fn group(
    luns: Vec<FoundLun>,
    is_configured: &impl Fn(&str) -> bool,
    warnings: &mut BTreeSet<String>,
) -> Vec<Vec<FoundLun>> {
    let mut disks: Vec<Vec<FoundLun>> = Vec::new();
    let mut by_identity = BTreeMap::<String, Vec<usize>>::new();
    let repeated = same_disk::repeated(luns.iter().filter(|lun| lun.is_unique).filter_map(|lun| {
        let (path, identity) = lun.config.paths.first().zip(lun.config.identity.as_ref())?;
        Some((path.target.as_str(), path.lun, identity.as_str()))
    }));
    for identity in &repeated {
        let why = same_disk::REPEATED;
        warnings.insert(format!(
            "discovery keeps the LUNs with the identity {identity} apart: {why}"
        ));
    }
    for mut lun in luns {
        lun.is_unique &= (lun.config.identity.as_ref()).is_some_and(|own| !repeated.contains(own));
        lun.is_unique &= !is_configured(&lun.config.name);
        let Some(identity) = lun.config.identity.clone().filter(|_| lun.is_unique) else {
            disks.push(vec![lun]);
            continue;
        };
        let alike = by_identity.entry(identity).or_default();
        if let Some(&index) = alike
            .iter()
            .find(|index| conflict(&disks[**index][0], &lun).is_none())
        {
            disks[index].push(lun);
            continue;
        }
        if let Some(first) = alike.first().map(|index| &disks[*index][0])
            && let Some(why) = conflict(first, &lun)
        {
            let (key, first) = (&lun.config.name, &first.config.name);
            warnings.insert(format!(
                "discovery keeps {key} apart from {first}, which has the same identity: {why}"
            ));
        }
        alike.push(disks.len());
        disks.push(vec![lun]);
    }
    disks
}

/// The spellings of each name, by its lower case.
#[derive(Default)]
struct CaseIndex<'a>(BTreeMap<String, Vec<&'a str>>);

impl<'a> CaseIndex<'a> {
    fn of(names: impl Iterator<Item = &'a str>) -> Self {
        let mut all = Self::default();
        for name in names {
            all.0.entry(name.to_lowercase()).or_default().push(name);
        }
        all
    }

    fn like(&self, name: &str) -> impl Iterator<Item = &'a str> {
        self.0
            .get(&name.to_lowercase())
            .into_iter()
            .flatten()
            .copied()
    }
}

/// `targets` are the names of all that are listed, whether or not their LUNs are known.
pub fn join(
    mut luns: Vec<FoundLun>,
    absent: &[AbsentKey],
    targets: &[&str],
    is_configured: impl Fn(&str) -> bool,
    warnings: &mut BTreeSet<String>,
) -> Vec<NamedExport> {
    let is_configured = |key: &str| is_configured(key) || is_configured(&key.to_lowercase());
    luns.sort_by(|one, other| one.config.name.cmp(&other.config.name));
    let disks = group(luns, &is_configured, warnings);
    let present = disks.iter().flatten().map(|lun| &*lun.config.name);
    let all_keys = CaseIndex::of(present.chain(absent.iter().map(|each| &*each.key)));
    let all_targets = CaseIndex::of(targets.iter().copied());
    let mut absent_of = BTreeMap::<&str, Vec<&AbsentKey>>::new();
    for each in absent
        .iter()
        .filter(|each| each.absence != Absence::Gone && !is_configured(&each.key))
    {
        if let Some(identity) = &each.identity {
            absent_of.entry(identity).or_default().push(each);
        }
    }

    let export = |luns: &Vec<FoundLun>| {
        let first = &luns[0];
        let identity = first.config.identity.as_deref().filter(|_| first.is_unique);
        let absent = identity.and_then(|identity| absent_of.remove(identity));
        let absent = absent.unwrap_or_default();
        let present = luns.iter().map(|lun| &*lun.config.name);
        let awaited = absent
            .iter()
            .filter(|each| each.absence == Absence::Temporary);
        let leader = awaited
            .map(|each| &*each.key)
            .fold(&*first.config.name, Ord::min);
        let keys = BTreeSet::from_iter(present.chain(absent.iter().map(|each| &*each.key)));
        let own_targets = BTreeSet::from_iter(keys.iter().map(|key| target_of(key)));
        let usual_form = |key: &str| {
            let is_unmistakable = all_keys.like(key).all(|other| keys.contains(other))
                && all_targets
                    .like(target_of(key))
                    .all(|other| own_targets.contains(other));
            if is_unmistakable {
                key.to_lowercase()
            } else {
                key.to_owned()
            }
        };
        let name = usual_form(leader);
        let mut aliases = BTreeSet::from_iter(
            keys.iter()
                .flat_map(|key| [(*key).to_owned(), usual_form(key)]),
        );
        aliases.remove(&name);
        let paths = Vec::from_iter(luns.iter().flat_map(|lun| lun.config.paths.clone()));
        NamedExport {
            config: Arc::new(config::Export {
                name,
                paths: pick_evenly(&paths),
                ..first.config.clone()
            }),
            keys: keys.into_iter().map(str::to_owned).collect(),
            aliases: aliases.into_iter().collect(),
            follows_identity: first.is_unique,
            has_vanished: false,
        }
    };
    disks.iter().map(export).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An empty identity is a product's default.
    fn lun(key: &str, identity: &str) -> FoundLun {
        FoundLun {
            config: config::Export {
                name: key.into(),
                paths: vec![format!("iscsi://host/{key}").parse().unwrap()],
                identity: (!identity.is_empty()).then(|| identity.into()),
                attach: false,
                socket: None,
                options: ExportOptions::default(),
            },
            is_unique: !identity.is_empty(),
            geometry: Some(Geometry {
                size: 512,
                block_size: 512,
                write_protected: false,
            }),
        }
    }

    fn absent(key: &str, identity: &str, absence: Absence) -> [AbsentKey; 1] {
        [AbsentKey {
            key: key.into(),
            identity: (!identity.is_empty()).then(|| identity.into()),
            absence,
        }]
    }

    /// Each export as its names, and then its number of paths.
    fn exports(luns: Vec<FoundLun>, absent: &[AbsentKey], silent: &[&str]) -> Vec<String> {
        let keys = Vec::from_iter(luns.iter().map(|lun| lun.config.name.clone()));
        let mut targets = Vec::from_iter(keys.iter().map(|key| target_of(key)));
        targets.extend(silent);
        let is_configured = |name: &str| name == "configured/1";
        let describe = |each: NamedExport| {
            let names = [vec![each.config.name.clone()], each.aliases].concat();
            format!("{} {}", names.join(" "), each.config.paths.len())
        };
        let joined = join(luns, absent, &targets, is_configured, &mut BTreeSet::new());
        joined.into_iter().map(describe).collect()
    }

    #[test]
    fn only_a_unique_identity_joins_targets() {
        let luns = vec![
            lun("b/2", "x"),
            lun("a/1", "x"),
            lun("c/1", ""),
            lun("d/1", ""),
            lun("e/1", "y"),
        ];
        assert_eq!(
            exports(luns, &[], &[]),
            ["a/1 b/2 2", "c/1 1", "d/1 1", "e/1 1"]
        );
    }

    #[test]
    fn another_size_other_options_or_a_configured_name_keep_luns_apart() {
        let mut luns = vec![
            lun("a/1", "x"),
            lun("b/1", "x"),
            lun("c/1", "x"),
            lun("configured/1", "x"),
        ];
        luns[1].geometry.as_mut().unwrap().size = 1024;
        luns[2].config.options.read_only = true;
        assert_eq!(
            exports(luns, &[], &[]),
            ["a/1 1", "b/1 1", "c/1 1", "configured/1 1"]
        );
    }

    #[test]
    fn an_identity_that_one_target_repeats_joins_nothing() {
        let luns = vec![lun("a/1", "x"), lun("a/2", "x"), lun("b/1", "x")];
        assert_eq!(exports(luns, &[], &[]), ["a/1 1", "a/2 1", "b/1 1"]);
    }

    #[test]
    fn a_name_outlasts_its_target_but_not_its_lun() {
        let with = |absence| exports(vec![lun("b/1", "x")], &absent("a/1", "x", absence), &[]);
        assert_eq!(with(Absence::Temporary), ["a/1 b/1 1"]);
        assert_eq!(with(Absence::Unlisted), ["b/1 a/1 1"]);
        assert_eq!(with(Absence::Gone), ["b/1 1"]);
    }

    #[test]
    fn lower_case_opens_a_disk_only_if_it_can_mean_no_other() {
        let capitals = || vec![lun("Store/1", "x")];
        assert_eq!(exports(capitals(), &[], &[]), ["store/1 Store/1 1"]);
        assert_eq!(exports(capitals(), &[], &["store"]), ["Store/1 1"]);
        let other_disk = absent("store/1", "", Absence::Unlisted);
        assert_eq!(exports(capitals(), &other_disk, &[]), ["Store/1 1"]);
        let same_disk = absent("store/1", "x", Absence::Unlisted);
        assert_eq!(exports(capitals(), &same_disk, &[]), ["store/1 Store/1 1"]);
        let both = vec![lun("Store/1", "x"), lun("store/1", "y")];
        assert_eq!(exports(both, &[], &[]), ["Store/1 1", "store/1 1"]);
    }
}
