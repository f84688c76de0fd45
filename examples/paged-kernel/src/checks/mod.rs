//! One file for each device. They print `name: value` lines for the host to read, and a wrong result panics.

mod disk;
mod display;
mod keyboard;
mod network;

use alloc::boxed::Box;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use virtq::device::Device;
use virtq::wait::Parker;
use virtq::{DeviceType, Error, HeapPlatform, Mmio, Platform, Transport};

use crate::threads::{self, Semaphore};
use crate::{interrupts, paging};

/// The number of times that a driver has asked for the address of a page of a thread's stack.
static STACK_TRANSLATION_COUNT: AtomicUsize = AtomicUsize::new(0);

impl Parker for Semaphore {
    fn park(&self) {
        self.down();
    }

    fn unpark(&self) {
        self.up();
    }
}

pub fn run_all() -> Result<(), Error> {
    disk::check_direct_dma()?;
    disk::check_threads()?;
    disk::check_handler()?;
    network::check_handler()?;
    keyboard::check_handler()?;
    display::check_second_mapping()?;
    println!("stack bytes used: {}", threads::measure_stacks().max().unwrap_or(0));
    Ok(())
}

fn create_platform() -> impl Platform + Clone {
    let virt_to_phys = |page| {
        STACK_TRANSLATION_COUNT.fetch_add(usize::from(page >= paging::STACKS), Relaxed);
        paging::translate(page).expect("the page is mapped")
    };
    // SAFETY: devices reach all RAM at its physical addresses, and no page is ever unmapped.
    unsafe { HeapPlatform::new(virt_to_phys).with_direct_dma() }
}

/// A device's interrupt line. Dropping it drops the handler, and whatever that owns.
struct Line(usize);

impl Line {
    /// Acknowledges each of `device`'s interrupts, and then calls `handler`.
    fn set_handler(&self, device: &Device, mut handler: impl FnMut() + Send + 'static) {
        println!("features: {:#x}", device.features());
        let interrupts = device.interrupts();
        let handler = move || {
            if !interrupts.handle().is_empty() {
                handler();
            }
        };
        interrupts::set_handler(self.0, Some(Box::new(handler)));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        interrupts::set_handler(self.0, None);
    }
}

fn find_device(device_type: DeviceType) -> Result<(Mmio, Line), Error> {
    for line in 1..=8 {
        // SAFETY: a slot is mapped here, and each check drops its driver before the next starts.
        if let Some(transport) = unsafe { Mmio::probe((0x1000_0000 + line * 0x1000) as _, 0x1000) }?
            && transport.device_type() == device_type
        {
            return Ok((transport, Line(line)));
        }
    }
    panic!("no {device_type} device")
}
