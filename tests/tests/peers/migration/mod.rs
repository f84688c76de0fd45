//! What a monitor needs of the device-side queue: `vm-memory`'s dirty bitmap, and save and restore.

mod dirty_bitmap;
mod invalid_state;
mod memory;
#[cfg(target_endian = "little")]
mod peer_driver;
mod workload;

use virtq::dma::{Carveout, Region};
use virtq::queue::{Readable, StandaloneQueue, Writable};
use virtq::wire::{QueueAreas, QueueIndex};
use virtq::{Buffer, DeviceAddress, Features, Platform};
use virtq_emu::Machine;
use virtq_tests::ring_features;

use self::memory::{BASE, MEMORY_LEN, TrackedMemory};
use self::workload::{Driver, REPLY_LEN, check_migration};

struct VirtqDriver<P> {
    queue: StandaloneQueue<(Readable<Buffer>, Writable<Buffer>)>,
    platform: P,
}

impl<P: Platform + Clone> Driver for VirtqDriver<P> {
    fn areas(&self) -> QueueAreas {
        self.queue.areas()
    }

    fn submit(&mut self, request: [u8; 4]) -> Option<bool> {
        let mut readable = Buffer::new(&self.platform, 4).unwrap();
        readable.copy_from_slice(&request);
        let mut writable = Buffer::new(&self.platform, REPLY_LEN).unwrap();
        writable.fill(0);
        self.queue.submit((Readable(readable), Writable(writable))).ok()?;
        Some(self.queue.prepare_kick().is_some())
    }

    fn pop(&mut self) -> Option<([u8; 4], Vec<u8>)> {
        let _ = self.queue.arm();
        let completion = self.queue.pop().unwrap()?;
        let (Readable(request), Writable(reply)) = completion.request;
        Some((request[..].try_into().unwrap(), reply[..completion.written.get().unwrap()].to_vec()))
    }
}

#[test]
fn virtq_driver_cannot_observe_a_restore_with_requests_in_flight() {
    for features in ring_features() {
        // A packed ring's size need not be a power of two.
        let size = if features.contains(Features::RING_PACKED) { 11 } else { 16 };
        check_migration(features, |memory: &TrackedMemory| {
            let start = Region { pointer: memory.host_base(), address: DeviceAddress::new(BASE) };
            // SAFETY: the mapping outlives the driver, and only the device under test shares it.
            let platform = unsafe { Carveout::new(Machine::new().platform(), start, MEMORY_LEN) };
            let platform = platform.unwrap();
            let queue = StandaloneQueue::new(platform.clone(), QueueIndex(0), size, features);
            VirtqDriver { queue: queue.unwrap(), platform }
        });
    }
}
