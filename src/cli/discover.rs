//! `iserd discover`: the targets and LUNs behind a portal, as a table, JSON or config.

use std::io::{self, Write};
use std::path::{self, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use serde::Serialize;

use super::tool::{LoginFlags, Outcome};
use crate::config::{LunAddress, Portal, SessionOptions, TargetName};
use crate::initiator::discovery::{Found, FoundTarget, find_targets, survey};
use crate::initiator::{Caller, Disk, Failure, Login};
use crate::proto::login::LoginError;
use crate::text::format_size;

#[derive(Args)]
pub struct Arguments {
    /// TRANSPORT://HOST[:PORT], or with /TARGET to look at that one alone, as SRP requires
    #[arg(value_parser = Portal::parse_with_target)]
    portal: (Portal, Option<TargetName>),
    /// Print JSON
    #[arg(long, conflicts_with = "toml")]
    json: bool,
    /// Print [[export]] sections for a config
    #[arg(long)]
    toml: bool,
    #[command(flatten)]
    login: LoginFlags,
}

#[derive(Serialize)]
struct Listing {
    targets: Vec<Target>,
}

#[derive(Serialize)]
struct Target {
    name: String,
    portals: Vec<String>,
    luns: Vec<Lun>,
    /// Why its LUNs are unknown.
    error: Option<String>,
}

#[derive(Serialize)]
struct Lun {
    lun: u16,
    size: u64,
    block_size: u32,
    read_only: bool,
    identity: Option<String>,
    paths: Vec<String>,
}

fn warn(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "warning: {message}");
}

/// An export checks each path's identity. That tells another server's disk apart only if it is unique.
fn paths_of(disk: &Disk, seen_at: &LunAddress, portals: &[Portal]) -> Vec<String> {
    let Some(ambiguity) = disk.nameplate.ambiguity() else {
        let through = |portal: &Portal| LunAddress {
            portal: portal.clone(),
            ..seen_at.clone()
        };
        return portals
            .iter()
            .map(|each| through(each).to_string())
            .collect();
    };
    let consequence = match portals {
        [_] => "a swapped disk would go unnoticed",
        _ => "the target's other portals may lead to other disks, and are left out of its paths",
    };
    warn(format_args!(
        "{seen_at} {ambiguity}, so {consequence}; {}",
        ambiguity.remedy()
    ));
    vec![seen_at.to_string()]
}

/// Looks through the first portal that lets us in.
async fn luns_of(
    caller: &Arc<Caller>,
    target: &FoundTarget,
    options: &SessionOptions,
) -> Result<Vec<Lun>, String> {
    let mut first_failure = None;
    for portal in &target.portals {
        let login = Login {
            caller: caller.clone(),
            portal: portal.clone(),
            target: target.name.clone(),
            options: options.clone(),
            session_id: caller.session_id(portal, &target.name, 0),
        };
        let disks = match survey(&login).await {
            Ok(disks) => disks,
            Err(failure) => {
                first_failure.get_or_insert(format!("{portal}/{}: {failure}", target.name));
                continue;
            }
        };
        let mut luns = Vec::new();
        for (lun, disk) in disks {
            let address = |portal: &Portal| LunAddress {
                portal: portal.clone(),
                target: target.name.clone(),
                lun,
            };
            match disk {
                Err(failure) => warn(format_args!("skipped {}: {failure}", address(portal))),
                Ok(disk) => luns.push(Lun {
                    lun,
                    paths: paths_of(&disk, &address(portal), &target.portals),
                    size: disk.capacity.size,
                    block_size: disk.capacity.block_size,
                    read_only: disk.mode.write_protected,
                    identity: disk.nameplate.identity.map(|identity| identity.text),
                }),
            }
        }
        return Ok(luns);
    }
    Err(first_failure.unwrap_or_default())
}

/// Many targets guard their sessions but not discovery, and then cannot prove themselves in it.
async fn targets_at(
    caller: &Caller,
    portal: &Portal,
    options: &SessionOptions,
) -> Result<Found, Failure> {
    match find_targets(caller, portal, options, options.chap.as_ref()).await {
        Err(failure) if failure.login == Some(LoginError::MutualChapSkipped) => {
            warn(format_args!(
                "{portal} does not authenticate discovery, so its list is unproven"
            ));
            find_targets(caller, portal, options, None).await
        }
        found => found,
    }
}

fn print_table(out: &mut impl Write, listing: &Listing) -> io::Result<()> {
    if listing.targets.is_empty() {
        writeln!(out, "no target is open to this initiator")?;
    }
    for target in &listing.targets {
        writeln!(out, "{}", target.name)?;
        for portal in &target.portals {
            writeln!(out, "  portal {portal}")?;
        }
        for lun in &target.luns {
            writeln!(
                out,
                "  LUN {:<4} {:>9}  blocks of {:<5} {}{}",
                lun.lun,
                format_size(lun.size),
                lun.block_size,
                lun.identity.as_deref().unwrap_or("no identity"),
                if lun.read_only { "  read-only" } else { "" }
            )?;
        }
    }
    Ok(())
}

fn chap_table(flags: &LoginFlags) -> io::Result<toml::Table> {
    let mut table = toml::Table::new();
    let mut add = |prefix: &str, user: &Option<String>, file: &Option<PathBuf>| {
        if let Some((user, file)) = user.as_deref().zip(file.as_ref()) {
            let file = path::absolute(file)?;
            table.insert(format!("{prefix}user"), user.into());
            table.insert(
                format!("{prefix}secret_file"),
                (&*file.to_string_lossy()).into(),
            );
        }
        io::Result::Ok(())
    };
    add("", &flags.user, &flags.secret_file)?;
    add("target_", &flags.target_user, &flags.target_secret_file)?;
    Ok(table)
}

fn print_config(out: &mut impl Write, listing: &Listing, flags: &LoginFlags) -> io::Result<()> {
    use toml::Value;
    let chap = chap_table(flags)?;
    for target in &listing.targets {
        for lun in &target.luns {
            writeln!(out, "[[export]]  # {}", format_size(lun.size))?;
            writeln!(
                out,
                "name = {}",
                Value::from(format!("{}/{}", target.name, lun.lun))
            )?;
            writeln!(out, "paths = {}", Value::from(lun.paths.clone()))?;
            if let Some(identity) = lun.identity.as_deref() {
                writeln!(out, "identity = {}", Value::from(identity))?;
            }
            if !chap.is_empty() {
                writeln!(out, "chap = {}", Value::from(chap.clone()))?;
            }
            writeln!(out)?;
        }
    }
    Ok(())
}

pub async fn run(arguments: Arguments) -> Outcome {
    let options = arguments.login.session_options()?;
    let caller = Arc::new(arguments.login.caller(Duration::ZERO)?);
    let (portal, named) = arguments.portal;
    let found = match named.clone() {
        Some(name) => vec![FoundTarget {
            name,
            portals: vec![portal],
        }],
        None => {
            let found = targets_at(&caller, &portal, &options).await;
            let found = found.map_err(|failure| format!("{portal}: {failure}"))?;
            found.warnings.iter().for_each(warn);
            found.targets
        }
    };

    let mut listing = Listing {
        targets: Vec::new(),
    };
    for target in found {
        let (luns, error) = match luns_of(&caller, &target, &options).await {
            Ok(luns) => (luns, None),
            Err(cause) if named.is_some() => return Err(cause.into()),
            Err(cause) => {
                warn(format_args!("skipped the LUNs of {cause}"));
                (Vec::new(), Some(cause))
            }
        };
        listing.targets.push(Target {
            name: target.name.to_string(),
            portals: target.portals.iter().map(Portal::to_string).collect(),
            luns,
            error,
        });
    }

    let out = &mut io::stdout().lock();
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&listing)?)?;
    } else if arguments.toml {
        print_config(out, &listing, &arguments.login)?;
    } else {
        print_table(out, &listing)?;
    }
    Ok(ExitCode::SUCCESS)
}
