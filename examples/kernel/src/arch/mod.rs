//! What differs between machines. Each file provides `_start` and the same few items:
//!
//! | item | job |
//! |---|---|
//! | `init()` | Sets the interrupt controller up |
//! | `mmio()`, `pci()` | Return where devices are |
//! | `enable_line(line)` | Lets a wired interrupt reach this core |
//! | `message(index)` | Names an MSI-X interrupt, if the machine has them |
//! | `sleep()` | Halts until an interrupt, and handles it |
//! | `print(byte)`, `read()`, `exit(success)` | Talk to whoever started QEMU |
//!
//! Interrupts arrive only inside `sleep`, which tells the compiler that it clobbers what a call
//! would. So no handler has to save registers.

cfg_select! {
    any(target_arch = "riscv32", target_arch = "riscv64") => {
        mod riscv;
        pub use riscv::*;
    }
    target_arch = "aarch64" => {
        mod aarch64;
        mod arm_virt;
        pub use {aarch64::*, arm_virt::*};
    }
    target_arch = "arm" => {
        mod arm;
        mod arm_virt;
        pub use {arm::*, arm_virt::*};
    }
    target_arch = "x86_64" => {
        mod x86_64;
        pub use x86_64::*;
    }
}

/// One of the machine's own registers, which are little-endian whatever the CPU is. Only this
/// module can name one.
struct Register(usize);

impl Register {
    #[cfg_attr(target_arch = "x86_64", expect(dead_code))]
    fn read(&self) -> u32 {
        // SAFETY: the machine has a register here.
        u32::from_le(unsafe { (self.0 as *const u32).read_volatile() })
    }

    fn write(&self, value: u32) {
        // SAFETY: the machine has a register here.
        unsafe { (self.0 as *mut u32).write_volatile(value.to_le()) }
    }
}

extern "C" fn on_exception(cause: usize, address: usize) -> ! {
    panic!("exception {cause:#x} at {address:#x}")
}
