//! The device under test: it consumes requests, and keeps a digest of them.

use virtq::DeviceType;
use virtq::wire::QueueIndex;
use virtq_emu::devices::Queues;
use virtq_emu::queue::{Chain, Outcome};
use virtq_emu::{Device, Violation};

use crate::pattern;

/// A device type that the standard does not define.
pub const TYPE: DeviceType = DeviceType(0xffff);

/// A summary of the requests that one side saw. The two sides agree only if each segment had the
/// right address and length, and each request completed once and in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    pub requests: u64,
    hash: u64,
}

impl Digest {
    /// Adds a request, given the sum of its segments' [hashes](hash_segment).
    #[inline(always)]
    pub fn add(&mut self, segment_hash_sum: u64) {
        self.requests += 1;
        self.hash = self.hash.wrapping_mul(9).wrapping_add(segment_hash_sum);
    }
}

/// Hashes the segment of `len` bytes at the host `address`.
#[inline(always)]
pub fn hash_segment(address: usize, len: usize) -> u64 {
    (address as u64).wrapping_add((len as u64) << 32)
}

pub struct Sink {
    pub digest: Digest,
    /// Where the next payload starts in the pattern, if payloads are read.
    pub offset: Option<u64>,
    /// The first request whose payload was wrong.
    pub first_corrupt_request: Option<u64>,
    scratch: [u8; 4096],
}

impl Sink {
    pub fn new(touch: bool) -> Self {
        Self {
            digest: Digest::default(),
            offset: touch.then_some(0),
            first_corrupt_request: None,
            scratch: [0; _],
        }
    }
}

impl Device for Sink {
    fn device_type(&self) -> DeviceType {
        TYPE
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        let mut digest = self.digest;
        let outcome = match &mut self.offset {
            None => queues.serve(QueueIndex(0), |chain| {
                digest.add(hash_chain(chain));
                Ok(Outcome::Done)
            }),
            Some(offset) => queues.serve(QueueIndex(0), |chain| {
                while let len @ 1.. = chain.reader.read(&mut self.scratch) {
                    if !pattern::matches(&self.scratch[..len], *offset) {
                        self.first_corrupt_request.get_or_insert(digest.requests);
                    }
                    *offset += len.next_multiple_of(8) as u64;
                }
                digest.add(hash_chain(chain));
                Ok(Outcome::Done)
            }),
        };
        self.digest = digest;
        outcome
    }
}

#[inline(always)]
fn hash_chain(chain: &Chain<'_>) -> u64 {
    chain
        .buffers()
        .map(|buffer| hash_segment(buffer.addr().get(), buffer.len()))
        .fold(0, u64::wrapping_add)
}
