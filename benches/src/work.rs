//! What a row asks every contestant to do.

use std::sync::LazyLock;

use virtq::Features;

/// Each request lies in one buffer: a header, data and a status byte.
pub const HEADER: usize = 16;
pub const DATA: usize = 512;
pub const BYTES: usize = HEADER + DATA + 1;

#[derive(Clone, Copy)]
pub struct Work {
    pub features: Features,
    pub size: u16,
    /// Requests for each submission, kick decision and completion.
    pub batch: usize,
    /// The most requests in flight.
    pub depth: usize,
    pub out_of_order: bool,
    /// The device fills the data, and the driver reads it.
    pub touch: bool,
    pub regions: usize,
}

impl Work {
    /// A split ring of 256 with the event index, so that every driver pays for the same barrier.
    pub fn batches_of(batch: usize) -> Self {
        Self {
            features: Features::VERSION_1 | Features::EVENT_IDX,
            size: 256,
            batch,
            depth: batch,
            out_of_order: false,
            touch: false,
            regions: 1,
        }
    }

    pub fn with(mut self, features: Features) -> Self {
        self.features |= features;
        self
    }

    pub fn has(&self, features: Features) -> bool {
        self.features.contains(features)
    }
}

/// How requests are cut into descriptors.
pub trait Shape: Copy + Send + 'static {
    /// What a device that fills a request reports.
    const WRITTEN: u32;

    /// The shape of the request with this number.
    fn nth(number: usize) -> Self;

    fn descriptors(self) -> usize;

    /// Calls `part` with each descriptor's length and whether it is writable.
    #[inline(always)]
    fn parts(self, mut part: impl FnMut(usize, bool)) {
        match self.descriptors() {
            1 => part(BYTES, false),
            2 => {
                part(HEADER, false);
                part(DATA + 1, true);
            }
            count => {
                if count == 4 {
                    part(HEADER / 2, false);
                }
                part(if count == 4 { HEADER / 2 } else { HEADER }, false);
                part(DATA, true);
                part(1, true);
            }
        }
    }
}

/// Always `N` descriptors: 1 or 3.
#[derive(Clone, Copy)]
pub struct Fixed<const N: usize>;

impl<const N: usize> Shape for Fixed<N> {
    const WRITTEN: u32 = if N == 1 { 0 } else { DATA as u32 + 1 };

    #[inline(always)]
    fn nth(_: usize) -> Self {
        Self
    }

    #[inline(always)]
    fn descriptors(self) -> usize {
        N
    }
}

/// One to four descriptors, in an order too long for a branch predictor to learn.
#[derive(Clone, Copy)]
pub struct Mixed(u8);

impl Shape for Mixed {
    const WRITTEN: u32 = 0;

    #[inline(always)]
    fn nth(number: usize) -> Self {
        static ORDER: LazyLock<[u8; 1 << 16]> = LazyLock::new(|| {
            let mut random = fastrand::Rng::with_seed(1);
            std::array::from_fn(|_| random.u8(1..=4))
        });
        Self(ORDER[number % ORDER.len()])
    }

    #[inline(always)]
    fn descriptors(self) -> usize {
        self.0.into()
    }
}

/// Where the `nth` completion of a batch of `len` comes from, when the device reorders.
#[inline(always)]
pub fn shuffled(nth: usize, len: usize) -> usize {
    if len.is_power_of_two() { (nth * 13 + 5) & (len - 1) } else { len - 1 - nth }
}
