//! Which exports there should be, from the config and from discovery, and bringing that about.

mod discovered;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinHandle};

use self::discovered::{Lookout, Scouted};
use super::export::{self, Plan, Running, is_continued};
use super::naming::Names;
use super::overrides::Overrides;
use super::remote::{Context, Remote};
use super::session::Session;
use super::view::Export;
use super::{lock, scout};
use crate::config::{self, Discover, LunAddress, Portal, SessionOptions, TargetName};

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

pub struct Roster {
    context: Arc<Context>,
    myself: Weak<Mutex<Self>>,
    configured: Vec<Arc<config::Export>>,
    scouts: Vec<Scouted>,
    lookouts: BTreeMap<Place, Lookout>,
    discovered: BTreeSet<String>,
    pub names: Names,
    /// Reconciles again once portals that are listed first have had their time.
    head_start: Option<Task>,
    /// Those of discovery that still apply, and have been logged.
    warnings: BTreeSet<String>,
    remotes: BTreeMap<Place, Weak<Remote>>,
    running: BTreeMap<String, Running>,
    /// The tasks of exports that are draining.
    pub retiring: Vec<JoinHandle<bool>>,
    /// Touched whenever an export comes or goes.
    pub changes: watch::Sender<()>,
    /// They take effect at the next [`Self::reconcile`].
    pub overrides: Overrides,
}

/// For each place, the settings that somebody wants a session with.
struct Wishes {
    all: BTreeMap<Place, Vec<SessionOptions>>,
    discovered: BTreeMap<Place, SessionOptions>,
}

impl Wishes {
    fn add(&mut self, place: Place, options: &SessionOptions) {
        let wished = self.all.entry(place).or_default();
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
        let wished = &self.all[&place(portal, target)];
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
                names: Names::default(),
                head_start: None,
                warnings: BTreeSet::new(),
                remotes: BTreeMap::new(),
                running: BTreeMap::new(),
                retiring: Vec::new(),
                changes: watch::Sender::new(()),
                overrides: Overrides::default(),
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
        let found_it = |each: &&Scouted| {
            old.paths.iter().any(|path| {
                let plain = format!("{}/{}", path.target, path.lun);
                each.lists(path) && (name == plain || self.discovered.contains(name))
            })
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
            identity: None,
            options: options.clone(),
            ..(*old).clone()
        })
    }

    pub fn apply(&mut self, exports: &[config::Export], sections: &[Discover]) {
        self.configured = exports.iter().cloned().map(Arc::new).collect();
        self.follow_sections(sections);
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

    fn session_options<'a>(
        &self,
        export: &'a config::Export,
        path: &LunAddress,
        wishes: &'a Wishes,
    ) -> &'a SessionOptions {
        let listed = wishes.discovered.get(&place(&path.portal, &path.target));
        let listed = listed.filter(|_| self.discovered.contains(&export.name));
        listed.unwrap_or(&export.options.session)
    }

    pub fn reconcile(&mut self) {
        let listed = self.listed_targets();
        let mut wanted = self.discovered_exports(&listed);
        for export in &self.configured {
            self.discovered.remove(&export.name);
            wanted.insert(export.name.clone(), export.clone());
        }
        let mut wishes = Wishes {
            discovered: self.listed_places(&listed),
            all: BTreeMap::new(),
        };
        for (place, options) in wishes.discovered.clone() {
            wishes.add(place, &options);
        }
        for export in wanted.values() {
            for path in &export.paths {
                let options = self.session_options(export, path, &wishes).clone();
                wishes.add(place(&path.portal, &path.target), &options);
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
            let config = self.overrides.apply(config);
            let running = self.run(old.remove(&name), config, &wishes);
            self.running.insert(name, running);
        }
        self.post_lookouts(&listed, &wishes);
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
            let options = self.session_options(&config, path, wishes);
            wishes.session(&remote, &path.portal, &path.target, options)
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
}
