//! What the two halves take from the heap. A machine's private memory comes from there too.

use virtq::dma::RawSpan;
use virtq::queue::{Readable, Request, Tagged, Writable};
use virtq::{Blk, Buffer, Features, Options, Queue, Spin, blk};
use virtq_emu::queue::Outcome;
use virtq_emu::{BlkDevice, Interface, Machine, Model};
use virtq_tests::{CountingAllocator, FakeTransport, heap_use, ring_features};

use crate::fixture::RingFixture;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn neither_half_allocates_for_a_request() {
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 16);
        let pair = |_| (Readable(fixture.buffer(16)), Writable(fixture.buffer(16)));
        let mut requests: Vec<_> = (0..8).map(pair).collect();
        let before = heap_use().allocations;
        for _ in 0..20 {
            fixture.driver.submit(requests.pop().unwrap()).unwrap();
            fixture.driver.submit_all(&mut requests.drain(..)).unwrap();
            fixture.driver.kick();
            let served = fixture.device.serve(8, |chain| {
                let mut bytes = [0; 16];
                chain.reader.read(&mut bytes);
                chain.writer.write(&bytes);
                Ok(Outcome::Done)
            });
            assert_eq!((served, fixture.device.needs_interrupt()), (Ok(8), false));
            requests.push(fixture.driver.pop().unwrap().unwrap().request);
            assert_eq!(fixture.driver.reap(8, |done| requests.push(done.request)), Ok(7));
        }
        assert_eq!(heap_use().allocations, before);
    }
}

#[test]
fn a_disk_allocates_only_for_its_first_requests() {
    let machine = Machine::new();
    // Watching a driver means keeping copies of what it wrote.
    let device =
        machine.attach(BlkDevice::in_memory(1 << 16), Model::new(Interface::Mmio).unwatched());
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    let mut buffer = Buffer::new(&machine.platform(), 512).unwrap();
    let mut before = 0;
    for round in 0..200 {
        if round == 100 {
            before = heap_use().allocations;
        }
        disk.write(0, &[1; 4096], Spin).unwrap();
        disk.read(0, &mut [0; 1024], Spin).unwrap();
        buffer = disk.call(blk::Request::read(0, buffer), Spin).unwrap().request.payload;
    }
    assert_eq!(heap_use().allocations, before);
}

/// The private bytes that each further entry takes, beside its request.
fn measure_overhead<R: Request>(features: Features) -> usize {
    let machine = Machine::new();
    let [small, large] = [256, 32_768].map(|size| {
        let before = heap_use().live;
        // SAFETY: nothing plays the device.
        let queue = unsafe {
            FakeTransport::create_queue(
                machine.platform(),
                features,
                Options::new().queue_size(size),
            )
        };
        let _queue: Queue<R> = queue.unwrap().0;
        (heap_use().live - before) as usize
    });
    (large - small).div_ceil(32_768 - 256) - size_of::<R>()
}

#[test]
fn private_memory_is_at_most_sixteen_bytes_an_entry() {
    for features in [Features::VERSION_1, ring_features().last().unwrap()] {
        let overheads = [
            measure_overhead::<Writable>(features),
            measure_overhead::<Writable<RawSpan>>(features),
            measure_overhead::<(Readable, Writable)>(features),
            measure_overhead::<Tagged<Writable, u64>>(features),
        ];
        assert!(overheads.iter().all(|&bytes| bytes <= 16), "{overheads:?}");
    }
}
