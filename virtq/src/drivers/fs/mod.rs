//! The virtio-fs transport, which carries FUSE messages to a directory on the host.
//!
//! ```
//! use virtq::fs::{InHeader, OutHeader};
//! use virtq::zerocopy::IntoBytes;
//! use virtq::{Fs, Spin};
//! use virtq_emu::devices::fs::encode_reply;
//! use virtq_emu::{FsDevice, Machine};
//!
//! // This host returns each request's body.
//! let machine = Machine::new();
//! let device = machine.attach_mmio(FsDevice::new("share", |request| encode_reply(request, 0, &request[40..])));
//! let mut fs = Fs::new(device.transport(), machine.platform())?;
//! assert_eq!(fs.tag()?, "share");
//!
//! // A session starts with `FUSE_INIT`: version 7.31, with no read-ahead and no flags.
//! let init = [7, 31, 0, 0].map(u32::to_le_bytes);
//! let header = InHeader::new(InHeader::INIT, 1, 0, size_of_val(&init));
//! let mut reply = [0; 128];
//! let len = fs.requests.request_write(header.as_bytes(), init.as_bytes(), &mut reply, Spin)?;
//! assert_eq!(OutHeader::from_message(&reply[..len]).unwrap().errno(), 0);
//!
//! // `FUSE_FORGET` has no reply.
//! let header = InHeader::new(InHeader::FORGET, 2, 5, 8);
//! fs.hiprio.request_write(header.as_bytes(), &1_u64.to_le_bytes(), &mut [], Spin)?;
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! The caller implements FUSE, and gives each request in flight its own `unique`. The driver reads only the
//! headers, and the `size` of a read. [`MessageQueue`](crate::queue::message::MessageQueue) lists the calls.
//!
//! The driver accepts messages of either byte order, and converts none. `virtiofsd` understands only its host's,
//! so a big-endian guest on a little-endian host sends little-endian messages, as this example does.

mod driver;
mod protocol;

pub use driver::{Fs, HiprioQueue, RequestQueue, Tag};
pub use protocol::Fuse;

pub use crate::queue::message::{Completion, Transaction, Transfer};
pub use crate::queue::{Payload, Scattered};
pub use crate::wire::fs::{InHeader, OutHeader};
