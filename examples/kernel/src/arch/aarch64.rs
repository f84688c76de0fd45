//! 64-bit Arm, of either byte order, at EL1 with the MMU off.

use core::arch::{asm, global_asm};

global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start:",
    "    mrs x0, sctlr_el1", // The byte order comes before any data access.
    "    mov x1, {big_endian}",
    "    bfi x0, x1, 25, 1",
    "    msr sctlr_el1, x0",
    "    mov x0, 3 << 20", // Floating point.
    "    msr cpacr_el1, x0",
    "    adr x0, vectors",
    "    msr vbar_el1, x0",
    "    isb",
    "    ldr x0, =stack_top",
    "    mov sp, x0",
    "    b {main}",
    ".balign 0x800",
    "vectors:",
    ".org vectors + 0x200",
    "    mrs x0, esr_el1",
    "    mrs x1, elr_el1",
    "    b {on_exception}",
    ".org vectors + 0x280",
    "    bl {on_interrupt}",
    "    eret",
    big_endian = const cfg!(target_endian = "big") as u8,
    main = sym crate::main,
    on_exception = sym super::on_exception,
    on_interrupt = sym super::arm_virt::on_interrupt,
);

pub fn sleep() {
    // SAFETY: the handler clobbers no more than a call does.
    unsafe { asm!("wfi", "msr daifclr, 2", "isb", "msr daifset, 2", clobber_abi("C")) }
}

pub(super) fn semihost(call: usize, block: &[usize]) {
    // SAFETY: QEMU reads the block, and changes only the result register.
    unsafe { asm!("hlt 0xf000", inout("x0") call => _, in("x1") block.as_ptr()) }
}
