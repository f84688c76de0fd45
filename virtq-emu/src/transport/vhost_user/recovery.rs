//! Finds the position at which an earlier back end left a packed ring.
//!
//! A front end that loses its back end restores a split ring's base from the used index. A packed
//! ring has none, so QEMU sends the last base that it knew, however far the ring has moved since.

use std::iter::successors;

use virtq::wire::packed::{Descriptor, EventSuppress, Position};
use virtq::wire::{DescriptorFlags, QueueSize};
use zerocopy::IntoBytes;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Recovery {
    /// No back end has used the ring.
    Unused,
    /// The next chain to serve starts here.
    At(Position),
    /// The ring's contents fit more than one position.
    Ambiguous,
}

/// Whether nothing has been written to `descriptor`.
pub(super) fn is_zeroed(descriptor: &Descriptor) -> bool {
    descriptor.as_bytes() == [0; size_of::<Descriptor>()]
}

fn get_flags(descriptor: &Descriptor) -> DescriptorFlags {
    DescriptorFlags::from_bits_retain(descriptor.flags.get())
}

fn is_used_entry(descriptor: &Descriptor) -> bool {
    let flags = get_flags(descriptor);
    flags.contains(DescriptorFlags::AVAIL) == flags.contains(DescriptorFlags::USED)
}

/// Recovers the position from the `size` descriptors of `ring` and the device's `event` structure.
/// `claimed` is the front end's base.
pub(super) fn recover_position(
    ring: &[Descriptor],
    size: QueueSize,
    event: EventSuppress,
    claimed: Position,
    is_in_order: bool,
) -> Recovery {
    let descriptor_at = |position: Position| &ring[position.offset()];
    let position_of = |offset: usize| {
        let wrap_counter = get_flags(&ring[offset]).contains(DescriptorFlags::AVAIL);
        Position::from_bits(u16::from(wrap_counter) << 15 | offset as u16)
    };
    // The ring holds parts of two laps, and the later lap has the lower offsets.
    let is_same_lap = |a: Position, b: Position| (a.bits() ^ b.bits()) >> 15 == 0;
    let mut positions = (0..size.entries()).map(position_of);
    let mut used = positions.clone().filter(|&position| is_used_entry(descriptor_at(position)));
    let last_used = used
        .next()
        .map(|first| used.rfind(|&position| is_same_lap(position, first)).unwrap_or(first));
    let start = match last_used {
        Some(position) => position.next(size),
        None => positions
            .find(|&position| !is_same_lap(position, position_of(0)))
            .unwrap_or(position_of(0)),
    };
    // These look available, but the first of them may belong to the last used chain.
    let available: Vec<_> = successors(Some(start), |position| Some(position.next(size)))
        .take(size.entries())
        .take_while(|&position| position.is_available(get_flags(descriptor_at(position))))
        .collect();
    let last_used = last_used.map(descriptor_at);

    // A device that sleeps or stops leaves its position in the event structure.
    let armed = Position::from_bits(event.off_wrap.get());
    let is_armed = event.flags.get() != EventSuppress::DISABLE;
    let is_initial = event.as_bytes() == [0; 4];
    let is_valid = event.flags.get() <= EventSuppress::DESC && armed.offset() < size.entries();
    if !is_valid || is_initial && last_used.is_none_or(is_zeroed) {
        return Recovery::Unused;
    }
    if is_armed && armed.distance_from(start, size) <= available.len() {
        return Recovery::At(armed);
    }
    if is_initial {
        return Recovery::Unused;
    }

    // The device was killed while it polled. It writes the first used entry of a batch last, so a
    // request in front of a used entry means that the batch was cut short.
    let is_indirect =
        |descriptor: &Descriptor| get_flags(descriptor).contains(DescriptorFlags::INDIRECT);
    let consumed = successors(Some(start.advanced(available.len(), size)), |position| {
        Some(position.next(size))
    });
    let is_pending =
        |descriptor: &Descriptor| is_indirect(descriptor) && !is_used_entry(descriptor);
    if !is_in_order
        && consumed.take(size.entries() - available.len()).map(descriptor_at).any(is_pending)
    {
        return Recovery::Ambiguous;
    }
    // A used entry does not say how many descriptors it stands for, but the last of them has the same
    // id. So does a new chain that reuses that id.
    let starts_with_head =
        available.first().is_none_or(|&position| is_indirect(descriptor_at(position)));
    let Some(last_used) = last_used else {
        let is_certain = starts_with_head && !is_in_order && available.len() == size.entries();
        return if is_certain { Recovery::At(start) } else { Recovery::Ambiguous };
    };
    if is_zeroed(last_used) || starts_with_head && !is_in_order {
        return Recovery::At(start);
    }
    let chain_end = available
        .iter()
        .filter(|&&position| !get_flags(descriptor_at(position)).contains(DescriptorFlags::NEXT))
        .take(if is_in_order { usize::MAX } else { 1 })
        .find(|&&position| descriptor_at(position).id == last_used.id);
    match chain_end.map(|position| position.next(size)) {
        None => Recovery::At(start),
        // The initial base is what a front end sends when it never learnt another.
        Some(end) if claimed != Position::START && [start, end].contains(&claimed) => {
            Recovery::At(claimed)
        }
        Some(_) => Recovery::Ambiguous,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use virtq::wire::{Le16, Le64};
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_batch_without_its_first_used_entry_is_ambiguous() {
        let mut ring = [Descriptor::new_zeroed(); 2];
        let offered = Position::START.avail_flags() | DescriptorFlags::INDIRECT;
        ring[0].flags = Le16::new(offered.bits());
        ring[1].flags = Le16::new(Position::START.used_flags().bits());
        let (size, event) = (QueueSize::new(2).unwrap(), EventSuppress::DISABLED);
        assert_eq!(
            recover_position(&ring, size, event, Position::START, false),
            Recovery::Ambiguous
        );
    }

    /// Runs a driver and an in-order device, and recovers the position after each of their steps.
    #[test]
    fn a_recovered_position_is_the_one_that_the_device_had() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = QueueSize::new(random.u16(3..12)).unwrap();
            let (is_indirect, has_event_index) = (random.bool(), random.bool());
            let mut ring = vec![Descriptor::new_zeroed(); size.entries()];
            let (mut driver, mut device) = (Position::START, Position::START);
            let mut chains: VecDeque<(u16, usize)> = VecDeque::new();
            for _ in 0..100 {
                let len = if is_indirect { 1 } else { random.usize(1..4) };
                if random.bool() && driver.distance_from(device, size) + len <= size.entries() {
                    let id = (0..).find(|id| chains.iter().all(|chain| chain.0 != *id)).unwrap();
                    for index in 1..=len {
                        let mut flags = driver.avail_flags();
                        flags.set(DescriptorFlags::NEXT, index < len);
                        flags.set(DescriptorFlags::INDIRECT, is_indirect);
                        let descriptor = &mut ring[driver.offset()];
                        (descriptor.addr, descriptor.id) = (Le64::new(0x1000), Le16::new(id));
                        descriptor.flags = Le16::new(flags.bits());
                        driver = driver.next(size);
                    }
                    chains.push_back((id, len));
                } else if let Some((id, len)) = chains.pop_front() {
                    let descriptor = &mut ring[device.offset()];
                    descriptor.id = Le16::new(id);
                    descriptor.flags = Le16::new(device.used_flags().bits());
                    device = device.advanced(len, size);
                }
                let recover = |event| recover_position(&ring, size, event, Position::START, false);
                let event = EventSuppress::enabled(device, has_event_index);
                if event.as_bytes() != [0; 4] || ring.iter().any(is_used_entry) {
                    assert_eq!(recover(event), Recovery::At(device), "seed {seed}");
                }
                let after_kill = recover(EventSuppress::DISABLED);
                let is_undecided = !is_indirect && after_kill == Recovery::Ambiguous;
                assert!(is_undecided || after_kill == Recovery::At(device), "seed {seed}");
            }
        }
    }
}
