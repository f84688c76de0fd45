//! The models. `build.rs` compiles this file once for each variant of `wait_queue`.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Poll, Waker};

use loom::sync::atomic::AtomicBool;

use super::wait_queue::WaitQueue;
use crate::Model;
use crate::sync::{Cell, SpinMutex, block_on, poll_once, run_threads};

pub const MODELS: &[Model] = &[
    ("wake", check_wake),
    ("cancellation", check_cancellation),
    ("exclusion", check_exclusion),
    ("locked-interrupt", check_interrupt::<true>),
    ("unlocked-interrupt", check_interrupt::<false>),
];

#[derive(Default)]
struct State {
    queue: WaitQueue,
    is_ready: AtomicBool,
    counter: Cell<u32>,
    /// The one waker that a virtqueue's interrupt wakes.
    interrupt_waker: SpinMutex<Cell<Option<Waker>>>,
}

impl State {
    fn signal(&self) {
        self.is_ready.store(true, Release);
        self.queue.wake_one();
    }

    async fn wait(&self) {
        self.queue.wait_until(|| self.is_ready.load(Acquire).then_some(())).await;
    }

    fn interrupt(&self) {
        self.is_ready.store(true, Release);
        let waker = self.interrupt_waker.lock().take();
        waker.into_iter().for_each(Waker::wake);
    }

    /// The two protocols that `Waiter::promote` documents. `wait::Shared` uses the unlocked one.
    async fn wait_for_interrupt<const IS_LOCKED: bool>(&self) {
        let waiter = pin!(self.queue.waiter());
        poll_fn(|context| {
            let guard = IS_LOCKED.then(|| self.interrupt_waker.lock());
            waiter.as_ref().promote(context.waker());
            guard.unwrap_or_else(|| self.interrupt_waker.lock()).set(Some(context.waker().clone()));
            if !IS_LOCKED && !waiter.is_first() {
                self.queue.wake_one();
            }
            if self.is_ready.load(Acquire) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

/// A `wake_one` that races with a task's first poll is not lost.
fn check_wake() {
    run_threads::<State>(&[|state| block_on(state.wait()), State::signal]);
}

/// A task that is cancelled, before or after it is woken, passes the wake-up on.
fn check_cancellation() {
    run_threads::<State>(&[
        |state| poll_once(state.wait()),
        |state| block_on(state.wait()),
        State::signal,
    ]);
}

/// Only the first task makes attempts, so theirs never race, and each gets its turn.
fn check_exclusion() {
    let increment = |state: &State| {
        block_on(state.queue.wait_until(|| {
            state.counter.set(state.counter.get() + 1);
            Some(())
        }));
    };
    run_threads::<State>(&[increment, increment, increment]);
}

/// A task gets its interrupt even if another registers for it too, and is cancelled.
fn check_interrupt<const IS_LOCKED: bool>() {
    run_threads::<State>(&[
        |state| poll_once(state.wait_for_interrupt::<IS_LOCKED>()),
        |state| block_on(state.wait_for_interrupt::<IS_LOCKED>()),
        State::interrupt,
    ]);
}
