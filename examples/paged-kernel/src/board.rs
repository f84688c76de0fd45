//! The harts, the serial port and the power switch.

use core::arch::asm;
use core::fmt;

pub const HART_COUNT: usize = 3;

const UART: *mut u8 = 0x1000_0000 as _;

pub fn get_hart_id() -> usize {
    let hart;
    // SAFETY: this only reads a register.
    unsafe { asm!("mv {}, tp", out(reg) hart) };
    hart
}

pub struct Console;

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: the serial port is mapped here.
        text.bytes().for_each(|byte| unsafe { UART.write_volatile(byte) });
        Ok(())
    }
}

macro_rules! println {
    ($($argument:tt)*) => {{
        use core::fmt::Write;
        let _ = writeln!($crate::board::Console, $($argument)*);
    }};
}

/// Waits for a byte, which the host sends once it has acted on a line that the kernel printed.
pub fn wait_for_host() {
    // SAFETY: these are the serial port's line status and data registers.
    unsafe {
        while UART.add(5).read_volatile() & 1 == 0 {}
        UART.read_volatile();
    }
}

pub fn exit(is_success: bool) -> ! {
    loop {
        // SAFETY: QEMU's test device is mapped here.
        unsafe {
            (0x10_0000 as *mut u32).write_volatile(if is_success { 0x5555 } else { 0x1_3333 })
        };
    }
}
