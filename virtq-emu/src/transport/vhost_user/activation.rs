//! Opening a ring for the device once its set-up is complete, and closing it.

use std::io::{self, Error};
use std::mem;

use virtq::wire::{DeviceAddress, QueueAreas, QueueIndex, RingFormat};

use super::event::Event;
use super::recovery::Recovery;
use super::session::Session;
use super::startup::{check_ring_features, report_unshared_area};
use super::vring::Vring;
use crate::queue::Base;
use crate::state::DeviceState;

impl Session {
    /// Serves each ring that lacks nothing, after resetting the device if the guest has.
    pub(super) fn open_rings(&mut self) -> io::Result<()> {
        if self.queues().filter(|&queue| self.update_activity(queue)).count() != 0 {
            // A ring that was started before the reset showed keeps its position.
            for queue in self.queues() {
                if self.ring(queue).is_active {
                    self.close_ring(queue);
                    self.ring(queue).base = Some(self.get_base(queue).bits());
                }
            }
            self.reset();
        }
        if self.rings.iter().any(|ring| ring.areas.is_some() && ring.kick.is_some()) {
            self.startup.settle();
        }
        self.queues().try_for_each(|queue| {
            if self.ring(queue).is_active { self.open_ring(queue) } else { Ok(()) }
        })
    }

    /// Records whether a ring is active. Returns whether it has become so after a reset of the guest's.
    fn update_activity(&mut self, queue: QueueIndex) -> bool {
        let ring = self.ring(queue);
        let is_active = ring.areas.is_some() && ring.kick.is_some() && ring.enabled;
        if mem::replace(&mut ring.is_active, is_active) == is_active {
            return false;
        }
        let (current, base) = (self.take_checkpoint(queue), self.get_base(queue));
        let (is_at_start, is_broken) = (base == Base::start(self.format()), self.is_broken());
        let active_count = self.rings.iter().filter(|ring| ring.is_active).count();
        let ring = self.ring(queue);
        if !is_active {
            (ring.checkpoint, ring.was_suspended) = (Some(current), false);
            self.rings.iter_mut().for_each(|ring| ring.was_suspended |= active_count == 0);
            return false;
        }
        match ring.checkpoint.take() {
            Some(earlier) => {
                let has_moved = ring.last_base.is_some_and(|last_base| last_base != base);
                ring.was_suspended
                    && (has_moved || current.replaces(&earlier, is_at_start, is_broken))
            }
            None => is_broken && active_count == 1,
        }
    }

    fn open_ring(&mut self, queue: QueueIndex) -> io::Result<()> {
        let index = usize::from(queue.0);
        let Vring { size, areas: Some(areas), last_base, .. } = self.rings[index] else {
            return Ok(());
        };
        if self.features.is_none() || self.is_broken() || self.state.queues.active[index].is_some()
        {
            return Ok(());
        }
        let (mut base, format) = (self.get_base(queue), self.format());
        let addresses = areas.map(|area| self.table.translate(area));
        let [Some(descriptors), Some(driver), Some(device)] = addresses else {
            // A ring that was running waits: its region is removed before a changed one is added.
            if last_base != Some(base) {
                let area_index = addresses.iter().take_while(|address| address.is_some()).count();
                self.state.fail(report_unshared_area(area_index).in_queue(queue));
            }
            return Ok(());
        };
        let is_first_open = !mem::replace(&mut self.rings[index].is_initialized, true);
        let mut is_inherited = is_first_open && base != Base::start(format);
        if is_first_open && format == RingFormat::Packed {
            match self.recover_ring(queue, base) {
                None | Some(Recovery::Unused) => {}
                Some(Recovery::At(position)) => {
                    (base, is_inherited) = (Base::packed(position, position), true);
                }
                Some(Recovery::Ambiguous) => {
                    self.events.push(Event::PositionLost { queue });
                    self.state.set_needs_reset();
                    return Ok(());
                }
            }
        }
        let is_new = base == Base::start(format) && last_base != Some(base) && !is_inherited;
        if let Ok(size) = self.validate_size(queue, size) {
            if !base.fits(format, size) {
                let bits = base.bits();
                return Err(Error::other(format!("a ring of {size} cannot be at base {bits:#x}")));
            } else if is_new {
                let [descriptors, driver, device] =
                    [descriptors, driver, device].map(DeviceAddress::new);
                self.report_start(queue, &QueueAreas { size, descriptors, driver, device });
            } else if is_inherited {
                // The earlier back end may have died between a completion and its interrupt.
                self.rings[index].is_call_pending = true;
                self.events.push(Event::Resumed { queue });
            }
        }
        let setup = &mut self.state.queues.setups[index];
        (setup.size, setup.areas) = (size, [descriptors, driver, device]);
        if is_new {
            self.state.enable_queue(queue);
        } else {
            self.state.resume_queue(queue, base);
        }
        if let Some(active) = &mut self.state.queues.active[index] {
            if format == RingFormat::Packed {
                active.defer_completions();
            }
            active
                .stall_detector
                .expect_initial_kick(&active.reader, active.queue.next_available());
        }
        Ok(())
    }

    fn report_start(&mut self, queue: QueueIndex, areas: &QueueAreas) {
        let DeviceState { device, negotiation, log, .. } = &mut self.state;
        let (device_type, size, features) =
            (device.device_type(), areas.size, negotiation.accepted);
        self.events.push(Event::Started { queue, size, features, device_type });
        let violations = check_ring_features(device_type, negotiation.offered, features, areas);
        violations.into_iter().for_each(|violation| log.record(violation));
    }

    /// Completes a disabled ring's requests without showing them to the device model. The ring is open
    /// only meanwhile.
    pub(super) fn discard_requests(&mut self, queue: QueueIndex) -> io::Result<()> {
        self.open_ring(queue)?;
        self.ring(queue).needs_discard = self.state.discard_requests(queue);
        self.close_ring(queue);
        Ok(())
    }

    pub(super) fn close_ring(&mut self, queue: QueueIndex) {
        if let Some(base) = self.state.suspend_queue(queue) {
            let ring = self.ring(queue);
            (ring.base, ring.last_base) = (None, Some(base));
        }
    }
}
