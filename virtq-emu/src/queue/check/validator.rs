//! The rules for a copied chain.
//!
//! `inspect` applies all of them. The live checker applies [`check_conformance`] and
//! [`OwnerTable`] alone, since the serving path cannot use a chain that breaks one of the others, and
//! reports it with the same constructors. These two take the chain's format as a parameter, which is
//! a constant in the live checker.

use std::mem;

use virtq::wire::{DescriptorFlags as Flags, Features, RingFormat};

use super::chain::ChainCopy;
use super::descriptor::{DESCRIPTOR_LEN, Descriptor, Location, format_flags};
use super::reader::RingReader;
use crate::queue::ring::ranges_overlap;
use crate::rules::{self, Rule, Violation, violation, violations};

/// Checks that the ring part of `chain` ends, and that a descriptor with `INDIRECT` is valid.
pub(super) fn check_ring_links(reader: &RingReader, chain: &ChainCopy) -> Result<(), Violation> {
    let (index, is_packed) = (chain.last_index, chain.format == RingFormat::Packed);
    if let Some(indirect) = chain.indirect_descriptor() {
        if is_packed && chain.ring.len() > 1 {
            return Err(violations::table_in_chain(index));
        }
        let (len, flags) = (indirect.len, indirect.flags);
        if !reader.features.contains(Features::INDIRECT_DESC)
            || flags.contains(Flags::NEXT)
            || len == 0
            || !len.is_multiple_of(DESCRIPTOR_LEN as u32)
        {
            return Err(violations::invalid_indirect_descriptor(
                reader.features,
                index,
                len,
                flags,
            ));
        }
    } else if chain.end.is_none() && is_packed {
        let (head, span) = (chain.start.position(), chain.ring.len());
        let next = head.advanced(span, chain.queue_size);
        return Err(match reader.read_descriptor(next.offset()) {
            Some(descriptor) if span < reader.size() => {
                violations::truncated_chain(head, next, descriptor.flags)
            }
            _ => violations::chain_fills_ring(head, index, span),
        });
    } else if chain.end.is_none() {
        return Err(report_unterminated(chain.id, chain.iter_ring(), reader.size()));
    }
    Ok(())
}

/// Checks that a split chain ends within its indirect table of `entry_count` entries.
pub(super) fn check_table_links(chain: &ChainCopy, entry_count: usize) -> Result<(), Violation> {
    match chain.iter_table().last() {
        _ if chain.format == RingFormat::Packed => Ok(()),
        Some((location, last)) if last.has_flag(Flags::INDIRECT) => {
            Err(violations::nested_table(chain.last_index, location.index))
        }
        Some((_, last)) if last.is_last() => Ok(()),
        _ => Err(report_unterminated(chain.id, chain.iter_table(), entry_count)),
    }
}

fn report_unterminated(
    head: u16,
    visited: impl Iterator<Item = (Location, Descriptor)>,
    entry_count: usize,
) -> Violation {
    let (indices, links): (Vec<_>, Vec<_>) =
        visited.map(|(location, descriptor)| (location.index, descriptor.link)).unzip();
    violations::unterminated_chain(
        &indices,
        head,
        links.last().copied().unwrap_or(head),
        entry_count,
    )
}

/// Checks that descriptor `index` does not let the device write over the ring.
pub(super) fn check_ring_overlap(
    reader: &RingReader,
    index: u16,
    descriptor: Descriptor,
) -> Result<(), Violation> {
    let (address, len) = (descriptor.address, descriptor.len);
    let range = address.get()..address.get().saturating_add(len.into());
    match reader.area_ranges().iter().position(|area| ranges_overlap(area, &range)) {
        Some(area) if len != 0 && descriptor.is_writable_buffer() => {
            Err(violations::buffer_over_ring(index, address, len, area))
        }
        _ => Ok(()),
    }
}

/// Checks the order, the total length and the number of the buffers.
pub(super) fn check_buffers(reader: &RingReader, chain: &ChainCopy) -> Result<(), Violation> {
    let is_readable = |(_, buffer): &(Location, Descriptor)| !buffer.is_writable_buffer();
    if let Some((location, _)) = chain.iter_buffers().skip_while(is_readable).find(is_readable) {
        return Err(violations::readable_after_writable(chain.format, location.index));
    }
    let (byte_count, buffer_count) =
        (chain.count_bytes().iter().sum(), chain.iter_buffers().count());
    if byte_count > 1 << 32 {
        Err(violations::too_many_bytes(chain.id, byte_count))
    } else if buffer_count > reader.size() {
        Err(violations::too_many_descriptors(
            reader.features,
            chain.id,
            buffer_count,
            reader.size(),
        ))
    } else {
        Ok(())
    }
}

/// Checks the rules that serving does not depend on. With `IN_ORDER`, a split chain must start at
/// `expected_head`, if that is known; it is updated for the next chain.
#[inline(always)]
pub(super) fn check_conformance(
    reader: &RingReader,
    format: RingFormat,
    chain: &ChainCopy,
    expected_head: &mut Option<u16>,
) -> Result<(), Violation> {
    match format {
        RingFormat::Packed => check_packed_table_flags(chain),
        RingFormat::Split if reader.features.contains(Features::IN_ORDER) => {
            check_split_order(chain, expected_head)
        }
        RingFormat::Split => Ok(()),
    }
}

#[inline(always)]
fn check_packed_table_flags(chain: &ChainCopy) -> Result<(), Violation> {
    match chain
        .table
        .iter()
        .position(|&raw| !Flags::WRITE.contains(Descriptor::decode(RingFormat::Packed, raw).flags))
    {
        Some(index) => Err(report_table_flags(chain, index)),
        None => Ok(()),
    }
}

#[cold]
fn report_table_flags(chain: &ChainCopy, index: usize) -> Violation {
    let location = Location { index: index as u16, parent: Some(chain.last_index) };
    let flags = Descriptor::decode(chain.format, chain.table[index]).flags;
    let violation =
        Violation::deferred(rules::PACKED_INDIRECT, (location, flags), |(location, flags)| {
            let hint =
                "a packed table's entries follow each other with no NEXT, and have only WRITE";
            (format!("{location} has flags {}", format_flags(*flags)), Some(hint.into()))
        });
    violation.at_descriptor(location.index)
}

#[inline(never)]
fn check_split_order(chain: &ChainCopy, expected_head: &mut Option<u16>) -> Result<(), Violation> {
    // The size of a split ring is a power of two.
    let next_in_ring = |index: u16| index.wrapping_add(1) & (chain.queue_size.get() - 1);
    if let Some(expected) = expected_head.replace(next_in_ring(chain.last_index))
        && expected != chain.id
    {
        return Err(report_head_order(chain.id, expected));
    }
    let check_link = |rule, location, descriptor: Descriptor, expected| {
        if descriptor.link != expected && descriptor.has_flag(Flags::NEXT) {
            return Err(report_link_order(rule, location, descriptor.link, expected));
        }
        Ok(())
    };
    for (location, descriptor) in chain.iter_ring() {
        check_link(rules::INORDER_SPLIT_NEXT, location, descriptor, next_in_ring(location.index))?;
    }
    for (location, entry) in chain.iter_table() {
        check_link(rules::INORDER_SPLIT_INDIRECT, location, entry, location.index.wrapping_add(1))?;
    }
    Ok(())
}

const IN_ORDER_HINT: &str =
    "with IN_ORDER, descriptors go in table order; a driver with a free list must decline it";

#[cold]
fn report_head_order(head: u16, expected: u16) -> Violation {
    violation!(
        rules::INORDER_SPLIT_NEXT,
        "a chain starts at descriptor {head}, and {expected} is next",
        "{IN_ORDER_HINT}",
        head,
        expected
    )
    .at_descriptor(head)
}

#[cold]
fn report_link_order(
    rule: &'static Rule,
    location: Location,
    next: u16,
    expected: u16,
) -> Violation {
    violation!(
        rule,
        "{location} has next {next}, not {expected}",
        "{IN_ORDER_HINT}",
        location,
        next,
        expected
    )
    .at_descriptor(location.index)
}

/// For each descriptor of a split ring, or each id of a packed ring: the id of the chain in flight
/// that uses it. A packed ring may use any 16-bit id, so the table grows on demand.
#[derive(Debug, Default)]
pub(super) struct OwnerTable(Vec<u32>);

/// The entry of a descriptor or an id that no chain uses.
const NO_OWNER: u32 = u32::MAX;

impl OwnerTable {
    /// Records `chain` as in flight, or fails if it shares a descriptor or an id with another.
    #[inline(always)]
    pub(super) fn acquire(
        &mut self,
        format: RingFormat,
        chain: &ChainCopy,
    ) -> Result<(), Violation> {
        self.acquire_entry(chain.id, chain.id)?;
        iter_linked_indices(format, chain).try_for_each(|index| self.acquire_entry(index, chain.id))
    }

    /// Undoes a successful [`acquire`](Self::acquire).
    #[inline(always)]
    pub(super) fn release(&mut self, format: RingFormat, chain: &ChainCopy) {
        self.0[usize::from(chain.id)] = NO_OWNER;
        iter_linked_indices(format, chain).for_each(|index| self.0[usize::from(index)] = NO_OWNER);
    }

    #[inline(always)]
    fn acquire_entry(&mut self, index: u16, id: u16) -> Result<(), Violation> {
        if usize::from(index) >= self.0.len() {
            self.grow(index);
        }
        match mem::replace(&mut self.0[usize::from(index)], id.into()) {
            NO_OWNER => Ok(()),
            owner => Err(report_shared(index, id, owner as u16)),
        }
    }

    #[cold]
    fn grow(&mut self, index: u16) {
        self.0.resize(usize::from(index) + 1, NO_OWNER);
    }
}

/// The indices of a split chain's ring descriptors after the head.
#[inline(always)]
fn iter_linked_indices(format: RingFormat, chain: &ChainCopy) -> impl Iterator<Item = u16> {
    let linking = match (format, &chain.ring[..]) {
        (RingFormat::Split, [linking @ .., _]) => linking,
        _ => &[],
    };
    linking.iter().map(|&raw| Descriptor::decode(RingFormat::Split, raw).link)
}

#[cold]
fn report_shared(index: u16, id: u16, owner: u16) -> Violation {
    if owner == id {
        return violations::already_in_flight(id);
    }
    let message = format!("descriptor {index} is in chain {id}, while chain {owner} has it");
    Violation::new(rules::CLEANUP_EXPOSED, message)
        .at_descriptor(index)
        .with_hint("a descriptor is free only once its chain has been used")
}
