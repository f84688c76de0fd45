//! A constructor for each violation in a ring, shared by the serving path and the checkers. They are
//! cold, which keeps formatting out of the serving loop.

use std::collections::HashMap;
use std::ops::Range;

use virtq::wire::packed::Position;
use virtq::wire::{DescriptorFlags, DeviceAddress, Features, QueueSize, RingFormat};

use super::hints::{self, AddressRanges};
use super::table::{self as rules, Rule};
use super::violation::{Violation, violation};

pub(crate) const AREA_NAMES: [&str; 3] = ["descriptor area", "driver area", "device area"];

pub(crate) fn select_rule(
    format: RingFormat,
    split: &'static Rule,
    packed: &'static Rule,
) -> &'static Rule {
    match format {
        RingFormat::Split => split,
        RingFormat::Packed => packed,
    }
}

#[cold]
pub(crate) fn invalid_split_size(size: QueueSize) -> Violation {
    Violation::new(rules::SPLIT_SIZE, format!("the size is {size}, which is not a power of two"))
        .with_hint("only a packed ring may have other sizes")
}

#[cold]
pub(crate) fn area_outside(
    memory: &impl AddressRanges,
    area: usize,
    start: DeviceAddress,
    len: usize,
) -> Violation {
    let message = format!(
        "the {}, {len} bytes at {start}, is not in one region of guest memory",
        AREA_NAMES[area]
    );
    let hint = hints::build_address_hint(memory, start, len as u64, area == 0);
    Violation::new(rules::QUEUE_MEMORY, message).with_hint(hint)
}

#[cold]
pub(crate) fn area_misaligned(
    format: RingFormat,
    area: usize,
    starts: [DeviceAddress; 3],
    align: usize,
) -> Violation {
    let start = starts[area];
    let message = format!("the {} at {start} is not aligned to {align}", AREA_NAMES[area]);
    let violation =
        Violation::new(select_rule(format, rules::SPLIT_ALIGN, rules::PACKED_ALIGN), message);
    // A descriptor table is longer than two pointers, unless it has one entry.
    let are_pointers = starts.iter().all(|other| other.get().abs_diff(starts[0].get()) <= 16);
    match are_pointers {
        true => violation.with_hint(
            "the three areas are a pointer apart: likely the addresses of the pointers, not their values",
        ),
        false => violation,
    }
}

#[cold]
pub(crate) fn areas_overlap(areas: &[Range<u64>; 3], first: usize, second: usize) -> Violation {
    let message = format!(
        "the {} at {:#x?} overlaps the {} at {:#x?}",
        AREA_NAMES[first], areas[first], AREA_NAMES[second], areas[second]
    );
    let sizes = format!(
        "with N entries the areas take 16N, 6 + 2N and 6 + 8N bytes if split; 16N, 4 and 4 if \
         packed\nN is the size that the driver wrote, which is {}",
        (areas[0].end - areas[0].start) / 16
    );
    // The shorter driver area would fit at the device area's address, directly after the table.
    let [table, driver, device] = areas;
    let is_exchanged = device.start == table.end
        && driver.start.checked_sub(device.start) >= Some(driver.end - driver.start);
    Violation::new(rules::QUEUE_MEMORY, message).with_hint(match is_exchanged {
        true => format!("{}\n{sizes}", hints::EXCHANGED_AREAS),
        false => sizes,
    })
}

#[cold]
pub(crate) fn invalid_available_index(
    from: u16,
    to: u16,
    size: usize,
    outstanding: usize,
) -> Violation {
    let message = format!(
        "the available index went from {from} to {to}, with {outstanding} of {size} entries outstanding"
    );
    Violation::new(rules::SPLIT_AVAIL_IDX, message)
        .with_hint(hints::diagnose_available_index(from, to, size))
}

/// `visited` holds the indices of the chain so far, within the same table.
#[cold]
pub(crate) fn index_out_of_range(visited: &[u16], index: u16, entries: usize) -> Violation {
    let (source, descriptor) = match visited.last() {
        Some(last) => (format!("descriptor {last} has next"), *last),
        None => ("the available ring has head".to_owned(), index),
    };
    let hint = hints::diagnose_index(index, entries);
    Violation::new(rules::SPLIT_INDEX_RANGE, format!("{source} {index}, in a table of {entries}"))
        .at_descriptor(descriptor)
        .with_hint(hint)
}

/// The walk reached its limit, and would continue at `next`.
#[cold]
pub(crate) fn unterminated_chain(
    visited: &[u16],
    head: u16,
    next: u16,
    entries: usize,
) -> Violation {
    // A buffer that crosses regions has several segments, and a descriptor that names itself has
    // several too, so equal neighbours are merged and `next` closes the loop.
    let mut path: Vec<u16> = visited.to_vec();
    path.dedup();
    path.push(next);
    let mut offsets = HashMap::new();
    let repeat =
        path.iter().enumerate().find_map(|(end, index)| Some((offsets.insert(index, end)?, end)));
    let Some((start, end)) = repeat else {
        if usize::from(next) >= entries {
            return index_out_of_range(visited, next, entries);
        }
        let message = format!("chain at head {head} has more than {} descriptors", path.len() - 1);
        return Violation::new(rules::SPLIT_CHAIN_COUNT, message).at_descriptor(head);
    };
    let mut labels: Vec<String> = path[start..=end].iter().map(u16::to_string).collect();
    if labels.len() > 8 {
        labels.splice(4..labels.len() - 2, ["...".to_owned()]);
    }
    let last = path[end - 1];
    Violation::new(
        rules::SPLIT_CHAIN_TOTAL_LEN,
        format!("chain at head {head} loops ({})", labels.join(" -> ")),
    )
    .at_descriptor(last)
    .with_hint(hints::describe_loop(last))
}

#[cold]
pub(crate) fn too_many_bytes(id: u16, bytes: u64) -> Violation {
    Violation::new(
        rules::SPLIT_CHAIN_TOTAL_LEN,
        format!("chain {id} totals {bytes} bytes, more than 2^32"),
    )
    .at_descriptor(id)
}

#[cold]
pub(crate) fn too_many_descriptors(
    features: Features,
    id: u16,
    descriptors: usize,
    size: usize,
) -> Violation {
    let rule = select_rule(
        RingFormat::from_features(features),
        rules::SPLIT_CHAIN_COUNT,
        rules::PACKED_CHAIN_COUNT,
    );
    violation!(
        rule,
        "chain {id} has {descriptors} descriptors, in a queue of {size}",
        "the limit holds for an indirect table too",
        id,
        descriptors,
        size
    )
    .at_descriptor(id)
}

#[cold]
pub(crate) fn already_in_flight(id: u16) -> Violation {
    Violation::new(
        rules::QUEUE_HEAD_IN_FLIGHT,
        format!("chain {id} is offered again before it was completed"),
    )
    .at_descriptor(id)
    .with_hint(
        "a request's descriptors and id are free only once the device has used it\n\
    the available index advances by 1 for each chain, not for each descriptor",
    )
}

#[cold]
pub(crate) fn readable_after_writable(format: RingFormat, index: u16) -> Violation {
    let rule = select_rule(format, rules::SPLIT_READ_FIRST, rules::PACKED_CHAIN_COUNT);
    Violation::new(rule, format!("descriptor {index} is readable, and follows a writable one"))
        .at_descriptor(index)
        .with_hint("set WRITE on it, or move it before the writable descriptors")
}

#[cold]
pub(crate) fn buffer_outside(
    memory: &impl AddressRanges,
    index: u16,
    address: DeviceAddress,
    len: u32,
) -> Violation {
    let message =
        format!("descriptor {index} names {len} bytes at {address}, outside guest memory");
    let hint = hints::build_address_hint(memory, address, len.into(), false);
    Violation::new(rules::BUFFER_ADDRESS, message).at_descriptor(index).with_hint(hint)
}

#[cold]
pub(crate) fn buffer_over_ring(
    index: u16,
    address: DeviceAddress,
    len: u32,
    area: usize,
) -> Violation {
    let message = format!(
        "descriptor {index} lets the device write {len} bytes at {address}, over the {}",
        AREA_NAMES[area]
    );
    Violation::new(rules::BUFFER_OVER_RING, message)
        .at_descriptor(index)
        .with_hint("check the buffer's length, and that the ring's memory was not handed out twice")
}

/// Descriptor `index` has `INDIRECT`, and is invalid.
#[cold]
pub(crate) fn invalid_indirect_descriptor(
    features: Features,
    index: u16,
    len: u32,
    flags: DescriptorFlags,
) -> Violation {
    let (split, packed, message, hint) = if !features.contains(Features::INDIRECT_DESC) {
        (
            rules::SPLIT_INDIRECT_FEATURE,
            rules::PACKED_INDIRECT,
            "INDIRECT, which was not negotiated".to_owned(),
            "accept INDIRECT_DESC (bit 28) first; the flags are NEXT 1, WRITE 2 and INDIRECT 4",
        )
    } else if flags.contains(DescriptorFlags::NEXT) {
        (
            rules::SPLIT_INDIRECT_NEXT,
            rules::PACKED_INDIRECT,
            "both INDIRECT and NEXT".to_owned(),
            "a table ends its chain, so clear NEXT",
        )
    } else {
        let message =
            format!("an indirect table of {len} bytes, not one or more descriptors of 16");
        (
            rules::SPLIT_INDIRECT_TABLE,
            rules::PACKED_INDIRECT_TABLE,
            message,
            "the length is the table's own, in bytes: 16 for each entry",
        )
    };
    Violation::new(
        select_rule(RingFormat::from_features(features), split, packed),
        format!("descriptor {index} has {message}"),
    )
    .at_descriptor(index)
    .with_hint(hint)
}

#[cold]
pub(crate) fn nested_table(pointer: u16, entry: u16) -> Violation {
    let message = format!("entry {entry} of descriptor {pointer}'s indirect table has INDIRECT");
    Violation::new(rules::SPLIT_INDIRECT_NESTED, message)
        .at_descriptor(entry)
        .with_hint("only the ring's descriptor has INDIRECT; tables do not nest")
}

#[cold]
pub(crate) fn table_in_chain(index: u16) -> Violation {
    Violation::new(
        rules::PACKED_INDIRECT,
        format!("descriptor {index} has INDIRECT, and follows one with NEXT"),
    )
    .at_descriptor(index)
    .with_hint("in a packed ring, a request is either a chain or one table")
}

#[cold]
pub(crate) fn chain_fills_ring(head: Position, last: u16, free_count: usize) -> Violation {
    let message =
        format!("the chain at {} runs on past all {free_count} free entries", head.offset());
    Violation::new(rules::PACKED_CHAIN_COUNT, message)
        .at_descriptor(last)
        .with_hint("the last descriptor of a chain must clear NEXT")
}

#[cold]
pub(crate) fn truncated_chain(
    head: Position,
    position: Position,
    flags: DescriptorFlags,
) -> Violation {
    let (head, index) = (head.offset(), position.offset());
    let message = format!(
        "the chain at {head} runs into descriptor {index}, whose flags {:#06x} do not make it available",
        flags.bits()
    );
    Violation::new(rules::PACKED_HEAD_LAST, message)
        .at_descriptor(index as u16)
        .with_hint("clear NEXT on a chain's last descriptor, flip the marks where it wraps, and write its first flags last")
}
