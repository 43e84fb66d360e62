//! `iserd status`: what the daemon serves, and what is wrong with it.

use std::io::{self, Write};
use std::time::Duration;

use clap::Args;

use super::control::DaemonFlags;
use super::table::TextTable;
use super::tool::Outcome;
use super::wait;
use crate::config::parse_duration;
use crate::control::health::{Cause, Health, Problem, Time, summary, with_source};
use crate::control::limits::Limits;
use crate::control::status::{
    Address, Discovery, Export, GatewayRole, Ownership, Path, SecretInUse, State, Status, Target,
};
use crate::control::{Request, client};
use crate::text::format_size;

/// 1 means that the daemon could not be asked, and 2 a mistake on the command line.
pub const NOT_HEALTHY: u8 = 3;

#[derive(Args)]
pub struct Arguments {
    /// Only this export, target or TARGET/LUN. The exit status then covers nothing else
    name: Option<String>,
    /// Wait this long, such as 30s, until it is healthy
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    wait: Option<Duration>,
    #[command(flatten)]
    flags: DaemonFlags,
}

fn access(read_only: bool) -> &'static str {
    if read_only { "ro" } else { "rw" }
}

/// Adds a line below the text of the last part.
fn detail(table: &mut TextTable, text: String) {
    table.note(&format!("{:21}{text}", ""));
}

/// Adds the line for one part of an export or a target.
fn part(table: &mut TextTable, kind: &str, state: impl ToString, what: &str) {
    table.note(&format!("  {kind:<9} {:<8} {what}", state.to_string()));
}

/// Adds a problem's lines, of which `head` adds the first. A next step follows a message's last semicolon.
fn describe(table: &mut TextTable, problem: &Problem, head: impl Fn(&mut TextTable, &str)) {
    let (words, message) = (problem.cause.words(), &*problem.message);
    let mut next_step = None;
    match problem.cause {
        // The part's state has given the cause, and its error may quote a peer.
        Cause::Down | Cause::Starting => head(table, message),
        _ => {
            let split = message.rsplit_once("; ");
            next_step = split.map(|(_, step)| step);
            let what = split.map_or(message, |(what, _)| what);
            head(table, &format!("{words}: {what}"));
        }
    }
    detail(table, problem.times(Time::now()));
    if let Some(step) = next_step {
        detail(table, format!("next step: {step}"));
    }
}

/// Adds the errors of the last part, each with its time.
fn errors(table: &mut TextTable, state: State, health: &Health, last_error: &Option<String>) {
    let label = |lasts| if lasts { "error" } else { "last error" };
    for problem in &health.problems {
        describe(table, problem, |table, text| match problem.cause {
            Cause::Starting => detail(table, text.into()),
            _ => detail(table, format!("{}: {text}", label(problem.lasts()))),
        });
    }
    // An earlier release's daemon gives no problems.
    let is_told = (health.problems.iter()).any(|problem| problem.cause == Cause::Down);
    if let Some(error) = last_error.as_ref().filter(|_| !is_told) {
        detail(table, format!("{}: {error}", label(!state.is_good())));
    }
}

/// Adds the problems of an export or of the daemon, ahead of any parts.
fn own_problems(table: &mut TextTable, problems: &[Problem]) {
    for problem in problems {
        let when = if problem.lasts() { "now" } else { "over" };
        describe(table, problem, |table, text| {
            part(table, "problem", when, text)
        });
    }
}

/// Adds the limits of the last row or part.
fn limits(table: &mut TextTable, limits: Limits) {
    if limits.is_set() {
        detail(table, format!("limited to {limits}"));
    }
}

fn addresses<'a>(table: &mut TextTable, kind: &str, all: impl IntoIterator<Item = &'a Address>) {
    for each in all {
        part(table, kind, each.state, &each.url);
        errors(table, each.state, &each.health, &each.last_error);
    }
}

fn path(table: &mut TextTable, path: &Path) {
    let address = &path.address;
    let what = with_source(&address.url, &path.source);
    part(table, "path", address.state, &what);
    errors(table, address.state, &address.health, &address.last_error);
    if let Some(rdma) = path.rdma.as_ref().filter(|_| address.state.is_good()) {
        let since = (rdma.fallback.as_ref()).map(|cause| format!(", since {cause}"));
        let text = format!("on {}, keys {}", rdma.device, rdma.keys);
        detail(table, text + &since.unwrap_or_default());
    }
}

fn export_table(table: &mut TextTable, exports: &[Export]) {
    table.row(&["EXPORT", "STATE", "SIZE", "MODE", "CLIENTS", "DEVICE"]);
    for export in exports {
        let device = export.device.as_ref();
        table.row(&[
            &export.name,
            &export.state.to_string(),
            &export.size.map_or("-".into(), format_size),
            access(export.read_only),
            &export.clients.to_string(),
            device.and_then(|it| it.node.as_deref()).unwrap_or("-"),
        ]);
        limits(table, export.limits);
        own_problems(table, &export.health.problems);
        export.paths.iter().for_each(|each| path(table, each));
        if let Some(it) = &export.registration {
            let state = it.fenced.as_ref().map_or("up", |_| "fenced");
            part(table, "key", state, &it.key.to_string());
        }
        if let Some(it) = device {
            part(table, "device", it.state, &it.link);
            errors(table, it.state, &it.health, &it.last_error);
            it.notes.iter().for_each(|it| detail(table, it.clone()));
        }
        if let Some(it) = &export.socket {
            part(table, "socket", it.state, &it.path);
            errors(table, it.state, &it.health, &it.last_error);
        }
    }
}

/// Lists only the targets that are not healthy. The others appear through their exports.
fn discovery_table(table: &mut TextTable, sections: &[Discovery]) {
    table.note("DISCOVERY");
    for section in sections {
        addresses(table, "portal", [&section.portal]);
        let is_troubled = |each: &&Address| !each.state.is_good() || each.health.cause().is_some();
        addresses(table, "target", section.targets.iter().filter(is_troubled));
    }
}

fn ownership(Ownership { role, owner }: Ownership) -> String {
    match (role, owner) {
        (GatewayRole::Owner, _) => "owned here".into(),
        (GatewayRole::Standby, Some(group)) => format!("standby for portal group {group}"),
        (GatewayRole::Standby, None) => "standby".into(),
        (GatewayRole::TakingOver, _) => "taking over".into(),
        (GatewayRole::Unavailable, _) => "unavailable here".into(),
    }
}

fn target_table(table: &mut TextTable, targets: &[Target]) {
    table.row(&["TARGET", "LUNS", "SESSIONS"]);
    for target in targets {
        let (luns, sessions) = (target.luns.len(), target.initiators.len());
        table.row(&[&target.name, &luns.to_string(), &sessions.to_string()]);
        let state = target.state();
        if !state.is_good() || !target.health.problems.is_empty() {
            let verb = if state.is_good() { "was" } else { "is" };
            part(table, "logins", state, &format!("a secret {verb} missing"));
            errors(table, state, &target.health, &target.last_error);
        }
        addresses(table, "portal", &target.portals);
        for lun in &target.luns {
            let store = (lun.rbd.as_ref().map(|image| format!("rbd:{image}")))
                .unwrap_or_else(|| lun.path.as_deref().unwrap_or("memory").into());
            let facts = [
                Some(store),
                lun.size.map(format_size),
                lun.gateway.map(ownership),
            ];
            let what = Vec::from_iter(facts.into_iter().flatten()).join(", ");
            let kind = format!("LUN {}", lun.lun);
            part(table, &kind, lun.state, &what);
            limits(table, lun.limits);
            errors(table, lun.state, &lun.health, &lun.last_error);
        }
        for each in &target.initiators {
            let mode = access(each.read_only);
            table.note(&format!("  initiator {mode:<8} {}", each.name));
            detail(table, format!("from {} to {}", each.address, each.portal));
            let own = target.statistics.iter().find(|it| it.name == each.name);
            limits(table, own.map(|it| it.limits).unwrap_or_default());
            match each.secret {
                Some(SecretInUse::Old) => detail(table, "logged in with the old secret".into()),
                Some(SecretInUse::Retired) => detail(
                    table,
                    "logged in with a secret that is no longer accepted".into(),
                ),
                _ => {}
            }
        }
    }
}

fn daemon_table(table: &mut TextTable, problems: &[Problem]) {
    table.note("DAEMON");
    own_problems(table, problems);
}

/// Empty if there are no items, and otherwise it ends with a blank line.
fn render<T>(items: &[T], fill: fn(&mut TextTable, &[T])) -> String {
    let mut table = TextTable::default();
    if !items.is_empty() {
        fill(&mut table, items);
        table.note("");
    }
    table.lines().map(|line| line + "\n").collect()
}

fn write_tables(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let tables = render(&status.exports, export_table)
        + &render(&status.discovery, discovery_table)
        + &render(&status.targets, target_table)
        + &render(&status.problems, daemon_table);
    let verdict = match summary(&status.faults()) {
        None if tables.is_empty() => "nothing is configured".into(),
        None => "everything is up".into(),
        Some(faults) => format!("not healthy: {faults}"),
    };
    writeln!(out, "{tables}iserd {}: {verdict}", status.version)
}

pub async fn run(arguments: Arguments) -> Outcome {
    let socket = arguments.flags.socket.path()?;
    let request = (arguments.name).map_or(Request::Status, |name| Request::StatusOf { name });
    let status = match arguments.wait {
        Some(time) => wait::poll(&socket, &request, time, |status| status.healthy).await?,
        None => client::ask(&socket, &request).await?,
    };
    let mut out = io::BufWriter::new(io::stdout().lock());
    if arguments.flags.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&status)?)?;
    } else {
        write_tables(&mut out, &status)?;
    }
    out.flush()?;
    Ok(if status.healthy { 0 } else { NOT_HEALTHY }.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_of_the_first_release_is_still_understood() {
        let sent = r#"{"version": "0.1.0", "healthy": false, "discovery": [], "exports": [
            {"name": "data", "state": "up", "size": 512, "block_size": 512, "identity": null,
             "read_only": false, "clients": 0, "device": null, "paths": [
                {"url": "iscsi://a/t/1", "state": "active", "last_error": "reset", "source": null, "rdma": null},
                {"url": "iscsi://b/t/1", "state": "down", "last_error": "refused", "source": null, "rdma": null}]}],
            "targets": [{"name": "t", "last_error": null, "portals": [], "initiators": [], "luns": [
                {"lun": 1, "state": "down", "path": null, "size": null, "block_size": null, "last_error": "gone"}]}]}"#;
        let mut shown = Vec::new();
        write_tables(&mut shown, &serde_json::from_str(sent).unwrap()).unwrap();
        let shown = String::from_utf8(shown).unwrap();
        for line in [
            "  last error: reset\n",
            "  error: refused\n",
            "  error: gone\n",
            "not healthy: export data, path iscsi://b/t/1: down (and 1 other part)\n",
        ] {
            assert!(shown.contains(line), "{shown}");
        }
    }
}
