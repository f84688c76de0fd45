//! The packed ring (§2.8).

use super::{DescriptorFlags, Le16, Le32, Le64, QueueSize};

crate::wire_struct! {
    /// An entry of the ring, or of an indirect table.
    #[doc(alias = "pvirtq_desc")]
    #[repr(C, align(16))]
    pub struct Descriptor: size 16, align 16 {
        /// The buffer's device address.
        0 => addr: Le64,
        /// Its length; once used, the number of bytes that the device wrote.
        8 => len: Le32,
        /// The buffer id, which the driver chooses.
        12 => id: Le16,
        /// [`DescriptorFlags`].
        14 => flags: Le16 {
            NEXT = DescriptorFlags::NEXT.bits(),
            WRITE = DescriptorFlags::WRITE.bits(),
            INDIRECT = DescriptorFlags::INDIRECT.bits(),
            AVAIL = DescriptorFlags::AVAIL.bits(),
            USED = DescriptorFlags::USED.bits(),
        },
    }

    /// The event suppression structure (§2.8.10).
    #[doc(alias = "pvirtq_event_suppress")]
    #[repr(C, align(4))]
    pub struct EventSuppress: size 4, align 4 {
        /// With [`Self::DESC`], the [`Position::bits`] of the descriptor to notify for.
        0 => off_wrap: Le16 { OFFSET = !WRAP, WRAP = WRAP },
        /// [`Self::ENABLE`], [`Self::DISABLE`] or [`Self::DESC`].
        2 => flags: Le16 { DISABLE = EventSuppress::DISABLE, DESC = EventSuppress::DESC },
    }
}

impl EventSuppress {
    /// Notify for every descriptor.
    pub const ENABLE: u16 = 0;
    /// Do not notify.
    pub const DISABLE: u16 = 1;
    /// Notify for the descriptor at `off_wrap`. It requires `EVENT_IDX`.
    pub const DESC: u16 = 2;

    /// Disables notifications.
    pub const DISABLED: Self = Self { off_wrap: Le16::new(0), flags: Le16::new(Self::DISABLE) };

    /// Enables a notification at `position`, or every notification if `event_index` is false.
    #[inline(always)]
    pub const fn enabled(position: Position, event_index: bool) -> Self {
        Self {
            off_wrap: Le16::new(position.bits()),
            flags: Le16::new(if event_index { Self::DESC } else { Self::ENABLE }),
        }
    }

    /// Whether the `added` entries before `next` require a notification. An invalid structure does,
    /// since a spurious notification is harmless.
    #[inline(always)]
    pub const fn need_event(self, next: Position, added: usize, size: QueueSize) -> bool {
        let event = Position::from_bits(self.off_wrap.get());
        match self.flags.get() & 3 {
            Self::DISABLE => false,
            Self::DESC if event.offset < size.entries() => {
                let distance = next.distance_from(event, size);
                added >= if distance == 0 { 2 * size.entries() } else { distance }
            }
            _ => true,
        }
    }
}

/// A position in a packed ring: an offset and a wrap counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    offset: usize,
    /// The wrap counter, in both `AVAIL` and `USED`: the form in which every access needs it.
    wrap_counter: u16,
}

/// The wrap counter, in [`Position::bits`].
const WRAP: u16 = 1 << 15;

const AVAIL_USED: u16 = DescriptorFlags::AVAIL.bits() | DescriptorFlags::USED.bits();

impl Position {
    /// The initial position of both sides: offset 0, wrap counter 1.
    pub const START: Self = Self::from_bits(WRAP);

    /// Reads the offset from bits 0 to 14, and the wrap counter from bit 15.
    #[inline(always)]
    pub const fn from_bits(bits: u16) -> Self {
        Self {
            offset: (bits & !WRAP) as usize,
            wrap_counter: if bits & WRAP == 0 { 0 } else { AVAIL_USED },
        }
    }

    /// The inverse of [`Position::from_bits`].
    #[inline(always)]
    pub const fn bits(self) -> u16 {
        self.offset as u16 | self.wrap_counter & WRAP
    }

    /// The entry's index in the ring.
    #[inline(always)]
    pub const fn offset(self) -> usize {
        self.offset
    }

    /// The position after `entries` more, which is at most `size`.
    #[inline(always)]
    pub const fn advanced(mut self, entries: usize, size: QueueSize) -> Self {
        self.offset += entries;
        if self.offset >= size.entries() {
            core::hint::cold_path();
            self.offset -= size.entries();
            self.wrap_counter ^= AVAIL_USED;
        }
        self
    }

    /// The next position.
    #[inline(always)]
    pub const fn next(mut self, size: QueueSize) -> Self {
        self.offset += 1;
        if self.offset >= size.entries() {
            core::hint::cold_path();
            self.offset = 0;
            self.wrap_counter ^= AVAIL_USED;
        }
        self
    }

    /// The previous position.
    #[inline(always)]
    pub const fn previous(mut self, size: QueueSize) -> Self {
        if self.offset == 0 {
            self.offset = size.entries();
            self.wrap_counter ^= AVAIL_USED;
        }
        self.offset -= 1;
        self
    }

    /// The number of entries from `earlier` to this position: less than twice `size`.
    #[inline(always)]
    pub const fn distance_from(self, earlier: Self, size: QueueSize) -> usize {
        let wraps = if self.wrap_counter != earlier.wrap_counter {
            1
        } else if self.offset < earlier.offset {
            2
        } else {
            0
        };
        wraps * size.entries() + self.offset - earlier.offset
    }

    /// The flags that mark this entry as available.
    #[inline(always)]
    pub const fn avail_flags(self) -> DescriptorFlags {
        DescriptorFlags::from_bits_retain(self.wrap_counter ^ DescriptorFlags::USED.bits())
    }

    /// The flags that mark this entry as used.
    #[inline(always)]
    pub const fn used_flags(self) -> DescriptorFlags {
        DescriptorFlags::from_bits_retain(self.wrap_counter)
    }

    /// The flags of this entry if it was last used before the wrap counter flipped.
    #[inline(always)]
    pub const fn stale_flags(self) -> DescriptorFlags {
        DescriptorFlags::from_bits_retain(self.wrap_counter ^ AVAIL_USED)
    }

    /// Whether `flags` mark this entry as available.
    #[inline(always)]
    pub const fn is_available(self, flags: DescriptorFlags) -> bool {
        flags.bits() & AVAIL_USED == self.avail_flags().bits()
    }

    /// Whether `flags` mark this entry as used.
    #[inline(always)]
    pub const fn is_used(self, flags: DescriptorFlags) -> bool {
        flags.bits() & AVAIL_USED == self.wrap_counter
    }
}
