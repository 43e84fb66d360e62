//! Keeps calls that can block off the daemon's Tokio thread, which serves every login and command.
//!
//! A function that waits for a disk, a file system or a block driver calls
//! [`assert_allowed`], and async code reaches it through [`run`]. Calls on a LUN's store go through
//! [`run_apart`] instead, since any number of stores may hang.

use std::cell::Cell;
use std::sync::LazyLock;
use std::{io, thread};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::pacing::Pacer;

/// Keeps a start with thousands of LUNs from making a thread for each.
static APART: LazyLock<Pacer> = LazyLock::new(|| Pacer::new(8));

thread_local! {
    static IS_DAEMON_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as the daemon's. The tools and the simulation mark none.
pub fn forbid_on_this_thread() {
    IS_DAEMON_THREAD.set(true);
}

/// Panics on the daemon's thread, in test builds only.
#[track_caller]
pub fn assert_allowed() {
    debug_assert!(!IS_DAEMON_THREAD.get(), "the Tokio thread must not block");
}

/// The result of work, until the caller takes it; and how to drop it otherwise.
struct Unclaimed<T>(Option<T>, fn(T));

impl<T> Drop for Unclaimed<T> {
    fn drop(&mut self) {
        if let Some(result) = self.0.take() {
            self.1(result);
        }
    }
}

/// Runs `work` in the blocking pool. Dropping the future does not stop it, and its result is then
/// dropped in the pool too, all in one piece.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let done = spawn_blocking(|| Unclaimed(Some(work()), drop_in_pool)).await;
    // A panic aborts the process, and a runtime that cancels the work no longer polls this future.
    let result = done.ok().and_then(|mut done| done.0.take());
    result.expect("the work was done")
}

/// For a `Drop` that closes or unlinks a file. On the daemon's thread it returns before `value` is gone.
pub fn drop_in_pool(value: impl Send + 'static) {
    if IS_DAEMON_THREAD.get()
        && let Ok(runtime) = Handle::try_current()
    {
        runtime.spawn_blocking(move || drop(value));
    }
}

fn start_thread(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let started = thread::Builder::new()
        .name("iserd-store".into())
        .spawn(work);
    started.map(drop).map_err(|cause| {
        let remedy = "raise RLIMIT_NPROC, or TasksMax= in the systemd unit";
        io::Error::other(format!("cannot start a thread: {cause}; {remedy}"))
    })
}

/// Like [`run`], but on a thread of its own, which ends with the work. So work that hangs takes nothing
/// from the pool.
pub async fn run_apart<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let turn = APART.turn().await;
    let (sender, done) = oneshot::channel();
    start_thread(move || {
        drop(sender.send(Unclaimed(Some(work()), drop_apart)));
        drop(turn);
    })?;
    let result = done.await.ok().and_then(|mut done| done.0.take());
    Ok(result.expect("a panic aborts the process"))
}

/// Like [`drop_in_pool`], for the result of [`run_apart`].
pub fn drop_apart(value: impl Send + 'static) {
    if IS_DAEMON_THREAD.get() {
        // The pool is the last resort, if no thread can be started.
        let value = Unclaimed(Some(value), drop_in_pool);
        let _ = start_thread(move || drop(value));
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ThreadId};

    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;
    use crate::state::{Record, StateDir};

    #[tokio::test]
    #[cfg(debug_assertions)]
    #[should_panic = "the Tokio thread must not block"]
    async fn the_state_folder_refuses_the_daemons_thread() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::open(folder.path()).unwrap();
        let notes = Record {
            folder: "notes",
            version: 1,
        };
        forbid_on_this_thread();
        state.write(notes, "a", &1).unwrap();
    }

    struct ReportsThread(Option<oneshot::Sender<ThreadId>>);

    impl Drop for ReportsThread {
        fn drop(&mut self) {
            self.0.take().unwrap().send(thread::current().id()).unwrap();
        }
    }

    #[tokio::test]
    async fn a_finished_result_that_nobody_takes_is_dropped_in_the_pool() {
        forbid_on_this_thread();
        let (sender, dropped_on) = oneshot::channel();
        let (release, released) = std::sync::mpsc::channel();
        let mut work = Box::pin(run(move || {
            released.recv().unwrap();
            ReportsThread(Some(sender))
        }));
        assert!(work.as_mut().now_or_never().is_none());
        release.send(()).unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        drop(work);
        assert_ne!(dropped_on.await.unwrap(), thread::current().id());
    }

    #[test]
    fn work_that_hangs_apart_holds_up_neither_other_such_work_nor_the_pool() {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().max_blocking_threads(1).build();
        runtime.unwrap().block_on(async {
            let hang = |_| {
                let (release, released) = std::sync::mpsc::channel::<()>();
                (release, tokio::spawn(run_apart(move || released.recv())))
            };
            let hung = Vec::from_iter((0..40).map(hang));
            tokio::spawn(run_apart(|| ())).await.unwrap().unwrap();
            run(|| ()).await;
            assert!(hung.iter().all(|(_, task)| !task.is_finished()));
        });
    }

    #[tokio::test]
    async fn work_and_drops_leave_the_daemons_thread() {
        let dropped_on = async || {
            let (sender, receiver) = oneshot::channel();
            drop_in_pool(ReportsThread(Some(sender)));
            receiver.await.unwrap()
        };
        assert_eq!(dropped_on().await, thread::current().id());
        forbid_on_this_thread();
        assert_ne!(dropped_on().await, thread::current().id());
        run(assert_allowed).await;
    }
}
