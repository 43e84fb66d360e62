//! A command's end of the control socket.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::{Answer, Request, VERSION, VersionedRequest};
use crate::text::escape_path;

const STATUS_TIMEOUT: Duration = Duration::from_secs(30);
/// A change may queue behind another, and each may wait for stores that do not answer.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);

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
        return Err(io::Error::other("it hung up; it may be stopping"));
    }
    Ok(answer)
}

pub async fn ask<T: DeserializeOwned>(socket: &Path, request: &Request) -> Answer<T> {
    let path = escape_path(socket);
    let stream = UnixStream::connect(socket).await;
    let stream = stream.map_err(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            format!("no daemon listens at {path}; start iserd, or name its config with --config")
        }
        ErrorKind::PermissionDenied => {
            format!("{path} is open only to the daemon's user; run this as that user")
        }
        _ => format!("cannot reach the daemon at {path}: {cause}"),
    })?;
    let limit = match request {
        Request::Change(_) => CHANGE_TIMEOUT,
        Request::DisablePaths(paths) | Request::EnablePaths(paths) => {
            paths.wait()? + STATUS_TIMEOUT
        }
        _ => STATUS_TIMEOUT,
    };
    let answer = timeout(limit, exchange(stream, request))
        .await
        .unwrap_or_else(|_| Err(io::Error::other(format!("waited {limit:?}"))))
        .map_err(|cause| format!("no answer from the daemon at {path}: {cause}"))?;
    serde_json::from_slice(&answer)
        .map_err(|cause| format!("cannot understand the daemon at {path}: {cause}"))?
}
