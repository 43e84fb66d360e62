//! Room for threads that a library starts, and without which it would abort the process.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Resource, getrlimit};

use crate::{blocking, sysfs};

/// For the threads that the daemon starts meanwhile.
const SPARE: u64 = 32;

static RESERVED: AtomicU64 = AtomicU64::new(0);

/// Keep it until its threads have started.
pub struct Reservation(u64);

impl Reservation {
    pub async fn take(count: u64) -> io::Result<Self> {
        // Before the limits are read, so that threads which start in between count twice and not never.
        let needed = RESERVED.fetch_add(count, Ordering::Relaxed) + count + SPARE;
        let reservation = Self(count);
        let limit = getrlimit(Resource::Nproc).current;
        match blocking::run(move || room(Path::new("/"), limit)).await {
            Some(room) if room < needed => Err(io::Error::other(
                "too few threads are left; raise RLIMIT_NPROC, TasksMax= in the systemd unit, or the container's limit on processes",
            )),
            _ => Ok(reservation),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// How many more threads the tightest limit allows. `user_limit` covers the user's other processes too, but
/// only this one's threads can be counted.
fn room(root: &Path, user_limit: Option<u64>) -> Option<u64> {
    let process = root.join("proc/self");
    let threads = sysfs::entries(process.join("task")).len() as u64;
    let mut rooms = Vec::from_iter(user_limit.map(|limit| limit.saturating_sub(threads)));
    for line in sysfs::read(&process, "cgroup").unwrap_or_default().lines() {
        let (mount, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", group),
            [_, "pids", group] => ("sys/fs/cgroup/pids", group),
            _ => continue,
        };
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(mount).join(ancestor);
            let number = |file| sysfs::read(&folder, file)?.parse::<u64>().ok();
            let counts = number("pids.max").zip(number("pids.current"));
            rooms.extend(counts.map(|(most, current)| most.saturating_sub(current)));
        }
    }
    rooms.into_iter().min()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn room_in(cgroup: &str, groups: &[(&str, &str, u64)], user_limit: Option<u64>) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("proc/self/task/1")).unwrap();
        fs::write(root.path().join("proc/self/cgroup"), cgroup).unwrap();
        for (group, most, current) in groups {
            let folder = root.path().join("sys/fs/cgroup").join(group);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("pids.max"), format!("{most}\n")).unwrap();
            fs::write(folder.join("pids.current"), format!("{current}\n")).unwrap();
        }
        room(root.path(), user_limit)
    }

    #[test]
    fn the_tightest_limit_counts() {
        let (unit, unlimited) = ("0::/a.slice/b.service\n", ("a.slice/b.service", "max", 5));
        assert_eq!(room_in(unit, &[unlimited], None), None);
        let groups = [unlimited, ("a.slice", "100", 70)];
        assert_eq!(room_in(unit, &groups, Some(50)), Some(30));
        assert_eq!(room_in(unit, &groups, Some(20)), Some(19));
        assert_eq!(room_in(unit, &[("a.slice", "10", 70)], None), Some(0));
    }

    #[test]
    fn a_container_has_its_limit_at_the_top_in_both_versions_of_cgroups() {
        assert_eq!(room_in("0::/\n", &[("", "2048", 48)], None), Some(2000));
        let first = "8:pids:/docker/1f\n1:cpu:/docker/1f\n";
        assert_eq!(room_in(first, &[("pids", "2048", 48)], None), Some(2000));
    }
}
