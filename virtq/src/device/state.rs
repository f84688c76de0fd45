//! The state that a device's queues and its interrupt handler share.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Range;
use core::task::Waker;

use atomic_waker::AtomicWaker;
use portable_atomic::Ordering::{Acquire, Relaxed};
use portable_atomic::{AtomicBool, AtomicU32, AtomicUsize};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::dma::{AnyPlatform, ErasedSlice, PlatformArc, PlatformBox, SharedAllocation};
use crate::mem::{AtomicAccess, Barrier, BarrierScope, MemoryAccess};
use crate::sync::WaitQueue;
use crate::transport::{Doorbell, Transport};
use crate::wire::{ByteOrder, Features, Notification, QueueIndex, Status};
use crate::{Error, PciError};

/// A cheap handle to a device whose features are negotiated. Each of its queues holds one.
///
/// The device is reset when its last queue is dropped, whatever handles remain.
#[derive(Clone)]
pub struct Device(pub(super) PlatformArc<Shared>);

pub(super) struct Shared {
    pub(super) transport: PlatformBox<dyn Transport>,
    pub(super) features: Features,
    /// One of the constants in [`phase`].
    pub(super) phase: AtomicU32,
    pub(super) keeps_interrupts_enabled: AtomicBool,
    pub(super) config_changed: AtomicBool,
    /// The number of changes that `config_waiters` have taken.
    pub(super) config_change_count: AtomicUsize,
    pub(super) config_waiters: WaitQueue,
    /// The number of abandoned writes that the device may still perform.
    pub(super) abandoned_count: AtomicUsize,
    /// Held around every use of a selector register. Interrupt handlers never take it.
    control: SpinMutex<Control>,
    /// One for each queue, and a last one for configuration changes.
    pub(super) wakers: PlatformBox<[AtomicWaker]>,
}

/// Where a device is in its life cycle.
pub(super) mod phase {
    pub const RUNNING: u32 = 0;
    pub const SETUP: u32 = 1;
    pub const NEEDS_RESET: u32 = 2;
    /// The driver has started a reset.
    pub const STOPPED: u32 = 3;
}

#[derive(Default)]
pub(super) struct Control {
    /// The number of queues that have not been dropped or closed.
    pub(super) queue_count: u32,
    /// The number of values that can negotiate or make queues.
    pub(super) setup_count: u32,
    /// The device has confirmed a reset.
    pub(super) is_reset_complete: bool,
    /// The one queue that may use the last queue's waker.
    pub(super) last_queue: Option<QueueIndex>,
    /// It covers every abandoned write, if there are any.
    pub(super) abandoned_range: Range<u64>,
    /// The memory of queues that are gone, which leaks unless the device confirms a reset.
    pub(super) deferred: ManuallyDrop<Option<PlatformBox<QueueMemory>>>,
}

/// All that a device may hold through one queue. It is boxed from the start, so that deferring its
/// release allocates nothing.
pub(crate) struct QueueMemory {
    pub(crate) ring: SharedAllocation,
    pub(crate) requests: Option<ErasedSlice>,
    /// Memory that messages name by address.
    pub(crate) attached: Option<ErasedSlice>,
    pub(super) next: ManuallyDrop<Option<PlatformBox<Self>>>,
}

impl QueueMemory {
    pub(crate) fn new(ring: SharedAllocation) -> Self {
        Self { ring, requests: None, attached: None, next: ManuallyDrop::new(None) }
    }
}

/// A decision to kick, which [`Device::ring`] carries out.
#[derive(Clone, Copy, Debug)]
#[must_use = "the device is not notified until `Device::ring` is called"]
pub struct Kick {
    pub(crate) doorbell: Doorbell,
    pub(crate) notification: Notification,
}

impl Device {
    /// Creates the handle for a `Setup`, which `setup_count` already includes.
    #[inline(always)]
    pub(super) fn new(
        platform: &AnyPlatform,
        transport: PlatformBox<dyn Transport>,
        queue_count: u16,
    ) -> Result<Self, Error> {
        let shared = Shared {
            wakers: PlatformBox::slice(platform, usize::from(queue_count) + 1, |_| {
                AtomicWaker::new()
            })?,
            transport,
            features: Features::empty(),
            phase: AtomicU32::new(phase::SETUP),
            keeps_interrupts_enabled: AtomicBool::new(false),
            config_changed: AtomicBool::new(false),
            config_change_count: AtomicUsize::new(0),
            config_waiters: WaitQueue::default(),
            abandoned_count: AtomicUsize::new(0),
            control: SpinMutex::new(Control { setup_count: 1, ..Control::default() }),
        };
        PlatformArc::new(platform, shared).map(Self)
    }

    /// The features that both sides agreed on.
    #[inline]
    pub fn features(&self) -> Features {
        self.0.features
    }

    /// The byte order of this device's messages.
    #[inline]
    pub fn byte_order(&self) -> ByteOrder {
        ByteOrder::from_features(self.0.features)
    }

    /// The platform, for making [`Buffer`](crate::Buffer)s.
    #[inline]
    pub fn platform(&self) -> &AnyPlatform {
        self.0.platform()
    }

    /// Notifies the device. It takes no lock, so a kernel can unlock its queue first.
    #[inline]
    pub fn ring(&self, kick: Kick) {
        // The device must see the ring before the notification.
        AtomicAccess::barrier(Barrier::Doorbell, BarrierScope::Dma);
        self.0.transport.notify(kick.doorbell, kick.notification);
    }

    /// Reads the status register, and fails if the device needs a reset or has had one. Waits call it
    /// periodically; a loop that only polls should too.
    pub fn check(&self) -> Result<(), Error> {
        // Pairs with the store in `Setup::finish`, so that no status from before it is evaluated.
        if self.0.phase.load(Acquire) == phase::RUNNING {
            let status = self.0.transport.status();
            if status.contains(Status::NEEDS_RESET) || status.is_empty() {
                let _ = self.0.phase.compare_exchange(
                    phase::RUNNING,
                    phase::NEEDS_RESET,
                    Relaxed,
                    Relaxed,
                );
            }
        }
        self.check_cached_status()
    }

    /// As [`check`](Self::check), from what is known already. It reads no register.
    #[inline]
    pub fn check_cached_status(&self) -> Result<(), Error> {
        match self.0.phase.load(Relaxed) {
            phase::RUNNING | phase::SETUP => Ok(()),
            phase::NEEDS_RESET => Err(Error::NeedsReset),
            _ => Err(Error::Stopped),
        }
    }

    /// Fails if the device has no way to interrupt, so that a sleep would never end.
    pub fn check_interrupts(&self) -> Result<(), Error> {
        if self.0.transport.has_interrupts() {
            Ok(())
        } else {
            Err(PciError::NoInterruptPin.into())
        }
    }

    /// Lets a stepped emulator run. Waits call it; on real devices it does nothing.
    #[inline]
    pub fn idle(&self) {
        self.0.transport.idle();
    }

    /// Polls until `is_done`, where the caller has no deadline to give, as in a `Drop`. It returns `false`
    /// if the device fails, or after [`Transport::max_polls`] polls.
    pub fn poll_until(&self, is_done: &mut dyn FnMut() -> bool) -> bool {
        let mut is_success = false;
        self.poll_transport(&mut || {
            is_success = is_done();
            // Reading the status register also paces the loop.
            is_success || self.check().is_err() || !self.is_running()
        });
        is_success
    }

    /// [`Transport::max_polls`], for a bounded loop that restarts its count on progress.
    pub fn max_polls(&self) -> u32 {
        self.transport().max_polls()
    }

    /// Whether the device has confirmed a reset, and so holds no memory at all.
    pub fn is_reset_complete(&self) -> bool {
        self.lock().is_reset_complete
    }

    /// For a panic handler, which may have interrupted the holder of the device's lock. Nothing
    /// that uses a selector register may be called on it.
    #[inline(always)]
    pub(crate) fn transport(&self) -> &dyn Transport {
        &*self.0.transport
    }

    /// Whether the device may be kicked.
    #[inline(always)]
    pub(crate) fn is_running(&self) -> bool {
        self.0.phase.load(Relaxed) == phase::RUNNING
    }

    /// See [`Options::keep_interrupts_enabled`](crate::Options::keep_interrupts_enabled).
    #[inline(always)]
    pub(crate) fn keeps_interrupts_enabled(&self) -> bool {
        self.0.keeps_interrupts_enabled.load(Relaxed)
    }

    /// Makes `queue`'s next interrupt wake `waker`, in place of any other.
    pub(crate) fn register(&self, queue: QueueIndex, waker: &Waker) {
        if let Some(slot) = self.queue_waker(queue) {
            slot.register(waker);
        }
    }

    pub(super) fn queue_waker(&self, queue: QueueIndex) -> Option<&AtomicWaker> {
        let (_, queues) = self.0.wakers.split_last()?;
        queues.get(usize::from(queue.0)).or(queues.last())
    }

    pub(super) fn wake_all(&self) {
        self.0.wakers.iter().for_each(AtomicWaker::wake);
    }

    #[inline(never)]
    pub(super) fn lock(&self) -> SpinMutexGuard<'_, Control> {
        self.0.control.lock()
    }

    /// Starts a reset, and returns whether the device confirmed it.
    pub(super) fn reset_transport(&self) -> bool {
        self.transport().set_status(Status::empty());
        self.poll_transport(&mut || self.transport().is_reset_complete())
    }

    /// Polls a register until `is_done`, and returns `false` after [`Transport::max_polls`] polls.
    #[inline(never)]
    pub(super) fn poll_transport(&self, is_done: &mut dyn FnMut() -> bool) -> bool {
        for _ in 0..self.transport().max_polls() {
            if is_done() {
                // Memory is reused from here on, which must not start before the register read.
                AtomicAccess::barrier(Barrier::Register, BarrierScope::Dma);
                return true;
            }
            self.idle();
            core::hint::spin_loop();
        }
        false
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device_type = self.0.transport.device_type();
        f.debug_struct("Device")
            .field("type", &device_type)
            .field("features", &self.0.features.display(device_type))
            .finish_non_exhaustive()
    }
}
