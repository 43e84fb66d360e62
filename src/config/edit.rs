//! One command's change of the config. Its cost follows the object, and not the whole config.
//!
//! 1. [`Draft::put`] copies what the validation needs.
//! 2. [`Draft::validate`] reads secret files, and so blocks.
//! 3. [`Added::check`] looks for clashes with other sources.
//! 4. [`Added::commit`] makes the change, once the daemon has accepted and recorded it.
//!
//! A removal needs only [`Edit::remove`] and the last step.

use std::path::{Path, PathBuf};

use super::added::{Added, Source, Surroundings};
use super::claims::Claim;
use super::validation::Findings;
use super::{
    Allow, Config, Diagnostic, Export, InitiatorId, Invalid, Object, ObjectName, Target, export,
};
use crate::text::{escape, near_miss};

/// One line for each cause.
type Refusal = String;

/// The export or target that a change concerns, as a whole.
#[derive(PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Outcome {
    Export(String, Option<Export>),
    Target(String, Option<Target>),
}

pub struct Edit {
    /// Normalized.
    pub name: ObjectName,
    /// `None`: it is removed.
    pub object: Option<Object>,
    pub outcome: Outcome,
    /// False if the object is like this already.
    pub differs: bool,
    pub warnings: Vec<String>,
    /// The object's own come first. A target's are followed by those of its parts.
    claims: Vec<(ObjectName, Vec<Claim>)>,
}

pub struct Draft {
    name: ObjectName,
    object: Object,
    earlier: Option<Object>,
    around: Surroundings,
    file: PathBuf,
    /// For a LUN or an entry of `allow`.
    target: Option<Target>,
    /// For a target, each with its record.
    parts: Vec<(ObjectName, Object, PathBuf)>,
}

/// A command's own errors have no place to name.
fn words(diagnostic: &Diagnostic) -> String {
    format!("{}; {}", diagnostic.problem, diagnostic.remedy)
}

fn refuse_any(errors: &[Diagnostic]) -> Result<(), Refusal> {
    match errors {
        [] => Ok(()),
        _ => Err(Vec::from_iter(errors.iter().map(words)).join("\n")),
    }
}

impl Config {
    pub fn target(&self, name: &str) -> Option<&Target> {
        self.targets.iter().find(|target| target.name == name)
    }

    pub fn export(&self, name: &str) -> Option<&Export> {
        self.exports.iter().find(|export| export.name == name)
    }

    /// Whether any source has this object.
    pub fn has(&self, name: &ObjectName) -> bool {
        let target = || self.target(name.target()?);
        match name {
            ObjectName::Export { name } => self.export(name).is_some(),
            ObjectName::Target { .. } => target().is_some(),
            ObjectName::Lun { id, .. } => {
                target().is_some_and(|it| it.luns.iter().any(|lun| lun.id == *id))
            }
            ObjectName::Allow { name, .. } => target()
                .is_some_and(|it| it.allow.iter().any(|it| it.initiator.to_string() == *name)),
        }
    }

    pub fn require_target(&self, name: &str) -> Result<&Target, Refusal> {
        self.target(name).ok_or_else(|| {
            let names = self.targets.iter().map(|target| target.name.as_str());
            let remedy = match near_miss(name, names) {
                Some(near) => format!("did you mean {}?", escape(near)),
                None => "add it with `iserd target add`".into(),
            };
            format!("there is no target {}; {remedy}", escape(name))
        })
    }
}

/// Normalizes the name, and refuses one that belongs to a file.
fn own_name(config: &Config, added: &Added, name: &ObjectName) -> Result<ObjectName, Refusal> {
    let name = name.normalized().map_err(|invalid| invalid.to_string())?;
    if added.get(&name).is_none() && config.has(&name) {
        let problem = format!("{name} is in the config, or in a file that it includes");
        return Err(Invalid::new(problem, "change it there, and run `iserd reload`").to_string());
    }
    Ok(name)
}

impl Draft {
    /// `path` is the config's file, and `record_of` gives an object's.
    pub fn put(
        object: Object,
        (config, added): (&Config, &Added),
        path: &Path,
        record_of: impl Fn(&ObjectName) -> PathBuf,
    ) -> Result<Self, Refusal> {
        let name = own_name(config, added, &object.name)?;
        let (mut target, mut parts) = (None, Vec::new());
        match &name {
            ObjectName::Export { .. } => {}
            ObjectName::Target { name } => {
                let own = added.parts_of(name);
                parts.extend(own.map(|(name, it)| (name.clone(), it.clone(), record_of(name))));
            }
            ObjectName::Lun { target: name, .. } | ObjectName::Allow { target: name, .. } => {
                target = Some(config.require_target(name)?.clone());
            }
        }
        Ok(Self {
            earlier: added.get(&name).cloned(),
            around: Surroundings::of(config, path),
            file: record_of(&name),
            name,
            object,
            target,
            parts,
        })
    }

    fn source<'a>(&'a self, object: &'a Object, file: &'a Path) -> Source<'a> {
        Source {
            object,
            file,
            around: &self.around,
            secrets: None,
        }
    }

    fn target_with_parts(&self, own: &Source) -> (Option<Target>, Vec<(ObjectName, Findings)>) {
        let is_lun = |part: &&(ObjectName, _, _)| matches!(part.0, ObjectName::Lun { .. });
        let (mut luns, mut findings) = (Vec::new(), Vec::new());
        for (name, object, file) in self.parts.iter().filter(is_lun) {
            let (lun, found) = self.source(object, file).lun();
            luns.extend(lun);
            findings.push((name.clone(), found));
        }
        let (mut target, found) = own.target(luns);
        findings.insert(0, (self.name.clone(), found));
        if let Some(target) = &mut target {
            for (name, object, file) in self.parts.iter().filter(|part| !is_lun(part)) {
                findings.push((name.clone(), self.source(object, file).allow(target).1));
            }
        }
        (target, findings)
    }

    fn outcome_of(&self, object: &Object) -> (Outcome, Vec<(ObjectName, Findings)>) {
        let (source, mut target) = (self.source(object, &self.file), self.target.clone());
        let target_name = self.name.target().unwrap_or_default().to_owned();
        let (outcome, findings) = match (&self.name, &mut target) {
            (ObjectName::Export { name }, _) => {
                let (export, findings) = source.export();
                (Outcome::Export(name.clone(), export), findings)
            }
            (_, None) => {
                let (target, findings) = self.target_with_parts(&source);
                return (Outcome::Target(target_name, target), findings);
            }
            (ObjectName::Lun { id, .. }, Some(Target { luns, .. })) => {
                let (lun, findings) = source.lun();
                put(luns, |lun| lun.id == *id, lun);
                (Outcome::Target(target_name, target), findings)
            }
            (_, Some(own)) => {
                let ((), findings) = source.allow(own);
                (Outcome::Target(target_name, target), findings)
            }
        };
        (outcome, vec![(self.name.clone(), findings)])
    }

    pub fn validate(self) -> Result<Edit, Refusal> {
        let (outcome, findings) = self.outcome_of(&self.object);
        let errors = findings.iter().flat_map(|(_, found)| found.errors.clone());
        refuse_any(&Vec::from_iter(errors))?;
        // Settings are the same if they mean the same, however they are written.
        let differs = self.earlier.as_ref().is_none_or(|earlier| {
            let means_the_same = || {
                let (old, findings) = self.outcome_of(earlier);
                old == outcome && findings.iter().all(|(_, found)| found.errors.is_empty())
            };
            *earlier != self.object && !means_the_same()
        });
        let warnings = findings.iter().take(1).flat_map(|(_, it)| &it.warnings);
        Ok(Edit {
            warnings: warnings.map(words).collect(),
            claims: Vec::from_iter(findings.into_iter().map(|(name, it)| (name, it.claims))),
            name: self.name,
            object: Some(self.object),
            outcome,
            differs,
        })
    }
}

impl Edit {
    pub fn remove(name: &ObjectName, config: &Config, added: &Added) -> Result<Self, Refusal> {
        let name = own_name(config, added, name)?;
        let kept = |target: &String| config.target(target).cloned();
        let mut warnings = Vec::new();
        let outcome = match &name {
            ObjectName::Export { name } => Outcome::Export(name.clone(), None),
            ObjectName::Target { name } => Outcome::Target(name.clone(), None),
            ObjectName::Lun { target, id } => {
                let mut rest = kept(target);
                if let Some(Target { allow, luns, .. }) = &mut rest {
                    // Otherwise the next LUN with this ID would be open to that initiator.
                    let names_it =
                        |allow: &&Allow| allow.luns.iter().flatten().any(|(_, it)| it == id);
                    if let Some(entry) = allow.iter().find(names_it) {
                        let initiator = escape(&entry.initiator.to_string());
                        return Err(format!(
                            "{name} is among the `luns` of {initiator}; take it out there first, with `iserd target deny` or `iserd target allow --replace`"
                        ));
                    }
                    luns.retain(|lun| lun.id != *id);
                }
                Outcome::Target(target.clone(), rest)
            }
            ObjectName::Allow { target, name } => {
                let mut rest = kept(target);
                if let Some(Target { allow, .. }) = &mut rest {
                    allow.retain(|entry| entry.initiator.to_string() != *name);
                    if allow
                        .iter()
                        .any(|entry| entry.initiator == InitiatorId::Anyone)
                    {
                        warnings.push("it can still log in, since the target admits \"*\"".into());
                    }
                }
                Outcome::Target(target.clone(), rest)
            }
        };
        Ok(Self {
            differs: added.get(&name).is_some(),
            name,
            object: None,
            outcome,
            warnings,
            claims: Vec::new(),
        })
    }

    /// All exports after this change, if it affects others than its own. That is rare.
    fn other_exports(&self, config: &Config) -> Option<Vec<Export>> {
        let Outcome::Export(name, new) = &self.outcome else {
            return None;
        };
        let mut versions = config.export(name).into_iter().chain(new);
        let others = || config.exports.iter().filter(|other| other.name != *name);
        if !versions.any(|own| others().any(|other| export::are_related(own, other))) {
            return None;
        }
        let mut exports = Vec::from_iter(others().chain(new).cloned());
        export::relate(&mut exports);
        Some(exports)
    }
}

fn put<T>(list: &mut Vec<T>, is_it: impl Fn(&T) -> bool, new: Option<T>) {
    match list.iter().position(is_it) {
        Some(index) => drop(list.splice(index..=index, new)),
        None => list.extend(new),
    }
}

impl Added {
    pub fn check(&self, edit: &Edit) -> Result<(), Refusal> {
        let conflicts = |(name, claims): &(_, Vec<_>)| self.claims.conflicts(Some(name), claims);
        refuse_any(&Vec::from_iter(edit.claims.iter().flat_map(conflicts)))
    }

    /// Removing a target removes its parts too. Returns whether other exports may have changed with it.
    pub fn commit(&mut self, edit: Edit, config: &mut Config) -> bool {
        let all_exports = edit.other_exports(config);
        let affects_others = all_exports.is_some();
        match (all_exports, edit.outcome) {
            (Some(exports), _) => config.exports = exports,
            (_, Outcome::Export(name, new)) => put(&mut config.exports, |it| it.name == name, new),
            (_, Outcome::Target(name, new)) => put(&mut config.targets, |it| it.name == name, new),
        }
        let Some(object) = edit.object else {
            if let ObjectName::Target { name } = &edit.name {
                let parts = Vec::from_iter(self.parts_of(name).map(|(part, _)| part.clone()));
                parts.iter().for_each(|part| self.remove(part));
            }
            self.remove(&edit.name);
            return affects_others;
        };
        // What is recorded stays, if the new settings only spell it otherwise.
        let mut own = Some(object).filter(|_| edit.differs);
        for (name, claims) in edit.claims {
            if let Some(object) = own.take().or_else(|| self.get(&name).cloned()) {
                self.insert(name, object, claims);
            }
        }
        affects_others
    }
}
