//! How each monitor handles status writes, queue setup, resets and interrupts.
//!
//! An `intercept_*` hook returns `true` when the standard's handling must be skipped.

use virtq::wire::{DeviceType, QueueIndex, Status, net};

use super::Monitor;
use super::preset::{OrphanedRequests, Preset};
use crate::queue::DeferredWrite;
use crate::rules::handshake::format_status;
use crate::state::Interface;
use crate::state::interrupt::InterruptSet;
use crate::state::negotiation::Negotiation;
use crate::state::queue_table::QueueTable;

/// Firecracker accepts a status only if it adds the next of these bits to those before it.
const HANDSHAKE: [Status; 4] =
    [Status::ACKNOWLEDGE, Status::DRIVER, Status::FEATURES_OK, Status::DRIVER_OK];

/// What a monitor does with a write of the status.
pub(in crate::state) enum StatusAction {
    Apply,
    Ignore,
    /// Stores the status with no checks, and adds NEEDS_RESET.
    SetNeedsReset,
}

impl Preset {
    /// The value of the status register, if that is not the state of the device.
    pub(in crate::state) fn status_override(&self) -> Option<Status> {
        self.state.status_after_ignored_reset
    }

    /// A write of a `status` other than 0.
    pub(in crate::state) fn filter_status(
        &mut self,
        status: Status,
        negotiation: &Negotiation,
        queues: &QueueTable,
    ) -> StatusAction {
        let old = negotiation.status;
        if let Some(visible) = &mut self.state.status_after_ignored_reset {
            *visible |= status & Status::FAILED;
            self.record_note("ignores every status write after a reset that it did not perform");
            return StatusAction::Ignore;
        }
        if !self.monitor.is_firecracker() || status.contains(Status::FAILED) || status == old {
            return StatusAction::Apply;
        }
        let next_bit = HANDSHAKE.into_iter().find(|&bit| !old.contains(bit));
        if next_bit.map(|bit| old | bit) != Some(status) {
            self.record_error(&format!(
                "ignores a status write that goes from {} to {}\n  set ACKNOWLEDGE, DRIVER, \
                 FEATURES_OK and DRIVER_OK in that order, with one write each",
                format_status(old),
                format_status(status),
            ));
            return StatusAction::Ignore;
        }
        let disabled_queue = queues.setups.iter().position(|setup| !setup.ready);
        if let (Some(Status::DRIVER_OK), Some(index)) = (next_bit, disabled_queue)
            && self.device_type != DeviceType::BLOCK
        {
            self.record_error(&format!(
                "sets NEEDS_RESET at DRIVER_OK, because queue {index} is not enabled\n  enable every \
                 queue first, even one that is never used"
            ));
            return StatusAction::SetNeedsReset;
        }
        StatusAction::Apply
    }

    /// A write of status 0. Firecracker 1.16 goes on serving a device that it has activated.
    pub(in crate::state) fn intercept_reset(&mut self, negotiation: &Negotiation) -> bool {
        let (status, is_mmio) = (negotiation.status, negotiation.interface == Interface::Mmio);
        let is_ignored = self.monitor == Monitor::Firecracker1_16
            && (negotiation.is_driver_ok() || is_mmio && status.contains(Status::FAILED));
        if !is_ignored {
            self.reset();
            return false;
        }
        let visible = if is_mmio { status | Status::FAILED } else { Status::empty() };
        self.state.status_after_ignored_reset = Some(visible);
        self.record_note(&format!(
            "cannot reset a device: the status reads {}, and the queues stay enabled\n  the device \
             can still write to its rings and buffers, so they must not be freed",
            format_status(visible)
        ));
        true
    }

    /// The driver enables a queue. One that is intercepted is never served.
    pub(in crate::state) fn intercept_queue_enable(
        &mut self,
        index: QueueIndex,
        negotiation: &Negotiation,
        queues: &mut QueueTable,
    ) -> bool {
        let max_size = u32::from(queues.max_size(index).get());
        let setup = queues.setup_mut(index);
        let error = match self.monitor {
            Monitor::Qemu => return false,
            Monitor::Kvmtool if setup.size == 0 || setup.size == max_size => {
                setup.size = max_size;
                return false;
            }
            // The real device would go on to access memory beyond the driver's ring.
            Monitor::Kvmtool => format!(
                "ignores the size {} of queue {index}, and uses {max_size} entries\n  give the ring \
                 the maximum size; the preset does not serve one of another size",
                setup.size
            ),
            _ if negotiation.is_driver_ok() => format!(
                "never serves queue {index}, which is enabled after DRIVER_OK\n  enable every queue \
                 before DRIVER_OK"
            ),
            _ => return false,
        };
        self.record_error(&error);
        queues.set_ready(index);
        true
    }

    /// The driver writes 0 to `QueueReady` on virtio-mmio.
    pub(crate) fn intercept_queue_disable(
        &mut self,
        index: QueueIndex,
        negotiation: &Negotiation,
    ) -> bool {
        let is_ignored = self.monitor.is_firecracker() && negotiation.is_driver_ok();
        if is_ignored {
            self.record_error(&format!(
                "ignores QueueReady = 0 for queue {index} after DRIVER_OK, and goes on serving it\n  \
                 reset the device to stop a queue"
            ));
        }
        is_ignored
    }

    /// The driver writes a field of PCI's common structure other than the status. Cloud Hypervisor
    /// resets the structure after each write for as long as the status is 0.
    pub(crate) fn intercept_common_write(
        &mut self,
        is_queue_select: bool,
        negotiation: &Negotiation,
    ) -> bool {
        let is_lost = self.monitor == Monitor::CloudHypervisor && negotiation.status.is_empty();
        // Drivers select queues to confirm a reset, when every queue reads alike.
        if is_lost && !is_queue_select {
            self.record_note(
                "discards writes to the common structure while the status is 0, so feature word 1 reads \
                 as word 0\n  set ACKNOWLEDGE before selecting features or mapping vectors",
            );
        }
        is_lost
    }

    /// The driver reads `queue_size` on PCI. kvmtool returns its fixed size, whatever was written, so
    /// from here on the driver knows that size.
    pub(crate) fn handle_queue_size_read(&self, selector: u32, queues: &mut QueueTable) {
        if self.monitor == Monitor::Kvmtool
            && let Some(setup) = queues.setups.get_mut(selector as usize)
        {
            setup.size = 0;
        }
    }

    /// The driver resets a queue.
    pub(in crate::state) fn intercept_queue_reset(
        &mut self,
        index: QueueIndex,
        negotiation: &Negotiation,
    ) -> bool {
        let is_ignored = self.monitor == Monitor::Qemu && !negotiation.interface.is_pci();
        if is_ignored {
            self.record_error(&format!(
                "ignores the reset of queue {index}: it offers RING_RESET on virtio-mmio, but has no \
                 QueueReset register\n  decline RING_RESET when VendorID is \"QEMU\""
            ));
        }
        is_ignored
    }

    /// QEMU has taken a queue's available requests by the time that it is reset. This starts deferring
    /// their writes to guest memory. If it returns a count, poll the device up to that many times, and
    /// then call [`end_orphaning`](Self::end_orphaning).
    pub(in crate::state) fn begin_orphaning(
        &mut self,
        index: QueueIndex,
        queues: &mut QueueTable,
    ) -> Option<usize> {
        let is_affected = self.monitor == Monitor::Qemu
            && matches!(self.device_type, DeviceType::BLOCK | DeviceType::NINE_P);
        let queue = queues.get_mut(index).filter(|_| is_affected)?;
        queue.hold_completions();
        queue.handle_kick();
        let orphans =
            OrphanedRequests { queue: index, writes: Vec::new(), completions: Vec::new() };
        self.state.new_orphans = Some(orphans);
        Some(queue.queue.size().entries())
    }

    pub(in crate::state) fn end_orphaning(&mut self, queues: &mut QueueTable) {
        let Some(mut orphans) = self.state.new_orphans.take() else { return };
        let Some(queue) = queues.get_mut(orphans.queue) else { return };
        orphans.completions = queue.queue.take_held_completions();
        if !orphans.writes.is_empty() {
            self.record_error(&format!(
                "confirms the reset of queue {} while {} requests are in flight, and then writes \
                 to their buffers\n  wait for the requests to complete, or reset the whole device",
                orphans.queue,
                orphans.writes.len()
            ));
            self.state.orphans.push(orphans);
        }
    }

    /// Completes orphaned requests, once the driver has read their queue's reset as complete. If it
    /// has enabled the queue again, their completions go to the new ring, which halts.
    pub(in crate::state) fn complete_orphans(&mut self, queues: &mut QueueTable) {
        if self.state.new_orphans.is_some() {
            return;
        }
        let is_confirmed = |orphans: &mut OrphanedRequests| {
            queues.setups[usize::from(orphans.queue.0)].pending_reset.is_none()
        };
        for orphans in self.state.orphans.extract_if(.., is_confirmed) {
            orphans.writes.into_iter().for_each(DeferredWrite::apply);
            if let Some(queue) = &mut queues.active[usize::from(orphans.queue.0)]
                && !queue.is_halted
            {
                queue.disable_checker();
                queue.queue.publish_stale_completions(orphans.completions);
                // The driver may take a stale id for a new request's, and reclaim its buffers.
                queue.is_halted = true;
            }
        }
    }

    /// Maps the interrupts that the device raised to those that the monitor sends.
    pub(in crate::state) fn filter_interrupts(
        &mut self,
        mut raised: InterruptSet,
        negotiation: &Negotiation,
        queues: &QueueTable,
        uses_msix: bool,
    ) -> InterruptSet {
        if raised.is_empty() || self.monitor.has_interrupt_pin() {
            return raised;
        }
        if negotiation.interface.is_pci() && !uses_msix {
            self.record_note(
                "interrupts by MSI-X only, and MSI-X is disabled, so an interrupt is lost\n  a driver \
                 that sleeps must enable MSI-X and map a vector for each queue",
            );
            return InterruptSet::default();
        }
        // The control queue is the last that is enabled, and takes its number from their count.
        if (self.monitor, self.device_type) == (Monitor::CloudHypervisor, DeviceType::NETWORK)
            && negotiation.accepted.contains(net::CTRL_VQ)
            && let Some(control_queue) = queues.ready_mask.checked_ilog2()
            && let signalled_queue = queues.ready_mask.count_ones() - 1
            && signalled_queue != control_queue
            && raised.queues & 1 << control_queue != 0
        {
            raised.queues = raised.queues & !(1 << control_queue) | 1 << signalled_queue;
            self.record_note(&format!(
                "signals control queue {control_queue} on the vector of queue {signalled_queue}, since \
                 it counts only enabled queues\n  enable every pair, or poll the control queue"
            ));
        }
        raised
    }
}
