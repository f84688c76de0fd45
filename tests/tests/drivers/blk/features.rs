//! The block driver's optional features, and requests that are past a disk's limits.

use std::fs;
use std::os::unix::fs::MetadataExt;

use virtq::blk::{Operation, Request, Scattered, Sector};
use virtq::wire::{ByteOrder, DeviceType, blk};
use virtq::{Blk, Buffer, Error, Features, Options, RequestError, Spin, wait};
use virtq_emu::devices::Queues;
use virtq_emu::devices::blk::Access;
use virtq_emu::faults::Personality;
use virtq_emu::{BlkDevice, Device, Interface, Machine, Model, Violation};
use virtq_tests::{Executor, missing_features, random_bytes};

use super::read_image;

const BYTES: usize = 64 << 10;

fn create_filled_disk() -> BlkDevice {
    let mut disk = BlkDevice::in_memory(BYTES);
    disk.memory().unwrap().copy_from_slice(&random_bytes(1, BYTES));
    disk
}

/// Each interface, and each ring format on an awkward device.
fn models() -> impl Iterator<Item = Model> {
    let plain = [Interface::Mmio, Interface::LegacyMmio, Interface::Pci, Interface::LegacyPci];
    let awkward =
        [Features::IN_ORDER, Features::RING_PACKED | Features::IN_ORDER, Features::INDIRECT_DESC]
            .into_iter()
            .zip(0..)
            .map(|(masked, seed)| {
                Model::new(Interface::Mmio).without(masked).personality(Personality::awkward(seed))
            });
    plain.map(Model::new).into_iter().chain(awkward)
}

#[test]
fn ranges_are_split_at_the_limit_and_touch_nothing_else() {
    for model in models() {
        let machine = Machine::new();
        let device =
            machine.attach(create_filled_disk().with_block_size(1024).with_range_limit(7), model);
        let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
        let empty = || Buffer::new(&machine.platform(), 0).unwrap();
        disk.write_zeroes(2..22, Spin).unwrap();
        assert_eq!(device.counters().requests, 4, "20 sectors go as 6, 6, 6 and 2");
        disk.discard(30..44, Spin).unwrap();
        disk.call(Request::write_zeroes(50, 14, empty()), Spin).unwrap().result.unwrap();
        disk.submit(Request::discard(70, 14, empty())).unwrap();
        disk.kick();
        let done = wait::block_on(&mut disk, Spin, Blk::pop).unwrap();
        assert_eq!(
            (done.request.operation, done.result),
            (Operation::Discard { sectors: 14 }, Ok(()))
        );

        let mut expected = random_bytes(1, BYTES);
        for sectors in [2..22, 30..44, 50..64, 70..84] {
            expected[sectors.start * 512..sectors.end * 512].fill(0);
        }
        assert!(read_image(&device) == expected);
        device.assert_no_violations();
    }
}

#[test]
fn an_invalid_argument_is_refused_before_anything_is_sent() {
    let machine = Machine::new();
    let model = Model::new(Interface::Mmio).without(blk::DISCARD);
    let device = machine.attach(create_filled_disk().with_block_size(4096), model);
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    let partial = Err(Error::PartialBlock { block_size: 4096 });
    assert_eq!(disk.block_size(), 4096);
    assert_eq!(disk.read(0, &mut [0; 512], Spin), partial);
    assert_eq!(disk.write(1, &[0; 4096], Spin), partial);
    assert_eq!(disk.write_zeroes(0..9, Spin), partial);
    assert_eq!(disk.write_zeroes(120..136, Spin), Err(Error::OutOfRange { capacity: 128 }));
    assert_eq!(disk.write_zeroes(0..u64::MAX, Spin), Err(Error::OutOfRange { capacity: 128 }));
    assert_eq!(disk.discard(0..8, Spin), Err(missing_features(DeviceType::BLOCK, blk::DISCARD)));
    let payload = Buffer::new(&machine.platform(), 19).unwrap();
    let refused = disk.submit(Request { operation: Operation::GetId, sector: Sector(0), payload });
    assert_eq!(refused.unwrap_err().error, Error::BufferTooSmall { needed: 20 });
    assert_eq!(device.counters().requests, 0);
}

#[test]
fn the_id_is_trimmed_and_prints_as_text() {
    let machine = Machine::new();
    for (given, printed) in [
        (&b"ab\x1b[2J\0junk"[..], "ab\\x1b[2J"),
        (b"01234567890123456789", "01234567890123456789"),
        (b"", ""),
    ] {
        let device = machine.attach_mmio(create_filled_disk().with_id(given));
        let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
        disk.read(0, &mut [0; 512], Spin).unwrap();
        assert_eq!(disk.id(Spin).unwrap().to_string(), printed);
        device.assert_no_violations();
    }
}

#[test]
fn every_call_has_an_async_form() {
    let machine = Machine::threaded();
    let device =
        machine.attach_mmio(create_filled_disk().with_id("seven").with_segment_limits(1, 1024));
    let disk = Blk::new(device.transport(), machine.platform()).unwrap();
    let interrupts = disk.device().interrupts();
    device.on_interrupt(move |_| _ = interrupts.handle());
    let mut tasks = Executor::new();
    tasks.spawn(async { disk.discard_async(0..4).await.unwrap() });
    tasks.spawn(async { disk.write_zeroes_async(4..8).await.unwrap() });
    tasks.spawn(async { assert_eq!(disk.id_async().await.unwrap().as_bytes(), b"seven") });
    tasks.spawn(async {
        let request = Request::read(8, Buffer::new(disk.device().platform(), 8192).unwrap());
        let done = disk.call_async(request).await.unwrap();
        assert!(
            done.result.is_ok() && *done.request.payload == random_bytes(1, BYTES)[4096..12288]
        );
    });
    tasks.run();
    assert_eq!(read_image(&device)[..4096], [0; 4096]);
    device.assert_no_violations();
}

#[test]
fn transfers_past_the_limits_are_split_and_complete_once() {
    for (seed, model) in (0..).zip(models()) {
        for (segments, bytes) in [(2, 1024), (3, 700), (2, 0), (0, 512)] {
            let machine = Machine::new();
            let device = machine
                .attach(create_filled_disk().with_segment_limits(segments, bytes), model.clone());
            let options = Options::new().queue_size(8).indirect_entries(3);
            let mut disk =
                Blk::with_options(device.transport(), machine.platform(), options).unwrap();
            let (mut random, new) = (fastrand::Rng::with_seed(seed), random_bytes(2, BYTES));
            // Each writes 8 KiB of `new` from four buffers of uneven lengths.
            let mut requests = (0..BYTES / 8192).map(|number| {
                let ends = [
                    random.usize(512..2000),
                    random.usize(3000..4000),
                    random.usize(5000..7000),
                    8192,
                ];
                let mut start = 0;
                let [first, rest @ ..] = ends.map(|end| {
                    let mut buffer = Buffer::new(&machine.platform(), end - start).unwrap();
                    buffer.copy_from_slice(&new[number * 8192..][start..end]);
                    start = end;
                    buffer
                });
                Request::write(number as u64 * 16, Scattered { first, rest })
            });
            let (mut waiting, mut finished) = (requests.next(), Vec::new());
            while finished.len() < BYTES / 8192 {
                while let Some(request) = waiting.take() {
                    if let Err(refused) = disk.submit(request) {
                        assert_eq!(refused.error, Error::QueueFull);
                        waiting = Some(refused.request);
                        break;
                    }
                    waiting = requests.next();
                }
                disk.kick();
                let done = wait::block_on(&mut disk, Spin, Blk::pop).unwrap();
                done.result.unwrap();
                finished.push(done.request.sector);
                // This reaps pieces on its way, so that new requests take their descriptors.
                disk.flush(Spin).unwrap();
            }
            finished.sort();
            assert!(finished.into_iter().eq((0..128).step_by(16).map(Sector)));
            let mut read = vec![0; BYTES];
            disk.read(0, &mut read, Spin).unwrap();
            assert!(read == new && read_image(&device) == new);
            device.assert_no_violations();
        }
    }
}

#[test]
fn a_long_list_with_gaps_is_read_in_order_whole_or_in_pieces() {
    for (segments, bytes) in [(0, 0), (2, 0), (5, 512), (126, 700)] {
        let machine = Machine::new();
        let device = machine.attach_mmio(create_filled_disk().with_segment_limits(segments, bytes));
        let mut disk =
            Blk::with_options(device.transport(), machine.platform(), Options::new()).unwrap();
        let buffer = |len| Buffer::new(&machine.platform(), len).unwrap();
        let lens = [Some(300), None, Some(0), Some(724), None, Some(1024)].repeat(BYTES / 2048);
        let rest: Vec<_> = lens.into_iter().map(|len| len.map(buffer)).collect();
        let done = disk.call(Request::read(0, Scattered { first: buffer(0), rest }), Spin).unwrap();
        done.result.unwrap();
        let read = done.request.payload.rest.iter().flatten().flat_map(|piece| piece.iter());
        assert!(read.eq(&random_bytes(1, BYTES)));
        device.assert_no_violations();
    }
}

#[test]
fn a_block_in_more_spans_than_the_limit_is_refused_before_any_piece_is_sent() {
    let machine = Machine::new();
    let device = machine.attach_mmio(create_filled_disk().with_segment_limits(1, 0));
    let mut disk =
        Blk::with_options(device.transport(), machine.platform(), Options::new()).unwrap();
    let buffer = |len| Buffer::new(&machine.platform(), len).unwrap();
    let request = Request::write(0, Scattered { first: buffer(1000), rest: [buffer(24)] });
    assert_eq!(disk.submit(request).unwrap_err().error, RequestError::TooManySpans.into());
    disk.flush(Spin).unwrap();
    assert!(read_image(&device) == random_bytes(1, BYTES));
}

#[test]
fn a_foreign_buffer_in_a_later_piece_is_refused_before_any_is_sent() {
    let machine = Machine::new();
    let device = machine.attach_mmio(create_filled_disk().with_segment_limits(1, 0));
    let mut disk =
        Blk::with_options(device.transport(), machine.platform(), Options::new()).unwrap();
    let first = Buffer::new(&machine.platform(), 512).unwrap();
    let rest = [Buffer::new(&Machine::new().platform(), 512).unwrap()];
    let refused = disk.submit(Request::write(0, Scattered { first, rest })).unwrap_err();
    assert_eq!(refused.error, RequestError::PlatformMismatch.into());
}

#[test]
fn small_requests_do_not_starve_a_piece_that_needs_the_whole_queue() {
    let machine = Machine::new();
    let device = machine.attach_mmio(create_filled_disk().with_segment_limits(0, 512));
    let mut disk =
        Blk::with_options(device.transport(), machine.platform(), Options::new().queue_size(8))
            .unwrap();
    let read = |len| Request::read(0, Buffer::new(&machine.platform(), len).unwrap());
    disk.submit(read(12 * 512)).unwrap();
    disk.flush(Spin).unwrap();
    (0..2).for_each(|_| disk.submit(read(512)).unwrap());
    let finished = (0..20).any(|_| {
        disk.kick();
        let done = wait::block_on(&mut disk, Spin, Blk::pop).unwrap();
        assert!(
            disk.submit(read(512)).err().is_none_or(|rejected| rejected.error == Error::QueueFull)
        );
        done.request.payload.len() != 512
    });
    assert!(finished);
}

#[test]
fn a_failed_piece_ends_its_request() {
    let machine = Machine::new();
    let device = machine.attach_mmio(create_filled_disk().with_segment_limits(1, 512));
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    disk.submit(Request::write(0, Buffer::new(&machine.platform(), 2048).unwrap())).unwrap();
    disk.kick();
    machine.step();
    device.with(|disk| disk.fail_next(1));
    let done = wait::block_on(&mut disk, Spin, Blk::pop).unwrap();
    assert_eq!((done.result, device.counters().requests), (Err(Error::Io), 2));
    assert!(
        read_image(&device)[..512] == [0; 512]
            && read_image(&device)[512..] == random_bytes(1, BYTES)[512..]
    );
    disk.flush(Spin).unwrap();
}

#[test]
fn queues_are_as_many_as_both_sides_have() {
    for model in models() {
        for (offered, requested, expected) in [(1, 4, 1), (3, 4, 3), (8, 2, 2), (2, 0, 1)] {
            let machine = Machine::new();
            let device = machine.attach(create_filled_disk().with_queues(offered), model.clone());
            let queues =
                Blk::with_queues(device.transport(), machine.platform(), Options::new(), requested);
            let mut queues: Vec<Blk> = queues.unwrap().collect();
            assert_eq!(queues.len(), expected);
            for (number, disk) in (0..).zip(&mut queues) {
                disk.write(u64::from(number), &[number; 512], Spin).unwrap();
                assert_eq!(read_image(&device)[usize::from(number) * 512..][..512], [number; 512]);
            }
            drop(queues);
            device.assert_no_violations();
        }
    }
}

#[test]
fn a_file_is_resized_zeroed_and_left_sparse() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, random_bytes(1, BYTES)).unwrap();
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::open(&file, Access::ReadWrite).unwrap());
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    assert_eq!(disk.write(128, &[7; 512], Spin), Err(Error::OutOfRange { capacity: 128 }));

    device.with(|disk| disk.resize(16 << 20)).unwrap();
    disk.device().interrupts().handle();
    assert!(disk.device().take_config_change());
    assert_eq!(disk.refresh_capacity(), Ok(Sector(32768)));
    disk.write(128, &[7; 512], Spin).unwrap();
    disk.write_zeroes(1..3, Spin).unwrap();
    disk.discard(256..32768, Spin).unwrap();
    disk.flush(Spin).unwrap();

    let mut expected = [random_bytes(1, BYTES), vec![7; 512]].concat();
    expected[512..1536].fill(0);
    assert!(fs::read(&file).unwrap().starts_with(&expected));
    assert!(fs::metadata(&file).unwrap().blocks() < 2048);
    device.assert_no_violations();
}

/// A disk that runs only when the flag is set.
struct SingleStepDisk(BlkDevice, bool);

impl Device for SingleStepDisk {
    fn device_type(&self) -> DeviceType {
        self.0.device_type()
    }

    fn features(&self) -> Features {
        self.0.features()
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        self.0.config(order)
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        if std::mem::take(&mut self.1) { self.0.serve(queues) } else { Ok(()) }
    }
}

/// A server sees no message or signal during one call of `serve`.
#[test]
fn a_serve_call_returns_after_64_mib_of_zeroes_that_no_buffer_carried() {
    let machine = Machine::new();
    let device = machine.attach_mmio(SingleStepDisk(BlkDevice::in_memory(16 << 20), false));
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    for _ in 0..6 {
        let empty = Buffer::new(&machine.platform(), 0).unwrap();
        disk.submit(Request::write_zeroes(0, 1 << 15, empty)).unwrap();
    }
    disk.kick();
    for served in [4, 6] {
        device.with(|disk| disk.1 = true);
        device.step();
        assert_eq!(device.counters().requests, served);
    }
}
