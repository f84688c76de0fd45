//! Minimal drivers that violate each rule of the file system device.

use virtq::queue::Readable;
use virtq::wire::fs::{Config, InHeader};
use virtq::wire::{Le32, Wire};
use virtq::zerocopy::IntoBytes;
use virtq::{Fs, field};
use virtq_emu::devices::fs::encode_reply;
use virtq_emu::{FsDevice, Machine, Violation, rules};

use super::Case;
use super::stream::{SplitBuffer, send};

/// Each case violates its rule and no other.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    (rules::FS_CONFIG, write_queue_count),
    (rules::FS_REQUEST, || send(create_device(0), 1, Readable, &[&[0; 39]])),
    (rules::FS_REQUEST, || send_headers(0, 1, &[InHeader::new(InHeader::INIT, 1, 0, 1)])),
    (rules::FS_REPLY_CAPACITY, || send(create_device(0), 1, Readable, &[create_header(InHeader::INIT).as_bytes()])),
    (rules::FS_REPLY_CAPACITY, || send_headers(25, 1, &[create_header(InHeader::INIT)])),
    (rules::FS_SESSION, || send_headers(0, 1, &[create_header(InHeader::STATFS)])),
    (rules::FS_SESSION, || send_headers(0, 1, &[create_header(InHeader::INIT).swap_bytes(), create_header(InHeader::STATFS)])),
    (rules::FS_HIPRIO, || send_headers(0, 0, &[create_header(InHeader::INIT)])),
    (rules::FS_HIPRIO, || send_headers(0, 1, &[create_header(InHeader::INIT), create_header(InHeader::FORGET)])),
];

fn create_header(opcode: u32) -> InHeader {
    InHeader::new(opcode, 1, 1, 0)
}

fn create_device(reply_body_len: usize) -> FsDevice {
    FsDevice::new("share", move |request| encode_reply(request, 0, &vec![0; reply_body_len]))
}

/// Sends each header with 40 writable bytes.
fn send_headers(reply_body_len: usize, queue: u16, headers: &[InHeader]) -> Vec<Violation> {
    let messages =
        Vec::from_iter(headers.iter().map(|header| [header.as_bytes(), &[0; 40]].concat()));
    send(
        create_device(reply_body_len),
        queue,
        SplitBuffer,
        &Vec::from_iter(messages.iter().map(Vec::as_slice)),
    )
}

fn write_queue_count() -> Vec<Violation> {
    let machine = Machine::new();
    let device = machine.attach_mmio(create_device(0));
    let fs = Fs::new(device.transport(), machine.platform()).unwrap();
    fs.device().write_config(field!(Config, num_request_queues), Le32::new(2)).unwrap();
    device.violations()
}
