//! Shared memory that frees itself.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::any::AnyPlatform;
use super::platform::{Coherence, Direction, Platform, Region, Usage};
use crate::Error;
use crate::mem::{AtomicAccess, MemoryAccess};
use crate::wire::{DeviceAddress, Le32};

/// What a device reads in a bounced span that it is only meant to write. No standard status byte has
/// this value, so a device that writes no status has not succeeded.
const UNWRITTEN: u8 = 0xff;

/// One zeroed allocation of shared memory. Its owner drops it only when no device holds it.
pub(crate) struct SharedAllocation {
    region: Region,
    /// The bytes that the CPU uses: a private copy for a bounced buffer, and otherwise `region`'s.
    local: NonNull<u8>,
    layout: Layout,
    usage: Usage,
    platform: AnyPlatform,
}

// SAFETY: it only holds the pointers. Whoever uses the bytes synchronises that.
unsafe impl Send for SharedAllocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedAllocation {}

impl SharedAllocation {
    /// Allocates `len` bytes, which is not 0, at a multiple of `align`.
    #[inline(never)]
    pub(crate) fn new(
        platform: &AnyPlatform,
        len: usize,
        align: usize,
        usage: Usage,
    ) -> Option<Self> {
        let layout = Layout::from_size_align(len, align).ok()?;
        let region = platform.alloc_shared(layout, usage)?;
        let coherence =
            if usage == Usage::Ring { Coherence::Coherent } else { platform.profile().coherence };
        let local = match coherence {
            Coherence::Bounced => platform.alloc_private(layout),
            _ => Some(region.pointer),
        };
        // SAFETY: both allocations are new, and have this layout.
        unsafe {
            let Some(local) = local else {
                platform.free_shared(region, layout, usage);
                return None;
            };
            region.pointer.write_bytes(0, len);
            if coherence == Coherence::Bounced {
                local.write_bytes(0, len);
            }
            if coherence != Coherence::Coherent {
                // A dirty line written back later would overwrite what the device wrote.
                platform.clean_cache(
                    NonNull::slice_from_raw_parts(region.pointer, len),
                    Direction::ToDevice,
                );
            }
            Some(Self { region, local, layout, usage, platform: platform.clone() })
        }
    }

    /// The start, as the CPU's working copy and as the device's address.
    #[inline(always)]
    pub(crate) fn start(&self) -> Region {
        Region { pointer: self.local, ..self.region }
    }

    /// Fails unless the device address has the alignment that was requested.
    pub(crate) fn check_alignment(&self) -> Result<(), Error> {
        match self.region.address.get() & (self.layout.align() as u64 - 1) {
            0 => Ok(()),
            _ => Err(Error::UnusableAddress(self.region.address.get())),
        }
    }

    /// # Safety
    ///
    /// Nothing else is using the memory.
    pub(crate) unsafe fn zero(&self) {
        // SAFETY: the allocation has this size, and the caller rules out other users.
        unsafe { self.local.write_bytes(0, self.layout.size()) }
    }

    /// Makes `len` bytes at `address` visible to the device. The private bytes of a span that the
    /// device writes are never copied out, since they may hold plaintext.
    ///
    /// # Safety
    ///
    /// The bytes lie within the allocation, and nothing else is using them.
    pub(super) unsafe fn sync_for_device(
        &self,
        address: DeviceAddress,
        len: usize,
        direction: Direction,
    ) {
        // SAFETY: the caller's guarantee.
        unsafe {
            let [shared, local] = self.locate(address, len);
            match direction {
                _ if shared.addr() == local.addr() => {}
                Direction::ToDevice => AtomicAccess::write_bytes(shared.cast(), local.as_ref()),
                Direction::FromDevice => shared.cast::<u8>().write_bytes(UNWRITTEN, len),
            }
            self.platform.clean_cache(shared, direction);
        }
    }

    /// Makes every byte visible to the device, while other threads or user space may be writing them.
    ///
    /// # Safety
    ///
    /// The allocation is whole, aligned words, and nothing else is using the shared copy of a bounced one.
    pub(crate) unsafe fn sync_mapped_for_device(&self) {
        let (shared, len) = (self.region.pointer, self.layout.size());
        // SAFETY: the caller's guarantee; both copies have the same layout.
        unsafe {
            for offset in 0..if shared == self.local { 0 } else { len / size_of::<Le32>() } {
                let word = AtomicAccess::load(self.local.cast::<Le32>().add(offset));
                AtomicAccess::store(shared.cast::<Le32>().add(offset), word);
            }
            self.platform
                .clean_cache(NonNull::slice_from_raw_parts(shared, len), Direction::ToDevice);
        }
    }

    /// Makes what the device wrote to `len` bytes at `address` visible to the CPU.
    ///
    /// # Safety
    ///
    /// As for `sync_for_device`.
    pub(super) unsafe fn sync_for_cpu(&self, address: DeviceAddress, len: usize) {
        // SAFETY: the caller's guarantee.
        unsafe {
            let [shared, mut local] = self.locate(address, len);
            self.platform.invalidate_cache(shared);
            if shared.addr() != local.addr() {
                AtomicAccess::read_bytes(shared.cast(), local.as_mut());
            }
        }
    }

    /// The shared bytes and the CPU's, which are the same unless they are bounced.
    ///
    /// # Safety
    ///
    /// The bytes lie within the allocation.
    #[inline(always)]
    unsafe fn locate(&self, address: DeviceAddress, len: usize) -> [NonNull<[u8]>; 2] {
        let offset = address.get().wrapping_sub(self.region.address.get()) as usize;
        // SAFETY: the caller's guarantee; both copies have the same layout.
        let (shared, local) = unsafe { (self.region.pointer.add(offset), self.local.add(offset)) };
        [NonNull::slice_from_raw_parts(shared, len), NonNull::slice_from_raw_parts(local, len)]
    }
}

impl Drop for SharedAllocation {
    fn drop(&mut self) {
        // SAFETY: each allocation came from this platform with this layout.
        unsafe {
            self.platform.free_shared(self.region, self.layout, self.usage);
            if self.local != self.region.pointer {
                self.platform.free_private(self.local, self.layout);
            }
        }
    }
}
