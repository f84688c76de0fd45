//! The machine of one fuzz run.

use std::alloc::Layout;

use virtq::dma::Usage;
use virtq::{DeviceAddress, Platform};

use crate::guest::{Machine, Threading};

pub(super) const RAM: (DeviceAddress, usize) = (Machine::DEFAULT_RAM.0, 4 << 20);

pub(super) fn create_machine() -> Machine {
    Machine::with_memory(&[RAM], Threading::Stepped).expect("the host can map 4 MiB")
}

/// Checks that all shared memory has been freed, on a `machine` with one region of `ram_len` bytes.
///
/// ```
/// use virtq_emu::{Machine, fuzz};
///
/// let machine = Machine::new();
/// drop(virtq::Buffer::new(&machine.platform(), 512));
/// fuzz::assert_no_leaks(&machine, Machine::DEFAULT_RAM.1);
/// ```
///
/// # Panics
///
/// If `ram_len` contiguous bytes cannot be allocated.
#[track_caller]
pub fn assert_no_leaks(machine: &Machine, ram_len: usize) {
    let (platform, layout) = (machine.platform(), Layout::array::<u8>(ram_len));
    let layout = layout.expect("ram_len is at most isize::MAX");
    let region = platform.alloc_shared(layout, Usage::Buffer);
    let region = region.expect("the driver leaked shared memory");
    #[allow(unsafe_code)]
    // SAFETY: the region was just allocated with this layout.
    unsafe {
        platform.free_shared(region, layout, Usage::Buffer);
    }
}
