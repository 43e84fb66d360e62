//! Reading the config again, and applying it to the running daemon.

use std::path::Path;
use std::time::Duration;

use tokio::time::timeout;

use super::{Daemon, Sources, changed_parts, logging, process};
use crate::blocking;
use crate::config::{Added, Config};
use crate::control::{Answer, Done};
use crate::state::{ConfigReader, HostIdentity, load_config};
use crate::target::TargetStatus;
use crate::text::escape_path;

/// The config, or a secret that it names, may lie on a file system that hangs.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(30);

async fn read(path: &Path) -> Answer<(Config, Added)> {
    let file = path.to_owned();
    match timeout(
        READ_TIMEOUT,
        blocking::run(move || load_config(&file, ConfigReader::Reload)),
    )
    .await
    {
        Ok(loaded) => loaded.map_err(|errors| errors.to_string()),
        Err(_) => Err(format!(
            "could not read {} and its secret files in {READ_TIMEOUT:?}",
            escape_path(path)
        )),
    }
}

fn check_fixed_settings(old: &Config, new: &Config) -> Answer<()> {
    let (was, now) = (&old.engine, &new.engine);
    let port_id_differs = old.initiator.srp_port_id != new.initiator.srp_port_id;
    let buffer_differs = old.initiator.buffer != new.initiator.buffer;
    let changes = [
        ("`state_dir`", old.state_dir != new.state_dir),
        ("`control`", old.control != new.control),
        ("`reactors` under [engine]", was.reactors != now.reactors),
        ("`cpus` under [engine]", was.cpus != now.cpus),
        ("`poll` under [engine]", was.poll != now.poll),
        ("`srp_port_id` under [initiator]", port_id_differs),
        ("`buffer` under [initiator]", buffer_differs),
    ];
    let refuse = |(key, _)| {
        format!("{key} cannot change while iserd runs; change it back, or restart iserd")
    };
    let refusals = Vec::from_iter(changes.into_iter().filter(|change| change.1).map(refuse));
    if refusals.is_empty() {
        Ok(())
    } else {
        Err(refusals.join("\n"))
    }
}

/// One for each LUN with an error, and for each portal that is down.
pub(super) fn target_warnings(target: &TargetStatus) -> impl Iterator<Item = String> {
    let name = &target.name;
    let luns = (target.luns.iter())
        .filter_map(move |lun| Some(format!("{name} LUN {}: {}", lun.id, lun.error.as_ref()?)));
    let down = target.portals.iter().filter(|portal| !portal.listening);
    luns.chain(down.filter_map(|it| Some(format!("{}: {}", it.portal, it.last_error.as_ref()?))))
}

impl Daemon {
    /// `None` if the config leaves the initiator name as it is.
    async fn new_identity(&self, old: &Config, new: &Config) -> Answer<Option<HostIdentity>> {
        if old.initiator.name == new.initiator.name {
            return Ok(None);
        }
        let (folder, configured) = (new.state_dir.clone(), new.initiator.clone());
        let identity = blocking::run(move || HostIdentity::peek(&folder, &configured)).await;
        let identity = identity.map_err(|cause| cause.to_string())?;
        let checked = self.initiator.check_name(&identity);
        checked.map_err(|failure| failure.message)?;
        Ok(Some(identity))
    }

    pub(super) async fn reload(&mut self, sources: &mut Sources) -> Answer<Done> {
        let (path, running) = (&sources.path, &mut sources.config);
        let checked = async {
            let (config, added) = read(path).await?;
            check_fixed_settings(running, &config)?;
            let identity = self.new_identity(running, &config).await?;
            let prepared = self.prepare(&config, None).await;
            let prepared = prepared.map_err(|cause| cause.to_string())?;
            Answer::Ok((config, added, identity, prepared))
        };
        let refused = |causes| format!("{causes}\nthe reload was refused, and nothing has changed");
        let (config, added, identity, prepared) = checked.await.map_err(refused)?;
        if config.has_exports() && !running.has_exports() {
            blocking::run(process::guard_against_deadlock).await;
        }
        let parts = changed_parts::of_config(running, &config);
        (*running, sources.added) = (config, added);

        logging::adjust(&running.log);
        if let Some(identity) = identity {
            self.initiator.set_name(identity);
        }
        let served = self.commit(running, prepared).await;
        let mut warnings = Vec::from_iter(running.warnings.iter().map(ToString::to_string));
        warnings.extend(self.devices.attach_configured(running).await);
        warnings.extend(
            self.targets
                .watch()
                .status()
                .await
                .iter()
                .flat_map(target_warnings),
        );
        let partly = |cause| format!("{cause}\nthe rest of the config has been applied");
        warnings.extend(served.map_err(partly)?);
        Ok(Done {
            message: format!("reloaded {}", escape_path(path)),
            warnings,
            changed: None,
            parts: Some(parts),
        })
    }
}
