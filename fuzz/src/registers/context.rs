//! The oracle for a driver's results, and a record of what a run reached.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use strum::{Display, VariantArray};
use virtq::{Error, Wait};
use virtq_emu::fuzz::{DeviceBehavior, FuzzContext, MutatingDevice};
use virtq_emu::{Attached, Device};

/// Something that happened in a run. Tests use these to show that the target reaches it.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Event {
    /// The driver returned an error or wrong data, and the only injected faults were mutated responses.
    MutatedResponseConsumed,
    /// The same, for a mutated configuration.
    MutatedConfigConsumed,
    /// The same, with no injected fault at all.
    UnexplainedResult,
    /// The driver translated a caller's slice for the device.
    DirectDma,
    /// A copied transfer had several requests in flight.
    PipelinedCopy,
    /// A write timed out or was cancelled.
    AbandonedWrite,
    /// A pending future was dropped.
    Cancellation,
    /// `Device::recover` returned a new driver.
    Recovery,
}

/// The events of one run.
pub type Events = BTreeSet<Event>;

/// The device of one run, as the code that calls its driver sees it.
pub struct DriverContext<'a, M> {
    pub device: &'a Attached<MutatingDevice<M>>,
    /// Without one, the device conforms and has no limits.
    harness: Option<&'a FuzzContext<'a, M>>,
    events: RefCell<Events>,
    /// A result has differed from a conforming device's, so later differences have no single cause.
    has_diverged: Cell<bool>,
}

impl<'a, M: Device> DriverContext<'a, M> {
    pub fn new(harness: &'a FuzzContext<'a, M>) -> Self {
        Self { harness: Some(harness), ..Self::without_harness(harness.device) }
    }

    pub fn without_harness(device: &'a Attached<MutatingDevice<M>>) -> Self {
        let (harness, events, has_diverged) = Default::default();
        Self { device, harness, events, has_diverged }
    }

    pub fn is_hostile(&self) -> bool {
        self.harness.is_some_and(FuzzContext::is_hostile)
    }

    /// As [`FuzzContext::has_faulty_registers`].
    pub fn has_faulty_registers(&self) -> bool {
        self.harness.is_some_and(FuzzContext::has_faulty_registers)
    }

    /// As [`FuzzContext::has_injected_register_fault`].
    pub fn has_register_fault(&self) -> bool {
        self.harness.is_some_and(FuzzContext::has_injected_register_fault)
    }

    /// A timeout that a conforming device always meets.
    pub fn timeout(&self) -> impl Wait + use<M> {
        self.harness.map_or(DeviceBehavior::Prompt, |harness| harness.behavior).timeout()
    }

    /// Returns the value of `result`. An error is a finding if the device conforms.
    #[track_caller]
    pub fn check<T>(&self, result: Result<T, impl Into<Error>>) -> Option<T> {
        let result = result.map_err(Into::into);
        match result {
            Ok(_) => {}
            // The timeout for a hostile device is so short that it can expire with no fault.
            Err(Error::TimedOut) => self.mark_diverged(),
            Err(_) => self.attribute_divergence(),
        }
        match self.harness {
            Some(harness) => harness.check(result),
            None => Some(result.expect("the driver failed on a conforming device")),
        }
    }

    /// Checks a condition that holds if the device conforms. `message` describes its failure.
    #[track_caller]
    pub fn expect(&self, condition: bool, message: &str) {
        if !condition {
            assert!(self.is_hostile(), "{message}");
            self.attribute_divergence();
        }
    }

    /// Polls `future` once, and cancels it if it is pending.
    pub fn poll_once<T>(
        &self,
        future: impl Future<Output = Result<T, Error>>,
    ) -> Result<Option<T>, Error> {
        match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => result.map(Some),
            Poll::Pending => {
                self.record(Event::Cancellation);
                Ok(None)
            }
        }
    }

    /// Stops attributing unexpected results to a cause.
    pub fn mark_diverged(&self) {
        self.has_diverged.set(true);
    }

    pub fn record(&self, event: Event) {
        self.events.borrow_mut().insert(event);
    }

    pub fn into_events(self) -> Events {
        self.events.into_inner()
    }

    /// Records the cause of the run's first unexpected result, if only one is possible.
    fn attribute_divergence(&self) {
        if self.has_diverged.replace(true)
            || self.has_register_fault()
            || !self.device.lies().is_empty()
        {
            return;
        }
        let get_mutations = |device: &mut MutatingDevice<M>| {
            (device.mutated_response_count(), device.is_config_mutated())
        };
        match self.device.with(get_mutations) {
            (0, false) => self.record(Event::UnexplainedResult),
            (0, true) => self.record(Event::MutatedConfigConsumed),
            (_, false) => self.record(Event::MutatedResponseConsumed),
            (_, true) => {}
        }
    }
}
