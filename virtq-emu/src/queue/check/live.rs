//! The live checker: the rules that need the ring's history, or that serving does not depend on.
//!
//! It copies each chain when the chain becomes available, and compares the copy with the ring before
//! the device completes the chain. It reads only memory that a conforming driver has stopped writing,
//! so it needs no lock against the driver. Its cost depends on the chain's length, and not on the
//! queue size.

use std::hint::cold_path;
use std::mem;

use virtq::mem::{AtomicAccess, PackedRing, SplitRing};
use virtq::wire::{DescriptorFlags, Features, RingFormat};

use super::access::RingAccess;
use super::chain::ChainCopy;
use super::control::{
    AVAIL_USED, check_suppression, check_zeroed, list_unzeroed_rules, report_invalid_marks,
};
use super::fifo::ChainFifo;
use super::history::History;
use super::reader::{RingReader, with_ring};
use super::validator::{OwnerTable, check_conformance};
use crate::queue::ring::{Cursor, RingView, load_available_index};
use crate::rules::{self, Log, Rule, Violation, violation, violations};
use crate::trace::RequestLens;

/// A copy with capacity for more ring descriptors is freed after use, which bounds the memory kept.
const MAX_RETAINED_DESCRIPTORS: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct RingChecker {
    /// Where the first chain that has not been copied starts. It is `None` after a malformed chain,
    /// which the serving path reports.
    next_uncopied: Option<Cursor>,
    /// How far `next_uncopied` has advanced in total.
    total_span: u64,
    /// The chains that are available and not yet served, oldest first.
    pending: ChainFifo,
    /// The number of chains that have been copied.
    pub(crate) available_count: u64,
    /// The largest number of chains that have been pending at once.
    pub(crate) max_pending_count: usize,
    /// The number of their ring descriptors.
    pending_descriptor_count: usize,
    /// For each id: whether that chain's completion is held, and if so its copy.
    held: Vec<(bool, ChainCopy)>,
    held_count: usize,
    owners: OwnerTable,
    /// With `IN_ORDER`, the head of a split ring's next chain.
    expected_head: Option<u16>,
    /// The AVAIL and USED marks at `next_uncopied` when a packed ring became idle, while it is idle.
    idle_marks: Option<DescriptorFlags>,
    /// The number of consecutive kicks with notification data 0, after the ring has advanced.
    zero_kick_count: u32,
    /// The rules that the driver area can violate because the queue's memory was not zeroed.
    unzeroed_rules: Vec<&'static Rule>,
    pub(crate) log: Log,
    pub(crate) history: History,
}

impl RingChecker {
    /// A checker for a ring that the driver has just enabled.
    pub(crate) fn new(reader: &RingReader) -> Self {
        let (expected_head, idle_marks) = (Some(0), Some(DescriptorFlags::empty()));
        let mut checker =
            Self { expected_head, idle_marks, ..Self::starting_at(reader.initial_cursor()) };
        if let Err(violation) = check_zeroed(reader) {
            if violation.rule() != rules::SPLIT_USED_OWNER {
                checker.unzeroed_rules = list_unzeroed_rules(reader);
            }
            checker.log.record(violation);
        }
        checker
    }

    /// Replaces the hint of a `violation` that memory which was never zeroed explains.
    pub(crate) fn add_unzeroed_hint(&self, violation: Violation) -> Violation {
        match self.unzeroed_rules.contains(&violation.rule()) {
            true => violation.with_hint("likely this area was not zeroed either"),
            false => violation,
        }
    }

    /// A checker for a resumed ring, whose next chain starts at `cursor`.
    pub(crate) fn starting_at(cursor: Cursor) -> Self {
        Self { next_uncopied: Some(cursor), ..Self::default() }
    }

    /// Checks the ring at a kick. `data` is the upper 16 bits of the notification.
    pub(crate) fn check_kick(&mut self, reader: &RingReader, data: u16) {
        self.check_available(reader);
        if reader.features.contains(Features::NOTIFICATION_DATA) {
            self.check_notification_data(reader, Cursor(data));
        }
    }

    /// Copies and checks the chains that have become available since the last call.
    pub(crate) fn check_available(&mut self, reader: &RingReader) {
        self.log.record_error(check_suppression(reader));
        let Some(cursor) = self.next_uncopied else { return };
        match reader.view {
            RingView::Split(ring) => self.check_split_ring(reader, ring, cursor),
            RingView::Packed(ring) => self.check_packed_ring(reader, ring, cursor),
        }
    }

    /// Checks the chain that the device has just served. Its completion is published with the batch,
    /// or if `is_held`, after [`check_released`](Self::check_released).
    #[inline(always)]
    pub(crate) fn check_served(&mut self, reader: &RingReader, lens: RequestLens, is_held: bool) {
        if self.pending.is_empty() {
            cold_path();
            self.check_available(reader);
        }
        with_ring!(reader, ring => self.check_oldest(reader, &ring, lens, is_held));
    }

    /// Checks chain `id` before its held completion is published.
    pub(crate) fn check_released(&mut self, reader: &RingReader, id: u16) {
        self.history.tracer.iter_mut().for_each(|tracer| tracer.record_released(id));
        let Some((is_held @ true, chain)) = self.held.get_mut(usize::from(id)) else { return };
        *is_held = false;
        self.held_count -= 1;
        // The completions of other chains may have overwritten a packed chain's ring descriptors.
        let include_ring = reader.format() == RingFormat::Split;
        with_ring!(reader, ring => check_unchanged(reader, &ring, chain, include_ring, &mut self.log));
        release_chain(&mut self.owners, reader.format(), chain);
        // A packed ring may use any id. The allocations that are kept must depend on the queue size.
        if usize::from(id) >= reader.size() {
            *chain = reader.create_chain();
        }
    }

    /// Records the state of the ring after the device has published its completions.
    #[inline]
    pub(crate) fn finish_batch(&mut self, reader: &RingReader) {
        if let (RingView::Packed(ring), Some(cursor)) = (&reader.view, self.next_uncopied)
            && self.pending.is_empty()
            && self.held_count == 0
        {
            self.idle_marks
                .get_or_insert_with(|| ring.id_flags(cursor.position()).flags() & AVAIL_USED);
        }
    }

    /// The number of chains that are available and not yet served, unless checking has stopped.
    pub(crate) fn pending_count(&self) -> Option<usize> {
        self.next_uncopied.map(|_| self.pending.len())
    }

    /// Stops checking chains.
    #[cold]
    pub(crate) fn disable(&mut self) {
        (self.next_uncopied, self.held_count) = (None, 0);
        self.pending.clear();
        self.held.clear();
    }

    #[inline(always)]
    fn check_oldest<R: RingAccess>(
        &mut self,
        reader: &RingReader,
        ring: &R,
        lens: RequestLens,
        is_held: bool,
    ) {
        let Some(chain) = self.pending.pop_front() else {
            cold_path();
            return self.history.record_request(None, lens, is_held);
        };
        self.history.record_request(Some(chain.id), lens, is_held);
        if let Some(head) = ring.read_head(chain.start).filter(|&head| head != chain.id) {
            self.log.record(report_replaced_head(chain, head));
            // The device has served a different chain from the one that was copied.
            return self.disable();
        }
        self.pending_descriptor_count -= chain.ring.len();
        check_unchanged(reader, ring, chain, true, &mut self.log);
        if is_held {
            hold_chain(reader, &mut self.held, chain);
            self.held_count += 1;
        } else {
            release_chain(&mut self.owners, R::FORMAT, chain);
        }
    }

    fn check_split_ring(
        &mut self,
        reader: &RingReader,
        ring: SplitRing<AtomicAccess>,
        cursor: Cursor,
    ) {
        let (index, pending_count) = (load_available_index(&ring), self.pending.len());
        if usize::from(index.wrapping_sub(cursor.0)) + pending_count > reader.size() {
            // The serving path reports an invalid index, unless it only withdraws pending chains.
            if usize::from(cursor.0.wrapping_sub(index)) <= pending_count {
                let size = reader.size();
                self.log.record(violations::invalid_available_index(
                    cursor.0,
                    index,
                    size,
                    pending_count,
                ));
            }
            self.disable();
        } else if index != cursor.0 {
            self.next_uncopied = self.copy_chains(reader, ring, cursor, Some(Cursor(index)));
        }
    }

    fn check_packed_ring(
        &mut self,
        reader: &RingReader,
        ring: PackedRing<AtomicAccess>,
        cursor: Cursor,
    ) {
        if reader.is_available(cursor) {
            self.idle_marks = None;
            self.next_uncopied = self.copy_chains(reader, ring, cursor, None);
        }
        let Some(position) = self.next_uncopied.map(Cursor::position) else { return };
        let marks = ring.id_flags(position).flags() & AVAIL_USED;
        let has_stale_wrap_counter = marks == position.avail_flags() ^ AVAIL_USED
            && self.idle_marks == Some(position.stale_flags());
        if position.is_used(marks) || has_stale_wrap_counter {
            self.log.record(report_invalid_marks(position, marks));
        }
    }

    /// Copies and checks the available chains from `cursor` on: up to `end` in a split ring, and up
    /// to a full ring in a packed one. Returns the new value of `next_uncopied`.
    #[inline(never)]
    fn copy_chains<R: RingAccess>(
        &mut self,
        reader: &RingReader,
        ring: R,
        mut cursor: Cursor,
        end: Option<Cursor>,
    ) -> Option<Cursor> {
        let initial_count = self.pending.len();
        while R::FORMAT == RingFormat::Packed || Some(cursor) != end {
            let chain = self.pending.reserve_back(reader);
            let last = ring.walk_chain(cursor, chain);
            if R::FORMAT == RingFormat::Packed && last.is_none() {
                break;
            }
            cursor = chain.end?;
            let descriptor_count = chain.ring.len();
            reader.copy_table::<R>(chain, last?);
            if let Err(violation) = self.owners.acquire(R::FORMAT, chain) {
                self.log.record(violation);
                return None;
            }
            self.log.record_error(check_conformance(
                reader,
                R::FORMAT,
                chain,
                &mut self.expected_head,
            ));
            self.total_span +=
                if R::FORMAT == RingFormat::Split { 1 } else { descriptor_count as u64 };
            self.pending_descriptor_count += descriptor_count;
            self.pending.commit_back();
            if R::FORMAT == RingFormat::Packed && self.pending_descriptor_count > reader.size() {
                let message =
                    "the driver has come round to descriptors that the device has yet to take";
                self.log.record(Violation::new(rules::PACKED_DRIVER_OWNS, message));
                return None;
            }
        }
        self.available_count += (self.pending.len() - initial_count) as u64;
        if let Some(tracer) = &mut self.history.tracer {
            tracer.record_available(self.pending.iter_ids(initial_count));
        }
        self.max_pending_count = self.max_pending_count.max(self.pending.len());
        Some(cursor)
    }

    /// A driver may unlock its queue before it kicks, so `data` may be stale. Only a position that
    /// the ring has never reached is invalid.
    fn check_notification_data(&mut self, reader: &RingReader, data: Cursor) {
        let Some(actual) = self.next_uncopied else { return };
        let is_zero = data.0 == 0 && (1..=u16::MAX.into()).contains(&self.total_span);
        self.zero_kick_count = if is_zero { self.zero_kick_count.saturating_add(1) } else { 0 };
        let (position, start) = (data.position(), reader.initial_cursor().position());
        let (rule, is_valid, meaning) = match reader.format() {
            RingFormat::Split => (
                rules::NOTIFY_SPLIT,
                u64::from(data.0) <= self.total_span && self.zero_kick_count < 2,
                "the available index",
            ),
            RingFormat::Packed => (
                rules::NOTIFY_PACKED,
                position.offset() < reader.size()
                    && position.distance_from(start, reader.areas.size) as u64 <= self.total_span,
                "the next free slot, with the wrap counter in the top bit",
            ),
        };
        if !is_valid {
            self.log.record(violation!(
                rule,
                "a kick reports position {data:#x}, and the ring is at {actual:#x}",
                "with NOTIFICATION_DATA, a kick's upper 16 bits are {meaning}",
                data = data.0,
                actual = actual.0,
                meaning
            ));
        }
    }
}

#[inline(always)]
fn check_unchanged<R: RingAccess>(
    reader: &RingReader,
    ring: &R,
    chain: &ChainCopy,
    include_ring: bool,
    log: &mut Log,
) {
    if !reader.is_unchanged(ring, chain, include_ring) {
        report_change(reader, chain, include_ring, log);
    }
}

/// Moves `chain` to its entry of `held`, in exchange for that entry's allocations.
#[inline(never)]
fn hold_chain(reader: &RingReader, held: &mut Vec<(bool, ChainCopy)>, chain: &mut ChainCopy) {
    let index = usize::from(chain.id);
    if index >= held.len() {
        held.resize_with(index + 1, || (false, reader.create_chain()));
    }
    held[index].0 = true;
    mem::swap(&mut held[index].1, chain);
}

#[inline(always)]
fn release_chain(owners: &mut OwnerTable, format: RingFormat, chain: &mut ChainCopy) {
    owners.release(format, chain);
    if chain.ring.capacity() > MAX_RETAINED_DESCRIPTORS {
        cold_path();
        chain.ring = Vec::new();
    }
}

#[cold]
fn report_replaced_head(chain: &ChainCopy, new: u16) -> Violation {
    let (index, old) = (chain.start.0, chain.id);
    let message = format!("available entry {index} went from head {old} to {new} in flight");
    Violation::new(rules::CLEANUP_EXPOSED, message)
        .with_hint("a head goes in slot idx % size, and must be there before idx moves past it")
}

#[cold]
fn report_change(reader: &RingReader, chain: &ChainCopy, include_ring: bool, log: &mut Log) {
    let Some(change) = reader.find_change(chain, include_ring) else { return };
    let rule =
        violations::select_rule(chain.format, rules::CLEANUP_EXPOSED, rules::PACKED_DRIVER_OWNS);
    let violation =
        Violation::deferred(rule, (chain.format, chain.id, change), |&(format, id, change)| {
            let [old, new] =
                [change.old, change.new].map(|copy| copy.display(format, change.location));
            let advice = "fill a chain before offering it, and do not modify it until it is used";
            let message = format!("{} changed while chain {id} was in flight", change.location);
            (message, Some(format!("it was {old}\nit is  {new}\n{advice}")))
        });
    log.record(violation.at_descriptor(change.location.index));
}
