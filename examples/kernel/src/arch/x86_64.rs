//! x86-64, on QEMU's `microvm` (MMIO) or `q35` (PCI).

use core::arch::{asm, global_asm};

use virtq::Error;
use virtq::pci::{self, ConfigPorts, Mapping, Message};

use super::Register;
use crate::bus::MmioSlots;

const LOCAL_APIC: usize = 0xfee0_0000;
/// `microvm` wires its slots to a second I/O APIC.
const IO_APIC: usize = 0xfec1_0000;

const LINE_VECTOR: usize = 32;
const FIRST_MESSAGE_VECTOR: usize = 33;
const VECTORS: usize = FIRST_MESSAGE_VECTOR + crate::interrupts::MESSAGES;

global_asm!(
    include_str!("x86_64.s"),
    main = sym crate::main,
    on_vector = sym on_vector,
    vectors = const VECTORS,
);

pub fn init() {
    unsafe extern "C" {
        static stubs: u8;
    }
    static GATES: spin::Once<[[u64; 2]; VECTORS]> = spin::Once::new();
    let gate = |vector| {
        let stub = (&raw const stubs).addr() as u64 + 16 * vector as u64;
        [stub >> 16 << 48 | 0x8e00_0008_0000 | stub & 0xffff, 0]
    };
    let gates = GATES.call_once(|| core::array::from_fn(gate));
    let table = (gates.as_ptr().addr() as u128) << 16 | (size_of_val(gates) as u128 - 1);
    // SAFETY: the gates are static, and each leads to a stub.
    unsafe { asm!("lidt [{}]", in(reg) &table) }

    // Mask the two old interrupt controllers, and turn the local APIC on.
    write_port(0x21, 0xff);
    write_port(0xa1, 0xff);
    Register(LOCAL_APIC + 0xf0).write(0x1ff);
}

pub fn mmio() -> MmioSlots {
    // Only `microvm` has slots, and it has no PCI.
    let has_pci = pci().is_ok_and(|(bus, _)| pci::scan(&bus).next().is_some());
    MmioSlots {
        base: 0xfeb0_0000,
        count: if has_pci { 0 } else { 24 },
        stride: 0x200,
        first_line: 0,
    }
}

/// Firmware has given the BARs their addresses.
pub fn pci() -> Result<(ConfigPorts, Mapping), Error> {
    // SAFETY: this kernel has one core, and no handler uses the ports.
    Ok((unsafe { ConfigPorts::new() }, Mapping::IDENTITY))
}

pub fn message(index: usize) -> Option<Message> {
    Some(Message::x86(0, (FIRST_MESSAGE_VECTOR + index) as u8))
}

pub fn enable_line(line: usize) {
    const LEVEL_TRIGGERED: u32 = 1 << 15;
    Register(IO_APIC).write(0x10 + 2 * line as u32);
    Register(IO_APIC + 0x10).write(LEVEL_TRIGGERED | LINE_VECTOR as u32);
}

extern "C" fn on_vector(vector: usize, top_of_stack: usize) {
    match vector {
        LINE_VECTOR => crate::interrupts::on_line(),
        FIRST_MESSAGE_VECTOR.. => crate::interrupts::on_message(vector - FIRST_MESSAGE_VECTOR),
        _ => super::on_exception(vector, top_of_stack),
    }
    Register(LOCAL_APIC + 0xb0).write(0);
}

pub fn sleep() {
    // SAFETY: the handler clobbers no more than a call does.
    unsafe { asm!("sti", "hlt", "cli", clobber_abi("C")) }
}

pub fn print(byte: u8) {
    write_port(0x3f8, byte);
}

pub fn read() -> Option<u8> {
    let register = |offset: u16| {
        let value: u8;
        // SAFETY: the serial port is here, and reading it touches no memory.
        unsafe {
            asm!("in al, dx", in("dx") 0x3f8 + offset, out("al") value, options(nomem, nostack))
        };
        value
    };
    (register(5) & 1 != 0).then(|| register(0))
}

/// `isa-debug-exit` makes QEMU's status twice the value plus one: 33 for success.
pub fn exit(success: bool) -> ! {
    loop {
        write_port(0xf4, if success { 16 } else { 0 });
    }
}

fn write_port(port: u16, value: u8) {
    // SAFETY: none of the ports that this file names can reach memory.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value) }
}
