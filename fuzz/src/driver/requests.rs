//! Requests of every layout, valid and invalid.

use std::rc::Rc;

use virtq::DeviceAddress;
use virtq::dma::{Coherence, Direction, RawSpan, Span};
use virtq::queue::{Chain, Readable, Request, Tagged, Writable};
use virtq_emu::fuzz::FuzzInput;

use crate::heap::HeapPlatform;
use crate::ring::Buffer;

type Parts = (
    [Option<Readable<RawSpan>>; 2],
    [Option<Writable<RawSpan>>; 2],
    Option<Writable>,
    Option<InvalidPart>,
);

/// The tag is a serial number, and a token whose count shows whether the request still exists.
pub type TestRequest = Tagged<Parts, (u32, Rc<()>)>;

/// A last part that makes a request invalid on any queue.
pub enum InvalidPart {
    Span(RawSpan, Direction),
    /// It has a span only in every other call of `describe`.
    Unstable(RawSpan, bool),
}

impl Request for InvalidPart {
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        match self {
            Self::Span(span, direction) => chain.push(span.span(), *direction),
            Self::Unstable(span, has_span) => {
                *has_span ^= true;
                if *has_span {
                    chain.writable(span.span());
                }
            }
        }
    }
}

/// What the device should find in the ring for a request.
#[derive(Clone, Copy, Default)]
pub struct ExpectedChain {
    pub serial: u32,
    pub is_valid: bool,
    count: usize,
    buffers: [Buffer; 5],
}

impl ExpectedChain {
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers[..self.count]
    }
}

impl<'a> Chain<'a> for ExpectedChain {
    fn header(&mut self, _: impl virtq::wire::Wire) {
        unreachable!("a test request has no header")
    }

    fn status(&mut self) {
        unreachable!("a test request has no status byte")
    }

    fn wide_status(&mut self) {
        unreachable!("a test request has no status")
    }

    fn push(&mut self, span: Span<'a>, direction: Direction) {
        let (address, len) = (span.address().get(), span.len() as u32);
        self.buffers[self.count] =
            Buffer { address, len, writable: direction == Direction::FromDevice };
        self.count += 1;
    }
}

fn create_span(address: u64, len: u32) -> RawSpan {
    // SAFETY: the fuzzer's device never accesses a buffer.
    unsafe { RawSpan::new(DeviceAddress::new(address), len) }
}

pub fn build_request(
    input: &mut FuzzInput<'_>,
    heap: HeapPlatform,
    serial: u32,
    token: &Rc<()>,
) -> (TestRequest, ExpectedChain) {
    let layout_bits = input.read_u8();
    let span = |index: u32| {
        let address = u64::from(serial) << 36 | u64::from(index) << 8;
        (layout_bits >> index & 1 != 0).then(|| create_span(address, 1 + index + serial % 7))
    };
    let readable = [span(0).map(Readable), span(1).map(Readable)];
    let writable = [span(2).map(Writable), span(3).map(Writable)];
    let extra = layout_bits >> 4;
    let owner = match (extra, heap.0) {
        (1, _) => Some(heap),
        (2, Coherence::Coherent) => Some(HeapPlatform(Coherence::Bounced)),
        _ => None,
    };
    let owned = owner.and_then(|owner| virtq::Buffer::new(&owner, 8).ok()).map(Writable);
    let is_foreign = owned.is_some() && extra == 2;

    let mut request =
        Tagged { inner: (readable, writable, owned, None), tag: (serial, Rc::clone(token)) };
    let mut expected = ExpectedChain { serial, ..ExpectedChain::default() };
    request.describe(&mut expected);
    let has_writable = expected.buffers().last().is_some_and(|buffer| buffer.writable);
    request.inner.3 = match (extra == 3).then(|| input.choose_index(5)) {
        Some(0) => Some(InvalidPart::Span(create_span(0, 0), Direction::FromDevice)),
        Some(1) if has_writable => Some(InvalidPart::Span(create_span(0, 1), Direction::ToDevice)),
        Some(2) if expected.count != 0 => {
            Some(InvalidPart::Span(create_span(0, u32::MAX), Direction::FromDevice))
        }
        Some(kind @ 3..) => Some(InvalidPart::Unstable(create_span(0, 1), kind == 3)),
        _ => None,
    };
    expected.is_valid = expected.count != 0 && !is_foreign && request.inner.3.is_none();
    (request, expected)
}
