//! The address, the link, filters and additional queues.

use std::pin::pin;
use std::task::{Context, Waker};

use virtq::net::{Command, Mac, NetOptions, Pair};
use virtq::wire::net;
use virtq::{DeviceType, Error, Features, Options, RequestError, Spin, Wait, field};
use virtq_emu::faults::Fault;
use virtq_emu::{Machine, NetDevice};
use virtq_tests::missing_features;

use super::fixture::*;

const OWN: Mac = Mac([2, 1, 2, 3, 4, 5]);
const OTHER: Mac = Mac([2, 9, 9, 9, 9, 9]);
const GROUP: Mac = Mac([1, 0, 0x5e, 0, 0, 7]);

fn is_delivered(fixture: &mut NetFixture, start: &[u8]) -> bool {
    let mut sent = make_frame(0, 60);
    sent[..start.len()].copy_from_slice(start);
    fixture.inject(&sent);
    fixture.receive() == Ok(sent)
}

#[test]
fn filters_decide_what_arrives() {
    for model in models() {
        let mut fixture = NetFixture::new(NetDevice::new().with_mac(OWN), model, NetOptions::new());
        assert_eq!(fixture.net.control.mac(), Ok(Some(OWN)));
        for (command, expected) in [
            (Command::Promiscuous(false), [true, false, false]),
            (Command::AllMulticast(true), [true, false, true]),
            (Command::AllMulticast(false), [true, false, false]),
            (Command::Filter(&[GROUP, OTHER]), [true, true, true]),
            (Command::Filter(&[GROUP]), [true, false, true]),
            (Command::Filter(&[]), [true, false, false]),
            (Command::SetMac(OTHER), [false, true, false]),
            (Command::Promiscuous(true), [true, true, true]),
        ] {
            fixture.net.control.send(command, poll_limit()).unwrap();
            assert_eq!(
                [OWN, OTHER, GROUP].map(|to| is_delivered(&mut fixture, &to.0)),
                expected,
                "{command:?}"
            );
            assert!(is_delivered(&mut fixture, &[0xff; 6]));
        }
        assert_eq!(fixture.net.control.mac(), Ok(Some(OTHER)));
        assert_eq!(
            fixture.net.control.send(Command::Filter(&[OWN; 2000]), poll_limit()),
            Err(Error::Unsupported)
        );
        fixture.device.assert_no_violations();
    }
}

#[test]
fn vlans_are_filtered_only_on_request() {
    let tagged = [[0xff; 12].as_slice(), &[0x81, 0, 0x21, 0x02]].concat();
    let mut fixture = NetFixture::with_model(mmio());
    assert!(is_delivered(&mut fixture, &tagged));
    let outcome = fixture.net.control.send(Command::AddVlan(1), poll_limit());
    assert_eq!(outcome, Err(missing_features(DeviceType::NETWORK, net::CTRL_VLAN)));

    for model in models() {
        let mut fixture = NetFixture::new(NetDevice::new(), model, NetOptions::new().vlan_filter());
        for (command, expected) in [
            (Command::AddVlan(0x201), false),
            (Command::AddVlan(0x102), true),
            (Command::RemoveVlan(0x102), false),
        ] {
            fixture.net.control.send(command, poll_limit()).unwrap();
            assert_eq!(is_delivered(&mut fixture, &tagged), expected);
        }
        let outcome = fixture.net.control.send(Command::AddVlan(4096), poll_limit());
        assert_eq!(outcome, Err(RequestError::BadVlan(4096).into()));
        fixture.device.assert_no_violations();
    }
}

#[test]
fn an_invalid_ack_is_an_error() {
    let mut fixture = NetFixture::with_model(mmio().personality(Fault::GarbageReply));
    assert_eq!(
        fixture.net.control.send(Command::Promiscuous(true), poll_limit()),
        Err(Error::BadReply)
    );
}

#[test]
fn a_command_is_not_submitted_while_one_that_timed_out_is_in_flight() {
    let mut fixture = NetFixture::with_model(mmio());
    let control = &mut fixture.net.control;
    // These waits expire before the device runs.
    for mac in [OTHER, OWN] {
        assert_eq!(control.send(Command::SetMac(mac), Spin.until(|| true)), Err(Error::TimedOut));
    }
    while fixture.device.step() {}
    assert_eq!(control.mac(), Ok(Some(OTHER)));
    control.send(Command::SetMac(OWN), poll_limit()).unwrap();
    assert_eq!(control.mac(), Ok(Some(OWN)));
}

#[test]
fn a_device_with_no_features_works() {
    let bare = Options::new().without(Features::from_bits_retain(0xff_ffff));
    let mut fixture =
        NetFixture::new(NetDevice::new().with_mtu(9000), mmio(), NetOptions::from(bare).pairs(2));
    let control = &mut fixture.net.control;
    assert_eq!((control.mac(), control.mtu(), control.is_link_up()), (Ok(None), 1500, Ok(true)));
    let missing = missing_features(DeviceType::NETWORK, net::CTRL_VQ | net::CTRL_MAC_ADDR);
    assert_eq!(control.send(Command::SetMac(OWN), poll_limit()), Err(missing));
    assert_eq!(control.open_pairs(poll_limit()).unwrap().count(), 0);
    fixture.exercise(1514);

    let fixture = NetFixture::new(NetDevice::new(), mmio(), Options::new().without(net::CTRL_VQ));
    assert!(!fixture.net.device().features().intersects(net::CTRL_RX | net::CTRL_MAC_ADDR));
}

#[test]
fn a_change_of_link_interrupts() {
    for model in models() {
        let mut fixture = NetFixture::with_model(model);
        connect_interrupt(&fixture);
        for up in [false, true] {
            assert!(!fixture.net.device().take_config_change());
            fixture.device.with(|host| host.set_link(up));
            assert!(fixture.net.device().take_config_change());
            assert_eq!(fixture.net.control.is_link_up(), Ok(up));
            fixture.net.tx.send(&make_frame(0, 60), poll_limit()).unwrap();
            assert_eq!(
                (is_delivered(&mut fixture, &[]), fixture.take_sent().len()),
                (up, usize::from(up))
            );
        }
    }
}

/// A frame from port `from` to port `to`, of a TCP connection between a host and itself.
fn make_segment(from: u8, to: u8) -> Vec<u8> {
    let mut bytes = vec![0; 60];
    (bytes[12], bytes[14], bytes[23], bytes[35], bytes[37]) = (8, 0x45, 6, from, to);
    bytes
}

#[test]
fn a_flow_comes_back_on_the_pair_that_sent_it() {
    for model in models() {
        for (offered, requested) in [(1, 3), (3, 3), (8, 3), (2, 5), (4, 1)] {
            let options = NetOptions::new().pairs(requested).buffers(4, 4);
            let mut fixture =
                NetFixture::new(NetDevice::new().with_pairs(offered), model.clone(), options);
            let mut pairs: Vec<_> = fixture.net.control.open_pairs(poll_limit()).unwrap().collect();
            assert_eq!(pairs.len() + 1, usize::from(offered.min(requested)));
            assert_eq!(fixture.net.control.open_pairs(poll_limit()).unwrap().count(), 0);
            for (Pair { rx, tx }, port) in pairs.iter_mut().zip(1..) {
                tx.send(&make_segment(port, 80), poll_limit())
                    .and_then(|()| tx.flush(poll_limit()))
                    .unwrap();
                fixture.inject(&make_segment(80, port));
                assert_eq!(rx.receive(&mut [0; 60], poll_limit()), Ok(60));
            }
            assert!(is_delivered(&mut fixture, &make_segment(80, 0)));
            fixture.device.assert_no_violations();
        }
    }
}

#[test]
fn each_half_of_each_pair_works_on_a_thread_of_its_own() {
    const FRAMES: usize = 300;
    let machine = Machine::threaded();
    let [mut near, mut far] = NetDevice::cabled().map(|host| {
        NetFixture::with_machine(&machine, host.with_pairs(3), mmio(), NetOptions::new().pairs(3))
    });
    let pairs: Vec<_> = near.net.control.open_pairs(yielding_spin()).unwrap().collect();
    std::thread::scope(|scope| {
        for (Pair { mut rx, mut tx }, port) in pairs.into_iter().zip(1..) {
            scope.spawn(move || {
                (0..FRAMES)
                    .for_each(|_| tx.send(&make_segment(port, 80), yielding_spin()).unwrap());
                tx.flush(yielding_spin()).unwrap();
            });
            scope.spawn(move || {
                for _ in 0..FRAMES {
                    let mut reply = [0; 60];
                    rx.receive(&mut reply, yielding_spin()).unwrap();
                    assert_eq!(reply[..], make_segment(80, port));
                }
            });
        }
        for _ in 0..2 * FRAMES {
            let mut request = [0; 60];
            far.net.rx.receive(&mut request, yielding_spin()).unwrap();
            far.net.tx.send(&make_segment(request[37], request[35]), yielding_spin()).unwrap();
        }
    });
    near.device.assert_no_violations();
}

#[test]
fn an_address_that_changes_while_it_is_read_is_read_again() {
    let fixture = NetFixture::new(NetDevice::new().with_mac(OWN), mmio(), NetOptions::new());
    let mut command = pin!(fixture.net.control.send_async(Command::SetMac(OTHER)));
    let read = fixture.net.device().with_config(|config| {
        let mac = config.get(field!(net::Config, mac))?;
        if Mac(mac) == OWN {
            let _ = command.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        }
        Ok(Mac(mac))
    });
    assert_eq!(read, Ok(OTHER));
}
