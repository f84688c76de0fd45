//! The input and the result of an inspection.

use std::{fmt, io};

use virtq::wire::{DeviceAddress, Features, QueueAreas, RingFormat};

use crate::rules::Violation;

/// The maximum number of descriptors that are read for one queue. Chains can share descriptors, so
/// the queue size is no bound.
pub(super) const MAX_DESCRIPTOR_READS: usize = 1 << 22;

/// Checks a request's numbers of readable and of writable bytes against a device type's protocol,
/// as [`BlkDevice::check_request_lens`](crate::BlkDevice::check_request_lens) does.
pub type RequestValidator = fn(u64, u64) -> Result<(), Violation>;

/// The queue to inspect: everything that is known about it besides its memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Subject {
    /// The ring format.
    pub format: RingFormat,
    /// The queue size and the addresses of the three areas.
    pub areas: QueueAreas,
    /// The negotiated features. If `None`, the ring may use any feature.
    pub features: Option<Features>,
    /// It is the split ring of a legacy device in a big-endian guest.
    pub is_big_endian: bool,
    /// The device model's check of each request.
    pub request_validator: Option<RequestValidator>,
    /// The state that the device reports.
    pub progress: Option<Progress>,
    /// The used index, or the offset in a packed ring, of the device's next completion, if the device
    /// keeps a copy outside the ring.
    pub next_used: Option<u16>,
    /// The device is a vhost back end, which may have stopped unnoticed, or written an invalid completion.
    pub has_back_end: bool,
    /// The device normally completes this queue's requests at once, and the ring has not moved for a long
    /// time while the guest ran.
    pub is_stalled: bool,
    /// The driver has acknowledged the device's last interrupt, so it probably sleeps until the next.
    pub is_interrupt_acknowledged: bool,
}

impl Subject {
    /// A little-endian queue of which nothing else is known.
    pub fn new(format: RingFormat, areas: QueueAreas) -> Self {
        Self {
            format,
            areas,
            features: None,
            is_big_endian: false,
            request_validator: None,
            progress: None,
            next_used: None,
            has_back_end: false,
            is_stalled: false,
            is_interrupt_acknowledged: false,
        }
    }

    pub(super) fn has_feature(&self, feature: Features) -> bool {
        self.features.is_some_and(|features| features.contains(feature))
    }
}

/// A device's position and state in one queue.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The available index, or the offset in a packed ring, that the device reads next.
    pub next: u16,
    /// The device may have requests that it has taken and not completed.
    pub is_busy: bool,
    /// The device has stopped after an error.
    pub has_failed: bool,
    /// The device takes requests as soon as it is kicked, and the same requests have been available
    /// for a long time.
    pub is_overdue: bool,
}

/// The side that must act for a queue to make progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// No request is outstanding, or the device is waiting for a kick or a reset.
    Driver,
    /// Requests are outstanding.
    Device,
}

/// The side that the evidence for a [`Finding`] points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspect {
    /// The driver, although it may have broken no rule.
    Driver,
    /// The device.
    Device,
    /// Either side could have caused it.
    Unknown,
}

/// A stall or a corrupt ring that is not a proven violation by the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The side that caused it.
    pub suspect: Suspect,
    /// What was observed.
    pub message: String,
    /// The likely cause, or the remedy.
    pub hint: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.lines().try_for_each(|line| write!(f, "\n  {line}"))
    }
}

/// An outstanding request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// Its available index, or the offset of its first descriptor in a packed ring.
    pub position: u16,
    /// Its head index, or its buffer id in a packed ring.
    pub id: u16,
    /// The number of its descriptors that could be read, except one that points to a table.
    pub buffers: usize,
    /// The number of device-readable bytes.
    pub readable: u64,
    /// The number of device-writable bytes.
    pub writable: u64,
    /// `false` if the ring would be the same had the device completed it out of order.
    pub is_certain: bool,
}

/// The result of [`inspect`](super::inspect).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inspection {
    /// The number of requests that are available and not completed. For a packed ring it is only as
    /// certain as `requests`.
    pub outstanding: usize,
    /// How many of them the device has not taken, if its [`Progress`] is known.
    pub untaken: Option<usize>,
    /// The outstanding requests that could be identified, oldest first.
    pub requests: Vec<Request>,
    /// No descriptor is filled and nothing is offered, as in an unused queue or at a wrong address.
    pub is_zeroed: bool,
    /// The side that must act.
    pub turn: Turn,
    /// The explanation of `turn`.
    pub reason: String,
    /// The first few violations of each rule.
    pub violations: Vec<Violation>,
    /// The faults that are not violations by the driver, or cannot be shown to be.
    pub findings: Vec<Finding>,
    /// Likely mistakes that are not certain violations, and what could not be checked.
    pub notes: Vec<String>,
    /// The ring as text of bounded length, unless its size or an address is invalid.
    pub drawing: Option<String>,
}

/// Why a queue could not be inspected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A partial snapshot lacks an area of the ring.
    #[error("the {area}, {len} bytes at {start}, is missing: the dump covers {covered}")]
    Missing {
        /// The area's name.
        area: &'static str,
        /// Its address.
        start: DeviceAddress,
        /// Its length in bytes.
        len: usize,
        /// The address ranges of the snapshot.
        covered: String,
    },
    /// The limit on descriptor reads was reached before any violation was found.
    #[error("its chains and tables have more than {MAX_DESCRIPTOR_READS} descriptors")]
    TooLarge,
    /// The snapshot could not be read.
    #[error(transparent)]
    Read(#[from] io::Error),
}
