//! Cases on vhost-user back ends.

mod blk;
mod net;
mod phase;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::anyhow;
use itertools::Itertools;
use virtq::{DeviceType, Features};
use virtq_emu::Remote;
use virtq_emu::guest::vhost_user::Limits;

use super::case::{Case, Device, EMULATED_OPTIONS};
use super::job::Job;
use super::sweep::Defaults;
use crate::back_end;
use crate::status::{self, Failure};
use crate::units::{parse_time, shell_word};

#[derive(clap::Args)]
#[group(skip)]
pub struct BackEnds {
    /// Measure the vhost-user back end that listens at PATH; repeat it to compare several
    #[arg(long, value_name = "PATH", conflicts_with_all = EMULATED_OPTIONS)]
    socket: Vec<PathBuf>,

    /// What the back ends serve: a disk, which is only read, or a network device that sends each
    /// frame back
    #[arg(long, ignore_case = true, default_value = "blk", requires = "socket")]
    device: Device,

    /// How long a back end may take to send any one reply
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "5s")]
    #[arg(requires = "socket")]
    timeout: Duration,
}

impl BackEnds {
    /// The device and its defaults, if a socket was given.
    pub fn select_device(&self) -> Option<(Device, Defaults)> {
        let defaults = if self.device == Device::Net { net::DEFAULTS } else { blk::DEFAULTS };
        (!self.socket.is_empty()).then_some((self.device, defaults))
    }

    /// Connects to each back end, and returns the cases that each can run, with equal cases adjacent.
    pub fn create_jobs(&self, cases: &[Case]) -> Result<Vec<Job>, Failure> {
        if let Some(socket) = self.socket.iter().duplicates().next() {
            return Err(Failure::input(anyhow!("--socket {socket:?} is given twice")));
        }
        let remotes: Vec<_> =
            self.socket.iter().map(|socket| self.connect(socket, cases)).try_collect()?;
        let run_round = if self.device == Device::Net { net::run_round } else { blk::run_round };
        let jobs = cases.iter().cartesian_product(self.socket.iter().zip(&remotes));
        Ok(jobs
            .filter(|(case, (_, remote))| find_missing_features(remote, case).is_empty())
            .map(|(&case, (socket, remote))| {
                let remote = Rc::clone(remote);
                let socket = shell_word(socket.as_os_str().as_encoded_bytes());
                Job::new(case, self.device, Some(socket), move |time, latency| {
                    run_round(&remote, &case, time, latency)
                })
            })
            .collect())
    }

    fn connect(&self, socket: &Path, cases: &[Case]) -> Result<Rc<Remote>, Failure> {
        let (device_type, memory_size, validate_cases): (_, fn(_) -> _, fn(&_, &[_]) -> _) =
            match self.device {
                Device::Net => (DeviceType::NETWORK, net::memory_size, net::validate_cases),
                _ => (DeviceType::BLOCK, Case::memory_size, blk::validate_cases),
            };
        let memory = cases.iter().map(memory_size).max().unwrap_or(0) + (1 << 20);
        let remote =
            Remote::with_limits(socket, device_type, Limits { memory, timeout: self.timeout })
                .map_err(|error| back_end::convert_connect_error(socket, error))?;

        let (runnable, skipped): (Vec<_>, Vec<_>) =
            cases.iter().partition(|case| find_missing_features(&remote, case).is_empty());
        let missing: Features =
            skipped.iter().map(|case| find_missing_features(&remote, case)).collect();
        let names = missing.iter_names().map(|(name, _)| name).join(" or ");
        if runnable.is_empty() {
            return Err(Failure::input(anyhow!(
                "nothing can run: {socket:?} does not offer {names}"
            )));
        }
        validate_cases(&remote, &runnable)
            .map_err(|failure: Failure| failure.context(format!("cannot measure {socket:?}")))?;
        if !skipped.is_empty() {
            status::note(format_args!(
                "note: {socket:?} does not offer {names}, so those are left out"
            ));
        }
        Ok(Rc::new(remote))
    }
}

fn find_missing_features(remote: &Remote, case: &Case) -> Features {
    let requested = case.features().into_iter().filter(|(_, on)| *on).map(|(feature, _)| feature);
    requested.collect::<Features>() - remote.features()
}
