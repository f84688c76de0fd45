//! Mutating a device's responses and configuration. A `Personality` injects faults into its rings.

use std::task::Waker;

use virtq::wire::{ByteOrder, DeviceType, Features, QueueIndex};

use super::input::FuzzInput;
use crate::devices::{ActiveQueue, ConfigRules, Queues};
use crate::queue::{Chain, Outcome};
use crate::{Device, Violation};

/// The most bytes in a response that the model did not write.
const MAX_FORGED_LEN: u64 = 256;

/// Wraps a device model, and [mutates](FuzzInput::mutate) its configuration and responses.
///
/// It also completes some requests itself, which fills receive queues that the model would leave
/// waiting. Responses are mutated only under a [`Personality`](crate::Personality) that holds
/// completions, such as [`Quirk::Batch`](crate::faults::Quirk::Batch).
///
/// ```
/// use virtq_emu::BlkDevice;
/// use virtq_emu::fuzz::MutatingDevice;
///
/// let device = MutatingDevice::new(BlkDevice::in_memory(4096), vec![1, 1, 0, 0, 9]);
/// assert!(device.is_config_mutated());
/// ```
#[derive(Debug)]
pub struct MutatingDevice<D> {
    /// The wrapped model.
    pub model: D,
    /// Input for the configuration, which is mutated alike on each read, and then for responses.
    mutations: Vec<u8>,
    /// Where the next response's mutations start.
    offset: usize,
    mutated_response_count: usize,
}

impl<D: Device> MutatingDevice<D> {
    /// Wraps `model`. `mutations` is fuzz input, and if it is empty nothing is mutated.
    pub fn new(model: D, mutations: Vec<u8>) -> Self {
        let mut input = FuzzInput::new(&mutations);
        mutate_config(&mut model.config(ByteOrder::Little), &mut input);
        let offset = mutations.len() - input.remaining().len();
        Self { model, mutations, offset, mutated_response_count: 0 }
    }

    /// How many responses have been changed or forged.
    pub fn mutated_response_count(&self) -> usize {
        self.mutated_response_count
    }

    /// Whether the configuration space differs from the model's.
    pub fn is_config_mutated(&self) -> bool {
        self.config(ByteOrder::Little) != self.model.config(ByteOrder::Little)
    }
}

#[deny(clippy::missing_trait_methods)]
impl<D: Device> Device for MutatingDevice<D> {
    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        let input = &mut FuzzInput::new(&self.mutations[self.offset..]);
        if input.remaining().is_empty() {
            return self.model.serve(queues);
        }
        let count = &mut self.mutated_response_count;
        let result = (0..self.model.queue_count())
            .map(QueueIndex)
            .try_for_each(|queue| queues.serve(queue, |chain| Ok(forge(chain, input, count))))
            .and_then(|()| self.model.serve(queues));
        queues
            .active_queues
            .iter_mut()
            .flatten()
            .for_each(|queue| mutate_responses(queue, input, count));
        self.offset = self.mutations.len() - input.remaining().len();
        result
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        let mut config = self.model.config(order);
        mutate_config(&mut config, &mut FuzzInput::new(&self.mutations));
        config
    }

    fn config_equals(&self, bytes: &[u8], order: ByteOrder) -> bool {
        self.config(order) == bytes
    }

    fn config_rules(&self) -> ConfigRules {
        self.model.config_rules()
    }

    fn device_type(&self) -> DeviceType {
        self.model.device_type()
    }

    fn features(&self) -> Features {
        self.model.features()
    }

    fn queue_count(&self) -> u16 {
        self.model.queue_count()
    }

    fn is_stream(&self, queue: QueueIndex) -> bool {
        self.model.is_stream(queue)
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8], order: ByteOrder) {
        self.model.write_config(offset, bytes, order);
    }

    fn check_config_read(&mut self, offset: usize, len: usize) -> Result<(), Violation> {
        self.model.check_config_read(offset, len)
    }

    /// A mutated message may need no response.
    fn list_overdue_responses(&self) -> Vec<Violation> {
        if self.mutations.is_empty() { self.model.list_overdue_responses() } else { Vec::new() }
    }

    fn attach(&mut self, waker: Waker) {
        self.model.attach(waker);
    }

    fn reset(&mut self) {
        self.model.reset();
    }
}

/// Most runs keep the configuration, since a run ends if the driver rejects it.
fn mutate_config(config: &mut Vec<u8>, input: &mut FuzzInput<'_>) {
    if input.choose_index(4) == 1 {
        input.mutate(config);
    }
}

/// Either responds with zeroes, which are then mutated like any response, or leaves `chain` to the model.
fn forge(chain: &mut Chain<'_>, input: &mut FuzzInput<'_>, count: &mut usize) -> Outcome {
    if input.choose_index(8) != 1 {
        return Outcome::Later;
    }
    chain.writer.write_zeroes(MAX_FORGED_LEN - u64::from(input.read_u8()));
    *count += 1;
    Outcome::Done
}

/// Mutates the responses that this turn has left held in `queue`, and adds those that change to `count`.
fn mutate_responses(queue: &mut ActiveQueue, input: &mut FuzzInput<'_>, count: &mut usize) {
    let Some((first, older_count)) = queue.newly_held else { return };
    let cursors = std::iter::successors(Some(first), |&cursor| queue.reader.find_chain_end(cursor));
    for (held, cursor) in queue.queue.held_completions().iter_mut().skip(older_count).zip(cursors) {
        let written = held.used_len_mut();
        *written = crate::faults::mutate_response(&queue.reader, cursor, *written, |response| {
            let original = response.clone();
            input.mutate(response);
            *count += usize::from(*response != original);
        });
    }
}
