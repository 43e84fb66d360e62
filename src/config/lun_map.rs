//! `luns` in an entry of `allow`: which LUNs an initiator sees, and under which numbers.

use std::collections::{BTreeMap, HashSet};

use super::MAX_LUN;
use super::field::Field;
use super::spec::{Integer, ListOrMap};
use super::validation::Unique;
use crate::text::quote;

/// The `id` of the LUN behind each number that an initiator sees. No `id` is there twice.
pub type LunMap = BTreeMap<u16, u16>;

/// `ids` are the target's LUNs. `None` if the key is not set.
pub(super) fn validate(luns: Field<ListOrMap<Integer>>, ids: &HashSet<u16>) -> Option<LunMap> {
    let existing = |item: &Field<Integer>| {
        let id = item.within(0..=MAX_LUN)?;
        if !ids.contains(&id) {
            item.error(
                format!("`luns` names LUN {id}, which this target does not have"),
                "remove it, or add a [[target.lun]] with that id",
            );
        }
        Some(id)
    };
    let (list, entries) = luns.split();
    let mut map = LunMap::from_iter(list.each(|item| existing(&item).map(|id| (id, id))));
    let (mut numbers, mut shown) = (Unique::default(), Unique::default());
    for item in entries {
        let Some(number) = item.name().parse().ok().filter(|it| *it <= MAX_LUN) else {
            item.error(
                format!("{} in `luns` is not a LUN number", quote(item.name())),
                format!("write luns = {{ NUMBER = ID }}, with numbers from 0 to {MAX_LUN}"),
            );
            continue;
        };
        let Some(id) = existing(&item) else { continue };
        let what = format_args!("the number {number}");
        numbers.claim(&number, &item, what, "give it to one LUN");
        let remedy = "show a LUN under one number, or the initiator finds two disks";
        shown.claim(&id, &item, format_args!("LUN {id}"), remedy);
        map.insert(number, id);
    }
    luns.is_set().then_some(map)
}
