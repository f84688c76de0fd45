//! Making a new driver after an error, with the interrupt handler's handle unchanged.

use virtq::wire::blk;
use virtq::{Blk, DeviceType, Error, Options, Spin};
use virtq_emu::{BlkDevice, Interface, Machine, Model};
use virtq_tests::{
    Executor, PausableDevice, TrackingPlatform, connect_interrupt, missing_features,
};

#[test]
fn a_recovered_driver_is_woken_through_the_old_handle() {
    for interface in [Interface::Mmio, Interface::LegacyMmio, Interface::Pci, Interface::LegacyPci]
    {
        let machine = Machine::new();
        let emulated = machine
            .attach(PausableDevice::paused(BlkDevice::in_memory(4096)), Model::new(interface));
        let platform = TrackingPlatform::new(&machine);
        let mut disk = Blk::new(emulated.transport(), platform.clone()).unwrap();
        let device = disk.device().clone();
        connect_interrupt(&emulated, &device);
        let allocation_count = platform.live_count();
        for round in 1..4 {
            emulated.with(|pausable| pausable.should_fail = true);
            assert_eq!(disk.write(0, &[9; 512], Spin), Err(Error::NeedsReset));
            emulated.with(|pausable| pausable.should_fail = false);
            assert_eq!(device.recover(Blk::new).err(), Some(Error::DeviceInUse));
            drop(disk);
            disk = device.recover(Blk::new).unwrap();
            assert_eq!(platform.live_count(), allocation_count);

            let mut tasks = Executor::new();
            tasks.spawn(async { disk.write_async(0, &[round; 512]).await.unwrap() });
            tasks.run_with_device(&emulated);
            assert_eq!(emulated.with(|pausable| pausable.inner.memory().unwrap()[0]), round);
        }
    }
}

#[test]
fn recovery_fails_if_the_features_would_change_and_can_be_retried() {
    let machine = Machine::new();
    let emulated = machine.attach_mmio(BlkDevice::in_memory(4096));
    let device = Blk::new(emulated.transport(), machine.platform()).unwrap().device().clone();
    let options = Options::new().without(blk::FLUSH);
    let changed =
        device.recover(|transport, platform| <Blk>::with_options(transport, platform, options));
    assert_eq!(changed.err(), Some(missing_features(DeviceType::BLOCK, blk::FLUSH)));
    device.recover(Blk::new).unwrap().flush(Spin).unwrap();
    emulated.assert_no_violations();
}
