//! Checks a split ring's indices and newest used entry, and determines which side made them invalid.
//!
//! The distance between the two indices shows only that one is wrong. The device's own position lies
//! between them, so it shows which. Without it, only the contents of the rings can.

use virtq::mem::{AtomicAccess, Side, SplitRing};
use virtq::wire::Features;
use virtq::wire::split::NO_NOTIFY;

use super::backlog::Defect;
use super::types::{Finding, Subject, Suspect};
use crate::queue::check::hints::check_exchanged_areas;
use crate::queue::check::reader::RingReader;
use crate::queue::ring::Cursor;
use crate::rules::{self, Violation, violations};

type Ring = SplitRing<AtomicAccess>;

const USED_INDEX_RULE: &str = "[split.used-idx, virtio 1.4 §2.7.8]";

/// Fails if the indices cannot be used to find the chains in flight.
pub(super) fn check_indices(
    reader: &RingReader,
    ring: &Ring,
    subject: &Subject,
) -> Result<(), Defect> {
    let (available, used) = (ring.index(Side::Driver), ring.index(Side::Device));
    let (size, next) = (reader.size(), subject.progress.map(|progress| progress.next));
    let is_within_ring = |from: u16, to: u16| usize::from(to.wrapping_sub(from)) <= size;
    let report_driver =
        |from| Defect::Driver(violations::invalid_available_index(from, available, size, 0));
    let report_finding = |suspect, message: String, hint: &str| {
        Defect::Other(Finding { suspect, message, hint: hint.into() })
    };

    // A device that has taken a chain, or written a used length, has found a real available ring.
    if next.map_or(ring.used(0).len.get() == 0, |next| next == 0) {
        check_exchanged_areas(reader).map_err(Defect::Driver)?;
    }
    let invalid_id_count =
        (0..size).filter(|&slot| ring.used(slot).id.get() >= size as u32).count();
    let is_garbage = invalid_id_count > size.div_ceil(2);
    // A device overwrites the used ring's flags when it suppresses kicks.
    let flags = ring.flags(Side::Device).max(ring.flags(Side::Driver));
    if is_garbage && flags > NO_NOTIFY {
        let message = format!("a ring has flags {flags:#x}, and the used entries have invalid ids");
        let violation = Violation::new(rules::SPLIT_USED_INIT, message);
        return Err(Defect::Driver(
            violation.with_hint("zero a queue's memory before enabling the queue"),
        ));
    }
    if let Some(written) = subject.next_used.filter(|&written| written != used) {
        let message = format!("the used index is {used}, and the device left it at {written}");
        return Err(Defect::Driver(Violation::new(rules::SPLIT_USED_OWNER, message).with_hint(
            "zero the used ring before enabling the queue, and then write nothing to it until a reset",
        )));
    }

    let is_pristine = (0..size).all(|slot| ring.used(slot) == Default::default());
    let is_used_invalid = match next {
        Some(next) => !is_within_ring(used, next) && subject.next_used.is_none(),
        None => false,
    };
    // An index that has wrapped has passed every entry.
    let has_moved_back =
        subject.is_stalled && subject.has_back_end && is_pristine && used > available;
    if let Some(next) = next
        && is_within_ring(next, available)
        && (is_used_invalid || has_moved_back)
    {
        let message = format!(
            "the used index is {used}, and the device has taken requests only up to {next}  \
             {USED_INDEX_RULE}"
        );
        return Err(if is_garbage {
            let hint = "either the driver did not zero the used ring, or the device corrupted it";
            report_finding(Suspect::Unknown, message, hint)
        } else {
            let hint = format!(
                "the available index, {available}, agrees with the device's position; the used index \
                 advances by 1 for each completed request"
            );
            report_finding(Suspect::Device, message, &hint)
        });
    }
    if is_within_ring(used, available) && !is_used_invalid {
        return match next {
            Some(next) if !is_within_ring(next, available) => Err(report_driver(next)),
            _ => Ok(()),
        };
    }

    let is_driver_at_fault = match next {
        Some(next) => {
            subject.next_used.is_some() || !is_used_invalid && !is_within_ring(next, available)
        }
        None => {
            let is_modulo_size = usize::from(available.max(used)) <= size && !is_pristine;
            let is_swapped = is_within_ring(used, available.swap_bytes()) && available != 0;
            used == 0 || is_modulo_size || is_swapped
        }
    };
    Err(if is_driver_at_fault {
        report_driver(used)
    } else {
        let message = format!(
            "the available index is {available} and the used index is {used}, in a queue of {size}"
        );
        let hint = "the driver broke split.avail-idx, or the device broke split.used-idx; log the \
                    values that the driver writes";
        report_finding(Suspect::Unknown, message, hint)
    })
}

/// Detects a newest used entry whose id cannot be the head of a request.
pub(super) fn check_used_id(
    reader: &RingReader,
    ring: &Ring,
    subject: &Subject,
) -> Option<Finding> {
    let (available, used) = (ring.index(Side::Driver), ring.index(Side::Device));
    let (size, index) = (reader.size(), used.checked_sub(1)?);
    let entry = ring.used(index.into());
    // An in-order device skips all but one of a batch's entries.
    if subject.has_feature(Features::IN_ORDER) || entry == Default::default() {
        return None;
    }
    let id = entry.id.get();
    if (0..size).any(|slot| u32::from(ring.available(slot)) == id) {
        return None;
    }
    // The available ring has lost the head of a request that a whole ring of others overtook. Such a
    // request has descriptors of its own, which are cleared no sooner than theirs.
    let has_every_head = usize::from(available) <= size
        && (available.into()..size).all(|slot| ring.used(slot) == Default::default());
    let newest = reader.read_direct_chain(Cursor(available.wrapping_sub(1)));
    let is_filled =
        |index: usize| reader.read_descriptor(index).is_some_and(|descriptor| descriptor.len != 0);
    let is_impossible = newest.iter().any(|(location, _)| u32::from(location.index) == id)
        || is_filled(newest.id.into()) && !is_filled(id as usize);
    let problem = if id >= size as u32 {
        format!("in a queue of {size}")
    } else if has_every_head || subject.is_stalled && is_impossible {
        "which is the head of no request".into()
    } else {
        return None;
    };
    let (suspect, hint) = match subject.next_used {
        None => (Suspect::Device, "a device returns the head that it read from the available ring"),
        Some(_) => (Suspect::Unknown, "check that nothing in the guest overwrites the rings"),
    };
    let message =
        format!("used entry {index} has id {id}, {problem}  [queue.used-id, virtio 1.4 §2.7.8]");
    Some(Finding { suspect, message, hint: hint.into() })
}
