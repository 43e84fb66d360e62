//! What becomes of a failure, whoever waits for it.

use std::fs;
use std::sync::Arc;

use tempfile::NamedTempFile;
use tracing::subscriber::DefaultGuard;

use super::*;
use crate::engine::Reactor;

const WARNING: &str = "engine operation PORTAL_LISTEN failed: there is no protocol 99";

struct Fixture {
    reactor: Reactor,
    /// Arguments that PORTAL_LISTEN refuses.
    bad: sys::iserd_listen_args,
    log: NamedTempFile,
    _subscriber: DefaultGuard,
}

impl Fixture {
    fn new() -> Self {
        let log = NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap()));
        Self {
            reactor: Engine::simulated(1).unwrap().place(),
            bad: sys::iserd_listen_args {
                protocol: 99,
                ..Default::default()
            },
            log,
            _subscriber: tracing::subscriber::set_default(subscriber.finish()),
        }
    }

    fn failing_call(&self) -> Call<'_, Handle> {
        op::portal_listen(&self.reactor, &self.bad)
    }

    /// The log, once every earlier call has had its reply.
    async fn log(&self) -> String {
        op::sim_open(&self.reactor).await.unwrap();
        fs::read_to_string(&self.log).unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_no_caller_takes_is_logged_once() {
    let fixture = Fixture::new();
    fixture.failing_call().post();
    assert_eq!(fixture.log().await.matches(WARNING).count(), 1);

    fixture.failing_call().post_and_wait().await;
    assert_eq!(fixture.log().await.matches(WARNING).count(), 2);

    let answered = fixture.failing_call().send();
    assert_eq!(fixture.log().await.matches(WARNING).count(), 2);
    drop(answered);
    assert_eq!(fixture.log().await.matches(WARNING).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn an_awaited_failure_goes_to_its_caller_only() {
    let fixture = Fixture::new();
    let error = fixture.failing_call().await.err().unwrap();
    assert_eq!(error.code, libc::EINVAL);
    assert_eq!(error.message, "there is no protocol 99");
    assert_eq!(fixture.log().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_call_on_a_closed_object_fails_and_is_not_logged() {
    let fixture = Fixture::new();
    let network = op::sim_open(&fixture.reactor).await.unwrap();
    network.close().await;
    let error = op::sim_stats(&network).await.unwrap_err();
    assert_eq!(error.code, libc::EBADF);
    op::sim_stats(&network).post();
    drop(network);
    assert_eq!(fixture.log().await, "");
}

#[tokio::test(start_paused = true)]
async fn a_handle_of_another_kind_is_refused() {
    let fixture = Fixture::new();
    let network = op::sim_open(&fixture.reactor).await.unwrap();
    let error = op::volume_stats(&network).await.unwrap_err();
    assert_eq!(error.code, libc::EBADF);
    let error = op::link_stats(&network).await.unwrap_err();
    assert_eq!(error.code, libc::ENOTCONN);
}
