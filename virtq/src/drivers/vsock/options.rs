//! The socket driver's limits.

use crate::Options;

/// How a [`Vsock`](super::Vsock) is set up. It allocates only then, and the defaults fit a 256 KiB pool.
///
/// ```
/// use virtq::{Vsock, vsock::VsockOptions};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::VsockDevice::new());
///
/// let options = VsockOptions::new().connections(100).window(64 << 10).buffers(64, 64);
/// let vsock = Vsock::with_options(device.transport(), machine.platform(), options)?;
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct VsockOptions {
    pub(super) common: Options,
    pub(super) connections: u16,
    pub(super) listeners: u16,
    pub(super) window: u32,
    pub(super) buffers: (u16, u16),
    pub(super) packet_len: usize,
}

impl VsockOptions {
    /// 8 connections with 8 KiB windows, 4 listeners, and 16 receive and 8 transmit buffers of 4 KiB.
    pub fn new() -> Self {
        Options::new().into()
    }

    /// The maximum number of connections, at least 1. It includes unaccepted and closing ones.
    pub fn connections(self, count: u16) -> Self {
        Self { connections: count.max(1), ..self }
    }

    /// The maximum number of listeners.
    pub fn listeners(self, count: u16) -> Self {
        Self { listeners: count, ..self }
    }

    /// The capacity of each connection's receive buffer (`buf_alloc`), from 1 byte to 1 GiB.
    pub fn window(self, bytes: u32) -> Self {
        Self { window: bytes.clamp(1, 1 << 30), ..self }
    }

    /// The number of packet buffers that all connections share, up to the [queue size](Options::queue_size).
    pub fn buffers(self, receive: u16, transmit: u16) -> Self {
        Self { buffers: (receive, transmit), ..self }
    }

    /// The payload capacity of each packet buffer, from 1 byte to the 64 KiB that hosts accept.
    pub fn packet_len(self, bytes: usize) -> Self {
        Self { packet_len: bytes.clamp(1, 64 << 10), ..self }
    }
}

impl From<Options> for VsockOptions {
    fn from(common: Options) -> Self {
        let (window, packet_len) = (8 << 10, 4 << 10);
        Self { common, connections: 8, listeners: 4, window, buffers: (16, 8), packet_len }
    }
}

impl Default for VsockOptions {
    fn default() -> Self {
        Self::new()
    }
}
