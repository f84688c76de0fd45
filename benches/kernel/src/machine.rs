//! QEMU's riscv64 `virt` machine, in machine mode, with one virtio-mmio device.

use core::arch::{asm, global_asm};
use core::fmt;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// QEMU gives its first device the last slot.
pub const DEVICE_BASE: usize = 0x1000_8000;
pub const DEVICE_LEN: usize = 0x200;
const DEVICE_IRQ: usize = 8;

const PLIC: usize = 0x0c00_0000;
const UART: *mut u8 = 0x1000_0000 as *mut u8;
const TEST_FINISHER: usize = 0x10_0000;
const NANOSECONDS_PER_TICK: u64 = 100;

static INTERRUPT_COUNT: AtomicU64 = AtomicU64::new(0);

// The trap handler saves the caller-saved integer registers; `handle_trap` uses no floating point.
global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start:",
    "    la sp, stack_top",
    "    li t0, 1 << 13",
    "    csrs mstatus, t0",
    "    la t0, trap",
    "    csrw mtvec, t0",
    "    tail {main}",
    ".macro for_each_register instruction",
    "    .set offset, 0",
    "    .irp register, ra, t0, t1, t2, t3, t4, t5, t6, a0, a1, a2, a3, a4, a5, a6, a7",
    "    \\instruction \\register, offset(sp)",
    "    .set offset, offset + 8",
    "    .endr",
    ".endm",
    ".balign 4",
    "trap:",
    "    addi sp, sp, -128",
    "    for_each_register sd",
    "    csrr a0, mcause",
    "    csrr a1, mepc",
    "    call {handle_trap}",
    "    for_each_register ld",
    "    addi sp, sp, 128",
    "    mret",
    main = sym crate::main,
    handle_trap = sym handle_trap,
);

fn read_register(address: usize) -> u32 {
    // SAFETY: this module passes only the addresses of the machine's registers.
    unsafe { (address as *const u32).read_volatile() }
}

fn write_register(address: usize, value: u32) {
    // SAFETY: as in `read_register`.
    unsafe { (address as *mut u32).write_volatile(value) }
}

/// Acknowledges the device itself, so that an interrupt costs every contestant the same.
extern "C" fn handle_trap(cause: isize, pc: usize) {
    assert!(cause < 0, "exception {cause} at {pc:#x}");
    let irq = read_register(PLIC + 0x20_0004);
    let interrupt_status = read_register(DEVICE_BASE + 0x60);
    write_register(DEVICE_BASE + 0x64, interrupt_status);
    INTERRUPT_COUNT.fetch_add((interrupt_status != 0).into(), Relaxed);
    write_register(PLIC + 0x20_0004, irq);
}

/// Routes the device's interrupt to this hart, where it stays masked.
pub fn enable_device_interrupt() {
    write_register(PLIC + 4 * DEVICE_IRQ, 1);
    write_register(PLIC + 0x2000, 1 << DEVICE_IRQ);
    write_register(PLIC + 0x20_0000, 0);
    // SAFETY: `_start` has installed the trap handler.
    unsafe { asm!("csrw mie, {}", in(reg) 1_usize << 11) }
}

pub fn unmask_interrupts() {
    // SAFETY: the trap handler preserves every register that it uses.
    unsafe { asm!("csrsi mstatus, 8") }
}

pub fn mask_interrupts() {
    // SAFETY: masking interrupts has no other effect.
    unsafe { asm!("csrci mstatus, 8") }
}

/// Sleeps until an interrupt is pending, and handles it. Interrupts must be masked.
pub fn wait_for_interrupt() {
    // SAFETY: `wfi` only waits.
    unsafe { asm!("wfi") }
    unmask_interrupts();
    mask_interrupts();
}

pub fn get_interrupt_count() -> u64 {
    INTERRUPT_COUNT.load(Relaxed)
}

pub fn get_nanoseconds() -> u64 {
    let ticks: u64;
    // SAFETY: reading the clock has no side effect.
    unsafe { asm!("rdtime {}", out(reg) ticks) }
    ticks * NANOSECONDS_PER_TICK
}

pub struct Serial;

impl fmt::Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: this is the UART's transmit register.
        text.bytes().for_each(|byte| unsafe { UART.write_volatile(byte) });
        Ok(())
    }
}

pub fn read_line() -> heapless::String<80> {
    // SAFETY: these are the UART's line status and receive registers.
    let read_byte = || unsafe {
        while UART.add(5).read_volatile() & 1 == 0 {}
        char::from(UART.read_volatile())
    };
    core::iter::repeat_with(read_byte).take_while(|&character| character != '\n').collect()
}

pub fn exit_with_failure() -> ! {
    loop {
        write_register(TEST_FINISHER, 0x1_3333);
    }
}
