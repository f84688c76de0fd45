//! Receiving frames.

use core::hint::cold_path;
use core::num::NonZeroU16;

use zerocopy::FromBytes;

use crate::device::Setup;
use crate::drivers::support::copy;
use crate::queue::{BufferGuard, BufferPoolConfig, Receiver};
use crate::wait::{self, forward_source};
use crate::wire::net::{self, Header, IpVersion, PartialChecksum};
use crate::wire::{ByteOrder, Features, Le16, QueueIndex};
use crate::{Buffer, Error, FrameError, Wait};

/// A receive queue of a [`Net`](super::Net).
///
/// [`Error::BadFrame`] from any call reports one malformed frame, which is discarded. The next call
/// continues with the frame after it.
#[derive(Debug)]
pub struct Rx {
    receiver: Receiver,
    format: FrameFormat,
    /// The destination of a frame that has GSO or spans several buffers, if one can be valid.
    merge_buffer: Option<Buffer>,
    /// The checksum state of the oldest frame, while that is the one in `merge_buffer`.
    merged: Option<Checksum>,
    /// The segment size of the frame in `merge_buffer`.
    merged_mss: Option<NonZeroU16>,
    /// One more than the length of a slice that was too short for the oldest frame, or 0.
    min_slice_len: usize,
}

/// A received frame.
#[derive(Debug)]
pub struct Frame<'a> {
    /// Its bytes, starting with the Ethernet header.
    pub data: BufferGuard<'a>,
    /// Always `Unchecked`, without [`receive_offload`](super::NetOptions::receive_offload).
    pub checksum: Checksum,
    /// The segment size of a TCP frame that stands for several segments, and so may exceed the MTU.
    /// Always `None`, without [`large_receive`](super::NetOptions::large_receive).
    pub mss: Option<NonZeroU16>,
    /// The checksum state of a merged frame, which has no header to record it in.
    merged_checksum: Option<&'a mut Checksum>,
}

/// The state of a frame's TCP or UDP checksum, as the device reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    /// The device has not validated it, so the network stack must.
    Unchecked,
    /// The device has validated it.
    Valid,
    /// The frame is valid, but needs [`Frame::finish_checksum`] before anything checks its checksum.
    Partial(PartialChecksum),
}

impl Frame<'_> {
    /// Turns a partial checksum into a valid one.
    #[inline]
    pub fn finish_checksum(&mut self) {
        if let Checksum::Partial(partial) = self.checksum
            && partial.finish(&mut self.data).is_some()
        {
            self.checksum = Checksum::Valid;
            // The frame may be peeked at again, and must not be summed twice.
            if let Some(checksum) = &mut self.merged_checksum {
                **checksum = Checksum::Valid;
            } else if let Some(flags) = self.data.header_mut().first_mut() {
                *flags = Header::DATA_VALID;
            }
        }
    }
}

impl Rx {
    pub(super) fn new(
        setup: &mut Setup,
        index: QueueIndex,
        config: BufferPoolConfig,
        mtu: u16,
        max_frame_len: usize,
    ) -> Result<Self, Error> {
        let receiver = Receiver::new(setup, index, config)?;
        let device = setup.device();
        let format = FrameFormat { features: device.features(), max_len: net::max_frame_len(mtu) };
        let merge_buffer = (max_frame_len > receiver.buffer_len().min(format.max_len))
            .then(|| Buffer::new(device.platform(), max_frame_len))
            .transpose()?;
        Ok(Self {
            receiver,
            format,
            merge_buffer,
            merged: None,
            merged_mss: None,
            min_slice_len: 0,
        })
    }

    pub(super) fn kick(&mut self) {
        self.receiver.kick();
    }

    /// The oldest frame, if one has arrived. It stays the oldest until it is released.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub fn peek(&mut self) -> Result<Option<Frame<'_>>, Error> {
        let Some(checksum) = self.validate_next()? else { return Ok(None) };
        let data = borrow_data(&mut self.receiver, &mut self.merge_buffer, self.merged.is_some())?;
        let mss = self.merged.and(self.merged_mss);
        Ok(data.map(|data| Frame { data, checksum, mss, merged_checksum: self.merged.as_mut() }))
    }

    /// Releases the frame that [`peek`](Self::peek) returned.
    #[inline]
    pub fn release(&mut self) {
        self.min_slice_len = 0;
        if self.merged.take().is_none() {
            self.receiver.release();
        }
    }

    /// Passes up to `limit` frames, or the errors of malformed ones, to `each`, and returns their
    /// count. One call takes at most as many frames as the queue has buffers.
    ///
    /// A queue error that follows some frames ends the batch, and the next call returns it.
    #[inline(always)]
    pub fn reap(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Result<Frame<'_>, FrameError>),
    ) -> Result<usize, Error> {
        // Without this bound, a device that refills buffers as they are reposted never ends the loop.
        let limit = limit.min(self.receiver.buffer_count().into());
        let (format, mut count) = (self.format, 0);
        while count < limit {
            // The batch loop takes valid single-buffer frames without GSO, and `peek` takes any other.
            if self.merged.is_none() {
                let batch = self.receiver.reap_while(
                    limit - count,
                    #[inline(always)]
                    |data| {
                        let Some((header, 1)) = format.parse(data.header()) else { return false };
                        let checksum = format.validate(header, data.len());
                        let Ok(checksum) = checksum else { return false };
                        each(Ok(Frame { data, checksum, mss: None, merged_checksum: None }));
                        true
                    },
                );
                if let Ok(batch_len @ 1..) = batch {
                    count += batch_len;
                    if count >= limit {
                        break;
                    }
                    // The hint keeps the set-up for a second batch out of the first.
                    cold_path();
                    continue;
                }
            }
            match self.peek_after_batch() {
                Ok(Some(frame)) => {
                    each(Ok(frame));
                    self.release();
                }
                Err(Error::BadFrame(error)) => each(Err(error)),
                Err(error) if count == 0 => return Err(error),
                _ => break,
            }
            count += 1;
        }
        Ok(count)
    }

    /// Copies the oldest frame, if one has arrived, to the start of `frame`, and returns its length.
    /// A slice of the MTU plus 18 bytes holds any frame, or with
    /// [`large_receive`](super::NetOptions::large_receive) one of [`MAX_GSO_FRAME_LEN`](net::MAX_GSO_FRAME_LEN).
    ///
    /// After [`Error::BufferTooSmall`] the frame stays queued, for [`peek`](Self::peek) or for a
    /// call with a longer slice. A call whose slice is no longer skips it, so that one oversized
    /// frame cannot block the queue.
    #[inline]
    pub fn try_receive(&mut self, frame: &mut [u8]) -> Result<Option<usize>, Error> {
        if frame.len() < self.min_slice_len {
            cold_path();
            self.release();
        }
        let Some(checksum) = self.validate_next()? else { return Ok(None) };
        let data = borrow_data(&mut self.receiver, &mut self.merge_buffer, self.merged.is_some())?;
        let Some(mut data) = data else { return Ok(None) };
        let needed = data.len();
        if needed > frame.len() {
            self.min_slice_len = frame.len() + 1;
            return Err(Error::BufferTooSmall { needed });
        }
        if let Checksum::Partial(partial) = checksum {
            partial.finish(&mut data);
        }
        copy(frame, &data);
        self.release();
        Ok(Some(needed))
    }

    /// As [`try_receive`](Self::try_receive), waiting for a frame.
    pub fn receive(&mut self, frame: &mut [u8], wait: impl Wait) -> Result<usize, Error> {
        wait::block_on(self, wait, |rx| rx.try_receive(frame))
    }

    /// As [`receive`](Self::receive), on any executor. Dropping the future loses no frame.
    pub async fn receive_async(&mut self, frame: &mut [u8]) -> Result<usize, Error> {
        wait::await_on(self, |rx| rx.try_receive(frame)).await
    }

    /// As [`Queue::arm`](crate::Queue::arm).
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.merged.is_some() || self.receiver.arm()
    }

    /// As [`Queue::disarm`](crate::Queue::disarm).
    pub fn disarm(&mut self) {
        self.receiver.disarm();
    }

    /// As [`peek`](Self::peek). Inlining that would take registers from the batch loop.
    #[inline(never)]
    #[cold]
    fn peek_after_batch(&mut self) -> Result<Option<Frame<'_>>, Error> {
        self.peek()
    }

    /// Validates the oldest frame, if there is one, and merges it if it has GSO or several buffers.
    #[inline(always)]
    fn validate_next(&mut self) -> Result<Option<Checksum>, Error> {
        if self.merged.is_some() {
            return Ok(self.merged);
        }
        let first = match self.receiver.peek() {
            Ok(Some(first)) => first,
            Ok(None) => return Ok(None),
            Err(Error::BadLength { .. }) => return Err(FrameError::Length.into()),
            Err(error) => return Err(error),
        };
        let len = first.len();
        let outcome = match self.format.parse(first.header()) {
            Some((header, 1)) if header.gso_type == 0 => self.format.validate(header, len),
            // A device fills every buffer but the last, so otherwise the next ones are other frames.
            Some((header, count @ 1..))
                if count == 1
                    || count <= self.receiver.buffer_count()
                        && len == self.receiver.buffer_len() =>
            {
                return self.merge(header, count).map(|()| self.merged);
            }
            Some((_, count)) => Err(FrameError::NumBuffers(count)),
            None => Err(FrameError::Length),
        };
        Ok(Some(outcome.inspect_err(|_| self.release())?))
    }

    /// Copies the next `count` buffers into `merge_buffer`. It releases them all even if the frame
    /// is invalid: only the first starts with a header, so the others must not be parsed as frames.
    #[cold]
    fn merge(&mut self, header: Header, count: u16) -> Result<(), Error> {
        let mut remaining: &mut [u8] = match &mut self.merge_buffer {
            Some(buffer) => buffer.set_len(buffer.capacity()).map(|()| &mut **buffer)?,
            None => &mut [],
        };
        let mut len = 0_usize;
        for index in 0..count {
            match self.receiver.peek() {
                Ok(Some(buffer)) => {
                    // An empty buffer would leave a hole in the frame.
                    if buffer.header().is_empty() && buffer.is_empty() {
                        len = usize::MAX;
                    }
                    for part in [if index == 0 { &[] } else { buffer.header() }, &buffer] {
                        let copied_len = copy(remaining, part);
                        remaining = remaining.get_mut(copied_len..).unwrap_or_default();
                        len = len.saturating_add(part.len());
                    }
                    self.receiver.release();
                }
                // A device publishes all of a frame's buffers at once.
                Ok(None) => return Err(FrameError::NumBuffers(count).into()),
                Err(Error::BadLength { .. }) => len = usize::MAX,
                Err(error) => return Err(error),
            }
        }
        let (checksum, mss) = self.format.validate_merged(header, len)?;
        let buffer = self.merge_buffer.as_mut().ok_or(FrameError::Length)?;
        buffer.set_len(len)?;
        (self.merged, self.merged_mss) = (Some(checksum), mss);
        Ok(())
    }
}

/// The bytes of the oldest frame, which has been validated.
#[inline(always)]
fn borrow_data<'a>(
    receiver: &'a mut Receiver,
    merge_buffer: &'a mut Option<Buffer>,
    is_merged: bool,
) -> Result<Option<BufferGuard<'a>>, Error> {
    match merge_buffer {
        Some(buffer) if is_merged => {
            cold_path();
            Ok(Some(BufferGuard::new(buffer, receiver.device())))
        }
        _ => receiver.peek(),
    }
}

/// What negotiation fixes about received frames.
#[derive(Clone, Copy, Debug)]
struct FrameFormat {
    features: Features,
    /// The longest frame that the MTU allows. The buffers may hold more.
    max_len: usize,
}

impl FrameFormat {
    /// Returns the header and `num_buffers`, or `None` if `bytes` is too short.
    #[inline(always)]
    fn parse(self, bytes: &[u8]) -> Option<(Header, u16)> {
        let order = ByteOrder::from_features(self.features);
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        // Some devices leave `num_buffers` uninitialised without `MRG_RXBUF`.
        let count = match self.features.contains(net::MRG_RXBUF) {
            true => order.convert(Le16::read_from_bytes(rest).ok()?).get(),
            false => 1,
        };
        Some((order.convert(header), count))
    }

    /// As [`validate`](Self::validate), for a frame that may have GSO, and also returns its segment size.
    /// `hdr_len` is not read, since a driver must not rely on it (§5.1.9.4.2).
    #[inline]
    fn validate_merged(
        mut self,
        header: Header,
        len: usize,
    ) -> Result<(Checksum, Option<NonZeroU16>), FrameError> {
        let mut mss = None;
        if header.gso_type != 0 {
            IpVersion::from_gso_type(header.gso_type)
                .filter(|version| self.features.contains(version.guest_tso()))
                .ok_or(FrameError::Segmentation(header.gso_type))?;
            mss = Some(NonZeroU16::new(header.gso_size.get()).ok_or(FrameError::SegmentSize)?);
            self.max_len = net::MAX_GSO_FRAME_LEN;
        }
        Ok((self.validate(Header { gso_type: 0, ..header }, len)?, mss))
    }

    #[inline(always)]
    fn validate(self, header: Header, len: usize) -> Result<Checksum, FrameError> {
        if !(net::ETH_HLEN..=self.max_len).contains(&len) {
            return Err(FrameError::Length);
        } else if header.gso_type != 0 {
            return Err(FrameError::Segmentation(header.gso_type));
        } else if !self.features.contains(net::GUEST_CSUM) {
            return Ok(Checksum::Unchecked);
        }
        match header.partial_checksum() {
            Some(partial) if partial.is_within(len) => Ok(Checksum::Partial(partial)),
            Some(_) => Err(FrameError::Checksum),
            None if header.flags & Header::DATA_VALID != 0 => Ok(Checksum::Valid),
            None => Ok(Checksum::Unchecked),
        }
    }
}

forward_source!(Rx => receiver, Self::arm);
