//! Tests of the config, from its text.

mod documents;
mod errors;
mod fabric;
mod files;
mod infiniband;
mod objects;
mod pasted;
mod rbd;
mod released;
mod sockets;
mod values;

use std::path::Path;

use super::Config;

const FILE: &str = "/etc/iserd/test.toml";
/// Three lines, after which an export's keys can follow.
const EXPORT: &str = "[[export]]\nname = 'data'\npaths = ['iscsi://host/iqn.a:b/1']\n";
/// Four lines, after which a target's keys can follow.
const TARGET: &str = "[[target]]\nname = 'iqn.a:b'\nlisten = 'iscsi://0.0.0.0'\nallow = '*'\n";

#[track_caller]
fn valid(text: &str) -> Config {
    Config::parse(text, Path::new(FILE)).unwrap()
}

#[track_caller]
fn errors(text: &str) -> Vec<String> {
    let failure = Config::parse(text, Path::new(FILE)).unwrap_err();
    failure.errors.iter().map(ToString::to_string).collect()
}
