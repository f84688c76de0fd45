//! A back end that has served valid rings.

use std::fmt;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use virtq::wire::{Features, RingFormat};

use super::back_end::BackEnd;
use super::baseline::{Baseline, Lifetime};
use super::calibration::calibrate_runner;
use super::memory::RAM;
use super::outcome::{Outcome, ProbeError};
use super::runner::Runner;
use super::settings::Settings;
use crate::guest::malformed::{Case, Fault, Generator, Plan, Template};
use crate::state::lock;

/// A back end that has served valid rings. Each ring gets a connection of its own.
pub struct Probe {
    runner: Mutex<Runner>,
    pub(super) settings: Settings,
    pub(super) baseline: Baseline,
}

impl Probe {
    /// Checks that the back end at `path` serves valid rings, on one connection after another.
    pub fn new(path: impl AsRef<Path>, settings: Settings) -> Result<Self, ProbeError> {
        Self::calibrate(BackEnd::new(path.as_ref().into(), None), settings)
    }

    /// Runs `command`, and checks that it serves valid rings at `path`.
    ///
    /// The command is started again whenever it exits, crashes or hangs, after its socket has been
    /// removed. Its process group is killed when the probe is dropped, or this process ends in any way.
    pub fn spawn(
        path: impl AsRef<Path>,
        command: Command,
        settings: Settings,
    ) -> Result<Self, ProbeError> {
        Self::calibrate(BackEnd::new(path.as_ref().into(), Some(command)), settings)
    }

    fn calibrate(back_end: BackEnd, settings: Settings) -> Result<Self, ProbeError> {
        let mut runner = Runner::new(back_end, settings.clone())?;
        calibrate_runner(&mut runner)?;
        Ok(Self { baseline: runner.baseline.clone(), runner: Mutex::new(runner), settings })
    }

    /// The settings that it was created with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The ring formats that are probed. There is at least one.
    pub fn formats(&self) -> Vec<RingFormat> {
        self.baseline.valid_rings.iter().map(|ring| ring.case.format).collect()
    }

    /// The used length of each of the template's requests, as the back end served them.
    pub fn used_lengths(&self) -> &[u32] {
        &self.baseline.valid_rings[0].used_lengths
    }

    /// Behaviour of the back end that limits what the probe can see, in a sentence each.
    pub fn list_limitations(&self) -> Vec<String> {
        let Baseline { lifetime, keeps_socket, exit_panic, .. } = &self.baseline;
        let runner = lock(&self.runner);
        let mut notes = Vec::from_iter(exit_panic.as_ref().map(|location| {
            format!("after a valid ring too, the back end {location}; that panic is ignored")
        }));
        if runner.is_restarted_by_another_process() {
            notes.push("each connection has a new process, so a crash can go unseen".into());
        } else if *lifetime == Lifetime::Persistent
            && !keeps_socket
            && runner.back_end.pid().is_none()
        {
            notes.push(
                "the back end is in another PID namespace, so a restart is not visible".into(),
            );
        }
        notes
    }

    /// Offers the ring that `seed` gives for `fault`.
    pub fn offer(&self, fault: Fault, seed: u64) -> Result<Outcome, ProbeError> {
        self.offer_case(&self.generate_fault(fault, seed))
    }

    /// The case that [`offer`](Self::offer) runs.
    pub fn generate_fault(&self, fault: Fault, seed: u64) -> Case {
        self.create_generator(fault.format).generate_fault(fault, seed)
    }

    /// Offers `case`, and checks that the back end survived it. Check [`Case::needs_allow_writes`]
    /// first if the case comes from a file.
    pub fn offer_case(&self, case: &Case) -> Result<Outcome, ProbeError> {
        self.offer_with_timeout(case, self.settings.timeout)
    }

    /// The plan that [`offer_case`](Self::offer_case) executes, with the probe's guest addresses.
    pub fn build_plan(case: &Case) -> Result<Plan, ProbeError> {
        case.build(RAM).map_err(|error| ProbeError::UnusableCase(error.to_string()))
    }

    pub(super) fn offer_with_timeout(
        &self,
        case: &Case,
        timeout: Duration,
    ) -> Result<Outcome, ProbeError> {
        let (Template { device, queue, .. }, probed) = (&case.template, &self.settings.template);
        if (device, *queue) != (&probed.device, probed.queue) {
            let reason = format!("it is for queue {queue} of the device type {device}");
            return Err(ProbeError::UnusableCase(reason));
        }
        lock(&self.runner).run_case(case, &Self::build_plan(case)?, timeout)
    }

    /// A generator that uses only the framing that the back end is known to serve.
    pub(super) fn create_generator(&self, format: RingFormat) -> Generator {
        let mut generator = Generator::new(self.settings.template.clone());
        generator.features = self.baseline.offered;
        generator.features.set(Features::RING_PACKED, format == RingFormat::Packed);
        (generator.memory_len, generator.sequences) = (RAM.1, true);
        if let Some(ring) = self.baseline.find_valid_ring(format) {
            generator.framings = vec![ring.framing];
        }
        generator
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Probe").field("settings", &self.settings).finish_non_exhaustive()
    }
}
