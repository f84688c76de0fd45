//! Guest memory whose dirty bitmap has one bit for each byte.

use std::num::NonZeroUsize;
use std::ptr::NonNull;

use virtq_emu::memory::GuestMemory;
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap};

pub const BASE: u64 = 1 << 32;
pub const MEMORY_LEN: usize = 1 << 15;

pub struct TrackedMemory(GuestMemoryMmap<AtomicBitmap>);

/// The addresses whose dirty bit an action set, in two groups.
#[derive(Debug, Default)]
pub struct DirtyBytes {
    pub changed: Vec<u64>,
    pub unchanged: Vec<u64>,
}

impl TrackedMemory {
    /// `MEMORY_LEN` bytes at `BASE`, in `region_count` adjacent regions.
    pub fn new(region_count: usize) -> Self {
        const PROT_READ_WRITE: i32 = 3;
        let len = MEMORY_LEN / region_count;
        let regions = (0..region_count).map(|index| {
            let bitmap = AtomicBitmap::new(len, NonZeroUsize::MIN);
            let builder = MmapRegionBuilder::new_with_bitmap(len, bitmap);
            let mapping = builder.with_mmap_prot(PROT_READ_WRITE).build().unwrap();
            GuestRegionMmap::new(mapping, GuestAddress(BASE + (index * len) as u64)).unwrap()
        });
        Self(GuestMemoryMmap::from_regions(regions.collect()).unwrap())
    }

    pub fn share(&self) -> GuestMemory {
        // SAFETY: each test runs the driver and the device on one thread.
        unsafe { GuestMemory::from_mmap(self.0.clone()) }
    }

    pub fn host_base(&self) -> NonNull<u8> {
        NonNull::new(self.0.get_host_address(GuestAddress(BASE)).unwrap()).unwrap()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; MEMORY_LEN];
        self.0.read_slice(&mut bytes, GuestAddress(BASE)).unwrap();
        bytes
    }

    /// Runs `action`, and asserts that every byte that it changed is dirty.
    #[track_caller]
    pub fn track<T>(&self, action: impl FnOnce() -> T) -> (T, DirtyBytes) {
        let take_bitmap = || -> Vec<u64> {
            self.0.iter().flat_map(|region| region.get_mmap().bitmap().get_and_reset()).collect()
        };
        take_bitmap();
        let before = self.to_vec();
        let value = action();
        let (after, mut dirty) = (self.to_vec(), DirtyBytes::default());
        for (start, word) in (0..).step_by(64).zip(take_bitmap()) {
            if word == 0 && before[start..start + 64] == after[start..start + 64] {
                continue;
            }
            for offset in start..start + 64 {
                let address = BASE + offset as u64;
                match (word >> (offset % 64) & 1 == 1, before[offset] != after[offset]) {
                    (true, true) => dirty.changed.push(address),
                    (true, false) => dirty.unchanged.push(address),
                    (false, true) => panic!("the byte at {address:#x} changed, but is not dirty"),
                    (false, false) => {}
                }
            }
        }
        (value, dirty)
    }
}
