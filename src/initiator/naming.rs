//! Which discovered portals lead to one disk, and which export name each disk has.
//!
//! Several servers can have one target name, and with default settings one identity too. So portals are
//! joined only on an identity that is unique. A name stays with its disk, also over a restart at which
//! only another server answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::Portal;
use crate::proto::scsi::Ambiguity;
use crate::state::{Record, StateDir, StateError};

const DISCOVERY: Record = Record {
    folder: "discovery",
    version: 1,
};
const NAMES: &str = "names";

/// A LUN's identity if no other disk can have it, or else why one can.
pub type UniqueIdentity = Result<String, Ambiguity>;

/// One LUN of one target, as a portal shows it.
pub struct Shown<'a> {
    pub portal: &'a Portal,
    /// The portal of the `[[discover]]` section that listed this one.
    pub section: &'a Portal,
    pub identity: &'a UniqueIdentity,
}

/// The portals that are known to lead to one disk, in order of preference.
pub struct Disk<'a> {
    pub portals: Vec<&'a Portal>,
    pub section: &'a Portal,
    pub identity: &'a UniqueIdentity,
}

pub fn group<'a>(shown: impl Iterator<Item = Shown<'a>>) -> Vec<Disk<'a>> {
    let mut disks: Vec<Disk> = Vec::new();
    for each in shown {
        let is_same = |disk: &&mut Disk| each.identity.is_ok() && disk.identity == each.identity;
        match disks.iter_mut().find(is_same) {
            Some(disk) => disk.portals.push(each.portal),
            None => disks.push(Disk {
                portals: vec![each.portal],
                section: each.section,
                identity: each.identity,
            }),
        }
    }
    disks
}

/// The disk that a name was last given to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// Only one that is unique.
    identity: Option<String>,
    pub portals: Vec<String>,
    pub section: String,
    /// It first appeared behind a portal of the disk that has the plain name, and may be replacing that.
    may_replace: bool,
}

impl Holder {
    fn of(disk: &Disk) -> Self {
        Self {
            identity: disk.identity.clone().ok(),
            portals: disk.portals.iter().map(ToString::to_string).collect(),
            section: disk.section.to_string(),
            may_replace: false,
        }
    }

    fn has_identity_of(&self, other: &Self) -> bool {
        self.identity.is_some() && self.identity == other.identity
    }

    fn shares_portal_with(&self, other: &Self) -> bool {
        self.portals.iter().any(|each| other.portals.contains(each))
    }

    /// Whether `other` has taken this disk's place, and no portal is left that may still have this one.
    fn is_replaced_by(&self, other: &Self, known: &impl Knowledge) -> bool {
        self.shares_portal_with(other) && !self.portals.iter().any(|each| known.is_unheard(each))
    }
}

/// What discovery knows of one target name and LUN number, besides the disks that it has found.
pub trait Knowledge {
    /// Whether the portal may lead to the LUN, but has not said what it has there.
    fn is_unheard(&self, portal: &str) -> bool;
    /// Whether the name must be kept for its disk, which is away.
    fn may_return(&self, name: &str, holder: &Holder) -> bool;
    /// Whether a portal with a better claim to the plain name has only just been asked.
    fn must_wait(&self, disk: &Disk) -> bool;
    /// The identity of the disk that a running export of this name has settled on.
    fn served_identity(&self, name: &str) -> Option<String>;
}

type Holders = BTreeMap<String, Holder>;

#[derive(Default)]
pub struct Names(watch::Sender<Holders>);

impl Names {
    /// The names that earlier daemons gave. Changes are saved in the background.
    pub fn load(state: &StateDir) -> Result<Self, StateError> {
        let consequence = "the names of discovered exports may change at a restart";
        state.autosave(DISCOVERY, NAMES, consequence).map(Self)
    }

    /// Names the disks that one target name and LUN number lead to. `plain` is `TARGET/LUN`. A disk
    /// gets `None` while it has to wait.
    pub fn assign(
        &self,
        plain: &str,
        disks: &[Disk],
        known: &impl Knowledge,
    ) -> Vec<Option<String>> {
        let found = Vec::from_iter(disks.iter().map(Holder::of));
        let mut names = match_holders(&self.0.borrow(), plain, &found, known);
        self.0.send_if_modified(|holders| {
            for (index, disk) in disks.iter().enumerate() {
                let is_free = |name: &String| {
                    !names.iter().flatten().any(|given| given == name)
                        && holders
                            .get(name)
                            .is_none_or(|old| !known.may_return(name, old))
                };
                if names[index].is_none() {
                    let name = candidates(plain, disk.portals[0]).find(is_free);
                    names[index] = name.filter(|name| name != plain || !known.must_wait(disk));
                }
            }
            let (of_plain, mut is_changed) = (holders.get(plain).cloned(), false);
            for (name, mut holder) in names.iter().zip(found) {
                let Some(name) = name else {
                    continue;
                };
                match holders.get(name) {
                    Some(old) if old.has_identity_of(&holder) => {
                        let unheard = old.portals.iter().filter(|each| known.is_unheard(each));
                        holder.portals.extend(unheard.cloned());
                        holder.may_replace = old.may_replace;
                    }
                    // Until iserd restarts, the export waits for its own disk.
                    Some(old)
                        if old.identity.is_some()
                            && old.identity == known.served_identity(name) =>
                    {
                        continue;
                    }
                    _ => {
                        holder.may_replace = name != plain
                            && holder.identity.is_some()
                            && of_plain
                                .as_ref()
                                .is_some_and(|old| old.shares_portal_with(&holder));
                    }
                }
                is_changed |= holders.insert(name.clone(), holder.clone()) != Some(holder);
            }
            is_changed
        });
        names
    }

    /// Every name that has been given, with its disk's identity if that is unique.
    pub fn given(&self) -> Vec<(String, Option<String>)> {
        let holders = self.0.borrow();
        let own = |(name, holder): (&String, &Holder)| (name.clone(), holder.identity.clone());
        holders.iter().map(own).collect()
    }

    /// A portal can list new targets without end, so past `most` names those not in use are forgotten.
    pub fn limit(&self, most: usize, is_in_use: impl Fn(&str) -> bool) {
        self.0.send_if_modified(|holders| {
            let is_over = holders.len() > most;
            if is_over {
                holders.retain(|name, _| is_in_use(name));
            }
            is_over
        });
    }
}

/// The names that these disks have already, or take over from the disks that they replace.
fn match_holders(
    holders: &Holders,
    plain: &str,
    found: &[Holder],
    known: &impl Knowledge,
) -> Vec<Option<String>> {
    let qualified = holders.range(format!("{plain}@")..format!("{plain}A"));
    let held = Vec::from_iter(holders.get_key_value(plain).into_iter().chain(qualified));
    let own = |disk| {
        held.iter()
            .copied()
            .find(|(_, old)| old.has_identity_of(disk))
    };
    let mut matches = Vec::from_iter(found.iter().map(own));
    for &(name, old) in &held {
        if matches.iter().flatten().any(|(given, _)| *given == name) {
            continue;
        }
        let heir = matches.iter_mut().zip(found).find(|(matched, disk)| {
            matched.is_none_or(|(_, own)| own.may_replace && name == plain)
                && old.is_replaced_by(disk, known)
        });
        if let Some((matched, _)) = heir {
            *matched = Some((name, old));
        }
    }
    let names = matches.into_iter().map(|each| Some(each?.0.clone()));
    names.collect()
}

fn candidates(plain: &str, portal: &Portal) -> impl Iterator<Item = String> {
    let url = portal.to_string();
    let address = url.rsplit('/').next().unwrap_or_default();
    let qualified = format!("{plain}@{address}");
    let first = [plain.to_owned(), qualified.clone()];
    first
        .into_iter()
        .chain((2..).map(move |number| format!("{qualified}-{number}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every portal that has shown nothing is unheard.
    struct Known {
        heard: Vec<String>,
        may_return: bool,
    }

    impl Knowledge for Known {
        fn is_unheard(&self, portal: &str) -> bool {
            !self.heard.iter().any(|each| each == portal)
        }

        fn may_return(&self, _: &str, _: &Holder) -> bool {
            self.may_return
        }

        fn must_wait(&self, _: &Disk) -> bool {
            false
        }

        fn served_identity(&self, _: &str) -> Option<String> {
            None
        }
    }

    /// Each disk is a port and an identity, where "" is tgt's default. Returns each export's ports.
    fn assign(names: &Names, shown: &[(u16, &str)], may_return: bool) -> Vec<(String, Vec<u16>)> {
        let parse = |&(port, identity): &(u16, &str)| -> (Portal, UniqueIdentity) {
            let unique = (!identity.is_empty()).then(|| identity.to_owned());
            let portal = format!("iscsi://host:{port}").parse().unwrap();
            (portal, unique.ok_or(Ambiguity::Tgt))
        };
        let shown = Vec::from_iter(shown.iter().map(parse));
        let disks = group(shown.iter().map(|(portal, identity)| Shown {
            portal,
            section: portal,
            identity,
        }));
        let heard = shown.iter().map(|each| each.0.to_string()).collect();
        let given = names.assign("t/1", &disks, &Known { heard, may_return });
        let ports = |disk: &Disk| disk.portals.iter().map(|portal| portal.port).collect();
        given
            .into_iter()
            .flatten()
            .zip(disks.iter().map(ports))
            .collect()
    }

    fn exports(expected: &[(&str, &[u16])]) -> Vec<(String, Vec<u16>)> {
        let own = |(name, ports): &(&str, &[u16])| ((*name).to_owned(), ports.to_vec());
        expected.iter().map(own).collect()
    }

    #[test]
    fn only_a_unique_identity_joins_portals() {
        let shown = [(1, "a"), (2, ""), (3, "a"), (4, ""), (5, "b")];
        assert_eq!(
            assign(&Names::default(), &shown, true),
            exports(&[
                ("t/1", &[1, 3]),
                ("t/1@host:2", &[2]),
                ("t/1@host:4", &[4]),
                ("t/1@host:5", &[5]),
            ])
        );
    }

    #[test]
    fn a_name_stays_with_its_disk_whichever_answers() {
        for (first, second) in [("", ""), ("a", "b")] {
            let names = Names::default();
            assign(&names, &[(1, first)], true);
            let apart = exports(&[("t/1@host:2", &[2])]);
            assert_eq!(assign(&names, &[(2, second)], true), apart);
            assert_eq!(assign(&names, &[(2, second)], false), apart);
            assert_eq!(
                assign(&names, &[(2, second), (1, first)], true),
                exports(&[("t/1@host:2", &[2]), ("t/1", &[1])])
            );
            assert_eq!(assign(&names, &[(3, "")], false), exports(&[("t/1", &[3])]));
        }
    }

    #[test]
    fn names_follow_unique_identities_to_other_portals() {
        let names = Names::default();
        assign(&names, &[(1, "a"), (2, "b")], true);
        assert_eq!(
            assign(&names, &[(1, "b")], true),
            exports(&[("t/1@host:2", &[1])])
        );
        assert_eq!(
            assign(&names, &[(1, "b"), (2, "a")], true),
            exports(&[("t/1@host:2", &[1]), ("t/1", &[2])])
        );
    }

    #[test]
    fn a_name_passes_to_a_new_disk_only_once_that_is_behind_all_its_portals() {
        let names = Names::default();
        assign(&names, &[(1, "a"), (2, "a")], true);
        assign(&names, &[(1, "a")], true);
        assert_eq!(
            assign(&names, &[(1, "b")], true),
            exports(&[("t/1@host:1", &[1])])
        );
        assert_eq!(
            assign(&names, &[(1, "b"), (2, "a")], true),
            exports(&[("t/1@host:1", &[1]), ("t/1", &[2])])
        );
        for _ in 0..2 {
            assert_eq!(
                assign(&names, &[(1, "b"), (2, "b")], true),
                exports(&[("t/1", &[1, 2])])
            );
        }
    }
}
