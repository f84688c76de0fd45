//! A vhost-user back end: any [`Device`](crate::Device), for a driver in QEMU or another process.
//!
//! The front end has the registers and the handshake, so only the rules about features, rings and
//! requests are checked. It owns the guest's memory files, and is trusted not to shrink them.
//!
//! ```
//! use std::thread;
//! use virtq_emu::BlkDevice;
//! use virtq_emu::transport::vhost_user::{Server, Socket};
//!
//! # let directory = std::env::temp_dir();
//! # let path = directory.join(format!("virtq-example-{}.sock", std::process::id()));
//! let socket = Socket::bind(&path)?;
//! let server = Server::new(BlkDevice::in_memory(1 << 20))?;
//! thread::scope(|scope| {
//!     let serving = scope.spawn(|| server.serve(&socket, |event| eprintln!("{event}")));
//!     // Here a test runs QEMU with `-chardev socket,path=...`.
//!     server.stop();
//!     serving.join().unwrap()
//! })?;
//! server.with(|disk| assert_eq!(disk.memory().unwrap()[0], 0));
//! # Ok::<(), std::io::Error>(())
//! ```

mod activation;
mod checkpoint;
mod connection;
mod deadline;
mod event;
mod event_queue;
mod memory;
mod messages;
mod notifications;
mod notifier;
mod polling;
mod position;
mod recovery;
mod reset;
mod server;
mod session;
mod setup;
mod socket;
mod startup;
mod vring;
mod waker;

pub use event::Event;
pub use server::{Server, unavailable};
pub use socket::Socket;
