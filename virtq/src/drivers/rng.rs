//! Sources of random bytes (§5.4).
//!
//! ```
//! use virtq::{Rng, Spin};
//! use virtq_emu::{Machine, RngDevice};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(RngDevice::seeded(1));
//! let mut rng = Rng::new(device.transport(), machine.platform())?;
//!
//! let mut seed = [0; 32];
//! rng.fill(&mut seed, Spin)?;
//! assert_ne!(seed, [0; 32]);
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! With the `rand_core` feature, an [`Rng`] inside a [`Blocking`](crate::Blocking) is a
//! `TryCryptoRng`.

use super::support::copy;
use crate::device::{Device, Needs, Setup};
use crate::dma::PAGE_SIZE;
use crate::logging::log_errors;
use crate::queue::SerialQueue;
use crate::wait::{self, Source, forward_source};
use crate::wire::QueueIndex;
use crate::{DeviceType, Error, Features, Options, Platform, Transport, Wait};

/// Each request costs a VM exit, so a long read grows the buffer from one page to this.
const MAX_REQUEST_LEN: usize = 8 * PAGE_SIZE;

/// An entropy device. The host chooses and sees all of its bytes.
///
/// It reads nothing ahead and wipes its copies of what it returns, so a snapshot of an idle guest
/// holds no bytes for two clones to share. A call that times out or is cancelled leaves its request
/// with the device, and the next call takes the response. Dropping the driver resets the device.
#[derive(Debug)]
pub struct Rng {
    queue: SerialQueue,
    max_request_len: usize,
    /// The last response was short. The whole buffer is wiped after each, so the next request is small.
    is_throttled: bool,
}

const NEEDS: Needs =
    Needs { device_type: DeviceType::ENTROPY, features: Features::empty(), queues: 1 };

impl Rng {
    /// Sets the device up with the default [`Options`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }

    /// Sets the device up. One request is in flight at a time, so its queue is always small.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        log_errors!(ENTROPY, {
            let mut setup = Setup::new(transport, platform, NEEDS, options)?;
            let queue = SerialQueue::new(&mut setup, QueueIndex(0), PAGE_SIZE)?;
            setup.finish()?;
            let max_request_len = options.staging_size.clamp(PAGE_SIZE, MAX_REQUEST_LEN);
            Ok(Self { queue, max_request_len, is_throttled: false })
        })
    }

    /// Sends a request unless one is in flight, and takes the response if there is one. It returns the
    /// number of bytes stored in `data`, which is 0 only if `data` is empty.
    ///
    /// A response that is empty, or whose last 8 bytes were reported but not written, is
    /// [`Error::BadReply`]. One that is longer than the request is [`Error::BadLength`]. Each fails
    /// only that call.
    pub fn try_read(&mut self, data: &mut [u8]) -> Result<Option<usize>, Error> {
        if data.is_empty() {
            return Ok(Some(0));
        }
        if self.queue.is_idle() {
            let mut len = data.len().min(self.max_request_len);
            if len > PAGE_SIZE
                && (self.is_throttled || self.queue.reserve(self.max_request_len).is_err())
            {
                len = PAGE_SIZE;
            }
            self.queue.send(&[], len)?;
        }
        let Some(done) = self.queue.pop()? else { return Ok(None) };
        let result = done.response().and_then(|bytes| {
            self.is_throttled = bytes.len() < done.request.response_buffer().len();
            // Random bytes end so with a probability of 2^-64.
            let is_unwritten = bytes.last_chunk() == Some(&[done.request.fill_byte(); 8]);
            if bytes.is_empty() || is_unwritten {
                return Err(Error::BadReply);
            }
            Ok(Some(copy(data, bytes)))
        });
        done.request.wipe();
        result
    }

    /// Waits for at least one byte, and returns how many it stored in `data`.
    pub fn read(&mut self, data: &mut [u8], wait: impl Wait) -> Result<usize, Error> {
        wait::block_on(self, wait, |rng| rng.try_read(data))
    }

    /// Fills all of `data`, in as many reads as the device needs.
    pub fn fill(&mut self, mut data: &mut [u8], mut wait: impl Wait) -> Result<(), Error> {
        loop {
            let len = self.read(data, &mut wait)?;
            let Some(rest @ [_, ..]) = data.get_mut(len..) else { return Ok(()) };
            data = rest;
            wait::check_deadline(&mut wait)?;
        }
    }

    /// As [`read`](Self::read), on any executor.
    pub async fn read_async(&mut self, data: &mut [u8]) -> Result<usize, Error> {
        wait::await_on(self, |rng| rng.try_read(data)).await
    }

    /// As [`fill`](Self::fill), on any executor.
    pub async fn fill_async(&mut self, mut data: &mut [u8]) -> Result<(), Error> {
        loop {
            let len = self.read_async(data).await?;
            let Some(rest @ [_, ..]) = data.get_mut(len..) else { return Ok(()) };
            data = rest;
            wait::yield_now().await;
        }
    }

    /// The device, for its [interrupts](Device::interrupts) and features.
    pub fn device(&self) -> &Device {
        self.queue.device()
    }
}

forward_source!(Rng => queue);

#[cfg(feature = "rand_core")]
mod adapter {
    use core::borrow::BorrowMut;

    use rand_core::{TryCryptoRng, TryRng, utils};

    use super::Rng;
    use crate::{Blocking, Error, Wait};

    /// ```
    /// use rand_core::TryRng;
    /// use virtq::{Blocking, Rng, Spin};
    /// # let machine = virtq_emu::Machine::new();
    /// # let device = machine.attach_mmio(virtq_emu::RngDevice::seeded(1));
    ///
    /// let mut rng = Blocking(Rng::new(device.transport(), machine.platform())?, Spin);
    /// assert_ne!(rng.try_next_u64()?, rng.try_next_u64()?);
    /// # Ok::<(), virtq::Error>(())
    /// ```
    impl<T: BorrowMut<Rng>, W: Wait> TryRng for Blocking<T, W> {
        type Error = Error;

        fn try_next_u32(&mut self) -> Result<u32, Error> {
            utils::next_word_via_fill(self)
        }

        fn try_next_u64(&mut self) -> Result<u64, Error> {
            utils::next_word_via_fill(self)
        }

        fn try_fill_bytes(&mut self, data: &mut [u8]) -> Result<(), Error> {
            self.0.borrow_mut().fill(data, &mut self.1)
        }
    }

    impl<T: BorrowMut<Rng>, W: Wait> TryCryptoRng for Blocking<T, W> {}
}
