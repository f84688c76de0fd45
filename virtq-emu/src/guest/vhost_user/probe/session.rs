//! One connection, on which one plan is executed.

use std::time::{Duration, Instant};

use virtq::wire::{QueueIndex, RingFormat};

use super::back_end::BackEnd;
use super::backoff::choose_poll_interval;
use super::memory::ProbeMemory;
use super::procfs::{Activity, ActivityMonitor};
use crate::guest::malformed::{Action, DeviceKind, Plan, Template};
use crate::guest::vhost_user::error::RemoteError;
use crate::guest::vhost_user::link::{Link, to_ring_base};

/// A back end whose threads are not visible has finished with a ring after this long with no completion.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct ProbeSession<'a> {
    link: Link,
    back_end: &'a BackEnd,
    memory: &'a mut ProbeMemory,
    plan: &'a Plan,
}

impl<'a> ProbeSession<'a> {
    pub(super) fn new(
        link: Link,
        back_end: &'a BackEnd,
        memory: &'a mut ProbeMemory,
        plan: &'a Plan,
    ) -> Self {
        Self { link, back_end, memory, plan }
    }

    /// Starts the rings, executes the plan, stops the rings and disconnects. It returns how long
    /// the plan's actions took. A completion gets `min_wait` even if the back end is idle.
    pub(super) fn execute_plan(
        self,
        template: &Template,
        min_wait: Duration,
    ) -> Result<Duration, RemoteError> {
        let (plan, queue) = (self.plan, QueueIndex(template.queue));
        let queues = (0..template.queue_count()).map(QueueIndex);
        let format = RingFormat::from_features(plan.features);
        self.memory.write(plan.address, &plan.bytes)?;
        // `vhost-device-vsock` drops every packet until the driver has read its CID.
        if template.device == DeviceKind::Vsock && self.link.has_config() {
            self.link.socket.read_config(size_of::<u64>())?;
        }
        self.link.negotiate(plan.features)?;
        for idle_queue in queues.clone().filter(|&other| other != queue) {
            self.link.start_ring(idle_queue, &self.memory.add_idle_ring(format)?, format)?;
        }
        self.link.start_ring_at(queue, &plan.areas, to_ring_base(format, plan.start_index))?;

        let start = Instant::now();
        // Overlapping areas can look complete at once, so only an error or idleness ends that wait.
        let completion_count = if plan.is_queue_valid { plan.expected.len() } else { usize::MAX };
        let result = (plan.actions.iter())
            .try_for_each(|action| self.execute_action(action, queue, min_wait))
            .and_then(|()| self.wait_for_completions(completion_count, min_wait));
        let elapsed = start.elapsed();
        let result = result.and_then(|()| self.link.check());
        // A thread that panicked may never release the lock that a reply needs.
        if !self.has_crashed() {
            match self.link.stop_rings(queues) {
                // A ring's error is the cause of a later disconnection.
                Err(RemoteError::Closed) if result.is_err() => {}
                stopped => drop(stopped?),
            }
        }
        result?;
        // A back end that is slow to report an error can look idle, and signals before it stops the ring.
        match self.link.check() {
            Err(RemoteError::Ring) => Err(RemoteError::Ring),
            _ => Ok(elapsed),
        }
    }

    fn execute_action(
        &self,
        action: &Action,
        queue: QueueIndex,
        min_wait: Duration,
    ) -> Result<(), RemoteError> {
        match action {
            Action::Write { address, bytes } => self.memory.write(*address, bytes),
            Action::Kick => {
                self.link.kick(queue);
                Ok(())
            }
            Action::Wait { completion_count } => {
                self.wait_for_completions(*completion_count, min_wait)
            }
            Action::RestartRing | Action::SetMemTable if self.has_crashed() => Ok(()),
            Action::RestartRing => {
                self.link.start_ring_at(queue, &self.plan.areas, self.link.stop_ring(queue)?)
            }
            Action::SetMemTable => self.link.send_memory_table(),
        }
    }

    fn has_crashed(&self) -> bool {
        self.back_end.process.as_ref().is_some_and(|process| process.output.has_crash_report())
    }

    /// Returns once `expected_count` requests are complete, or the back end is idle.
    fn wait_for_completions(
        &self,
        expected_count: usize,
        min_wait: Duration,
    ) -> Result<(), RemoteError> {
        let mut bytes = vec![0; self.plan.bytes.len()];
        let (mut completed_count, mut last_progress) = (0, Instant::now());
        let mut monitor = ActivityMonitor::new(self.back_end.pid());
        loop {
            let elapsed = last_progress.elapsed();
            // The sample comes first, so that an idle back end's completions are all read below.
            let is_idle = elapsed >= self.link.socket.timeout.max(min_wait)
                || (elapsed >= min_wait
                    && match monitor.sample_activity() {
                        Some(activity) => activity != Activity::Busy,
                        None => elapsed >= IDLE_TIMEOUT,
                    });
            self.memory.read(0, &mut bytes)?;
            // Counting each request once bounds the wait, whatever the back end writes.
            let count = self.plan.read_completions(&bytes).len().min(self.plan.expected.len());
            if count >= expected_count || self.has_crashed() {
                return Ok(());
            } else if count > completed_count {
                (completed_count, last_progress) = (count, Instant::now());
                monitor = ActivityMonitor::new(self.back_end.pid());
            } else if is_idle {
                return Ok(());
            }
            // A back end need not call for every request, so the ring is polled too.
            self.link.take_calls(choose_poll_interval(elapsed))?;
        }
    }
}
