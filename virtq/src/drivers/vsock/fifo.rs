//! A ring buffer of bytes in private memory.

use crate::Error;
use crate::dma::{AnyPlatform, PlatformBox};
use crate::drivers::support::copy;

/// The default has a capacity of 0.
#[derive(Default)]
pub(super) struct Fifo {
    bytes: Option<PlatformBox<[u8]>>,
    start: usize,
    pub len: usize,
}

impl Fifo {
    pub fn new(platform: &AnyPlatform, capacity: usize) -> Result<Self, Error> {
        Ok(Self { bytes: Some(PlatformBox::slice(platform, capacity, |_| 0)?), start: 0, len: 0 })
    }

    /// Appends as much of `data` as fits, and returns that length.
    pub fn push(&mut self, data: &[u8]) -> usize {
        let bytes = self.bytes.as_deref_mut().unwrap_or_default();
        let data = data.get(..bytes.len() - self.len).unwrap_or(data);
        let end = self.start + self.len;
        let end = end.checked_sub(bytes.len()).unwrap_or(end);
        let first_len = copy(&mut bytes[end..], data);
        copy(bytes, &data[first_len..]);
        self.len += data.len();
        data.len()
    }

    /// Moves the oldest bytes to `data`, and returns their count.
    pub fn pop(&mut self, data: &mut [u8]) -> usize {
        let bytes = self.bytes.as_deref().unwrap_or_default();
        let len = data.len().min(self.len);
        let first_len = copy(&mut data[..len], &bytes[self.start..]);
        let wrapped_len = copy(&mut data[first_len..len], bytes);
        self.start = if wrapped_len == 0 { self.start + first_len } else { wrapped_len };
        self.len -= len;
        len
    }
}
