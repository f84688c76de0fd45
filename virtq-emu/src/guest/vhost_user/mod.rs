//! A vhost-user front end: `virtq`'s drivers in this process, and any back end in another.
//!
//! ```no_run
//! use virtq::{Blk, DeviceType};
//! use virtq_emu::Remote;
//!
//! let remote = Remote::connect("disk.sock", DeviceType::BLOCK)?;
//! let mut disk = Blk::new(remote.transport(), remote.platform())?;
//! let mut sector = [0; 512];
//! let result = disk.read(0, &mut sector, remote.sleep());
//! remote.check()?; // If the back end failed, this returns the cause.
//! result?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
#[allow(unsafe_code)]
mod event_fd;
mod interrupts;
mod link;
#[allow(unsafe_code)]
mod peer;
pub mod probe;
#[allow(unsafe_code)]
mod remote;
mod socket;
#[allow(unsafe_code)]
mod transport;
mod wait;
mod watchdog;

pub use error::RemoteError;
pub use remote::{Limits, Remote};
pub use transport::RemoteTransport;
