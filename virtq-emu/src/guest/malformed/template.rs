//! Which valid requests a ring carries.

use std::fmt;
use std::str::FromStr;

use super::buffer::{Buffer, MAX_REQUEST_LEN, ParseError, merge_buffers, sum_lens};
use super::protocols::*;

const MAX_CUSTOM_REQUESTS: usize = 8;
const MAX_CUSTOM_BUFFERS: usize = 16;

/// A device type, or the requests of one that has no built-in template.
///
/// Its textual form is a name, or requests separated by `/`, each a list of [`Buffer`]s.
///
/// ```
/// use virtq_emu::guest::malformed::DeviceKind;
///
/// assert_eq!("fs".parse(), Ok(DeviceKind::FileSystem));
/// let i2c: DeviceKind = "r8=a000000002000000,w16,w1".parse()?;
/// assert!(matches!(i2c, DeviceKind::Custom(requests) if requests[0].len() == 3));
/// # Ok::<(), virtq_emu::guest::malformed::ParseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "case-file", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "case-file", serde(try_from = "String", into = "String"))]
#[non_exhaustive]
pub enum DeviceKind {
    /// `block`: reads of one sector.
    Block,
    /// `network`: frames to transmit on odd queues, and receive buffers on even ones.
    Network,
    /// `entropy`: 64 bytes to fill.
    Entropy,
    /// `console`: output on odd queues, and receive buffers on even ones.
    Console,
    /// `vsock`: receive buffers, the packets of a stream from CID 3, and event buffers.
    Vsock,
    /// `scsi`: a control query, event buffers, and commands to LUN 0 of target 0.
    Scsi,
    /// `fs`: `FUSE_FORGET` on queue 0, and `FUSE_INIT`, `FUSE_GETATTR` and `FUSE_LOOKUP` on the others.
    FileSystem,
    /// `sound`: PCM control requests, event buffers, and periods to play and to capture.
    Sound,
    /// `rtc`: clock requests, and alarm buffers.
    Rtc,
    /// `balloon`: page frame numbers on queues 0 and 1, and then statistics.
    Balloon,
    /// These requests, on any queue.
    Custom(Vec<Vec<Buffer>>),
}

impl DeviceKind {
    /// The built-in templates, with their names.
    pub const BUILT_IN: [(&'static str, Self); 10] = [
        ("block", Self::Block),
        ("network", Self::Network),
        ("entropy", Self::Entropy),
        ("console", Self::Console),
        ("vsock", Self::Vsock),
        ("scsi", Self::Scsi),
        ("fs", Self::FileSystem),
        ("sound", Self::Sound),
        ("rtc", Self::Rtc),
        ("balloon", Self::Balloon),
    ];

    /// Checks the limits of a custom device's requests.
    pub(super) fn validate(&self) -> Result<(), ParseError> {
        let Self::Custom(requests) = self else { return Ok(()) };
        let count = requests.len();
        if !(1..=MAX_CUSTOM_REQUESTS).contains(&count) {
            let limit = MAX_CUSTOM_REQUESTS;
            return Err(ParseError(format!("a device has 1 to {limit} requests, not {count}")));
        }
        for (number, buffers) in (1..).zip(requests) {
            let (count, len) = (buffers.len(), sum_lens(buffers));
            let reason = if !(1..=MAX_CUSTOM_BUFFERS).contains(&count) {
                format!("{count} buffers, not 1 to {MAX_CUSTOM_BUFFERS}")
            } else if len > MAX_REQUEST_LEN.into() {
                format!("{len} bytes, and the limit is {MAX_REQUEST_LEN}")
            } else if buffers.iter().any(|buffer| buffer.len == 0) {
                "a buffer of length 0".into()
            } else if !buffers.is_sorted_by_key(Buffer::is_writable) {
                "a readable buffer after a writable one".into()
            } else {
                continue;
            };
            return Err(ParseError(format!("request {number} has {reason}")));
        }
        Ok(())
    }
}

impl FromStr for DeviceKind {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let mut built_in = Self::BUILT_IN.into_iter();
        if let Some((_, kind)) = built_in.find(|(name, _)| name.eq_ignore_ascii_case(text)) {
            return Ok(kind);
        }
        if !matches!(text.as_bytes(), [b'r' | b'w', b'0'..=b'9', ..]) {
            let names = Self::BUILT_IN.map(|(name, _)| name).join(", ");
            return Err(ParseError(format!(
                "unknown device `{text:.40}`: expected one of {names}, or a request's buffers, \
                 such as r16=00000000,w512,w1"
            )));
        }
        let parse_request = |request: &str| request.split(',').map(str::parse).collect();
        let kind = Self::Custom(text.split('/').map(parse_request).collect::<Result<_, _>>()?);
        kind.validate().map(|()| kind)
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Custom(requests) = self {
            let format_request = |buffers: &Vec<Buffer>| {
                buffers.iter().map(Buffer::to_string).collect::<Vec<_>>().join(",")
            };
            return f.pad(&requests.iter().map(format_request).collect::<Vec<_>>().join("/"));
        }
        let entry = Self::BUILT_IN.into_iter().find(|(_, kind)| kind == self);
        f.pad(entry.expect("BUILT_IN has every other variant").0)
    }
}

impl TryFrom<String> for DeviceKind {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<DeviceKind> for String {
    fn from(kind: DeviceKind) -> Self {
        kind.to_string()
    }
}

/// The valid requests of one queue of a device.
///
/// ```
/// use virtq_emu::guest::malformed::{Buffer, DeviceKind, Template};
///
/// let transmit = Template::new(DeviceKind::Network);
/// assert_eq!((transmit.queue, transmit.completes_requests()), (1, true));
/// let receive = transmit.with_queue(0);
/// assert_eq!(receive.requests(), [[Buffer::writable(12), Buffer::writable(1514)]]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "case-file", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "case-file", serde(deny_unknown_fields))]
pub struct Template {
    /// The device type.
    pub device: DeviceKind,
    /// The index of the queue that gets the requests.
    pub queue: u16,
    /// Makes requests name sector 0 or the root directory, and lets mutations change their bytes.
    /// That tests more of a device, and may change its disk or shared directory.
    pub allow_writes: bool,
}

impl Template {
    /// The template of the first queue on which the device completes requests without other input.
    pub fn new(device: DeviceKind) -> Self {
        use DeviceKind::*;
        let queue = match device {
            Network | Console | Vsock | FileSystem => 1,
            Scsi => 2,
            _ => 0,
        };
        Self { device, queue, allow_writes: false }
    }

    /// Sets [`queue`](Self::queue).
    #[must_use]
    pub fn with_queue(self, queue: u16) -> Self {
        Self { queue, ..self }
    }

    /// Sets [`allow_writes`](Self::allow_writes).
    #[must_use]
    pub fn with_allow_writes(self, allow_writes: bool) -> Self {
        Self { allow_writes, ..self }
    }

    /// The requests, in an order in which a driver may send them.
    pub fn requests(&self) -> Vec<Vec<Buffer>> {
        use DeviceKind::*;
        let is_receive = self.queue.is_multiple_of(2);
        match (&self.device, self.queue) {
            (Block, _) => build_block(self.allow_writes),
            (Network, _) if is_receive => build_receive(&[12, 1514]),
            (Network, _) => build_network_transmit(),
            (Entropy, _) => build_receive(&[64]),
            (Console, _) if is_receive => build_receive(&[64]),
            (Console, _) | (Balloon, 0 | 1) => build_payload(),
            (Vsock, 0) => build_receive(&[44, 4096]),
            (Vsock, 1) => build_vsock_transmit(),
            (Vsock, _) => build_receive(&[4]),
            (Scsi, 0) => build_scsi_control(),
            (Scsi, 1) | (Rtc, 1..) => build_receive(&[16]),
            (Scsi, _) => build_scsi_commands(self.allow_writes),
            (FileSystem, 0) => build_fuse_high_priority(),
            (FileSystem, _) => build_fuse_requests(self.allow_writes),
            (Sound, 0) => build_sound_control(),
            (Sound, 1) => build_receive(&[8]),
            (Sound, 2) => build_sound_transmit(),
            (Sound, _) => build_sound_receive(),
            (Rtc, 0) => build_rtc_requests(),
            (Balloon, _) => build_balloon_statistics(),
            (Custom(requests), _) => requests.clone(),
        }
    }

    /// The number of queues that a driver sets up in order to use this one.
    pub fn queue_count(&self) -> u16 {
        use DeviceKind::*;
        let last_required = match self.device {
            Network | Console => self.queue | 1,
            Vsock | FileSystem | Balloon => 1,
            Scsi => 2,
            Sound => 3,
            _ => 0,
        };
        self.queue.max(last_required).saturating_add(1)
    }

    /// Whether a device completes these requests without other input. It keeps receive and event
    /// buffers until it has something to write.
    pub fn completes_requests(&self) -> bool {
        use DeviceKind::*;
        match self.device {
            Network | Console => !self.queue.is_multiple_of(2),
            Vsock => self.queue == 1,
            Scsi => self.queue != 1,
            Sound | Rtc => self.queue == 0,
            Balloon => self.queue < 2,
            _ => true,
        }
    }

    /// How many of a request's first bytes stay in one descriptor. They hold the operation together
    /// with its target, so that no chain can pair an operation with another target.
    pub(super) fn min_header_len(&self) -> u32 {
        match (&self.device, self.queue) {
            _ if self.allow_writes => 1,
            (DeviceKind::Block, _) => 13,
            (DeviceKind::Scsi, 2..) => 19 + 16,
            (DeviceKind::FileSystem, _) => 24,
            _ => 1,
        }
    }

    /// Returns the request of which `buffers` are a framing.
    pub(super) fn find_request(&self, buffers: &[Buffer]) -> Option<Vec<Buffer>> {
        let (len, merged) = (sum_lens(buffers), merge_buffers(buffers));
        let mut requests = self.requests().into_iter();
        requests.find(|request| sum_lens(request) == len && merge_buffers(request) == merged)
    }
}
