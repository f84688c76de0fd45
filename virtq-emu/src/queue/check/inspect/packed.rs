//! Finds the chains of a packed ring that are in flight.
//!
//! The AVAIL and USED marks show the driver's position and the last completion. A completion
//! overwrites one slot, and the device then skips as many as its chain had, which the ring does not
//! record. So the slots after it may be the rest of that chain, or of others that were completed out
//! of order.

use std::collections::HashSet;

use virtq::mem::{AtomicAccess, IdFlags, PackedRing};
use virtq::wire::packed::Position;
use virtq::wire::{DescriptorFlags as Flags, DeviceAddress, Features};

use super::backlog::{Backlog, Candidate, Certainty, Defect};
use super::types::{Finding, Subject, Suspect};
use crate::queue::check::control::report_invalid_marks;
use crate::queue::ring::Cursor;

pub(super) fn find_backlog(ring: &PackedRing<AtomicAccess>, subject: &Subject) -> Backlog {
    let (driver_position, is_ambiguous) = find_driver_position(ring);
    let window = Window::ending_at(ring, driver_position);
    let (size, last_used) = (window.slots.len(), window.used.last().copied());
    let mut backlog = Backlog {
        outstanding_count: 0,
        candidates: Vec::new(),
        next_used: Cursor(driver_position.bits()),
        next_available: Cursor(driver_position.bits()),
        is_unused: window.first_written == size,
        defect: None,
        note: is_ambiguous.then(|| {
            "the AVAIL marks fit no one position of the driver; check the size, and that the ring \
             was zeroed"
                .into()
        }),
    };

    // A device may read past the end of an unterminated chain, and then its position is meaningless.
    let progress = subject.progress.filter(|_| !window.is_unterminated());
    // The slot that the device reads next. At the driver's own offset, it has read all or none.
    let to_index = |offset: u16| (usize::from(offset) + size - driver_position.offset()) % size;
    let next = progress.map_or(size, |progress| {
        let index = to_index(progress.next);
        let has_read_all = progress.is_busy || last_used.is_some() || backlog.is_unused;
        if index == 0 && has_read_all { size } else { index }
    });
    // The oldest slot may hold a completion from the previous lap.
    let uncounted = subject.next_used.map(to_index).filter(|&index| index != next && index != 0);
    let mut unreached =
        [uncounted.filter(|_| progress.is_some()), Some(next)].into_iter().flatten();
    if let Some(index) = unreached.find(|index| window.used.contains(index)) {
        let slot = &window.slots[index];
        backlog.defect = Some(slot.report_used_mark(subject, index != next));
        backlog.next_used = slot.cursor();
        return backlog;
    }
    if let Some(slot) = last_used.map(|index| &window.slots[index]).filter(|slot| slot.has_next()) {
        backlog.note = Some(format!(
            "descriptor {} is marked used, and has NEXT; if the driver wrote that, it must offer \
             with USED the inverse of AVAIL",
            slot.position.offset()
        ));
    }

    let is_device_idle = progress.is_some_and(|progress| !progress.is_busy && !progress.has_failed);
    let taken = if is_device_idle {
        Vec::new()
    } else {
        window.infer_in_flight(subject.has_feature(Features::IN_ORDER))
    };
    let taken = taken.into_iter().filter(|&(index, _)| index < next);
    let untaken =
        window.find_chains(next).into_iter().map(|chain| (chain.first, Certainty::InFlight));
    backlog.candidates.extend(taken.chain(untaken).map(|(index, certainty)| Candidate {
        start: window.slots[index].cursor(),
        certainty,
        is_untaken: index >= next,
    }));
    backlog.outstanding_count = backlog.candidates.len();
    backlog.next_used = backlog.candidates.first().map_or(backlog.next_used, |first| first.start);
    backlog
}

/// Returns where the driver writes next, and whether the marks are too inconsistent to be sure.
///
/// That is where `AVAIL` changes from one wrap counter to the other. A driver writes the marks of a
/// chain's head last, so an old mark that is followed by new ones is the driver's position.
fn find_driver_position(ring: &PackedRing<AtomicAccess>) -> (Position, bool) {
    let size = ring.size().entries();
    let has_avail = |offset: usize| {
        ring.id_flags(Position::from_bits((offset % size) as u16)).flags().contains(Flags::AVAIL)
    };
    let is_boundary = |offset: usize| {
        (has_avail(offset) != has_avail(offset + size - 1)) != offset.is_multiple_of(size)
    };
    let boundaries: Vec<_> = (0..size).filter(|&offset| is_boundary(offset)).collect();
    let unpublished_head = boundaries
        .iter()
        .find(|&&offset| is_boundary(offset + 1) && !is_boundary(offset + size - 1));
    let offset = unpublished_head.or(boundaries.first()).copied().unwrap_or(0);
    let wrap_counter = if has_avail(offset) { 0 } else { Position::START.bits() };
    (
        Position::from_bits(offset as u16 | wrap_counter),
        boundaries.len() > 1 && unpublished_head.is_none(),
    )
}

/// Every slot of the ring, oldest first, up to the driver's position. Indices refer to `slots`.
struct Window {
    slots: Vec<Slot>,
    /// The first slot that the driver has written, which is 0 once the ring has wrapped.
    first_written: usize,
    /// The slots that are marked used.
    used: Vec<usize>,
    is_before_wrap: bool,
}

struct Slot {
    position: Position,
    id_flags: IdFlags,
    address: DeviceAddress,
}

/// The slots of one available chain.
struct ChainSlots {
    first: usize,
    last: usize,
}

impl Slot {
    fn cursor(&self) -> Cursor {
        Cursor(self.position.bits())
    }

    fn is_available(&self) -> bool {
        self.position.is_available(self.id_flags.flags())
    }

    fn has_next(&self) -> bool {
        self.id_flags.flags().contains(Flags::NEXT)
    }

    /// Reports that it is marked used, although the device's own position has not passed it.
    fn report_used_mark(&self, subject: &Subject, is_taken: bool) -> Defect {
        // No completion has NEXT.
        if self.has_next() || !subject.has_back_end {
            return Defect::Driver(report_invalid_marks(self.position, self.id_flags.flags()));
        }
        let (offset, id) = (self.position.offset(), self.id_flags.id());
        let message = format!(
            "descriptor {offset} is marked used with id {id}, and the device has not counted that \
             completion"
        );
        let (suspect, hint) = if is_taken {
            (
                Suspect::Device,
                "the device had taken the descriptor, so the driver's marks were valid",
            )
        } else {
            (
                Suspect::Unknown,
                "either the device completed a request that it never took, or the driver set USED \
                 equal to AVAIL",
            )
        };
        Defect::Other(Finding { suspect, message, hint: hint.into() })
    }
}

impl Window {
    fn ending_at(ring: &PackedRing<AtomicAccess>, end: Position) -> Self {
        let size = ring.size().entries();
        let start = end.advanced(size, ring.size());
        let read_slot = |position| Slot {
            position,
            id_flags: ring.id_flags(position),
            address: ring.address(position),
        };
        let slots: Vec<_> =
            (0..size).map(|index| read_slot(start.advanced(index, ring.size()))).collect();
        let Slot { position, id_flags, address } = slots[size - 1 - end.offset()];
        let is_last_zero =
            (address.get(), ring.len(position), id_flags.flags()) == (0, 0, Flags::empty());
        let is_before_wrap = end.bits() >= Position::START.bits() && is_last_zero;
        let first_written = if is_before_wrap { size - end.offset() } else { 0 };
        let is_used = |&index: &usize| slots[index].position.is_used(slots[index].id_flags.flags());
        let used = (first_written..size).filter(is_used).collect();
        Self { slots, first_written, used, is_before_wrap }
    }

    /// Whether the newest slot is available and has `NEXT`.
    fn is_unterminated(&self) -> bool {
        self.slots.last().is_some_and(|newest| newest.is_available() && newest.has_next())
    }

    /// Returns the chains from slot `start` up to the first slot that is not available.
    fn find_chains(&self, start: usize) -> Vec<ChainSlots> {
        let (mut chains, mut first) = (Vec::new(), start);
        let end = start + self.slots[start..].iter().take_while(|slot| slot.is_available()).count();
        for (last, slot) in self.slots[..end].iter().enumerate().skip(start) {
            if last + 1 == end || !slot.has_next() {
                chains.push(ChainSlots { first, last });
                first = last + 1;
            }
        }
        chains
    }

    /// Returns the first slot of each chain that may be in flight.
    fn infer_in_flight(&self, is_in_order: bool) -> Vec<(usize, Certainty)> {
        let Self { ref slots, first_written, ref used, is_before_wrap } = *self;
        let size = slots.len();
        let is_one_chain = slots[0].position == Position::START && slots.iter().all(Slot::has_next);
        if (is_before_wrap || is_one_chain)
            && slots.get(first_written).is_some_and(Slot::is_available)
        {
            // The device has completed nothing.
            let chains = self.find_chains(first_written);
            return chains.iter().map(|chain| (chain.first, Certainty::InFlight)).collect();
        }

        let last_used = used.last().copied();
        let start =
            slots.iter().rposition(|slot| !slot.is_available()).map_or(0, |index| index + 1);
        let chains = self.find_chains(start);
        let get_id = |index: usize| slots[index].id_flags.id();
        // The chain that has the id of the last completion.
        let matching =
            chains.iter().position(|chain| last_used.map(get_id) == Some(get_id(chain.last)));
        // The completion of a one-slot chain overwrites all of it, and its id and buffer may be
        // available again.
        let was_one_slot = matches!(used[..], [.., previous, last] if previous + 1 == last)
            || last_used.is_some_and(|last| {
                slots.get(last + 1).is_some_and(|next| next.address == slots[last].address)
            });
        let completed = matching.filter(|&index| !(was_one_slot && index == 0));
        let used_ids: HashSet<_> = used.iter().map(|&index| get_id(index)).collect();
        // An unpublished chain that fills most of the ring looks like a window of published ones.
        let may_be_unpublished = !is_before_wrap && last_used.is_none_or(|index| index <= 1);
        // The driver writes a slot's marks last, so the oldest slot may be partly rewritten.
        let may_be_torn =
            !is_before_wrap && last_used.is_none_or(|index| index == 0 || index + 1 != start);

        let assess_chain = |(index, chain): (usize, &ChainSlots)| {
            let is_newest = chain.last + 1 == size;
            let may_be_skipped = matching.is_some_and(|matching| index < matching);
            // Otherwise its completion may be in a slot that has been overwritten since.
            let is_recent = is_before_wrap || chain.first + 1 == size;
            let certainty = if may_be_unpublished && is_newest || may_be_torn && index == 0 {
                Certainty::Unknown
            } else if is_recent && !may_be_skipped && !used_ids.contains(&get_id(chain.last)) {
                Certainty::InFlight
            } else {
                Certainty::RingOnly
            };
            let is_complete = Some(index) == completed || may_be_skipped && is_in_order;
            (!is_complete || is_newest && self.is_unterminated())
                .then_some((chain.first, certainty))
        };
        chains.iter().enumerate().filter_map(assess_chain).collect()
    }
}
