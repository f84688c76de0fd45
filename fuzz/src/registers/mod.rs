//! Whole devices of every type, over MMIO and PCI, in both directions.
//!
//! An input's first byte selects a [`DeviceKind`], and its second one of three scenarios: our driver under
//! [`fuzz::DriverHarness`] with faulty registers, our model under [`fuzz::device`], or our register models under
//! arbitrary accesses.

mod context;
mod devices;
mod driver_run;
mod probe;
mod register_fuzzer;
mod target;

use strum::{Display, VariantArray};
use virtq_emu::fuzz::{self, FuzzInput};

pub use self::context::{Event, Events};
use self::devices::{balloon, blk, console, fs, gpu, input, net, ninep, rng, rtc, sound, vsock};
use self::target::DeviceTarget;

/// The device types, in the order in which an input's first byte selects them.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum DeviceKind {
    Blk,
    Console,
    Rng,
    Net,
    NineP,
    Input,
    Gpu,
    Vsock,
    Rtc,
    Fs,
    Balloon,
    Sound,
}

/// Runs one input.
pub fn run(input: &[u8]) {
    trace(input);
}

/// As [`run`], and returns the device type and what its driver did.
pub fn trace(input: &[u8]) -> (DeviceKind, Events) {
    let input = &mut FuzzInput::new(input);
    let kind = input.choose(DeviceKind::VARIANTS);
    let run_scenario = match kind {
        DeviceKind::Blk => run_scenario::<blk::BlkTarget>,
        DeviceKind::Console => run_scenario::<console::ConsoleTarget>,
        DeviceKind::Rng => run_scenario::<rng::RngTarget>,
        DeviceKind::Rtc => run_scenario::<rtc::RtcTarget>,
        DeviceKind::Net => run_scenario::<net::NetTarget>,
        DeviceKind::NineP => run_scenario::<ninep::NinePTarget>,
        DeviceKind::Input => run_scenario::<input::InputTarget>,
        DeviceKind::Gpu => run_scenario::<gpu::GpuTarget>,
        DeviceKind::Vsock => run_scenario::<vsock::VsockTarget>,
        DeviceKind::Fs => run_scenario::<fs::FsTarget>,
        DeviceKind::Balloon => run_scenario::<balloon::BalloonTarget>,
        DeviceKind::Sound => run_scenario::<sound::SoundTarget>,
    };
    (kind, run_scenario(input))
}

fn run_scenario<T: DeviceTarget>(input: &mut FuzzInput<'_>) -> Events {
    let (scenario, target) = (input.choose_index(6), input.read::<T>());
    match scenario {
        0..4 => return driver_run::fuzz_driver(target, input.remaining()),
        4 => {
            let samples = target.sample_requests();
            let samples = Vec::from_iter(samples.iter().map(Vec::as_slice));
            fuzz::device(input.remaining(), target.new_model(), &samples, T::request_checker());
        }
        _ => register_fuzzer::fuzz_registers(target, input),
    }
    Events::new()
}
