//! The traditional memory balloon (§5.5).

use super::{Features, Le16, Le32, Le64, QueueIndex};

/// A page is not used until the device has completed the request that deflates it.
pub const MUST_TELL_HOST: Features = Features::bit(0);
/// The device has a queue for [`Stat`]s.
pub const STATS_VQ: Features = Features::bit(1);
/// A guest that is out of memory may deflate the balloon below its target.
pub const DEFLATE_ON_OOM: Features = Features::bit(2);
/// The device has a queue for hints during a migration.
pub const FREE_PAGE_HINT: Features = Features::bit(3);
/// The device has a queue for reports of free pages.
pub const PAGE_REPORTING: Features = Features::bit(5);

/// A page frame number is a guest-physical address shifted by this, whatever the guest's page size.
pub const PFN_SHIFT: u32 = 12;

/// Takes arrays of 32-bit page frame numbers, to add to the balloon.
pub const INFLATEQ: QueueIndex = QueueIndex(0);
/// Takes arrays of 32-bit page frame numbers, to remove from the balloon.
pub const DEFLATEQ: QueueIndex = QueueIndex(1);
/// Takes an array of [`Stat`]s, which the device completes when it requests the next.
pub const STATSQ: QueueIndex = QueueIndex(2);
/// The reporting queue in the standard's numbering. Monitors use [`dense_reporting_vq`].
pub const REPORTING_VQ: QueueIndex = QueueIndex(4);

/// The reporting queue of a device that leaves no index unused, given the features that it offers.
pub const fn dense_reporting_vq(offered: Features) -> QueueIndex {
    QueueIndex(
        STATSQ.0 + offered.contains(STATS_VQ) as u16 + offered.contains(FREE_PAGE_HINT) as u16,
    )
}

crate::wire_struct! {
    /// The start of the device's configuration. It is little-endian even on a legacy interface (§5.5.4).
    #[doc(alias = "virtio_balloon_config")]
    #[repr(C, align(4))]
    pub struct Config: size 8, align 4 {
        /// The number of 4096-byte pages that the device requests.
        0 => num_pages: Le32,
        /// The number that are in the balloon. The driver writes it.
        4 => actual: Le32,
    }

    /// One memory statistic.
    #[doc(alias = "virtio_balloon_stat")]
    #[repr(C, packed)]
    pub struct Stat: size 10, align 1 {
        /// Which statistic it is.
        0 => tag: Le16,
        /// Its value.
        2 => val: Le64,
    }
}

impl Stat {
    /// The bytes that have been swapped in.
    pub const SWAP_IN: u16 = 0;
    /// The bytes that have been swapped out.
    pub const SWAP_OUT: u16 = 1;
    /// The number of major page faults.
    pub const MAJFLT: u16 = 2;
    /// The number of minor page faults.
    pub const MINFLT: u16 = 3;
    /// The bytes that are unused.
    pub const MEMFREE: u16 = 4;
    /// The bytes that the guest has in total.
    pub const MEMTOT: u16 = 5;
    /// The bytes that could be allocated without swapping.
    pub const AVAIL: u16 = 6;
    /// The bytes that could be reclaimed without I/O.
    pub const CACHES: u16 = 7;
    /// The number of huge page allocations that succeeded.
    pub const HTLB_PGALLOC: u16 = 8;
    /// The number of huge page allocations that failed.
    pub const HTLB_PGFAIL: u16 = 9;

    /// The statistic `tag`, with its `value`.
    pub const fn new(tag: u16, value: u64) -> Self {
        Self { tag: Le16::new(tag), val: Le64::new(value) }
    }
}
