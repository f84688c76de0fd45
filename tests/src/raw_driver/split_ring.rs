//! Split rings and buffers that are allocated on demand, for any device type.

use std::alloc::Layout;

use virtq::Platform;
use virtq::dma::Usage;
use virtq::wire::{DeviceAddress, Features, QueueAreas, QueueSize, Status};
use virtq_emu::Device;

use super::registers::{QUEUE_SELECT, RawDriver};

/// The contents of a writable buffer until the device writes it.
pub const UNWRITTEN: u8 = 0xee;

/// One buffer of a chain.
pub enum Part<'a> {
    /// Device-readable bytes.
    Readable(&'a [u8]),
    /// A device-writable buffer of this length.
    Writable(usize),
}

/// A split ring that never reuses a descriptor.
pub struct Ring {
    index: u16,
    areas: QueueAreas,
    descriptor_count: u16,
    avail_idx: u16,
}

impl<D: Device> RawDriver<D> {
    /// Initializes the device with one ring of `size` entries for each of `queues`.
    pub fn start<const N: usize>(
        &self,
        features: Features,
        size: u16,
        queues: [u16; N],
    ) -> [Ring; N] {
        self.negotiate(features);
        let rings = queues.map(|index| self.enable_queue(index, size));
        self.add_status(Status::DRIVER_OK);
        rings
    }

    /// Allocates a ring of `size` entries, and enables queue `index` with it.
    pub fn enable_queue(&self, index: u16, size: u16) -> Ring {
        let [descriptors, driver, device] = [(); 3].map(|()| self.allocate(&[0; 4096]));
        let areas = QueueAreas { size: QueueSize::new(size).unwrap(), descriptors, driver, device };
        self.write(QUEUE_SELECT, index);
        self.enable_queue_at(&areas);
        Ring { index, areas, descriptor_count: 0, avail_idx: 0 }
    }

    fn allocate(&self, bytes: &[u8]) -> DeviceAddress {
        let layout = Layout::from_size_align(bytes.len(), 16).unwrap();
        let address = self.machine.platform().alloc_shared(layout, Usage::Ring).unwrap().address;
        self.memory.write(address, bytes).unwrap();
        address
    }

    /// Publishes one chain and notifies the device. Returns the address of each part.
    pub fn submit(&self, ring: &mut Ring, parts: &[Part<'_>]) -> Vec<DeviceAddress> {
        let (table, head) = (ring.areas.descriptors.get(), ring.descriptor_count);
        let mut addresses = Vec::new();
        for (position, part) in parts.iter().enumerate() {
            let (bytes, write_flag) = match *part {
                Part::Readable(bytes) => (bytes.to_vec(), 0),
                Part::Writable(len) => (vec![UNWRITTEN; len], 2),
            };
            let (address, index) = (self.allocate(&bytes), ring.descriptor_count);
            let flags = write_flag | u16::from(position + 1 < parts.len());
            assert!(index < ring.areas.size.get(), "every descriptor has been used");
            self.write_descriptor(
                table,
                index,
                address.get(),
                bytes.len() as u32,
                [flags, index + 1],
            );
            ring.descriptor_count += 1;
            addresses.push(address);
        }
        self.publish_head_at(&ring.areas, ring.avail_idx, head);
        ring.avail_idx += 1;
        self.notify(ring.index);
        addresses
    }

    /// Steps the device, and returns the length in each entry of the used ring.
    pub fn collect_used_lens(&self, ring: &Ring) -> Vec<u32> {
        self.device.step();
        let used = self.read_memory(ring.areas.device, 4096);
        let count = usize::from(u16::from_le_bytes([used[2], used[3]]));
        let (entries, _) = used[4..].as_chunks::<8>();
        entries[..count].iter().map(|entry| (u64::from_le_bytes(*entry) >> 32) as u32).collect()
    }

    /// Asserts that there is one incompatibility, which contains `text`.
    #[track_caller]
    pub fn assert_incompatibility(&self, text: &str) {
        let messages = self.device.incompatibilities();
        assert!(matches!(&messages[..], [message] if message.contains(text)), "{messages:#?}");
        assert!(self.device.report().contains(text));
    }
}
