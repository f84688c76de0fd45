//! The chains that a ring's indices or marks show to be in flight.

use super::types::Finding;
use crate::queue::ring::Cursor;
use crate::rules::Violation;

/// How much of a chain is known to be as the driver made it available.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Certainty {
    /// It may be complete, and rewritten since.
    Unknown,
    /// Its ring descriptors are intact. It may be complete, and then its table and id are free.
    RingOnly,
    /// It is in flight.
    InFlight,
}

/// A chain that may be in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) start: Cursor,
    pub(super) certainty: Certainty,
    pub(super) is_untaken: bool,
}

impl Candidate {
    pub(super) fn is_certain(&self) -> bool {
        self.certainty == Certainty::InFlight
    }
}

/// An invalid index, mark or used entry, after which the queue needs a reset.
pub(super) enum Defect {
    Driver(Violation),
    /// The device's, or either side's.
    Other(Finding),
}

pub(super) struct Backlog {
    pub(super) outstanding_count: usize,
    /// Oldest first.
    pub(super) candidates: Vec<Candidate>,
    /// The most likely position of the next completion.
    pub(super) next_used: Cursor,
    /// The position of the driver's next chain.
    pub(super) next_available: Cursor,
    /// The driver appears to have made no chain available yet.
    pub(super) is_unused: bool,
    pub(super) defect: Option<Defect>,
    pub(super) note: Option<String>,
}

impl Backlog {
    pub(super) fn iter_untaken(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|candidate| candidate.is_untaken)
    }
}
