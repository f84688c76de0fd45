//! The device's side of a ring, for completions that no conforming device writes.

use virtq::wire::QueueAreas;
use virtq::{DeviceAddress, Features};
use virtq_emu::memory::GuestMemory;

/// Writes arbitrary used entries and indices. It shares no code with either half.
pub struct MockDeviceRing {
    memory: GuestMemory,
    areas: QueueAreas,
    features: Features,
    used: usize,
}

impl MockDeviceRing {
    /// Attaches to a ring in which nothing has completed yet.
    pub fn new(memory: GuestMemory, areas: QueueAreas, features: Features) -> Self {
        Self { memory, areas, features, used: 0 }
    }

    /// The id at `position` in the available ring, or in the packed ring.
    pub fn id_at(&self, position: usize) -> u32 {
        let slot = position % self.areas.size.entries();
        let mut bytes = [0; 2];
        let address = match self.is_packed() {
            true => self.areas.descriptors.offset(16 * slot + 12),
            false => self.areas.driver.offset(4 + 2 * slot),
        };
        self.memory.read(address, &mut bytes).unwrap();
        u16::from_le_bytes(self.to_ring_order(bytes)).into()
    }

    /// Writes a used entry, for a request that took `entries` ring entries.
    pub fn complete(&mut self, id: u32, len: u32, entries: usize) {
        let size = self.areas.size.entries();
        let (wrap_count, slot) = (self.used / size, self.used % size);
        if self.is_packed() {
            let entry = self.areas.descriptors.offset(16 * slot);
            self.write(entry.offset(8), len.to_le_bytes());
            self.write(entry.offset(12), u16::try_from(id).unwrap().to_le_bytes());
            self.write(
                entry.offset(14),
                if wrap_count % 2 == 0 { [0x82, 0x80] } else { [0x02, 0x00] },
            );
            self.used += entries;
        } else {
            self.write(self.areas.device.offset(4 + 8 * slot), id.to_le_bytes());
            self.write(self.areas.device.offset(8 + 8 * slot), len.to_le_bytes());
            self.used += 1;
            self.set_index(self.used as u16);
        }
    }

    /// Writes a split ring's used index.
    pub fn set_index(&self, index: u16) {
        self.write(self.areas.device.offset(2), index.to_le_bytes());
    }

    fn is_packed(&self) -> bool {
        self.features.contains(Features::RING_PACKED)
    }

    fn write<const N: usize>(&self, address: DeviceAddress, little_endian: [u8; N]) {
        self.memory.write(address, &self.to_ring_order(little_endian)).unwrap();
    }

    /// A legacy ring is in the guest's byte order.
    fn to_ring_order<const N: usize>(&self, mut bytes: [u8; N]) -> [u8; N] {
        if cfg!(target_endian = "big") && !self.features.contains(Features::VERSION_1) {
            bytes.reverse();
        }
        bytes
    }
}
