//! Semaphores that threads borrow for the length of a call.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

// The loom models compile this file with their own atomics.
use super::{AtomicBool, AtomicUsize, Parker};
use crate::Error;

/// A fixed set of the kernel's semaphores, from which each call borrows one to [park](Parker) on.
///
/// `N - 1` calls run at once. Further threads all park on the first semaphore until one is returned, in no
/// particular order, so give the pool more semaphores than it has threads. A call that can wait indefinitely, as
/// for a frame or a key, holds its semaphore meanwhile: give each device its own pool.
///
/// ```
/// use std::sync::{Condvar, Mutex};
/// use virtq::wait::{Parker, ParkerPool};
/// # let machine = virtq_emu::Machine::threaded();
/// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let disk = &virtq::Blk::new(device.transport(), machine.platform())?;
/// # let interrupts = disk.device().interrupts();
/// # device.on_interrupt(move |_| _ = interrupts.handle());
///
/// struct Semaphore(Mutex<usize>, Condvar);
///
/// impl Parker for Semaphore {
///     fn park(&self) {
///         *self.1.wait_while(self.0.lock().unwrap(), |count| *count == 0).unwrap() -= 1;
///     }
///     fn unpark(&self) {
///         *self.0.lock().unwrap() += 1;
///         self.1.notify_one();
///     }
/// }
///
/// static PARKERS: ParkerPool<Semaphore, 8> =
///     ParkerPool::new([const { Semaphore(Mutex::new(0), Condvar::new()) }; 8]);
///
/// std::thread::scope(|threads| {
///     for sector in 0..4_u64 {
///         threads.spawn(move || PARKERS.block_on(disk.write_async(sector, &[1; 512])).unwrap());
///     }
/// });
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct ParkerPool<P, const N: usize> {
    parkers: [P; N],
    is_borrowed: [AtomicBool; N],
    /// The number of threads that wait on the first parker.
    waiter_count: AtomicUsize,
}

impl<P: Parker, const N: usize> ParkerPool<P, N> {
    /// A pool of at least two semaphores, counting or binary, whose counts are 0.
    pub const fn new(parkers: [P; N]) -> Self {
        const { assert!(N >= 2, "a ParkerPool needs at least 2 parkers") };
        let is_borrowed = [const { AtomicBool::new(false) }; N];
        Self { parkers, is_borrowed, waiter_count: AtomicUsize::new(0) }
    }

    /// As [`Parker::block_on`], from any number of threads.
    pub fn block_on<F: Future>(&'static self, future: F) -> F::Output {
        loop {
            if let Some(guard) = self.borrow_parker(&mut || false) {
                return guard.parker.block_on(future);
            }
        }
    }

    /// As [`Parker::block_on_until`], from any number of threads.
    pub fn block_on_until<F: Future>(
        &'static self,
        future: F,
        mut expired: impl FnMut() -> bool,
    ) -> Result<F::Output, Error> {
        let guard = self.borrow_parker(&mut expired).ok_or(Error::TimedOut)?;
        guard.parker.block_on_until(future, expired)
    }

    fn borrow_parker(&'static self, expired: &mut dyn FnMut() -> bool) -> Option<Guard<P, N>> {
        self.try_borrow_parker().or_else(|| {
            // Pairs with the update in `Guard::drop`: it counts this thread, or this thread sees its parker.
            self.waiter_count.fetch_add(1, AcqRel);
            let guard = loop {
                match self.try_borrow_parker() {
                    None if !expired() => self.parkers[0].park(),
                    guard => break guard,
                }
            };
            let has_waiters = self.waiter_count.fetch_sub(1, AcqRel) > 1;
            // A binary semaphore merges the wake-ups of parkers that are returned together.
            if N > 2 && has_waiters && guard.is_some() {
                self.parkers[0].unpark();
            }
            guard
        })
    }

    fn try_borrow_parker(&'static self) -> Option<Guard<P, N>> {
        let mut slots = self.parkers.iter().zip(&self.is_borrowed).skip(1);
        let (parker, is_borrowed) =
            slots.find(|(_, flag)| flag.compare_exchange(false, true, Acquire, Relaxed).is_ok())?;
        Some(Guard { pool: self, parker, is_borrowed })
    }
}

struct Guard<P: Parker, const N: usize> {
    pool: &'static ParkerPool<P, N>,
    parker: &'static P,
    is_borrowed: &'static AtomicBool,
}

impl<P: Parker, const N: usize> Drop for Guard<P, N> {
    fn drop(&mut self) {
        self.is_borrowed.store(false, Release);
        // A plain load could return a count from before a waiter's failed attempt.
        if self.pool.waiter_count.fetch_add(0, AcqRel) != 0 {
            self.pool.parkers[0].unpark();
        }
    }
}
