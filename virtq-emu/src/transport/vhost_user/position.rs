//! A ring's position and contents, read from guest memory.

use std::mem;

use virtq::wire::packed::{Descriptor, EventSuppress};
use virtq::wire::{DeviceAddress, Features, QueueIndex, RingFormat};
use zerocopy::FromBytes;

use super::checkpoint::Checkpoint;
use super::recovery::{Recovery, is_zeroed, recover_position};
use super::session::Session;
use super::vring::Vring;
use crate::queue::Base;

/// The maximum number of times that a ring is copied because the driver changed it during a copy.
const MAX_RING_COPIES: usize = 64;

impl Session {
    pub(super) fn get_base(&self, queue: QueueIndex) -> Base {
        let (ring, format) = (&self.rings[usize::from(queue.0)], self.format());
        // User-mode Linux gives a new packed ring base 0, which is a lap after its start.
        let is_before_first_lap = || {
            let last = self
                .read_area(queue, 0)
                .and_then(|table| Descriptor::read_from_suffix(&table).ok().map(|(_, last)| last));
            last.is_some_and(|descriptor| is_zeroed(&descriptor))
        };
        match ring.base {
            Some(0) if format == RingFormat::Packed && is_before_first_lap() => Base::start(format),
            Some(bits) => Base::from_bits(bits, format),
            None => ring.last_base.unwrap_or(Base::start(format)),
        }
    }

    /// Copies a ring's descriptor (0), driver (1) or device (2) area, if it is in guest memory.
    fn read_area(&self, queue: QueueIndex, area_index: usize) -> Option<Vec<u8>> {
        let ring = &self.rings[usize::from(queue.0)];
        let address = DeviceAddress::new(self.table.translate(ring.areas?[area_index])?);
        let size = self.validate_size(queue, ring.size).ok()?;
        let mut bytes = vec![0; self.format().area_lens(size)[area_index]];
        self.state.queues.memory.read(address, &mut bytes).ok().map(|()| bytes)
    }

    pub(super) fn take_checkpoint(&self, queue: QueueIndex) -> Checkpoint {
        let Vring { size, areas, .. } = self.rings[usize::from(queue.0)];
        let contents = self.read_area(queue, 0).zip(self.read_area(queue, 1)).map(Into::into);
        Checkpoint { size, areas, contents }
    }

    /// Where an earlier back end left a ring that is opened for the first time.
    pub(super) fn recover_ring(&self, queue: QueueIndex, base: Base) -> Option<Recovery> {
        let size = self.validate_size(queue, self.rings[usize::from(queue.0)].size).ok()?;
        // The driver may be adding requests, so a copy counts once the next one agrees with it.
        let mut table = self.read_area(queue, 0)?;
        for _ in 0..MAX_RING_COPIES {
            if mem::replace(&mut table, self.read_area(queue, 0)?) == table {
                break;
            }
        }
        let descriptors = table.chunks(size_of::<Descriptor>()).map(Descriptor::read_from_bytes);
        let descriptors: Vec<_> = descriptors.flatten().collect();
        let event = EventSuppress::read_from_bytes(&self.read_area(queue, 2)?).ok()?;
        let is_in_order = self.state.negotiation.accepted.contains(Features::IN_ORDER);
        Some(recover_position(&descriptors, size, event, base.positions().0, is_in_order))
    }
}
