//! QEMU's `virt,highmem=off` machine for Arm, which 32-bit and 64-bit kernels share.

use virtq::Error;
use virtq::pci::{self, Apertures, Ecam, Mapping, Message};

use super::Register;
use crate::bus::MmioSlots;

// The two halves of a version 2 GIC.
const DISTRIBUTOR: usize = 0x0800_0000;
const CPU_INTERFACE: usize = 0x0801_0000;

pub fn init() {
    Register(DISTRIBUTOR).write(1);
    Register(CPU_INTERFACE + 4).write(0xff); // Every priority.
    Register(CPU_INTERFACE).write(1);
}

pub fn mmio() -> MmioSlots {
    MmioSlots { base: 0x0a00_0000, count: 32, stride: 0x200, first_line: 48 }
}

pub fn pci() -> Result<(Ecam, Mapping), Error> {
    // SAFETY: configuration space is here.
    let bus = unsafe { Ecam::new(0x3f00_0000 as *mut u8, 16 << 20) }?;
    // SAFETY: no firmware ran, so nothing uses the bus or its apertures yet.
    unsafe {
        pci::assign_bars(&bus, Apertures { memory: 0x1000_0000..0x3eff_0000, io: 0..0x1_0000 })
    }?;
    // Every function's pin leads to one of these.
    (35..39).for_each(enable_line);
    Ok((bus, Mapping::IDENTITY.io_at(0x3eff_0000)))
}

pub fn message(_index: usize) -> Option<Message> {
    None
}

pub fn enable_line(line: usize) {
    Register(DISTRIBUTOR + 0x100 + line / 32 * 4).write(1 << (line % 32));
}

pub(super) extern "C" fn on_interrupt() {
    let line = Register(CPU_INTERFACE + 0xc).read();
    crate::interrupts::on_line();
    Register(CPU_INTERFACE + 0x10).write(line);
}

pub fn print(byte: u8) {
    Register(0x0900_0000).write(byte.into());
}

pub fn read() -> Option<u8> {
    const EMPTY: u32 = 1 << 4;
    (Register(0x0900_0018).read() & EMPTY == 0).then(|| Register(0x0900_0000).read() as u8)
}

pub fn exit(success: bool) -> ! {
    const EXIT_EXTENDED: usize = 0x20;
    const APPLICATION_EXIT: usize = 0x2_0026;
    // QEMU reads the block as little-endian, whatever the CPU is.
    let block = [APPLICATION_EXIT, usize::from(!success)].map(usize::to_le);
    loop {
        super::semihost(EXIT_EXTENDED, &block);
    }
}
