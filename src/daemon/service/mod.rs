//! The daemon as a service: its signals, its control socket, and what it tells systemd.

mod systemd;

use std::error::Error;
use std::io;
use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::ready;
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{error, info, warn};

use self::systemd::{StatusLine, notify};
use super::objects::Completion;
use super::{Daemon, Sources, process};
use crate::config::{Added, Config, Object, ObjectName};
use crate::control::server::{self, ChangeRequest, MAX_QUEUED};
use crate::control::{Answer, Change, Done};
use crate::socket::{self, PrivateListener};
use crate::text::escape_path;

/// The process exits this long after SIGTERM at the latest, whatever its peers and stores do.
const EXIT_DEADLINE: Duration = Duration::from_secs(28);
/// How long a change that is under way may delay the stop.
const CHANGE_GRACE: Duration = Duration::from_secs(2);

async fn begin_stop() {
    info!("stopping");
    std::thread::spawn(|| {
        std::thread::sleep(EXIT_DEADLINE);
        error!("still not stopped, so a flush may be unconfirmed; exiting");
        std::thread::sleep(Duration::from_millis(100));
        std::process::exit(1);
    });
    notify(|| sd_notify::notify(&[NotifyState::Stopping])).await;
}

/// Ends at the first SIGTERM or SIGINT after this call.
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

struct RunningDaemon {
    daemon: Daemon,
    sources: Sources,
    status_line: StatusLine,
}

impl RunningDaemon {
    async fn reload(&mut self) -> Answer<Done> {
        info!("reloading");
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            notify(move || sd_notify::notify(&[NotifyState::Reloading, now])).await;
        }
        let outcome = self.daemon.reload(&mut self.sources).await;
        socket::wait_for_removals().await;
        match &outcome {
            Ok(done) => {
                done.warnings.iter().for_each(|warning| warn!("{warning}"));
                info!("{}", done.message);
            }
            Err(causes) => causes.lines().for_each(|cause| error!("{cause}")),
        }
        let first_cause = (outcome.as_ref().err()).and_then(|causes| causes.lines().next());
        self.status_line.end_reload(first_cause).await;
        outcome
    }

    async fn apply(&mut self, change: Change) -> Answer<Completion> {
        let (daemon, sources) = (&mut self.daemon, &mut self.sources);
        let said = |message| Done {
            message,
            ..Done::default()
        };
        let done = match change {
            Change::Reload => self.reload().await?,
            Change::Add {
                object: name,
                settings,
                replace,
            } => {
                return daemon
                    .add(sources, Object { name, settings }, replace)
                    .await;
            }
            Change::Remove { object } => return daemon.remove(sources, object).await,
            Change::Resize { target, id, size } => {
                daemon
                    .resize(sources, ObjectName::Lun { target, id }, size)
                    .await?
            }
            Change::Attach(name) => said(escape_path(&daemon.devices.attach(&name).await?)),
            Change::Detach(name) => daemon
                .devices
                .detach(&name)
                .await
                .map(|()| Done::default())?,
            Change::ShortenHold => {
                info!("the host is powering off, so I/O waits only briefly for a path");
                daemon.devices.shorten_hold();
                Done::default()
            }
        };
        Ok(ready(Ok(done)).boxed())
    }

    /// Applies changes one at a time, until a signal stops the daemon.
    async fn apply_changes(
        &mut self,
        mut requests: mpsc::Receiver<ChangeRequest>,
        mut hangup: Signal,
        stop: impl Future<Output = ()>,
    ) {
        let mut stop = pin!(stop);
        loop {
            let (change, answer) = tokio::select! {
                biased;
                () = &mut stop => return begin_stop().await,
                _ = hangup.recv() => (Change::Reload, None),
                Some(request) = requests.recv() => (request.change, Some(request.answer)),
            };
            let mut applying = pin!(async {
                let applied = self.apply(change).await;
                // The next change need not wait for an export that is closing.
                tokio::spawn(async {
                    let outcome = async { applied?.await }.await;
                    answer.map(|answer| answer.send(outcome))
                });
            });
            tokio::select! {
                () = &mut applying => {}
                () = &mut stop => {
                    begin_stop().await;
                    return timeout(CHANGE_GRACE, applying).await.unwrap_or(());
                }
            }
        }
    }
}

/// Runs the daemon until SIGTERM or SIGINT. Returns whether every flush was confirmed.
pub async fn run(path: &Path, config: Config, added: Added) -> Result<bool, Box<dyn Error>> {
    let (stop, hangup) = (stop_signal()?, signal(SignalKind::hangup())?);
    if config.has_exports() {
        process::guard_against_deadlock();
    }
    let daemon = Daemon::start(&config).await?;
    let socket = match PrivateListener::bind(&config.control).await {
        Ok(socket) => socket,
        Err(cause) => {
            daemon.shutdown().await;
            let at = escape_path(&config.control);
            let problem = format!("cannot listen for commands at {at}: {cause}; change `control`");
            return Err(problem.into());
        }
    };
    let (requests, queue) = mpsc::channel(MAX_QUEUED);
    let commands = tokio::spawn(server::serve(socket, daemon.observer(), requests));
    info!("iserd {} is ready", env!("CARGO_PKG_VERSION"));
    notify(|| sd_notify::notify(&[NotifyState::Ready])).await;

    let status_line = StatusLine::default();
    let reports = tokio::spawn(status_line.clone().report_health(daemon.observer()));
    let mut running = RunningDaemon {
        daemon,
        sources: Sources {
            path: path.to_owned(),
            config,
            added,
        },
        status_line,
    };
    running.apply_changes(queue, hangup, stop).await;
    reports.abort();
    commands.abort();
    let _ = commands.await;
    Ok(running.daemon.shutdown().await)
}
