//! Generating cases from fuzz bytes or a seed, and from earlier cases.

use virtq::wire::{Features, RingFormat};

use super::case::{Case, Request, Step};
use super::choices::Choices;
use super::framing::Framing;
use super::limits::MIN_REGION_LEN;
use super::mutator::{
    choose_area_mutation, choose_field_mutation, choose_start_index, mutate_request,
};
use super::template::Template;

/// The maximum number of requests in a generated case.
const MAX_REQUESTS: usize = 12;

/// How many changes are tried for each that is applied, since a case may not permit one.
const MAX_ATTEMPTS: usize = 8;

/// Generates cases for one queue of a device.
///
/// ```
/// use virtq::wire::DeviceAddress;
/// use virtq_emu::guest::malformed::{DeviceKind, Generator, Template};
///
/// let generator = Generator::new(Template::new(DeviceKind::Scsi));
/// let case = generator.mutate(&generator.generate(7), 8);
/// assert!(!case.needs_allow_writes());
/// println!("{}", case.build((DeviceAddress::new(0), 1 << 20))?.draw());
/// # Ok::<(), virtq_emu::guest::malformed::CaseError>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generator {
    /// The valid requests.
    pub template: Template,
    /// The ring features that the device offers. The default is `INDIRECT_DESC` and `EVENT_IDX`; add
    /// `RING_PACKED` for cases in both formats.
    pub features: Features,
    /// The framings of valid requests. The default is all of them.
    pub framings: Vec<Framing>,
    /// The largest queue that the device accepts. The default is 256. A queue is larger only if one
    /// request needs that.
    pub max_queue_size: u16,
    /// The length of the region that cases run in. The default is 1 MiB.
    pub memory_len: usize,
    /// Whether cases have several steps. The default is one batch.
    pub sequences: bool,
    /// Whether every ring starts at index 0. By default, many start just before an index wraps.
    pub start_at_zero: bool,
}

impl Generator {
    /// A generator with the defaults.
    pub fn new(template: Template) -> Self {
        Self {
            template,
            features: Features::INDIRECT_DESC | Features::EVENT_IDX,
            framings: Framing::ALL.into(),
            max_queue_size: 256,
            memory_len: MIN_REGION_LEN,
            sequences: false,
            start_at_zero: false,
        }
    }

    /// A case with each of the template's requests once, in `framing`. It is `None` if the format or
    /// the features exclude that framing, or if it changes none of the requests.
    pub fn generate_valid(&self, format: RingFormat, framing: Framing) -> Option<Case> {
        self.template.device.validate().ok()?;
        let conventional: Vec<_> = self.template.requests().into_iter().map(Request::new).collect();
        let mut batch = conventional.clone();
        for request in &mut batch {
            framing.apply(request, self.template.min_header_len(), u16::midpoint);
        }
        let mut case = Case::new(self.template.clone(), format, self.limit_size(64));
        case.indirect_desc = self.features.contains(Features::INDIRECT_DESC);
        let is_distinct = framing == Framing::Conventional || batch != conventional;
        case.steps.push(Step::Publish(batch));
        grow_queue(&mut case);
        (is_distinct && allows_framing(&case, framing)).then_some(case)
    }

    /// The case that `seed` selects. About one in eight is valid.
    pub fn generate(&self, seed: u64) -> Case {
        self.generate_case(&mut Choices::from_seed(seed))
    }

    /// The case that a fuzzer's input selects. The empty input gives one valid request.
    pub fn generate_from_bytes(&self, bytes: &[u8]) -> Case {
        self.generate_case(&mut Choices::from_bytes(bytes))
    }

    /// Returns `case` with one to three changes that `seed` selects. A case that cannot be built, or
    /// that its template does not permit, is returned as it is.
    pub fn mutate(&self, case: &Case, seed: u64) -> Case {
        let (mut case, choices) = (case.clone(), &mut Choices::from_seed(seed));
        if case.is_permitted() {
            for _ in 0..choices.choose_u16(1..=3) {
                self.apply_permitted(&mut case, choices, Self::change_case);
            }
        }
        case
    }

    fn generate_case(&self, choices: &mut Choices<'_>) -> Case {
        let fault_count = choices.choose(&[0, 1, 1, 1, 1, 2, 2, 4]);
        let is_packed = self.features.contains(Features::RING_PACKED) && choices.choose_one_in(2);
        let format = if is_packed { RingFormat::Packed } else { RingFormat::Split };
        let size = choices.choose(&[16, 1, 2, 4, 8, 8, 32, 64, 256, 1024]);
        let mut case = self.choose_queue(format, size, choices);
        case.indirect_desc &= !choices.choose_one_in(8);
        if self.template.device.validate().is_err() {
            return case;
        }
        case.steps.push(Step::Publish(vec![self.choose_request(&case, choices)]));
        grow_queue(&mut case);
        for _ in 0..choices.choose_index(6) {
            self.apply_permitted(&mut case, choices, Self::insert_request);
        }
        for _ in 0..fault_count {
            self.apply_permitted(&mut case, choices, Self::add_fault);
        }
        if self.sequences && choices.choose_one_in(2) {
            for _ in 0..choices.choose_u16(1..=4) {
                self.apply_permitted(&mut case, choices, Self::insert_step);
            }
        }
        if !self.start_at_zero && choices.choose_one_in(2) {
            case.start_index = choose_start_index(&case, choices);
        }
        case
    }

    /// Returns `size`, or the largest power of two that the device accepts if that is less.
    pub(super) fn limit_size(&self, size: u16) -> u16 {
        size.min(1 << self.max_queue_size.max(1).ilog2())
    }

    /// Chooses a valid queue of about `size` entries, which is a power of two, with no steps.
    pub(super) fn choose_queue(
        &self,
        format: RingFormat,
        size: u16,
        choices: &mut Choices<'_>,
    ) -> Case {
        let mut case = Case::new(self.template.clone(), format, self.limit_size(size));
        if format == RingFormat::Packed && choices.choose_one_in(4) {
            case.queue_size -= choices.choose_index(case.queue_size.div_ceil(2).into());
        }
        case.indirect_desc = self.features.contains(Features::INDIRECT_DESC);
        case.event_idx = self.features.contains(Features::EVENT_IDX) && choices.choose_one_in(2);
        case.descending_ids = choices.choose_one_in(2);
        case
    }

    /// Chooses a valid request for `case`, in a combination of the framings.
    pub(super) fn choose_request(&self, case: &Case, choices: &mut Choices<'_>) -> Request {
        let mut request = Request::new(choices.choose(&case.template.requests()));
        let mut is_required = !self.framings.contains(&Framing::Conventional);
        for &framing in self.framings.iter().filter(|&&framing| allows_framing(case, framing)) {
            if std::mem::take(&mut is_required) || choices.choose_one_in(4) {
                let choose_offset = |min, max| choices.choose_u16(min..=max);
                framing.apply(&mut request, case.template.min_header_len(), choose_offset);
            }
        }
        request
    }

    /// Applies `change`, and tries again if the result is the same or is not permitted.
    fn apply_permitted(
        &self,
        case: &mut Case,
        choices: &mut Choices<'_>,
        change: fn(&Self, &mut Case, &mut Choices<'_>),
    ) {
        for _ in 0..MAX_ATTEMPTS {
            let mut candidate = case.clone();
            change(self, &mut candidate, choices);
            grow_queue(&mut candidate);
            if candidate != *case
                && candidate.queue_size <= self.max_queue_size.max(case.queue_size)
                && candidate.requests().count() <= MAX_REQUESTS
                && candidate.is_permitted()
            {
                return *case = candidate;
            }
        }
    }

    fn change_case(&self, case: &mut Case, choices: &mut Choices<'_>) {
        match choices.choose_index(12) {
            0 | 1 => self.insert_request(case, choices),
            2 | 3 if self.sequences => self.insert_step(case, choices),
            4 if !self.start_at_zero => case.start_index = choose_start_index(case, choices),
            5 => case.event_idx ^= self.features.contains(Features::EVENT_IDX),
            6 => case.queue_size = self.limit_size(1 << choices.choose_index(11)),
            7 => {
                let index = choices.choose_index(case.requests().count().max(1));
                if let Some(request) = case.requests_mut().nth(index.into()) {
                    request.mutations.pop();
                }
            }
            _ => self.add_fault(case, choices),
        }
    }

    /// Inserts a valid request into the first batch.
    fn insert_request(&self, case: &mut Case, choices: &mut Choices<'_>) {
        let request = self.choose_request(case, choices);
        match case.steps.first_mut() {
            Some(Step::Publish(batch)) => {
                batch.insert(choices.choose_index(batch.len() + 1).into(), request);
            }
            _ => case.steps.insert(0, Step::Publish(vec![request])),
        }
    }

    fn add_fault(&self, case: &mut Case, choices: &mut Choices<'_>) {
        let request_count = case.requests().count();
        match choices.choose_index(48) {
            45 => case.area_mutations.push(choose_area_mutation(case, choices)),
            46 => case.queue_size += choices.choose_index(case.queue_size.into()),
            47 => case.indirect_desc = false,
            _ if request_count == 0 => {}
            _ => {
                // A device stops at the first fault, so faults mostly combine in the last request.
                let distance =
                    if choices.choose_one_in(4) { choices.choose_index(request_count) } else { 0 };
                let (index, original) = (request_count - 1 - usize::from(distance), case.clone());
                if let Some(request) = case.requests_mut().nth(index) {
                    mutate_request(&original, request, choices);
                }
            }
        }
    }

    /// Inserts a step after one of the batches, or splits that batch in two.
    fn insert_step(&self, case: &mut Case, choices: &mut Choices<'_>) {
        let index = usize::from(choices.choose_index(case.steps.len().max(1)));
        let Some(Step::Publish(batch)) = case.steps.get(index) else { return };
        let mut batch = batch.clone();
        let step = match choices.choose_index(8) {
            0 => Step::Wait,
            1 => Step::RestartRing,
            2 => Step::SetMemTable,
            3 => Step::Publish(vec![self.choose_request(case, choices)]),
            4 => Step::Publish(batch.split_off(choices.choose_index(batch.len()).into())),
            _ => {
                let request = choices.choose_index(batch.len());
                let mutation = choose_field_mutation(case, &batch[usize::from(request)], choices);
                Step::Rewrite { request, mutation }
            }
        };
        case.steps.splice(index..=index, [Step::Publish(batch), step]);
    }
}

fn allows_framing(case: &Case, framing: Framing) -> bool {
    match framing {
        Framing::Indirect => case.indirect_desc,
        Framing::IndirectTail => case.indirect_desc && case.format == RingFormat::Split,
        _ => true,
    }
}

/// Raises the queue size to a power of two, if the requests or their own buffers do not fit.
pub(super) fn grow_queue(case: &mut Case) {
    let longest = case.requests().map(|request| request.buffers.len()).max().unwrap_or(0);
    let required = case.count_ring_entries().max(longest);
    if required > case.queue_size.into() {
        case.queue_size = required.next_power_of_two().try_into().unwrap_or(u16::MAX);
    }
}
