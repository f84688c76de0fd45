//! The interface between a transport and the bus.

use crate::dma::AddressSpace;
use crate::wire::Width;

/// About a second of register reads in a virtual machine.
pub(super) const DEFAULT_MAX_POLLS: u32 = 1 << 20;

/// A block of little-endian registers.
///
/// Implement it to access a device through hypercalls, or to trace accesses. Offsets are in bytes,
/// and values are in the CPU's byte order: the implementation does any byte swapping.
///
/// # Safety
///
/// Each call is one access of `width` to one device that no other driver uses. An access outside the
/// block, or a misaligned one, has no effect, and [`size`](Self::size) never changes. Registers can
/// direct DMA to any address, so the type's constructors are `unsafe`.
pub unsafe trait Registers: Send + Sync + 'static {
    /// The size of the block in bytes.
    fn size(&self) -> usize;

    /// Reads a register.
    fn read(&self, offset: usize, width: Width) -> u32;

    /// Writes the low `width` of `value` to a register.
    fn write(&self, offset: usize, width: Width, value: u32);

    /// As [`read`](Self::read), for an implementation that makes use of exclusive access.
    ///
    /// # Safety
    ///
    /// No other thread accesses this register during the call.
    unsafe fn read_exclusive(&self, offset: usize, width: Width) -> u32 {
        self.read(offset, width)
    }

    /// As [`write`](Self::write), for an implementation that makes use of exclusive access.
    ///
    /// # Safety
    ///
    /// No other thread accesses this register during the call.
    unsafe fn write_exclusive(&self, offset: usize, width: Width, value: u32) {
        self.write(offset, width, value);
    }

    /// As [`Transport::reaches`](super::Transport::reaches).
    fn reaches(&self, _space: AddressSpace) -> bool {
        true
    }

    /// As [`Transport::idle`](super::Transport::idle).
    fn idle(&self) {}

    /// As [`Transport::max_polls`](super::Transport::max_polls).
    fn max_polls(&self) -> u32 {
        DEFAULT_MAX_POLLS
    }

    /// Whether an access is aligned and within the block.
    #[inline(always)]
    fn contains(&self, offset: usize, width: Width) -> bool {
        // The sum cannot overflow, since `offset` is a multiple of the width.
        offset & (width.bytes() - 1) == 0 && offset + (width.bytes() - 1) < self.size()
    }
}
