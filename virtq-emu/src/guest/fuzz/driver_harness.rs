//! Fuzzing a driver: the input controls the device.

use std::collections::BTreeMap;
use std::error::Error;
use std::panic::Location;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use virtq::wire::QueueSize;

use super::behavior::{DeviceBehavior, choose_personality};
use super::context::FuzzContext;
use super::input::FuzzInput;
use super::interceptor::Interceptor;
use super::machine::{RAM, assert_no_leaks, create_machine};
use super::mutating_device::MutatingDevice;
use super::register_faults::RegisterFaults;
use super::report::{IdleCause, RunReport};
use super::timeout::run_with_timeout;
use crate::faults::Quirk;
use crate::state::lock;
use crate::{Device, Interface, Personality};

/// A target fails if this many runs serve nothing, before any run has served a request.
const MAX_IDLE_RUNS: u32 = 1000;

/// Runs a driver against a device whose interface, ring features and behaviour a fuzzer's input selects.
///
/// ```
/// use virtq::Blk;
/// use virtq_emu::BlkDevice;
/// use virtq_emu::fuzz::{Campaign, DriverHarness, RunReport};
///
/// fn fuzz_disk(input: &[u8]) -> RunReport {
///     DriverHarness::new().run(input, BlkDevice::in_memory(256 * 512), |context, input| {
///         let mut disk = Blk::new(context.transport()?, context.machine.platform())?;
///         while let Some(sector) = input.next_u8() {
///             let mut data = [1; 512];
///             context.check(disk.read(u64::from(sector), &mut data, context.timeout()));
///             assert!(context.is_hostile() || data == [0; 512]);
///         }
///         Ok(())
///     })
/// }
///
/// Campaign::run(1, 50, fuzz_disk).assert_passed();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct DriverHarness {
    interfaces: Vec<Interface>,
    behaviors: Vec<DeviceBehavior>,
    excluded: Personality,
    allowed_rules: Vec<&'static str>,
    min_queue_size: u16,
    max_register_accesses: u64,
    timeout: Duration,
    steps_on_kick: bool,
    has_register_faults: bool,
}

impl DriverHarness {
    /// Uses every interface and behaviour, and allows no violation.
    pub fn new() -> Self {
        Self {
            interfaces: Interface::ALL.into(),
            behaviors: DeviceBehavior::ALL.into(),
            excluded: Personality::default(),
            allowed_rules: Vec::new(),
            min_queue_size: FuzzInput::MIN_QUEUE_SIZE,
            max_register_accesses: 200_000,
            timeout: Duration::from_secs(10),
            steps_on_kick: true,
            has_register_faults: false,
        }
    }

    /// Uses only these interfaces.
    ///
    /// # Panics
    ///
    /// If `interfaces` is empty.
    #[track_caller]
    pub fn interfaces(mut self, interfaces: &[Interface]) -> Self {
        assert!(!interfaces.is_empty(), "`interfaces` is empty");
        self.interfaces = interfaces.into();
        self
    }

    /// Uses only these behaviours.
    ///
    /// # Panics
    ///
    /// If `behaviors` is empty.
    #[track_caller]
    pub fn behaviors(mut self, behaviors: &[DeviceBehavior]) -> Self {
        assert!(!behaviors.is_empty(), "`behaviors` is empty");
        self.behaviors = behaviors.into();
        self
    }

    /// Leaves out a [`Quirk`], a [`Fault`](crate::faults::Fault), or all those of a [`Personality`]. A
    /// hostile device keeps [`Quirk::Batch`].
    pub fn without(mut self, excluded: impl Into<Personality>) -> Self {
        self.excluded = self.excluded.with(excluded);
        self
    }

    /// Does not count a violation of the [rules](crate::rules) with these ids as a finding.
    pub fn allow_rules(mut self, rule_ids: &[&'static str]) -> Self {
        self.allowed_rules.extend(rule_ids);
        self
    }

    /// Gives each queue at least `size` entries. The default is 4. See [`FuzzInput::choose_model`].
    ///
    /// # Panics
    ///
    /// If `size` is above 32768.
    #[track_caller]
    pub fn min_queue_size(mut self, size: u16) -> Self {
        assert!(size <= QueueSize::MAX.get(), "min_queue_size {size} is above 32768");
        self.min_queue_size = size;
        self
    }

    /// Limits the register accesses between two calls of [`FuzzContext::check`]. The default is 200,000.
    pub fn max_register_accesses(mut self, count: u64) -> Self {
        self.max_register_accesses = count;
        self
    }

    /// Limits the duration of one run. The default is 10 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Steps the device only when the driver calls [`Registers::idle`](virtq::transport::Registers::idle),
    /// as each `virtq` wait does, and not when it kicks. Requests then stay in flight between calls, so
    /// they can time out, be cancelled, and complete in batches.
    pub fn defer_kicks(mut self) -> Self {
        self.steps_on_kick = false;
        self
    }

    /// Gives a quarter of the hostile devices up to eight registers, or words of PCI configuration
    /// space, that return wrong values.
    ///
    /// # Safety
    ///
    /// Driver and device may then disagree on where the rings are, and the device may write anywhere
    /// in the machine's memory. The caller holds no reference into that memory while the device runs.
    #[allow(unsafe_code)]
    pub unsafe fn with_register_faults(mut self) -> Self {
        self.has_register_faults = true;
        self
    }

    /// Attaches `model` to a new machine, and calls `run_driver` with the rest of `input`. That creates,
    /// uses and drops a driver.
    ///
    /// # Panics
    ///
    /// On a finding:
    ///
    /// - The driver panics, leaks shared memory, or exceeds the limit on register accesses or on time.
    /// - The device conforms, and the driver returns an error or breaks a rule that is not allowed.
    /// - The first 1000 runs from this call site in the process all serve no request. Runs that leave no
    ///   input for `run_driver` do not count.
    ///
    /// A driver that has timed out and does not call the harness within five more seconds cannot be
    /// unwound. The finding and the input then go to standard error, and the process aborts.
    #[track_caller]
    pub fn run<D: Device>(
        &self,
        input: &[u8],
        model: D,
        run_driver: impl FnOnce(&FuzzContext<'_, D>, &mut FuzzInput<'_>) -> Result<(), Box<dyn Error>>,
    ) -> RunReport {
        let (bytes, input) = (input, &mut FuzzInput::new(input));
        let excluded = match self.min_queue_size > FuzzInput::MIN_QUEUE_SIZE {
            true => self.excluded.with(Quirk::TinyQueues),
            false => self.excluded,
        };
        let (behavior, personality) = choose_personality(input, &self.behaviors, excluded);
        let interface = input.choose(&self.interfaces);
        let options = input.choose_model(interface, self.min_queue_size).personality(personality);
        let (max_queue_size, is_hostile) =
            (options.max_queue_size.get(), behavior == DeviceBehavior::Hostile);
        // The device reads the input backwards, so that neither side's reads shift the other's.
        let mutations = input.remaining().iter().rev().copied().filter(|_| is_hostile).collect();
        let faults = (is_hostile && self.has_register_faults).then(|| RegisterFaults::new(input));
        let has_input = !input.remaining().is_empty();

        let machine = &create_machine();
        let device = &machine.attach(MutatingDevice::new(model, mutations), options);
        let interceptor = Arc::new(Interceptor::new(
            device.handle(),
            self.max_register_accesses,
            self.steps_on_kick,
            faults,
        ));
        let context = FuzzContext {
            machine,
            device,
            interface,
            behavior,
            interceptor,
            first_error: Default::default(),
        };
        let result = run_with_timeout(&context.interceptor, self.timeout, bytes, || {
            run_driver(&context, input)
        });

        context.interceptor.raise_finding();
        if !is_hostile {
            self.check_violations(&context);
        }
        context.check(result);
        assert_no_leaks(machine, RAM.1);
        let report = RunReport {
            behavior,
            max_queue_size,
            request_count: device.counters().requests,
            idle_cause: find_idle_cause(&context),
            first_error: context.first_error.into_inner(),
        };
        if has_input {
            check_progress(&report);
        }
        report
    }

    fn check_violations<D: Device>(&self, context: &FuzzContext<'_, D>) {
        let mut rule_ids =
            context.device.violations().into_iter().map(|violation| violation.rule().id);
        if let Some(id) = rule_ids.find(|id| !self.allowed_rules.contains(id)) {
            panic!("the driver broke the rule {id}\n{}", context.device.report());
        }
    }
}

impl Default for DriverHarness {
    fn default() -> Self {
        Self::new()
    }
}

fn find_idle_cause<D: Device>(context: &FuzzContext<'_, D>) -> Option<IdleCause> {
    let counters = context.device.counters();
    (counters.requests == 0).then(|| match counters.kicks {
        _ if !context.interceptor.has_accesses() => IdleCause::NoRegisterAccess,
        _ if !context.interceptor.has_set_driver_ok() => IdleCause::SetupIncomplete,
        0 => IdleCause::NoKick,
        _ => IdleCause::NoCompletion,
    })
}

/// Fails a target that never serves a request. libFuzzer keeps no state for its target and has no end of
/// a campaign, so the count is kept here, for each call site.
#[track_caller]
fn check_progress(report: &RunReport) {
    /// `None` once a run has served a request.
    static IDLE_COUNTS: Mutex<BTreeMap<&Location<'_>, Option<u32>>> = Mutex::new(BTreeMap::new());
    let idle_count = {
        let mut counts = lock(&IDLE_COUNTS);
        let count = counts.entry(Location::caller()).or_insert(Some(0));
        *count = report.idle_cause.and(*count).map(|count| count.saturating_add(1));
        count.unwrap_or(0)
    };
    assert!(
        idle_count < MAX_IDLE_RUNS,
        "the first {idle_count} runs served no request. The last: {report}"
    );
}
