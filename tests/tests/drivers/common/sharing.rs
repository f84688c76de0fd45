//! What sockets and consoles guarantee to callers that share a device or a CPU.

use std::io::Write as _;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use virtq::console::{PortId, Ports};
use virtq::vsock::{Address, Port, Stream, VsockOptions};
use virtq::wire::{ByteOrder, QueueIndex};
use virtq::{Blocking, Console, DeviceType, Error, Features, Halt, Spin, Vsock, Wait};
use virtq_emu::devices::Queues;
use virtq_emu::devices::vsock::HostStream;
use virtq_emu::{ConsoleDevice, Device, Machine, Violation, VsockDevice};
use virtq_tests::{Fixture, Task, default_timeout, for_each_model};

use crate::console::multiport::two_ports;
use crate::console::single_port::with_host_port;
use crate::stepping_transport::SteppingTransport;

const PORT: Port = Port(1);
const AGENT: PortId = PortId(2);
/// Reached only by a test that fails.
const TIMEOUT: Duration = Duration::from_secs(20);

fn create_host() -> VsockDevice {
    let host = VsockDevice::new().with_buf_alloc(1 << 20);
    host.listen(PORT);
    host
}

fn connect_stream(vsock: &Vsock, host: &VsockDevice) -> (Stream, HostStream) {
    (vsock.connect(Address::host(PORT), Spin).unwrap(), host.accept(PORT).unwrap())
}

type Hook = Arc<Mutex<Option<Box<dyn FnMut() -> bool + Send>>>>;

/// Runs a hook after the device publishes completions and before it decides whether to interrupt,
/// as another core can. The hook returns whether it is finished.
struct HookedDevice<D>(D, Hook);

impl<D: Device> Device for HookedDevice<D> {
    fn device_type(&self) -> DeviceType {
        self.0.device_type()
    }

    fn features(&self) -> Features {
        self.0.features()
    }

    fn queue_count(&self) -> u16 {
        self.0.queue_count()
    }

    fn is_stream(&self, queue: QueueIndex) -> bool {
        self.0.is_stream(queue)
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        self.0.config(order)
    }

    fn attach(&mut self, waker: Waker) {
        self.0.attach(waker);
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        self.0.serve(queues)?;
        self.1.lock().unwrap().take_if(|hook| hook());
        Ok(())
    }
}

#[test]
fn a_halted_reader_is_interrupted_when_another_core_reaps_its_packet() {
    let (machine, host, hook) = (Machine::threaded(), create_host(), Hook::default());
    let device = machine.attach_mmio(HookedDevice(host.clone(), hook.clone()));
    let vsock = Vsock::new(device.transport(), machine.platform()).unwrap();
    let [(mut halted, mut peer), (mut other, _peer)] =
        [(); 2].map(|()| connect_stream(&vsock, &host));
    *hook.lock().unwrap() = Some(Box::new(move || {
        _ = Task::default().poll(pin!(other.input.read_async(&mut [0])));
        false
    }));
    let mut message = &b"x"[..];
    let wait = Halt(|| {
        peer.write_all(std::mem::take(&mut message)).unwrap();
        assert!(device.wait_for_interrupt(TIMEOUT), "the interrupt was lost");
    });
    assert_eq!(halted.input.read(&mut [0], wait), Ok(1));
    let hook = hook.lock().unwrap().take();
    drop(hook);
}

#[test]
fn a_halted_reader_is_interrupted_when_another_core_handles_its_ports_removal() {
    for_each_model(two_ports, |fixture| {
        let mut ports = Ports::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
        fixture.route_interrupts(ports.device());
        let mut agent = ports.open(AGENT, default_timeout()).unwrap();
        let wait = Halt(|| {
            fixture.device.with(|host| host.unplug(AGENT));
            fixture.settle();
            while ports.try_next_change().unwrap().is_some() {}
            fixture.halt().pause();
        });
        assert_eq!(agent.input.read(&mut [0], wait), Err(Error::PortRemoved(AGENT)));
    });
}

#[test]
fn a_reader_sees_its_ports_removal_with_no_call_on_ports() {
    for_each_model(two_ports, |fixture| {
        for is_async in [false, true] {
            let mut ports =
                Ports::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
            fixture.route_interrupts(ports.device());
            let mut input = ports.open(AGENT, default_timeout()).unwrap().input;
            let port = fixture.device.with(|host| host.unplug(AGENT)).unwrap();
            let result = match is_async {
                true => fixture.block_on(input.read_async(&mut [0])),
                false => input.read(&mut [0], fixture.halt()),
            };
            assert_eq!(result, Err(Error::PortRemoved(AGENT)));
            fixture.device.with(|host| host.plug(AGENT, port));
        }
    });
}

/// A waker that calls the driver, as an executor that polls inline does.
struct InlineWaker<F>(F, AtomicBool);

impl<F: Fn()> Wake for InlineWaker<F> {
    fn wake(self: Arc<Self>) {
        (self.0)();
        self.1.store(true, SeqCst);
    }
}

/// Runs `test` on a thread, so that a deadlock fails the test.
fn assert_finishes(test: impl FnOnce() + Send + 'static) {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        test();
        sender.send(())
    });
    receiver.recv_timeout(TIMEOUT).expect("the test deadlocked or panicked");
}

#[test]
fn a_waker_may_call_the_socket_driver() {
    assert_finishes(|| {
        let (host, mut byte) = (create_host(), [0]);
        let fixture = Fixture::mmio(host.clone());
        let vsock = Vsock::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
        let ((mut stream, mut peer), handle) = (connect_stream(&vsock, &host), vsock.clone());
        let inline = Arc::new(InlineWaker(move || _ = handle.cid(), AtomicBool::new(false)));
        let (waker, mut read) = (inline.clone().into(), pin!(stream.input.read_async(&mut byte)));
        assert!(read.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        inline.1.store(false, SeqCst);
        peer.write_all(b"x").unwrap();
        fixture.settle();
        vsock.poll().unwrap();
        assert!(inline.1.load(SeqCst));
        // The device holds the waker, which holds the driver. Waking it breaks the cycle.
        vsock.device().interrupts().handle_config();
    });
}

#[test]
fn a_waker_may_call_the_console_driver() {
    assert_finishes(|| {
        let (fixture, mut byte) = (Fixture::mmio(two_ports()), [0]);
        let mut ports = Ports::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
        let output = ports.open(PortId(0), default_timeout()).unwrap().output;
        let mut input = ports.open(AGENT, default_timeout()).unwrap().input;
        let inline = Arc::new(InlineWaker(move || _ = output.size(), AtomicBool::new(false)));
        let (waker, mut read) = (inline.clone().into(), pin!(input.read_async(&mut byte)));
        assert!(read.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        inline.1.store(false, SeqCst);
        fixture.device.with(|host| host.unplug(AGENT));
        fixture.settle();
        ports.try_next_change().unwrap();
        assert!(inline.1.load(SeqCst));
        ports.device().interrupts().handle_config();
    });
}

#[test]
fn a_write_after_write_ready_does_not_wait_for_buffers_that_another_stream_took() {
    use embedded_io::{Write, WriteReady};

    for_each_model(create_host, |fixture| {
        let (host, options) = (fixture.device.with(|host| host.clone()), VsockOptions::new());
        let vsock =
            Vsock::with_options(fixture.device.transport(), fixture.machine.platform(), options);
        let vsock = vsock.unwrap();
        let [(ready, mut peer), (mut other, _peer)] =
            [(); 2].map(|()| connect_stream(&vsock, &host));
        let mut ready = Blocking(ready, Spin.until(|| true));
        fixture.settle();
        assert_eq!(ready.write_ready(), Ok(true));
        host.pause_transmit(true);
        while other.output.try_write(b"x").unwrap().is_some() {}
        assert_eq!(ready.write(b"promised"), Ok(8));
        assert_eq!((ready.write_ready(), ready.0.output.is_flushed()), (Ok(false), Ok(false)));

        host.pause_transmit(false);
        ready.0.output.write_all(b" and more", default_timeout()).unwrap();
        drop(ready);
        fixture.settle();
        assert_eq!(std::io::read_to_string(&mut peer).unwrap(), "promised and more");
    });
}

/// Checks the calls of several writes on an output whose device serves each request at its kick.
macro_rules! assert_long_writes_are_interruptible {
    ($output:expr) => {{
        let (output, data) = (&mut $output, vec![0; 200_000]);
        let expired = || Spin.until(|| true);
        assert_eq!(output.write_all(&data, expired()), Err(Error::TimedOut));
        let result = embedded_io::Write::write_all(&mut Blocking(&mut *output, expired()), &data);
        assert_eq!(result, Err(Error::TimedOut));
        assert!(Task::default().poll(pin!(output.write_all_async(&data))).is_pending());
        let write = embedded_io_async::Write::write_all(output, &data);
        assert!(Task::default().poll(pin!(write)).is_pending());
    }};
}

/// As `assert_long_writes_are_interruptible`, for an input with two or more reads' worth of data.
macro_rules! assert_long_reads_are_interruptible {
    ($input:expr, $len:expr) => {{
        let (input, mut data) = (&mut $input, vec![0; $len]);
        let mut reader = Blocking(&mut *input, Spin.until(|| true));
        let result = embedded_io::Read::read_exact(&mut reader, &mut data);
        assert_eq!(result, Err(embedded_io::ReadExactError::Other(Error::TimedOut)));
        let read = embedded_io_async::Read::read_exact(input, &mut data);
        assert!(Task::default().poll(pin!(read)).is_pending());
    }};
}

#[test]
fn long_socket_transfers_honour_their_deadline_and_yield() {
    let (machine, host) = (Machine::new(), create_host());
    let device = machine.attach_mmio(host.clone());
    let vsock =
        Vsock::new(SteppingTransport::synchronous(device.transport()), machine.platform()).unwrap();
    let (mut stream, mut peer) = connect_stream(&vsock, &host);
    assert_long_writes_are_interruptible!(stream.output);
    peer.write_all(&[0; 60_000]).unwrap();
    device.step();
    assert_long_reads_are_interruptible!(stream.input, 25_000);
}

#[test]
fn long_console_transfers_honour_their_deadline_and_yield() {
    use std::fmt::Write;

    let machine = Machine::new();
    let device = machine.attach_mmio(ConsoleDevice::new());
    let mut console =
        Console::new(SteppingTransport::synchronous(device.transport()), machine.platform())
            .unwrap();
    assert_long_writes_are_interruptible!(console.output);
    let (mut text, width) = (Blocking(&mut console, Spin.until(|| true)), 1000);
    assert!(write!(text, "{:width$}", "").is_err());
    device.with(|host| host.port(PortId(0)).send(&[0; 60_000]));
    device.step();
    assert_long_reads_are_interruptible!(console.input, 25_000);
}

#[test]
fn dropping_a_console_delivers_accepted_data() {
    for_each_model(ConsoleDevice::new, |fixture| {
        let mut console =
            Console::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
        assert_eq!(console.output.write(b"last", default_timeout()), Ok(4));
        drop(console);
        assert_eq!(with_host_port(fixture, 0, |host| host.receive()), b"last");
    });
}

#[test]
fn dropping_a_port_delivers_accepted_data_and_then_closes_it() {
    for_each_model(two_ports, |fixture| {
        let mut ports = Ports::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
        // Enough closes to fill the control queue, on a device that runs only while the driver waits.
        for _ in 0..9 {
            drop(ports.open(AGENT, default_timeout()).unwrap());
        }
        let mut agent = ports.open(AGENT, default_timeout()).unwrap();
        assert_eq!(agent.output.write(b"last", default_timeout()), Ok(4));
        drop(agent);
        assert_eq!(with_host_port(fixture, 2, |host| host.receive()), b"last");
        fixture.settle();
        assert!(!with_host_port(fixture, 2, |host| host.is_guest_open()));
    });
}
