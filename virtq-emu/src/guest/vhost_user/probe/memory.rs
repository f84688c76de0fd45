//! Guest memory that is reused from ring to ring, and holds [`FILLER`] outside them.

use std::sync::atomic::Ordering::Release;

use virtq::wire::{DeviceAddress, QueueAreas, QueueSize, RingFormat, RingLayout};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::guest::malformed::{FILLER, Plan};
use crate::guest::vhost_user::error::RemoteError;
use crate::guest::vhost_user::link::Ram;

/// No pair of id and length in a used ring is an address in this range. It is large enough that a chain of
/// over 4 GiB fits a queue of 1024, which is the limit of many back ends.
pub(super) const RAM: (DeviceAddress, usize) = (DeviceAddress::new(0xa5c << 32), 8 << 20);

/// Enough for a valid ring, and faster to compare.
pub(super) const SMALL_RAM: (DeviceAddress, usize) = (RAM.0, 1 << 20);

/// The unit in which memory is compared and restored.
const CHUNK_LEN: usize = 16 << 10;
static FILLER_CHUNK: [u8; CHUNK_LEN] = [FILLER; CHUNK_LEN];

const IDLE_RING_SIZE: QueueSize = QueueSize::new(64).unwrap();
/// The space for each idle ring. The upper half of [`SMALL_RAM`] holds one for every queue.
const IDLE_RING_LEN: usize = 2048;

pub(super) struct ProbeMemory {
    pub(super) ram: Ram,
    mapping: GuestMemoryMmap,
    idle_ring_count: usize,
}

impl ProbeMemory {
    pub(super) fn new(region: (DeviceAddress, usize)) -> Result<Self, RemoteError> {
        let ram = Ram::new(region)?;
        let memory = Self { mapping: ram.map()?, ram, idle_ring_count: 0 };
        for offset in (0..region.1).step_by(CHUNK_LEN) {
            memory.write(region.0.offset(offset), &FILLER_CHUNK)?;
        }
        Ok(memory)
    }

    /// A store of two bytes may publish a request, so it is atomic and follows every earlier write.
    pub(super) fn write(&self, address: DeviceAddress, bytes: &[u8]) -> Result<(), RemoteError> {
        let address = GuestAddress(address.get());
        match <[u8; 2]>::try_from(bytes) {
            Ok(word) if address.0.is_multiple_of(2) => {
                self.mapping.store(u16::from_ne_bytes(word), address, Release)
            }
            _ => self.mapping.write_slice(bytes, address),
        }
        .map_err(RemoteError::host)
    }

    pub(super) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), RemoteError> {
        let address = GuestAddress(self.ram.start.offset(offset).get());
        self.mapping.read_slice(bytes, address).map_err(RemoteError::host)
    }

    /// Writes an empty ring, clear of the plan's bytes and of the end of memory.
    pub(super) fn add_idle_ring(&mut self, format: RingFormat) -> Result<QueueAreas, RemoteError> {
        let address =
            self.ram.start.offset(self.ram.len / 2 + self.idle_ring_count * IDLE_RING_LEN);
        let areas = RingLayout::modern(format, IDLE_RING_SIZE).to_areas(address, IDLE_RING_SIZE);
        self.idle_ring_count += 1;
        // Longer runs of zeroes could be taken for a block request's header.
        self.write(areas.driver, &[0; 4])?;
        self.write(areas.device, &[0; 4])?;
        Ok(areas)
    }

    /// Returns memory up to the last byte that may differ from [`FILLER`], and fills it again.
    pub(super) fn take_snapshot(&mut self, plan: &Plan) -> Result<Vec<u8>, RemoteError> {
        for index in 0..std::mem::take(&mut self.idle_ring_count) {
            let address = self.ram.start.offset(self.ram.len / 2 + index * IDLE_RING_LEN);
            self.write(address, &FILLER_CHUNK[..IDLE_RING_LEN])?;
        }
        let (mut snapshot, mut chunk) = (Vec::new(), [0; CHUNK_LEN]);
        for offset in (0..self.ram.len).step_by(CHUNK_LEN) {
            self.read(offset, &mut chunk)?;
            if offset < plan.bytes.len() || chunk != FILLER_CHUNK {
                while snapshot.len() < offset {
                    snapshot.extend_from_slice(&FILLER_CHUNK);
                }
                snapshot.extend_from_slice(&chunk);
                self.write(self.ram.start.offset(offset), &FILLER_CHUNK)?;
            }
        }
        Ok(snapshot)
    }
}
