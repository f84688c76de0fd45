//! What safe code can do to a queue: bad requests, panics, and other machines' buffers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use virtq::dma::{Bounce, RawSpan};
use virtq::queue::{Chain, Readable, Request, Writable};
use virtq::{Buffer, DeviceAddress, Error, RequestError, RingError};
use virtq_emu::Machine;
use virtq_tests::ring_features;

use crate::fixture::RingFixture;

#[test]
fn empty_and_foreign_buffers_are_refused_and_the_next_request_works() {
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 8);
        let foreign = Buffer::new(&Machine::new().platform(), 8).unwrap();
        let bounced = Buffer::new(&Bounce(fixture.machine.platform()), 8).unwrap();
        for (last, error) in [
            (fixture.buffer(0), RequestError::Empty),
            (foreign, RequestError::PlatformMismatch),
            (bounced, RequestError::PlatformMismatch),
        ] {
            let request = Some([fixture.buffer(8), fixture.buffer(8), last].map(Readable));
            assert_eq!(fixture.driver.submit(request).unwrap_err().error, error.into());
            assert_eq!(fixture.driver.submit(None).unwrap_err().error, RequestError::Empty.into());
            assert_eq!((fixture.serve(), fixture.driver.free_descriptor_count()), (0, 8));
            fixture.driver.submit(Some([8; 3].map(|len| Readable(fixture.buffer(len))))).unwrap();
            assert_eq!((fixture.serve(), fixture.reap().len()), (1, 1));
        }
    }
}

#[test]
fn a_request_must_total_less_than_four_gibibytes() {
    // SAFETY: no device follows this address.
    let span = |len| unsafe { RawSpan::new(DeviceAddress::new(0), len) };
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 8);
        let request = |len| (Readable(span(1 << 31)), Writable(span(len)));
        assert_eq!(
            fixture.driver.submit(request(1 << 31)).unwrap_err().error,
            RequestError::TooLong.into()
        );
        fixture.driver.submit(request((1 << 31) - 1)).unwrap();
    }
}

/// Two spans. It panics between them in the description with this number.
struct PanickingRequest {
    buffer: Buffer,
    descriptions_left: usize,
    _alive: Rc<()>,
}

impl Request for PanickingRequest {
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let (first, second) = self.buffer.span().split_at(4);
        chain.readable(first);
        self.descriptions_left -= 1;
        assert_ne!(self.descriptions_left, 0, "descriptions_left reached 0");
        chain.writable(second);
    }
}

#[test]
fn a_panic_in_a_batch_shows_the_device_nothing_and_drops_each_request_once() {
    for features in ring_features() {
        // The third request panics in its first or second description, or the iterator does.
        for panics_at in [Some(1), Some(2), None] {
            let (mut fixture, alive) = (RingFixture::new(features, 8), Rc::new(()));
            let create_request = |descriptions_left| PanickingRequest {
                buffer: fixture.buffer(8),
                descriptions_left,
                _alive: Rc::clone(&alive),
            };
            let requests = [Some(9), Some(9), panics_at].map(|left| left.map(create_request));
            let mut requests = requests.into_iter().map(Option::unwrap);
            catch_unwind(AssertUnwindSafe(|| fixture.driver.submit_all(&mut requests)))
                .unwrap_err();
            assert_eq!(fixture.serve(), 0);
            assert_eq!(fixture.driver.pop().err(), Some(Error::Broken(RingError::Panicked)));
            drop(fixture);
            assert_eq!(Rc::strong_count(&alive), 1);
        }
    }
}

#[test]
fn a_panic_while_reaping_or_closing_drops_each_request_once() {
    for features in ring_features() {
        let (mut fixture, alive) = (RingFixture::new(features, 8), Rc::new(()));
        for _ in 0..4 {
            let request = PanickingRequest {
                buffer: fixture.buffer(8),
                descriptions_left: 9,
                _alive: Rc::clone(&alive),
            };
            fixture.driver.submit(request).unwrap();
        }
        fixture.serve();
        catch_unwind(AssertUnwindSafe(|| fixture.driver.reap(4, |_| panic!("reaping"))))
            .unwrap_err();
        assert_eq!(Rc::strong_count(&alive), 1 + 3);
        assert_eq!(fixture.driver.pop().err(), Some(Error::Broken(RingError::Panicked)));
        catch_unwind(AssertUnwindSafe(|| fixture.driver.close(|_| panic!("closing")))).unwrap_err();
        assert_eq!(Rc::strong_count(&alive), 1);
    }
}

#[test]
fn a_forgotten_queue_keeps_its_buffers_from_being_reused() {
    for features in ring_features().take(2) {
        let mut fixture = RingFixture::new(features, 8);
        let buffer = fixture.buffer(64);
        let address = buffer.address();
        fixture.driver.submit(Writable(buffer)).unwrap();
        let platform = fixture.machine.platform();
        std::mem::forget(fixture.driver);
        let others: Vec<_> = (0..64).map(|_| Buffer::new(&platform, 64).unwrap()).collect();
        assert!(others.iter().all(|other| other.address() != address));
    }
}
