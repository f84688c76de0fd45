//! Kernels that take completions in their interrupt handlers.

use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use virtq::blk::Request;
use virtq::console::{PortId, Ports};
use virtq::device::{Device, Setup};
use virtq::input::Key;
use virtq::queue::{BufferPoolConfig, Receiver, Transmitter};
use virtq::vsock::{Address, Port};
use virtq::wire::QueueIndex;
use virtq::{Blk, Buffer, Console, Error, Features, Gpu, Halt, Input, Net, NineP};
use virtq::{Options, Rng, Spin, Vsock, Wait, gpu};
use virtq_emu::devices::{console::HostPort, ninep};
use virtq_emu::{Attached, BlkDevice, ConsoleDevice, GpuDevice, InputDevice, Machine};
use virtq_emu::{NetDevice, NinePDevice, RngDevice, VsockDevice};
use virtq_tests::{
    FakeTransport, MockDeviceRing, PausableDevice, TIMEOUT, TrackingPlatform, ring_options,
};

/// Asserts that each of several calls to `operation` raises an interrupt. `take` runs as the handler.
#[track_caller]
fn assert_each_interrupts<D: virtq_emu::Device, T>(
    emulated: &Attached<D>,
    (device, mut driver): (Device, T),
    mut operation: impl FnMut(&mut T),
    mut take: impl FnMut(&mut T),
) {
    let interrupts = device.interrupts();
    for round in 0..4 {
        while emulated.wait_for_interrupt(Duration::ZERO) {
            interrupts.handle();
        }
        operation(&mut driver);
        assert!(emulated.wait_for_interrupt(Duration::ZERO), "no interrupt in round {round}");
        assert!(!interrupts.handle().is_empty());
        take(&mut driver);
    }
    emulated.assert_no_violations();
}

fn create_buffer(disk: &Blk, len: usize) -> Buffer {
    Buffer::new(disk.device().platform(), len).unwrap()
}

#[test]
fn interrupts_stay_enabled_for_every_driver() {
    for options in ring_options().map(Options::keep_interrupts_enabled) {
        let machine = Machine::new();
        macro_rules! create_driver {
            ($driver:ty, $emulated:expr $(, $port_count:expr)?) => {{
                let driver =
                    <$driver>::with_options($emulated.transport(), machine.platform(), options $(, $port_count)?);
                let driver = driver.unwrap();
                (driver.device().clone(), driver)
            }};
        }

        let host = machine.attach_mmio(BlkDevice::in_memory(4096));
        let submit = |disk: &mut Blk| {
            disk.submit(Request::read(0, create_buffer(disk, 512))).unwrap();
            disk.kick();
        };
        let take = |disk: &mut Blk| disk.pop().unwrap().unwrap().result.unwrap();
        assert_each_interrupts(&host, create_driver!(Blk, host), submit, take);

        let host = machine.attach_mmio(NetDevice::new());
        let inject = |_: &mut Net| host.with(|host| host.inject(&[7; 60])).unwrap();
        let take = |net: &mut Net| assert_eq!(net.rx.try_receive(&mut [0; 60]), Ok(Some(60)));
        assert_each_interrupts(&host, create_driver!(Net, host), inject, take);

        // A handler that leaves events in the ring gets the next interrupt too.
        let host = machine.attach_mmio(InputDevice::keyboard());
        let registers = |_: &mut Input| host.with(|host| host.tap(Key::KEY_A));
        assert_each_interrupts(&host, create_driver!(Input, host), registers, |_| {});

        let host = machine.attach_mmio(ConsoleDevice::new());
        let send = |_: &mut Console| _ = host.with(|host| host.port(PortId(0)).send(b"x"));
        assert_each_interrupts(&host, create_driver!(Console, host), send, |_| {});

        let host = machine.attach_mmio(RngDevice::seeded(1));
        let read = |rng: &mut Rng| rng.fill(&mut [0; 16], Spin).unwrap();
        assert_each_interrupts(&host, create_driver!(Rng, host), read, |_| {});

        let host =
            machine.attach_mmio(NinePDevice::new("share", |_| Some(ninep::message(101, 1, &[]))));
        let request = |share: &mut NineP| {
            share.request(&ninep::message(100, 1, &[]), &mut [0; 64], Spin).unwrap();
        };
        assert_each_interrupts(&host, create_driver!(NineP, host), request, |_| {});

        let host = machine.attach_mmio(GpuDevice::new(16, 16));
        let draw = |gpu: &mut Gpu| {
            let area = gpu::Rect::new(0, 0, 1, 1);
            gpu.fit(gpu::Scanout(0), Spin).unwrap().fill(area, gpu::Pixel::rgb(1, 2, 3));
            gpu.flush(Spin).unwrap();
        };
        assert_each_interrupts(&host, create_driver!(Gpu, host), draw, |_| {});

        // These two drivers otherwise disarm their queues when the last sleeping call returns.
        let host = machine.attach_mmio(ConsoleDevice::multiport(4));
        let plug = |_: &mut Ports| {
            host.with(|host| host.unplug(PortId(1)));
            host.with(|host| host.plug(PortId(1), HostPort::named("agent")));
        };
        let sleep = |ports: &mut Ports| {
            while ports.next_change(expire_after_sleeping()).is_ok() {}
        };
        let mut ports = create_driver!(Ports, host, 4);
        sleep(&mut ports.1);
        assert_each_interrupts(&host, ports, plug, sleep);

        let peer = VsockDevice::new();
        let host = machine.attach_mmio(peer.clone());
        let connect = |_: &mut Vsock| drop(peer.connect(Port(1)));
        let sleep = |vsock: &mut Vsock| {
            assert!(vsock.connect(Address::host(Port(2)), Halt(|| ())).is_err());
        };
        assert_each_interrupts(&host, create_driver!(Vsock, host), connect, sleep);
    }
}

fn expire_after_sleeping() -> impl Wait {
    let mut checks = 0..8;
    Halt(|| ()).until(move || checks.next().is_none())
}

#[test]
fn interrupts_stay_enabled_until_disarm_and_after_recovery() {
    let machine = Machine::new();
    let host = machine.attach_mmio(BlkDevice::in_memory(4096));
    let options = Options::new().without(Features::RING_PACKED).keep_interrupts_enabled();
    let mut disk = Blk::with_options(host.transport(), machine.platform(), options).unwrap();
    let (device, interrupts) = (disk.device().clone(), disk.device().interrupts());
    let count_interrupts = |disk: &mut Blk, request_count| {
        let mut is_interrupted = |_: &usize| {
            disk.read(0, &mut [0; 512], Spin).unwrap();
            !interrupts.handle().is_empty()
        };
        (0..request_count).filter(&mut is_interrupted).count()
    };

    // A split ring refreshes its suppression every 0x2000 requests.
    assert_eq!(count_interrupts(&mut disk, 0x2100), 0x2100);
    disk.disarm();
    assert_eq!(count_interrupts(&mut disk, 3), 0);
    assert!(!disk.arm());
    assert_eq!(count_interrupts(&mut disk, 3), 3);
    drop(disk);
    assert_eq!(count_interrupts(&mut device.recover(Blk::new).unwrap(), 3), 3);
}

/// Runs `handler` as if it had interrupted the holder of the device's lock, and asserts that it neither allocates
/// nor frees.
#[track_caller]
fn run_as_handler<T: Send>(
    device: &Device,
    platform: &TrackingPlatform,
    handler: impl FnOnce() -> T + Send,
) -> T {
    let (live_count, (sender, receiver)) = (platform.live_count(), mpsc::channel());
    let (mut handler, mut output) = (Some(move || sender.send(handler())), None);
    platform.fail_after(0);
    thread::scope(|threads| {
        let locked = device.with_config(|_| {
            if handler.take().map(|handler| threads.spawn(handler)).is_some() {
                output = receiver.recv_timeout(TIMEOUT).ok();
            }
            Ok(())
        });
        locked.unwrap();
    });
    platform.fail_after(usize::MAX);
    assert_eq!(platform.live_count(), live_count, "the handler freed memory");
    output.expect("the handler waited for the device's lock")
}

/// Leaves a write of `sector` with the device.
fn abandon_write(disk: &Blk, sector: u64) {
    let call = pin!(disk.call_async(Request::write(sector, create_buffer(disk, 512))));
    assert!(call.poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

#[test]
fn pop_does_not_free_an_abandoned_request_and_the_next_call_does() {
    let next_calls: [fn(&mut Blk); 3] = [
        |disk| disk.flush(Spin).unwrap(),
        |disk| virtq::wait::Parker::block_on(&Spin, disk.flush_async()).unwrap(),
        |disk| {
            disk.submit(Request::flush(create_buffer(disk, 0))).unwrap();
            disk.kick();
            virtq::wait::block_on(disk, Spin, Blk::pop).unwrap().result.unwrap();
        },
    ];
    for (options, next_call) in ring_options().zip(next_calls.into_iter().cycle()) {
        let machine = Machine::new();
        let host = machine.attach_mmio(PausableDevice::paused(BlkDevice::in_memory(4096)));
        let platform = TrackingPlatform::new(&machine);
        let mut disk: Blk = Blk::with_options(host.transport(), platform.clone(), options).unwrap();
        let (device, idle_count) = (disk.device().clone(), platform.live_count());
        abandon_write(&disk, 0);
        disk.submit(Request::read(1, create_buffer(&disk, 512))).unwrap();
        disk.kick();
        host.with(|pausable| pausable.is_running = true);
        while host.step() {}

        let done = run_as_handler(&device, &platform, || [disk.pop(), disk.pop()]);
        assert!(matches!(done, [Ok(Some(_)), Ok(None)]));
        drop(done);
        assert!(platform.live_count() > idle_count);
        next_call(&mut disk);
        assert_eq!(platform.live_count(), idle_count);
    }
}

#[test]
fn pop_continues_a_divided_request_beside_abandoned_writes() {
    let machine = Machine::new();
    let model = BlkDevice::in_memory(1 << 16).with_queues(2).with_segment_limits(1, 4096);
    let (host, platform) =
        (machine.attach_mmio(PausableDevice::paused(model)), TrackingPlatform::new(&machine));
    let queues = Blk::with_queues(host.transport(), platform.clone(), Options::new(), 2);
    let [mut disk, other]: [Blk; 2] = Vec::from_iter(queues.unwrap()).try_into().unwrap();
    disk.submit(Request::read(0, create_buffer(&disk, 4 * 4096))).unwrap();
    // One completes between the parts. The other is never reaped, so it stays in the device's record.
    abandon_write(&disk, 100);
    abandon_write(&other, 101);
    host.with(|pausable| pausable.is_running = true);

    let results = run_as_handler(other.device(), &platform, || {
        [(); 4].map(|()| {
            while host.step() {}
            disk.pop().unwrap()
        })
    });
    assert_eq!(results.map(|done| done.map(|done| done.result)), [None, None, None, Some(Ok(()))]);
}

/// Makes a queue whose device completes the first buffer and then an id that does not exist.
fn create_faulty_queue<Q>(
    machine: &Machine,
    platform: &TrackingPlatform,
    create: impl FnOnce(&mut Setup, QueueIndex, BufferPoolConfig) -> Result<Q, Error>,
) -> Q {
    let (features, config) = (Features::VERSION_1, BufferPoolConfig::new(8, 16));
    let create = |setup: &mut Setup, index| create(setup, index, config);
    // SAFETY: only this function writes to the ring.
    let ((queue, areas), memory) = unsafe {
        let queue = FakeTransport::create_with_doorbell(
            platform.clone(),
            features,
            Options::new(),
            || (),
            create,
        );
        (queue.unwrap(), machine.memory())
    };
    let mut device = MockDeviceRing::new(memory, areas, features);
    device.complete(0, 16, 1);
    device.complete(999, 16, 1);
    queue
}

#[test]
fn a_broken_queue_frees_no_buffer() {
    let machine = Machine::new();
    let platform = TrackingPlatform::new(&machine);

    let mut receiver = create_faulty_queue(&machine, &platform, Receiver::new);
    run_as_handler(&receiver.device().clone(), &platform, || {
        assert_eq!(receiver.fill_buf().map(<[u8]>::len), Ok(16));
        receiver.release();
        assert!(matches!(receiver.peek(), Err(Error::Broken(_))));
    });

    let mut transmitter = create_faulty_queue(&machine, &platform, Transmitter::new);
    run_as_handler(&transmitter.device().clone(), &platform, || {
        assert_eq!(transmitter.try_send(|_| Ok(())), Ok(Some(())));
        assert!(matches!(transmitter.reclaim(), Err(Error::Broken(_))));
        for _ in 0..8 {
            assert!(matches!(transmitter.try_send(|_| Ok(())), Err(Error::Broken(_))));
        }
    });
}
