//! Which exports there should be, from the config and from discovery, and bringing that about.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinHandle};
use tracing::warn;

use super::discovery::FoundTarget;
use super::export::{self, Plan, Running, is_continued};
use super::remote::{Context, Remote};
use super::session::Session;
use super::view::Export;
use super::{lock, scout};
use crate::config::{self, Discover, LunAddress, MAX_PATHS, Portal, SessionOptions, TargetName};

/// The most exports that discovery adds.
const MAX_DISCOVERED: usize = 16384;

/// Ends a task when dropped.
struct Task(AbortHandle);

impl Task {
    fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(task).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A portal and a target's name.
type Place = (Portal, String);

fn place(portal: &Portal, target: &TargetName) -> Place {
    (portal.clone(), target.to_string())
}

struct Scouted {
    section: Discover,
    targets: Vec<FoundTarget>,
    progress: watch::Receiver<scout::Progress>,
    _task: Task,
}

/// The disks last seen at a discovered place.
struct Lookout {
    session: Arc<Session>,
    luns: BTreeSet<u16>,
    _task: Task,
}

pub struct Roster {
    context: Arc<Context>,
    myself: Weak<Mutex<Self>>,
    configured: Vec<Arc<config::Export>>,
    scouts: Vec<Scouted>,
    lookouts: BTreeMap<Place, Lookout>,
    discovered: BTreeSet<String>,
    remotes: BTreeMap<Place, Weak<Remote>>,
    running: BTreeMap<String, Running>,
    /// The tasks of exports that are draining.
    pub retiring: Vec<JoinHandle<bool>>,
    /// Touched whenever an export comes or goes.
    pub changes: watch::Sender<()>,
    overflowed: bool,
}

/// For each place, the settings that somebody wants a session with.
#[derive(Default)]
struct Wishes(BTreeMap<Place, Vec<SessionOptions>>);

impl Wishes {
    fn add(&mut self, place: Place, options: &SessionOptions) {
        let wished = self.0.entry(place).or_default();
        if !wished.contains(options) {
            wished.push(options.clone());
        }
    }

    fn session(
        &self,
        remote: &Arc<Remote>,
        portal: &Portal,
        target: &TargetName,
        options: &SessionOptions,
    ) -> Arc<Session> {
        let wished = &self.0[&place(portal, target)];
        remote.session(portal, target, options, |old| wished.contains(old))
    }
}

impl Roster {
    pub fn new(context: Arc<Context>) -> Arc<Mutex<Self>> {
        Arc::new_cyclic(|myself| {
            Mutex::new(Self {
                context,
                myself: myself.clone(),
                configured: Vec::new(),
                scouts: Vec::new(),
                lookouts: BTreeMap::new(),
                discovered: BTreeSet::new(),
                remotes: BTreeMap::new(),
                running: BTreeMap::new(),
                retiring: Vec::new(),
                changes: watch::Sender::new(()),
                overflowed: false,
            })
        })
    }

    pub fn exports(&self) -> impl Iterator<Item = (&String, &Export)> {
        self.running
            .iter()
            .map(|(name, running)| (name, &running.export))
    }

    pub fn export(&self, name: &str) -> Option<&Export> {
        self.running.get(name).map(|running| &running.export)
    }

    pub fn discovers(&self) -> bool {
        !self.scouts.is_empty()
    }

    pub fn discovery(&self) -> Vec<(Portal, scout::Progress)> {
        let describe =
            |each: &Scouted| (each.section.portal.clone(), each.progress.borrow().clone());
        self.scouts.iter().map(describe).collect()
    }

    pub fn successor(
        &self,
        name: &str,
        exports: &[config::Export],
        sections: &[Discover],
    ) -> Option<config::Export> {
        let old = self.running.get(name)?.plan.borrow().config.clone();
        if let Some(new) = exports.iter().find(|new| new.name == name) {
            return is_continued(&old, new).then(|| new.clone());
        }
        let (target, _) = name.rsplit_once('/')?;
        let found_it = |each: &&Scouted| {
            each.targets
                .iter()
                .any(|found| found.name.to_string() == target)
        };
        let finders = Vec::from_iter(
            self.scouts
                .iter()
                .filter(found_it)
                .map(|each| &each.section.portal),
        );
        let options = match sections
            .iter()
            .find(|section| finders.contains(&&section.portal))
        {
            Some(section) => &section.options,
            // Its target has vanished, and it stays while it is in use.
            None if finders.is_empty()
                && !sections.is_empty()
                && self.discovered.contains(name) =>
            {
                &old.options
            }
            None => return None,
        };
        Some(config::Export {
            attach: false,
            options: options.clone(),
            ..(*old).clone()
        })
    }

    pub fn apply(&mut self, exports: &[config::Export], sections: &[Discover]) {
        self.configured = exports.iter().cloned().map(Arc::new).collect();
        let mut old = std::mem::take(&mut self.scouts);
        for section in sections {
            let earlier = old
                .iter()
                .position(|each| each.section.portal == section.portal);
            let scouted = match earlier.map(|index| old.swap_remove(index)) {
                Some(same) if same.section == *section => same,
                changed => self.start_scout(
                    section,
                    changed.map(|each| each.targets).unwrap_or_default(),
                ),
            };
            self.scouts.push(scouted);
        }
        // Removing a section removes its exports, used or not.
        for target in old.iter().flat_map(|removed| &removed.targets) {
            let prefix = format!("{}/", target.name);
            self.discovered.retain(|name| !name.starts_with(&prefix));
        }
        if self.scouts.is_empty() {
            self.discovered.clear();
        }
        self.reconcile();
    }

    /// A callback for a task, which records what it found and acts on it.
    fn recorder<T, Record>(&self, record: Record) -> impl Fn(T) + Send + use<T, Record>
    where
        Record: Fn(&mut Self, T) -> bool + Send,
    {
        let roster = self.myself.clone();
        move |found| {
            if let Some(roster) = roster.upgrade() {
                let mut roster = lock(&roster);
                if record(&mut roster, found) {
                    roster.reconcile();
                }
            }
        }
    }

    fn start_scout(&self, section: &Discover, targets: Vec<FoundTarget>) -> Scouted {
        let portal = section.portal.clone();
        let report = self.recorder(move |roster, targets| {
            let scouted = roster
                .scouts
                .iter_mut()
                .find(|each| each.section.portal == portal);
            scouted.map(|scouted| scouted.targets = targets).is_some()
        });
        let caller = self.context.caller.clone();
        let progress = watch::Sender::default();
        Scouted {
            section: section.clone(),
            targets,
            progress: progress.subscribe(),
            _task: Task::spawn(scout::watch_portal(
                caller,
                section.clone(),
                progress,
                report,
            )),
        }
    }

    fn start_lookout(&self, session: Arc<Session>, luns: BTreeSet<u16>) -> Lookout {
        let place = place(&session.portal, &session.target);
        let report = self.recorder(move |roster, luns: BTreeSet<u16>| {
            let lookout = roster
                .lookouts
                .get_mut(&place)
                .filter(|lookout| lookout.luns != luns);
            lookout.map(|lookout| lookout.luns = luns).is_some()
        });
        Lookout {
            _task: Task::spawn(scout::watch_luns(session.clone(), report)),
            session,
            luns,
        }
    }

    /// Each discovered target once, with all its portals and the first section that found it.
    fn found_targets(&self) -> Vec<(FoundTarget, config::ExportOptions)> {
        let mut merged = BTreeMap::new();
        for scouted in &self.scouts {
            for target in &scouted.targets {
                let first = || (target.clone(), scouted.section.options.clone());
                let (known, _) = merged.entry(target.name.to_string()).or_insert_with(first);
                for portal in &target.portals {
                    if !known.portals.contains(portal) && known.portals.len() < MAX_PATHS {
                        known.portals.push(portal.clone());
                    }
                }
            }
        }
        merged.into_values().collect()
    }

    fn wanted_exports(
        &mut self,
        found: &[(FoundTarget, config::ExportOptions)],
    ) -> BTreeMap<String, Arc<config::Export>> {
        let mut wanted = BTreeMap::new();
        // One that has vanished stays while it is in use, since it may be back within `hold`.
        for name in &self.discovered {
            let running = self.running.get(name);
            if let Some(running) =
                running.filter(|running| Arc::strong_count(&running.export.users) > 1)
            {
                wanted.insert(name.clone(), running.plan.borrow().config.clone());
            }
        }
        for (target, options) in found {
            let lookouts = target
                .portals
                .iter()
                .filter_map(|each| self.lookouts.get(&place(each, &target.name)));
            for &lun in lookouts
                .flat_map(|lookout| &lookout.luns)
                .collect::<BTreeSet<_>>()
            {
                if wanted.len() >= MAX_DISCOVERED {
                    if !std::mem::replace(&mut self.overflowed, true) {
                        warn!(
                            "discovery found more than {MAX_DISCOVERED} LUNs; the others are skipped"
                        );
                    }
                    break;
                }
                let address = |portal: &Portal| LunAddress {
                    portal: portal.clone(),
                    target: target.name.clone(),
                    lun,
                };
                let export = config::Export {
                    name: format!("{}/{lun}", target.name),
                    paths: target.portals.iter().map(address).collect(),
                    identity: None,
                    attach: false,
                    options: options.clone(),
                };
                wanted.insert(export.name.clone(), Arc::new(export));
            }
        }
        self.discovered = wanted.keys().cloned().collect();
        for export in &self.configured {
            self.discovered.remove(&export.name);
            wanted.insert(export.name.clone(), export.clone());
        }
        wanted
    }

    /// The remote target that already has one of these places, or a new one.
    fn remote_for(&mut self, places: Vec<Place>, current: Option<Arc<Remote>>) -> Arc<Remote> {
        let known = || {
            places
                .iter()
                .find_map(|place| self.remotes.get(place)?.upgrade())
        };
        let remote = current
            .or_else(known)
            .unwrap_or_else(|| Remote::new(self.context.clone()));
        for place in places {
            self.remotes
                .entry(place)
                .or_insert_with(|| Arc::downgrade(&remote));
        }
        remote
    }

    fn reconcile(&mut self) {
        let found = self.found_targets();
        let wanted = self.wanted_exports(&found);
        let mut wishes = Wishes::default();
        for export in wanted.values() {
            for path in &export.paths {
                wishes.add(place(&path.portal, &path.target), &export.options.session);
            }
        }
        for (target, options) in &found {
            for portal in &target.portals {
                wishes.add(place(portal, &target.name), &options.session);
            }
        }
        self.remotes.retain(|_, remote| remote.strong_count() > 0);
        self.retiring.retain(|each| !each.is_finished());

        let stays = |(name, running): &(String, Running)| {
            let new = wanted.get(name);
            new.is_some_and(|new| is_continued(&running.plan.borrow().config, new))
        };
        let (mut old, removed): (BTreeMap<_, _>, _) = std::mem::take(&mut self.running)
            .into_iter()
            .partition(stays);
        let mut views = lock(&self.context.retiring);
        views.retain(|view| view.has_changed().is_ok());
        for running in removed.into_values() {
            views.push(running.export.view);
            self.retiring.push(running.task);
        }
        drop(views);
        for (name, config) in wanted {
            let running = self.run(old.remove(&name), config, &wishes);
            self.running.insert(name, running);
        }
        self.post_lookouts(&found, &wishes);
        self.changes.send_replace(());
    }

    fn run(
        &mut self,
        running: Option<Running>,
        config: Arc<config::Export>,
        wishes: &Wishes,
    ) -> Running {
        let running = match running {
            Some(same) if same.plan.borrow().config == config => return same,
            other => other,
        };
        let places = config
            .paths
            .iter()
            .map(|path| place(&path.portal, &path.target));
        let remote = self.remote_for(
            places.collect(),
            running.as_ref().map(|each| each.remote.clone()),
        );
        let session = |path: &LunAddress| {
            wishes.session(&remote, &path.portal, &path.target, &config.options.session)
        };
        let plan = Plan {
            sessions: config.paths.iter().map(session).collect(),
            config: config.clone(),
        };
        match running {
            Some(running) => {
                running.plan.send_replace(plan);
                running
            }
            None => export::start(remote, plan),
        }
    }

    fn post_lookouts(&mut self, found: &[(FoundTarget, config::ExportOptions)], wishes: &Wishes) {
        let mut old = std::mem::take(&mut self.lookouts);
        for (target, options) in found {
            let places = || {
                target
                    .portals
                    .iter()
                    .map(|portal| place(portal, &target.name))
            };
            let remote = self.remote_for(places().collect(), None);
            for place in places() {
                let session = wishes.session(&remote, &place.0, &target.name, &options.session);
                let lookout = match old.remove(&place) {
                    Some(same) if Arc::ptr_eq(&same.session, &session) => same,
                    other => {
                        self.start_lookout(session, other.map(|each| each.luns).unwrap_or_default())
                    }
                };
                self.lookouts.insert(place, lookout);
            }
        }
    }
}
