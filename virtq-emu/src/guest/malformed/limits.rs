//! Checks that a case, which may come from a file, can be written to guest memory.

use virtq::wire::{DeviceAddress, QueueSize, RingFormat, RingLayout};

use super::buffer::{MAX_REQUEST_LEN, sum_lens};
use super::case::{Case, Layout, Request, Step};
use super::mutation::{AreaMutation, Edit, Mutation};

/// No guest has memory from this address up.
pub(super) const UNMAPPED_ADDRESS: u64 = 1 << 63;

/// The minimum length of the region that a case runs in.
pub(super) const MIN_REGION_LEN: usize = 1 << 20;

/// A case's ring, tables and buffers lie within this many bytes at the start of the region.
pub(super) const MAX_IMAGE_LEN: usize = 512 << 10;

/// A longer appended buffer lies at the end of the region, and not in the image.
pub(super) const MAX_APPENDED_LEN: u32 = 4096;

/// The minimum distance between two buffers, in which an overrun shows.
pub(super) const GUARD_LEN: usize = 16;

/// An upper bound on the guard and the alignment that one allocation adds.
const MAX_PADDING: usize = 2 * GUARD_LEN;

const MAX_QUEUE_SIZE: u16 = 16384;
const MAX_QUEUE_INDEX: u16 = 255;
const MAX_STEPS: usize = 64;
const MAX_MUTATIONS: usize = 64;

/// A region that cannot hold a malformed ring.
#[derive(Debug, thiserror::Error)]
#[error(
    "a malformed ring needs at least 1 MiB that starts on a 4 KiB boundary and ends below 2^63, \
     not {len} bytes at {start}"
)]
pub struct InvalidRegion {
    start: DeviceAddress,
    len: usize,
}

pub(super) fn validate_region((start, len): (DeviceAddress, usize)) -> Result<(), InvalidRegion> {
    let is_end_valid =
        start.get().checked_add(len as u64).is_some_and(|end| end < UNMAPPED_ADDRESS);
    if len < MIN_REGION_LEN || !start.get().is_multiple_of(4096) || !is_end_valid {
        return Err(InvalidRegion { start, len });
    }
    Ok(())
}

/// Why a case cannot be written to guest memory.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CaseError {
    /// A value is out of range, or refers to something that the case does not have.
    #[error("invalid case: {0}")]
    Invalid(String),
    /// The region is too small or misplaced.
    #[error(transparent)]
    Region(#[from] InvalidRegion),
    /// Guest memory could not be allocated or accessed.
    #[error("cannot access guest memory: {0}")]
    Memory(String),
}

impl CaseError {
    pub(super) fn from_memory_error(error: impl ToString) -> Self {
        Self::Memory(error.to_string())
    }
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

impl Case {
    pub(super) fn validate(&self) -> Result<(), CaseError> {
        self.check_limits().map_err(CaseError::Invalid)
    }

    fn check_limits(&self) -> Result<(), String> {
        let (size, queue, step_count) = (self.queue_size, self.template.queue, self.steps.len());
        self.template.device.validate().map_err(|error| error.to_string())?;
        ensure!(queue <= MAX_QUEUE_INDEX, "queue is {queue}, and the limit is {MAX_QUEUE_INDEX}");
        let Some(queue_size) = QueueSize::new(size).filter(|_| size <= MAX_QUEUE_SIZE) else {
            return Err(format!("queue_size is {size}, not 1 to {MAX_QUEUE_SIZE}"));
        };
        ensure!(step_count <= MAX_STEPS, "it has {step_count} steps, and the limit is {MAX_STEPS}");
        let area_count = self.area_mutations.len();
        ensure!(area_count <= 3, "it has {area_count} area_mutations, and the limit is 3");
        ensure!(!self.steps.contains(&Step::Publish(Vec::new())), "a publish step has no requests");

        let area_lens = self.format.area_lens(queue_size);
        let mut image_len = RingLayout::modern(self.format, queue_size).len + MAX_PADDING;
        for mutation in &self.area_mutations {
            if let AreaMutation::Misaligned(area) = *mutation {
                image_len += area_lens[area as usize] + 2 * MAX_PADDING;
            }
        }
        for (index, request) in self.requests().enumerate() {
            check_request(self.format, request)
                .map_err(|reason| format!("request {index}: {reason}"))?;
            image_len += get_table_space(request) + get_buffer_space(request);
            ensure!(
                image_len <= MAX_IMAGE_LEN,
                "the ring, tables and buffers exceed {MAX_IMAGE_LEN} bytes at request {index}"
            );
        }
        ensure!(image_len <= MAX_IMAGE_LEN, "the areas exceed {MAX_IMAGE_LEN} bytes");
        let entry_count = self.count_ring_entries();
        ensure!(
            entry_count <= size.into(),
            "the requests need {entry_count} ring entries, and queue_size is {size}"
        );

        for (request, mutation) in self.iter_rewrites() {
            let request = request.ok_or("a rewrite names a request that the latest batch lacks")?;
            ensure!(
                matches!(
                    mutation,
                    Mutation::Descriptor { .. } | Mutation::Table(_) | Mutation::Data { .. }
                ),
                "a rewrite changes a descriptor, a table or data, and cannot be {mutation:?}"
            );
            check_mutation(self.format, request, mutation)
                .map_err(|reason| format!("a rewrite: {reason}"))?;
        }
        Ok(())
    }
}

/// An upper bound on the bytes that the indirect tables of `request` take.
pub(super) fn get_table_space(request: &Request) -> usize {
    match request.layout {
        Layout::Direct => 0,
        _ => 16 * (request.count_buffers() + 1) + 2 * GUARD_LEN,
    }
}

/// An upper bound on the bytes that the buffers of `request` take in the image.
fn get_buffer_space(request: &Request) -> usize {
    let appended = request.iter_appended().map(|(_, len, _)| len.min(MAX_APPENDED_LEN));
    let lens = request.buffers.iter().map(|buffer| buffer.len).chain(appended);
    lens.map(|len| len as usize + MAX_PADDING).sum()
}

fn check_request(format: RingFormat, request: &Request) -> Result<(), String> {
    let (len, count) = (sum_lens(&request.buffers), request.mutations.len());
    ensure!(!request.buffers.is_empty(), "it has no buffers");
    ensure!(request.buffers.iter().all(|buffer| buffer.len != 0), "it has a buffer of length 0");
    ensure!(
        len <= MAX_REQUEST_LEN.into(),
        "it has {len} bytes, and the limit is {MAX_REQUEST_LEN}"
    );
    ensure!(count <= MAX_MUTATIONS, "it has {count} mutations, and the limit is {MAX_MUTATIONS}");
    let (layout, count) = (request.layout, request.count_buffers());
    ensure!(
        count <= MAX_QUEUE_SIZE.into(),
        "it has {count} buffers, and the limit is {MAX_QUEUE_SIZE}"
    );
    ensure!(
        count >= 2 || matches!(layout, Layout::Direct | Layout::Indirect),
        "layout {layout:?} needs two buffers or more"
    );
    request.mutations.iter().try_for_each(|&mutation| check_mutation(format, request, mutation))
}

fn check_mutation(format: RingFormat, request: &Request, mutation: Mutation) -> Result<(), String> {
    let check_index = |index: u16, count: usize| {
        ensure!(usize::from(index) < count, "{mutation:?} names buffer {index} of {count}");
        Ok(())
    };
    let check_format = |required: RingFormat| {
        ensure!(format == required, "{mutation:?} needs format {required:?}");
        Ok(())
    };
    let edit = match mutation {
        Mutation::Descriptor { index, edit } => {
            check_index(index, request.count_buffers())?;
            edit
        }
        Mutation::Table(edit) => {
            ensure!(request.layout != Layout::Direct, "{mutation:?} needs an indirect layout");
            edit
        }
        Mutation::Data { index, len, .. } => {
            ensure!((1..=8).contains(&len), "{mutation:?} needs a len from 1 to 8");
            return check_index(index, request.buffers.len());
        }
        Mutation::HeadOutOfRange(_) | Mutation::AvailableIndex(_) => {
            return check_format(RingFormat::Split);
        }
        Mutation::Append { .. } | Mutation::PublishTwice => return Ok(()),
    };
    match edit {
        Edit::LinkTo(index) => {
            check_format(RingFormat::Split).and(check_index(index, request.count_buffers()))
        }
        Edit::LinkOutOfRange(_) => check_format(RingFormat::Split),
        Edit::Id(_) => check_format(RingFormat::Packed),
        Edit::Address(_) | Edit::Len(_) | Edit::Toggle(_) => Ok(()),
    }
}
