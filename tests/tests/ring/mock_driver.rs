//! The driver's side of a ring, written byte by byte, for layouts that ours never writes.

use virtq::wire::{QueueAreas, QueueIndex, QueueSize};
use virtq::{DeviceAddress, Features};
use virtq_emu::Violation;
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::{Outcome, Queue};

use crate::fixture::read_array;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

pub const DESCRIPTORS: u64 = 0x1000;
pub const DRIVER_AREA: u64 = 0x2000;
pub const DEVICE_AREA: u64 = 0x3000;
pub const TABLE: u64 = 0x8000;
pub const DATA: u64 = 0x2_0000;
pub const END: u64 = 0x40_0000;

pub fn areas(size: u16) -> QueueAreas {
    let [descriptors, driver, device] =
        [DESCRIPTORS, DRIVER_AREA, DEVICE_AREA].map(DeviceAddress::new);
    QueueAreas { size: QueueSize::new(size).unwrap(), descriptors, driver, device }
}

pub fn memory() -> GuestMemory {
    GuestMemory::new(&[(DeviceAddress::new(0), END as usize)]).unwrap()
}

/// An address, a length and flags.
#[derive(Clone, Copy, Debug)]
pub struct Part(pub u64, pub u32, pub u16);

pub struct MockDriverRing {
    pub queue: Queue,
    pub packed: bool,
    size: u16,
    /// Descriptors and chains written so far.
    descriptors: u16,
    chains: u16,
}

impl MockDriverRing {
    pub fn new(features: Features, size: u16) -> Self {
        Self::in_memory(memory(), features, size)
    }

    pub fn in_memory(memory: GuestMemory, features: Features, size: u16) -> Self {
        println!("{size} entries, {features:?}");
        let queue = Queue::new(memory, QueueIndex(0), &areas(size), features).unwrap();
        let packed = features.contains(Features::RING_PACKED);
        Self { queue, packed, size, descriptors: 0, chains: 0 }
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.queue.memory().write(DeviceAddress::new(address), bytes).unwrap();
    }

    pub fn get<const N: usize>(&self, address: u64) -> [u8; N] {
        read_array(self.queue.memory(), DeviceAddress::new(address))
    }

    /// `link` is a split descriptor's `next`, or a packed one's id.
    pub fn put_descriptor(&self, descriptor: u64, Part(address, len, flags): Part, link: u16) {
        let tail = if self.packed { [link, flags] } else { [flags, link] };
        self.put(descriptor, &address.to_le_bytes());
        self.put(descriptor + 8, &len.to_le_bytes());
        self.put(descriptor + 12, tail.map(u16::to_le_bytes).as_flattened());
    }

    /// Writes an indirect table, and returns the part that points to it.
    pub fn table(&self, table: u64, parts: &[Part]) -> Part {
        for (index, &Part(address, len, flags)) in parts.iter().enumerate() {
            let next = if self.packed || index + 1 == parts.len() { 0 } else { NEXT };
            let part = Part(address, len, flags | next);
            self.put_descriptor(table + 16 * index as u64, part, index as u16 + 1);
        }
        Part(table, 16 * parts.len() as u32, INDIRECT)
    }

    /// Offers a chain in the next descriptors. Its id is the index of the first.
    pub fn offer(&mut self, parts: &[Part]) -> u16 {
        let id = self.descriptors % self.size;
        self.offer_as(id, parts);
        id
    }

    pub fn offer_as(&mut self, id: u16, parts: &[Part]) {
        for (index, &Part(address, len, mut flags)) in parts.iter().enumerate() {
            let (wrap_count, slot) = (self.descriptors / self.size, self.descriptors % self.size);
            let is_last = index + 1 == parts.len();
            flags |= if is_last { 0 } else { NEXT };
            let link = if self.packed {
                flags |= if wrap_count % 2 == 0 { 0x0080 } else { 0x8000 };
                // Only the last descriptor need have the id.
                if is_last { id } else { 0xdead }
            } else {
                (slot + 1) % self.size
            };
            self.put_descriptor(
                DESCRIPTORS + 16 * u64::from(slot),
                Part(address, len, flags),
                link,
            );
            self.descriptors += 1;
        }
        if !self.packed {
            self.put(DRIVER_AREA + 4 + 2 * u64::from(self.chains % self.size), &id.to_le_bytes());
            self.chains += 1;
            self.put(DRIVER_AREA + 2, &self.chains.to_le_bytes());
        }
    }

    /// The id and length of the ring's first used entry, if it has one.
    pub fn first_used(&self) -> Option<(u16, u32)> {
        let (is_used, id, len) = if self.packed {
            let [low, high] = self.get(DESCRIPTORS + 14);
            (low & high & 0x80 != 0, DESCRIPTORS + 12, DESCRIPTORS + 8)
        } else {
            (self.get(DEVICE_AREA + 2) != [0, 0], DEVICE_AREA + 4, DEVICE_AREA + 8)
        };
        is_used.then(|| (u16::from_le_bytes(self.get(id)), u32::from_le_bytes(self.get(len))))
    }

    pub fn serve(&mut self) -> Result<usize, Violation> {
        self.queue.serve(usize::MAX, |_| Ok(Outcome::Done))
    }
}
