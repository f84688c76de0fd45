//! The display driver.

use std::assert_matches;
use std::pin::pin;

use embedded_graphics_core::pixelcolor::Rgb888;
use embedded_graphics_core::prelude::{self as eg, DrawTarget};
use embedded_graphics_core::primitives::Rectangle;
use virtq::dma::Bounce;
use virtq::gpu::{Canvas, Pixel, Point, Rect, Scanout, Size};
use virtq::wire::gpu::Header;
use virtq::{Error, Gpu, GpuError, Options};
use virtq_emu::faults::Fault;
use virtq_emu::{GpuDevice, Interface, Model, Personality};
use virtq_tests::{Fixture, Task, default_timeout, expire_after, for_each_model};

pub const MAIN: Scanout = Scanout(0);
pub const RED: Pixel = Pixel::rgb(255, 0, 0);
const TEAL: Pixel = Pixel::rgb(1, 128, 160);
const BLACK: Pixel = Pixel::rgb(0, 0, 0);

pub fn two_monitors() -> GpuDevice {
    GpuDevice::new(40, 24).with_monitor(16, 20)
}

/// The pixels of `canvas` as the host displays them, without alpha.
fn to_opaque_pixels(canvas: &Canvas<'_>) -> Vec<Pixel> {
    let colours = canvas.pixels().iter().map(|pixel| pixel.to_rgba());
    colours.map(|[red, green, blue, _]| Pixel::rgb(red, green, blue)).collect()
}

fn open_gpu(fixture: &Fixture<GpuDevice>) -> Gpu {
    Gpu::new(fixture.device.transport(), fixture.machine.platform()).unwrap()
}

/// A driver that displays a red frame.
fn open_with_red_frame(fixture: &Fixture<GpuDevice>) -> Gpu {
    let mut gpu = open_gpu(fixture);
    gpu.fit(MAIN, default_timeout()).unwrap().pixels_mut().fill(RED);
    gpu.flush(default_timeout()).unwrap();
    gpu
}

fn read_pixel(fixture: &Fixture<GpuDevice>, x: u32, y: u32) -> Pixel {
    fixture.device.with(|host| host.screen(MAIN).unwrap()[(x, y)])
}

fn get_transferred_bytes(fixture: &Fixture<GpuDevice>) -> u64 {
    fixture.device.with(|host| host.transferred())
}

#[track_caller]
pub fn assert_shows(fixture: &Fixture<GpuDevice>, gpu: &mut Gpu, scanout: Scanout) {
    let drawn = gpu.canvas(scanout).ok().map(|canvas| (canvas.size(), to_opaque_pixels(&canvas)));
    let shown = fixture
        .device
        .with(|host| host.screen(scanout).map(|screen| (screen.size(), screen.pixels().to_vec())));
    assert!(drawn == shown, "scanout {scanout} shows another picture");
}

fn poll_until_ready<T>(
    fixture: &Fixture<GpuDevice>,
    mut attempt: impl FnMut() -> Result<Option<T>, Error>,
) -> T {
    let mut attempts = (0..1000).filter_map(|_| {
        fixture.device.step();
        attempt().unwrap()
    });
    attempts.next().unwrap()
}

#[test]
fn each_way_of_waiting_draws_and_follows_a_resize() {
    for_each_model(two_monitors, |fixture| {
        let mut gpu = open_with_red_frame(fixture);
        fixture.route_interrupts(gpu.device());
        assert_eq!(gpu.scanouts().len(), 2);
        assert_eq!(gpu.monitor(Scanout(1), default_timeout()), Ok(Some(Rect::new(40, 0, 16, 20))));
        for (style, [width, height]) in [[48, 20], [17, 33], [32, 32]].into_iter().enumerate() {
            assert_eq!(gpu.has_changed(), Ok(false));
            fixture.device.with(|host| host.resize(MAIN, width, height));
            let draw = |mut canvas: Canvas<'_>| canvas.set(width - 1, height - 1, TEAL);
            match style {
                0 => {
                    assert_eq!(gpu.has_changed(), Ok(true));
                    poll_until_ready(fixture, || Ok(gpu.try_fit(MAIN)?.map(draw)));
                    poll_until_ready(fixture, || gpu.try_flush());
                }
                1 => {
                    gpu.wait_for_change(fixture.halt()).unwrap();
                    draw(gpu.fit(MAIN, fixture.halt()).unwrap());
                    gpu.flush(fixture.halt()).unwrap();
                }
                _ => fixture.block_on(async {
                    gpu.wait_for_change_async().await.unwrap();
                    draw(gpu.fit_async(MAIN).await.unwrap());
                    gpu.flush_async().await.unwrap();
                }),
            }
            let corners = [(0, 0), (width - 1, height - 1), (width - 2, height - 1)];
            let third = if style == 2 || width > 40 || height > 24 { BLACK } else { RED };
            assert_eq!(corners.map(|(x, y)| read_pixel(fixture, x, y)), [RED, TEAL, third]);
            assert_shows(fixture, &mut gpu, MAIN);
            assert_eq!(fixture.device.with(|host| host.resource_count()), 1);
        }
    });
}

#[test]
fn a_resize_wakes_a_task_and_one_during_the_request_is_not_lost() {
    let fixture = Fixture::mmio(two_monitors());
    let mut gpu = open_with_red_frame(&fixture);
    fixture.route_interrupts(gpu.device());
    {
        let (task, mut change) = (Task::default(), pin!(gpu.wait_for_change_async()));
        assert!(task.poll(change.as_mut()).is_pending());
        fixture.device.with(|host| host.resize(MAIN, 20, 20));
        fixture.settle();
        assert!(task.is_woken() && task.poll(change).is_ready());
    }
    assert_eq!(gpu.try_monitor(MAIN), Ok(None));
    assert_eq!(gpu.has_changed(), Ok(true), "the caller has not seen the change");
    fixture.settle();
    fixture.device.with(|host| host.resize(MAIN, 30, 3));
    assert_eq!(gpu.fit(MAIN, default_timeout()).unwrap().size(), Size::new(30, 16));
}

#[test]
fn a_flush_sends_only_the_damage() {
    for_each_model(two_monitors, |fixture| {
        let mut gpu = open_with_red_frame(fixture);
        let (before, requests) =
            (get_transferred_bytes(fixture), fixture.device.counters().requests);
        gpu.fit(MAIN, default_timeout()).unwrap();
        gpu.flush(default_timeout()).unwrap();
        assert_eq!(fixture.device.counters().requests, requests);

        let mut canvas = gpu.canvas(MAIN).unwrap();
        canvas.pixels_mut().fill(TEAL);
        canvas.set_damage(Rect::new(37, 5, 100, 2));
        gpu.flush(default_timeout()).unwrap();
        assert_eq!(get_transferred_bytes(fixture) - before, 6);
        let around = [(37, 5), (39, 6), (36, 5), (37, 4), (37, 7)];
        assert_eq!(around.map(|(x, y)| read_pixel(fixture, x, y)), [TEAL, TEAL, RED, RED, RED]);
    });
}

#[test]
fn the_cursor_is_drawn_moved_and_hidden() {
    for_each_model(two_monitors, |fixture| {
        let mut gpu = open_gpu(fixture);
        let (side, translucent) = (Scanout(1), Pixel::rgba(1, 2, 3, 4));
        let cursor = || fixture.device.with(|host| host.cursor(side).cloned());
        gpu.move_cursor(side, Point::new(5, 6)).unwrap();
        gpu.show_cursor(side, Point::new(63, 1)).unwrap().set(2, 63, translucent);
        gpu.flush(default_timeout()).unwrap();
        let first = cursor().unwrap();
        assert_eq!((first.position, first.hot_spot), (Point::new(5, 6), Point::new(63, 1)));
        assert_eq!([first.image[(2, 63)], first.image[(3, 63)]], [translucent, Pixel::default()]);

        gpu.move_cursor(side, Point::new(-7, 8)).unwrap();
        gpu.flush(default_timeout()).unwrap();
        assert_eq!(
            (cursor().unwrap().position, get_transferred_bytes(fixture)),
            (Point::new(-7, 8), 64 * 64)
        );
        gpu.hide_cursor(side).unwrap();
        gpu.flush(default_timeout()).unwrap();
        assert_eq!(cursor(), None);
        gpu.show_cursor(side, Point::default()).unwrap();
        gpu.flush(default_timeout()).unwrap();
        assert_eq!(cursor().unwrap().image, first.image);
    });
}

/// Flushes are cut short and commands fail at random, between any other calls.
#[test]
fn after_any_calls_a_flush_shows_what_was_drawn() {
    let random = std::cell::RefCell::new(fastrand::Rng::with_seed(8));
    for_each_model(two_monitors, |fixture| {
        let random = &mut *random.borrow_mut();
        let mut gpu = match random.bool() {
            true => {
                Gpu::new(fixture.device.transport(), Bounce(fixture.machine.platform())).unwrap()
            }
            false => open_gpu(fixture),
        };
        let mut cursors = [None; 2];
        for _ in 0..400 {
            let scanout = Scanout(random.u8(..2));
            let [x, y, width, height] = [(); 4].map(|()| random.u32(..24));
            let (area, pixel) = (Rect::new(x, y, width, height), Pixel::rgb(random.u8(..), 1, 2));
            let cursor = &mut cursors[usize::from(scanout.0)];
            let outcome = match random.u8(..24) {
                0..4 => gpu.canvas(scanout).map(|mut canvas| canvas.fill(area, pixel)),
                4..7 => gpu.set_size(scanout, Size::new(x + 1, y + 1)).map(drop),
                7 => gpu.turn_off(scanout),
                8 => gpu.fit(scanout, expire_after(3)).map(drop),
                9 => gpu.show_cursor(scanout, Point::default()).map(|mut image| {
                    image.set(0, 0, pixel);
                    *cursor = Some(pixel);
                }),
                10 => gpu.hide_cursor(scanout).map(|()| *cursor = None),
                11 => {
                    fixture.device.with(|host| host.fail(Header::ERR_UNSPEC, random.usize(..4)));
                    Ok(())
                }
                12 => {
                    // Only one failure is ever due.
                    gpu.flush(default_timeout())
                        .or_else(|_| gpu.flush(default_timeout()))
                        .or_else(|_| gpu.flush(default_timeout()))
                        .unwrap();
                    for (scanout, cursor) in gpu.scanouts().zip(cursors) {
                        assert_shows(fixture, &mut gpu, scanout);
                        let tip =
                            fixture.device.with(|host| Some(host.cursor(scanout)?.image[(0, 0)]));
                        assert_eq!(tip, cursor);
                    }
                    assert!(
                        fixture.device.with(|host| host.resource_count()) <= 4,
                        "a frame was left behind"
                    );
                    Ok(())
                }
                _ => gpu.flush(expire_after(random.u32(1..6))),
            };
            match outcome {
                Ok(()) | Err(Error::TimedOut) => {}
                Err(Error::Gpu(
                    GpuError::Busy | GpuError::NoFrame(_) | GpuError::Refused(0x1200),
                )) => {}
                Err(error) => panic!("{error}"),
            }
        }
    });
}

#[test]
fn pixels_that_the_host_may_be_copying_cannot_be_borrowed() {
    let model = Model::new(Interface::Mmio).personality(Personality::from(Fault::Silence).after(6));
    let fixture = Fixture::new(two_monitors(), model);
    let mut gpu = open_with_red_frame(&fixture);
    gpu.canvas(MAIN).unwrap().set(0, 0, TEAL);
    let assert_busy = |gpu: &mut Gpu| {
        assert_eq!(gpu.canvas(MAIN).err(), Some(GpuError::Busy.into()));
        assert_eq!(gpu.set_size(MAIN, Size::new(1, 1)).err(), Some(GpuError::Busy.into()));
    };
    assert_eq!(gpu.flush(expire_after(50)), Err(Error::TimedOut));
    assert_busy(&mut gpu);
    assert!(Task::default().poll(pin!(gpu.flush_async())).is_pending());
    assert_busy(&mut gpu);
}

#[test]
fn pixels_can_be_borrowed_again_after_an_unfinished_flush() {
    let fixture = Fixture::mmio(two_monitors());
    let mut gpu = open_with_red_frame(&fixture);
    type Draw = fn(&mut Gpu) -> Result<Canvas<'_>, Error>;
    let draws: [Draw; 3] = [
        |gpu| gpu.canvas(MAIN),
        |gpu| gpu.set_size(MAIN, Size::new(40, 24)),
        |gpu| gpu.show_cursor(MAIN, Point::default()),
    ];
    for draw in draws {
        draw(&mut gpu).unwrap();
        gpu.flush(default_timeout()).unwrap();
        draw(&mut gpu).unwrap().set(0, 0, TEAL);
        assert_eq!(gpu.try_flush(), Ok(None));
        assert_eq!(draw(&mut gpu).err(), Some(GpuError::Busy.into()));
        fixture.device.step();
        draw(&mut gpu).unwrap();
    }
    gpu.flush(default_timeout()).unwrap();
    gpu.canvas(MAIN).unwrap().set(0, 0, TEAL);
    assert_eq!(gpu.try_flush(), Ok(None));
    assert!(gpu.try_fit(MAIN).unwrap().is_none());
    gpu.fit(MAIN, default_timeout()).unwrap().set(1, 0, TEAL);
    gpu.flush(default_timeout()).unwrap();
    assert_shows(&fixture, &mut gpu, MAIN);
}

#[test]
fn a_cursor_that_keeps_changing_blocks_no_other_command() {
    let fixture = Fixture::mmio(two_monitors());
    let mut gpu = open_with_red_frame(&fixture);
    gpu.canvas(MAIN).unwrap().set(0, 0, TEAL);
    for _ in 0..12 {
        gpu.show_cursor(MAIN, Point::default()).unwrap().set(0, 0, RED);
        gpu.try_flush().unwrap();
        fixture.device.step();
    }
    assert_eq!(read_pixel(&fixture, 0, 0), TEAL);
    assert!(fixture.device.with(|host| host.cursor(MAIN).is_some()));
}

#[test]
fn a_resize_is_not_lost_to_a_copy() {
    let fixture = Fixture::mmio(two_monitors());
    let mut gpu = open_with_red_frame(&fixture);
    fixture.device.with(|host| host.resize(MAIN, 20, 20));
    assert!(gpu.try_fit(MAIN).unwrap().is_none());
    gpu.canvas(MAIN).unwrap().set(0, 0, TEAL);
    fixture.device.step();
    assert_eq!(gpu.try_flush(), Ok(None));
    assert!(gpu.try_fit(MAIN).unwrap().is_none());
    assert_eq!(gpu.has_changed(), Ok(true));
}

#[test]
fn an_error_goes_to_the_call_that_it_is_about() {
    let fixture = Fixture::mmio(two_monitors());
    let mut gpu = open_with_red_frame(&fixture);
    gpu.canvas(MAIN).unwrap().set(0, 0, TEAL);
    fixture.device.with(|host| host.fail(Header::ERR_UNSPEC, 0));
    assert_eq!(gpu.try_flush(), Ok(None));
    fixture.device.with(|host| host.resize(Scanout(1), 20, 20));
    gpu.fit(Scanout(1), default_timeout()).unwrap();
    gpu.flush(default_timeout()).unwrap();
    assert_eq!(read_pixel(&fixture, 0, 0), TEAL);

    for (code, error) in [
        (0x1203, GpuError::Refused(0x1203).into()),
        (0, Error::BadReply),
        (0x1101, Error::BadReply),
    ] {
        gpu.canvas(MAIN).unwrap().set(0, 0, RED);
        fixture.device.with(|host| host.fail(code, 0));
        assert_eq!(gpu.flush(default_timeout()), Err(error));
    }
}

#[test]
fn an_invalid_monitor_fails_one_call_and_keeps_the_frame() {
    const MAX: u32 = u32::MAX;
    let fixture = Fixture::mmio(two_monitors());
    let mut gpu = open_with_red_frame(&fixture);
    let mut fit = |area| {
        fixture.device.with(|host| host.set_monitor(MAIN, area));
        assert!(gpu.monitor(Scanout(1), default_timeout()).is_ok());
        gpu.fit(MAIN, default_timeout()).unwrap_err()
    };
    for [x, y, width, height] in [
        [0, 0, 0, 9],
        [0, 0, MAX, MAX],
        [0, 0, 1 << 16, 1 << 16],
        [0, 0, 1 << 30, 1],
        [0, MAX, 9, 9],
    ] {
        let area = Rect::new(x, y, width, height);
        assert_eq!(fit(Some(area)), GpuError::BadMonitor(MAIN, area.size()).into());
    }
    assert_matches!(fit(Some(Rect::new(0, 0, 30_000, 30_000))), Error::OutOfMemory { .. });
    assert_eq!(fit(None), GpuError::NoMonitor(MAIN).into());
    assert_eq!(gpu.canvas(MAIN).unwrap().pixels(), [RED; 40 * 24]);
}

#[test]
fn invalid_arguments_are_reported_with_their_values() {
    let fixture = Fixture::mmio(two_monitors());
    let tiny = Gpu::with_options(
        fixture.device.transport(),
        fixture.machine.platform(),
        Options::new().queue_size(1),
    );
    assert_eq!(tiny.err(), Some(Error::QueueTooSmall { entries: 1, needed: 2 }));
    let mut gpu = open_gpu(&fixture);
    assert_eq!(
        gpu.fit(Scanout(2), default_timeout()).err(),
        Some(GpuError::NoScanout(Scanout(2)).into())
    );
    assert_eq!(gpu.canvas(MAIN).err(), Some(GpuError::NoFrame(MAIN).into()));
    for size in [Size::new(0, 1), Size::new(1 << 15, 1 << 15)] {
        assert_eq!(gpu.set_size(MAIN, size).err(), Some(GpuError::BadSize(size).into()));
    }
    for spot in [Point::new(64, 0), Point::new(0, -1)] {
        assert_eq!(gpu.show_cursor(MAIN, spot).err(), Some(GpuError::BadHotSpot(spot).into()));
    }
}

#[test]
fn a_host_out_of_memory_keeps_the_old_frame_until_one_fits() {
    let fixture = Fixture::mmio(two_monitors().with_memory_limit(16 << 10));
    let mut gpu = open_with_red_frame(&fixture);
    // The host runs out as it makes the first resource, and as it shows the second.
    for side in [100, 45] {
        gpu.set_size(MAIN, Size::new(side, side)).unwrap();
        assert_eq!(gpu.flush(default_timeout()), Err(GpuError::HostMemory.into()));
        assert_eq!(read_pixel(&fixture, 39, 23), RED);
    }
    gpu.set_size(MAIN, Size::new(20, 20)).unwrap();
    gpu.flush(default_timeout()).unwrap();
    assert_shows(&fixture, &mut gpu, MAIN);
    fixture.device.assert_no_violations();
}

#[test]
fn a_frame_is_freed_although_the_host_cannot_allocate_the_cursor() {
    let fixture = Fixture::mmio(two_monitors().with_memory_limit(20 << 10));
    let mut gpu = open_with_red_frame(&fixture);
    gpu.show_cursor(MAIN, Point::default()).unwrap();
    assert_eq!(gpu.flush(default_timeout()), Err(GpuError::HostMemory.into()));
    gpu.turn_off(MAIN).unwrap();
    gpu.flush(default_timeout()).unwrap();
    assert!(fixture.device.with(|host| host.cursor(MAIN).is_some()));
}

#[test]
fn the_fast_fills_agree_with_drawing_pixel_by_pixel() {
    let fixture = Fixture::mmio(two_monitors());
    let (mut gpu, mut random) = (open_gpu(&fixture), fastrand::Rng::with_seed(9));
    let shade = |number: u32| Rgb888::new(number as u8, (number >> 8) as u8, 7);
    gpu.set_size(MAIN, Size::new(9, 7)).unwrap();
    gpu.set_size(Scanout(1), Size::new(9, 7)).unwrap();
    for _ in 0..400 {
        let [x, y] = [(); 2].map(|()| random.i32(-12..12));
        let [width, height] = [(); 2].map(|()| random.u32(..20));
        let area = Rectangle::new(eg::Point::new(x, y), eg::Size::new(width, height));
        let (is_solid, first) = (random.bool(), random.u32(..9999));
        let count = if is_solid { width * height } else { random.u32(..400) };
        let colours =
            (first..first + count).map(|index| shade(if is_solid { first } else { index }));

        let mut fast = gpu.canvas(MAIN).unwrap();
        let Ok(()) = match is_solid {
            true => fast.fill_solid(&area, shade(first)),
            false => fast.fill_contiguous(&area, colours.clone()),
        };
        let fast = fast.pixels().to_vec();
        let points = (0..height as i32).flat_map(|row| {
            (0..width as i32).map(move |column| eg::Point::new(x + column, y + row))
        });
        let mut slow = gpu.canvas(Scanout(1)).unwrap();
        let Ok(()) =
            slow.draw_iter(points.zip(colours).map(|(point, colour)| eg::Pixel(point, colour)));
        assert_eq!(fast, slow.pixels(), "{area:?}");
        gpu.flush(default_timeout()).unwrap();
        gpu.scanouts().for_each(|scanout| assert_shows(&fixture, &mut gpu, scanout));
    }

    let huge =
        Rectangle::new(eg::Point::new(i32::MIN, i32::MIN), eg::Size::new(u32::MAX, u32::MAX));
    let mut canvas = gpu.canvas(MAIN).unwrap();
    let Ok(()) = canvas.fill_solid(&huge, Rgb888::new(255, 0, 0));
    let Ok(()) = canvas.fill_contiguous(&huge, [shade(1); 9]);
    assert_eq!(canvas.pixels(), [RED; 63]);
}
