//! Running seeded cases on an in-process device in an ordinary test, with no fuzzing engine.

use std::any::Any;
use std::mem::discriminant;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fmt, thread};

use virtq::wire::{DeviceAddress, RingFormat};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use super::case::Case;
use super::generator::Generator;
use super::in_process::Failure;
use super::limits::{CaseError, MIN_REGION_LEN};
use super::plan::Plan;

/// Above 4 GiB, so that a device that truncates an address fails.
const RAM: (DeviceAddress, usize) = (DeviceAddress::new(1 << 32), MIN_REGION_LEN);

/// How many more hangs shrinking may cause. Each leaves a thread running.
const MAX_SHRINK_HANGS: usize = 12;

type DeviceFn = dyn Fn(&GuestMemoryMmap, &Plan) + Send + Sync;

/// Runs cases on a device, catches its panics and hangs, and shrinks the first case that fails.
///
/// Each case gets new memory and a thread of its own. A thread that hangs cannot be stopped, and runs
/// until the process exits.
///
/// ```
/// use virtq_emu::guest::malformed::{DeviceKind, DeviceRunner, Generator, Template};
///
/// let runner = DeviceRunner::new(|_memory, _plan| panic!("serve the queue here"));
/// let generator = Generator::new(Template::new(DeviceKind::Entropy));
/// let finding = runner.run(&generator, 0..1000).unwrap_err();
/// assert_eq!(finding.failure.to_string(), "the device panicked: serve the queue here");
/// assert!(runner.replay(&finding.case).is_err());
/// ```
pub struct DeviceRunner {
    device: Arc<DeviceFn>,
    timeout: Duration,
}

/// A shrunk case, and how the device fails it. `Debug` and `Display` both draw the ring.
#[non_exhaustive]
pub struct Finding {
    /// The case.
    pub case: Case,
    /// What the device did.
    pub failure: Failure,
}

impl DeviceRunner {
    /// `device` creates a device, sets its queue up from the plan, and serves the queue until it is
    /// empty or broken.
    pub fn new(device: impl Fn(&GuestMemoryMmap, &Plan) + Send + Sync + 'static) -> Self {
        Self { device: Arc::new(device), timeout: Duration::from_secs(5) }
    }

    /// Sets the time after which a case counts as a hang. The default is 5 seconds.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs a valid case, and then the case of each of `seeds`, until one fails.
    pub fn run(&self, generator: &Generator, seeds: Range<u64>) -> Result<(), Box<Finding>> {
        let mut framings = generator.framings.iter();
        let valid =
            framings.find_map(|&framing| generator.generate_valid(RingFormat::Split, framing));
        let valid = valid.unwrap_or_else(|| generator.generate_from_bytes(&[]));
        for case in [valid].into_iter().chain(seeds.map(|seed| generator.generate(seed))) {
            self.replay(&case).map_err(|failure| self.shrink_finding(&case, failure))?;
        }
        Ok(())
    }

    /// Runs one case, and [checks](Plan::check_memory) the memory afterwards.
    pub fn replay(&self, case: &Case) -> Result<(), Failure> {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(RAM.0.get()), RAM.1)])
            .map_err(CaseError::from_memory_error)?;
        let (plan, device) = (case.write_to(&memory)?, Arc::clone(&self.device));
        let (sender, receiver) = mpsc::channel();
        let run_device = move || {
            let result = panic::catch_unwind(AssertUnwindSafe(|| device(&memory, &plan)));
            // After a timeout there is no receiver.
            _ = sender.send((result, memory, plan));
        };
        thread::Builder::new().spawn(run_device).map_err(CaseError::from_memory_error)?;
        let (result, memory, plan) =
            receiver.recv_timeout(self.timeout).map_err(|_| Failure::Hang(self.timeout))?;
        result.map_err(|payload| Failure::Panic(get_panic_message(&*payload).into()))?;
        plan.check_memory(&memory)
    }

    fn shrink_finding(&self, case: &Case, mut failure: Failure) -> Box<Finding> {
        let mut hang_count = 0;
        let case = case.shrink(|candidate| {
            let result =
                if hang_count < MAX_SHRINK_HANGS { self.replay(candidate) } else { Ok(()) };
            let Err(next) = result else { return false };
            hang_count += usize::from(matches!(next, Failure::Hang(_)));
            let is_same_kind = discriminant(&next) == discriminant(&failure);
            if is_same_kind {
                failure = next;
            }
            is_same_kind
        });
        Box::new(Finding { case, failure })
    }
}

fn get_panic_message(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(no message)")
}

impl fmt::Debug for DeviceRunner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceRunner").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.failure)?;
        let Ok(plan) = self.case.build(RAM) else { return Ok(()) };
        write!(f, "\ncase: {}", plan.signature())?;
        plan.violation.iter().try_for_each(|violation| write!(f, "\n{violation}"))?;
        write!(f, "\n{}", plan.draw())
    }
}

impl fmt::Debug for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Finding {}
