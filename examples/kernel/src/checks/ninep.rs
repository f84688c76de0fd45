//! A shared directory. Each style of call reads a file, and then the kernel writes a copy for the host.
//!
//! The driver carries messages, so this has the little of 9P2000.L that it needs.

use embassy_futures::join::join;
use virtq::dma::{AnyPlatform, Direction};
use virtq::ninep::{Header, Transaction};
use virtq::queue::message;
use virtq::zerocopy::IntoBytes;
use virtq::{AnyTransport, Buffer, Error, Halt, NineP, Options, Spin, wait};

use super::file_copy::{CHUNK_LEN, add_direct_dma, copy_file};
use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_driver, check_scattered];

const LOPEN: u8 = 12;
const VERSION: u8 = 100;
const ATTACH: u8 = 104;
const WALK: u8 = 110;
const READ: u8 = 116;
const WRITE: u8 = 118;

/// The numbers by which this kernel names the directory and its two files.
const ROOT: [u8; 4] = 0_u32.to_le_bytes();
const ORIGINAL: [u8; 4] = 1_u32.to_le_bytes();
const COPY: [u8; 4] = 2_u32.to_le_bytes();
const NONE: [u8; 4] = [0xff; 4];

/// The file is read in this many pieces, each with its number for a tag.
const PIECES: usize = 8;
const PIECE: usize = 500;
const MESSAGE_CAPACITY: usize = 600;

type Message = heapless::Vec<u8, MESSAGE_CAPACITY>;

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut share = NineP::new(transport, platform.clone())?;
    attach(share.device());
    println!("mount tag: {}", share.mount_tag()?);

    open_files(&mut share, b"\x08\0original", b"\x04\0copy")?;

    // Zero-copy, with every piece in flight at once.
    let mut file = [[0; PIECE]; PIECES];
    for piece in 0..PIECES {
        share.submit(create_transaction(&platform, piece)?)?;
    }
    share.kick();
    for _ in 0..PIECES {
        let done = wait::block_on(&mut share, Spin, NineP::pop)?;
        let reply = done.reply()?;
        file[usize::from(Header::from_message(reply).unwrap().tag())]
            .copy_from_slice(parse_data(reply));
    }

    repeat_until_interrupted(|| {
        let mut reply = [0; MESSAGE_CAPACITY];
        let len = share.request(&encode_read(1), &mut reply, Halt(arch::sleep))?;
        assert_eq!(parse_data(&reply[..len]), file[1]);
        let done = share.call(create_transaction(&platform, 2)?, Halt(arch::sleep))?;
        assert_eq!(parse_data(done.reply()?), file[2]);
        Ok(())
    })?;
    repeat_until_interrupted(|| {
        let (request, mut reply) = (encode_read(3), [0; MESSAGE_CAPACITY]);
        let (len, done) = interrupts::block_on(join(
            share.request_async(&request, &mut reply),
            share.call_async(create_transaction(&platform, 4)?),
        ));
        assert_eq!(
            (parse_data(&reply[..len?]), parse_data(done?.reply()?)),
            (&file[3][..], &file[4][..])
        );
        Ok(())
    })?;

    for (piece, bytes) in file.iter().enumerate() {
        let count = send_request(&mut share, WRITE, &[&COPY, &encode_extent(piece), bytes])?;
        assert_eq!(count, (PIECE as u32).to_le_bytes());
    }
    Ok(())
}

fn check_scattered(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut share = NineP::with_payload(transport, add_direct_dma(platform), Options::new())?;
    attach(share.device());
    open_files(&mut share, b"\x05\0large", b"\x0a\0large copy")?;
    copy_file(&mut share, size_of::<Header>() + 4, |direction, index| {
        let (kind, file, data_len) = match direction {
            Direction::FromDevice => (READ, ORIGINAL, 0),
            Direction::ToDevice => (WRITE, COPY, CHUNK_LEN),
        };
        let (offset, count) = ((index * CHUNK_LEN) as u64, CHUNK_LEN as u32);
        let header = Header::new((23 + data_len) as u32, kind, index as u16);
        [header.as_bytes(), &file, &offset.to_le_bytes(), &count.to_le_bytes()]
            .into_iter()
            .flatten()
            .copied()
            .collect()
    })
}

/// Starts a session, and opens two files as `ORIGINAL` and `COPY`. Each name starts with its length.
fn open_files(
    share: &mut NineP<impl message::Message>,
    original: &[u8],
    copy: &[u8],
) -> Result<(), Error> {
    let version = send_request(share, VERSION, &[&65536_u32.to_le_bytes(), b"\x08\09P2000.L"])?;
    println!("version: {}", version[6..].escape_ascii());
    let qid = send_request(share, ATTACH, &[&ROOT, &NONE, b"\0\0", b"\0\0", &[0; 4]])?;
    assert_eq!(qid[0], 0x80, "the root is a directory");
    for (file, name, mode) in [(ORIGINAL, original, 0), (COPY, copy, 1)] {
        send_request(share, WALK, &[&ROOT, &file, &[1, 0], name])?;
        send_request(share, LOPEN, &[&file, &[mode, 0, 0, 0]])?;
    }
    Ok(())
}

fn encode_message(kind: u8, tag: u16, fields: &[&[u8]]) -> Message {
    let size = size_of::<Header>() + fields.iter().map(|field| field.len()).sum::<usize>();
    let header = Header::new(size as u32, kind, tag);
    header.as_bytes().iter().chain(fields.iter().copied().flatten()).copied().collect()
}

/// Returns what follows the reply's header.
fn send_request(
    share: &mut NineP<impl message::Message>,
    kind: u8,
    fields: &[&[u8]],
) -> Result<Message, Error> {
    let (tag, mut reply) = (if kind == VERSION { 0xffff } else { 0 }, [0; MESSAGE_CAPACITY]);
    let len = share.request(&encode_message(kind, tag, fields), &mut reply, Spin)?;
    Ok(parse_body(kind, &reply[..len]).iter().copied().collect())
}

fn parse_body(request_kind: u8, reply: &[u8]) -> &[u8] {
    assert_eq!(
        Header::from_message(reply).unwrap().type_,
        request_kind + 1,
        "the host answered {reply:?}"
    );
    &reply[size_of::<Header>()..]
}

/// A piece's offset and length.
fn encode_extent(piece: usize) -> [u8; 12] {
    let mut extent = [0; 12];
    extent[..8].copy_from_slice(&((piece * PIECE) as u64).to_le_bytes());
    extent[8..].copy_from_slice(&(PIECE as u32).to_le_bytes());
    extent
}

fn encode_read(piece: usize) -> Message {
    encode_message(READ, piece as u16, &[&ORIGINAL, &encode_extent(piece)])
}

/// The bytes in the reply to a `Tread`, which follow their count.
fn parse_data(reply: &[u8]) -> &[u8] {
    &parse_body(READ, reply)[4..]
}

fn create_transaction(platform: &AnyPlatform, piece: usize) -> Result<Transaction, Error> {
    let message = encode_read(piece);
    let mut request = Buffer::new(platform, message.len())?;
    request.copy_from_slice(&message);
    Ok(Transaction { request, reply: Buffer::new(platform, MESSAGE_CAPACITY)? })
}
