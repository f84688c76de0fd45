//! What the subcommands that drive a vhost-user back end share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use virtq::blk::Payload;
use virtq::wire::blk::SECTOR_SIZE;
use virtq::{Blk, DeviceType, Options, Wait};
use virtq_emu::Remote;
use virtq_emu::guest::vhost_user::{Limits, RemoteError};

use crate::disk::Host;
use crate::status::Failure;
use crate::units::parse_time;

#[derive(clap::Args)]
#[group(skip)]
pub struct BackEnd {
    /// Use the block device of the vhost-user back end that listens at PATH; it is never written
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// How long the back end may take to send any one reply
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "5s")]
    #[arg(requires = "socket")]
    pub timeout: Duration,
}

/// Connects to a block device, with this much guest memory.
pub fn connect(socket: &Path, timeout: Duration, memory: usize) -> Result<Remote, Failure> {
    Remote::with_limits(socket, DeviceType::BLOCK, Limits { memory, timeout })
        .map_err(|error| convert_connect_error(socket, error))
}

/// A failed connection or handshake is invalid input, and not a fault of the back end.
pub fn convert_connect_error(socket: &Path, error: RemoteError) -> Failure {
    Failure::input(match error {
        RemoteError::Connect { .. } | RemoteError::Host(_) => anyhow!(error),
        _ => anyhow!(
            "cannot use {socket:?}: {error}; is it a vhost-user socket, and free of other front ends?"
        ),
    })
}

/// Sets the block driver up, and returns it with the disk's length in bytes.
pub fn open<P: Payload>(remote: &Remote, options: Options) -> Result<(Blk<P>, u64), Failure> {
    let driver = Blk::with_options(remote.transport(), remote.platform(), options);
    let driver = driver.map_err(|error| remote.explain_error(error))?;
    let sectors = driver.capacity().0;
    match sectors.checked_mul(SECTOR_SIZE as u64) {
        Some(0) => Err(Failure::input(anyhow!("the back end's disk is empty"))),
        Some(len) => Ok((driver, len)),
        None => Err(Failure::fault(anyhow!(
            "the back end reports {sectors} sectors, which overflows a length in bytes"
        ))),
    }
}

impl Host for Remote {
    fn sleep(&self) -> impl Wait {
        self.sleep()
    }

    fn explain_error(&self, error: virtq::Error) -> Failure {
        match (self.check(), error) {
            (Err(cause), _) => Failure::fault(cause),
            (_, virtq::Error::TimedOut) => Failure::fault(anyhow!(
                "the back end completed no request within {:?}; check that it is a block device, \
                 or raise --timeout if it is only slow",
                self.timeout()
            )),
            (_, virtq::Error::ConfigTooShort(_)) => Failure::input(anyhow!(
                "the back end has no configuration space, so it is not a block device"
            )),
            _ => error.into(),
        }
    }

    fn check(&self) -> Result<(), Failure> {
        self.check().map_err(Failure::fault)
    }

    fn count_notifications(&self) -> (u64, u64) {
        // This counts the calls that no wait has consumed. A failure shows in `check`.
        let _ = self.wait_for_interrupt(Duration::ZERO);
        (self.kicks(), self.interrupts())
    }
}
