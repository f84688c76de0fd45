//! What the measured programs share. They are linked and inspected, and never run.

#![no_std]

#[cfg(feature = "peer")]
pub mod peer;

use core::pin::pin;
use core::task::{Context, Poll};

use virtq::dma::PoolPlatform;
use virtq::{Error, Mmio, Pool};

static DMA: Pool<{ 256 * 1024 }> = Pool::new();

/// The transport whose registers are at `base`, and a platform.
#[inline(always)]
pub fn probe(base: usize) -> Result<(Mmio, PoolPlatform), Error> {
    // SAFETY: this never runs.
    unsafe {
        Ok((Mmio::probe(base as *mut u8, 0x200)?.ok_or(Error::Unsupported)?, DMA.identity_mapped()))
    }
}

/// Polls `future` to completion, with the future on this stack.
#[inline(always)]
pub fn block_on<T>(context: &mut Context<'_>, future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(context) {
            return output;
        }
    }
}

/// Defines the entry points whose peak stack depth is measured, each as `"name" (parameters) => call;`.
///
/// Each becomes a function with the symbol `entry:name`. The call's result is a local variable of
/// that function, so a constructor's depth includes the driver that it returns.
#[macro_export]
macro_rules! entry_points {
    ($($name:literal ($($parameter:ident: $type:ty),*) => $call:expr;)+) => {
        #[unsafe(no_mangle)]
        fn _start() {
            $({
                #[unsafe(export_name = concat!("entry:", $name))]
                fn entry($($parameter: $type),*) {
                    let result = core::mem::ManuallyDrop::new($call);
                    // The name keeps LLVM from merging two identical entry points.
                    core::hint::black_box((&result, $name));
                }
                core::hint::black_box(entry as *const ());
            })+
        }
    };
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}

/// A target with no compare-and-swap needs one. A kernel's would mask interrupts.
struct Section;

critical_section::set_impl!(Section);

// SAFETY: this never runs.
unsafe impl critical_section::Impl for Section {
    unsafe fn acquire() {}
    unsafe fn release((): ()) {}
}
