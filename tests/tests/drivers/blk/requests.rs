//! The block driver, and the emulated disk under it.

use std::assert_matches;
use std::fs;

use virtq::blk::{Request, Scattered, Sector};
use virtq::queue::Tagged;
use virtq::wire::blk;
use virtq::{Blk, Buffer, Error, Features, Options, RingError, Spin, Wait, wait};
use virtq_emu::devices::blk::{Access, ImageError};
use virtq_emu::{BlkDevice, Interface, Machine, Model};
use virtq_tests::{
    Executor, InterceptedMmio, MockDeviceRing, PausableDevice, StubDisk, TrackingPlatform,
    expire_after, random_bytes, ring_features, ring_options,
};

use super::read_image;

#[test]
fn slices_large_and_small_fit_a_256_kib_pool() {
    let machine = Machine::new();
    let modern = ring_options().map(|options| (Interface::Mmio, options));
    let contents = random_bytes(1, 1 << 19);
    for (interface, options) in modern.chain([(Interface::LegacyMmio, Options::new())]) {
        let device = machine.attach(BlkDevice::in_memory(1 << 19), Model::new(interface));
        let platform = TrackingPlatform::new(&machine);
        platform.set_free_bytes(256 * 1024);
        let mut disk: Blk = Blk::with_options(device.transport(), platform, options).unwrap();
        assert_eq!(
            (disk.capacity(), disk.block_size(), disk.is_read_only()),
            (Sector(1024), 512, false)
        );
        let mut expected = vec![0; 1 << 19];
        for (sector, sectors) in
            [(0, 1), (1023, 1), (5, 3), (9, 128), (140, 129), (300, 700), (2, 0)]
        {
            let (data, mut found) =
                (&contents[sector..][..sectors * 512], vec![0xff; sectors * 512]);
            disk.write(sector as u64, data, Spin).unwrap();
            disk.read(sector as u64, &mut found, Spin).unwrap();
            assert!(found == data);
            expected[sector * 512..][..data.len()].copy_from_slice(data);
        }
        disk.flush(Spin).unwrap();
        assert!(read_image(&device) == expected);
        device.assert_no_violations();
    }
}

#[test]
fn a_slice_far_larger_than_the_pool_goes_in_pieces() {
    let machine = Machine::new();
    let (device, platform) =
        (machine.attach_mmio(BlkDevice::in_memory(1 << 16)), TrackingPlatform::new(&machine));
    let mut disk = Blk::new(device.transport(), platform.clone()).unwrap();
    platform.set_free_bytes(500);
    assert_matches!(disk.write(0, &[1; 512], Spin), Err(Error::OutOfMemory { .. }));
    platform.set_free_bytes(3000);
    let data = random_bytes(2, 1 << 16);
    disk.write(0, &data, Spin).unwrap();
    assert!(read_image(&device) == data);
}

#[test]
fn zero_copy_requests_fill_the_queue_and_mix_with_the_other_styles() {
    let (machine, contents) = (Machine::new(), random_bytes(3, 129 * 512));
    for (features, options) in ring_features().zip(ring_options()) {
        let device = machine.attach_mmio(BlkDevice::in_memory(contents.len()));
        device.with(|disk| disk.memory().unwrap().copy_from_slice(&contents));
        let mut disk = Blk::with_options(device.transport(), machine.platform(), options).unwrap();
        let read = |tag: usize| {
            Request::read(
                tag as u64,
                Tagged { inner: Buffer::new(&machine.platform(), 512).unwrap(), tag },
            )
        };
        let fits = if features.contains(Features::INDIRECT_DESC) { 128 } else { 42 };
        let refused = disk.submit_all(&mut (0..129).map(read)).unwrap_err();
        assert_eq!((refused.error, refused.request.payload.tag), (Error::QueueFull, fits));

        // Each waits for free descriptors, and reaps the polled requests on its way.
        let mut sector = [0; 512];
        disk.read(7, &mut sector, Spin).unwrap();
        assert!(sector == contents[7 * 512..][..512]);
        let mut tasks = Executor::new();
        tasks.spawn(async { disk.call_async(refused.request).await.unwrap().result.unwrap() });
        tasks.run();
        drop(tasks);

        let mut completions = vec![wait::block_on(&mut disk, Spin, Blk::pop).unwrap()];
        assert_eq!(disk.reap(usize::MAX, |done| completions.push(done)), Ok(fits - 1));
        for (index, done) in completions.into_iter().enumerate() {
            let Tagged { inner, tag } = done.request.payload;
            assert!(
                done.result.is_ok() && tag == index && *inner == contents[index * 512..][..512]
            );
        }
        device.assert_no_violations();
    }
}

#[test]
fn scattered_payloads_are_split_anywhere() {
    let (machine, data) = (Machine::new(), random_bytes(4, 1024));
    for options in ring_options() {
        let device = machine.attach_mmio(BlkDevice::in_memory(1024));
        let mut disk = Blk::with_options(device.transport(), machine.platform(), options).unwrap();
        let scattered = |first, rest: [usize; 4]| {
            let buffer = |len| Buffer::new(&machine.platform(), len).unwrap();
            Scattered {
                first: buffer(first),
                rest: rest.map(|len| (len != 0).then(|| buffer(len))),
            }
        };
        let mut from = scattered(0, [1, 0, 1022, 1]);
        from.rest
            .iter_mut()
            .flatten()
            .flat_map(|piece| piece.iter_mut())
            .zip(&data)
            .for_each(|(to, from)| *to = *from);
        disk.call(Request::write(0, from), Spin).unwrap().result.unwrap();
        let into = disk
            .call(Request::read(0, scattered(1000, [0, 0, 24, 0])), Spin)
            .unwrap()
            .request
            .payload;
        assert!(
            [&into.first[..], into.rest[2].as_ref().unwrap()].concat() == data
                && read_image(&device) == data
        );
        device.assert_no_violations();
    }
}

#[test]
fn invalid_arguments_never_reach_the_device() {
    let machine = Machine::new();
    let device = machine.attach_mmio(StubDisk { block_size: 4096, ..StubDisk::DEFAULT });
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    let (partial, past) =
        (Error::PartialBlock { block_size: 4096 }, Error::OutOfRange { capacity: 1024 });
    for (sector, len, error) in [
        (0, 512, partial),
        (0, 4097, partial),
        (4, 4096, partial),
        (1024, 4096, past),
        (1016, 8192, past),
        (u64::MAX - 7, 4096, past),
        (1 << 55, 4096, past),
    ] {
        assert_eq!(disk.read(sector, &mut vec![0; len], Spin), Err(error));
        assert_eq!(disk.write(sector, &vec![0; len], Spin), Err(error));
        let request = Request::read(sector, Buffer::new(&machine.platform(), len).unwrap());
        let refused = disk.submit(request).unwrap_err();
        assert_eq!(refused.error, error);
        let unanswered = disk.call(refused.request, Spin).unwrap_err();
        assert_eq!((unanswered.error, unanswered.request.unwrap().payload.len()), (error, len));
    }
    assert_eq!(device.counters().requests, 0);

    // Those before an invalid one are in flight, and those after it stay.
    let mut requests = [0, 1, 8]
        .into_iter()
        .map(|sector| Request::read(sector, Buffer::new(&machine.platform(), 4096).unwrap()));
    assert_eq!(disk.submit_all(&mut requests).unwrap_err().request.sector, Sector(1));
    let mut in_flight = Vec::new();
    disk.close(|request| in_flight.push(request.sector)).unwrap();
    assert_eq!((in_flight, requests.len()), (vec![Sector(0)], 1));
}

#[test]
fn an_impossible_block_size_is_refused() {
    let machine = Machine::new();
    for block_size in [0, 256, 520, u32::MAX] {
        let device = machine.attach_mmio(StubDisk { block_size, ..StubDisk::DEFAULT });
        assert_eq!(
            Blk::new(device.transport(), machine.platform()).err(),
            Some(Error::BadConfig(20))
        );
    }
}

#[test]
fn a_failed_read_leaves_the_slice_alone_and_the_disk_working() {
    let machine = Machine::new();
    let device = machine.attach_mmio(StubDisk::DEFAULT);
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    for (status, error) in [
        (Some(1), Error::Io),
        (Some(2), Error::Unsupported),
        (Some(3), Error::BadReply),
        (None, Error::BadReply),
    ] {
        let mut sector = [9; 512];
        device.with(|disk| disk.status = status);
        assert_eq!((disk.read(0, &mut sector, Spin), sector), (Err(error), [9; 512]));
        device.with(|disk| disk.status = Some(blk::S_OK));
        assert_eq!((disk.read(0, &mut sector, Spin), sector), (Ok(()), [0; 512]));
    }
}

#[test]
fn a_read_that_fails_on_an_invalid_id_does_not_expose_the_slice() {
    let machine = Machine::new();
    for (features, options) in ring_features().zip(ring_options()) {
        let device = machine.attach_mmio(PausableDevice::paused(StubDisk::DEFAULT));
        let registers = InterceptedMmio::new(&device);
        let mut disk: Blk =
            Blk::with_options(registers.transport(), machine.platform(), options).unwrap();
        // SAFETY: the mock_device writes only to the ring.
        let mut mock_device =
            Some(MockDeviceRing::new(unsafe { machine.memory() }, registers.areas(), features));
        let corrupting_wait = Spin.until(|| {
            mock_device.take().map(|mut mock_device| mock_device.complete(999, 0, 1)).is_none()
        });
        let mut sector = [9; 512];
        assert_eq!(
            disk.read(0, &mut sector, corrupting_wait),
            Err(RingError::InvalidUsedId(999).into())
        );
        device.with(|pausable| pausable.is_running = true);
        device.step();
        assert_eq!(sector, [9; 512]);
    }
}

#[test]
fn a_legacy_device_may_report_the_whole_chains_length() {
    let machine = Machine::new();
    let device = machine.attach(StubDisk::DEFAULT, Model::new(Interface::LegacyMmio));
    let registers = InterceptedMmio::new(&device);
    let mut disk = Blk::new(registers.transport(), machine.platform()).unwrap();
    disk.submit(Request::read(0, Buffer::new(&machine.platform(), 512).unwrap())).unwrap();
    disk.kick();
    device.step();
    // SAFETY: the mock_device writes only to the ring.
    let mut mock_device =
        MockDeviceRing::new(unsafe { machine.memory() }, registers.areas(), Features::empty());
    mock_device.complete(mock_device.id_at(0), 16 + 512 + 1, 1);
    assert_eq!(disk.pop().unwrap().unwrap().result, Ok(()));
}

#[test]
fn a_read_after_one_that_timed_out_gets_its_own_data_even_with_memory_for_one_buffer() {
    let (machine, contents) = (Machine::new(), random_bytes(5, 1024));
    for options in ring_options() {
        for spare_bytes in [1000, 100_000] {
            let device = machine.attach_mmio(PausableDevice::paused(BlkDevice::in_memory(1024)));
            device.with(|pausable| pausable.inner.memory().unwrap().copy_from_slice(&contents));
            let platform = TrackingPlatform::new(&machine);
            let mut disk: Blk =
                Blk::with_options(device.transport(), platform.clone(), options).unwrap();
            platform.set_free_bytes(spare_bytes);
            let [mut first, mut second] = [[9; 512]; 2];
            assert_eq!(disk.read(0, &mut first, expire_after(4)), Err(Error::TimedOut));
            assert_eq!(disk.read(0, &mut first, expire_after(4)), Err(Error::TimedOut));
            device.with(|pausable| pausable.is_running = true);
            disk.read(1, &mut second, Spin).unwrap();
            assert!(first == [9; 512] && second == contents[512..]);
        }
    }
}

#[test]
fn an_image_with_a_partial_last_sector_reads_padded_and_takes_writes() {
    let (machine, file, contents) =
        (Machine::new(), tempfile::NamedTempFile::new().unwrap(), random_bytes(6, 1300));
    fs::write(&file, &contents).unwrap();
    let device = machine.attach_mmio(BlkDevice::open(&file, Access::ReadWrite).unwrap());
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    let mut found = [0xff; 1536];
    disk.write(0, &found[..1024], Spin).unwrap();
    disk.write(0, &contents[..1024], Spin).unwrap();
    disk.read(0, &mut found, Spin).unwrap();
    assert!(disk.capacity() == Sector(3) && found[..1300] == contents && found[1300..] == [0; 236]);

    disk.write(2, &[7; 512], Spin).unwrap();
    disk.flush(Spin).unwrap();
    disk.read(0, &mut found, Spin).unwrap();
    assert!(found[1024..] == [7; 512] && fs::read(&file).unwrap() == found);

    file.as_file().set_len(600).unwrap();
    assert_eq!(disk.read(1, &mut found[..512], Spin), Err(Error::Io));
    assert!(device.with(BlkDevice::take_host_error).unwrap().to_string().contains("shrunk"));
    device.assert_no_violations();
}

#[test]
fn a_read_only_image_stays_as_it_is_even_if_the_driver_declines_the_feature() {
    let (machine, file) = (Machine::new(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, [5; 512]).unwrap();
    let device = machine.attach_mmio(BlkDevice::open(&file, Access::ReadOnly).unwrap());
    for (masked, error) in [(Features::empty(), Error::ReadOnly), (blk::RO, Error::Io)] {
        let options = Options::new().without(masked);
        let mut disk: Blk =
            Blk::with_options(device.transport(), machine.platform(), options).unwrap();
        assert_eq!(disk.is_read_only(), masked.is_empty());
        assert_eq!((disk.write(0, &[1; 512], Spin), disk.flush(Spin)), (Err(error), Ok(())));
        assert_eq!(fs::read(&file).unwrap(), [5; 512]);
    }
}

#[test]
fn what_cannot_be_an_image_is_named() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("image");
    let open = |path| BlkDevice::open(path, Access::ReadOnly).unwrap_err();
    assert_matches!(open(directory.path()), ImageError::Directory);
    assert_matches!(open(&path), ImageError::Io(_));
    fs::write(&path, b"").unwrap();
    assert_matches!(open(&path), ImageError::Empty);
    fs::write(&path, b"QFI\xfb\0\0\0\x03").unwrap();
    assert_matches!(open(&path), ImageError::NotRaw { format: "qcow2", .. });
}
