//! The roster's share of discovery: what the scouts and lookouts have found, as exports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{Place, Roster, Task, Wishes, place};
use crate::config::{self, Discover, LunAddress, MAX_PATHS, Portal, SessionOptions, TargetName};
use crate::initiator::discovery::FoundTarget;
use crate::initiator::export::HEAD_START;
use crate::initiator::naming::{self, Disk, Holder, Knowledge, Shown};
use crate::initiator::scout::{self, Luns};
use crate::initiator::session::Session;

/// The most exports that discovery adds.
const MAX_DISCOVERED: usize = 16384;

pub(super) struct Scouted {
    pub section: Discover,
    /// `None` until the portal has answered.
    targets: Option<Vec<FoundTarget>>,
    pub progress: watch::Receiver<scout::Progress>,
    started: Instant,
    _task: Task,
}

impl Scouted {
    fn targets(&self) -> &[FoundTarget] {
        self.targets.as_deref().unwrap_or_default()
    }

    fn listing_of(&self, name: &TargetName) -> Option<&FoundTarget> {
        self.targets().iter().find(|found| found.name == *name)
    }

    pub fn lists(&self, path: &LunAddress) -> bool {
        let listing = self.listing_of(&path.target);
        listing.is_some_and(|found| found.portals.contains(&path.portal))
    }
}

/// The disks last seen at a discovered place.
pub(super) struct Lookout {
    session: Arc<Session>,
    /// `None` until they have been seen.
    luns: Option<Luns>,
    started: Instant,
    _task: Task,
}

/// A target's name with every portal that some section lists for it, in order of preference.
pub(super) struct Listed {
    name: TargetName,
    /// Each with the index of the first section that lists it.
    portals: Vec<(Portal, usize)>,
}

/// What discovery asks for.
#[derive(Default)]
struct Wanted {
    exports: BTreeMap<String, Arc<config::Export>>,
    warnings: BTreeSet<String>,
    /// Some disk has no name yet, because a portal before it has not had its time to answer.
    is_waiting: bool,
}

struct Known<'a> {
    roster: &'a Roster,
    target: &'a Listed,
}

impl Knowledge for Known<'_> {
    fn is_unheard(&self, portal: &str) -> bool {
        let Self { roster, target } = self;
        let mut listed = target.portals.iter().map(|(listed, _)| listed);
        match listed.find(|listed| listed.to_string() == portal) {
            Some(portal) => roster.luns_at(portal, &target.name).is_none(),
            None => roster.scouts.iter().any(|each| each.targets.is_none()),
        }
    }

    /// A disk that is away keeps its name, unless its section has gone or lists the target elsewhere.
    fn may_return(&self, name: &str, holder: &Holder) -> bool {
        let Self { roster, target } = self;
        let is_holders = |portal: &Portal| holder.portals.contains(&portal.to_string());
        let expects_it = |scouted: &Scouted| {
            scouted.section.portal.to_string() == holder.section
                && (scouted.listing_of(&target.name))
                    .is_none_or(|found| found.portals.iter().any(is_holders))
        };
        (roster.discovered.contains(name) && roster.is_in_use(name))
            || roster.scouts.iter().any(expects_it)
    }

    fn must_wait(&self, disk: &Disk) -> bool {
        let Self { roster, target } = self;
        let is_recent = |started: Instant| started.elapsed() < HEAD_START;
        let sections = roster.scouts.iter();
        let mut sections = sections.take_while(|each| each.section.portal != *disk.section);
        let portals = target.portals.iter().map(|(portal, _)| portal);
        let mut portals = portals.take_while(|portal| *portal != disk.portals[0]);
        sections.any(|each| each.targets.is_none() && is_recent(each.started))
            || portals.any(|portal| {
                let lookout = roster.lookouts.get(&place(portal, &target.name));
                lookout.is_none_or(|each| each.luns.is_none() && is_recent(each.started))
            })
    }

    fn served_identity(&self, name: &str) -> Option<String> {
        self.roster.served_identity(name)
    }
}

impl Roster {
    /// Starts and ends scouts. Removing a section removes its exports, used or not.
    pub(super) fn follow_sections(&mut self, sections: &[Discover]) {
        let mut old = std::mem::take(&mut self.scouts);
        for section in sections {
            let earlier = old
                .iter()
                .position(|each| each.section.portal == section.portal);
            let scouted = match earlier.map(|index| old.swap_remove(index)) {
                Some(same) if same.section == *section => same,
                changed => self.start_scout(section, changed.and_then(|each| each.targets)),
            };
            self.scouts.push(scouted);
        }
        let was_listed = |path: &LunAddress| old.iter().any(|removed| removed.lists(path));
        let stays = |name: &String| {
            let running = self.running.get(name).filter(|_| !sections.is_empty());
            running.is_some_and(|each| !each.plan.borrow().config.paths.iter().any(was_listed))
        };
        self.discovered.retain(stays);
    }

    fn start_scout(&self, section: &Discover, targets: Option<Vec<FoundTarget>>) -> Scouted {
        let portal = section.portal.clone();
        let report = self.recorder(move |roster, targets| {
            let scouted = roster
                .scouts
                .iter_mut()
                .find(|each| each.section.portal == portal);
            scouted.map(|each| each.targets = Some(targets)).is_some()
        });
        let caller = self.context.caller.clone();
        let progress = watch::Sender::default();
        Scouted {
            section: section.clone(),
            targets,
            progress: progress.subscribe(),
            started: Instant::now(),
            _task: Task::spawn(scout::watch_portal(
                caller,
                section.clone(),
                progress,
                report,
            )),
        }
    }

    fn start_lookout(&self, session: Arc<Session>, luns: Option<Luns>) -> Lookout {
        let place = place(&session.portal, &session.target);
        let report = self.recorder(move |roster, luns: Luns| {
            let lookout = roster.lookouts.get_mut(&place);
            let lookout = lookout.filter(|lookout| lookout.luns.as_ref() != Some(&luns));
            lookout.map(|lookout| lookout.luns = Some(luns)).is_some()
        });
        let known = luns.clone().unwrap_or_default();
        Lookout {
            _task: Task::spawn(scout::watch_luns(session.clone(), known, report)),
            session,
            luns,
            started: Instant::now(),
        }
    }

    pub(super) fn listed_targets(&self) -> Vec<Listed> {
        let mut merged = BTreeMap::new();
        for (section, scouted) in self.scouts.iter().enumerate() {
            for target in scouted.targets() {
                let listed = merged.entry(target.name.as_str()).or_insert(Listed {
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

    /// A discovered place has one session, with the settings of the first section that lists it.
    pub(super) fn listed_places(&self, listed: &[Listed]) -> BTreeMap<Place, SessionOptions> {
        let mut places = BTreeMap::new();
        for target in listed {
            for (portal, section) in &target.portals {
                let options = &self.scouts[*section].section.options.session;
                places.insert(place(portal, &target.name), options.clone());
            }
        }
        places
    }

    fn is_in_use(&self, name: &str) -> bool {
        let running = self.running.get(name);
        running.is_some_and(|running| Arc::strong_count(&running.export.users) > 1)
    }

    fn served_identity(&self, name: &str) -> Option<String> {
        let running = (self.running.get(name)).filter(|_| self.discovered.contains(name))?;
        let view = running.export.view.borrow();
        Some(view.device.as_ref()?.identity.clone())
    }

    fn luns_at(&self, portal: &Portal, target: &TargetName) -> Option<&Luns> {
        self.lookouts.get(&place(portal, target))?.luns.as_ref()
    }

    /// The portals that showed the disk. With a unique identity, which the export then insists on, also
    /// those that are listed beside them and have shown no other.
    fn portals_of<'a>(&self, target: &'a Listed, lun: u16, disk: &Disk) -> Vec<&'a Portal> {
        let showed_it = |portal: &Portal| disk.portals.contains(&portal);
        let may_lead_there = |portal: &Portal| {
            let mut listings =
                (self.scouts.iter()).filter_map(|each| each.listing_of(&target.name));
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

    fn export_of(&self, name: &str, target: &Listed, lun: u16, disk: &Disk) -> config::Export {
        let address = |portal: &Portal| LunAddress {
            portal: portal.clone(),
            target: target.name.clone(),
            lun,
        };
        let mut sections = self.scouts.iter().map(|each| &each.section);
        let section = sections.find(|section| section.portal == *disk.section);
        config::Export {
            name: name.to_owned(),
            paths: (self.portals_of(target, lun, disk).into_iter().map(address)).collect(),
            // Whatever the portals show later, an export that is up stays with its disk.
            identity: self.served_identity(name).or(disk.identity.clone().ok()),
            attach: false,
            options: section.expect("a section listed the disk").options.clone(),
        }
    }

    fn want_lun(&self, wanted: &mut Wanted, target: &Listed, lun: u16) {
        let disks = naming::group(target.portals.iter().filter_map(|(portal, section)| {
            Some(Shown {
                portal,
                section: &self.scouts[*section].section.portal,
                identity: self.luns_at(portal, &target.name)?.get(&lun)?,
            })
        }));
        let plain = format!("{}/{lun}", target.name);
        let known = Known {
            roster: self,
            target,
        };
        let names = self.names.assign(&plain, &disks, &known);
        for (disk, name) in disks.iter().zip(names) {
            let Some(name) = name else {
                wanted.is_waiting = true;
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
                (wanted.warnings).insert(format!(
                    "discovery keeps {name} at {portal} apart from {plain}: {why}"
                ));
            }
            let export = self.export_of(&name, target, lun, disk);
            wanted.exports.insert(name, Arc::new(export));
        }
    }

    pub(super) fn discovered_exports(
        &mut self,
        listed: &[Listed],
    ) -> BTreeMap<String, Arc<config::Export>> {
        let mut wanted = Wanted::default();
        // One that has vanished stays while it is in use, since it may be back within `hold`.
        for name in self.discovered.iter().filter(|name| self.is_in_use(name)) {
            let config = self.running[name].plan.borrow().config.clone();
            wanted.exports.insert(name.clone(), config);
        }
        for target in listed {
            let portals = target.portals.iter();
            let shown = portals.filter_map(|(portal, _)| self.luns_at(portal, &target.name));
            for &lun in BTreeSet::from_iter(shown.flat_map(Luns::keys)) {
                if wanted.exports.len() >= MAX_DISCOVERED {
                    wanted.warnings.insert(format!(
                        "discovery found more than {MAX_DISCOVERED} LUNs; the others are skipped"
                    ));
                    break;
                }
                self.want_lun(&mut wanted, target, lun);
            }
        }
        for warning in wanted.warnings.difference(&self.warnings) {
            warn!("{warning}");
        }
        self.warnings = wanted.warnings;
        self.discovered = wanted.exports.keys().cloned().collect();
        self.names.limit(4 * MAX_DISCOVERED, &self.discovered);
        if wanted.is_waiting && self.head_start.is_none() {
            let again = self.recorder(|roster, ()| roster.head_start.take().is_some());
            self.head_start = Some(Task::spawn(async move {
                sleep(HEAD_START).await;
                again(());
            }));
        }
        wanted.exports
    }

    pub(super) fn post_lookouts(&mut self, listed: &[Listed], wishes: &Wishes) {
        let mut old = std::mem::take(&mut self.lookouts);
        for target in listed {
            let places = target.portals.iter();
            let places = places.map(|(portal, _)| place(portal, &target.name));
            let remote = self.remote_for(places.collect(), None);
            for (portal, section) in &target.portals {
                let options = &self.scouts[*section].section.options.session;
                let session = wishes.session(&remote, portal, &target.name, options);
                let place = place(portal, &target.name);
                let lookout = match old.remove(&place) {
                    Some(same) if Arc::ptr_eq(&same.session, &session) => same,
                    other => self.start_lookout(session, other.and_then(|each| each.luns)),
                };
                self.lookouts.insert(place, lookout);
            }
        }
    }
}
