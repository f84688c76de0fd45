//! The three ways in which contestants are run.

use std::hint::spin_loop;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use core_affinity::CoreId;
use crossbeam::utils::CachePadded;
use virtq::wire::QueueAreas;
use virtq_timing::Run;

use crate::devices::Device;
use crate::drivers::Driver;
use crate::null_ring::{Loopback, NullDriver};
use crate::ram::Ram;
use crate::work::{Shape, Work};

/// A driver against the loopback device.
pub fn run_driver<S: Shape, D: Driver + 'static>(
    work: Work,
    make: impl FnOnce(&Ram, &Work) -> D,
) -> Run {
    let ram = Ram::new(work.regions);
    let driver = make(&ram, &work);
    let mut parts = (Loopback::new::<S>(&work, driver.areas()), driver, ram);
    Box::new(move |requests| {
        let (device, driver, _ram) = &mut parts;
        let start = Instant::now();
        for _ in 0..requests / work.batch {
            driver.offer(work.batch);
            device.serve();
            assert_eq!(driver.collect(), work.batch);
        }
        start.elapsed()
    })
}

/// A device side under the null driver.
pub fn run_device<S: Shape, D: Device + 'static>(
    work: Work,
    make: impl FnOnce(&Ram, &Work, &QueueAreas) -> D,
) -> Run {
    let ram = Ram::new(work.regions);
    let mut driver = NullDriver::new::<S>(&ram, &work);
    let mut device = make(&ram, &work, &driver.areas);
    Box::new(move |requests| {
        let start = Instant::now();
        for _ in 0..requests / work.batch {
            driver.offer(work.batch);
            assert_eq!(device.serve(), work.batch);
        }
        let elapsed = start.elapsed();
        assert_eq!(device.checksum(), driver.checksum(), "the device saw other buffers");
        elapsed
    })
}

/// A driver and a device side on a core each, both polling.
pub fn run_pair<D: Driver + 'static, E: Device + 'static>(
    work: Work,
    make_driver: impl FnOnce(&Ram, &Work) -> D,
    make_device: impl FnOnce(&Ram, &Work, &QueueAreas) -> E,
) -> Run {
    let ram = Ram::new(work.regions);
    let mut driver = make_driver(&ram, &work);
    let mut device = CachePadded::new(make_device(&ram, &work, &driver.areas()));
    // A device that polls without a pause takes cache lines from a driver that is writing them.
    let pauses = if work.depth == 1 { 0 } else { 32 };
    Box::new(move |requests| {
        let serve = || {
            let mut served = 0;
            while served < requests {
                let count = device.serve();
                served += count;
                if count < crate::devices::BATCH {
                    (0..pauses).for_each(|_| spin_loop());
                }
            }
        };
        run_on_two_cores(serve, || {
            let (mut offered, mut collected) = (0, 0);
            while collected < requests {
                while offered < requests && offered - collected + work.batch <= work.depth {
                    driver.offer(work.batch);
                    offered += work.batch;
                }
                collected += driver.collect();
            }
        })
    })
}

/// The first and the last of the processors that the process started with.
pub fn select_cores() -> [CoreId; 2] {
    static CORES: LazyLock<Vec<CoreId>> =
        LazyLock::new(|| core_affinity::get_core_ids().unwrap_or_default());
    let [first, .., last] = CORES[..] else { panic!("the pair rows need two cores") };
    [first, last]
}

/// Runs both at once, pinned, and returns how long `timed` took.
fn run_on_two_cores(other: impl FnOnce() + Send, timed: impl FnOnce()) -> Duration {
    let [first, last] = select_cores();
    core_affinity::set_for_current(first);
    let ready = AtomicUsize::new(0);
    let rendezvous = || {
        ready.fetch_add(1, Ordering::AcqRel);
        while ready.load(Ordering::Acquire) != 2 {
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            core_affinity::set_for_current(last);
            rendezvous();
            other();
        });
        rendezvous();
        let start = Instant::now();
        timed();
        start.elapsed()
    })
}
