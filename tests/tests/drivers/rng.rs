//! The entropy driver.

use std::pin::pin;

use rand_core::{TryCryptoRng, TryRng};
use virtq::{Blocking, Error, Rng};
use virtq_emu::faults::Fault;
use virtq_emu::{Interface, Model, Personality, RngDevice};
use virtq_tests::{Fixture, Task, default_timeout, expire_after, for_each_model, random_bytes};

fn open_rng(fixture: &Fixture<RngDevice>) -> Rng {
    let rng = Rng::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
    fixture.route_interrupts(rng.device());
    rng
}

#[test]
fn every_style_returns_the_hosts_bytes_and_reads_nothing_ahead() {
    let bytes = random_bytes(1, 4 * 2500);
    for max_len in [7, u16::MAX] {
        for_each_model(
            || RngDevice::scripted([&bytes[..], b"spare"].concat()).with_answer_limit(max_len),
            |fixture| {
                let (mut rng, mut received) = (open_rng(fixture), [[0; 2500]; 4]);
                rng.fill(&mut received[0], default_timeout()).unwrap();
                rng.fill(&mut received[1], fixture.halt()).unwrap();
                fixture.block_on(rng.fill_async(&mut received[2])).unwrap();
                let mut len = 0;
                while len < 2500 {
                    len += rng.try_read(&mut received[3][len..]).unwrap().unwrap_or(0);
                    fixture.device.step();
                }
                assert!(received.concat() == bytes);
                assert_eq!(rng.read(&mut [], expire_after(1)), Ok(0));
                fixture.settle();
                assert_eq!(fixture.device.with(|host| host.bytes_served()), 10_000);
            },
        );
    }
}

#[test]
fn a_short_read_leaves_the_rest_alone() {
    let fixture = Fixture::mmio(RngDevice::scripted(*b"abc"));
    let mut bytes = *b"-----";
    assert_eq!(open_rng(&fixture).read(&mut bytes, default_timeout()), Ok(3));
    assert_eq!(&bytes, b"abc--");
}

#[test]
fn a_late_response_goes_to_the_next_call_and_only_once() {
    for_each_model(
        || RngDevice::scripted([]),
        |fixture| {
            let (mut rng, mut bytes) = (open_rng(fixture), [0; 4]);
            assert_eq!(rng.read(&mut bytes, expire_after(50)), Err(Error::TimedOut));
            assert!(Task::default().poll(pin!(rng.read_async(&mut bytes))).is_pending());
            fixture.device.with(|host| host.feed(b"abcdefgh"));
            // The request was for four, so two are left over, and they are not kept.
            assert_eq!(rng.read(&mut bytes[..2], default_timeout()), Ok(2));
            assert_eq!(&bytes, b"ab\0\0");
            rng.fill(&mut bytes, default_timeout()).unwrap();
            assert_eq!(&bytes, b"efgh");
        },
    );
}

#[test]
fn an_empty_response_is_an_error_and_never_a_hang() {
    for_each_model(
        || RngDevice::seeded(1).with_answer_limit(0),
        |fixture| {
            let mut rng = open_rng(fixture);
            assert_eq!(rng.fill(&mut [0; 8], virtq::Spin), Err(Error::BadReply));
            assert_eq!(fixture.block_on(rng.fill_async(&mut [0; 8])), Err(Error::BadReply));
        },
    );
}

#[test]
fn an_invalid_length_fails_one_call_and_returns_no_bytes() {
    for fault in [Fault::LengthTooLong, Fault::LengthZero] {
        let model = Model::new(Interface::Mmio).personality(Personality::from(fault).after(2));
        let fixture = Fixture::new(RngDevice::seeded(1), model);
        let (mut rng, mut bytes) = (open_rng(&fixture), [0; 16]);
        (0..2).for_each(|_| assert_eq!(rng.read(&mut [0; 16], default_timeout()), Ok(16)));
        match rng.read(&mut bytes, default_timeout()) {
            Err(Error::BadLength { capacity: 16, .. }) if fault == Fault::LengthTooLong => {}
            Err(Error::BadReply) if fault == Fault::LengthZero => {}
            other => panic!("{fault} gave {other:?}"),
        }
        assert_eq!(bytes, [0; 16]);
        assert_eq!(rng.read(&mut bytes, default_timeout()), Ok(16));
    }
}

#[test]
fn it_is_a_source_for_rand() {
    fn words(rng: &mut impl TryCryptoRng) -> (u32, u64) {
        (rng.try_next_u32().unwrap(), rng.try_next_u64().unwrap())
    }
    let fixture = Fixture::mmio(RngDevice::scripted(Vec::from_iter(1..=12)).with_answer_limit(3));
    let mut rng = open_rng(&fixture);
    assert_eq!(
        words(&mut Blocking(&mut rng, default_timeout())),
        (0x0403_0201, 0x0c0b_0a09_0807_0605)
    );
    assert_eq!(Blocking(rng, expire_after(9)).try_next_u32(), Err(Error::TimedOut));
}

#[test]
fn a_seed_fixes_the_stream_however_it_is_divided() {
    let stream = |seed, max_len| {
        let mut bytes = [0; 100];
        open_rng(&Fixture::mmio(RngDevice::seeded(seed).with_answer_limit(max_len)))
            .fill(&mut bytes, default_timeout())
            .unwrap();
        bytes
    };
    assert_eq!(stream(1, 3), stream(1, 64));
    assert_ne!(stream(1, 64), stream(2, 64));
}
