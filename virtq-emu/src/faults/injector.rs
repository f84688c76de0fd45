//! Applies a personality to one device.

use fastrand::Rng;
use virtq::wire::{Features, QueueSize, RingFormat};

use super::corruption::{
    corrupt_descriptors, corrupt_response, corrupt_used_index, inject_completion,
};
use super::personality::{Fault, Personality, Quirk};
use crate::devices::ActiveQueue;
use crate::queue::ring::Cursor;

/// The number of ticks between an invalid used id or index and `NEEDS_RESET`, so that a driver that
/// validates its ring detects the fault first.
const NEEDS_RESET_DELAY: u32 = 64;

/// What the device's state machine must do for the injector.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct InjectorAction {
    /// One bit for each queue that raises an interrupt, even if the driver has suppressed it.
    pub(crate) interrupts: u64,
    pub(crate) config_changed: bool,
    pub(crate) needs_reset: bool,
}

#[derive(Debug)]
pub(crate) struct FaultInjector {
    personality: Personality,
    rng: Rng,
    /// The next fault, and the number of requests to serve before it.
    scheduled: Option<(Fault, u64)>,
    /// The number of ticks until held completions are released.
    release_delay: u32,
    /// The number of ticks until the device sets `NEEDS_RESET`.
    needs_reset_delay: Option<u32>,
    config_read_count: u32,
    /// Each kind of fault that has been injected, once.
    pub(crate) injected_faults: Vec<Fault>,
    /// A fault has been injected since the last reset.
    pub(crate) has_injected: bool,
}

fn affects_request(fault: Fault) -> bool {
    use Fault::*;
    !matches!(fault, RefuseFeatures | NoQueues | GarbageConfig | UnstableConfig | EndlessReset)
}

impl FaultInjector {
    pub(crate) fn new(personality: Personality) -> Self {
        let mut injector = Self {
            personality,
            rng: Rng::with_seed(personality.seed),
            scheduled: None,
            release_delay: 0,
            needs_reset_delay: None,
            config_read_count: 0,
            injected_faults: Vec::new(),
            has_injected: false,
        };
        injector.reset();
        injector
    }

    pub(crate) fn reset(&mut self) {
        (self.needs_reset_delay, self.has_injected) = (None, false);
        self.schedule_fault(|_| true);
    }

    /// Whether to inject `fault`, which affects no request. If so, it is recorded as injected.
    pub(crate) fn try_inject(&mut self, fault: Fault) -> bool {
        let is_scheduled = self.scheduled.is_some_and(|(scheduled, _)| scheduled == fault);
        self.has_injected |= is_scheduled;
        if is_scheduled && !self.injected_faults.contains(&fault) {
            self.injected_faults.push(fault);
        }
        is_scheduled
    }

    /// Whether the queues must hold their completions for the injector to release.
    pub(crate) fn holds_completions(&self) -> bool {
        self.personality.faults != 0 || self.delays_completions()
    }

    /// Returns the maximum queue size that the device reports, which is at most `max_size`.
    pub(crate) fn limit_queue_size(&mut self, max_size: QueueSize) -> QueueSize {
        let size = self.has_quirk(Quirk::TinyQueues).then(|| self.choose_one(&[4, 8, 16]));
        size.and_then(QueueSize::new).map_or(max_size, |size| size.min(max_size))
    }

    /// Returns how many reads show a reset as incomplete. `u32::MAX` means every read.
    pub(crate) fn choose_reset_reads(&mut self) -> u32 {
        match self.has_quirk(Quirk::SlowReset) {
            _ if self.try_inject(Fault::EndlessReset) => u32::MAX,
            true => self.rng.u32(1..=16),
            false => 0,
        }
    }

    /// Returns the result of a configuration read whose correct result is `value`, and whether the
    /// generation advances after it.
    pub(crate) fn read_config(&mut self, value: u32, may_tear: bool) -> (u32, bool) {
        if self.try_inject(Fault::GarbageConfig) {
            (u32::MAX, false)
        } else if self.try_inject(Fault::UnstableConfig) {
            (self.rng.u32(..), true)
        } else {
            // 512 consecutive reads in every 1024 are stable, so that any retry loop terminates.
            self.config_read_count = (self.config_read_count + 1) % 1024;
            let changes =
                self.config_read_count < 512 && self.sample_quirk(Quirk::ConfigChanges, 8);
            // The field has another value for this one read, and a different one each time.
            let difference = if changes && may_tear { self.config_read_count + 1 } else { 0 };
            (value ^ difference, changes)
        }
    }

    /// Injects the scheduled fault, if it is due, into the chains that the device has just served.
    pub(crate) fn process_served(&mut self, queues: &mut [Option<ActiveQueue>]) -> InjectorAction {
        let mut action = InjectorAction::default();
        for (queue_index, active) in queues.iter_mut().enumerate() {
            let Some(active) = active else { continue };
            let Some((mut cursor, first_index)) = active.newly_held.take() else { continue };
            if first_index == 0 && self.has_quirk(Quirk::Late) {
                self.release_delay = self.rng.u32(1..=8);
            }
            for held_index in first_index..active.queue.held_completions().len() {
                let Some((fault, countdown)) = self.scheduled else { break };
                // Read first, since the fault may corrupt the chain.
                let Some(next) = active.reader.find_chain_end(cursor) else { break };
                if countdown != 0 || !affects_request(fault) {
                    self.scheduled = Some((fault, countdown.saturating_sub(1)));
                } else {
                    self.inject_request_fault(fault, active, cursor, held_index);
                    if active.is_halted {
                        action.interrupts |= u64::from(fault != Fault::Silence) << queue_index;
                        action.needs_reset |= fault == Fault::GiveUp;
                        break;
                    }
                    self.schedule_fault(affects_request);
                }
                cursor = next;
            }
            if !self.delays_completions() {
                active.release_completions(usize::MAX);
            }
        }
        action
    }

    /// Advances time by one tick, on a running device that has nothing to serve.
    pub(crate) fn tick(
        &mut self,
        queues: &mut [Option<ActiveQueue>],
        features: Features,
    ) -> InjectorAction {
        self.release_delay = self.release_delay.saturating_sub(1);
        self.needs_reset_delay = self.needs_reset_delay.map(|ticks| ticks.saturating_sub(1));
        let mut action = InjectorAction {
            interrupts: 0,
            config_changed: self.sample_quirk(Quirk::ConfigChanges, 32),
            needs_reset: self.needs_reset_delay.take_if(|ticks| *ticks == 0).is_some(),
        };
        for (index, active) in queues.iter_mut().enumerate() {
            let Some(active) = active else { continue };
            action.interrupts |=
                u64::from(self.sample_quirk(Quirk::SpuriousInterrupts, 8)) << index;
            if self.release_delay != 0 || !active.has_held_completions() {
                continue;
            }
            if active.is_stream {
                active.release_completions(usize::MAX);
                continue;
            }
            let held = active.queue.held_completions();
            let count = if self.has_quirk(Quirk::Batch) {
                1 + self.choose_index(held.len())
            } else {
                held.len()
            };
            if self.has_quirk(Quirk::Reorder) && !features.contains(Features::IN_ORDER) {
                (0..count).for_each(|front| {
                    held.swap(front, front + self.choose_index(held.len() - front))
                });
            }
            active.release_completions(count);
        }
        action
    }

    /// Whether a later tick will produce an event that the driver may be waiting for.
    pub(crate) fn is_busy(&self, queues: &mut [Option<ActiveQueue>]) -> bool {
        self.needs_reset_delay.is_some()
            || queues.iter_mut().flatten().any(|active| active.has_held_completions())
    }

    /// Injects `fault` into the chain at `cursor`, whose completion is held at `held_index`.
    fn inject_request_fault(
        &mut self,
        fault: Fault,
        active: &mut ActiveQueue,
        cursor: Cursor,
        held_index: usize,
    ) {
        self.try_inject(fault);
        // From now on, the device may be the cause of an invalid ring.
        active.disable_checker();
        let used_len = active.queue.held_completions()[held_index].used_len_mut();
        match fault {
            Fault::LengthTooLong => {
                *used_len = self.choose_one(&[used_len.saturating_add(1), 1 << 31, !0])
            }
            Fault::LengthZero => *used_len = 0,
            Fault::Scribble => corrupt_descriptors(&active.reader, cursor),
            Fault::GarbageReply => {
                corrupt_response(&active.reader, cursor, self.rng.u8(0x10..0xf0))
            }
            _ => self.inject_halting_fault(fault, active, held_index),
        }
    }

    /// Injects a fault after which the driver may free any buffer of the queue, and halts the queue.
    fn inject_halting_fault(&mut self, fault: Fault, active: &mut ActiveQueue, held_index: usize) {
        let id = u32::from(active.queue.held_completions()[held_index].id());
        active.release_completions(held_index + usize::from(fault == Fault::DoubleCompletion));
        (active.is_halted, self.scheduled) = (true, None);
        let (reader, next_used) = (&active.reader, active.queue.next_used());
        let (size, is_split) = (reader.size() as u32, reader.format() == RingFormat::Split);
        match fault {
            Fault::GiveUp | Fault::Silence => return,
            Fault::IndexJump if is_split => {
                corrupt_used_index(reader, next_used, self.choose_one(&[size as u16 + 1, 0x8001]));
            }
            Fault::IndexBack if is_split => corrupt_used_index(reader, next_used, u16::MAX),
            Fault::DoubleCompletion => inject_completion(reader, next_used, id),
            Fault::IdNotInFlight => {
                let mut held_ids: Vec<u32> =
                    active.queue.held_completions().iter().map(|held| held.id().into()).collect();
                held_ids.sort_unstable();
                // Start at the chain's second descriptor, or at one that a driver would reuse last.
                let start = self.choose_one(&[1, size / 2, size - 1]) + id;
                let free_id = (start..start + size)
                    .map(|id| id % size)
                    .find(|id| held_ids.binary_search(id).is_err());
                inject_completion(reader, next_used, free_id.unwrap_or(size));
            }
            // A split ring's used id has 32 bits. A driver that truncates it accepts the third value.
            _ if is_split => {
                inject_completion(reader, next_used, self.choose_one(&[size, 0xffff, 1 << 16 | id]))
            }
            _ => inject_completion(reader, next_used, self.choose_one(&[size, 0xffff])),
        }
        self.needs_reset_delay = Some(NEEDS_RESET_DELAY);
    }

    /// Schedules a random one of the personality's faults that satisfy `is_allowed`.
    fn schedule_fault(&mut self, is_allowed: impl Fn(Fault) -> bool) {
        let personality = self.personality;
        let faults: Vec<_> = Fault::ALL
            .iter()
            .copied()
            .filter(|&fault| fault.is_in(&personality) && is_allowed(fault))
            .collect();
        let limit = if personality.faults.is_power_of_two() { 1 } else { 16 };
        let countdown = personality.after.unwrap_or_else(|| self.rng.u64(..limit));
        self.scheduled = (!faults.is_empty()).then(|| (self.choose_one(&faults), countdown));
    }

    fn has_quirk(&self, quirk: Quirk) -> bool {
        quirk.is_in(&self.personality)
    }

    /// Returns `true` with probability `1 / period` if the personality has `quirk`.
    fn sample_quirk(&mut self, quirk: Quirk, period: u32) -> bool {
        self.has_quirk(quirk) && self.rng.u32(..period) == 0
    }

    fn delays_completions(&self) -> bool {
        [Quirk::Reorder, Quirk::Late, Quirk::Batch].into_iter().any(|quirk| self.has_quirk(quirk))
    }

    /// Draws a `u32`, since a random `usize` differs between 32-bit and 64-bit hosts.
    fn choose_index(&mut self, len: usize) -> usize {
        self.rng.u32(..len as u32) as usize
    }

    fn choose_one<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.choose_index(choices.len())]
    }
}
