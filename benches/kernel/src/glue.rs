//! Each crate's memory and transport, with every register access counted.

use core::alloc::Layout;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};
use virtq::dma::PoolPlatform;
use virtq::transport::{MmioRegion, Registers};
use virtq::wire::Width;
use virtq::{Mmio, Platform, Pool};

use crate::machine::{DEVICE_BASE, DEVICE_LEN};

static POOL: Pool<{ 4 << 20 }> = Pool::new();
static ACCESS_COUNT: AtomicU64 = AtomicU64::new(0);

pub fn get_access_count() -> u64 {
    ACCESS_COUNT.load(Relaxed)
}

fn count_access() {
    ACCESS_COUNT.store(get_access_count() + 1, Relaxed);
}

pub fn get_platform() -> PoolPlatform {
    // SAFETY: machine mode uses physical addresses.
    unsafe { POOL.identity_mapped() }
}

pub fn open_transport() -> Mmio<CountedRegisters> {
    // SAFETY: the device is here, and each command drops its driver before the next starts.
    let region = unsafe { MmioRegion::new(DEVICE_BASE as *mut u8, DEVICE_LEN) }.unwrap();
    Mmio::new(CountedRegisters(region)).unwrap().expect("the slot has a device")
}

pub fn open_peer_transport() -> MmioTransport<'static> {
    // SAFETY: as in `open_transport`.
    unsafe { MmioTransport::new(NonNull::new(DEVICE_BASE as *mut _).unwrap(), DEVICE_LEN) }.unwrap()
}

pub struct CountedRegisters(MmioRegion);

// SAFETY: every access goes to the region.
unsafe impl Registers for CountedRegisters {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        count_access();
        self.0.read(offset, width)
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        count_access();
        self.0.write(offset, width, value);
    }
}

/// The hooks of `virtio-drivers`.
pub struct Peer;

safe_mmio::set_mmio_ops!(Peer);

macro_rules! counted_accessors {
    ($($read:ident, $write:ident: $integer:ty;)+) => {$(
        unsafe fn $read(register: *const $integer) -> $integer {
            count_access();
            // SAFETY: the caller passes a mapped register.
            unsafe { register.read_volatile() }
        }

        unsafe fn $write(register: *mut $integer, value: $integer) {
            count_access();
            // SAFETY: the caller passes a mapped register.
            unsafe { register.write_volatile(value) }
        }
    )+};
}

impl safe_mmio::MmioOps for Peer {
    counted_accessors! {
        read_u8, write_u8: u8;
        read_u16, write_u16: u16;
        read_u32, write_u32: u32;
        read_u64, write_u64: u64;
    }
}

fn get_page_layout(page_count: usize) -> Layout {
    Layout::from_size_align(page_count * PAGE_SIZE, PAGE_SIZE).unwrap()
}

// SAFETY: the pool's allocations are disjoint, are zeroed here, and have physical addresses.
unsafe impl Hal for Peer {
    fn dma_alloc(page_count: usize, _: BufferDirection, _: bool) -> (PhysAddr, NonNull<u8>) {
        let layout = get_page_layout(page_count);
        let memory = get_platform().alloc_private(layout).expect("the pool has free pages");
        // SAFETY: the allocation is new, and has this size.
        unsafe { memory.write_bytes(0, layout.size()) };
        (memory.expose_provenance().get() as PhysAddr, memory)
    }

    unsafe fn dma_dealloc(_: PhysAddr, memory: NonNull<u8>, page_count: usize, _: bool) -> i32 {
        // SAFETY: the caller passes an allocation of `dma_alloc`.
        unsafe { get_platform().free_private(memory, get_page_layout(page_count)) };
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(address as *mut u8).unwrap()
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection, _: bool) -> PhysAddr {
        buffer.expose_provenance().get() as PhysAddr
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection, _: bool) {}
}
