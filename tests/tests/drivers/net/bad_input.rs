//! An invalid received frame is discarded alone, and an invalid frame is never sent.

use virtq::device::{Needs, Setup};
use virtq::net::{NetOptions, PartialChecksum};
use virtq::queue::{BufferPoolConfig, Transmitter};
use virtq::wire::Le16;
use virtq::wire::net::{self, Header, HeaderMrgRxbuf};
use virtq::zerocopy::IntoBytes;
use virtq::{DeviceType, Error, Features, FrameError, Net, Options, RequestError};
use virtq_emu::faults::Fault;
use virtq_emu::{Interface, Machine, Model, NetDevice, rules};

use super::fixture::*;

fn inject_with_num_buffers(fixture: &NetFixture, buffers: u16, frame: &[u8]) {
    let header = HeaderMrgRxbuf { num_buffers: Le16::new(buffers), ..HeaderMrgRxbuf::default() };
    fixture.device.with(|host| host.inject_forged(header, frame)).unwrap();
}

/// More bad frames than there are buffers, each followed by a good one.
#[track_caller]
fn assert_discards_one_frame(
    fixture: &mut NetFixture,
    error: FrameError,
    inject_invalid: impl Fn(&NetFixture),
) {
    for seed in 0..40 {
        inject_invalid(fixture);
        fixture.inject(&make_frame(seed, 100));
        assert_eq!(fixture.receive(), Err(error.into()));
        assert_eq!(fixture.receive(), Ok(make_frame(seed, 100)));
    }
    fixture.device.assert_no_violations();
}

#[test]
fn invalid_num_buffers_is_an_error_only_with_mrg_rxbuf() {
    for model in models() {
        let mut fixture = NetFixture::with_model(model);
        for (buffers, len) in [(0, 60), (0, 1518), (2, 60), (65, 1518), (65535, 1518)] {
            if fixture.net.device().features().contains(net::MRG_RXBUF) {
                let error = FrameError::NumBuffers(buffers);
                assert_discards_one_frame(&mut fixture, error, |fixture| {
                    inject_with_num_buffers(fixture, buffers, &make_frame(0, len))
                });
            } else {
                inject_with_num_buffers(&fixture, buffers, &make_frame(0, len));
                assert_eq!(fixture.receive(), Ok(make_frame(0, len)));
            }
        }
    }
}

#[test]
fn missing_merged_buffers_are_an_error() {
    let mut fixture = NetFixture::new(NetDevice::new().with_mtu(9000), mmio(), NetOptions::new());
    inject_with_num_buffers(&fixture, 3, &make_frame(0, 2000));
    assert_eq!(fixture.receive(), Err(FrameError::NumBuffers(3).into()));
    fixture.exercise(9014);
}

#[test]
fn the_tail_of_an_oversized_frame_is_not_parsed_as_a_frame() {
    for mtu in [1500, 4000] {
        let mut fixture =
            NetFixture::new(NetDevice::new().with_mtu(mtu), mmio(), NetOptions::new());
        // Its second buffer starts with what looks like a valid header.
        let mut long = make_frame(0, 5000);
        long[1518..1530].copy_from_slice(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]);
        assert_discards_one_frame(&mut fixture, FrameError::Length, |fixture| {
            fixture.inject(&long)
        });
    }
}

#[test]
fn the_device_drops_a_frame_that_can_never_fit() {
    for model in models() {
        let mut fixture = NetFixture::new(NetDevice::new(), model, Options::new().queue_size(4));
        if fixture.net.device().features().contains(Features::VERSION_1) {
            fixture.inject(&make_frame(0, 9000));
            fixture.exercise(1514);
            assert_eq!(fixture.device.with(|host| host.counts().dropped), 1);
        }
    }
}

#[test]
fn an_invalid_header_discards_one_frame() {
    for model in models() {
        let mut fixture =
            NetFixture::new(NetDevice::new(), model, NetOptions::new().receive_offload());
        for len in [0, 13] {
            assert_discards_one_frame(&mut fixture, FrameError::Length, |fixture| {
                fixture.inject(&make_frame(0, len))
            });
        }
        let checksum = |start, offset| Header::new(Some(PartialChecksum { start, offset }));
        for (header, error) in [
            (Header { gso_type: 1, ..Header::default() }, FrameError::Segmentation(1)),
            (checksum(34, 25), FrameError::Checksum),
            (checksum(65535, 65535), FrameError::Checksum),
        ] {
            assert_discards_one_frame(&mut fixture, error, |fixture| {
                fixture.device.with(|host| host.inject_with(header, &make_frame(0, 60))).unwrap();
            });
        }
    }
}

#[test]
fn an_invalid_used_length_discards_a_received_frame_and_no_sent_one() {
    for model in models() {
        for fault in [Fault::LengthZero, Fault::LengthTooLong] {
            let mut fixture = NetFixture::with_model(model.clone().personality(fault));
            // Every completion has an invalid length, so each of these shows that the last buffer was kept.
            for _ in 0..100 {
                fixture.inject(&make_frame(0, 1518));
                assert_eq!(fixture.receive(), Err(FrameError::Length.into()));
                fixture.net.tx.send(&make_frame(1, 60), poll_limit()).unwrap();
            }
            assert!(fixture.take_sent() == vec![make_frame(1, 60); 100]);
        }
    }
}

#[test]
fn a_batch_continues_after_an_invalid_frame() {
    let mut fixture = NetFixture::with_model(mmio());
    [60, 3, 70].into_iter().for_each(|len| fixture.inject(&make_frame(0, len)));
    fixture.device.step();
    let mut lens = Vec::new();
    assert_eq!(fixture.net.rx.reap(8, |frame| lens.push(frame.map(|item| item.data.len()))), Ok(3));
    assert_eq!(lens, [Ok(60), Err(FrameError::Length), Ok(70)]);
}

#[test]
fn a_frame_that_does_not_fit_the_slice_is_kept_for_a_longer_one() {
    let mut fixture = NetFixture::new(NetDevice::new().with_mtu(9000), mmio(), NetOptions::new());
    for needed in [61, 9000] {
        fixture.inject(&make_frame(0, needed));
        for slice in [&mut [0; 30][..], &mut [0; 60]] {
            assert_eq!(
                fixture.net.rx.receive(slice, poll_limit()),
                Err(Error::BufferTooSmall { needed })
            );
        }
        assert_eq!(fixture.receive(), Ok(make_frame(0, needed)));
    }
}

#[test]
fn an_oversized_frame_does_not_block_a_caller_with_a_fixed_slice() {
    let mut fixture = NetFixture::with_model(mmio());
    [61, 62, 60].into_iter().for_each(|len| fixture.inject(&make_frame(0, len)));
    let outcomes = [(); 3].map(|()| fixture.net.rx.receive(&mut [0; 60], poll_limit()));
    let too_small = |needed| Err(Error::BufferTooSmall { needed });
    assert_eq!(outcomes, [too_small(61), too_small(62), Ok(60)]);
}

#[test]
fn an_invalid_frame_is_not_sent() {
    let mut fixture = NetFixture::with_model(mmio());
    let mut tagged = make_frame(0, 1519);
    tagged[12..14].copy_from_slice(&[0x81, 0]);
    for frame in
        [&[][..], &make_frame(0, 13), &make_frame(0, 1515), &tagged, &make_frame(0, 1 << 20)]
    {
        let error = Error::FrameLength { len: frame.len(), max_len: 1514 };
        assert_eq!(fixture.net.tx.send(frame, poll_limit()), Err(error));
        let pushed = fixture.net.tx.push(frame.len(), |buffer| {
            buffer.copy_from_slice(frame);
            Ok(())
        });
        assert_eq!(pushed, Err(error));
    }
    let outside = PartialChecksum { start: 43, offset: 16 };
    let pushed = fixture.net.tx.push_partial(60, outside, |_| Ok(()));
    assert_eq!(pushed, Err(RequestError::ChecksumOutOfBounds.into()));

    fixture.net.tx.send(&tagged[..1518], poll_limit()).unwrap();
    assert!(fixture.take_sent() == [&tagged[..1518]]);
    fixture.exercise(1514);
}

#[test]
fn an_invalid_configuration_is_rejected() {
    let machine = Machine::new();
    let attempt = |host, model, options: NetOptions| {
        let device = machine.attach(host, model);
        Net::with_options(device.transport(), machine.platform(), options).err()
    };
    let (one, two) = (NetOptions::new(), NetOptions::new().pairs(2));
    assert_eq!(attempt(NetDevice::new().with_mtu(67), mmio(), one), Some(Error::BadConfig(10)));
    let garbage = mmio().personality(Fault::GarbageConfig);
    assert_eq!(attempt(NetDevice::new().with_pairs(2), garbage, two), Some(Error::BadConfig(8)));
    let separate_header = Model::new(Interface::LegacyMmio).without(Features::ANY_LAYOUT);
    let error = attempt(NetDevice::new(), separate_header, Options::new().queue_size(1).into());
    assert_eq!(error, Some(Error::QueueTooSmall { entries: 1, needed: 2 }));
}

#[test]
fn the_device_reports_invalid_header_fields_and_still_sends() {
    let unknown_flag = Header { flags: 0x80, ..Header::default() };
    // This one was not negotiated, so the field that it points at is left alone.
    let checksum = Header::new(Some(PartialChecksum { start: 14, offset: 0 }));
    for (header, buffers) in [(unknown_flag, 0), (checksum, 0), (Header::default(), 7)] {
        let machine = Machine::new();
        let device = machine.attach_mmio(NetDevice::new());
        let needs =
            Needs { device_type: DeviceType::NETWORK, features: Features::empty(), queues: 2 };
        let mut setup =
            Setup::new(device.transport(), machine.platform(), needs, Options::new()).unwrap();
        let mut sender = Transmitter::new(
            &mut setup,
            net::pair_queues(0)[1],
            BufferPoolConfig::new(1, 60).header(12),
        )
        .unwrap();
        setup.finish().unwrap();
        let header = HeaderMrgRxbuf { hdr: header, num_buffers: Le16::new(buffers) };
        let pushed = sender.push(|buffer| {
            buffer.header_mut().copy_from_slice(header.as_bytes());
            buffer.copy_from_slice(&make_frame(0, 60));
            Ok(())
        });
        assert_eq!((pushed, sender.kick()), (Ok(Some(())), Ok(())));
        device.step();
        assert_eq!(device.with(NetDevice::take_sent), [make_frame(0, 60)]);
        assert_eq!(device.violations()[0].rule().id, rules::NET_TX.id);
    }
}

#[test]
fn a_frame_that_fits_its_buffer_must_also_fit_the_mtu() {
    for (mtu, model) in [(576, mmio()), (4000, mmio()), (576, mmio().without(net::MRG_RXBUF))] {
        let mut fixture = NetFixture::new(NetDevice::new().with_mtu(mtu), model, NetOptions::new());
        let max_len = net::max_frame_len(mtu);
        [max_len + 1, max_len, max_len + 1]
            .iter()
            .for_each(|&len| fixture.inject(&make_frame(0, len)));
        fixture.device.step();
        let mut lens = Vec::new();
        fixture.net.rx.reap(3, |frame| lens.push(frame.map(|frame| frame.data.len()))).unwrap();
        assert_eq!(lens, [Err(FrameError::Length), Ok(max_len), Err(FrameError::Length)]);
    }
}
