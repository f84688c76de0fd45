//! `virtq`, through its safe API.

use std::hint::black_box;

use arrayvec::ArrayVec;
use virtq::dma::Direction;
use virtq::queue::{Chain, Completion, Request};
use virtq::wire::QueueAreas;
use virtq::{Buffer, Options, Queue};
use virtq_tests::FakeTransport;

use super::{Driver, consume};
use crate::ram::Ram;
use crate::work::{BYTES, Shape, Work};

struct Job<S> {
    buffer: Buffer,
    shape: S,
}

impl<S: Shape> Request for Job<S> {
    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        if self.shape.descriptors() == 1 {
            return chain.readable(self.buffer.span());
        }
        let mut rest = Some(self.buffer.span());
        self.shape.parts(
            #[inline(always)]
            |len, writable| {
                let Some((span, after)) = rest.take().map(|rest| rest.split_at(len)) else {
                    return;
                };
                chain
                    .push(span, if writable { Direction::FromDevice } else { Direction::ToDevice });
                rest = Some(after);
            },
        );
    }
}

pub struct Ours<S> {
    queue: Queue<Job<S>>,
    areas: QueueAreas,
    /// No heap, as in a kernel.
    idle: ArrayVec<Job<S>, 256>,
    offered: usize,
    touch: bool,
}

impl<S: Shape> Ours<S> {
    pub fn new(ram: &Ram, work: &Work) -> Self {
        let options = Options::new().queue_size(work.size);
        // SAFETY: the benchmarks' devices follow the standard, and stop first.
        let (queue, areas) =
            unsafe { FakeTransport::create_queue(ram.clone(), work.features, options) }.unwrap();
        let job = |_| Job { buffer: Buffer::new(ram, BYTES).unwrap(), shape: S::nth(0) };
        Self {
            queue,
            areas,
            idle: (0..work.depth).map(job).collect(),
            offered: 0,
            touch: work.touch,
        }
    }
}

impl<S: Shape> Driver for Ours<S> {
    fn areas(&self) -> QueueAreas {
        self.areas
    }

    #[inline(never)]
    fn offer(&mut self, count: usize) {
        let mut number = self.offered;
        self.offered += count;
        let shaped = |mut job: Job<S>| {
            number += 1;
            job.shape = S::nth(number);
            job
        };
        if count == 1 {
            self.queue.submit(self.idle.pop().map(shaped).unwrap()).unwrap();
        } else {
            let mut jobs = self.idle.drain(self.idle.len() - count..);
            self.queue.submit_all(&mut jobs.by_ref().map(shaped)).unwrap();
        }
        black_box(self.queue.prepare_kick().is_some());
    }

    #[inline(never)]
    fn collect(&mut self) -> usize {
        let before = self.idle.len();
        let keep = |done: Completion<Job<S>>| {
            done.written.get().unwrap();
            self.idle.push(done.request);
        };
        let count = if self.queue.in_flight() == 1 {
            self.queue.pop().unwrap().map(keep).map_or(0, |()| 1)
        } else {
            self.queue.reap(usize::MAX, keep).unwrap()
        };
        if self.touch {
            self.idle[before..].iter_mut().for_each(|job| consume(&mut job.buffer));
        }
        count
    }
}
