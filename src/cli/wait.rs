//! `--wait`: asking the daemon again and again, so that a waiting command holds nothing of the daemon's.

use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::control::health::Part;
use crate::control::status::Status;
use crate::control::{Answer, Request, client};

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// For the last query, which a reactor that hangs delays by three seconds.
const GRACE: Duration = Duration::from_secs(5);

/// The first status that `is_done`, or else the answer at the end of `time`. An error does not end the wait,
/// since the daemon may be starting, and discovery may yet find an export.
pub async fn poll(
    socket: &Path,
    request: &Request,
    time: Duration,
    is_done: impl Fn(&Status) -> bool,
) -> Answer<Status> {
    let began = Instant::now();
    loop {
        let limit = time.saturating_sub(began.elapsed()).saturating_add(GRACE);
        let answer = timeout(limit, client::ask(socket, request)).await;
        let answer = answer.unwrap_or_else(|_| Err("the daemon does not answer".into()));
        let left = time.saturating_sub(began.elapsed());
        if left.is_zero() || answer.as_ref().is_ok_and(&is_done) {
            return answer;
        }
        let pause = (began.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        sleep(pause.min(left)).await;
    }
}

/// The cheapest query that covers these parts.
pub fn query_for(parts: &[Part]) -> Request {
    let name_of = |part: &Part| match part {
        Part::Export { export } | Part::Path { export, .. } => Some(export.clone()),
        Part::Target { target } => Some(target.clone()),
        Part::Lun { target, lun } => Some(format!("{target}/{lun}")),
        _ => None,
    };
    let mut names = parts.iter().map(name_of);
    let first = names.next().flatten();
    match first.filter(|first| names.all(|other| other.as_ref() == Some(first))) {
        Some(name) => Request::StatusOf { name },
        None => Request::Status,
    }
}
