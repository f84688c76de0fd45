//! Legal behaviour next to each of the device's rules, which must not be reported. The violations are
//! in `virtq_tests::violations::net`.

use virtq::wire::net::{self, Config, Mac};
use virtq::{Features, Net, field};
use virtq_emu::{Interface, Machine, Model, NetDevice};
use virtq_tests::violations::net::RawNetDriver;

#[test]
fn a_legacy_driver_may_write_its_address() {
    for interface in [Interface::LegacyMmio, Interface::LegacyPci] {
        let machine = Machine::new();
        let device = machine.attach(NetDevice::new(), Model::new(interface));
        let net = Net::new(device.transport(), machine.platform()).unwrap();
        net.device().write_config(field!(Config, mac), [2, 1, 2, 3, 4, 5]).unwrap();
        assert_eq!(net.control.mac(), Ok(Some(Mac([2, 1, 2, 3, 4, 5]))));
        device.assert_no_violations();
    }
}

#[test]
fn short_buffers_are_legal_without_the_mtu_feature_or_for_a_frame_above_the_mtu() {
    for (features, frame_len) in [(Features::empty(), 9014), (net::MTU, 9015)] {
        for framing in [Features::empty(), net::MRG_RXBUF] {
            let mut driver = RawNetDriver::new(Interface::Mmio, features | framing, &[0]);
            driver.post_buffers(2, 1526);
            driver.inject_frame(frame_len);
            driver.device.assert_no_violations();
        }
    }
}

#[test]
fn a_driver_may_post_its_buffers_late_and_repost_them_slowly() {
    let mut driver = RawNetDriver::new(Interface::Mmio, net::MTU | net::MRG_RXBUF, &[0]);
    driver.post_buffers(2, 1526);
    driver.inject_frame(9014);
    driver.post_buffers(5, 1526);
    driver.device.assert_no_violations();
    // One buffer is left, and the frame waits.
    driver.inject_frame(9014);
    assert_eq!(driver.device.with(|host| host.counts().received), 1);
    driver.device.assert_no_violations();
}

#[test]
fn only_the_pairs_to_enable_need_their_queues() {
    let mut driver = RawNetDriver::new(Interface::Mmio, net::CTRL_VQ | net::MQ, &[4, 0, 1]);
    driver.submit_request(&[4, 0, 1, 0], 1);
    driver.device.assert_no_violations();
}
