//! The front end's changes to the features, the memory table and the rings.

use std::io::{self, Error};

use virtq::wire::Features;

use super::memory::MemoryTable;
use super::session::{PROTOCOL_FEATURES, Session};
use super::vring::{Kick, Vring};
use crate::queue::Base;

impl Session {
    pub(super) fn set_features(&mut self, requested: Features) -> io::Result<()> {
        // QEMU passes on bits that it offered by itself. Only these would change what a ring means.
        let refused = (requested - self.state.negotiation.offered)
            & (Features::RING_PACKED | Features::ACCESS_PLATFORM);
        if !refused.is_empty() {
            return Err(Error::other(format!("features {:#x} are not offered", refused.bits())));
        }
        let mut features = requested & self.state.negotiation.offered;
        // QEMU does not pass this one on, so it is assumed for a legacy driver.
        features.set(Features::ANY_LAYOUT, !features.contains(Features::VERSION_1));
        if self.features.replace(features) != Some(features) {
            self.reset();
        }
        self.startup.awaits_ring = true;
        self.events.restart_idle_timer();
        if !requested.contains(PROTOCOL_FEATURES) {
            self.rings.iter_mut().for_each(|ring| ring.enabled = true);
        }
        self.open_rings()
    }

    /// Changes a ring's set-up, and serves it if nothing is missing.
    pub(super) fn update_ring(
        &mut self,
        index: u32,
        change: impl FnOnce(&mut Vring),
    ) -> io::Result<()> {
        let queue = self.resolve_queue(index)?;
        self.close_ring(queue);
        change(self.ring(queue));
        self.open_rings()
    }

    pub(super) fn set_base(&mut self, index: u32, bits: u32) -> io::Result<()> {
        self.update_ring(index, |ring| ring.base = Some(bits))
    }

    pub(super) fn set_enabled(&mut self, index: u32, enabled: bool) -> io::Result<()> {
        let queue = self.resolve_queue(index)?;
        let was_active = self.ring(queue).is_active;
        self.update_ring(index, |ring| ring.enabled = enabled)?;
        if was_active && self.is_discarding(queue) {
            // User-mode Linux frees the ring after the reply, so only a later kick may lead to it.
            if let Some(Kick::Notifier(kick)) = &self.ring(queue).kick {
                kick.clear()?;
            }
            self.discard_requests(queue)?;
        }
        self.ring(queue).needs_discard = false;
        Ok(())
    }

    /// Stops a ring, and returns its base.
    pub(super) fn stop_ring(&mut self, index: u32) -> io::Result<Base> {
        self.update_ring(index, |ring| ring.kick = None)?;
        Ok(self.get_base(self.resolve_queue(index)?))
    }

    /// Leaves each ring with nothing in flight and its position in guest memory, for the next back end.
    pub(super) fn suspend(&mut self) {
        self.queues().for_each(|queue| self.close_ring(queue));
        self.send_notifications();
    }

    /// Moves the running rings to other memory.
    pub(super) fn set_table(&mut self, table: MemoryTable) -> io::Result<()> {
        let memory = table.to_guest_memory()?;
        self.queues().for_each(|queue| self.close_ring(queue));
        (self.table, self.state.queues.memory) = (table, memory);
        self.open_rings()
    }
}
