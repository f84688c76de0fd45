//! A stream's periods in order of submission. Only a batch takes the lock, so one period costs no atomic operation.

use core::ops::Range;

use super::period::{Period, Slot};
use super::state::{State, Target};
use crate::dma::{AnyPlatform, PlatformBox};
use crate::queue::MapWhile;
use crate::wire::snd::Direction;
use crate::{Buffer, Error};

/// From `head` on, `sent_count` periods are with the device or completed, and the rest of `len` are staged.
#[derive(Debug)]
pub(super) struct PeriodRing {
    slots: PlatformBox<[Slot]>,
    pub(super) head: usize,
    pub(super) len: usize,
    sent_count: usize,
    pub(super) stream: u8,
    pub(super) direction: Direction,
}

/// Reduces an index below twice `capacity`.
#[inline(always)]
fn wrap(index: usize, capacity: usize) -> usize {
    if index < capacity { index } else { index - capacity }
}

#[inline(always)]
fn take_periods(
    slots: &mut [Slot],
    indices: &mut Range<usize>,
    stream: u8,
    direction: Direction,
) -> impl Iterator<Item = Period> {
    MapWhile(
        indices,
        #[inline(always)]
        move |index| {
            let index = wrap(index, slots.len());
            Some(Period {
                buffer: slots.get_mut(index)?.buffer.take()?,
                stream,
                direction,
                slot: index as u16,
            })
        },
    )
}

impl PeriodRing {
    pub(super) fn new(
        platform: &AnyPlatform,
        capacity: usize,
        stream: u8,
        direction: Direction,
    ) -> Result<Self, Error> {
        let slots = PlatformBox::slice(platform, capacity, |_| Slot::default())?;
        Ok(Self { slots, head: 0, len: 0, sent_count: 0, stream, direction })
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.len == self.slots.len()
    }

    /// Stages a period, in a ring that is not full.
    #[inline(always)]
    pub(super) fn push(&mut self, buffer: Buffer) {
        let index = wrap(self.head + self.len, self.slots.len());
        if let Some(slot) = self.slots.get_mut(index) {
            slot.fill(buffer);
            self.len += 1;
        }
    }

    /// Submits the staged periods. They stay staged while the stream is released, or if its queue is broken.
    #[inline(never)]
    pub(super) fn flush(&mut self, state: &mut State) {
        let Self { stream, direction, head, len, sent_count, ref mut slots } = *self;
        let (slots, indices) = (&mut **slots, &mut (head + sent_count..head + len));
        let mut rejected = None;
        self.sent_count += state.submit_with(
            stream,
            direction,
            #[inline(always)]
            |queue| {
                // The batch loop is large, so it is compiled for playback only, with a constant direction.
                rejected = match direction {
                    Direction::Output if indices.len() > 1 => queue
                        .submit_all(&mut take_periods(slots, indices, stream, Direction::Output))
                        .err(),
                    _ => take_periods(slots, indices, stream, direction)
                        .find_map(|period| queue.submit(period).err()),
                }
                .map(|rejected| rejected.request);
            },
        );
        if let Some(Period { buffer, slot, .. }) = rejected
            && let Some(slot) = slots.get_mut(usize::from(slot))
        {
            slot.fill(buffer);
        }
    }

    /// Reaps every queue, and takes the stream one step towards `target`, with its staged periods submitted.
    #[inline(never)]
    pub(super) fn advance(
        &mut self,
        state: &mut State,
        target: Target,
    ) -> Result<Option<()>, Error> {
        state.reap_then(|state| {
            self.flush(state);
            state.advance(self.stream.into(), target)
        })
    }

    /// Moves the stream's completed periods to their slots.
    #[inline(always)]
    pub(super) fn collect(&mut self, state: &mut State) -> Result<(), Error> {
        state.collect_periods(self.stream, self.direction, &mut self.slots)
    }

    /// Whether the oldest period has been collected.
    #[inline(always)]
    pub(super) fn can_pop(&self) -> bool {
        self.sent_count != 0 && self.slots.get(self.head).is_some_and(|slot| slot.buffer.is_some())
    }

    /// Takes the oldest period, if it has been collected.
    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<(Buffer, &Slot)> {
        let capacity = self.slots.len();
        let slot = self.slots.get_mut(self.head).filter(|_| self.sent_count != 0)?;
        let buffer = slot.buffer.take()?;
        self.head = wrap(self.head + 1, capacity);
        (self.len, self.sent_count) = (self.len - 1, self.sent_count - 1);
        Some((buffer, slot))
    }
}
