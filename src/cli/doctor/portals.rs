//! A trial login on each path. It uses session IDs of its own, so the daemon's sessions are not ended.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};

use super::Report;
use crate::cli::tool;
use crate::config::{Config, Discover, Export, LunAddress, Portal, SessionOptions, TargetName};
use crate::initiator::discovery::{Discoverer, Found, Survey, survey, targets_at_once};
use crate::initiator::{Disk, Failure, LocalInitiator, Login};
use crate::state::HostIdentity;
use crate::text::{count, format_size};

type SurveyResult = Result<Survey, Failure>;

/// The daemon has one session for each of these.
#[derive(Clone, PartialEq, Eq)]
struct SessionSettings {
    portal: Portal,
    target: TargetName,
    options: SessionOptions,
}

impl SessionSettings {
    fn of(path: &LunAddress, export: &Export) -> Self {
        Self {
            portal: path.portal.clone(),
            target: path.target.clone(),
            options: export.options.session.clone(),
        }
    }
}

/// A failure's text is its cause and then, after a semicolon, most often its remedy.
fn report_failure(report: &mut Report, subject: &str, failure: &Failure) {
    let fallback = "check the address, and see the target's log";
    let message = &*failure.message;
    let (cause, remedy) = message.split_once("; ").unwrap_or((message, fallback));
    report.problem(format_args!("{subject}: {cause}"), remedy);
}

async fn ask(local: &Arc<LocalInitiator>, section: &Discover) -> Result<Found, Failure> {
    let (options, chap) = (&section.options.session, section.discovery_chap.as_ref());
    let mut discoverer = Discoverer::new(local.clone(), &section.portal, options, chap);
    discoverer.find_targets().await
}

fn report_discovery(
    report: &mut Report,
    local: &LocalInitiator,
    section: &Discover,
    found: Result<Found, Failure>,
) -> Option<Vec<SessionSettings>> {
    let (portal, options) = (&section.portal, &section.options.session);
    let subject = format!("discovery at {portal}");
    let report_it = |failure: &Failure| report_failure(report, &subject, failure);
    let found = found.inspect_err(report_it).ok()?;
    for warning in &found.warnings {
        report.warning(
            format_args!("{subject}: {warning}"),
            "correct it on the target",
        );
    }
    if let Some(note) = found.note_on_forwarding() {
        report.ok(format_args!("{subject}: {note}"));
    }
    let initiator = &local.identity().initiator_name;
    match found.targets.len() {
        0 => report.warning(
            format_args!("{subject} lists no target"),
            format_args!("add {initiator} to a target's access list"),
        ),
        number => report.ok(format_args!("{subject} lists {}", count(number, "target"))),
    }
    let sessions = found.targets.iter().flat_map(|target| {
        target.portals.iter().map(|portal| SessionSettings {
            portal: portal.clone(),
            target: target.name.clone(),
            options: options.clone(),
        })
    });
    Some(sessions.collect())
}

/// The device and the key mode that a path really gets.
fn report_keys(report: &mut Report, subject: &str, survey: &SurveyResult) {
    let Some(rdma) = survey.as_ref().ok().and_then(|found| found.rdma.as_ref()) else {
        return;
    };
    match &rdma.fallback {
        None => report.ok(format_args!("{subject} runs on {rdma}")),
        Some(cause) => report.warning(
            format_args!("{subject} runs on {rdma}, since {cause}, so the target can reach all buffers of its exports"),
            "set keys = \"arena\" to accept that, or use a device with type 2 memory windows",
        ),
    }
}

async fn survey_all(
    local: &Arc<LocalInitiator>,
    sessions: &[SessionSettings],
) -> Vec<SurveyResult> {
    let try_one = async |(index, (session, copy)): (usize, (&SessionSettings, u16))| {
        let own = session.clone();
        let login = Login::new(local.clone(), own.portal, own.target, own.options, copy);
        (index, survey(&login).await)
    };
    let transports = sessions.iter().map(|session| session.portal.transport);
    let at_once = transports.map(targets_at_once).min().unwrap_or(1);
    let numbered = sessions.iter().zip((0..u16::MAX).cycle()).enumerate();
    let surveys = stream::iter(numbered).map(try_one);
    let surveys: BTreeMap<_, _> = surveys.buffer_unordered(at_once).collect().await;
    surveys.into_values().collect()
}

fn find_disk(survey: &SurveyResult, lun: u16) -> Result<&Disk, Failure> {
    let disks = &survey.as_ref().map_err(Failure::clone)?.disks;
    let Some((_, disk)) = disks.iter().find(|(number, _)| *number == lun) else {
        return Err(Failure::lasting(format_args!(
            "the target shows this initiator no disk as LUN {lun}; see which it has with `iserd discover`"
        )));
    };
    disk.as_ref().map_err(Failure::clone)
}

fn check_export<'a>(
    report: &mut Report,
    export: &Export,
    survey_of: impl Fn(&SessionSettings) -> &'a SurveyResult,
) {
    let mut expected = export.identity.clone();
    for path in &export.paths {
        let subject = format!("export {}: {path}", export.name);
        let survey = survey_of(&SessionSettings::of(path, export));
        report_keys(report, &subject, survey);
        let disk = match find_disk(survey, path.lun) {
            Ok(disk) => disk,
            Err(failure) => {
                report_failure(report, &subject, &failure);
                continue;
            }
        };
        let found = disk.info.identity_at(path);
        let expected = expected.get_or_insert_with(|| found.clone());
        if found != *expected {
            report.problem(
                format_args!("{subject} leads to the disk {found} instead of {expected}"),
                "correct the path, or the export's `identity`",
            );
        } else if let Some(ambiguity) = disk.info.ambiguity() {
            report.warning(
                format_args!("{subject} {ambiguity}, so a swapped disk would go unnoticed"),
                ambiguity.remedy(),
            );
        } else {
            let size = format_size(disk.capacity.size);
            report.ok(format_args!("{subject} is a disk of {size}, {found}"));
        }
    }
}

fn start_initiator(config: &Config) -> tool::Outcome<Arc<LocalInitiator>> {
    let identity = HostIdentity::peek(&config.state_dir, &config.initiator)?;
    tool::local(identity, Duration::ZERO, 1).map(Arc::new)
}

/// Returns how many sessions the daemon will have on RDMA devices, as far as that can be told.
pub async fn check(report: &mut Report, config: &Config) -> usize {
    let mut sessions = Vec::new();
    for export in &config.exports {
        for path in &export.paths {
            let session = SessionSettings::of(path, export);
            if !sessions.contains(&session) {
                sessions.push(session);
            }
        }
    }
    let configured = sessions.len();
    let mut without_targets: Vec<_> = config.discovers.iter().collect();
    match config.has_exports().then(|| start_initiator(config)) {
        None => {}
        Some(Err(error)) => report.problem(
            format_args!("cannot try the portals: {error}"),
            "run this as the daemon's user",
        ),
        Some(Ok(local)) => {
            let answers = join_all(config.discovers.iter().map(|each| ask(&local, each))).await;
            without_targets.clear();
            for (section, found) in config.discovers.iter().zip(answers) {
                match report_discovery(report, &local, section, found) {
                    Some(found) if !found.is_empty() => sessions.extend(found),
                    _ => without_targets.push(section),
                }
            }
            let surveys = survey_all(&local, &sessions).await;
            let survey_of = |wanted: &SessionSettings| {
                let index = sessions.iter().position(|session| session == wanted);
                &surveys[index.expect("each path has a session")]
            };
            for export in &config.exports {
                check_export(report, export, survey_of);
            }
            for (session, survey) in sessions.iter().zip(&surveys).skip(configured) {
                let subject = format!("{}/{}", session.portal, session.target);
                report_keys(report, &subject, survey);
                match survey {
                    Ok(Survey { disks, .. }) => {
                        report.ok(format_args!("{subject} has {}", count(disks.len(), "disk")))
                    }
                    Err(failure) => report_failure(report, &subject, failure),
                }
            }
        }
    }
    // Each queue has sessions and an arena of its own.
    let of_sections = (config.discovers.iter()).map(|section| section.options.queues);
    let discovered = of_sections.max().unwrap_or(1);
    let queues = |(index, session): (usize, &SessionSettings)| {
        let uses_it = |export: &&Export| {
            (export.paths.iter()).any(|path| SessionSettings::of(path, export) == *session)
        };
        let of_exports = config.exports.iter().filter(uses_it);
        let most = of_exports.map(|export| export.options.queues).max();
        most.filter(|_| index < configured).unwrap_or(discovered)
    };
    let portals = sessions.iter().map(|session| &session.portal);
    let unlisted = without_targets
        .iter()
        .map(|it| (&it.portal, it.options.queues));
    (portals.zip(sessions.iter().enumerate().map(queues)))
        .chain(unlisted)
        .filter(|(portal, _)| portal.transport.uses_verbs())
        .map(|(_, queues)| queues.min(config.engine.reactors))
        .sum()
}
