//! Scaling absolute positions to a screen.

use crate::wire::input::AxisInfo;

impl AxisInfo {
    /// Scales `position` to `0..pixels`, whatever range the device reports. It returns 0 if `pixels`
    /// is 0.
    ///
    /// ```
    /// let axis = virtq::input::AxisInfo { max: 32767, ..Default::default() };
    /// assert_eq!([-5, 16384, 40000].map(|value| axis.scale(value, 640)), [0, 320, 639]);
    /// ```
    pub fn scale(&self, position: i32, pixels: u32) -> u32 {
        let max = self.max.max(self.min);
        let offset = position.min(max).max(self.min).abs_diff(self.min);
        (u64::from(offset) * u64::from(pixels) / (u64::from(max.abs_diff(self.min)) + 1)) as u32
    }
}
