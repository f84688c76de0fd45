//! Running an `async` call on a kernel thread, with no executor.

use core::pin::pin;
use core::ptr;
use core::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};

use super::strategy::Spin;
use crate::Error;

/// The kernel's way to put one thread to sleep: a semaphore, or a thread's own wake-up flag.
///
/// [`block_on`](Self::block_on) turns any driver's `async` call into a blocking one, so threads that share a
/// disk overlap their requests. The interrupt handler only calls [`Interrupts`](crate::Interrupts).
///
/// A parker serves one call at a time. It is `'static` because the device may keep a waker after the call has
/// returned. If threads have no such object, use a [`ParkerPool`](super::ParkerPool).
///
/// A call holds spin locks briefly, and never while it is parked. A scheduler with strict priorities must not
/// preempt it in between: disable preemption around the call, and enable it in `park`.
///
/// ```
/// use std::thread::{self, Thread};
/// use virtq::wait::Parker;
/// # let machine = virtq_emu::Machine::threaded();
/// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let disk = virtq::Blk::new(device.transport(), machine.platform())?;
/// # let interrupts = disk.device().interrupts();
/// # device.on_interrupt(move |_| _ = interrupts.handle());
///
/// struct ThreadParker(Thread);
///
/// impl Parker for ThreadParker {
///     fn park(&self) { thread::park() }
///     fn unpark(&self) { self.0.unpark() }
/// }
///
/// let parker: &'static ThreadParker = Box::leak(Box::new(ThreadParker(thread::current())));
/// parker.block_on(disk.write_async(0, &[1; 512]))?;
/// # Ok::<(), virtq::Error>(())
/// ```
pub trait Parker: Sync + Sized + 'static {
    /// Sleeps until [`unpark`](Self::unpark). It must return at once if `unpark` was called since it last
    /// returned, and may return early.
    fn park(&self);

    /// Ends the current or the next [`park`](Self::park). Interrupt handlers and other threads call it, so it
    /// must not sleep.
    fn unpark(&self);

    /// Runs `future` to completion on this thread, and parks whenever it is pending.
    fn block_on<F: Future>(&'static self, future: F) -> F::Output {
        let (waker, mut future) = (create_waker(self), pin!(future));
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
            self.park();
        }
    }

    /// As [`block_on`](Self::block_on), but cancels the call with [`Error::TimedOut`] once `expired` is true.
    /// That is checked before each `park`, so the kernel's timer must end one too.
    fn block_on_until<F: Future>(
        &'static self,
        future: F,
        mut expired: impl FnMut() -> bool,
    ) -> Result<F::Output, Error> {
        let mut future = pin!(future);
        self.block_on(core::future::poll_fn(|context| match future.as_mut().poll(context) {
            Poll::Pending if expired() => Poll::Ready(Err(Error::TimedOut)),
            poll => poll.map(Ok),
        }))
    }
}

/// Polls the call, as a kernel must before its scheduler runs. Any number of threads can use it at once.
///
/// An `async` call learns of a failed device only from the handler. With none installed yet, use
/// [`block_on_until`](Parker::block_on_until), and call [`Device::check`](crate::device::Device::check) in `expired`.
impl Parker for Spin {
    fn park(&self) {
        core::hint::spin_loop();
    }

    fn unpark(&self) {}
}

/// A waker with no reference count, so that waking or dropping it in an interrupt handler frees nothing.
fn create_waker<P: Parker>(parker: &'static P) -> Waker {
    fn clone<P: Parker>(parker: *const ()) -> RawWaker {
        RawWaker::new(
            parker,
            const { &RawWakerVTable::new(clone::<P>, wake::<P>, wake::<P>, drop) },
        )
    }

    unsafe fn wake<P: Parker>(parker: *const ()) {
        // SAFETY: the pointer is the `&'static P` that `create_waker` was given.
        unsafe { &*parker.cast::<P>() }.unpark();
    }

    // SAFETY: the parker is `'static` and `Sync`, so the vtable may use it on any thread at any time.
    unsafe { Waker::from_raw(clone::<P>(ptr::from_ref(parker).cast())) }
}
