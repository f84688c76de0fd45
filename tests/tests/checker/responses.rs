//! A response is overdue only once the driver has seen the message, and a late one withdraws the violation.

use virtq::wire::console::Control;
use virtq::wire::mmio;
use virtq::wire::vsock::Header;
use virtq_tests::raw_driver::blk::{RawBlkDriver, SPLIT};
use virtq_tests::violations::responses::*;
use virtq_tests::violations::stream::query_input;

#[test]
fn an_unread_message_needs_no_response() {
    assert_eq!(Session::with_console_port().replenish(CONTROL_RX).violations(), []);
    assert_eq!(Session::with_unknown_type().violations(), []);
    assert_eq!(Session::with_transport_reset(4).violations(), []);
}

#[test]
fn a_late_response_withdraws_the_violation() {
    let console = Session::with_console_port().send(TX, b"text");
    assert_eq!(console.send_control(Control::PORT_OPEN).violations(), []);
    let unknown_type = Session::with_unknown_type().replenish(RX);
    assert_eq!(unknown_type.send_packet(3, Header::RST).violations(), []);
    let reset =
        Session::with_transport_reset(4).send_packet(3, Header::RW).replenish(EVENT).read_cid();
    let reconnected = reset.send_packet(4, Header::REQUEST).replenish(RX).replenish(RX);
    assert_eq!(reconnected.send_packet(4, Header::RW).violations(), []);
}

#[test]
fn an_overdue_response_persists_across_a_reset() {
    let violations = Session::with_console_port().send(TX, b"text").reset().violations();
    assert_eq!(
        Vec::from_iter(violations.iter().map(|found| found.rule().id)),
        ["console.port-open"]
    );
}

#[test]
fn an_input_query_takes_its_selectors_in_either_order() {
    assert_eq!([query_input(&[0, 1]), query_input(&[1, 0])], [[], []]);
}

#[test]
fn only_a_handled_interrupt_needs_an_acknowledgement() {
    let driver = RawBlkDriver::running(SPLIT);
    let complete_request = |index| {
        driver.write_chain(0, 1);
        driver.publish_head(index, 0);
        driver.kick();
        driver.settle();
    };
    (0..3).for_each(complete_request);
    assert_eq!(driver.read_mmio(mmio::INTERRUPT_STATUS), 1);
    driver.device.assert_no_violations();

    // The bit of the other interrupt acknowledges nothing.
    driver.write_mmio(mmio::INTERRUPT_ACK, 2);
    complete_request(3);
    assert_eq!(driver.expect_violation().rule().id, "mmio.irq-unacknowledged");
    driver.write_mmio(mmio::INTERRUPT_ACK, 1);
    driver.device.assert_no_violations();
}
