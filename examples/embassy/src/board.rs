//! QEMU's RISC-V `virt` in machine mode: boot code, a heap, a logger, a timer and the executor's idle loop.
//!
//! Interrupts are never taken. A pending one ends `wfi`, and the idle loop then calls its handler.

use core::arch::{asm, global_asm};
use core::fmt::{self, Write};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::task::Waker;

use buddy_system_allocator::LockedHeap;
use embassy_executor::raw::Executor;
use embassy_time_queue_utils::Queue;
use spin::mutex::SpinMutex;

const TEST_FINISHER: usize = 0x10_0000;
const MTIMECMP: usize = 0x200_4000;
const MTIME: usize = 0x200_bff8;
const PLIC: usize = 0xc00_0000;
const PLIC_CLAIM: usize = PLIC + 0x20_0004;
const UART: usize = 0x1000_0000;

global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start:",
    "    csrr t0, mhartid", // Every hart starts here, and only hart 0 continues.
    "    beqz t0, 2f",
    "1:  wfi",
    "    j 1b",
    "2:  la sp, stack_top",
    "    li t0, 1 << 13", // The floating-point unit.
    "    csrs mstatus, t0",
    "    li t0, 1 << 11 | 1 << 7", // External and timer interrupts.
    "    csrw mie, t0",
    "    mv a0, a1", // The device tree.
    "    tail {main}",
    main = sym crate::main,
);

fn read_register<T>(address: usize) -> T {
    // SAFETY: this file passes only the addresses of registers, with their types.
    unsafe { (address as *const T).read_volatile() }
}

fn write_register<T>(address: usize, value: T) {
    // SAFETY: as in `read_register`.
    unsafe { (address as *mut T).write_volatile(value) }
}

#[global_allocator]
static HEAP: LockedHeap<32> = LockedHeap::empty();

/// Sets up the heap and the logger.
pub fn init() {
    // SAFETY: this RAM is above the kernel's image, and below the device tree.
    unsafe { HEAP.lock().init(0x8100_0000, 4 << 20) };
    log::set_logger(&Console).expect("`init` is called once");
    log::set_max_level(log::LevelFilter::Info);
}

/// Turns QEMU off.
pub fn exit(is_success: bool) -> ! {
    loop {
        write_register::<u32>(TEST_FINISHER, if is_success { 0x5555 } else { 0x1_3333 });
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    log::error!("{info}");
    exit(false)
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| write_register(UART, byte));
        Ok(())
    }
}

impl log::Log for Console {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let _ = writeln!(Console, "{}", record.args());
    }

    fn flush(&self) {}
}

struct SingleCore;

critical_section::set_impl!(SingleCore);

// SAFETY: `_start` lets only one hart run, and it takes no interrupt.
unsafe impl critical_section::Impl for SingleCore {
    unsafe fn acquire() {}
    unsafe fn release((): ()) {}
}

struct Timer(SpinMutex<Queue>);

embassy_time_driver::time_driver_impl!(static TIMER: Timer = Timer(SpinMutex::new(Queue::new())));

impl embassy_time_driver::Driver for Timer {
    fn now(&self) -> u64 {
        read_register(MTIME)
    }

    fn schedule_wake(&self, deadline: u64, waker: &Waker) {
        self.0.lock().schedule_wake(deadline, waker);
    }
}

static IS_TASK_READY: AtomicBool = AtomicBool::new(false);

#[unsafe(export_name = "__pender")]
fn notify_executor(_context: *mut ()) {
    IS_TASK_READY.store(true, Relaxed);
}

/// Runs `executor`, and calls `handle_interrupt` whenever the line `irq`, which is below 32, is raised.
pub fn run_executor(executor: &'static Executor, irq: u32, handle_interrupt: impl Fn()) -> ! {
    write_register(PLIC + 4 * irq as usize, 1_u32);
    write_register(PLIC + 0x2000, 1_u32 << irq);
    write_register(PLIC + 0x20_0000, 0_u32);
    loop {
        // SAFETY: only this loop polls the executor.
        unsafe { executor.poll() };
        write_register(MTIMECMP, TIMER.0.lock().next_expiration(read_register(MTIME)));
        if !IS_TASK_READY.swap(false, Relaxed) {
            // SAFETY: it only waits.
            unsafe { asm!("wfi") };
        }
        if read_register::<u32>(PLIC_CLAIM) == irq {
            handle_interrupt();
            write_register(PLIC_CLAIM, irq);
        }
    }
}
