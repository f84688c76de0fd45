//! The rules for a ring's control fields: flags, event suppression, and the AVAIL and USED marks.

use virtq::mem::Side;
use virtq::wire::packed::{EventSuppress, Position};
use virtq::wire::split::NO_NOTIFY;
use virtq::wire::{DescriptorFlags, Features};

use super::hints::check_exchanged_areas;
use super::reader::RingReader;
use crate::queue::ring::RingView;
use crate::rules::{self, Rule, Violation, violation};

pub(super) const AVAIL_USED: DescriptorFlags = DescriptorFlags::AVAIL.union(DescriptorFlags::USED);

/// Checks the fields with which the driver suppresses interrupts.
#[inline(always)]
pub(super) fn check_suppression(reader: &RingReader) -> Result<(), Violation> {
    let has_event_index = reader.features.contains(Features::EVENT_IDX);
    match &reader.view {
        RingView::Split(ring) => {
            let flags = ring.flags(Side::Driver);
            let hint = match flags {
                0 => return Ok(()),
                NO_NOTIFY if !has_event_index => return Ok(()),
                NO_NOTIFY => "with EVENT_IDX they stay 0, and used_event asks for interrupts",
                _ => "they are 0 or 1; the ring starts with le16 flags, and idx comes second",
            };
            Err(report_available_flags(flags, hint))
        }
        RingView::Packed(ring) => {
            let event = ring.event(Side::Driver);
            let (mode, offset) = (event.flags.get(), event.off_wrap.get() & 0x7fff);
            let hint = match mode {
                EventSuppress::ENABLE | EventSuppress::DISABLE => return Ok(()),
                EventSuppress::DESC if !has_event_index => "mode 2 needs EVENT_IDX",
                EventSuppress::DESC if usize::from(offset) < reader.size() => return Ok(()),
                EventSuppress::DESC => "the offset is a slot of the ring",
                _ => "the mode is 0, 1 or 2, in the second le16",
            };
            Err(report_driver_event(mode, offset, hint))
        }
    }
}

#[cold]
fn report_available_flags(flags: u16, hint: &'static str) -> Violation {
    violation!(
        rules::SPLIT_FLAG_VALUES,
        "the available ring's flags are {flags:#x}",
        "{hint}",
        flags,
        hint
    )
}

#[cold]
fn report_driver_event(mode: u16, offset: u16, hint: &'static str) -> Violation {
    violation!(
        rules::PACKED_EVENT_DESC,
        "the driver's event word has mode {mode} and offset {offset}",
        "{hint}",
        mode,
        offset,
        hint
    )
}

/// Checks that the device area is zeroed, before the device has written to it.
pub(super) fn check_zeroed(reader: &RingReader) -> Result<(), Violation> {
    let (rule, message) = match &reader.view {
        RingView::Split(ring) => match (ring.flags(Side::Device), ring.index(Side::Device)) {
            (0, 0) => return Ok(()),
            _ if let Err(violation) = check_exchanged_areas(reader) => return Err(violation),
            (flags, index) => (
                rules::SPLIT_USED_INIT,
                format!("the used ring starts with flags {flags:#x} and idx {index}"),
            ),
        },
        RingView::Packed(ring) => match ring.event(Side::Device).flags.get() {
            EventSuppress::ENABLE => return Ok(()),
            mode => (
                rules::PACKED_EVENT_AREAS,
                format!("the device's event word starts with mode {mode:#x}"),
            ),
        },
    };
    Err(Violation::new(rule, message).with_hint("zero a queue's memory before enabling the queue"))
}

/// Returns the rules for the fields of the driver area that are not zero. Call it when the queue is
/// enabled.
pub(super) fn list_unzeroed_rules(reader: &RingReader) -> Vec<&'static Rule> {
    let fields = match &reader.view {
        RingView::Split(ring) => vec![
            (rules::SPLIT_FLAG_VALUES, ring.flags(Side::Driver)),
            (rules::SPLIT_AVAIL_IDX, ring.index(Side::Driver)),
        ],
        RingView::Packed(ring) => {
            vec![(rules::PACKED_EVENT_DESC, ring.event(Side::Driver).flags.get())]
        }
    };
    fields.into_iter().filter_map(|(rule, value)| (value != 0).then_some(rule)).collect()
}

/// Reports that the driver wrote `flags` where it had to mark `position` as available.
#[cold]
pub(super) fn report_invalid_marks(position: Position, flags: DescriptorFlags) -> Violation {
    let hint = if position.is_used(flags) {
        "USED must be the inverse of the wrap counter; equal marks mean used"
    } else {
        "the wrap counter starts at 1, and flips each time that the ring's end is passed"
    };
    let (index, counter) = (position.offset() as u16, position.bits() >> 15);
    violation!(
        rules::PACKED_MARK,
        "descriptor {index} has AVAIL {avail} and USED {used}, and with wrap counter {counter} it \
         is offered by AVAIL {counter} and USED {inverse}",
        "{hint}",
        index,
        avail = u8::from(flags.contains(DescriptorFlags::AVAIL)),
        used = u8::from(flags.contains(DescriptorFlags::USED)),
        counter,
        inverse = 1 - counter,
        hint
    )
    .at_descriptor(index)
}
