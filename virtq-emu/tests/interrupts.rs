//! Several threads that sleep on one emulated device.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use virtq::{Blk, Halt, Options};
use virtq_emu::{BlkDevice, Machine};

/// Only a failure waits this long.
const TIMEOUT: Duration = Duration::from_secs(30);

#[test]
fn one_thread_does_not_consume_the_interrupt_of_another() {
    for machine in [Machine::new(), Machine::threaded()] {
        let device = machine.attach_mmio(BlkDevice::in_memory(4096));
        let _disk = Blk::new(device.transport(), machine.platform()).unwrap();
        for sector_count in 1..4 {
            device.with(|disk| disk.resize(512 * sector_count)).unwrap();
            let take_interrupt = || [(); 2].map(|()| device.wait_for_interrupt(Duration::ZERO));
            let other_thread = thread::scope(|scope| scope.spawn(take_interrupt).join().unwrap());
            assert_eq!([other_thread, take_interrupt()], [[true, false]; 2]);
        }
    }
}

#[test]
fn threads_with_a_queue_each_all_wake() {
    let machine = Machine::threaded();
    let device = machine.attach_mmio(BlkDevice::in_memory(4096).with_queues(2));
    let disks = Blk::with_queues(device.transport(), machine.platform(), Options::new(), 2);
    let disks: Vec<Blk> = disks.unwrap().collect();
    let (device, start) = (&device, &Barrier::new(2));
    thread::scope(|scope| {
        for mut disk in disks {
            scope.spawn(move || {
                start.wait();
                for _ in 0..500 {
                    let halt = Halt(|| assert!(device.wait_for_interrupt(TIMEOUT)));
                    disk.read(0, &mut [0; 512], halt).unwrap();
                }
            });
        }
    });
}
