//! Which features and sizes set-up arrives at, and what it leaves behind when it fails.

use std::assert_matches;

use virtq::device::{Needs, Setup};
use virtq::wire::{QueueIndex, QueueSize, Status, blk, mmio};
use virtq::{Blk, DeviceType, Error, Features, Options, Queue, Spin, wait};
use virtq_emu::{BlkDevice, Interface, Machine, Model};
use virtq_tests::{
    EchoDevice, EchoRequest, InterceptedMmio, TrackingPlatform, check_echo, create_echo_request,
    missing_features, ring_features, ring_options, start_setup,
};

#[test]
fn either_side_can_mask_any_ring_feature() {
    let (machine, all) = (Machine::new(), ring_features().collect::<Features>());
    for (features, options) in ring_features().zip(ring_options()) {
        let offers_all = Model::new(Interface::Mmio);
        for (model, options) in
            [(offers_all.clone(), options), (offers_all.without(all - features), Options::new())]
        {
            let device = machine.attach(EchoDevice, model);
            let setup = start_setup(device.transport(), machine.platform(), options);
            assert_eq!(setup.device().features() & all, features);
        }
    }
}

#[test]
fn a_modern_device_needs_version_1() {
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::in_memory(4096));
    let options = Options::new().without(Features::VERSION_1);
    let error = <Blk>::with_options(device.transport(), machine.platform(), options).unwrap_err();
    assert_eq!(error, missing_features(DeviceType::BLOCK, Features::VERSION_1));
    assert!(device.status().contains(Status::FAILED));
}

#[test]
fn a_driver_cannot_negotiate_a_transport_feature_that_the_crate_lacks() {
    let machine = Machine::new();
    let own = [0, 23, 41, 42, 50, 63].map(Features::bit).into_iter().collect();
    let reserved = [24, 30, 37, 39, 43, 49].map(Features::bit).into_iter().collect();
    let device = machine.attach(EchoDevice, Model::new(Interface::Mmio).with(own | reserved));
    let needs = Needs { device_type: EchoDevice::TYPE, features: own | reserved, queues: 1 };
    let setup = Setup::new(device.transport(), machine.platform(), needs, Options::new()).unwrap();
    assert_eq!(setup.device().features() & (own | reserved), own);
}

#[test]
fn platform_features_are_taken_when_offered_and_required_behind_an_iommu() {
    let (machine, both) = (Machine::new(), Features::ACCESS_PLATFORM | Features::ORDER_PLATFORM);
    for offered in [Features::empty(), Features::ORDER_PLATFORM, both] {
        for platform in
            [TrackingPlatform::new(&machine), TrackingPlatform::new(&machine).with_iommu()]
        {
            let device = machine
                .attach(BlkDevice::in_memory(4096), Model::new(Interface::Mmio).with(offered));
            let is_unsafe = virtq::Platform::profile(&platform).translated && offered != both;
            match Blk::new(device.transport(), platform) {
                Ok(mut disk) if !is_unsafe => {
                    assert_eq!(disk.device().features() & both, offered);
                    disk.read(0, &mut [0; 512], Spin).unwrap();
                }
                outcome => assert_eq!(
                    (outcome.err(), is_unsafe),
                    (Some(missing_features(DeviceType::BLOCK, Features::ACCESS_PLATFORM)), true)
                ),
            }
        }
    }
}

#[test]
fn a_queue_takes_the_largest_size_that_fits() {
    let machine = Machine::new();
    for (features, options) in ring_features().zip(ring_options()) {
        for (max_size, split) in [(1, 1), (3, 2), (8, 8), (100, 64), (32_768, 128)] {
            let model =
                Model::new(Interface::Mmio).max_queue_size(QueueSize::new(max_size).unwrap());
            let device = machine.attach(BlkDevice::in_memory(4096), model);
            let entries =
                if features.contains(Features::RING_PACKED) { max_size.min(128) } else { split };
            match <Blk>::with_options(device.transport(), machine.platform(), options) {
                Ok(mut disk) => {
                    assert_eq!(disk.queue_size().get(), entries);
                    (0..3).for_each(|sector| disk.write(sector, &[1; 512], Spin).unwrap());
                }
                Err(error) => {
                    assert_eq!(error, Error::QueueTooSmall { entries, needed: 3 });
                    assert!(entries < 3);
                }
            }
            device.assert_no_violations();
        }
    }
}

#[test]
fn impossible_requests_of_set_up_are_named() {
    let machine = Machine::new();
    let device = machine.attach_mmio(EchoDevice);
    let wrong = Error::WrongDevice { expected: virtq::DeviceType::BLOCK, found: EchoDevice::TYPE };
    assert_eq!(Blk::new(device.transport(), machine.platform()).err(), Some(wrong));
    let disk = machine.attach_mmio(BlkDevice::in_memory(4096));
    assert_eq!(
        Blk::new(disk.transport(), Machine::new().platform()).err(),
        Some(Error::PlatformMismatch)
    );

    let mut setup = start_setup(device.transport(), machine.platform(), Options::new());
    let _first = Queue::<EchoRequest>::new(&mut setup, QueueIndex(0)).unwrap();
    for index in [0, EchoDevice::QUEUES, u16::MAX].map(QueueIndex) {
        assert_eq!(Queue::<EchoRequest>::new(&mut setup, index).err(), Some(Error::NoQueue(index)));
    }
    for size in [0, 32_769] {
        *setup.options_mut() = Options::new().queue_size(size);
        assert_eq!(
            Queue::<EchoRequest>::new(&mut setup, QueueIndex(1)).err(),
            Some(Error::BadQueueSize(size))
        );
    }
}

#[test]
fn running_out_at_any_allocation_of_set_up_frees_all_and_sets_failed() {
    let machine = Machine::new();
    for interface in [Interface::Mmio, Interface::LegacyMmio] {
        let device = machine.attach(BlkDevice::in_memory(4096), Model::new(interface));
        let failures = (0..).take_while(|&allocations| {
            let platform = TrackingPlatform::new(&machine);
            platform.fail_after(allocations);
            let error = Blk::new(device.transport(), platform.clone()).err();
            assert_eq!(platform.live_count(), 0);
            error.is_some_and(|error| {
                assert_matches!(error, Error::OutOfMemory { .. });
                // The first allocations come before the device is touched.
                let status = device.status();
                assert!(
                    status.contains(Status::FAILED) || status.is_empty() && allocations < 4,
                    "at allocation {allocations}"
                );
                true
            })
        });
        assert!(failures.count() >= 8);
        device.assert_no_violations();
    }
}

#[test]
fn a_device_that_rejects_driver_ok_gets_the_failed_status() {
    let machine = Machine::new();
    let device = machine.attach_mmio(EchoDevice);
    let registers = InterceptedMmio::new(&device);
    let setup = start_setup(registers.transport(), machine.platform(), Options::new());
    // A queue with no size makes the device set DEVICE_NEEDS_RESET.
    virtq::transport::Registers::write(&registers, mmio::QUEUE_READY, virtq::wire::Width::Word, 1);
    assert_eq!(setup.finish().err(), Some(Error::NeedsReset));
    assert!(device.status().contains(Status::FAILED));
}

#[test]
fn requests_from_before_driver_ok_are_kicked_only_after_it() {
    let machine = Machine::new();
    for options in ring_options() {
        let device = machine.attach_mmio(EchoDevice);
        let mut setup = start_setup(device.transport(), machine.platform(), options);
        let mut queue = Queue::new(&mut setup, QueueIndex(0)).unwrap();
        queue.submit(create_echo_request(&machine.platform(), 7)).unwrap();
        queue.kick();
        assert_eq!(device.counters().kicks, 0);
        setup.finish().unwrap();
        queue.kick();
        assert!(device.step());
        assert_eq!(check_echo(queue.pop().unwrap().unwrap()), 7);
        device.assert_no_violations();
    }
}

#[test]
fn a_kick_carries_the_next_position_if_that_was_negotiated() {
    let (machine, data) = (Machine::new(), Features::NOTIFICATION_DATA);
    // Each request takes two of four entries. A packed ring's wrap counter is the top bit.
    for (masked, kicks) in [
        (Features::RING_PACKED, [0x0001_0002, 0x0002_0002, 0x0003_0002, 0x0004_0002]),
        (Features::empty(), [0x8002_0002, 0x0000_0002, 0x0002_0002, 0x8000_0002]),
        (data, [2; 4]),
    ] {
        let device = machine.attach_mmio(EchoDevice);
        let registers = InterceptedMmio::new(&device);
        let options = Options::new().queue_size(4).without(masked | Features::INDIRECT_DESC);
        let mut setup = start_setup(registers.transport(), machine.platform(), options);
        let mut queue = Queue::new(&mut setup, QueueIndex(2)).unwrap();
        setup.finish().unwrap();
        for number in 0..4 {
            queue.submit(create_echo_request(&machine.platform(), number)).unwrap();
            queue.kick();
            assert_eq!(check_echo(wait::block_on(&mut queue, Spin, Queue::pop).unwrap()), number);
        }
        assert_eq!(registers.writes_to(mmio::QUEUE_NOTIFY), kicks);
        device.assert_no_violations();
    }
}

#[test]
fn a_disk_with_flush_masked_sends_none() {
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::in_memory(4096));
    for (masked, requests) in [(blk::FLUSH, 0), (Features::empty(), 1)] {
        let options = Options::new().without(masked);
        <Blk>::with_options(device.transport(), machine.platform(), options)
            .unwrap()
            .flush(Spin)
            .unwrap();
        assert_eq!(device.counters().requests, requests);
    }
}

#[test]
fn only_the_last_queue_may_have_a_higher_index() {
    let machine = Machine::new();
    let device = machine.attach_mmio(EchoDevice);
    let needs = Needs { device_type: EchoDevice::TYPE, features: Features::empty(), queues: 2 };
    let mut setup =
        Setup::new(device.transport(), machine.platform(), needs, Options::new()).unwrap();
    let queues = [2, 1, 0].map(|index| Queue::<EchoRequest>::new(&mut setup, QueueIndex(index)));
    assert_eq!(queues.map(Result::err), [None, Some(Error::NoQueue(QueueIndex(1))), None]);
}

#[test]
fn no_feature_is_accepted_without_those_that_it_requires() {
    use virtq::wire::net::{CSUM, CTRL_MAC_ADDR, CTRL_RX, CTRL_VLAN, CTRL_VQ, MQ};
    let machine = Machine::new();
    let dependents = CTRL_RX | CTRL_VLAN | CTRL_MAC_ADDR | MQ;
    for (withheld, expected) in [(Features::empty(), dependents | CTRL_VQ | CSUM), (CTRL_VQ, CSUM)]
    {
        let model = Model::new(Interface::Mmio).without(withheld);
        let device = machine.attach(virtq_emu::NetDevice::new().with_pairs(2), model);
        let features = dependents | CTRL_VQ | CSUM;
        let needs =
            virtq::device::Needs { device_type: virtq::DeviceType::NETWORK, features, queues: 1 };
        let setup = virtq::device::Setup::new(
            device.transport(),
            machine.platform(),
            needs,
            Options::new(),
        )
        .unwrap();
        assert_eq!(setup.device().features() & features, expected);
    }
}
