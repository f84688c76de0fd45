//! Sending TCP frames that the device segments.

use super::tx::{Tx, write_header};
use crate::drivers::support::copy;
use crate::queue::BufferGuard;
use crate::wire::net::{self, Header, IpPacket};
use crate::wire::{Features, Le16};
use crate::{DeviceType, Error, RequestError, Wait, wait};

const TCP_FLAGS_OFFSET: usize = 13;
const TCP_FLAG_CWR: u8 = 0x80;

impl Tx {
    /// The maximum length of a frame for [`push_tcp`](Self::push_tcp), if the device segments TCP
    /// over `version`.
    pub fn max_tso_len(&self, version: net::IpVersion) -> Option<usize> {
        self.features.contains(version.host_tso()).then(|| self.transmitter.buffer_len())
    }

    /// As [`push`](Self::push), for a TCP segment over IPv4 or IPv6 whose payload the device splits
    /// into segments of `mss` bytes.
    ///
    /// `fill` writes every header as for one long segment, except for the TCP checksum. A payload of
    /// at most `mss` bytes can be sent on any device. A longer one needs
    /// [`segmentation_offload`](super::NetOptions::segmentation_offload), and must fit
    /// [`max_tso_len`](Self::max_tso_len). A frame that fails is not sent.
    pub fn push_tcp<T>(
        &mut self,
        len: usize,
        mss: u16,
        fill: impl FnOnce(&mut BufferGuard<'_>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let (features, mtu) = (self.features, self.max_frame_len - net::ETH_HLEN);
        let max_len = self.transmitter.buffer_len();
        if len > max_len {
            return Err(Error::TsoLength { len, max_len });
        }
        self.transmitter.push(|frame| {
            frame.set_len(len)?;
            let value = fill(frame)?;
            // `fill` may have swapped in a longer buffer.
            if frame.len() > max_len {
                return Err(Error::TsoLength { len: frame.len(), max_len });
            }
            let header = prepare_tcp(frame, mss, mtu, features)?;
            write_header(frame, header, features).map(|()| value)
        })
    }

    /// Sends a copy of `frame`, as [`push_tcp`](Self::push_tcp) does. `None` means that no buffer is
    /// free.
    pub fn try_send_tcp(&mut self, frame: &[u8], mss: u16) -> Result<Option<()>, Error> {
        let pushed = self.push_tcp(frame.len(), mss, |buffer| Ok(_ = copy(buffer, frame)))?;
        self.kick().map(|()| pushed)
    }

    /// As [`try_send_tcp`](Self::try_send_tcp), waiting for a free buffer.
    ///
    /// ```
    /// use virtq::{Net, Spin, net::NetOptions};
    /// # let machine = virtq_emu::Machine::new();
    /// # let device = machine.attach_mmio(virtq_emu::NetDevice::new());
    /// # let (transport, platform) = (device.transport(), machine.platform());
    ///
    /// let mut net = Net::with_options(transport, platform, NetOptions::new().segmentation_offload(16384))?;
    /// // Ethernet, IPv4 and TCP headers, and 10000 bytes of payload.
    /// let mut frame = [0; 54 + 10_000];
    /// frame[12..24].copy_from_slice(&[0x08, 0x00, 0x45, 0, 0x27, 0x38, 0, 0, 0x40, 0, 64, 6]);
    /// frame[46] = 0x50;
    /// net.tx.send_tcp(&frame, 1460, Spin)?;
    /// net.tx.flush(Spin)?;
    /// assert_eq!(device.with(|host| host.take_sent()).len(), 7);
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn send_tcp(&mut self, frame: &[u8], mss: u16, wait: impl Wait) -> Result<(), Error> {
        wait::block_on(self, wait, |tx| tx.try_send_tcp(frame, mss))
    }

    /// As [`send_tcp`](Self::send_tcp), on any executor. If the future is dropped, nothing is sent.
    pub async fn send_tcp_async(&mut self, frame: &[u8], mss: u16) -> Result<(), Error> {
        wait::await_on(self, |tx| tx.try_send_tcp(frame, mss)).await
    }
}

/// Validates a TCP frame, writes its checksum field, and returns its header (§5.1.9.2).
fn prepare_tcp(
    frame: &mut [u8],
    mss: u16,
    mtu: usize,
    features: Features,
) -> Result<Header, Error> {
    let packet = IpPacket::parse(frame).filter(|packet| packet.end == frame.len());
    let packet = packet.ok_or(RequestError::NotTcp)?;
    let headers_len = packet.find_tcp_payload(frame).ok_or(RequestError::NotTcp)?;
    let payload_len = packet.end - headers_len;
    // One VLAN tag does not count against the MTU.
    let link_header_len = packet.start.min(net::ETH_HLEN + net::VLAN_HLEN);
    let packet_len = headers_len - link_header_len + payload_len.min(mss.into());
    if mss == 0 || packet_len > mtu {
        return Err(RequestError::SegmentSize(mss).into());
    }
    let checksum = packet.prepare_checksum(frame).ok_or(RequestError::NotTcp)?;
    if payload_len <= mss.into() {
        let is_offloaded = features.contains(net::CSUM);
        if !is_offloaded {
            checksum.finish(frame);
        }
        return Ok(Header::new(is_offloaded.then_some(checksum)));
    }
    let (mut gso_type, mut required) = (packet.version.gso_type(), packet.version.host_tso());
    let flags = frame.get(packet.payload_start + TCP_FLAGS_OFFSET);
    if flags.is_some_and(|flags| flags & TCP_FLAG_CWR != 0) {
        gso_type |= Header::GSO_ECN;
        required |= net::HOST_ECN;
    }
    if !features.contains(required) {
        return Err(Error::missing_features(DeviceType::NETWORK, required - features));
    }
    let (hdr_len, gso_size) = (Le16::new(headers_len as u16), Le16::new(mss));
    Ok(Header { gso_type, hdr_len, gso_size, ..Header::new(Some(checksum)) })
}
