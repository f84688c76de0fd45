//! Inspecting, from memory alone, the ring that an input of the `device` target leaves.

use std::ops::Range;
use std::{io, iter};

use virtq::wire::RingFormat;
use virtq::{DeviceAddress, Features};
use virtq_emu::queue::inspect::{Error, Inspection, Progress, Snapshot, Subject, inspect};
use virtq_emu::rules;

use crate::device::{Oracle, run_then};
use crate::guest::Guest;
use crate::ram::Ram;

/// Runs `input` as [`crate::device::run`] does, and inspects the ring as a dump and as a live guest.
pub fn run(input: &[u8]) {
    run_then(input, |guest, oracle| {
        let Oracle { ring, areas, .. } = oracle;
        let mut dump = Subject::new(RingFormat::from_features(ring.features), *areas);
        dump.is_big_endian =
            cfg!(target_endian = "big") && !ring.features.contains(Features::VERSION_1);
        let mut live = dump;
        live.features = Some(ring.features);
        live.progress = Some(Progress {
            next: if ring.packed { oracle.taken % ring.size } else { oracle.taken } as u16,
            is_busy: !oracle.served.is_empty(),
            has_failed: oracle.is_finished,
            is_overdue: false,
        });

        for (subject, is_whole) in [(dump, false), (live, true)] {
            let inspection = match inspect(&mut GuestSnapshot { guest, is_whole }, &subject) {
                Ok(inspection) => inspection,
                Err(Error::Missing { .. }) if !is_whole && !ring.is_legal() => continue,
                Err(error) => panic!("the ring was not inspected: {error}"),
            };
            assert!(
                ring.is_legal() || !inspection.violations.is_empty(),
                "{areas:?} passed: {inspection:#?}"
            );
            assert_eq!(inspection.drawing.is_some(), ring.is_legal(), "{areas:?}: {inspection:#?}");
            assert!(inspection.drawing.as_ref().is_none_or(|drawing| drawing.len() < 16 << 10));
            if !oracle.has_injected_fault {
                check_inspection(oracle, &subject, &inspection);
            }
        }
    });
}

/// Compares `inspection` with the state of a driver that has injected no fault.
fn check_inspection(oracle: &Oracle<'_>, subject: &Subject, inspection: &Inspection) {
    // This driver takes descriptors in any order, writes any event word, and may outgrow a tiny queue.
    let is_expected = |rule| {
        [rules::INORDER_SPLIT_NEXT, rules::SPLIT_FLAG_VALUES, rules::PACKED_EVENT_DESC]
            .contains(&rule)
            || oracle.may_note
                && [rules::SPLIT_CHAIN_COUNT, rules::PACKED_CHAIN_COUNT].contains(&rule)
    };
    let unexpected = inspection.violations.iter().find(|violation| !is_expected(violation.rule()));
    assert_eq!(unexpected, None, "a valid ring has a violation: {inspection:#?}");
    assert_eq!(inspection.findings, [], "a valid ring has a finding: {inspection:#?}");

    let in_flight = oracle.driver.in_flight().count();
    if !oracle.ring.packed {
        assert_eq!(inspection.outstanding, in_flight, "{inspection:#?}");
    }
    if subject.progress.is_some() {
        assert_eq!(
            inspection.untaken,
            Some(in_flight - oracle.served.len()),
            "the wrong untaken count: {inspection:#?}"
        );
    }
    let certain = inspection.requests.iter().filter(|request| request.is_certain).count();
    assert!(certain <= in_flight, "only {in_flight} are in flight: {inspection:#?}");
}

struct GuestSnapshot<'a> {
    guest: &'a Guest,
    is_whole: bool,
}

impl Snapshot for GuestSnapshot<'_> {
    fn ranges(&self) -> Vec<Range<u64>> {
        let Ram { start, end, .. } = self.guest.ram;
        iter::once(start..end).collect()
    }

    fn is_whole(&self) -> bool {
        self.is_whole
    }

    fn read(&mut self, address: DeviceAddress, bytes: &mut [u8]) -> io::Result<()> {
        self.guest.memory.read(address, bytes).map_err(io::Error::other)
    }
}
