//! Validates the chains of a snapshot, and draws the first ones and the invalid ones.

use std::ops::Range;

use virtq::wire::{DescriptorFlags as Flags, Features, RingFormat};

use super::backlog::{Backlog, Candidate, Certainty, Defect};
use super::snapshot::{Snapshot, read_table};
use super::types::{Error, Inspection, MAX_DESCRIPTOR_READS, Request, Subject};
use crate::queue::check::chain::{ChainCopy, walk_table};
use crate::queue::check::control::check_suppression;
use crate::queue::check::descriptor::{Descriptor, Location};
use crate::queue::check::draw::{self, MAX_DRAWN_CHAINS, NEXT_MARKER, Observer};
use crate::queue::check::hints::diagnose_layout;
use crate::queue::check::reader::RingReader;
use crate::queue::check::validator::{self, OwnerTable};
use crate::queue::ring::Cursor;
use crate::rules::hints::{AddressRanges, diagnose_address};
use crate::rules::{self, Log, Violation, violations};

/// The maximum number of invalid chains that are reported. More than that have a common cause.
const MAX_INVALID_CHAINS: usize = 4;

pub(super) struct SnapshotChecker<'a> {
    reader: &'a RingReader,
    snapshot: &'a mut dyn Snapshot,
    subject: &'a Subject,
    ranges: Vec<Range<u64>>,
    /// Among the chains that are in flight for certain.
    certain_owners: OwnerTable,
    /// Among all candidates.
    all_owners: OwnerTable,
    read_count: usize,
    /// The buffers and tables that lie outside a partial snapshot.
    missing_count: usize,
    first_missing: Option<(Location, Descriptor)>,
    first_zero_length: Option<Location>,
}

/// The worst result among the chains that may be in flight.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ChainValidity {
    Valid,
    /// A chain is invalid, and may be complete.
    Uncertain,
    Invalid,
}

/// The first rule that a chain breaks.
struct ChainDefect {
    violation: Violation,
    /// `false` if the chain may be complete, and so may contain anything.
    is_certain: bool,
}

impl<'a> SnapshotChecker<'a> {
    pub(super) fn new(
        reader: &'a RingReader,
        snapshot: &'a mut dyn Snapshot,
        subject: &'a Subject,
    ) -> Self {
        Self {
            reader,
            ranges: snapshot.ranges(),
            snapshot,
            subject,
            certain_owners: OwnerTable::default(),
            all_owners: OwnerTable::default(),
            read_count: 0,
            missing_count: 0,
            first_missing: None,
            first_zero_length: None,
        }
    }

    /// Sets the `requests`, `violations`, `findings`, `drawing` and `notes` of `inspection`.
    pub(super) fn check_backlog(
        mut self,
        backlog: &Backlog,
        inspection: &mut Inspection,
    ) -> Result<ChainValidity, Error> {
        let reader = self.reader;
        let (mut log, mut drawings) = (Log::default(), Vec::new());
        let (mut invalid_count, mut uncertain_note) = (0, None);
        match &backlog.defect {
            Some(Defect::Driver(violation)) => log.record(violation.clone()),
            Some(Defect::Other(finding)) => inspection.findings.push(finding.clone()),
            None => {}
        }
        // Memory that was never zeroed explains invalid flags too.
        if log.entries().iter().all(|violation| violation.rule() != rules::SPLIT_USED_INIT) {
            log.record_error(check_suppression(reader));
        }

        let first_untaken = backlog.iter_untaken().next().map(|candidate| candidate.start);
        for (index, candidate) in backlog.candidates.iter().enumerate() {
            let is_over_limit = self.read_count > MAX_DESCRIPTOR_READS;
            if is_over_limit && invalid_count == 0 {
                return Err(Error::TooLarge);
            } else if is_over_limit || invalid_count == MAX_INVALID_CHAINS {
                break;
            }
            let mut chain = reader.read_direct_chain(candidate.start);
            self.read_count += chain.ring.len();
            let defect = self.check_chain(candidate, &mut chain)?;
            let ([readable, writable], id) = (chain.count_bytes(), chain.id);
            let (position, buffers) = (chain.position(), chain.iter_buffers().count());
            let is_certain = candidate.is_certain();
            inspection.requests.push(Request {
                position,
                id,
                buffers,
                readable,
                writable,
                is_certain,
            });

            let remark = match defect {
                Some(ChainDefect { violation, is_certain: true }) => {
                    invalid_count += 1;
                    let hint = diagnose_layout(reader, &self.ranges).filter(|_| id == 0);
                    log.record(hint.into_iter().fold(violation, Violation::with_hint));
                    "  <- at fault"
                }
                Some(ChainDefect { violation, .. }) if uncertain_note.is_none() => {
                    uncertain_note = Some(format!(
                        "the ring does not show whether chain {id} is still in flight; if it is:\n{violation}"
                    ));
                    "  <- at fault, unless it is complete"
                }
                _ if first_untaken == Some(candidate.start) => NEXT_MARKER,
                _ if index >= MAX_DRAWN_CHAINS.into() => continue,
                _ if is_certain => "",
                _ => "  (or complete)",
            };
            drawings.push(draw::draw_chain(&chain, remark).to_string());
        }

        inspection.violations = log.take();
        inspection.drawing = Some(if drawings.is_empty() {
            draw::draw_ring(reader, Observer::RingOnly(backlog.next_used))
        } else {
            let omitted =
                draw::draw_omitted_count(backlog.outstanding_count.saturating_sub(drawings.len()));
            draw::draw_ring_around(reader, format_args!("{}{omitted}", drawings.concat()))
        });
        let validity = match (invalid_count, &uncertain_note) {
            (0, None) => ChainValidity::Valid,
            (0, Some(_)) => ChainValidity::Uncertain,
            _ => ChainValidity::Invalid,
        };
        let notes = [
            backlog.note.clone(),
            uncertain_note,
            self.describe_missing_buffers(),
            self.first_zero_length
                .map(|location| format!("{location} has length 0, which stops QEMU's devices")),
            self.diagnose_last_request(backlog),
        ];
        inspection.notes.extend(notes.into_iter().flatten());
        Ok(validity)
    }

    /// Adds its indirect table to `chain`, and validates it.
    fn check_chain(
        &mut self,
        candidate: &Candidate,
        chain: &mut ChainCopy,
    ) -> Result<Option<ChainDefect>, Error> {
        let report = |is_certain| move |violation| ChainDefect { violation, is_certain };
        let ring_result = validator::check_ring_links(self.reader, chain)
            .and_then(|()| self.check_descriptors(chain, chain.iter_ring()));
        if let Err(defect) = ring_result.map_err(report(candidate.certainty != Certainty::Unknown))
        {
            return Ok(Some(defect));
        }
        if candidate.is_certain()
            && let Err(defect) =
                self.certain_owners.acquire(chain.format, chain).map_err(report(true))
        {
            return Ok(Some(defect));
        }
        let sharing = self.all_owners.acquire(chain.format, chain).map_err(report(false)).err();

        let mut result = Ok(());
        if let Some(indirect) = chain.indirect_descriptor() {
            if !self.is_in_snapshot(indirect) {
                return Ok(sharing);
            }
            let entries = read_table(self.snapshot, self.subject, indirect)?;
            self.read_count += entries.len();
            walk_table(chain.format, entries.len(), &mut chain.table, |index| {
                entries.get(index).copied()
            });
            result = validator::check_table_links(chain, entries.len())
                .and_then(|()| self.check_descriptors(chain, chain.iter_table()));
        }
        if let (Ok(()), Some(validate)) = (&result, self.subject.request_validator) {
            let [readable, writable] = chain.count_bytes();
            result =
                validate(readable, writable).map_err(|violation| violation.at_descriptor(chain.id));
        }
        Ok(result.map_err(report(candidate.is_certain())).err().or(sharing))
    }

    /// Checks the addresses of `added`, which are the last descriptors of `chain`, and then the
    /// buffers of the whole chain.
    fn check_descriptors(
        &mut self,
        chain: &ChainCopy,
        added: impl Iterator<Item = (Location, Descriptor)>,
    ) -> Result<(), Violation> {
        for (location, descriptor) in added {
            if !self.is_in_snapshot(descriptor) {
                let overflows =
                    descriptor.address.get().checked_add(descriptor.len.into()).is_none();
                if self.snapshot.is_whole() || overflows {
                    return Err(self.report_outside(location, descriptor));
                }
                self.missing_count += 1;
                self.first_missing.get_or_insert((location, descriptor));
            }
            if descriptor.len == 0 {
                self.first_zero_length.get_or_insert(location);
            }
            validator::check_ring_overlap(self.reader, location.index, descriptor)?;
        }
        validator::check_buffers(self.reader, chain)?;
        // The previous chain may have been overwritten, so any head is accepted.
        validator::check_conformance(self.reader, chain.format, chain, &mut None)
    }

    fn is_in_snapshot(&self, descriptor: Descriptor) -> bool {
        descriptor.len == 0
            || self.ranges.contains_range(descriptor.address.get(), descriptor.len.into())
    }

    fn report_outside(&self, location: Location, descriptor: Descriptor) -> Violation {
        violations::buffer_outside(&self.ranges, location.index, descriptor.address, descriptor.len)
    }

    fn describe_missing_buffers(&self) -> Option<String> {
        let (location, descriptor) = self.first_missing?;
        let (address, len) = (descriptor.address, descriptor.len);
        let mut note = format!("{location} names {len} bytes at {address}, not all in the dump");
        if self.missing_count > 1 {
            note += &format!(", like {} more", self.missing_count - 1);
        }
        if !self.ranges.contains_range(address.get(), 1)
            && let Some(hint) = diagnose_address(&self.ranges, address.get(), len.into(), false)
        {
            note += &format!("\n{hint}");
        }
        Some(note)
    }

    /// QEMU completes a request whose buffer is outside guest memory, or whose table was not
    /// negotiated. That leaves the queue idle.
    fn diagnose_last_request(&self, backlog: &Backlog) -> Option<String> {
        let is_idle =
            backlog.outstanding_count == 0 && !backlog.is_unused && backlog.defect.is_none();
        if !is_idle || !self.snapshot.is_whole() {
            return None;
        }
        let (chain, features) = (self.read_last_chain(backlog), self.reader.features);
        if let Some((location, _)) = chain.iter().find(|(_, copy)| copy.address.get() == u64::MAX) {
            return Some(format!("{location} has been overwritten with ones, by either side"));
        }
        let check_descriptor = |(location, descriptor): (Location, Descriptor)| {
            let Descriptor { address, len, flags, .. } = descriptor;
            // A completion overwrites a packed descriptor's length.
            if len != 0 && !self.ranges.contains_range(address.get(), 1) {
                Err(self.report_outside(location, descriptor))
            } else if flags.contains(Flags::INDIRECT) && !features.contains(Features::INDIRECT_DESC)
            {
                Err(violations::invalid_indirect_descriptor(features, location.index, len, flags))
            } else {
                Ok(())
            }
        };
        let violation = chain.into_iter().try_for_each(check_descriptor).err()?;
        Some(format!(
            "unless either side has overwritten the last request since the device read it:\n{violation}"
        ))
    }

    /// Reads what remains of the newest chain in an idle ring.
    fn read_last_chain(&self, backlog: &Backlog) -> Vec<(Location, Descriptor)> {
        let reader = self.reader;
        if reader.format() == RingFormat::Split {
            return reader
                .read_direct_chain(Cursor(backlog.next_used.0.wrapping_sub(1)))
                .iter()
                .collect();
        }
        let (end, size) = (backlog.next_available.position().offset(), reader.size());
        let mut chain = Vec::new();
        for index in (end..end + size).rev().map(|index| index % size) {
            let Some(descriptor) = reader.read_descriptor(index) else { break };
            chain.push((Location::in_ring(index as u16), descriptor));
            if descriptor.has_flag(Flags::AVAIL) == descriptor.has_flag(Flags::USED) {
                break;
            }
        }
        chain.reverse();
        chain
    }
}
