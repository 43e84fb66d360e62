//! The validation of one source: it collects every error and warning, each under the path of its key.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::path::{Path, PathBuf};

use super::claims::Claim;
use super::error::MAX_DIAGNOSTICS;
use super::secret_file::SecretFiles;
use super::{Diagnostic, Invalid, KeyPath, Step};

#[derive(Default)]
pub struct Findings {
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    pub claims: Vec<Claim>,
}

pub struct Validation<'a> {
    /// Messages name it.
    pub file: &'a Path,
    /// Relative paths start here.
    pub folder: PathBuf,
    /// Set if a secret file that cannot be used is only a warning.
    pub optional_secrets: Option<&'a RefCell<SecretFiles>>,
    line_of: &'a dyn Fn(&KeyPath) -> Option<usize>,
    pub findings: RefCell<Findings>,
}

/// As an absolute path.
pub fn folder_of(file: &Path) -> PathBuf {
    let file = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    file.parent().unwrap_or(Path::new("/")).to_owned()
}

impl<'a> Validation<'a> {
    pub fn new(file: &'a Path, line_of: &'a dyn Fn(&KeyPath) -> Option<usize>) -> Self {
        Self {
            file,
            folder: folder_of(file),
            optional_secrets: None,
            line_of,
            findings: RefCell::default(),
        }
    }
}

/// A key to report against, whether it is set or not.
#[derive(Clone)]
pub struct Place<'a> {
    pub validation: &'a Validation<'a>,
    pub key: KeyPath,
}

impl Place<'_> {
    pub fn join(&self, step: Step) -> Self {
        let mut place = self.clone();
        place.key.0.push(step);
        place
    }

    /// The key's own name, and then those of the tables around it.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.key.0.iter().rev().filter_map(|step| match step {
            Step::Key(key) => Some(key.as_str()),
            Step::Index(_) => None,
        })
    }

    pub fn name(&self) -> &str {
        self.names().next().unwrap_or_default()
    }

    /// How a message refers to another key: by its line, or else by its path.
    pub fn refer_to(&self, other: &KeyPath) -> String {
        let line = (self.validation.line_of)(other);
        line.map_or_else(|| format!("`{other}`"), |line| format!("line {line}"))
    }

    pub fn error(&self, problem: impl Into<String>, remedy: impl Into<String>) {
        self.record(|found| &mut found.errors, Invalid::new(problem, remedy));
    }

    /// Also returns the warning as it will be shown.
    pub fn warn(&self, problem: impl Into<String>, remedy: impl Into<String>) -> Diagnostic {
        self.record(|found| &mut found.warnings, Invalid::new(problem, remedy))
    }

    /// Passes a parser's result on, and reports its error against this key.
    pub fn check<T>(&self, result: Result<T, Invalid>) -> Option<T> {
        let report = |Invalid { problem, remedy }| {
            self.error(format!("`{}`: {problem}", self.name()), remedy);
        };
        result.map_err(report).ok()
    }

    /// No other source may have `key`, unless both give it the same `value`.
    pub fn claim(&self, key: String, value: Option<String>, conflict: Invalid) {
        let conflict = self.locate(conflict);
        let claim = Claim {
            key,
            value,
            conflict,
        };
        self.validation.findings.borrow_mut().claims.push(claim);
    }

    fn locate(&self, invalid: Invalid) -> Diagnostic {
        let mut diagnostic = invalid.at(self.validation.file, (self.validation.line_of)(&self.key));
        diagnostic.key = self.key.clone();
        diagnostic
    }

    fn record(
        &self,
        list: fn(&mut Findings) -> &mut Vec<Diagnostic>,
        invalid: Invalid,
    ) -> Diagnostic {
        let (diagnostic, findings) = (
            self.locate(invalid),
            &mut self.validation.findings.borrow_mut(),
        );
        let list = list(findings);
        if list.len() <= MAX_DIAGNOSTICS {
            list.push(diagnostic.clone());
        }
        diagnostic
    }
}

/// Values that may appear only once, and the key that had each first.
pub struct Unique<K> {
    first: HashMap<K, KeyPath>,
    /// Names the set of values, if it spans all sources.
    scope: Option<String>,
}

/// For values of one list or section.
impl<K> Default for Unique<K> {
    fn default() -> Self {
        Self {
            first: HashMap::new(),
            scope: None,
        }
    }
}

impl<K: Clone + Debug + Eq + Hash> Unique<K> {
    pub fn in_all_sources(scope: impl Into<String>) -> Self {
        Self {
            scope: Some(scope.into()),
            ..Self::default()
        }
    }

    /// Records `value`, or reports that `what` was there already. Returns whether it was new in this source.
    pub fn claim(&mut self, value: &K, place: &Place, what: impl Display, remedy: &str) -> bool {
        if let Some(first) = self.first.get(value) {
            let first = place.refer_to(first);
            place.error(format!("{what} is already used in {first}"), remedy);
            return false;
        }
        self.first.insert(value.clone(), place.key.clone());
        if let Some(scope) = &self.scope {
            let conflict = Invalid::new(format!("{what} is already used"), remedy);
            place.claim(format!("{scope} {value:?}"), None, conflict);
        }
        true
    }
}
