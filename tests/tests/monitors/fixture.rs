//! One device on one preset, with a 256 KiB pool, and the three call styles.

use std::ops::Deref;
use std::time::Duration;

use virtq::Wait;
use virtq_emu::faults::Quirk;
use virtq_emu::{Device, Interface, Machine, Model, Monitor};
use virtq_tests::{Fixture, PoolInMachine, connect_interrupt, expire_after, halt_with_timeout};

/// A call that makes more steps than this has hung.
const MAX_STEPS: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStyle {
    Spin,
    Halt,
    Async,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub monitor: Monitor,
    pub interface: Interface,
    pub uses_msix: bool,
    pub style: CallStyle,
}

/// Runs `test` on every monitor that has the device, on each of its interfaces, with each kind of
/// interrupt and each call style.
pub fn for_each_case<D: Device>(make_device: impl Fn() -> D, test: impl Fn(&MonitorFixture<D>)) {
    for &monitor in Monitor::ALL {
        for_each_case_of(monitor, &make_device, &test);
    }
}

pub fn for_each_case_of<D: Device>(
    monitor: Monitor,
    make_device: impl Fn() -> D,
    test: impl Fn(&MonitorFixture<D>),
) {
    let has_pin = matches!(monitor, Monitor::Qemu | Monitor::Kvmtool);
    for &interface in monitor.interfaces(make_device().device_type()) {
        for style in [CallStyle::Spin, CallStyle::Halt, CallStyle::Async] {
            for uses_msix in [false, true] {
                let is_possible = match uses_msix {
                    true => interface.is_pci(),
                    false => has_pin || !interface.is_pci() || style == CallStyle::Spin,
                };
                if is_possible {
                    let case = Case { monitor, interface, uses_msix, style };
                    let fixture = MonitorFixture::new(case, make_device());
                    test(&fixture);
                    fixture.device.assert_no_violations();
                }
            }
        }
    }
}

/// The shared fixture, with a case and a pool.
pub struct MonitorFixture<D: Device> {
    base: Fixture<D>,
    pub case: Case,
    pub platform: PoolInMachine,
}

impl<D: Device> Deref for MonitorFixture<D> {
    type Target = Fixture<D>;

    fn deref(&self) -> &Self::Target {
        &self.base
    }
}

impl<D: Device> MonitorFixture<D> {
    pub fn new(case: Case, device: D) -> Self {
        let mut model = Model::new(case.interface).monitor(case.monitor);
        if case.style != CallStyle::Spin {
            // A stepped device otherwise completes before the driver sleeps, and no interrupt is needed.
            model = model.personality(Quirk::Late);
        }
        let base = Fixture::with_machine(Machine::new(), device, model);
        let platform = PoolInMachine::new::<{ 256 * 1024 }>(base.machine.platform());
        Self { base: if case.uses_msix { base.with_msix() } else { base }, case, platform }
    }

    /// Installs the handlers that a kernel would: one for each MSI-X vector, or one for the line.
    pub fn connect_interrupts(&self, driver: &virtq::device::Device) {
        match self.case.uses_msix {
            true => self.route_interrupts(driver),
            false => connect_interrupt(&self.device, driver),
        }
    }

    /// Polls, and expires after `MAX_STEPS`.
    pub fn make_spin_wait(&self) -> impl Wait + use<D> {
        expire_after(MAX_STEPS)
    }

    /// Sleeps, and panics if no interrupt can come.
    pub fn make_halt_wait(&self) -> impl Wait {
        halt_with_timeout(&self.device, Duration::ZERO)
    }
}

impl<D: Device> Drop for MonitorFixture<D> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in {:?}\n{}", self.case, self.device.report());
        }
    }
}

/// Makes a call in the fixture's style: `call!(fixture, disk, read | read_async, 0, &mut data)`.
macro_rules! call {
    ($fixture:expr, $driver:expr, $blocking:ident | $async:ident $(, $argument:expr)*) => {
        match $fixture.case.style {
            $crate::fixture::CallStyle::Spin => $driver.$blocking($($argument,)* $fixture.make_spin_wait()).unwrap(),
            $crate::fixture::CallStyle::Halt => $driver.$blocking($($argument,)* $fixture.make_halt_wait()).unwrap(),
            $crate::fixture::CallStyle::Async => $fixture.block_on($driver.$async($($argument),*)).unwrap(),
        }
    };
}

pub(crate) use call;

/// `len` bytes that differ from sector to sector, and for each `seed`.
pub fn make_pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| ((index + seed) % 251) as u8).collect()
}
