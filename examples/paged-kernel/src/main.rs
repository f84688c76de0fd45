//! A supervisor-mode kernel for QEMU's RISC-V `virt`, with paging, a heap, three harts and threads on 8 KiB
//! stacks. Its threads and interrupt handlers use a disk, a network device, a keyboard and a display.
//!
//! `cargo xtask qemu --paged` builds and boots it. `src/checks` has every call to a driver.

#![no_std]
#![no_main]

extern crate alloc;

#[macro_use]
mod board;

mod checks;
mod heap;
mod interrupts;
mod paging;
mod threads;

use core::arch::global_asm;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use board::HART_COUNT;

// Every hart starts here, with its id in `a0`. It keeps that in `tp`.
global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start:",
    "    mv tp, a0",
    "    la sp, hart_stacks_end",
    "    slli t0, a0, 14",
    "    sub sp, sp, t0",
    "    tail {start_hart}",
    start_hart = sym start_hart,
);

extern "C" fn start_hart(hart: usize) -> ! {
    unsafe extern "C" {
        fn _start();
    }
    static HAS_BOOTED: AtomicBool = AtomicBool::new(false);

    paging::enable();
    interrupts::init_hart();
    if !HAS_BOOTED.swap(true, Relaxed) {
        heap::init();
        threads::spawn(|| {
            let result = checks::run_all();
            println!("result: {result:?}");
            board::exit(result.is_ok())
        });
        for other in (0..HART_COUNT).filter(|&other| other != hart) {
            assert!(sbi_rt::hart_start(other, _start as *const () as usize, 0).is_ok());
        }
    }
    threads::run_scheduler()
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    println!("{info}");
    board::exit(false)
}
