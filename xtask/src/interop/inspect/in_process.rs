//! Runs `raw_driver.c` in this process, against a `Machine`.

use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::process::Command;
use std::ptr::NonNull;
use std::time::Duration;

use anyhow::{Context, Result};
use libloading::Library;
use virtq::transport::Registers;
use virtq::wire::{DeviceAddress, Width};
use virtq_emu::guest::{Port, Threading};
use virtq_emu::{Attached, BlkDevice, Machine};

use super::guest::{RAM_LEN, locate_source};
use crate::tools::run;

/// As in `guest.c`.
const DMA_ADDRESS: u32 = 0x20_0000;
const DMA_LEN: usize = 32 << 10;

/// More than the checker waits before it reports a missed kick.
const IDLE_STEP_COUNT: usize = 200;

/// `struct platform` in `raw_driver.h`.
#[repr(C)]
struct Platform<'a> {
    context: &'a Bus,
    read: extern "C" fn(&Bus, u32) -> u32,
    write: extern "C" fn(&Bus, u32, u32, u32),
    wait_for_interrupt: extern "C" fn(&Bus) -> c_int,
    delay: extern "C" fn(),
    report_submitted: extern "C" fn(),
    memory: NonNull<u8>,
    memory_address: u32,
    options: *const c_char,
    request_count: u32,
}

struct Bus {
    registers: Port,
    device: Attached<BlkDevice>,
}

extern "C" fn read_register(bus: &Bus, offset: u32) -> u32 {
    bus.registers.read(offset as usize, Width::Word)
}

extern "C" fn write_register(bus: &Bus, offset: u32, width: u32, value: u32) {
    bus.registers.write(offset as usize, Width::for_field(width as usize), value);
}

extern "C" fn wait_for_interrupt(bus: &Bus) -> c_int {
    (0..IDLE_STEP_COUNT).any(|_| bus.device.wait_for_interrupt(Duration::ZERO)).into()
}

extern "C" fn do_nothing() {}

pub struct HostDriver(Library);

pub struct HostRun {
    pub has_succeeded: bool,
    pub has_violations: bool,
    pub report: String,
}

impl HostDriver {
    pub fn build(directory: &Path) -> Result<Self> {
        let library = directory.join("raw_driver.so");
        let mut compiler = Command::new("cc");
        compiler.args("-O1 -Wall -Werror -shared -fPIC -o".split(' ')).arg(&library);
        run(compiler.arg(locate_source("raw_driver.c")))?;
        // SAFETY: the library has no initializer.
        Ok(Self(unsafe { Library::new(&library) }?))
    }

    pub fn run(&self, options: &str, request_count: u32) -> Result<HostRun> {
        let machine =
            Machine::with_memory(&[(DeviceAddress::new(0), RAM_LEN)], Threading::Stepped)?;
        let device = machine.attach_mmio(BlkDevice::in_memory(1 << 20));
        // SAFETY: only the driver and its device use the machine's memory, both on this thread.
        let (registers, memory) = unsafe { (device.registers(), machine.memory()) };
        let (bus, options) = (Bus { registers, device }, CString::new(options)?);
        let platform = Platform {
            context: &bus,
            read: read_register,
            write: write_register,
            wait_for_interrupt,
            delay: do_nothing,
            report_submitted: do_nothing,
            memory: (memory.host_pointer(DeviceAddress::new(DMA_ADDRESS.into()), DMA_LEN))
                .context("the DMA memory is outside the machine's RAM")?,
            memory_address: DMA_ADDRESS,
            options: options.as_ptr(),
            request_count,
        };
        // SAFETY: this is the signature in `raw_driver.h`, and the driver accesses only `DMA_LEN` bytes.
        let result = unsafe {
            self.0.get::<unsafe extern "C" fn(&Platform) -> c_int>("run_driver")?(&platform)
        };
        let has_violations = !bus.device.violations().is_empty();
        Ok(HostRun { has_succeeded: result != 0, has_violations, report: bus.device.report() })
    }
}
