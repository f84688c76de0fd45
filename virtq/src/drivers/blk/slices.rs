//! Calls on plain slices and on ranges of sectors.

use core::ops::Range;

use super::driver::Blk;
use super::id::Id;
use super::limits::STAGING_LEN;
use super::protocol::{check_status, encode_header};
use super::request::{Operation, Sector};
use super::transfer::{Contiguous, Job, Transfer};
use crate::dma::DirectSlice;
use crate::drivers::support::copy;
use crate::logging::log_errors;
use crate::queue::{Access, DirectRequest, Header, Payload, Status};
use crate::{Error, Wait, wait};

fn discard_job(sectors: Range<u64>) -> Job<'static> {
    Job::new(
        Operation::Discard { sectors: 0 },
        sectors.start,
        sectors.end.saturating_sub(sectors.start),
    )
}

fn write_zeroes_job(sectors: Range<u64>) -> Job<'static> {
    Job { operation: Operation::WriteZeroes { sectors: 0 }, ..discard_job(sectors) }
}

fn id_job(id: &mut Id) -> Job<'_> {
    Job { output: &mut id.0, ..Job::new(Operation::GetId, 0, 1) }
}

impl<P: Payload> Blk<P> {
    /// Fills `data`, which is whole blocks, from the disk at `sector`.
    #[inline]
    pub fn read(
        &mut self,
        sector: impl Into<Sector>,
        data: &mut [u8],
        wait: impl Wait,
    ) -> Result<(), Error> {
        log_errors!(BLOCK, self.run(Job::read(sector.into(), data), wait))
    }

    /// Writes `data`, which is whole blocks, to the disk at `sector`. After an error, any part of it may
    /// have been written, or may still be; later requests for those sectors are ordered after that.
    #[inline]
    pub fn write(
        &mut self,
        sector: impl Into<Sector>,
        data: &[u8],
        wait: impl Wait,
    ) -> Result<(), Error> {
        log_errors!(BLOCK, self.run(Job::write(sector.into(), data), wait))
    }

    /// Makes completed writes durable, on a disk that [supports](Self::supports_flush) that. On any disk
    /// it first waits for writes that timed out or were cancelled.
    pub fn flush(&mut self, mut wait: impl Wait) -> Result<(), Error> {
        log_errors!(BLOCK, self.run_general(Job::new(Operation::Flush, 0, 1), &mut wait))
    }

    /// Deallocates `sectors`, which are whole blocks and then read as anything.
    pub fn discard(&mut self, sectors: Range<u64>, mut wait: impl Wait) -> Result<(), Error> {
        log_errors!(BLOCK, self.run_general(discard_job(sectors), &mut wait))
    }

    /// Zeroes `sectors`, which are whole blocks, with no data sent.
    pub fn write_zeroes(&mut self, sectors: Range<u64>, mut wait: impl Wait) -> Result<(), Error> {
        log_errors!(BLOCK, self.run_general(write_zeroes_job(sectors), &mut wait))
    }

    /// Reads the disk's serial number.
    pub fn id(&mut self, mut wait: impl Wait) -> Result<Id, Error> {
        log_errors!(BLOCK, {
            let mut id = Id::default();
            self.run_general(id_job(&mut id), &mut wait)?;
            Ok(id.into_trimmed())
        })
    }

    /// As [`read`](Self::read), on any executor. Many calls can be in flight, each with staging buffers
    /// from the platform. They take turns if it runs short, and dropping one is safe.
    pub async fn read_async(
        &self,
        sector: impl Into<Sector>,
        data: &mut [u8],
    ) -> Result<(), Error> {
        self.run_async(Job::read(sector.into(), data)).await
    }

    /// As [`write`](Self::write) and [`read_async`](Self::read_async).
    pub async fn write_async(&self, sector: impl Into<Sector>, data: &[u8]) -> Result<(), Error> {
        self.run_async(Job::write(sector.into(), data)).await
    }

    /// As [`flush`](Self::flush) and [`read_async`](Self::read_async).
    pub async fn flush_async(&self) -> Result<(), Error> {
        self.run_async(Job::new(Operation::Flush, 0, 1)).await
    }

    /// As [`discard`](Self::discard) and [`read_async`](Self::read_async).
    pub async fn discard_async(&self, sectors: Range<u64>) -> Result<(), Error> {
        self.run_async(discard_job(sectors)).await
    }

    /// As [`write_zeroes`](Self::write_zeroes) and [`read_async`](Self::read_async).
    pub async fn write_zeroes_async(&self, sectors: Range<u64>) -> Result<(), Error> {
        self.run_async(write_zeroes_job(sectors)).await
    }

    /// As [`id`](Self::id) and [`read_async`](Self::read_async).
    pub async fn id_async(&self) -> Result<Id, Error> {
        let mut id = Id::default();
        self.run_async(id_job(&mut id)).await?;
        Ok(id.into_trimmed())
    }

    /// Sends a read or a write. Most are one request, for which a build for speed has paths of their own.
    #[inline(always)]
    fn run(&mut self, mut job: Job<'_>, mut wait: impl Wait) -> Result<(), Error> {
        if cfg!(optimize_for_size) || job.sectors == 0 {
            return self.run_general(job, &mut wait);
        }
        job.check(&self.limits)?;
        match self.send_direct(&mut job, &mut wait)? {
            None => self.run_copied(job, wait),
            Some(len) if len == job.len() => Ok(()),
            Some(len) => self.run_general(job.skip(len), &mut wait),
        }
    }

    /// Gives the device as much of the slice as it can reach, and copies the rest.
    #[inline(never)]
    fn run_general(&mut self, mut job: Job<'_>, wait: &mut dyn Wait) -> Result<(), Error> {
        // Its frame is then not on the stack during a copy.
        #[inline(never)]
        fn send_direct<P: Payload>(
            disk: &mut Blk<P>,
            job: &mut Job<'_>,
            wait: &mut dyn Wait,
        ) -> Result<Option<usize>, Error> {
            disk.send_direct(job, wait)
        }
        job.check(&self.limits)?;
        while job.sectors != 0 {
            let Some(len) = send_direct(self, &mut job, wait)? else {
                return self.run_pipelined(job, wait);
            };
            job = job.skip(len);
        }
        Ok(())
    }

    /// Sends one request on the caller's slice, if that is possible, and returns its length.
    #[inline(always)]
    fn send_direct(&mut self, job: &mut Job<'_>, wait: impl Wait) -> Result<Option<usize>, Error> {
        let data = match job.operation {
            Operation::Read => DirectSlice::writable(job.output),
            Operation::Write => DirectSlice::readable(job.input),
            _ => return Ok(None),
        };
        let access = Access { range: job.sector..job.sector + job.sectors, is_write: false };
        let before = &mut (access, Header(encode_header(job.operation, job.sector)));
        let request = DirectRequest { before, data, after: &mut Status, limits: self.limits.data };
        let Some((len, written)) = self.exchange.call_direct(request, wait)? else {
            return Ok(None);
        };
        check_status(written).map(|()| Some(len))
    }

    /// Copies a slice that fits one descriptor, which most do, with a request of fixed shape.
    #[inline(always)]
    fn run_copied(&mut self, job: Job<'_>, mut wait: impl Wait) -> Result<(), Error> {
        let len = job.len();
        if len <= STAGING_LEN.min(self.limits.data.max_segment_len as usize)
            && let Ok(mut buffer) = self.staging.take_mut(len, self.limits.data.block_size as usize)
        {
            if buffer.len() < len {
                self.staging.put_mut(buffer);
                return self.run_pipelined(job, &mut wait);
            }
            copy(&mut buffer, job.input);
            let request =
                Contiguous { is_write: job.output.is_empty(), sector: job.sector, buffer };
            let done = self.exchange.call_as(request, wait)?;
            let result =
                check_status(done.written).map(|()| _ = copy(job.output, &done.request.buffer));
            self.staging.put_mut(done.request.buffer);
            return result;
        }
        self.run_pipelined(job, &mut wait)
    }

    #[inline(never)]
    fn run_pipelined(&mut self, job: Job<'_>, mut wait: &mut dyn Wait) -> Result<(), Error> {
        let mut transfer = Transfer::new(job, &self.limits, &self.staging);
        let mut pipeline = self.exchange.pipeline();
        loop {
            while transfer.can_start() {
                let is_started = pipeline.start(
                    #[inline(always)]
                    |policy| transfer.prepare(policy),
                    &mut wait,
                )?;
                transfer.record_start(is_started);
                if transfer.kicks_each() {
                    pipeline.kick();
                }
            }
            if transfer.complete(pipeline.finish(&mut wait)?.ok_or(Error::NoReply)?)? {
                return Ok(());
            }
            wait::check_deadline(&mut wait)?;
        }
    }

    async fn run_async(&self, job: Job<'_>) -> Result<(), Error> {
        log_errors!(BLOCK, async {
            job.check(&self.limits)?;
            let mut transfer = Transfer::new(job, &self.limits, &self.staging);
            let mut pipeline = self.exchange.pipeline_async();
            loop {
                while transfer.can_start() {
                    let is_started = pipeline.start(|policy| transfer.prepare(policy)).await?;
                    transfer.record_start(is_started);
                    if transfer.kicks_each() {
                        pipeline.kick();
                    }
                }
                let Some(done) = pipeline.finish().await? else { return Ok(()) };
                if transfer.complete(done)? {
                    return Ok(());
                }
                wait::yield_now().await;
            }
        })
    }
}
