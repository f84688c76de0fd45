//! The time that each request takes, from just before its submission to just after it is reaped.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

/// Requests complete in submission order, so one clock read serves a batch.
pub struct Latency {
    /// When each batch in flight was submitted, and how many of its requests are pending.
    batches: VecDeque<(Instant, usize)>,
    nanoseconds: Histogram<u64>,
}

impl Latency {
    pub fn new() -> Self {
        let nanoseconds = Histogram::new(3).expect("three significant figures are supported");
        Self { batches: VecDeque::new(), nanoseconds }
    }

    #[inline(never)]
    pub fn record_submission(&mut self, count: usize, now: Instant) {
        self.batches.push_back((now, count));
    }

    #[inline(never)]
    pub fn record_completions(&mut self, mut count: usize, now: Instant) {
        while count != 0
            && let Some((start, pending_count)) = self.batches.front_mut()
        {
            let completed_count = count.min(*pending_count);
            let time = now - *start;
            (*pending_count, count) = (*pending_count - completed_count, count - completed_count);
            if *pending_count == 0 {
                self.batches.pop_front();
            }
            self.record(time, completed_count);
        }
    }

    /// Records that `count` requests took `time` each.
    pub fn record(&mut self, time: Duration, count: usize) {
        self.nanoseconds
            .record_n(time.as_nanos() as u64, count as u64)
            .expect("the histogram grows to fit");
    }

    pub fn quantile_ns(&self, quantile: f64) -> u64 {
        self.nanoseconds.value_at_quantile(quantile)
    }

    pub fn samples(&self) -> u64 {
        self.nanoseconds.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_is_timed_from_its_own_batch() {
        let start = Instant::now();
        let after_ns = |nanoseconds| start + Duration::from_nanos(nanoseconds);
        let mut latency = Latency::new();
        latency.record_submission(600, after_ns(0));
        latency.record_submission(400, after_ns(100));
        latency.record_completions(500, after_ns(200));
        latency.record_completions(495, after_ns(500));
        latency.record_completions(5, after_ns(1100));
        assert_eq!(latency.samples(), 1000);
        let quantiles = [0.5, 0.8, 0.99, 0.999].map(|quantile| latency.quantile_ns(quantile));
        assert_eq!(quantiles, [200, 400, 500, 1000]);
    }
}
