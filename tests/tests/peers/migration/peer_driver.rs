//! The same workload under the queue of `virtio-drivers`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr::NonNull;

use virtio_drivers::queue::VirtQueue;
use virtio_drivers::transport::{DeviceStatus, DeviceType, InterruptStatus, Transport};
use virtio_drivers::{BufferDirection, Error, Hal, PAGE_SIZE, PhysAddr};
use virtq::wire::{QueueAreas, QueueSize};
use virtq::{DeviceAddress, Features};
use virtq_tests::ring_features;

use super::memory::{BASE, MEMORY_LEN, TrackedMemory};
use super::workload::{Driver, REPLY_LEN, check_migration};

const QUEUE_SIZE: usize = 16;

thread_local! {
    /// The host address of `BASE`, and the offset of the first free byte. `Hal` has no `self`.
    static ALLOCATOR: RefCell<(NonNull<u8>, usize)> = const { RefCell::new((NonNull::dangling(), 0)) };
}

fn allocate(len: usize, align: usize) -> (PhysAddr, NonNull<u8>) {
    let offset = ALLOCATOR.with_borrow_mut(|(_, next_offset)| {
        let offset = next_offset.next_multiple_of(align);
        *next_offset = offset + len;
        assert!(*next_offset <= MEMORY_LEN, "guest memory is full");
        offset
    });
    (BASE + offset as u64, translate(BASE + offset as u64))
}

fn translate(address: PhysAddr) -> NonNull<u8> {
    // SAFETY: every address comes from `allocate`.
    ALLOCATOR.with_borrow(|(base, _)| unsafe { base.add((address - BASE) as usize) })
}

/// Copies each buffer through guest memory.
struct BounceHal;

// SAFETY: `allocate` returns zeroed guest memory, and never the same byte twice.
unsafe impl Hal for BounceHal {
    fn dma_alloc(pages: usize, _: BufferDirection, _: bool) -> (PhysAddr, NonNull<u8>) {
        allocate(pages * PAGE_SIZE, PAGE_SIZE)
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize, _: bool) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(_: PhysAddr, _: usize) -> NonNull<u8> {
        unreachable!("there are no registers")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection, _: bool) -> PhysAddr {
        let (address, copy) = allocate(buffer.len(), 16);
        // SAFETY: the caller's buffer is valid, and `copy` is as long.
        unsafe { copy.copy_from(buffer.cast(), buffer.len()) };
        address
    }

    unsafe fn unshare(
        address: PhysAddr,
        buffer: NonNull<[u8]>,
        direction: BufferDirection,
        _: bool,
    ) {
        if direction != BufferDirection::DriverToDevice {
            // SAFETY: as in `share`, and the caller passed this buffer for writing.
            unsafe { translate(address).copy_to(buffer.cast(), buffer.len()) };
        }
    }
}

/// Records the ring's addresses. `VirtQueue::new` calls only the first four methods.
struct QueueAddresses([PhysAddr; 3]);

#[rustfmt::skip]
impl Transport for QueueAddresses {
    fn queue_set(&mut self, _: u16, _: u32, descriptors: PhysAddr, driver: PhysAddr, device: PhysAddr) {
        self.0 = [descriptors, driver, device];
    }
    fn queue_used(&mut self, _: u16) -> bool { false }
    fn max_queue_size(&mut self, _: u16) -> u32 { QUEUE_SIZE as u32 }
    fn requires_legacy_layout(&self) -> bool { false }
    fn device_type(&self) -> DeviceType { unreachable!() }
    fn read_device_features(&mut self) -> u64 { unreachable!() }
    fn write_driver_features(&mut self, _: u64) { unreachable!() }
    fn notify(&mut self, _: u16) { unreachable!() }
    fn get_status(&self) -> DeviceStatus { unreachable!() }
    fn set_status(&mut self, _: DeviceStatus) { unreachable!() }
    fn set_guest_page_size(&mut self, _: u32) { unreachable!() }
    fn queue_unset(&mut self, _: u16) { unreachable!() }
    fn ack_interrupt(&mut self) -> InterruptStatus { unreachable!() }
    fn read_config_generation(&self) -> u32 { unreachable!() }
    fn read_config_space<T>(&self, _: usize) -> Result<T, Error> { unreachable!() }
    fn write_config_space<T>(&mut self, _: usize, _: T) -> Result<(), Error> { unreachable!() }
}

struct PeerDriver {
    queue: VirtQueue<BounceHal, QUEUE_SIZE>,
    addresses: QueueAddresses,
    /// The request and the reply buffer for each token.
    in_flight: HashMap<u16, (Vec<u8>, Vec<u8>)>,
}

impl Driver for PeerDriver {
    fn areas(&self) -> QueueAreas {
        let [descriptors, driver, device] = self.addresses.0.map(DeviceAddress::new);
        QueueAreas { size: QueueSize::new(QUEUE_SIZE as u16).unwrap(), descriptors, driver, device }
    }

    fn submit(&mut self, request: [u8; 4]) -> Option<bool> {
        let (request, mut reply) = (request.to_vec(), vec![0; REPLY_LEN]);
        // SAFETY: both buffers stay in `in_flight`, unused, until `pop`.
        let token = unsafe { self.queue.add(&[&request], &mut [&mut reply]) }.ok()?;
        self.in_flight.insert(token, (request, reply));
        Some(self.queue.should_notify())
    }

    fn pop(&mut self) -> Option<([u8; 4], Vec<u8>)> {
        let token = self.queue.peek_used()?;
        let (request, mut reply) = self.in_flight.remove(&token).unwrap();
        // SAFETY: these are the buffers that `token` was returned for.
        let used_len = unsafe { self.queue.pop_used(token, &[&request], &mut [&mut reply]) };
        reply.truncate(used_len.unwrap() as usize);
        Some((request.try_into().unwrap(), reply))
    }
}

#[test]
fn virtio_drivers_cannot_observe_a_restore_with_requests_in_flight() {
    let unsupported = Features::RING_PACKED | Features::IN_ORDER;
    for features in ring_features().filter(|features| !features.intersects(unsupported)) {
        check_migration(features, |memory: &TrackedMemory| {
            ALLOCATOR.set((memory.host_base(), 0));
            let mut addresses = QueueAddresses([0; 3]);
            let [indirect, event_idx] =
                [Features::INDIRECT_DESC, Features::EVENT_IDX].map(|bit| features.contains(bit));
            let queue = VirtQueue::new(&mut addresses, 0, indirect, event_idx, false).unwrap();
            PeerDriver { queue, addresses, in_flight: HashMap::new() }
        });
    }
}
