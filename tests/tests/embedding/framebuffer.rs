//! Frames that are written outside the driver. `cargo xtask qtest display/` shows them on QEMU.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;

use virtq::dma::{AsSpan, Bounce, RawSpan, Span, Usage};
use virtq::gpu::{Framebuffer, Pixel, Scanout, Size};
use virtq::{Buffer, Error, Gpu, GpuError, Platform, RequestError, Spin};
use virtq_emu::{Attached, GpuDevice, Machine};
use virtq_tests::expire_after;

const MAIN: Scanout = Scanout(0);
/// Its 5880 bytes end within a page.
const SIZE: Size = Size::new(49, 30);
const RED: Pixel = Pixel::rgb(255, 0, 0);
const TEAL: Pixel = Pixel::rgb(0, 128, 160);

fn create_display() -> (Machine, Attached<GpuDevice>, Gpu) {
    let machine = Machine::new();
    let device = machine.attach_mmio(GpuDevice::new(SIZE.width, SIZE.height));
    let gpu = Gpu::new(device.transport(), machine.platform()).unwrap();
    (machine, device, gpu)
}

fn fill_framebuffer(framebuffer: &Framebuffer, pixel: Pixel) {
    let pixels =
        NonNull::slice_from_raw_parts(framebuffer.as_ptr().cast(), framebuffer.byte_len() / 4);
    // SAFETY: the handle keeps the memory allocated, and the stepped device is not running.
    unsafe { { pixels }.as_mut().fill(pixel) }
}

fn is_filled(device: &Attached<GpuDevice>, expected: Pixel) -> bool {
    device.with(|host| host.screen(MAIN).unwrap().pixels().iter().all(|&pixel| pixel == expected))
}

#[test]
fn every_kind_of_flush_shows_unseen_writes() {
    for is_bounced in [false, true] {
        let (machine, device, mut gpu) = create_display();
        if is_bounced {
            drop(gpu);
            gpu = Gpu::new(device.transport(), Bounce(machine.platform())).unwrap();
        }
        let framebuffer = gpu.fit_framebuffer(MAIN, Spin).unwrap();
        assert_eq!((framebuffer.size(), framebuffer.byte_len()), (SIZE, 8192));
        assert!(framebuffer.as_ptr().addr().get().is_multiple_of(4096));
        let page_offset = framebuffer.physical_address().map(|address| address % 4096);
        assert_eq!(page_offset, (!is_bounced).then_some(0));
        for shade in 0..9 {
            fill_framebuffer(&framebuffer, Pixel::rgb(shade, 1, 2));
            match shade / 3 {
                0 => gpu.flush(Spin).unwrap(),
                1 => assert!((0..100).any(|_| (machine.step(), gpu.try_flush()).1 == Ok(Some(())))),
                _ => pollster::block_on(gpu.flush_async()).unwrap(),
            }
            assert!(is_filled(&device, Pixel::rgb(shade, 1, 2)), "shade {shade}");
        }
        device.assert_no_violations();
    }
}

#[test]
fn a_flush_shows_writes_made_after_an_earlier_one_timed_out() {
    for poll_count in 0..8 {
        let (machine, device, mut gpu) = create_display();
        let framebuffer = gpu.fit_framebuffer(MAIN, Spin).unwrap();
        fill_framebuffer(&framebuffer, RED);
        let _ = gpu.flush(expire_after(poll_count + 1));
        machine.step();
        fill_framebuffer(&framebuffer, TEAL);
        gpu.flush(Spin).unwrap();
        assert!(is_filled(&device, TEAL), "after {poll_count} polls");
    }
}

#[test]
fn a_framebuffer_has_no_canvas_and_outlives_its_frame() {
    let (_machine, device, mut gpu) = create_display();
    gpu.fit(MAIN, Spin).unwrap();
    gpu.flush(Spin).unwrap();
    let framebuffer = gpu.fit_framebuffer(MAIN, Spin).unwrap();
    assert_eq!(gpu.export_framebuffer(MAIN, SIZE).unwrap().as_ptr(), framebuffer.as_ptr());
    fill_framebuffer(&framebuffer, RED);
    let expected = Some(Error::Gpu(GpuError::Shared));
    assert_eq!(gpu.canvas(MAIN).err(), expected);
    assert_eq!(gpu.fit(MAIN, Spin).err(), expected);
    assert_eq!(gpu.set_size(MAIN, Size::new(16, 16)).err(), expected);
    gpu.flush(Spin).unwrap();
    assert!(is_filled(&device, RED));

    gpu.turn_off(MAIN).unwrap();
    gpu.flush(Spin).unwrap();
    gpu.fit(MAIN, Spin).unwrap().pixels_mut().fill(TEAL);
    fill_framebuffer(&framebuffer, RED);
    gpu.flush(Spin).unwrap();
    assert!(is_filled(&device, TEAL));
    assert_eq!(device.with(|host| host.resource_count()), 1);
    device.assert_no_violations();
}

/// A segment whose drop is visible in the count of an `Arc`.
struct Segment {
    span: RawSpan,
    _count: Arc<()>,
}

impl AsSpan for Segment {
    fn as_span(&mut self) -> Span<'_> {
        self.span.span()
    }
}

#[test]
fn scattered_segments_are_displayed_in_order_and_dropped_once_the_host_is_done() {
    let (machine, device, mut gpu) = create_display();
    let memory =
        machine.platform().alloc_shared(Layout::new::<[u32; 4096]>(), Usage::Buffer).unwrap();
    // Offsets and lengths in pixels: two are adjacent, one is empty, and the last is longer than needed.
    let ranges = [(3000, 100), (3100, 400), (9, 0), (2000, 7), (10, 1500)];
    let count = Arc::new(());
    let segments = ranges.map(|(start, len)| Segment {
        // SAFETY: the memory is never freed.
        span: unsafe { RawSpan::new(memory.address.offset(start * 4), len as u32 * 4) },
        _count: count.clone(),
    });
    gpu.import_framebuffer(MAIN, SIZE, segments).unwrap();
    for blue in 0..2 {
        let expected = Vec::from_iter(
            (0..49 * 30_u16).map(|index| Pixel::rgb((index >> 8) as u8, index as u8, blue)),
        );
        for (offset, &pixel) in
            ranges.iter().flat_map(|&(start, len)| start..start + len).zip(&expected)
        {
            // SAFETY: the offset is within the allocation.
            unsafe { memory.pointer.cast().add(offset).write(pixel) };
        }
        gpu.flush(Spin).unwrap();
        assert!(device.with(|host| host.screen(MAIN).unwrap().pixels() == expected));
    }
    gpu.turn_off(MAIN).unwrap();
    assert_eq!(Arc::strong_count(&count), 6);
    gpu.flush(Spin).unwrap();
    assert_eq!(Arc::strong_count(&count), 1);
    device.assert_no_violations();
}

#[test]
fn invalid_memory_or_sizes_leave_the_frame_unchanged() {
    let (machine, _device, mut gpu) = create_display();
    gpu.fit(MAIN, Spin).unwrap();
    let short = [Buffer::new(&machine.platform(), 4096).unwrap()];
    let expected = GpuError::BackingTooShort { missing: 5880 - 4096 };
    assert_eq!(gpu.import_framebuffer(MAIN, SIZE, short), Err(expected.into()));
    let foreign = [Buffer::new(&Machine::new().platform(), 8192).unwrap()];
    assert_eq!(
        gpu.import_framebuffer(MAIN, SIZE, foreign),
        Err(RequestError::PlatformMismatch.into())
    );
    for size in [Size::new(0, 5), Size::new(u32::MAX / 4, 1), Size::new(1 << 16, 1 << 16)] {
        assert_eq!(gpu.export_framebuffer(MAIN, size).err(), Some(GpuError::BadSize(size).into()));
    }
    assert!(gpu.canvas(MAIN).is_ok());
}
