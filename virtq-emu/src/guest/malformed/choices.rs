//! The source of a generator's decisions.

use std::ops::RangeInclusive;

use arbitrary::Unstructured;
use fastrand::Rng;

/// Fuzz bytes, or a random number generator. Once the bytes run out, every choice is the first
/// option, so callers list the most ordinary one first.
pub(super) enum Choices<'a> {
    Bytes(Unstructured<'a>),
    Random(Rng),
}

impl<'a> Choices<'a> {
    pub(super) fn from_bytes(bytes: &'a [u8]) -> Self {
        Self::Bytes(Unstructured::new(bytes))
    }

    pub(super) fn from_seed(seed: u64) -> Self {
        Self::Random(Rng::with_seed(seed))
    }

    pub(super) fn choose_u16(&mut self, range: RangeInclusive<u16>) -> u16 {
        match self {
            Self::Bytes(bytes) => bytes.int_in_range(range.clone()).unwrap_or(*range.start()),
            Self::Random(rng) => rng.u16(range),
        }
    }

    pub(super) fn choose_u64(&mut self) -> u64 {
        (0..4).fold(0, |value, _| value << 16 | u64::from(self.choose_u16(0..=u16::MAX)))
    }

    /// Returns an index below `len`, which is from 1 to 65536.
    pub(super) fn choose_index(&mut self, len: usize) -> u16 {
        self.choose_u16(0..=(len - 1) as u16)
    }

    pub(super) fn choose<T: Clone>(&mut self, options: &[T]) -> T {
        options[usize::from(self.choose_index(options.len()))].clone()
    }

    /// Returns `true` once in `count` times.
    pub(super) fn choose_one_in(&mut self, count: u16) -> bool {
        self.choose_u16(1..=count) == count
    }

    /// Returns a distance past the first invalid value. It is often 0, which finds off-by-one checks.
    pub(super) fn choose_excess(&mut self) -> u16 {
        if self.choose_one_in(2) { self.choose_u16(0..=u16::MAX) } else { 0 }
    }
}
