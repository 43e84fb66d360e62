//! `iserd check`: validates a config and shows what the daemon would do with it.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use super::tool::warn;
use crate::config::{Config, ConfigError, format_hex_id};
use crate::initiator::IbPort;
use crate::state::{ConfigReader, HostIdentity, load_config};
use crate::text::{count, escape, escape_path};

/// Passes a config on, or prints every error.
pub fn report<T>(loaded: Result<T, ConfigError>) -> Option<T> {
    let print = |failure: &ConfigError| {
        for error in &failure.errors {
            let _ = writeln!(io::stderr(), "error: {error}");
        }
    };
    loaded.inspect_err(print).ok()
}

/// Prints a summary, or every error. Creates nothing and contacts nobody.
pub fn run(config: &Path) -> ExitCode {
    let Some((loaded, _)) = report(load_config(config, ConfigReader::Check)) else {
        return ExitCode::FAILURE;
    };
    loaded.warnings.iter().for_each(warn);
    // The config is valid even if this user may not read the daemon's state.
    let identity = HostIdentity::peek(&loaded.state_dir, &loaded.initiator)
        .inspect_err(|error| warn(format!("the default initiator name is unknown: {error}")))
        .ok();
    // A closed stdout does not change the exit status.
    let _ = write_summary(&mut io::stdout().lock(), config, &loaded, identity);
    ExitCode::SUCCESS
}

/// The port IDs with which paths on InfiniBand's native connection manager log in, each with its port.
fn infiniband_port_ids(config: &Config) -> BTreeSet<String> {
    let paths = config.exports.iter().flat_map(|export| &export.paths);
    let mut ids = BTreeSet::new();
    for portal in BTreeSet::from_iter(paths.map(|path| &path.portal)) {
        let Some(target) = &portal.infiniband else {
            continue;
        };
        for port in IbPort::toward(target, portal.source).unwrap_or_default() {
            let id = format_hex_id(&target.initiator_port_id(port.gid));
            ids.insert(format!("{id} from {}", port.name));
        }
    }
    ids
}

fn write_summary(
    out: &mut impl Write,
    path: &Path,
    config: &Config,
    identity: Option<HostIdentity>,
) -> io::Result<()> {
    let luns = config.targets.iter().map(|target| target.luns.len()).sum();
    writeln!(
        out,
        "{} is valid: {}, {} to discover, {} with {}",
        escape_path(path),
        count(config.exports.len(), "export"),
        count(config.discovers.len(), "portal"),
        count(config.targets.len(), "target"),
        count(luns, "LUN"),
    )?;
    let mut row = |label: &str, value: &str| writeln!(out, "  {label:<16}{value}");
    let (name, port_id) = match identity {
        Some(identity) => (Some(identity.initiator_name), Some(identity.srp_port_id)),
        None => (config.initiator.name.clone(), config.initiator.srp_port_id),
    };
    let (name, port_id) = (name.as_deref(), port_id.map(|id| format_hex_id(&id)));
    row("initiator name", &escape(name.unwrap_or("unknown")))?;
    row("SRP port ID", port_id.as_deref().unwrap_or("unknown"))?;
    for id in infiniband_port_ids(config) {
        row("on InfiniBand", &id)?;
    }
    row("state folder", &escape_path(&config.state_dir))?;
    row("control socket", &escape_path(&config.control))?;
    if config.has_exports() {
        for listen in &config.nbd.listen {
            row("NBD", &listen.to_string())?;
        }
    }
    if let Some(listen) = &config.metrics.listen {
        row("metrics", &format!("http://{listen}/metrics"))?;
    }
    for target in &config.targets {
        if target.listen.iter().any(|portal| portal.transport.is_srp()) {
            let guid = format_hex_id(&target.srp_guid);
            row("SRP target", &format!("{guid} is {}", target.name))?;
        }
    }
    Ok(())
}
