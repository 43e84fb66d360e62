//! Adding, changing and removing one object by command.
//!
//! Each change is checked and prepared, then recorded, and only then applied. So a refusal leaves no trace,
//! and a daemon that dies after the record was written applies the change at its next start.

use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use tokio::time::timeout;
use tracing::info;

use super::reload::{READ_TIMEOUT, target_warnings};
use super::{Daemon, Error, Sources, changed_parts, logging, process};
use crate::config::{Config, Draft, Edit, Export, Object, ObjectName, Outcome, Target};
use crate::control::health::Part;
use crate::control::{Answer, Done};
use crate::text::quote;
use crate::{attach, blocking, nbd, socket, target};

/// For a look at a store's path.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// What is left of a change once the next one may begin.
pub type Completion = BoxFuture<'static, Answer<Done>>;

/// Dropping it undoes the preparations.
enum Prepared {
    Export {
        nbd: nbd::PreparedSockets,
        socket: nbd::PreparedExportSockets,
        device: attach::DetachedDevices,
    },
    Target(target::PreparedTargets),
}

pub(super) fn lun_of(name: &ObjectName) -> Option<u16> {
    match name {
        ObjectName::Lun { id, .. } => Some(*id),
        _ => None,
    }
}

fn parts_of(edit: &Edit, config: &Config) -> Vec<Part> {
    match (&edit.outcome, lun_of(&edit.name)) {
        _ if edit.object.is_none() => Vec::new(),
        (Outcome::Export(name, new), _) => Vec::from_iter(
            new.iter()
                .flat_map(|new| changed_parts::of_export(config.export(name), new)),
        ),
        (Outcome::Target(name, _), Some(id)) => vec![changed_parts::of_lun(name, id)],
        (Outcome::Target(name, _), None) => vec![Part::Target {
            target: name.clone(),
        }],
    }
}

impl Daemon {
    pub(super) async fn validate(&self, sources: &Sources, object: Object) -> Answer<Edit> {
        let record_of = |name: &_| self.state.object_file(name);
        let draft = Draft::put(
            object,
            (&sources.config, &sources.added),
            &sources.path,
            record_of,
        )?;
        let edit = timeout(READ_TIMEOUT, blocking::run(move || draft.validate())).await;
        edit.map_err(|_| format!("could not read the secret files in {READ_TIMEOUT:?}"))?
    }

    async fn prepare_export(
        &self,
        config: &Config,
        name: &str,
        new: Option<&Export>,
    ) -> Result<Prepared, Error> {
        new.map_or(Ok(()), |new| self.initiator.check_export(new))?;
        let has_others = config.exports.iter().any(|other| other.name != name);
        let has_exports = new.is_some() || has_others || !config.discovers.is_empty();
        let socket = new.and_then(|new| new.socket.as_ref());
        Ok(Prepared::Export {
            nbd: self.prepare_nbd(config, has_exports).await?,
            socket: self.sockets.prepare_export(name, socket).await?,
            device: (self
                .devices
                .prepare_export(name, new, &config.discovers)
                .await)
                .map_err(Error::InUse)?,
        })
    }

    pub(super) async fn prepare_target(
        &self,
        name: &str,
        new: Option<&Target>,
        lun: Option<u16>,
    ) -> Answer<target::PreparedTargets> {
        let prepared = self
            .targets
            .prepare_target(name, new.map(|it| self.as_listed(it)), lun);
        prepared.await.map_err(|cause| cause.to_string())
    }

    async fn prepare_edit(&self, config: &Config, edit: &Edit) -> Answer<Prepared> {
        match &edit.outcome {
            Outcome::Export(name, new) => {
                let prepared = self.prepare_export(config, name, new.as_ref()).await;
                prepared.map_err(|cause| cause.to_string())
            }
            Outcome::Target(name, new) => {
                let prepared = self.prepare_target(name, new.as_ref(), lun_of(&edit.name));
                prepared.await.map(Prepared::Target)
            }
        }
    }

    /// From here on the change outlasts a crash.
    pub(super) async fn record(&self, sources: &Sources, edit: &Edit) -> Answer<()> {
        let (state, name, object) = (self.state.clone(), edit.name.clone(), edit.object.clone());
        let earlier = sources.added.get(&name).cloned();
        let parts = match &name {
            ObjectName::Target { name } if object.is_none() => {
                Vec::from_iter(sources.added.parts_of(name).map(|(part, _)| part.clone()))
            }
            _ => Vec::new(),
        };
        let write = move || match (object, earlier) {
            (Some(object), earlier) => state.write_object(&name, object, earlier),
            (None, Some(earlier)) => state.remove_object(&name, earlier, parts),
            (None, None) => Ok(()),
        };
        blocking::run(write)
            .await
            .map_err(|cause| cause.to_string())
    }

    /// A missing file that was served before is usually out of reach, and is not created anew. But whoever
    /// adds a LUN with a size asks for a file, unless hosts would take that for the old disk. A failure shows
    /// once the LUN is opened.
    async fn expect_new_store(&self, edit: &Edit) {
        let (Outcome::Target(_, Some(target)), Some(id)) = (&edit.outcome, lun_of(&edit.name))
        else {
            return;
        };
        let lun = target.luns.iter().find(|lun| lun.id == id);
        let lun = lun.filter(|it| it.size.is_some() && !it.read_only && !it.has_fixed_identity());
        if let Some(path) = lun.and_then(|lun| lun.path.as_deref()).map(Path::to_owned) {
            let state = self.state.clone();
            let expect = blocking::run_apart(move || target::lun::expect_new_store(&state, &path));
            let _ = timeout(STORE_TIMEOUT, expect).await;
        }
    }

    /// Prepares, records and applies it. Even what does not differ is applied, which retries what has failed.
    async fn make(
        &mut self,
        sources: &mut Sources,
        edit: Edit,
        message: String,
    ) -> Answer<Completion> {
        let prepared = self.prepare_edit(&sources.config, &edit).await?;
        if edit.differs {
            if sources.added.get(&edit.name).is_none() {
                self.expect_new_store(&edit).await;
            }
            self.record(sources, &edit).await?;
            info!("{message}");
        }
        let mut done = Done {
            message,
            warnings: edit.warnings.clone(),
            changed: Some(edit.differs),
            parts: Some(parts_of(&edit, &sources.config)),
        };
        let (name, had_exports) = (edit.name.clone(), sources.config.has_exports());
        let is_removal = edit.object.is_none();
        let affects_others = sources.added.commit(edit, &mut sources.config);
        let config = &sources.config;
        let mut closed = ready(true).boxed();
        match (prepared, &name) {
            (
                Prepared::Export {
                    nbd,
                    socket,
                    device,
                },
                ObjectName::Export { name },
            ) => {
                if !had_exports {
                    blocking::run(process::guard_against_deadlock).await;
                }
                device.commit();
                let export = config.export(name);
                match export {
                    None => closed = self.initiator.remove(name).boxed(),
                    Some(export) if !affects_others => self.initiator.put(export),
                    Some(_) => {}
                }
                if affects_others {
                    self.initiator.apply(&config.exports, &config.discovers);
                }
                done.warnings.extend(self.sockets.commit(socket).await);
                self.nbd.commit(nbd).await;
                export.inspect(|export| self.devices.start(export));
                socket::wait_for_removals().await;
            }
            (Prepared::Export { .. }, _) => unreachable!("only an export is prepared as one"),
            (Prepared::Target(prepared), _) => {
                logging::expect_targets(config.targets.len());
                let served = self.targets.commit(prepared).await;
                let failure = served.map_or_else(Some, |unflushed| unflushed.into_iter().next());
                if let Some(cause) = failure {
                    return Err(format!("{}, but {cause}", done.message));
                }
                if !is_removal && !matches!(name, ObjectName::Allow { .. }) {
                    let (watch, target) = (self.targets.watch(), name.target().unwrap_or_default());
                    let status = watch.status_of(target, lun_of(&name)).await;
                    done.warnings
                        .extend(status.iter().flat_map(target_warnings));
                }
            }
        }
        let finish = closed.map(|is_clean| match is_clean {
            true => Ok(done),
            false => Err(format!(
                "{}, but its target has not confirmed that every write is stored; see the daemon's log",
                done.message
            )),
        });
        Ok(finish.boxed())
    }

    pub(super) async fn add(
        &mut self,
        sources: &mut Sources,
        object: Object,
        replace: bool,
    ) -> Answer<Completion> {
        let settings = object.settings.clone();
        let edit = self.validate(sources, object).await?;
        let name = &edit.name;
        let message = match sources.added.get(name) {
            None => format!("added {name}"),
            Some(_) if !edit.differs => format!("{name} is as asked already"),
            Some(_) if replace => format!("changed {name}"),
            Some(earlier) => {
                let keys = earlier
                    .settings
                    .differences(&settings)
                    .into_iter()
                    .map(quote);
                let keys = Some(Vec::from_iter(keys).join(", ")).filter(|keys| !keys.is_empty());
                let keys = keys.unwrap_or_else(|| "the spelling of its name".into());
                return Err(format!(
                    "{name} exists with other settings, which differ in {keys}; to change them, add --replace"
                ));
            }
        };
        if let (ObjectName::Export { name: export }, None) = (name, sources.added.get(name))
            && self.initiator.export(export).is_some()
        {
            return Err(format!(
                "{name} exists already, since discovery has found it; choose another name"
            ));
        }
        sources.added.check(&edit)?;
        self.make(sources, edit, message).await
    }

    pub(super) async fn remove(
        &mut self,
        sources: &mut Sources,
        name: ObjectName,
    ) -> Answer<Completion> {
        let mut edit = Edit::remove(&name, &sources.config, &sources.added)?;
        let name = &edit.name;
        if edit.differs {
            let message = format!("removed {name}");
            return self.make(sources, edit, message).await;
        }
        let mut warnings = std::mem::take(&mut edit.warnings);
        match name {
            ObjectName::Export { name: export } if self.initiator.export(export).is_some() => {
                return Err(format!(
                    "{name} comes from a [[discover]] section; take its LUN away on the target, or remove that section"
                ));
            }
            // A mistyped target must not pass for a denial.
            ObjectName::Lun { target, .. } | ObjectName::Allow { target, .. } => {
                warnings.extend(sources.config.require_target(target).err());
            }
            _ => {}
        }
        let done = Done {
            message: format!("{name} does not exist, so nothing has changed"),
            warnings,
            changed: Some(false),
            parts: Some(Vec::new()),
        };
        Ok(ready(Ok(done)).boxed())
    }
}
