//! Changes of one configured export, without a look at the others where they cannot be affected.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::joining::NamedExport;
use super::{DesiredSessions, Reconciler, node_key};
use crate::config;

impl Reconciler {
    /// Adds or changes an export.
    pub fn put(&mut self, new: &config::Export) {
        let new = Arc::new(self.undo_respelling(new));
        match self.configured.iter_mut().find(|old| old.name == new.name) {
            Some(old) if *old == new => return,
            Some(old) => *old = new.clone(),
            None => self.configured.push(new.clone()),
        }
        self.remotes.retain(|_, remote| remote.strong_count() > 0);
        let name = new.name.clone();
        if !self.stands_alone(&name)
            || self.running.contains_key(&name)
            || !self.suits_sessions(&new)
        {
            return self.reconcile();
        }
        let mut desired = DesiredSessions::default();
        for path in &new.paths {
            desired.add(node_key(&path.portal, &path.target), &new.options.session);
        }
        self.named
            .insert(name.clone(), NamedExport::configured(new.clone()));
        let running = self.run(None, self.overrides.apply(new, || true), &desired);
        self.running.insert(name, running);
        self.changes.send_replace(());
    }

    /// Returns a channel that says, once the export has closed, whether it did so cleanly. `None` if it
    /// does not close, because it was not there or discovery keeps it.
    pub fn remove(&mut self, name: &str) -> Option<oneshot::Receiver<bool>> {
        self.configured.retain(|export| export.name != name);
        let mut running = self.running.remove(name)?;
        let ((report, closed), task) = (oneshot::channel(), running.task);
        running.task = tokio::spawn(async move {
            let is_clean = task.await.unwrap_or(false);
            let _ = report.send(is_clean);
            is_clean
        });
        if self.stands_alone(name) {
            self.named.remove(name);
            self.retire([running]);
            self.changes.send_replace(());
            return Some(closed);
        }
        let view = running.export.view.clone();
        self.running.insert(name.to_owned(), running);
        self.reconcile();
        let is_it = |each: &super::Running| each.export.view.same_channel(&view);
        (!self.running.values().any(is_it)).then_some(closed)
    }

    /// Call it after a change of this export's overrides.
    pub fn apply_overrides(&mut self, name: &str) {
        if !self.stands_alone(name) {
            return self.reconcile();
        }
        if let Some((named, running)) = self.named.get(name).zip(self.running.get(name)) {
            let config = self.overrides.apply(named.config.clone(), || true);
            running.plan.send_modify(|plan| plan.config = config);
        }
        self.changes.send_replace(());
    }

    /// Whether the export has no other name, and cannot take the place of a discovered one.
    fn stands_alone(&self, name: &str) -> bool {
        !self.discovers() && !name.contains('/')
    }

    /// False if a session with other settings exists. Only all exports together tell whether that is spare.
    fn suits_sessions(&self, new: &config::Export) -> bool {
        let nodes = new
            .paths
            .iter()
            .map(|path| node_key(&path.portal, &path.target));
        let mut remotes = nodes.filter_map(|node| self.remotes.get(&node)?.upgrade());
        remotes
            .all(|remote| (new.paths.iter()).all(|path| remote.suits(path, &new.options.session)))
    }
}
