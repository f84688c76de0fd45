//! A `MemoryAccess` that checks every access of the code under test to shared memory.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::ptr::NonNull;

use virtq::mem::{AtomicAccess, Barrier, BarrierScope, MemoryAccess, Word};

/// Addresses in this process.
pub type HostRange = Range<usize>;

/// Panics on a ring access that [`AuditedAccess::allow`] has not allowed, and records the rest.
pub struct AuditedAccess;

/// What the code under test did in one decision.
pub struct Accesses {
    /// How many ring words and descriptors it read.
    pub load_count: u32,
    /// Whether it read one of them more than once.
    pub has_double_fetch: bool,
}

/// Covers 4 KiB with no collision. A collision can cause a false negative, but no false positive.
const SLOTS: usize = 2048;

struct State {
    readable: Cell<[(usize, usize); 3]>,
    writable: Cell<[(usize, usize); 2]>,
    decision: Cell<u64>,
    /// The address that last used each slot, and in which decision.
    fetched: [Cell<(usize, u64)>; SLOTS],
    loads: Cell<u32>,
    double_fetch: Cell<bool>,
}

thread_local! {
    static STATE: State = const {
        State {
            readable: Cell::new([(0, 0); 3]),
            writable: Cell::new([(0, 0); 2]),
            decision: Cell::new(1),
            fetched: [const { Cell::new((0, 0)) }; SLOTS],
            loads: Cell::new(0),
            double_fetch: Cell::new(false),
        }
    };
    /// While a device model has a chain, the bytes that it has copied.
    static COPIES: RefCell<Option<Vec<HostRange>>> = const { RefCell::new(None) };
}

impl AuditedAccess {
    /// Sets the ranges that loads and stores may access, and starts a decision.
    pub fn allow(readable: &[HostRange], writable: &[HostRange]) {
        fn to_bounds<const N: usize>(ranges: &[HostRange]) -> [(usize, usize); N] {
            std::array::from_fn(|index| {
                ranges.get(index).map_or((0, 0), |range| (range.start, range.end))
            })
        }
        STATE.with(|state| {
            state.readable.set(to_bounds(readable));
            state.writable.set(to_bounds(writable));
        });
        Self::end_decision();
    }

    /// Ends one decision, and starts the next.
    pub fn end_decision() -> Accesses {
        STATE.with(|state| {
            state.decision.set(state.decision.get() + 1);
            Accesses { load_count: state.loads.take(), has_double_fetch: state.double_fetch.take() }
        })
    }

    /// Ends a decision that may read up to `max_loads` words, each once.
    #[track_caller]
    pub fn assert_read_once(max_loads: u32) {
        let Accesses { load_count, has_double_fetch } = Self::end_decision();
        assert!(!has_double_fetch, "a shared word was read twice in one decision");
        assert!(
            load_count <= max_loads,
            "{load_count} loads in one decision, over the limit of {max_loads}"
        );
    }

    /// Fills `copies` with the buffer bytes that `action` reads or writes, in order.
    pub fn record_copies<T>(copies: &mut Vec<HostRange>, action: impl FnOnce() -> T) -> T {
        copies.clear();
        COPIES.set(Some(std::mem::take(copies)));
        let value = action();
        *copies = COPIES.take().expect("calls do not nest");
        value
    }
}

fn is_within(allowed: &[(usize, usize)], address: usize, len: usize) -> bool {
    allowed.iter().any(|&(start, end)| start <= address && address + len <= end)
}

fn record_load(address: usize, len: usize) {
    STATE.with(|state| {
        assert!(
            is_within(&state.readable.get(), address, len),
            "a load of {len} bytes outside the readable areas"
        );
        let mark = (address, state.decision.get());
        if state.fetched[address / 2 % SLOTS].replace(mark) == mark {
            state.double_fetch.set(true);
        }
        state.loads.set(state.loads.get() + 1);
    });
}

/// Records a copy, if a device model is making it.
fn record_copy(address: NonNull<u8>, len: usize) -> bool {
    let start = address.addr().get();
    COPIES.with_borrow_mut(|copies| {
        copies.as_mut().map(|list| list.push(start..start + len)).is_some()
    })
}

// SAFETY: every access goes on to `AtomicAccess`, and no other thread shares the memory.
unsafe impl MemoryAccess for AuditedAccess {
    unsafe fn load<W: Word>(address: NonNull<W>) -> W {
        record_load(address.addr().get(), size_of::<W>());
        // SAFETY: the caller's promise.
        unsafe { AtomicAccess::load(address) }
    }

    unsafe fn store<W: Word>(address: NonNull<W>, value: W) {
        let allowed = STATE.with(|state| state.writable.get());
        assert!(
            is_within(&allowed, address.addr().get(), size_of::<W>()),
            "a store outside the writable areas"
        );
        // SAFETY: the caller's promise.
        unsafe { AtomicAccess::store(address, value) }
    }

    unsafe fn read_bytes(from: NonNull<u8>, to: &mut [u8]) {
        if !record_copy(from, to.len()) {
            record_load(from.addr().get() & !1, 0);
        }
        // SAFETY: the caller's promise.
        unsafe { AtomicAccess::read_bytes(from, to) }
    }

    unsafe fn write_bytes(to: NonNull<u8>, from: &[u8]) {
        assert!(record_copy(to, from.len()), "bytes were written outside a chain's handler");
        // SAFETY: the caller's promise.
        unsafe { AtomicAccess::write_bytes(to, from) }
    }

    fn barrier(_: Barrier, _: BarrierScope) {}
}
