//! Matches running exports to the new desired ones, so that their clients stay connected.

use std::collections::BTreeMap;
use std::sync::Arc;

use tracing::info;

use super::Reconciler;
use super::discovered::PolledSection;
use super::joining::{NamedExport, plain_key};
use crate::config::{self, Discover, LunAddress};
use crate::initiator::export::{Running, is_continued};
use crate::initiator::view::Export;

fn continues_as(running: &Running, new: &NamedExport) -> bool {
    let old = &running.plan.borrow().config;
    is_continued(old, &new.config) || (new.follows_identity && old.identity == new.config.identity)
}

impl Reconciler {
    /// Each running export with the settings that it is to have, which its view may not show yet, and whether
    /// discovery made it.
    pub fn plans(&self) -> impl Iterator<Item = (Arc<config::Export>, &Export, bool)> {
        self.running.iter().map(|(name, running)| {
            let config = running.plan.borrow().config.clone();
            (config, &running.export, self.is_discovered(name))
        })
    }

    /// A path may have logged in with its target's name in lower case. If the user then corrects the
    /// config to that spelling, the old path is kept, and with it its session and its clients.
    pub(super) fn undo_respelling(&self, new: &config::Export) -> config::Export {
        let mut new = new.clone();
        let Some(running) = self.running.get(&new.name) else {
            return new;
        };
        let plan = running.plan.borrow();
        for (old, session) in plan.config.paths.iter().zip(&plan.sessions) {
            let corrected = LunAddress {
                target: old.target.in_lower_case(),
                ..old.clone()
            };
            if session.is_respelled()
                && let Some(path) = (new.paths.iter_mut())
                    .find(|path| **path == corrected && !path.target.is_certain)
            {
                *path = old.clone();
            }
        }
        new
    }

    /// The settings that the running export of this name would have under a new config.
    pub fn successor(
        &self,
        name: &str,
        exports: &[config::Export],
        sections: &[Discover],
    ) -> Option<config::Export> {
        let old = self
            .running
            .get(self.own_name(name))?
            .plan
            .borrow()
            .config
            .clone();
        let is_discovered = self.is_discovered(&old.name);
        let has_name = |new: &&config::Export| {
            new.name == name
                || NamedExport::aliases_of(new)
                    .iter()
                    .any(|alias| alias == name)
        };
        if let Some(new) = exports
            .iter()
            .filter(has_name)
            .min_by_key(|new| new.name != name)
        {
            return Some(self.undo_respelling(new)).filter(|new| is_continued(&old, new));
        }
        let found_it = |each: &&PolledSection| {
            old.paths.iter().any(|path| {
                let plain = plain_key(&path.target, path.lun);
                each.lists(path) && (is_discovered || name == plain || name == plain.to_lowercase())
            })
        };
        let finders = Vec::from_iter(
            self.sections
                .iter()
                .filter(found_it)
                .map(|each| &each.section.portal),
        );
        let (attach, options) = match sections
            .iter()
            .find(|section| finders.contains(&&section.portal))
        {
            Some(section) => (section.attach, &section.options),
            // Its target has vanished, and it stays while it is in use.
            None if finders.is_empty() && !sections.is_empty() && is_discovered => (
                old.attach && sections.iter().any(|it| it.attach),
                &old.options,
            ),
            None => return None,
        };
        Some(config::Export {
            attach,
            socket: None,
            identity: None,
            options: options.clone(),
            ..(*old).clone()
        })
    }

    /// Makes these the desired exports. Returns the running exports that continue, under their new names,
    /// and those that end.
    pub(super) fn carry_over(
        &mut self,
        mut named: BTreeMap<String, NamedExport>,
    ) -> (BTreeMap<String, Running>, Vec<Running>) {
        let keeps_name = |(name, running): &(String, Running)| {
            named
                .get(name)
                .is_some_and(|new| continues_as(running, new))
        };
        let running = std::mem::take(&mut self.running).into_iter();
        let (mut staying, mut others): (BTreeMap<_, _>, BTreeMap<_, _>) =
            running.partition(keeps_name);

        for (name, new) in &named {
            let known = self.named.get(name).map_or(1, |old| old.keys.len());
            if new.keys.len() > known.max(1) {
                info!(
                    "export {name} is one disk under these names: {}",
                    new.keys.join(", ")
                );
            }
            if staying.contains_key(name) || others.is_empty() {
                continue;
            }
            let lowered = new.keys.iter().map(|key| key.to_lowercase());
            let earlier_names = new.aliases.iter().cloned().chain(lowered);
            let mut earlier_names = earlier_names.chain(self.aliases.get(name).cloned());
            let is_it = |old: &String| {
                others
                    .get(old)
                    .is_some_and(|running| continues_as(running, new))
            };
            if let Some((old, running)) = earlier_names
                .find(is_it)
                .and_then(|old| others.remove_entry(&old))
            {
                info!("export {old} is now named {name}");
                staying.insert(name.clone(), running);
            }
        }

        // A discovered export whose LUN has gone stays while in use, since it may return within `hold`.
        let mut ending = Vec::new();
        for (name, running) in others {
            let old = self
                .named
                .remove(&name)
                .filter(|old| old.is_discovered() && running.export.is_in_use());
            let is_configured = named.get(&name).is_some_and(|new| !new.is_discovered());
            let kept = old.filter(|_| !is_configured).and_then(|mut old| {
                let free = [&name]
                    .into_iter()
                    .chain(&old.keys)
                    .find(|each| !named.contains_key(*each))?;
                Arc::make_mut(&mut old.config).name = free.clone();
                old.has_vanished = true;
                Some(old)
            });
            match kept {
                Some(old) => {
                    staying.insert(old.config.name.clone(), running);
                    named.insert(old.config.name.clone(), old);
                }
                None => ending.push(running),
            }
        }
        self.named = named;
        (staying, ending)
    }
}
