//! Both halves take seeded random steps, and a reference model predicts every result.

use std::collections::VecDeque;

use fastrand::Rng;
use virtq::dma::Direction;
use virtq::queue::{Chain, Completion, Request};
use virtq::{Buffer, Error, Features, RequestError, SubmitError};
use virtq_emu::queue::Outcome;
use virtq_tests::ring_features;

use crate::fixture::RingFixture;

const MAX_SPANS: usize = 9;
const MAX_SPAN_LEN: usize = 5;
const MAX_BYTES: usize = MAX_SPANS * MAX_SPAN_LEN;
/// As in the default options.
const TABLE_ENTRIES: usize = 4;

#[test]
fn small_and_odd_sizes() {
    for features in ring_features() {
        let packed = features.contains(Features::RING_PACKED);
        let sizes: &[u16] = if packed { &[1, 2, 3, 5, 7, 8, 100] } else { &[1, 2, 4, 8, 64] };
        for &size in sizes {
            let mut model = Model::new(features, size);
            model.run(400);
            model.hold();
            model.run(400);
            model.drain();
        }
    }
}

#[test]
fn past_the_sixteen_bit_wrap() {
    for features in ring_features() {
        let size = if features.contains(Features::RING_PACKED) { 100 } else { 128 };
        let mut model = Model::new(features, size);
        // An in-order ring crosses the wrap in batches, and any other out of order.
        if !features.contains(Features::IN_ORDER) {
            model.hold();
        }
        model.max_spans = 2;
        model.run(65_000);
        model.max_spans = MAX_SPANS;
        model.run(1500);
        model.drain();
    }
}

#[test]
fn the_largest_ring_fills_and_empties() {
    let all = Features::IN_ORDER | Features::INDIRECT_DESC | Features::EVENT_IDX;
    for extras in [Features::EVENT_IDX, all] {
        for format in [Features::empty(), Features::RING_PACKED] {
            let mut model = Model::new(Features::VERSION_1 | format | extras, 32768);
            model.run(100);
            model.drain();
            model.max_spans = 1;
            model.arm_device();
            model.arm_driver();
            while model.free_count != 0 {
                model.submit_batch(4096);
            }
            model.submit_one();
            model.decide_kick();
            model.serve(usize::MAX);
            model.decide_interrupt();
            model.drain();
            model.max_spans = MAX_SPANS;
            model.run(100);
            model.drain();
        }
    }
}

#[test]
fn legacy_rings() {
    for features in [Features::empty(), Features::INDIRECT_DESC | Features::EVENT_IDX] {
        let mut model = Model::new(features, 16);
        model.hold();
        model.run(1000);
        model.drain();
    }
}

/// All that is known of a request.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Shape {
    serial: usize,
    spans: usize,
    readable_spans: usize,
    span_len: usize,
    /// How many bytes the device writes.
    reply: usize,
    error: Option<RequestError>,
}

impl Shape {
    fn readable(&self) -> usize {
        self.readable_spans * self.span_len
    }

    fn writable(&self) -> usize {
        (self.spans - self.readable_spans) * self.span_len
    }

    /// The readable bytes and then the reply, which differ from those of every request nearby.
    fn bytes(&self) -> &'static [u8] {
        static SEQUENCE: [u8; 256 + MAX_BYTES] = {
            let (mut sequence, mut index) = ([0; _], 0);
            while index < sequence.len() {
                sequence[index] = index as u8;
                index += 1;
            }
            sequence
        };
        &SEQUENCE[self.serial % 251..][..self.readable() + self.reply]
    }
}

struct RandomRequest {
    shape: Shape,
    buffer: Buffer,
    descriptions: usize,
}

impl Request for RandomRequest {
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let Shape { mut spans, readable_spans, span_len, error, .. } = self.shape;
        self.descriptions += 1;
        if error == Some(RequestError::Inconsistent) && self.descriptions > 1 {
            spans = if self.shape.serial.is_multiple_of(2) { spans + 1 } else { spans - 1 };
        }
        let mut rest = self.buffer.span();
        for index in 0..spans {
            // The invalid span comes last, so that the queue must roll back all the others.
            let error = error.filter(|_| index + 1 == spans);
            let span;
            (span, rest) =
                rest.split_at(if error == Some(RequestError::Empty) { 0 } else { span_len });
            let reads =
                index < readable_spans || error == Some(RequestError::ReadableAfterWritable);
            chain.push(span, if reads { Direction::ToDevice } else { Direction::FromDevice });
        }
    }
}

/// What one side has asked of the other's notifications.
#[derive(Clone, Copy)]
enum Suppression {
    Off,
    /// On, from the entry with this number.
    From(usize),
    /// Arming found work, and so promised nothing.
    Unknown,
}

/// Kicks, or interrupts.
struct Notifications {
    suppression: Suppression,
    published: usize,
    decided: usize,
}

impl Notifications {
    const NEW: Self = Self { suppression: Suppression::Off, published: 0, decided: 0 };

    fn arm(&mut self, found_work: bool) {
        self.suppression =
            if found_work { Suppression::Unknown } else { Suppression::From(self.published) };
    }

    /// Whether to notify now, unless either result is allowed.
    fn decide(&mut self, features: Features) -> Option<bool> {
        let unannounced = std::mem::replace(&mut self.decided, self.published)..self.published;
        match self.suppression {
            _ if unannounced.is_empty() => Some(false),
            Suppression::Off => Some(false),
            Suppression::From(_) if !features.contains(Features::EVENT_IDX) => Some(true),
            Suppression::From(event) if unannounced.contains(&event) => Some(true),
            // A packed ring's event recurs at every second wrap.
            Suppression::From(_) if !features.contains(Features::RING_PACKED) => Some(false),
            Suppression::From(_) | Suppression::Unknown => None,
        }
    }
}

struct Model {
    fixture: RingFixture<RandomRequest>,
    rng: Rng,
    size: usize,
    max_spans: usize,
    serial: usize,
    free_buffers: Vec<Buffer>,
    free_count: usize,
    offered: VecDeque<Shape>,
    held: Option<Vec<Shape>>,
    completed: VecDeque<Shape>,
    kicks: Notifications,
    interrupts: Notifications,
}

impl Model {
    fn new(features: Features, size: u16) -> Self {
        let mut fixture = RingFixture::new(features, size);
        assert_eq!(fixture.driver.size().get(), size);
        fixture.device.disarm();
        Self {
            fixture,
            rng: Rng::with_seed(features.bits() ^ u64::from(size)),
            size: size.into(),
            max_spans: MAX_SPANS,
            serial: 0,
            free_buffers: Vec::new(),
            free_count: size.into(),
            offered: VecDeque::new(),
            held: None,
            completed: VecDeque::new(),
            kicks: Notifications::NEW,
            interrupts: Notifications::NEW,
        }
    }

    fn hold(&mut self) {
        self.fixture.device.hold_completions();
        self.held = Some(Vec::new());
    }

    /// Steps until `requests` more have gone in.
    fn run(&mut self, requests: usize) {
        let end = self.kicks.published + requests;
        while self.kicks.published < end {
            // `u32`, so that a seed takes the same steps on every word size.
            let count = self.rng.u32(..=self.size.min(80) as u32 + 1) as usize;
            match self.rng.u8(..18) {
                0..2 => self.submit_one(),
                2..5 => self.submit_batch(count),
                5..8 => self.serve(count),
                8..10 => self.release(count),
                10 => self.pop(),
                11..14 => self.reap(count),
                14 => self.decide_kick(),
                15 => self.decide_interrupt(),
                _ => self.toggle_notifications(),
            }
            let held = self.held.as_ref().map_or(0, Vec::len);
            let in_flight = self.offered.len() + held + self.completed.len();
            assert_eq!(
                (self.fixture.driver.in_flight(), self.fixture.driver.free_descriptor_count()),
                (in_flight, self.free_count)
            );
        }
    }

    fn drain(&mut self) {
        self.serve(usize::MAX);
        self.release(usize::MAX);
        self.reap(usize::MAX);
        assert_eq!(
            (self.fixture.driver.in_flight(), self.fixture.driver.free_descriptor_count()),
            (0, self.size)
        );
        assert_eq!(self.fixture.device.take_notes(), []);
    }

    fn random_up_to(&mut self, max: usize) -> usize {
        self.rng.u32(..=max as u32) as usize
    }

    fn create_request(&mut self) -> RandomRequest {
        let spans = 1 + self.random_up_to((self.max_spans - 1).min(self.size));
        let (readable_spans, span_len) =
            (self.random_up_to(spans), 1 + self.random_up_to(MAX_SPAN_LEN - 1));
        let error = match self.rng.u8(..100) {
            0 => Some(RequestError::Empty),
            1 if spans > 1 => Some(RequestError::Inconsistent),
            2 if spans - readable_spans > 1 => Some(RequestError::ReadableAfterWritable),
            _ => None,
        };
        self.serial += 1;
        let mut shape =
            Shape { serial: self.serial, spans, readable_spans, span_len, reply: 0, error };
        // Replies that fill their buffers are what an in-order device batches.
        shape.reply = if self.rng.u8(..4) == 0 {
            self.random_up_to(shape.writable())
        } else {
            shape.writable()
        };
        let spare = self.free_buffers.pop();
        let mut buffer = spare.unwrap_or_else(|| self.fixture.buffer(MAX_BYTES + MAX_SPAN_LEN));
        buffer.copy_from_slice(&[0xee; MAX_BYTES + MAX_SPAN_LEN]);
        buffer[..shape.readable()].copy_from_slice(&shape.bytes()[..shape.readable()]);
        RandomRequest { shape, buffer, descriptions: 0 }
    }

    fn entries(&self, shape: &Shape) -> usize {
        let fits_a_table = shape.spans <= TABLE_ENTRIES.min(self.size);
        if self.fixture.has(Features::INDIRECT_DESC) && fits_a_table { 1 } else { shape.spans }
    }

    /// Records a submission, or returns each error that it may fail with.
    fn admit(&mut self, shape: Shape) -> Result<(), [Option<Error>; 2]> {
        let entries = self.entries(&shape);
        let capacity_error = match entries {
            _ if entries > self.size => Some(RequestError::TooManySpans.into()),
            _ => (entries > self.free_count).then_some(Error::QueueFull),
        };
        if capacity_error.is_some() || shape.error.is_some() {
            return Err([capacity_error, shape.error.map(Error::from)]);
        }
        self.free_count -= entries;
        self.offered.push_back(shape);
        self.kicks.published += 1;
        Ok(())
    }

    fn check_refusal(
        &mut self,
        refused: SubmitError<RandomRequest>,
        shape: Shape,
        reasons: [Option<Error>; 2],
    ) {
        assert_eq!(refused.request.shape, shape);
        assert!(reasons.contains(&Some(refused.error)), "{shape:?}: {refused:?}, not {reasons:?}");
        self.free_buffers.push(refused.request.buffer);
    }

    fn submit_one(&mut self) {
        let request = self.create_request();
        let shape = request.shape;
        match (self.fixture.driver.submit(request), self.admit(shape)) {
            (Ok(()), Ok(())) => {}
            (Err(refused), Err(reasons)) => self.check_refusal(refused, shape, reasons),
            (found, expected) => panic!("{shape:?}: {found:?}, not {expected:?}"),
        }
    }

    fn submit_batch(&mut self, count: usize) {
        let (mut requests, mut refusal) = (Vec::new(), None);
        while requests.len() < count && refusal.is_none() {
            let request = self.create_request();
            refusal = self.admit(request.shape).err().map(|reasons| (request.shape, reasons));
            requests.push(request);
        }
        requests.extend(refusal.map(|_| self.create_request()));
        let mut requests = requests.into_iter();
        match (self.fixture.driver.submit_all(&mut requests), refusal) {
            (Ok(submitted), None) => assert_eq!(submitted, count),
            (Err(refused), Some((shape, reasons))) => {
                self.check_refusal(refused, shape, reasons);
                self.free_buffers
                    .push(requests.next().expect("the request after a refusal stays").buffer);
            }
            (found, expected) => panic!("{found:?}, not {expected:?}"),
        }
    }

    fn serve(&mut self, limit: usize) {
        let deferred =
            (limit != usize::MAX && self.rng.u8(..8) == 0).then(|| self.random_up_to(limit));
        let expected = self.offered.len().min(limit).min(deferred.unwrap_or(usize::MAX));
        let mut seen = 0;
        let served = self.fixture.device.serve(limit, |chain| {
            let shape = self.offered[seen];
            let lens = (chain.reader.remaining() as usize, chain.writer.remaining() as usize);
            assert_eq!(lens, (shape.readable(), shape.writable()), "{shape:?}");
            assert_eq!(chain.buffers().len(), shape.spans, "{shape:?}");
            if deferred == Some(seen) {
                return Ok(Outcome::Later);
            }
            let (sent, reply) = shape.bytes().split_at(shape.readable());
            let mut read = [0; MAX_BYTES];
            let len = chain.reader.read(&mut read);
            assert_eq!(&read[..len], sent, "{shape:?}");
            assert_eq!(chain.writer.write(reply), reply.len());
            seen += 1;
            Ok(Outcome::Done)
        });
        assert_eq!((served, seen), (Ok(expected), expected));
        let done = self.offered.drain(..expected);
        if let Some(held) = &mut self.held {
            held.extend(done);
        } else {
            self.completed.extend(done);
            self.interrupts.published += expected;
        }
    }

    fn release(&mut self, count: usize) {
        let Some(mut held) = self.held.take() else { return };
        assert_eq!(self.fixture.device.held_completions().len(), held.len());
        let count = count.min(held.len());
        for index in (0..count).filter(|_| !self.fixture.features.contains(Features::IN_ORDER)) {
            let other = self.rng.u32(index as u32..held.len() as u32) as usize;
            held.swap(index, other);
            self.fixture.device.held_completions().swap(index, other);
        }
        self.fixture.device.release_completions(count);
        self.completed.extend(held.drain(..count));
        self.interrupts.published += count;
        self.held = Some(held);
    }

    fn pop(&mut self) {
        let popped = self.fixture.driver.pop().unwrap();
        assert_eq!(popped.is_some(), !self.completed.is_empty());
        popped.into_iter().for_each(|completion| self.check_completion(completion));
    }

    fn reap(&mut self, limit: usize) {
        let expected = self.completed.len().min(limit);
        let mut reaped = Vec::with_capacity(expected);
        let count = self.fixture.driver.reap(limit, |completion| reaped.push(completion));
        assert_eq!((count, reaped.len()), (Ok(expected), expected));
        reaped.into_iter().for_each(|completion| self.check_completion(completion));
    }

    fn check_completion(&mut self, Completion { request, written }: Completion<RandomRequest>) {
        let shape = self.completed.pop_front().unwrap();
        assert_eq!((request.shape, written.get()), (shape, Ok(shape.reply)));
        let (bytes, untouched) = request.buffer.split_at(shape.bytes().len());
        assert_eq!((bytes, untouched[0]), (shape.bytes(), 0xee), "{shape:?}");
        self.free_count += self.entries(&shape);
        self.free_buffers.push(request.buffer);
    }

    fn decide_kick(&mut self) {
        let kicked = self.fixture.driver.prepare_kick().is_some();
        let expected = self.kicks.decide(self.fixture.features);
        assert_eq!(kicked, expected.unwrap_or(kicked), "kick at {}", self.kicks.published);
    }

    fn decide_interrupt(&mut self) {
        let raised = self.fixture.device.needs_interrupt();
        let expected = self.interrupts.decide(self.fixture.features);
        assert_eq!(
            raised,
            expected.unwrap_or(raised),
            "interrupt at {}",
            self.interrupts.published
        );
    }

    fn arm_device(&mut self) {
        let found_work = self.fixture.device.arm();
        assert_eq!(found_work, !self.offered.is_empty());
        self.kicks.arm(found_work);
    }

    fn arm_driver(&mut self) {
        let found_work = self.fixture.driver.arm();
        assert_eq!(found_work, !self.completed.is_empty());
        self.interrupts.arm(found_work);
    }

    fn toggle_notifications(&mut self) {
        match self.rng.u8(..6) {
            0..2 => self.arm_device(),
            2..4 => self.arm_driver(),
            4 => {
                self.fixture.device.disarm();
                self.kicks.suppression = Suppression::Off;
            }
            _ => {
                self.fixture.driver.disarm();
                self.interrupts.suppression = Suppression::Off;
            }
        }
    }
}
