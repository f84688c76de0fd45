//! A display's frames are memory that no request carries, so the driver manages their lifetime itself.

use std::task::{Context, Waker};

use virtq::dma::{Bounce, Usage};
use virtq::gpu::{Pixel, Point, Rect, Scanout, Size};
use virtq::wire::gpu::Header;
use virtq::{Error, Gpu, GpuError, Platform, Spin, Wait};
use virtq_emu::faults::Fault;
use virtq_emu::{Attached, GpuDevice, Interface, Machine, Model};
use virtq_tests::TrackingPlatform;

const MAIN: Scanout = Scanout(0);

/// The buffers of the two queues' commands.
const OTHERS: usize = 2;

fn open_with_frame(device: &Attached<GpuDevice>, platform: impl Platform) -> Gpu {
    let mut gpu = Gpu::new(device.transport(), platform).unwrap();
    gpu.fit(MAIN, Spin).unwrap();
    gpu.flush(Spin).unwrap();
    gpu
}

#[test]
fn damage_is_cleaned_from_a_cache_and_bounced() {
    let machine = Machine::new();
    let device = machine.attach_mmio(GpuDevice::new(100, 20));
    let cached = TrackingPlatform::new(&machine).with_noncoherent_cache(32);
    let check = |mut gpu: Gpu| {
        let mut canvas = gpu.canvas(MAIN).unwrap();
        canvas.pixels_mut().fill(Pixel::rgb(0, 0, 0));
        canvas.set_damage(Rect::default());
        canvas.fill(Rect::new(33, 3, 41, 5), Pixel::rgb(1, 2, 3));
        let drawn = canvas.pixels().to_vec();
        gpu.flush(Spin).unwrap();
        device.with(|host| assert!(host.screen(MAIN).unwrap().pixels() == drawn));
    };
    check(open_with_frame(&device, cached.clone()));
    check(open_with_frame(&device, Bounce(cached.clone())));
    assert_eq!(cached.live_count(), 0);
}

#[test]
fn a_frame_is_freed_only_once_the_host_has_destroyed_its_resource() {
    let machine = Machine::new();
    let (device, platform) =
        (machine.attach_mmio(GpuDevice::new(20, 20)), TrackingPlatform::new(&machine));
    let mut gpu = open_with_frame(&device, platform.clone());
    let frames = || platform.live_count_for(Usage::Buffer) - OTHERS;
    gpu.turn_off(MAIN).unwrap();

    // The scanout is turned off, and then the host fails to destroy the resource.
    device.with(|host| host.fail(Header::ERR_UNSPEC, 1));
    assert_eq!(gpu.flush(Spin), Err(GpuError::Refused(Header::ERR_UNSPEC).into()));
    assert_eq!(frames(), 1);
    assert_eq!(gpu.flush(Spin.until(|| true)), Err(Error::TimedOut));
    assert_eq!(frames(), 1);
    gpu.flush(Spin).unwrap();
    assert_eq!((frames(), device.with(|host| host.resource_count())), (0, 0));
}

#[test]
fn a_flush_may_be_dropped_or_forgotten_at_any_step() {
    let machine = Machine::new();
    let (device, platform) =
        (machine.attach_mmio(GpuDevice::new(20, 20)), TrackingPlatform::new(&machine));
    for (polls, forgets) in (0..8).flat_map(|polls| [(polls, false), (polls, true)]) {
        let mut gpu = open_with_frame(&device, platform.clone());
        gpu.set_size(MAIN, Size::new(30, 30)).unwrap();
        let mut flush = Box::pin(gpu.flush_async());
        (0..polls).any(|_| flush.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
        if forgets {
            std::mem::forget(flush)
        } else {
            drop(flush)
        }
        gpu.turn_off(MAIN).unwrap();
        assert!(
            platform.live_count_for(Usage::Buffer) - OTHERS
                >= device.with(|host| host.resource_count())
        );
        drop(gpu);
        assert_eq!((platform.live_count(), device.with(|host| host.resource_count())), (0, 0));
    }
    device.assert_no_violations();
}

#[test]
fn frames_stay_allocated_while_the_reset_is_unconfirmed() {
    let machine = Machine::new();
    let model = Model::new(Interface::Mmio)
        .without(virtq::Features::RING_RESET)
        .personality(Fault::EndlessReset);
    let (device, platform) =
        (machine.attach(GpuDevice::new(20, 20), model), TrackingPlatform::new(&machine));
    let mut gpu = open_with_frame(&device, platform.clone());
    gpu.show_cursor(MAIN, Point::default()).unwrap();
    drop(gpu);
    assert_eq!(platform.live_count_for(Usage::Buffer), 2, "the scanout's frame and the cursor's");
}
