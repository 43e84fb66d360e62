//! Keeps a change of `allow` from putting another disk behind a number that a session uses.
//!
//! The core raises unit attentions for such a change, but Linux only logs them, and goes on writing the
//! old disk's blocks to that number. A new login would not make it look again either.

use super::{Registry, of_target};
use crate::config::{InitiatorId, Target};

#[derive(Debug, thiserror::Error)]
#[error(
    "{initiator} is logged in to {target}, and its number {number} would change from LUN {old} to LUN {new}, which it may not notice; choose another number, or first take this one out of its `luns`, reload, and remove the disk on that host"
)]
pub struct NumberInUse {
    initiator: InitiatorId,
    target: String,
    number: u16,
    old: u16,
    new: u16,
}

impl Registry {
    /// Call it before `target` is published.
    pub fn check_numbers(&self, target: &Target) -> Result<(), NumberInUse> {
        let tables = self.tables();
        let running = tables.targets.get(&target.name).map(|it| &it.config);
        let Some(running) = running.filter(|it| it.allow != target.allow) else {
            return Ok(());
        };
        // `None`: there is no such LUN. `Some(None)`: memory.
        let store = |target: &Target, id| {
            let lun = target.luns.iter().find(|lun| lun.id == id)?;
            Some(lun.path.clone())
        };
        let is_another_disk = |old, new| {
            let differs = |now: Option<_>| now.is_none() || Some(now) != store(running, old);
            old != new && store(target, new).is_some_and(differs)
        };
        for (_, session) in tables.sessions.range(of_target(&target.name)) {
            let allow = session.request.caller().entry(target).ok();
            let Some(allow) = allow.filter(|_| !session.is_terminated()) else {
                continue;
            };
            for (&number, &old) in &session.luns {
                if let Some(new) = allow.lun_at(number).filter(|&it| is_another_disk(old, it)) {
                    return Err(NumberInUse {
                        initiator: session.request.initiator.clone(),
                        target: target.name.clone(),
                        number,
                        old,
                        new,
                    });
                }
            }
        }
        Ok(())
    }
}
