//! Reception on Firecracker, which delivers only while 65,562 bytes of buffers are posted.

use virtq::net::NetOptions;
use virtq::wire::net::{MRG_RXBUF, MTU};
use virtq::{Features, Options};
use virtq_emu::{Monitor, NetDevice};

use super::fixture::*;

fn for_each_framing(options: NetOptions, test: impl Fn(NetFixture, usize)) {
    for mtu in [68, 1500, 1501, 4000, 9000, 16384, 24000, 32768, 60000, 65535] {
        for masked in [Features::empty(), MRG_RXBUF] {
            println!("MTU {mtu} without {masked:?}");
            let model = mmio().monitor(Monitor::Firecracker).with(MTU).without(masked);
            let fixture = NetFixture::new(NetDevice::new().with_mtu(mtu), model, options);
            assert_eq!(fixture.net.control.mtu(), usize::from(mtu));
            test(fixture, mtu.into());
        }
    }
}

#[test]
fn firecracker_delivers_with_any_mtu_and_any_options() {
    let small_queues = Options::new().queue_size(4).into();
    for options in [NetOptions::new(), NetOptions::new().buffers(8, 2), small_queues] {
        for_each_framing(options, |mut fixture, mtu| fixture.exercise(mtu + 14));
    }
}

#[test]
fn firecracker_delivers_while_the_driver_holds_a_batch() {
    for_each_framing(NetOptions::new(), |mut fixture, _| {
        let count_delivered = |fixture: &NetFixture| {
            while fixture.device.step() {}
            fixture.device.with(|host| host.counts().received)
        };
        // The driver holds the most just before it reposts: all but one released, and one peeked at.
        for seed in 0..70 {
            fixture.inject(&make_frame(seed, 60));
            assert_eq!(count_delivered(&fixture), seed + 1);
            if seed != 0 {
                fixture.net.rx.release();
            }
            assert!(*fixture.net.rx.peek().unwrap().unwrap().data == make_frame(seed, 60));
        }
    });
}
