//! The error types.

mod devices;
mod pci;

use core::fmt;

pub use self::devices::{FrameError, GpuError, SocketError, SoundError};
pub use self::pci::PciError;
use crate::wire::console::PortId;
use crate::wire::{DeviceType, Features, QueueIndex};

/// The error type of every call in this crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
// A word-sized tag lets results be copied in words, which saves a kilobyte in the block driver.
#[repr(usize)]
pub enum Error {
    /// The platform could not allocate memory.
    #[error(
        "failed to allocate {bytes} bytes; enlarge the pool, or use fewer or smaller buffers (`Options::queue_depth`, `NetOptions`, `sound::Params`)"
    )]
    OutOfMemory {
        /// The size of the allocation that failed.
        bytes: usize,
    },
    /// The platform returned memory whose address the transport cannot pass to the device.
    #[error(
        "the platform returned device address {0:#x}, which is misaligned or does not fit a legacy PFN (4 KiB up to 16 TiB)"
    )]
    UnusableAddress(u64),
    /// The platform and the device belong to different machines.
    #[error("the platform belongs to another machine; use the platform of this device's machine")]
    PlatformMismatch,
    /// The registers are not those of virtio-mmio.
    #[error(
        "MagicValue is {0:#x}, not 0x74726976; check the base address and its mapping [mmio.probe, virtio 1.4 §4.2.2.2]"
    )]
    BadMagic(u32),
    /// The transport has a version that the standard does not define.
    #[error("virtio-mmio version {0} is neither 1 nor 2 [mmio.probe, virtio 1.4 §4.2.2.2]")]
    BadVersion(u32),
    /// The register region is null or misaligned, or extends past the last I/O port.
    #[error(
        "invalid register region of {len:#x} bytes at {base:#x}: memory must be non-null and aligned to 4, and ports end at 0x10000"
    )]
    InvalidRegion {
        /// Its virtual address, or its first port.
        base: usize,
        /// Its length in bytes.
        len: usize,
    },
    /// The register region has this many bytes, which is too few.
    #[error("the register region has {0:#x} bytes; virtio-mmio needs 0x100 or more")]
    RegionTooShort(usize),
    /// A PCI function cannot be used.
    #[error(transparent)]
    Pci(#[from] PciError),
    /// The driver is for another type of device.
    #[error("expected a {expected} device, found {found}; check `Transport::device_type` first")]
    WrongDevice {
        /// The driver's device type.
        expected: DeviceType,
        /// The type that the transport reported.
        found: DeviceType,
    },
    /// The call requires features that were not negotiated.
    #[error(
        "required features {} are not offered by the device, or are masked by `Options::without`",
        .features.display(*.device_type)
    )]
    MissingFeatures {
        /// The type of the device, which gives the device-specific bits their meaning.
        device_type: DeviceType,
        /// The features that are missing.
        features: Features,
    },
    /// The device did not accept the features that the driver chose.
    #[error(
        "the device left FEATURES_OK clear for {}; mask features with `Options::without` [init.features-ok, virtio 1.4 §3.1.1]",
        .features.display(*.device_type)
    )]
    FeaturesRefused {
        /// The type of the device, which gives the device-specific bits their meaning.
        device_type: DeviceType,
        /// The features that the driver chose.
        features: Features,
    },
    /// The device did not confirm a reset. Memory that it may still access has been leaked.
    #[error(
        "reset not confirmed: the status is nonzero or a queue is still enabled, so its memory is leaked; Firecracker before 1.17 cannot reset a device [reset.done, virtio 1.4 §2.4.2]"
    )]
    ResetTimedOut,
    /// The configuration changed during every attempt to read it.
    #[error(
        "the configuration changed during each of 1000 attempts to read it [config.generation, virtio 1.4 §2.5.1]"
    )]
    ConfigUnstable,
    /// A configuration field lies outside the device's configuration space.
    #[error(
        "offset {0} is outside the configuration space; check the length of the mapping [config.size, virtio 1.4 §2.5.1]"
    )]
    ConfigTooShort(usize),
    /// The configuration field at this offset has an invalid value.
    #[error("the configuration field at offset {0} has an invalid value")]
    BadConfig(usize),
    /// The device has no such queue, or it is in use.
    #[error("queue {0} does not exist, or is already in use")]
    NoQueue(QueueIndex),
    /// The queue size is invalid for the ring format.
    #[error("invalid queue size {0}: it must be in 1..=32768, and a power of two for a split ring")]
    BadQueueSize(u16),
    /// One request needs more descriptors than the queue has.
    #[error(
        "the queue has {entries} entries, but one request needs {needed}; raise `Options::queue_size` and `queue_depth`, or the device's maximum"
    )]
    QueueTooSmall {
        /// The largest size that the options, the device and the ring format allow.
        entries: u16,
        /// The number of descriptors in one request.
        needed: u16,
    },
    /// The queue has too few free descriptors. Reap completions, then retry.
    #[error("the queue is full; reap completions, then retry")]
    QueueFull,
    /// The request is invalid, so a retry cannot succeed.
    #[error(transparent)]
    BadRequest(#[from] RequestError),
    /// The queue is broken, and stays so until it is reset or closed.
    #[error(transparent)]
    Broken(#[from] RingError),
    /// The used length exceeds the request's writable capacity.
    #[error(
        "used length {reported} exceeds the writable capacity of {capacity} bytes [queue.used-len, virtio 1.4 §2.7.8.2, §2.8.4]"
    )]
    BadLength {
        /// The used length that the device reported.
        reported: u32,
        /// The number of device-writable bytes.
        capacity: u32,
    },
    /// The device set `NEEDS_RESET`, or was reset externally. Drop the driver, and call
    /// [`Device::recover`](crate::device::Device::recover).
    #[error(
        "the device needs a reset; drop the driver and call `Device::recover` [status.needs-reset, virtio 1.4 §2.1.2]"
    )]
    NeedsReset,
    /// The device was reset, to take back requests from a queue that was closed or a direct DMA call
    /// that ended early.
    #[error(
        "the device was reset when one of its queues was closed or a direct DMA call ended early; drop the driver and call `Device::recover`"
    )]
    Stopped,
    /// The request overlaps a write that timed out or was cancelled, which the device may still perform.
    #[error(
        "an overlapping write that timed out or was cancelled is still in flight; poll its queue, then retry"
    )]
    WritePending,
    /// [`Device::recover`](crate::device::Device::recover) was called while a queue or a set-up exists.
    #[error("the device still has a driver; drop the driver and all of its parts before `recover`")]
    DeviceInUse,
    /// The deadline passed. The request may still take effect.
    #[error("the deadline passed; the request may still take effect")]
    TimedOut,
    /// The device reported an I/O error.
    #[error("the device reported an I/O error")]
    Io,
    /// The device does not support the request.
    #[error("the device does not support the request")]
    Unsupported,
    /// The device's reply is malformed.
    #[error("the device's reply is malformed")]
    BadReply,
    /// The device completed a request with a used length of 0.
    #[error("the device completed the request with a used length of 0")]
    NoReply,
    /// A FUSE server replied in the other byte order than the request's.
    #[error(
        "the FUSE reply is not in the request's byte order; virtiofsd uses only its host's, so send every message in that order [fs.session, virtio 1.4 §5.11.6.1]"
    )]
    ReplyByteOrder,
    /// A balloon cannot name the page at this guest-physical address. The page has been dropped.
    #[error(
        "the page at guest-physical address {0:#x} is not aligned to 4096, or lies beyond the 16 TiB of a 32-bit PFN [balloon.pfn, virtio 1.4 §5.5.6]"
    )]
    UnusablePage(u64),
    /// A balloon's statistics were sent again before the host requested them.
    #[error(
        "the host has not requested statistics since the last `send`; check `Statistics::is_requested` or call `wait_for_request` first"
    )]
    StatisticsNotRequested,
    /// A buffer or slice is too small.
    #[error("the buffer is too small; it needs a capacity of {needed} bytes")]
    BufferTooSmall {
        /// The minimum capacity in bytes.
        needed: usize,
    },
    /// A received frame was malformed, and was dropped. The queue remains usable.
    #[error(transparent)]
    BadFrame(#[from] FrameError),
    /// A frame to send is shorter than its header, or longer than the MTU allows.
    #[error(
        "frame length {len} is outside 14..={max_len} (4 more with a VLAN tag); if the device reports no MTU, set `NetOptions::mtu`"
    )]
    FrameLength {
        /// Its length.
        len: usize,
        /// The MTU and an Ethernet header.
        max_len: usize,
    },
    /// A TCP frame to send is longer than the transmit buffers.
    #[error(
        "TCP frame length {len} exceeds {max_len}; raise it with `NetOptions::segmentation_offload`, if the device offers HOST_TSO4 or HOST_TSO6"
    )]
    TsoLength {
        /// Its length.
        len: usize,
        /// The length of a transmit buffer.
        max_len: usize,
    },
    /// The console port's id is out of range.
    #[error(
        "port {0} is out of range for the device's max_nr_ports, or the count passed to `Ports::with_options`"
    )]
    NoPort(PortId),
    /// The port is open already.
    #[error("port {0} is open already; drop both halves of its last handle first")]
    PortInUse(PortId),
    /// The host removed the port.
    #[error("port {0} was removed")]
    PortRemoved(PortId),
    /// A name exceeds the driver's capacity.
    #[error("the name is longer than {max_len} bytes")]
    NameTooLong {
        /// The maximum length in bytes.
        max_len: usize,
    },
    /// An operation on one socket failed. Other sockets are unaffected.
    #[error(transparent)]
    Socket(#[from] SocketError),
    /// A display operation failed.
    #[error(transparent)]
    Gpu(#[from] GpuError),
    /// A sound operation failed.
    #[error(transparent)]
    Sound(#[from] SoundError),
    /// The real-time clock device has no clock with this id.
    #[error("the device has no clock {0}")]
    NoClock(u16),
    /// The clock with this id has no alarm.
    #[error("clock {0} has no alarm; check `Capabilities::has_alarm` first")]
    NoAlarm(u16),
    /// A write to a read-only disk.
    #[error("the disk is read-only")]
    ReadOnly,
    /// A transfer extends past the end of the disk.
    #[error("the transfer extends past the disk's capacity of {capacity} sectors")]
    OutOfRange {
        /// The disk's size in sectors.
        capacity: u64,
    },
    /// A transfer that starts or ends inside a block.
    #[error("a transfer must cover one or more whole blocks of {block_size} bytes")]
    PartialBlock {
        /// The disk's block size in bytes.
        block_size: u32,
    },
}

impl Error {
    #[inline(always)]
    pub(crate) const fn missing_features(device_type: DeviceType, features: Features) -> Self {
        Self::MissingFeatures { device_type, features }
    }
}

// Every `Result` in the crate is at least this large.
const _: () = assert!(size_of::<Error>() <= 8 + 2 * size_of::<usize>());

/// Why a request is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// It has no spans, or one of length 0, which would stop some devices permanently.
    #[error("a request needs at least one span, and none may be empty")]
    Empty,
    /// It has more spans than the queue has entries.
    #[error(
        "the request has more spans than the queue has entries [split.chain-count, packed.chain-count, virtio 1.4 §2.7.5.3.1, §2.8.17]"
    )]
    TooManySpans,
    /// It totals 4 GiB or more.
    #[error("the request totals 4 GiB or more [split.chain-total-len, virtio 1.4 §2.7.5.2]")]
    TooLong,
    /// Its headers exceed the space that the queue's request type reserves.
    #[error("the request's headers exceed `Request::HEADER_LEN`")]
    HeadersTooLong,
    /// A device-readable span follows a device-writable one.
    #[error(
        "readable spans must come before writable ones [split.read-first, packed.chain-count, virtio 1.4 §2.7.4.2, §2.8.17]"
    )]
    ReadableAfterWritable,
    /// A buffer comes from a platform that this device does not share.
    #[error("a buffer belongs to another platform; allocate it from `Device::platform`")]
    PlatformMismatch,
    /// [`Request::describe`](crate::queue::Request::describe) returned a different number of spans on
    /// a second call.
    #[error("`Request::describe` returned different span counts for one request")]
    Inconsistent,
    /// A checksum's field does not lie within its frame.
    #[error(
        "csum_start + csum_offset + 2 exceeds the frame's length [net.tx-csum, virtio 1.4 §5.1.9.2.1]"
    )]
    ChecksumOutOfBounds,
    /// A frame to segment is not one TCP segment over IPv4 or IPv6.
    #[error(
        "the frame is not TCP over IPv4 or IPv6, is a fragment or source-routed, or does not end where its IP length does"
    )]
    NotTcp,
    /// A TCP frame's `mss`, which is this value, is 0 or makes a segment exceed the MTU.
    #[error("mss {0} is outside 1..=(the MTU less the IP and TCP headers)")]
    SegmentSize(u16),
    /// A 9P message has no header, or a size field that is not its length.
    #[error(
        "a 9P message has 7 bytes or more, and starts with its own length as a little-endian u32"
    )]
    MessageSize,
    /// A FUSE request has no header, or a `len` field that is not its length.
    #[error(
        "a FUSE request has a 40-byte header, whose `len` is the length of the whole request, in the byte order of its `opcode`"
    )]
    FuseLength,
    /// A FUSE request with this opcode was sent on the wrong queue.
    #[error(
        "FUSE opcode {0} is on the wrong queue: FORGET, BATCH_FORGET and INTERRUPT go on `hiprio`, and all others on `requests` [fs.hiprio, virtio 1.4 §5.11.6.2.2]"
    )]
    FuseQueue(u16),
    /// A VLAN id has more than 12 bits.
    #[error("VLAN id {0} is outside 0..=4095")]
    BadVlan(u16),
}

/// Why a queue is broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RingError {
    /// A used element has an id that is not in flight.
    #[error(
        "the device completed id {0}, which is not in flight [queue.used-id, virtio 1.4 §2.7.8, §2.8.6]"
    )]
    InvalidUsedId(u32),
    /// The used index moved backwards, or past the requests in flight.
    #[error(
        "the used index went from {from} to {to} with {in_flight} in flight [split.used-idx, virtio 1.4 §2.7.8]"
    )]
    InvalidUsedIndex {
        /// The last valid index.
        from: u16,
        /// The index that the device wrote.
        to: u16,
        /// The number of requests in flight.
        in_flight: u16,
    },
    /// An in-order batch ends at a request beyond the used index.
    #[error(
        "a batch ends at id {0}, beyond the used index [inorder.split-batch, virtio 1.4 §2.7.9]"
    )]
    InvalidBatchId(u32),
    /// An iterator, callback or request panicked in the middle of a batch.
    #[error("a panic interrupted a batch")]
    Panicked,
    /// A reset of the queue did not finish.
    #[error("a reset of the queue did not finish [qreset.verify, virtio 1.4 §2.6.1.1.2]")]
    IncompleteReset,
}

/// A request that was not submitted, and why.
pub struct SubmitError<R> {
    /// The request, unchanged.
    pub request: R,
    /// The reason.
    pub error: Error,
}

impl<R> SubmitError<R> {
    /// Converts the request, keeping the error.
    #[inline]
    pub fn map<S>(self, convert: impl FnOnce(R) -> S) -> SubmitError<S> {
        SubmitError { request: convert(self.request), error: self.error }
    }
}

impl<R> From<SubmitError<R>> for Error {
    fn from(error: SubmitError<R>) -> Self {
        error.error
    }
}

impl<R> fmt::Debug for SubmitError<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubmitError").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<R> fmt::Display for SubmitError<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<R> core::error::Error for SubmitError<R> {}
