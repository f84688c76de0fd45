//! Running the handler on a chain that has been read, and completing that chain.

use std::mem;

use virtq::mem::MemoryAccess;
use virtq::wire::{ByteOrder, QueueIndex};

use super::builder::Progress;
use super::chain::{Chain, Segment};
use super::ops::{ChainId, RingOps};
use super::translation::TranslationCache;
use crate::Violation;
use crate::rules::{Log, violations};

/// What a device did with a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It has finished. The driver gets the chain back, with the number of bytes written.
    Done,
    /// It cannot use the chain yet. The chain stays in the ring, and the batch ends.
    Later,
}

/// The completion of a served chain that is [held](crate::queue::Queue::hold_completions).
#[derive(Debug)]
pub struct HeldCompletion {
    pub(super) chain: ChainId,
    pub(super) used_len: u32,
}

impl HeldCompletion {
    pub(crate) fn id(&self) -> u16 {
        self.chain.id
    }

    /// The length that the used entry will report.
    pub(crate) fn used_len_mut(&mut self) -> &mut u32 {
        &mut self.used_len
    }
}

/// How chains are completed. The batch loop is compiled once for each mode but `BROKEN`, so a queue
/// pays only for its own.
pub(super) mod mode {
    /// One used entry for each chain.
    pub(crate) const EACH: u8 = 0;
    /// One used entry for each run of chains that were written in full.
    pub(crate) const IN_ORDER: u8 = 1;
    /// Completions go through `held`, because the caller asked or because memory has a dirty bitmap.
    pub(crate) const DEFERRED: u8 = 2;
    /// After a violation, and during a batch in case its handler panics.
    pub(crate) const BROKEN: u8 = 3;
}

/// `Err` ends the batch, with the violation that caused that, if one did.
pub(super) type Step = Result<(), Option<Violation>>;

/// The state of one batch, which stays in registers.
pub(super) struct Batch<'a, R, H, const MODE: u8> {
    pub(super) ring: &'a mut R,
    pub(super) snapshot: R,
    pub(super) remaining_count: usize,
    /// In `IN_ORDER` mode, the completion of a run of chains that has no used entry yet.
    run: HeldCompletion,
    handler: &'a mut H,
}

impl<'a, R: RingOps, H, const MODE: u8> Batch<'a, R, H, MODE> {
    #[inline(always)]
    pub(super) fn new(ring: &'a mut R, limit: usize, handler: &'a mut H) -> Self {
        let chain = ChainId { id: 0, entry_count: 0 };
        let (snapshot, run) = (ring.snapshot(), HeldCompletion { chain, used_len: 0 });
        Self { ring, snapshot, remaining_count: limit, run, handler }
    }

    /// Runs the handler on one chain, and completes the chain if the handler has finished with it.
    // A debug build would otherwise compile 18 copies for each handler.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn serve_chain<D: MemoryAccess>(
        &mut self,
        in_flight: &mut InFlight,
        cache: &TranslationCache,
        chain_id: ChainId,
        scratch: &[Segment],
        progress: Progress,
    ) -> Step
    where
        H: FnMut(&mut Chain<'_, D>) -> Result<Outcome, Violation>,
    {
        let InFlight { queue, generation, id_generations, held, notes } = in_flight;
        let (ChainId { id, entry_count }, generation) = (chain_id, *generation);
        let (total, readable) = (progress.total(), progress.readable());
        if total.byte_count > 1 << 32 {
            return Err(Some(violations::too_many_bytes(id, total.byte_count)));
        }
        let id_generation = get_id_generation(id_generations, id);
        if *id_generation >= generation {
            return Err(Some(violations::already_in_flight(id)));
        }

        let segments = &scratch[..total.segment_count];
        let order = ByteOrder::from_features(cache.features);
        let mut chain = Chain::new(segments, total.byte_count, readable, order, notes, *queue);
        let result = (self.handler)(&mut chain);
        if MODE == mode::DEFERRED && cache.memory.has_dirty_bitmap() {
            chain.mark_written_dirty(readable, &cache.memory);
        }
        if result? == Outcome::Later {
            return Err(None);
        }

        let used_len = chain.used_len();
        self.snapshot.advance_available(entry_count);
        *id_generation = if MODE == mode::DEFERRED { HELD_GENERATION } else { generation };
        if MODE == mode::DEFERRED {
            held.push(HeldCompletion { chain: chain_id, used_len });
        } else if MODE == mode::IN_ORDER && chain.writer.remaining() == 0 {
            let entry_count = self.run.chain.entry_count + entry_count;
            self.run = HeldCompletion { chain: ChainId { id, entry_count }, used_len };
        } else {
            let entry_count = mem::take(&mut self.run.chain.entry_count) + entry_count;
            self.snapshot.write_used(id, used_len, entry_count);
        }
        self.remaining_count -= 1;
        if self.remaining_count == 0 {
            self.ring.record_last_chain(chain_id, total.segment_count);
            return Err(None);
        }
        Ok(())
    }

    /// Writes the batch's cursors back to the ring, and publishes its used entries.
    #[inline(always)]
    pub(super) fn commit(mut self) {
        let HeldCompletion { chain, used_len } = self.run;
        if chain.entry_count != 0 {
            self.snapshot.write_used(chain.id, used_len, chain.entry_count);
        }
        self.ring.commit_available(&self.snapshot);
        self.ring.publish_used(&self.snapshot);
    }
}

/// The generation of an id whose completion is held: it is in use in every generation.
const HELD_GENERATION: u64 = u64::MAX;

/// What a queue records about the chains that it has served.
pub(super) struct InFlight {
    pub(super) queue: QueueIndex,
    /// Counts refreshes of the available count. An id is valid at most once in each generation.
    pub(super) generation: u64,
    /// For each id, the last generation that served it. A packed ring may use any 16-bit id, so
    /// this grows on demand.
    id_generations: Vec<u64>,
    pub(super) held: Vec<HeldCompletion>,
    pub(super) notes: Log,
}

impl InFlight {
    pub(super) fn new(queue: QueueIndex, queue_size: usize) -> Self {
        let id_generations = vec![0; queue_size];
        Self { queue, generation: 1, id_generations, held: Vec::new(), notes: Log::default() }
    }

    /// Adds a restored `completion` to the held ones. Returns `false` if its id is held already.
    pub(super) fn restore_completion(&mut self, completion: HeldCompletion) -> bool {
        let generation = get_id_generation(&mut self.id_generations, completion.chain.id);
        self.held.push(completion);
        mem::replace(generation, HELD_GENERATION) != HELD_GENERATION
    }

    /// Publishes the first `count` held completions, or all of them if there are fewer.
    #[inline(always)]
    pub(super) fn release_completions(&mut self, ring: &mut impl RingOps, count: usize) {
        let mut snapshot = ring.snapshot();
        for HeldCompletion { chain, used_len } in self.held.drain(..count.min(self.held.len())) {
            if let Some(id_generation) = self.id_generations.get_mut(usize::from(chain.id)) {
                *id_generation = self.generation;
            }
            snapshot.write_used(chain.id, used_len, chain.entry_count);
        }
        ring.publish_used(&snapshot);
    }
}

#[inline(always)]
fn get_id_generation(id_generations: &mut Vec<u64>, id: u16) -> &mut u64 {
    #[cold]
    #[inline(never)]
    fn grow_table(id_generations: &mut Vec<u64>, id: u16) -> &mut u64 {
        id_generations.resize(usize::from(id) + 1, 0);
        &mut id_generations[usize::from(id)]
    }

    if usize::from(id) < id_generations.len() {
        &mut id_generations[usize::from(id)]
    } else {
        grow_table(id_generations, id)
    }
}
