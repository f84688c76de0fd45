//! The shipped driver and the shipped device on one ring, and the messages that they exchange.

use std::fmt;
use std::mem::offset_of;
use std::ptr::NonNull;

use virtq::device::Setup;
use virtq::mem::MemoryAccess;
use virtq::queue::{Completion, Readable, Tagged, Writable};
use virtq::wire::split::RingHeader;
use virtq::wire::{DeviceAddress, Le16, QueueAreas, QueueIndex, RingFormat, packed};
use virtq::{Buffer, Error, Features, Options};
use virtq_emu::Machine;
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::Outcome;
use virtq_tests::FakeTransport;

use crate::access::{self, Loom, SyncWord};

/// A number, a buffer for its complement, and the driver's own copy of the number.
pub type Request = Tagged<(Readable, Option<Writable>), u16>;
pub type Driver = virtq::Queue<Request, Loom>;
pub type Device = virtq_emu::queue::Queue<Loom>;

/// One configuration of a model.
#[derive(Clone, Copy)]
pub struct Variant {
    pub features: Features,
    /// Whether the ring starts one entry short of wrapping.
    pub wraps: bool,
    /// Loom's search depends on which thread starts, so each does in turn.
    pub driver_first: bool,
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = if self.wraps { "at the wrap" } else { "fresh" };
        let first = if self.driver_first { "driver" } else { "device" };
        write!(f, "{:?}, {start}, {first} first", self.features)
    }
}

/// The machine and the variant that a model runs on.
pub struct Fixture {
    pub variant: Variant,
    machine: Machine,
}

/// Runs the two sides of a ring at once.
pub struct ThreadPair {
    sync_words: Vec<SyncWord>,
    driver_first: bool,
}

impl Fixture {
    pub fn new(variant: Variant) -> Self {
        Self { variant, machine: Machine::new() }
    }

    /// A ring that two requests fill, with notifications off in both directions.
    pub fn create_ring(&self) -> (Driver, Device, ThreadPair) {
        let size = if self.variant.features.contains(Features::INDIRECT_DESC) { 2 } else { 4 };
        let (mut driver, mut device, threads) =
            self.create_ring_of(size, || (), Driver::with_memory_access);
        if self.variant.wraps {
            self.advance_to_wrap(&mut driver, &mut device);
        }
        (driver, device, threads)
    }

    /// A fresh ring of `size` entries, under whatever `create` builds.
    pub fn create_ring_of<Q>(
        &self,
        size: u16,
        doorbell: impl Fn() + Send + Sync + 'static,
        create: impl FnOnce(&mut Setup, QueueIndex) -> Result<Q, Error>,
    ) -> (Q, Device, ThreadPair) {
        let Variant { features, driver_first, .. } = self.variant;
        let (platform, options) = (self.machine.platform(), Options::new().queue_size(size));
        // SAFETY: the device is the emulator's queue, which models use only while the driver lives.
        let made = unsafe {
            FakeTransport::create_with_doorbell(platform, features, options, doorbell, create)
        };
        let (driver, areas) = made.expect("a queue fits the machine");
        // SAFETY: loom's threads are interleaved on one real thread.
        let memory = unsafe { self.machine.memory() };
        let sync_words = list_sync_words(&memory, RingFormat::from_features(features), &areas);
        let mut device = Device::with_memory_access(memory, QueueIndex(0), &areas, features)
            .expect("the driver's ring is valid");
        device.disarm();
        (driver, device, ThreadPair { sync_words, driver_first })
    }

    /// Passes one-entry requests until the next entry is the last before a split ring's indices
    /// overflow, or before a packed ring's wrap counters flip.
    fn advance_to_wrap(&self, driver: &mut Driver, device: &mut Device) {
        let mut remaining = match RingFormat::from_features(self.variant.features) {
            RingFormat::Split => usize::from(u16::MAX),
            RingFormat::Packed => driver.size().entries() - 1,
        };
        let filler = |_| Tagged { inner: (Readable(self.create_buffer()), None), tag: 0 };
        let mut spare: Vec<_> = (0..driver.size().get()).map(filler).collect();
        while remaining != 0 {
            let count = remaining.min(spare.len());
            driver.submit_all(&mut spare.drain(..count)).expect("the ring has free descriptors");
            device.serve(count, |_| Ok(Outcome::Done)).expect("the ring is valid");
            remaining -= driver
                .reap(count, |done| spare.push(done.request))
                .expect("the requests are complete");
        }
        // Models count notifications from here.
        let _ = (driver.prepare_kick(), device.needs_interrupt());
    }

    fn create_buffer(&self) -> Buffer {
        Buffer::new(&self.machine.platform(), 2).expect("a buffer fits the machine")
    }

    /// A request that has yet to be [filled](fill_request).
    pub fn create_request(&self) -> Request {
        Tagged {
            inner: (Readable(self.create_buffer()), Some(Writable(self.create_buffer()))),
            tag: 0,
        }
    }
}

/// The words that the standard lets one side read while the other writes them.
fn list_sync_words(memory: &GuestMemory, format: RingFormat, areas: &QueueAreas) -> Vec<SyncWord> {
    let sync_word = |area: DeviceAddress, offset, alternates| {
        let pointer = memory.host_pointer(area.offset(offset), 2).expect("the ring is in memory");
        SyncWord { pointer, alternates }
    };
    let [descriptors, driver, device] = format.area_lens(areas.size);
    match format {
        RingFormat::Split => [(areas.driver, driver), (areas.device, device)]
            .into_iter()
            .flat_map(|(area, len)| {
                let event = len - size_of::<Le16>();
                [offset_of!(RingHeader, flags), offset_of!(RingHeader, idx), event]
                    .map(|offset| sync_word(area, offset, false))
            })
            .collect(),
        RingFormat::Packed => (offset_of!(packed::Descriptor, flags)..descriptors)
            .step_by(size_of::<packed::Descriptor>())
            .map(|offset| sync_word(areas.descriptors, offset, true))
            .chain([areas.driver, areas.device].map(|area| sync_word(area, 0, false)))
            .collect(),
    }
}

impl ThreadPair {
    /// Runs each closure on a thread of its own, with every access traced, and returns both results.
    pub fn run<A: 'static, B: 'static>(
        self,
        driver: impl FnOnce() -> A + 'static,
        device: impl FnOnce() -> B + 'static,
    ) -> (A, B) {
        let threads = || {
            if self.driver_first {
                let device = loom::thread::spawn(device);
                (driver(), device.join().expect("loom passes a panic on"))
            } else {
                let driver = loom::thread::spawn(driver);
                let device = device();
                (driver.join().expect("loom passes a panic on"), device)
            }
        };
        // SAFETY: the words are in the fixture's memory, whose regions are whole pages.
        unsafe { access::with_tracing(&self.sync_words, threads) }
    }
}

/// Writes `number` into a request, and overwrites its last reply.
pub fn fill_request(mut request: Request, number: u16) -> Request {
    let (Readable(sent), reply) = &mut request.inner;
    for buffer in [sent].into_iter().chain(reply.as_mut().map(|reply| &mut reply.0)) {
        // SAFETY: the buffer has two bytes, and is ours.
        unsafe { Loom::write_bytes(NonNull::from(&mut **buffer).cast(), &number.to_le_bytes()) };
    }
    request.tag = number;
    request
}

/// Checks the reply to a request, and then uses its buffers as any owner may.
pub fn check_reply(done: Completion<Request>) -> Request {
    let Writable(reply) = done.request.inner.1.as_ref().expect("a request has a writable buffer");
    let mut bytes = [0; 2];
    // SAFETY: the buffer has two bytes, and is ours.
    unsafe { Loom::read_bytes(NonNull::from(&**reply).cast(), &mut bytes) };
    assert_eq!(u16::from_le_bytes(bytes), !done.request.tag, "the driver read a wrong reply");
    assert_eq!(done.written.get(), Ok(2), "the driver read a wrong length");
    fill_request(done.request, 0)
}

/// Serves up to `limit` requests, and returns their numbers.
pub fn serve_requests(device: &mut Device, limit: usize) -> Vec<u16> {
    let mut numbers = Vec::new();
    let served = device.serve(limit, |chain| {
        let number = chain.reader.read_value::<Le16>().expect("the device saw no request").get();
        chain.writer.write_value(Le16::new(!number)).expect("the device saw no writable buffer");
        numbers.push(number);
        Ok(Outcome::Done)
    });
    served.expect("the device saw an invalid ring");
    numbers
}

/// Checks the replies that have come, and returns their requests' numbers.
pub fn reap_replies(driver: &mut Driver, limit: usize) -> Vec<u16> {
    let mut numbers = Vec::new();
    let reaped = driver.reap(limit, |done| {
        numbers.push(done.request.tag);
        check_reply(done);
    });
    reaped.expect("the driver saw an invalid ring");
    numbers
}
