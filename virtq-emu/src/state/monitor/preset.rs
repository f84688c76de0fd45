//! One device's state under a monitor, and what it reports.

use virtq::field;
use virtq::wire::{ByteOrder, DeviceType, Features, Le32, QueueIndex, QueueSize, Status, blk};
use zerocopy::{FromBytes, IntoBytes};

use super::Monitor;
use super::profile::Profile;
use crate::devices::Device;
use crate::queue::{DeferredWrite, HeldCompletion};
use crate::state::Interface;

/// The maximum number of messages of each kind that are kept, so that a driver cannot fill memory.
const MAX_MESSAGES: usize = 8;

#[derive(Debug)]
pub(crate) struct Preset {
    pub(super) monitor: Monitor,
    pub(super) device_type: DeviceType,
    profile: Profile,
    queue_count: u16,
    /// What the driver did that fails on the monitor. They persist across a reset.
    errors: Vec<String>,
    /// What the monitor did that matters only to some drivers, such as one that sleeps.
    notes: Vec<String>,
    has_noted_used_len: bool,
    pub(super) state: ResettableState,
}

/// What a reset of the device clears.
#[derive(Debug, Default)]
pub(super) struct ResettableState {
    has_new_message: bool,
    /// An error that is withdrawn if the driver goes on to post enough receive buffers.
    pub(super) receive_error: Option<String>,
    pub(super) has_reached_receive_threshold: bool,
    /// What the status register reads after a reset that the monitor did not perform.
    pub(super) status_after_ignored_reset: Option<Status>,
    /// Requests that were in flight when their queue was reset.
    pub(super) orphans: Vec<OrphanedRequests>,
    /// The requests that are being taken from a queue during its reset.
    pub(super) new_orphans: Option<OrphanedRequests>,
}

#[derive(Debug)]
pub(super) struct OrphanedRequests {
    pub(super) queue: QueueIndex,
    pub(super) writes: Vec<DeferredWrite>,
    pub(super) completions: Vec<HeldCompletion>,
}

impl Preset {
    /// `None` if the monitor lacks the type of device. It panics for a disk whose block size the monitor
    /// cannot report.
    pub(in crate::state) fn new(monitor: Monitor, device: &dyn Device) -> Option<Self> {
        let device_type = device.device_type();
        let profile = Profile::find(monitor, device_type)?;
        if device_type == DeviceType::BLOCK
            && device.features().contains(blk::BLK_SIZE)
            && !profile.select_features(device.features()).contains(blk::BLK_SIZE)
        {
            let config = device.config(ByteOrder::from_features(Features::VERSION_1));
            let field = config.get(field!(blk::Config, blk_size).offset()..).unwrap_or_default();
            let block_size = Le32::read_from_prefix(field).map_or(512, |(size, _)| size.get());
            assert!(block_size == 512, "{monitor} has only 512-byte blocks, not {block_size}");
        }
        Some(Self {
            monitor,
            device_type,
            profile,
            queue_count: device.queue_count().min(profile.max_queue_count.unwrap_or(u16::MAX)),
            errors: Vec::new(),
            notes: Vec::new(),
            has_noted_used_len: false,
            state: ResettableState::default(),
        })
    }

    pub(in crate::state) fn queue_count(&self) -> u16 {
        self.queue_count
    }

    pub(in crate::state) fn msix_vectors(&self) -> Option<u16> {
        self.profile.msix_vectors
    }

    pub(in crate::state) fn queue_size(&self, queue: QueueIndex) -> QueueSize {
        let control_queue = QueueIndex(self.queue_count & !1);
        self.profile.queue_size(self.monitor, self.device_type, queue, control_queue)
    }

    /// What the monitor offers on `interface` for a device model that offers `device`.
    pub(in crate::state) fn select_features(
        &self,
        device: Features,
        interface: Interface,
    ) -> Features {
        let features = self.profile.select_features(device);
        match self.monitor {
            _ if !interface.is_legacy() => features | Features::VERSION_1,
            Monitor::Qemu => features | Features::ANY_LAYOUT,
            _ => features,
        }
    }

    /// Lowers a disk's `seg_max` to the monitor's, which leaves two entries of the queue for the header
    /// and the status. A disk model without `SEG_MAX` has 0 there.
    pub(in crate::state) fn patch_config(&self, config: &mut [u8], order: ByteOrder) {
        let offset = field!(blk::Config, seg_max).offset();
        if self.device_type == DeviceType::BLOCK
            && !self.monitor.is_firecracker()
            && let Some(field) = config.get_mut(offset..offset + size_of::<Le32>())
            && let Ok(seg_max) = Le32::read_from_bytes(field)
            && let limit = u32::from(self.queue_size(QueueIndex(0)).get()) - 2
            && !(1..=limit).contains(&order.convert(seg_max).get())
        {
            field.copy_from_slice(order.convert(Le32::new(limit)).as_bytes());
        }
    }

    /// `message` continues a sentence that starts with the monitor's name.
    pub(super) fn record_error(&mut self, message: &str) {
        self.state.has_new_message = true;
        push_unique(&mut self.errors, format!("{} {message}", self.monitor));
    }

    /// `message` continues a sentence that starts with the monitor's name.
    pub(super) fn record_note(&mut self, message: &str) {
        self.state.has_new_message = true;
        push_unique(&mut self.notes, format!("{} {message}", self.monitor));
    }

    /// Notes the first used length that exceeds its chain's writable bytes. It is no sign of a hang,
    /// since it happens to a working driver too.
    pub(super) fn check_used_len(&mut self, queue: QueueIndex, used_len: u64, writable: u64) {
        if used_len > writable && !std::mem::replace(&mut self.has_noted_used_len, true) {
            self.notes.push(format!(
                "{} reports used length {used_len} on queue {queue}, for a chain with {writable} \
                 writable bytes\n  it counts the bytes transferred in either direction, so ignore the \
                 used length of a block write or a transmit buffer",
                self.monitor
            ));
        }
    }

    pub(crate) fn errors(&self) -> impl Iterator<Item = &String> {
        self.errors.iter().chain(&self.state.receive_error)
    }

    /// The errors, and then the notes.
    pub(in crate::state) fn messages(&self) -> impl Iterator<Item = &String> {
        self.errors().chain(&self.notes)
    }

    /// Whether anything has happened since the last reset that could explain a hang.
    pub(in crate::state) fn has_new_messages(&self) -> bool {
        self.state.has_new_message || self.state.receive_error.is_some()
    }

    /// Completes the I/O that a queue reset left running, as QEMU's device reset does, and clears the
    /// state.
    pub(super) fn reset(&mut self) {
        let state = std::mem::take(&mut self.state);
        state.orphans.into_iter().flat_map(|orphans| orphans.writes).for_each(DeferredWrite::apply);
        state.receive_error.into_iter().for_each(|error| push_unique(&mut self.errors, error));
    }

    /// Forgets the I/O that a queue reset left running, since its driver is gone.
    pub(in crate::state) fn discard_orphans(&mut self) {
        self.state.orphans.clear();
    }
}

fn push_unique(messages: &mut Vec<String>, message: String) {
    if messages.len() < MAX_MESSAGES && !messages.contains(&message) {
        messages.push(message);
    }
}
