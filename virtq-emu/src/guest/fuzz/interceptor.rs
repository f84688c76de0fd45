//! Observes a driver's register accesses: steps the device, injects faults, and detects an endless loop.

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::thread;

use virtq::wire::Status;

use super::register_faults::RegisterFaults;
use crate::guest::machine::DeviceHandle;
use crate::state::lock;

/// More than any personality delays a full queue by. It ends a stream that a handler keeps refilling.
const MAX_STEPS: usize = 4096;

/// How many of the last accesses a finding lists.
const HISTORY_LEN: usize = 6;

/// A block of registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Region {
    Mmio,
    PciConfig,
    /// The part of a BAR at this bus address.
    Bar(u64),
}

#[derive(Clone, Copy, Debug)]
struct Access {
    region: Region,
    offset: usize,
    value: u32,
    is_write: bool,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { region, offset, value, is_write } = *self;
        f.write_str(if is_write { "write " } else { "read " })?;
        match region {
            Region::Mmio => write!(f, "virtio-mmio offset {offset:#x}"),
            Region::PciConfig => write!(f, "PCI configuration offset {offset:#x}"),
            Region::Bar(address) => write!(f, "BAR address {:#x}", address + offset as u64),
        }?;
        write!(f, ": {value:#x}")
    }
}

#[derive(Debug, Default)]
struct State {
    faults: Option<RegisterFaults>,
    /// The newest is first.
    history: [Option<Access>; HISTORY_LEN],
    /// Accesses in the current driver call.
    access_count: u64,
    /// The configuration's generation when the current driver call began.
    initial_generation: u32,
    kick_count: u64,
    has_set_driver_ok: bool,
}

/// The state that all the registers of one device share.
#[derive(Debug)]
pub(in crate::guest) struct Interceptor {
    pub(super) device: DeviceHandle,
    max_accesses: u64,
    steps_on_kick: bool,
    state: Mutex<State>,
    /// Set during a step, in which an interrupt handler may access registers.
    is_stepping: AtomicBool,
    /// The finding that has ended the run. The device is then never stepped again.
    pub(super) finding: OnceLock<String>,
    /// Whether the driver's thread has panicked with `finding`.
    pub(super) is_reported: AtomicBool,
}

impl Interceptor {
    pub(super) fn new(
        device: DeviceHandle,
        max_accesses: u64,
        steps_on_kick: bool,
        faults: Option<RegisterFaults>,
    ) -> Self {
        let state = Mutex::new(State { faults, ..State::default() });
        let (is_stepping, finding, is_reported) = Default::default();
        Self { device, max_accesses, steps_on_kick, state, is_stepping, finding, is_reported }
    }

    /// One that only steps `device`.
    #[cfg(feature = "virtio-drivers")]
    pub(in crate::guest) fn unbounded(device: DeviceHandle) -> Self {
        Self::new(device, u64::MAX, true, None)
    }

    /// Returns what the driver reads from a register, whose own value `read_register` returns.
    pub(super) fn read(
        &self,
        region: Region,
        offset: usize,
        read_register: impl FnOnce() -> u32,
    ) -> u32 {
        let is_same = |access: &Access| (access.region, access.offset) == (region, offset);
        let is_poll = lock(&self.state).history[..2].iter().flatten().any(is_same);
        if is_poll && self.steps_on_kick {
            self.step(1);
        }
        let mut value = read_register();
        if let Some(faults) = &mut lock(&self.state).faults {
            value = faults.filter_read(region == Region::PciConfig, offset, value);
        }
        self.record(Access { region, offset, value, is_write: false });
        // This ends a loop in a destructor, which cannot panic while the finding unwinds.
        if self.finding.get().is_some() { 0 } else { value }
    }

    /// Handles a write that has just reached the device.
    pub(super) fn record_write(&self, region: Region, offset: usize, value: u32) {
        self.record(Access { region, offset, value, is_write: true });
        let kick_count = self.device.kick_count();
        let mut state = lock(&self.state);
        state.has_set_driver_ok |= self.device.status().contains(Status::DRIVER_OK);
        if let Some(faults) = state.faults.as_mut().filter(|_| region != Region::PciConfig) {
            faults.record_write(value);
        }
        let is_kick = std::mem::replace(&mut state.kick_count, kick_count) != kick_count;
        drop(state);
        if is_kick {
            self.serve_pending();
        }
    }

    /// Handles one poll of a `virtq` wait.
    pub(super) fn poll(&self) {
        lock(&self.state).faults.iter_mut().for_each(RegisterFaults::record_poll);
        self.step(1);
        self.raise_finding();
    }

    /// Steps the device until it has no work, since the driver may now wait on memory alone.
    pub(super) fn serve_pending(&self) {
        if self.steps_on_kick {
            self.step(MAX_STEPS);
        }
    }

    fn step(&self, max_steps: usize) {
        if self.finding.get().is_none() && !self.is_stepping.swap(true, Relaxed) {
            (0..max_steps).take_while(|_| self.device.step()).for_each(drop);
            self.is_stepping.store(false, Relaxed);
        }
    }

    /// Restarts the count of accesses, between two driver calls.
    pub(super) fn begin_call(&self) {
        self.raise_finding();
        let generation = self.device.config_generation();
        let mut state = lock(&self.state);
        (state.access_count, state.initial_generation) = (0, generation);
    }

    fn record(&self, access: Access) {
        let mut state = lock(&self.state);
        state.history.rotate_right(1);
        state.history[0] = Some(access);
        state.access_count += 1;
        let is_over_limit = state.access_count > self.max_accesses;
        drop(state);
        if is_over_limit {
            let limit = self.max_accesses;
            self.set_finding(&format!("one driver call made more than {limit} register accesses"));
        }
        self.raise_finding();
    }

    /// Ends the run with a finding that has `summary` as its first line, unless it already has one.
    pub(super) fn set_finding(&self, summary: &str) {
        self.finding.get_or_init(|| {
            let cause = self.device.last_fault().map(|fault| format!(", after the fault {fault}"));
            let mut message = format!("endless loop: {summary}{}\n", cause.unwrap_or_default());
            let generation = self.device.config_generation();
            let state = lock(&self.state);
            let change_count = generation.wrapping_sub(state.initial_generation);
            if change_count > 1000 {
                _ = writeln!(
                    message,
                    "config_generation changed {change_count} times in this call: limit the retries of a configuration read"
                );
            }
            message += "the last register accesses:\n";
            for access in state.history.iter().rev().flatten() {
                _ = writeln!(message, "  {access}");
            }
            drop(state);
            message + &self.device.report()
        });
    }

    /// Panics with the finding, if there is one.
    pub(super) fn raise_finding(&self) {
        if let Some(finding) = self.finding.get().filter(|_| !thread::panicking()) {
            self.is_reported.store(true, Relaxed);
            panic!("{finding}");
        }
    }

    pub(super) fn has_accesses(&self) -> bool {
        lock(&self.state).history[0].is_some()
    }

    pub(super) fn has_set_driver_ok(&self) -> bool {
        lock(&self.state).has_set_driver_ok
    }

    /// Whether there are register faults, and they satisfy `predicate`.
    pub(super) fn has_faults(&self, predicate: impl FnOnce(&RegisterFaults) -> bool) -> bool {
        lock(&self.state).faults.as_ref().is_some_and(predicate)
    }
}
