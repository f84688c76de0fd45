//! A canvas as an `embedded-graphics` target.

use embedded_graphics_core::pixelcolor::{Rgb888, RgbColor};
use embedded_graphics_core::prelude::{self as eg, DrawTarget, OriginDimensions};
use embedded_graphics_core::primitives::Rectangle;

use super::canvas::Canvas;
use crate::wire::gpu::{Pixel, Rect};

impl From<Rgb888> for Pixel {
    #[inline]
    fn from(color: Rgb888) -> Self {
        Self::rgb(color.r(), color.g(), color.b())
    }
}

impl OriginDimensions for Canvas<'_> {
    fn size(&self) -> eg::Size {
        eg::Size::new(self.size.width, self.size.height)
    }
}

/// ```
/// use embedded_graphics_core::{pixelcolor::Rgb888, prelude::*, primitives::Rectangle};
/// use virtq::{Spin, gpu::Scanout};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::GpuDevice::new(64, 48));
/// # let mut gpu = virtq::Gpu::new(device.transport(), machine.platform())?;
///
/// let mut canvas = gpu.fit(Scanout(0), Spin)?;
/// let Ok(()) = canvas.fill_solid(&Rectangle::new(Point::new(-4, -4), Size::new(8, 8)), Rgb888::RED);
/// gpu.flush(Spin)?;
/// # device.with(|host| assert_eq!(host.screen(Scanout(0)).unwrap()[(3, 3)], Rgb888::RED.into()));
/// # Ok::<(), virtq::Error>(())
/// ```
impl DrawTarget for Canvas<'_> {
    type Color = Rgb888;
    type Error = !;

    fn draw_iter<I>(&mut self, pixels: I) -> Result<(), !>
    where
        I: IntoIterator<Item = eg::Pixel<Rgb888>>,
    {
        for eg::Pixel(point, color) in pixels {
            // A negative number wraps to a coordinate outside any canvas.
            self.set(point.x as u32, point.y as u32, color.into());
        }
        Ok(())
    }

    fn fill_contiguous<I>(&mut self, area: &Rectangle, colors: I) -> Result<(), !>
    where
        I: IntoIterator<Item = Rgb888>,
    {
        let [above, left] = [area.top_left.y, area.top_left.x].map(clipped_len);
        let width = u64::from(area.size.width);
        let mut colors = colors.into_iter();
        // How many colours are for pixels off the canvas, before the next row's.
        let mut skip_count = u64::from(above) * width + u64::from(left);
        for row in self.rows_mut(clip(area)) {
            while skip_count != 0 {
                let count = usize::try_from(skip_count).unwrap_or(usize::MAX);
                let Some(_) = colors.nth(count - 1) else { return Ok(()) };
                skip_count -= count as u64;
            }
            skip_count = width - row.len() as u64;
            for pixel in row {
                let Some(color) = colors.next() else { return Ok(()) };
                *pixel = color.into();
            }
        }
        Ok(())
    }

    fn fill_solid(&mut self, area: &Rectangle, color: Rgb888) -> Result<(), !> {
        self.fill(clip(area), color.into());
        Ok(())
    }
}

/// How many pixels lie before the canvas's edge, from `start` on.
fn clipped_len(start: i32) -> u32 {
    start.min(0).unsigned_abs()
}

/// The part of `area` that is not above or left of the canvas. `Rectangle::intersection` would
/// overflow on a very large one.
fn clip(&Rectangle { top_left: eg::Point { x, y }, size }: &Rectangle) -> Rect {
    let (width, height) =
        (size.width.saturating_sub(clipped_len(x)), size.height.saturating_sub(clipped_len(y)));
    Rect::new(x.max(0) as u32, y.max(0) as u32, width, height)
}
