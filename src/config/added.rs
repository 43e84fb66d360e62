//! The objects that commands have added, and the validation of one of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::claims::{Claim, Claims};
use super::field::Field;
use super::ports::Ports;
use super::secret_file::SecretFiles;
use super::socket::KnownSockets;
use super::target::AddedParts;
use super::validation::{Findings, Validation, folder_of};
use super::{Config, Export, Invalid, Lun, Nbd, Object, ObjectName, Target, export, spec, target};

/// The objects by their normalized names, and the claims of every source.
#[derive(Default)]
pub struct Added {
    pub(super) claims: Claims,
    /// Each with the keys of its claims.
    objects: BTreeMap<ObjectName, (Object, Vec<String>)>,
}

impl Added {
    pub fn get(&self, name: &ObjectName) -> Option<&Object> {
        Some(&self.objects.get(name)?.0)
    }

    /// The LUNs of a target, and then its entries of `allow`.
    pub fn parts_of(&self, target: &str) -> impl Iterator<Item = (&ObjectName, &Object)> {
        let firsts = [
            ObjectName::Lun {
                target: target.into(),
                id: 0,
            },
            ObjectName::Allow {
                target: target.into(),
                name: String::new(),
            },
        ];
        firsts.into_iter().flat_map(move |first| {
            let kind = std::mem::discriminant(&first);
            let onward = self.objects.range(first..);
            let own = onward.take_while(move |(name, _)| {
                std::mem::discriminant(*name) == kind && name.target() == Some(target)
            });
            own.map(|(name, (object, _))| (name, object))
        })
    }

    pub(super) fn insert(&mut self, name: ObjectName, object: Object, claims: Vec<Claim>) {
        self.remove(&name);
        let keys = self.claims.insert(Some(&name), claims);
        self.objects.insert(name, (object, keys));
    }

    pub(super) fn remove(&mut self, name: &ObjectName) {
        if let Some((_, keys)) = self.objects.remove(name) {
            self.claims.release(name, &keys);
        }
    }
}

/// What an object's validation needs of the config.
pub(super) struct Surroundings {
    /// Relative paths start here.
    folder: PathBuf,
    control: PathBuf,
    nbd: Nbd,
}

impl Surroundings {
    pub fn of(config: &Config, file: &Path) -> Self {
        Self {
            folder: folder_of(file),
            control: config.control.clone(),
            nbd: config.nbd.clone(),
        }
    }
}

/// An object, which is validated as a config with one section.
pub(super) struct Source<'a> {
    pub object: &'a Object,
    /// Its record.
    pub file: &'a Path,
    pub around: &'a Surroundings,
    pub secrets: Option<&'a RefCell<SecretFiles>>,
}

impl Source<'_> {
    /// `wrap` puts the section into its surrounding table, of type `Spec`.
    fn validate<Spec: DeserializeOwned, T: Default>(
        &self,
        wrap: impl FnOnce(Value) -> Value,
        validate: impl FnOnce(&Field<Spec>) -> T,
    ) -> (T, Findings) {
        let mut run = Validation::new(self.file, &|_| None);
        (run.folder, run.optional_secrets) = (self.around.folder.clone(), self.secrets);
        let refuse = |problem: String, remedy| {
            let error = Invalid::new(problem, remedy).at(self.file, None);
            run.findings.borrow_mut().errors.push(error);
        };
        let mut section = self.object.settings.0.clone();
        let (key, value) = self.object.name.key();
        if section.insert(key.into(), value).is_some() {
            refuse(format!("`{key}` is not a setting"), "leave it out");
        }
        if matches!(self.object.name, ObjectName::Target { .. }) {
            for (key, command) in [
                ("lun", "use `iserd lun add`"),
                ("allow", "use `iserd target allow`"),
            ] {
                if section.insert(key.into(), json!([])).is_some() {
                    refuse(format!("`{key}` is not a setting"), command);
                }
            }
        }
        let value = match serde_json::from_value::<spec::Table<Spec>>(wrap(section.into())) {
            Ok(spec) => validate(&Field::root(&run, &spec).section()),
            // serde's message is left out, since it quotes values.
            Err(_) => {
                refuse("a value cannot be read".into(), "write it in another way");
                T::default()
            }
        };
        (value, run.findings.take())
    }

    pub fn export(&self) -> (Option<Export>, Findings) {
        let mut sockets = KnownSockets::new(&self.around.control, &self.around.nbd);
        self.validate(
            |section| json!({"export": [section]}),
            |root| {
                let mut exports = export::exports(root, &mut sockets);
                export::relate(&mut exports);
                exports.pop()
            },
        )
    }

    /// With these LUNs, and no entry of `allow` yet.
    pub fn target(&self, luns: Vec<Lun>) -> (Option<Target>, Findings) {
        let name = self.target_name();
        let parts = AddedParts {
            luns,
            has_allow: true,
            is_added: true,
        };
        self.validate(
            |section| json!({"target": [section]}),
            |root| target::targets(root, &mut Ports::default(), &mut [(name, parts)].into()).pop(),
        )
    }

    pub fn lun(&self) -> (Option<Lun>, Findings) {
        self.validate(
            |section| json!({"lun": [section]}),
            |table| target::added_lun(table, &self.target_name()),
        )
    }

    /// Puts it among the target's entries, in place of any for the same initiator.
    pub fn allow(&self, target: &mut Target) -> ((), Findings) {
        self.validate(
            |section| json!({"allow": [section]}),
            |table| target::add_allow(table, target),
        )
    }

    fn target_name(&self) -> String {
        let name = self.object.name.target().unwrap_or_default();
        name.trim().to_lowercase()
    }
}
