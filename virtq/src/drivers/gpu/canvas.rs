//! Drawing, with damage tracking.

use core::{fmt, iter, mem};

use crate::wire::gpu::{Pixel, Rect, Size};

/// A frame or a cursor's image, borrowed from a [`Gpu`](super::Gpu).
///
/// Drawing is clipped to the canvas. It adds to the [damage](Self::damage), which is all that the
/// next flush sends.
///
/// ```
/// use virtq::gpu::{Pixel, Rect, Scanout, Size};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::GpuDevice::new(640, 480));
/// # let mut gpu = virtq::Gpu::new(device.transport(), machine.platform())?;
///
/// let mut canvas = gpu.set_size(Scanout(0), Size::new(320, 200))?;
/// for (shade, row) in (0..).zip(canvas.rows_mut(Rect::new(300, 0, 64, 64))) {
///     row.fill(Pixel::rgb(0, 0, shade));
/// }
/// assert_eq!(canvas.damage(), Rect::new(300, 0, 20, 64));
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Canvas<'a> {
    pub(super) pixels: &'a mut [Pixel],
    /// It is not empty, and its area is `pixels.len()`.
    pub(super) size: Size,
    pub(super) damage: &'a mut Rect,
}

impl Canvas<'_> {
    /// Its width and height.
    #[inline]
    pub fn size(&self) -> Size {
        self.size
    }

    /// The rectangle that covers it.
    #[inline]
    pub fn bounds(&self) -> Rect {
        self.size.into()
    }

    /// Paints one pixel.
    #[inline]
    pub fn set(&mut self, x: u32, y: u32, pixel: Pixel) {
        if x < self.size.width
            && y < self.size.height
            && let Some(target) = self.pixels.get_mut((y * self.size.width + x) as usize)
        {
            *target = pixel;
            *self.damage = self.damage.bounding_box(Rect::new(x, y, 1, 1));
        }
    }

    /// Paints an area in one colour.
    pub fn fill(&mut self, area: Rect, pixel: Pixel) {
        self.rows_mut(area).for_each(|row| row.fill(pixel));
    }

    /// The rows of an area, from the top.
    #[inline]
    pub fn rows_mut(&mut self, area: Rect) -> impl Iterator<Item = &mut [Pixel]> {
        let area = area.intersection(self.bounds());
        *self.damage = self.damage.bounding_box(area);
        let (stride, start) = (self.size.width as usize, area.x as usize);
        let rows = area.y as usize * stride..(area.y + area.height) as usize * stride;
        let mut pixels = self.pixels.get_mut(rows).unwrap_or_default();
        // `chunks_mut` would link a panic.
        iter::from_fn(move || {
            let row;
            (row, pixels) = mem::take(&mut pixels).split_at_mut_checked(stride)?;
            row.get_mut(start..start + area.width as usize)
        })
    }

    /// Every pixel, row after row, with no gaps.
    pub fn pixels(&self) -> &[Pixel] {
        self.pixels
    }

    /// As [`pixels`](Self::pixels), for a renderer of your own. It damages the whole canvas, until
    /// [`set_damage`](Self::set_damage) narrows that.
    pub fn pixels_mut(&mut self) -> &mut [Pixel] {
        *self.damage = self.bounds();
        self.pixels
    }

    /// The smallest area that covers all the drawing since the last flush.
    pub fn damage(&self) -> Rect {
        *self.damage
    }

    /// Makes the next flush send `area` instead of the damage so far. A canvas's first flush sends
    /// all of it, whatever `area` is.
    pub fn set_damage(&mut self, area: Rect) {
        *self.damage = area.intersection(self.bounds());
    }
}

impl fmt::Debug for Canvas<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Canvas({}, with damage of {})", self.size, self.damage)
    }
}
