//! The errors that belong to one device type.

use crate::wire::gpu::{Point, Scanout, Size};
use crate::wire::vsock::Port;

/// Why a received frame is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// It is shorter than its headers, or longer than its buffers or the MTU.
    #[error(
        "a received frame is shorter than its headers, or longer than its buffers or the MTU; if the device reports no MTU, set `NetOptions::mtu`"
    )]
    Length,
    /// Its `num_buffers`, which is this value, does not match the used buffers.
    #[error(
        "num_buffers is {0}, which does not match the used buffers [net.rx-merge, virtio 1.4 §5.1.9.4.1]"
    )]
    NumBuffers(u16),
    /// Its partial checksum lies outside it.
    #[error("csum_start + csum_offset + 2 exceeds the received frame's length")]
    Checksum,
    /// It has this `gso_type`, which was not negotiated.
    #[error("a received frame has gso_type {0}, which was not negotiated")]
    Segmentation(u8),
    /// It has a `gso_type`, and its `gso_size` is 0.
    #[error("a received frame has a gso_type, and gso_size 0")]
    SegmentSize,
}

/// Why a socket failed, or could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SocketError {
    /// The peer has no listener on that port, or its backlog is full.
    #[error("the peer refused the connection")]
    Refused,
    /// The peer aborted the connection.
    #[error("the connection was reset")]
    Reset,
    /// The device ended every connection, as it does after a migration. New ones can be made.
    #[error("TRANSPORT_RESET ended every connection, as after a migration")]
    TransportReset,
    /// A write after either side shut that direction down.
    #[error("the connection is shut down in that direction")]
    Closed,
    /// The connection closed before the peer acknowledged all written data.
    #[error(
        "the connection closed with {len} bytes not covered by the peer's fwd_cnt; they may be lost"
    )]
    Unacknowledged {
        /// The number of unacknowledged bytes.
        len: u32,
    },
    /// The peer sent more than it had credit for, so the connection was reset.
    #[error("the peer sent more than its credit [vsock.credit, virtio 1.4 §5.10.6.3.2]")]
    CreditOverrun,
    /// The peer sent an invalid packet, so the connection was reset.
    #[error(
        "invalid vsock packet: len exceeds its buffer, fwd_cnt exceeds the bytes sent, or op is invalid in this state"
    )]
    BadPacket,
    /// Another listener has this port.
    #[error("port {0} has a listener already")]
    PortInUse(Port),
    /// Every connection slot is in use.
    #[error(
        "all {max} connections are in use; drop a stream, or raise `VsockOptions::connections`"
    )]
    TooManyConnections {
        /// The configured limit.
        max: u16,
    },
    /// Every listener slot is in use.
    #[error("all {max} listeners are in use; drop one, or raise `VsockOptions::listeners`")]
    TooManyListeners {
        /// The configured limit.
        max: u16,
    },
}

/// Why a display operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GpuError {
    /// The device has fewer scanouts.
    #[error("the device has no scanout {0}")]
    NoScanout(Scanout),
    /// The scanout is disabled, so it has no preferred size.
    #[error("scanout {0} has no monitor; use `set_size` to create a frame without one")]
    NoMonitor(Scanout),
    /// The device reported a monitor that is empty, too large for a frame, or at an invalid position.
    #[error("scanout {0} reports a monitor of {1}, whose size or position is invalid")]
    BadMonitor(Scanout, Size),
    /// The scanout has no frame to draw on.
    #[error("scanout {0} has no frame; call `fit` or `set_size` first")]
    NoFrame(Scanout),
    /// A frame of this size would be empty, or take 4 GiB or more.
    #[error("a frame of {0} would be empty, or take 4 GiB or more")]
    BadSize(Size),
    /// The frame is a framebuffer, which other code may be writing, so it cannot be borrowed.
    #[error("the frame is a shared framebuffer, so it has no canvas; call `turn_off` first")]
    Shared,
    /// The memory that the kernel supplied is smaller than the frame.
    #[error("the segments are {missing} bytes too short for the frame, at 4 bytes a pixel")]
    BackingTooShort {
        /// The number of further bytes that the frame needs.
        missing: u32,
    },
    /// A cursor's hot spot is outside its image.
    #[error("the hot spot ({}, {}) is outside the cursor's 64x64 pixels", .0.x, .0.y)]
    BadHotSpot(Point),
    /// A flush of these pixels is still in flight.
    #[error("a flush of these pixels is still in flight; wait for it to complete")]
    Busy,
    /// The host could not allocate its copy of a frame or cursor.
    #[error("the host could not allocate the resource; use a smaller frame, or disable a scanout")]
    HostMemory,
    /// An EDID has this many bytes, which is fewer than its blocks or more than a response holds.
    #[error("an EDID of {0} bytes is shorter than its blocks, or exceeds a response's 1024 bytes")]
    EdidLength(u32),
    /// An EDID does not start with the header of version 1.
    #[error("the EDID does not start with the header of version 1")]
    EdidHeader,
    /// The bytes of the EDID block with this index do not sum to 0.
    #[error("EDID block {0} has an invalid checksum")]
    EdidChecksum(u8),
    /// The device returned this error response.
    #[error("the device rejected a command with response type {0:#x} [virtio 1.4 §5.7.6.7]")]
    Refused(u32),
}

/// Why a sound operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SoundError {
    /// The device has no stream, jack or channel map with this id.
    #[error("id {id} is not below the device's count of {count} [snd.id, virtio 1.4 §5.14.6.2]")]
    IdOutOfRange {
        /// The id.
        id: u32,
        /// The number of streams, jacks or channel maps.
        count: u32,
    },
    /// The stream is open already.
    #[error("stream {0} is open already; drop its `Stream` first")]
    StreamInUse(u32),
    /// The stream lacks the format, the rate or the channel count.
    #[error(
        "stream {0} does not support the format, rate or channel count; see `Control::stream_info` [snd.params, virtio 1.4 §5.14.6.6.3.2]"
    )]
    UnsupportedParams(u32),
    /// A period is empty, too long, or ends inside a frame.
    #[error(
        "a period must be 1 or more whole frames of {frame_len} bytes, and at most {max_len} bytes"
    )]
    PeriodLength {
        /// The length of a frame in bytes.
        frame_len: u32,
        /// The maximum length in bytes.
        max_len: u32,
    },
    /// `period_count` is 0, or the queue has too few descriptors left for it.
    #[error("`period_count` is outside 1..={max}; the open streams of one direction share a queue")]
    PeriodCount {
        /// The number of periods that the queue still has capacity for.
        max: u16,
    },
    /// A wait for a period, with none queued.
    #[error("no period is queued; call `submit` first")]
    NoPeriod,
    /// A write to a capture stream, or a read from a playback stream.
    #[error("only an output stream can be written or drained, and only an input stream read")]
    WrongDirection,
    /// The device responded with `VIRTIO_SND_S_BAD_MSG`.
    #[error("the device rejected the message with VIRTIO_SND_S_BAD_MSG")]
    BadMessage,
}
