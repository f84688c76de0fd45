//! Finds the chains of a split ring that are in flight.
//!
//! The indices give their number. They are the newest available chains only if the device completes
//! in order; otherwise they are inferred from the older entries of the available and used rings.

use std::collections::HashMap;

use virtq::mem::{AtomicAccess, Side, SplitRing};
use virtq::wire::{DescriptorFlags, Features};

use super::backlog::{Backlog, Candidate, Certainty, Defect};
use super::indices::{check_indices, check_used_id};
use super::types::Subject;
use crate::queue::check::reader::RingReader;
use crate::queue::ring::Cursor;

/// The number of in-order completions after which the device is presumed to complete in order.
const MIN_IN_ORDER_COMPLETIONS: usize = 3;

pub(super) fn find_backlog(
    reader: &RingReader,
    ring: &SplitRing<AtomicAccess>,
    subject: &Subject,
) -> Backlog {
    let (available, used) = (ring.index(Side::Driver), ring.index(Side::Device));
    let (count, size) = (available.wrapping_sub(used), reader.size());
    let is_zero = |slot: usize| ring.used(slot) == Default::default();
    let mut backlog = Backlog {
        outstanding_count: count.into(),
        candidates: Vec::new(),
        next_used: Cursor(used),
        next_available: Cursor(available),
        is_unused: (available, used) == (0, 0) && (0..size).all(is_zero),
        defect: None,
        note: None,
    };
    let defect = check_indices(reader, ring, subject).err();
    backlog.defect = defect.or_else(|| check_used_id(reader, ring, subject).map(Defect::Other));
    if backlog.defect.is_some() {
        return Backlog { outstanding_count: 0, ..backlog };
    }

    let is_before_wrap = used <= available
        && usize::from(available) <= size
        && (available.into()..size).all(is_zero);
    let completed_count = if is_before_wrap { used } else { size as u16 - count };
    let first_index = used.wrapping_sub(completed_count);
    let iter_indices =
        |count: u16| (0..count).map(move |offset| usize::from(first_index.wrapping_add(offset)));
    let history = History {
        heads: iter_indices(completed_count + count).map(|index| ring.available(index)).collect(),
        used_ids: iter_indices(completed_count).map(|index| ring.used(index).id.get()).collect(),
    };
    let newest = history.used_ids.len()..history.heads.len();
    let mark_certain = |offset| (offset, Certainty::InFlight);
    let untaken_count =
        subject.progress.map_or(0, |progress| available.wrapping_sub(progress.next));
    let inferred: Vec<_> = if subject.has_feature(Features::IN_ORDER) || untaken_count == count {
        newest.clone().map(mark_certain).collect()
    } else {
        let (has_shared, has_other) = scan_descriptors(reader, &history.heads[newest.clone()]);
        // An in-order device may complete a batch with one used entry, and skip the others.
        let has_gaps = (1..used.into()).any(is_zero);
        match history.find_unmatched() {
            Some(offsets) if is_before_wrap && !has_gaps => {
                offsets.into_iter().map(mark_certain).collect()
            }
            _ if !has_other || !has_shared && history.is_in_order() => {
                newest.clone().map(mark_certain).collect()
            }
            offsets => history.assess(offsets.unwrap_or_else(|| newest.clone().collect()), ring),
        }
    };

    // The chains that the device has not taken are in flight, and so is the one that it failed on.
    let failed_count = u16::from(subject.progress.is_some_and(|progress| progress.has_failed));
    let first_known =
        newest.end - usize::from(untaken_count.saturating_add(failed_count).min(count));
    // A back end that moves its used index back makes completed chains look as if they were in flight.
    let oldest_entry = ring.used(used.into());
    let may_have_moved_back = subject.has_back_end
        && count > 1
        && oldest_entry != Default::default()
        && oldest_entry.id.get() == u32::from(ring.available(used.into()));
    let limit_certainty = |(offset, certainty)| match certainty {
        Certainty::InFlight if may_have_moved_back => (offset, Certainty::RingOnly),
        _ => (offset, certainty),
    };
    let earlier =
        inferred.into_iter().filter(|&(offset, _)| offset < first_known).map(limit_certainty);
    let all = earlier.chain((first_known..newest.end).map(mark_certain));
    backlog.candidates.extend(all.map(|(offset, certainty)| Candidate {
        start: Cursor(first_index.wrapping_add(offset as u16)),
        certainty,
        is_untaken: untaken_count <= count && newest.end - offset <= untaken_count.into(),
    }));
    backlog
}

/// The entries of the available and used rings from one index on. Offsets count from that index.
struct History {
    heads: Vec<u16>,
    used_ids: Vec<u32>,
}

impl History {
    fn is_in_order(&self) -> bool {
        self.used_ids.len() >= MIN_IN_ORDER_COMPLETIONS
            && self.used_ids.iter().zip(&self.heads).all(|(&id, &head)| id == u32::from(head))
    }

    /// Returns the offsets of the heads that no used entry matches, or `None` if some used entry
    /// matches no head.
    fn find_unmatched(&self) -> Option<Vec<usize>> {
        let mut used_counts = HashMap::<u32, usize>::new();
        self.used_ids.iter().for_each(|&id| *used_counts.entry(id).or_default() += 1);
        let is_unmatched = |&offset: &usize| match used_counts.get_mut(&self.heads[offset].into()) {
            Some(count @ 1..) => {
                *count -= 1;
                false
            }
            _ => true,
        };
        let offsets: Vec<_> = (0..self.heads.len()).filter(is_unmatched).collect();
        (offsets.len() == self.heads.len() - self.used_ids.len()).then_some(offsets)
    }

    /// Adds its certainty to each of `offsets`. A chain is in flight for certain if it lies past the
    /// used index, and no used entry that could be its own names its head.
    fn assess(
        &self,
        offsets: Vec<usize>,
        ring: &SplitRing<AtomicAccess>,
    ) -> Vec<(usize, Certainty)> {
        let (completed_count, size) = (self.used_ids.len(), ring.descriptors().entries());
        let used = usize::from(ring.index(Side::Device));
        // For each id, how far before the used index it was last completed.
        let ages: HashMap<_, _> =
            (1..=size).rev().map(|age| (ring.used(used.wrapping_sub(age)).id.get(), age)).collect();
        let assess_offset = |offset: usize| {
            let age = ages.get(&self.heads[offset].into());
            let is_certain = offset >= completed_count
                && age.is_none_or(|age| offset - completed_count + age >= size);
            (offset, if is_certain { Certainty::InFlight } else { Certainty::Unknown })
        };
        offsets.into_iter().map(assess_offset).collect()
    }
}

/// Returns whether the chains at `heads` share a descriptor, and whether any other descriptor is
/// filled, so that an older chain could be in flight instead of one of them. It visits each
/// descriptor once, however the chains overlap.
fn scan_descriptors(reader: &RingReader, heads: &[u16]) -> (bool, bool) {
    let (mut owners, mut has_shared) = (vec![None; reader.size()], false);
    for (chain, &head) in heads.iter().enumerate() {
        let mut index = usize::from(head);
        while let Some(descriptor) = reader.read_descriptor(index) {
            let owner = owners[index].replace(chain);
            has_shared |= owner.is_some_and(|owner| owner != chain);
            if owner.is_some() || !descriptor.has_flag(DescriptorFlags::NEXT) {
                break;
            }
            index = descriptor.link.into();
        }
    }
    let is_filled =
        |index| reader.read_descriptor(index).is_some_and(|descriptor| descriptor.len != 0);
    (has_shared, (0..reader.size()).any(|index| owners[index].is_none() && is_filled(index)))
}
