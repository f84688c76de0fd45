//! The headers and status bytes that a queue keeps for its requests, in shared memory.

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::access::MemoryAccess;
use crate::wire::Le64;

/// The offset of the first header in a block.
pub(crate) const FIRST_HEADER: usize = 8;

/// The size of a block with `header_len` bytes of headers.
pub(crate) const fn header_block_len(header_len: usize) -> usize {
    if header_len == 0 { 0 } else { (FIRST_HEADER + header_len).next_multiple_of(16) }
}

/// A view of one block for each request id: 8 bytes for the status, and the headers.
pub(crate) struct HeaderArea<M> {
    base: NonNull<u8>,
    /// The size of a block. It is 0 if there are none.
    stride: usize,
    access: PhantomData<fn() -> M>,
}

impl<M> Clone for HeaderArea<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for HeaderArea<M> {}

// SAFETY: the view only accesses memory that `new`'s caller keeps valid.
unsafe impl<M> Send for HeaderArea<M> {}

impl<M: MemoryAccess> HeaderArea<M> {
    /// # Safety
    ///
    /// `base` is aligned to 8, and has a block of `stride` bytes, for each id that is passed to the view,
    /// for as long as any copy of the view is used.
    pub(crate) unsafe fn new(base: NonNull<u8>, stride: usize) -> Self {
        Self { base, stride, access: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// The offset of `id`'s block in the area.
    #[inline(always)]
    pub(crate) fn offset_of(&self, id: usize) -> usize {
        id * self.stride
    }

    /// Writes `bytes` at `offset` in the area.
    ///
    /// # Safety
    ///
    /// They are within the block of a free id.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's guarantee; no device holds the block.
        unsafe { M::write_bytes(self.base.add(offset), bytes) };
    }

    /// Reads `id`'s status byte, once. It is 0 if there are no blocks.
    #[inline(always)]
    pub(crate) fn read_status(&self, id: usize) -> u8 {
        if self.stride == 0 {
            return 0;
        }
        // SAFETY: the byte starts `id`'s block.
        unsafe { M::load(self.base.add(self.offset_of(id))) }
    }

    /// As `read_status`, for all 8 bytes.
    #[inline(always)]
    pub(crate) fn read_wide_status(&self, id: usize) -> [u8; FIRST_HEADER] {
        if self.stride == 0 {
            return [0; FIRST_HEADER];
        }
        // SAFETY: the bytes start `id`'s block, which is aligned.
        let status: Le64 = unsafe { M::load(self.base.add(self.offset_of(id)).cast()) };
        status.get().to_le_bytes()
    }
}
