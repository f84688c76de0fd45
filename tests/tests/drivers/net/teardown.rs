//! Accepted data reaches the device when a driver is dropped, and dropping one part stops no other.

use virtq::input::{Event, Input, Led};
use virtq::wire::Status;
use virtq::{Features, Net};
use virtq_emu::{InputDevice, Machine, NetDevice};

use super::fixture::*;

#[test]
fn sent_and_pushed_frames_reach_the_device_on_drop() {
    for model in models() {
        for masked in [Features::empty(), Features::RING_RESET] {
            let NetFixture { mut net, device } =
                NetFixture::with_model(model.clone().without(masked));
            let frames = make_frames(6, 1514);
            let (sent, pushed) = frames.split_at(3);
            sent.iter().for_each(|frame| net.tx.send(frame, poll_limit()).unwrap());
            for frame in pushed {
                let outcome = net.tx.push(frame.len(), |buffer| {
                    buffer.copy_from_slice(frame);
                    Ok(())
                });
                assert_eq!(outcome, Ok(Some(())));
            }
            drop(net);
            assert!(device.with(NetDevice::take_sent) == frames);
            assert_eq!(device.status(), Status::empty());
            device.assert_no_violations();
        }
    }
}

#[test]
fn input_status_events_reach_the_device_on_drop() {
    let machine = Machine::new();
    let device = machine.attach(InputDevice::keyboard(), mmio().without(Features::RING_RESET));
    let mut input = Input::new(device.transport(), machine.platform()).unwrap();
    let events = [Event::Led(Led::LED_NUML, true), Event::Led(Led::LED_CAPSL, true)];
    events.into_iter().for_each(|event| input.try_send(event).unwrap().unwrap());
    drop(input);
    assert_eq!(device.with(InputDevice::take_status), events);
}

#[test]
fn transmission_continues_after_the_other_parts_are_dropped() {
    for masked in [Features::empty(), Features::RING_RESET] {
        let NetFixture { net: Net { rx, mut tx, control }, device } =
            NetFixture::with_model(mmio().without(masked));
        drop((rx, control));
        tx.send(&make_frame(0, 60), poll_limit()).and_then(|()| tx.flush(poll_limit())).unwrap();
        assert_eq!(device.with(NetDevice::take_sent), [make_frame(0, 60)]);
        drop(tx);
        assert_eq!(device.status(), Status::empty());
        device.assert_no_violations();
    }
}

#[test]
fn reception_continues_after_a_stalled_transmit_queue_is_dropped() {
    let model = mmio().without(Features::RING_RESET);
    let NetFixture { net: Net { mut rx, mut tx, .. }, device } = NetFixture::with_model(model);
    while tx.send(&make_frame(0, 60), poll_limit()).is_ok() {}
    drop(tx);
    device.with(|net| net.inject(&make_frame(1, 60))).unwrap();
    assert_eq!(rx.receive(&mut [0; 60], poll_limit()), Ok(60));
}
