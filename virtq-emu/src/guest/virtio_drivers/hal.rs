//! DMA memory and BAR mappings for `virtio-drivers`.

use std::alloc::Layout;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};
use std::sync::Mutex;

use ::virtio_drivers::{BufferDirection, Hal, PAGE_SIZE, PhysAddr};
use virtq::dma::{Region, Usage};
use virtq::pci::{BarRegion, BarSpace};
use virtq::{Buffer, DeviceAddress, Platform};

use super::mmio::Mapping;
use crate::fuzz::FuzzPciFunction;
use crate::guest::MachinePlatform;
use crate::state::lock;

/// The owner of each allocation, by its host address. A queue may outlive its transport and its thread.
static ALLOCATIONS: Mutex<BTreeMap<usize, MachinePlatform>> = Mutex::new(BTreeMap::new());

thread_local! {
    static DMA_CONTEXT: RefCell<Weak<DmaContext>> = const { RefCell::new(Weak::new()) };
    /// The function that is being probed, and the parts of its BARs that have been mapped.
    pub(super) static PCI_PROBE: RefCell<Option<(FuzzPciFunction, Vec<Mapping>)>> = const { RefCell::new(None) };
}

/// What a thread's transports share. Buffers that a driver never unshares are freed with it.
#[derive(Debug)]
pub(super) struct DmaContext {
    platform: MachinePlatform,
    bounce_buffers: RefCell<BTreeMap<PhysAddr, Buffer>>,
}

impl DmaContext {
    /// Returns this thread's context, or `None` if that is another machine's.
    pub(super) fn acquire(platform: MachinePlatform) -> Option<Rc<Self>> {
        if let Some(context) = DMA_CONTEXT.with_borrow(Weak::upgrade) {
            return (context.platform.profile().space == platform.profile().space)
                .then_some(context);
        }
        let context = Rc::new(Self { platform, bounce_buffers: RefCell::default() });
        DMA_CONTEXT.set(Rc::downgrade(&context));
        Some(context)
    }

    fn get_current() -> Rc<Self> {
        DMA_CONTEXT.with_borrow(Weak::upgrade).expect("this thread has no EmulatedTransport")
    }
}

/// The payload with which `mmio_phys_to_virt`, which cannot return an error, unwinds to the probe.
pub(super) struct UnmappedBar(pub(super) BarRegion);

/// The [`Hal`] for a driver on an [`EmulatedTransport`](super::EmulatedTransport). Rings are allocated in
/// the machine's memory, and each buffer is bounced through it.
#[derive(Debug)]
pub struct EmulatedHal;

fn get_layout(page_count: usize) -> Option<Layout> {
    Layout::from_size_align(page_count.checked_mul(PAGE_SIZE)?, PAGE_SIZE).ok()
}

// SAFETY: an allocation is zeroed pages of a machine's memory, which `ALLOCATIONS` keeps mapped. A
// register's address is only passed to the backend in `mmio.rs`.
unsafe impl Hal for EmulatedHal {
    fn dma_alloc(page_count: usize, _: BufferDirection, _: bool) -> (PhysAddr, NonNull<u8>) {
        let platform = DmaContext::get_current().platform.clone();
        let layout = get_layout(page_count).filter(|layout| layout.size() != 0);
        let Some(region) = layout.and_then(|layout| platform.alloc_shared(layout, Usage::Ring))
        else {
            // The caller reports the address 0 as `DmaError`.
            return (0, NonNull::dangling());
        };
        // SAFETY: the region is new, and this large.
        unsafe { region.pointer.write_bytes(0, page_count * PAGE_SIZE) };
        lock(&ALLOCATIONS).insert(region.pointer.addr().get(), platform);
        (region.address.get(), region.pointer)
    }

    unsafe fn dma_dealloc(
        address: PhysAddr,
        pointer: NonNull<u8>,
        page_count: usize,
        _: bool,
    ) -> i32 {
        let owner = lock(&ALLOCATIONS).remove(&pointer.addr().get());
        let Some((platform, layout)) = owner.zip(get_layout(page_count)) else { return -1 };
        let region = Region { pointer, address: DeviceAddress::new(address) };
        // SAFETY: the caller promises that `dma_alloc` returned these values.
        unsafe { platform.free_shared(region, layout, Usage::Ring) };
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, len: usize) -> NonNull<u8> {
        let window = BarRegion { space: BarSpace::Memory, address, len };
        let start = PCI_PROBE.with_borrow_mut(|probe| {
            let (function, mappings) = probe.as_mut().expect("only EmulatedTransport maps BARs");
            let (mapping, start) = Mapping::new(function.window(window)?);
            mappings.push(mapping);
            Some(start)
        });
        // Unlike a panic, this runs no hook, so libFuzzer does not take it for a finding.
        start.unwrap_or_else(|| panic::resume_unwind(Box::new(UnmappedBar(window))))
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection, _: bool) -> PhysAddr {
        let (context, len) = (DmaContext::get_current(), buffer.len());
        let mut copy = Buffer::new(&context.platform, len)
            .unwrap_or_else(|error| panic!("a buffer of {len} bytes cannot be shared: {error}"));
        // SAFETY: the caller promises valid memory.
        copy.copy_from_slice(unsafe { buffer.as_ref() });
        let address = copy.address().get();
        context.bounce_buffers.borrow_mut().insert(address, copy);
        address
    }

    unsafe fn unshare(
        address: PhysAddr,
        mut buffer: NonNull<[u8]>,
        direction: BufferDirection,
        _: bool,
    ) {
        let copy = DmaContext::get_current().bounce_buffers.borrow_mut().remove(&address);
        let copy = copy
            .unwrap_or_else(|| panic!("the buffer at {address:#x} is unshared, and is not shared"));
        if direction != BufferDirection::DriverToDevice {
            // SAFETY: the caller promises valid memory, which it shared for writing.
            unsafe { buffer.as_mut() }.copy_from_slice(&copy);
        }
    }
}
