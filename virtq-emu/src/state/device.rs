//! Sequences the operations that involve several parts of a device: reset, queue activation and
//! serving (§3).

use virtq::wire::{Features, QueueIndex, Status};

use super::config::ConfigState;
use super::interrupt::{InterruptSet, iter_queue_mask};
use super::interrupt_router::InterruptRouter;
use super::model::Model;
use super::monitor::{Monitor, Preset, StatusAction};
use super::negotiation::Negotiation;
use super::queue_table::{MAX_QUEUES, QueueTable};
use crate::devices::{ActiveQueue, Device, Queues};
use crate::faults::{Fault, FaultInjector, InjectorAction};
use crate::memory::GuestMemory;
#[cfg(vhost_user)]
use crate::queue::Base;
use crate::rules::{self, Log, Violation};
use crate::trace::{DeviceTracer, Marker, Trace};

/// A device model, and the state that every transport keeps for it.
pub(crate) struct DeviceState {
    pub(crate) device: Box<dyn Device>,
    pub(crate) model: Model,
    pub(crate) negotiation: Negotiation,
    pub(crate) config: ConfigState,
    pub(crate) queues: QueueTable,
    pub(crate) router: InterruptRouter,
    /// Boxed, to keep the fields of the serving path close together.
    pub(crate) preset: Option<Box<Preset>>,
    pub(crate) injector: FaultInjector,
    pub(crate) log: Log,
    pub(crate) tracer: Option<Box<DeviceTracer>>,
    /// The length of `log` at the last reset or completed request.
    pub(super) log_len_at_progress: usize,
    /// The number of chains served.
    pub(crate) request_count: u64,
    /// The transport takes and delivers these after each operation.
    pub(crate) pending_interrupts: InterruptSet,
}

impl DeviceState {
    pub(crate) fn new(device: Box<dyn Device>, model: Model, memory: GuestMemory) -> Self {
        let mut injector = FaultInjector::new(model.personality);
        let size_limit = injector.limit_queue_size(model.max_queue_size);
        let preset = model.monitor.and_then(|monitor| Preset::new(monitor, &*device));
        let queue_count =
            preset.as_ref().map_or(device.queue_count(), Preset::queue_count).min(MAX_QUEUES);
        let max_sizes = (0..queue_count).map(QueueIndex).map(|index| {
            preset.as_ref().map_or(size_limit, |preset| preset.queue_size(index).min(size_limit))
        });
        let vector_count = model.msix_vectors.or(preset.as_ref().and_then(Preset::msix_vectors));
        let offered = model.select_features(device.features(), preset.as_ref());
        let mut state = Self {
            negotiation: Negotiation::new(model.interface, device.device_type(), offered),
            config: ConfigState::new(device.config_rules()),
            queues: QueueTable::new(max_sizes.collect(), memory),
            router: InterruptRouter::new(
                queue_count.into(),
                vector_count.unwrap_or(queue_count + 1),
            ),
            device,
            model,
            preset: preset.map(Box::new),
            injector,
            log: Log::default(),
            tracer: None,
            log_len_at_progress: 0,
            request_count: 0,
            pending_interrupts: InterruptSet::default(),
        };
        state.config.bytes = state.build_config();
        state
    }

    /// Records the events of the queues that are enabled from now on in `trace`.
    pub(crate) fn start_trace(&mut self, trace: &Trace) {
        self.tracer = Some(Box::new(DeviceTracer::new(trace, self.device.device_type())));
    }

    /// Adds the new violations to the trace, if there is one.
    #[inline]
    pub(crate) fn trace_violations(&mut self) {
        if let Some(tracer) = &mut self.tracer {
            std::hint::cold_path();
            let missed_kicks =
                self.queues.iter().filter_map(|(_, queue)| queue.stall_detector.missed_kick());
            let violations = self.log.entries().iter().chain(missed_kicks);
            violations.for_each(|violation| tracer.record_violation(violation));
        }
    }

    /// A trace needs the ring checker, which finds each chain as it becomes available.
    fn needs_checker(&self) -> bool {
        self.model.is_checked || self.tracer.is_some()
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.negotiation.is_legacy()
    }

    pub(crate) fn monitor(&self) -> Option<Monitor> {
        self.model.monitor
    }

    /// The value of the status register.
    pub(super) fn visible_status(&self) -> Status {
        let from_preset = self.preset.as_deref().and_then(Preset::status_override);
        from_preset.unwrap_or(self.negotiation.visible_status())
    }

    /// Handles a write of a `status` other than 0.
    pub(crate) fn write_status(&mut self, status: Status) {
        let Self { preset, negotiation, queues, injector, log, .. } = self;
        let action =
            preset.as_mut().map(|preset| preset.filter_status(status, negotiation, queues));
        match action.unwrap_or(StatusAction::Apply) {
            StatusAction::Apply => negotiation
                .write_status(status, log, || injector.try_inject(Fault::RefuseFeatures))
                .unwrap_or_else(|violation| self.fail(violation)),
            StatusAction::Ignore => {}
            StatusAction::SetNeedsReset => {
                negotiation.status = status;
                self.set_needs_reset();
            }
        }
    }

    /// Records a violation that cannot be served, and stops until the driver resets the device.
    pub(crate) fn fail(&mut self, violation: Violation) {
        let violation = match violation.queue().and_then(|index| self.queues.get_mut(index)) {
            Some(queue) => queue.annotate_violation(violation),
            None => violation,
        };
        self.log.record(violation.fatal());
        self.set_needs_reset();
    }

    pub(crate) fn set_needs_reset(&mut self) {
        self.negotiation.status |= Status::NEEDS_RESET;
        self.pending_interrupts.config |= self.negotiation.is_driver_ok();
    }

    /// Releases every queue at once, even if the status register reports the reset later.
    /// `pending_kicks` has a bit for each queue whose kick has not been delivered.
    pub(crate) fn reset(&mut self, pending_kicks: u64) {
        for (index, queue) in self.queues.iter() {
            let violation =
                queue.stall_detector.missed_kick().filter(|_| pending_kicks >> index & 1 == 0);
            violation.into_iter().for_each(|violation| self.log.record(violation.clone()));
        }
        self.negotiation.reset(|| self.injector.choose_reset_reads());
        self.injector.reset();
        self.log.follows_fault = false;
        self.log_len_at_progress = self.log.entries().len();
        self.queues.reset();
        self.pending_interrupts = InterruptSet::default();
        self.router.reset();
        self.device.reset();
        self.refresh_config();
    }

    fn build_config(&self) -> Vec<u8> {
        let order = self.negotiation.byte_order();
        let mut config = self.device.config(order);
        self.preset.iter().for_each(|preset| preset.patch_config(&mut config, order));
        config
    }

    /// Reads `len` bytes of the configuration, at most four. `None` if they are out of range.
    pub(crate) fn read_config(&mut self, offset: usize, len: usize) -> Option<u32> {
        let value =
            self.config.read(offset, len, &self.negotiation, &mut self.injector, &mut self.log)?;
        self.log.record_error(self.device.check_config_read(offset, len));
        Some(value)
    }

    /// Writes the low `len` bytes of `value` to the configuration. `None` if they are out of range.
    pub(crate) fn write_config(&mut self, offset: usize, len: usize, value: u32) -> Option<()> {
        self.config.check_write(offset, len, &self.negotiation, &mut self.log)?;
        let order = self.negotiation.byte_order();
        self.device.write_config(offset, &value.to_le_bytes()[..len], order);
        // The driver made this change, so it needs neither an interrupt nor a new generation.
        self.config.bytes = self.build_config();
        Some(())
    }

    /// Notifies the driver if the model's configuration has changed.
    pub(crate) fn refresh_config(&mut self) {
        if !self.device.config_equals(&self.config.bytes, self.negotiation.byte_order())
            && let config = self.build_config()
            && config != self.config.bytes
        {
            self.config.bytes = config;
            self.notify_config_change();
        }
    }

    fn notify_config_change(&mut self) {
        self.config.increment_generation();
        self.pending_interrupts.config |= self.negotiation.is_driver_ok();
    }

    /// Whether an injected fault makes every queue's maximum size read as 0.
    pub(crate) fn hides_queues(&mut self) -> bool {
        self.injector.try_inject(Fault::NoQueues)
            || self.is_legacy() && self.injector.try_inject(Fault::RefuseFeatures)
    }

    /// Handles the register write that enables a queue.
    pub(crate) fn write_queue_enable(&mut self, index: QueueIndex) {
        self.log.record_error(self.queues.check_enable_order(index, &self.negotiation));
        self.enable_queue(index);
    }

    pub(crate) fn enable_queue(&mut self, index: QueueIndex) {
        if let Some(preset) = &mut self.preset
            && preset.intercept_queue_enable(index, &self.negotiation, &mut self.queues)
        {
            return;
        }
        let is_checked = self.needs_checker();
        self.activate_queue(index, |queue| {
            if is_checked {
                queue.enable_checker();
            }
        });
    }

    /// As [`enable_queue`](Self::enable_queue), for a ring that has advanced to `base`.
    #[cfg(vhost_user)]
    pub(crate) fn resume_queue(&mut self, index: QueueIndex, base: Base) {
        let is_checked = self.needs_checker();
        let earlier = self.queues.take_suspended(index);
        self.activate_queue(index, |queue| queue.resume(base, is_checked, earlier));
    }

    fn activate_queue(&mut self, index: QueueIndex, prepare: impl FnOnce(&mut ActiveQueue)) {
        match self.queues.enable(index, &self.negotiation, &mut self.log) {
            Ok(queue) => {
                prepare(queue);
                if let Some(tracer) = &self.tracer {
                    queue.enable_tracer(tracer.create_queue_tracer(index));
                }
                if self.injector.holds_completions() {
                    queue.hold_completions();
                }
                queue.is_stream = self.device.is_stream(index);
                queue.flush_violations(&mut self.log);
            }
            Err(violation) => self.fail(violation.in_queue(index)),
        }
    }

    /// Disables a queue, and returns its position if it was active.
    #[cfg(vhost_user)]
    pub(crate) fn suspend_queue(&mut self, index: QueueIndex) -> Option<Base> {
        let queue = self.queues.get_mut(index)?;
        // A ring that an injected fault has corrupted cannot be resumed.
        let (base, needs_reset) = (queue.suspend(), queue.is_halted);
        self.finish_poll(InjectorAction { needs_reset, ..InjectorAction::default() });
        self.queues.suspend(index);
        Some(base)
    }

    /// Completes a queue's requests without the device model, and returns whether it has more.
    #[cfg(vhost_user)]
    pub(crate) fn discard_requests(&mut self, index: QueueIndex) -> bool {
        let Some(queue) = self.queues.get_mut(index) else { return false };
        queue.discard_requests().unwrap_or_else(|violation| {
            self.fail(violation);
            false
        })
    }

    /// Handles a write of 1 to a queue's reset register.
    pub(crate) fn reset_queue(&mut self, index: QueueIndex) {
        if !self.negotiation.accepted.contains(Features::RING_RESET) {
            let message = "the queue is reset without RING_RESET";
            self.log.record(Violation::new(rules::QRESET_REGISTER, message).in_queue(index));
        }
        if let Some(preset) = &mut self.preset {
            if preset.intercept_queue_reset(index, &self.negotiation) {
                return;
            }
            if let Some(max_polls) = preset.begin_orphaning(index, &mut self.queues) {
                (0..max_polls).take_while(|_| self.serve()).for_each(drop);
                self.preset.iter_mut().for_each(|preset| preset.end_orphaning(&mut self.queues));
            }
        }
        self.queues.reset_queue(index, self.injector.choose_reset_reads());
    }

    /// Polls the device model once, and returns whether it completed any request.
    pub(crate) fn serve(&mut self) -> bool {
        if !self.negotiation.is_running() {
            return false;
        }
        self.log.follows_fault = self.injector.has_injected;
        self.preset.iter_mut().for_each(|preset| preset.complete_orphans(&mut self.queues));
        let initial_count = self.request_count;
        let mut queues = Queues {
            active_queues: &mut self.queues.active,
            memory: &self.queues.memory,
            features: self.negotiation.accepted,
            request_count: &mut self.request_count,
            is_config_stale: false,
            filter: self.preset.as_deref_mut().map(|preset| preset as _),
        };
        let result = self.device.serve(&mut queues);
        if queues.is_config_stale {
            // The driver requested the change and needs no interrupt, but may be halfway through a read.
            self.config.bytes = self.build_config();
            self.config.increment_generation();
        }
        let action = match self.injector.holds_completions() {
            true => self.injector.process_served(&mut self.queues.active),
            false => InjectorAction::default(),
        };
        self.finish_poll(action);
        let has_progressed = self.request_count != initial_count;
        if has_progressed {
            self.log_len_at_progress = self.log.entries().len();
        }
        result.unwrap_or_else(|violation| self.fail(violation));
        has_progressed
    }

    /// Advances the fault injector's clock, and returns whether it had pending work.
    pub(crate) fn tick_injector(&mut self) -> bool {
        if !self.negotiation.is_running() {
            return false;
        }
        let was_busy = self.injector.is_busy(&mut self.queues.active);
        let action = self.injector.tick(&mut self.queues.active, self.negotiation.accepted);
        self.finish_poll(action);
        was_busy
    }

    /// Collects each queue's interrupt and violations, and performs the injector's `action`.
    fn finish_poll(&mut self, action: InjectorAction) {
        for (index, queue) in self.queues.active.iter_mut().enumerate() {
            let Some(queue) = queue else { continue };
            self.pending_interrupts.queues |= u64::from(queue.needs_interrupt()) << index;
            queue.flush_violations(&mut self.log);
        }
        // A legacy device serves before DRIVER_OK, and must not interrupt spuriously then.
        if action.interrupts != 0 && self.negotiation.is_driver_ok() {
            for index in iter_queue_mask(action.interrupts & !self.pending_interrupts.queues) {
                self.queues
                    .get_mut(index)
                    .into_iter()
                    .for_each(|queue| queue.record_marker(Marker::Interrupt));
            }
            self.pending_interrupts.queues |= action.interrupts;
        }
        if action.config_changed {
            self.notify_config_change();
        }
        if action.needs_reset {
            self.set_needs_reset();
        }
    }

    /// As [`Device::list_overdue_responses`]. After an injected fault, a message may not have arrived.
    pub(crate) fn list_overdue_responses(&self) -> Vec<Violation> {
        if self.injector.has_injected { Vec::new() } else { self.device.list_overdue_responses() }
    }

    /// Checks why the driver may be waiting for each queue, unless an injected fault explains it. Call
    /// it after a period with no requests.
    pub(crate) fn check_stalls(&mut self) {
        if self.negotiation.is_running() && !self.injector.has_injected {
            self.queues.active.iter_mut().flatten().for_each(ActiveQueue::check_stall);
            self.finish_poll(InjectorAction::default());
        }
    }

    /// Enables kicks on the empty queues, and serves the requests that arrived before that. If it
    /// returns `false`, the driver kicks for the next chain that the device needs.
    pub(crate) fn prepare_sleep(&mut self) -> bool {
        // A poll that completes nothing may still peek at more chains, and need a kick for a later one.
        self.arm_queues(ActiveQueue::enable_notification)
            && (self.serve() || self.arm_queues(ActiveQueue::rearm_after_peek))
    }

    /// Calls `arm` on every queue of a running device, and returns whether any has new chains.
    fn arm_queues(&mut self, arm: impl Fn(&mut ActiveQueue) -> bool) -> bool {
        let queues = self.queues.active.iter_mut().flatten();
        self.negotiation.is_running() && queues.fold(false, |is_busy, queue| arm(queue) | is_busy)
    }
}
