//! Traps, the interrupt controller, and a lock that handlers can take.
//!
//! Any hart takes any device's interrupt, on the stack of the thread that it interrupts.

use alloc::boxed::Box;
use core::arch::{asm, global_asm};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use spin::mutex::SpinMutex;

use crate::board::{HART_COUNT, get_hart_id};

/// The virtio-mmio slots have lines 1 to 8.
const LINE_COUNT: usize = 9;

type Handler = Box<dyn FnMut() + Send>;

static HANDLERS: [IrqLock<Option<Handler>>; LINE_COUNT] =
    [const { IrqLock::new(None) }; LINE_COUNT];
static IS_IN_HANDLER: [AtomicBool; HART_COUNT] = [const { AtomicBool::new(false) }; HART_COUNT];

/// A spin lock that masks interrupts while it is held.
pub struct IrqLock<T>(SpinMutex<T>);

impl<T> IrqLock<T> {
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        with_masked(|| action(&mut self.0.lock()))
    }
}

pub fn with_masked<R>(action: impl FnOnce() -> R) -> R {
    let status: usize;
    // SAFETY: this only delays interrupts.
    unsafe { asm!("csrrci {}, sstatus, 2", out(reg) status) };
    let result = action();
    if status & 2 != 0 {
        unmask();
    }
    result
}

pub fn unmask() {
    // SAFETY: `init_hart` has installed the trap vector, which preserves every register.
    unsafe { asm!("csrsi sstatus, 2") };
}

/// Sleeps until an interrupt is pending, and takes it. Interrupts are masked before and after.
pub fn wait_for_interrupt() {
    // SAFETY: as in `unmask`.
    unsafe { asm!("wfi", "csrsi sstatus, 2", "csrci sstatus, 2") };
}

pub fn is_in_handler() -> bool {
    IS_IN_HANDLER[get_hart_id()].load(Relaxed)
}

/// Replaces the handler of `line`, and drops the previous one.
pub fn set_handler(line: usize, handler: Option<Handler>) {
    HANDLERS[line].with(|slot| core::mem::replace(slot, handler));
}

fn get_plic_register(offset: usize) -> *mut u32 {
    (0x0c00_0000 + offset) as _
}

/// The interrupt controller's number for this hart's supervisor mode.
fn get_plic_context() -> usize {
    2 * get_hart_id() + 1
}

pub fn init_hart() {
    // SAFETY: the controller is mapped here, and interrupts stay masked.
    unsafe {
        (1..LINE_COUNT).for_each(|line| get_plic_register(4 * line).write_volatile(1));
        get_plic_register(0x2000 + 0x80 * get_plic_context()).write_volatile((1 << LINE_COUNT) - 2);
        get_plic_register(0x20_0000 + 0x1000 * get_plic_context()).write_volatile(0);
        asm!("la {0}, trap_vector", "csrw stvec, {0}", out(reg) _);
        // External and software interrupts.
        asm!("csrw sie, {}", in(reg) 1_usize << 9 | 1 << 1);
        // No floating-point register is ever saved, so any use of one must trap.
        asm!("csrc sstatus, {}", in(reg) 3_usize << 13);
    }
}

global_asm!(
    ".balign 4",
    ".global trap_vector",
    "trap_vector:",
    "    csrw sscratch, t0",
    "    csrr t0, scause",
    "    bltz t0, 1f",
    // An exception may be a stack overflow, so it is reported on the hart's own stack.
    "    la sp, hart_stacks_end",
    "    slli t0, tp, 14",
    "    sub sp, sp, t0",
    "    csrr a0, scause",
    "    csrr a1, sepc",
    "    csrr a2, stval",
    "    tail {on_exception}",
    "1:  csrr t0, sscratch",
    "    addi sp, sp, -256",
    ".irp n, 1, 5, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17, 28, 29, 30, 31",
    "    sd x\\n, 8 * \\n(sp)",
    ".endr",
    "    call {on_interrupt}",
    // `sret` may keep a load reservation, and an interrupted compare-and-swap would then overwrite the
    // handler's store. Any `sc` clears it, and offset 0 of the frame is unused.
    "    sc.d zero, zero, (sp)",
    ".irp n, 1, 5, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17, 28, 29, 30, 31",
    "    ld x\\n, 8 * \\n(sp)",
    ".endr",
    "    addi sp, sp, 256",
    "    sret",
    on_exception = sym on_exception,
    on_interrupt = sym on_interrupt,
);

extern "C" fn on_exception(cause: usize, pc: usize, address: usize) -> ! {
    panic!("exception {cause} at {pc:#x}, accessing {address:#x}")
}

extern "C" fn on_interrupt() {
    let claim = get_plic_register(0x20_0004 + 0x1000 * get_plic_context());
    // SAFETY: a software interrupt only wakes the scheduler, and the controller is mapped here.
    let line = unsafe {
        asm!("csrci sip, 2");
        claim.read_volatile()
    };
    if line != 0 {
        IS_IN_HANDLER[get_hart_id()].store(true, Relaxed);
        HANDLERS[line as usize].with(|handler| handler.iter_mut().for_each(|handler| handler()));
        IS_IN_HANDLER[get_hart_id()].store(false, Relaxed);
        // SAFETY: this completes the claim.
        unsafe { claim.write_volatile(line) };
    }
}
