//! A time limit on each message of a connection.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::state::lock;

/// Shuts a socket down when a message takes too long. The `vhost` crate retries a socket that times
/// out, so nothing else ends its wait.
pub(super) struct Watchdog {
    /// When the current message was sent. The thread clears it when the timeout expires.
    start: Arc<Mutex<Option<Instant>>>,
    /// Dropping this ends the thread.
    _sender: Sender<()>,
}

impl Watchdog {
    pub(super) fn spawn(stream: &Arc<UnixStream>, timeout: Duration) -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let watchdog = Self { start: Arc::default(), _sender: sender };
        // A strong reference would keep the connection open until this thread ends.
        let (start, stream) = (Arc::clone(&watchdog.start), Arc::downgrade(stream));
        // A message that starts during a sleep expires after that sleep, so it needs no wake-up.
        let check_deadline = move || {
            let mut start = lock(&start);
            if start.take_if(|start| start.elapsed() >= timeout).is_some() {
                // It may be down already.
                let _ = stream.upgrade().map(|stream| stream.shutdown(Shutdown::Both));
            }
            let elapsed = start.map_or(Duration::ZERO, |start| start.elapsed());
            timeout.saturating_sub(elapsed).max(Duration::from_millis(1))
        };
        thread::Builder::new().spawn(move || {
            while receiver.recv_timeout(check_deadline()) == Err(RecvTimeoutError::Timeout) {}
        })?;
        Ok(watchdog)
    }

    /// Returns the result of `exchange`, or `None` if the timeout expired. Calls must not overlap.
    pub(super) fn run_exchange<T>(&self, exchange: impl FnOnce() -> T) -> Option<T> {
        *lock(&self.start) = Some(Instant::now());
        let result = exchange();
        lock(&self.start).take().map(|_| result)
    }
}
