//! Resetting the device, and ending a connection.

use std::io::Error;
use std::mem;

use vhost::vhost_user::VhostUserProtocolFeatures;
use virtq::wire::Status;

use super::event::Event;
use super::memory::MemoryTable;
use super::session::Session;
use super::vring::Vring;
use crate::memory::GuestMemory;
use crate::rules::Log;

impl Session {
    /// Stops every ring, and resets the device. The call and error descriptors stay, since QEMU sends
    /// an error descriptor only when it connects.
    pub(super) fn reset_device(&mut self) {
        self.report_missing_rings();
        (self.features, self.startup.awaits_ring) = (None, false);
        self.reset();
        for ring in &mut self.rings {
            let (call, error) = (ring.call.take(), ring.error.take());
            *ring = Vring { call, error, is_initialized: true, ..Vring::default() };
        }
    }

    /// Disconnects a front end that violated the protocol, which also explains a missing ring.
    pub(super) fn refuse(&mut self, reason: &Error) {
        self.startup.settle();
        self.events.push(Event::Refused(reason.to_string()));
    }

    pub(super) fn report_missing_rings(&mut self) {
        let event = self.startup.check_rings(&self.table, &self.rings);
        event.into_iter().for_each(|event| self.events.push(event));
    }

    /// Drops the front end's state. It does not touch the guest's memory, which may have a new use.
    pub(super) fn disconnect(&mut self) {
        self.report_missing_rings();
        let event = mem::take(&mut self.startup).check_connection(&self.rings);
        event.into_iter().for_each(|event| self.events.push(event));
        self.reset_device();
        self.rings.fill_with(Vring::default);
        self.backend_channel = None;
        (self.table, self.state.queues.memory) = (MemoryTable::default(), GuestMemory::none());
        self.protocol = VhostUserProtocolFeatures::empty();
        self.events
            .push(Event::Disconnected { requests: mem::take(&mut self.state.request_count) });
    }

    pub(super) fn reset(&mut self) {
        self.send_notifications();
        let state = &mut self.state;
        state.reset(u64::MAX);
        state.injector.injected_faults.clear();
        state.injector.has_injected = self.startup.has_sent_garbage_config;
        state.log = Log::default();
        state.tracer.iter_mut().for_each(|tracer| tracer.traced = Log::default());
        self.events.reset();
        if let Some(features) = self.features {
            state.negotiation.accepted = features;
            state.negotiation.status =
                Status::ACKNOWLEDGE | Status::DRIVER | Status::FEATURES_OK | Status::DRIVER_OK;
        }
        self.is_config_change_pending = false;
        for ring in &mut self.rings {
            (ring.last_base, ring.checkpoint, ring.is_call_pending) = (None, None, false);
        }
    }
}
