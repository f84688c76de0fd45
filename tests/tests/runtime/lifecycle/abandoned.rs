//! Requests that the device still holds after a timeout, a cancellation or a drop.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::task::{Context, Waker};

use virtq::blk::Request;
use virtq::dma::Usage;
use virtq::wire::{QueueIndex, blk};
use virtq::{Blk, Buffer, Error, Features, Halt, Options, Queue, Spin, wait};
use virtq_emu::faults::Fault;
use virtq_emu::{Attached, BlkDevice, Interface, Machine, Model};
use virtq_tests::{
    EchoDevice, EchoRequest, InterceptedMmio, PausableDevice, StubDisk, TrackingPlatform,
    create_echo_request, expire_after, poll_and_cancel, ring_options, start_setup,
};

fn new_buffer(disk: &Blk, byte: u8) -> Buffer {
    let mut buffer = Buffer::new(disk.device().platform(), 512).unwrap();
    buffer.fill(byte);
    buffer
}

fn first_byte(device: &Attached<BlkDevice>) -> u8 {
    device.with(|disk| disk.memory().unwrap()[0])
}

/// Runs `call` with a wait that unwinds at its first sleep.
fn expect_panic<T>(call: impl FnOnce(Halt<fn()>) -> T) {
    let wait = Halt((|| resume_unwind(Box::new(()))) as fn());
    assert!(catch_unwind(AssertUnwindSafe(|| call(wait))).is_err());
}

/// Each way to leave a change to sector 0 with the device.
const ABANDON_WRITE: [fn(&mut Blk); 8] = [
    |disk| expect_panic(|wait| disk.write(0, &[1; 512], wait)),
    |disk| expect_panic(|wait| disk.call(Request::write(0, new_buffer(disk, 1)), wait)),
    |disk| assert_eq!(disk.write(0, &[1; 512], expire_after(3)), Err(Error::TimedOut)),
    |disk| assert_eq!(disk.write_zeroes(0..1, expire_after(3)), Err(Error::TimedOut)),
    |disk| assert_eq!(disk.discard(0..1, expire_after(3)), Err(Error::TimedOut)),
    |disk| assert!(disk.call(Request::write(0, new_buffer(disk, 1)), expire_after(3)).is_err()),
    |disk| poll_and_cancel(disk.write_async(0, &[1; 512])),
    |disk| poll_and_cancel(disk.call_async(Request::write(0, new_buffer(disk, 1)))),
];

#[test]
fn an_abandoned_write_never_overtakes_one_on_another_queue() {
    for abandon in ABANDON_WRITE {
        let machine = Machine::new();
        let device = machine.attach_mmio(BlkDevice::in_memory(1 << 16).with_queues(2));
        let registers = InterceptedMmio::new(&device);
        let mut queues =
            Blk::with_queues(registers.transport(), machine.platform(), Options::new(), 2).unwrap();
        let (mut first, mut second): (Blk, Blk) = (queues.next().unwrap(), queues.next().unwrap());
        registers.drop_kicks(true);
        abandon(&mut first);
        registers.drop_kicks(false);

        assert_eq!(second.write(0, &[2; 512], Spin), Err(Error::WritePending));
        assert_eq!(second.read(0, &mut [0; 512], Spin), Err(Error::WritePending));
        assert_eq!(second.flush(Spin), Err(Error::WritePending));
        assert_eq!(second.write(1, &[3; 512], Spin), Ok(()), "another sector is independent");

        registers.kick(0);
        first.flush(Spin).unwrap();
        second.write(0, &[2; 512], Spin).unwrap();
        assert_eq!(first_byte(&device), 2);
    }
}

#[test]
fn requests_that_overlap_an_abandoned_write_wait_for_it() {
    let maskings = [Features::empty(), blk::FLUSH];
    for (abandon, masked) in
        ABANDON_WRITE.into_iter().flat_map(|abandon| maskings.map(|masked| (abandon, masked)))
    {
        let machine = Machine::new();
        let device = machine.attach_mmio(PausableDevice::paused(BlkDevice::in_memory(1 << 16)));
        let options = Options::new().without(masked);
        let mut disk: Blk =
            Blk::with_options(device.transport(), machine.platform(), options).unwrap();
        abandon(&mut disk);

        assert_eq!(disk.write(0, &[2; 512], expire_after(3)), Err(Error::TimedOut));
        assert_eq!(disk.flush(expire_after(3)), Err(Error::TimedOut));
        poll_and_cancel(disk.write_async(0, &[2; 512]));
        poll_and_cancel(disk.flush_async());
        for request in
            [Request::write(0, new_buffer(&disk, 2)), Request::flush(new_buffer(&disk, 0))]
        {
            assert_eq!(disk.submit(request).unwrap_err().error, Error::WritePending);
        }
        device.with(|pausable| pausable.is_running = true);
        disk.write(0, &[4; 512], Spin).unwrap();
        assert_eq!(device.counters().requests, 2, "none of the others reached the device");
        assert_eq!(device.with(|pausable| pausable.inner.memory().unwrap()[0]), 4);
    }
}

#[test]
fn an_abandoned_read_delays_no_write() {
    let machine = Machine::new();
    let device = machine.attach_mmio(PausableDevice::paused(BlkDevice::in_memory(1 << 16)));
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    assert_eq!(disk.read(0, &mut [0; 512], expire_after(3)), Err(Error::TimedOut));
    disk.submit(Request::write(0, new_buffer(&disk, 2))).unwrap();
}

#[test]
fn dropping_a_queue_completes_its_writes_and_unblocks_the_others() {
    let machine = Machine::new();
    let device =
        machine.attach_mmio(PausableDevice::paused(BlkDevice::in_memory(1 << 16).with_queues(2)));
    let mut queues =
        Blk::with_queues(device.transport(), machine.platform(), Options::new(), 2).unwrap();
    let (mut first, mut second): (Blk, Blk) = (queues.next().unwrap(), queues.next().unwrap());
    ABANDON_WRITE[0](&mut first);
    // This one is not even kicked.
    first.submit(Request::write(1, new_buffer(&first, 5))).unwrap();
    device.with(|pausable| pausable.is_running = true);
    drop(first);
    let mut sectors = [0; 1024];
    second.read(0, &mut sectors, Spin).unwrap();
    assert_eq!((sectors[0], sectors[512]), (1, 5));
}

#[test]
fn a_queue_reset_frees_nothing_that_a_device_other_than_a_network_one_holds() {
    let machine = Machine::new();
    for options in ring_options() {
        let (device, platform) = (
            machine.attach_mmio(PausableDevice::paused(EchoDevice)),
            TrackingPlatform::new(&machine),
        );
        let mut setup = start_setup(device.transport(), platform.clone(), options);
        let mut queue = Queue::<EchoRequest>::new(&mut setup, QueueIndex(0)).unwrap();
        setup.finish().unwrap();
        queue.submit(create_echo_request(&platform, 7)).unwrap();
        assert_eq!(queue.reset(|_| panic!("the device holds it")), Err(Error::TimedOut));
        assert_eq!((queue.in_flight(), platform.live_count_for(Usage::Buffer)), (1, 2));

        device.with(|pausable| pausable.is_running = true);
        let mut responses = Vec::new();
        queue.reset(|(_, response)| responses.push(response.0[0])).unwrap();
        assert_eq!(responses, [7]);
        device.assert_no_violations();
    }
}

#[test]
fn cancelling_calls_behind_a_waiting_one_takes_no_memory() {
    let machine = Machine::new();
    let (device, platform) = (
        machine.attach_mmio(PausableDevice::paused(StubDisk::DEFAULT)),
        TrackingPlatform::new(&machine),
    );
    let disk: Blk =
        Blk::with_options(device.transport(), platform.clone(), Options::new().queue_size(4))
            .unwrap();
    let (mut context, mut sector) = (Context::from_waker(Waker::noop()), [0; 512]);
    (0..4).for_each(|_| poll_and_cancel(disk.read_async(0, &mut [0; 512])));
    let mut waiting = pin!(disk.read_async(0, &mut sector));
    assert!(waiting.as_mut().poll(&mut context).is_pending());

    platform.set_free_bytes(16 * 1024);
    for _ in 0..5000 {
        poll_and_cancel(disk.read_async(0, &mut [0; 512]));
        poll_and_cancel(disk.call_async(Request::read(0, new_buffer(&disk, 0))));
    }
    device.with(|pausable| pausable.is_running = true);
    assert_eq!(
        (0..10).find_map(|_| match waiting.as_mut().poll(&mut context) {
            std::task::Poll::Ready(result) => Some(result),
            std::task::Poll::Pending => None,
        }),
        Some(Ok(()))
    );
}

/// Attaches a disk that completes requests within the kick, and takes one sector in each request.
fn attach_synchronous_disk(machine: &Machine) -> (Attached<BlkDevice>, Blk) {
    let device = machine
        .attach_mmio(BlkDevice::in_memory(1 << 20).with_range_limit(1).with_segment_limits(1, 512));
    let registers = InterceptedMmio::new(&device).into_synchronous();
    let disk = Blk::new(registers.transport(), machine.platform()).unwrap();
    (device, disk)
}

#[test]
fn a_call_of_many_requests_honours_its_deadline_on_a_synchronous_device() {
    type DiskCall = fn(&mut Blk) -> Result<(), Error>;
    let calls: [DiskCall; 5] = [
        |disk| disk.discard(0..2048, expire_after(5)),
        |disk| disk.write_zeroes(0..2048, expire_after(5)),
        |disk| disk.read(0, &mut vec![0; 1 << 20], expire_after(5)),
        |disk| disk.write(0, &vec![0; 1 << 20], expire_after(5)),
        |disk| {
            Ok(disk
                .call(Request::discard(0, 2048, new_buffer(disk, 0)), expire_after(5))
                .map(drop)?)
        },
    ];
    for call in calls {
        let (device, mut disk) = attach_synchronous_disk(&Machine::new());
        assert_eq!(call(&mut disk), Err(Error::TimedOut));
        assert!(device.counters().requests < 32);
    }
}

#[test]
fn a_call_of_many_requests_yields_on_a_synchronous_device() {
    let (device, mut disk) = attach_synchronous_disk(&Machine::new());
    poll_and_cancel(disk.discard_async(0..2048));
    poll_and_cancel(disk.read_async(0, &mut vec![0; 1 << 20]));
    poll_and_cancel(disk.call_async(Request::discard(0, 2048, new_buffer(&disk, 0))));
    assert!(device.counters().requests < 32);

    disk.submit(Request::discard(0, 2048, new_buffer(&disk, 0))).unwrap();
    disk.kick();
    assert_eq!(wait::block_on(&mut disk, expire_after(2), Blk::pop).err(), Some(Error::TimedOut));
}

#[test]
fn a_flush_succeeds_in_every_style_on_a_disk_that_takes_none() {
    let machine = Machine::new();
    let device = machine.attach_mmio(StubDisk::DEFAULT);
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    assert!(!disk.supports_flush());
    let flush = |disk: &Blk| Request::flush(new_buffer(disk, 0));
    assert_eq!(disk.flush(Spin), Ok(()));
    assert_eq!(pollster::block_on(disk.flush_async()), Ok(()));
    assert_eq!(disk.call(flush(&disk), Spin).unwrap().result, Ok(()));
    assert_eq!(pollster::block_on(disk.call_async(flush(&disk))).unwrap().result, Ok(()));
    disk.submit(flush(&disk)).unwrap();
    assert_eq!(disk.submit_all(&mut [flush(&disk), flush(&disk)].into_iter()).unwrap(), 2);
    assert!(disk.arm());
    assert_eq!(disk.reap(8, |done| done.result.unwrap()), Ok(3));
    assert_eq!(device.counters().requests, 0);
}

#[test]
fn a_write_that_a_failed_device_holds_is_reported_as_that_failure() {
    let machine = Machine::new();
    let model = Model::new(Interface::Mmio).personality(Fault::GiveUp);
    let device = machine.attach(BlkDevice::in_memory(1 << 20), model);
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    assert_eq!(disk.write(0, &[1; 512], Spin), Err(Error::NeedsReset));
    let submitted = disk.submit(Request::read(0, new_buffer(&disk, 0)));
    assert_eq!(submitted.map_err(Error::from), Err(Error::NeedsReset));
}
