//! Threads that share a driver, and sleep on semaphores.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, mpsc};
use std::thread;

use virtq::wait::{Parker, ParkerPool};
use virtq::{Blk, Error, Net, Options, Spin};
use virtq_emu::{Attached, BlkDevice, Device, Machine, NetDevice};
use virtq_tests::{PausableDevice, TIMEOUT, random_bytes, ring_options};

#[derive(Default)]
struct Semaphore {
    count: Mutex<usize>,
    is_positive: Condvar,
}

impl Parker for Semaphore {
    fn park(&self) {
        let count = self.count.lock().unwrap();
        let (mut count, wait) =
            self.is_positive.wait_timeout_while(count, TIMEOUT, |count| *count == 0).unwrap();
        assert!(!wait.timed_out(), "a wake-up was lost");
        *count -= 1;
    }

    fn unpark(&self) {
        *self.count.lock().unwrap() += 1;
        self.is_positive.notify_one();
    }
}

fn create_pool<const N: usize>() -> &'static ParkerPool<Semaphore, N> {
    Box::leak(Box::new(ParkerPool::new([(); N].map(|()| Semaphore::default()))))
}

fn create_disk<D: Device>(machine: &Machine, host: &Attached<D>, options: Options) -> Blk {
    let disk = Blk::with_options(host.transport(), machine.platform(), options).unwrap();
    let interrupts = disk.device().interrupts();
    host.on_interrupt(move |_| _ = interrupts.handle());
    disk
}

#[test]
fn threads_share_a_disk_with_too_few_semaphores_and_descriptors() {
    for (index, options) in ring_options().enumerate() {
        let options = if index % 3 == 0 { options.keep_interrupts_enabled() } else { options };
        let machine = Machine::threaded();
        let host = machine.attach_mmio(BlkDevice::in_memory(1 << 16));
        let (disk, pool) =
            (&create_disk(&machine, &host, options.queue_size(4)), create_pool::<6>());
        thread::scope(|threads| {
            for sector in 0..8_u64 {
                threads.spawn(move || {
                    for round in 0..20 {
                        let (expected, mut actual) =
                            (random_bytes(sector << 8 | round, 512), [0; 512]);
                        pool.block_on(disk.write_async(sector, &expected)).unwrap();
                        pool.block_on(disk.read_async(sector, &mut actual)).unwrap();
                        assert_eq!(actual[..], expected);
                    }
                });
            }
        });
        host.assert_no_violations();
    }
}

#[test]
fn requests_of_parked_threads_overlap() {
    let machine = Machine::new();
    let host = machine.attach_mmio(PausableDevice::paused(BlkDevice::in_memory(1 << 16)));
    let (disk, pool) = (&create_disk(&machine, &host, Options::new()), create_pool::<5>());
    thread::scope(|threads| {
        for sector in 0..4_u64 {
            let (sender, is_pending) = mpsc::channel();
            let report_pending = move || {
                let _ = sender.send(());
                false
            };
            let write = disk.write_async(sector, &[1; 512]);
            threads
                .spawn(move || assert_eq!(pool.block_on_until(write, report_pending), Ok(Ok(()))));
            is_pending.recv_timeout(TIMEOUT).unwrap();
        }
        // Every parker is borrowed, so a fifth call expires before it starts.
        assert_eq!(pool.block_on_until(async {}, || true), Err(Error::TimedOut));
        host.with(|pausable| pausable.is_running = true);
        host.step();
        assert_eq!(host.counters().requests, 4);
    });
}

/// It holds at most one wake-up, and panics where it would sleep.
#[derive(Default)]
struct BinarySemaphore(AtomicBool);

impl Parker for BinarySemaphore {
    fn park(&self) {
        assert!(self.0.swap(false, Ordering::SeqCst), "a wake-up was lost");
    }

    fn unpark(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[test]
fn two_returned_parkers_wake_two_waiters_on_a_binary_semaphore() {
    let pool: &ParkerPool<BinarySemaphore, 3> =
        Box::leak(Box::new(ParkerPool::new(Default::default())));
    thread::scope(|threads| {
        // Returns a function that runs the thread to its next pause: just before `park`, and then in its call.
        let spawn_waiter = || {
            let ((pause_sender, pauses), (resume_sender, resumes)) =
                (mpsc::channel(), mpsc::channel());
            threads.spawn(move || {
                let pause = || pause_sender.send(()).is_err() || resumes.recv().is_err();
                pool.block_on_until(async { pause() }, pause).unwrap();
            });
            pauses.recv_timeout(TIMEOUT).unwrap();
            move || {
                resume_sender.send(()).unwrap();
                pauses.recv_timeout(TIMEOUT).expect("the waiter did not borrow a free parker");
            }
        };
        let waiters =
            pool.block_on(async { pool.block_on(async { [spawn_waiter(), spawn_waiter()] }) });
        waiters.iter().for_each(|resume| resume());
    });
}

#[test]
fn a_waker_that_outlives_its_call_only_posts_the_semaphore() {
    let machine = Machine::new();
    let host = machine.attach_mmio(NetDevice::new());
    let mut net = Net::new(host.transport(), machine.platform()).unwrap();
    let interrupts = net.device().interrupts();
    host.on_interrupt(move |_| _ = interrupts.handle());
    let (parker, mut frame): (&Semaphore, _) = (Box::leak(Box::default()), [0; 60]);

    assert_eq!(
        parker.block_on_until(net.rx.receive_async(&mut frame), || true),
        Err(Error::TimedOut)
    );
    host.with(|host| host.inject(&[7; 60])).unwrap();
    host.step();
    assert_eq!(*parker.count.lock().unwrap(), 1);
    assert_eq!(parker.block_on(net.rx.receive_async(&mut frame)), Ok(60));
}

#[test]
fn spin_runs_a_call_with_no_handler() {
    let machine = Machine::threaded();
    let host = machine.attach_mmio(BlkDevice::in_memory(4096));
    let (disk, mut sector) = (Blk::new(host.transport(), machine.platform()).unwrap(), [0; 512]);
    Spin.block_on(disk.write_async(1, &[9; 512])).unwrap();
    Spin.block_on(disk.read_async(1, &mut sector)).unwrap();
    assert_eq!(sector, [9; 512]);
}
