//! The serial port.

use core::fmt;

pub struct Console;

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(crate::arch::print);
        Ok(())
    }
}

/// Waits for a byte, which the host sends once it has acted on a line that the kernel printed.
pub fn wait_for_host() {
    while crate::arch::read().is_none() {
        core::hint::spin_loop();
    }
}

macro_rules! println {
    ($($argument:tt)*) => {{
        use core::fmt::Write;
        let _ = writeln!($crate::console::Console, $($argument)*);
    }};
}
