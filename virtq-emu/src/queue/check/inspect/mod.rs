//! Inspects a queue from a memory dump or a paused guest: which requests are outstanding, which side
//! must act, and which rules are broken.
//!
//! A ring does not always show which of its chains are in flight, and a completed chain may contain
//! anything. So a defect in a chain that may be complete is a note, and not a violation. A fault that
//! the device caused, or may have caused, is a [`Finding`].
//!
//! ```
//! use std::io::Cursor;
//!
//! use virtq::wire::{DeviceAddress, QueueSize, RingFormat, RingLayout};
//! use virtq_emu::queue::inspect::{Dump, Subject, Turn, inspect};
//!
//! let (base, size) = (DeviceAddress::new(0x1000), QueueSize::new(8).unwrap());
//! let areas = RingLayout::modern(RingFormat::Split, size).to_areas(base, size);
//! let mut bytes = vec![0; 4096];
//! bytes[..16].copy_from_slice(&[0, 0x18, 0, 0, 0, 0, 0, 0, 16, 0, 0, 0, 1, 0, 0, 0]); // NEXT, to 0
//! bytes[0x82] = 1; // The available index.
//!
//! let mut dump = Dump::new(Cursor::new(bytes), base)?;
//! let found = inspect(&mut dump, &Subject::new(RingFormat::Split, areas))?;
//! assert_eq!((found.outstanding, found.turn), (1, Turn::Device));
//! assert_eq!(found.violations[0].rule().id, "split.chain-total-len");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backlog;
mod checker;
mod dump;
mod indices;
mod packed;
mod snapshot;
mod split;
mod turn;
mod types;

pub use self::dump::{Dump, Segment};
pub use self::snapshot::Snapshot;
pub use self::types::{
    Error, Finding, Inspection, Progress, Request, RequestValidator, Subject, Suspect, Turn,
};

use self::checker::SnapshotChecker;
use crate::queue::check::hints::has_no_descriptor;
use crate::queue::ring::RingView;

/// Decodes and checks a queue. It reads only the ring and its indirect tables, in time that is
/// linear in their size, and modifies nothing.
pub fn inspect(snapshot: &mut dyn Snapshot, subject: &Subject) -> Result<Inspection, Error> {
    let mut inspection = Inspection {
        outstanding: 0,
        untaken: None,
        requests: Vec::new(),
        is_zeroed: false,
        turn: Turn::Driver,
        reason: "no device can use the queue as it is set up".into(),
        violations: Vec::new(),
        findings: Vec::new(),
        notes: Vec::new(),
        drawing: None,
    };
    let reader = match snapshot::copy_ring(snapshot, subject)? {
        Ok(reader) => reader,
        Err(violation) => return Ok(Inspection { violations: vec![violation], ..inspection }),
    };
    let backlog = match &reader.view {
        RingView::Split(ring) => split::find_backlog(&reader, ring, subject),
        RingView::Packed(ring) => packed::find_backlog(ring, subject),
    };
    inspection.outstanding = backlog.outstanding_count;
    inspection.is_zeroed = backlog.is_unused && has_no_descriptor(&reader);
    inspection.untaken = subject.progress.map(|_| backlog.iter_untaken().count());
    let validity = SnapshotChecker::new(&reader, snapshot, subject)
        .check_backlog(&backlog, &mut inspection)?;
    turn::determine_turn(&reader, subject, &backlog, validity, &mut inspection);
    Ok(inspection)
}
