//! A disk's serial number.

use core::fmt;

use crate::wire::blk::ID_BYTES;

/// A disk's serial number: up to 20 bytes that the host chose. It prints with anything but visible
/// ASCII escaped.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Id(pub(super) [u8; ID_BYTES]);

impl Id {
    /// The bytes, without their padding.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// Clears what the device need not have written: all that follows a NUL, and the `0xff` bytes that
    /// bouncing leaves.
    pub(super) fn into_trimmed(mut self) -> Self {
        let len = self.as_bytes().iter().rposition(|&byte| byte != 0xff).map_or(0, |last| last + 1);
        self.0.iter_mut().skip(len).for_each(|byte| *byte = 0);
        self
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().escape_ascii().fmt(f)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Id(\"{self}\")")
    }
}
