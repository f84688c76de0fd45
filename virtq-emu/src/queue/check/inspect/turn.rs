//! Determines which side a queue is waiting for, and why a stalled queue does not move.

use std::mem;

use virtq::mem::Side;
use virtq::wire::RingFormat;

use super::backlog::{Backlog, Candidate, Defect};
use super::checker::ChainValidity;
use super::types::{Finding, Inspection, Progress, Subject, Suspect, Turn};
use crate::queue::check::hints::{
    describe_kick_condition, diagnose_empty_ring, diagnose_unused_event_index,
};
use crate::queue::check::reader::RingReader;
use crate::queue::ring::{Cursor, RingView};
use crate::rules::{self, Violation};

/// Sets `turn` and `reason`, and reports a missing kick, a stall and suppressed interrupts.
pub(super) fn determine_turn(
    reader: &RingReader,
    subject: &Subject,
    backlog: &Backlog,
    validity: ChainValidity,
    inspection: &mut Inspection,
) {
    let (outstanding, is_idle) =
        (format_count(inspection.outstanding), inspection.outstanding == 0);
    let untaken_count = inspection.untaken.unwrap_or(0);
    let held_count = inspection.outstanding.saturating_sub(untaken_count);
    let needs_kick =
        |candidate: &Candidate| needs_notification(reader, Side::Device, candidate.start);
    let first_untaken = backlog.iter_untaken().next();
    let is_overdue =
        subject.progress.is_some_and(|progress| progress.is_overdue && !progress.is_busy)
            && held_count == 0
            && first_untaken.is_some_and(needs_kick);
    let is_packed = subject.format == RingFormat::Packed;
    // The rest of a completed packed chain can look like a request.
    let is_estimate = is_packed
        && subject.next_used.is_none()
        && !backlog.candidates.iter().any(Candidate::is_certain);
    let mut may_lack_kick = false;

    (inspection.turn, inspection.reason) = match (subject.progress, &backlog.defect) {
        (Some(Progress { has_failed: true, .. }), _) => {
            (Turn::Driver, "the device has stopped over an error, and needs a reset".into())
        }
        (_, Some(Defect::Driver(_))) => {
            (Turn::Driver, "the device can take nothing from the ring as it is".into())
        }
        (_, Some(Defect::Other(Finding { suspect: Suspect::Device, .. }))) => {
            (Turn::Device, "it has corrupted the ring, and only a reset recovers the queue".into())
        }
        (_, Some(Defect::Other(_))) => {
            (Turn::Driver, "the ring is corrupt, and only a reset recovers the queue".into())
        }
        _ if inspection.is_zeroed => {
            (Turn::Driver, "it has offered nothing yet, or the queue's addresses are wrong".into())
        }
        _ if backlog.is_unused => (Turn::Driver, "it has offered nothing yet".into()),
        (None, _) if is_idle && is_packed => (
            Turn::Driver,
            "the device seems to have completed all that was offered; a packed ring can hide a \
             request that was overtaken, or that has the id of the last completion"
                .into(),
        ),
        _ if is_idle => (Turn::Driver, "the device has completed all that was offered".into()),
        (Some(_), _) if validity == ChainValidity::Invalid => {
            (Turn::Driver, "it has offered an invalid request, at which a device may stop".into())
        }
        _ if is_overdue => {
            let untaken = format_count(untaken_count);
            let message = format!("the device asked for a kick, and got none for {untaken}");
            let hint = format!(
                "write the queue's index, counted from 0, to its doorbell (on MMIO, 32 bits to \
                 QueueNotify)\n{}",
                describe_kick_condition(reader)
            );
            inspection.violations.push(Violation::new(rules::QUEUE_KICK, message).with_hint(hint));
            (Turn::Driver, "the device is waiting for a kick".into())
        }
        (Some(_), _) if subject.is_stalled && !is_estimate => {
            inspection.findings.push(describe_stall(held_count, untaken_count, validity));
            (Turn::Device, format!("it has stalled with {outstanding} outstanding"))
        }
        _ if is_estimate => {
            may_lack_kick =
                subject.progress.is_none() && backlog.candidates.first().is_some_and(needs_kick);
            (Turn::Device, format!("{outstanding} may be outstanding, which the ring cannot show"))
        }
        // QEMU cannot tell whether a back end is still running.
        (Some(_), _) if untaken_count == 0 && subject.has_back_end => {
            (Turn::Device, format!("it has taken {outstanding}, with no completion yet"))
        }
        (Some(_), _) if untaken_count == 0 => {
            (Turn::Device, format!("it is working on {outstanding}"))
        }
        (Some(_), _) => {
            may_lack_kick = first_untaken.is_some_and(needs_kick);
            (Turn::Device, format!("{outstanding} outstanding, {untaken_count} not taken yet"))
        }
        (None, _) => {
            may_lack_kick = backlog.candidates.first().is_some_and(needs_kick);
            (Turn::Device, format!("{outstanding} outstanding"))
        }
    };
    if may_lack_kick && inspection.violations.is_empty() {
        inspection.reason += "; unless the device is waiting for input, check that it was kicked";
    }
    if backlog.defect.is_none() {
        diagnose_waiting_driver(reader, subject, backlog, inspection);
    }
}

fn format_count(count: usize) -> String {
    format!("{count} request{}", if count == 1 { "" } else { "s" })
}

/// Describes a stall that neither a violation nor a missing kick explains.
fn describe_stall(held_count: usize, untaken_count: usize, validity: ChainValidity) -> Finding {
    let message = match held_count {
        0 => format!("the device leaves {} in the ring", format_count(untaken_count)),
        _ => format!("the device has taken {}, and completes nothing", format_count(held_count)),
    };
    let (suspect, hint) = match (validity, held_count) {
        (ChainValidity::Uncertain, _) => (
            Suspect::Unknown,
            "either the chain in the note is in flight and invalid, or it is complete and the device \
             has not reported that correctly",
        ),
        (_, 0) => (
            Suspect::Unknown,
            "it has seen them or suppressed kicks: either it has stopped or is blocked on the host, \
             or the driver wrote to the device area",
        ),
        _ => (
            Suspect::Device,
            "the chains are valid, so it has stopped or is blocked on the host; see its log",
        ),
    };
    Finding { suspect, message, hint: hint.into() }
}

/// Reports why the driver may be waiting for a device that owes it nothing. A driver that polls leaves
/// the same ring, so a cause is a finding only with further evidence, and otherwise a note.
fn diagnose_waiting_driver(
    reader: &RingReader,
    subject: &Subject,
    backlog: &Backlog,
    inspection: &mut Inspection,
) {
    let (cause, message) = if backlog.is_unused {
        // Drivers of other devices fill their descriptors in advance, as may one with a fixed header.
        let has_request = subject.request_validator.is_some()
            && (0..2).all(|index| reader.read_descriptor(index).is_some_and(|copy| copy.len != 0));
        let cause = diagnose_empty_ring(reader, backlog.next_available);
        (cause.map(String::from), has_request.then_some("a request is written and never offered"))
    } else if let Some(cause) = diagnose_unused_event_index(reader) {
        // Without an interrupt, a driver that sleeps cannot have gone past one ring of requests.
        let is_asleep = subject.is_interrupt_acknowledged
            && usize::from(backlog.next_available.0) <= reader.size() + 1;
        (
            Some(cause.into()),
            is_asleep.then_some("the driver handled one interrupt, and gets no more"),
        )
    } else {
        let cause = "the driver has asked for no interrupt at the next completion; it must ask before \
                     it sleeps, and with EVENT_IDX each time";
        let is_suppressed = !needs_notification(reader, Side::Driver, backlog.next_used);
        let cause = is_suppressed.then(|| cause.into());
        (cause.or_else(|| diagnose_first_reuse(reader, subject, backlog)), None)
    };
    match (cause, message.filter(|_| subject.is_stalled)) {
        (Some(hint), Some(message)) => {
            inspection.findings.push(Finding {
                suspect: Suspect::Driver,
                message: message.into(),
                hint,
            });
        }
        (cause, _) => inspection.notes.extend(cause),
    }
}

/// Detects a split ring that is idle exactly where its driver must first reuse a ring entry or a
/// descriptor. A correct driver can be idle there by chance.
fn diagnose_first_reuse(
    reader: &RingReader,
    subject: &Subject,
    backlog: &Backlog,
) -> Option<String> {
    let (request_count, size) = (backlog.next_available.0, reader.size());
    if subject.format != RingFormat::Split
        || !subject.is_stalled
        || backlog.outstanding_count != 0
        || !(1..=size).contains(&request_count.into())
    {
        return None;
    }
    if usize::from(request_count) == size {
        return Some(format!(
            "the queue is idle after exactly {size} requests, its size\nif the guest is hung, check \
             that the driver's copy of the used index wraps at 65536, and that it reads slot index % size"
        ));
    }
    // It stops at the first shared descriptor, so it visits at most two tables' worth.
    let (mut is_taken, mut free_count, mut chain_len) = (vec![false; size], size, 0);
    for index in 0..request_count {
        chain_len = 0;
        for (location, descriptor) in reader.read_direct_chain(Cursor(index)).iter_ring() {
            let was_taken = mem::replace(is_taken.get_mut(usize::from(location.index))?, true);
            if was_taken || descriptor.len == 0 {
                return None;
            }
            (free_count, chain_len) = (free_count - 1, chain_len + 1);
        }
    }
    (free_count < chain_len).then(|| {
        format!(
            "no descriptor has been reused, and the {free_count} that remain are too few for another \
             chain of {chain_len}\nif the guest is hung, check that the driver frees each chain when it \
             completes"
        )
    })
}

/// Whether `side` has enabled a notification for the entry at `cursor`.
fn needs_notification(reader: &RingReader, side: Side, cursor: Cursor) -> bool {
    match &reader.view {
        RingView::Split(ring) => ring.needs_notification(side, cursor.0.wrapping_add(1), 1),
        RingView::Packed(ring) => {
            ring.needs_notification(side, cursor.position().next(ring.size()), 1)
        }
    }
}
