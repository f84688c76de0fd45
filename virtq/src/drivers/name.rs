//! Text from a device.

use core::fmt;

use super::support::copy;

/// A name of up to `N` bytes from the host. It should be UTF-8, and prints with control characters and
/// invalid bytes escaped. It can be compared with a `&str`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name<const N: usize> {
    bytes: [u8; N],
    len: u8,
}

impl<const N: usize> Name<N> {
    /// The maximum length in bytes.
    pub const MAX: usize = N;

    /// `None` if `sent` is longer than `N`.
    pub(super) fn parse(sent: &[u8]) -> Option<Self> {
        // The standard has no NUL after a name, but QEMU sends one.
        let sent = sent.strip_suffix(b"\0").unwrap_or(sent);
        let mut bytes = [0; N];
        let len = u8::try_from(copy(&mut bytes, sent)).ok()?;
        (usize::from(len) == sent.len()).then_some(Self { bytes, len })
    }

    /// The name as the device sent it.
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len.into()).unwrap_or_default()
    }
}

impl<const N: usize> PartialEq<&str> for Name<N> {
    fn eq(&self, text: &&str) -> bool {
        self.as_bytes() == text.as_bytes()
    }
}

impl<const N: usize> fmt::Display for Name<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().utf8_chunks().try_for_each(|chunk| {
            write!(f, "{}{}", chunk.valid().escape_debug(), chunk.invalid().escape_ascii())
        })
    }
}

impl<const N: usize> fmt::Debug for Name<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}
