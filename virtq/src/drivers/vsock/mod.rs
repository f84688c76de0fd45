//! Stream sockets between a guest and its host, with no network (§5.10).
//!
//! ```
//! use std::io::{Read, Write};
//! use virtq::vsock::{Address, Port};
//! use virtq::{Spin, Vsock};
//! use virtq_emu::{Machine, VsockDevice};
//!
//! let (machine, host) = (Machine::new(), VsockDevice::new());
//! let device = machine.attach_mmio(host.clone());
//! host.listen(Port(1234));
//!
//! let vsock = Vsock::new(device.transport(), machine.platform())?;
//! let mut stream = vsock.connect(Address::host(Port(1234)), Spin)?;
//! stream.output.write_all(b"ping", Spin)?;
//!
//! let (mut peer, mut bytes) = (host.accept(Port(1234)).unwrap(), [0; 4]);
//! peer.read_exact(&mut bytes)?;
//! assert_eq!(&bytes, b"ping");
//! peer.write_all(b"pong")?;
//!
//! let len = stream.input.read(&mut bytes, Spin)?;
//! assert_eq!(&bytes[..len], b"pong");
//! stream.close(Spin)?;
//! device.assert_no_violations();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | Accept connections from the host | [`Vsock::listen`] |
//! | Have more connections, or larger windows | [`VsockOptions`] |
//! | Send with no copy | [`Output::try_write_with`] |
//! | Use the `embedded-io` traits, with that feature | [`Blocking`](crate::Blocking) |
//! | Use the `embedded-io-async` traits, with that feature | A [`Stream`], [`Input`] or [`Output`] itself |
//!
//! # Sharing
//!
//! Handles can move to different tasks and cores, which wait as [`Shared`](crate::wait::Shared)
//! describes. The driver runs only during its calls, and any wait serves every connection. To reply
//! to the host at other times, keep a task waiting or call [`Vsock::poll`].
//!
//! Dropping the last handle waits for peers to acknowledge written data, and then resets the device.
//! Each wait in a drop ends after [`max_polls`](crate::Transport::max_polls) polls without progress.

mod connection;
mod driver;
mod fifo;
mod index_lists;
mod manager;
mod options;
mod stream;
mod table;

pub use driver::{Listener, Vsock};
pub use options::VsockOptions;
pub use stream::{Input, Output, Stream};

pub use crate::wire::vsock::{Address, Cid, Port};
