//! Whether what a change has added can be used yet, and why not.

use std::collections::{BTreeMap, BTreeSet};

use super::health::Part;
use super::status::Status;
use crate::text::escape;

impl Status {
    /// Adds what the parts bring with them. An export's paths are not among that, since one is enough.
    fn with_dependents(&self, parts: &[Part]) -> BTreeSet<Part> {
        let mut all = BTreeSet::from_iter(parts.iter().cloned());
        let mut found = BTreeSet::new();
        for section in &self.discovery {
            let url = section.portal.url.clone();
            if all.contains(&Part::Discovery { url }) {
                found.extend(section.targets.iter().map(|target| target.url.as_str()));
            }
        }
        all.extend(
            found
                .iter()
                .map(|&url| Part::DiscoveredTarget { url: url.into() }),
        );
        for each in &self.exports {
            let export = || each.name.clone();
            let mut targets = (each.paths.iter()).filter_map(|it| it.address.url.rsplit_once('/'));
            if targets.any(|(target, _)| found.contains(target)) {
                all.insert(Part::Export { export: export() });
            }
            if all.contains(&Part::Export { export: export() }) {
                all.extend(
                    each.device
                        .iter()
                        .map(|_| Part::Device { export: export() }),
                );
                all.extend(
                    each.socket
                        .iter()
                        .map(|_| Part::Socket { export: export() }),
                );
            }
        }
        for each in &self.targets {
            let target = || each.name.clone();
            if all.contains(&Part::Target { target: target() }) {
                all.extend(each.portals.iter().map(|portal| Part::Portal {
                    target: target(),
                    url: portal.url.clone(),
                }));
            }
        }
        all
    }

    /// One line for each cause that keeps these parts from being used. The lines are safe to print.
    pub fn obstacles(&self, parts: &[Part]) -> Vec<String> {
        let mut wanted = self.with_dependents(parts);
        let mut causes = BTreeMap::new();
        let mut is_export_unusable = false;
        // An export comes just before its paths, which say why it is down.
        for (part, state, problems) in self.parts(|_, _| true) {
            let lasting = problems.iter().find(|problem| problem.lasts());
            let fault = lasting.map(|problem| problem.message.clone());
            let fault = fault.or_else(|| state.is_fault().then(|| format!("it is {state}")));
            let is_wanted = wanted.remove(&part);
            if matches!(part, Part::Export { .. }) {
                is_export_unusable = is_wanted && fault.is_some();
            }
            if is_wanted || (is_export_unusable && matches!(part, Part::Path { .. })) {
                causes.extend(fault.map(|fault| (part, fault)));
            }
        }
        let absent = wanted
            .into_iter()
            .map(|part| (part, "the daemon does not have it".into()));
        let all = causes.into_iter().chain(absent);
        Vec::from_iter(all.map(|(part, cause): (_, String)| escape(&format!("{part}: {cause}"))))
    }
}
