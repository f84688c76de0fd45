//! Clipping and damage tracking.

use crate::wire::gpu::Rect;

impl Rect {
    /// The pixels that are in both. If there are none, it is the default.
    ///
    /// ```
    /// use virtq::gpu::{Rect, Size};
    ///
    /// let screen = Rect::from(Size::new(640, 480));
    /// assert_eq!(Rect::new(600, 0, u32::MAX, 9).intersection(screen), Rect::new(600, 0, 40, 9));
    /// ```
    #[inline]
    pub fn intersection(self, other: Self) -> Self {
        let overlap = self.combine(other, u32::max, u32::min);
        if overlap.is_empty() { Self::default() } else { overlap }
    }

    /// The smallest rectangle that contains the pixels of both.
    #[inline]
    pub fn bounding_box(self, other: Self) -> Self {
        match (self.is_empty(), other.is_empty()) {
            (true, _) => other,
            (_, true) => self,
            _ => self.combine(other, u32::min, u32::max),
        }
    }

    #[inline(always)]
    fn combine(self, other: Self, start: fn(u32, u32) -> u32, end: fn(u32, u32) -> u32) -> Self {
        let (x, y) = (start(self.x, other.x), start(self.y, other.y));
        let right = end(self.x.saturating_add(self.width), other.x.saturating_add(other.width));
        let bottom = end(self.y.saturating_add(self.height), other.y.saturating_add(other.height));
        Self::new(x, y, right.saturating_sub(x), bottom.saturating_sub(y))
    }
}
