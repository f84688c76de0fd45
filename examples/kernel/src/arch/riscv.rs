//! RISC-V, 32-bit and 64-bit, in machine mode on QEMU's `virt`.

use core::arch::{asm, global_asm};

use virtq::Error;
use virtq::pci::{self, Apertures, Ecam, Mapping, Message};

use super::Register;
use crate::bus::MmioSlots;

const PLIC: usize = 0x0c00_0000;

global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start:",
    "    csrr t0, mhartid", // Every hart starts here, and only hart 0 continues.
    "    beqz t0, 2f",
    "1:  wfi",
    "    j 1b",
    "2:  la sp, stack_top",
    "    li t0, 1 << 13", // Floating point, if there is any.
    "    csrs mstatus, t0",
    "    la t0, trap",
    "    csrw mtvec, t0",
    "    tail {main}",
    ".balign 4",
    "trap:",
    "    csrr a0, mcause",
    "    csrr a1, mepc",
    "    bltz a0, 1f",
    "    tail {on_exception}",
    "1:  call {on_interrupt}",
    "    mret",
    main = sym crate::main,
    on_exception = sym super::on_exception,
    on_interrupt = sym on_interrupt,
);

pub fn init() {
    // SAFETY: this enables external interrupts, which stay masked until `sleep`.
    unsafe { asm!("csrw mie, {}", in(reg) 1_usize << 11) }
}

pub fn mmio() -> MmioSlots {
    MmioSlots { base: 0x1000_1000, count: 8, stride: 0x1000, first_line: 1 }
}

pub fn pci() -> Result<(Ecam, Mapping), Error> {
    // SAFETY: configuration space is here.
    let bus = unsafe { Ecam::new(0x3000_0000 as *mut u8, 256 << 20) }?;
    // SAFETY: no firmware ran, so nothing uses the bus or its apertures yet.
    unsafe {
        pci::assign_bars(&bus, Apertures { memory: 0x4000_0000..0x8000_0000, io: 0..0x1_0000 })
    }?;
    // Every function's pin leads to one of these.
    (32..36).for_each(enable_line);
    Ok((bus, Mapping::IDENTITY.io_at(0x0300_0000)))
}

pub fn message(_index: usize) -> Option<Message> {
    None
}

pub fn enable_line(line: usize) {
    let (priority, enable) = (Register(PLIC + 4 * line), Register(PLIC + 0x2000 + line / 32 * 4));
    priority.write(1);
    enable.write(enable.read() | 1 << (line % 32));
    // Writing the threshold makes QEMU look again at lines that are already raised.
    Register(PLIC + 0x20_0000).write(0);
}

extern "C" fn on_interrupt() {
    let claim = Register(PLIC + 0x20_0004);
    let line = claim.read();
    crate::interrupts::on_line();
    claim.write(line);
}

pub fn sleep() {
    // SAFETY: the handler clobbers no more than a call does.
    unsafe { asm!("wfi", "csrsi mstatus, 8", "csrci mstatus, 8", clobber_abi("C")) }
}

pub fn print(byte: u8) {
    // SAFETY: the serial port is here.
    unsafe { (0x1000_0000 as *mut u8).write_volatile(byte) }
}

pub fn read() -> Option<u8> {
    // SAFETY: the serial port is here.
    let register = |offset| unsafe { (0x1000_0000 as *const u8).add(offset).read_volatile() };
    (register(5) & 1 != 0).then(|| register(0))
}

pub fn exit(success: bool) -> ! {
    loop {
        Register(0x10_0000).write(if success { 0x5555 } else { 0x1_3333 });
    }
}
