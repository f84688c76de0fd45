//! Our driver, with `virtio-queue` as the device. It has split rings only.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::ptr::NonNull;

use fastrand::Rng;
use virtio_queue::QueueT;
use virtq::dma::{Carveout, Region};
use virtq::queue::{Readable, Tagged, Writable};
use virtq::{Buffer, DeviceAddress, Features, Options, Queue};
use virtq_emu::Machine;
use virtq_tests::FakeTransport;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

const BASE: u64 = 1 << 32;
const LEN: usize = 1 << 20;

/// Up to five readable segments, so both more and fewer than a table holds, and a buffer for their echo.
type Echo = Tagged<([Option<Readable>; 5], Writable), Vec<u8>>;

#[test]
fn virtio_queue_echoes_every_request() {
    for features in
        virtq_tests::ring_features().filter(|features| !features.contains(Features::RING_PACKED))
    {
        for size in [8, 64] {
            run_echo_requests(features, size, 500);
        }
    }
}

#[test]
fn virtio_queue_follows_past_the_wrap() {
    run_echo_requests(
        Features::VERSION_1 | Features::INDIRECT_DESC | Features::EVENT_IDX,
        64,
        66_000,
    );
}

fn run_echo_requests(features: Features, size: u16, requests: usize) {
    println!("{size} entries, {features:?}");
    let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(BASE), LEN)]).unwrap();
    let pointer = NonNull::new(memory.get_host_address(GuestAddress(BASE)).unwrap()).unwrap();
    let start = Region { pointer, address: DeviceAddress::new(BASE) };
    // SAFETY: the mapping outlives all that follows, and only `device` sees it.
    let platform = unsafe { Carveout::new(Machine::new().platform(), start, LEN) }.unwrap();
    // SAFETY: the device runs on this thread, and writes only to the ring and to replies.
    let queue = unsafe {
        FakeTransport::create_queue(platform.clone(), features, Options::new().queue_size(size))
    };
    let (mut driver, areas): (Queue<Echo>, _) = queue.unwrap();

    let mut device = virtio_queue::Queue::new(size).unwrap();
    device.try_set_desc_table_address(GuestAddress(areas.descriptors.get())).unwrap();
    device.try_set_avail_ring_address(GuestAddress(areas.driver.get())).unwrap();
    device.try_set_used_ring_address(GuestAddress(areas.device.get())).unwrap();
    device.set_event_idx(features.contains(Features::EVENT_IDX));
    device.set_ready(true);
    assert!(device.is_valid(&memory));

    let mut rng = Rng::with_seed(features.bits());
    let mut spares = HashMap::<usize, Echo>::new();
    let mut completed = 0;
    while completed < requests {
        assert!(!device.enable_notification(&memory).unwrap());
        assert!(!driver.arm());
        let mut sent = 0;
        for _ in 0..rng.usize(1..=size.into()) {
            let segment_count = if requests > 1000 { rng.usize(1..=2) } else { rng.usize(1..=5) };
            let mut echo =
                spares.remove(&segment_count).unwrap_or_else(|| echo(&platform, segment_count));
            echo.tag.clear();
            for Readable(piece) in echo.inner.0.iter_mut().flatten() {
                rng.fill(piece);
                echo.tag.extend_from_slice(piece);
            }
            sent += usize::from(driver.submit(echo).is_ok());
        }
        assert!(driver.prepare_kick().is_some());

        device.disable_notification(&memory).unwrap();
        let mut chains: Vec<_> =
            std::iter::from_fn(|| device.pop_descriptor_chain(&memory)).collect();
        assert_eq!(chains.len(), sent);
        if !features.contains(Features::IN_ORDER) {
            rng.shuffle(&mut chains);
        }
        for chain in chains {
            let (head, mut request) = (chain.head_index(), [0; 64]);
            let len = chain.clone().reader(&memory).unwrap().read(&mut request).unwrap();
            chain.writer(&memory).unwrap().write_all(&request[..len]).unwrap();
            device.add_used(&memory, head, len as u32).unwrap();
        }
        assert!(device.needs_notification(&memory).unwrap());

        let reaped = driver.reap(usize::MAX, |done| {
            let (segment_count, Writable(reply)) = &done.request.inner;
            assert_eq!(reply[..done.written.get().unwrap()], done.request.tag);
            spares.insert(segment_count.iter().flatten().count(), done.request);
        });
        assert_eq!(reaped, Ok(sent));
        completed += sent;
    }
}

fn echo(platform: &Carveout, segment_count: usize) -> Echo {
    let buffer = |len| Buffer::new(platform, len).unwrap();
    let request =
        std::array::from_fn(|index| (index < segment_count).then(|| Readable(buffer(3 + index))));
    Tagged { inner: (request, Writable(buffer(64))), tag: Vec::new() }
}
