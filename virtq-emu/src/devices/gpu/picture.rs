//! Pixels on the host.

use std::fmt;
use std::ops::Index;

use virtq::wire::gpu::{Pixel, Point, Rect, ResourceCreate2d, Size};

/// What a screen or a cursor shows. Index it with `(x, y)`.
#[derive(Clone, PartialEq, Eq)]
pub struct Picture {
    size: Size,
    pixels: Vec<Pixel>,
}

/// A cursor that is visible.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// Its image, as of the last update.
    pub image: Picture,
    /// The pixel that points.
    pub hot_spot: Point,
    /// Where it is.
    pub position: Point,
}

impl Picture {
    /// `size` is not empty, and has been charged to the memory limit.
    pub(super) fn new(size: Size, pixel: Pixel) -> Self {
        Self { size, pixels: vec![pixel; size.width as usize * size.height as usize] }
    }

    /// Its width and height.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Every pixel, row after row. Those of a format with no alpha are opaque.
    pub fn pixels(&self) -> &[Pixel] {
        &self.pixels
    }

    /// The rows of an area that fits.
    pub(super) fn rows_mut(&mut self, area: Rect) -> impl Iterator<Item = &mut [Pixel]> {
        let rows = self.pixels.chunks_exact_mut(self.size.width as usize).skip(area.y as usize);
        rows.take(area.height as usize)
            .map(move |row| &mut row[area.x as usize..][..area.width as usize])
    }

    /// Copies `area` of `source`, where this picture is its `view`.
    pub(super) fn copy_area(&mut self, source: &mut Self, view: Rect, area: Rect) {
        let area = area.intersection(view);
        if !area.is_empty() {
            let destination = Rect { x: area.x - view.x, y: area.y - view.y, ..area };
            self.rows_mut(destination)
                .zip(source.rows_mut(area))
                .for_each(|(to, from)| to.copy_from_slice(from));
        }
    }
}

impl Index<(u32, u32)> for Picture {
    type Output = Pixel;

    #[track_caller]
    fn index(&self, (x, y): (u32, u32)) -> &Pixel {
        assert!(Rect::new(x, y, 1, 1).is_within(self.size), "({x}, {y}) is outside {self:?}");
        &self.pixels[(y * self.size.width + x) as usize]
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picture({})", self.size)
    }
}

/// Converts bytes in a resource's format to pixels, in place.
pub(super) type PixelConverter = fn(&mut [Pixel]);

#[inline(always)]
fn convert(pixels: &mut [Pixel], read: impl Fn([u8; 4]) -> Pixel) {
    pixels.iter_mut().for_each(|pixel| *pixel = read(zerocopy::transmute!(*pixel)));
}

pub(super) fn find_converter(format: u32) -> Option<PixelConverter> {
    Some(match format {
        ResourceCreate2d::B8G8R8A8_UNORM => {
            |row| convert(row, |[b, g, r, a]| Pixel::rgba(r, g, b, a))
        }
        ResourceCreate2d::B8G8R8X8_UNORM => |row| convert(row, |[b, g, r, _]| Pixel::rgb(r, g, b)),
        ResourceCreate2d::A8R8G8B8_UNORM => {
            |row| convert(row, |[a, r, g, b]| Pixel::rgba(r, g, b, a))
        }
        ResourceCreate2d::X8R8G8B8_UNORM => |row| convert(row, |[_, r, g, b]| Pixel::rgb(r, g, b)),
        ResourceCreate2d::R8G8B8A8_UNORM => {
            |row| convert(row, |[r, g, b, a]| Pixel::rgba(r, g, b, a))
        }
        ResourceCreate2d::X8B8G8R8_UNORM => |row| convert(row, |[_, b, g, r]| Pixel::rgb(r, g, b)),
        ResourceCreate2d::A8B8G8R8_UNORM => {
            |row| convert(row, |[a, b, g, r]| Pixel::rgba(r, g, b, a))
        }
        ResourceCreate2d::R8G8B8X8_UNORM => |row| convert(row, |[r, g, b, _]| Pixel::rgb(r, g, b)),
        _ => return None,
    })
}
