//! Under any injected fault, each driver returns the device's bytes or a typed error, and frees its memory.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::mem::discriminant;

use virtq::balloon::Stat;
use virtq::console::{PortId, Ports};
use virtq::fs::InHeader;
use virtq::input::{Event, RelativeAxis};
use virtq::rtc::{Command, Rtc};
use virtq::vsock::Port;
use virtq::wire::input::RawEvent;
use virtq::{
    Balloon, Blk, Console, Error, Features, Fs, Gpu, Input, Net, NineP, Rng, SocketError, Vsock,
    Wait,
};
use virtq_emu::devices::ninep::message;
use virtq_emu::faults::Fault;
use virtq_emu::{
    BalloonDevice, BlkDevice, ConsoleDevice, Device, FsDevice, GpuDevice, InputDevice, NetDevice,
    NinePDevice, Personality, RngDevice, RtcDevice, SoundDevice, VsockDevice,
};
use virtq_tests::{Fixture, TrackingPlatform, expire_after, models, random_bytes};
use zerocopy::IntoBytes;

use crate::balloon::{PageAllocator, TestPage};
use crate::console::multiport::two_ports;
use crate::console::single_port::with_host_port;
use crate::fs::{encode_request, serve_request};
use crate::gpu::driver::{MAIN, RED, assert_shows, two_monitors};
use crate::ninep::{create_transaction, mirror, share};
use crate::rtc::{SECOND, START, UTC, create_clocks};

use Undetectable::{ExtraByte, Garbage, InOrderBatch};

/// The contents of a caller's slice before a read.
const UNWRITTEN: u8 = 0xf5;

/// Uses a driver, checks every byte, and returns the memory that the driver had at the end.
type Session<D> = fn(&Fixture<D>, &TrackingPlatform) -> Result<usize, Error>;

fn create_timeout() -> impl Wait {
    expire_after(500)
}

/// Faults that leave a valid response, which no driver can tell from the intended one.
#[derive(Clone, Copy, PartialEq)]
enum Undetectable {
    /// `GarbageReply` fills a payload that has no header or status.
    Garbage,
    /// `LengthTooLong` adds one byte that is still within the buffer.
    ExtraByte,
    /// If the features have `IN_ORDER`, a forged id names a later receive buffer, which completes all before it in full.
    InOrderBatch(Features),
}

/// Calls `read` on a slice of `capacity` bytes. It must return `expected` and write nothing else, or fail
/// and write nothing at all.
#[track_caller]
fn check_read<D: Device>(
    fixture: &Fixture<D>,
    expected: &[u8],
    capacity: usize,
    undetectable: &[Undetectable],
    read: &mut dyn FnMut(&mut [u8]) -> Result<usize, Error>,
) -> Result<(), Error> {
    let mut buffer = vec![UNWRITTEN; capacity];
    let result = read(&mut buffer);
    let (actual, rest) = buffer.split_at(result.unwrap_or(0));
    assert!(rest.iter().all(|&byte| byte == UNWRITTEN), "{result:?} wrote past its length");
    result?;
    let faults = fixture.device.lies();
    let is_garbage = undetectable.contains(&Garbage)
        && faults.contains(&Fault::GarbageReply)
        && actual.len() == expected.len()
        && actual.iter().all(|&byte| byte == actual[0] && (0x10..0xf0).contains(&byte));
    let has_extra_byte = undetectable.contains(&ExtraByte)
        && faults.contains(&Fault::LengthTooLong)
        && actual.split_last().is_some_and(|(_, bytes)| bytes == expected);
    let is_forged_batch = faults.contains(&Fault::IdNotInFlight)
        && undetectable.iter().any(
            |kind| matches!(kind, InOrderBatch(features) if features.contains(Features::IN_ORDER)),
        );
    assert!(
        actual == expected || is_garbage || has_extra_byte || is_forged_batch,
        "after {faults:?}, read {actual:02x?} and expected {expected:02x?}"
    );
    Ok(())
}

fn use_blk(fixture: &Fixture<BlkDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut disk = Blk::new(fixture.transport(), platform.clone())?;
    for sector in 0..20 {
        let data = random_bytes(sector, 512);
        disk.write(sector, &data, create_timeout())?;
        let offset = 512 * sector as usize;
        fixture.device.with(|host| assert_eq!(host.memory().unwrap()[offset..][..512], data));
        check_read(fixture, &data, 512, &[], &mut |buffer| {
            disk.read(sector, buffer, create_timeout()).map(|()| 512)
        })?;
    }
    Ok(platform.padded_bytes())
}

fn use_net(fixture: &Fixture<NetDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut net = Net::new(fixture.transport(), platform.clone())?;
    let undetectable = [ExtraByte, InOrderBatch(net.device().features())];
    for round in 0..20 {
        let frame = [&[0xff; 14][..], &random_bytes(round, 50)].concat();
        fixture.device.with(|host| host.inject(&frame)).unwrap();
        check_read(fixture, &frame, 2000, &undetectable, &mut |buffer| {
            net.rx.receive(buffer, create_timeout())
        })?;
        net.tx.send(&frame, create_timeout())?;
        net.tx.flush(create_timeout())?;
        assert_eq!(fixture.device.with(NetDevice::take_sent), [frame]);
    }
    Ok(platform.padded_bytes())
}

fn create_rng() -> RngDevice {
    RngDevice::scripted(random_bytes(1, 40 * 32))
}

fn use_rng(fixture: &Fixture<RngDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut rng = Rng::new(fixture.transport(), platform.clone())?;
    for expected in random_bytes(1, 40 * 32).chunks(32) {
        check_read(fixture, expected, 32, &[Garbage], &mut |buffer| {
            rng.fill(buffer, create_timeout()).map(|()| 32)
        })?;
    }
    Ok(platform.padded_bytes())
}

fn use_rtc(fixture: &Fixture<RtcDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut rtc = Rtc::new(fixture.transport(), platform.clone())?;
    let mut alarms = rtc.take_alarms().unwrap();
    for time in (0..10).map(|round| START + SECOND * round) {
        assert_eq!(rtc.call(Command::read(UTC), create_timeout())?, time);
        rtc.call(Command::set_alarm(UTC, time + SECOND, true), create_timeout())?;
        fixture.device.with(|host| host.advance(SECOND));
        assert_eq!(alarms.next_alarm(create_timeout())?, UTC);
    }
    Ok(platform.padded_bytes())
}

fn use_port(fixture: &Fixture<ConsoleDevice>, console: &mut Console) -> Result<(), Error> {
    let port = console.id().0;
    let undetectable = [Garbage, ExtraByte, InOrderBatch(console.device().features())];
    for round in 0..20 {
        let data = random_bytes(round, 8);
        with_host_port(fixture, port, |host| host.send(&data));
        check_read(fixture, &data, 600, &undetectable, &mut |buffer| {
            console.input.read(buffer, create_timeout())
        })?;
        console.output.write_all(&data, create_timeout())?;
        assert_eq!(with_host_port(fixture, port, |host| host.receive()), data);
        console.output.size()?;
    }
    Ok(())
}

fn use_console(
    fixture: &Fixture<ConsoleDevice>,
    platform: &TrackingPlatform,
) -> Result<usize, Error> {
    let mut console = Console::new(fixture.transport(), platform.clone())?;
    use_port(fixture, &mut console)?;
    Ok(platform.padded_bytes())
}

fn use_ports(
    fixture: &Fixture<ConsoleDevice>,
    platform: &TrackingPlatform,
) -> Result<usize, Error> {
    let mut ports = Ports::new(fixture.transport(), platform.clone())?;
    use_port(fixture, &mut ports.open("agent", create_timeout())?)?;
    use_port(fixture, &mut ports.open(PortId(0), create_timeout())?)?;
    Ok(platform.padded_bytes())
}

fn use_input(fixture: &Fixture<InputDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut input = Input::new(fixture.transport(), platform.clone())?;
    assert_eq!(input.name()?, "virtq keyboard");
    input.keys().and(input.ids())?;
    let undetectable = [Garbage, InOrderBatch(input.device().features())];
    for round in 0..20 {
        let event = Event::Relative(RelativeAxis::REL_Y, round);
        fixture.device.with(|host| host.inject([event]));
        check_read(fixture, RawEvent::from(event).as_bytes(), 8, &undetectable, &mut |buffer| {
            buffer.copy_from_slice(RawEvent::from(input.next_event(create_timeout())?).as_bytes());
            Ok(8)
        })?;
        input.send(event, create_timeout())?;
        assert_eq!(fixture.device.with(InputDevice::take_status), [event]);
    }
    Ok(platform.padded_bytes())
}

fn use_ninep(fixture: &Fixture<NinePDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut share = NineP::new(fixture.transport(), platform.clone())?;
    assert_eq!(share.mount_tag()?, "share");
    for tag in 0..20 {
        let request = message(116, tag, &random_bytes(tag.into(), 8));
        let expected = mirror(&request).unwrap();
        // `GarbageReply` overwrites the end of a buffer, so it reaches the header only in a short one.
        let done = share.call(create_transaction(fixture, &request, 64), create_timeout())?;
        assert_eq!(done.reply()?, expected);
        check_read(fixture, &expected, 8192, &[], &mut |buffer| {
            share.request(&request, buffer, create_timeout())
        })?;
    }
    Ok(platform.padded_bytes())
}

fn use_fs(fixture: &Fixture<FsDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut fs = Fs::new(fixture.transport(), platform.clone())?;
    fs.tag()?;
    for unique in 0..20 {
        let request = encode_request(InHeader::INIT, unique, &random_bytes(unique, 8));
        check_read(fixture, &serve_request(&request).unwrap(), 8192, &[], &mut |buffer| {
            let (reply, data) = buffer.split_at_mut(16);
            fs.requests.request_read(&request, reply, data, create_timeout())
        })?;
        let forget = encode_request(InHeader::FORGET, unique, &[0; 8]);
        assert_eq!(fs.hiprio.request(&forget, &mut [], create_timeout())?, 0);
    }
    Ok(platform.padded_bytes())
}

fn use_balloon(
    fixture: &Fixture<BalloonDevice>,
    platform: &TrackingPlatform,
) -> Result<usize, Error> {
    let allocator = PageAllocator::default();
    let mut balloon = Balloon::<TestPage>::new(fixture.transport(), platform.clone())?;
    let allocate = || allocator.allocate(fixture);
    let result = (0..20).try_for_each(|round| {
        balloon.target()?;
        let result = balloon.resize(round * 7 % 10, allocate, create_timeout());
        allocator.check_host_frames(fixture);
        assert_eq!(result?, round * 7 % 10);
        balloon.reporter.as_mut().unwrap().report(allocate(), create_timeout())?;
        let statistics = balloon.statistics.as_mut().unwrap();
        statistics.wait_for_request(create_timeout())?;
        fixture.device.with(BalloonDevice::request_statistics);
        statistics.send([Stat::new(Stat::MEMFREE, round.into())])
    });
    let bytes = platform.padded_bytes();
    drop(balloon);
    assert_eq!((allocator.check_host_frames(fixture), allocator.live_count()), (0, 0));
    result.map(|()| bytes)
}

fn use_gpu(fixture: &Fixture<GpuDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut gpu = Gpu::new(fixture.transport(), platform.clone())?;
    for side in 16..24 {
        fixture.device.with(|host| host.resize(MAIN, side, side));
        let mut canvas = gpu.fit(MAIN, create_timeout())?;
        assert_eq!(canvas.size(), virtq::gpu::Size::new(side, side));
        canvas.set(side - 1, 1, RED);
        let preferred = gpu.edid(MAIN, create_timeout())?.preferred_mode();
        assert_eq!(preferred.unwrap().size, virtq::gpu::Size::new(side, side));
        gpu.show_cursor(MAIN, Default::default())?.set(1, 1, RED);
        gpu.flush(create_timeout())?;
        assert_shows(fixture, &mut gpu, MAIN);
    }
    Ok(platform.padded_bytes())
}

fn use_sound(fixture: &Fixture<SoundDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let mut sound = virtq::Sound::new(fixture.transport(), platform.clone())?;
    let params = crate::sound::PARAMS;
    let mut speaker = sound.control.open(0, params, create_timeout())?;
    let mut microphone = sound.control.open(1, params, create_timeout())?;
    for round in 0..10 {
        let frames = random_bytes(round, params.period_len as usize);
        speaker.write_all(&frames, create_timeout())?;
        speaker.drain(create_timeout())?;
        assert_eq!(fixture.device.with(|host| host.take_played(0)), frames);
        fixture.device.with(|host| host.feed(1, &frames));
        check_read(fixture, &frames, 100, &[], &mut |buffer| {
            microphone.read(buffer, create_timeout())
        })?;
    }
    Ok(platform.padded_bytes())
}

fn use_vsock(fixture: &Fixture<VsockDevice>, platform: &TrackingPlatform) -> Result<usize, Error> {
    let vsock = Vsock::new(fixture.transport(), platform.clone())?;
    let (mut listener, host) =
        (vsock.listen(Port(1), 1)?, fixture.device.with(|host| host.clone()));
    for round in 0..5 {
        let (mut peer, data) = (host.connect(Port(1)), random_bytes(round, 8));
        peer.write_all(&data).unwrap();
        let mut stream = listener.accept(create_timeout())?;
        check_read(fixture, &data, 5000, &[Garbage], &mut |buffer| {
            stream.input.read(buffer, create_timeout())
        })?;
        stream.output.write_all(&data, create_timeout())?;
        stream.close(create_timeout())?;
        let mut echo = [0; 16];
        assert_eq!((peer.read(&mut echo).unwrap(), &echo[..8]), (8, &data[..]));
    }
    Ok(platform.padded_bytes())
}

/// Runs `session` under each fault alone, and under random ones. `length_error` is how the driver
/// reports an invalid used length.
fn inject_faults<D: Device>(create_device: fn() -> D, session: Session<D>, length_error: Error) {
    let mut errors = HashSet::new();
    let single_faults = Fault::ALL.iter().copied().map(Personality::from).cycle();
    let personalities =
        single_faults.take(3 * Fault::ALL.len()).chain((0..100).map(Personality::hostile));
    for ((seed, personality), model) in (0..).zip(personalities).zip(models().iter().cycle()) {
        // An endless reset takes a million register reads, and must leak.
        let personality = personality.seed(seed).without(Fault::EndlessReset);
        let fixture = Fixture::new(create_device(), model.clone().personality(personality));
        let platform = TrackingPlatform::new(&fixture.machine);
        if let Err(error) = session(&fixture, &platform) {
            assert!(!fixture.device.lies().is_empty(), "a conforming device caused {error}");
            errors.insert(discriminant(&error));
        }
        assert_eq!(platform.live_count(), 0);
    }
    let broken = Error::Broken(virtq::RingError::Panicked);
    for error in [broken, length_error, Error::NeedsReset, Error::TimedOut] {
        assert!(errors.contains(&discriminant(&error)), "no fault caused {error:?}");
    }
}

const BAD_LENGTH: Error = Error::BadLength { reported: 0, capacity: 0 };

#[test]
fn blk_returns_correct_bytes_or_an_error() {
    inject_faults(|| BlkDevice::in_memory(1 << 14), use_blk, Error::BadReply);
}

#[test]
fn net_returns_correct_bytes_or_an_error() {
    inject_faults(NetDevice::new, use_net, Error::BadFrame(virtq::FrameError::Length));
}

#[test]
fn rng_returns_correct_bytes_or_an_error() {
    inject_faults(create_rng, use_rng, BAD_LENGTH);
}

#[test]
fn rtc_returns_correct_times_or_an_error() {
    inject_faults(create_clocks, use_rtc, BAD_LENGTH);
}

#[test]
fn console_returns_correct_bytes_or_an_error() {
    inject_faults(ConsoleDevice::new, use_console, BAD_LENGTH);
    inject_faults(two_ports, use_ports, BAD_LENGTH);
}

#[test]
fn gpu_shows_correct_pixels_or_returns_an_error() {
    inject_faults(two_monitors, use_gpu, BAD_LENGTH);
}

#[test]
fn input_returns_correct_events_or_an_error() {
    inject_faults(InputDevice::keyboard, use_input, BAD_LENGTH);
}

#[test]
fn ninep_returns_correct_bytes_or_an_error() {
    inject_faults(share, use_ninep, BAD_LENGTH);
}

#[test]
fn sound_returns_correct_frames_or_an_error() {
    inject_faults(SoundDevice::new, use_sound, BAD_LENGTH);
}

#[test]
fn fs_returns_correct_bytes_or_an_error() {
    inject_faults(crate::fs::create_device, use_fs, BAD_LENGTH);
}

#[test]
fn balloon_frees_no_page_that_the_host_owns() {
    // It reads no used length.
    inject_faults(BalloonDevice::new, use_balloon, Error::TimedOut);
}

#[test]
fn vsock_returns_correct_bytes_or_an_error() {
    inject_faults(VsockDevice::new, use_vsock, SocketError::BadPacket.into());
}

fn measure_max_memory<D: Device>(create_device: fn() -> D, session: Session<D>) -> usize {
    let sizes = models().into_iter().map(|model| {
        let fixture = Fixture::new(create_device(), model);
        session(&fixture, &TrackingPlatform::new(&fixture.machine)).unwrap()
    });
    sizes.inspect(|bytes| println!("{bytes} bytes")).max().unwrap()
}

#[test]
fn the_defaults_fit_a_small_pool() {
    assert!(measure_max_memory(create_rng, use_rng) < 64 << 10);
    assert!(measure_max_memory(create_clocks, use_rtc) < 64 << 10);
    assert!(measure_max_memory(ConsoleDevice::new, use_console) < 128 << 10);
    assert!(measure_max_memory(two_monitors, use_gpu) < 96 << 10);
    assert!(measure_max_memory(two_ports, use_ports) < 256 << 10);
    assert!(measure_max_memory(InputDevice::keyboard, use_input) < 128 << 10);
    assert!(measure_max_memory(SoundDevice::new, use_sound) < 128 << 10);
    assert!(measure_max_memory(VsockDevice::new, use_vsock) < 256 << 10);
    assert!(measure_max_memory(crate::fs::create_device, use_fs) < 128 << 10);
    assert!(measure_max_memory(BalloonDevice::new, use_balloon) < 128 << 10);
    assert!(measure_max_memory(share, use_ninep) < 128 << 10);
}
