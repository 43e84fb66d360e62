//! What the block devices need to know of the exports.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;

use crate::config::LunAddress;
use crate::initiator::reconciler::Reconciler;
use crate::initiator::{Export, Service, lock};

impl Reconciler {
    /// Whether a new disk has the LUN number of an export that discovery attaches. Its device has kept it in
    /// use, so it could not go when its own LUN did.
    fn is_replaced(&self, name: &str) -> bool {
        self.is_discovered(name)
            && self.export(name).is_some_and(|export| {
                let view = export.view.borrow();
                view.swapped && view.config.attach
            })
    }
}

impl Service {
    /// The discovered exports that are to have a device, by name. An `[[export]]` decides for its own LUN,
    /// so that no disk gets a second device, or one beside its VM.
    pub fn discovered_to_attach(&self) -> BTreeMap<String, Export> {
        let reconciler = lock(&self.reconciler);
        if !reconciler.sections.iter().any(|each| each.section.attach) {
            return BTreeMap::new();
        }
        let lun_of = |path: &LunAddress| (path.target.as_str().to_lowercase(), path.lun);
        let (discovered, configured): (Vec<_>, Vec<_>) =
            (reconciler.named.values()).partition(|each| each.is_discovered());
        let paths = configured.iter().flat_map(|each| &each.config.paths);
        let taken = HashSet::<_>::from_iter(paths.map(lun_of));
        let present = discovered.into_iter().filter(|each| !each.has_vanished);
        present
            .map(|each| &each.config)
            .filter(|it| it.attach && !it.paths.iter().any(|path| taken.contains(&lun_of(path))))
            .filter_map(|it| Some((it.name.clone(), reconciler.export(&it.name)?.clone())))
            .collect()
    }

    /// Whether a discovered export's LUN has gone, so that it stays only while it is in use.
    pub fn has_vanished(&self, name: &str) -> bool {
        let reconciler = lock(&self.reconciler);
        let name = reconciler.own_name(name);
        let export = reconciler.named.get(name);
        export.is_some_and(|export| export.has_vanished) || reconciler.is_replaced(name)
    }

    /// Removes each vanished export that is no longer in use, without waiting for discovery's next round.
    pub fn remove_vanished(&self) {
        let reconciler = &mut *lock(&self.reconciler);
        let is_unwanted = |(name, export): &(&String, &Export)| {
            reconciler.is_replaced(name) && !export.is_in_use()
        };
        let replaced = reconciler.exports().filter(is_unwanted);
        for name in Vec::from_iter(replaced.map(|(name, _)| name.clone())) {
            reconciler.named.remove(&name);
            if let Some(running) = reconciler.running.remove(&name) {
                lock(&reconciler.context.retiring).push(running.export.view);
                reconciler.retiring.push(running.task);
            }
        }
        reconciler.reconcile();
    }

    /// Whether any export's name starts with `prefix`, and `matches`.
    pub fn has_export(&self, prefix: &str, matches: impl Fn(&str) -> bool) -> bool {
        let reconciler = lock(&self.reconciler);
        let onward = (Bound::Included(prefix), Bound::Unbounded);
        let names = reconciler
            .named
            .range::<str, _>(onward)
            .map(|(name, _)| name);
        names
            .take_while(|name| name.starts_with(prefix))
            .any(|name| matches(name))
    }
}
