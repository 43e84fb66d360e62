//! The agent's options: flags, or else lines of `name=value` on standard input.

use std::ffi::OsString;
use std::io::{self, Read};

use clap::error::{Error, ErrorKind};
use clap::{ArgAction, CommandFactory, Parser, ValueEnum};
use sha2::{Digest, Sha256};

use super::NAME;
use crate::cli::control::SocketFlags;
use crate::cli::tool::warn;
use crate::cli::usage;
use crate::proto::scsi::reservation::Key;
use crate::text::quote;

const MAX_INPUT: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Operation {
    /// Unfence this node: register its key, and reserve the LUNs unless another node has
    #[value(alias = "enable")]
    On,
    /// Fence another node: preempt its key, and abort its commands
    #[value(alias = "disable")]
    Off,
    /// Exit with 0 if the node's key is on any of the LUNs, and with 2 if it is on none
    Status,
    /// Check that the daemon can read the keys of each LUN
    Monitor,
    /// Describe the agent in XML
    #[value(alias = "meta-data")]
    Metadata,
    /// Check the options, without the daemon
    ValidateAll,
}

/// Fence agent for persistent reservations on iserd's exports
///
/// fence_iserd is an I/O fencing agent for LUNs that the nodes of a cluster reach through iserd. Each node
/// registers a key of its own on all its paths, and one holds a reservation of the type "write exclusive,
/// registrants only". To fence a node, another preempts its key. The fenced node can then write no more, and
/// does not register again until it is unfenced. Reboot it before that. The target must support persistent
/// reservations with PREEMPT AND ABORT.
#[derive(Parser)]
#[command(name = NAME, version, args_override_self = true)]
#[command(
    after_help = "Without arguments, the options are read from standard input, as lines of NAME=VALUE. \
                  The exit status is 0 for success and 1 for a failure. See also iserd-reservation(1)."
)]
pub struct Options {
    /// Fencing action
    #[arg(short = 'o', long, default_value = "off", ignore_case = true)]
    pub action: Operation,
    /// The exports that the nodes share, separated by commas or spaces
    #[arg(short = 'd', long)]
    exports: Option<String>,
    /// The node: its key in hexadecimal, or else its name, from which a key is derived
    #[arg(short = 'n', long, alias = "port")]
    plug: Option<String>,
    /// The node's name, which counts only without a plug
    #[arg(long)]
    nodename: Option<String>,
    /// Wait so many seconds before fencing
    #[arg(long, value_name = "SECONDS", default_value_t)]
    pub delay: u32,
    #[command(flatten)]
    pub socket: SocketFlags,
    /// Print each answer of the daemon
    #[arg(short, long, action = ArgAction::Count)]
    pub verbose: u8,
    /// Print no warnings
    #[arg(short, long)]
    pub quiet: bool,
}

/// Every node must get the same key from the same text, in every release.
pub fn key_of(node: &str) -> Result<Key, String> {
    let name = node.to_lowercase();
    if name.starts_with("0x") || name.bytes().all(|byte| byte.is_ascii_digit()) {
        return name.parse();
    }
    (name.parse()).or_else(|_| hex::encode(&Sha256::digest(&name)[..8]).parse())
}

/// Turns the lines into flags. Also returns the names that are no options, which an agent must ignore.
fn flags_of(input: &str) -> (Vec<OsString>, Vec<&str>) {
    let (mut flags, mut unknown) = (vec![NAME.into()], Vec::new());
    let command = Options::command();
    let lines = input.lines().map(str::trim);
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (name, value) = line.split_once('=').unwrap_or((line, ""));
        let (name, value) = (name.trim(), value.trim().trim_matches('"'));
        let long = match name {
            "port" => "plug",
            "option" => "action",
            other => other,
        };
        let is_on = ["1", "yes", "on", "true"].contains(&&*value.to_lowercase());
        match (command.get_arguments()).find(|each| each.get_long() == Some(long)) {
            Some(_) if value.is_empty() && long != "action" => {}
            Some(option) if option.get_action().takes_values() => {
                flags.push(format!("--{long}={value}").into());
            }
            Some(_) => flags.extend(is_on.then(|| format!("--{long}").into())),
            None if ["agent", "name"].contains(&name) => {}
            None => unknown.push(name),
        }
    }
    (flags, unknown)
}

impl Options {
    pub fn read() -> Result<Self, Error> {
        let arguments = Vec::from_iter(std::env::args_os());
        if arguments.len() > 1 {
            return usage::try_parse(&arguments);
        }
        let mut input = String::new();
        let read = io::stdin().take(MAX_INPUT).read_to_string(&mut input);
        read.map_err(|cause| {
            Error::raw(ErrorKind::Io, format!("cannot read the options: {cause}\n"))
        })?;
        let (flags, unknown) = flags_of(&input);
        let options: Self = usage::try_parse(&flags)?;
        for name in unknown.into_iter().filter(|_| !options.quiet) {
            warn(format_args!("ignoring the unknown option {}", quote(name)));
        }
        Ok(options)
    }

    /// An export may also be given as its device, as other agents take them.
    pub fn exports(&self) -> Result<Vec<&str>, &'static str> {
        let words = self
            .exports
            .as_deref()
            .unwrap_or_default()
            .split([',', ' ', '\t']);
        let names = words.map(|word| word.strip_prefix("/dev/iserd/").unwrap_or(word));
        let names = Vec::from_iter(names.filter(|name| !name.is_empty()));
        match names.is_empty() {
            true => Err("no export is named; set `exports` to those that the nodes share"),
            false => Ok(names),
        }
    }

    pub fn node(&self) -> Option<&str> {
        let given = [&self.plug, &self.nodename].into_iter().flatten();
        given.map(|node| node.trim()).find(|node| !node.is_empty())
    }

    pub fn key(&self) -> Result<Key, String> {
        key_of(
            self.node()
                .ok_or("no node is named; set `plug` to its key or its name")?,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plug_is_a_key_or_else_a_name() {
        let key = |node| key_of(node).map(|key| key.to_string());
        assert_eq!(key("0x00AB").unwrap(), "0xab");
        assert_eq!(key("12").unwrap(), "0x12");
        // From `printf node1 | sha256sum`.
        assert_eq!(key("Node1").unwrap(), "0xca12f31b8cbf5f29");
        assert!(key("0").is_err() && key("0xg").is_err() && key("12345678901234567").is_err());
    }

    #[test]
    fn standard_input_is_read_as_pacemaker_writes_it() {
        let input = "# comment\naction=on\n action=STATUS\r\nnodename=n1\nport=\"2\"\n\n\
                     exports=/dev/iserd/a, b\nverbose=yes\nquiet=0\ndelay=\nagent=x\nlogin=me";
        let (flags, unknown) = flags_of(input);
        let options = Options::try_parse_from(flags).unwrap();
        assert_eq!(unknown, ["login"]);
        assert_eq!(
            (options.action, options.node()),
            (Operation::Status, Some("2"))
        );
        assert_eq!(options.exports().unwrap(), ["a", "b"]);
        assert_eq!(
            (options.verbose, options.quiet, options.delay),
            (1, false, 0)
        );
        // It must not become the default, which fences.
        assert!(Options::try_parse_from(flags_of("action=").0).is_err());
    }
}
