//! A blocking call that gives the device the caller's own slice.

use core::hint::cold_path;
use core::iter;

use super::entries::CallId;
use super::state::ExchangeState;
use crate::Error;
use crate::dma::{AnyPlatform, DirectSlice, Direction, MappedSlice, SegmentLimits, Span};
use crate::mem::MemoryAccess;
use crate::queue::ring::{Chain, Describe, Id, Request, Written};
use crate::wait::Wait;
use crate::wire::DeviceAddress;

/// A request around a caller's slice, for [`Exchange::call_direct`](super::Exchange::call_direct).
#[derive(Debug)]
pub struct DirectRequest<'a, A, B> {
    /// The spans before the slice. Its [access](Request::access) is that of the whole request.
    pub before: &'a mut A,
    /// The slice.
    pub data: DirectSlice<'a>,
    /// The spans after the slice.
    pub after: &'a mut B,
    /// How the slice may be divided.
    pub limits: SegmentLimits,
}

struct MappedRequest<'a, A, S, B> {
    before: &'a mut A,
    /// The address and length of each segment of the slice, and their number.
    data: (S, usize),
    direction: Direction,
    after: &'a mut B,
}

impl<A: Request, S, B: Request> Describe for MappedRequest<'_, A, S, B>
where
    S: Iterator<Item = (DeviceAddress, u32)> + Clone,
{
    const MAX_HEADER_LEN: usize = A::HEADER_LEN + B::HEADER_LEN;

    #[inline(always)]
    fn count_spans(&mut self) -> usize {
        self.before.count_spans() + self.data.1 + self.after.count_spans()
    }

    #[inline(always)]
    fn write_chain<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        self.before.describe(chain);
        for (address, len) in self.data.0.clone() {
            // SAFETY: these bytes are borrowed until `call_direct` returns, which `Recall` delays until
            // the device has released them.
            chain.push(unsafe { Span::from_raw(address, len) }, self.direction);
        }
        self.after.describe(chain);
    }
}

/// Keeps a call from returning or unwinding while the device holds borrowed memory.
struct Recall<'a, M: MemoryAccess>(&'a mut ExchangeState<M>);

impl<M: MemoryAccess> Recall<'_, M> {
    /// Waits for the request to complete and, failing that, for the device to confirm a reset. There is no
    /// other safe way out, so this lasts as long as the device does neither.
    #[cold]
    #[inline(never)]
    fn wait_for_release(&mut self) {
        let device = self.0.queue.device.clone();
        let mut is_complete = || {
            // A broken queue reports no completion, which leaves the reset.
            let _ = self.0.try_collect();
            self.0.is_done(CallId::BORROWED)
        };
        while !device.poll_until(&mut is_complete) && !device.stop() {}
        if !self.0.is_done(CallId::BORROWED) {
            // The ring may yet show this request as used, which polling must not take for one of its own.
            self.0.call_count += 1;
        }
    }
}

impl<M: MemoryAccess> Drop for Recall<'_, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.0.is_done(CallId::BORROWED) {
            self.wait_for_release();
        }
    }
}

/// Waits for the request that was just submitted as `id`.
#[inline(always)]
fn finish<M: MemoryAccess>(
    state: &mut ExchangeState<M>,
    id: Id,
    wait: &mut dyn Wait,
) -> Result<Written, Error> {
    let mut recall = Recall(state);
    // After an error the guard stays armed, in case `wait_for_release` panics.
    recall.0.wait_for_borrowed(id, wait).inspect_err(|_| recall.wait_for_release())
}

/// Sends a request of any shape, after waiting for descriptors or an abandoned write if it must.
#[cfg_attr(not(optimize_for_size), inline(never))]
fn call_scattered<M: MemoryAccess>(
    state: &mut ExchangeState<M>,
    platform: &AnyPlatform,
    DirectRequest { before, data, after, limits }: DirectRequest<'_, impl Request, impl Request>,
    wait: &mut dyn Wait,
) -> Result<Option<(usize, Written)>, Error> {
    let Some(data) = MappedSlice::new(platform, &data, limits) else { return Ok(None) };
    let range = before.access().range;
    let mut request = MappedRequest {
        before,
        data: (data.segments(), data.segment_count),
        direction: data.direction,
        after,
    };
    let id = loop {
        match state.admit(&range).and_then(|()| state.queue.submit(&mut request)) {
            Ok(id) => break id,
            Err(error) => state.wait_to_retry(error, wait)?,
        }
    };
    Ok(Some((data.len, finish(state, id, wait)?)))
}

#[inline(always)]
pub(super) fn call<M: MemoryAccess>(
    state: &mut ExchangeState<M>,
    platform: &AnyPlatform,
    request: DirectRequest<'_, impl Request, impl Request>,
    mut wait: impl Wait,
) -> Result<Option<(usize, Written)>, Error> {
    if wait.has_deadline() || !state.queue.domain().is_coherent() {
        return Ok(None);
    }
    let DirectRequest { before, data, after, limits } = request;
    // Most slices are one segment, and a request of fixed shape is faster to write.
    if cfg!(not(optimize_for_size)) {
        let Some((address, len)) = data.translate(platform) else { return Ok(None) };
        let segment = (iter::once((address, len as u32)), 1);
        if data.is_one_segment(len, limits)
            && state.admit(&before.access().range).is_ok()
            && let Ok(id) = state.queue.submit(&mut MappedRequest {
                before,
                data: segment,
                direction: data.direction(),
                after,
            })
        {
            return Ok(Some((len, finish(state, id, &mut wait)?)));
        }
    }
    cold_path();
    call_scattered(state, platform, DirectRequest { before, data, after, limits }, &mut wait)
}
