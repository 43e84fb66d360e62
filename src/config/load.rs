//! Joins a config's sources: its file, the files that it includes, and the objects that commands added.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::added::{self, Added, Surroundings};
use super::claims::Claim;
use super::document::{Document, read_text};
use super::error::in_line_order;
use super::field::{Field, key};
use super::ports::Ports;
use super::secret_file::SecretFiles;
use super::socket::KnownSockets;
use super::target::AddedParts;
use super::validation::{Findings, Validation};
use super::{
    Config, ConfigError, Diagnostic, Invalid, KeyPath, Object, ObjectName, daemon, export, include,
    spec, target,
};

/// The objects that are recorded in a state folder, each with its file.
pub type ReadObjects<'a> = &'a dyn Fn(&Path) -> Result<Vec<(PathBuf, Object)>, Diagnostic>;

/// How to load a config.
pub struct Loader<'a> {
    /// For the daemon's start, where one secret file must not take every disk down. If one cannot be
    /// used, that is a warning, and its secret is [`Secret::missing`](super::Secret::missing).
    pub secrets_are_optional: bool,
    pub objects: ReadObjects<'a>,
}

/// The files alone.
impl Default for Loader<'_> {
    fn default() -> Self {
        Self {
            secrets_are_optional: false,
            objects: &|_| Ok(Vec::new()),
        }
    }
}

/// What the sources have yielded so far.
#[derive(Default)]
struct Totals {
    added: Added,
    errors: Vec<Diagnostic>,
    warnings: Vec<Diagnostic>,
    parts: BTreeMap<String, AddedParts>,
}

impl Totals {
    fn take(&mut self, owner: Option<&ObjectName>, findings: Findings) -> Vec<Claim> {
        (self.errors).extend(self.added.claims.conflicts(owner, &findings.claims));
        self.errors.extend(findings.errors);
        self.warnings.extend(findings.warnings);
        findings.claims
    }

    fn take_file(&mut self, run: &Validation) {
        let claims = self.take(None, run.findings.take());
        self.added.claims.insert(None, claims);
    }

    fn take_object<T>(&mut self, record: &Record, (value, findings): (T, Findings)) -> T {
        let claims = self.take(Some(&record.name), findings);
        (self.added).insert(record.name.clone(), record.object.clone(), claims);
        value
    }

    fn take_sections(
        &mut self,
        root: &Field<spec::Config>,
        ports: &mut Ports,
        config: &mut Config,
    ) {
        let mut sockets = KnownSockets::new(&config.control, &config.nbd);
        config.exports.extend(export::exports(root, &mut sockets));
        config.discovers.extend(export::discovers(root));
        (config.targets).extend(target::targets(root, ports, &mut self.parts));
    }
}

struct Record {
    /// Normalized.
    name: ObjectName,
    file: PathBuf,
    object: Object,
}

/// Runs `validate` on the top level of a TOML text.
fn with_document<T>(
    text: &str,
    file: &Path,
    secrets: Option<&RefCell<SecretFiles>>,
    validate: impl FnOnce(&Field<spec::Config>) -> T,
) -> Result<T, ConfigError> {
    let (document, syntax) = Document::parse(text, file);
    // What a parser guesses after a syntax error would yield errors that are not there.
    if !syntax.errors.is_empty() {
        return Err(syntax);
    }
    let line_of = |key: &KeyPath| document.line_of(key);
    let mut validation = Validation::new(file, &line_of);
    validation.optional_secrets = secrets;
    let spec = document.to_spec(file)?;
    Ok(validate(&Field::root(&validation, &spec).section()))
}

impl Loader<'_> {
    pub fn load(&self, path: &Path) -> Result<(Config, Added), ConfigError> {
        self.parse(&read_text(path)?, path)
    }

    pub(super) fn parse(&self, text: &str, path: &Path) -> Result<(Config, Added), ConfigError> {
        let secrets = self.secrets_are_optional.then(RefCell::default);
        let mut totals = Totals::default();
        let join = |root: &Field<_>| self.join(root, &mut totals);
        let mut config = with_document(text, path, secrets.as_ref(), join)?;
        if !totals.errors.is_empty() {
            return Err(ConfigError::new(totals.errors));
        }
        export::relate(&mut config.exports);
        config.warnings = in_line_order(totals.warnings);
        Ok((config, totals.added))
    }

    fn records(&self, state_dir: &Path, errors: &mut Vec<Diagnostic>) -> Vec<Record> {
        let found = (self.objects)(state_dir).map_err(|error| errors.push(error));
        let mut records = Vec::new();
        for (file, object) in found.unwrap_or_default() {
            match object.name.normalized() {
                Ok(name) => records.push(Record { name, file, object }),
                Err(invalid) => errors.push(invalid.at(&file, None)),
            }
        }
        records.sort_by(|one, other| one.name.cmp(&other.name));
        records
    }

    /// Objects come before files where they can. A clash is then reported at the line that has made it.
    fn join(&self, root: &Field<spec::Config>, totals: &mut Totals) -> Config {
        let mut ports = Ports::default();
        let (state_dir, control) = daemon::paths(root);
        let records = self.records(&state_dir, &mut totals.errors);
        let mut config = Config {
            engine: daemon::engine(key!(root.engine).section()),
            log: daemon::log(key!(root.log).section()),
            initiator: daemon::initiator(key!(root.initiator).section()),
            nbd: daemon::nbd(key!(root.nbd).section(), &control, &mut ports),
            metrics: daemon::Metrics { listen: None },
            state_dir,
            control,
            exports: Vec::new(),
            discovers: Vec::new(),
            targets: Vec::new(),
            warnings: Vec::new(),
        };
        let secrets = root.validation.optional_secrets;
        let around = Surroundings::of(&config, root.validation.file);
        let source = |record| Record::source(record, &around, secrets);

        for record in &records {
            match &record.name {
                ObjectName::Lun { target, .. } => {
                    let lun = totals.take_object(record, source(record).lun());
                    (totals.parts.entry(target.clone()).or_default().luns).extend(lun);
                }
                ObjectName::Allow { target, .. } => {
                    totals.parts.entry(target.clone()).or_default().has_allow = true;
                }
                _ => {}
            }
        }
        let (mut exports, mut targets) = (Vec::new(), Vec::new());
        for record in &records {
            match &record.name {
                ObjectName::Export { .. } => {
                    exports.extend(totals.take_object(record, source(record).export()));
                }
                ObjectName::Target { name } => {
                    let luns = totals.parts.remove(name).unwrap_or_default().luns;
                    targets.extend(totals.take_object(record, source(record).target(luns)));
                }
                _ => {}
            }
        }

        totals.take_sections(root, &mut ports, &mut config);
        config.metrics = daemon::metrics(key!(root.metrics).section(), &mut ports);
        let included = include::files(key!(root.include));
        totals.take_file(root.validation);
        for file in included {
            let take = |root: &Field<_>| {
                include::refuse_other_keys(root);
                totals.take_sections(root, &mut Ports::default(), &mut config);
                totals.take_file(root.validation);
            };
            let taken =
                read_text(&file).and_then(|text| with_document(&text, &file, secrets, take));
            (totals.errors).extend(taken.err().into_iter().flat_map(|failure| failure.errors));
        }
        config.exports.append(&mut exports);
        config.targets.append(&mut targets);

        let targets = config.targets.iter_mut();
        let mut targets = BTreeMap::from_iter(targets.map(|each| (each.name.clone(), each)));
        for record in &records {
            let Some(name) = record.name.target() else {
                continue;
            };
            let is_allow = matches!(record.name, ObjectName::Allow { .. });
            match targets.get_mut(name) {
                Some(target) if is_allow => {
                    totals.take_object(record, source(record).allow(target))
                }
                Some(_) => {}
                None => {
                    totals.warnings.push(record.why_unused());
                    if is_allow {
                        totals.take_object(record, ((), Findings::default()));
                    }
                }
            }
        }
        config
    }
}

impl Record {
    fn source<'a>(
        &'a self,
        around: &'a Surroundings,
        secrets: Option<&'a RefCell<SecretFiles>>,
    ) -> added::Source<'a> {
        added::Source {
            object: &self.object,
            file: &self.file,
            around,
            secrets,
        }
    }

    fn why_unused(&self) -> Diagnostic {
        let command = match self.name {
            ObjectName::Allow { .. } => "target deny",
            _ => "lun remove",
        };
        let problem = format!("{} is not in use, since there is no such target", self.name);
        let remedy = format!("put the target back, or run `iserd {command}`");
        Invalid::new(problem, remedy).at(&self.file, None)
    }
}
