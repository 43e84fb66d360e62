//! Turns what the discovery pollers and LUN scanners have found into exports.

mod devices;

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::joining::{self, Absence, AbsentKey, FoundLun, NamedExport};
use super::{NodeKey, OwnedTask, Reconciler, node_key};
use crate::config::{self, Discover, LunAddress, MAX_PATHS, Portal, SessionOptions, TargetName};
use crate::initiator::discovery::FoundTarget;
use crate::initiator::discovery::poller;
use crate::initiator::discovery::same_disk::Geometry;
use crate::initiator::discovery::scanner::Luns;
use crate::initiator::export::HEAD_START;
use crate::initiator::naming::{self, DiscoveryView, LunAtPortal, NameOwner, PortalSet};
use crate::initiator::view::Export;

/// The most LUNs that discovery adds.
pub(super) const MAX_DISCOVERED: usize = 16384;

/// A `[[discover]]` section, with its poller and the poller's latest result.
pub(super) struct PolledSection {
    pub section: Discover,
    /// `None` until the portal has answered.
    targets: Option<Vec<FoundTarget>>,
    /// Where each name first is in `targets`.
    positions: BTreeMap<String, usize>,
    pub progress: watch::Receiver<poller::Progress>,
    started: Instant,
    _task: OwnedTask,
}

fn positions(targets: &[FoundTarget]) -> BTreeMap<String, usize> {
    let last_first = targets.iter().enumerate().rev();
    BTreeMap::from_iter(last_first.map(|(index, found)| (found.name.as_str().to_owned(), index)))
}

impl PolledSection {
    pub fn targets(&self) -> &[FoundTarget] {
        self.targets.as_deref().unwrap_or_default()
    }

    fn listing_of(&self, name: &TargetName) -> Option<&FoundTarget> {
        let onward = &self.targets()[*self.positions.get(name.as_str())?..];
        onward.iter().find(|found| found.name == *name)
    }

    pub fn lists(&self, path: &LunAddress) -> bool {
        let listing = self.listing_of(&path.target);
        listing.is_some_and(|found| found.portals.contains(&path.portal))
    }
}

/// A target's name with every portal that some section lists for it, in order of preference.
pub(super) struct ListedTarget {
    pub name: TargetName,
    /// Each with the index of the first section that lists it.
    pub portals: Vec<(Portal, usize)>,
}

#[derive(Default)]
struct Collected {
    luns: Vec<FoundLun>,
    warnings: BTreeSet<String>,
    /// Some disk has no name yet, because a portal that is listed earlier may still answer.
    is_waiting: bool,
}

struct TargetView<'a> {
    reconciler: &'a Reconciler,
    target: &'a ListedTarget,
}

impl DiscoveryView for TargetView<'_> {
    fn has_not_answered(&self, portal: &str) -> bool {
        let Self { reconciler, target } = self;
        let mut listed = target.portals.iter().map(|(listed, _)| listed);
        match listed.find(|listed| listed.to_string() == portal) {
            Some(portal) => reconciler.luns_at(portal, &target.name).is_none(),
            None => reconciler
                .sections
                .iter()
                .any(|each| each.targets.is_none()),
        }
    }

    /// A disk that is away keeps its name, unless its section has gone or lists the target elsewhere.
    fn may_return(&self, name: &str, owner: &NameOwner) -> bool {
        let Self { reconciler, target } = self;
        let is_owners = |portal: &Portal| owner.portals.contains(&portal.to_string());
        let expects_it = |polled: &PolledSection| {
            polled.section.portal.to_string() == owner.section
                && (polled.listing_of(&target.name))
                    .is_none_or(|found| found.portals.iter().any(is_owners))
        };
        reconciler.is_key_in_use(name) || reconciler.sections.iter().any(expects_it)
    }

    fn must_wait(&self, disk: &PortalSet) -> bool {
        let Self { reconciler, target } = self;
        let is_recent = |started: Instant| started.elapsed() < HEAD_START;
        let sections = reconciler.sections.iter();
        let mut sections = sections.take_while(|each| each.section.portal != *disk.section);
        let portals = target.portals.iter().map(|(portal, _)| portal);
        let mut portals = portals.take_while(|portal| *portal != disk.portals[0]);
        sections.any(|each| each.targets.is_none() && is_recent(each.started))
            || portals.any(|portal| {
                let scanner = reconciler.scanners.get(&node_key(portal, &target.name));
                scanner.is_none_or(|each| each.luns.is_none() && is_recent(each.started))
            })
    }

    fn served_identity(&self, name: &str) -> Option<String> {
        self.reconciler.served_identity(name)
    }
}

impl Reconciler {
    /// Starts and ends pollers. Removing a section removes its exports, used or not.
    pub(super) fn follow_sections(&mut self, sections: &[Discover]) {
        let mut old = std::mem::take(&mut self.sections);
        for section in sections {
            let earlier = old
                .iter()
                .position(|each| each.section.portal == section.portal);
            let polled = match earlier.map(|index| old.swap_remove(index)) {
                Some(same) if same.section == *section => same,
                changed => self.start_poller(section, changed.and_then(|each| each.targets)),
            };
            self.sections.push(polled);
        }
        let was_listed = |path: &LunAddress| old.iter().any(|removed| removed.lists(path));
        (self.named).retain(|_, export| {
            !sections.is_empty() && !export.config.paths.iter().any(was_listed)
        });
    }

    fn start_poller(&self, section: &Discover, targets: Option<Vec<FoundTarget>>) -> PolledSection {
        let portal = section.portal.clone();
        let report = self.callback(move |reconciler, targets: Vec<FoundTarget>| {
            let polled = reconciler
                .sections
                .iter_mut()
                .find(|each| each.section.portal == portal);
            let new = (positions(&targets), Some(targets));
            polled
                .map(|each| (each.positions, each.targets) = new)
                .is_some()
        });
        let local = self.context.local.clone();
        let progress = watch::Sender::default();
        PolledSection {
            section: section.clone(),
            positions: positions(targets.as_deref().unwrap_or_default()),
            targets,
            progress: progress.subscribe(),
            started: Instant::now(),
            _task: OwnedTask::spawn(poller::run(local, section.clone(), progress, report)),
        }
    }

    pub(super) fn listed_targets(&self) -> Vec<ListedTarget> {
        let mut merged = BTreeMap::new();
        for (section, polled) in self.sections.iter().enumerate() {
            for target in polled.targets() {
                let listed = merged.entry(target.name.as_str()).or_insert(ListedTarget {
                    name: target.name.clone(),
                    portals: Vec::new(),
                });
                for portal in &target.portals {
                    if listed.portals.iter().all(|(known, _)| known != portal) {
                        listed.portals.push((portal.clone(), section));
                    }
                }
            }
        }
        merged.into_values().collect()
    }

    /// A discovered node has one session, with the settings of the first section that lists it.
    pub(super) fn listed_nodes(
        &self,
        listed: &[ListedTarget],
    ) -> BTreeMap<NodeKey, SessionOptions> {
        let mut nodes = BTreeMap::new();
        for target in listed {
            for (portal, section) in &target.portals {
                let options = &self.sections[*section].section.options.session;
                nodes.insert(node_key(portal, &target.name), options.clone());
            }
        }
        nodes
    }

    /// The running export that has the LUN of this key.
    fn export_with(&self, key: &str) -> Option<&Export> {
        let name = self.keys.get(key)?;
        self.is_discovered(name).then(|| &self.running[name].export)
    }

    fn is_key_in_use(&self, key: &str) -> bool {
        self.export_with(key).is_some_and(Export::is_in_use)
    }

    fn served_identity(&self, key: &str) -> Option<String> {
        let view = self.export_with(key)?.view.borrow();
        Some(view.device.as_ref()?.identity.clone())
    }

    fn geometry_of(
        &self,
        key: &str,
        target: &ListedTarget,
        lun: u16,
        disk: &PortalSet,
    ) -> Option<Geometry> {
        let seen = |portal: &&Portal| self.luns_at(portal, &target.name)?.get(&lun)?.geometry;
        let seen = disk.portals.iter().find_map(seen)?;
        // The disk can have been resized since.
        let served = |export: &Export| Some(export.view.borrow().device.as_ref()?.size);
        let size = self.export_with(key).and_then(served).unwrap_or(seen.size);
        Some(Geometry { size, ..seen })
    }

    fn luns_at(&self, portal: &Portal, target: &TargetName) -> Option<&Luns> {
        self.scanners.get(&node_key(portal, target))?.luns.as_ref()
    }

    /// The portals that showed the disk. If its identity is unique, the export checks that on each path,
    /// so portals from the same listing are added too, unless they have shown another disk.
    fn portals_of<'a>(
        &self,
        target: &'a ListedTarget,
        lun: u16,
        disk: &PortalSet,
    ) -> Vec<&'a Portal> {
        let showed_it = |portal: &Portal| disk.portals.contains(&portal);
        let may_lead_there = |portal: &Portal| {
            let mut listings =
                (self.sections.iter()).filter_map(|each| each.listing_of(&target.name));
            disk.identity.is_ok()
                && (self.luns_at(portal, &target.name)).is_none_or(|luns| !luns.contains_key(&lun))
                && listings.any(|found| {
                    found.portals.contains(portal) && found.portals.iter().any(showed_it)
                })
        };
        let mut room = MAX_PATHS.saturating_sub(disk.portals.len());
        let takes = |portal: &&Portal| {
            let is_spare = !showed_it(portal) && room > 0 && may_lead_there(portal);
            room -= usize::from(is_spare);
            is_spare || showed_it(portal)
        };
        let portals = target.portals.iter().map(|(portal, _)| portal);
        portals.filter(takes).take(MAX_PATHS).collect()
    }

    fn export_of(
        &self,
        name: &str,
        target: &ListedTarget,
        lun: u16,
        disk: &PortalSet,
    ) -> config::Export {
        let address = |portal: &Portal| LunAddress {
            portal: portal.clone(),
            target: target.name.clone(),
            lun,
        };
        let mut sections = self.sections.iter().map(|each| &each.section);
        let section = sections.find(|section| section.portal == *disk.section);
        let section = section.expect("a section listed the disk");
        config::Export {
            name: name.to_owned(),
            paths: (self.portals_of(target, lun, disk).into_iter().map(address)).collect(),
            // Whatever the portals show later, an export that is up stays with its disk.
            identity: self.served_identity(name).or(disk.identity.clone().ok()),
            attach: section.attach,
            socket: None,
            options: section.options.clone(),
        }
    }

    fn collect_lun(&self, collected: &mut Collected, target: &ListedTarget, lun: u16) {
        let disks = naming::group(target.portals.iter().filter_map(|(portal, section)| {
            Some(LunAtPortal {
                portal,
                section: &self.sections[*section].section.portal,
                identity: &self.luns_at(portal, &target.name)?.get(&lun)?.identity,
            })
        }));
        let plain = joining::plain_key(&target.name, lun);
        let known = TargetView {
            reconciler: self,
            target,
        };
        let names = self.names.assign(&plain, &disks, &known);
        for (disk, name) in disks.iter().zip(names) {
            let Some(name) = name else {
                collected.is_waiting = true;
                continue;
            };
            if name != plain {
                let why = match disk.identity {
                    Ok(identity) => format!("it is another disk, {identity}"),
                    Err(ambiguity) => format!(
                        "the LUN {ambiguity}, so it may be another disk; if it is the same, {}, or \
                         list its paths in an [[export]]",
                        ambiguity.remedy()
                    ),
                };
                let portal = disk.portals[0];
                (collected.warnings).insert(format!(
                    "discovery keeps {name} at {portal} apart from {plain}: {why}"
                ));
            }
            let config = self.export_of(&name, target, lun, disk);
            let stays_unique = (self.keys.get(&name).and_then(|name| self.named.get(name)))
                .is_some_and(|export| export.follows_identity);
            collected.luns.push(FoundLun {
                is_unique: stays_unique
                    || config
                        .identity
                        .as_ref()
                        .is_some_and(|own| disk.identity.as_ref() == Ok(own)),
                geometry: self.geometry_of(&name, target, lun, disk),
                config,
            });
        }
    }

    /// The keys that some LUN had earlier, and that none of these LUNs has.
    fn absent_keys(&self, luns: &[FoundLun], listed: &[ListedTarget]) -> Vec<AbsentKey> {
        let present = BTreeMap::from_iter(
            (luns.iter()).map(|lun| (lun.config.name.as_str(), &lun.config.identity)),
        );
        let has_plain_key_now = |key: &str, identity: &Option<String>| {
            (key.rsplit_once('@')).is_some_and(|(plain, _)| present.get(plain) == Some(&identity))
        };
        let has_answered = |target: &ListedTarget| {
            let mut portals = target.portals.iter();
            portals.all(|(portal, _)| self.luns_at(portal, &target.name).is_some())
        };
        let answered = BTreeMap::from_iter(
            listed
                .iter()
                .map(|target| (target.name.as_str(), has_answered(target))),
        );
        let is_list_whole = self.sections.iter().all(|each| each.targets.is_some());
        let classify = |(key, identity): (String, _)| AbsentKey {
            absence: match answered.get(joining::target_of(&key)) {
                _ if self.is_key_in_use(&key) => Absence::Temporary,
                Some(true) if has_plain_key_now(&key, &identity) => Absence::Unlisted,
                Some(true) => Absence::Gone,
                None if is_list_whole => Absence::Unlisted,
                _ => Absence::Temporary,
            },
            key,
            identity,
        };
        let given = self.names.given().into_iter();
        given
            .filter(|(key, _)| !present.contains_key(key.as_str()))
            .map(classify)
            .collect()
    }

    pub(super) fn discovered_exports(&mut self, listed: &[ListedTarget]) -> Vec<NamedExport> {
        let mut collected = Collected::default();
        for target in listed {
            let portals = target.portals.iter();
            let shown = portals.filter_map(|(portal, _)| self.luns_at(portal, &target.name));
            for &lun in BTreeSet::from_iter(shown.flat_map(Luns::keys)) {
                if collected.luns.len() >= MAX_DISCOVERED {
                    collected.warnings.insert(format!(
                        "discovery found more than {MAX_DISCOVERED} LUNs; the others are skipped"
                    ));
                    break;
                }
                self.collect_lun(&mut collected, target, lun);
            }
        }
        let absent = self.absent_keys(&collected.luns, listed);
        let targets = Vec::from_iter(listed.iter().map(|target| target.name.as_str()));
        let configured = BTreeSet::from_iter(self.configured.iter().map(|export| &*export.name));
        let is_configured = |name: &str| configured.contains(name);
        let exports = joining::join(
            collected.luns,
            &absent,
            &targets,
            is_configured,
            &mut collected.warnings,
        );
        for warning in collected.warnings.difference(&self.warnings) {
            warn!("{warning}");
        }
        self.warnings = collected.warnings;
        if collected.is_waiting && self.head_start.is_none() {
            let again = self.callback(|reconciler, ()| reconciler.head_start.take().is_some());
            self.head_start = Some(OwnedTask::spawn(async move {
                sleep(HEAD_START).await;
                again(());
            }));
        }
        exports
    }
}
