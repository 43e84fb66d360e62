//! The unclean-shutdown marker: what a daemon records for the next one, in case it does not stop cleanly.
//!
//! Changes are made in memory, and [`save`] writes them on a blocking thread, one save at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::records::{Crash, ExportedDisk, LostWrite, PathRecord};
use crate::blocking;
use crate::config::{self, LunAddress};
use crate::initiator::lock;
use crate::state::{Record, StateDir, StateError};

const RUN: Record = Record {
    folder: "run",
    version: 1,
};
/// Present while a daemon may have writes on their way, and so also after a crash.
const RUNNING: &str = "initiator";
/// The name of that record after a clean stop. Renaming it back needs no room on a full disk.
const STOPPED: &str = "stopped";
/// Present once the daemon has had a second session to some portal and target. The first release then
/// trusts no fence.
const EXTRA_SESSIONS: &str = "extra-sessions";
/// The paths that may have writes on their way. The next daemon's exports may not have them all.
const PATHS: &str = "paths";
/// What has changed since that list was written. A long list is not written anew for each path.
const PATH_CHANGES: &str = "path-changes";
/// A list of up to this many is written whole, and so is a longer one after this many changes.
const FEW_PATHS: usize = 32;
/// The name of the list while it lacks a path, because the disk has no room for a new list.
const INCOMPLETE_PATHS: &str = "incomplete-paths";
/// The disks that have lost a write, of which no client has been told. It outlasts a clean stop.
const LOST_WRITES: &str = "lost-writes";
const SAVE_RETRY: Duration = Duration::from_secs(2);

type Written = Result<(), StateError>;

#[derive(Serialize, Deserialize)]
struct Run {
    pid: u32,
    /// An earlier release rewrites the record without this. Only a daemon that inherits no crash sets
    /// it, so it holds for every daemon since the last clean stop.
    #[serde(default)]
    knows_sources: bool,
}

/// Paths, each with whether it is now on the list.
type PathChanges = Vec<(PathRecord, bool)>;

fn apply(changes: &PathChanges, paths: &mut BTreeSet<PathRecord>) {
    for (record, is_listed) in changes {
        match is_listed {
            true => paths.insert(record.clone()),
            false => paths.remove(record),
        };
    }
}

/// What the marker should say.
#[derive(Default)]
struct Desired {
    /// With the number of [`MarkerEntry`]s for each.
    paths: BTreeMap<PathRecord, usize>,
    /// The crashed daemon's paths that no export has taken over yet.
    inherited: Vec<PathRecord>,
    /// Counts the changes of `paths`.
    generation: u64,
    /// The paths that may have come or gone since the last save.
    touched: BTreeSet<PathRecord>,
    lost_writes: Vec<LostWrite>,
    /// The daemon is stopping, so paths stay on record when their entries are dropped.
    is_frozen: bool,
}

/// What the state folder says.
#[derive(Default)]
struct Saved {
    is_running: bool,
    has_extra_sessions: bool,
    paths: BTreeSet<PathRecord>,
    /// They are in `paths` already.
    changes: PathChanges,
    /// `paths` lacks nothing but the touched paths, so a record of those is enough.
    takes_changes: bool,
    generation: u64,
    is_incomplete: bool,
    is_retrying: bool,
}

impl Saved {
    /// Whether there was a second session to some portal and target, on a path that the list does not mark.
    /// A further queue counts as one, but only if the list is known to be the crashed daemon's own.
    fn has_unlisted_sessions(&self, is_own_list: bool) -> bool {
        let mut ports = self.paths.iter().map(|record| record.port.as_ref());
        let marks_one = ports.clone().flatten().any(|port| port.scope.is_none())
            || (is_own_list && self.paths.iter().any(|record| record.queue > 0));
        self.has_extra_sessions && (!marks_one || ports.any(|port| port.is_none()))
    }
}

struct Files {
    state: StateDir,
    started: Instant,
    /// Never held during I/O, since the Tokio thread takes it.
    desired: Mutex<Desired>,
    saved: Arc<tokio::sync::Mutex<Saved>>,
}

/// Keeps a path on record until it is dropped.
pub struct MarkerEntry {
    files: Arc<Files>,
    record: PathRecord,
}

impl Drop for MarkerEntry {
    fn drop(&mut self) {
        let mut desired = lock(&self.files.desired);
        if desired.is_frozen {
            return;
        }
        let count = desired.paths.remove(&self.record).unwrap_or_default();
        if count > 1 {
            desired.paths.insert(self.record.clone(), count - 1);
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            desired.generation += 1;
            desired.touched.insert(self.record.clone());
            runtime.spawn(save_in_background(self.files.clone()));
        }
    }
}

impl Files {
    fn inherited_in_quarantine(&self, desired: &Desired) -> Vec<PathRecord> {
        let mut inherited = desired.inherited.clone();
        inherited.retain(|record| self.started.elapsed() < record.quarantine);
        inherited
    }

    /// Saves only what has changed. Returns false if the whole list must be saved instead.
    fn save_changes(&self, saved: &mut Saved) -> bool {
        let mut desired = lock(&self.desired);
        let (generation, touched) = (desired.generation, std::mem::take(&mut desired.touched));
        let is_few = saved.changes.len() + touched.len() <= FEW_PATHS;
        if !std::mem::take(&mut saved.takes_changes) || saved.paths.len() <= FEW_PATHS || !is_few {
            return false;
        }
        let mut changes = saved.changes.clone();
        for record in touched {
            let is_listed = desired.paths.contains_key(&record);
            if is_listed != saved.paths.contains(&record) {
                changes.push((record, is_listed));
            }
        }
        drop(desired);
        if changes.len() > saved.changes.len()
            && self.state.write(RUN, PATH_CHANGES, &changes).is_err()
        {
            return false;
        }
        apply(&changes, &mut saved.paths);
        (saved.changes, saved.generation, saved.takes_changes) = (changes, generation, true);
        true
    }

    /// If a crash leaves the old changes beside the new list, they remove only paths that have sent nothing yet.
    fn write_list(&self, paths: &BTreeSet<PathRecord>, saved: &mut Saved) -> Written {
        self.state.write(RUN, PATHS, paths)?;
        self.state.remove(RUN, PATH_CHANGES)?;
        saved.changes.clear();
        Ok(())
    }

    /// A full disk stops no export. The list is then marked incomplete, so the next daemon trusts no fence.
    fn save_paths(self: &Arc<Self>, saved: &mut Saved) -> Written {
        let is_current = saved.generation == lock(&self.desired).generation;
        if is_current || self.save_changes(saved) {
            return Ok(());
        }
        let desired = lock(&self.desired);
        let generation = desired.generation;
        let mut paths = BTreeSet::from_iter(self.inherited_in_quarantine(&desired));
        let has_inherited = !paths.is_empty();
        paths.extend(desired.paths.keys().cloned());
        drop(desired);
        let is_unchanged = paths == saved.paths && !saved.is_incomplete;
        if !is_unchanged && let Err(cause) = self.write_list(&paths, saved) {
            let is_listed = |new| saved.paths.iter().any(|old| old.is_same_session(new));
            if !saved.is_incomplete && !paths.difference(&saved.paths).all(is_listed) {
                warn!("after a crash, every export would wait out its quarantine: {cause}");
                self.state.rename(RUN, PATHS, INCOMPLETE_PATHS)?;
                saved.is_incomplete = true;
            }
            if !std::mem::replace(&mut saved.is_retrying, true) {
                let files = self.clone();
                tokio::spawn(async move {
                    sleep(SAVE_RETRY).await;
                    files.saved.lock().await.is_retrying = false;
                    save_in_background(files).await;
                });
            }
            return Ok(());
        }
        (saved.paths, saved.generation, saved.takes_changes) = (paths, generation, !has_inherited);
        if std::mem::take(&mut saved.is_incomplete) {
            self.state.remove(RUN, INCOMPLETE_PATHS)?;
        }
        Ok(())
    }
}

/// Runs `first`, and then saves the paths. Callers queue, and the first one saves the paths of all.
async fn save(
    files: Option<Arc<Files>>,
    first: impl FnOnce(&Files, &mut Saved) -> Written + Send + 'static,
) -> Written {
    let Some(files) = files else { return Ok(()) };
    let mut saved = files.saved.clone().lock_owned().await;
    let write = move || first(&files, &mut saved).and_then(|()| files.save_paths(&mut saved));
    blocking::run(write).await
}

async fn save_in_background(files: Arc<Files>) {
    if let Err(cause) = save(Some(files), |_, _| Ok(())).await {
        warn!("the unclean-shutdown marker is out of date: {cause}");
    }
}

/// The default is that of a tool, which inherits nothing and records nothing.
#[derive(Clone, Default)]
pub struct UncleanMarker {
    files: Option<Arc<Files>>,
    /// `None` if the last daemon stopped cleanly.
    pub(crate) crash: Option<Crash>,
}

impl UncleanMarker {
    /// Reads the state folder, and so blocks. It writes nothing.
    pub fn open(state: &StateDir) -> Result<Self, StateError> {
        let crashed = state.read::<Run>(RUN, RUNNING)?;
        let (complete, incomplete) = (state.read(RUN, PATHS)?, state.read(RUN, INCOMPLETE_PATHS)?);
        let has_list = complete.is_some();
        let mut saved = Saved {
            is_running: crashed.is_some(),
            has_extra_sessions: state.read::<Run>(RUN, EXTRA_SESSIONS)?.is_some(),
            is_incomplete: !has_list && incomplete.is_some(),
            paths: complete.or(incomplete).unwrap_or_default(),
            changes: state.read(RUN, PATH_CHANGES)?.unwrap_or_default(),
            ..Saved::default()
        };
        apply(&saved.changes, &mut saved.paths);
        let desired = Desired {
            inherited: Vec::from_iter(saved.paths.iter().filter(|_| saved.is_running).cloned()),
            lost_writes: state.read(RUN, LOST_WRITES)?.unwrap_or_default(),
            ..Desired::default()
        };
        Ok(Self {
            crash: crashed.map(|run| Crash {
                has_list,
                may_be_earlier_release: !run.knows_sources,
                cannot_fence: saved.has_unlisted_sessions(run.knows_sources) || saved.is_incomplete,
            }),
            files: Some(Arc::new(Files {
                state: state.clone(),
                started: Instant::now(),
                desired: Mutex::new(desired),
                saved: Arc::new(saved.into()),
            })),
        })
    }

    /// When this export's quarantine for a crashed daemon's writes ends. `None` if there is none now.
    pub(crate) fn quarantine_end(&self, export: &config::Export) -> Option<Instant> {
        let end = self.files.as_ref()?.started + export.options.quarantine;
        (self.crash.is_some() && end > Instant::now()).then_some(end)
    }

    /// Hands over those of the crashed daemon's paths that led to this disk.
    pub(super) fn take_inherited(&self, disk: ExportedDisk) -> Vec<PathRecord> {
        let Some(files) = &self.files else {
            return Vec::new();
        };
        let inherited = &mut lock(&files.desired).inherited;
        Vec::from_iter(inherited.extract_if(.., |each| disk.matches(each)))
    }

    /// Call [`Self::mark_running`] before the path's first write.
    pub(crate) fn add_path(&self, record: PathRecord) -> Option<Arc<MarkerEntry>> {
        let files = self.files.clone()?;
        let mut desired = lock(&files.desired);
        *desired.paths.entry(record.clone()).or_default() += 1;
        desired.generation += 1;
        desired.touched.insert(record.clone());
        drop(desired);
        Some(Arc::new(MarkerEntry { files, record }))
    }

    /// Once this has succeeded, the next daemon would know of a crash, so writes may be sent.
    pub(crate) async fn mark_running(&self, for_extra_session: bool) -> Written {
        let Some(files) = &self.files else {
            return Ok(());
        };
        let generation = lock(&files.desired).generation;
        let mut saved = files.saved.clone().lock_owned().await;
        // Among thousands of exports, most find that the save of another has covered them.
        if saved.is_running
            && saved.generation >= generation
            && (saved.has_extra_sessions || !for_extra_session)
        {
            return Ok(());
        }
        let mark = move |Files { state, .. }: &Files, saved: &mut Saved| {
            let run = Run {
                pid: std::process::id(),
                knows_sources: true,
            };
            if !saved.is_running {
                let is_marked = state.rename(RUN, STOPPED, RUNNING)?;
                match state.write(RUN, RUNNING, &run) {
                    // On a full disk the old record will do. At worst it costs a quarantine.
                    Err(_) if is_marked => {}
                    written => written?,
                }
                saved.is_running = true;
                state.set_room_aside();
            }
            if for_extra_session && !saved.has_extra_sessions {
                state.write(RUN, EXTRA_SESSIONS, &run)?;
                saved.has_extra_sessions = true;
            }
            Ok(())
        };
        let files = files.clone();
        blocking::run(move || mark(&files, &mut saved).and_then(|()| files.save_paths(&mut saved)))
            .await
    }

    /// Returns once the paths whose entries have been dropped are off the record.
    pub(crate) async fn save(&self) -> Written {
        save(self.files.clone(), |_, _| Ok(())).await
    }

    /// `at` is the path that led to the disk.
    pub(crate) fn find_lost_write(&self, disk: ExportedDisk, at: &LunAddress) -> Option<LostWrite> {
        let all = &lock(&self.files.as_ref()?.desired).lost_writes;
        (all.iter().find(|lost| disk.matches_lost_write(lost, at))).cloned()
    }

    /// Records the lost write, or removes the record once a flush has reported it.
    pub(crate) async fn set_lost_write(&self, lost: LostWrite, is_unreported: bool) -> Written {
        let write = move |files: &Files, _: &mut Saved| {
            let mut desired = lock(&files.desired);
            desired.lost_writes.retain(|each| *each != lost);
            desired.lost_writes.extend(is_unreported.then_some(lost));
            let all = desired.lost_writes.clone();
            drop(desired);
            match all.is_empty() {
                true => files.state.remove(RUN, LOST_WRITES),
                false => files.state.write_urgently(RUN, LOST_WRITES, &all),
            }
        };
        save(self.files.clone(), write).await
    }

    pub(crate) fn freeze(&self) {
        if let Some(files) = &self.files {
            lock(&files.desired).is_frozen = true;
        }
    }

    /// Call this once no write of this daemon can land. The marker stays if a crashed daemon's writes are
    /// still in quarantine on a disk that no export has reached.
    pub(crate) async fn mark_stopped(&self) -> Written {
        if let Some(files) = &self.files
            && !(files.inherited_in_quarantine(&lock(&files.desired))).is_empty()
        {
            return Ok(());
        }
        let unmark = |files: &Files, saved: &mut Saved| {
            files.state.rename(RUN, RUNNING, STOPPED)?;
            saved.is_running = false;
            files.state.remove(RUN, EXTRA_SESSIONS)
        };
        save(self.files.clone(), unmark).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(number: usize) -> PathRecord {
        PathRecord {
            identity: number.to_string(),
            export: number.to_string(),
            path: String::new(),
            initiator: String::new(),
            quarantine: Duration::from_secs(3600),
            port: None,
            queue: 0,
        }
    }

    #[tokio::test]
    async fn after_each_save_the_next_daemon_would_find_exactly_the_paths_in_use() {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let state = StateDir::open(folder.path()).unwrap();
        let marker = UncleanMarker::open(&state).unwrap();
        let (mut entries, mut short_saves) = (BTreeMap::new(), 0);
        // The list grows past the length that is written whole, and paths come back that have just left.
        for number in (0..70).chain((0..70).rev().flat_map(|number| [number; 3])) {
            if entries.remove(&record(number)).is_none() {
                entries.insert(record(number), marker.add_path(record(number)));
            }
            marker.mark_running(false).await.unwrap();
            let next = UncleanMarker::open(&state).unwrap().files.unwrap();
            assert!(lock(&next.desired).inherited.iter().eq(entries.keys()));
            short_saves += usize::from(state.file(RUN, PATH_CHANGES).exists());
        }
        assert!(short_saves > 100, "{short_saves}");
    }
}
