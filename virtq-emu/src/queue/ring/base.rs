//! A queue's cursors in the form of vhost-user's `GET_VRING_BASE` and `SET_VRING_BASE`.

use virtq::mem::{MemoryAccess, Side};
use virtq::wire::packed::Position;
use virtq::wire::{QueueSize, RingFormat};

use super::packed::count_in_flight;
use super::queue::{Queue, Ring};

/// A device's position in a ring, in vhost-user's encoding.
///
/// The low half is the next chain to serve: an index if split, and a slot with its wrap counter in
/// the top bit if packed. The high half is a packed ring's next used slot, in the same form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Base(u32);

impl Base {
    /// The base of a new ring.
    pub(crate) fn start(format: RingFormat) -> Self {
        match format {
            RingFormat::Split => Self(0),
            RingFormat::Packed => Self::packed(Position::START, Position::START),
        }
    }

    /// Some front ends send only the low half of a packed ring's base. Nothing is in flight then.
    pub(crate) fn from_bits(bits: u32, format: RingFormat) -> Self {
        match format {
            RingFormat::Split => Self(bits & 0xffff),
            RingFormat::Packed if bits >> 16 == 0 => Self(bits << 16 | bits),
            RingFormat::Packed => Self(bits),
        }
    }

    pub(crate) fn bits(self) -> u32 {
        self.0
    }

    /// Whether this base is valid for a ring of `size` entries.
    pub(crate) fn fits(self, format: RingFormat, size: QueueSize) -> bool {
        let (available, used) = self.positions();
        format == RingFormat::Split || count_in_flight(available, used, size).is_some()
    }

    pub(crate) fn packed(available: Position, used: Position) -> Self {
        Self(u32::from(used.bits()) << 16 | u32::from(available.bits()))
    }

    /// A packed ring's next available and next used positions.
    pub(crate) fn positions(self) -> (Position, Position) {
        (Position::from_bits(self.0 as u16), Position::from_bits((self.0 >> 16) as u16))
    }
}

impl<D: MemoryAccess> Queue<D> {
    pub(crate) fn base(&self) -> Base {
        match &self.ring {
            Ring::Split(split) => Base((split.next_available as u16).into()),
            Ring::Packed(packed) => Base::packed(packed.next_available, packed.next_used),
        }
    }

    /// Moves a queue that has served nothing to `base`, which [fits](Base::fits) it.
    pub(crate) fn resume(&mut self, base: Base) {
        let size = self.size();
        match &mut self.ring {
            Ring::Split(split) => {
                let available = base.0 as u16;
                let in_flight_count = available.wrapping_sub(split.ring.index(Side::Device));
                // The driver can write the used index too, so its value may be invalid.
                split.set_cursors(
                    available,
                    if in_flight_count <= size.get() { in_flight_count } else { 0 },
                );
            }
            Ring::Packed(packed) => {
                assert!(base.fits(RingFormat::Packed, size));
                let (available, used) = base.positions();
                packed.set_cursors(available, used);
            }
        }
    }
}
