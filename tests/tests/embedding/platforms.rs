//! `HeapPlatform` and `FramePlatform`.

use std::alloc::Layout;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr::NonNull;

use virtq::dma::{PAGE_SIZE, Profile, Region, Usage};
use virtq::{Blk, Buffer, DeviceAddress, Error, FramePlatform, HeapPlatform, Net, Platform, Spin};
use virtq_emu::guest::MachinePlatform;
use virtq_emu::{BlkDevice, Machine, NetDevice};

#[test]
fn a_heap_allocation_has_the_address_of_its_pages() {
    // SAFETY: no device is given this platform.
    let platform = unsafe { HeapPlatform::new(|page| page - 0x1000) };
    for len in [1, 100, 4096, 10_000] {
        let buffer = Buffer::new(&platform, len).unwrap();
        assert_eq!(buffer.address().get(), buffer.as_ptr().addr() as u64 - 0x1000);
    }
    assert_eq!(platform.translate(0x5000, 512), None);
}

#[test]
fn a_heap_allocation_that_is_not_physically_contiguous_fails() {
    // SAFETY: no device is given this platform.
    let platform = unsafe { HeapPlatform::new(|page| page ^ PAGE_SIZE) };
    assert!(Buffer::new(&platform, 4096).is_ok());
    assert_eq!(Buffer::new(&platform, 8192).err(), Some(Error::OutOfMemory { bytes: 8192 }));
}

#[test]
fn direct_dma_on_a_heap_ends_a_segment_where_the_pages_are_not_contiguous() {
    let virt_to_phys = |page| if page < 0x3000 { page + 0x8000 } else { page };
    // SAFETY: no device is given this platform.
    let platform = unsafe { HeapPlatform::new(virt_to_phys).with_direct_dma() };
    assert_eq!(platform.translate(0x1200, 0x4000), Some((DeviceAddress::new(0x9200), 0x1e00)));
}

/// A frame allocator in a machine's memory, which checks every free.
struct Frames {
    machine: MachinePlatform,
    /// By physical address.
    live: BTreeMap<usize, (Region, usize)>,
    allocation_count: usize,
    max_live: usize,
}

thread_local!(static FRAMES: RefCell<Option<Frames>> = const { RefCell::new(None) });

fn with_frames<T>(action: impl FnOnce(&mut Frames) -> T) -> T {
    FRAMES.with_borrow_mut(|frames| action(frames.as_mut().unwrap()))
}

fn create_layout(frame_count: usize) -> Layout {
    Layout::from_size_align(frame_count * PAGE_SIZE, PAGE_SIZE).unwrap()
}

fn alloc_frames(count: usize) -> Option<usize> {
    with_frames(|frames| {
        (frames.live.len() < frames.max_live).then_some(())?;
        let region = frames.machine.alloc_shared(create_layout(count), Usage::Ring)?;
        // SAFETY: the allocation is new.
        unsafe { region.pointer.write_bytes(0xa5, count * PAGE_SIZE) };
        region.pointer.expose_provenance();
        frames.allocation_count += 1;
        frames.live.insert(region.address.get() as usize, (region, count));
        Some(region.address.get() as usize)
    })
}

fn free_frames(address: usize, count: usize) {
    with_frames(|frames| {
        let (region, allocated_count) = frames.live.remove(&address).expect("it was allocated");
        assert_eq!(count, allocated_count);
        // SAFETY: `alloc_frames` allocated it with this layout.
        unsafe { frames.machine.free_shared(region, create_layout(count), Usage::Ring) }
    });
}

/// Gives a `FramePlatform` the address space of an emulated machine, whose devices refuse any other.
#[derive(Clone)]
struct InMachine(FramePlatform, Profile);

// SAFETY: every frame is in the machine's memory, and each caller's guarantee is passed on.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl Platform for InMachine {
    fn alloc_shared(&self, layout: Layout, usage: Usage) -> Option<Region> {
        self.0.alloc_shared(layout, usage)
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, usage: Usage) {
        unsafe { self.0.free_shared(region, layout, usage) }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        self.0.alloc_private(layout)
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        unsafe { self.0.free_private(memory, layout) }
    }

    fn profile(&self) -> Profile {
        self.1
    }
}

/// A machine whose physical addresses fit in a 32-bit `usize`.
fn create_machine() -> Machine {
    let ram = (DeviceAddress::new(0x4000_0000), 8 << 20);
    Machine::with_memory(&[ram], virtq_emu::guest::Threading::Stepped).unwrap()
}

fn create_platform(machine: &Machine, max_live: usize) -> Result<InMachine, Error> {
    let machine = machine.platform();
    let (profile, probe) = (machine.profile(), Buffer::new(&machine, 1)?);
    let offset = probe.as_ptr().addr().wrapping_sub(probe.address().get() as usize);
    FRAMES.set(Some(Frames { machine, live: BTreeMap::new(), allocation_count: 0, max_live }));
    // SAFETY: the machine's one region is mapped at this offset.
    Ok(InMachine(unsafe { FramePlatform::new(alloc_frames, free_frames, offset) }?, profile))
}

#[test]
fn drivers_run_on_frames_and_return_all_of_them() {
    let machine = create_machine();
    let (device, nic) =
        (machine.attach_mmio(BlkDevice::in_memory(1 << 20)), machine.attach_mmio(NetDevice::new()));
    let platform = create_platform(&machine, usize::MAX).unwrap();
    let mut disk = Blk::new(device.transport(), platform.clone()).unwrap();
    let mut net = Net::new(nic.transport(), platform).unwrap();

    let (data, mut read_back) = (Vec::from_iter((0..=250).cycle().take(1 << 16)), vec![0; 1 << 16]);
    disk.write(3, &data, Spin).unwrap();
    disk.read(3, &mut read_back, Spin).unwrap();
    assert!(read_back == data);
    nic.with(|host| host.inject(&data[..100])).unwrap();
    assert_eq!(net.rx.receive(&mut read_back, Spin), Ok(100));
    device.assert_no_violations();
    nic.assert_no_violations();

    drop((disk, net));
    assert_eq!(with_frames(|frames| frames.live.len()), 0);
}

#[test]
fn running_out_of_frames_is_an_error_and_leaks_none() {
    let machine = create_machine();
    let device = machine.attach_mmio(BlkDevice::in_memory(4096));
    let needed_count = (0..100).find(|&max_live| {
        let result = create_platform(&machine, max_live)
            .and_then(|platform| Blk::new(device.transport(), platform).map(drop));
        assert!(matches!(result, Ok(()) | Err(Error::OutOfMemory { .. })), "{result:?}");
        assert_eq!(with_frames(|frames| frames.live.len()), 0);
        result.is_ok()
    });
    assert!(needed_count > Some(1));
}

#[test]
fn allocations_from_frames_are_aligned_and_never_overlap() {
    let machine = create_machine();
    let platform = create_platform(&machine, usize::MAX).unwrap();
    let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
    for fill in (0..=u8::MAX).cycle().take(2000) {
        let max_size = 2 << random.u32(..13);
        let layout = Layout::from_size_align(random.usize(1..=max_size), 1 << random.u32(..=12));
        let layout = layout.unwrap();
        let memory = platform.alloc_private(layout).unwrap();
        assert!(memory.addr().get().is_multiple_of(layout.align()));
        // SAFETY: the allocation is new.
        unsafe { memory.write_bytes(fill, layout.size()) };
        live.push((memory, layout, fill));
        while live.len() > random.usize(..200) {
            let (memory, layout, fill) = live.swap_remove(random.usize(..live.len()));
            // SAFETY: it is live and initialised, and is not used again.
            unsafe {
                let bytes = NonNull::slice_from_raw_parts(memory, layout.size()).as_ref();
                assert!(bytes == vec![fill; layout.size()]);
                platform.free_private(memory, layout);
            }
        }
    }
    assert_eq!(platform.alloc_private(Layout::from_size_align(1, 8192).unwrap()), None);
}

#[test]
fn short_lived_small_allocations_reuse_one_frame() {
    let machine = create_machine();
    let platform = create_platform(&machine, usize::MAX).unwrap();
    (0..1000).for_each(|_| drop(Buffer::new(&platform, 100).unwrap()));
    assert!(with_frames(|frames| frames.allocation_count) <= 3);
}
