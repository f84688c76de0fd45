//! Likely causes that only the contents of the ring can show.

use std::iter;

use virtq::mem::Side;
use virtq::wire::{DescriptorFlags, RingFormat};

use super::reader::RingReader;
use crate::queue::ring::{Cursor, RingView};
use crate::rules::hints::{AddressRanges, EXCHANGED_AREAS, SWAPPED_BYTES, describe_loop};
use crate::rules::{self, Violation, violation};

/// Detects a wrong layout of the descriptor struct itself. It shows as some other violation, whose
/// own hint would mislead.
pub(crate) fn diagnose_layout(reader: &RingReader, memory: &impl AddressRanges) -> Option<String> {
    let first = reader.read_descriptor(0).filter(|_| reader.format() == RingFormat::Split)?;
    let first_flags = first.flags.bits();
    if (1..8).contains(&first_flags.swap_bytes()) {
        return Some(format!("descriptor 0 has flags {first_flags:#06x}; {SWAPPED_BYTES}"));
    }
    // Bytes 16 to 31 of the table contain the second address, if the stride is 16 to 24.
    let second = reader.read_descriptor(1)?;
    let bytes = u128::from(second.address.get())
        | u128::from(second.len) << 64
        | u128::from(second.flags.bits()) << 96
        | u128::from(second.link) << 112;
    // In each layout, the first descriptor has NEXT, perhaps WRITE, and a `next` of 1.
    let links_to_second = |tail: u32| tail & !u32::from(DescriptorFlags::WRITE.bits()) == 0x1_0001;
    let first_tail = u32::from(first_flags) | u32::from(first.link) << 16;
    if links_to_second(first.len)
        && first.address.get() >> 32 != 0
        && [first.address.get() as u32, first_tail]
            .iter()
            .all(|&address| memory.contains_range(address.into(), 1))
    {
        return Some(describe_layout("32-bit `addr`", 12));
    }
    let is_plausible = |stride: usize| {
        let address = (bytes >> (8 * (stride - 16))) as u64;
        address != 0 && memory.contains_range(address, 1)
    };
    if !memory.contains_range(first.address.get(), 1) || is_plausible(16) {
        return None;
    }
    let field = match first.has_flag(DescriptorFlags::NEXT) {
        true => "32-bit `next` or `flags`",
        false if first_tail == 0 && links_to_second(bytes as u32) => "64-bit `len`",
        false => return None,
    };
    // Both a wide `len`, and a `next` that is aligned to 4, leave zeroes where the device reads `next`.
    let strides: &[usize] = if first.link == 0 { &[24, 20] } else { &[18] };
    let &stride = strides.iter().find(|&&stride| is_plausible(stride))?;
    Some(describe_layout(field, stride))
}

fn describe_layout(field: &str, stride: usize) -> String {
    format!(
        "likely a {field}: the descriptors seem to be {stride} bytes apart\n\
         a descriptor is 16 bytes: le64 addr, le32 len, le16 flags, le16 next"
    )
}

/// Whether every descriptor has address 0 and length 0.
pub(crate) fn has_no_descriptor(reader: &RingReader) -> bool {
    (0..reader.size())
        .filter_map(|index| reader.read_descriptor(index))
        .all(|copy| copy.len == 0 && copy.address.get() == 0)
}

/// Detects that a readable descriptor follows a writable one only because its chain loops.
pub(crate) fn diagnose_loop(reader: &RingReader, violation: &Violation) -> Option<String> {
    let start = violation.descriptor().filter(|_| violation.rule() == rules::SPLIT_READ_FIRST)?;
    let get_next = |&index: &u16| {
        let descriptor = reader.read_descriptor(index.into())?;
        descriptor.has_flag(DescriptorFlags::NEXT).then_some(descriptor.link)
    };
    let mut indices = iter::successors(Some(start), get_next).take(reader.size());
    let last = indices.find(|index| get_next(index) == Some(start))?;
    Some(format!("the chain loops back to it\n{}", describe_loop(last)))
}

/// Checks that the driver does not use the device area as its available ring. The available index
/// then stays 0, while the used index advances and is followed by the index of a filled descriptor.
pub(crate) fn check_exchanged_areas(reader: &RingReader) -> Result<(), Violation> {
    let RingView::Split(ring) = &reader.view else { return Ok(()) };
    // The low half of the first used id has the offset of the first available entry.
    let head = ring.used(0).id.get() as u16;
    let used_index = ring.index(Side::Device);
    if ring.index(Side::Driver) != 0
        || !(1..=reader.size()).contains(&used_index.into())
        || reader.read_descriptor(head.into()).is_none_or(|descriptor| descriptor.len == 0)
    {
        return Ok(());
    }
    Err(violation!(
        rules::SPLIT_USED_OWNER,
        "the used index is {used_index}, and the available index is still 0",
        "{EXCHANGED_AREAS}",
        used_index
    ))
}

/// Detects a driver that accepted `EVENT_IDX` and has never written `used_event`. That is legal for a
/// driver that polls.
pub(crate) fn diagnose_unused_event_index(reader: &RingReader) -> Option<&'static str> {
    let RingView::Split(ring) = &reader.view else { return None };
    let is_unused =
        ring.has_event_index() && ring.event(Side::Driver) == 0 && ring.index(Side::Device) > 1;
    is_unused.then_some(
        "the driver accepted EVENT_IDX and used_event is still 0, so only the first completion \
         raised an interrupt: decline EVENT_IDX (bit 29), or write the next used index to \
         used_event before each wait",
    )
}

/// Describes when the driver must kick this ring.
pub(crate) fn describe_kick_condition(reader: &RingReader) -> &'static str {
    match &reader.view {
        RingView::Split(ring) if ring.has_event_index() => {
            "with EVENT_IDX, kick when new - avail_event - 1 < new - old, all in wrapping 16 bits\n\
             read avail_event after a full barrier that follows the store to idx"
        }
        RingView::Split(_) => {
            "kick unless the used ring's flags are 1, read after a full barrier that follows the \
             store to idx"
        }
        RingView::Packed(_) => {
            "kick as the device's event word asks, read after a full barrier that follows the store \
             to the flags"
        }
    }
}

/// Detects a first chain that the driver has written and not made available. The device reads at
/// `next`.
pub(crate) fn diagnose_empty_ring(reader: &RingReader, next: Cursor) -> Option<&'static str> {
    if next != reader.initial_cursor() || reader.is_available(next) {
        return None;
    }
    let first = reader.read_descriptor(0).filter(|first| first.len != 0)?;
    match &reader.view {
        RingView::Split(ring) => (ring.index(Side::Device) == 0).then_some(
            "descriptor 0 is filled, but the available index is still 0: put the head in the \
             available ring, and then add 1 to its idx, the le16 at offset 2",
        ),
        // A split descriptor's flags are at the offset of the id, and the index at that of the mode.
        RingView::Packed(ring)
            if (1..8).contains(&first.link) && ring.event(Side::Driver).flags.get() != 0 =>
        {
            Some(
                "RING_PACKED is negotiated, and the ring is likely laid out as split: decline \
                 RING_PACKED (bit 34), and any other feature that the driver does not implement",
            )
        }
        RingView::Packed(_) => (first.flags.bits() & 0x8080 == 0).then_some(
            "descriptor 0 is filled, but not marked available: with wrap counter 1, set AVAIL \
             (bit 7, 0x80) and clear USED (bit 15)",
        ),
    }
}
