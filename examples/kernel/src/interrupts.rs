//! Interrupt handlers, and an executor that sleeps between them.
//!
//! Interrupts are masked everywhere but in `arch::sleep`, so none is lost between a look at a ring
//! and the sleep that follows.

use core::pin::pin;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use core::task::{Context, Poll, RawWaker, RawWakerVTable, Waker};

use spin::mutex::SpinMutex;
use virtq::Interrupts;
use virtq::device::Device;
use virtq::pci::Message;
use virtq::wire::QueueIndex;

use crate::arch;

/// This kernel drives one device at a time. Yours would have an entry for each line or vector.
static CURRENT: SpinMutex<Option<Interrupts>> = SpinMutex::new(None);
static WIRED_COUNT: AtomicUsize = AtomicUsize::new(0);
static MSIX_COUNT: AtomicUsize = AtomicUsize::new(0);

/// How many MSI-X messages a device can have.
pub const MESSAGES: usize = 8;
/// The message for all the queues that get none of their own.
const SHARED: usize = MESSAGES - 1;

/// Sends interrupts to `device` from now on.
pub fn attach(device: &Device) {
    *CURRENT.lock() = Some(device.interrupts());
}

/// Drops the handler's `Interrupts`, which keeps its device's transport alive.
pub fn detach() {
    *CURRENT.lock() = None;
}

/// How many wired interrupts devices have raised. Each one ended a sleep.
pub fn get_wired_count() -> usize {
    WIRED_COUNT.load(Relaxed)
}

/// As `get_wired_count`, for MSI-X.
pub fn get_msix_count() -> usize {
    MSIX_COUNT.load(Relaxed)
}

/// The messages for a function with `vectors` table entries. There are none if the machine takes none.
pub fn list_messages(vectors: usize) -> heapless::Vec<Message, MESSAGES> {
    let own = 0..vectors.saturating_sub(1).min(SHARED);
    own.chain([SHARED]).take(vectors).map_while(arch::message).collect()
}

/// Handles a wired interrupt: MMIO, or PCI INTx.
pub fn on_line() {
    if CURRENT.lock().as_ref().is_some_and(|device| !device.handle().is_empty()) {
        WIRED_COUNT.fetch_add(1, Relaxed);
    }
}

/// Handles one of the messages from `list_messages`.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub fn on_message(index: usize) {
    if let Some(device) = &*CURRENT.lock() {
        match index {
            0 => device.handle_config(),
            SHARED => _ = device.handle(),
            _ => device.handle_queue(QueueIndex(index as u16 - 1)),
        }
        MSIX_COUNT.fetch_add(1, Relaxed);
    }
}

/// Runs `task` to its end. It is polled only when it has been woken.
pub fn block_on<T>(task: impl Future<Output = T>) -> T {
    static WOKEN: AtomicBool = AtomicBool::new(false);
    static VTABLE: RawWakerVTable =
        RawWakerVTable::new(|data| RawWaker::new(data, &VTABLE), wake, wake, |_| {});
    fn wake(_: *const ()) {
        WOKEN.store(true, Relaxed);
    }

    // SAFETY: the table's functions ignore their data, and are safe to call at any time.
    let waker = unsafe { Waker::new(core::ptr::null(), &VTABLE) };
    let mut task = pin!(task);
    loop {
        if let Poll::Ready(value) = task.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        while !WOKEN.swap(false, Relaxed) {
            arch::sleep();
        }
    }
}
