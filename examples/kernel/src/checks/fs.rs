//! A virtio-fs directory. The kernel looks up two files, and copies one to the other.
//!
//! The driver carries messages, so this has the little of FUSE that it needs. It is little-endian on every guest.

use virtq::dma::{AnyPlatform, Direction};
use virtq::fs::{InHeader, OutHeader};
use virtq::wire::Wire;
use virtq::zerocopy::IntoBytes;
use virtq::{AnyTransport, Error, Fs, Halt, Options, Spin};

use super::file_copy::{CHUNK_LEN, Chunk, add_direct_dma, copy_file};
use super::{Check, attach};
use crate::arch;

pub const CHECKS: &[Check] = &[check_driver];

const ROOT: u64 = 1;
const O_RDONLY: u8 = 0;
const O_WRONLY: u8 = 1;
const OUT_HEADER_LEN: usize = size_of::<OutHeader>();

/// `fuse_init_in`: version 7.31, with no read-ahead and no flags.
const INIT: [u32; 4] = [7, 31, 0, 0];

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut fs = Fs::with_payload(transport, add_direct_dma(platform), Options::new())?;
    attach(fs.device());
    println!("tag: {}", fs.tag()?);

    let header = InHeader::new(InHeader::INIT, 1, 0, size_of_val(&INIT)).swap_bytes();
    let body = INIT.map(u32::to_be_bytes);
    let result = fs.requests.request_write(header.as_bytes(), body.as_bytes(), &mut [0; 128], Spin);
    println!("big-endian session: {result:?}");

    let version = send_request(&mut fs, InHeader::INIT, 0, INIT.map(u32::to_le_bytes).as_bytes())?;
    println!("major version: {:?}", version.map(|fields| fields as u32));
    println!("missing file: {:?}", send_request(&mut fs, InHeader::LOOKUP, ROOT, b"missing\0")?);
    let mut open = |name: &[u8], flags| {
        let node = send_request(&mut fs, InHeader::LOOKUP, ROOT, name)?.unwrap();
        let handle =
            send_request(&mut fs, InHeader::OPEN, node, &[flags, 0, 0, 0, 0, 0, 0, 0])?.unwrap();
        Ok::<_, Error>((node, handle))
    };
    let (original, copy) = (open(b"large\0", O_RDONLY)?, open(b"large copy\0", O_WRONLY)?);

    copy_file(&mut fs.requests, OUT_HEADER_LEN, |direction, index| {
        let (opcode, (node, handle), data_len) = match direction {
            Direction::FromDevice => (InHeader::READ, original, 0),
            Direction::ToDevice => (InHeader::WRITE, copy, CHUNK_LEN),
        };
        // `fuse_read_in` and `fuse_write_in`: the handle, the offset, the size, and flags.
        let body =
            [handle, (index * CHUNK_LEN) as u64, CHUNK_LEN as u64, 0, 0].map(u64::to_le_bytes);
        let header = InHeader::new(opcode, 100 + index as u64, node, size_of_val(&body) + data_len);
        header.as_bytes().iter().chain(body.as_bytes()).copied().collect()
    })?;

    // The server no longer knows a node whose one lookup has been forgotten.
    let header = InHeader::new(InHeader::FORGET, 2, original.0, 8);
    fs.hiprio.request_write(header.as_bytes(), &1_u64.to_le_bytes(), &mut [], Halt(arch::sleep))?;
    println!(
        "forgotten node: {:?}",
        send_request(&mut fs, InHeader::GETATTR, original.0, &[0; 16])?
    );
    Ok(())
}

/// Returns the first 64 bits of the reply's body, or its `errno`.
fn send_request(
    fs: &mut Fs<Chunk>,
    opcode: u32,
    node: u64,
    body: &[u8],
) -> Result<Result<u64, u32>, Error> {
    let (header, mut reply) = (InHeader::new(opcode, 2, node, body.len()), [0; 256]);
    fs.requests.request_write(header.as_bytes(), body, &mut reply, Spin)?;
    Ok(match OutHeader::from_message(&reply).unwrap().errno() {
        0 => Ok(u64::from_le_bytes(*reply[OUT_HEADER_LEN..].first_chunk().unwrap())),
        errno => Err(errno),
    })
}
