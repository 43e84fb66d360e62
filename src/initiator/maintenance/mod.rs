//! Disabling paths for maintenance, and enabling them again.
//!
//! A command changes the stored set of disabled paths, and then watches the exports' views. Each export's
//! task follows that set, and drains its own paths (`export/drain.rs`).

mod record;
mod selection;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tracing::warn;

use self::record::PathKey;
pub(super) use self::record::{DisabledPaths, PathSet as DisabledSet};
pub use self::selection::Selection;
use super::reconciler::Reconciler;
use super::view::{Drain, Export, PathView, View};
use super::{Service, lock};
use crate::config::Portal;
use crate::text::{count, escape, quote};

/// An enabled path whose session is up is usable well within this, so the next command can count on it.
const BRIEF_WAIT: Duration = Duration::from_secs(2);
/// Errors and warnings name at most this many paths or exports.
const MOST_NAMED: usize = 10;

pub struct Report {
    /// Each with the name of its export.
    pub paths: Vec<(String, PathView)>,
    pub warnings: Vec<String>,
}

fn shorten(mut lines: Vec<String>) -> Vec<String> {
    if lines.len() > MOST_NAMED {
        let more = lines.split_off(MOST_NAMED).len();
        lines.push(format!("and {more} more"));
    }
    lines.iter().map(|line| escape(line)).collect()
}

fn fail_if_any(lines: Vec<String>) -> Result<(), String> {
    match lines.is_empty() {
        true => Ok(()),
        false => Err(shorten(lines).join("\n")),
    }
}

/// Why the export cannot do without the paths that `after` adds to `before`.
fn objection(view: &View, before: &DisabledSet, after: &DisabledSet) -> Option<String> {
    let enabled = |set: &DisabledSet| {
        let is_enabled = |path: &&PathView| !set.contains_key(&PathKey::of(&path.address));
        Vec::from_iter(view.paths.iter().filter(is_enabled))
    };
    let (had, keeps) = (enabled(before), enabled(after));
    let is_well = |path: &&PathView| path.is_usable() && !path.is_sick;
    let takes_usable = had.iter().filter(|it| it.is_usable()).count()
        > keeps.iter().filter(|it| it.is_usable()).count();
    let reason = match keeps.first() {
        _ if had.len() == keeps.len() => return None,
        None => "it has no other path that is enabled".into(),
        _ if !takes_usable || keeps.iter().any(is_well) => return None,
        Some(other) if other.is_usable() => format!("its path {} is sick", other.address),
        Some(other) => {
            let cause = other.last_error().unwrap_or("it is not up yet".into());
            format!("its path {} is down: {cause}", other.address)
        }
    };
    let name = &view.config.name;
    Some(format!(
        "export {name} would have no usable path, since {reason}"
    ))
}

fn why_undrained(path: &PathView) -> Option<String> {
    let awaited = match &path.drain {
        Some(Drain::Done) => return None,
        None => return Some("has not begun to drain, or has been enabled again".into()),
        Some(Drain::Failed(cause)) => {
            return Some(format!(
                "is disabled, but the flush of its writes failed: {cause}"
            ));
        }
        Some(Drain::Commands) => "its commands have not ended",
        Some(Drain::Flush) => "its writes have not been flushed",
        Some(Drain::Fence) => "the export has writes in doubt, and their fence may need its portal",
    };
    Some(format!(
        "takes no new I/O, but {awaited}; run the command again to go on waiting"
    ))
}

fn why_unusable(path: &PathView) -> Option<String> {
    let cause = path.last_error().unwrap_or("it is not up yet".into());
    (!path.is_usable()).then(|| format!("is enabled, but cannot carry I/O: {cause}"))
}

/// A line for each path of which `why` has something to say.
fn complaints(paths: &[(String, PathView)], why: fn(&PathView) -> Option<String>) -> Vec<String> {
    let complain = |(export, path): &(String, PathView)| {
        Some(format!("export {export}: {} {}", path.address, why(path)?))
    };
    paths.iter().filter_map(complain).collect()
}

/// Waits until each of these paths `is_settled` or has gone, or else for `wait`. Returns them as they are then.
async fn settle(
    exports: Vec<(String, Export)>,
    keys: &DisabledSet,
    wait: Duration,
    is_settled: impl Fn(&PathView) -> bool,
) -> Vec<(String, PathView)> {
    let is_meant = |path: &&PathView| keys.contains_key(&PathKey::of(&path.address));
    // An export that is only watched must not count as in use.
    let mut views = Vec::from_iter(exports.into_iter().map(|(name, it)| (name, it.view)));
    let deadline = Instant::now() + wait;
    for (_, view) in &mut views {
        let settled = view.wait_for(|view| view.paths.iter().filter(is_meant).all(&is_settled));
        // What is amiss shows in the paths.
        let _ = timeout_at(deadline, settled).await;
    }
    let mut paths = Vec::new();
    for (name, view) in views {
        let own = Vec::from_iter(view.borrow().paths.iter().filter(is_meant).cloned());
        paths.extend(own.into_iter().map(|path| (name.clone(), path)));
    }
    paths
}

impl Service {
    /// The paths that the exports have now.
    fn select(&self, selection: &Selection) -> Result<DisabledSet, String> {
        let reconciler = lock(&self.reconciler);
        let only = selection.export.as_ref().map(|name| {
            let unknown = || format!("there is no export {}; see `iserd status`", quote(name));
            reconciler.export(name).ok_or_else(unknown)
        });
        let (only, mut selected) = (only.transpose()?, DisabledSet::new());
        for (config, export, is_discovered) in reconciler.plans() {
            if only.is_none_or(|only| only.is(export)) {
                let paths = config.paths.iter().filter(|path| selection.matches(path));
                let name = is_discovered.then(|| config.name.clone());
                selected.extend(paths.map(|path| (PathKey::of(path), name.clone())));
            }
        }
        Ok(selected)
    }

    fn no_match(&self) -> String {
        let reconciler = lock(&self.reconciler);
        let mut portals = BTreeSet::new();
        for (config, ..) in reconciler.plans() {
            portals.extend(config.paths.iter().map(|path| path.portal.to_string()));
        }
        match shorten(portals.into_iter().collect()).join(", ") {
            portals if portals.is_empty() => "no path matches, since there is no export".into(),
            portals => format!(
                "no path matches; `iserd status` lists them, and their portals are {portals}"
            ),
        }
    }

    /// Returns once the paths have drained. If they have not after `wait`, it fails and they stay disabled.
    pub async fn disable_paths(
        &self,
        selection: Selection,
        force: bool,
        wait: Duration,
    ) -> Result<Report, String> {
        let mut edit = self.context.disabled.edit().await;
        let (selected, before) = (self.select(&selection)?, edit.paths.clone());
        if selected.is_empty() {
            return Err(self.no_match());
        }
        edit.paths.extend(selected.clone());
        let objections = Vec::from_iter(
            self.exports()
                .into_iter()
                .filter_map(|(_, export)| objection(&export.view.borrow(), &before, &edit.paths)),
        );
        let warnings = shorten(objections);
        if !force && !warnings.is_empty() {
            return Err(format!(
                "{}\nno path was disabled; restore another path first, or use --force",
                warnings.join("\n")
            ));
        }
        edit.save().await.map_err(|cause| cause.to_string())?;
        let is_settled = |path: &PathView| {
            matches!(path.drain, Some(Drain::Done | Drain::Failed(_)))
                || !self.context.disabled.contains(&path.address)
        };
        let paths = settle(self.exports(), &selected, wait, is_settled).await;
        fail_if_any(complaints(&paths, why_undrained))?;
        Ok(Report { paths, warnings })
    }

    /// With `wait`, it fails unless the paths are usable by then. They stay enabled.
    pub async fn enable_paths(
        &self,
        selection: Selection,
        wait: Option<Duration>,
    ) -> Result<Report, String> {
        let mut edit = self.context.disabled.edit().await;
        let (mut selected, before) = (self.select(&selection)?, edit.paths.len());
        let export = selection.export.as_ref().and_then(|name| self.export(name));
        let export = export.map(|export| export.view.borrow().config.name.clone());
        // Discovery may not list a path while its portal is off.
        edit.paths.retain(|key, discovered_as| {
            let is_meant = key.address().is_some_and(|path| selection.matches(&path))
                && (export.is_none() || export == *discovered_as);
            !is_meant && !selected.contains_key(key)
        });
        if selected.is_empty() && edit.paths.len() == before {
            return Err(self.no_match());
        }
        let enabled = self.context.disabled.subscribe().borrow().clone();
        selected.extend(
            enabled
                .into_iter()
                .filter(|(key, _)| !edit.paths.contains_key(key)),
        );
        edit.save().await.map_err(|cause| cause.to_string())?;
        let limit = wait.unwrap_or(BRIEF_WAIT);
        let paths = settle(self.exports(), &selected, limit, PathView::is_usable).await;
        let mut warnings = complaints(&paths, why_unusable);
        let listed = BTreeSet::from_iter(paths.iter().map(|(_, path)| PathKey::of(&path.address)));
        if let unlisted @ 1.. = selected.len() - listed.len() {
            let paths = count(unlisted, "enabled path");
            warnings.push(format!("discovery has not found {paths} again yet"));
        }
        if wait.is_some() {
            fail_if_any(std::mem::take(&mut warnings))?;
        }
        let warnings = shorten(warnings);
        Ok(Report { paths, warnings })
    }

    /// Whether some path through this portal is disabled, and none is enabled.
    pub fn is_portal_disabled(&self, portal: &Portal) -> bool {
        let disabled = &self.context.disabled;
        let is_here = |other: &Portal| other.to_string() == portal.to_string();
        let has_disabled = (disabled.subscribe().borrow().keys())
            .any(|key| key.address().is_some_and(|path| is_here(&path.portal)));
        has_disabled
            && lock(&self.reconciler).plans().all(|(config, ..)| {
                (config.paths.iter()).all(|path| !is_here(&path.portal) || disabled.contains(path))
            })
    }

    /// From now on, a disabled path is forgotten when it or its export is removed. Call it once, after the
    /// first [`Self::apply`].
    pub fn forget_removed_paths(&self) {
        let (weak, mut changes) = (Arc::downgrade(&self.reconciler), self.changes());
        let context = Arc::downgrade(&self.context);
        changes.mark_changed();
        tokio::spawn(async move {
            let mut disabled = context.upgrade()?.disabled.subscribe();
            let mut discovered = BTreeSet::new();
            loop {
                tokio::select! {
                    biased;
                    changed = changes.changed() => changed.ok()?,
                    changed = disabled.changed() => changed.ok()?,
                }
                if disabled.borrow().is_empty() {
                    continue;
                }
                let (context, reconciler) = (context.upgrade()?, weak.upgrade()?);
                let mut edit = context.disabled.edit().await;
                // A stop removes every export.
                if context.is_stopping() {
                    return Some(());
                }
                retain_present(&lock(&reconciler), &mut edit.paths, &mut discovered);
                if let Err(cause) = edit.save().await {
                    warn!(
                        "a path that was removed would still be disabled if it returned: {cause}"
                    );
                }
            }
        });
    }
}

/// A discovered path stays while discovery does not list it, which is usual while its portal is off. It goes
/// with its export. `discovered` has the names of such exports at the last call.
fn retain_present(
    reconciler: &Reconciler,
    disabled: &mut DisabledSet,
    discovered: &mut BTreeSet<String>,
) {
    let (mut present, earlier) = (BTreeSet::new(), std::mem::take(discovered));
    for (config, _, is_discovered) in reconciler.plans() {
        present.extend(config.paths.iter().map(PathKey::of));
        discovered.extend(is_discovered.then(|| config.name.clone()));
    }
    let may_return = |export: &String| {
        reconciler.discovers() && (reconciler.export(export).is_some() || !earlier.contains(export))
    };
    disabled.retain(|key, export| present.contains(key) || export.as_ref().is_some_and(may_return));
}
