//! Starting and ending a Linux process, with no library.

use core::arch::asm;

use crate::probe;

#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    exit(probe().is_none().into())
}

fn exit(status: usize) -> ! {
    // SAFETY: Linux's `exit` call, which does not return.
    unsafe {
        cfg_select! {
            target_arch = "aarch64" => { asm!("svc 0", in("x8") 93, in("x0") status, options(noreturn)) }
            target_arch = "riscv64" => { asm!("ecall", in("a7") 93, in("a0") status, options(noreturn)) }
            target_arch = "x86_64" => { asm!("syscall", in("rax") 60, in("rdi") status, options(noreturn)) }
        }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    exit(2)
}
