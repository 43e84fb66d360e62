//! `include`: more files with `[[export]]`, `[[discover]]` and `[[target]]` sections.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern, glob_with};

use super::field::{Field, key};
use super::spec::{self, List};
use crate::text::{escape_path, quote};

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The files in the order of the patterns, and then of their names. Each comes once, and the config itself
/// does not.
pub(super) fn files(patterns: Field<List<String>>) -> Vec<PathBuf> {
    let mut seen = HashSet::<PathBuf>::from_iter(patterns.validation.file.canonicalize());
    let mut files = patterns.each(|item| matches(&item)).concat();
    files.retain(|file| seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())));
    files
}

fn matches(item: &Field<String>) -> Option<Vec<PathBuf>> {
    let (text, path) = (item.text()?, item.path()?);
    if !text.contains(WILDCARDS) {
        if path.is_dir() {
            let pattern = quote(&format!("{}/*.toml", text.trim_end_matches('/')));
            let problem = format!("`include`: {} is a folder", escape_path(&path));
            item.error(problem, format!("write {pattern}"));
            return None;
        }
        return Some(vec![path]);
    }
    let base = Pattern::escape(&item.validation.folder.to_string_lossy());
    let pattern = Path::new(&base).join(text);
    // As in a shell. Editors keep their locks and drafts in hidden files.
    let options = MatchOptions {
        require_literal_leading_dot: true,
        ..MatchOptions::new()
    };
    let fail = |cause: String, remedy| item.error(format!("`include`: {cause}"), remedy);
    let found = glob_with(&pattern.to_string_lossy(), options)
        .map_err(|error| {
            fail(
                error.msg.into(),
                "write a pattern such as \"conf.d/*.toml\"",
            )
        })
        .ok()?;
    let unreadable = |folder: &Path, cause: &std::io::Error| {
        let cause = format!("cannot list {}: {cause}", escape_path(folder));
        fail(cause, "let iserd read that folder");
    };
    let files = Result::<Vec<_>, _>::from_iter(found);
    let mut files = (files.map_err(|error| unreadable(error.path(), error.error()))).ok()?;
    // A folder that cannot be reached matches nothing, which would remove its exports in silence.
    let is_plain = |folder: &&Path| !folder.to_string_lossy().contains(WILDCARDS);
    let folder = Path::new(text).ancestors().find(is_plain)?;
    let folder = item.validation.folder.join(folder);
    match folder.read_dir() {
        Ok(_) => {}
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            let problem = format!("`include`: there is no folder {}", escape_path(&folder));
            item.warn(problem, "create it, or correct the pattern");
        }
        Err(cause) => unreadable(&folder, &cause),
    }
    files.retain(|file| !file.is_dir());
    Some(files)
}

/// Reports each key that only the config itself may have.
pub(super) fn refuse_other_keys(root: &Field<spec::Config>) {
    fn refuse<T>(field: Field<T>) {
        if field.is_set() {
            field.error(
                format!("an included file cannot have `{}`", field.name()),
                "move it to the config itself, and keep [[export]], [[discover]] and [[target]] here",
            );
        }
    }
    refuse(key!(root.include));
    refuse(key!(root.state_dir));
    refuse(key!(root.control));
    refuse(key!(root.engine));
    refuse(key!(root.log));
    refuse(key!(root.initiator));
    refuse(key!(root.nbd));
    refuse(key!(root.metrics));
}
