//! A platform for guests that distrust the host.

use super::platform::{Coherence, Platform, Profile, forward};

/// Keeps each [`Buffer`](super::Buffer)'s bytes in private memory, and copies them through shared
/// memory when a request starts and ends. The host sees only the spans that a request gives it to read.
/// Bytes of a writable span that the device does not write come back as `0xff`.
///
/// The inner platform must keep its private memory from the host, as a
/// [`Carveout`](super::Carveout) does.
///
/// ```
/// use virtq::{Blk, Spin, dma::Bounce};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let (transport, platform) = (device.transport(), machine.platform());
///
/// let mut disk = Blk::new(transport, Bounce(platform))?;
/// disk.write(0, &[7; 512], Spin)?;
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Bounce<P>(pub P);

// SAFETY: all memory comes from the inner platform, and bouncing is right for any memory.
unsafe impl<P: Platform> Platform for Bounce<P> {
    forward!(self => self.0; shared, private, cache);

    fn profile(&self) -> Profile {
        Profile { coherence: Coherence::Bounced, ..self.0.profile() }
    }
}
