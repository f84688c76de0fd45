//! Network devices (§5.1).
//!
//! A [`Net`] is three parts, each of which can move to a task or a core of its own: [`Rx`], [`Tx`]
//! and [`Control`]. Calls on plain slices copy each frame once:
//!
//! ```
//! use virtq::{Net, Spin};
//! use virtq_emu::{Machine, NetDevice};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(NetDevice::new());
//! let mut net = Net::new(device.transport(), machine.platform())?;
//! assert!(net.control.is_link_up()?);
//!
//! net.tx.send(&[0xff; 60], Spin)?;
//! net.tx.flush(Spin)?;
//! assert_eq!(device.with(NetDevice::take_sent), [[0xff; 60]]);
//!
//! device.with(|host| host.inject(&[0xab; 100]))?;
//! let mut frame = [0; 1518];
//! let len = net.rx.receive(&mut frame, Spin)?;
//! assert_eq!(frame[..len], [0xab; 100]);
//! device.assert_no_violations();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The zero-copy calls borrow the driver's own buffers, and move them in batches. To keep one,
//! [swap](crate::queue::BufferGuard::swap) it with another.
//!
//! ```
//! # let machine = virtq_emu::Machine::new();
//! # let device = machine.attach_mmio(virtq_emu::NetDevice::new());
//! # let mut net = virtq::Net::new(device.transport(), machine.platform())?;
//! for number in 0..8 {
//!     let pushed = net.tx.push(64, |frame| Ok(frame.fill(number)))?;
//!     assert!(pushed.is_some(), "a buffer was free");
//! }
//! net.tx.kick()?;
//!
//! # device.with(|host| host.inject(&[0xab; 100]))?;
//! # machine.step();
//! let mut bytes = 0;
//! net.rx.reap(32, |frame| bytes += frame.map_or(0, |frame| frame.data.len()))?;
//! assert_eq!(bytes, 100);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Offloads are opt-in: see [`NetOptions::segmentation_offload`] and [`NetOptions::large_receive`].
//!
//! With the `smoltcp` cargo feature, a [`Net`] or a [`Pair`] is a `smoltcp::phy::Device`. With
//! `embassy-net-driver`, an `EmbassyDriver` wraps a [`Net`] for `embassy-net`. `Offloaded` adds
//! the offloads to either.

mod control;
mod driver;
#[cfg(feature = "embassy-net-driver")]
mod embassy;
#[cfg(any(feature = "smoltcp", feature = "embassy-net-driver"))]
mod offload;
mod options;
mod pair;
#[cfg(feature = "smoltcp")]
mod phy;
mod rx;
#[cfg(any(feature = "smoltcp", feature = "embassy-net-driver"))]
mod tokens;
mod tso;
mod tx;

pub use control::{Command, Control};
pub use driver::Net;
#[cfg(feature = "embassy-net-driver")]
pub use embassy::EmbassyDriver;
#[cfg(any(feature = "smoltcp", feature = "embassy-net-driver"))]
pub use offload::{OffloadToken, Offloaded};
pub use options::NetOptions;
pub use pair::Pair;
pub use rx::{Checksum, Frame, Rx};
#[cfg(any(feature = "smoltcp", feature = "embassy-net-driver"))]
pub use tokens::{RxToken, TxToken};
pub use tx::Tx;

pub use crate::wire::net::{IpVersion, MAX_GSO_FRAME_LEN, Mac, PartialChecksum};
