//! Minimal drivers that violate each rule of the socket device.

use virtq::device::{Needs, Setup};
use virtq::queue::{BufferPoolConfig, Readable, Receiver, Transmitter, Writable};
use virtq::vsock::{Address, Cid, Port};
use virtq::wire::vsock::{Header, RXQ, TXQ};
use virtq::wire::{Le16, Le32, Le64};
use virtq::zerocopy::IntoBytes;
use virtq::{DeviceType, Features, Options};
use virtq_emu::{Machine, Violation, VsockDevice, rules};

use super::Case;
use super::stream::send;

/// Each case violates its rule and no other.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    (rules::VSOCK_BUFFERS, || send(VsockDevice::new(), 0, Readable, &[&[0; 64]])),
    (rules::VSOCK_BUFFERS, || send(VsockDevice::new(), 0, Writable, &[&[0; 44]])),
    (rules::VSOCK_BUFFERS, || send(VsockDevice::new(), 1, Writable, &[&[0; 44]])),
    (rules::VSOCK_BUFFERS, || send(VsockDevice::new(), 1, Readable, &[&[0; 43]])),
    (rules::VSOCK_BUFFERS, || send(VsockDevice::new(), 2, Writable, &[&[0; 3]])),
    (rules::VSOCK_CID, || after_request(Header { src_cid: Le64::new(2), ..header(Header::RST) })),
    (rules::VSOCK_CID, || after_request(Header { dst_cid: Le64::new(1 << 32), ..header(Header::RST) })),
    (rules::VSOCK_PACKET, || after_request(header(Header::INVALID))),
    (rules::VSOCK_PACKET, || after_request(Header { len: Le32::new(10), ..header(Header::RW) })),
    (rules::VSOCK_PACKET, || after_request(Header { len: Le32::new(1), ..header(Header::SHUTDOWN) })),
    (rules::VSOCK_TYPE, || after_request(Header { type_: Le16::new(0x100), ..header(Header::REQUEST) })),
    (rules::VSOCK_CREDIT, || after_request(Header { fwd_cnt: Le32::new(1), ..header(Header::CREDIT_UPDATE) })),
    (rules::VSOCK_CREDIT, || after_response(&[Header { len: Le32::new(9), ..header(Header::RW) }])),
    (rules::VSOCK_STATE, || after_request(header(Header::RW))),
    (rules::VSOCK_STATE, || after_request(header(Header::REQUEST))),
    (rules::VSOCK_STATE, || after_response(&[header(Header::RESPONSE)])),
    (rules::VSOCK_STATE, || after_response(&[
        Header { flags: Le32::new(Header::SHUTDOWN_SEND), ..header(Header::SHUTDOWN) },
        header(Header::RW),
    ])),
];

const PORT: Port = Port(1);

fn header(op: u16) -> Header {
    Header::new(Address { cid: Cid(3), port: PORT }, Address::host(PORT), op)
}

fn host() -> VsockDevice {
    let host = VsockDevice::new().with_buf_alloc(8);
    host.listen(PORT);
    host
}

/// Each packet has 9 bytes after its header.
fn packet(header: &Header) -> Vec<u8> {
    [header.as_bytes(), &[0; 9]].concat()
}

fn after_request(invalid: Header) -> Vec<Violation> {
    send(host(), 1, Readable, &[&packet(&header(Header::REQUEST)), &packet(&invalid)])
}

fn after_response(invalid: &[Header]) -> Vec<Violation> {
    let machine = Machine::new();
    let device = machine.attach_mmio(host());
    let (device_type, features) = (DeviceType::VSOCK, Features::empty());
    let needs = Needs { device_type, features, queues: 2 };
    let setup = Setup::new(device.transport(), machine.platform(), needs, Options::new());
    let (mut setup, config) = (setup.unwrap(), BufferPoolConfig::new(4, size_of::<Header>() + 9));
    let mut receiver = Receiver::new(&mut setup, RXQ, config).unwrap();
    let mut transmitter = Transmitter::new(&mut setup, TXQ, config).unwrap();
    setup.finish().unwrap();
    receiver.kick();
    for header in [header(Header::REQUEST)].iter().chain(invalid) {
        let pushed = transmitter.push(|buffer| Ok(header.write_to_prefix(buffer).is_ok()));
        assert_eq!(pushed, Ok(Some(true)));
        transmitter.kick().unwrap();
        device.step();
    }
    device.violations()
}
