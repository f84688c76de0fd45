//! Sv39 page tables.
//!
//! | virtual address | maps |
//! |---|---|
//! | 0 and `RAM` | Devices and the kernel's image, at their physical addresses |
//! | `USER_MAP` | The framebuffer's second mapping |
//! | `DIRECT_MAP + RAM` | RAM, for the heap |
//! | `STACKS` | Threads' stacks, a frame at a time |

use alloc::boxed::Box;
use core::arch::asm;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Release};

use sbi_rt::HartMask;
use spin::mutex::SpinMutex;

pub const PAGE_SIZE: usize = 4096;
pub const USER_MAP: usize = 0x10_0000_0000;
pub const DIRECT_MAP: usize = 0xffff_ffc0_0000_0000;
pub const STACKS: usize = 0xffff_ffff_c000_0000;
const RAM: usize = 0x8000_0000;

const VALID: usize = 1;
/// Readable, writable, executable, accessed and dirty.
const LEAF: usize = 0xce;

#[repr(align(4096))]
struct Table([AtomicUsize; 512]);

static ROOT: Table = Table([const { AtomicUsize::new(0) }; 512]);

impl Table {
    fn get_entry(&self, address: usize, level: usize) -> &AtomicUsize {
        &self.0[address >> (12 + 9 * level) & 511]
    }

    fn from_entry(entry: usize) -> &'static Self {
        // SAFETY: an entry that is not a leaf names a table, which is never freed.
        unsafe { &*((get_frame(entry) + DIRECT_MAP) as *const Self) }
    }
}

fn get_frame(entry: usize) -> usize {
    entry >> 10 << 12
}

/// Maps the three 1 GiB pages, and turns paging on for this hart.
pub fn enable() {
    for (address, frame) in [(0, 0), (RAM, RAM), (DIRECT_MAP + RAM, RAM)] {
        ROOT.get_entry(address, 2).store(frame >> 2 | LEAF | VALID, Release);
    }
    // SAFETY: the kernel's image and stack keep their addresses.
    unsafe { asm!("csrw satp, {}", in(reg) 8 << 60 | (&raw const ROOT).addr() >> 12) };
    flush_tlb();
}

fn flush_tlb() {
    // SAFETY: this changes no mapping.
    unsafe { asm!("sfence.vma") };
}

/// Makes new mappings visible to every hart, since a TLB may cache an invalid entry.
pub fn flush_all_tlbs() {
    assert!(sbi_rt::remote_sfence_vma(HartMask::all(), 0, usize::MAX).is_ok());
}

/// Returns the physical address of a zeroed frame, which is never freed.
pub fn allocate_frame() -> usize {
    Box::into_raw(Box::<Table>::new_zeroed()).expose_provenance() - DIRECT_MAP
}

/// Maps the page at `address` to `frame`. Other harts may fault on it until `flush_all_tlbs`.
///
/// # Safety
///
/// `address` is unmapped, and is not a stack's guard page.
pub unsafe fn map_page(address: usize, frame: usize) {
    static LOCK: SpinMutex<()> = SpinMutex::new(());
    let _guard = LOCK.lock();
    let mut table = &ROOT;
    for level in [2, 1] {
        let entry = table.get_entry(address, level);
        if entry.load(Acquire) == 0 {
            entry.store(allocate_frame() >> 2 | VALID, Release);
        }
        table = Table::from_entry(entry.load(Acquire));
    }
    table.get_entry(address, 0).store(frame >> 2 | LEAF | VALID, Release);
    flush_tlb();
}

/// Returns the physical address of `address`, if it is mapped.
pub fn translate(address: usize) -> Option<usize> {
    let mut table = &ROOT;
    for level in [2, 1, 0] {
        match table.get_entry(address, level).load(Acquire) {
            0 => break,
            entry if entry & LEAF == 0 => table = Table::from_entry(entry),
            entry => return Some(get_frame(entry) + address % (PAGE_SIZE << (9 * level))),
        }
    }
    None
}
