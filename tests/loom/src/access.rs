//! A [`MemoryAccess`] that shows loom every access and barrier, and can weaken one barrier.
//!
//! Loom's atomics cannot overlay raw memory, so they shadow it. The few words that the standard
//! lets both sides use at once, the *synchronization words*, are loom atomics. Every other byte is a loom cell:
//! any access to it that barriers have not ordered is a reported race, whatever value it reads.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::panic::Location;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use virtq::mem::{AtomicAccess, Barrier, BarrierScope, MemoryAccess, Word};

/// A barrier in the source.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub file: &'static str,
    pub line: u32,
}

/// A barrier that is replaced by a weaker fence, or by none.
#[derive(Clone, Copy)]
pub struct Mutation {
    pub site: Site,
    pub fence: Option<Ordering>,
}

/// A word that one side may read while the other writes it.
pub struct SyncWord {
    /// A byte of it.
    pub pointer: NonNull<u8>,
    /// Whether both sides write it, in turn.
    pub alternates: bool,
}

struct Shadow {
    /// The aligned eight bytes around the word, which serve an access of any width.
    bytes: AtomicU64,
    /// Loom looks for an access that conflicts with a store in the word's last access alone, so a thread that loads and
    /// then stores hides the other's load. Each access first stores here, which makes conflicts of
    /// them all. Nothing loads it, so it orders nothing.
    conflict: Option<AtomicU64>,
}

// Loom runs all of a model's threads on the thread that started it.
thread_local! {
    static IS_TRACING: Cell<bool> = const { Cell::new(false) };
    static SYNC_WORDS: RefCell<Rc<BTreeMap<usize, Shadow>>> = RefCell::default();
    static CELLS: RefCell<BTreeMap<usize, UnsafeCell<()>>> = RefCell::default();
    static MUTATION: Cell<Option<Mutation>> = const { Cell::new(None) };
    static REACHED: RefCell<BTreeSet<Site>> = RefCell::default();
}

/// Dropping a queue drains it, and loom cannot be entered while a failure unwinds.
pub fn is_tracing() -> bool {
    IS_TRACING.get() && !std::thread::panicking()
}

/// Runs `check` with `mutation` in force, and returns which barriers it reached.
pub fn with_mutation<T>(
    mutation: Option<Mutation>,
    check: impl FnOnce() -> T,
) -> (T, BTreeSet<Site>) {
    MUTATION.set(mutation);
    let outcome = check();
    IS_TRACING.set(false);
    (outcome, REACHED.take())
}

/// Shows loom the accesses that `threads` makes. Outside it, [`Loom`] accesses plain memory.
///
/// # Safety
///
/// Each of `sync_words` points into live memory, as do the aligned eight bytes around it.
pub unsafe fn with_tracing<T>(sync_words: &[SyncWord], threads: impl FnOnce() -> T) -> T {
    let shadow = |&SyncWord { pointer, alternates }: &SyncWord| {
        // SAFETY: the caller's promise.
        let bytes = AtomicU64::new(unsafe { read_aligned_word(pointer) });
        (pointer.addr().get(), Shadow { bytes, conflict: alternates.then(AtomicU64::default) })
    };
    SYNC_WORDS.set(Rc::new(sync_words.iter().map(shadow).collect()));
    CELLS.take();
    IS_TRACING.set(true);
    let outcome = threads();
    IS_TRACING.set(false);
    outcome
}

/// # Safety
///
/// The aligned eight bytes around `pointer` are live.
unsafe fn read_aligned_word(pointer: NonNull<u8>) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { pointer.sub(pointer.addr().get() % 8).cast().read() }
}

/// Calls `access` on the synchronization word that `pointer` covers, if there is one.
fn on_sync_word<W, T>(pointer: NonNull<W>, access: impl FnOnce(&AtomicU64) -> T) -> Option<T> {
    // An access may switch threads, so no borrow is held across it.
    let sync_words = SYNC_WORDS.with_borrow(Rc::clone);
    let start = pointer.addr().get();
    let mut covered = sync_words.range(start..start + size_of::<W>());
    let (_, sync_word) = covered.next()?;
    assert!(covered.next().is_none(), "the model has no access that covers two words");
    if let Some(conflict) = &sync_word.conflict {
        conflict.store(0, Relaxed);
    }
    Some(access(&sync_word.bytes))
}

fn on_cells(pointer: NonNull<u8>, len: usize, access: impl Fn(&UnsafeCell<()>)) {
    if is_tracing() {
        // Nothing in the models is narrower than two bytes.
        let pairs = pointer.addr().get() / 2..(pointer.addr().get() + len).div_ceil(2);
        CELLS
            .with_borrow_mut(|cells| pairs.for_each(|pair| access(cells.entry(pair).or_default())));
    }
}

fn read(cell: &UnsafeCell<()>) {
    cell.with(|_| ());
}

fn write(cell: &UnsafeCell<()>) {
    cell.with_mut(|_| ());
}

/// The models' [`MemoryAccess`].
pub struct Loom;

// SAFETY: real memory takes every store, and a load returns its value or, for a synchronization word, an earlier one.
unsafe impl MemoryAccess for Loom {
    #[inline]
    unsafe fn load<W: Word>(pointer: NonNull<W>) -> W {
        if is_tracing() {
            if let Some(bytes) =
                on_sync_word(pointer, |sync_word| sync_word.load(Relaxed).to_ne_bytes())
            {
                return W::read_from_prefix(&bytes[pointer.addr().get() % 8..])
                    .expect("the word is aligned")
                    .0;
            }
            on_cells(pointer.cast(), size_of::<W>(), read);
        }
        // SAFETY: the caller's promise.
        unsafe { AtomicAccess::load(pointer) }
    }

    #[inline]
    unsafe fn store<W: Word>(pointer: NonNull<W>, value: W) {
        // SAFETY: the caller's promise.
        unsafe { AtomicAccess::store(pointer, value) };
        // SAFETY: `with_tracing`'s caller guarantees the bytes around each word.
        let read_word = || unsafe { read_aligned_word(pointer.cast()) };
        let publish = |sync_word: &AtomicU64| sync_word.store(read_word(), Relaxed);
        if is_tracing() && on_sync_word(pointer, publish).is_none() {
            on_cells(pointer.cast(), size_of::<W>(), write);
        }
    }

    unsafe fn read_bytes(from: NonNull<u8>, to: &mut [u8]) {
        on_cells(from, to.len(), read);
        // SAFETY: the caller's promise.
        unsafe { AtomicAccess::read_bytes(from, to) }
    }

    unsafe fn write_bytes(to: NonNull<u8>, from: &[u8]) {
        on_cells(to, from.len(), write);
        // SAFETY: the caller's promise.
        unsafe { AtomicAccess::write_bytes(to, from) }
    }

    #[inline]
    #[track_caller]
    fn barrier(barrier: Barrier, _: BarrierScope) {
        if is_tracing() {
            let caller = Location::caller();
            let site = Site { file: caller.file(), line: caller.line() };
            REACHED.with_borrow_mut(|reached| reached.insert(site));
            let mutation = MUTATION.get().filter(|mutation| mutation.site == site);
            if let Some(ordering) =
                mutation.map_or(Some(ordering(barrier)), |mutation| mutation.fence)
            {
                fence(ordering);
            }
        }
    }
}

/// The fence that [`AtomicAccess`] issues between CPUs, as `cargo xtask codegen` confirms.
fn ordering(barrier: Barrier) -> Ordering {
    match barrier {
        Barrier::Release => Release,
        Barrier::Acquire => Acquire,
        Barrier::Full => SeqCst,
        Barrier::Doorbell | Barrier::Register => panic!("loom has no registers"),
    }
}
