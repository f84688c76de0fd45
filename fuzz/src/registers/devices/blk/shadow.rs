//! What each sector of the disk may hold, given which writes succeeded and which were abandoned.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::LazyLock;

use virtq::wire::blk::SECTOR_SIZE;

/// Identifies the data of one write.
pub type Version = u32;

pub const INITIAL: Version = 0;
pub const ZEROES: Version = 62;
/// After a discard, a sector reads as anything.
pub const UNSPECIFIED: Version = 63;

/// Each version of each sector is a different window on these bytes.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 15];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
});

fn get_sector_data(sector: usize, version: Version) -> &'static [u8] {
    match version {
        ZEROES | UNSPECIFIED => &[0; SECTOR_SIZE],
        _ => &PATTERN[64 * sector + version as usize..][..SECTOR_SIZE],
    }
}

/// Returns the bytes that a write of `version` puts in `sectors`.
pub fn generate_data(sectors: Range<usize>, version: Version) -> Vec<u8> {
    Vec::from_iter(sectors.map(|sector| get_sector_data(sector, version))).concat()
}

pub struct ShadowDisk {
    /// For each sector, a bit for each version that it may hold.
    candidates: RefCell<Vec<u64>>,
    last_version: Cell<Version>,
}

impl ShadowDisk {
    pub fn new(sector_count: usize) -> Self {
        let candidates = RefCell::new(vec![1 << INITIAL; sector_count]);
        Self { candidates, last_version: Cell::new(INITIAL) }
    }

    /// Returns a version that no sector holds, until all have been used.
    pub fn allocate_version(&self) -> Option<Version> {
        let version = Some(self.last_version.get() + 1).filter(|&version| version < ZEROES)?;
        self.last_version.set(version);
        Some(version)
    }

    /// Records that a write has started. Until it succeeds, each sector holds either version.
    pub fn start_write(&self, sectors: Range<usize>, version: Version) {
        self.candidates.borrow_mut()[sectors].iter_mut().for_each(|bits| *bits |= 1 << version);
    }

    /// Records that a write has succeeded, so that no abandoned write may overwrite it.
    pub fn finish_write(&self, sectors: Range<usize>, version: Version) {
        self.candidates.borrow_mut()[sectors].fill(1 << version);
    }

    /// Returns whether a read from `first_sector` may return `data`. Later reads must return the same.
    pub fn record_read(&self, first_sector: usize, data: &[u8]) -> bool {
        let mut candidates = self.candidates.borrow_mut();
        (first_sector..).zip(data.chunks(SECTOR_SIZE)).all(|(sector, data)| {
            let bits = &mut candidates[sector];
            let is_match = |&version: &Version| {
                *bits >> version & 1 != 0 && get_sector_data(sector, version) == data
            };
            let mut versions = bits.trailing_zeros()..u64::BITS - bits.leading_zeros();
            *bits >> UNSPECIFIED != 0
                || versions.find(is_match).map(|version| *bits = 1 << version).is_some()
        })
    }
}
