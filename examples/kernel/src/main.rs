//! A kernel with no heap that finds its virtio devices, checks each one, and turns QEMU off.
//!
//! `cargo xtask qemu` builds and boots it, and `docs/embedding.md` explains the calls that it makes.

#![no_std]
#![no_main]

#[macro_use]
mod console;

mod arch;
mod bus;
mod checks;
mod interrupts;
mod memory;

/// Each architecture's `_start` comes here, with a stack and with interrupts masked.
extern "C" fn main() -> ! {
    arch::init();
    let outcome = bus::for_each_slot(checks::run);
    if let Err(error) = outcome {
        println!("error: {error}");
    }
    arch::exit(outcome.is_ok())
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    println!("{info}");
    arch::exit(false)
}
