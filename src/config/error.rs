//! What is wrong with a config, where, and what to do about it.
//!
//! No message quotes the source line, since any line may hold a secret.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::text::{escape, escape_path, hide_secret};

/// More errors or warnings than this help nobody, and a wrong file could hold millions.
pub const MAX_DIAGNOSTICS: usize = 1000;

/// A value that cannot be used, from a config or from the command line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}; {remedy}")]
pub struct Invalid {
    pub problem: String,
    pub remedy: String,
}

impl Invalid {
    pub(super) fn new(problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            problem: problem.into(),
            remedy: remedy.into(),
        }
    }

    pub(super) fn at(self, file: &Path, line: Option<usize>) -> Diagnostic {
        Diagnostic {
            file: file.to_owned(),
            line,
            key: KeyPath::default(),
            problem: self.problem,
            remedy: self.remedy,
        }
    }
}

/// Leads from the top of a config to one value. It prints as in `export[0].paths[1]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyPath(pub Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Key(String),
    Index(usize),
}

impl fmt::Display for KeyPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.0.iter().map(|step| match step {
            Step::Key(key) => format!(".{}", escape(&hide_secret(key))),
            Step::Index(index) => format!("[{index}]"),
        });
        formatter.write_str(String::from_iter(steps).trim_start_matches('.'))
    }
}

/// An error or a warning. It prints as one line: `FILE:LINE: problem; remedy`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {problem}; {remedy}", self.location())]
pub struct Diagnostic {
    pub file: PathBuf,
    /// Counted from 1. `None` if it concerns the file as a whole, or lines are not known.
    pub line: Option<usize>,
    /// Empty if it concerns no key, as with a syntax error.
    pub key: KeyPath,
    pub problem: String,
    pub remedy: String,
}

impl Diagnostic {
    /// `FILE:LINE`, or `FILE`.
    pub fn location(&self) -> String {
        let line = self.line.map(|line| format!(":{line}"));
        escape_path(&self.file) + &line.unwrap_or_default()
    }
}

/// The first [`MAX_DIAGNOSTICS`] in the order of their files and lines, and a note if there were more.
pub fn in_line_order(all: impl IntoIterator<Item = Diagnostic>) -> Vec<Diagnostic> {
    let mut list = Vec::from_iter(all.into_iter().take(MAX_DIAGNOSTICS + 1));
    if let Some(extra) = list.get_mut(MAX_DIAGNOSTICS) {
        let problem = format!("more than these {MAX_DIAGNOSTICS} were found");
        *extra = Invalid::new(problem, "correct them to see the rest").at(&extra.file, None);
    }
    list.sort_by_cached_key(|each| (each.file.clone(), each.line.unwrap_or(usize::MAX)));
    list
}

/// Every error in a config, in the order of its lines. It prints one to a line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", Vec::from_iter(.errors.iter().map(ToString::to_string)).join("\n"))]
pub struct ConfigError {
    pub errors: Vec<Diagnostic>,
}

impl ConfigError {
    pub(super) fn new(errors: impl IntoIterator<Item = Diagnostic>) -> Self {
        let errors = in_line_order(errors);
        Self { errors }
    }
}
