//! One file of checks for each type of device. They print `name: value` lines for the host to read.

mod balloon;
mod blk;
mod blk_features;
mod display;
mod edid;
mod entropy;
mod file_copy;
mod fs;
mod input;
mod net;
mod ninep;
mod scene;
mod scsi;
mod serial;
mod sound;
mod tso;
mod vsock;

use virtq::device::Device;
use virtq::dma::AnyPlatform;
use virtq::{AnyTransport, DeviceType, Error, Features, Platform, Transport};

use crate::bus::Slot;
use crate::{interrupts, memory};

/// Makes a driver, uses it, and drops it, which leaves the device ready for the next. A wrong result
/// panics.
type Check = fn(AnyTransport, AnyPlatform) -> Result<(), Error>;

fn get_checks(device: DeviceType, offered: Features) -> &'static [Check] {
    match device {
        DeviceType::BLOCK if offered.contains(virtq::wire::blk::MQ) => blk_features::CHECKS,
        DeviceType::BLOCK => blk::CHECKS,
        DeviceType::CONSOLE => serial::CHECKS,
        DeviceType::ENTROPY => entropy::CHECKS,
        DeviceType::GPU if offered.contains(virtq::wire::gpu::EDID) => edid::CHECKS,
        DeviceType::GPU => display::CHECKS,
        DeviceType::NETWORK if offered.contains(virtq::wire::net::HOST_TSO4) => tso::CHECKS,
        DeviceType::NETWORK => net::CHECKS,
        DeviceType::NINE_P => ninep::CHECKS,
        DeviceType::FS => fs::CHECKS,
        DeviceType::BALLOON => balloon::CHECKS,
        DeviceType::INPUT => input::CHECKS,
        DeviceType::SOUND => sound::CHECKS,
        ::scsi::wire::SCSI_HOST => scsi::CHECKS,
        DeviceType::VSOCK => vsock::CHECKS,
        _ => &[],
    }
}

/// Runs the checks for the device in `slot`, if there is one.
pub fn run(slot: &Slot) -> Result<(), Error> {
    // SAFETY: this function sees each slot once, and each transport is dropped before the next.
    let open = || unsafe { slot.open() };
    let Some((device, offered)) =
        open()?.map(|transport| (transport.device_type(), transport.offered_features()))
    else {
        return Ok(());
    };
    match slot {
        Slot::Mmio { base, .. } => println!("found: {device} on mmio at {base:#x}"),
        Slot::Pci(function, _) => println!("found: {device} on pci at {}", function.address()),
    }

    // A confidential guest would ask its CPU. This kernel lets QEMU's `iommu_platform=on` choose.
    let restricted = offered.contains(Features::ACCESS_PLATFORM);
    let platform = if restricted {
        memory::create_bounce_platform()
    } else {
        memory::create_direct_platform()
    }?;
    for check in get_checks(device, offered) {
        check(open()?.expect("the device is still there"), platform.clone())?;
        interrupts::detach();
    }
    println!("wired interrupts: {}", interrupts::get_wired_count());
    println!("MSI-X interrupts: {}", interrupts::get_msix_count());
    println!("checks passed: {}", get_checks(device, offered).len());
    Ok(())
}

/// Takes a new driver's interrupts, and prints what it negotiated.
fn attach(device: &Device) {
    interrupts::attach(device);
    println!("features: {:#x}", device.features());
    println!("buffers: {:?}", device.platform().profile().coherence);
}

/// Repeats `work` until it has slept, and been woken by the device, several times. Once would not
/// do: a quick device may finish before the driver has to sleep.
fn repeat_until_interrupted(mut work: impl FnMut() -> Result<(), Error>) -> Result<(), Error> {
    let count = || interrupts::get_wired_count() + interrupts::get_msix_count();
    let target_count = count() + 8;
    while count() < target_count {
        work()?;
    }
    Ok(())
}
