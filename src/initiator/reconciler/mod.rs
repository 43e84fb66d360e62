//! The reconciler works out which exports should exist, from the config and from discovery. Then it
//! starts, updates and stops exports and sessions to match.

mod continuity;
mod discovered;
mod joining;
mod single;
mod targets;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinHandle};

use self::discovered::{MAX_DISCOVERED, PolledSection};
use self::joining::NamedExport;
pub use self::targets::Discovery;
use self::targets::LunScanner;
use super::export::{self, DesiredExport, Running};
use super::lock;
use super::naming::Names;
use super::overrides::Overrides;
use super::remote::{Context, Remote};
use super::session::Session;
use super::view::Export;
use crate::config::{self, Discover, LunAddress, Portal, SessionOptions, TargetName};

/// Reconciling looks at every scanner. So with many of them, their results are gathered for this long for each.
const GATHERING: Duration = Duration::from_micros(200);
const MANY_SCANNERS: u32 = 64;

/// Ends a task when dropped.
struct OwnedTask(AbortHandle);

impl OwnedTask {
    fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(task).abort_handle())
    }
}

impl Drop for OwnedTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A portal and a target's name: what open-iscsi calls a node.
type NodeKey = (Portal, String);

fn node_key(portal: &Portal, target: &TargetName) -> NodeKey {
    (portal.clone(), target.to_string())
}

pub struct Reconciler {
    context: Arc<Context>,
    this: Weak<Mutex<Self>>,
    configured: Vec<Arc<config::Export>>,
    sections: Vec<PolledSection>,
    scanners: BTreeMap<NodeKey, LunScanner>,
    /// The exports that should exist, by name. Each is also in `running`.
    named: BTreeMap<String, NamedExport>,
    /// From each other name of an export to its own name.
    aliases: BTreeMap<String, String>,
    /// From the key of each discovered LUN to its export's name.
    keys: BTreeMap<String, String>,
    pub names: Names,
    /// Reconciles again when the wait for portals that are listed first is over.
    head_start: Option<OwnedTask>,
    /// Reconciles again once the scanners' results have been gathered.
    gathering: Option<OwnedTask>,
    /// Discovery's warnings that still apply. Each has been logged once.
    warnings: BTreeSet<String>,
    remotes: BTreeMap<NodeKey, Weak<Remote>>,
    running: BTreeMap<String, Running>,
    /// The tasks of exports that are draining.
    pub retiring: Vec<JoinHandle<bool>>,
    /// Signalled whenever an export comes or goes.
    pub changes: watch::Sender<()>,
    /// They take effect at the next [`Self::reconcile`].
    pub overrides: Overrides,
}

/// For each node, the settings of the sessions that exports and discovery need.
#[derive(Default)]
struct DesiredSessions {
    all: BTreeMap<NodeKey, Vec<SessionOptions>>,
    discovered: BTreeMap<NodeKey, SessionOptions>,
}

impl DesiredSessions {
    fn add(&mut self, node: NodeKey, options: &SessionOptions) {
        let options_here = self.all.entry(node).or_default();
        if !options_here.contains(options) {
            options_here.push(options.clone());
        }
    }

    fn session(
        &self,
        remote: &Arc<Remote>,
        portal: &Portal,
        target: &TargetName,
        options: &SessionOptions,
    ) -> Arc<Session> {
        let options_here = &self.all[&node_key(portal, target)];
        remote.session(portal, target, options, |old| options_here.contains(old))
    }
}

impl Reconciler {
    pub fn new(context: Arc<Context>) -> Arc<Mutex<Self>> {
        Arc::new_cyclic(|this| {
            Mutex::new(Self {
                context,
                this: this.clone(),
                configured: Vec::new(),
                sections: Vec::new(),
                scanners: BTreeMap::new(),
                named: BTreeMap::new(),
                aliases: BTreeMap::new(),
                keys: BTreeMap::new(),
                names: Names::default(),
                head_start: None,
                gathering: None,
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

    /// The name that an export goes by, given any of its names.
    fn own_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }

    pub fn export(&self, name: &str) -> Option<&Export> {
        Some(&self.running.get(self.own_name(name))?.export)
    }

    /// The export for an attached device. The device's lower-case name may since have passed to another
    /// target, whose name really is lower case. Then the export that has the device's disk is chosen.
    pub fn export_of_device(&self, name: &str, identity: &str) -> Option<&Export> {
        let has_disk = |export: &&Export| {
            let view = export.view.borrow();
            view.device
                .as_ref()
                .is_some_and(|disk| disk.identity == identity)
        };
        let named = self.export(name);
        let respelled = || {
            self.spelled_otherwise(name)
                .map(|other| &self.running[other].export)
                .find(has_disk)
        };
        named.filter(has_disk).or_else(respelled).or(named)
    }

    /// The discovered exports whose names are this one, but with capitals.
    fn spelled_otherwise(&self, name: &str) -> impl Iterator<Item = &String> {
        let discovered = self.named.iter().filter(|(_, each)| each.is_discovered());
        let names = discovered.map(|(name, _)| name);
        names.filter(move |other| *other != name && other.to_lowercase() == name)
    }

    fn is_discovered(&self, name: &str) -> bool {
        self.named.get(name).is_some_and(NamedExport::is_discovered)
    }

    pub fn discovers(&self) -> bool {
        !self.sections.is_empty()
    }

    pub fn apply(&mut self, exports: &[config::Export], sections: &[Discover]) {
        let exports = exports.iter().map(|new| self.undo_respelling(new));
        self.configured = exports.map(Arc::new).collect();
        self.follow_sections(sections);
        self.reconcile();
    }

    /// A callback for a poller or scanner. `record` stores the result, and says whether to reconcile.
    fn callback<T, Record>(&self, record: Record) -> impl Fn(T) + Send + use<T, Record>
    where
        Record: Fn(&mut Self, T) -> bool + Send,
    {
        let reconciler = self.this.clone();
        move |found| {
            if let Some(reconciler) = reconciler.upgrade() {
                let mut reconciler = lock(&reconciler);
                if record(&mut reconciler, found) {
                    reconciler.reconcile_soon();
                }
            }
        }
    }

    fn reconcile_soon(&mut self) {
        let count = u32::try_from(self.scanners.len()).unwrap_or(u32::MAX);
        if count < MANY_SCANNERS {
            self.reconcile();
        } else if self.gathering.is_none() {
            let reconciler = self.this.clone();
            self.gathering = Some(OwnedTask::spawn(async move {
                tokio::time::sleep(GATHERING * count).await;
                if let Some(reconciler) = reconciler.upgrade() {
                    lock(&reconciler).reconcile();
                }
            }));
        }
    }

    /// The remote target that already has one of these nodes, or a new one.
    fn remote_for(&mut self, nodes: Vec<NodeKey>, current: Option<Arc<Remote>>) -> Arc<Remote> {
        let known = || {
            nodes
                .iter()
                .find_map(|node| self.remotes.get(node)?.upgrade())
        };
        let remote = current
            .or_else(known)
            .unwrap_or_else(|| Remote::new(self.context.clone()));
        for node in nodes {
            self.remotes
                .entry(node)
                .or_insert_with(|| Arc::downgrade(&remote));
        }
        remote
    }

    fn session_options<'a>(
        &self,
        export: &'a config::Export,
        path: &LunAddress,
        desired: &'a DesiredSessions,
    ) -> &'a SessionOptions {
        let listed = desired
            .discovered
            .get(&node_key(&path.portal, &path.target));
        let listed = listed.filter(|_| self.is_discovered(&export.name));
        listed.unwrap_or(&export.options.session)
    }

    fn index_names(&mut self) {
        (self.aliases, self.keys) = Default::default();
        for (name, export) in &self.named {
            let aliases = export
                .aliases
                .iter()
                .filter(|alias| !self.named.contains_key(*alias));
            (self.aliases).extend(aliases.map(|alias| (alias.clone(), name.clone())));
            (self.keys).extend(export.keys.iter().map(|key| (key.clone(), name.clone())));
        }
        (self.names).limit(4 * MAX_DISCOVERED, |key| self.keys.contains_key(key));
    }

    pub fn reconcile(&mut self) {
        self.gathering = None;
        let listed = self.listed_targets();
        let discovered = self.discovered_exports(&listed);
        let configured = self.configured.iter().cloned().map(NamedExport::configured);
        // A configured export takes the place of a discovered one of its name.
        let named = discovered.into_iter().chain(configured);
        let named = named.map(|export| (export.config.name.clone(), export));
        let (mut old, removed) = self.carry_over(named.collect());
        self.index_names();
        let mut desired = DesiredSessions {
            discovered: self.listed_nodes(&listed),
            all: BTreeMap::new(),
        };
        for (node, options) in desired.discovered.clone() {
            desired.add(node, &options);
        }
        for export in self.named.values().map(|each| &each.config) {
            for path in &export.paths {
                let options = self.session_options(export, path, &desired).clone();
                desired.add(node_key(&path.portal, &path.target), &options);
            }
        }
        self.remotes.retain(|_, remote| remote.strong_count() > 0);
        self.retire(removed);
        self.colocate_targets(&listed, &old);
        let configs = Vec::from_iter(self.named.values().map(|each| each.config.clone()));
        for config in configs {
            let name = config.name.clone();
            let config = self
                .overrides
                .apply(config, || self.spelled_otherwise(&name).next().is_none());
            let running = self.run(old.remove(&name), config, &desired);
            self.running.insert(name, running);
        }
        self.update_scanners(&listed, &desired);
        self.changes.send_replace(());
    }

    /// These exports drain and close.
    fn retire(&mut self, removed: impl IntoIterator<Item = Running>) {
        self.retiring.retain(|each| !each.is_finished());
        let mut views = lock(&self.context.retiring);
        views.retain(|view| view.has_changed().is_ok());
        for running in removed {
            views.push(running.export.view);
            self.retiring.push(running.task);
        }
    }

    fn run(
        &mut self,
        running: Option<Running>,
        config: Arc<config::Export>,
        desired: &DesiredSessions,
    ) -> Running {
        let running = match running {
            Some(same) if same.plan.borrow().config == config => return same,
            other => other,
        };
        let nodes = config
            .paths
            .iter()
            .map(|path| node_key(&path.portal, &path.target));
        let remote = self.remote_for(
            nodes.collect(),
            running.as_ref().map(|each| each.remote.clone()),
        );
        let session = |path: &LunAddress| {
            let options = self.session_options(&config, path, desired);
            desired.session(&remote, &path.portal, &path.target, options)
        };
        let plan = DesiredExport {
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
