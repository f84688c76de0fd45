//! The loops that turn a non-blocking call into a blocking call or a future.

use core::future::poll_fn;
use core::mem;
use core::task::{Context, Poll};

use super::strategy::Wait;
use crate::Error;
use crate::device::Device;
use crate::logging::log_errors;
use crate::wire::QueueIndex;

/// Something to wait on: a [`Queue`](crate::Queue), or a driver that holds one or more.
pub trait Source {
    /// The device.
    fn device(&self) -> &Device;

    /// The queues whose interrupts end the wait.
    fn queues(&self) -> impl IntoIterator<Item = QueueIndex>;

    /// Calls [`Queue::arm`](crate::Queue::arm) on each of them, and returns whether any has
    /// completions already.
    ///
    /// ```compile_fail
    /// #![deny(unused_must_use)]
    /// fn ignore_completions(source: &mut impl virtq::wait::Source) {
    ///     source.arm();
    /// }
    /// ```
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    fn arm(&mut self) -> bool;
}

/// Makes a type a [`Source`] that is waited on as one of its fields is: `Rng => queue`. A type that
/// holds completions of its own names the function that arms it: `Rx => ring, Self::arm`.
macro_rules! forward_source {
    ($name:ident $(<$param:ident: $bound:path>)? => $field:tt) => {
        $crate::wait::forward_source!(
            $name $(<$param: $bound>)? => $field,
            |source: &mut Self| $crate::wait::Source::arm(&mut source.$field)
        );
    };
    ($name:ident $(<$param:ident: $bound:path>)? => $field:tt, $arm:expr) => {
        impl $(<$param: $bound>)? $crate::wait::Source for $name $(<$param>)? {
            #[inline]
            fn device(&self) -> &$crate::device::Device {
                $crate::wait::Source::device(&self.$field)
            }

            #[inline]
            fn queues(&self) -> impl IntoIterator<Item = $crate::wire::QueueIndex> {
                $crate::wait::Source::queues(&self.$field)
            }

            #[inline]
            fn arm(&mut self) -> bool {
                $arm(self)
            }
        }
    };
}

pub(crate) use forward_source;

/// A register read exits to the hypervisor, so a spinning wait checks the device's status only this
/// often.
const SPINS_BETWEEN_CHECKS: u32 = 1 << 14;

/// Repeats `attempt` until it returns a value or fails, the device fails, or `wait` expires.
#[inline]
pub fn block_on<S: Source, T>(
    source: &mut S,
    wait: impl Wait,
    attempt: impl FnMut(&mut S) -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    log_errors!(source.device().transport().device_type(), block_on_unlogged(source, wait, attempt))
}

/// As [`block_on`], for one step of a call that logs its own error.
#[inline]
pub(crate) fn block_on_unlogged<S: Source, T>(
    source: &mut S,
    mut wait: impl Wait,
    mut attempt: impl FnMut(&mut S) -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    let (sleeps, mut iteration) = (wait.sleeps(), 0);
    loop {
        if let Some(value) = attempt(source)? {
            return Ok(value);
        }
        prepare_to_pause(source.device(), &mut iteration, wait.expired(), sleeps)?;
        if !(sleeps && source.arm()) {
            wait.pause();
        }
    }
}

/// Fails if a blocking call should not pause again.
#[inline(never)]
fn prepare_to_pause(
    device: &Device,
    iteration: &mut u32,
    is_expired: bool,
    sleeps: bool,
) -> Result<(), Error> {
    *iteration = iteration.wrapping_add(1);
    if is_expired || iteration.is_multiple_of(SPINS_BETWEEN_CHECKS) || (sleeps && *iteration > 1) {
        device.check()?;
    }
    device.check_cached_status()?;
    if is_expired {
        return Err(Error::TimedOut);
    } else if sleeps {
        device.check_interrupts()?;
    }
    device.idle();
    Ok(())
}

/// As [`block_on`], on any executor. The device's interrupt wakes the task, and a queue remembers one
/// task: the last to poll it.
pub fn await_on<S: Source, T>(
    source: &mut S,
    mut attempt: impl FnMut(&mut S) -> Result<Option<T>, Error>,
) -> impl Future<Output = Result<T, Error>> {
    poll_fn(move |context| poll(source, context, &mut attempt))
}

/// One poll of [`await_on`], for a source that is behind a lock.
pub fn poll<S: Source, T>(
    source: &mut S,
    context: &Context<'_>,
    mut attempt: impl FnMut(&mut S) -> Result<Option<T>, Error>,
) -> Poll<Result<T, Error>> {
    log_errors!(source.device().transport().device_type(), {
        for _ in 0..2 {
            if let Some(outcome) = attempt(source).transpose() {
                return Poll::Ready(outcome);
            }
            // The waker is registered first, so that whatever happens after the checks below finds it.
            for queue in source.queues() {
                source.device().register(queue, context.waker());
            }
            source.device().idle();
            source.device().check_cached_status()?;
            source.device().check_interrupts()?;
            if !source.arm() {
                return Poll::Pending;
            }
        }
        // Completions keep arriving for other requests. Let other tasks run.
        context.waker().wake_by_ref();
        Poll::Pending
    })
}

/// Returns to the executor once, so that other tasks run and the caller can be cancelled. An `async`
/// call that sends several requests awaits this between them.
pub fn yield_now() -> impl Future<Output = ()> {
    let mut has_yielded = false;
    poll_fn(move |context| {
        if mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
}
