//! Positions in a ring of either format.

use virtq::wire::packed::Position;

use super::queue::{Queue, Ring};

/// A position in a ring: a split ring's index, or a packed ring's
/// [`Position::bits`]. A kick's notification data has the same form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cursor(pub(crate) u16);

impl Cursor {
    pub(crate) fn position(self) -> Position {
        Position::from_bits(self.0)
    }
}

impl Queue {
    /// The position of the next chain to serve.
    pub(crate) fn next_available(&self) -> Cursor {
        match &self.ring {
            Ring::Split(split) => Cursor(split.next_available as u16),
            Ring::Packed(packed) => Cursor(packed.next_available.bits()),
        }
    }

    /// The position of the next used entry.
    pub(crate) fn next_used(&self) -> Cursor {
        match &self.ring {
            Ring::Split(split) => Cursor(split.next_used as u16),
            Ring::Packed(packed) => Cursor(packed.next_used.bits()),
        }
    }
}
