//! A balloon, with pages of 64 KiB. QEMU zeroes each page that it gets, which shows which ones those were.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use virtq::balloon::{Page, Stat};
use virtq::dma::AnyPlatform;
use virtq::{AnyTransport, Balloon, Error, Halt, Spin};

use super::{Check, attach};
use crate::console::wait_for_host;
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_driver];

const PAGE_LEN: usize = 64 * 1024;
const PAGE_COUNT: u32 = 32;
const FILL_WORD: u64 = 0xa5a5_a5a5_a5a5_a5a5;

#[repr(align(65536))]
struct Memory([[u64; PAGE_LEN / 8]; PAGE_COUNT as usize]);

static mut MEMORY: Memory = Memory([[0; PAGE_LEN / 8]; PAGE_COUNT as usize]);
/// One bit for each page.
static ALLOCATED: AtomicU32 = AtomicU32::new(0);

/// Owns the page with this index.
struct Frame(u32);

impl Frame {
    fn allocate() -> Option<Self> {
        let index = ALLOCATED.load(Relaxed).trailing_ones();
        ALLOCATED.fetch_or(1_u32.checked_shl(index)?, Relaxed);
        Some(Self(index))
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        ALLOCATED.fetch_and(!(1 << self.0), Relaxed);
    }
}

// SAFETY: this kernel has one thread, so each index has one owner, and its addresses are physical ones.
unsafe impl Page for Frame {
    const SIZE: usize = PAGE_LEN;

    fn physical_address(&self) -> u64 {
        get_page(self.0).expose_provenance() as u64
    }
}

fn get_page(index: u32) -> *mut u64 {
    // SAFETY: this only computes an address within the array.
    unsafe { (&raw mut MEMORY.0[index as usize]).cast() }
}

/// Returns a bit for each free page that the host has zeroed, and refills them all.
fn take_zeroed_pages() -> u32 {
    let free_pages = (0..PAGE_COUNT).filter(|index| ALLOCATED.load(Relaxed) >> index & 1 == 0);
    free_pages.fold(0, |zeroed_pages, index| {
        // One word from each 4096-byte frame.
        let words =
            (0..PAGE_LEN / 8).step_by(512).map(|offset| get_page(index).wrapping_add(offset));
        // SAFETY: the page is free, so nothing else uses it.
        let zeroed_count = words.filter(|&word| unsafe { word.replace(FILL_WORD) } == 0).count();
        assert!(
            [0, PAGE_LEN / 4096].contains(&zeroed_count),
            "page {index} has {zeroed_count} zeroed frames"
        );
        zeroed_pages | u32::from(zeroed_count != 0) << index
    })
}

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    take_zeroed_pages();
    let mut balloon = Balloon::<Frame>::new(transport, platform)?;
    attach(balloon.device());

    // The host sets a new target after each size that it checks: a larger one, and then a smaller one.
    for is_async in [true, false] {
        print_size(balloon.actual());
        interrupts::block_on(balloon.device().config_change());
        let target = balloon.target()?;
        match is_async {
            true => interrupts::block_on(balloon.resize_async(target, Frame::allocate))?,
            false => balloon.resize(target, Frame::allocate, Halt(arch::sleep))?,
        };
    }
    print_size(balloon.actual());
    println!("deflated pages: {:#x}", take_zeroed_pages());

    let statistics = balloon.statistics.as_mut().unwrap();
    for round in 1..=2 {
        statistics.wait_for_request(Halt(arch::sleep))?;
        statistics.send([
            Stat::new(Stat::MEMFREE, 0x0102_0304_0506_0700 + round),
            Stat::new(Stat::MAJFLT, round),
        ])?;
        println!("statistics: {round}");
        wait_for_host();
    }

    if let Some(reporter) = &mut balloon.reporter {
        reporter.report([(); 3].map(|()| Frame::allocate().unwrap()), Spin)?;
    }
    println!("reported pages: {:#x}", take_zeroed_pages());

    drop(balloon);
    print_size(ALLOCATED.load(Relaxed).count_ones());
    Ok(())
}

fn print_size(frame_count: u32) {
    println!("size: {frame_count}");
    wait_for_host();
}
