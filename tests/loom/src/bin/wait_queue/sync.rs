//! The primitives that `WaitQueue` and `ParkerPool` import, and an executor, as loom sees them.
//!
//! Loom aborts if it is entered while a failure unwinds, and a waiter's `Drop` runs then. So each
//! primitive bypasses loom during a panic.

use std::collections::VecDeque;
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::panicking;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, Ordering};
use loom::sync::{Mutex, MutexGuard, Notify};
pub use virtq::wait::Parker;

/// A cell on which loom reports a data race.
#[derive(Default)]
pub struct Cell<T>(std::cell::Cell<T>, UnsafeCell<()>);

impl<T: Default> Cell<T> {
    pub fn get(&self) -> T
    where
        T: Copy,
    {
        // A failure can leave a dangling link, so every waiter that unwinds appears unlinked.
        if panicking() {
            return T::default();
        }
        self.1.with(|_| ());
        self.0.get()
    }

    pub fn replace(&self, value: T) -> T {
        if !panicking() {
            self.1.with_mut(|_| ());
        }
        self.0.replace(value)
    }

    pub fn set(&self, value: T) {
        self.replace(value);
    }

    pub fn take(&self) -> T {
        self.replace(T::default())
    }
}

/// A blocking mutex, which orders accesses as a spin lock does without adding executions that spin.
#[derive(Default)]
pub struct SpinMutex<T>(T, Mutex<()>);

pub struct SpinMutexGuard<'a, T>(&'a T, Option<MutexGuard<'a, ()>>);

impl<T> SpinMutex<T> {
    pub fn lock(&self) -> SpinMutexGuard<'_, T> {
        SpinMutexGuard(&self.0, (!panicking()).then(|| self.1.lock().unwrap()))
    }
}

impl<T> Deref for SpinMutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

impl<T> Drop for SpinMutexGuard<'_, T> {
    fn drop(&mut self) {
        if panicking() {
            std::mem::forget(self.1.take());
        }
    }
}

#[derive(Debug)]
pub struct AtomicBool(atomic::AtomicBool);

impl AtomicBool {
    pub fn new(value: bool) -> Self {
        Self(atomic::AtomicBool::new(value))
    }

    pub fn store(&self, value: bool, ordering: Ordering) {
        if !panicking() {
            self.0.store(value, ordering);
        }
    }

    pub fn compare_exchange(
        &self,
        old: bool,
        new: bool,
        success: Ordering,
        failure: Ordering,
    ) -> Result<bool, bool> {
        self.0.compare_exchange(old, new, success, failure)
    }
}

#[derive(Debug)]
pub struct AtomicUsize(atomic::AtomicUsize);

impl AtomicUsize {
    pub fn new(value: usize) -> Self {
        Self(atomic::AtomicUsize::new(value))
    }

    pub fn load(&self, ordering: Ordering) -> usize {
        if panicking() { 0 } else { self.0.load(ordering) }
    }

    pub fn fetch_add(&self, value: usize, ordering: Ordering) -> usize {
        if panicking() { 0 } else { self.0.fetch_add(value, ordering) }
    }

    pub fn fetch_sub(&self, value: usize, ordering: Ordering) -> usize {
        self.fetch_add(value.wrapping_neg(), ordering)
    }
}

/// A counting semaphore. Its count is negative while threads wait.
#[derive(Default)]
pub struct Semaphore {
    count: atomic::AtomicIsize,
    waiters: std::sync::Mutex<VecDeque<Arc<Notify>>>,
}

impl Parker for Semaphore {
    fn park(&self) {
        if self.count.fetch_sub(1, Ordering::AcqRel) <= 0 {
            // Loom switches threads only at its own operations, so the waiter is queued before any `unpark`.
            let waiter = Arc::new(Notify::new());
            self.waiters.lock().unwrap().push_back(Arc::clone(&waiter));
            // `Notify` wakes spuriously.
            while self.waiters.lock().unwrap().iter().any(|queued| Arc::ptr_eq(queued, &waiter)) {
                waiter.wait();
            }
        }
    }

    fn unpark(&self) {
        if self.count.fetch_add(1, Ordering::AcqRel) < 0 {
            let waiter = self.waiters.lock().unwrap().pop_front();
            waiter.expect("a negative count has a waiter").notify();
        }
    }
}

struct ThreadWaker(Notify);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        if !panicking() {
            self.0.notify();
        }
    }
}

/// Polls `future` whenever it is woken, so a lost wake-up is a deadlock.
pub fn block_on(future: impl Future<Output = ()>) {
    let thread = Arc::new(ThreadWaker(Notify::new()));
    let (waker, mut future) = (Waker::from(Arc::clone(&thread)), pin!(future));
    while future.as_mut().poll(&mut Context::from_waker(&waker)) == Poll::Pending {
        thread.0.wait();
    }
}

/// Polls `future` once, and cancels it.
pub fn poll_once(future: impl Future<Output = ()>) {
    let _ = pin!(future).poll(&mut Context::from_waker(Waker::noop()));
}

/// Runs each of `threads` on its own thread, with a shared `state`.
pub fn run_threads<S: Default + 'static>(threads: &[fn(&S)]) {
    // Loom's threads all run on this one, so `Rc` suffices.
    let state = std::rc::Rc::new(S::default());
    let handles = Vec::from_iter(threads.iter().map(|&thread| {
        let state = state.clone();
        loom::thread::spawn(move || thread(&state))
    }));
    handles.into_iter().for_each(|handle| handle.join().unwrap());
}
