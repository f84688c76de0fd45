//! A case, compiled for one region of guest memory.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use virtq::wire::{DeviceAddress, Features, QueueAreas, RingFormat};

use super::builder::RingBuilder;
use super::case::{Case, Layout, Request, Step};
use super::footprint::Footprint;
use super::image::Image;
use super::limits::{CaseError, validate_region};
use super::mutation::Mutation;
use super::oracle::{Expected, RingValidity};
use crate::queue::inspect::{Progress, Subject, inspect};
use crate::rules::Violation;

/// What to write to guest memory and tell the device in order to run a [`Case`], and what should happen.
///
/// Fill the region with [`FILLER`](super::FILLER), write `bytes` at `address`, start the queue from
/// `features`, `areas` and `start_index`, and execute `actions`.
#[derive(Clone)]
#[non_exhaustive]
pub struct Plan {
    /// The case that it runs.
    pub case: Case,
    /// The ring features to negotiate.
    pub features: Features,
    /// The queue's size and addresses.
    pub areas: QueueAreas,
    /// The initial available and used index of a split ring. For a packed ring, it is the offset, with
    /// the wrap counter in bit 15.
    pub start_index: u16,
    /// The start of the region.
    pub address: DeviceAddress,
    /// The ring, its tables and its buffers, before any request is available.
    pub bytes: Vec<u8>,
    /// What to do once the queue has started.
    pub actions: Vec<Action>,
    /// What a conforming device does with each request, in the order of publication.
    pub expected: Vec<Expected>,
    /// The first rule that the ring breaks, not counting rewrites.
    pub violation: Option<Violation>,
    /// `false` if a conforming device refuses the queue's size or areas.
    pub is_queue_valid: bool,
    pub(super) region_len: usize,
    /// The id of each request.
    #[cfg_attr(not(target_pointer_width = "64"), expect(dead_code))]
    pub(super) ids: Vec<u16>,
    /// What the device may write, as disjoint ranges in order, if that is bounded.
    pub(super) writable_ranges: Option<Vec<Range<u64>>>,
    signature: String,
}

/// One operation of a [`Plan`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Writes to guest memory. Two bytes publish a batch, so they should be one release store.
    Write {
        /// Where to write.
        address: DeviceAddress,
        /// What to write.
        bytes: Vec<u8>,
    },
    /// Notifies the device.
    Kick,
    /// Waits until the device has completed enough requests, or is idle.
    Wait {
        /// The number of requests that have been published.
        completion_count: usize,
    },
    /// Stops the ring, starts it again where the device stopped, and notifies the device.
    RestartRing,
    /// Sends the memory table again, with the same guest addresses and contents.
    SetMemTable,
}

impl Case {
    /// Compiles the case for `ram`, the start and length of a whole region of 1 MiB or more.
    pub fn build(&self, ram: (DeviceAddress, usize)) -> Result<Plan, CaseError> {
        validate_region(ram)?;
        self.validate()?;
        let mut builder = RingBuilder::new(self, ram);
        let (mut batches, mut publications) = (Vec::new(), Vec::new());
        for step in &self.steps {
            if let Step::Publish(batch) = step {
                let (chains, publication) = builder.add_batch(batch);
                batches.push(chains);
                publications.push(publication);
            }
        }

        let (areas, features, start_index) = (builder.areas, self.features(), builder.start_index);
        let (mut image, mut footprint) = (builder.image.clone(), Footprint::default());
        let (mut actions, mut ids, mut is_intact) = (Vec::new(), Vec::new(), Vec::new());
        let (mut batch_count, mut batch_indices, mut first_rewritten) = (0, Vec::new(), usize::MAX);
        for step in &self.steps {
            let (patch, action) = match *step {
                Step::Publish(ref batch) => {
                    batch_indices.clear();
                    for (request, chain) in batch.iter().zip(&batches[batch_count]) {
                        batch_indices.push(ids.len());
                        is_intact.push(self.is_request_intact(request));
                        ids.resize(ids.len() + request.count_copies(), chain.id);
                        is_intact.resize(ids.len(), false);
                    }
                    batch_count += 1;
                    (Some(publications[batch_count - 1].clone()), Some(Action::Kick))
                }
                Step::Rewrite { request, mutation } => {
                    first_rewritten = first_rewritten.min(batch_indices[usize::from(request)]);
                    let chain = &batches[batch_count - 1][usize::from(request)];
                    (builder.compute_patch(&image, chain, mutation), None)
                }
                Step::Wait => (None, Some(Action::Wait { completion_count: ids.len() })),
                Step::RestartRing => (None, Some(Action::RestartRing)),
                Step::SetMemTable => (None, Some(Action::SetMemTable)),
            };
            if let Some((address, bytes)) = patch
                && image.write(address, &bytes)
            {
                footprint.add_descriptors(&image, self.format, &areas);
                actions.push(Action::Write { address, bytes });
            }
            actions.extend(action);
        }

        let queue = (&areas, features, start_index);
        let validity = RingValidity::evaluate(&builder.image, &footprint, queue, &publications)?;
        let expected = validity.classify(&is_intact, first_rewritten);
        let is_queue_valid = !matches!(validity, RingValidity::InvalidQueue(_));
        let violation = validity.into_violation();
        Ok(Plan {
            case: self.clone(),
            features,
            areas,
            start_index,
            address: ram.0,
            bytes: builder.image.bytes,
            actions,
            expected,
            signature: self.compute_signature(violation.as_ref()),
            violation,
            is_queue_valid,
            region_len: ram.1,
            ids,
            writable_ranges: footprint.to_writable_ranges(self.format, &areas),
        })
    }

    /// Whether `request` is one of the template's, in a chain that is no longer than the queue.
    fn is_request_intact(&self, request: &Request) -> bool {
        request.mutations.iter().all(|&mutation| mutation == Mutation::PublishTwice)
            && request.layout != Layout::Nested
            && request.buffers.len() <= self.queue_size.into()
            && self.template.find_request(&request.buffers).is_some()
    }

    fn compute_signature(&self, violation: Option<&Violation>) -> String {
        let mut terms = BTreeSet::new();
        // Many mutations break one rule, and a device that lacks its check fails on them all.
        for request in self.requests().filter(|_| violation.is_none()) {
            terms.extend(request.mutations.iter().map(|mutation| mutation.describe_kind()));
            terms.extend(
                (request.layout != Layout::Direct).then(|| <&str>::from(request.layout).into()),
            );
        }
        for step in &self.steps {
            terms.extend(match step {
                Step::Publish(_) | Step::Wait => None,
                Step::Rewrite { mutation, .. } => {
                    Some(format!("rewrite:{}", mutation.describe_kind()))
                }
                _ => Some(<&str>::from(step).into()),
            });
        }
        terms.extend((self.start_index != 0).then(|| "start-index".into()));
        let format = if self.format == RingFormat::Split { "split" } else { "packed" };
        let rule = violation.map_or("valid-ring", |violation| violation.rule().id);
        [format.into(), rule.into()].into_iter().chain(terms).collect::<Vec<String>>().join(" ")
    }
}

impl Plan {
    /// The number of requests, from the first on, that a conforming device serves.
    pub fn valid_count(&self) -> usize {
        self.expected.iter().take_while(|&&expected| expected == Expected::Serve).count()
    }

    /// The index of the request that a conforming device rejects.
    pub fn rejected_index(&self) -> Option<usize> {
        self.expected.iter().position(|&expected| expected == Expected::Reject)
    }

    /// The ring format, the broken rule or else the kinds of mutation, and the kinds of step, such as
    /// `split buffer.address start-index`. [Shrunk](Case::shrink) cases that fail in one way and have
    /// one signature are duplicates.
    pub fn signature(&self) -> &str {
        &self.signature
    }

    /// Draws the ring with every request published and none completed, and marks the invalid chain.
    pub fn draw(&self) -> String {
        let mut subject = Subject::new(self.case.format, self.areas);
        let next = match self.case.format {
            RingFormat::Split => self.start_index,
            RingFormat::Packed => self.start_index & 0x7fff,
        };
        subject.features = Some(self.features);
        subject.progress =
            Some(Progress { next, is_busy: false, has_failed: false, is_overdue: false });
        let inspection = inspect(&mut self.to_final_image(), &subject).ok();
        inspection.and_then(|inspection| inspection.drawing).unwrap_or_else(|| {
            let QueueAreas { size, descriptors, driver, device } = self.areas;
            format!(
                "ring of {size}, descriptors at {descriptors}, driver area at {driver}, \
                 device area at {device}"
            )
        })
    }

    /// Returns [`bytes`](Self::bytes) with every [`Action::Write`] applied, for a device that sees the
    /// ring only once.
    pub fn to_final_bytes(&self) -> Vec<u8> {
        self.to_final_image().bytes
    }

    /// The address and bytes of each [`Action::Write`].
    pub(super) fn iter_writes(&self) -> impl Iterator<Item = (DeviceAddress, &[u8])> {
        self.actions.iter().filter_map(|action| match action {
            Action::Write { address, bytes } => Some((*address, &bytes[..])),
            _ => None,
        })
    }

    /// The region after every action, if the device writes nothing.
    pub(super) fn to_final_image(&self) -> Image {
        let mut image = Image { ram: (self.address, self.region_len), bytes: self.bytes.clone() };
        self.iter_writes().for_each(|(address, bytes)| _ = image.write(address, bytes));
        image
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("case", &self.case)
            .field("areas", &self.areas)
            .field("expected", &self.expected)
            .field("violation", &self.violation)
            .finish_non_exhaustive()
    }
}
