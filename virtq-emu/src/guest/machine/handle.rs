//! What the fuzzing harness needs of a device, whatever its type.

use std::sync::Arc;

use virtq::wire::{QueueIndex, Status};

use super::runner::Runner;
use crate::faults::{Fault, force_completion};

/// A handle to an attached device that outlives its [`Attached`](super::Attached).
#[derive(Clone, Debug)]
pub(crate) struct DeviceHandle(pub(super) Arc<Runner>);

impl DeviceHandle {
    pub(crate) fn step(&self) -> bool {
        self.0.step()
    }

    pub(crate) fn status(&self) -> Status {
        self.0.shared.status()
    }

    pub(crate) fn kick_count(&self) -> u64 {
        self.0.shared.counters().kicks
    }

    pub(crate) fn config_generation(&self) -> u32 {
        self.0.shared.with_state(|state| state.config.generation)
    }

    pub(crate) fn last_fault(&self) -> Option<Fault> {
        self.0.shared.with_state(|state| state.injector.injected_faults.last().copied())
    }

    pub(crate) fn report(&self) -> String {
        self.0.shared.format_report(true)
    }

    /// Stops the device for good, and writes a used entry to each queue, to end a driver's wait on
    /// memory. Each `attempt` writes another entry.
    pub(crate) fn force_completions(&self, attempt: u16) {
        self.0.shared.with_state(|state| {
            let status = state.negotiation.status;
            state.negotiation.status |= Status::NEEDS_RESET | Status::FEATURES_OK;
            // A driver that ignores a refusal of its features waits on queues that were never enabled.
            // A queue that is not ready may still have the addresses of a ring that has been freed.
            if status.contains(Status::DRIVER_OK) && !status.contains(Status::FEATURES_OK) {
                for index in 0..state.queues.setups.len() {
                    if state.queues.setups[index].ready && state.queues.active[index].is_none() {
                        state.enable_queue(QueueIndex(index as u16));
                    }
                }
            }
            state
                .queues
                .active
                .iter_mut()
                .flatten()
                .for_each(|queue| force_completion(queue, attempt));
        });
    }
}
