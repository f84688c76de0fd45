//! What the driver does with a device that writes invalid completions, overwrites descriptors or reorders.

use virtq::queue::{Readable, Tagged, Writable};
use virtq::{DeviceAddress, Error, Features, RingError};
use virtq_tests::ring_features;

use crate::fixture::{RingFixture, read_array, split_features};

/// Five spans are more than a table holds, so they always make a chain.
type Request = Tagged<[Option<Writable>; 5], u8>;

impl RingFixture<Request> {
    fn create_request(&self, tag: u8, spans: usize) -> Request {
        let inner =
            std::array::from_fn(|index| (index < spans).then(|| Writable(self.buffer(2048))));
        Tagged { inner, tag }
    }

    fn send(&mut self, tag: u8, spans: usize) {
        self.driver.submit(self.create_request(tag, spans)).unwrap();
    }

    /// The error persists, and closing returns each of `tags` once.
    #[track_caller]
    fn assert_broken(mut self, error: RingError, tags: &[u8]) {
        for _ in 0..2 {
            assert_eq!(self.driver.pop().err(), Some(error.into()));
            assert_eq!(
                self.driver.reap(8, |_| panic!("an invalid completion was reaped")),
                Err(error.into())
            );
        }
        assert!(self.driver.arm(), "a sleeper would never learn of the fault");
        let refused = self.driver.submit(self.create_request(99, 1)).unwrap_err();
        assert_eq!((refused.request.tag, refused.error), (99, error.into()));
        let mut returned = Vec::new();
        self.driver.close(|request| returned.push(request.tag)).unwrap();
        returned.sort_unstable();
        assert_eq!(returned, tags);
    }
}

#[test]
fn every_id_that_is_not_in_flight_breaks_the_queue() {
    for features in ring_features() {
        let packed = features.contains(Features::RING_PACKED);
        // The small ids take in idle slots and the middle of the chain. Packed ids have 16 bits.
        for id in (0..=8).chain([65_535, 0x1_0000, u32::MAX]).filter(|&id| !packed || id < 0x1_0000)
        {
            let mut fixture = RingFixture::new(features, 8);
            fixture.send(1, 1);
            fixture.send(2, 5);
            let mut mock_device = fixture.mock_device();
            if [mock_device.id_at(0), mock_device.id_at(if packed { 5 } else { 1 })].contains(&id) {
                continue;
            }
            mock_device.complete(id, 0, 1);
            fixture.assert_broken(RingError::InvalidUsedId(id), &[1, 2]);
        }
    }
}

#[test]
fn one_head_twice_completes_once() {
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 8);
        (1..=3).for_each(|tag| fixture.send(tag, 1));
        let mut mock_device = fixture.mock_device();
        let id = mock_device.id_at(0);
        mock_device.complete(id, 0, 1);
        mock_device.complete(id, 0, 1);
        assert_eq!(fixture.reap().iter().map(|request| request.tag).collect::<Vec<_>>(), [1]);
        fixture.assert_broken(RingError::InvalidUsedId(id), &[2, 3]);
    }
}

#[test]
fn a_used_index_that_jumps_or_goes_back_completes_nothing() {
    for features in split_features() {
        for to in [4, 9, 0x8000, 0xffff, 0] {
            let mut fixture = RingFixture::new(features, 8);
            (1..=3).for_each(|tag| fixture.send(tag, 1));
            let mut mock_device = fixture.mock_device();
            mock_device.complete(mock_device.id_at(0), 0, 1);
            assert_eq!(fixture.reap().len(), 1);
            mock_device.set_index(to);
            fixture
                .assert_broken(RingError::InvalidUsedIndex { from: 1, to, in_flight: 2 }, &[2, 3]);
        }
    }
}

#[test]
fn an_in_order_batch_cannot_outrun_the_used_index() {
    for features in split_features().filter(|features| features.contains(Features::IN_ORDER)) {
        let mut fixture = RingFixture::new(features, 8);
        (1..=3).for_each(|tag| fixture.send(tag, 1));
        let mut mock_device = fixture.mock_device();
        let id = mock_device.id_at(2);
        mock_device.complete(id, 0, 1);
        assert_eq!(fixture.reap().len(), 1);
        fixture.assert_broken(RingError::InvalidBatchId(id), &[2, 3]);
    }
}

#[test]
fn a_completion_with_nothing_in_flight_is_never_returned() {
    for features in ring_features() {
        let mut fixture = RingFixture::<Request>::new(features, 8);
        fixture.mock_device().complete(0, 0, 1);
        assert!(!matches!(fixture.driver.pop(), Ok(Some(_))));
        assert_eq!((fixture.driver.in_flight(), fixture.driver.free_descriptor_count()), (0, 8));
    }
}

#[test]
fn an_invalid_length_affects_only_its_own_completion() {
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 8);
        let mut mock_device = fixture.mock_device();
        for (index, reported) in [0, 4, 2049, u32::MAX, 2048].into_iter().enumerate() {
            fixture.send(7, 1);
            mock_device.complete(mock_device.id_at(index), reported, 1);
            let done = fixture.driver.pop().unwrap().unwrap();
            let expected = match reported {
                0..=2048 => Ok(reported as usize),
                _ => Err(Error::BadLength { reported, capacity: 2048 }),
            };
            assert_eq!(done.written.get(), expected);
            assert_eq!(done.request.inner[0].as_ref().unwrap().0.len(), 2048);
        }
    }
}

#[test]
fn a_length_reported_for_a_transmission_does_no_harm() {
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 8);
        let mut mock_device = fixture.mock_device();
        for index in 0..2 {
            fixture.driver.submit(Readable(fixture.buffer(60))).unwrap();
            mock_device.complete(mock_device.id_at(index), 60, 1);
            assert_eq!(fixture.reap().len(), 1);
        }
    }
}

fn list_buffers(request: &Request) -> Vec<(DeviceAddress, usize)> {
    request
        .inner
        .iter()
        .flatten()
        .map(|Writable(buffer)| (buffer.address(), buffer.len()))
        .collect()
}

/// The bytes of the ring's first `count` descriptors, and of the table that the first points to.
fn first_descriptors(
    fixture: &RingFixture<Request>,
    count: usize,
) -> Vec<(DeviceAddress, [u8; 16])> {
    let (memory, start) = (fixture.memory(), fixture.areas.descriptors);
    let mut addresses: Vec<_> = (0..count).map(|index| start.offset(16 * index)).collect();
    if fixture.has(Features::INDIRECT_DESC) {
        let table = DeviceAddress::new(u64::from_le_bytes(read_array(&memory, start)));
        addresses.extend([table, table.offset(16)]);
    }
    addresses.into_iter().map(|address| (address, read_array(&memory, address))).collect()
}

#[test]
fn overwritten_descriptors_and_tables_change_nothing() {
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 8);
        let request = fixture.create_request(1, 2);
        let original = list_buffers(&request);
        fixture.driver.submit(request).unwrap();
        let entries = 8 - fixture.driver.free_descriptor_count();
        let mut mock_device = fixture.mock_device();
        let id =
            mock_device.id_at(if fixture.has(Features::RING_PACKED) { entries - 1 } else { 0 });
        for (address, _) in first_descriptors(&fixture, 8) {
            fixture.memory().write(address, &[0x7f; 16]).unwrap();
        }
        mock_device.complete(id, 0, entries);
        assert_eq!(list_buffers(&fixture.reap()[0]), original);

        // Every entry is still there to be used, each under an id of its own.
        (0..8).for_each(|tag| fixture.send(tag, 1));
        let first = if fixture.has(Features::RING_PACKED) { entries } else { 1 };
        (first..first + 8).for_each(|index| mock_device.complete(mock_device.id_at(index), 0, 1));
        assert!(fixture.reap().iter().map(|request| request.tag).eq(0..8));
    }
}

#[test]
fn a_request_that_is_overtaken_keeps_its_descriptors() {
    for features in ring_features().filter(|features| !features.contains(Features::IN_ORDER)) {
        let mut fixture = RingFixture::new(features, 8);
        fixture.device.hold_completions();
        fixture.send(b'A', 2);
        // A packed ring's entries are reused by design, and only its tables must stay.
        let entries = if fixture.has(Features::RING_PACKED) {
            0
        } else {
            8 - fixture.driver.free_descriptor_count()
        };
        let before = first_descriptors(&fixture, entries);
        for tag in b'B'..=b'Z' {
            fixture.send(tag, 2 + usize::from(tag % 4));
            fixture.serve();
            fixture.device.held_completions().swap(0, 1);
            fixture.device.release_completions(1);
            assert_eq!(fixture.reap()[0].tag, tag);
            assert!(
                before
                    .iter()
                    .all(|&(address, bytes)| read_array(&fixture.memory(), address) == bytes)
            );
        }
        fixture.device.release_completions(1);
        assert_eq!(fixture.reap()[0].tag, b'A');
    }
}
