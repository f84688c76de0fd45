//! A blocking call whose request stays on the caller's stack, and takes an entry only if it is abandoned.

use super::entries::{CallId, CallState, Fits};
use super::state::{ExchangeState, is_barrier};
use crate::Error;
use crate::mem::MemoryAccess;
use crate::queue::ring::{Access, Id, Request, Written, sync_for_cpu};
use crate::wait::Wait;

/// Moves the request to an entry if the call returns or unwinds while the device holds it.
struct AbandonGuard<'a, T: Request, M: MemoryAccess> {
    state: &'a mut ExchangeState<M>,
    id: Id,
    request: &'a mut Option<T>,
    /// Read before submission, since a panic in `Request::access` would drop the request.
    access: Access,
}

impl<T: Request, M: MemoryAccess> Drop for AbandonGuard<'_, T, M> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn abandon<M: MemoryAccess>(
            state: &mut ExchangeState<M>,
            id: Id,
            request: impl Request,
            access: Access,
        ) {
            state.entries.header(CallId::BORROWED).state = CallState::Done;
            state.calls_in_flight -= 1;
            // SAFETY: `admit` found a free entry, waiting takes none, and `call` checked the type.
            let call = unsafe { state.track(request, access, Some(id)) };
            state.abandon(call);
        }
        if !self.state.is_done(CallId::BORROWED)
            && let Some(request) = self.request.take()
        {
            abandon(self.state, self.id, request, self.access.clone());
        }
    }
}

/// Sends the request in `slot`, on an exchange of `R`s. The request stays there unless it is abandoned.
#[inline(always)]
pub(super) fn call<T: Request, R, M: MemoryAccess>(
    state: &mut ExchangeState<M>,
    slot: &mut Option<T>,
    wait: &mut dyn Wait,
) -> Result<Written, Error> {
    const { Fits::<T, R>::CHECK };
    let request = slot.as_mut().ok_or(Error::NoReply)?;
    let access = request.access();
    let id = loop {
        match state.admit(&access.range).and_then(|()| state.queue.submit(request)) {
            Ok(id) => break id,
            Err(error) if is_barrier(&error, &access.range, request) => {
                return Ok(Written::default());
            }
            Err(error) => state.wait_to_retry(error, wait)?,
        }
    };
    let guard = AbandonGuard { state, id, request: slot, access };
    let written = guard.state.wait_for_borrowed(id, wait)?;
    drop(guard);
    slot.iter_mut().for_each(|request| sync_for_cpu(request, state.queue.domain()));
    Ok(written)
}
