//! Inspecting a ring from its memory: valid ones at every moment, and each malformed one.

use std::assert_matches;
use std::io;
use std::ops::Range;

use fastrand::Rng;
use virtq::dma::Direction;
use virtq::queue::{Chain, Request};
use virtq::wire::{QueueSize, RingFormat, RingLayout};
use virtq::{Buffer, DeviceAddress, Features};
use virtq_emu::guest::malformed::catalogue;
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::Outcome;
use virtq_emu::queue::inspect::{
    Dump, Error, Inspection, Progress, Snapshot, Subject, Suspect, Turn, inspect,
};
use virtq_tests::ring_features;

use crate::fixture::RingFixture;

const RAM: (DeviceAddress, usize) = (DeviceAddress::new(1 << 32), 1 << 20);

/// All of a guest's memory, and a count of the bytes that were read from it.
struct FullSnapshot(GuestMemory, usize);

impl Snapshot for FullSnapshot {
    fn ranges(&self) -> Vec<Range<u64>> {
        self.0.regions().map(|(start, len)| start.get()..start.offset(len).get()).collect()
    }

    fn is_whole(&self) -> bool {
        true
    }

    fn read(&mut self, address: DeviceAddress, bytes: &mut [u8]) -> io::Result<()> {
        self.1 += bytes.len();
        self.0.read(address, bytes).map_err(io::Error::other)
    }
}

fn list_rule_ids(inspection: &Inspection) -> Vec<&'static str> {
    inspection.violations.iter().map(|violation| violation.rule().id).collect()
}

/// A request of one-byte spans, which lets the test look at the ring between them.
struct SpanRequest {
    buffer: Buffer,
    spans: usize,
    readable: usize,
    on_span: Option<Box<dyn FnMut()>>,
}

impl Request for SpanRequest {
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let mut rest = self.buffer.span();
        for index in 0..self.spans {
            let span;
            (span, rest) = rest.split_at(1);
            let reads = index < self.readable;
            chain.push(span, if reads { Direction::ToDevice } else { Direction::FromDevice });
            self.on_span.iter_mut().for_each(|inspect_ring| inspect_ring());
        }
    }
}

/// The real driver and device, and what they have done.
struct Workload {
    fixture: RingFixture<SpanRequest>,
    rng: Rng,
    /// The ring entries of each request that the device has yet to take.
    offered: Vec<usize>,
    next: usize,
    is_holding: bool,
}

impl Workload {
    fn new(features: Features, size: u16, is_holding: bool) -> Self {
        let mut fixture = RingFixture::new(features, size);
        if is_holding {
            fixture.device.hold_completions();
        }
        let rng = Rng::with_seed(features.bits() ^ u64::from(size));
        Self { fixture, rng, offered: Vec::new(), next: 0, is_holding }
    }

    fn subject(&self) -> Subject {
        Subject::new(RingFormat::from_features(self.fixture.features), self.fixture.areas)
    }

    fn random_up_to(&mut self, max: usize) -> usize {
        self.rng.u32(..=max as u32) as usize
    }

    fn submit(&mut self, spans: usize, is_inspected: bool) {
        let (mut memory, subject) = (FullSnapshot(self.fixture.memory(), 0), self.subject());
        let inspect_ring = move || assert_clean(&inspect(&mut memory, &subject).unwrap());
        let on_span = is_inspected.then(|| Box::new(inspect_ring) as _);
        let request = SpanRequest {
            buffer: self.fixture.buffer(8),
            spans,
            readable: self.random_up_to(spans),
            on_span,
        };
        let free_count = self.fixture.driver.free_descriptor_count();
        if self.fixture.driver.submit(request).is_ok() {
            self.offered.push(free_count - self.fixture.driver.free_descriptor_count());
        }
    }

    fn serve(&mut self, limit: usize) {
        let served = self.fixture.device.serve(limit, |_| Ok(Outcome::Done)).unwrap();
        let entries: usize = self.offered.drain(..served).sum();
        self.next = match self.fixture.has(Features::RING_PACKED) {
            true => (self.next + entries) % self.fixture.areas.size.entries(),
            false => self.next + served,
        };
    }

    fn step(&mut self) {
        let count = self.random_up_to(3);
        match self.rng.u8(..12) {
            0..4 => {
                let (spans, is_inspected) = (1 + self.random_up_to(5), self.rng.u8(..4) == 0);
                self.submit(spans, is_inspected);
            }
            4..6 => self.serve(count),
            6..8 => {
                let held = self.fixture.device.held_completions().len();
                if held != 0 && !self.fixture.has(Features::IN_ORDER) {
                    let pick = self.random_up_to(held - 1);
                    self.fixture.device.held_completions().swap(0, pick);
                }
                self.fixture.device.release_completions(count);
            }
            8..10 => _ = self.fixture.driver.reap(count + 1, drop).unwrap(),
            10 if count < 2 => _ = (self.fixture.driver.arm(), self.fixture.device.arm()),
            _ => self.fixture.driver.disarm(),
        }
    }

    /// Inspects it as a dump, and as a guest whose features and device are known.
    fn check(&mut self) {
        let (mut memory, mut subject) = (FullSnapshot(self.fixture.memory(), 0), self.subject());
        let held = self.fixture.device.held_completions().len();
        let (outstanding, is_split) =
            (self.offered.len() + held, subject.format == RingFormat::Split);
        let inspection = inspect(&mut memory, &subject).unwrap();
        assert_clean(&inspection);
        if is_split {
            let turn = if outstanding == 0 { Turn::Driver } else { Turn::Device };
            assert_eq!((inspection.outstanding, inspection.turn), (outstanding, turn));
        }
        let certain = inspection.requests.iter().filter(|request| request.is_certain).count();
        assert!(certain <= outstanding, "{outstanding} are outstanding in {inspection:#?}");

        subject.features = Some(self.fixture.features);
        let (next, is_busy) = (self.next as u16, held != 0);
        subject.progress = Some(Progress { next, is_busy, has_failed: false, is_overdue: false });
        let inspection = inspect(&mut memory, &subject).unwrap();
        assert_clean(&inspection);
        assert_eq!(inspection.untaken, Some(self.offered.len()), "{}", inspection.drawing.unwrap());
        if is_split || !self.is_holding {
            assert_eq!(inspection.outstanding, outstanding);
        }
    }
}

#[track_caller]
fn assert_clean(inspection: &Inspection) {
    assert_eq!(inspection.violations, [], "\n{}", inspection.drawing.as_ref().unwrap());
    assert_eq!(inspection.findings, [], "\n{}", inspection.drawing.as_ref().unwrap());
}

#[test]
fn a_valid_ring_is_clean_at_every_moment() {
    let legacy = Features::INDIRECT_DESC | Features::EVENT_IDX;
    // A legacy ring has the host's byte order, which is not the default of the inspection.
    for features in ring_features().chain(cfg!(target_endian = "little").then_some(legacy)) {
        let packed = features.contains(Features::RING_PACKED);
        for size in if packed { [1, 2, 5, 8, 13] } else { [1, 2, 4, 8, 16] } {
            for is_holding in [false, true] {
                let mut workload = Workload::new(features, size, is_holding);
                for _ in 0..60 {
                    workload.check();
                    workload.step();
                }
            }
        }
    }
}

#[test]
fn a_valid_ring_is_clean_across_the_index_wrap() {
    let mut workload = Workload::new(Features::VERSION_1 | Features::EVENT_IDX, 16, true);
    while workload.next < 65_520 {
        workload.submit(1, false);
        workload.serve(1);
        workload.fixture.device.release_completions(1);
        workload.fixture.reap();
    }
    while workload.next < 65_580 {
        workload.step();
        workload.check();
    }
}

#[test]
fn the_largest_ring_is_read_once() {
    for format in [Features::empty(), Features::RING_PACKED] {
        let mut workload =
            Workload::new(Features::VERSION_1 | Features::INDIRECT_DESC | format, 32768, false);
        (0..32768).for_each(|_| workload.submit(2, false));
        let mut memory = FullSnapshot(workload.fixture.memory(), 0);
        let inspection = inspect(&mut memory, &workload.subject()).unwrap();
        assert_clean(&inspection);
        assert_eq!((inspection.outstanding, inspection.requests.len()), (32768, 32768));
        assert!(memory.1 <= 32768 * (26 + 32) + 12);
        assert!(inspection.drawing.unwrap().lines().count() < 50);
    }
}

#[test]
fn every_malformed_ring_gets_the_rule_that_the_device_names() {
    for fault in [RingFormat::Split, RingFormat::Packed].into_iter().flat_map(catalogue) {
        for seed in 0..8 {
            let ring = fault.ring(RAM, seed).unwrap();
            let memory = GuestMemory::new(&[RAM]).unwrap();
            memory.write(ring.address, &ring.bytes).unwrap();
            let mut subject = Subject::new(fault.format, ring.areas);
            subject.features = Some(ring.features);
            let inspection = inspect(&mut FullSnapshot(memory, 0), &subject).unwrap();
            assert_eq!(list_rule_ids(&inspection), [fault.rule.id], "{ring:?}: {inspection:#?}");
        }
    }
}

/// A split ring at address 0, to be written by the test.
struct SplitRingImage {
    bytes: Vec<u8>,
    subject: Subject,
}

impl SplitRingImage {
    fn new(size: u16) -> Self {
        let size = QueueSize::new(size).unwrap();
        let layout = RingLayout::modern(RingFormat::Split, size);
        let subject = Subject::new(RingFormat::Split, layout.to_areas(DeviceAddress::new(0), size));
        Self { bytes: vec![0; layout.len + (1 << 20)], subject }
    }

    fn write_bytes(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn write_descriptor(&mut self, index: usize, address: u64, len: u32, flags: u16, next: u16) {
        let tail = u128::from(len) | u128::from(flags) << 32 | u128::from(next) << 48;
        self.write_bytes(16 * index, &(u128::from(address) | tail << 64).to_le_bytes());
    }

    /// Writes both rings' entries from index `first` on, and their indices.
    fn write_history(&mut self, first: u16, offers: &[u16], uses: &[u16]) {
        let areas = self.subject.areas;
        for (area, entry, ids) in [(areas.driver, 2, offers), (areas.device, 8, uses)] {
            let area = area.get() as usize;
            for (step, id) in ids.iter().enumerate() {
                let slot = (usize::from(first) + step) % areas.size.entries();
                self.write_bytes(area + 4 + entry * slot, &id.to_le_bytes());
            }
            self.write_bytes(area + 2, &first.wrapping_add(ids.len() as u16).to_le_bytes());
        }
    }

    fn inspect(&self) -> Result<Inspection, Error> {
        let mut dump = Dump::new(io::Cursor::new(&self.bytes), DeviceAddress::new(0))?;
        inspect(&mut dump, &self.subject)
    }
}

#[test]
fn a_chain_that_was_completed_out_of_order_is_not_reported() {
    let mut image = SplitRingImage::new(8);
    image.write_descriptor(0, 0x1000, 16, 0, 0);
    image.write_descriptor(1, 0x1000, 16, 1, 1);
    image.write_history(0, &[0, 1], &[1]);
    let inspection = image.inspect().unwrap();
    assert_eq!(
        (list_rule_ids(&inspection), inspection.requests[0].id, inspection.requests.len()),
        (vec![], 0, 1)
    );

    image.write_history(0, &[1, 0], &[0]);
    assert_eq!(list_rule_ids(&image.inspect().unwrap()), ["split.chain-total-len"]);
}

#[test]
fn a_fault_after_the_index_wraps_is_found() {
    let mut image = SplitRingImage::new(8);
    (0..8).for_each(|index| image.write_descriptor(index, 0x1000, 16, 0, 0));
    image.write_descriptor(3, 0x1000, 16, 1, 3);
    image.write_history(65_529, &[3, 5, 3, 3, 2, 3, 5, 3], &[3, 5, 3, 3, 2, 3, 5]);
    assert_eq!(list_rule_ids(&image.inspect().unwrap()), ["split.chain-total-len"]);

    // The same chain, where the last completion may have been its own.
    image.write_history(65_529, &[3, 5, 3, 3, 2, 5, 2, 3], &[5, 3, 3, 2, 5, 2, 3]);
    let inspection = image.inspect().unwrap();
    assert_clean(&inspection);
    assert!(inspection.notes.concat().contains("loops (3 -> 3)"), "{inspection:#?}");
}

#[test]
fn an_invalid_index_is_attributed_only_with_evidence() {
    let (driver, device, unknown) = (
        (vec!["split.avail-idx"], None),
        (vec![], Some(Suspect::Device)),
        (vec![], Some(Suspect::Unknown)),
    );
    // The available index, the used index, and the device's position, after 20 requests.
    for (available, used, next, expected) in [
        (21_u16, 29_u16, Some(21), &device),
        (21, 22, Some(21), &device),
        (22, 22, Some(21), &device),
        (21, 0x8015, Some(21), &device),
        (40, 20, Some(20), &driver),
        (19, 20, Some(20), &driver),
        (21 << 8, 20, None, &driver),
        (0, 7, None, &driver),
        (21, 29, None, &unknown),
        (40, 20, None, &unknown),
        (40, 100, Some(20), &unknown),
    ] {
        let mut image = SplitRingImage::new(8);
        let areas = image.subject.areas;
        image.write_descriptor(0, 0x1000, 16, 2, 0);
        (0..8)
            .for_each(|slot| image.write_bytes(areas.device.get() as usize + 8 + 8 * slot, &[16]));
        image.write_bytes(areas.driver.get() as usize + 2, &available.to_le_bytes());
        image.write_bytes(areas.device.get() as usize + 2, &used.to_le_bytes());
        image.subject.progress = next.map(|next| Progress {
            next,
            is_busy: false,
            has_failed: false,
            is_overdue: false,
        });
        let inspection = image.inspect().unwrap();
        let suspect = inspection.findings.first().map(|finding| finding.suspect);
        assert_eq!(&(list_rule_ids(&inspection), suspect), expected, "{inspection:#?}");
    }
}

#[test]
fn a_used_id_that_was_never_offered_is_the_fault_of_the_device() {
    for (id, expected) in [(3, None), (4, Some(Suspect::Device)), (8, Some(Suspect::Device))] {
        let mut image = SplitRingImage::new(8);
        image.write_history(0, &[3], &[id]);
        let inspection = image.inspect().unwrap();
        assert_eq!(
            inspection.findings.first().map(|finding| finding.suspect),
            expected,
            "{inspection:#?}"
        );
    }
}

#[test]
fn chains_that_all_share_a_huge_table_are_refused() {
    let mut image = SplitRingImage::new(32768);
    let table = image.bytes.len() - (1 << 20);
    image.write_descriptor(table / 16, 0x1000, 16, 0, 0);
    (0..32768).for_each(|index| image.write_descriptor(index, table as u64, 1 << 20, 4, 0));
    image.write_history(0, &Vec::from_iter(0..32768), &[]);
    assert_matches!(image.inspect(), Err(Error::TooLarge));
}

#[test]
fn no_bytes_make_it_panic() {
    let mut rng = Rng::with_seed(9);
    for _ in 0..1000 {
        let mut image = SplitRingImage::new(1 << rng.u8(..4));
        image.bytes.truncate(1024);
        let likely = [0, 0, 0, 0, 0, 1, 2, 4, 0x10, 0x80, 0x81, 0xff];
        image.bytes.fill_with(|| likely[rng.usize(..likely.len())]);
        let subject = &mut image.subject;
        subject.format = if rng.bool() { RingFormat::Packed } else { RingFormat::Split };
        subject.features = rng.bool().then(|| Features::from_bits_retain(rng.u64(..)));
        let (next, is_busy, has_failed) = (rng.u16(..) >> rng.u8(..16), rng.bool(), rng.bool());
        subject.progress =
            rng.bool().then_some(Progress { next, is_busy, has_failed, is_overdue: true });
        assert!(image.inspect().unwrap().drawing.unwrap().len() < 8192);
    }
}
