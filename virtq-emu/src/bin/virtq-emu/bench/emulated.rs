//! A queue and a device set up for one case, and the loop that drives them.

use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::anyhow;
use virtq::device::{Needs, Setup};
use virtq::queue::{Chain, Request};
use virtq::wire::QueueIndex;
use virtq::{Buffer, Features, Interrupts, Queue};
use virtq_emu::guest::Threading;
use virtq_emu::{Attached, Interface, Machine, Model, Trace};

use super::case::{Case, Wait};
use super::host::pin_thread;
use super::latency::Latency;
use super::round::{Phase, Round, run_phases};
use super::sink::{self, Digest, Sink};
use crate::pattern;
use crate::status::{self, Failure};

/// A device has stalled after this many sleeps. Counting sleeps, and not seconds, lets
/// the process be suspended and resumed.
const MAX_SLEEP_COUNT: u32 = 30_000;
const SLEEP_INTERVAL: Duration = Duration::from_millis(1);

/// Runs one round on a fresh machine.
pub fn run_round(case: &Case, time: Duration, latency: &mut Latency) -> Result<Round, Failure> {
    match case.segments {
        1 => Fixture::new(case, Fixed::<1>, None)?.run_round(time, latency),
        2 => Fixture::new(case, Fixed::<2>, None)?.run_round(time, latency),
        3 => Fixture::new(case, Fixed::<3>, None)?.run_round(time, latency),
        4 => Fixture::new(case, Fixed::<4>, None)?.run_round(time, latency),
        count => Fixture::new(case, count, None)?.run_round(time, latency),
    }
}

/// Runs at least `request_count` requests on a fresh machine, and records them in `trace`.
pub fn trace_requests(case: &Case, request_count: usize, trace: &Trace) -> Result<(), Failure> {
    let mut fixture = Fixture::new(case, case.segments, Some(trace))?;
    let outcome = fixture.run_until(request_count.div_ceil(case.batch), Instant::now(), None);
    status::check_rules(&fixture.device).and(outcome)?;
    fixture.verify_digest()
}

/// A number of segments. Drivers mostly have short requests of a shape that the compiler knows, and
/// the queue's loop is compiled for that shape.
trait Segments: Copy + 'static {
    fn count(self) -> usize;
}

#[derive(Clone, Copy)]
struct Fixed<const N: usize>;

impl<const N: usize> Segments for Fixed<N> {
    #[inline(always)]
    fn count(self) -> usize {
        N
    }
}

impl Segments for usize {
    #[inline(always)]
    fn count(self) -> usize {
        self
    }
}

/// A buffer for the device to read, in equal segments but for the last.
struct Message<S> {
    buffer: Buffer,
    segments: S,
}

impl<S: Segments> Request for Message<S> {
    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let mut rest = self.buffer.span();
        let len = rest.len() / self.segments.count();
        for _ in 1..self.segments.count() {
            let segment;
            (segment, rest) = rest.split_at(len);
            chain.readable(segment);
        }
        chain.readable(rest);
    }
}

struct Fixture<S> {
    case: Case,
    queue: Queue<Message<S>>,
    interrupts: Interrupts,
    device: Attached<Sink>,
    idle: Vec<Message<S>>,
    /// The sum of a message's segment hashes, for a buffer at address 0.
    segment_hash_sum: u64,
    /// Where the next payload starts in the pattern.
    offset: u64,
    digest: Digest,
}

impl<S: Segments> Fixture<S> {
    fn new(case: &Case, segments: S, trace: Option<&Trace>) -> Result<Self, Failure> {
        let threading = if case.threads == 1 { Threading::Stepped } else { Threading::Threaded };
        let memory = (Machine::DEFAULT_RAM.0, case.memory_size().next_multiple_of(4096));
        let machine = Machine::with_memory(&[memory], threading).map_err(Failure::input)?;
        let machine = trace.into_iter().fold(machine, Machine::with_trace);
        // The device's thread inherits its processor.
        pin_thread(1);
        let device = machine.attach(Sink::new(case.touch), Model::new(Interface::Mmio).unwatched());
        pin_thread(0);

        let options = case.options();
        let needs = Needs { device_type: sink::TYPE, features: Features::empty(), queues: 1 };
        let mut setup = Setup::new(device.transport(), machine.platform(), needs, options)?;
        let queue = Queue::new(&mut setup, QueueIndex(0))?;
        let handle = setup.finish()?;
        let (features, size) = (handle.features(), queue.size().entries());
        if size != case.size
            || case.features().iter().any(|&(feature, is_on)| features.contains(feature) != is_on)
        {
            return Err(Failure::fault(anyhow!("the queue got {size} entries and {features:?}")));
        }

        let message =
            |_| Ok(Message { buffer: Buffer::new(handle.platform(), case.bytes)?, segments });
        let len = case.bytes / case.segments;
        let segment_hash_sum = (0..case.segments)
            .map(|index| sink::hash_segment(index * len, len))
            .fold(sink::hash_segment(0, case.bytes % case.segments), u64::wrapping_add);
        Ok(Self {
            case: *case,
            queue,
            interrupts: handle.interrupts(),
            device,
            idle: (0..case.depth).map(message).collect::<Result<_, virtq::Error>>()?,
            segment_hash_sum,
            offset: 0,
            digest: Digest::default(),
        })
    }

    fn run_round(&mut self, time: Duration, latency: &mut Latency) -> Result<Round, Failure> {
        let case = self.case;
        run_phases(&case, time, latency, |time, latency| self.run_phase(time, latency))
    }

    fn run_phase(
        &mut self,
        time: Duration,
        latency: Option<&mut Latency>,
    ) -> Result<Phase, Failure> {
        let before = self.device.counters();
        let start = Instant::now();
        let outcome = self.run_until(1, start + time, latency);
        let elapsed = start.elapsed();
        status::check_rules(&self.device).and(outcome)?;
        self.verify_digest()?;
        let after = self.device.counters();
        Ok(Phase {
            elapsed,
            requests: after.requests - before.requests,
            kicks: after.kicks - before.kicks,
            interrupts: after.interrupts - before.interrupts,
        })
    }

    /// Keeps the queue as full as whole batches allow, for `min_batch_count` batches and until
    /// `deadline`, and then drains it.
    #[inline(never)]
    fn run_until(
        &mut self,
        min_batch_count: usize,
        deadline: Instant,
        mut latency: Option<&mut Latency>,
    ) -> Result<(), Failure> {
        let Case { batch, segments, bytes, touch, .. } = self.case;
        // The interval between clock reads grows to 8192 descriptors or cache lines: negligible in a
        // fast case, and a slow one does not run far past the deadline.
        let work = batch * (segments + if touch { bytes / 64 } else { 0 });
        let max_stride = 8192_usize.div_ceil(work);
        let (mut stride, mut remaining_batches) = (1, min_batch_count);
        let mut empty_poll_count = 0;
        while remaining_batches != 0 || self.queue.in_flight() != 0 {
            while remaining_batches != 0 && self.idle.len() >= batch {
                self.submit(latency.as_deref_mut())?;
                remaining_batches -= 1;
                if remaining_batches == 0 && Instant::now() < deadline {
                    stride = max_stride.min(stride + 1);
                    remaining_batches = stride;
                }
            }
            if self.reap(latency.as_deref_mut())? == 0 {
                self.wait_for_device(empty_poll_count)?;
                empty_poll_count += 1;
            } else {
                empty_poll_count = 0;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn submit(&mut self, latency: Option<&mut Latency>) -> Result<(), virtq::Error> {
        let first = self.idle.len() - self.case.batch;
        if self.case.touch {
            for message in &mut self.idle[first..] {
                pattern::fill(&mut message.buffer, self.offset);
                self.offset += self.case.bytes.next_multiple_of(8) as u64;
            }
        }
        if let Some(latency) = latency {
            latency.record_submission(self.case.batch, Instant::now());
        }
        self.queue.submit_all(&mut self.idle.drain(first..)).map_err(|failure| failure.error)?;
        self.queue.kick();
        Ok(())
    }

    #[inline(always)]
    fn reap(&mut self, latency: Option<&mut Latency>) -> Result<usize, virtq::Error> {
        // As locals, these stay in registers.
        let (mut digest, segment_hash_sum) = (self.digest, self.segment_hash_sum);
        let count = self.queue.reap(self.case.batch, |done| {
            let Message { buffer, segments } = &done.request;
            let base = sink::hash_segment(buffer.as_ptr().addr(), 0);
            digest.add(base.wrapping_mul(segments.count() as u64).wrapping_add(segment_hash_sum));
            self.idle.push(done.request);
        })?;
        self.digest = digest;
        if let Some(latency) = latency.filter(|_| count != 0) {
            latency.record_completions(count, Instant::now());
        }
        Ok(count)
    }

    /// Backs off after `empty_poll_count` consecutive polls that found no completion.
    #[inline(never)]
    fn wait_for_device(&mut self, empty_poll_count: u32) -> Result<(), Failure> {
        const SPIN_LIMIT: u32 = 1 << 8;
        const YIELD_LIMIT: u32 = 1 << 14;
        let stalled = || Failure::fault(anyhow!("the device stalled with requests in flight"));
        if empty_poll_count > YIELD_LIMIT {
            self.queue.device().check()?;
        }
        if empty_poll_count > YIELD_LIMIT + MAX_SLEEP_COUNT {
            return Err(stalled());
        }
        match self.case.wait {
            Wait::Poll if self.device.step() => {}
            Wait::Poll if empty_poll_count < SPIN_LIMIT => hint::spin_loop(),
            // The two threads may be sharing a processor.
            Wait::Poll if empty_poll_count < YIELD_LIMIT => thread::yield_now(),
            Wait::Poll => thread::sleep(SLEEP_INTERVAL),
            Wait::Interrupt => {
                if !self.queue.arm() {
                    // The ring is not polled between waits, so a lost interrupt is not hidden.
                    if !(0..MAX_SLEEP_COUNT / 100)
                        .any(|_| self.device.wait_for_interrupt(100 * SLEEP_INTERVAL))
                    {
                        return Err(stalled());
                    }
                    self.interrupts.handle();
                }
                self.queue.disarm();
            }
        }
        Ok(())
    }

    fn verify_digest(&self) -> Result<(), Failure> {
        let (served, first_corrupt_request) =
            self.device.with(|sink| (sink.digest, sink.first_corrupt_request));
        let fault = match first_corrupt_request {
            Some(request) => anyhow!("the device read the wrong bytes in request {request}"),
            None if served != self.digest => anyhow!(
                "the {} requests that the device served are not the {} that the driver got back",
                served.requests,
                self.digest.requests
            ),
            None => return Ok(()),
        };
        Err(Failure::fault(fault))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Ring;

    /// Returns the error that is reported after `inject_fault`.
    fn run_with_fault(touch: bool, inject_fault: impl FnOnce(&mut Fixture<usize>)) -> String {
        let case = Case {
            ring: Ring::Split,
            in_order: false,
            indirect: false,
            event_idx: true,
            size: 16,
            batch: 4,
            depth: 4,
            segments: 3,
            bytes: 100,
            threads: 1,
            wait: Wait::Poll,
            touch,
        };
        let mut fixture = Fixture::new(&case, case.segments, None).unwrap();
        fixture.run_phase(Duration::ZERO, None).unwrap();
        inject_fault(&mut fixture);
        let Err(Failure::Fault(error)) = fixture.run_phase(Duration::ZERO, None) else {
            panic!("no fault")
        };
        error.to_string()
    }

    #[test]
    fn a_wrong_payload_is_a_fault() {
        assert!(
            run_with_fault(true, |fixture| fixture.offset += 8).contains("read the wrong bytes")
        );
    }

    #[test]
    fn a_short_segment_is_a_fault() {
        let shorten = |fixture: &mut Fixture<_>| fixture.idle[2].buffer.set_len(99).unwrap();
        assert!(run_with_fault(false, shorten).contains("are not the"));
    }

    #[test]
    fn a_missing_segment_is_a_fault() {
        assert!(
            run_with_fault(false, |fixture| fixture.idle[0].segments = 2).contains("are not the")
        );
    }
}
