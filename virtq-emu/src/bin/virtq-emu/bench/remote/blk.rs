//! Random reads from a vhost-user back end's disk.

use std::iter;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use itertools::Itertools;
use virtq::blk::Request;
use virtq::queue::Tagged;
use virtq::wire::blk::SECTOR_SIZE;
use virtq::{Blk, Buffer, Error, wait};
use virtq_emu::Remote;

use super::phase::measure_phase;
use crate::back_end;
use crate::bench::case::{Case, Wait};
use crate::bench::latency::Latency;
use crate::bench::round::{Round, run_phases};
use crate::bench::sweep::Defaults;
use crate::disk::Host;
use crate::status::Failure;

/// A block request has a header, its data and a status.
pub const DEFAULTS: Defaults = Defaults { segments: 3, bytes: 4096, depth: 32, batch: 1 };

/// Checks that the disk can serve each of `cases`, of which there is at least one.
pub fn validate_cases(remote: &Remote, cases: &[Case]) -> Result<(), Failure> {
    let (disk, len) = back_end::open::<Buffer>(remote, cases[0].options())?;
    let block = disk.block_size();
    for &Case { bytes, .. } in cases {
        if !bytes.is_multiple_of(block) {
            return Err(Failure::input(anyhow!(
                "--bytes {bytes} is not a multiple of the block size: the disk is read in blocks of {block}"
            )));
        }
        if bytes as u64 > len {
            return Err(Failure::input(anyhow!(
                "--bytes {bytes} does not fit: the disk has {len} bytes"
            )));
        }
    }
    Ok(())
}

/// Runs one round on a fresh driver.
pub fn run_round(
    remote: &Remote,
    case: &Case,
    time: Duration,
    latency: &mut Latency,
) -> Result<Round, Failure> {
    let (driver, len) = back_end::open(remote, case.options())?;
    let idle =
        (0..case.depth).map(|_| Buffer::new(&remote.platform(), case.bytes)).try_collect()?;
    let extent_count = (len / case.bytes as u64).max(1);
    let mut reader = Reader { remote, case, driver, idle, extent_count, rng: fastrand::Rng::new() };
    run_phases(case, time, latency, |time, latency| {
        measure_phase(remote, time, |deadline| {
            reader.run_until(deadline, latency).map_err(|error| remote.explain_error(error))
        })
    })
}

struct Reader<'a> {
    remote: &'a Remote,
    case: &'a Case,
    /// A back end may complete in any order, so each request carries the time of its submission.
    driver: Blk<Tagged<Buffer, Instant>>,
    idle: Vec<Buffer>,
    /// The number of request-sized extents on the disk.
    extent_count: u64,
    rng: fastrand::Rng,
}

impl Reader<'_> {
    /// Keeps the queue as full as whole batches allow until `deadline`, drains it, and returns the
    /// number of requests.
    fn run_until(
        &mut self,
        deadline: Instant,
        mut latency: Option<&mut Latency>,
    ) -> Result<u64, Error> {
        let mut requests = 0;
        let mut now = Instant::now();
        loop {
            while self.idle.len() >= self.case.batch && self.submit(now)? {}
            loop {
                requests += self.reap(latency.as_deref_mut())? as u64;
                now = Instant::now();
                if now < deadline {
                    break;
                } else if self.idle.len() == self.case.depth {
                    return Ok(requests);
                }
            }
        }
    }

    /// Returns whether the whole batch was submitted. It may not be, if the disk's limits split requests.
    fn submit(&mut self, now: Instant) -> Result<bool, Error> {
        let sectors = (self.case.bytes / SECTOR_SIZE) as u64;
        let mut batch = iter::from_fn(|| self.idle.pop()).take(self.case.batch).map(|inner| {
            Request::read(self.rng.u64(..self.extent_count) * sectors, Tagged { inner, tag: now })
        });
        let submitted = self.driver.submit_all(&mut batch);
        self.driver.kick();
        match submitted {
            Err(full) if full.error == Error::QueueFull => {
                self.idle.push(full.request.payload.inner);
                Ok(false)
            }
            other => other.map(|_| true).map_err(Error::from),
        }
    }

    /// Waits for at least one completion, and takes up to a batch.
    fn reap(&mut self, mut latency: Option<&mut Latency>) -> Result<usize, Error> {
        let mut outcome = Ok(());
        let attempt = |driver: &mut Blk<Tagged<Buffer, Instant>>| {
            let count = driver.reap(self.case.batch, |done| {
                let Tagged { inner, tag } = done.request.payload;
                if let Some(latency) = &mut latency {
                    latency.record(tag.elapsed(), 1);
                }
                outcome = outcome.and(done.result);
                self.idle.push(inner);
            })?;
            Ok((count != 0).then_some(count))
        };
        let count = match self.case.wait {
            Wait::Poll => wait::block_on(&mut self.driver, self.remote.spin(), attempt)?,
            Wait::Interrupt => {
                let count = wait::block_on(&mut self.driver, self.remote.sleep(), attempt)?;
                self.driver.disarm();
                count
            }
        };
        outcome.map(|()| count)
    }
}
