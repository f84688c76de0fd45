//! How a blocking call passes the time.

use crate::Error;

/// How a blocking call passes the time.
///
/// ```
/// use std::time::{Duration, Instant};
/// use virtq::{Spin, Wait};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let mut disk = virtq::Blk::new(device.transport(), machine.platform())?;
///
/// let deadline = Instant::now() + Duration::from_secs(5);
/// disk.flush(Spin.until(|| Instant::now() > deadline))?;
/// # Ok::<(), virtq::Error>(())
/// ```
pub trait Wait {
    /// Passes a little time, or sleeps until an interrupt.
    fn pause(&mut self);

    /// Whether [`pause`](Self::pause) needs an interrupt from the device to end.
    fn sleeps(&self) -> bool;

    /// Whether to give up, with [`Error::TimedOut`].
    fn expired(&mut self) -> bool {
        false
    }

    /// Whether [`expired`](Self::expired) can ever be true. If not, a call may give the device the caller's
    /// slice, on a platform with [direct DMA](crate::dma::DirectDma).
    fn has_deadline(&self) -> bool {
        true
    }

    /// Gives up once `expired` is true. It is called between pauses, so a wait that sleeps needs a
    /// timer interrupt too.
    fn until<F: FnMut() -> bool>(self, expired: F) -> Deadline<Self, F>
    where
        Self: Sized,
    {
        Deadline { wait: self, expired }
    }
}

/// Polls the ring. It needs no interrupts.
#[derive(Clone, Copy, Debug)]
pub struct Spin;

impl Wait for Spin {
    #[inline]
    fn pause(&mut self) {
        core::hint::spin_loop();
    }

    #[inline]
    fn sleeps(&self) -> bool {
        false
    }

    #[inline]
    fn has_deadline(&self) -> bool {
        false
    }
}

/// Requests an interrupt from the device, and calls the closure to sleep until one comes.
///
/// The closure must return at once if an interrupt came since it last returned. On bare metal, make
/// the blocking call with interrupts masked, and let the closure sleep and unmask them in one step:
/// `sti; hlt; cli`, or `wfi` and then a brief unmasking.
#[derive(Clone, Copy, Debug)]
pub struct Halt<F>(pub F);

impl<F: FnMut()> Wait for Halt<F> {
    fn pause(&mut self) {
        (self.0)();
    }

    fn sleeps(&self) -> bool {
        true
    }

    fn has_deadline(&self) -> bool {
        false
    }
}

/// A wait with a deadline on the kernel's own clock, from [`Wait::until`].
#[derive(Clone, Copy, Debug)]
pub struct Deadline<W, F> {
    wait: W,
    expired: F,
}

impl<W: Wait, F: FnMut() -> bool> Wait for Deadline<W, F> {
    fn pause(&mut self) {
        self.wait.pause();
    }

    fn sleeps(&self) -> bool {
        self.wait.sleeps()
    }

    fn expired(&mut self) -> bool {
        self.wait.expired() || (self.expired)()
    }
}

impl<W: Wait + ?Sized> Wait for &mut W {
    fn pause(&mut self) {
        (**self).pause();
    }

    fn sleeps(&self) -> bool {
        (**self).sleeps()
    }

    fn expired(&mut self) -> bool {
        (**self).expired()
    }

    fn has_deadline(&self) -> bool {
        (**self).has_deadline()
    }
}

/// Fails with [`Error::TimedOut`] if `wait` has expired.
///
/// [`block_on`](super::block_on) checks the deadline only while the device keeps it waiting, so a blocking call that
/// sends several requests calls this between them.
#[inline]
pub fn check_deadline(wait: &mut impl Wait) -> Result<(), Error> {
    if wait.expired() { Err(Error::TimedOut) } else { Ok(()) }
}
