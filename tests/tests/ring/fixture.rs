//! The two halves of one ring, and the memory between them.

use virtq::queue::Request;
use virtq::wire::{QueueAreas, QueueIndex};
use virtq::{Buffer, DeviceAddress, Features, Options, Queue};
use virtq_emu::Machine;
use virtq_emu::guest::Threading;
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::Outcome;
use virtq_tests::{FakeTransport, MockDeviceRing, ring_features};

pub fn split_features() -> impl Iterator<Item = Features> {
    ring_features().filter(|features| !features.contains(Features::RING_PACKED))
}

/// Every combination that has all of `required`.
pub fn features_with(required: Features) -> impl Iterator<Item = Features> {
    ring_features().filter(move |features| features.contains(required))
}

pub fn read_array<const N: usize>(memory: &GuestMemory, address: DeviceAddress) -> [u8; N] {
    let mut bytes = [0; N];
    memory.read(address, &mut bytes).unwrap();
    bytes
}

pub struct RingFixture<R> {
    pub driver: Queue<R>,
    pub device: virtq_emu::queue::Queue,
    pub areas: QueueAreas,
    pub features: Features,
    pub machine: Machine,
}

impl<R: Request> RingFixture<R> {
    /// A split ring gets the largest power of two up to `size`.
    pub fn new(features: Features, size: u16) -> Self {
        // A failing test shows its output, and so which combination failed.
        println!("{size} entries, {features:?}");
        // No more than is needed, since tests make thousands of fixtures.
        let ram = (Machine::DEFAULT_RAM.0, (1 << 18) + 512 * usize::from(size));
        let machine = Machine::with_memory(&[ram], Threading::Stepped).unwrap();
        let options = Options::new().queue_size(size);
        // SAFETY: tests play the device on this thread, and write only to rings, tables and buffers
        // in flight.
        let (queue, memory) = unsafe {
            (FakeTransport::create_queue(machine.platform(), features, options), machine.memory())
        };
        let (driver, areas) = queue.unwrap();
        let device = virtq_emu::queue::Queue::new(memory, QueueIndex(0), &areas, features).unwrap();
        Self { driver, device, areas, features, machine }
    }

    pub fn memory(&self) -> GuestMemory {
        // SAFETY: as in `new`.
        unsafe { self.machine.memory() }
    }

    /// A device to use instead of the fixture's own.
    pub fn mock_device(&self) -> MockDeviceRing {
        MockDeviceRing::new(self.memory(), self.areas, self.features)
    }

    pub fn buffer(&self, len: usize) -> Buffer {
        Buffer::new(&self.machine.platform(), len).unwrap()
    }

    pub fn has(&self, features: Features) -> bool {
        self.features.contains(features)
    }

    /// Completes all that is offered, and writes nothing.
    pub fn serve(&mut self) -> usize {
        self.device.serve(usize::MAX, |_| Ok(Outcome::Done)).unwrap()
    }

    pub fn reap(&mut self) -> Vec<R> {
        let mut requests = Vec::new();
        self.driver.reap(usize::MAX, |done| requests.push(done.request)).unwrap();
        requests
    }
}
