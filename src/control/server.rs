//! The daemon's end of the control socket. Queries are answered at once, and changes are queued.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{self, error::TrySendError};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::paths::{ChangedPaths, PathRequest};
use super::reservation;
use super::sessions::{DropSessions, DroppedSessions};
use super::status::Status;
use super::traffic::Traffic;
use super::{Answer, BUSY, Change, Done, Request, VERSION, VersionedRequest};
use crate::config::Object;
use crate::descriptors;
use crate::socket::{ClientTasks, PrivateListener, next_connection};

/// Room for an entry of `allow` that lists every LUN.
const MAX_REQUEST: u64 = 256 * 1024;
/// Those that have yet to send their request, or wait for the answer to a query.
const MAX_CLIENTS: usize = 64;
/// Those whose request changes something. No newer client ends one of these.
const MAX_AT_WORK: usize = 64;
/// Changes that may wait behind the running one.
pub const MAX_QUEUED: usize = 16;
/// How long a client has to send its request, and again to read the answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers queries at any time, even during a change.
pub trait StatusSource: Clone + Send + Sync + 'static {
    fn status(&self) -> impl Future<Output = Status> + Send;
    fn status_of(&self, name: &str) -> impl Future<Output = Answer<Status>> + Send;
    fn objects(&self) -> impl Future<Output = Answer<Vec<Object>>> + Send;
    fn traffic(&self) -> impl Future<Output = Traffic> + Send;
    fn reservation(
        &self,
        request: reservation::Request,
    ) -> impl Future<Output = Answer<reservation::Report>> + Send;
    fn disable_paths(
        &self,
        paths: PathRequest,
    ) -> impl Future<Output = Answer<ChangedPaths>> + Send;
    fn enable_paths(&self, paths: PathRequest)
    -> impl Future<Output = Answer<ChangedPaths>> + Send;
    fn drop_sessions(
        &self,
        request: DropSessions,
    ) -> impl Future<Output = Answer<DroppedSessions>> + Send;
}

pub struct ChangeRequest {
    pub change: Change,
    pub answer: oneshot::Sender<Answer<Done>>,
}

type ChangeQueue = mpsc::Sender<ChangeRequest>;

async fn read_request(stream: &mut UnixStream) -> Answer<Request> {
    let mut line = Vec::new();
    let mut reader = BufReader::new(stream.take(MAX_REQUEST));
    timeout(CLIENT_TIMEOUT, reader.read_until(b'\n', &mut line))
        .await
        .map_err(|_| "no request came")?
        .map_err(|cause| cause.to_string())?;
    if !line.ends_with(b"\n") {
        return Err(format!(
            "a request is one line of at most {MAX_REQUEST} bytes"
        ));
    }
    // serde's message is left out, since it quotes values.
    let malformed = |_| {
        let release = env!("CARGO_PKG_VERSION");
        format!(
            "this is no request that iserd knows; the daemon is release {release}, so restart it if you have upgraded"
        )
    };
    let versioned: VersionedRequest<Value> = serde_json::from_slice(&line).map_err(malformed)?;
    if versioned.version != VERSION {
        return Err(format!(
            "the daemon is iserd {}, and does not understand this command; restart it",
            env!("CARGO_PKG_VERSION")
        ));
    }
    serde_json::from_value(versioned.request).map_err(malformed)
}

async fn enqueue(queue: &ChangeQueue, change: Change) -> Answer<Done> {
    let (answer, answered) = oneshot::channel();
    if let Err(TrySendError::Full(_)) = queue.try_send(ChangeRequest { change, answer }) {
        return Err(format!(
            "{BUSY}{MAX_QUEUED} changes are waiting already; try again later"
        ));
    }
    answered.await.map_err(|_| "the daemon is stopping")?
}

async fn reply(mut stream: UnixStream, answer: Answer<impl Serialize>) -> io::Result<()> {
    let bytes = serde_json::to_vec(&answer)?;
    timeout(CLIENT_TIMEOUT, stream.write_all(&bytes)).await?
}

async fn answer(
    stream: UnixStream,
    request: Answer<Request>,
    source: impl StatusSource,
    queue: ChangeQueue,
) {
    // A client that has left needs no answer.
    let _ = match request {
        Ok(Request::StatusOf { name }) => reply(stream, source.status_of(&name).await).await,
        Ok(Request::Objects) => reply(stream, source.objects().await).await,
        Ok(Request::Status) => reply(stream, Ok(source.status().await)).await,
        Ok(Request::Traffic) => reply(stream, Ok(source.traffic().await)).await,
        Ok(Request::DropSessions(which)) => reply(stream, source.drop_sessions(which).await).await,
        Ok(Request::Reservation(request)) => reply(stream, source.reservation(request).await).await,
        Ok(Request::Change(change)) => reply(stream, enqueue(&queue, change).await).await,
        Ok(Request::DisablePaths(paths)) => reply(stream, source.disable_paths(paths).await).await,
        Ok(Request::EnablePaths(paths)) => reply(stream, source.enable_paths(paths).await).await,
        Err(refusal) => reply(stream, Err::<(), _>(refusal)).await,
    };
}

/// `at_work` has a reference for each client whose request changes something.
async fn serve_client(
    mut stream: UnixStream,
    source: impl StatusSource,
    queue: ChangeQueue,
    at_work: Weak<()>,
) {
    let mut request = read_request(&mut stream).await;
    if request.as_ref().is_ok_and(|request| !request.is_query()) {
        let most = MAX_AT_WORK.min(descriptors::for_queries());
        match at_work
            .upgrade()
            .filter(|count| Arc::strong_count(count) <= most + 1)
        {
            None => {
                request = Err(format!(
                    "{BUSY}{most} commands are under way already; try again later"
                ))
            }
            Some(place) => {
                let answering = answer(stream, request, source, queue);
                return drop(tokio::spawn(async { (answering.await, drop(place)) }));
            }
        }
    }
    answer(stream, request, source, queue).await;
}

pub async fn serve(socket: PrivateListener, source: impl StatusSource, queue: ChangeQueue) {
    let (mut clients, at_work) = (ClientTasks::new(MAX_CLIENTS), Arc::new(()));
    loop {
        let stream = next_connection("commands", || socket.accept()).await;
        clients.spawn(serve_client(
            stream,
            source.clone(),
            queue.clone(),
            Arc::downgrade(&at_work),
        ));
    }
}
