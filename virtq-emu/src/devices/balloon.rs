//! A memory balloon that tracks which pages the host owns.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};

use virtq::wire::balloon::{
    Config, DEFLATE_ON_OOM, DEFLATEQ, INFLATEQ, MUST_TELL_HOST, PAGE_REPORTING, PFN_SHIFT,
    STATS_VQ, STATSQ, Stat, dense_reporting_vq,
};
use virtq::wire::{ByteOrder, DeviceAddress, DeviceType, Features, Le32, QueueIndex};
use zerocopy::IntoBytes;

use super::{ConfigRules, Device, Queues};
use crate::memory::GuestMemory;
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

const FRAME_LEN: usize = 1 << PFN_SHIFT;

/// Bounds the work for one report, whose descriptors may overlap.
const MAX_ZEROED_LEN: u64 = 4 << 20;

/// Bounds the work for one buffer of statistics. It is the number of tags.
const MAX_STAT_COUNT: usize = 1 << 16;

/// A memory balloon. [`virtq::balloon`] has an example.
///
/// It zeroes reported pages. It leaves inflated ones as they are, and reports any that has changed by the time that
/// it is deflated. Like QEMU, it numbers its queues by the features that it offers, and keeps `actual` across a reset.
#[derive(Debug)]
pub struct BalloonDevice {
    features: Features,
    config: Config,
    /// A hash of each frame in the balloon, by page frame number.
    frames: BTreeMap<u32, u64>,
    statistics: BTreeMap<u16, u64>,
    is_statistics_requested: bool,
    reported_bytes: u64,
}

impl BalloonDevice {
    /// A balloon with a target of 0, that offers `MUST_TELL_HOST`, `STATS_VQ`, `DEFLATE_ON_OOM` and
    /// `PAGE_REPORTING`.
    pub fn new() -> Self {
        Self::with_features(MUST_TELL_HOST | STATS_VQ | DEFLATE_ON_OOM | PAGE_REPORTING)
    }

    /// A balloon that offers `features`. With `FREE_PAGE_HINT` it has that queue, and never requests hints.
    pub fn with_features(features: Features) -> Self {
        Self {
            features,
            config: Config::default(),
            frames: BTreeMap::new(),
            statistics: BTreeMap::new(),
            is_statistics_requested: false,
            reported_bytes: 0,
        }
    }

    /// Requests a balloon of `frame_count` 4096-byte frames.
    pub fn set_target(&mut self, frame_count: u32) {
        self.config.num_pages = Le32::new(frame_count);
    }

    /// The size that the driver last wrote to the configuration.
    pub fn actual(&self) -> u32 {
        self.config.actual.get()
    }

    /// The address of each frame in the balloon, in ascending order.
    pub fn frames(&self) -> impl ExactSizeIterator<Item = DeviceAddress> {
        self.frames.keys().map(|&pfn| to_address(pfn))
    }

    /// Completes the driver's buffer of statistics, which requests a new one.
    pub fn request_statistics(&mut self) {
        self.is_statistics_requested = true;
    }

    /// The driver's latest statistics, by tag.
    pub fn statistics(&self) -> &BTreeMap<u16, u64> {
        &self.statistics
    }

    /// The total length of the pages that have been reported as free.
    pub fn reported_bytes(&self) -> u64 {
        self.reported_bytes
    }

    fn handle_pfns(
        &mut self,
        queue: QueueIndex,
        chain: &mut Chain<'_>,
        memory: &GuestMemory,
        features: Features,
    ) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        if writable != 0 || !readable.is_multiple_of(size_of::<Le32>() as u64) {
            return Err(violation!(
                rules::BALLOON_PFN,
                "a request has {readable} readable and {writable} writable bytes",
                "a request is an array of 32-bit page frame numbers, without WRITE",
                readable,
                writable
            ));
        }
        while let Some(pfn) = chain.reader.read_value::<Le32>().map(Le32::get) {
            let hash = hash_frame(memory, pfn)?;
            if queue == INFLATEQ {
                if self.frames.insert(pfn, hash).is_some() {
                    return Err(violation!(
                        rules::BALLOON_ACK,
                        "page frame {pfn:#x} is inflated twice",
                        pfn
                    ));
                }
            } else if self.frames.remove(&pfn).ok_or_else(|| report_absent_frame(pfn))? != hash
                && features.contains(MUST_TELL_HOST)
            {
                chain.note(violation!(
                    rules::BALLOON_ACK,
                    "page frame {pfn:#x} was written while it was in the balloon",
                    "with MUST_TELL_HOST, use a page only after its deflate request completes",
                    pfn
                ));
            }
        }
        Ok(Outcome::Done)
    }

    fn handle_statistics(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        if writable != 0 || !readable.is_multiple_of(size_of::<Stat>() as u64) {
            return Err(violation!(
                rules::BALLOON_STATS,
                "a buffer has {readable} readable and {writable} writable bytes",
                "`virtio_balloon_stat` is packed: a 16-bit tag and a 64-bit value, without WRITE",
                readable,
                writable
            ));
        }
        let entries = std::iter::from_fn(|| chain.reader.read_value::<Stat>()).take(MAX_STAT_COUNT);
        self.statistics.extend(entries.map(|Stat { tag, val }| (tag.get(), val.get())));
        Ok(if std::mem::take(&mut self.is_statistics_requested) {
            Outcome::Done
        } else {
            Outcome::Later
        })
    }

    fn handle_report(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        if readable != 0 || chain.buffers().any(|buffer| !buffer.len().is_multiple_of(FRAME_LEN)) {
            return Err(violation!(
                rules::BALLOON_REPORT,
                "a report has {readable} readable and {writable} writable bytes",
                "each descriptor names the free pages themselves, with WRITE and a multiple of 4096 bytes",
                readable,
                writable
            ));
        }
        chain.writer.write_zeroes(writable.min(MAX_ZEROED_LEN));
        self.reported_bytes += writable;
        Ok(Outcome::Done)
    }
}

fn to_address(pfn: u32) -> DeviceAddress {
    DeviceAddress::new(u64::from(pfn) << PFN_SHIFT)
}

fn hash_frame(memory: &GuestMemory, pfn: u32) -> Result<u64, Violation> {
    let (mut bytes, mut hasher) = ([0; FRAME_LEN], DefaultHasher::new());
    memory.read(to_address(pfn), &mut bytes).map_err(|_| {
        violation!(
            rules::BALLOON_PFN,
            "page frame {pfn:#x} is outside guest memory",
            "divide the guest-physical address by 4096, whatever the guest's page size",
            pfn
        )
    })?;
    hasher.write(&bytes);
    Ok(hasher.finish())
}

fn report_absent_frame(pfn: u32) -> Violation {
    violation!(
        rules::BALLOON_ACK,
        "page frame {pfn:#x} is deflated, and is not in the balloon",
        "deflate a page once, after its inflate request completes",
        pfn
    )
}

impl Default for BalloonDevice {
    fn default() -> Self {
        Self::new()
    }
}

impl Device for BalloonDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::BALLOON
    }

    fn features(&self) -> Features {
        self.features
    }

    fn queue_count(&self) -> u16 {
        dense_reporting_vq(self.features).0 + u16::from(self.features.contains(PAGE_REPORTING))
    }

    fn config_rules(&self) -> ConfigRules {
        ConfigRules::new::<Config>().read_only(
            0..4,
            rules::BALLOON_CONFIG,
            "write the size to `actual`",
        )
    }

    fn config(&self, _: ByteOrder) -> Vec<u8> {
        self.config.as_bytes().into()
    }

    fn config_equals(&self, bytes: &[u8], _: ByteOrder) -> bool {
        self.config.as_bytes() == bytes
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8], _: ByteOrder) {
        let mut config = self.config;
        config.as_mut_bytes().iter_mut().skip(offset).zip(bytes).for_each(|(to, from)| *to = *from);
        self.config.actual = config.actual;
    }

    fn reset(&mut self) {
        self.frames.clear();
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        let (memory, features) = (queues.memory, queues.features());
        // A page cannot be deflated in the step that completes its inflation.
        for queue in [DEFLATEQ, INFLATEQ] {
            queues.serve(queue, |chain| self.handle_pfns(queue, chain, memory, features))?;
        }
        if self.features.contains(STATS_VQ) {
            queues.serve(STATSQ, |chain| self.handle_statistics(chain))?;
        }
        queues.serve(dense_reporting_vq(self.features), |chain| self.handle_report(chain))
    }
}
