//! A back end, and the guest memory that it shares with drivers here.

use std::fmt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use virtq::dma::AddressSpace;
use virtq::{DeviceType, Features, Wait};

use super::error::RemoteError;
use super::link::{Link, Ram};
use super::transport::{RemoteTransport, Session};
use super::wait::TimeoutWait;
use crate::Machine;
use crate::guest::MachinePlatform;
use crate::memory::GuestMemory;

/// The resource limits of a [`Remote`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Bytes of guest memory, which cost nothing until they are used. The default is 64 MiB.
    pub memory: usize,
    /// The time for each reply, and for each [`sleep`](Remote::sleep) or [`spin`](Remote::spin).
    /// The default is 5 seconds.
    pub timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: Machine::DEFAULT_RAM.1, timeout: Duration::from_secs(5) }
    }
}

/// A device that another process serves over vhost-user. The [module](super) has an example.
///
/// It is safe to use: the back end maps rings and buffers, and a driver's bookkeeping stays out of
/// its reach. If it fails, drivers get [`NeedsReset`](virtq::Error::NeedsReset) or an error of their
/// set-up, and [`check`](Self::check) returns the cause. Transports and platforms may outlive this.
pub struct Remote {
    session: Arc<Session>,
    platform: MachinePlatform,
}

impl Remote {
    /// Connects to the back end that listens at `path`. The protocol does not say what type of
    /// device that is, so the caller does.
    pub fn connect(path: impl AsRef<Path>, device_type: DeviceType) -> Result<Self, RemoteError> {
        Self::with_limits(path, device_type, Limits::default())
    }

    /// As [`connect`](Self::connect), with other [`Limits`].
    pub fn with_limits(
        path: impl AsRef<Path>,
        device_type: DeviceType,
        limits: Limits,
    ) -> Result<Self, RemoteError> {
        // Whole pages, of any size that a host has.
        let len = limits.memory.max(1).checked_next_multiple_of(64 << 10).unwrap_or(usize::MAX);
        let ram = Ram::new((Machine::DEFAULT_RAM.0, len))?;
        let mapped = ram.map()?;
        let space =
            AddressSpace::unique().ok_or_else(|| RemoteError::host("no address space is left"))?;
        // SAFETY: the memory is new, its file cannot shrink, and only the back end will get it.
        let platform = unsafe {
            MachinePlatform::new(Arc::new(Mutex::new(GuestMemory::from_mmap(mapped))), space)
        };
        let platform = platform.map_err(RemoteError::host)?;
        let link = Link::connect(path.as_ref(), ram, limits.timeout)?;
        let session = Arc::new(Session::new(link, device_type, space)?);
        Ok(Self { session, platform })
    }

    /// A transport for a driver. The device is reset, and any earlier transport is disconnected.
    pub fn transport(&self) -> RemoteTransport {
        self.session.connect_transport()
    }

    /// The platform that drivers of this device use.
    pub fn platform(&self) -> MachinePlatform {
        self.platform.clone()
    }

    /// The features that a driver is offered.
    pub fn features(&self) -> Features {
        self.session.features()
    }

    /// A wait that sleeps until the back end calls, and times out.
    pub fn sleep(&self) -> impl Wait {
        TimeoutWait::new(Some(&self.session), self.timeout())
    }

    /// A wait that polls the ring, and times out. [`Spin`](virtq::Spin) also notices a back end
    /// that dies, but waits forever on one that stalls.
    pub fn spin(&self) -> impl Wait {
        TimeoutWait::new(None, self.timeout())
    }

    /// The timeout of its [`Limits`].
    pub fn timeout(&self) -> Duration {
        self.session.link.socket.timeout
    }

    /// Whether the back end has called since this last returned `true` on the calling thread, so every
    /// thread that waits sees each call. The back end gets `timeout` to call. For `async` drivers, let
    /// a thread follow each return with [`Interrupts::handle`](virtq::Interrupts::handle).
    pub fn wait_for_interrupt(&self, timeout: Duration) -> Result<bool, RemoteError> {
        self.session.interrupts.wait(&self.session.link, timeout)
    }

    /// Fails if the back end has. Call this before reporting a driver's error, which is less specific.
    pub fn check(&self) -> Result<(), RemoteError> {
        self.session.link.check()
    }

    /// The number of kicks that drivers have sent.
    pub fn kicks(&self) -> u64 {
        self.session.kicks.load(Relaxed)
    }

    /// The number of calls from the back end, as of the last wait for an interrupt.
    pub fn interrupts(&self) -> u64 {
        self.session.interrupts.total()
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("type", &self.session.device_type)
            .field("features", &self.features())
            .finish_non_exhaustive()
    }
}
