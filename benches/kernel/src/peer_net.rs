//! `virtio-drivers` as a `smoltcp` device, through its raw driver, with no copy and no waiting.

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use virtio_drivers::device::net::VirtIONetRaw;
use virtio_drivers::transport::mmio::MmioTransport;

use crate::glue::{Peer, open_peer_transport};

/// The buffers in each queue, for both contestants.
pub const BUFFER_COUNT: usize = 32;
const HEADER_LEN: usize = 12;
const MAX_FRAME_LEN: usize = 1514;

type Frame = [u8; 1600];

/// The receive buffers, and then the transmit buffers.
pub type Buffers = [[Frame; BUFFER_COUNT]; 2];

pub struct PeerNet<'a> {
    receive_buffers: &'a mut [Frame; BUFFER_COUNT],
    /// The index of the receive buffer that each token stands for.
    receive_indices: [usize; BUFFER_COUNT],
    /// The token of the frame that `smoltcp` was last given, which is yet to be posted again.
    consumed_token: Option<u16>,
    transmitter: Transmitter<'a>,
}

pub struct Transmitter<'a> {
    driver: VirtIONetRaw<Peer, MmioTransport<'static>, BUFFER_COUNT>,
    buffers: &'a mut [Frame; BUFFER_COUNT],
    /// The index and length of the buffer that each token stands for.
    in_flight: [(usize, usize); BUFFER_COUNT],
    free_indices: heapless::Vec<usize, BUFFER_COUNT>,
}

impl<'a> PeerNet<'a> {
    pub fn new([receive_buffers, buffers]: &'a mut Buffers) -> Self {
        let driver = VirtIONetRaw::new(open_peer_transport()).unwrap();
        let free_indices = (0..BUFFER_COUNT).collect();
        let transmitter = Transmitter { driver, buffers, in_flight: [(0, 0); _], free_indices };
        let mut net =
            Self { receive_buffers, receive_indices: [0; _], consumed_token: None, transmitter };
        (0..BUFFER_COUNT).for_each(|index| net.post_buffer(index));
        net
    }

    fn post_buffer(&mut self, index: usize) {
        // SAFETY: the buffer is untouched until it completes, or until dropping the driver resets
        // the device.
        let token =
            unsafe { self.transmitter.driver.receive_begin(&mut self.receive_buffers[index]) };
        self.receive_indices[usize::from(token.unwrap())] = index;
    }
}

impl Transmitter<'_> {
    /// Reclaims the sent buffers, and returns whether one is free.
    fn reclaim_buffers(&mut self) -> bool {
        while let Some(token) = self.driver.poll_transmit() {
            let (index, len) = self.in_flight[usize::from(token)];
            // SAFETY: this is the buffer that `token` was returned for.
            unsafe { self.driver.transmit_complete(token, &self.buffers[index][..len]) }.unwrap();
            self.free_indices.push(index).unwrap();
        }
        !self.free_indices.is_empty()
    }
}

impl<'a> phy::Device for PeerNet<'a> {
    type RxToken<'b>
        = ReceivedFrame<'b>
    where
        Self: 'b;
    type TxToken<'b>
        = &'b mut Transmitter<'a>
    where
        Self: 'b;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        if let Some(token) = self.consumed_token.take() {
            self.post_buffer(self.receive_indices[usize::from(token)]);
        }
        let token = self.transmitter.driver.poll_receive()?;
        if !self.transmitter.reclaim_buffers() {
            return None;
        }
        let buffer = &mut self.receive_buffers[self.receive_indices[usize::from(token)]];
        // SAFETY: this is the buffer that `token` was returned for.
        let (start, len) =
            unsafe { self.transmitter.driver.receive_complete(token, buffer) }.unwrap();
        self.consumed_token = Some(token);
        Some((ReceivedFrame(&buffer[start..][..len]), &mut self.transmitter))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self::TxToken<'_>> {
        self.transmitter.reclaim_buffers().then_some(&mut self.transmitter)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = MAX_FRAME_LEN;
        capabilities
    }
}

pub struct ReceivedFrame<'a>(&'a [u8]);

impl phy::RxToken for ReceivedFrame<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut Transmitter<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let index = self.free_indices.pop().expect("a token has a free buffer");
        let buffer = &mut self.buffers[index][..HEADER_LEN + len];
        let start = self.driver.fill_buffer_header(buffer).unwrap();
        let result = write(&mut buffer[start..]);
        // SAFETY: as in `post_buffer`.
        let token = unsafe { self.driver.transmit_begin(buffer) }.unwrap();
        self.in_flight[usize::from(token)] = (index, buffer.len());
        result
    }
}
