//! From a command's flags to the keys of a config's section.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::{Map, Value};

use crate::cli::tool::Outcome;
use crate::config::{is_secret_key, read_secret};
use crate::text::quote;

const STANDARD_INPUT: &str = "-";

#[derive(Default)]
pub struct Settings(pub Map<String, Value>);

impl Settings {
    /// Dots in `key` lead into tables.
    pub fn set(&mut self, key: &str, value: Option<impl Into<Value>>) -> Outcome<()> {
        let Some(value) = value else { return Ok(()) };
        let twice = || format!("{} is given twice; keep one", quote(key));
        let (mut table, mut names) = (&mut self.0, key.split('.').map(str::trim));
        let last = names.next_back().unwrap_or_default();
        for name in names {
            let inner = table.entry(name).or_insert_with(|| Map::new().into());
            table = inner.as_object_mut().ok_or_else(twice)?;
        }
        match table.insert(last.into(), value.into()) {
            None => Ok(()),
            Some(_) => Err(twice().into()),
        }
    }

    pub fn switch(&mut self, key: &str, is_on: bool) -> Outcome<()> {
        self.set(key, is_on.then_some(true))
    }

    /// The daemon would look for a relative path beside its config.
    pub fn set_path(&mut self, key: &str, path: Option<&str>) -> Outcome<()> {
        let absolute = path.map(|path| match path.is_empty() || path.starts_with("~/") {
            true => Ok(path.into()),
            false => std::path::absolute(path),
        });
        let absolute = absolute.transpose()?;
        let text = absolute.map(|path| path.into_os_string().into_string());
        let text = text.transpose();
        self.set(key, text.map_err(|_| "this folder's name is not UTF-8")?)
    }
}

/// A value as in a config. Text needs no quotes, unless it looks like something else.
pub fn parse_value(text: &str) -> Outcome<Value> {
    match text.trim().parse() {
        Ok(value) => from_toml(value),
        Err(_) if text.trim_start().starts_with(['[', '{']) => {
            Err("a list or table is not valid TOML; put its text in \"quotes\"".into())
        }
        Err(_) => Ok(text.into()),
    }
}

fn from_toml(value: toml::Value) -> Outcome<Value> {
    let entry = |(key, value): (String, _)| Ok((refuse_secret(key)?, from_toml(value)?));
    Ok(match value {
        toml::Value::Datetime(date) => date.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(from_toml).collect::<Outcome<_>>()?,
        toml::Value::Table(table) => table.into_iter().map(entry).collect::<Outcome<_>>()?,
        plain => serde_json::to_value(plain)?,
    })
}

fn refuse_secret(key: String) -> Outcome<String> {
    match key.split('.').map(str::trim).find(|name| is_secret_key(name)) {
        None => Ok(key),
        Some(_) => Err("every user can read a command line, so it cannot carry a secret; use --secret-file, or a key that ends in `secret_file`".into()),
    }
}

#[derive(Args)]
pub struct OtherKeys {
    /// Any other key of the section, as iserd.toml(5) describes it, such as hold=forever
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl OtherKeys {
    pub fn add_to(&self, settings: &mut Settings) -> Outcome<()> {
        for pair in &self.set {
            // The word is not repeated, since it may be a misplaced secret.
            let (key, value) = pair.split_once('=').ok_or("--set takes KEY=VALUE")?;
            let key = refuse_secret(key.trim().replace('-', "_"))?;
            match key.ends_with("_file") {
                true => settings.set_path(&key, Some(value))?,
                false => settings.set(&key, Some(parse_value(value)?))?,
            }
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct LimitFlags {
    /// The most requests in a second
    #[arg(long, value_name = "NUMBER")]
    iops_limit: Option<u64>,
    /// The most data in a second, such as 100MiB
    #[arg(long, value_name = "SIZE")]
    bandwidth_limit: Option<String>,
}

impl LimitFlags {
    pub fn add_to(self, settings: &mut Settings) -> Outcome<()> {
        settings.set("iops_limit", self.iops_limit)?;
        settings.set("bandwidth_limit", self.bandwidth_limit)
    }
}

#[derive(Args)]
#[command(next_help_heading = "CHAP")]
pub struct ChapFlags {
    /// The initiator's CHAP user
    #[arg(long)]
    user: Option<String>,
    /// A file with that user's secret, or - for standard input. The daemon keeps a copy
    #[arg(long, value_name = "FILE", requires = "user")]
    secret_file: Option<PathBuf>,
    /// For mutual CHAP, the target's user
    #[arg(long, value_name = "USER", requires = "user")]
    target_user: Option<String>,
    /// A file with the target's secret, or - for standard input
    #[arg(long, value_name = "FILE", requires = "target_user")]
    target_secret_file: Option<PathBuf>,
}

/// The error leaves out the file's name, which may be the secret itself.
fn secret(flag: &str, file: &Path) -> Outcome<String> {
    let read = match file == Path::new(STANDARD_INPUT) {
        true if io::stdin().is_terminal() => Err(io::Error::other(
            "a terminal would show it; pipe it in, or name a file",
        )),
        true => read_secret(io::stdin().lock()),
        false => File::open(file).and_then(read_secret),
    };
    let secret = read.map_err(|cause| format!("cannot read the secret of {flag}: {cause}"))?;
    let text = str::from_utf8(secret.expose()).map_err(|_| {
        format!("the secret of {flag} is not text; leave it in its file, and name that with --set chap.secret_file=FILE")
    })?;
    Ok(text.to_owned())
}

impl ChapFlags {
    pub fn add_to(self, settings: &mut Settings) -> Outcome<()> {
        let files = [&self.secret_file, &self.target_secret_file];
        if files
            .iter()
            .all(|file| file.as_deref() == Some(Path::new(STANDARD_INPUT)))
        {
            return Err("standard input can give only one of the two secrets".into());
        }
        let read = |flag, file: Option<PathBuf>| file.map(|file| secret(flag, &file)).transpose();
        settings.set("chap.user", self.user)?;
        settings.set("chap.secret", read("--secret-file", self.secret_file)?)?;
        settings.set("chap.target_user", self.target_user)?;
        let secret = read("--target-secret-file", self.target_secret_file)?;
        settings.set("chap.target_secret", secret)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(pairs: &[&str]) -> Result<Value, String> {
        let (set, mut settings) = (
            pairs.iter().map(|&it| it.into()).collect(),
            Settings::default(),
        );
        let added = OtherKeys { set }.add_to(&mut settings);
        added
            .map(|()| settings.0.into())
            .map_err(|it| it.to_string())
    }

    #[test]
    fn values_are_read_as_in_a_config_or_else_as_text() {
        let pairs = [
            "hold=forever",
            "path-timeout = 5",
            "crc=false",
            "serial=\"12\"",
            "chap.old.until=2027-01-31",
            "chap.algorithms=[\"MD5\"]",
            "chap.secret_file=/a=b",
        ];
        let chap =
            json!({"old": {"until": "2027-01-31"}, "algorithms": ["MD5"], "secret_file": "/a=b"});
        let wanted = json!({"hold": "forever", "path_timeout": 5, "crc": false, "serial": "12", "chap": chap});
        assert_eq!(settings(&pairs), Ok(wanted));
    }

    #[test]
    fn a_secret_is_refused_and_not_repeated() {
        for pair in [
            "chap.secret=hunter2",
            "chap.old.target-secret =hunter2",
            "chap={user=\"u\", secret=\"hunter2\"}",
            "chap={user=u, secret=hunter2}",
            "hunter2",
        ] {
            assert!(!settings(&[pair]).unwrap_err().contains("hunter2"));
        }
    }

    #[test]
    fn a_key_comes_once() {
        for pairs in [["a=1", "a=2"], ["a=1", "a.b=2"], ["a.b=1", "a=2"]] {
            assert!(settings(&pairs).unwrap_err().contains("twice"));
        }
    }
}
