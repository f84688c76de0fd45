//! A disk's properties, and its zero-copy calls.

use core::hint::cold_path;
use core::ops::ControlFlow::{self, Break, Continue};

use super::command::Command;
use super::limits::Limits;
use super::protocol::check_status;
use super::request::{Completion, Request, Sector};
use crate::device::{Device, Kick};
use crate::queue::{self, CallError, Exchange, MapWhile, Payload, StagingPool};
use crate::wait::{self, forward_source};
use crate::wire::{QueueSize, blk};
use crate::{Buffer, Error, SubmitError, Wait};

/// A disk. `P` is the [`Payload`] of its zero-copy requests.
///
/// Calls on slices and zero-copy requests mix freely. Dropping a `Blk` waits for its requests, as dropping
/// a [`Queue`](crate::Queue) does, and dropping a device's last one resets the device. The [module](super)
/// has examples.
#[derive(Debug)]
pub struct Blk<P = Buffer> {
    pub(super) exchange: Exchange<Command<P>>,
    pub(super) limits: Limits,
    pub(super) staging: StagingPool,
    /// How many submitted requests have further parts. While any has, a completion may not be the last.
    pub(super) divided_count: usize,
}

impl<P: Payload> Blk<P> {
    /// The disk's size.
    pub fn capacity(&self) -> Sector {
        self.limits.capacity
    }

    /// The disk's size in bytes, or `u64::MAX` if it is larger.
    pub fn capacity_bytes(&self) -> u64 {
        self.capacity().0.saturating_mul(blk::SECTOR_SIZE as u64)
    }

    /// Reads the disk's size again. Call it after a
    /// [configuration change](Device::take_config_change), which is how a disk reports that it was
    /// resized.
    pub fn refresh_capacity(&mut self) -> Result<Sector, Error> {
        self.limits = Limits::read(self.device(), self.queue_size())?;
        Ok(self.capacity())
    }

    /// The size in bytes of the blocks that every transfer must cover whole: 512 or more.
    pub fn block_size(&self) -> usize {
        self.limits.data.block_size as usize
    }

    /// Whether the disk refuses writes.
    pub fn is_read_only(&self) -> bool {
        self.limits.features.contains(blk::RO)
    }

    /// Whether the disk takes flushes. If not, [`flush`](Self::flush) sends nothing. The standard then
    /// guarantees nothing about durability: a disk with no volatile cache needs no flush, but Firecracker's
    /// default one can lose writes if its host crashes.
    pub fn supports_flush(&self) -> bool {
        self.limits.features.contains(blk::FLUSH)
    }

    /// The number of descriptors. With indirect tables, that many requests can be in flight.
    pub fn queue_size(&self) -> QueueSize {
        self.exchange.size()
    }

    /// The device, for its [interrupts](Device::interrupts), features and platform.
    #[inline]
    pub fn device(&self) -> &Device {
        self.exchange.device()
    }

    /// Sends a request and waits for it.
    pub fn call(
        &mut self,
        request: Request<P>,
        mut wait: impl Wait,
    ) -> Result<Completion<P>, CallError<Request<P>>> {
        let mut command = self.prepare_call(request)?;
        loop {
            command = match continue_call(self.exchange.call(command, &mut wait), &self.limits)? {
                Continue(next) => next,
                Break(completion) => return Ok(completion),
            };
            if let Err(error) = wait::check_deadline(&mut wait) {
                return Err(CallError { request: Some(command.request), error });
            }
        }
    }

    /// Sends a request and waits for it, as [`Exchange::call_async`] does.
    pub async fn call_async(
        &self,
        request: Request<P>,
    ) -> Result<Completion<P>, CallError<Request<P>>> {
        let mut command = self.prepare_call(request)?;
        loop {
            command = match continue_call(self.exchange.call_async(command).await, &self.limits)? {
                Continue(next) => next,
                Break(completion) => return Ok(completion),
            };
            wait::yield_now().await;
        }
    }

    /// Starts a request. [`kick`](Self::kick) after the last one.
    #[inline(always)]
    pub fn submit(&mut self, request: Request<P>) -> Result<(), SubmitError<Request<P>>> {
        match Command::whole(request, &self.limits) {
            Ok(command) => self.exchange.submit(command).map_err(into_request),
            Err(request) => self.submit_divided(request),
        }
    }

    /// Starts requests as one batch, as [`Queue::submit_all`](crate::Queue::submit_all) does.
    #[inline(always)]
    pub fn submit_all(
        &mut self,
        requests: &mut impl Iterator<Item = Request<P>>,
    ) -> Result<usize, SubmitError<Request<P>>> {
        let mut count = 0;
        loop {
            let (limits, mut divided) = (&self.limits, None);
            let mut commands = MapWhile(
                &mut *requests,
                #[inline(always)]
                |request| {
                    Command::whole(request, limits).map_err(|request| divided = Some(request)).ok()
                },
            );
            count += self.exchange.submit_all(&mut commands).map_err(into_request)?;
            let Some(request) = divided else { return Ok(count) };
            self.submit_divided(request)?;
            count += 1;
        }
    }

    /// Submits any request but a valid read or write within the disk's limits.
    #[cold]
    #[inline(never)]
    fn submit_divided(&mut self, request: Request<P>) -> Result<(), SubmitError<Request<P>>> {
        match Command::new(request, &self.limits, self.exchange.device()) {
            Ok(command) => {
                let is_divided = command.has_next_part();
                self.exchange.submit(command).map_err(into_request)?;
                self.divided_count += usize::from(is_divided);
                Ok(())
            }
            Err(rejected) => Err(rejected),
        }
    }

    /// As [`Queue::kick`](crate::Queue::kick).
    #[inline]
    pub fn kick(&mut self) {
        self.exchange.kick();
    }

    /// As [`Queue::prepare_kick`](crate::Queue::prepare_kick).
    #[inline]
    pub fn prepare_kick(&mut self) -> Option<Kick> {
        self.exchange.prepare_kick()
    }

    /// Takes the next completion of a [submitted](Self::submit) request, if there is one.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<Completion<P>>, Error> {
        if self.divided_count != 0 {
            return self.pop_divided();
        }
        Ok(self.exchange.pop()?.map(into_completion))
    }

    /// Passes up to `limit` completions to `each`, as [`Queue::reap`](crate::Queue::reap) does.
    #[inline(always)]
    pub fn reap(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Completion<P>),
    ) -> Result<usize, Error> {
        if self.divided_count != 0 {
            cold_path();
            return queue::reap_one_by_one(limit, || self.pop_divided(), each);
        }
        self.exchange.reap(
            limit,
            #[inline(always)]
            |done| each(into_completion(done)),
        )
    }

    /// Takes one completion, and sends the next part of each request that has more.
    #[cold]
    #[inline(never)]
    fn pop_divided(&mut self) -> Result<Option<Completion<P>>, Error> {
        // A device can answer within the kick, so this returns to the caller after a bounded number of parts.
        for _ in 0..self.queue_size().get() {
            let Some(queue::Completion { request: mut command, written }) = self.exchange.pop()?
            else {
                break;
            };
            self.divided_count -= usize::from(command.has_next_part());
            let result = check_status(written).and_then(|()| command.next_part(&self.limits));
            if !matches!(result, Ok(true)) {
                return Ok(Some(Completion { request: command.request, result: result.map(drop) }));
            }
            let is_divided = command.has_next_part();
            if let Err(SubmitError { request, error }) = self.exchange.submit_or_queue(command) {
                return Ok(Some(Completion { request: request.request, result: Err(error) }));
            }
            self.divided_count += usize::from(is_divided);
            self.exchange.kick();
        }
        Ok(None)
    }

    /// As [`Queue::arm`](crate::Queue::arm).
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.exchange.arm()
    }

    /// As [`Queue::disarm`](crate::Queue::disarm).
    pub fn disarm(&mut self) {
        self.exchange.disarm();
    }

    /// As [`Queue::close`](crate::Queue::close).
    pub fn close(self, mut each: impl FnMut(Request<P>)) -> Result<(), Error> {
        self.exchange.close(|command| each(command.request))
    }

    fn prepare_call(&self, request: Request<P>) -> Result<Command<P>, CallError<Request<P>>> {
        Command::new(request, &self.limits, self.device())
            .map_err(|SubmitError { request, error }| CallError { request: Some(request), error })
    }
}

#[inline(always)]
fn into_request<P>(rejected: SubmitError<Command<P>>) -> SubmitError<Request<P>> {
    rejected.map(|command| command.request)
}

#[inline(always)]
fn into_completion<P>(done: queue::Completion<Command<P>>) -> Completion<P> {
    Completion { request: done.request.request, result: check_status(done.written) }
}

/// A finished call, or its next part.
type Step<P> = ControlFlow<Completion<P>, Command<P>>;

fn continue_call<P: Payload>(
    outcome: Result<queue::Completion<Command<P>>, CallError<Command<P>>>,
    limits: &Limits,
) -> Result<Step<P>, CallError<Request<P>>> {
    let queue::Completion { request: mut command, written } =
        outcome.map_err(|CallError { request, error }| CallError {
            request: request.map(|command| command.request),
            error,
        })?;
    match check_status(written).and_then(|()| command.next_part(limits)) {
        Ok(true) => Ok(Continue(command)),
        result => Ok(Break(Completion { request: command.request, result: result.map(drop) })),
    }
}

forward_source!(Blk<P: Payload> => exchange);
