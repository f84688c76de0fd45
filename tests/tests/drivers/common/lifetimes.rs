//! Deadlines, cancellation, resets and bouncing in the display, entropy and 9P drivers.

use std::pin::pin;

use virtq::dma::Bounce;
use virtq::gpu::Size;
use virtq::wire::QueueIndex;
use virtq::{DeviceType, Error, Gpu, Mmio, NineP, Options, Platform, Rng, Spin, Wait};
use virtq_emu::devices::Queues;
use virtq_emu::devices::ninep::message;
use virtq_emu::faults::Fault;
use virtq_emu::guest::MachinePlatform;
use virtq_emu::queue::Outcome;
use virtq_emu::{Device, Interface, Model, NinePDevice, RngDevice, Violation};
use virtq_tests::{
    Fixture, InterceptedMmio, Task, TrackingPlatform, default_timeout, expire_after, random_bytes,
};

use crate::gpu::driver::{MAIN, two_monitors};
use crate::ninep::{create_transaction, mirror, share};

/// A transport whose device serves each request within the kick, and its registers.
fn connect_synchronously<D: Device>(
    fixture: &Fixture<D>,
) -> (Mmio<InterceptedMmio>, InterceptedMmio) {
    let registers = InterceptedMmio::new(&fixture.device).into_synchronous().with_max_polls(100);
    (registers.transport(), registers)
}

#[test]
fn entropy_fill_honours_its_deadline_and_yields_on_a_synchronous_device() {
    let fixture = Fixture::mmio(RngDevice::seeded(1).with_answer_limit(1));
    let mut rng = Rng::new(connect_synchronously(&fixture).0, fixture.machine.platform()).unwrap();
    assert_eq!(rng.fill(&mut [0; 1000], expire_after(5)), Err(Error::TimedOut));
    assert_eq!(fixture.device.with(|host| host.bytes_served()), 5);
    assert_eq!(rng.fill(&mut [0], Spin.until(|| true)), Ok(()), "a finished call succeeds");

    let task = Task::default();
    assert!(task.poll(pin!(rng.fill_async(&mut [0; 1000]))).is_pending() && task.is_woken());
    assert_eq!(fixture.device.with(|host| host.bytes_served()), 7);
}

#[test]
fn display_flush_honours_its_deadline_and_yields_on_a_synchronous_device() {
    let fixture = Fixture::mmio(two_monitors());
    let mut gpu = Gpu::new(connect_synchronously(&fixture).0, fixture.machine.platform()).unwrap();
    for scanout in gpu.scanouts() {
        gpu.set_size(scanout, Size::new(16, 16)).unwrap();
    }
    assert_eq!(gpu.flush(expire_after(2)), Err(Error::TimedOut));
    assert_eq!(fixture.device.counters().requests, 2);
    let task = Task::default();
    assert!(task.poll(pin!(gpu.flush_async())).is_pending() && task.is_woken());
    gpu.flush(Spin).unwrap();
    assert_eq!(fixture.device.counters().requests, 10);
}

#[test]
fn cancelled_calls_hold_bounded_memory() {
    fn check<D: Device, T>(
        device: D,
        new_driver: fn(Mmio<InterceptedMmio>, TrackingPlatform) -> Result<T, Error>,
        cancel_call: fn(&mut T) -> bool,
    ) {
        let fixture = Fixture::new(device, Model::new(Interface::Mmio).personality(Fault::Silence));
        let platform = TrackingPlatform::new(&fixture.machine);
        let mut driver = new_driver(connect_synchronously(&fixture).0, platform.clone()).unwrap();
        let [first, second] = [(); 2].map(|()| {
            (0..300).for_each(|_| assert!(cancel_call(&mut driver)));
            platform.live_bytes()
        });
        assert_eq!(first, second);
    }
    fn is_pending(future: impl Future) -> bool {
        Task::default().poll(pin!(future)).is_pending()
    }
    check(RngDevice::seeded(1), Rng::new, |rng| is_pending(rng.fill_async(&mut [0; 9000])));
    check(share(), NineP::new, |share| {
        is_pending(share.request_async(&message(116, 1, b"body"), &mut [0; 64]))
    });
    check(two_monitors(), Gpu::new, |gpu| {
        gpu.set_size(MAIN, Size::new(16, 16)).unwrap();
        gpu.set_size(MAIN, Size::new(32, 32)).unwrap();
        is_pending(gpu.flush_async())
    });
}

#[test]
fn entropy_leaves_no_copy_in_shared_or_private_memory() {
    for is_bounced in [false, true] {
        let secret = random_bytes(3, 32);
        let fixture = Fixture::mmio(RngDevice::scripted(&secret[..]));
        let (transport, platform) =
            (fixture.device.transport(), TrackingPlatform::new(&fixture.machine));
        let mut rng = match is_bounced {
            true => Rng::new(transport, Bounce(platform.clone())).unwrap(),
            false => Rng::new(transport, platform.clone()).unwrap(),
        };
        // SAFETY: rings and buffers start initialized, and a stepped device is not running.
        let contains_secret = || unsafe { platform.contains(&secret) };
        let mut bytes = [0; 32];
        assert_eq!(rng.try_read(&mut bytes), Ok(None));
        fixture.settle();
        assert!(contains_secret());
        assert_eq!((rng.try_read(&mut bytes), &bytes[..]), (Ok(Some(32)), &secret[..]));
        assert!(!contains_secret(), "bounced: {is_bounced}");
    }
}

/// Writes its prefix, leaves the rest of the buffer as it was, and reports the whole as written.
struct OverreportingDevice(DeviceType, &'static [u8]);

impl Device for OverreportingDevice {
    fn device_type(&self) -> DeviceType {
        self.0
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(QueueIndex(0), |chain| {
            // SAFETY: the device holds the chain, and the machine has one thread.
            let mut bytes = unsafe { chain.buffers().last().unwrap().as_ref() }.to_vec();
            bytes[..self.1.len()].copy_from_slice(self.1);
            chain.writer.write(&bytes);
            Ok(Outcome::Done)
        })
    }
}

#[test]
fn bytes_that_are_reported_but_not_written_are_rejected() {
    fn check<P: Platform>(wrap: fn(MachinePlatform) -> P) {
        let fixture = Fixture::mmio(OverreportingDevice(DeviceType::ENTROPY, &[7; 32]));
        let mut rng =
            Rng::new(fixture.device.transport(), wrap(fixture.machine.platform())).unwrap();
        for (prefix, outcome) in
            [(&[7; 32][..], Ok(32)), (&[], Err(Error::BadReply)), (&[7; 24], Err(Error::BadReply))]
        {
            fixture.device.with(|host| host.1 = prefix);
            let mut bytes = [1; 32];
            assert_eq!(rng.read(&mut bytes, default_timeout()), outcome);
            assert_eq!(bytes, [if outcome.is_ok() { 7 } else { 1 }; 32]);
        }

        // The tag is 0xffff, as unwritten bytes are under `Bounce`.
        let fixture =
            Fixture::mmio(OverreportingDevice(DeviceType::NINE_P, b"\x07\0\0\0\x65\xff\xff"));
        let mut share =
            NineP::new(fixture.device.transport(), wrap(fixture.machine.platform())).unwrap();
        let mut call =
            || share.request(&message(100, 0xffff, &[]), &mut [0; 16], default_timeout());
        assert_eq!(call(), Ok(7));
        fixture.device.with(|host| host.1 = &[]);
        assert_eq!(call(), Err(Error::BadReply));
    }
    check(|platform| platform);
    check(Bounce);
}

#[test]
fn frames_outlive_an_unconfirmed_reset_and_are_freed_by_recovery() {
    const FRAME_LEN: usize = 256 * 256 * 4;
    for is_flush_finished in [false, true] {
        let fixture = Fixture::mmio(two_monitors());
        let (platform, (transport, registers)) =
            (TrackingPlatform::new(&fixture.machine), connect_synchronously(&fixture));
        let mut gpu = Gpu::new(transport, platform.clone()).unwrap();
        let (device, idle_bytes) = (gpu.device().clone(), platform.live_bytes());
        gpu.set_size(MAIN, Size::new(256, 256)).unwrap();
        let outcome = gpu.flush(expire_after(if is_flush_finished { 100 } else { 3 }));
        assert_eq!(outcome.is_ok(), is_flush_finished);

        registers.delay_resets(|| false);
        drop(gpu);
        assert_eq!(device.recover(Gpu::new).err(), Some(Error::ResetTimedOut));
        assert!(platform.live_bytes() >= FRAME_LEN, "the host still has the frame");
        registers.delay_resets(|| true);
        let _gpu = device.recover(Gpu::new).unwrap();
        assert_eq!(platform.live_bytes(), idle_bytes);
    }
}

#[test]
fn ninep_calls_of_alternating_sizes_allocate_nothing() {
    let server = |request: &[u8]| Some(message(request[4] + 1, 1, &[]));
    let fixture = Fixture::mmio(NinePDevice::new("share", server));
    let platform = TrackingPlatform::new(&fixture.machine);
    let mut share = NineP::new(fixture.device.transport(), platform.clone()).unwrap();
    // The machine has 2 MiB, so a large request and a large reply must share one buffer.
    const LARGE: usize = 1100 << 10;
    let mut call = |body_len, reply_len| {
        let request = message(118, 1, &vec![0; body_len]);
        assert_eq!(share.request(&request, &mut vec![0; reply_len], default_timeout()), Ok(7));
    };
    call(LARGE, 11);
    let count = platform.allocation_count();
    for extra_len in 1..20 {
        call(extra_len, LARGE + extra_len);
        call(LARGE + extra_len, 11);
    }
    assert_eq!(platform.allocation_count(), count);
}

#[test]
fn a_reply_longer_than_the_slice_fails_one_call() {
    let fixture = Fixture::mmio(share());
    let mut share = NineP::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
    let (request, mut reply) = (message(24, 1, &[1; 100]), [0xee; 64]);
    let outcome = share.request(&request, &mut reply, default_timeout());
    assert_eq!((outcome, reply), (Err(Error::BufferTooSmall { needed: 107 }), [0xee; 64]));

    // A `Tread` of 20,000 bytes.
    let read = message(116, 1, &[&[0; 12][..], &20_000_u32.to_le_bytes()].concat());
    fixture.device.with(|host| host.set_server(|_| Some(message(117, 1, &[0; 20_004]))));
    let too_small = Error::BufferTooSmall { needed: 20_011 };
    assert_eq!(share.request(&read, &mut reply, default_timeout()), Err(too_small));
    assert_eq!(
        share.submit(create_transaction(&fixture, &read, 20_010)).unwrap_err().error,
        too_small
    );
    assert_eq!(share.request(&read, &mut [0; 20_011], default_timeout()), Ok(20_011));
    fixture.device.assert_no_violations();
}

#[test]
fn an_abandoned_ninep_write_orders_later_messages_except_a_flush() {
    let fixture = Fixture::mmio(NinePDevice::new("share", |_| None));
    let mut share = NineP::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
    let [read, write, flush] = [116, 118, 108].map(|type_| message(type_, type_.into(), b"body"));
    for request in [&read, &write] {
        assert_eq!(share.request(request, &mut [0; 16], expire_after(9)), Err(Error::TimedOut));
    }
    for request in [&read, &write] {
        let rejected = share.submit(create_transaction(&fixture, request, 16)).unwrap_err();
        assert_eq!(rejected.error, Error::WritePending);
    }
    share.submit(create_transaction(&fixture, &flush, 16)).unwrap();
    fixture.device.with(|host| host.set_server(mirror));
    assert_eq!(share.request(&write, &mut [0; 16], default_timeout()), Ok(11));
    assert_eq!(fixture.device.counters().requests, 4);
}

#[test]
fn a_large_entropy_fill_takes_few_requests_within_the_staging_size() {
    for (options, request_count) in [(Options::new(), 8), (Options::new().staging_size(0), 64)] {
        let bytes = random_bytes(4, 256 << 10);
        let fixture = Fixture::mmio(RngDevice::scripted(&bytes[..]));
        let (transport, platform) = (fixture.device.transport(), fixture.machine.platform());
        let mut output = vec![0; bytes.len()];
        Rng::with_options(transport, platform, options).unwrap().fill(&mut output, Spin).unwrap();
        assert!(output == bytes);
        assert_eq!(fixture.device.counters().requests, request_count);
    }
}
