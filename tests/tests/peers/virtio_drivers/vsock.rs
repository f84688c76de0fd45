//! Its socket driver, in front of that device.

use std::io::{Read, Write};
use std::thread;

use virtio_drivers::device::socket::{
    DisconnectReason, VirtIOSocket, VsockAddr, VsockConnectionManager, VsockEventType,
};
use virtq::vsock::Port;
use virtq_emu::VsockDevice;
use virtq_emu::devices::vsock::HostStream;
use virtq_emu::guest::virtio_drivers::{EmulatedHal, EmulatedTransport};

use super::devices::on_mmio;

type Manager = VsockConnectionManager<EmulatedHal, EmulatedTransport>;

fn next_event(manager: &mut Manager) -> VsockEventType {
    let mut events = (0..).filter_map(|_| {
        thread::yield_now();
        manager.poll().unwrap()
    });
    events.next().unwrap().event_type
}

/// The driver echoes several times what either side's window holds.
fn echo(manager: &mut Manager, peer: &mut HostStream) {
    let (host, Port(port)) = (VsockAddr { cid: 2, port: peer.ports().0.0 }, peer.ports().1);
    let sent = Vec::from_iter((0..251).cycle().take(6000));
    peer.write_all(&sent).unwrap();
    let (mut echoed, mut bytes, mut len) = (Vec::new(), [0; 300], 0);
    while echoed.len() < sent.len() {
        manager.poll().unwrap();
        if len == 0 {
            len = manager.recv(host, port, &mut bytes).unwrap();
        }
        if len != 0 && manager.send(host, port, &bytes[..len]).is_ok() {
            len = 0;
            manager.update_credit(host, port).unwrap();
        }
        let _ = peer.read_to_end(&mut echoed);
        thread::yield_now();
    }
    assert_eq!(echoed, sent);
}

#[test]
fn its_sockets_connect_listen_echo_and_close() {
    on_mmio(
        || VsockDevice::new().with_buf_alloc(2000),
        |device, transport| {
            let host = device.with(|host| host.clone());
            let mut manager = Manager::new(VirtIOSocket::new(transport).unwrap());
            assert_eq!(manager.guest_cid(), 3);
            let reset = VsockEventType::Disconnected { reason: DisconnectReason::Reset };

            let service = VsockAddr { cid: 2, port: 80 };
            manager.connect(service, 1000).unwrap();
            assert_eq!(next_event(&mut manager), reset);
            host.listen(Port(80));
            manager.connect(service, 1000).unwrap();
            assert_eq!(next_event(&mut manager), VsockEventType::Connected);
            let mut peer = host.accept(Port(80)).unwrap();
            echo(&mut manager, &mut peer);
            manager.shutdown(service, 1000).unwrap();
            while next_event(&mut manager) != reset {}
            assert_eq!(peer.read(&mut [0]).unwrap(), 0);

            manager.listen(22);
            let mut peer = host.connect(Port(22));
            assert_eq!(next_event(&mut manager), VsockEventType::ConnectionRequest);
            echo(&mut manager, &mut peer);
            let violated =
                Vec::from_iter(device.violations().iter().map(|violation| violation.rule().id));
            assert!(!violated.iter().any(|id| id.starts_with("vsock")), "{}", device.report());
        },
    );
}
