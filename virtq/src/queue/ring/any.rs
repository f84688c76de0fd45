//! A ring of whichever format was negotiated.

use super::descriptors::Id;
use super::ops::{InvalidUsedIndex, RingOps, Segment, UsedElement};
#[cfg(feature = "packed")]
use super::packed::Packed;
use super::split::Split;
use crate::mem::{MemoryAccess, Table};

pub(super) enum AnyRing<M> {
    Split(Split<M>),
    #[cfg(feature = "packed")]
    Packed(Packed<M>),
}

impl<M> Clone for AnyRing<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for AnyRing<M> {}

/// Selects the format once, and compiles `$body` for each.
macro_rules! match_format {
    ($any:expr, $ring:ident => $body:expr) => {
        match $any {
            $crate::queue::ring::any::AnyRing::Split($ring) => $body,
            #[cfg(feature = "packed")]
            $crate::queue::ring::any::AnyRing::Packed($ring) => $body,
        }
    };
}

/// As `match_format`, but a build that is optimised for size compiles `$body` once, and selects the
/// format in each operation.
macro_rules! specialize {
    ($any:expr, $ring:ident => $body:expr) => {
        cfg_select! {
            optimize_for_size => {{
                let $ring = $any;
                $body
            }}
            _ => $crate::queue::ring::any::match_format!($any, $ring => $body),
        }
    };
}

#[cfg(not(optimize_for_size))]
pub(super) use match_format;
pub(super) use specialize;

/// Implements methods by calling those of the ring inside.
macro_rules! forward {
    ($($method:ident($(&$this:ident)? $(mut $exclusive:ident)? $(, $argument:ident: $kind:ty)*) $(-> $output:ty)?;)+) => {$(
        #[inline(always)]
        fn $method($(&$this)? $(&mut $exclusive)? $(, $argument: $kind)*) $(-> $output)? {
            match_format!($($this)? $($exclusive)?, ring => ring.$method($($argument),*))
        }
    )+};
}

impl<M: MemoryAccess> RingOps<M> for AnyRing<M> {
    forward! {
        has_id_per_descriptor(&self) -> bool;
        begin_batch(mut self);
        publish(mut self, entries: usize);
        prefetch(&self, requests: usize, entries: usize, id: Id);
        write_indirect(&self, tables: &Table<M>, first: usize, index: usize, segment: Segment);
        write_descriptor(mut self, segment: Segment, index: usize, id: Id, next: Id);
        commit_chain(mut self, head: Id);
        retract(mut self, descriptors: usize);
        needs_kick(mut self) -> bool;
        next_available(&self) -> u16;
        count_used(mut self, in_flight: usize, limit: usize) -> Result<usize, InvalidUsedIndex>;
        peek_used(&self) -> Option<UsedElement>;
        consume_used(mut self, entries: usize);
        arm(mut self) -> bool;
        disarm(mut self);
    }

    #[inline(always)]
    fn copy_available(&mut self, copy: &Self) {
        *self = *copy;
    }

    #[inline(always)]
    fn copy_used(&mut self, copy: &Self) {
        *self = *copy;
    }
}
