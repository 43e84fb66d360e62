//! Which reactors serve which target.
//!
//! A connection goes to a reactor before it has named its target, so targets that share a
//! listener, directly or through others, share their reactors. They have as many as the largest `queues`
//! among them asks for.

use std::collections::BTreeMap;

use super::listener::ListenerKey;
use super::queues::Queues;
use super::{Error, RunningTarget};
use crate::config::Target;
use crate::engine::Engine;

/// The groups of targets that must share their reactors, as indices into `targets`.
fn groups(targets: &[&Target]) -> Vec<Vec<usize>> {
    let mut by_listener: BTreeMap<ListenerKey, Vec<usize>> = BTreeMap::new();
    for (index, target) in targets.iter().enumerate() {
        for key in target.listen.iter().map(ListenerKey::of) {
            by_listener.entry(key).or_default().push(index);
        }
    }
    let mut seen = vec![false; targets.len()];
    let mut groups = Vec::new();
    for first in 0..targets.len() {
        let (mut group, mut reached) = (Vec::new(), vec![first]);
        while let Some(index) = reached.pop() {
            if !std::mem::replace(&mut seen[index], true) {
                group.push(index);
                let keys = targets[index].listen.iter().map(ListenerKey::of);
                reached.extend(keys.filter_map(|key| by_listener.remove(&key)).flatten());
            }
        }
        groups.extend((!group.is_empty()).then_some(group));
    }
    groups
}

/// The queues that the group's running targets have, if it has any.
fn settled<'a, 'b>(
    members: &[&'b Target],
    wanted: usize,
    running: impl Fn(&str) -> Option<&'a RunningTarget>,
) -> Result<Option<Queues>, Error> {
    let pair = |target: &&'b Target| Some((*target, running(&target.name)?));
    let settled = Vec::from_iter(members.iter().filter_map(pair));
    let Some((one, RunningTarget { queues, .. })) = settled.first() else {
        return Ok(None);
    };
    let is_apart = |(_, other): &&(_, &RunningTarget)| other.queues.indices() != queues.indices();
    if let Some((other, _)) = settled.iter().find(is_apart) {
        return Err(Error::Apart(one.name.clone(), other.name.clone()));
    }
    // A group keeps its queues if the target that asked for them leaves it.
    let has = queues.count();
    let asking = if wanted > has {
        members.iter().copied().max_by_key(|each| each.queues)
    } else {
        let is_lowered = |(new, old): &&(&Target, &RunningTarget)| new.queues < old.config.queues;
        let lowered = settled.iter().find(is_lowered).filter(|_| wanted < has);
        lowered.map(|(target, _)| *target)
    };
    match asking {
        None => Ok(Some(queues.clone())),
        Some(target) => Err(Error::Queues {
            target: target.name.clone(),
            has,
            wanted,
        }),
    }
}

/// The queues of each target, by name. One that is running keeps those that it has: a change would
/// end its sessions and empty its LUNs in memory.
pub fn place<'a>(
    engine: &Engine,
    targets: &[&Target],
    running: impl Fn(&str) -> Option<&'a RunningTarget>,
    listening: impl Fn(&ListenerKey) -> Option<&'a Queues>,
) -> Result<BTreeMap<String, Queues>, Error> {
    let mut places = BTreeMap::new();
    for group in groups(targets) {
        let members = Vec::from_iter(group.iter().map(|&index| targets[index]));
        let most = members.iter().map(|each| each.queues).max();
        let wanted = engine.limit_queues(most.unwrap_or(1));
        let queues = settled(&members, wanted, &running)?.unwrap_or_else(|| {
            let portals = members.iter().flat_map(|each| &each.listen);
            let mut in_use = portals.filter_map(|portal| listening(&ListenerKey::of(portal)));
            let fitting = in_use.find(|queues| queues.count() == wanted).cloned();
            fitting.unwrap_or_else(|| Queues::place(engine, wanted))
        });
        places.extend(
            members
                .iter()
                .map(|each| (each.name.clone(), queues.clone())),
        );
    }
    Ok(places)
}
