//! Answers `iserd path disable` and `iserd path enable`. They wait for I/O, so they bypass the queue of changes.

use super::status::{path_state, source_of};
use crate::control::Answer;
use crate::control::paths::{ChangedPath, ChangedPaths, PathRequest};
use crate::initiator::Service;
use crate::initiator::maintenance::{Report, Selection};

fn selection(request: &PathRequest) -> Answer<Selection> {
    let (address, source) = (request.address.as_deref(), request.source.as_deref());
    Selection::parse(address, source, request.export.clone())
}

fn describe(report: Report) -> ChangedPaths {
    let paths = report.paths.into_iter().map(|(export, path)| ChangedPath {
        export,
        url: path.address.url(),
        source: source_of(&path.address.portal),
        state: path_state(&path),
    });
    ChangedPaths {
        paths: paths.collect(),
        warnings: report.warnings,
    }
}

pub async fn disable(initiator: &Service, request: PathRequest) -> Answer<ChangedPaths> {
    let disabled = initiator.disable_paths(selection(&request)?, request.force, request.wait()?);
    disabled.await.map(describe)
}

pub async fn enable(initiator: &Service, request: PathRequest) -> Answer<ChangedPaths> {
    let wait = request.wait_seconds.and(Some(request.wait()?));
    let enabled = initiator.enable_paths(selection(&request)?, wait);
    enabled.await.map(describe)
}
