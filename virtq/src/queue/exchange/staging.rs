//! The buffers that calls on slices are copied through.

use core::fmt;

use spin::mutex::SpinMutex;

use crate::device::Setup;
use crate::dma::{AnyPlatform, PlatformBox};
use crate::{Buffer, Error};

/// How little memory will do, for a transfer that can be divided into smaller requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AllocPolicy {
    /// All that is requested: other calls will free some, and waiting costs less than small requests.
    Full,
    /// As much as the platform has.
    Partial,
}

/// Keeps the buffers of finished calls for later ones, so that a run of calls allocates nothing.
/// [`Pipeline`](super::Pipeline) has an example.
pub struct StagingPool {
    buffers: SpinMutex<PlatformBox<[Option<Buffer>]>>,
    capacity: usize,
    platform: AnyPlatform,
}

impl StagingPool {
    /// A pool that keeps as many buffers of `buffer_len` bytes as
    /// [`Options::staging_size`](crate::Options::staging_size) allows. It starts empty.
    #[inline(always)]
    pub fn new(setup: &mut Setup, buffer_len: usize) -> Result<Self, Error> {
        let capacity = (setup.options_mut().staging_size / buffer_len.max(1)).clamp(1, 64);
        let platform = setup.device().platform();
        let buffers = SpinMutex::new(PlatformBox::slice(platform, capacity, |_| None)?);
        Ok(Self { buffers, capacity, platform: platform.clone() })
    }

    /// The most buffers that the pool keeps.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// A buffer of `len` bytes, which holds zeroes or an earlier call's data. If memory is short it may be
    /// shorter: `min_len`, times a power of two.
    #[inline]
    pub fn take(&self, len: usize, min_len: usize) -> Result<Buffer, Error> {
        let cached = remove_buffer(&mut self.buffers.lock());
        self.reuse_or_allocate(cached, len, min_len)
    }

    /// As [`take`](Self::take), with no lock.
    #[inline]
    pub fn take_mut(&mut self, len: usize, min_len: usize) -> Result<Buffer, Error> {
        let cached = remove_buffer(self.buffers.get_mut());
        self.reuse_or_allocate(cached, len, min_len)
    }

    #[inline(always)]
    fn reuse_or_allocate(
        &self,
        cached: Option<Buffer>,
        len: usize,
        min_len: usize,
    ) -> Result<Buffer, Error> {
        // One that is too short is freed first, to make space for its replacement.
        let mut buffer = match cached.filter(|buffer| buffer.capacity() >= len) {
            Some(buffer) => buffer,
            None => self.allocate(len, min_len)?,
        };
        buffer.set_len(len.min(buffer.capacity())).map(|()| buffer)
    }

    #[cold]
    fn allocate(&self, len: usize, min_len: usize) -> Result<Buffer, Error> {
        // Doubling bounds the number of reallocations as requests grow.
        let mut capacity = min_len.max(1);
        while capacity < len {
            capacity = capacity.saturating_mul(2);
        }
        loop {
            match Buffer::new(&self.platform, capacity) {
                Err(_) if capacity / 2 >= min_len.max(1) => capacity /= 2,
                outcome => return outcome,
            }
        }
    }

    /// Keeps `buffer` for a later call, or frees it if the pool is full.
    #[inline]
    pub fn put(&self, buffer: Buffer) {
        let surplus = insert_buffer(&mut self.buffers.lock(), buffer);
        drop(surplus);
    }

    /// As [`put`](Self::put), with no lock, which after a copy would wait for its stores.
    #[inline]
    pub fn put_mut(&mut self, buffer: Buffer) {
        insert_buffer(self.buffers.get_mut(), buffer);
    }
}

#[inline(always)]
fn remove_buffer(slots: &mut [Option<Buffer>]) -> Option<Buffer> {
    slots.iter_mut().find_map(Option::take)
}

/// Returns `buffer` if no slot is empty.
#[inline(always)]
fn insert_buffer(slots: &mut [Option<Buffer>], buffer: Buffer) -> Option<Buffer> {
    match slots.iter_mut().find(|slot| slot.is_none()) {
        Some(slot) => slot.replace(buffer),
        None => Some(buffer),
    }
}

impl fmt::Debug for StagingPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StagingPool").field("capacity", &self.capacity).finish_non_exhaustive()
    }
}
