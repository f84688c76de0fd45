//! Polls a device, on the caller's thread or on its own.

use std::fmt;
use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::sync::{Parker, Unparker};
use crossbeam::utils::Backoff;

use super::watchdog;
use crate::state::{DeviceState, PollMode, SharedState};

/// How many more times a thread polls empty queues, once its back-off has completed, before it
/// sleeps. Waking costs tens of microseconds, so it spins for about as long.
const IDLE_POLL_LIMIT: u32 = 64;

/// How long a checked device's thread sleeps before it checks for a missed kick.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// A stepped device stops after this many polls, in case an interrupt handler submits requests for ever.
const MAX_POLLS_PER_STEP: usize = 4096;

/// The threads on which a machine's devices run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threading {
    /// On the caller's thread, in each poll of a driver's wait and in each
    /// [`Machine::step`](crate::Machine::step). A run is deterministic.
    Stepped,
    /// Each on a thread of its own, which polls for a while and then sleeps until it is kicked.
    Threaded,
}

/// Stops the device's thread when the last handle to the device is dropped.
pub(super) struct Runner {
    pub(super) shared: Arc<SharedState>,
    thread: Option<(JoinHandle<()>, Arc<AtomicBool>)>,
}

struct ThreadWaker(Unparker);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Runner {
    pub(super) fn new(shared: SharedState, threading: Threading) -> Self {
        let shared = Arc::new(shared);
        if shared.is_checked {
            watchdog::register(&shared);
        }
        let thread = (threading == Threading::Threaded).then(|| {
            let (shared, stop, parker) =
                (Arc::clone(&shared), Arc::new(AtomicBool::new(false)), Parker::new());
            shared.thread.get_or_init(|| parker.unparker().clone());
            let waker = Arc::new(ThreadWaker(parker.unparker().clone())).into();
            shared.with_state(|state| state.device.attach(waker));
            let thread_stop = Arc::clone(&stop);
            (thread::spawn(move || run_device_thread(&shared, &parker, &thread_stop)), stop)
        });
        Self { shared, thread }
    }

    pub(super) fn is_threaded(&self) -> bool {
        self.thread.is_some()
    }

    /// Serves what a stepped device has been kicked for, and returns whether it made progress.
    pub(super) fn step(&self) -> bool {
        if self.is_threaded() {
            return false;
        }
        // If a device model panics, dropping its driver must not run it again.
        let guard =
            DropGuard::new(&self.shared, |shared| shared.with_state(DeviceState::set_needs_reset));
        let poll_count = (0..MAX_POLLS_PER_STEP)
            .take_while(|_| self.shared.poll(PollMode::EnableNotifications))
            .count();
        let was_busy = self.shared.tick_injector() || poll_count != 0;
        DropGuard::dismiss(guard);
        if !was_busy {
            self.shared.check_stalls();
        }
        was_busy
    }
}

fn run_device_thread(shared: &SharedState, parker: &Parker, stop: &AtomicBool) {
    // If a device model panics, its driver gets an error and does not wait for ever.
    let _guard = DropGuard::new(shared, |shared| {
        if thread::panicking() {
            shared.with_state(DeviceState::set_needs_reset);
        }
    });
    let backoff = Backoff::new();
    let mut remaining_polls = 0;
    while !stop.load(Relaxed) {
        if shared.poll(if remaining_polls == 0 {
            PollMode::EnableNotifications
        } else {
            PollMode::Busy
        }) {
            backoff.reset();
            remaining_polls = IDLE_POLL_LIMIT;
        } else if shared.tick_injector() {
            thread::yield_now();
        } else if remaining_polls == 0 && shared.is_checked {
            let deadline = Instant::now() + IDLE_CHECK_INTERVAL;
            parker.park_deadline(deadline);
            if Instant::now() >= deadline {
                shared.check_stalls();
            }
        } else if remaining_polls == 0 {
            parker.park();
        } else {
            remaining_polls -= u32::from(backoff.is_completed());
            backoff.snooze();
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        let Some((thread, stop)) = self.thread.take() else { return };
        stop.store(true, Relaxed);
        self.shared.wake_thread();
        // An interrupt handler can hold the last handle, and a thread cannot join itself.
        if thread.thread().id() != thread::current().id() {
            // A panic there has been printed, and reported to the driver.
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("status", &self.shared.status()).finish_non_exhaustive()
    }
}
