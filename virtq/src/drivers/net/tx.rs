//! Sending frames.

use zerocopy::IntoBytes;

use crate::device::Setup;
use crate::drivers::support::copy;
use crate::queue::{BufferGuard, BufferPoolConfig, Transmitter};
use crate::wait::{self, forward_source};
use crate::wire::net::{self, Header, HeaderMrgRxbuf, PartialChecksum};
use crate::wire::{ByteOrder, Features, QueueIndex};
use crate::{Error, RequestError, Wait};

/// The number of frames in flight at which sending one first reclaims the used buffers.
const RECLAIM_THRESHOLD: usize = 4;

/// A transmit queue of a [`Net`](super::Net).
///
/// A frame is a 14-byte Ethernet header, an optional 4-byte VLAN tag, and up to the MTU of payload.
/// Any other length is [`Error::FrameLength`], except in [`push_tcp`](Self::push_tcp) and its copying
/// forms. Dropping the queue sends every frame that it accepted, as [`Transmitter`] describes.
#[derive(Debug)]
pub struct Tx {
    pub(super) transmitter: Transmitter,
    pub(super) features: Features,
    /// The maximum length of an untagged frame.
    pub(super) max_frame_len: usize,
    /// The network stack left a received frame unread, because no buffer was free for a reply.
    pub(super) is_blocking_rx: bool,
}

impl Tx {
    pub(super) fn new(
        setup: &mut Setup,
        index: QueueIndex,
        config: BufferPoolConfig,
        mtu: u16,
    ) -> Result<Self, Error> {
        Ok(Self {
            transmitter: Transmitter::new(setup, index, config)?,
            features: setup.device().features(),
            max_frame_len: usize::from(mtu) + net::ETH_HLEN,
            is_blocking_rx: false,
        })
    }

    /// Passes `fill` a buffer of `len` stale bytes, and adds the frame that it writes there to the
    /// next batch. `None` means that no buffer is free. [`kick`](Self::kick) after the last one.
    #[inline(always)]
    pub fn push<T>(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut BufferGuard<'_>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.push_frame(len, fill, |_| None)
    }

    /// As [`push`](Self::push), for a frame with a partial checksum. The device finishes it if it
    /// offers to, and otherwise the driver does.
    #[inline(always)]
    pub fn push_partial<T>(
        &mut self,
        len: usize,
        checksum: PartialChecksum,
        fill: impl FnOnce(&mut BufferGuard<'_>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.push_frame(len, fill, |_| Some(checksum))
    }

    /// Sends the frames that were pushed, as one batch.
    #[inline]
    pub fn kick(&mut self) -> Result<(), Error> {
        self.transmitter.kick()
    }

    /// As [`Transmitter::can_send`].
    #[inline]
    pub fn can_send(&mut self) -> Result<bool, Error> {
        self.transmitter.can_send()
    }

    /// Sends a copy of `frame`. `None` means that no buffer is free.
    #[inline]
    pub fn try_send(&mut self, frame: &[u8]) -> Result<Option<()>, Error> {
        validate_len(frame, self.max_frame_len)?;
        // Reclaiming early reuses a few buffers, which are still in the cache.
        if self.transmitter.in_flight() >= RECLAIM_THRESHOLD {
            self.transmitter.reclaim()?;
        }
        let pushed = self.push(frame.len(), |buffer| Ok(_ = copy(buffer, frame)))?;
        self.kick().map(|()| pushed)
    }

    /// As [`try_send`](Self::try_send), waiting for a free buffer.
    pub fn send(&mut self, frame: &[u8], wait: impl Wait) -> Result<(), Error> {
        wait::block_on(self, wait, |tx| tx.try_send(frame))
    }

    /// As [`send`](Self::send), on any executor. If the future is dropped, nothing is sent.
    pub async fn send_async(&mut self, frame: &[u8]) -> Result<(), Error> {
        wait::await_on(self, |tx| tx.try_send(frame)).await
    }

    /// Kicks, and waits until the device has read every frame.
    pub fn flush(&mut self, wait: impl Wait) -> Result<(), Error> {
        wait::block_on(self, wait, Self::try_flush)
    }

    /// As [`flush`](Self::flush), on any executor.
    pub async fn flush_async(&mut self) -> Result<(), Error> {
        wait::await_on(self, Self::try_flush).await
    }

    /// As [`Queue::arm`](crate::Queue::arm).
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.transmitter.arm()
    }

    /// As [`Queue::disarm`](crate::Queue::disarm).
    pub fn disarm(&mut self) {
        self.transmitter.disarm();
    }

    pub(super) fn is_full(&self) -> bool {
        self.transmitter.is_full()
    }

    fn try_flush(&mut self) -> Result<Option<()>, Error> {
        Ok(self.transmitter.is_drained()?.then_some(()))
    }

    /// `find_checksum` returns the partial checksum of the frame that `fill` wrote, if it has one.
    #[inline(always)]
    pub(super) fn push_frame<T>(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut BufferGuard<'_>) -> Result<T, Error>,
        find_checksum: impl FnOnce(&mut [u8]) -> Option<PartialChecksum>,
    ) -> Result<Option<T>, Error> {
        let (features, max_len) = (self.features, self.max_frame_len);
        if len > max_len + net::VLAN_HLEN {
            return Err(Error::FrameLength { len, max_len });
        }
        self.transmitter.push(
            #[inline(always)]
            |frame| {
                frame.set_len(len)?;
                let value = fill(frame)?;
                validate_len(frame, max_len)?;
                let mut checksum = find_checksum(frame);
                if checksum.is_some_and(|checksum| !checksum.is_within(frame.len())) {
                    return Err(RequestError::ChecksumOutOfBounds.into());
                }
                if let Some(checksum) = checksum.take_if(|_| !features.contains(net::CSUM)) {
                    checksum.finish(frame);
                }
                write_header(frame, Header::new(checksum), features)?;
                Ok(value)
            },
        )
    }
}

/// Writes `header` in the length and byte order that `features` select.
#[inline(always)]
pub(super) fn write_header(
    frame: &mut BufferGuard<'_>,
    header: Header,
    features: Features,
) -> Result<(), Error> {
    let header = ByteOrder::from_features(features).convert(header);
    let long = HeaderMrgRxbuf { hdr: header, ..HeaderMrgRxbuf::default() };
    if long.write_to(frame.header_mut()).is_err() {
        header.write_to(frame.header_mut()).or(Err(RequestError::HeadersTooLong))?;
    }
    Ok(())
}

#[inline(always)]
fn validate_len(frame: &[u8], max_len: usize) -> Result<(), Error> {
    let len = frame.len();
    let is_tagged = || matches!(frame.get(12..14), Some([0x81, 0x00] | [0x88, 0xa8]));
    if len >= net::ETH_HLEN && (len <= max_len || (len <= max_len + net::VLAN_HLEN && is_tagged()))
    {
        return Ok(());
    }
    Err(Error::FrameLength { len, max_len })
}

forward_source!(Tx => transmitter);
