//! Saving and restoring a queue, for snapshots and migration.

use virtq::mem::MemoryAccess;
use virtq::wire::packed::Position;
use virtq::wire::{DeviceAddress, Features, QueueAreas, QueueIndex, QueueSize};

use super::completion::HeldCompletion;
use super::ops::ChainId;
use super::packed::count_in_flight;
use super::queue::{Queue, Ring};
use crate::Violation;
use crate::memory::GuestMemory;

/// The state of a [`Queue`] outside guest memory, as plain integers for any serialization format.
///
/// A cursor is a split ring's 16-bit index, or a packed ring's offset with the wrap counter in bit 15.
///
/// ```
/// use virtq::wire::{DeviceAddress, Features, QueueIndex, QueueSize, RingFormat, RingLayout};
/// use virtq_emu::memory::GuestMemory;
/// use virtq_emu::queue::Queue;
///
/// let (base, size) = (DeviceAddress::new(0), QueueSize::new(8).unwrap());
/// let areas = RingLayout::modern(RingFormat::Split, size).to_areas(base, size);
/// let new_memory = || GuestMemory::new(&[(base, 4096)]);
/// let state = Queue::new(new_memory()?, QueueIndex(0), &areas, Features::VERSION_1)?.save_state();
/// assert_eq!(Queue::restore(new_memory()?, &state)?.save_state(), state);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueState {
    /// The queue's index within its device.
    pub index: u16,
    /// The number of ring entries.
    pub size: u16,
    /// The negotiated feature bits, which select the ring format.
    pub features: u64,
    /// The guest address of the descriptor area.
    pub descriptor_area: u64,
    /// The guest address of the driver area.
    pub driver_area: u64,
    /// The guest address of the device area.
    pub device_area: u64,
    /// The cursor of the next chain to serve.
    pub next_available: u16,
    /// The cursor of the next used entry.
    pub next_used: u16,
    /// The number of ring entries published since the last [`Queue::needs_interrupt`].
    pub unsignalled_count: u32,
    /// On a split ring whose kicks are suppressed, `next_available` at the last write of
    /// `avail_event`. A packed ring has `None`.
    pub disarmed_index: Option<u16>,
    /// Whether [`Queue::hold_completions`] was called.
    pub is_holding: bool,
    /// The held completions, in order of release. They cover `next_used..next_available`.
    pub held: Vec<CompletionState>,
}

/// A held completion in a [`QueueState`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CompletionState {
    /// The head index on a split ring, and the buffer id on a packed one.
    pub id: u16,
    /// The number of bytes written to the chain.
    pub used_len: u32,
    /// The number of ring entries that the chain takes: always 1 on a split ring.
    pub entry_count: u16,
}

/// Why a [`QueueState`] is invalid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum RestoreError {
    #[error("size is {size}; a queue has 1 to 32768 entries")]
    Size { size: u16 },
    /// [`Queue::new`] refuses the size or the areas.
    #[error("the saved ring is invalid: {0}")]
    Ring(Violation),
    #[error(
        "next_available {next_available:#x} and next_used {next_used:#x} are out of range, or more \
         than size {size} apart"
    )]
    Cursors { next_available: u16, next_used: u16, size: u16 },
    #[error(
        "next_available is {in_flight_count} entries past next_used, but held covers \
         {held_entry_count}"
    )]
    InFlightCount { in_flight_count: usize, held_entry_count: u64 },
    #[error("held[{index}] has id {id} and entry_count {entry_count}, invalid for size {size}")]
    Completion { index: usize, id: u16, entry_count: u16, size: u16 },
    #[error("held[{index}] repeats id {id}")]
    DuplicateId { index: usize, id: u16 },
    #[error("held has {held_count} completions, but is_holding is false")]
    NotHolding { held_count: usize },
}

impl<D: MemoryAccess> Queue<D> {
    /// Returns the state from which [`Queue::restore`] continues. It does not access guest memory.
    ///
    /// A violation is not part of the state. The chain that caused it is still the next one, and the
    /// restored queue validates it again. An id that was offered twice is then valid, unless the
    /// completion of its first use is still held.
    pub fn save_state(&self) -> QueueState {
        let cache = &self.core.cache;
        let [descriptor_area, driver_area, device_area] =
            cache.areas.each_ref().map(|area| area.start);
        let (next_available, next_used, unsignalled_count, disarmed_index) = match &self.ring {
            Ring::Split(ring) => (
                ring.next_available as u16,
                ring.next_used as u16,
                ring.next_used.wrapping_sub(ring.signalled_used),
                ring.disarmed_index,
            ),
            Ring::Packed(ring) => {
                (ring.next_available.bits(), ring.next_used.bits(), ring.unsignalled_count, None)
            }
        };
        let save_completion = |&HeldCompletion { chain, used_len }: &HeldCompletion| {
            CompletionState { id: chain.id, used_len, entry_count: chain.entry_count as u16 }
        };
        QueueState {
            index: self.core.in_flight.queue.0,
            size: cache.size.get(),
            features: cache.features.bits(),
            descriptor_area,
            driver_area,
            device_area,
            next_available,
            next_used,
            unsignalled_count: u32::try_from(unsignalled_count).unwrap_or(u32::MAX),
            disarmed_index,
            is_holding: self.core.is_holding,
            held: self.core.in_flight.held.iter().map(save_completion).collect(),
        }
    }
}

impl Queue {
    /// Validates `state`, and opens a queue that continues from it.
    ///
    /// It neither reads nor writes `memory`, so the contents may be loaded afterwards.
    pub fn restore(memory: GuestMemory, state: &QueueState) -> Result<Self, RestoreError> {
        let size = QueueSize::new(state.size).ok_or(RestoreError::Size { size: state.size })?;
        let [descriptors, driver, device] =
            [state.descriptor_area, state.driver_area, state.device_area].map(DeviceAddress::new);
        let areas = QueueAreas { size, descriptors, driver, device };
        let features = Features::from_bits_retain(state.features);
        let mut queue = Self::new(memory, QueueIndex(state.index), &areas, features)
            .map_err(RestoreError::Ring)?;
        let in_flight_count = queue.restore_cursors(state)?;
        queue.restore_completions(state, in_flight_count)?;
        Ok(queue)
    }

    /// Returns the number of ring entries between the cursors.
    fn restore_cursors(&mut self, state: &QueueState) -> Result<usize, RestoreError> {
        let QueueState { next_available, next_used, size, .. } = *state;
        let error = RestoreError::Cursors { next_available, next_used, size };
        let unsignalled_count = state.unsignalled_count as usize;
        match &mut self.ring {
            Ring::Split(ring) => {
                let in_flight_count = next_available.wrapping_sub(next_used);
                if in_flight_count > size {
                    return Err(error);
                }
                ring.set_cursors(next_available, in_flight_count);
                ring.signalled_used = ring.next_used.wrapping_sub(unsignalled_count);
                ring.disarmed_index = state.disarmed_index;
                Ok(in_flight_count.into())
            }
            Ring::Packed(ring) => {
                let [available, used] = [next_available, next_used].map(Position::from_bits);
                let in_flight_count =
                    count_in_flight(available, used, ring.ring.size()).ok_or(error)?;
                ring.set_cursors(available, used);
                ring.unsignalled_count = unsignalled_count;
                Ok(in_flight_count)
            }
        }
    }

    fn restore_completions(
        &mut self,
        state: &QueueState,
        in_flight_count: usize,
    ) -> Result<(), RestoreError> {
        let (held, size) = (&state.held, state.size);
        if state.is_holding {
            self.hold_completions();
        } else if !held.is_empty() {
            return Err(RestoreError::NotHolding { held_count: held.len() });
        }
        for (index, &CompletionState { id, used_len, entry_count }) in held.iter().enumerate() {
            let is_valid = match self.ring {
                Ring::Split(_) => id < size && entry_count == 1,
                Ring::Packed(_) => (1..=size).contains(&entry_count),
            };
            if !is_valid {
                return Err(RestoreError::Completion { index, id, entry_count, size });
            }
            let chain = ChainId { id, entry_count: entry_count.into() };
            if !self.core.in_flight.restore_completion(HeldCompletion { chain, used_len }) {
                return Err(RestoreError::DuplicateId { index, id });
            }
        }
        let held_entry_count = held.iter().map(|held| u64::from(held.entry_count)).sum();
        if held_entry_count != in_flight_count as u64 {
            return Err(RestoreError::InFlightCount { in_flight_count, held_entry_count });
        }
        Ok(())
    }
}
