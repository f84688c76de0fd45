//! The guest memory of the targets that test the emulator.

use virtq::DeviceAddress;
use virtq::wire::{QueueAreas, QueueIndex, QueueSize, RingFormat, RingLayout};
use virtq_emu::Violation;
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::Queue;

use crate::audit::AuditedAccess;
use crate::ram::Ram;
use crate::ring::Ring;

/// The ring comes first, then a table for each id, then the buffers, which cross 4 GiB.
pub const START: u64 = (1 << 32) - 0x1000;
pub const TABLES: u64 = START + 0x400;
pub const TABLE_LEN: u64 = 0xa0;
pub const BUFFERS: u64 = START + 0xe00;
/// The bytes that an input may change, which are cleared for the next.
pub const LEN: usize = 0x1200;

/// Guest memory that persists from one input to the next, since mapping it is slow.
pub struct Guest {
    pub memory: GuestMemory,
    pub ram: Ram,
}

impl Guest {
    pub fn contiguous() -> Self {
        Self::new(
            GuestMemory::new(&[(DeviceAddress::new(START), LEN)])
                .expect("the host can map LEN bytes"),
        )
    }

    /// Three adjacent regions, so that tables and buffers cross from one to the next. The last is
    /// so long that a few buffers total 4 GiB. Each starts at a multiple of 16, so that a ring
    /// which is aligned for the guest is aligned for the host.
    #[cfg(target_pointer_width = "64")]
    pub fn fragmented() -> Self {
        let mapped = map_regions(&[(0, 0x4b0), (0x4b0, 0xa50), (0xf00, 2 << 30)]);
        // SAFETY: the mappings are new, and stay on this thread.
        Self::new(unsafe { GuestMemory::from_mmap(mapped) })
    }

    /// Only `vm-memory` makes adjacent regions, and it needs a 64-bit host.
    #[cfg(not(target_pointer_width = "64"))]
    pub fn fragmented() -> Self {
        Self::contiguous()
    }

    pub fn new(memory: GuestMemory) -> Self {
        // SAFETY: the two live together, on one thread.
        Self { ram: unsafe { Ram::from_memory(&memory) }, memory }
    }

    pub fn clear(&self) {
        self.memory.write(DeviceAddress::new(START), &[0; LEN]).expect("the memory has LEN bytes");
    }

    /// Creates our device's side of `ring`, which may read anything and write only its own entries.
    pub fn create_queue(
        &self,
        ring: &Ring<'_>,
        areas: &QueueAreas,
    ) -> Result<Queue<AuditedAccess>, Violation> {
        let get_area = |area: usize| {
            let area = &ring.areas[area];
            self.ram.host_range(area.start, area.end - area.start).unwrap_or(0..0)
        };
        let regions: Vec<_> = self.ram.host_ranges(0, u64::MAX).collect();
        AuditedAccess::allow(
            &regions,
            &[get_area(2), if ring.packed { get_area(0) } else { 0..0 }],
        );
        // SAFETY: both handles stay on this thread.
        Queue::with_memory_access(
            unsafe { self.memory.alias() },
            QueueIndex(0),
            areas,
            ring.features,
        )
    }
}

/// Maps regions with these offsets from [`START`], and these lengths.
#[cfg(target_pointer_width = "64")]
pub fn map_regions(regions: &[(u64, usize)]) -> vm_memory::GuestMemoryMmap {
    let to_range = |&(offset, len)| (vm_memory::GuestAddress(START + offset), len);
    let ranges: Vec<(vm_memory::GuestAddress, usize)> = regions.iter().map(to_range).collect();
    vm_memory::GuestMemoryMmap::from_ranges(&ranges).expect("the host has the address space")
}

/// Returns the areas of a valid queue at [`START`].
pub fn lay_out_queue(format: RingFormat, entry_count: u16) -> QueueAreas {
    let size = format.round_down_size(QueueSize::new(entry_count).expect("the size is not 0"));
    RingLayout::modern(format, size).to_areas(DeviceAddress::new(START), size)
}
