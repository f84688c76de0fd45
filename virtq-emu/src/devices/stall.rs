//! Finds out why a driver may be waiting for a queue that has nothing to serve.

use virtq::mem::Side;

use crate::queue::Cursor;
use crate::queue::check::{RingReader, hints};
use crate::queue::ring::RingView;
use crate::rules::{self, Violation};

/// The number of consecutive checks that must find an available request with no kick before the kick
/// counts as missed. A driver may legitimately delay a kick.
const MISSED_KICK_CHECKS: u32 = 100;

#[derive(Debug)]
pub(crate) struct StallDetector {
    /// It is withdrawn if the kick arrives.
    missed_kick: Option<Violation>,
    /// The likely reason that a kick found an empty ring.
    empty_ring_cause: Option<&'static str>,
    /// The likely reason that a driver does not react to its last completions.
    lost_interrupt_cause: Option<&'static str>,
    /// A split ring's available index when an interrupt was first suppressed.
    first_suppression_index: Option<u16>,
    /// The next kick may be the front end's, and so is no evidence that a request was submitted.
    ignores_next_kick: bool,
    /// The driver suppressed the interrupt for the latest completions.
    pub(crate) was_interrupt_suppressed: bool,
    /// The used position at which that was recorded.
    last_used: Cursor,
    was_kicked: bool,
    /// The number of consecutive checks that found an available request with no kick.
    unkicked_check_count: u32,
}

impl StallDetector {
    pub(super) fn new(next_used: Cursor) -> Self {
        Self {
            missed_kick: None,
            empty_ring_cause: None,
            lost_interrupt_cause: None,
            first_suppression_index: None,
            ignores_next_kick: false,
            was_interrupt_suppressed: false,
            last_used: next_used,
            was_kicked: false,
            unkicked_check_count: 0,
        }
    }

    /// Continues the `earlier` detector of a ring that was suspended at `next_used`. A resumed ring is
    /// polled, so no kick is overdue.
    #[cfg(vhost_user)]
    pub(super) fn resume(earlier: Option<Self>, next_used: Cursor) -> Self {
        match earlier.filter(|earlier| earlier.last_used == next_used) {
            Some(earlier) => Self { missed_kick: None, unkicked_check_count: 0, ..earlier },
            None => Self::new(next_used),
        }
    }

    /// QEMU kicks each ring as it starts it, when a driver may have filled descriptors in advance.
    #[cfg(vhost_user)]
    pub(crate) fn expect_initial_kick(&mut self, reader: &RingReader, next_available: Cursor) {
        self.ignores_next_kick = hints::diagnose_empty_ring(reader, next_available).is_some();
    }

    /// Whether the ring was kicked, and has never had a descriptor. That is legal, and DPDK does it.
    pub(crate) fn is_kicked_ring_zeroed(
        &self,
        reader: &RingReader,
        next_available: Cursor,
    ) -> bool {
        self.was_kicked
            && next_available == reader.initial_cursor()
            && !reader.is_available(next_available)
            && hints::has_no_descriptor(reader)
    }

    pub(crate) fn missed_kick(&self) -> Option<&Violation> {
        self.missed_kick.as_ref()
    }

    /// Describes a stall that violates no rule: its symptom, and its likely cause.
    pub(crate) fn describe_stall(&self) -> Option<String> {
        let (symptom, cause) = match (self.empty_ring_cause, self.lost_interrupt_cause) {
            (Some(cause), _) => ("it was kicked, and nothing is offered", cause),
            (_, Some(cause)) => {
                ("nothing was offered after a completion that raised no interrupt", cause)
            }
            _ => return None,
        };
        Some(format!("{symptom}\n  {cause}"))
    }

    /// Whether a request with no kick has been found, and its kick is not yet overdue.
    #[cfg(vhost_user)]
    pub(crate) fn is_kick_pending(&self) -> bool {
        (1..MISSED_KICK_CHECKS).contains(&self.unkicked_check_count)
    }

    pub(super) fn record_kick(&mut self) {
        self.was_kicked |= !std::mem::take(&mut self.ignores_next_kick);
        (self.unkicked_check_count, self.missed_kick) = (0, None);
        (self.empty_ring_cause, self.lost_interrupt_cause) = (None, None);
    }

    /// Records whether the completions up to `next_used` raise an interrupt. Returns `false` if none
    /// of them is new.
    #[inline]
    pub(super) fn record_interrupt(
        &mut self,
        reader: &RingReader,
        next_used: Cursor,
        is_raised: bool,
    ) -> bool {
        if std::mem::replace(&mut self.last_used, next_used) == next_used {
            return false;
        }
        self.was_interrupt_suppressed = !is_raised;
        if self.first_suppression_index.is_none() && !is_raised {
            self.first_suppression_index = Some(read_available_index(reader));
        }
        true
    }

    /// Checks for a driver that waits for an interrupt that its `used_event` suppresses. A driver that
    /// has submitted a request after a completion with no interrupt is polling.
    pub(super) fn check_event_index(&mut self, reader: &RingReader) {
        let is_waiting = self.was_interrupt_suppressed
            && self.first_suppression_index == Some(read_available_index(reader));
        self.lost_interrupt_cause =
            hints::diagnose_unused_event_index(reader).filter(|_| is_waiting);
    }

    /// Checks a ring that the device is not polling. `annotate` adds the ring's state to a violation.
    pub(super) fn check_ring(
        &mut self,
        reader: &RingReader,
        next_available: Cursor,
        annotate: impl FnOnce(Violation) -> Violation,
    ) {
        if reader.is_available(next_available) {
            self.unkicked_check_count = self.unkicked_check_count.saturating_add(1);
            if self.unkicked_check_count == MISSED_KICK_CHECKS {
                self.missed_kick = Some(annotate(self.describe_missed_kick(reader)));
            }
        } else {
            let cause = hints::diagnose_empty_ring(reader, next_available);
            self.empty_ring_cause = cause.filter(|_| self.was_kicked);
            (self.unkicked_check_count, self.missed_kick) = (0, None);
        }
    }

    fn describe_missed_kick(&self, reader: &RingReader) -> Violation {
        let (message, hint) = if self.was_kicked {
            (
                "requests were offered after the device asked for a kick, and none came",
                format!(
                    "{}\na kick's value is the queue's index, and not a descriptor's; on MMIO, write 32 bits to QueueNotify",
                    hints::describe_kick_condition(reader)
                ),
            )
        } else {
            (
                "requests are offered, and the queue has never been kicked",
                "after offering, and after DRIVER_OK for what was offered before it, write the \
                 queue's index to its doorbell (QueueNotify on MMIO)"
                    .to_owned(),
            )
        };
        Violation::new(rules::QUEUE_KICK, message).with_hint(hint)
    }
}

/// Returns 0 for a packed ring, which has no index.
fn read_available_index(reader: &RingReader) -> u16 {
    match &reader.view {
        RingView::Split(ring) => ring.index(Side::Driver),
        RingView::Packed(_) => 0,
    }
}
