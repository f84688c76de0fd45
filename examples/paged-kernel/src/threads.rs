//! Cooperative threads, each bound to one hart, and a semaphore.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::arch::{asm, naked_asm};
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use sbi_rt::HartMask;
use spin::mutex::SpinMutex;

use crate::board::{HART_COUNT, get_hart_id};
use crate::interrupts;
use crate::paging::{self, PAGE_SIZE, STACKS};

const MAX_THREADS: usize = 16;
const STACK_LEN: usize = 2 * PAGE_SIZE;
/// What `switch_context` pushes. The return address is at offset 0.
const CONTEXT_LEN: usize = 112;

struct Thread {
    /// The thread's stack pointer or, while it runs, its scheduler's.
    stack_pointer: AtomicUsize,
    is_runnable: AtomicBool,
    entry: SpinMutex<Option<Box<dyn FnOnce() + Send>>>,
}

static THREADS: [Thread; MAX_THREADS] = [const {
    Thread {
        stack_pointer: AtomicUsize::new(0),
        is_runnable: AtomicBool::new(false),
        entry: SpinMutex::new(None),
    }
}; MAX_THREADS];
static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
static CURRENT_THREAD: [AtomicUsize; HART_COUNT] = [const { AtomicUsize::new(0) }; HART_COUNT];

/// An unmapped guard page lies below each stack.
fn get_stack_base(thread: usize) -> usize {
    STACKS + thread * (PAGE_SIZE + STACK_LEN) + PAGE_SIZE
}

fn get_current_thread() -> usize {
    CURRENT_THREAD[get_hart_id()].load(SeqCst)
}

/// Starts a thread on the next hart in turn.
pub fn spawn(entry: impl FnOnce() + Send + 'static) {
    let thread = THREAD_COUNT.fetch_add(1, SeqCst);
    let (base, frames) = (get_stack_base(thread), [(); 2].map(|()| paging::allocate_frame()));
    // In descending order, so that the stack is not physically contiguous.
    // SAFETY: only this call has the index `thread`, so its stack's pages are unmapped.
    unsafe {
        paging::map_page(base, frames[0].max(frames[1]));
        paging::map_page(base + PAGE_SIZE, frames[0].min(frames[1]));
    }
    // Any hart may access the stack: a driver's wait queue links the futures on it.
    paging::flush_all_tlbs();
    assert_eq!(paging::translate(base - PAGE_SIZE), None);

    let context = base + STACK_LEN - CONTEXT_LEN;
    // SAFETY: the stack is mapped, and not yet in use.
    unsafe { (context as *mut extern "C" fn() -> !).write(start_thread) };
    *THREADS[thread].entry.lock() = Some(Box::new(entry));
    THREADS[thread].stack_pointer.store(context, SeqCst);
    wake_thread(thread);
}

/// Calls `action` on each of `count` new threads with its index, and waits until they have dropped it.
pub fn run_parallel(count: usize, action: impl Fn(usize) + Send + Sync + 'static) {
    static FINISHED: Semaphore = Semaphore::new();
    let action = Arc::new(action);
    for index in 0..count {
        let action = Arc::clone(&action);
        spawn(move || {
            action(index);
            drop(action);
            FINISHED.up();
        });
    }
    (0..count).for_each(|_| FINISHED.down());
}

/// The most bytes that each thread has used of its stack, which started zeroed.
pub fn measure_stacks() -> impl Iterator<Item = usize> {
    (0..THREAD_COUNT.load(SeqCst)).map(|thread| {
        let is_unused = |&address: &usize| {
            let byte: usize;
            // SAFETY: the load has no effect but to trap if the stack is not mapped yet. A load in Rust, even a
            // volatile one, would be a data race with the stack's thread.
            unsafe { asm!("lbu {}, 0({})", out(reg) byte, in(reg) address, options(nostack)) };
            byte == 0
        };
        STACK_LEN - (get_stack_base(thread)..).take(STACK_LEN).take_while(is_unused).count()
    })
}

extern "C" fn start_thread() -> ! {
    interrupts::unmask();
    let entry = THREADS[get_current_thread()].entry.lock().take();
    entry.into_iter().for_each(|entry| entry());
    loop {
        block_thread();
    }
}

/// Returns to the scheduler until `wake_thread`, which may have been called already.
fn block_thread() {
    // SAFETY: the running thread's slot holds its scheduler's context.
    interrupts::with_masked(|| unsafe {
        switch_context(&THREADS[get_current_thread()].stack_pointer)
    });
}

fn wake_thread(thread: usize) {
    THREADS[thread].is_runnable.store(true, SeqCst);
    // It fails for a hart that has not started, which then finds the thread as it does.
    let _ = sbi_rt::send_ipi(HartMask::from_mask_base(1, thread % HART_COUNT));
}

pub fn run_scheduler() -> ! {
    let hart = get_hart_id();
    loop {
        let mut is_idle = true;
        for thread in (hart..MAX_THREADS).step_by(HART_COUNT) {
            if THREADS[thread].is_runnable.swap(false, SeqCst) {
                CURRENT_THREAD[hart].store(thread, SeqCst);
                // SAFETY: only this hart runs the thread, whose slot holds its context.
                unsafe { switch_context(&THREADS[thread].stack_pointer) };
                is_idle = false;
            }
        }
        if is_idle {
            interrupts::wait_for_interrupt();
        }
    }
}

/// Exchanges the running context with the one that `stack_pointer` points to.
///
/// # Safety
///
/// Interrupts are masked. `stack_pointer` holds a context of this hart that `spawn` or this function saved, and
/// that has not been resumed since.
#[unsafe(naked)]
unsafe extern "C" fn switch_context(stack_pointer: &AtomicUsize) {
    naked_asm!(
        "addi sp, sp, -{len}",
        "sd ra, 0(sp)",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11",
        "sd s\\n, 8 + 8 * \\n(sp)",
        ".endr",
        "ld t0, 0(a0)",
        "sd sp, 0(a0)",
        "mv sp, t0",
        "ld ra, 0(sp)",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11",
        "ld s\\n, 8 + 8 * \\n(sp)",
        ".endr",
        "addi sp, sp, {len}",
        "ret",
        len = const CONTEXT_LEN,
    )
}

/// A counting semaphore. `up` takes no lock, so a handler may call it.
pub struct Semaphore {
    count: AtomicUsize,
    /// One bit for each thread that may be blocked on it.
    waiters: AtomicUsize,
}

impl Semaphore {
    pub const fn new() -> Self {
        Self { count: AtomicUsize::new(0), waiters: AtomicUsize::new(0) }
    }

    pub fn down(&self) {
        while self.count.try_update(SeqCst, SeqCst, |count| count.checked_sub(1)).is_err() {
            self.waiters.fetch_or(1 << get_current_thread(), SeqCst);
            if self.count.load(SeqCst) == 0 {
                block_thread();
            }
        }
    }

    pub fn up(&self) {
        self.count.fetch_add(1, SeqCst);
        let waiters = self.waiters.swap(0, SeqCst);
        (0..MAX_THREADS).filter(|thread| waiters >> thread & 1 != 0).for_each(wake_thread);
    }
}
