//! Executors that poll a future only after it has been woken, so that a lost wake-up fails the test.

use std::collections::BTreeSet;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};

use virtq_emu::{Attached, Device};

use crate::{PausableDevice, TIMEOUT};

/// A waker that records whether it was woken, for a future that the test polls itself.
#[derive(Default)]
pub struct Task(Arc<WakeFlag>);

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Task {
    /// Clears the flag, and polls `future`.
    pub fn poll<F: Future>(&self, future: Pin<&mut F>) -> Poll<F::Output> {
        self.0.0.store(false, SeqCst);
        future.poll(&mut Context::from_waker(&Waker::from(self.0.clone())))
    }

    /// Whether the task was woken since the last poll began.
    pub fn is_woken(&self) -> bool {
        self.0.0.load(SeqCst)
    }
}

/// Polls `future` once, asserts that it is pending, and cancels it.
#[track_caller]
pub fn poll_and_cancel(future: impl Future) {
    assert!(Task::default().poll(pin!(future)).is_pending());
}

/// Runs `future` against a threaded machine.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut output = None;
    let mut executor = Executor::new();
    executor.start(async { output = Some(future.await) });
    executor.run();
    drop(executor);
    output.expect("the future completed")
}

type BoxedFuture<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// A single-threaded executor. Task ids count from 0.
pub struct Executor<'a> {
    tasks: Vec<Option<(BoxedFuture<'a>, Waker)>>,
    pending_count: usize,
    sender: Sender<usize>,
    run_queue: Receiver<usize>,
    /// How many wake-ups have led to a poll.
    pub poll_count: usize,
}

struct TaskWaker {
    sender: Sender<usize>,
    id: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        // The executor may have been dropped.
        let _ = self.sender.send(self.id);
    }
}

impl Default for Executor<'_> {
    fn default() -> Self {
        let (sender, run_queue) = channel();
        Self { tasks: Vec::new(), pending_count: 0, sender, run_queue, poll_count: 0 }
    }
}

impl<'a> Executor<'a> {
    /// An executor with no tasks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a task to the run queue. The bound checks that the drivers' futures are `Send`.
    pub fn spawn(&mut self, future: impl Future<Output = ()> + Send + 'a) {
        let id = self.insert(Box::pin(future));
        self.sender.send(id).unwrap();
    }

    /// Adds a task, and polls it at once.
    pub fn start(&mut self, future: impl Future<Output = ()> + 'a) {
        let id = self.insert(Box::pin(future));
        self.poll(id);
        self.poll_count -= 1;
    }

    fn insert(&mut self, future: BoxedFuture<'a>) -> usize {
        let id = self.tasks.len();
        let waker = Waker::from(Arc::new(TaskWaker { sender: self.sender.clone(), id }));
        self.tasks.push(Some((future, waker)));
        self.pending_count += 1;
        id
    }

    /// Drops the task `id`, unless it has completed.
    pub fn cancel(&mut self, id: usize) {
        self.pending_count -= usize::from(self.tasks[id].take().is_some());
    }

    /// How many tasks have neither completed nor been cancelled.
    pub fn pending_count(&self) -> usize {
        self.pending_count
    }

    fn poll(&mut self, id: usize) {
        let Some((future, waker)) = &mut self.tasks[id] else { return };
        self.poll_count += 1;
        if future.as_mut().poll(&mut Context::from_waker(waker)).is_ready() {
            self.cancel(id);
        }
    }

    /// Polls the task at the head of the run queue, and returns whether there was one.
    pub fn poll_next(&mut self) -> bool {
        self.run_queue.try_recv().map(|id| self.poll(id)).is_ok()
    }

    /// Polls each task that is in the run queue once, in order of id.
    pub fn poll_woken(&mut self) {
        BTreeSet::from_iter(self.run_queue.try_iter()).into_iter().for_each(|id| self.poll(id));
    }

    /// Polls until the run queue is empty.
    pub fn run_until_stalled(&mut self) {
        let limit = self.poll_count + 1000 * self.tasks.len();
        while self.poll_next() {
            assert!(self.poll_count < limit, "the run queue is not empty after {limit} polls");
        }
    }

    /// Alternates `step_device` and [`Executor::poll_woken`] until `pending_count` tasks remain.
    pub fn run_until(&mut self, pending_count: usize, mut step_device: impl FnMut()) {
        let mut idle_count = 0;
        while self.pending_count > pending_count {
            step_device();
            let previous_count = self.poll_count;
            self.poll_woken();
            idle_count = if self.poll_count == previous_count { idle_count + 1 } else { 0 };
            assert!(idle_count < 1000, "a wake-up was lost");
            assert!(self.poll_count < 100_000, "the tasks livelocked");
        }
    }

    /// Polls one task or, if none is runnable, steps `device`. Returns whether any task is pending.
    pub fn step<D: Device>(&mut self, device: &Attached<PausableDevice<D>>) -> bool {
        if self.pending_count != 0 && !self.poll_next() {
            device.with(|pausable| pausable.is_running = true);
            device.step();
            device.with(|pausable| pausable.is_running = false);
            let id = self.run_queue.try_recv().expect("a wake-up was lost");
            self.sender.send(id).unwrap();
        }
        self.pending_count != 0
    }

    /// Runs every task to completion. `device` runs only while no task is runnable.
    pub fn run_with_device<D: Device>(&mut self, device: &Attached<PausableDevice<D>>) {
        self.run_until_stalled();
        while self.step(device) {}
    }

    /// Runs every task to completion, against a device that needs no steps from the test.
    pub fn run(&mut self) {
        while self.pending_count != 0 {
            let id = self.run_queue.recv_timeout(TIMEOUT).expect("a wake-up was lost");
            self.poll(id);
        }
    }
}
