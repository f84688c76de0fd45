//! 32-bit Arm, of either byte order, in supervisor mode with the MMU off.

use core::arch::{asm, global_asm};

global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start:",
    ".if {big_endian}",
    "    setend be",
    "    mrc p15, 0, r0, c1, c0, 0", // Exceptions are big-endian too.
    "    orr r0, r0, 1 << 25",
    "    mcr p15, 0, r0, c1, c0, 0",
    ".endif",
    "    ldr r0, =vectors",
    "    mcr p15, 0, r0, c12, c0, 0",
    "    isb",
    "    ldr sp, =stack_top",
    "    b {main}",
    ".balign 32",
    "vectors:",
    ".rept 6",
    "    b 1f",
    ".endr",
    "    sub lr, lr, 4", // An interrupt moves to the supervisor's stack.
    "    srsdb sp!, 0x13",
    "    cps 0x13",
    "    bl {on_interrupt}",
    "    rfeia sp!",
    "1:  mrs r0, cpsr",
    "    mov r1, lr",
    "    cps 0x13",
    "    b {on_exception}",
    big_endian = const cfg!(target_endian = "big") as u8,
    main = sym crate::main,
    on_exception = sym super::on_exception,
    on_interrupt = sym super::arm_virt::on_interrupt,
);

pub fn sleep() {
    // SAFETY: the handler clobbers no more than a call does.
    unsafe { asm!("wfi", "cpsie i", "isb", "cpsid i", clobber_abi("C")) }
}

pub(super) fn semihost(call: usize, block: &[usize]) {
    // SAFETY: QEMU reads the block, and changes only the result register.
    unsafe { asm!("svc 0x123456", inout("r0") call => _, in("r1") block.as_ptr()) }
}
