//! `async` calls: many at once, cancelled at any moment, and short of memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::thread;

use fastrand::Rng;
use virtq::dma::Usage;
use virtq::queue::Exchange;
use virtq::wire::QueueIndex;
use virtq::{Blk, Error, Features, Options, Queue, Spin};
use virtq_emu::{BlkDevice, Machine};
use virtq_tests::{
    EchoDevice, EchoRequest, Executor, PausableDevice, StubDisk, TrackingPlatform, check_echo,
    connect_interrupt, create_echo_request, random_bytes, ring_options, start_setup,
};

use super::blocking::exchange;

async fn make_echo_calls(exchange: &Exchange<EchoRequest>, task: u32, calls: u32) {
    for number in (0..calls).map(|call| task << 16 | call) {
        let request = create_echo_request(exchange.device().platform(), number);
        assert_eq!(check_echo(exchange.call_async(request).await.unwrap()), number);
    }
}

/// Writes a range of the disk that is this task's own, and reads it back.
async fn exercise(disk: &Blk, task: usize, len: usize) {
    let (sector, data, mut found) =
        ((task * len / 512) as u64, random_bytes(task as u64, len), vec![0; len]);
    disk.write_async(sector, &data).await.unwrap();
    disk.flush_async().await.unwrap();
    disk.read_async(sector, &mut found).await.unwrap();
    assert!(found == data, "task {task} read other bytes");
}

#[test]
fn more_tasks_than_entries_each_get_their_own_reply_in_a_few_polls() {
    let machine = Machine::new();
    for options in ring_options() {
        let (device, platform) = (
            machine.attach_mmio(PausableDevice::paused(EchoDevice)),
            TrackingPlatform::new(&machine),
        );
        let exchange = exchange(&device, &platform, options.queue_size(7));
        connect_interrupt(&device, exchange.device());
        let mut tasks = Executor::new();
        (0..100).for_each(|task| tasks.spawn(make_echo_calls(&exchange, task, 3)));
        tasks.run_with_device(&device);
        assert!(tasks.poll_count < 4 * 300, "{} polls", tasks.poll_count);
        assert_eq!(device.counters().requests, 300);
        device.assert_no_violations();
    }
}

#[test]
fn tasks_on_several_threads_share_an_exchange() {
    let machine = Machine::threaded();
    for options in ring_options() {
        let (device, platform) = (machine.attach_mmio(EchoDevice), TrackingPlatform::new(&machine));
        let exchange = &exchange(&device, &platform, options.queue_size(8));
        connect_interrupt(&device, exchange.device());
        thread::scope(|scope| {
            for thread in 0..2 {
                scope.spawn(move || {
                    let mut tasks = Executor::new();
                    (0..10).for_each(|task| {
                        tasks.spawn(make_echo_calls(exchange, 10 * thread + task, 10))
                    });
                    tasks.run();
                });
            }
        });
        assert_eq!(device.counters().requests, 200);
        device.assert_no_violations();
    }
}

#[test]
fn cancelling_any_task_at_any_step_stalls_no_other() {
    let machine = Machine::new();
    // Two requests fit, so at some moment each task is queued, sent, completed, and the one to be
    // woken by the interrupt.
    let options = Options::new().queue_size(4).without(Features::INDIRECT_DESC);
    for options in [options, options.without(Features::RING_PACKED | Features::EVENT_IDX)] {
        for cancelled_mask in [0b0001, 0b0010, 0b0100, 0b1000, 0b0111, 0b1110] {
            for step_count in 0.. {
                let (device, platform) = (
                    machine.attach_mmio(PausableDevice::paused(EchoDevice)),
                    TrackingPlatform::new(&machine),
                );
                let mut exchange = exchange(&device, &platform, options);
                connect_interrupt(&device, exchange.device());
                let mut tasks = Executor::new();
                (0..4).for_each(|task| tasks.spawn(make_echo_calls(&exchange, task, 2)));
                let is_early = (0..step_count).all(|_| tasks.step(&device));
                (0..4)
                    .filter(|task| cancelled_mask >> task & 1 != 0)
                    .for_each(|task| tasks.cancel(task));
                tasks.run_with_device(&device);
                drop(tasks);

                device.with(|pausable| pausable.is_running = true);
                assert_eq!(
                    check_echo(exchange.call(create_echo_request(&platform, 99), Spin).unwrap()),
                    99
                );
                assert_eq!(platform.live_count_for(Usage::Buffer), 0);
                if !is_early {
                    break;
                }
            }
        }
    }
}

#[test]
fn a_forgotten_call_harms_no_later_one() {
    let machine = Machine::new();
    let (device, platform) =
        (machine.attach_mmio(PausableDevice::paused(EchoDevice)), TrackingPlatform::new(&machine));
    let exchange = exchange(&device, &platform, Options::new());
    connect_interrupt(&device, exchange.device());
    let mut call = Box::pin(make_echo_calls(&exchange, 0, 1));
    assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    std::mem::forget(call);
    let mut tasks = Executor::new();
    tasks.spawn(make_echo_calls(&exchange, 1, 3));
    tasks.run_with_device(&device);
    drop((tasks, device));
    drop(exchange);
    assert_eq!(platform.live_count(), 0);
}

#[test]
fn every_task_learns_that_the_device_has_stopped() {
    let machine = Machine::new();
    for error in [Error::NeedsReset, Error::Stopped] {
        let device = machine.attach_mmio(PausableDevice::paused(EchoDevice));
        let options = Options::new().queue_size(4).without(Features::RING_RESET);
        let mut setup = start_setup(device.transport(), machine.platform(), options);
        let exchange = Exchange::new(&mut setup, QueueIndex(0)).unwrap();
        let mut other = Queue::<EchoRequest>::new(&mut setup, QueueIndex(1)).unwrap();
        connect_interrupt(&device, &setup.finish().unwrap());
        let failures = AtomicUsize::new(0);
        let mut tasks = Executor::new();
        for _ in 0..10 {
            tasks.spawn(async {
                let outcome =
                    exchange.call_async(create_echo_request(exchange.device().platform(), 1)).await;
                assert_eq!(outcome.unwrap_err().error, error);
                failures.fetch_add(1, Relaxed);
            });
        }
        tasks.run_until_stalled();
        if error == Error::Stopped {
            // The device never completes this, so only a reset releases it.
            other.submit(create_echo_request(other.device().platform(), 2)).unwrap();
            other.close(drop).unwrap();
        } else {
            device.with(|pausable| pausable.should_fail = true);
            device.step();
        }
        tasks.run_until_stalled();
        assert_eq!(failures.load(Relaxed), 10);
    }
}

#[test]
fn a_task_can_wait_for_a_resize() {
    let machine = Machine::new();
    let device = machine.attach_mmio(StubDisk::DEFAULT);
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    connect_interrupt(&device, disk.device());
    let mut tasks = Executor::new();
    tasks.spawn(async {
        disk.device().clone().config_change().await;
        assert_eq!(disk.read(1024, &mut [0; 512], Spin), Err(Error::OutOfRange { capacity: 1024 }));
        assert_eq!(disk.refresh_capacity().unwrap().0, 2048);
        disk.read(1024, &mut [0; 512], Spin).unwrap();
    });
    tasks.run_until_stalled();
    device.with(|disk| disk.capacity = 2048);
    tasks.run();
}

#[test]
fn slice_calls_wait_for_memory_in_a_small_pool() {
    let machine = Machine::new();
    for (spare_bytes, count, len) in
        [(1024, 20, 2048), (20_000, 300, 4096), (200_000, 8, 150 * 1024)]
    {
        let device = machine.attach_mmio(PausableDevice::paused(BlkDevice::in_memory(count * len)));
        let platform = TrackingPlatform::new(&machine);
        let disk = Blk::new(device.transport(), platform.clone()).unwrap();
        connect_interrupt(&device, disk.device());
        platform.set_free_bytes(spare_bytes);
        let mut tasks = Executor::new();
        (0..count).for_each(|task| tasks.spawn(exercise(&disk, task, len)));
        tasks.run_with_device(&device);
        let requests = device.counters().requests as usize;
        assert!(
            tasks.poll_count < 6 * requests,
            "{} polls for {requests} requests",
            tasks.poll_count
        );
        device.assert_no_violations();
    }
}

#[test]
fn slice_calls_that_are_short_of_memory_can_be_cancelled_at_any_moment() {
    let machine = Machine::new();
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let device = machine.attach_mmio(PausableDevice::paused(BlkDevice::in_memory(8 * 1024)));
        let platform = TrackingPlatform::new(&machine);
        let disk = Blk::new(device.transport(), platform.clone()).unwrap();
        connect_interrupt(&device, disk.device());
        platform.set_free_bytes(rng.u16(1000..4000).into());
        let mut tasks = Executor::new();
        (0..8).for_each(|task| tasks.spawn(exercise(&disk, task, 1024)));
        while tasks.step(&device) {
            if rng.u8(..8) == 0 {
                tasks.cancel(rng.u8(..7).into());
            }
        }
        drop((tasks, device));
        drop(disk);
        assert_eq!(platform.live_count(), 0, "seed {seed}");
    }
}

#[test]
fn slice_calls_on_several_threads_share_a_small_pool() {
    let machine = Machine::threaded();
    let (device, platform) =
        (machine.attach_mmio(BlkDevice::in_memory(1 << 20)), TrackingPlatform::new(&machine));
    let disk = &Blk::new(device.transport(), platform.clone()).unwrap();
    connect_interrupt(&device, disk.device());
    platform.set_free_bytes(8000);
    thread::scope(|scope| {
        for thread in 0..3 {
            scope.spawn(move || {
                let mut tasks = Executor::new();
                (0..100).for_each(|task| tasks.spawn(exercise(disk, 100 * thread + task, 2048)));
                tasks.run();
            });
        }
    });
    device.assert_no_violations();
}

#[test]
fn slice_calls_fail_if_no_call_will_ever_free_enough() {
    let machine = Machine::new();
    let (device, platform) =
        (machine.attach_mmio(BlkDevice::in_memory(4096)), TrackingPlatform::new(&machine));
    let disk = Blk::new(device.transport(), platform.clone()).unwrap();
    platform.set_free_bytes(500);
    let mut tasks = Executor::new();
    for _ in 0..3 {
        tasks.spawn(async {
            assert!(matches!(
                disk.read_async(0, &mut [0; 512]).await,
                Err(Error::OutOfMemory { .. })
            ));
        });
    }
    tasks.run();
}

#[test]
fn a_configuration_change_wakes_every_task_that_waits_for_one() {
    let machine = Machine::new();
    let emulated = machine.attach_mmio(BlkDevice::in_memory(4096));
    let disk = Blk::new(emulated.transport(), machine.platform()).unwrap();
    connect_interrupt(&emulated, disk.device());
    let woken_count = AtomicUsize::new(0);
    let mut tasks = Executor::new();
    for _ in 0..3 {
        tasks.spawn(async {
            disk.device().config_change().await;
            woken_count.fetch_add(1, Relaxed);
        });
    }
    tasks.run_until_stalled();
    assert_eq!(woken_count.load(Relaxed), 0);
    emulated.with(|disk| disk.resize(8192).unwrap());
    emulated.step();
    tasks.run_until_stalled();
    assert_eq!(woken_count.load(Relaxed), 3);
}
