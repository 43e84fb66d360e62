//! Enlarging a LUN by command.
//!
//! Unlike other changes, this is applied before it is recorded. A size that its store cannot have would keep
//! the LUN from opening after a restart, while a store that has grown is served whole anyway.

use super::objects::lun_of;
use super::{Daemon, Sources, changed_parts};
use crate::config::{ObjectName, Outcome, Target};
use crate::control::{Answer, Done};
use crate::target::LunStatus;
use crate::text::format_size;

impl Daemon {
    async fn lun_status(&self, target: &str, id: u16) -> Answer<LunStatus> {
        let status = self.targets.watch().status_of(target, Some(id)).await;
        Ok(status
            .and_then(|mut it| it.luns.pop())
            .ok_or("there is no such LUN")?)
    }

    /// Returns the LUN's size, or why it does not have the one that `target` asks for.
    async fn serve_lun(&mut self, target: &Target, id: u16) -> Answer<u64> {
        let prepared = self
            .prepare_target(&target.name, Some(target), Some(id))
            .await?;
        self.targets
            .commit(prepared)
            .await
            .map_err(|cause| cause.to_string())?;
        let lun = self.lun_status(&target.name, id).await?;
        lun.error.map_or(Ok(lun.size), Err)
    }

    pub(super) async fn resize(
        &mut self,
        sources: &mut Sources,
        name: ObjectName,
        size: Option<u64>,
    ) -> Answer<Done> {
        let name = name.normalized().map_err(|invalid| invalid.to_string())?;
        let (target, id) = (
            name.target().unwrap_or_default(),
            lun_of(&name).unwrap_or_default(),
        );
        let old = sources.config.require_target(target)?.clone();
        let refused = |cause| format!("cannot resize {name}: {cause}");
        let before = self.lun_status(target, id).await.map_err(refused)?.size;
        let after = match size {
            None => self.serve_lun(&old, id).await.map_err(refused)?,
            Some(size) if size < before => {
                let before = format_size(before);
                return Err(refused(format!(
                    "it has {before}, and iserd never shrinks a LUN"
                )));
            }
            Some(size) => self
                .enlarge(sources, &name, &old, size)
                .await
                .map_err(refused)?,
        };
        let message = format!("{name} has {}", format_size(after));
        Ok(Done {
            message,
            warnings: Vec::new(),
            changed: Some(after != before),
            parts: Some(vec![changed_parts::of_lun(target, id)]),
        })
    }

    async fn enlarge(
        &mut self,
        sources: &mut Sources,
        name: &ObjectName,
        old: &Target,
        size: u64,
    ) -> Answer<u64> {
        let mut object = sources.added.get(name).cloned().ok_or(
            "it is in the config; raise its `size` there and reload, or enlarge its store and give no size here",
        )?;
        object.settings.0.insert("size".into(), size.into());
        let (edit, id) = (
            self.validate(sources, object).await?,
            lun_of(name).unwrap_or_default(),
        );
        let Outcome::Target(_, Some(new)) = &edit.outcome else {
            unreachable!("a valid LUN has a target");
        };
        let served = self
            .serve_lun(new, id)
            .await
            .and_then(|served| match served < size {
                true => Err("its store has not answered, and may still grow".into()),
                false => Ok(served),
            });
        let recorded = match &served {
            Ok(_) => self.record(sources, &edit).await,
            Err(cause) => Err(cause.clone()),
        };
        if let Err(cause) = recorded {
            let _ = self.serve_lun(old, id).await;
            return Err(cause);
        }
        sources.added.commit(edit, &mut sources.config);
        served
    }
}
