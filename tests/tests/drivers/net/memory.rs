//! How much of a pool the driver takes.

use std::alloc::Layout;

use virtq::net::NetOptions;
use virtq::wire::{QueueSize, net};
use virtq::{Blk, Error, Features, Net, Platform, Spin};
use virtq_emu::{BlkDevice, Interface, Machine, Model, NetDevice};
use virtq_tests::PoolInMachine;

use super::fixture::*;

#[test]
fn the_defaults_fit_256_kib_and_leave_enough_for_a_disk() {
    for mtu in [68, 1500, 1501, 9000, 24000, 32768, 60000] {
        for interface in Interface::ALL {
            for masked in [Features::empty(), net::MRG_RXBUF] {
                println!("MTU {mtu} on {interface:?} without {masked:?}");
                let machine = Machine::new();
                let platform = PoolInMachine::new::<{ 256 * 1024 }>(machine.platform());
                let model = Model::new(interface).without(masked);
                let device = machine.attach(NetDevice::new().with_mtu(mtu), model);
                let _net = Net::new(device.transport(), platform.clone()).unwrap();
                if mtu <= 9000 {
                    let device =
                        machine.attach(BlkDevice::in_memory(1 << 20), Model::new(interface));
                    let mut disk = Blk::new(device.transport(), platform).unwrap();
                    disk.read(0, &mut vec![0; 1 << 20], Spin).unwrap();
                }
            }
        }
    }
}

#[test]
fn large_fixed_rings_fit_512_kib_and_the_error_reports_a_sufficient_size() {
    const POOL_LEN: usize = 512 * 1024;
    let create_driver = |free_len: usize| {
        let machine = Machine::new();
        let platform = PoolInMachine::new::<POOL_LEN>(machine.platform());
        if free_len < POOL_LEN {
            platform.alloc_private(Layout::array::<u8>(POOL_LEN - free_len).unwrap()).unwrap();
        }
        let model = Model::new(Interface::LegacyPci).max_queue_size(QueueSize::new(4096).unwrap());
        let device = machine.attach(NetDevice::new(), model.without(net::CTRL_VQ));
        Net::new(device.transport(), platform).map(|net| NetFixture { net, device })
    };
    create_driver(POOL_LEN).unwrap().exercise(1514);

    let Err(Error::OutOfMemory { bytes }) = create_driver(256 * 1024) else {
        panic!("two rings of 4096 entries and the buffers exceed 256 KiB");
    };
    assert!((256 * 1024..POOL_LEN).contains(&bytes), "{bytes}");
    create_driver(bytes).unwrap().exercise(1514);
}

#[test]
fn offloads_that_exceed_256_kib_name_the_option_to_reduce() {
    let create_driver = |options: NetOptions| {
        let machine = Machine::new();
        let platform = PoolInMachine::new::<{ 256 * 1024 }>(machine.platform());
        let device = machine.attach_mmio(NetDevice::new());
        Net::with_options(device.transport(), platform, options)
            .map(|net| net.tx.max_tso_len(net::IpVersion::V4))
    };
    assert_eq!(create_driver(NetOptions::new().segmentation_offload(32768)), Ok(Some(32768)));

    for options in
        [NetOptions::new().segmentation_offload(u16::MAX), NetOptions::new().large_receive()]
    {
        let error = create_driver(options).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { bytes } if bytes > 256 * 1024), "{error}");
        assert!(error.to_string().contains("`NetOptions`"), "{error}");
    }
}
