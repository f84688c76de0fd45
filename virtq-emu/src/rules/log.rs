//! A bounded list of violations.

use std::mem;

use super::violation::Violation;

/// Keeps the first few distinct violations of each rule, so that a driver can neither exhaust memory
/// nor hide one rule behind another. It formats none of them.
#[derive(Debug, Default)]
pub(crate) struct Log {
    entries: Vec<Violation>,
    /// Each new entry is marked as in [`Violation::follows_fault`].
    pub(crate) follows_fault: bool,
}

impl Log {
    const MAX_PER_RULE: usize = 4;

    /// Whether [`record`](Self::record) would add `violation` without replacing an entry.
    pub(crate) fn accepts(&self, violation: &Violation) -> bool {
        self.find_conflict(violation).is_none()
    }

    #[cold]
    pub(crate) fn record(&mut self, violation: Violation) {
        let violation = if self.follows_fault { violation.after_fault() } else { violation };
        match self.find_conflict(&violation) {
            None => self.entries.push(violation),
            // The violation that stopped the device is always kept.
            Some(index) if violation.is_fatal() => {
                self.entries.remove(index);
                self.entries.push(violation);
            }
            Some(_) => {}
        }
    }

    /// Records a copy of `violation`, and returns `true`, unless it is a repeat or over its rule's limit.
    pub(crate) fn record_if_new(&mut self, violation: &Violation) -> bool {
        let is_new =
            self.accepts(violation) || violation.is_fatal() && !self.entries.contains(violation);
        if is_new {
            self.record(violation.clone());
        }
        is_new
    }

    #[inline(always)]
    pub(crate) fn record_error(&mut self, result: Result<(), Violation>) {
        result.unwrap_or_else(|violation| self.record(violation));
    }

    #[inline]
    pub(crate) fn entries(&self) -> &[Violation] {
        &self.entries
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Vec<Violation> {
        mem::take(&mut self.entries)
    }

    /// Returns the index of the entry that `violation` duplicates, or of the last one that its rule
    /// may have.
    fn find_conflict(&self, violation: &Violation) -> Option<usize> {
        let mut count = 0;
        self.entries.iter().position(|entry| {
            count += usize::from(entry.rule() == violation.rule());
            count == Self::MAX_PER_RULE || entry.is_duplicate(violation)
        })
    }
}
