//! A command's end of the control socket.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Answer, BUSY, Request, VERSION, VersionedRequest};
use crate::text::escape_path;

const STATUS_TIMEOUT: Duration = Duration::from_secs(30);
/// A change may queue behind another, and each may wait for stores that do not answer.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);
/// The pause before a request is sent again to a daemon that has too many doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

enum Attempt<T> {
    Ended(Answer<T>),
    /// The daemon has not acted on the request. Holds the error, in case there is no further try.
    Again(String),
}

async fn exchange(mut stream: UnixStream, request: &Request) -> io::Result<Vec<u8>> {
    let version = VERSION;
    let mut line = serde_json::to_vec(&VersionedRequest { version, request })?;
    line.push(b'\n');
    // Read even if the send fails: the daemon may have refused the request, and written why.
    let sent = stream.write_all(&line).await;
    let mut answer = Vec::new();
    let received = stream.read_to_end(&mut answer).await;
    if answer.is_empty() {
        sent.and(received)?;
    }
    Ok(answer)
}

async fn attempt<T: DeserializeOwned>(socket: &Path, request: &Request) -> Attempt<T> {
    let path = escape_path(socket);
    let stream = match UnixStream::connect(socket).await {
        Ok(stream) => stream,
        Err(cause) => {
            let unreachable = format!("cannot reach the daemon at {path}: {cause}");
            return Attempt::Ended(Err(match cause.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                    format!(
                        "no daemon listens at {path}; start iserd, or name its config with --config"
                    )
                }
                ErrorKind::PermissionDenied => {
                    format!("{path} is open only to the daemon's user; run this as that user")
                }
                ErrorKind::WouldBlock => return Attempt::Again(unreachable),
                _ => unreachable,
            }));
        }
    };
    let unanswered = |cause: &dyn Display| format!("no answer from the daemon at {path}: {cause}");
    let answer = match exchange(stream, request).await {
        // A Unix socket gives these only if its peer closed it with the request unread.
        Err(cause)
            if matches!(
                cause.kind(),
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            ) =>
        {
            return Attempt::Again(unanswered(&cause));
        }
        Err(cause) => return Attempt::Ended(Err(unanswered(&cause))),
        Ok(answer) => answer,
    };
    match serde_json::from_slice::<Answer<T>>(&answer) {
        Ok(Err(refusal)) if refusal.starts_with(BUSY) => Attempt::Again(refusal),
        Ok(answer) => Attempt::Ended(answer),
        Err(cause) if cause.is_eof() && request.is_query() => {
            Attempt::Again(unanswered(&"it hung up"))
        }
        Err(cause) if cause.is_eof() => Attempt::Ended(Err(unanswered(
            &"it hung up, so the change may or may not have been made; once it runs, repeat the command",
        ))),
        Err(cause) => Attempt::Ended(Err(format!(
            "cannot understand the daemon at {path}: {cause}"
        ))),
    }
}

/// Waits for its turn if the daemon has too many commands.
pub async fn ask<T: DeserializeOwned>(socket: &Path, request: &Request) -> Answer<T> {
    let limit = match request {
        Request::Change(_) | Request::Reservation(_) => CHANGE_TIMEOUT,
        Request::DisablePaths(paths) | Request::EnablePaths(paths) => {
            paths.wait()? + STATUS_TIMEOUT
        }
        _ => STATUS_TIMEOUT,
    };
    let (deadline, mut pause) = (Instant::now() + limit, Duration::from_millis(10));
    loop {
        match timeout_at(deadline, attempt(socket, request)).await {
            Ok(Attempt::Ended(answer)) => return answer,
            Ok(Attempt::Again(error)) if Instant::now() + pause >= deadline => return Err(error),
            Ok(Attempt::Again(_)) => sleep(pause).await,
            Err(_) => {
                let path = escape_path(socket);
                return Err(format!(
                    "no answer from the daemon at {path}: waited {limit:?}"
                ));
            }
        }
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}
