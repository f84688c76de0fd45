//! Guest RAM, as a `Platform` that poisons each allocation when it is freed and never reuses it.

use std::alloc::Layout;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use virtq::dma::{Region, Usage};
use virtq::{DeviceAddress, Platform};
use vm_memory::{FileOffset, MmapRegion};

pub const RAM_SIZE: usize = 32 << 20;

/// No case sends this byte, so a back end that receives it has read freed memory.
pub const POISON: u8 = 0xdb;

/// Where RAM starts on QEMU's RISC-V `virt` machine, and where its CPU starts.
const RAM_ADDRESS: DeviceAddress = DeviceAddress::new(0x8000_0000);

/// `1: wfi; j 1b`
const HALT_LOOP: [u32; 2] = [0x1050_0073, 0xffdf_f06f];

/// The halt loop is below this range, and QEMU's device tree above it.
const HEAP: Range<usize> = 4096..RAM_SIZE / 2;

#[derive(Clone)]
pub struct GuestRam(Arc<Shared>);

struct Shared {
    file: File,
    mapping: MmapRegion,
    allocations: Mutex<Allocations>,
}

struct Allocations {
    next_offset: usize,
    live_bytes: usize,
    freed: Vec<Range<usize>>,
}

impl GuestRam {
    /// Creates the file at `path`, for QEMU's `memory-backend-file`.
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create_new(path)?;
        file.set_len(RAM_SIZE as u64)?;
        file.write_all_at(HALT_LOOP.map(u32::to_le_bytes).as_flattened(), 0)?;
        let mapping = MmapRegion::from_file(FileOffset::new(file.try_clone()?, 0), RAM_SIZE)?;
        let allocations = Allocations { next_offset: HEAP.start, live_bytes: 0, freed: Vec::new() };
        Ok(Self(Arc::new(Shared { file, mapping, allocations: Mutex::new(allocations) })))
    }

    /// Fails if any byte was written after it was freed.
    pub fn check_poison(&self) -> Result<()> {
        let (mut byte_count, mut allocation_count) = (0, 0);
        for range in &self.0.allocations.lock().unwrap().freed {
            let mut bytes = vec![0; range.len()];
            self.0.file.read_exact_at(&mut bytes, range.start as u64)?;
            let overwritten = bytes.iter().filter(|&&byte| byte != POISON).count();
            byte_count += overwritten;
            allocation_count += usize::from(overwritten != 0);
        }
        ensure!(
            byte_count == 0,
            "{byte_count} bytes of {allocation_count} allocations were written after they were freed"
        );
        Ok(())
    }

    /// Fails if any allocation is live. A driver that frees nothing would pass `check_poison`.
    pub fn check_leaks(&self) -> Result<()> {
        let live_bytes = self.0.allocations.lock().unwrap().live_bytes;
        ensure!(live_bytes == 0, "{live_bytes} bytes were never freed");
        Ok(())
    }

    /// Returns the device address of the page at `virtual_address`, if that is in guest RAM.
    pub fn translate_page(&self, virtual_address: usize) -> Option<DeviceAddress> {
        let offset = virtual_address.checked_sub(self.0.mapping.as_ptr().addr())?;
        (offset < RAM_SIZE).then(|| RAM_ADDRESS.offset(offset))
    }

    fn get_offset(&self, pointer: NonNull<u8>) -> usize {
        pointer.addr().get().wrapping_sub(self.0.mapping.as_ptr().addr())
    }
}

// SAFETY: offsets only grow, so allocations never overlap. The mapping is page-aligned, lives as long
// as any clone, and is what QEMU's devices see at `RAM_ADDRESS`.
unsafe impl Platform for GuestRam {
    fn alloc_shared(&self, layout: Layout, _: Usage) -> Option<Region> {
        let pointer = self.alloc_private(layout)?;
        Some(Region { pointer, address: RAM_ADDRESS.offset(self.get_offset(pointer)) })
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, _: Usage) {
        // SAFETY: the caller's promise; both kinds of memory come from one heap.
        unsafe { self.free_private(region.pointer, layout) }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        let mut allocations = self.0.allocations.lock().unwrap();
        let offset = allocations.next_offset.next_multiple_of(layout.align());
        allocations.next_offset = Some(offset + layout.size()).filter(|&end| end <= HEAP.end)?;
        allocations.live_bytes += layout.size();
        NonNull::new(self.0.mapping.as_ptr().wrapping_add(offset))
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller promises that this is an allocation of ours that nothing uses.
        unsafe { memory.write_bytes(POISON, layout.size()) };
        let offset = self.get_offset(memory);
        let mut allocations = self.0.allocations.lock().unwrap();
        allocations.live_bytes -= layout.size();
        allocations.freed.push(offset..offset + layout.size());
    }
}
