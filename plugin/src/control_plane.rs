//! The control plane inside nbdkit: its thread, its log, its start and its end.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use iserd::cli::tool::{self, Outcome};
use iserd::config;
use iserd::initiator::{Export, ExportState, Service, UncleanMarker};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::nbdkit;
use crate::settings::Settings;

/// How often to look whether nbdkit wants to exit, while there is no path.
const EXIT_POLL: Duration = Duration::from_millis(250);

/// Log lines beyond this many are dropped while nbdkit's log is stalled.
const QUEUED_LINES: usize = 1024;

/// What nbdkit's threads use.
#[derive(Clone)]
pub struct RemoteLun {
    pub export: Export,
    pub runtime: Handle,
}

pub struct ControlPlane {
    pub lun: RemoteLun,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

fn start_service(settings: Settings) -> Outcome<(Service, Export)> {
    let local = tool::local(settings.identity, Duration::ZERO, 1)?;
    let buffer = config::Initiator::default().buffer;
    let service = Service::new(local, buffer, UncleanMarker::default());
    service.apply(std::slice::from_ref(&settings.export), &[]);
    let export = service.export(&settings.export.name);
    Ok((service, export.ok_or("the export did not start")?))
}

/// Logs in and out again, to learn whether the settings lead to a disk.
pub fn try_out(settings: Settings) -> Outcome<()> {
    let runtime = tool::runtime()?;
    let outcome = runtime.block_on(async {
        let (service, export) = start_service(settings)?;
        let found = export.first_attempt().await.map(drop);
        service.shutdown().await;
        Ok(found?)
    });
    runtime.shutdown_background();
    outcome
}

/// Returns if nbdkit wants to exit while I/O is held. nbdkit waits for all requests before it calls
/// `cleanup`, and held requests could take for ever.
async fn exit_during_outage(mut export: Export) {
    loop {
        let down = export
            .view
            .wait_for(|view| view.state() == ExportState::Holding);
        if down.await.is_err() || nbdkit::is_exiting() {
            return;
        }
        tokio::time::sleep(EXIT_POLL).await;
    }
}

async fn serve(service: Service, export: Export, mut stop: oneshot::Receiver<()>) {
    let interrupted = tokio::select! {
        _ = &mut stop => false,
        () = exit_during_outage(export) => true,
    };
    // A last flush that fails is logged, which is all that a plugin can do about it.
    service.shutdown().await;
    if interrupted {
        // Requests may still come, and their refusals pass through this runtime.
        let _ = stop.await;
    }
}

impl ControlPlane {
    /// Logins go on in the background.
    pub fn start(settings: Settings) -> Outcome<Self> {
        let (log, lines) = mpsc::sync_channel(QUEUED_LINES);
        let log_writer = thread::Builder::new().name("iserd-log".into());
        let log_writer = log_writer.spawn(move || write_log(lines))?;
        let _ = tracing_subscriber::fmt()
            .with_writer(NbdkitLog(log.clone()))
            .with_target(false)
            .with_level(false)
            .without_time()
            .try_init();
        let runtime = tool::runtime()?;
        let (service, export) = runtime.block_on(async { start_service(settings) })?;
        let lun = RemoteLun {
            export: export.clone(),
            runtime: runtime.handle().clone(),
        };
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("iserd".into()).spawn(move || {
            runtime.block_on(serve(service, export, stopped));
            runtime.shutdown_background();
            // The queued lines are written before nbdkit unloads the plugin.
            let _ = log.send(None);
            let _ = log_writer.join();
        })?;
        Ok(Self { lun, stop, thread })
    }

    /// Flushes and logs out. No request may be running.
    pub fn stop(self) {
        drop((self.lun, self.stop));
        let _ = self.thread.join();
    }
}

/// A log line with its level. `None` ends the log.
type LogEntry = Option<(Level, String)>;

/// Sends warnings and errors to nbdkit's error log, and the rest to its debug log. It has a thread of
/// its own, so that a stalled log never blocks the control plane, which passes on every reply.
fn write_log(entries: mpsc::Receiver<LogEntry>) {
    while let Ok(Some((level, line))) = entries.recv() {
        match level <= Level::WARN {
            true => nbdkit::error(line),
            false => nbdkit::debug(line),
        }
    }
}

struct NbdkitLog(SyncSender<LogEntry>);

struct LogLine(SyncSender<LogEntry>, Level);

impl MakeWriter<'_> for NbdkitLog {
    type Writer = LogLine;

    fn make_writer(&self) -> LogLine {
        LogLine(self.0.clone(), Level::ERROR)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> LogLine {
        LogLine(self.0.clone(), *event.level())
    }
}

impl Write for LogLine {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes.trim_ascii()).into_owned();
        let _ = self.0.try_send(Some((self.1, line)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
