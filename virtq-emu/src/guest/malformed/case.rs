//! A test case as data: a queue, its requests and their mutations, and what the driver does when.

#[cfg(feature = "case-file")]
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;
use virtq::wire::{Features, RingFormat};

use super::buffer::Buffer;
use super::mutation::{AreaMutation, Mutation};
use super::template::Template;

/// A test case. It holds no seed and no address, so it means the same in every release and in any
/// region of guest memory.
///
/// ```
/// use virtq::wire::{DeviceAddress, RingFormat};
/// use virtq_emu::guest::malformed::*;
///
/// let template = Template::new(DeviceKind::Block);
/// let valid = Request::new(template.requests().remove(0));
/// let mut looping = valid.clone();
/// looping.mutations.push(Mutation::Descriptor { index: 2, edit: Edit::LinkTo(1) });
///
/// let mut case = Case::new(template, RingFormat::Split, 8);
/// case.start_index = u16::MAX;
/// case.steps.push(Step::Publish(vec![valid, looping]));
///
/// let plan = case.build((DeviceAddress::new(0), 1 << 20))?;
/// assert_eq!(plan.expected, [Expected::Serve, Expected::Reject]);
/// # Ok::<(), CaseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize), serde(deny_unknown_fields))]
#[non_exhaustive]
pub struct Case {
    /// The device and queue that the requests are for.
    pub template: Template,
    /// The ring format.
    #[cfg_attr(feature = "case-file", serde(with = "SerializedFormat"))]
    pub format: RingFormat,
    /// The number of entries. The case uses each entry at most once.
    pub queue_size: u16,
    /// Whether `INDIRECT_DESC` is negotiated.
    pub indirect_desc: bool,
    /// Whether `EVENT_IDX` is negotiated.
    pub event_idx: bool,
    /// The number of ring entries that were used before the case starts.
    pub start_index: u16,
    /// Whether split descriptor indices and packed buffer ids count down from the highest.
    pub descending_ids: bool,
    /// The changes to the areas' addresses.
    pub area_mutations: Vec<AreaMutation>,
    /// What the driver does, in order.
    pub steps: Vec<Step>,
}

#[cfg(feature = "case-file")]
#[derive(Serialize, Deserialize)]
#[serde(remote = "RingFormat", rename_all = "snake_case")]
enum SerializedFormat {
    Split,
    Packed,
}

/// One thing that the driver, or the monitor, does.
#[derive(Clone, Debug, PartialEq, Eq, IntoStaticStr)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize))]
#[cfg_attr(feature = "case-file", serde(rename_all = "snake_case", deny_unknown_fields))]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Step {
    /// Makes a batch of requests available at once, and kicks the device.
    Publish(Vec<Request>),
    /// Changes a descriptor or a buffer that may be in flight.
    Rewrite {
        /// The request's index in the latest batch.
        request: u16,
        /// A [`Mutation::Descriptor`], [`Mutation::Table`] or [`Mutation::Data`].
        mutation: Mutation,
    },
    /// Waits for the requests that have been published.
    Wait,
    /// Stops the ring without waiting, and starts it again where the device stopped.
    RestartRing,
    /// Sends the memory table again without waiting.
    SetMemTable,
}

/// One descriptor chain.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize), serde(deny_unknown_fields))]
pub struct Request {
    /// One buffer for each descriptor.
    pub buffers: Vec<Buffer>,
    /// Which descriptors are in an indirect table.
    pub layout: Layout,
    /// The changes to the chain, in order.
    pub mutations: Vec<Mutation>,
}

/// Where the descriptors of a chain are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize), serde(rename_all = "snake_case"))]
#[strum(serialize_all = "kebab-case")]
pub enum Layout {
    /// All in the ring.
    Direct,
    /// All in an indirect table.
    Indirect,
    /// The first in the ring, and the others in a table. It is valid only in a split ring.
    IndirectTail,
    /// The last in the ring, after a table of the others. It is invalid.
    IndirectHead,
    /// As `IndirectTail`, within another table. It is invalid.
    Nested,
}

impl Request {
    /// A direct chain with no mutations.
    pub fn new(buffers: Vec<Buffer>) -> Self {
        Self { buffers, layout: Layout::Direct, mutations: Vec::new() }
    }

    /// The count, length and direction of each [`Mutation::Append`].
    pub(super) fn iter_appended(&self) -> impl Iterator<Item = (usize, u32, bool)> {
        self.mutations.iter().filter_map(|mutation| match *mutation {
            Mutation::Append { count, len, is_writable } => Some((count.into(), len, is_writable)),
            _ => None,
        })
    }

    /// The length and direction of each buffer, appended ones included, before any edit.
    pub(super) fn iter_buffers(&self) -> impl Iterator<Item = (u32, bool)> {
        let appended = self
            .iter_appended()
            .flat_map(|(count, len, is_writable)| std::iter::repeat_n((len, is_writable), count));
        self.buffers.iter().map(|buffer| (buffer.len, buffer.is_writable)).chain(appended)
    }

    pub(super) fn count_buffers(&self) -> usize {
        self.buffers.len() + self.iter_appended().map(|(count, ..)| count).sum::<usize>()
    }

    /// How many times the chain is made available.
    pub(super) fn count_copies(&self) -> usize {
        1 + usize::from(self.mutations.contains(&Mutation::PublishTwice))
    }

    /// An upper bound on the ring entries that the request uses, in either format.
    pub(super) fn count_ring_entries(&self) -> usize {
        let chain_len = match self.layout {
            Layout::Direct => self.count_buffers(),
            Layout::Indirect | Layout::Nested => 1,
            Layout::IndirectTail | Layout::IndirectHead => 2,
        };
        chain_len * self.count_copies()
    }
}

impl Case {
    /// A valid queue with no steps, and no optional features.
    pub fn new(template: Template, format: RingFormat, queue_size: u16) -> Self {
        Self {
            template,
            format,
            queue_size,
            indirect_desc: false,
            event_idx: false,
            start_index: 0,
            descending_ids: false,
            area_mutations: Vec::new(),
            steps: Vec::new(),
        }
    }

    /// Every request, in the order of publication.
    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        self.steps.iter().flat_map(|step| match step {
            Step::Publish(batch) => &batch[..],
            _ => &[],
        })
    }

    pub(super) fn requests_mut(&mut self) -> impl Iterator<Item = &mut Request> {
        self.steps.iter_mut().flat_map(|step| match step {
            Step::Publish(batch) => &mut batch[..],
            _ => &mut [],
        })
    }

    /// Each [`Step::Rewrite`]'s mutation, with its request if the latest batch has it.
    pub(super) fn iter_rewrites(&self) -> impl Iterator<Item = (Option<&Request>, Mutation)> {
        let mut latest_batch: &[Request] = &[];
        self.steps.iter().filter_map(move |step| {
            match *step {
                Step::Publish(ref batch) => latest_batch = batch,
                Step::Rewrite { request, mutation } => {
                    return Some((latest_batch.get(usize::from(request)), mutation));
                }
                _ => {}
            }
            None
        })
    }

    pub(super) fn count_ring_entries(&self) -> usize {
        self.requests().map(Request::count_ring_entries).sum()
    }

    pub(super) fn features(&self) -> Features {
        let mut features = Features::VERSION_1;
        features.set(Features::RING_PACKED, self.format == RingFormat::Packed);
        features.set(Features::INDIRECT_DESC, self.indirect_desc);
        features.set(Features::EVENT_IDX, self.event_idx);
        features
    }
}
