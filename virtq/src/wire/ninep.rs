//! The transport for the 9P file protocol.
//!
//! The standard gives it only a device id. The rest follows Linux and QEMU: each request is a whole
//! message for the device to read, and then a buffer for the reply.

use zerocopy::FromBytes;

use super::{Features, Le16, QueueIndex};

/// The device has a [`Config`].
pub const MOUNT_TAG: Features = Features::bit(0);

/// The only queue.
pub const REQUESTQ: QueueIndex = QueueIndex(0);

crate::wire_struct! {
    /// The device's configuration. The tag's bytes follow it, with no NUL.
    #[doc(alias = "virtio_9p_config")]
    #[repr(C, align(2))]
    pub struct Config: size 2, align 2 {
        /// The length of the mount tag.
        0 => tag_len: Le16,
    }

    /// The start of every message. Its fields are bytes, since 9P aligns nothing and is
    /// little-endian even on a legacy device.
    #[repr(C)]
    pub struct Header: size 7, align 1 {
        /// The message's length, with this header.
        0 => size: [u8; 4],
        /// The message type. A reply's is one more than its request's, unless it is an error.
        4 => type_: u8,
        /// Chosen by the driver, and repeated in the reply.
        5 => tag: [u8; 2],
    }
}

impl Header {
    /// The header of a message of `size` bytes in total.
    pub const fn new(size: u32, type_: u8, tag: u16) -> Self {
        Self { size: size.to_le_bytes(), type_, tag: tag.to_le_bytes() }
    }

    /// The header that `message` starts with, if it is long enough to have one.
    pub fn from_message(message: &[u8]) -> Option<Self> {
        Self::read_from_prefix(message).ok().map(|(header, _)| header)
    }

    /// The size field, as a number.
    pub const fn size(self) -> u32 {
        u32::from_le_bytes(self.size)
    }

    /// The tag, as a number.
    pub const fn tag(self) -> u16 {
        u16::from_le_bytes(self.tag)
    }
}
