//! A range of device addresses that is contiguous in host memory too.

use std::ops::Range;
use std::ptr::NonNull;

use virtq::wire::DeviceAddress;

/// It does not keep its memory alive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    start: u64,
    len: usize,
    host: NonNull<u8>,
}

// SAFETY: a window is only addresses; using its pointer takes `unsafe` of its own.
unsafe impl Send for Window {}
// SAFETY: as for `Send`.
unsafe impl Sync for Window {}

impl Window {
    /// Holds no address.
    pub(crate) const EMPTY: Self = Self { start: 0, len: 0, host: NonNull::dangling() };

    /// # Safety
    ///
    /// `host` starts an allocation of at least `len` bytes, and `start + len` does not overflow.
    pub(super) unsafe fn new(start: u64, len: usize, host: NonNull<u8>) -> Self {
        Self { start, len, host }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.start..self.start + self.len as u64
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn host(&self) -> NonNull<u8> {
        self.host
    }

    /// The host pointer for `len` bytes at `address`, if the window holds them all.
    #[inline(always)]
    pub(crate) fn translate(&self, address: DeviceAddress, len: usize) -> Option<NonNull<u8>> {
        let offset = address.get().wrapping_sub(self.start);
        let remaining_len = (self.len as u64).checked_sub(offset)?;
        // SAFETY: the offset is at most the window's length. Asserting that the result is not null
        // saves a test for each buffer.
        (len as u64 <= remaining_len).then(|| unsafe {
            let host = self.host.add(offset as usize);
            std::hint::assert_unchecked(host.as_ptr().addr() != 0);
            host
        })
    }

    /// The device address of `buffer`, if it starts in the window.
    pub(super) fn find_address(&self, buffer: NonNull<[u8]>) -> Option<DeviceAddress> {
        let offset = buffer.addr().get().wrapping_sub(self.host.addr().get());
        (offset < self.len).then(|| DeviceAddress::new(self.start).offset(offset))
    }

    /// The part of the window that lies in `range`, if any does.
    pub(crate) fn clipped(&self, range: Range<u64>) -> Option<Self> {
        let (start, end) = (range.start.max(self.start), range.end.min(self.range().end));
        let len = end.checked_sub(start).filter(|&len| len != 0)? as usize;
        let host = self.translate(DeviceAddress::new(start), len)?;
        Some(Self { start, len, host })
    }
}
