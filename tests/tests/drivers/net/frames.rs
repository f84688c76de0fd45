//! Frames arrive whole and in order, both ways.

use virtq::net::{Checksum, NetOptions, PartialChecksum};
use virtq::wire::QueueSize;
use virtq::wire::net::{self, Header};
use virtq::{Buffer, Error, Features, Net, RequestError};
use virtq_emu::{Machine, NetDevice};

use super::fixture::*;

#[test]
fn frames_cross_every_interface_and_ring() {
    models().for_each(|model| NetFixture::with_model(model).exercise(1514));
}

#[test]
fn jumbo_frames_cross_merged_or_not() {
    for model in models() {
        let mut fixture =
            NetFixture::new(NetDevice::new().with_mtu(9000), model, NetOptions::new());
        assert_eq!(fixture.net.control.mtu(), 9000);
        fixture.exercise(9014);
    }
}

#[test]
fn the_mtu_option_applies_only_if_the_device_reports_none() {
    for model in models() {
        let (device, options) = (NetDevice::new().with_mtu(9000), NetOptions::new().mtu(9000));
        let mut fixture = NetFixture::new(device, model.without(net::MTU), options);
        assert_eq!(fixture.net.control.mtu(), 9000);
        fixture.exercise(9014);
    }
    let fixture =
        NetFixture::new(NetDevice::new().with_mtu(4000), mmio(), NetOptions::new().mtu(9000));
    assert_eq!(fixture.net.control.mtu(), 4000);

    let mut fixture = NetFixture::with_model(mmio().without(net::MTU));
    fixture.inject(&make_frame(0, 9014));
    for error in [fixture.net.tx.try_send(&make_frame(0, 9014)).err(), fixture.receive().err()] {
        assert!(error.unwrap().to_string().contains("`NetOptions::mtu`"), "{error:?}");
    }
}

#[test]
fn the_smallest_queues_still_hold_the_max_frame_len() {
    for size in [1, 2, 3, 4] {
        for ring in [Features::empty(), Features::RING_PACKED] {
            let model = mmio().max_queue_size(QueueSize::new(size).unwrap()).without(ring);
            NetFixture::new(NetDevice::new().with_mtu(9000), model, NetOptions::new())
                .exercise(9014);
        }
    }
}

#[test]
fn the_header_has_10_bytes_only_on_a_legacy_device_that_does_not_merge() {
    let (modern, merged) = (Features::VERSION_1, net::MRG_RXBUF);
    let lens = [Features::empty(), merged, modern, modern | merged].map(Header::len);
    assert_eq!(lens, [10, 12, 12, 12]);
}

#[test]
fn a_batch_takes_one_kick() {
    for model in models() {
        let mut fixture = NetFixture::with_model(model);
        fixture.device.step();
        let (frames, kicks) = (make_frames(16, 1514), fixture.device.counters().kicks);
        for frame in &frames {
            let fill = |buffer: &mut virtq::queue::BufferGuard<'_>| {
                buffer.copy_from_slice(frame);
                Ok(())
            };
            fixture.net.tx.push(frame.len(), fill).unwrap().unwrap();
        }
        assert!(!fixture.device.step(), "frames left before the kick");
        assert!(fixture.take_sent() == frames);
        assert_eq!(fixture.device.counters().kicks, kicks + 1);

        frames.iter().for_each(|frame| fixture.inject(frame));
        fixture.device.step();
        let mut got = Vec::new();
        let mut keep =
            |frame: Result<virtq::net::Frame<'_>, _>| got.push(frame.unwrap().data.to_vec());
        assert_eq!(fixture.net.rx.reap(10, &mut keep), Ok(10));
        assert_eq!(fixture.net.rx.reap(10, &mut keep), Ok(6));
        assert!(got == frames);
        assert!(fixture.device.counters().kicks <= kicks + 2);
    }
}

#[test]
fn a_frame_is_forwarded_by_swapping_buffers() {
    for mtu in [1500, 9000] {
        let mut fixture =
            NetFixture::new(NetDevice::new().with_mtu(mtu), mmio(), NetOptions::new());
        let capacity = net::max_frame_len(mtu);
        let mut spare = Buffer::new(fixture.net.device().platform(), capacity).unwrap();
        // Each buffer that is handed on needs the capacity of its new pool.
        let lens = if mtu == 1500 { 14..1514 } else { 1519..9014 };
        for (seed, len) in (0..100).zip(lens.step_by(15)) {
            fixture.inject(&make_frame(seed, len));
            fixture.device.step();
            let mut arrived = fixture.net.rx.peek().unwrap().unwrap();
            let pointer = arrived.data.as_ptr();
            arrived.data.swap(&mut spare).unwrap();
            fixture.net.rx.release();
            assert_eq!(spare.as_ptr(), pointer);
            fixture.net.tx.push(0, |buffer| buffer.swap(&mut spare)).unwrap().unwrap();
            assert!(fixture.take_sent() == [make_frame(seed, len)]);
        }
        fixture.exercise(capacity - 4);
    }
}

#[test]
fn swap_rejects_a_short_or_foreign_buffer() {
    let mut fixture = NetFixture::with_model(mmio());
    let mut small = Buffer::new(fixture.net.device().platform(), 1517).unwrap();
    let mut foreign = Buffer::new(&Machine::new().platform(), 2048).unwrap();
    let errors =
        [&mut small, &mut foreign].map(|item| fixture.net.tx.push(60, |own| own.swap(item)));
    let expected = [Error::BufferTooSmall { needed: 1518 }, RequestError::PlatformMismatch.into()];
    assert_eq!(errors, expected.map(Err));
    fixture.exercise(1514);
}

/// A UDP datagram with an odd length, as `smoltcp` sums it, and then with only its pseudo-header
/// summed.
pub fn make_datagram() -> (Vec<u8>, Vec<u8>, PartialChecksum) {
    use smoltcp::wire::{IpAddress, UdpPacket};
    let mut whole = make_frame(9, 34 + 8 + 101);
    let mut packet = UdpPacket::new_unchecked(&mut whole[34..]);
    packet.set_len(109);
    packet.fill_checksum(&IpAddress::v4(10, 0, 0, 1), &IpAddress::v4(10, 0, 0, 2));
    let mut partial = whole.clone();
    let pseudo_header: u16 = 0x0a00 + 1 + 0x0a00 + 2 + 17 + 109;
    partial[40..42].copy_from_slice(&pseudo_header.to_be_bytes());
    (whole, partial, PartialChecksum { start: 34, offset: 6 })
}

#[test]
fn a_checksum_is_finished_by_the_device_or_else_by_the_driver() {
    let (whole, partial, checksum) = make_datagram();
    for model in models() {
        for (masked, offloaded) in [(Features::empty(), 1), (net::CSUM, 0)] {
            let mut fixture = NetFixture::with_model(model.clone().without(masked));
            let pushed = fixture.net.tx.push_partial(partial.len(), checksum, |buffer| {
                buffer.copy_from_slice(&partial);
                Ok(())
            });
            assert_eq!(pushed, Ok(Some(())));
            assert_eq!(fixture.take_sent(), std::slice::from_ref(&whole));
            assert_eq!(fixture.device.with(|host| host.counts().offloaded), offloaded);
            fixture.device.assert_no_violations();
        }
    }
}

#[test]
fn a_checksum_is_finished_once_however_often_the_frame_is_peeked_at() {
    let (whole, partial, checksum) = make_datagram();
    let mut fixture =
        NetFixture::new(NetDevice::new(), mmio(), NetOptions::new().receive_offload());
    fixture.device.with(|host| host.inject_with(Header::new(Some(checksum)), &partial)).unwrap();
    fixture.device.step();
    fixture.net.rx.peek().unwrap().unwrap().finish_checksum();
    assert_eq!(fixture.net.rx.peek().unwrap().unwrap().checksum, Checksum::Valid);
    assert_eq!(fixture.receive().unwrap(), whole);
}

#[test]
fn sent_frames_that_are_not_yet_reclaimed_let_a_wait_sleep() {
    use virtq::wait::Source;

    let mut fixture = NetFixture::new(NetDevice::new(), mmio(), NetOptions::new().buffers(4, 1));
    fixture.net.tx.try_send(&make_frame(1, 60)).unwrap().unwrap();
    fixture.device.step();
    assert_eq!([fixture.net.arm(), fixture.net.arm()], [true, false]);
}

#[test]
fn a_partial_checksum_reaches_only_a_caller_that_asked() {
    let (whole, partial, checksum) = make_datagram();
    let valid = Header { flags: Header::DATA_VALID, ..Header::default() };
    for model in models() {
        let with_offload = NetOptions::new().receive_offload();
        for (options, states, first) in [
            (NetOptions::new(), [Checksum::Unchecked; 2], &whole),
            (with_offload, [Checksum::Partial(checksum), Checksum::Valid], &partial),
        ] {
            let mut fixture = NetFixture::new(NetDevice::new(), model.clone(), options);
            fixture
                .device
                .with(|host| host.inject_with(Header::new(Some(checksum)), &partial))
                .unwrap();
            fixture.device.with(|host| host.inject_with(valid, &whole)).unwrap();
            fixture.device.step();
            for (state, bytes) in states.into_iter().zip([first, &whole]) {
                let frame = fixture.net.rx.peek().unwrap().unwrap();
                assert_eq!((frame.checksum, &*frame.data), (state, &bytes[..]));
                assert_eq!(fixture.receive().unwrap(), whole);
            }
        }
    }
}

#[test]
fn a_full_link_applies_backpressure_and_loses_nothing() {
    let mut fixture = NetFixture::with_model(mmio());
    let frames: Vec<_> = (0..2000).map(|seed| make_frame(seed, 60)).collect();
    let taken =
        frames.iter().take_while(|frame| fixture.net.tx.send(frame, poll_limit()).is_ok()).count();
    assert_eq!(taken, NetDevice::BACKLOG + 32);
    assert_eq!(fixture.net.tx.flush(poll_limit()), Err(Error::TimedOut));
    let mut sent = fixture.device.with(NetDevice::take_sent);
    sent.extend(fixture.take_sent());
    assert!(sent == frames[..taken]);

    let injected =
        frames.iter().take_while(|item| fixture.device.with(|host| host.inject(item)).is_ok());
    assert_eq!(injected.count(), NetDevice::BACKLOG);
    assert!(frames[..NetDevice::BACKLOG].iter().all(|frame| fixture.receive().unwrap() == *frame));
}

#[test]
fn reap_returns_while_the_device_keeps_filling_buffers() {
    let NetFixture { mut net, device } =
        NetFixture::new(NetDevice::new(), mmio(), NetOptions::new().buffers(8, 1));
    (0..1000).for_each(|_| device.with(|net| net.inject(&make_frame(0, 60))).unwrap());
    device.step();
    assert_eq!(net.rx.reap(usize::MAX, |_| _ = device.step()), Ok(8));
}

#[test]
fn a_loopback_device_keeps_no_frames_for_its_next_driver() {
    let machine = Machine::new();
    let mut fixture = NetFixture::with_machine(
        &machine,
        NetDevice::looped(),
        mmio(),
        NetOptions::new().buffers(1, 4),
    );
    (0..4).for_each(|seed| fixture.net.tx.send(&make_frame(seed, 60), poll_limit()).unwrap());
    fixture.net.tx.flush(poll_limit()).unwrap();
    fixture.net = Net::new(fixture.device.transport(), machine.platform()).unwrap();
    fixture.net.tx.send(&make_frame(9, 60), poll_limit()).unwrap();
    assert_eq!(fixture.receive(), Ok(make_frame(9, 60)));
}
