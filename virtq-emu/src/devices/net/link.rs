//! One direction of a link between network devices: a bounded FIFO of frames.

use std::collections::VecDeque;
use std::hint::cold_path;
use std::mem::offset_of;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use virtq::wire::net::{self, Header, HeaderMrgRxbuf};
use virtq::wire::{Features, Le16};
use zerocopy::IntoBytes;

use super::gso::{self, GsoFrame};

/// The maximum number of frames in a [`FrameQueue`].
pub(super) const CAPACITY: usize = 1024;

/// The length of the header that starts each [`Packet`].
pub(super) const HEADER_LEN: usize = size_of::<HeaderMrgRxbuf>();

/// A frame after its little-endian receive header, so that one copy fills a modern driver's buffer.
pub(super) struct Packet<'a> {
    pub(super) bytes: &'a mut [u8],
    /// The header is an injected fault, so it is delivered as it is. Otherwise its `num_buffers` is 1.
    pub(super) has_injected_count: bool,
}

impl Packet<'_> {
    #[inline]
    pub(super) fn header(&self) -> HeaderMrgRxbuf {
        let bytes: [u8; HEADER_LEN] = *self.bytes.first_chunk().expect("a packet has a header");
        zerocopy::transmute!(bytes)
    }

    #[inline]
    pub(super) fn set_header(&mut self, hdr: Header, num_buffers: Le16) {
        self.bytes[..HEADER_LEN].copy_from_slice(HeaderMrgRxbuf { hdr, num_buffers }.as_bytes());
    }

    #[inline]
    pub(super) fn frame(&self) -> &[u8] {
        &self.bytes[HEADER_LEN..]
    }

    #[inline(always)]
    pub(super) fn has_gso(&self) -> bool {
        self.bytes[offset_of!(Header, gso_type)] != 0
    }

    /// Completes a partial checksum and clears the header's checksum fields, unless `features` has
    /// `GUEST_CSUM`.
    #[inline(always)]
    pub(super) fn prepare_checksum(&mut self, features: Features) {
        if features.contains(net::GUEST_CSUM) {
            return;
        }
        let HeaderMrgRxbuf { hdr, num_buffers } = self.header();
        let words = [hdr.hdr_len, hdr.gso_size, hdr.csum_start, hdr.csum_offset];
        // A store just before the copy to guest memory would stall that copy's wider load.
        if words.into_iter().fold(u16::from(hdr.flags), |bits, word| bits | word.get()) != 0 {
            cold_path();
            if let Some(partial) = hdr.partial_checksum() {
                partial.finish(&mut self.bytes[HEADER_LEN..]);
            }
            self.set_header(Header { gso_type: hdr.gso_type, ..Header::default() }, num_buffers);
        }
    }
}

/// Packets, back to back in one buffer. It allocates only when the backlog reaches a new maximum.
#[derive(Debug, Default)]
pub(super) struct FrameQueue {
    entries: VecDeque<Entry>,
    buffer: Vec<u8>,
    /// The offset in `buffer` of the oldest packet.
    start: usize,
    /// The offset in `buffer` after the newest packet.
    end: usize,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    len: usize,
    has_injected_count: bool,
}

impl FrameQueue {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len() >= CAPACITY
    }

    /// Appends a packet with a frame of `frame_len` bytes, if `fill` initialises it and returns `Ok`.
    /// The queue must not be full.
    #[inline(always)]
    pub(super) fn push_with<E>(
        &mut self,
        frame_len: usize,
        fill: impl FnOnce(&mut Packet<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let len = HEADER_LEN + frame_len;
        if self.buffer.len() - self.end < len {
            self.reserve(len);
        }
        let bytes = &mut self.buffer[self.end..self.end + len];
        let mut packet = Packet { bytes, has_injected_count: false };
        fill(&mut packet)?;
        self.entries.push_back(Entry { len, has_injected_count: packet.has_injected_count });
        self.end += len;
        Ok(())
    }

    /// Moves the packets to the start of a buffer that is at most half full with `len` more bytes,
    /// so that each byte is moved a constant number of times on average.
    #[cold]
    fn reserve(&mut self, len: usize) {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        self.buffer.resize(self.buffer.len().max(2 * (self.end + len)), 0);
    }

    /// The oldest packet.
    #[inline]
    pub(super) fn front(&mut self) -> Option<Packet<'_>> {
        let &Entry { len, has_injected_count } = self.entries.front()?;
        Some(Packet { bytes: &mut self.buffer[self.start..self.start + len], has_injected_count })
    }

    /// Removes the oldest packet, if there is one.
    #[inline]
    pub(super) fn pop_front(&mut self) {
        self.start += self.entries.pop_front().map_or(0, |entry| entry.len);
        if self.entries.is_empty() {
            (self.start, self.end) = (0, 0);
        }
    }

    /// Replaces the oldest packet with its segments, unless a driver with `features` accepts it whole or
    /// it is not a valid GSO frame. The queue may then exceed its capacity.
    #[cold]
    pub(super) fn segment_front(&mut self, features: Features) {
        let Some(packet) = self.front().filter(|packet| !packet.has_injected_count) else {
            return;
        };
        let (header, frame) = (packet.header().hdr, packet.frame());
        let segments = match gso::find_required_features(header.gso_type) {
            Some((_, required)) if !features.contains(required) => {
                match GsoFrame::parse(header, frame) {
                    Ok(gso) if gso.is_within_limits() => gso.split(frame),
                    _ => return,
                }
            }
            _ => return,
        };
        self.pop_front();
        let len: usize = segments.iter().map(Vec::len).sum();
        if let Some(shift @ 1..) = len.checked_sub(self.start) {
            self.buffer.resize(self.buffer.len().max(self.end + shift), 0);
            self.buffer.copy_within(self.start..self.end, len);
            (self.start, self.end) = (len, self.end + shift);
        }
        for segment in segments.iter().rev() {
            self.start -= segment.len();
            self.buffer[self.start..][..segment.len()].copy_from_slice(segment);
            self.entries.push_front(Entry { len: segment.len(), has_injected_count: false });
        }
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        (self.start, self.end) = (0, 0);
    }
}

/// A [`FrameQueue`] that two devices can share. Each locks it once for a batch.
#[derive(Debug, Default)]
pub(super) struct Link(Mutex<LinkState>);

#[derive(Debug, Default)]
struct LinkState {
    frames: FrameQueue,
    sender: Option<Waker>,
    receiver: Option<Waker>,
}

impl Link {
    fn lock(&self) -> MutexGuard<'_, LinkState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets the waker for when the link stops being full.
    pub(super) fn set_sender(&self, waker: Waker) {
        self.lock().sender = Some(waker);
    }

    /// Sets the waker for when the link stops being empty.
    pub(super) fn set_receiver(&self, waker: Waker) {
        self.lock().receiver = Some(waker);
    }

    /// Runs `action` on the frames, and then wakes the end that it unblocked.
    #[inline]
    pub(super) fn with_frames<T>(&self, action: impl FnOnce(&mut FrameQueue) -> T) -> T {
        let state = &mut *self.lock();
        let (was_empty, was_full) = (state.frames.len() == 0, state.frames.is_full());
        let value = action(&mut state.frames);
        if was_empty && state.frames.len() != 0 {
            state.receiver.iter().for_each(Waker::wake_by_ref);
        } else if was_full && !state.frames.is_full() {
            state.sender.iter().for_each(Waker::wake_by_ref);
        }
        value
    }

    /// Runs `action` on the frames and wakes nothing, for a device that is both ends.
    #[inline]
    pub(super) fn with_own_frames<T>(&self, action: impl FnOnce(&mut FrameQueue) -> T) -> T {
        action(&mut self.lock().frames)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_keep_their_order_and_the_buffer_stays_bounded() {
        let mut random = fastrand::Rng::with_seed(0);
        let (mut queue, mut expected) = (FrameQueue::default(), VecDeque::new());
        for _ in 0..20_000 {
            // The queue is rarely empty, so it has to compact its buffer.
            if random.usize(..16) >= expected.len() {
                let frame = vec![random.u8(..); random.usize(..200)];
                let is_accepted = random.u8(..8) != 0;
                let result = queue.push_with(frame.len(), |packet| {
                    packet.bytes[HEADER_LEN..].copy_from_slice(&frame);
                    if is_accepted { Ok(()) } else { Err(()) }
                });
                expected.extend(result.ok().map(|()| frame));
            } else {
                assert_eq!(queue.front().unwrap().frame(), expected.pop_front().unwrap());
                queue.pop_front();
            }
            assert_eq!(queue.len(), expected.len());
        }
        assert!(queue.buffer.len() <= 2 * 17 * (HEADER_LEN + 200));
    }
}
