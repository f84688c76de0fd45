//! The split ring (§2.7).

use super::{DescriptorFlags, Le16, Le32, Le64};

crate::wire_struct! {
    /// An entry of the descriptor table, or of an indirect table.
    #[doc(alias = "virtq_desc")]
    #[repr(C, align(16))]
    pub struct Descriptor: size 16, align 16 {
        /// The buffer's device address.
        0 => addr: Le64,
        /// Its length in bytes.
        8 => len: Le32,
        /// [`DescriptorFlags`].
        12 => flags: Le16 {
            NEXT = DescriptorFlags::NEXT.bits(),
            WRITE = DescriptorFlags::WRITE.bits(),
            INDIRECT = DescriptorFlags::INDIRECT.bits(),
        },
        /// The chain's next entry, if `NEXT` is set.
        14 => next: Le16,
    }

    /// The start of the available ring and of the used ring. The entries follow, and then the
    /// event index.
    #[doc(alias = "virtq_avail", alias = "virtq_used")]
    #[repr(C, align(2))]
    pub struct RingHeader: size 4, align 2 {
        /// Zero or [`NO_NOTIFY`].
        0 => flags: Le16 { NO_NOTIFY = NO_NOTIFY },
        /// The total number of entries added, modulo 65536.
        2 => idx: Le16,
    }

    /// An element of the used ring.
    #[doc(alias = "virtq_used_elem")]
    #[repr(C, align(4))]
    pub struct UsedElem: size 8, align 4 {
        /// The head of the completed chain.
        0 => id: Le32,
        /// The number of bytes that the device wrote.
        4 => len: Le32,
    }
}

/// In either ring's `flags`: the side that writes the ring needs no notifications.
#[doc(alias = "VIRTQ_AVAIL_F_NO_INTERRUPT", alias = "VIRTQ_USED_F_NO_NOTIFY")]
pub const NO_NOTIFY: u16 = 1;

/// Whether the last `added` entries before `index` include the one at `event`.
///
/// ```
/// use virtq::wire::split::need_event;
///
/// assert!(need_event(65535, 2, 4));
/// assert!(!need_event(2, 2, 4));
/// ```
#[doc(alias = "vring_need_event")]
#[inline(always)]
pub const fn need_event(event: u16, index: u16, added: usize) -> bool {
    (index.wrapping_sub(event).wrapping_sub(1) as usize) < added
}
