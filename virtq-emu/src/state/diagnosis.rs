//! Reports on a device: the driver's violations, and why it may be waiting.

use std::fmt::{self, Formatter};

use super::device::DeviceState;
use super::negotiation::PendingReset;
use crate::devices::StallDetector;
use crate::rules::Violation;
use crate::rules::handshake::{diagnose_status, format_status};

/// A read-only view of a device.
#[derive(Clone, Copy)]
pub(crate) struct Diagnosis<'a> {
    state: &'a DeviceState,
    pending_kicks: u64,
    overdue: &'a [Violation],
}

impl<'a> Diagnosis<'a> {
    /// `pending_kicks` has a bit for each queue whose kick has not been delivered. `overdue` has the
    /// violations that the driver can still withdraw, other than missed kicks.
    pub(crate) fn new(
        state: &'a DeviceState,
        pending_kicks: u64,
        overdue: &'a [Violation],
    ) -> Self {
        Self { state, pending_kicks, overdue }
    }

    fn is_kick_pending(self, index: usize) -> bool {
        self.pending_kicks >> index & 1 == 1
    }

    fn stall_detectors(self) -> impl Iterator<Item = (usize, &'a StallDetector)> {
        let queues =
            self.state.queues.iter().filter(move |&(index, _)| !self.is_kick_pending(index));
        queues.map(|(index, queue)| (index, &queue.stall_detector))
    }

    /// The log, and then the overdue kicks and responses. Those enter the log only at a reset, since they may still
    /// arrive.
    pub(crate) fn violations(self) -> impl Iterator<Item = &'a Violation> {
        let missed_kicks =
            self.stall_detectors().filter_map(|(_, detector)| detector.missed_kick());
        self.state.log.entries().iter().chain(missed_kicks).chain(self.overdue)
    }

    /// Whether anything since the last completed request could explain a hang.
    pub(super) fn has_hang_cause(self) -> bool {
        let DeviceState { log, negotiation, preset, queues, .. } = self.state;
        log.entries().len() != self.state.log_len_at_progress
            || negotiation.needs_reset()
            || negotiation.pending_reset == Some(PendingReset::ENDLESS)
            || preset.as_ref().is_some_and(|preset| preset.has_new_messages())
            || self.pending_kicks != 0
            || !self.overdue.is_empty()
            || self.stall_detectors().any(|(_, detector)| {
                detector.missed_kick().is_some() || detector.describe_stall().is_some()
            })
            || queues.iter().any(|(_, queue)| queue.is_halted)
    }

    /// The full report, with no blank line. It reads guest memory only if `draws_rings` is set.
    pub(super) fn format_report(self, draws_rings: bool) -> String {
        let report = fmt::from_fn(|f| {
            self.write_summary(f)?;
            let drawn_mask = self.write_violations(f)?;
            self.write_queues(f, !drawn_mask, draws_rings)
        });
        report.to_string()
    }

    fn write_summary(self, f: &mut Formatter<'_>) -> fmt::Result {
        let DeviceState { device, negotiation, injector, preset, request_count, .. } = self.state;
        let (device_type, interface) = (device.device_type(), negotiation.interface);
        let (status, features) =
            (self.state.visible_status(), negotiation.accepted.display(device_type));
        write!(f, "{device_type} device on {interface:?}, status {}", format_status(status))?;
        write!(f, ", features {features}, requests served {request_count}")?;
        if !status.is_empty()
            && !negotiation.needs_reset()
            && let Some(cause) = diagnose_status(status, self.state.queues.ready_mask != 0)
        {
            write!(f, "\n{cause}")?;
        }
        if !injector.injected_faults.is_empty() {
            let faults: Vec<_> = injector.injected_faults.iter().map(ToString::to_string).collect();
            write!(
                f,
                "\nthe device is hostile, and has shown these faults: {}",
                faults.join(", ")
            )?;
        }
        let mut messages = preset.iter().flat_map(|preset| preset.messages());
        messages.try_for_each(|message| write!(f, "\n{message}"))
    }

    /// Draws each ring at its first violation, and where it stopped the device. Returns the mask of
    /// the queues that were drawn.
    fn write_violations(self, f: &mut Formatter<'_>) -> Result<u64, fmt::Error> {
        let mut drawn_mask = 0;
        for violation in self.violations() {
            write!(f, "\n{violation}")?;
            if violation.is_fatal() {
                write!(f, "\n  the device stopped here, and set NEEDS_RESET")?;
            }
            if let (Some(drawing), Some(queue)) = (violation.drawing(), violation.queue())
                && let bit = 1u64.unbounded_shl(queue.0.into())
                && (violation.is_fatal() || drawn_mask & bit == 0)
            {
                write_drawing(f, drawing)?;
                write_drawing(f, violation.history().unwrap_or_default())?;
                drawn_mask |= bit;
            }
        }
        Ok(drawn_mask)
    }

    /// Explains why each queue may be waiting, and lists the history of those in `mask`, after their
    /// ring if `draws_rings` is set.
    fn write_queues(self, f: &mut Formatter<'_>, mask: u64, draws_rings: bool) -> fmt::Result {
        for (index, detector) in self.stall_detectors() {
            if let Some(stall) = detector.describe_stall() {
                write!(f, "\nqueue {index}: {stall}")?;
            }
        }
        for (index, queue) in self.state.queues.iter() {
            if self.is_kick_pending(index) {
                write!(
                    f,
                    "\nqueue {index}: it was kicked, and the device has not been polled since\n  if nothing \
                     steps the machine, call `step` in the driver's wait, or use `Machine::threaded`"
                )?;
            }
            if queue.stall_detector.was_interrupt_suppressed {
                write!(
                    f,
                    "\nqueue {index}: its last completion raised no interrupt, since the driver had \
                     asked for none\n  a driver that sleeps must ask first; with EVENT_IDX, each time"
                )?;
            }
            if draws_rings
                && queue
                    .stall_detector
                    .is_kicked_ring_zeroed(&queue.reader, queue.queue.next_available())
            {
                write!(
                    f,
                    "\nqueue {index}: it was kicked, and no descriptor is filled\n  if the driver has \
                     submitted a request, the queue's addresses are wrong: they point at zeroed memory"
                )?;
            }
            let (drawing, history) =
                (draws_rings.then(|| queue.draw_ring()), queue.format_history());
            if mask >> index & 1 == 1 && (drawing.is_some() || history.is_some()) {
                write!(f, "\nqueue {index} is now")?;
                drawing.iter().chain(&history).try_for_each(|text| write_drawing(f, text))?;
            }
        }
        Ok(())
    }
}

fn write_drawing(f: &mut Formatter<'_>, drawing: &str) -> fmt::Result {
    drawing.lines().try_for_each(|line| write!(f, "\n  | {line}"))
}
