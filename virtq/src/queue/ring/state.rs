//! The part of a queue's state that does not depend on the ring format, and the completion loop.

use core::hint::cold_path;

use super::cached::Cached;
use super::descriptors::{Descriptors, Id};
use super::ops::{InvalidUsedIndex, RingOps, UsedElement};
use super::request::Written;
use crate::RingError;
use crate::dma::Domain;
use crate::mem::{HeaderArea, MemoryAccess, Table};
use crate::wire::{ByteOrder, DeviceAddress};

pub(super) struct QueueState<M> {
    pub(super) descriptors: Descriptors,
    pub(super) areas: RequestAreas<M>,
    pub(super) domain: Domain,
    pub(super) in_flight: usize,
    /// The requests and the ring entries of the last batch, for prefetching.
    pub(super) last_batch: (usize, usize),
    /// The used entry that ends an in-order batch which is only partly reaped.
    pub(super) batch_end: Option<UsedElement>,
    pub(super) in_order: bool,
    /// Whether any request has had data for the device to read.
    pub(super) has_sent_data: bool,
    /// Whether `fault` holds. It is also set during a batch: if the caller's code panics, the cursors
    /// are never written back, and the queue must stay broken.
    pub(super) is_broken: bool,
    pub(super) fault: RingError,
}

impl<M> Clone for QueueState<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for QueueState<M> {}

/// A request that the device has released.
#[derive(Clone, Copy)]
pub(in crate::queue) struct Reaped {
    pub(super) id: Id,
    pub(in crate::queue) token: u16,
    pub(in crate::queue) written: Written,
}

/// The shared memory that each id has: an indirect table, and a block for headers.
pub(super) struct RequestAreas<M> {
    pub(super) tables: Table<M>,
    pub(super) tables_address: DeviceAddress,
    /// The size of each table. It is 0 if there are none.
    pub(super) table_len: usize,
    pub(super) headers: HeaderArea<M>,
    pub(super) headers_address: DeviceAddress,
    pub(super) byte_order: ByteOrder,
}

impl<M> Clone for RequestAreas<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for RequestAreas<M> {}

impl<M: MemoryAccess> QueueState<M> {
    /// Breaks the queue.
    #[inline(always)]
    pub(super) fn fail(&mut self, fault: RingError) {
        cold_path();
        (self.is_broken, self.fault) = (true, fault);
    }

    /// Passes up to `limit` completions to `each`, and returns how many. `None` means that the queue is
    /// broken. Callers pass constants for `in_order` and `has_status` to specialise the loop.
    #[inline(always)]
    pub(super) fn reap<const IS_BATCH: bool>(
        &mut self,
        ring: &mut impl RingOps<M>,
        limit: usize,
        in_order: bool,
        has_status: bool,
        mut each: impl FnMut(Reaped),
    ) -> Option<usize> {
        if self.is_broken {
            cold_path();
            return None;
        }
        let used_count = match ring.count_used(self.in_flight, limit) {
            Ok(0) => return Some(0),
            Ok(count) => count,
            Err(InvalidUsedIndex(from, to)) => {
                self.fail(RingError::InvalidUsedIndex {
                    from,
                    to,
                    in_flight: self.in_flight as u16,
                });
                return None;
            }
        };
        self.is_broken = true;
        let is_exhausted = match ring.has_id_per_descriptor() {
            true => self.descriptors.free_count() == 0,
            false => self.in_flight == self.descriptors.depth(),
        };
        let (mut ring, headers) = (Cached::<_, IS_BATCH>::new(ring), self.areas.headers);
        let mut descriptors = Cached::<_, IS_BATCH>::new(&mut self.descriptors);
        descriptors.begin_freeing(is_exhausted);
        let mut batch_end = if in_order { self.batch_end } else { None };
        let mut count = 0;
        let mut fault = None;
        while count != used_count.min(limit) {
            let used = match batch_end.take() {
                Some(used) => used,
                None if let Some(used) = ring.peek_used() => used,
                None => break,
            };
            if IS_BATCH && !in_order && count == 0 {
                ring.prefetch_used();
            }
            let named = descriptors.find_in_flight(used.id);
            // In order, one entry stands for every request up to the one that it names.
            let id = if in_order { named.and(Some(descriptors.oldest())) } else { named };
            let Some((id, extent)) = id.and_then(|id| Some((id, descriptors.free(id, in_order)?)))
            else {
                cold_path();
                // With no completion there is nothing to write back or to return.
                if !IS_BATCH && count == 0 {
                    self.fault = RingError::InvalidUsedId(used.id);
                    return None;
                }
                fault = Some(RingError::InvalidUsedId(used.id));
                break;
            };
            batch_end = (Some(id) != named).then_some(used);
            ring.consume_used(extent.entries);
            count += 1;
            let reported = if batch_end.is_none() { used.len } else { extent.writable };
            let status = if has_status { headers.read_status(id.get()) } else { 0 };
            let written = Written { reported, capacity: extent.writable, status: status.into() };
            each(Reaped { id, token: *descriptors.token(id), written });
        }
        ring.write_back(RingOps::copy_used);
        descriptors.write_back(|original, copy| original.copy_freed(copy, in_order));
        self.descriptors.end_freeing(is_exhausted);
        self.in_flight -= count;
        self.is_broken = false;
        if in_order {
            self.batch_end = batch_end;
        }
        let overrun = batch_end
            .filter(|_| count == used_count)
            .map(|used| RingError::InvalidBatchId(used.id));
        let Some(fault) = fault.or(overrun) else { return Some(count) };
        self.fail(fault);
        // Completions that came before a fault are valid, and the next call reports the fault.
        (count != 0).then_some(count)
    }
}
