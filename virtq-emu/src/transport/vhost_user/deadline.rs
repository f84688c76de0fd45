//! A time limit on a message from the front end.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

/// Runs `work`, and calls `shut_down` from another thread if it exceeds `timeout`, and then returns `None`.
///
/// The `vhost` crate retries a socket that times out, so only shutting it down ends a wait.
pub(super) fn run_with_timeout<T>(
    timeout: Duration,
    shut_down: impl FnOnce() + Send,
    work: impl FnOnce() -> T,
) -> io::Result<Option<T>> {
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel::<()>();
        let timer = thread::Builder::new().spawn_scoped(scope, move || {
            (receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout)).then(shut_down)
        })?;
        let value = work();
        drop(sender);
        Ok(matches!(timer.join(), Ok(None)).then_some(value))
    })
}
