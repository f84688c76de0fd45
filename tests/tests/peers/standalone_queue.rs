//! A queue with no transport, under load from a device on another thread. Each side sleeps until the other
//! notifies it, so a missing notification times out.

use std::io::{Read, Write};
use std::ptr::NonNull;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use virtio_queue::QueueT;
use virtq::dma::{Carveout, Region, Usage};
use virtq::queue::{Readable, StandaloneQueue, Writable};
use virtq::wire::{Notification, QueueAreas, QueueIndex};
use virtq::{DeviceAddress, DeviceType, Error, Features, Options, Platform};
use virtq_emu::Machine;
use virtq_emu::queue::Outcome;
use virtq_tests::{
    EchoRequest, TIMEOUT, TrackingPlatform, check_echo, create_echo_request, missing_features,
    ring_features,
};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

const INDEX: QueueIndex = QueueIndex(5);

/// The 16-bit indices wrap in the run with every feature.
fn get_request_count(features: Features) -> u32 {
    let all = Features::EVENT_IDX | Features::INDIRECT_DESC | Features::IN_ORDER;
    if features.contains(all) { 66_000 } else { 2_000 }
}

/// Sends numbered messages to `run_device`, which serves until its notifications end.
fn run_driver(
    platform: impl Platform + Clone,
    size: u16,
    features: Features,
    run_device: impl FnOnce(QueueAreas, Receiver<Notification>, Sender<()>) + Send,
) {
    println!("{size} entries, {features:?}");
    let mut queue = StandaloneQueue::new(platform.clone(), INDEX, size, features).unwrap();
    let (areas, request_count) = (queue.areas(), get_request_count(features));
    assert_eq!(areas.size.get(), size);
    thread::scope(|threads| {
        let ((doorbell, notifications), (line, interrupts)) = (channel(), channel());
        threads.spawn(move || run_device(areas, notifications, line));
        let mut free_messages =
            Vec::from_iter((0..size / 2).map(|_| create_echo_request(&platform, 0)));
        let (mut sent_count, mut reply_count) = (0_u32, 0);
        while reply_count < request_count {
            while sent_count < request_count
                && let Some((Readable(mut request), reply)) = free_messages.pop()
            {
                request.copy_from_slice(&sent_count.to_le_bytes());
                queue.submit((Readable(request), reply)).unwrap();
                queue.kick(|notification| doorbell.send(notification).unwrap());
                sent_count += 1;
            }
            if !queue.arm() {
                interrupts.recv_timeout(TIMEOUT).expect("an interrupt was lost");
            }
            while let Some(done) = queue.pop().unwrap() {
                let (_, Writable(reply)): &EchoRequest = &done.request;
                assert_eq!(
                    (done.written.get(), &reply[..]),
                    (Ok(4), &reply_count.to_le_bytes()[..])
                );
                free_messages.push(done.request);
                reply_count += 1;
            }
        }
    });
    // SAFETY: the device's thread has ended.
    unsafe { queue.close_after_reset(|_| panic!("no request is in flight")) };
}

#[test]
fn virtio_queue_serves_a_standalone_queue() {
    const BASE: u64 = 1 << 32;
    const LEN: usize = 1 << 20;
    for features in ring_features().filter(|features| !features.contains(Features::RING_PACKED)) {
        let memory = &GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(BASE), LEN)]).unwrap();
        let pointer = NonNull::new(memory.get_host_address(GuestAddress(BASE)).unwrap()).unwrap();
        let start = Region { pointer, address: DeviceAddress::new(BASE) };
        // SAFETY: the mapping outlives the platform, and only the device below sees it.
        let platform = unsafe { Carveout::new(Machine::new().platform(), start, LEN) }.unwrap();
        run_driver(platform, 64, features, |areas, notifications, line| {
            let mut device = virtio_queue::Queue::new(areas.size.get()).unwrap();
            device.try_set_desc_table_address(GuestAddress(areas.descriptors.get())).unwrap();
            device.try_set_avail_ring_address(GuestAddress(areas.driver.get())).unwrap();
            device.try_set_used_ring_address(GuestAddress(areas.device.get())).unwrap();
            device.set_event_idx(features.contains(Features::EVENT_IDX));
            device.set_ready(true);
            for notification in notifications {
                assert_eq!(notification.queue, INDEX);
                let mut has_requests = true;
                while has_requests {
                    device.disable_notification(memory).unwrap();
                    while let Some(chain) = device.pop_descriptor_chain(memory) {
                        let (head, mut number) = (chain.head_index(), [0; 4]);
                        chain.clone().reader(memory).unwrap().read_exact(&mut number).unwrap();
                        chain.writer(memory).unwrap().write_all(&number).unwrap();
                        device.add_used(memory, head, 4).unwrap();
                        if device.needs_notification(memory).unwrap() {
                            // The driver may have polled its last reply already.
                            let _ = line.send(());
                        }
                    }
                    has_requests = device.enable_notification(memory).unwrap();
                }
            }
        });
    }
}

#[test]
fn the_emulator_serves_a_packed_standalone_queue() {
    for features in ring_features().filter(|features| features.contains(Features::RING_PACKED)) {
        let machine = Machine::new();
        // SAFETY: the device writes only to the ring and to replies in flight.
        let memory = unsafe { machine.memory() };
        // A packed ring's size need not be a power of two.
        run_driver(machine.platform(), 50, features, |areas, notifications, line| {
            let mut device = virtq_emu::queue::Queue::new(memory, INDEX, &areas, features).unwrap();
            while device.arm() || notifications.recv().is_ok() {
                device.disarm();
                let served = device.serve(usize::MAX, |chain| {
                    let mut number = [0; 4];
                    chain.reader.read(&mut number);
                    chain.writer.write(&number);
                    Ok(Outcome::Done)
                });
                served.unwrap();
                if device.needs_interrupt() {
                    let _ = line.send(());
                }
            }
        });
    }
}

#[test]
fn memory_is_freed_only_after_a_reset() {
    for features in
        [Features::empty(), Features::VERSION_1, Features::VERSION_1 | Features::RING_PACKED]
    {
        for request_count in [0, 3] {
            let platform = TrackingPlatform::new(&Machine::new());
            let create_queue = || {
                let mut queue = StandaloneQueue::new(platform.clone(), INDEX, 8, features).unwrap();
                (0..request_count).for_each(|number| {
                    queue.submit(create_echo_request(&platform, number)).unwrap()
                });
                queue
            };
            let count_shared =
                || [Usage::Ring, Usage::Buffer].map(|usage| platform.live_count_for(usage));

            let mut returned_count = 0;
            // SAFETY: no device was given the ring.
            unsafe { create_queue().close_after_reset(|_| returned_count += 1) };
            assert_eq!((returned_count, platform.live_count()), (request_count, 0));

            let queue = create_queue();
            let shared_counts = count_shared();
            drop(queue);
            assert_eq!((count_shared(), shared_counts[0]), (shared_counts, 1));
        }
    }
}

#[test]
fn a_legacy_ring_has_a_page_frame_number() {
    let (machine, features) = (Machine::new(), Features::empty());
    let mut queue = StandaloneQueue::new(machine.platform(), INDEX, 8, features).unwrap();
    let areas = queue.areas();
    let start = u64::from(areas.legacy_pfn().unwrap()) * 4096;
    let addresses = [areas.descriptors, areas.driver, areas.device].map(DeviceAddress::get);
    assert_eq!(addresses, [start, start + 8 * 16, start + 4096]);

    // SAFETY: the device runs on this thread, and writes only to the ring and the reply.
    let mut device =
        virtq_emu::queue::Queue::new(unsafe { machine.memory() }, INDEX, &areas, features).unwrap();
    queue.submit(create_echo_request(&machine.platform(), 7)).unwrap();
    assert_eq!(queue.prepare_kick().map(Notification::bits), Some(5));
    let served = device.serve(1, |chain| {
        chain.writer.write(&7_u32.to_le_bytes());
        Ok(Outcome::Done)
    });
    assert_eq!((served.unwrap(), check_echo(queue.pop().unwrap().unwrap())), (1, 7));
}

#[test]
fn invalid_sizes_and_declined_features_are_rejected() {
    let create = |size, features, options| {
        let platform = Machine::new().platform();
        StandaloneQueue::<EchoRequest>::with_options(platform, INDEX, size, features, options).err()
    };
    let features = Features::VERSION_1 | Features::EVENT_IDX;
    for size in [0, 6, 32769] {
        assert_eq!(create(size, features, Options::new()), Some(Error::BadQueueSize(size)));
    }
    let options = Options::new().keep_interrupts_enabled();
    assert_eq!(
        create(8, features, options),
        Some(missing_features(DeviceType(0), Features::EVENT_IDX))
    );
}
