//! Each queue's registers, and the queues that are active (§2.6).

use virtq::wire::{DeviceAddress, Features, QueueAreas, QueueIndex, QueueSize, RingFormat};

use super::interrupt::iter_queue_mask;
use super::negotiation::{Negotiation, PendingReset};
use crate::devices::ActiveQueue;
#[cfg(vhost_user)]
use crate::devices::SuspendedQueue;
use crate::memory::GuestMemory;
use crate::rules::{self, Log, Violation};

/// A set of queues is the bits of one `u64`.
pub(super) const MAX_QUEUES: u16 = 64;

/// A queue's registers as the driver wrote them, not yet validated.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct QueueSetup {
    pub(crate) size: u32,
    /// The descriptor, driver and device areas.
    pub(crate) areas: [u64; 3],
    /// A queue that failed validation is ready and not active.
    pub(crate) ready: bool,
    pub(super) pending_reset: Option<PendingReset>,
}

#[derive(Debug)]
pub(crate) struct QueueTable {
    pub(crate) setups: Vec<QueueSetup>,
    pub(crate) active: Vec<Option<ActiveQueue>>,
    pub(crate) memory: GuestMemory,
    /// One bit for each queue that is ready.
    pub(super) ready_mask: u64,
    /// One bit for each queue that has been ready, or has been reset, since the device's reset.
    known_mask: u64,
    max_sizes: Vec<QueueSize>,
    #[cfg(vhost_user)]
    suspended: Vec<Option<SuspendedQueue>>,
}

impl QueueTable {
    /// `max_sizes` has an entry for each queue, and at most [`MAX_QUEUES`].
    pub(super) fn new(max_sizes: Vec<QueueSize>, memory: GuestMemory) -> Self {
        Self {
            setups: vec![QueueSetup::default(); max_sizes.len()],
            active: max_sizes.iter().map(|_| None).collect(),
            #[cfg(vhost_user)]
            suspended: max_sizes.iter().map(|_| None).collect(),
            memory,
            ready_mask: 0,
            known_mask: 0,
            max_sizes,
        }
    }

    pub(super) fn reset(&mut self) {
        (self.ready_mask, self.known_mask) = (0, 0);
        self.active.fill_with(|| None);
        #[cfg(vhost_user)]
        self.suspended.fill_with(|| None);
        self.setups.fill(QueueSetup::default());
    }

    /// The queue that a selector register names. Methods that take a [`QueueIndex`] and index the
    /// table require one from here.
    pub(crate) fn resolve_selector(&self, selector: u32) -> Result<QueueIndex, Violation> {
        let count = self.setups.len();
        if selector as usize >= count {
            let message = format!("queue {selector} is set up, on a device with {count}");
            return Err(Violation::new(rules::QUEUE_EXISTS, message));
        }
        Ok(QueueIndex(selector as u16))
    }

    pub(crate) fn setup_mut(&mut self, index: QueueIndex) -> &mut QueueSetup {
        &mut self.setups[usize::from(index.0)]
    }

    /// `None` if the queue does not exist or is not active.
    pub(crate) fn get_mut(&mut self, index: QueueIndex) -> Option<&mut ActiveQueue> {
        self.active.get_mut(usize::from(index.0))?.as_mut()
    }

    /// The active queues, with their indices.
    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &ActiveQueue)> {
        self.active.iter().enumerate().filter_map(|(index, queue)| Some((index, queue.as_ref()?)))
    }

    pub(crate) fn max_size(&self, index: QueueIndex) -> QueueSize {
        self.max_sizes[usize::from(index.0)]
    }

    pub(crate) fn validate_size(
        &self,
        index: QueueIndex,
        size: u32,
        features: Features,
    ) -> Result<QueueSize, Violation> {
        let max_size = self.max_size(index);
        let valid = u16::try_from(size).ok().and_then(QueueSize::new);
        valid.filter(|&size| size <= max_size).ok_or_else(|| {
            let rule = match RingFormat::from_features(features) {
                RingFormat::Split => rules::SPLIT_SIZE,
                RingFormat::Packed => rules::PACKED_SIZE,
            };
            let message = format!("the size is {size}, and the device allows 1 to {max_size}");
            Violation::new(rule, message).with_hint(
                "read the queue's maximum size, and write one up to it before enabling the queue",
            )
        })
    }

    pub(super) fn set_ready(&mut self, index: QueueIndex) {
        self.setup_mut(index).ready = true;
        self.ready_mask |= 1 << index.0;
        self.known_mask |= 1 << index.0;
    }

    /// Checks that the driver may enable a queue now. Queue setup precedes DRIVER_OK (§3.1.1, §3.1.2),
    /// but a queue that the driver has reset (§2.6.1.2) or stopped (§4.2.2.2) may be enabled again.
    pub(super) fn check_enable_order(
        &self,
        index: QueueIndex,
        negotiation: &Negotiation,
    ) -> Result<(), Violation> {
        if !negotiation.is_driver_ok() || self.known_mask >> index.0 & 1 == 1 {
            return Ok(());
        }
        Err(Violation::new(rules::INIT_ORDER, "the queue is first enabled after DRIVER_OK")
            .in_queue(index)
            .with_hint(
                "set DRIVER_OK last: QEMU's own devices tolerate this, but its vhost back ends \
                 never get the queue",
            ))
    }

    /// Marks a queue as ready, and activates it if its [`QueueSetup`] is valid.
    pub(super) fn enable(
        &mut self,
        index: QueueIndex,
        negotiation: &Negotiation,
        log: &mut Log,
    ) -> Result<&mut ActiveQueue, Violation> {
        self.set_ready(index);
        if self.setup_mut(index).pending_reset.take().is_some() {
            let message = "the queue is enabled before its reset is read back as complete";
            let hint = "after writing 1 to the queue's reset register, read it until it is 0";
            log.record(
                Violation::new(rules::QRESET_VERIFY, message).in_queue(index).with_hint(hint),
            );
        }
        negotiation.require_features_ok("the queue is enabled")?;
        let setup = *self.setup_mut(index);
        let size = self.validate_size(index, setup.size, negotiation.accepted)?;
        let [descriptors, driver, device] = setup.areas.map(DeviceAddress::new);
        let areas = QueueAreas { size, descriptors, driver, device };
        #[allow(unsafe_code)]
        // SAFETY: the table owns `memory` and the queue, and changes either only through `&mut self`.
        // Its owner is behind one lock, so one thread at a time uses them.
        let queue = unsafe { ActiveQueue::new(&self.memory, index, &areas, negotiation.accepted) }?;
        Ok(self.active[usize::from(index.0)].insert(queue))
    }

    pub(crate) fn disable(&mut self, index: QueueIndex) {
        self.active[usize::from(index.0)] = None;
        self.setup_mut(index).ready = false;
        self.ready_mask &= !(1 << index.0);
    }

    /// Disables a queue that may be resumed.
    #[cfg(vhost_user)]
    pub(super) fn suspend(&mut self, index: QueueIndex) {
        let queue = self.active[usize::from(index.0)].take();
        self.suspended[usize::from(index.0)] = queue.map(ActiveQueue::into_suspended);
        self.disable(index);
    }

    #[cfg(vhost_user)]
    pub(super) fn take_suspended(&mut self, index: QueueIndex) -> Option<SuspendedQueue> {
        self.suspended[usize::from(index.0)].take()
    }

    /// Resets one queue. Its reset register reads 1 for the next `remaining_reads` reads.
    pub(super) fn reset_queue(&mut self, index: QueueIndex, remaining_reads: u32) {
        self.disable(index);
        self.known_mask |= 1 << index.0;
        let pending_reset = Some(PendingReset { remaining_reads });
        *self.setup_mut(index) = QueueSetup { pending_reset, ..QueueSetup::default() };
    }

    /// Reads the reset register of the queue that `selector` names.
    pub(crate) fn read_reset_register(&mut self, selector: u32) -> u32 {
        let setup = self.setups.get_mut(selector as usize);
        setup.is_some_and(|setup| PendingReset::count_read(&mut setup.pending_reset)).into()
    }

    /// Delivers a kick to each active queue in `mask`.
    pub(crate) fn handle_kicks(&mut self, mask: u64) {
        for index in iter_queue_mask(mask) {
            self.get_mut(index).into_iter().for_each(ActiveQueue::handle_kick);
        }
    }

    /// The violation for a kick to a queue that is not ready.
    pub(super) fn describe_invalid_kick(&self, index: QueueIndex, is_legacy: bool) -> Violation {
        let (problem, hint) = if usize::from(index.0) >= self.setups.len() {
            ("does not exist", "a kick carries the queue's index, counted from 0")
        } else if is_legacy {
            (
                "is not set up",
                "its frame number is 0: QueuePFN takes address / page size, not the address",
            )
        } else {
            (
                "is not set up",
                "select it, write its size and addresses, and then 1 to QueueReady or queue_enable",
            )
        };
        Violation::new(rules::QUEUE_EXISTS, format!("the queue is kicked, but {problem}"))
            .in_queue(index)
            .with_hint(hint)
    }
}
