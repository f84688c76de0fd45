//! Resetting, closing, dropping and moving queues. Nothing is freed while a device may hold it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use virtq::dma::{RawSpan, Usage};
use virtq::queue::{Readable, Request};
use virtq::wire::{QueueIndex, Status};
use virtq::{DeviceAddress, Error, Features, Options, Queue, RingError, Spin, Transport, wait};
use virtq_emu::{Machine, Violation};
use virtq_tests::{
    EchoDevice, EchoRequest, InterceptedMmio, MockDeviceRing, TrackingPlatform, check_echo,
    create_echo_request, missing_features, ring_features, ring_options, start_setup,
};

fn queues<R: Request, const N: usize>(
    transport: impl Transport,
    platform: &TrackingPlatform,
    options: Options,
) -> [Queue<R>; N] {
    let mut setup = start_setup(transport, platform.clone(), options);
    let queues =
        std::array::from_fn(|index| Queue::new(&mut setup, QueueIndex(index as u16)).unwrap());
    setup.finish().unwrap();
    queues
}

fn round_trip(queue: &mut Queue<EchoRequest>, number: u32) -> Result<u32, Error> {
    queue.submit(create_echo_request(queue.device().platform(), number))?;
    queue.kick();
    wait::block_on(queue, Spin, Queue::pop).map(check_echo)
}

/// Leaves requests 0, 1 and 2 in flight.
fn submit_three(queue: &mut Queue<EchoRequest>) {
    (0..3).for_each(|number| {
        queue.submit(create_echo_request(queue.device().platform(), number)).unwrap()
    });
}

fn numbers(
    reclaim: impl FnOnce(&mut dyn FnMut(EchoRequest)) -> Result<(), Error>,
) -> Result<Vec<u8>, Error> {
    let mut numbers = Vec::new();
    reclaim(&mut |(Readable(request), _)| numbers.push(request[0]))?;
    numbers.sort_unstable();
    Ok(numbers)
}

#[test]
fn resetting_a_network_queue_repairs_it_and_leaves_the_others_running() {
    let machine = Machine::new();
    for (features, options) in ring_features().zip(ring_options()) {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let registers = InterceptedMmio::new(&device).into_network();
        let [mut other, mut queue] =
            queues(registers.transport(), &platform, options.queue_size(8));
        submit_three(&mut queue);
        // SAFETY: the mock_device writes only to the ring.
        MockDeviceRing::new(unsafe { machine.memory() }, registers.areas(), features)
            .complete(999, 0, 1);
        assert_eq!(queue.pop().err(), Some(RingError::InvalidUsedId(999).into()));
        other.submit(create_echo_request(&platform, 77)).unwrap();
        for round in 0..3 {
            assert_eq!(numbers(|each| queue.reset(each)), Ok(vec![0, 1, 2]));
            assert_eq!((queue.in_flight(), queue.free_descriptor_count()), (0, 8));
            (0..5 + round)
                .for_each(|number| assert_eq!(round_trip(&mut queue, number), Ok(number)));
            submit_three(&mut queue);
        }
        other.kick();
        assert_eq!(wait::block_on(&mut other, Spin, Queue::pop).map(check_echo), Ok(77));
        drop((queue, other));
        assert_eq!((platform.live_count(), device.status()), (0, Status::empty()));
        device.assert_no_violations();
    }
}

#[test]
fn without_ring_reset_a_queue_cannot_be_reset_and_carries_on() {
    let machine = Machine::new();
    let (device, options) =
        (machine.attach_mmio(EchoDevice), Options::new().without(Features::RING_RESET));
    let [mut queue] = queues(device.transport(), &TrackingPlatform::new(&machine), options);
    assert_eq!(queue.reset(drop), Err(missing_features(EchoDevice::TYPE, Features::RING_RESET)));
    assert_eq!(round_trip(&mut queue, 5), Ok(5));
}

#[test]
fn closing_one_queue_stops_the_others_only_if_nothing_else_releases_its_requests() {
    let machine = Machine::new();
    for options in ring_options() {
        for (is_stalled, is_network, masked, outcome) in [
            (false, false, Features::RING_RESET, Ok(5)),
            (true, true, Features::empty(), Err(Error::Stopped)),
            (true, true, Features::RING_RESET, Err(Error::Stopped)),
            (true, false, Features::empty(), Err(Error::Stopped)),
        ] {
            let (device, platform) =
                (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
            let registers = if is_network {
                InterceptedMmio::new(&device).into_network()
            } else {
                InterceptedMmio::new(&device)
            };
            let [mut first, mut second] =
                queues(registers.transport(), &platform, options.without(masked));
            registers.drop_kicks(is_stalled);
            let interrupts = first.device().interrupts();
            submit_three(&mut first);
            assert_eq!(numbers(|each| first.close(each)), Ok(vec![0, 1, 2]));
            registers.drop_kicks(false);
            assert_eq!(round_trip(&mut second, 5), outcome);
            drop(second);
            assert_eq!(
                device.status(),
                Status::empty(),
                "a handle must not keep the device running"
            );
            drop(interrupts);
            assert_eq!(platform.live_count(), 0);
            let is_dropped_kick =
                |violation: &Violation| is_stalled && violation.rule().id == "queue.kick";
            assert!(device.violations().iter().all(is_dropped_kick));
        }
    }
}

#[test]
fn an_idle_queue_can_be_dropped_and_its_ring_waits_for_the_reset() {
    let machine = Machine::new();
    for (options, resets) in
        ring_options().map(|options| (options, true)).chain([(Options::new(), false)])
    {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let registers = InterceptedMmio::new(&device);
        let [first, mut second, third] =
            queues(registers.transport(), &platform, options.without(Features::RING_RESET));
        let interrupts = second.device().interrupts();
        drop((first, third));
        assert_eq!((round_trip(&mut second, 5), platform.live_count_for(Usage::Ring)), (Ok(5), 3));
        registers.delay_resets(move || resets);
        drop(second);
        assert_eq!(platform.live_count_for(Usage::Ring), if resets { 0 } else { 3 });
        drop(interrupts);
        assert_eq!(platform.live_count() == 0, resets);
        device.assert_no_violations();
    }
}

#[test]
fn nothing_is_freed_before_a_late_reset() {
    let machine = Machine::new();
    for options in ring_options() {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let registers = InterceptedMmio::new(&device);
        registers.drop_kicks(true);
        let [mut queue] = queues(registers.transport(), &platform, options);
        submit_three(&mut queue);
        let (tracked, live, polls) =
            (platform.clone(), platform.live_count(), Arc::new(AtomicUsize::new(0)));
        let counted = Arc::clone(&polls);
        registers.delay_resets(move || {
            assert_eq!(tracked.live_count(), live);
            counted.fetch_add(1, Relaxed) == 100
        });
        drop(queue);
        assert_eq!(polls.load(Relaxed), 101);
        assert_eq!(platform.live_count(), 0);
    }
}

#[test]
fn nothing_is_freed_if_the_reset_never_comes() {
    let machine = Machine::new();
    for closes in [false, true] {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let registers = InterceptedMmio::new(&device);
        let [mut queue] = queues(registers.transport(), &platform, Options::new());
        submit_three(&mut queue);
        registers.drop_kicks(true);
        registers.delay_resets(|| false);
        if closes {
            assert_eq!(queue.close(|_| panic!("the device holds it")), Err(Error::ResetTimedOut));
        } else {
            drop(queue);
        }
        assert_eq!(
            [Usage::Ring, Usage::Buffer].map(|usage| platform.live_count_for(usage)),
            [1, 6]
        );
    }
}

#[test]
fn a_reset_that_never_comes_is_waited_for_once() {
    let machine = Machine::new();
    let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
    let registers = InterceptedMmio::new(&device);
    let [mut first, mut second, third] = queues::<EchoRequest, 3>(
        registers.transport(),
        &platform,
        Options::new().without(Features::RING_RESET),
    );
    submit_three(&mut first);
    submit_three(&mut second);
    registers.drop_kicks(true);
    registers.delay_resets(|| false);
    assert_eq!(first.close(drop), Err(Error::ResetTimedOut));
    // The second queue looks once, and the third finds that the reset has come after all.
    let mut polls = 0;
    registers.delay_resets(move || {
        polls += 1;
        polls > 1
    });
    assert_eq!(second.close(drop), Err(Error::ResetTimedOut));
    assert_eq!(third.close(drop), Ok(()));
    assert_eq!(platform.live_count_for(Usage::Ring), 2);
}

#[test]
fn two_queues_never_share_an_index() {
    let machine = Machine::new();
    let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
    let mut setup = start_setup(
        InterceptedMmio::new(&device).into_network().transport(),
        platform,
        Options::new(),
    );
    let (index, taken) = (QueueIndex(0), Err(Error::NoQueue(QueueIndex(0))));
    let mut first = Queue::new(&mut setup, index).unwrap();
    assert_eq!(Queue::<EchoRequest>::new(&mut setup, index).map(drop), taken);
    // A panic in the middle of a reset leaves the index free.
    submit_three(&mut first);
    catch_unwind(AssertUnwindSafe(|| first.reset(|_| panic!("on purpose")))).unwrap_err();
    let mut second = Queue::new(&mut setup, index).unwrap();
    assert_eq!(first.reset(drop), taken);
    drop(first);
    setup.finish().unwrap();
    assert_eq!(round_trip(&mut second, 5), Ok(5));
    device.assert_no_violations();
}

#[test]
fn a_device_that_was_reset_from_outside_ends_the_wait() {
    let machine = Machine::new();
    let device = machine.attach_mmio(EchoDevice);
    let [mut queue] = queues(device.transport(), &TrackingPlatform::new(&machine), Options::new());
    // A new transport resets the device.
    drop(device.transport());
    assert_eq!(queue.device().check(), Err(Error::NeedsReset));
    assert_eq!(round_trip(&mut queue, 5), Err(Error::NeedsReset));
}

#[test]
fn a_queue_reset_that_times_out_can_be_tried_again() {
    let machine = Machine::new();
    let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
    let registers = InterceptedMmio::new(&device).into_network();
    let [mut queue] = queues(registers.transport(), &platform, Options::new());
    submit_three(&mut queue);
    registers.delay_resets(|| false);
    assert_eq!(queue.reset(|_| panic!("the device holds it")), Err(Error::ResetTimedOut));
    assert_eq!(round_trip(&mut queue, 5), Err(RingError::IncompleteReset.into()));
    registers.delay_resets(|| true);
    assert_eq!(numbers(|each| queue.reset(each)), Ok(vec![0, 1, 2]));
    assert_eq!(round_trip(&mut queue, 5), Ok(5));
}

#[test]
fn a_device_stopped_by_a_bad_chain_works_again_after_a_reset() {
    let machine = Machine::new();
    for options in ring_options() {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let [mut queue] = queues(device.transport(), &platform, options);
        // SAFETY: the machine has no memory there, so nothing is touched.
        queue.submit(Readable(unsafe { RawSpan::new(DeviceAddress::new(0x1000), 4) })).unwrap();
        queue.kick();
        device.step();
        assert_eq!(queue.device().check(), Err(Error::NeedsReset));
        assert_eq!(device.violations()[0].rule().id, "buffer.address");
        drop(queue);
        let [mut queue] = queues(device.transport(), &platform, options);
        assert_eq!(round_trip(&mut queue, 5), Ok(5));
    }
}

#[test]
fn each_queue_can_be_used_and_dropped_on_its_own_thread() {
    let machine = Machine::threaded();
    for options in ring_options() {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let threads = queues::<_, 3>(device.transport(), &platform, options.queue_size(4)).map(
            |mut queue| {
                thread::spawn(move || {
                    for number in 0..50 {
                        queue
                            .submit(create_echo_request(queue.device().platform(), number))
                            .unwrap();
                        queue.kick();
                        let wait = virtq::Wait::until(Spin, || {
                            thread::yield_now();
                            false
                        });
                        assert_eq!(
                            wait::block_on(&mut queue, wait, Queue::pop).map(check_echo),
                            Ok(number)
                        );
                    }
                })
            },
        );
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!((platform.live_count(), device.status()), (0, Status::empty()));
        assert_eq!(device.counters().requests, 150);
    }
}
