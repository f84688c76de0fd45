//! The 9P transport, which carries file system messages to the host.
//!
//! ```
//! use virtq::{NineP, Spin};
//! use virtq_emu::devices::ninep::message;
//! use virtq_emu::{Machine, NinePDevice};
//!
//! // `Tversion`, for messages of up to 8192 bytes. This host agrees, with an `Rversion`.
//! let version = b"\x15\0\0\0\x64\xff\xff\0\x20\0\0\x08\09P2000.L";
//! let host = NinePDevice::new("share", |request| Some(message(101, 0xffff, &request[7..])));
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(host);
//! let mut share = NineP::new(device.transport(), machine.platform())?;
//! assert_eq!(share.mount_tag()?, "share");
//!
//! let mut reply = [0; 64];
//! let len = share.request(version, &mut reply, Spin)?;
//! assert!(reply[..len].ends_with(b"9P2000.L"));
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! The caller implements the protocol, and gives each message in flight its own tag. The driver reads
//! only the [`Header`], and the `count` of a read. [`MessageQueue`](crate::queue::message::MessageQueue) lists
//! the calls.

mod driver;
mod protocol;

pub use driver::{MountTag, NineP};
pub use protocol::NinePProtocol;

pub use crate::queue::message::{Completion, Transaction, Transfer};
pub use crate::queue::{Payload, Scattered};
pub use crate::wire::ninep::Header;
