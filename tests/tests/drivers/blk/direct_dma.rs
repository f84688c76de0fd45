//! Direct DMA: the device uses the caller's slice, and never after the call has ended.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use virtq::dma::{Bounce, DirectDma, PAGE_SIZE, Usage};
use virtq::wire::Status;
use virtq::{Blk, Buffer, DeviceAddress, Error, Halt, Options, Platform, Spin, Wait};
use virtq_emu::faults::{Fault, Personality};
use virtq_emu::{BlkDevice, Interface, Machine, Model};
use virtq_tests::{InterceptedMmio, PausableDevice, TrackingPlatform, random_bytes, ring_options};

const PAGE_COUNT: usize = 40;
const LEN: usize = PAGE_COUNT * PAGE_SIZE;

/// Guest memory that stands for a kernel's own, which the test reaches through a page table.
struct KernelMemory(Buffer);

impl KernelMemory {
    fn new(machine: &Machine) -> Self {
        Self(Buffer::new(&machine.platform(), LEN).unwrap())
    }

    /// A platform that maps virtual page `n` to the frame `map(n)` of this memory.
    fn platform<P: Platform + Clone>(
        &self,
        inner: P,
        map: fn(usize) -> Option<usize>,
    ) -> impl Platform + Clone + use<P> {
        let (start, address) = (self.0.as_ptr().addr(), self.0.address());
        let translate = move |page: usize| -> Option<DeviceAddress> {
            assert_eq!(page % PAGE_SIZE, 0);
            let index = page.checked_sub(start).filter(|&offset| offset < LEN)? / PAGE_SIZE;
            Some(address.offset(map(index)? * PAGE_SIZE))
        };
        // SAFETY: every frame is within the buffer, which each test passes to the driver whole or not at all
        // when `map` moves pages.
        unsafe { DirectDma::paged(inner, translate) }
    }
}

fn filled_disk() -> BlkDevice {
    let mut disk = BlkDevice::in_memory(LEN);
    disk.memory().unwrap().copy_from_slice(&random_bytes(1, LEN));
    disk
}

#[test]
fn a_slice_at_any_offset_is_transferred_with_no_staging_buffer() {
    for options in ring_options() {
        let machine = Machine::new();
        let (device, watched) =
            (machine.attach_mmio(filled_disk()), TrackingPlatform::new(&machine));
        let mut memory = KernelMemory::new(&machine);
        let mut disk: Blk =
            Blk::with_options(device.transport(), memory.platform(watched.clone(), Some), options)
                .unwrap();
        for (offset, len) in [(0, 512), (4000, 512), (1, LEN - 512)] {
            memory.0.fill(0);
            disk.read(1, &mut memory.0[offset..offset + len], Spin).unwrap();
            assert!(memory.0[offset..offset + len] == random_bytes(1, LEN)[512..512 + len]);
            assert!(
                memory.0[..offset].iter().chain(&memory.0[offset + len..]).all(|&byte| byte == 0)
            );
        }
        memory.0.copy_from_slice(&random_bytes(2, LEN));
        disk.write(0, &memory.0, Halt(|| ())).unwrap();
        assert!(device.with(|disk| *disk.memory().unwrap() == *random_bytes(2, LEN)));
        assert_eq!((device.counters().requests, watched.live_count_for(Usage::Buffer)), (4, 0));
        device.assert_no_violations();
    }
}

#[test]
fn scattered_pages_each_get_their_own_bytes_within_the_segment_limits() {
    for (max_segments, max_segment_len, request_count) in [(0, 0, 1), (16, 0, 3), (64, 1000, 4)] {
        let machine = Machine::new();
        let device =
            machine.attach_mmio(filled_disk().with_segment_limits(max_segments, max_segment_len));
        let mut memory = KernelMemory::new(&machine);
        let platform = memory.platform(machine.platform(), |page| Some(PAGE_COUNT - 1 - page));
        let mut disk = Blk::new(device.transport(), platform).unwrap();
        disk.read(0, &mut memory.0, Spin).unwrap();
        assert!(memory.0.chunks(PAGE_SIZE).rev().eq(random_bytes(1, LEN).chunks(PAGE_SIZE)));
        assert_eq!(device.counters().requests, request_count);
        device.assert_no_violations();
    }
}

#[test]
fn pages_that_the_platform_does_not_translate_are_copied() {
    let machine = Machine::new();
    let device = machine.attach_mmio(filled_disk());
    let mut memory = KernelMemory::new(&machine);
    let platform = memory.platform(machine.platform(), |page| (page != 20).then_some(page));
    let mut disk = Blk::new(device.transport(), platform).unwrap();
    disk.read(0, &mut memory.0[100..LEN - 412], Spin).unwrap();
    assert!(memory.0[100..LEN - 412] == random_bytes(1, LEN)[..LEN - 512]);
    let mut on_stack = [0; 512];
    disk.read(0, &mut on_stack, Spin).unwrap();
    assert!(on_stack == random_bytes(1, LEN)[..512]);
}

#[test]
fn deadlines_async_calls_and_bouncing_never_expose_the_slice() {
    let machine = Machine::new();
    let mut memory = KernelMemory::new(&machine);
    let forbid = |_| panic!("the slice was translated");
    let device = machine.attach_mmio(filled_disk());
    let mut disk =
        Blk::new(device.transport(), memory.platform(machine.platform(), forbid)).unwrap();
    disk.read(0, &mut memory.0, Spin.until(|| false)).unwrap();
    let interrupts = disk.device().interrupts();
    device.on_interrupt(move |_| _ = interrupts.handle());
    pollster::block_on(disk.read_async(0, &mut memory.0)).unwrap();
    drop(disk);

    let outer = Bounce(memory.platform(machine.platform(), forbid));
    Blk::new(device.transport(), outer).unwrap().read(0, &mut memory.0, Spin).unwrap();
    let inner = memory.platform(Bounce(machine.platform()), forbid);
    Blk::new(device.transport(), inner).unwrap().read(0, &mut memory.0, Spin).unwrap();
    assert!(*memory.0 == random_bytes(1, LEN));
}

#[test]
fn a_panicking_wait_unwinds_only_after_the_completion_or_a_reset() {
    for is_responsive in [true, false] {
        let machine = Machine::new();
        let device = machine.attach_mmio(PausableDevice::paused(filled_disk()));
        let mut memory = KernelMemory::new(&machine);
        let mut disk =
            Blk::new(device.transport(), memory.platform(machine.platform(), Some)).unwrap();
        let wait = Halt(|| {
            device.with(|pausable| pausable.is_running = is_responsive);
            panic!("on purpose");
        });
        catch_unwind(AssertUnwindSafe(|| disk.read(0, &mut memory.0, wait))).unwrap_err();
        assert_eq!(device.counters().requests, u64::from(is_responsive));
        assert_eq!(device.status().is_empty(), !is_responsive);

        memory.0.fill(0x55);
        device.with(|pausable| pausable.is_running = true);
        device.step();
        assert!(memory.0.iter().all(|&byte| byte == 0x55));
        assert_eq!(disk.flush(Spin), if is_responsive { Ok(()) } else { Err(Error::Stopped) });
    }
}

#[test]
fn a_failed_call_returns_only_when_a_slow_reset_is_confirmed() {
    let machine = Machine::new();
    let device = machine.attach_mmio(PausableDevice::paused(filled_disk()));
    let (registers, mut memory) = (InterceptedMmio::new(&device), KernelMemory::new(&machine));
    let mut disk =
        Blk::new(registers.transport(), memory.platform(machine.platform(), Some)).unwrap();
    device.with(|pausable| pausable.should_fail = true);
    // This is far longer than a drop would wait.
    let poll_count = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&poll_count);
    registers.delay_resets(move || counter.fetch_add(1, Relaxed) >= 50_000);
    assert_eq!(disk.read(0, &mut memory.0, Spin), Err(Error::NeedsReset));
    assert!(poll_count.load(Relaxed) > 50_000);
    assert_eq!(device.status(), Status::empty());
}

#[test]
fn a_hostile_device_holds_no_slice_after_any_call() {
    let mut reset_count = 0;
    // A device that never completes a request is waited for without end, since the call has no deadline.
    for (&fault, seed) in Fault::ALL.iter().filter(|&&fault| fault != Fault::Silence).zip(0..) {
        for options in [Options::new(), Options::new().without(virtq::Features::RING_PACKED)] {
            let machine = Machine::new();
            let model =
                Model::new(Interface::Mmio).personality(Personality::from(fault).seed(seed));
            let device = machine.attach(filled_disk(), model);
            let mut memory = KernelMemory::new(&machine);
            let platform = memory.platform(machine.platform(), Some);
            let Ok(mut disk) = <Blk>::with_options(device.transport(), platform, options) else {
                continue;
            };
            let expected = device.with(|host| host.memory().unwrap()[..512].to_vec());
            for _ in 0..50 {
                if disk.read(0, &mut memory.0[..512], Spin).is_ok() {
                    assert!(memory.0[..512] == expected, "{fault}");
                }
                memory.0[..512].fill(0x55);
                device.step();
                assert!(memory.0[..512] == [0x55; 512], "{fault}");
            }
            reset_count += usize::from(device.status().is_empty());
        }
    }
    assert!(reset_count >= 4, "only {reset_count} calls had to reset the device");
}
