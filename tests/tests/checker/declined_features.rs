//! A limit that comes with a feature or an interface does not bind a driver that does not use it.

use virtq::device::{Needs, Setup};
use virtq::queue::Readable;
use virtq::transport::Registers;
use virtq::wire::Width::{Byte, Half, Word};
use virtq::wire::pci::{Command, capability, header, legacy, msix};
use virtq::wire::{DeviceAddress, QueueIndex, blk};
use virtq::{Buffer, DeviceType, Features, Options, Queue};
use virtq_emu::guest::Threading;
use virtq_emu::{BlkDevice, Interface, Machine, Model, NetDevice};
use virtq_tests::raw_driver::blk::{DATA, RawBlkDriver, SPLIT};

#[test]
fn one_sector_is_read_from_larger_blocks_without_blk_size() {
    let driver = RawBlkDriver::running(SPLIT);
    driver.device.with(|disk| {
        *disk = BlkDevice::in_memory(64 << 10).with_block_size(4096);
        disk.memory().unwrap().fill(7);
    });
    driver.publish_read();
    driver.kick();
    driver.settle();
    driver.device.assert_no_violations();
    let mut response = [0xff; 513];
    driver.memory.read(DeviceAddress::new(DATA), &mut response).unwrap();
    assert_eq!((&response[..512], response[512]), (&[7; 512][..], blk::S_OK));
}

#[test]
fn a_long_frame_is_sent_without_the_mtu_feature() {
    for frame_len in [1600, 65_535] {
        let machine = Machine::new();
        let device = machine.attach_mmio(NetDevice::new());
        let needs =
            Needs { device_type: DeviceType::NETWORK, features: Features::empty(), queues: 2 };
        let mut setup =
            Setup::new(device.transport(), machine.platform(), needs, Options::new()).unwrap();
        let mut queue = Queue::new(&mut setup, QueueIndex(1)).unwrap();
        setup.finish().unwrap();

        let mut packet = Buffer::new(&machine.platform(), 12 + frame_len).unwrap();
        packet[12..].fill(7);
        queue.submit(Readable(packet)).unwrap();
        queue.kick();
        device.step();
        device.assert_no_violations();
        assert_eq!(device.with(NetDevice::take_sent), [vec![7; frame_len]]);
    }
}

#[test]
fn a_legacy_pci_queue_gets_its_vector_after_its_address() {
    let ram = (DeviceAddress::new(0x10_0000), 1 << 20);
    let machine = Machine::with_memory(&[ram], Threading::Stepped).unwrap();
    let device = machine.attach(BlkDevice::in_memory(4096), Model::new(Interface::LegacyPci));
    // SAFETY: nothing else uses the machine's memory.
    let function = unsafe { device.pci_function() };
    let command = Command::IO | Command::MEMORY | Command::BUS_MASTER;
    function.write_config(header::COMMAND, Half, command.bits().into());
    let read_byte = |offset| function.read_config(offset, Byte) as u8;
    let mut offset = read_byte(header::CAPABILITY_LIST);
    while read_byte(offset) != capability::MSIX {
        offset = read_byte(offset + 1);
    }
    function.write_config(offset + msix::CONTROL, Half, msix::ENABLE.into());

    // This interface has no queue_enable: writing the address enables the queue.
    let registers = function.bar(0).unwrap();
    [1, 3].into_iter().for_each(|status| registers.write(legacy::DEVICE_STATUS, Byte, status));
    registers.write(legacy::QUEUE_SELECT, Half, 0);
    registers.write(legacy::QUEUE_PFN, Word, (ram.0.get() >> 12) as u32);
    registers.write(legacy::QUEUE_MSIX_VECTOR, Half, 1);
    assert_eq!(registers.read(legacy::QUEUE_MSIX_VECTOR, Half), 1);
    registers.write(legacy::DEVICE_STATUS, Byte, 7);
    device.assert_no_violations();
}
