//! Memory that is not simply coherent and the driver's own: caches, bouncing, raw addresses.

use std::alloc::Layout;
use std::assert_matches;

use virtq::blk::{Request, Scattered};
use virtq::dma::{Bounce, RawSpan, Usage};
use virtq::{Blk, Buffer, DeviceAddress, Error, Options, Platform, Spin};
use virtq_emu::guest::Threading;
use virtq_emu::{BlkDevice, Machine};
use virtq_tests::{InterceptedMmio, TrackingPlatform, random_bytes, ring_options};

/// Moves bytes both ways, by slices and zero-copy, and takes a finished request back by closing.
fn round_trip<P: Platform + Clone>(machine: &Machine, platform: P, options: Options) {
    let device = machine.attach_mmio(BlkDevice::in_memory(8192));
    let mut disk: Blk = Blk::with_options(device.transport(), platform.clone(), options).unwrap();
    let (data, mut found) = (random_bytes(1, 8192), vec![0; 8192]);
    disk.write(0, &data, Spin).unwrap();
    device.with(|disk| assert!(disk.memory().unwrap() == data));
    disk.read(0, &mut found, Spin).unwrap();
    assert!(found == data);

    let done = disk.call(Request::read(1, Buffer::new(&platform, 512).unwrap()), Spin).unwrap();
    assert!(done.result.is_ok() && *done.request.payload == data[512..1024]);
    disk.submit(Request::read(2, done.request.payload)).unwrap();
    disk.kick();
    device.step();
    let mut closed = Vec::new();
    disk.close(|request| closed.extend_from_slice(&request.payload)).unwrap();
    assert!(closed == data[1024..1536]);
    device.assert_no_violations();
}

#[test]
fn cache_hooks_and_bouncing_carry_every_byte() {
    let machine = Machine::new();
    for (options, cache_line) in ring_options().zip([32, 64, 256].into_iter().cycle()) {
        let (plain, cached) = (
            TrackingPlatform::new(&machine),
            TrackingPlatform::new(&machine).with_noncoherent_cache(cache_line),
        );
        round_trip(&machine, cached.clone(), options);
        round_trip(&machine, Bounce(plain.clone()), options);
        round_trip(&machine, Bounce(cached.clone()), options);
        assert_eq!((plain.live_count(), cached.live_count()), (0, 0));
    }
}

#[test]
fn the_host_sees_only_the_lent_bytes_of_a_bounced_buffer_and_cannot_change_them_later() {
    let machine = Machine::new();
    let (device, platform) =
        (machine.attach_mmio(BlkDevice::in_memory(512)), Bounce(machine.platform()));
    let mut disk = Blk::new(device.transport(), platform.clone()).unwrap();
    let mut buffer = Buffer::new(&platform, 1024).unwrap();
    buffer.fill(7);
    buffer.set_len(512).unwrap();
    let buffer = disk.call(Request::write(0, buffer), Spin).unwrap().request.payload;

    // SAFETY: a bounced buffer's shared bytes are never borrowed.
    let (host, mut seen) = (unsafe { machine.memory() }, [0; 1024]);
    host.read(buffer.address(), &mut seen).unwrap();
    assert!(seen[..512] == [7; 512] && !seen[512..].contains(&7));
    host.write(buffer.address(), &[9; 512]).unwrap();
    assert_eq!(*buffer, [7; 512]);
}

#[test]
fn raw_spans_name_frames_that_are_far_apart() {
    let regions = [0x10_0000, 1 << 32, 5 << 40].map(|start| (DeviceAddress::new(start), 1 << 20));
    let machine = Machine::with_memory(&regions, Threading::Stepped).unwrap();
    let (platform, data, page) =
        (machine.platform(), random_bytes(2, 8192), Layout::from_size_align(4096, 4096).unwrap());
    let frames = [(); 2].map(|()| platform.alloc_shared(page, Usage::Buffer).unwrap());
    assert!(frames[0].address.get().abs_diff(frames[1].address.get()) > 1 << 20);
    for options in ring_options() {
        let device = machine.attach_mmio(BlkDevice::in_memory(8192));
        device.with(|disk| disk.memory().unwrap().copy_from_slice(&data));
        let mut disk = Blk::with_options(device.transport(), platform.clone(), options).unwrap();
        // SAFETY: the frames are never freed, and are touched only between requests.
        let (memory, rest) = unsafe {
            (machine.memory(), frames.map(|frame| Some(RawSpan::new(frame.address, 4096))))
        };
        let payload = Scattered { first: Buffer::new(&platform, 0).unwrap(), rest };
        disk.call(Request::read(0, payload), Spin).unwrap().result.unwrap();
        for (frame, expected) in frames.iter().zip(data.chunks(4096)) {
            let mut found = [0; 4096];
            memory.read(frame.address, &mut found).unwrap();
            assert!(found == expected);
            memory.write(frame.address, &[0; 4096]).unwrap();
        }
        device.assert_no_violations();
    }
}

#[test]
fn addresses_above_four_gibibytes_keep_their_high_half() {
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::in_memory(512));
    let registers = InterceptedMmio::new(&device);
    let mut disk = Blk::new(registers.transport(), machine.platform()).unwrap();
    let areas = registers.areas();
    assert_eq!(
        [areas.descriptors, areas.driver, areas.device].map(|area| area.get() >> 32),
        [1; 3]
    );
    disk.write(0, &[1; 512], Spin).unwrap();
    device.assert_no_violations();
}

#[test]
fn buffers_are_zeroed_aligned_and_bounded() {
    let platform = TrackingPlatform::new(&Machine::new());
    for (len, align, multiple) in [(0, 0, 64), (1, 1, 64), (513, 512, 512), (100, 3000, 4096)] {
        let mut buffer = Buffer::aligned(&platform, len, align).unwrap();
        assert!(buffer.iter().chain(buffer.headroom()).all(|&byte| byte == 0));
        assert!(buffer.address().get().is_multiple_of(multiple));
        assert_eq!(
            (buffer.set_len(len + 1), buffer.len()),
            (Err(Error::BufferTooSmall { needed: len + 1 }), len)
        );
    }
    for (len, align) in
        [(usize::MAX, 1), (u32::MAX as usize, 1), (1, usize::MAX), (1, usize::MAX / 2)]
    {
        assert_matches!(Buffer::aligned(&platform, len, align), Err(Error::OutOfMemory { .. }));
    }
    assert_eq!(platform.live_count(), 0);
}

#[test]
fn running_out_at_any_allocation_of_a_buffer_frees_the_rest() {
    let platform = TrackingPlatform::new(&Machine::new());
    for allocations in 0..=5 {
        platform.fail_after(allocations);
        assert_eq!(Buffer::new(&Bounce(platform.clone()), 64).is_ok(), allocations == 5);
        assert_eq!(platform.live_count(), 0);
    }
}
