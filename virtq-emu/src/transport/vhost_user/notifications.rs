//! Interrupts, errors and configuration changes, as signals and messages to the front end.

use std::mem;

use rustix::net::{SendFlags, send};
use vhost::vhost_user::VhostUserProtocolFeatures;
use vhost::vhost_user::message::BackendReq;
use zerocopy::IntoBytes;

use super::notifier::Notifier;
use super::session::{Session, VERSION};

impl Session {
    /// Signals the pending interrupts and errors, and queues an event for each new violation.
    pub(super) fn send_notifications(&mut self) {
        let interrupts = mem::take(&mut self.state.pending_interrupts);
        for (index, ring) in self.rings.iter_mut().enumerate() {
            ring.is_call_pending |= interrupts.queues >> index & 1 == 1;
            if let Some(call) = ring.call.as_ref().filter(|_| ring.is_call_pending) {
                ring.is_call_pending = false;
                call.signal();
            }
        }
        let has_stopped = interrupts.config && self.is_broken();
        if has_stopped {
            self.rings.iter().filter_map(|ring| ring.error.as_ref()).for_each(Notifier::signal);
        }
        self.is_config_change_pending |= interrupts.config && !has_stopped;
        // A device whose rings are all stopped must send nothing.
        if self.is_config_change_pending && self.rings.iter().any(|ring| ring.is_active) {
            self.is_config_change_pending = false;
            self.send_config_change();
        }
        self.state.trace_violations();
        self.events.collect_if_changed(&self.state, has_stopped);
    }

    fn send_config_change(&self) {
        if let Some(channel) = &self.backend_channel
            && self.protocol.contains(VhostUserProtocolFeatures::CONFIG)
        {
            let header: [u32; 3] = [BackendReq::CONFIG_CHANGE_MSG.into(), VERSION, 0];
            // A full socket holds this message already, and a closed one has no reader.
            let _ = send(channel, header.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}
