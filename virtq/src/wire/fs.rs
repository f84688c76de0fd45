//! The file system device (§5.11), and the FUSE headers that frame its messages.
//!
//! A session has the byte order of its `FUSE_INIT`, whatever the interface. These headers are little-endian, and
//! [`Wire::swap_bytes`] converts one to or from big-endian.

use zerocopy::FromBytes;

use super::{Le32, Le64, QueueIndex, Wire};

/// The queue for the requests that are [high-priority](InHeader::is_hiprio).
pub const HIPRIO: QueueIndex = QueueIndex(0);
/// The first request queue, unless `VIRTIO_FS_F_NOTIFICATION` is negotiated. The others follow it.
pub const FIRST_REQUESTQ: QueueIndex = QueueIndex(1);

crate::wire_struct! {
    /// The device's configuration.
    #[doc(alias = "virtio_fs_config")]
    #[repr(C, align(4))]
    pub struct Config: size 40, align 4 {
        /// The file system's name, in UTF-8 and padded with NULs.
        0 => tag: [u8; 36],
        /// The number of request queues: at least 1.
        36 => num_request_queues: Le32,
    }

    /// The start of every request.
    #[doc(alias = "fuse_in_header")]
    #[repr(C, align(8))]
    pub struct InHeader: size 40, align 8 {
        /// The request's length, with this header.
        0 => len: Le32,
        /// The operation.
        4 => opcode: Le32,
        /// Chosen by the driver, and repeated in the reply.
        8 => unique: Le64,
        /// The file or directory.
        16 => nodeid: Le64,
        /// The caller's user id.
        24 => uid: Le32,
        /// The caller's group id.
        28 => gid: Le32,
        /// The caller's process id.
        32 => pid: Le32,
        /// Zero, unless the request has extensions: `total_extlen`, and padding.
        36 => padding: [u8; 4],
    }

    /// The start of every reply.
    #[doc(alias = "fuse_out_header")]
    #[repr(C, align(8))]
    pub struct OutHeader: size 16, align 8 {
        /// The reply's length, with this header.
        0 => len: Le32,
        /// 0, or a negated Linux `errno`.
        4 => error: Le32,
        /// The request's.
        8 => unique: Le64,
    }
}

impl InHeader {
    /// Finds a name in a directory.
    pub const LOOKUP: u32 = 1;
    /// Releases a node. It has no reply.
    pub const FORGET: u32 = 2;
    /// Reads a file's attributes.
    pub const GETATTR: u32 = 3;
    /// Reads a symbolic link.
    pub const READLINK: u32 = 5;
    /// Opens a file.
    pub const OPEN: u32 = 14;
    /// Reads from a file.
    pub const READ: u32 = 15;
    /// Writes to a file.
    pub const WRITE: u32 = 16;
    /// Reads the file system's statistics.
    pub const STATFS: u32 = 17;
    /// Reads an extended attribute.
    pub const GETXATTR: u32 = 22;
    /// Lists the extended attributes.
    pub const LISTXATTR: u32 = 23;
    /// Starts a session.
    pub const INIT: u32 = 26;
    /// Lists a directory.
    pub const READDIR: u32 = 28;
    /// Waits for a lock.
    pub const SETLKW: u32 = 33;
    /// Asks the server to end another request early.
    pub const INTERRUPT: u32 = 36;
    /// Releases several nodes. It has no reply.
    pub const BATCH_FORGET: u32 = 42;
    /// Lists a directory, and looks each entry up.
    pub const READDIRPLUS: u32 = 44;

    /// The header of a request with `body_len` further bytes, from user and group 0.
    pub fn new(opcode: u32, unique: u64, nodeid: u64, body_len: usize) -> Self {
        let len = body_len.saturating_add(size_of::<Self>()).try_into().unwrap_or(u32::MAX);
        Self {
            len: Le32::new(len),
            opcode: Le32::new(opcode),
            unique: Le64::new(unique),
            nodeid: Le64::new(nodeid),
            ..Self::default()
        }
    }

    /// Decodes the header that `message` starts with, and returns whether it is big-endian. Every opcode fits
    /// in 16 bits, which shows the byte order.
    pub fn from_message(message: &[u8]) -> Option<(Self, bool)> {
        let (header, _) = Self::read_from_prefix(message).ok()?;
        let is_big_endian = header.opcode.get() > u16::MAX.into();
        Some((if is_big_endian { header.swap_bytes() } else { header }, is_big_endian))
    }

    /// Whether the request belongs on the [`HIPRIO`] queue.
    pub const fn is_hiprio(&self) -> bool {
        matches!(self.opcode.get(), Self::FORGET | Self::BATCH_FORGET | Self::INTERRUPT)
    }
}

impl OutHeader {
    /// The header that `message` starts with, if it is long enough to have one.
    pub fn from_message(message: &[u8]) -> Option<Self> {
        Self::read_from_prefix(message).ok().map(|(header, _)| header)
    }

    /// The `errno` with which the request failed, or 0.
    pub const fn errno(&self) -> u32 {
        self.error.get().wrapping_neg()
    }
}
