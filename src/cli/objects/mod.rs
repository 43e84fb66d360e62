//! `iserd export`, `lun` and `target`: adding and removing objects in the running daemon.

pub mod export;
pub mod lun;
mod settings;
pub mod target;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Args;

use self::settings::{OtherKeys, Settings};
use super::control::{DaemonFlags, WaitFlag};
use super::tool::Outcome;
use crate::config::{self, Object, ObjectName};
use crate::control::{Change, Request, client};
use crate::text::escape;

#[derive(Args)]
#[command(next_help_heading = None)]
pub struct AddFlags {
    #[command(flatten)]
    other_keys: OtherKeys,
    /// If it exists with other settings, give it these. What you leave out returns to its default
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    common: DaemonFlags,
}

impl AddFlags {
    async fn add(self, object: ObjectName, mut settings: Settings, wait: WaitFlag) -> Outcome {
        self.other_keys.add_to(&mut settings)?;
        let change = Change::Add {
            object,
            settings: config::Settings(settings.0),
            replace: self.replace,
        };
        self.common.change(change, wait).await
    }
}

async fn remove(object: ObjectName, flags: DaemonFlags) -> Outcome {
    (flags.change(Change::Remove { object }, WaitFlag::default())).await
}

async fn list(flags: DaemonFlags, is_wanted: fn(&ObjectName) -> bool) -> Outcome {
    let mut objects: Vec<Object> = client::ask(&flags.socket.path()?, &Request::Objects).await?;
    objects.retain(|object| is_wanted(&object.name));
    let mut out = io::BufWriter::new(io::stdout().lock());
    if flags.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&objects)?)?;
    } else {
        for Object { name, settings } in objects {
            writeln!(out, "{name}")?;
            for (key, value) in settings.0 {
                writeln!(out, "  {}", escape(&format!("{key} = {value}")))?;
            }
        }
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
