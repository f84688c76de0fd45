//! A console with several ports.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use virtq::console::{PortId, PortInfo, PortName, Ports, Size};
use virtq::wire::console::{Control, MULTIPORT};
use virtq::{DeviceType, Error, Halt, Options, Wait};
use virtq_emu::ConsoleDevice;
use virtq_emu::devices::console::HostPort;
use virtq_tests::{Fixture, Task, default_timeout, expire_after, for_each_model, missing_features};
use zerocopy::IntoBytes;

use super::single_port::{assert_echoes, with_host_port};
use crate::stepping_transport::SteppingTransport;

const AGENT: PortId = PortId(2);

pub fn two_ports() -> ConsoleDevice {
    ConsoleDevice::multiport(8)
        .with_port(PortId(0), HostPort::console())
        .with_port(AGENT, HostPort::named("agent"))
}

fn open_ports(fixture: &Fixture<ConsoleDevice>) -> Ports {
    let ports = Ports::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
    fixture.route_interrupts(ports.device());
    ports
}

/// Exchanges the initial messages, and then leaves the device to run only when the test steps it.
fn open_paused_ports(fixture: &Fixture<ConsoleDevice>) -> Ports {
    let is_paused = Arc::<AtomicBool>::default();
    let transport = SteppingTransport::pausable(fixture.device.transport(), &is_paused);
    let mut ports = Ports::new(transport, fixture.machine.platform()).unwrap();
    exchange_messages(&mut ports);
    is_paused.store(true, Relaxed);
    ports
}

/// Runs until neither side has a message to send.
fn exchange_messages(ports: &mut Ports) {
    while ports.next_change(expire_after(200)) != Err(Error::TimedOut) {}
}

/// Sleeps until what is known of the agent's port passes `test`.
fn wait_for_agent(
    fixture: &Fixture<ConsoleDevice>,
    ports: &mut Ports,
    test: impl Fn(Option<PortInfo>) -> bool,
) {
    while !test(ports.info(AGENT)) {
        fixture.block_on(ports.next_change_async()).unwrap();
    }
}

#[test]
fn each_port_echoes_its_own_bytes() {
    for_each_model(two_ports, |fixture| {
        for _ in 0..2 {
            let mut ports = open_ports(fixture);
            let mut agent = fixture.block_on(ports.open_async("agent")).unwrap();
            let mut console = ports.open(PortId(0), fixture.halt()).unwrap();
            assert_eq!(agent.id(), AGENT);
            assert_echoes(fixture, &mut agent, 2);
            drop((ports, agent));
            assert_echoes(fixture, &mut console, 0);
        }
        assert!(fixture.device.status().is_empty());
    });
}

#[test]
fn ports_are_described_and_a_console_is_opened_automatically() {
    for_each_model(two_ports, |fixture| {
        let mut ports = open_ports(fixture);
        exchange_messages(&mut ports);
        let describe = |(id, info): (PortId, PortInfo)| {
            let guest_open = with_host_port(fixture, id.0, |host| host.is_guest_open());
            (
                id.0,
                info.name.map(|name| name.to_string()),
                info.is_console,
                info.host_open,
                guest_open,
            )
        };
        assert_eq!(
            Vec::from_iter(ports.iter().map(describe)),
            [(0, None, true, true, true), (2, Some("agent".into()), false, true, false)]
        );
    });
}

#[test]
fn closing_notifies_the_host_and_keeps_unread_bytes() {
    for_each_model(two_ports, |fixture| {
        let (mut ports, mut bytes) = (open_ports(fixture), [0; 8]);
        with_host_port(fixture, 2, |host| host.send(b"abc"));
        let mut agent = ports.open(AGENT, default_timeout()).unwrap();
        assert_eq!(agent.input.read(&mut bytes[..1], default_timeout()), Ok(1));
        drop(agent.input);
        assert_eq!(ports.try_open(AGENT).err(), Some(Error::PortInUse(AGENT)));
        exchange_messages(&mut ports);
        assert!(with_host_port(fixture, 2, |host| host.is_guest_open()));
        drop(agent.output);
        fixture.settle();
        assert!(!with_host_port(fixture, 2, |host| host.is_guest_open()));

        let mut agent = ports.open(AGENT, default_timeout()).unwrap();
        assert_eq!(agent.input.read(&mut bytes[1..], default_timeout()), Ok(2));
        assert_eq!(&bytes[..3], b"abc");
    });
}

#[test]
fn a_close_that_finds_no_free_buffer_is_sent_later() {
    let fixture = Fixture::mmio(two_ports());
    let mut ports = open_paused_ports(&fixture);
    // The control queue fills. One message at the start leaves no buffer for the last close.
    fixture.device.with(|host| host.plug(PortId(1), HostPort::named("late")));
    fixture.settle();
    (0..20).for_each(|_| drop(ports.try_open(AGENT).unwrap().unwrap()));
    fixture.settle();
    assert!(with_host_port(&fixture, 2, |host| host.is_guest_open()));
    ports.try_next_change().unwrap();
    fixture.settle();
    assert!(!with_host_port(&fixture, 2, |host| host.is_guest_open()));
}

#[test]
fn a_wait_never_sleeps_on_a_message_that_could_be_sent() {
    let fixture = Fixture::mmio(two_ports().with_port(PortId(1), HostPort::named("other")));
    let mut ports = open_paused_ports(&fixture);
    // The last close finds the control queue full.
    let mut other = ports.try_open("other").unwrap();
    (0..4).for_each(|_| drop(ports.try_open(AGENT).unwrap().unwrap()));

    let is_open = || with_host_port(&fixture, 2, |host| host.is_guest_open());
    let open_while_asleep = Cell::new(None);
    let wait = Halt(|| {
        fixture.settle();
        open_while_asleep.set(Some(is_open()));
    })
    .until(|| {
        // Between the wait's attempt and its sleep, the queue drains and another core closes a port.
        if let Some(other) = other.take() {
            fixture.settle();
            assert!(is_open());
            drop(other);
        }
        open_while_asleep.get().is_some()
    });
    assert_eq!(ports.next_change(wait), Err(Error::TimedOut));
    assert_eq!(open_while_asleep.get(), Some(false));
}

#[test]
fn the_hosts_end_and_the_size_are_followed() {
    for_each_model(two_ports, |fixture| {
        let (mut ports, size) = (open_ports(fixture), Size { columns: 0x0102, rows: 3 });
        let mut agent = ports.open(AGENT, default_timeout()).unwrap();
        wait_for_agent(fixture, &mut ports, |info| info.unwrap().host_open);
        assert_eq!(agent.output.size(), Ok(None));
        with_host_port(fixture, 2, |host| (host.resize(size), host.set_open(false)));
        wait_for_agent(fixture, &mut ports, |info| !info.unwrap().host_open);
        assert_eq!(agent.output.size(), Ok(Some(size)));
        agent.output.write_all(b"unheard", default_timeout()).unwrap();
        assert_eq!(
            with_host_port(fixture, 2, |host| (host.receive(), host.dropped())),
            (vec![], 7)
        );
    });
}

#[test]
fn a_removal_wakes_the_reader_and_a_new_port_starts_clean() {
    for_each_model(two_ports, |fixture| {
        let (mut ports, mut bytes) = (open_ports(fixture), [0; 8]);
        let mut old = ports.open(AGENT, default_timeout()).unwrap();
        {
            let (task, mut read) = (Task::default(), pin!(old.input.read_async(&mut bytes)));
            assert!(task.poll(read.as_mut()).is_pending());
            fixture.device.with(|host| host.unplug(AGENT));
            wait_for_agent(fixture, &mut ports, |info| info.is_none());
            assert!(task.is_woken());
            assert_eq!(task.poll(read), Poll::Ready(Err(Error::PortRemoved(AGENT))));
        }

        // The old handle does not become one to the new port.
        fixture.device.with(|host| host.plug(AGENT, HostPort::console()));
        with_host_port(fixture, 2, |host| host.send(b"second"));
        exchange_messages(&mut ports);
        assert_eq!(old.input.try_read(&mut bytes), Err(Error::PortRemoved(AGENT)));
        assert_eq!(old.output.try_write(b"?"), Err(Error::PortRemoved(AGENT)));
        drop(old);
        let mut second = ports.open(AGENT, default_timeout()).unwrap();
        assert_eq!(second.input.read(&mut bytes[..1], default_timeout()), Ok(1));

        // What came before a removal can be read, but only through that port's handle.
        fixture.device.with(|host| host.plug(AGENT, HostPort::named("third")));
        with_host_port(fixture, 2, |host| host.send(b"3"));
        exchange_messages(&mut ports);
        assert_eq!(second.input.read(&mut bytes[1..3], default_timeout()), Ok(2));
        drop(second);
        let mut third = ports.open("third", default_timeout()).unwrap();
        assert_eq!(third.input.read(&mut bytes[3..], default_timeout()), Ok(1));
        assert_eq!(&bytes[..4], b"sec3");
    });
}

#[test]
fn a_device_with_31_ports_works_with_any_port_count() {
    let full = || {
        (0..31).fold(ConsoleDevice::multiport(31), |device, id| {
            device.with_port(PortId(id), HostPort::named(format!("p{id}")))
        })
    };
    for (count, last) in [(0, 0), (3, 2), (255, 30)] {
        for_each_model(full, |fixture| {
            let (transport, platform) = (fixture.device.transport(), fixture.machine.platform());
            let mut ports =
                Ports::with_options(transport, platform, Options::new(), count).unwrap();
            let mut port = ports.open(&*format!("p{last}"), fixture.halt()).unwrap();
            port.output.write_all(b"hi", default_timeout()).unwrap();
            assert_eq!(with_host_port(fixture, last, HostPort::receive), b"hi");
            exchange_messages(&mut ports);
            assert_eq!(ports.iter().count(), usize::from(last) + 1);
            let beyond = PortId(last + 1);
            assert_eq!(ports.open(beyond, virtq::Spin).err(), Some(Error::NoPort(beyond)));
        });
    }
}

#[test]
fn an_invalid_argument_is_a_typed_error() {
    let fixture = Fixture::mmio(two_ports());
    let mut ports = open_ports(&fixture);
    assert_eq!(ports.open("agen", expire_after(99)).err(), Some(Error::TimedOut));
    assert_eq!(ports.open(PortId(1), expire_after(99)).err(), Some(Error::TimedOut));
    let long = "n".repeat(PortName::MAX + 1);
    assert_eq!(ports.try_open(&*long).err(), Some(Error::NameTooLong { max_len: PortName::MAX }));

    let single = Fixture::mmio(ConsoleDevice::new());
    let outcome = Ports::new(single.device.transport(), single.machine.platform());
    assert_eq!(outcome.err(), Some(missing_features(DeviceType::CONSOLE, MULTIPORT)));
}

fn encode_message(port: u32, event: u16, rest: &[u8]) -> Vec<u8> {
    [Control::new(port, event, true).as_bytes(), rest].concat()
}

#[test]
fn a_name_is_whole_or_missing_and_prints_as_text() {
    let fixture = Fixture::mmio(two_ports());
    let mut ports = open_ports(&fixture);
    exchange_messages(&mut ports);
    let max_name = "n".repeat(PortName::MAX);
    for (sent, shown) in [
        (b"qemu\0".to_vec(), Some("qemu")),
        (b"\x1b[2J\n\xff\xc3\xa9".to_vec(), Some(r"\u{1b}[2J\n\xffé")),
        (format!("{max_name}\0").into(), Some(&max_name)),
        (format!("{max_name}n").into(), None),
        (format!("{max_name}\0tail").into(), None),
    ] {
        fixture.device.with(|host| host.inject(encode_message(2, Control::PORT_NAME, &sent)));
        exchange_messages(&mut ports);
        assert_eq!(ports.info(AGENT).unwrap().name.map(|name| name.to_string()).as_deref(), shown);
    }
}

#[test]
fn an_invalid_message_fails_one_call() {
    let fixture = Fixture::mmio(two_ports());
    let mut ports = open_ports(&fixture);
    let mut agent = ports.open(AGENT, default_timeout()).unwrap();
    exchange_messages(&mut ports);
    let before = Vec::from_iter(ports.iter());
    for (sent, error) in [
        (vec![], Error::BadReply),
        (vec![2; 7], Error::BadReply),
        (encode_message(2, Control::RESIZE, &[80, 0, 25]), Error::BadReply),
        (encode_message(2, 99, &[]), Error::TimedOut),
        (encode_message(2, Control::DEVICE_ADD, &[]), Error::TimedOut),
        (encode_message(1, Control::DEVICE_REMOVE, &[]), Error::TimedOut),
        (encode_message(1, Control::CONSOLE_PORT, &[]), Error::TimedOut),
        (encode_message(0x102, Control::DEVICE_REMOVE, &[]), Error::TimedOut),
        (encode_message(u32::MAX, Control::PORT_NAME, b"far"), Error::TimedOut),
    ] {
        fixture.device.with(|host| host.inject(sent));
        assert_eq!(ports.next_change(expire_after(20)), Err(error));
        assert_eq!(ports.next_change(expire_after(20)), Err(Error::TimedOut));
        assert_eq!(Vec::from_iter(ports.iter()), before);
    }
    assert_echoes(&fixture, &mut agent, 2);
    fixture.device.assert_no_violations();
}
