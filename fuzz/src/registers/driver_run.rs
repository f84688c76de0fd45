//! Our drivers under `DriverHarness`, with faulty registers, each kind of DMA, and recovery.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arbitrary::Arbitrary;
use virtq::dma::{Bounce, DirectDma, PAGE_SIZE};
use virtq::{DeviceAddress, Options, Platform};
use virtq_emu::Machine;
use virtq_emu::fuzz::{DriverHarness, FuzzInput};

use super::context::{DriverContext, Event, Events};
use super::probe::probe_device;
use super::target::DeviceTarget;

#[derive(Arbitrary)]
struct KernelConfig {
    is_bounced: bool,
    /// Bit `n` hides each page whose frame number is `n` modulo 8 from direct DMA.
    untranslated_pages: u8,
}

pub fn fuzz_driver<T: DeviceTarget>(target: T, input: &[u8]) -> Events {
    // Our drivers poll in each wait, and the limit allows for an emulated CPU on a loaded host.
    let harness = DriverHarness::new().defer_kicks().timeout(Duration::from_secs(300));
    // SAFETY: the device is stepped, so it runs only within the driver's calls. `SliceCaller` passes those no
    // slice of guest memory if the registers are faulty.
    let harness = unsafe { harness.with_register_faults() };
    let mut events = Events::new();
    harness.run(input, target.new_model(), |harness_context, input| {
        let context = DriverContext::new(harness_context);
        let options = Options::new()
            .queue_size(input.choose(&[16, 4, 5]))
            .staging_size(input.choose(&[256 << 10, 64 << 10, 1 << 20]));
        let (kernel, has_translated) = (input.read::<KernelConfig>(), Arc::default());
        let platform =
            create_platform(harness_context.machine, &kernel, Arc::clone(&has_translated));

        let probed = context.check(probe_device(harness_context, input));
        let driver = probed.map(|transport| match kernel.is_bounced {
            true => target.new_driver(transport, Bounce(platform), options),
            false => target.new_driver(transport, platform, options),
        });
        if let Some(driver) = driver.and_then(|result| context.check(result)) {
            run_with_recovery(target, driver, options, &context, input);
        }
        events = context.into_events();
        events.extend(has_translated.load(Relaxed).then_some(Event::DirectDma));
        Ok(())
    });
    events
}

/// Runs operations on `driver`, and replaces it through `Device::recover` wherever `input` selects.
fn run_with_recovery<T: DeviceTarget>(
    target: T,
    mut driver: T::Driver,
    options: Options,
    context: &DriverContext<'_, T::Model>,
    input: &mut FuzzInput<'_>,
) {
    loop {
        let len = input.read_u8().checked_sub(0xc0).map_or(usize::MAX, usize::from);
        let handle = T::get_device(&driver).clone();
        target.run_operations(driver, context, &mut input.split_off(len));
        if input.remaining().is_empty() {
            return;
        }
        // `run_operations` expects the data of a new model.
        context.device.with(|device| device.model = target.new_model());
        let result =
            handle.recover(|transport, platform| target.new_driver(transport, platform, options));
        let Some(recovered) = context.check(result) else { return };
        context.record(Event::Recovery);
        driver = recovered;
    }
}

/// Returns a platform that offers direct DMA to slices in guest memory.
fn create_platform(
    machine: &Machine,
    config: &KernelConfig,
    has_translated: Arc<AtomicBool>,
) -> impl Platform + Clone + use<> {
    // SAFETY: only the region's addresses are read.
    let memory = unsafe { machine.memory() };
    let (start, len) = memory.regions().next().expect("the machine has a region");
    let host_start = memory.host_pointer(start, len).expect("the region is mapped").addr().get();
    let untranslated_pages = config.untranslated_pages;
    let translate = move |page: usize| -> Option<DeviceAddress> {
        let offset = page.checked_sub(host_start).filter(|&offset| offset < len)?;
        (untranslated_pages >> (offset / PAGE_SIZE % 8) & 1 == 0).then(|| {
            has_translated.store(true, Relaxed);
            start.offset(offset)
        })
    };
    // SAFETY: the device sees each page of the region at that address, for as long as the platform lives.
    unsafe { DirectDma::paged(machine.platform(), translate) }
}
