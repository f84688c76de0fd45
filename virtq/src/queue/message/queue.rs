//! Each way to send a message.

use core::fmt;

use super::buffers::{Completion, Message, Transaction, Validated};
use super::protocol::Protocol;
use super::slices::Slices;
use crate::device::{Device, Kick, Setup};
use crate::logging::log_errors;
use crate::queue::exchange::{CallError, Exchange, StagingPool};
use crate::queue::ring;
use crate::wait::Source;
use crate::wire::{QueueIndex, QueueSize};
use crate::{Error, SubmitError, Wait};

/// The spans in a request that has no data.
const MIN_SPAN_COUNT: u16 = 2;

/// A queue that carries whole messages of protocol `P`. [`ninep`](crate::ninep) and [`fs`](crate::fs) have
/// examples.
///
/// | style | on slices | zero-copy, on an `M`: a [`Transaction`] or a [`Transfer`](super::Transfer) |
/// |---|---|---|
/// | Polling | | [`submit`](Self::submit), [`kick`](Self::kick), [`pop`](Self::pop) and their batch forms |
/// | Blocking | [`request`](Self::request), [`request_read`](Self::request_read), [`request_write`](Self::request_write) | [`call`](Self::call) |
/// | `async`, from any number of tasks | Their `_async` forms | [`call_async`](Self::call_async) |
///
/// The styles mix freely. A call that times out or is cancelled leaves its request with the device, and the
/// reply is discarded. Later requests are [ordered](crate::queue::Access) after it if it may change a file.
/// Dropping the queue waits for its requests.
pub struct MessageQueue<P, M = Transaction> {
    exchange: Exchange<Validated<P, M>>,
    staging: StagingPool,
}

impl<P: Protocol, M: Message> MessageQueue<P, M> {
    /// Makes the device's queue number `index`.
    pub fn on_queue(setup: &mut Setup, index: QueueIndex) -> Result<Self, Error> {
        let exchange = Exchange::new(setup, index)?;
        let entries = exchange.size().get();
        if entries < MIN_SPAN_COUNT {
            return Err(Error::QueueTooSmall { entries, needed: MIN_SPAN_COUNT });
        }
        Ok(Self { exchange, staging: StagingPool::new(setup, 32 * 1024)? })
    }

    /// Sends `request`, which is one whole message, copies the reply to the start of `reply`, and
    /// returns its length.
    ///
    /// A failed call leaves `reply` unchanged. The errors are those of [`Completion::reply`], and
    /// [`Error::BufferTooSmall`] for a reply that is longer than `reply`.
    pub fn request(
        &mut self,
        request: &[u8],
        reply: &mut [u8],
        wait: impl Wait,
    ) -> Result<usize, Error> {
        log_errors!(P::DEVICE_TYPE, {
            let mut slices = Slices::new(request, reply);
            slices.validate::<P>()?;
            self.call_copied(&mut slices, wait)
        })
    }

    /// As [`request`](Self::request), for a reply that fills `reply` and continues in `data`. It returns the
    /// reply's total length.
    ///
    /// With [direct DMA](crate::dma::DirectDma), and a `wait` that has no deadline, the device writes `data`
    /// itself. A failed call may then have changed `data`, and may have reset the device.
    pub fn request_read(
        &mut self,
        request: &[u8],
        reply: &mut [u8],
        data: &mut [u8],
        wait: impl Wait,
    ) -> Result<usize, Error> {
        self.call_with_data(Slices { reply_data: data, ..Slices::new(request, reply) }, wait)
    }

    /// As [`request`](Self::request), for a message that is `request` and then `data`. Direct DMA applies as
    /// in [`request_read`](Self::request_read).
    pub fn request_write(
        &mut self,
        request: &[u8],
        data: &[u8],
        reply: &mut [u8],
        wait: impl Wait,
    ) -> Result<usize, Error> {
        self.call_with_data(Slices { request_data: data, ..Slices::new(request, reply) }, wait)
    }

    /// As [`request`](Self::request), on any executor. Many calls can be in flight. They take turns
    /// if the platform's memory runs short, and dropping one is safe.
    pub async fn request_async(&self, request: &[u8], reply: &mut [u8]) -> Result<usize, Error> {
        self.call_copied_async(Slices::new(request, reply)).await
    }

    /// As [`request_read`](Self::request_read) and [`request_async`](Self::request_async). It always copies.
    pub async fn request_read_async(
        &self,
        request: &[u8],
        reply: &mut [u8],
        data: &mut [u8],
    ) -> Result<usize, Error> {
        self.call_copied_async(Slices { reply_data: data, ..Slices::new(request, reply) }).await
    }

    /// As [`request_write`](Self::request_write) and [`request_async`](Self::request_async). It always copies.
    pub async fn request_write_async(
        &self,
        request: &[u8],
        data: &[u8],
        reply: &mut [u8],
    ) -> Result<usize, Error> {
        self.call_copied_async(Slices { request_data: data, ..Slices::new(request, reply) }).await
    }

    fn call_with_data(
        &mut self,
        mut slices: Slices<'_>,
        mut wait: impl Wait,
    ) -> Result<usize, Error> {
        log_errors!(P::DEVICE_TYPE, {
            slices.validate::<P>()?;
            match slices.call_direct::<P>(&mut self.exchange, &self.staging, &mut wait)? {
                Some(len) => Ok(len),
                None => self.call_copied(&mut slices, wait),
            }
        })
    }

    fn call_copied(
        &mut self,
        slices: &mut Slices<'_>,
        mut wait: impl Wait,
    ) -> Result<usize, Error> {
        let mut pipeline = self.exchange.pipeline();
        pipeline.start(|_| slices.stage::<P>(&self.staging), &mut wait)?;
        let done = pipeline.finish(wait)?.ok_or(Error::NoReply)?;
        slices.unstage(Completion::from_used(done), &self.staging)
    }

    async fn call_copied_async(&self, mut slices: Slices<'_>) -> Result<usize, Error> {
        log_errors!(P::DEVICE_TYPE, async {
            slices.validate::<P>()?;
            let mut pipeline = self.exchange.pipeline_async();
            pipeline.start(|_| slices.stage::<P>(&self.staging)).await?;
            let done = pipeline.finish().await?.ok_or(Error::NoReply)?;
            slices.unstage(Completion::from_used(done), &self.staging)
        })
    }

    /// Sends a request with no copy, and waits for its reply.
    pub fn call(&mut self, message: M, wait: impl Wait) -> Result<Completion<M>, CallError<M>> {
        finish_call(self.exchange.call(Validated::new(message).map_err(into_call_error)?, wait))
    }

    /// As [`call`](Self::call) and [`Exchange::call_async`].
    pub async fn call_async(&self, message: M) -> Result<Completion<M>, CallError<M>> {
        let message = Validated::new(message).map_err(into_call_error)?;
        finish_call(self.exchange.call_async(message).await)
    }

    /// Starts a request. [`kick`](Self::kick) after the last one.
    pub fn submit(&mut self, message: M) -> Result<(), SubmitError<M>> {
        self.exchange.submit(Validated::new(message)?).map_err(unwrap_rejected)
    }

    /// Starts requests as one batch, as [`Queue::submit_all`](crate::Queue::submit_all) does.
    pub fn submit_all(
        &mut self,
        messages: &mut impl Iterator<Item = M>,
    ) -> Result<usize, SubmitError<M>> {
        let mut rejected = None;
        let mut valid = messages.map_while(|message| {
            Validated::new(message).map_err(|error| rejected = Some(error)).ok()
        });
        let count = self.exchange.submit_all(&mut valid).map_err(unwrap_rejected)?;
        rejected.map_or(Ok(count), Err)
    }

    /// As [`Queue::kick`](crate::Queue::kick).
    pub fn kick(&mut self) {
        self.exchange.kick();
    }

    /// As [`Queue::prepare_kick`](crate::Queue::prepare_kick).
    pub fn prepare_kick(&mut self) -> Option<Kick> {
        self.exchange.prepare_kick()
    }

    /// Takes the next completion of a [submitted](Self::submit) request, if there is one.
    pub fn pop(&mut self) -> Result<Option<Completion<M>>, Error> {
        Ok(self.exchange.pop()?.map(Completion::from_used))
    }

    /// Passes up to `limit` completions to `each`, as [`Queue::reap`](crate::Queue::reap) does.
    pub fn reap(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Completion<M>),
    ) -> Result<usize, Error> {
        self.exchange.reap(limit, |done| each(Completion::from_used(done)))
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
    pub fn close(self, mut each: impl FnMut(M)) -> Result<(), Error> {
        self.exchange.close(|message| each(message.0))
    }

    /// The number of descriptors. With indirect tables, that many requests can be in flight.
    pub fn queue_size(&self) -> QueueSize {
        self.exchange.size()
    }

    /// The device, for its [interrupts](Device::interrupts), features and platform.
    pub fn device(&self) -> &Device {
        self.exchange.device()
    }
}

type CallResult<R> = Result<ring::Completion<R>, CallError<R>>;

fn unwrap_rejected<P, M>(rejected: SubmitError<Validated<P, M>>) -> SubmitError<M> {
    rejected.map(|message| message.0)
}

fn into_call_error<M>(SubmitError { request, error }: SubmitError<M>) -> CallError<M> {
    CallError { request: Some(request), error }
}

fn finish_call<P: Protocol, M: Message>(
    result: CallResult<Validated<P, M>>,
) -> Result<Completion<M>, CallError<M>> {
    result.map(Completion::from_used).map_err(|CallError { request, error }| CallError {
        request: request.map(|message| message.0),
        error,
    })
}

impl<P: Protocol, M: Message> Source for MessageQueue<P, M> {
    fn device(&self) -> &Device {
        self.device()
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        self.exchange.queues()
    }

    fn arm(&mut self) -> bool {
        self.arm()
    }
}

impl<P, M> fmt::Debug for MessageQueue<P, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MessageQueue").field(&self.exchange).finish()
    }
}
