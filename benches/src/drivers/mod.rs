//! The drivers, each used in its fastest way.

mod ours;
mod virtio_driver;
mod virtio_drivers;

use virtq::wire::{DeviceAddress, QueueAreas, QueueSize};

pub use self::ours::Ours;
pub use self::virtio_driver::VirtioDriver;
pub use self::virtio_drivers::{Identity, VirtioDrivers, peer_name, with_ram};
use crate::ram::{Ram, pointer};
use crate::work::{BYTES, DATA, HEADER, Work};

pub trait Driver {
    fn areas(&self) -> QueueAreas;

    /// Submits `count` requests, and decides whether to kick.
    fn offer(&mut self, count: usize);

    /// Takes the completions that are there, and says how many.
    fn collect(&mut self) -> usize;
}

/// What a device fills the data with.
pub const FILL: u8 = 0x5a;

/// Reads a word from each cache line of the data that a device filled, and spoils it for next time.
#[inline(always)]
fn consume(buffer: &mut [u8]) {
    for line in buffer[HEADER..HEADER + DATA].as_chunks_mut::<64>().0 {
        assert_eq!(line[..8], [FILL; 8], "the device did not fill the data");
    }
    buffer[HEADER] = 0;
}

/// The buffers of a peer, which takes plain addresses. Their turns go round.
struct Addresses {
    all: Vec<u64>,
    next: usize,
}

impl Addresses {
    fn new(ram: &Ram, work: &Work) -> Self {
        Self {
            all: (0..work.depth.next_power_of_two()).map(|_| ram.take(BYTES, 64)).collect(),
            next: 0,
        }
    }

    /// The next request's number and address.
    #[inline(always)]
    fn take(&mut self) -> (usize, u64) {
        self.next += 1;
        (self.next, self.all[self.next & (self.all.len() - 1)])
    }
}

/// # Safety
///
/// The buffer at `address` is not in flight.
#[inline(always)]
unsafe fn consume_at(address: u64) {
    // SAFETY: the caller's promise.
    consume(unsafe { std::slice::from_raw_parts_mut(pointer(address), BYTES) });
}

fn areas(size: u16, addresses: [u64; 3]) -> QueueAreas {
    let [descriptors, driver, device] = addresses.map(DeviceAddress::new);
    QueueAreas { size: QueueSize::new(size).unwrap(), descriptors, driver, device }
}
