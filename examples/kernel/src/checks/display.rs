//! The display. At each `screen` line, the host looks at what QEMU shows.

use virtq::dma::AnyPlatform;
use virtq::gpu::{Point, Scanout};
use virtq::{AnyTransport, Error, Gpu, Halt, Spin};

use super::{Check, attach, repeat_until_interrupted, scene};
use crate::{arch, console, interrupts};

pub const CHECKS: &[Check] = &[check_driver];

const MAIN: Scanout = Scanout(0);

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut gpu = Gpu::new(transport, platform)?;
    attach(gpu.device());
    println!("scanouts: {}", gpu.scanouts().len());
    assert_eq!(gpu.monitor(Scanout(1), Spin)?, None);

    scene::picture(&mut gpu.fit(MAIN, Spin)?);
    gpu.flush(Spin)?;
    announce_screen("picture");

    // The outline is in memory too, and must not reach the screen with the badge.
    let mut canvas = gpu.canvas(MAIN)?;
    scene::badge(&mut canvas);
    let badge = canvas.damage();
    scene::outline(&mut canvas);
    let outline = canvas.damage();
    canvas.set_damage(badge);
    while gpu.try_flush()?.is_none() {}
    announce_screen("badge");

    repeat_until_interrupted(|| {
        gpu.canvas(MAIN)?.set_damage(outline);
        gpu.flush(Halt(arch::sleep))
    })?;
    announce_screen("outline");

    scene::arrow(&mut gpu.show_cursor(MAIN, Point::new(scene::HOT_SPOT.x, scene::HOT_SPOT.y))?);
    for position in [Point::new(300, 200), Point::new(310, 190)] {
        gpu.move_cursor(MAIN, position)?;
        gpu.flush(Halt(arch::sleep))?;
    }
    announce_screen("cursor");
    gpu.hide_cursor(MAIN)?;

    assert!(!gpu.has_changed()?);
    println!("screen: waiting for a resize");
    interrupts::block_on(async {
        gpu.wait_for_change_async().await?;
        scene::picture(&mut gpu.fit_async(MAIN).await?);
        gpu.flush_async().await
    })?;
    assert!(!gpu.has_changed()?);
    announce_screen("resized");

    // A second output, which has no monitor.
    scene::picture(&mut gpu.set_size(Scanout(1), virtq::gpu::Size::new(200, 100))?);
    gpu.turn_off(MAIN)?;
    gpu.flush(Spin)?;
    announce_screen("second");
    Ok(())
}

fn announce_screen(what: &str) {
    println!("screen: {what}");
    console::wait_for_host();
}
