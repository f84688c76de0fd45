//! Waits that turn a hang into a failure.

use std::time::Duration;

use virtq::{Halt, Spin, Wait};
use virtq_emu::{Attached, Device};

/// How long to wait for another thread. Only a failing test reaches it.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Spins, and expires at the `check_count`th check of its deadline. On a stepped machine that is
/// deterministic.
pub fn expire_after(mut check_count: u32) -> impl Wait {
    Spin.until(move || {
        check_count = check_count.saturating_sub(1);
        check_count == 0
    })
}

/// Spins long enough for any call on a stepped machine to complete.
pub fn default_timeout() -> impl Wait {
    expire_after(50_000)
}

/// Sleeps until `device` interrupts, and panics after `timeout`.
pub fn halt_with_timeout<D: Device>(device: &Attached<D>, timeout: Duration) -> impl Wait {
    Halt(move || assert!(device.wait_for_interrupt(timeout), "no interrupt in {timeout:?}"))
}
