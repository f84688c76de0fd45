//! One buffer of a request, and its textual form.

use std::fmt;
use std::str::FromStr;

/// The value of every byte of guest memory that a case does not set.
///
/// Repeated, it is a sector that no disk has, an inode that no file system has, an address outside
/// guest memory, and flags that neither chain a descriptor nor make it available.
pub const FILLER: u8 = 0x70;

/// The maximum total length of one request's buffers.
pub(super) const MAX_REQUEST_LEN: u32 = 32 << 10;

/// A buffer that one descriptor describes.
///
/// Its textual form is `wLEN` if the device writes it, and `rLEN` or `rLEN=HEX` if the device reads
/// it. `HEX` gives the first bytes, and the others are [`FILLER`].
///
/// ```
/// use virtq_emu::guest::malformed::Buffer;
///
/// let buffer: Buffer = "r4=0100".parse()?;
/// assert_eq!(buffer.to_bytes(), [1, 0, 0x70, 0x70]);
/// assert_eq!(Buffer::writable(512).to_string(), "w512");
/// # Ok::<(), virtq_emu::guest::malformed::ParseError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "case-file", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "case-file", serde(try_from = "String", into = "String"))]
pub struct Buffer {
    pub(super) len: u32,
    pub(super) is_writable: bool,
    /// The contents, without trailing [`FILLER`].
    pub(super) prefix: Vec<u8>,
}

impl Buffer {
    /// A buffer from which the device reads `bytes`.
    pub fn readable(bytes: &[u8]) -> Self {
        let prefix_len = bytes.iter().rposition(|&byte| byte != FILLER).map_or(0, |last| last + 1);
        let len = bytes.len().try_into().unwrap_or(u32::MAX);
        Self { len, is_writable: false, prefix: bytes[..prefix_len].to_vec() }
    }

    /// A buffer of `len` bytes that the device writes.
    pub fn writable(len: u32) -> Self {
        Self { len, is_writable: true, prefix: Vec::new() }
    }

    /// Whether the device writes it.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Its initial contents.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.prefix.clone();
        bytes.resize(self.len as usize, FILLER);
        bytes
    }

    pub(super) fn split_at(&self, offset: u32) -> [Self; 2] {
        let bytes = self.to_bytes();
        <[_; 2]>::from(bytes.split_at(offset as usize))
            .map(|part| Self { is_writable: self.is_writable, ..Self::readable(part) })
    }
}

/// Joins adjacent buffers of one direction. Two framings of one request give the same result.
pub(super) fn merge_buffers(buffers: &[Buffer]) -> Vec<Buffer> {
    let merge = |run: &[Buffer]| {
        let bytes = run.iter().map(Buffer::to_bytes).collect::<Vec<_>>().concat();
        Buffer { is_writable: run[0].is_writable, ..Buffer::readable(&bytes) }
    };
    buffers.chunk_by(|left, right| left.is_writable == right.is_writable).map(merge).collect()
}

pub(super) fn sum_lens(buffers: &[Buffer]) -> u64 {
    buffers.iter().map(|buffer| u64::from(buffer.len)).sum()
}

/// An invalid description of a buffer or a device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub(super) String);

impl FromStr for Buffer {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim();
        let report = |reason: &str| ParseError(format!("invalid buffer `{text:.40}`: {reason}"));
        let (head, hex) = text.split_once('=').unwrap_or((text, ""));
        let Some((direction @ ("r" | "w"), len)) = head.split_at_checked(1) else {
            return Err(report("expected rLEN, rLEN=HEX or wLEN"));
        };
        let Ok(len @ 1..=MAX_REQUEST_LEN) = len.parse() else {
            return Err(report(&format!("LEN must be a number from 1 to {MAX_REQUEST_LEN}")));
        };
        let digits: Option<Vec<u32>> = hex.chars().map(|digit| digit.to_digit(16)).collect();
        let Some((pairs, [])) = digits.as_deref().map(<[u32]>::as_chunks::<2>) else {
            return Err(report("HEX must be pairs of hexadecimal digits, with no 0x prefix"));
        };
        let bytes: Vec<u8> = pairs.iter().map(|[high, low]| (high << 4 | low) as u8).collect();
        match direction {
            "w" if bytes.is_empty() => Ok(Self::writable(len)),
            "w" => Err(report("a writable buffer has no contents")),
            _ if bytes.len() > len as usize => {
                Err(report(&format!("HEX has {} bytes, and LEN is {len}", bytes.len())))
            }
            _ => Ok(Self { len, ..Self::readable(&bytes) }),
        }
    }
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.is_writable { 'w' } else { 'r' };
        let separator = if self.prefix.is_empty() { "" } else { "=" };
        write!(f, "{direction}{}{separator}", self.len)?;
        self.prefix.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl TryFrom<String> for Buffer {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}

impl From<Buffer> for String {
    fn from(buffer: Buffer) -> Self {
        buffer.to_string()
    }
}
