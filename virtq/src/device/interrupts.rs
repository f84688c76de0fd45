//! What an interrupt handler may call.

use core::future::poll_fn;
use core::pin::pin;
use core::task::Poll;

use portable_atomic::Ordering::{Acquire, Release};

use super::state::Device;
use crate::mem::{AtomicAccess, Barrier, BarrierScope, MemoryAccess};
use crate::wire::{InterruptCause, QueueIndex};

/// The part of a device that belongs in the kernel's interrupt handler.
///
/// Its methods take no lock and allocate nothing, so they may interrupt any other call. They wake
/// the tasks that wait on the device; a blocking [`Halt`](crate::Halt) needs only that the
/// interrupt be acknowledged. Drop it outside the handler, since the last handle frees memory.
///
/// A handler may also take completions itself, if the kernel's lock on the driver masks interrupts. These calls
/// take no lock, and neither allocate nor free, whatever the device does:
///
/// | type | calls |
/// |---|---|
/// | [`Queue`](crate::Queue), [`StandaloneQueue`](crate::queue::StandaloneQueue) | `pop`, `reap`, `submit`, `submit_all`, `kick`, `prepare_kick` |
/// | [`Blk`](crate::Blk), [`NineP`](crate::NineP), the queues of an [`Fs`](crate::Fs), [`Exchange`](crate::queue::Exchange) | `pop`, `reap`, `kick`, `prepare_kick` |
/// | [`Rx`](crate::net::Rx) | `peek`, `release`, `reap`, `try_receive` |
/// | [`Tx`](crate::net::Tx) | `push`, `push_partial`, `kick`, `can_send`, `try_send` |
/// | [`Input`](crate::Input) | `try_next_event`, `try_send` |
/// | [`Receiver`](crate::queue::Receiver), [`Transmitter`](crate::queue::Transmitter) | Every method but `new` |
/// | Each of these | `arm`, `disarm` |
/// | [`Device`] | `ring`, `check`, `take_config_change` |
///
/// Dropping a completion frees its [`Buffer`](crate::Buffer), so pass it to a thread. Such a kernel usually sets
/// [`Options::keep_interrupts_enabled`](crate::Options::keep_interrupts_enabled).
///
/// ```
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let disk = virtq::Blk::new(device.transport(), machine.platform())?;
/// let interrupts = disk.device().interrupts();
/// // In the handler, which may share its line with other devices:
/// let is_ours = !interrupts.handle().is_empty();
/// # assert!(!is_ours);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Interrupts(pub(super) Device);

impl Interrupts {
    /// Handles a wired interrupt (MMIO, or PCI INTx): acknowledges it and wakes the waiters. An
    /// empty cause means that another device raised the line.
    pub fn handle(&self) -> InterruptCause {
        let cause = self.0.transport().acknowledge();
        // A completion that lands before the acknowledgement must show in the ring after it.
        AtomicAccess::barrier(Barrier::Register, BarrierScope::Dma);
        if cause.contains(InterruptCause::CONFIG) {
            self.handle_config();
        } else if !cause.is_empty() {
            self.0.wake_all();
        }
        cause
    }

    /// Handles the MSI-X vector of one queue. It touches no register.
    pub fn handle_queue(&self, queue: QueueIndex) {
        if let Some(waker) = self.0.queue_waker(queue) {
            waker.wake();
        }
    }

    /// Handles the MSI-X vector for configuration changes.
    pub fn handle_config(&self) {
        // The result is cached in the device, where the waiters find it.
        let _ = self.0.check();
        self.0.0.config_changed.store(true, Release);
        self.0.wake_all();
    }
}

impl Device {
    /// The handle for the kernel's interrupt handler.
    pub fn interrupts(&self) -> Interrupts {
        Interrupts(self.clone())
    }

    /// Whether [`Interrupts`] has seen a configuration change since this last returned `true`.
    pub fn take_config_change(&self) -> bool {
        self.0.config_changed.swap(false, Acquire)
    }

    /// Waits until [`Device::take_config_change`] is true. A change ends the wait of every task
    /// that is waiting.
    pub async fn config_change(&self) {
        let waiter = pin!(self.0.config_waiters.waiter());
        let seen = self.0.config_change_count.load(Acquire);
        poll_fn(|context| {
            // The first waiter takes the interrupt, and each wakes the next as it leaves.
            if !waiter.as_ref().enqueue(context.waker()) {
                return Poll::Pending;
            }
            if let Some(slot) = self.0.wakers.last() {
                slot.register(context.waker());
            }
            let count = &self.0.config_change_count;
            if count.load(Acquire) == seen {
                if !self.take_config_change() {
                    return Poll::Pending;
                }
                count.fetch_add(1, Release);
            }
            Poll::Ready(())
        })
        .await;
    }
}
