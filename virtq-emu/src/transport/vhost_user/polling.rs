//! Running the device: kicks, batches, and the checks of an idle device.

use std::time::Duration;
use std::{io, mem};

use virtq::wire::QueueIndex;

use super::session::Session;
use super::vring::Kick;

/// How often an idle device with the live checker looks for requests that brought no kick.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How often an idle device runs while it times a missing kick, polls a ring, or has a personality.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Session {
    /// The queues that accept kicks, and the source of each one's kicks.
    pub(super) fn list_kicks(&self) -> impl Iterator<Item = (QueueIndex, &Kick)> {
        let rings = self.queues().zip(&self.rings).zip(&self.state.queues.active);
        let running = rings.filter(|((queue, _), active_queue)| {
            active_queue.is_some() || self.is_discarding(*queue)
        });
        running.filter_map(|((queue, ring), _)| Some((queue, ring.kick.as_ref()?)))
    }

    pub(super) fn handle_kick(&mut self, queue: QueueIndex) {
        self.ring(queue).needs_discard = self.is_discarding(queue);
        self.state.queues.handle_kicks(1 << queue.0);
    }

    /// Serves one batch from each queue, and returns whether there may be more. If it returns `false`
    /// with `enables_kicks` set, the driver will kick for any new request.
    pub(super) fn serve_batch(&mut self, enables_kicks: bool) -> io::Result<bool> {
        let mut has_discarded = false;
        for queue in self.queues() {
            if mem::take(&mut self.ring(queue).needs_discard) && self.is_discarding(queue) {
                self.discard_requests(queue)?;
                has_discarded = true;
            }
        }
        let state = &mut self.state;
        let is_busy = state.serve()
            || enables_kicks && state.prepare_sleep()
            || !state.model.personality.is_plain() && state.tick_injector();
        self.send_notifications();
        Ok(is_busy || has_discarded)
    }

    /// How long an idle device may sleep before it has something to check, if it ever has.
    pub(super) fn idle_timeout(&self) -> Option<Duration> {
        let model = &self.state.model;
        if self.list_kicks().next().is_none() {
            return self.startup.lacks_rings(&self.table).then_some(IDLE_CHECK_INTERVAL);
        }
        let needs_polling = !model.personality.is_plain()
            || self.list_kicks().any(|(_, kick)| matches!(kick, Kick::Polled))
            || self
                .state
                .queues
                .active
                .iter()
                .flatten()
                .any(|queue| queue.stall_detector.is_kick_pending());
        if needs_polling {
            Some(IDLE_POLL_INTERVAL)
        } else {
            model.is_checked.then_some(IDLE_CHECK_INTERVAL)
        }
    }

    /// Checks an idle device's queues for a missed kick, and for other stalls.
    pub(super) fn check_stalls(&mut self) {
        self.state.check_stalls();
        if self.events.has_idled(self.state.request_count) {
            self.report_missing_rings();
            self.events.collect_stalls(&self.state);
        }
        self.events.collect(&self.state, &[]);
    }
}
