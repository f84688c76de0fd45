//! A device that several threads access. Kicks, the status and the interrupt status take no lock, so a
//! driver's hot path and its interrupt handler never wait for the device.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Duration;

use crossbeam::sync::Unparker;
use crossbeam::utils::CachePadded;
use portable_atomic::AtomicU64;
use virtq::wire::{Features, InterruptCause, QueueIndex, Status};

use super::device::DeviceState;
use super::diagnosis::Diagnosis;
use super::interrupt::Interrupt;
use super::interrupt_ack::AckTracker;
use super::interrupt_line::{InterruptLine, lock};
use super::model::Model;
use super::queue_table::MAX_QUEUES;
use crate::devices::Device;
use crate::memory::GuestMemory;
use crate::rules::{self, Violation, violation};

/// Event counts since a device was attached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Chains served.
    pub requests: u64,
    /// Doorbell writes.
    pub kicks: u64,
    /// Interrupts raised.
    pub interrupts: u64,
}

/// What a poll does when the queues are empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PollMode {
    /// Leaves kicks disabled, because another poll follows.
    Busy,
    /// Enables kicks.
    EnableNotifications,
}

type InterruptHandler = Arc<dyn Fn(Interrupt) + Send + Sync>;

struct Locked {
    state: DeviceState,
    handler: Option<InterruptHandler>,
}

pub(crate) struct SharedState {
    locked: CachePadded<Mutex<Locked>>,
    is_legacy: bool,
    pub(crate) is_checked: bool,
    has_personality: bool,
    // Copies of fields of the locked state.
    status: AtomicU8,
    ready_mask: AtomicU64,
    has_notification_data: AtomicBool,
    awaits_status_read: AtomicBool,
    /// One bit for each queue that was kicked since the last poll.
    pending_kicks: CachePadded<AtomicU64>,
    kick_count: CachePadded<AtomicU64>,
    /// The causes that the driver has not acknowledged.
    interrupt_status: AtomicU8,
    ack_tracker: AckTracker,
    line: InterruptLine,
    /// The device's own thread, if it has one.
    pub(crate) thread: OnceLock<Unparker>,
}

impl SharedState {
    pub(crate) fn new(device: Box<dyn Device>, model: Model, memory: GuestMemory) -> Self {
        Self {
            is_legacy: model.interface.is_legacy(),
            is_checked: model.is_checked,
            has_personality: !model.personality.is_plain(),
            locked: CachePadded::new(Mutex::new(Locked {
                state: DeviceState::new(device, model, memory),
                handler: None,
            })),
            status: AtomicU8::new(0),
            ready_mask: AtomicU64::new(0),
            has_notification_data: AtomicBool::new(false),
            awaits_status_read: AtomicBool::new(false),
            pending_kicks: AtomicU64::new(0).into(),
            kick_count: AtomicU64::new(0).into(),
            interrupt_status: AtomicU8::new(0),
            ack_tracker: AckTracker::default(),
            line: InterruptLine::default(),
            thread: OnceLock::new(),
        }
    }

    /// Runs `action` under the lock, and then delivers the interrupts that it raised.
    pub(crate) fn with_state<T>(&self, action: impl FnOnce(&mut DeviceState) -> T) -> T {
        let mut locked = lock(&self.locked);
        let value = action(&mut locked.state);
        locked.state.trace_violations();
        self.update_copies(&locked.state);
        if !locked.state.pending_interrupts.is_empty() || !locked.state.router.messages.is_empty() {
            self.deliver_interrupts(locked);
        }
        value
    }

    /// Stores only what has changed, so that the driver's CPU keeps its cache line.
    fn update_copies(&self, state: &DeviceState) {
        let has_data = state.negotiation.accepted.contains(Features::NOTIFICATION_DATA);
        let flags = [
            (&self.has_notification_data, has_data),
            (&self.awaits_status_read, state.negotiation.awaits_status_read()),
        ];
        for (copy, flag) in flags.into_iter().filter(|(copy, flag)| copy.load(Relaxed) != *flag) {
            copy.store(flag, Relaxed);
        }
        if self.ready_mask.load(Relaxed) != state.queues.ready_mask {
            self.ready_mask.store(state.queues.ready_mask, Relaxed);
        }
        if self.status() != state.visible_status() {
            self.status.store(state.visible_status().bits(), Release);
        }
    }

    /// The handler runs after the lock is released, so that it can access the device's registers.
    fn deliver_interrupts(&self, mut locked: MutexGuard<'_, Locked>) {
        let DeviceState { pending_interrupts, preset, negotiation, queues, router, .. } =
            &mut locked.state;
        let mut raised = std::mem::take(pending_interrupts);
        if let Some(preset) = preset {
            raised = preset.filter_interrupts(raised, negotiation, queues, router.uses_msix());
        }
        let (cause, wired) = router.route(raised);
        if !cause.is_empty() {
            self.interrupt_status.fetch_or(cause.bits(), AcqRel);
        }
        let messages = std::mem::take(&mut router.messages);
        let handler = locked.handler.clone();
        drop(locked);
        for interrupt in wired.iter().chain(messages.iter().copied().map(Interrupt::Message)) {
            handler.iter().for_each(|handler| handler(interrupt));
            self.line.raise();
        }
    }

    pub(crate) fn status(&self) -> Status {
        Status::from_bits_retain(self.status.load(Acquire))
    }

    /// Handles the driver's read of the status. It locks only during negotiation or a slow reset.
    pub(crate) fn read_status(&self) -> Status {
        if self.awaits_status_read.load(Relaxed) {
            self.with_state(|state| state.negotiation.record_status_read());
        }
        self.status()
    }

    pub(crate) fn has_notification_data(&self) -> bool {
        self.has_notification_data.load(Relaxed)
    }

    /// Handles a write of status 0. Call it within [`with_state`](Self::with_state).
    pub(crate) fn reset(&self, state: &mut DeviceState) {
        if state.preset.as_mut().is_some_and(|preset| preset.intercept_reset(&state.negotiation)) {
            return;
        }
        self.list_overdue(state).into_iter().for_each(|violation| state.log.record(violation));
        self.ack_tracker.reset();
        state.reset(self.pending_kicks.swap(0, Relaxed));
        self.interrupt_status.store(0, Release);
    }

    /// Resets the device and its PCI function.
    pub(crate) fn power_cycle(&self) {
        self.with_state(|state| {
            // With status 0, neither a personality nor a preset delays or ignores the reset.
            (state.negotiation.status, state.negotiation.pending_reset) = (Status::empty(), None);
            state.preset.iter_mut().for_each(|preset| preset.discard_orphans());
            self.reset(state);
            state.router.reset_function();
        });
    }

    pub(crate) fn interrupt_status(&self) -> InterruptCause {
        InterruptCause::from_bits_retain(self.interrupt_status.load(Acquire))
    }

    /// Reads the interrupt status and clears it, atomically.
    pub(crate) fn take_interrupt_status(&self) -> InterruptCause {
        InterruptCause::from_bits_retain(self.interrupt_status.swap(0, AcqRel))
    }

    /// Handles the driver's read of virtio-mmio's InterruptStatus.
    pub(crate) fn read_interrupt_status(&self) -> InterruptCause {
        let cause = self.interrupt_status();
        if !cause.is_empty() {
            self.ack_tracker.record_read(|| self.kick_count.load(Relaxed));
        }
        cause
    }

    pub(crate) fn acknowledge_interrupt(&self, cause: InterruptCause) {
        if self.interrupt_status.fetch_and(!cause.bits(), AcqRel) & cause.bits() != 0 {
            self.ack_tracker.record_acknowledgement();
        }
    }

    /// The violations that a later action of the driver would withdraw, except missed kicks.
    fn list_overdue(&self, state: &DeviceState) -> Vec<Violation> {
        let mut violations = state.list_overdue_responses();
        violations.extend(self.ack_tracker.find_violation(self.kick_count.load(Relaxed)));
        violations
    }

    pub(crate) fn record_violation(&self, violation: Violation) {
        self.with_state(|state| state.log.record(violation));
    }

    /// Handles a doorbell write. `value` has the queue index, and above it any notification data.
    pub(crate) fn handle_kick(&self, value: u32) {
        let index = QueueIndex(value as u16);
        self.kick_count.fetch_add(1, Relaxed);
        if index.0 >= MAX_QUEUES || self.ready_mask.load(Relaxed) >> index.0 & 1 == 0 {
            return self.with_state(|state| {
                if !state.negotiation.needs_reset() {
                    state.log.record(state.queues.describe_invalid_kick(index, self.is_legacy));
                }
            });
        }
        if !self.is_legacy && !self.status().contains(Status::DRIVER_OK) {
            self.record_violation(
                violation!(
                    rules::INIT_NO_EARLY_KICK,
                    "the queue is kicked before DRIVER_OK",
                    "the device serves nothing until the status has DRIVER_OK (4)"
                )
                .in_queue(index),
            );
        }
        if self.is_checked {
            self.check_kick(index, (value >> 16) as u16);
        }
        self.pending_kicks.fetch_or(1 << index.0, AcqRel);
        self.wake_thread();
    }

    /// Runs the ring checker during a kick, unless that would wait for the device's thread.
    fn check_kick(&self, index: QueueIndex, notification_data: u16) {
        let mut locked = match self.locked.try_lock() {
            Ok(locked) => locked,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) if self.thread.get().is_some() => return,
            // A stepped device's lock is held for at most one step, or one check by the watchdog.
            Err(TryLockError::WouldBlock) => lock(&self.locked),
        };
        let DeviceState { queues, negotiation, log, .. } = &mut locked.state;
        if let Some(queue) = queues.get_mut(index).filter(|_| !negotiation.needs_reset()) {
            queue.check_kick(notification_data);
            queue.flush_violations(log);
        }
    }

    pub(crate) fn wake_thread(&self) {
        self.thread.get().into_iter().for_each(Unparker::unpark);
    }

    /// Polls the device model, and returns whether there may be more work. If it returns `false`
    /// for [`PollMode::EnableNotifications`], the driver kicks for its next request.
    pub(crate) fn poll(&self, mode: PollMode) -> bool {
        self.with_state(|state| {
            if self.pending_kicks.load(Relaxed) != 0 {
                state.queues.handle_kicks(self.pending_kicks.swap(0, AcqRel));
            }
            state.serve() || mode == PollMode::EnableNotifications && state.prepare_sleep()
        })
    }

    /// As [`DeviceState::tick_injector`].
    pub(crate) fn tick_injector(&self) -> bool {
        self.has_personality && self.with_state(DeviceState::tick_injector)
    }

    /// As [`DeviceState::check_stalls`].
    pub(crate) fn check_stalls(&self) {
        if self.is_checked {
            self.with_state(DeviceState::check_stalls);
        }
    }

    fn with_diagnosis<T>(&self, action: impl FnOnce(Diagnosis<'_>, u64) -> T) -> T {
        let state = &lock(&self.locked).state;
        let overdue = self.list_overdue(state);
        action(
            Diagnosis::new(state, self.pending_kicks.load(Relaxed), &overdue),
            state.request_count,
        )
    }

    pub(crate) fn violations(&self) -> Vec<Violation> {
        self.with_diagnosis(|diagnosis, _| diagnosis.violations().cloned().collect())
    }

    /// As [`Diagnosis::format_report`].
    pub(crate) fn format_report(&self, draws_rings: bool) -> String {
        self.with_diagnosis(|diagnosis, _| diagnosis.format_report(draws_rings))
    }

    /// The request count, if anything since the last request could explain a hang.
    pub(crate) fn detect_hang(&self) -> Option<u64> {
        self.with_diagnosis(|diagnosis, count| diagnosis.has_hang_cause().then_some(count))
    }

    pub(crate) fn set_interrupt_handler(&self, handler: Option<InterruptHandler>) {
        // Named, so that the old handler is dropped after the lock is released.
        let _old = std::mem::replace(&mut lock(&self.locked).handler, handler);
    }

    /// As [`InterruptLine::wait`].
    pub(crate) fn wait_for_interrupt(&self, timeout: Duration) -> bool {
        self.line.wait(timeout)
    }

    pub(crate) fn counters(&self) -> Counters {
        let requests = lock(&self.locked).state.request_count;
        Counters { requests, kicks: self.kick_count.load(Relaxed), interrupts: self.line.total() }
    }
}
