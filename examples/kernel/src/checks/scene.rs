//! What the display's checks draw. `cargo xtask qemu` includes this file too, and draws the same on
//! a plain array, one pixel at a time, to know what QEMU should show.

use embedded_graphics::mono_font::{MonoFont, MonoTextStyle, ascii};
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::*;
use embedded_graphics::primitives::{
    Circle, PrimitiveStyle, Rectangle, RoundedRectangle, Triangle,
};
use embedded_graphics::text::{Baseline, Text};

pub trait Target: DrawTarget<Color = Rgb888, Error = !> {}

impl<T: DrawTarget<Color = Rgb888, Error = !>> Target for T {}

const PAPER: Rgb888 = Rgb888::new(0xee, 0xf2, 0xf7);
const MIST: Rgb888 = Rgb888::new(0x93, 0xa4, 0xbd);
const SLATE: Rgb888 = Rgb888::new(0x35, 0x44, 0x63);
const AMBER: Rgb888 = Rgb888::new(0xff, 0xb4, 0x3c);
const TEAL: Rgb888 = Rgb888::new(0x2e, 0xc8, 0xb0);

/// All that [`badge`] draws on.
pub const BADGE: Rectangle = Rectangle::new(Point::new(40, 236), Size::new(163, 29));

pub const HOT_SPOT: Point = Point::new(1, 2);

/// The whole screen, for any size.
pub fn picture(screen: &mut impl Target) {
    let Size { width, height } = screen.bounding_box().size;
    for y in 0..height {
        let shade = (y * 24 / height) as u8;
        let row = Rectangle::new(Point::new(0, y as i32), Size::new(width, 1));
        let Ok(()) =
            screen.fill_solid(&row, Rgb888::new(12 + shade / 2, 18 + shade, 36 + 2 * shade));
    }
    text(&mut Zoom(screen), "virtq", Point::new(8, 6), &ascii::FONT_9X15_BOLD, PAPER);
    text(screen, "virtio drivers for kernels", Point::new(42, 122), &ascii::FONT_10X20, AMBER);
    let notes = "safe, with no heap\nsplit and packed rings\nany byte order";
    text(screen, notes, Point::new(42, 160), &ascii::FONT_9X18, MIST);
    ring(screen, Point::new(width as i32 - 160, 155));

    // Red, green and blue each get a ramp, so that no two could be swapped unseen.
    let ramps = Rectangle::new(Point::new(40, height as i32 - 58), Size::new(width - 80, 24));
    let Ok(()) = screen.fill_contiguous(
        &ramps,
        (0..3).flat_map(|channel| {
            (0..8).flat_map(|_| 0..ramps.size.width).map(move |x| {
                let mut parts = [24, 32, 48];
                parts[channel] = 64 + (x * 192 / ramps.size.width) as u8;
                Rgb888::new(parts[0], parts[1], parts[2])
            })
        }),
    );
}

/// A ring of twelve descriptors: some used, some available, and the rest free.
fn ring(screen: &mut impl Target, centre: Point) {
    const SINES: [i32; 12] = [0, 45, 78, 90, 78, 45, 0, -45, -78, -90, -78, -45];
    let Ok(()) = Circle::with_center(centre, 180)
        .into_styled(PrimitiveStyle::with_stroke(SLATE, 3))
        .draw(screen);
    for slot in 0..12 {
        let position = centre + Point::new(SINES[slot], -SINES[(slot + 3) % 12]);
        let style = PrimitiveStyle::with_fill([TEAL, AMBER, SLATE][slot / 4]);
        let Ok(()) = Circle::with_center(position, 32).into_styled(style).draw(screen);
    }
    text(screen, "used", centre - Point::new(18, 27), &ascii::FONT_9X18, TEAL);
    text(screen, "available", centre - Point::new(40, 9), &ascii::FONT_9X18, AMBER);
    text(screen, "free", centre - Point::new(18, -9), &ascii::FONT_9X18, MIST);
}

pub fn badge(screen: &mut impl Target) {
    let shape = RoundedRectangle::with_equal_corners(BADGE, Size::new(8, 8));
    let Ok(()) = shape.into_styled(PrimitiveStyle::with_fill(TEAL)).draw(screen);
    let ink = Rgb888::new(12, 18, 36);
    text(screen, "a partial flush", BADGE.top_left + Point::new(14, 5), &ascii::FONT_9X18, ink);
}

/// A frame around the badge, which touches it on every side.
pub fn outline(screen: &mut impl Target) {
    let Ok(()) = BADGE.offset(1).into_styled(PrimitiveStyle::with_stroke(AMBER, 1)).draw(screen);
}

pub fn arrow(cursor: &mut impl Target) {
    let arrow = Triangle::new(HOT_SPOT, Point::new(1, 30), Point::new(21, 22));
    let Ok(()) = arrow.into_styled(PrimitiveStyle::with_fill(AMBER)).draw(cursor);
}

fn text(screen: &mut impl Target, text: &str, corner: Point, font: &MonoFont, color: Rgb888) {
    let Ok(_) = Text::with_baseline(text, corner, MonoTextStyle::new(font, color), Baseline::Top)
        .draw(screen);
}

/// Draws five times as large.
struct Zoom<'a, T>(&'a mut T);

impl<T: Target> Dimensions for Zoom<'_, T> {
    fn bounding_box(&self) -> Rectangle {
        self.0.bounding_box()
    }
}

impl<T: Target> DrawTarget for Zoom<'_, T> {
    type Color = Rgb888;
    type Error = !;

    fn draw_iter<I: IntoIterator<Item = Pixel<Rgb888>>>(&mut self, pixels: I) -> Result<(), !> {
        pixels.into_iter().try_for_each(|Pixel(point, color)| {
            self.0.fill_solid(&Rectangle::new(point * 5, Size::new_equal(5)), color)
        })
    }
}
