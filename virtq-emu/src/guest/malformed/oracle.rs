//! What a conforming device does with a ring, from running this crate's [`Queue`] on a copy of it.

use std::ops::Range;

use virtq::wire::{Features, QueueAreas};

use super::buffer::FILLER;
use super::builder::Patch;
use super::footprint::{Footprint, merge_ranges};
use super::image::{Image, clip_range};
use super::limits::CaseError;
use crate::memory::GuestMemory;
use crate::queue::{Outcome, Queue, QueueState, RestoreError};
use crate::rules::Violation;

/// The bytes of a table that a 16-bit `next` can reach.
const MAX_TABLE_LEN: u64 = 16 << 16;

/// What a conforming device does with one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// The request is valid, so the device processes it.
    Serve,
    /// The chain can be used, but its buffers differ from a valid request's. The device may process
    /// it, complete it with an error, or stop.
    ServeOrReject,
    /// The ring breaks a rule here. The device stops, or returns the chain unprocessed.
    Reject,
    /// The device may have stopped before it, or it is rewritten in flight.
    Unspecified,
}

pub(super) enum RingValidity {
    /// The size or an area is invalid.
    InvalidQueue(Violation),
    /// This many chains are valid, and the next is not.
    InvalidChain(usize, Violation),
    /// This many chains are available. They may break a rule that devices tolerate.
    Usable(usize, Option<Violation>),
}

impl RingValidity {
    /// Serves the ring in `image` after each of `publications`.
    pub(super) fn evaluate(
        image: &Image,
        footprint: &Footprint,
        (areas, features, start_index): (&QueueAreas, Features, u16),
        publications: &[Patch],
    ) -> Result<Self, CaseError> {
        let (start, len) = image.ram;
        let memory = GuestMemory::new(&[image.ram]).map_err(CaseError::from_memory_error)?;
        // The queue reads no buffers, so only tables need the filler.
        let limit_table = |table: Range<u64>| {
            table.start..table.end.min(table.start.saturating_add(MAX_TABLE_LEN))
        };
        for table in merge_ranges(footprint.iter_tables().map(limit_table)) {
            let table = clip_range(start, len, table);
            if table.end > image.bytes.len() && !table.is_empty() {
                let filler = vec![FILLER; table.len()];
                memory.write(start.offset(table.start), &filler).expect("the range is clipped");
            }
        }
        memory.write(start, &image.bytes).map_err(CaseError::from_memory_error)?;
        let state = QueueState {
            size: areas.size.get(),
            features: features.bits(),
            descriptor_area: areas.descriptors.get(),
            driver_area: areas.driver.get(),
            device_area: areas.device.get(),
            next_available: start_index,
            next_used: start_index,
            ..QueueState::default()
        };
        let mut queue = match Queue::restore(memory, &state) {
            Ok(queue) => queue,
            Err(RestoreError::Ring(violation)) => return Ok(Self::InvalidQueue(violation)),
            Err(error) => return Err(CaseError::Invalid(error.to_string())),
        };
        let mut served_count = 0;
        for (address, bytes) in publications {
            queue.memory().write(*address, bytes).map_err(CaseError::from_memory_error)?;
            let result = queue.serve(usize::MAX, |_| {
                served_count += 1;
                Ok(Outcome::Done)
            });
            if let Err(violation) = result {
                return Ok(Self::InvalidChain(served_count, violation));
            }
        }
        Ok(Self::Usable(served_count, queue.take_notes().into_iter().next()))
    }

    /// Returns what is expected of each request. `is_intact` is whether each is a valid request of
    /// the template, and requests from `first_rewritten` on may change in flight.
    pub(super) fn classify(&self, is_intact: &[bool], first_rewritten: usize) -> Vec<Expected> {
        let (served_count, rejected_index) = match *self {
            Self::InvalidQueue(_) => (0, None),
            Self::InvalidChain(count, _) => (count, Some(count)),
            Self::Usable(count, _) => (count, None),
        };
        let intact_count = is_intact.iter().take_while(|&&is_intact| is_intact).count();
        let classify_request = |index| match index {
            _ if index >= first_rewritten => Expected::Unspecified,
            _ if Some(index) == rejected_index => Expected::Reject,
            _ if index >= served_count || index > intact_count => Expected::Unspecified,
            _ if index == intact_count => Expected::ServeOrReject,
            _ => Expected::Serve,
        };
        (0..is_intact.len()).map(classify_request).collect()
    }

    pub(super) fn into_violation(self) -> Option<Violation> {
        match self {
            Self::InvalidQueue(violation) | Self::InvalidChain(_, violation) => Some(violation),
            Self::Usable(_, note) => note,
        }
    }
}
