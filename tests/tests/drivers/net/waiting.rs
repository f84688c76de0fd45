//! No wake-up is lost, in the driver or in the device; and `smoltcp` runs on top.

use std::task::{Context, Waker};

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet, SocketStorage};
use smoltcp::phy::Device as _;
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpAddress, IpCidr};
use virtq::net::{Command, NetOptions};
use virtq::wait::Source;
use virtq::{Features, Net};
use virtq_emu::{Machine, Model, NetDevice, Personality};
use virtq_tests::{TIMEOUT, block_on};

use super::fixture::*;

/// An unwatched device's thread has no idle timer, so it too sleeps for ever if it misses a wake-up.
fn interrupt_driven_models() -> [Model; 3] {
    let split = mmio().unwatched().without(Features::RING_PACKED);
    [mmio().unwatched(), split.clone().without(Features::EVENT_IDX), split]
}

/// With so few buffers, the device often has some but too few for a frame.
fn create_cabled_pair(machine: &Machine, model: &Model) -> [NetFixture; 2] {
    let options = NetOptions::new().buffers(8, 2);
    let fixtures = NetDevice::cabled()
        .map(|item| NetFixture::with_machine(machine, item.with_mtu(9000), model.clone(), options));
    fixtures.iter().for_each(connect_interrupt);
    fixtures
}

#[test]
fn both_ends_of_a_cable_sleep_on_interrupts() {
    for model in interrupt_driven_models() {
        let [mut near, mut far] = create_cabled_pair(&Machine::threaded(), &model);
        let frames = make_frames(NetDevice::BACKLOG + 200, 5000);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                frames.iter().for_each(|item| near.net.tx.send(item, halt(&near.device)).unwrap());
                near.net.tx.flush(halt(&near.device)).unwrap();
            });
            let mut buffer = [0; 9018];
            for frame in &frames {
                let len = far.net.rx.receive(&mut buffer, halt(&far.device)).unwrap();
                assert!(buffer[..len] == frame[..]);
            }
        });
    }
}

#[test]
fn both_ends_of_a_cable_run_as_tasks() {
    for model in interrupt_driven_models() {
        let [mut near, mut far] = create_cabled_pair(&Machine::threaded(), &model);
        let frames = make_frames(200, 9014);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                block_on(near.net.control.send_async(Command::Promiscuous(false))).unwrap();
                frames.iter().for_each(|frame| block_on(near.net.tx.send_async(frame)).unwrap());
                block_on(near.net.tx.flush_async()).unwrap();
            });
            let mut buffer = [0; 9018];
            for frame in &frames {
                let len = block_on(far.net.rx.receive_async(&mut buffer)).unwrap();
                assert!(buffer[..len] == frame[..]);
            }
        });
    }
}

#[test]
fn a_control_queue_beyond_the_open_pairs_wakes_its_task() {
    let late = mmio().personality(virtq_emu::faults::Quirk::Late);
    let options = NetOptions::new().pairs(2);
    let mut fixture = NetFixture::with_machine(
        &Machine::threaded(),
        NetDevice::new().with_pairs(9),
        late,
        options,
    );
    connect_interrupt(&fixture);
    assert_eq!(block_on(fixture.net.control.open_pairs_async()).unwrap().count(), 1);
}

#[test]
fn a_cancelled_receive_loses_no_frame() {
    let mut fixture = NetFixture::with_model(mmio());
    let mut buffer = [0; 60];
    let mut future = Box::pin(fixture.net.rx.receive_async(&mut buffer));
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    fixture.device.with(|host| host.inject(&make_frame(0, 60))).unwrap();
    fixture.device.step();
    drop(future);
    assert_eq!(fixture.receive(), Ok(make_frame(0, 60)));
}

#[test]
fn a_stack_with_a_frame_and_no_free_transmit_buffer_can_sleep() {
    let mut fixture = NetFixture::new(NetDevice::new(), mmio(), NetOptions::new().buffers(8, 1));
    fixture.device.with(|host| host.inject(&make_frame(0, 60))).unwrap();
    fixture.device.step();
    assert_eq!(fixture.net.tx.try_send(&make_frame(1, 60)), Ok(Some(())));
    assert!(fixture.net.receive(Instant::ZERO).is_none());
    assert!(!fixture.net.arm());

    assert!(fixture.net.receive(Instant::ZERO).is_none());
    fixture.device.step();
    assert!(fixture.net.arm());
    assert!(fixture.net.receive(Instant::ZERO).is_some());
}

struct Host<'a> {
    net: &'a mut Net,
    interface: Interface,
    sockets: SocketSet<'a>,
    socket: SocketHandle,
}

impl<'a> Host<'a> {
    fn new(net: &'a mut Net, memory: &'a mut [u8], storage: &'a mut [SocketStorage<'a>]) -> Self {
        let mac = net.control.mac().unwrap().unwrap().0;
        let config = Config::new(EthernetAddress(mac).into());
        let mut interface = Interface::new(config, net, Instant::ZERO);
        let address = IpCidr::new(IpAddress::v4(10, 0, 0, mac[5]), 24);
        interface.update_ip_addrs(|addresses| addresses.push(address).unwrap());
        let (incoming, outgoing) = memory.split_at_mut(memory.len() / 2);
        let mut sockets = SocketSet::new(storage);
        let socket =
            sockets.add(Socket::new(SocketBuffer::new(incoming), SocketBuffer::new(outgoing)));
        Self { net, interface, sockets, socket }
    }

    fn poll(&mut self, now: Instant) -> &mut Socket<'a> {
        self.interface.poll(now, self.net, &mut self.sockets);
        self.sockets.get_mut(self.socket)
    }
}

/// One host sends, and the other echoes.
fn echo_over_tcp(machine: &Machine, model: &Model, mtu: u16) {
    let options = NetOptions::new().receive_offload();
    let [mut near, mut far] = NetDevice::cabled()
        .map(|host| NetFixture::with_machine(machine, host.with_mtu(mtu), model.clone(), options));
    // The stack must get past bad frames.
    (0..40).for_each(|_| far.inject(&[0; 3]));
    let (mut memory, mut storage) =
        ([vec![0; 1 << 16], vec![0; 1 << 16]], [[SocketStorage::EMPTY], [SocketStorage::EMPTY]]);
    let ([near_memory, far_memory], [near_storage, far_storage]) = (&mut memory, &mut storage);
    let mut client = Host::new(&mut near.net, near_memory, near_storage);
    let mut server = Host::new(&mut far.net, far_memory, far_storage);
    server.poll(Instant::ZERO).listen(7).unwrap();
    let socket = client.sockets.get_mut::<Socket<'_>>(client.socket);
    socket.connect(client.interface.context(), (IpAddress::v4(10, 0, 0, 2), 7), 50000).unwrap();

    let (data, mut sent, mut back) = (make_frame(0, 100_000), 0, Vec::new());
    let (start, mut now) = (std::time::Instant::now(), Instant::ZERO);
    while back.len() < data.len() {
        assert!(start.elapsed() < TIMEOUT, "{sent} bytes went, and {} came back", back.len());
        let socket = client.poll(now);
        sent += socket.send_slice(&data[sent..]).unwrap_or(0);
        let _ = socket.recv(|bytes| (bytes.len(), back.extend_from_slice(bytes)));
        let socket = server.poll(now);
        let mut buffer = vec![0; socket.send_capacity() - socket.send_queue()];
        if let Ok(len) = socket.recv_slice(&mut buffer) {
            socket.send_slice(&buffer[..len]).unwrap();
        }
        if !machine.step() {
            std::thread::yield_now();
        }
        now += smoltcp::time::Duration::from_micros(500);
    }
    assert!(back == data);
    [near, far].iter().for_each(|fixture| fixture.device.assert_no_violations());
}

#[test]
fn smoltcp_carries_tcp_between_two_devices() {
    models().for_each(|model| echo_over_tcp(&Machine::new(), &model, 1500));
    echo_over_tcp(&Machine::new(), &mmio().personality(Personality::awkward(1)), 9000);
    echo_over_tcp(&Machine::threaded(), &mmio(), 9000);
}
