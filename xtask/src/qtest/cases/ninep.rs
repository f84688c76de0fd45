//! A shared directory with a limit on reads. QEMU holds each read that exceeds it, and then writes
//! the file's bytes straight to guest memory.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use virtq::ninep::{Header, Transaction};
use virtq::queue::{Readable, Writable};
use virtq::zerocopy::IntoBytes;
use virtq::{Buffer, Error, NineP, Queue, Spin, wait};

use super::Abandon::{self, Cancel, Timeout};
use super::{
    Case, allow_timeout, create_timeout, generate_bytes, has_queue_reset, poll_then_cancel,
};
use crate::qtest::machine::{Config, Machine};

pub const CASES: &[Case] = &[
    Case::new("9p/drop", drop_reads),
    Case::new("9p/timeout-then-drop", |config| abandon_reads(config, Timeout)),
    Case::new("9p/cancel-then-drop", |config| abandon_reads(config, Cancel)),
    Case::new("9p/queue-reset", reset_queue).only_if(has_queue_reset),
];

const TLOPEN: u8 = 12;
const TVERSION: u8 = 100;
const TATTACH: u8 = 104;
const TWALK: u8 = 110;
const TREAD: u8 = 116;

const ROOT_FID: [u8; 4] = 0_u32.to_le_bytes();
const FILE_FID: [u8; 4] = 1_u32.to_le_bytes();
const NO_FID: [u8; 4] = [0xff; 4];

/// The read with tag `n` takes the file's chunk `n`, so a reply to another request shows.
const CHUNK_LEN: usize = 1024;
const CHUNK_COUNT: u16 = 256;
const REPLY_LEN: usize = 2 * CHUNK_LEN;

const READS_PER_SECOND: u32 = 4;
const READ_COUNT: u16 = 3;

fn start(config: &Config) -> Result<Machine> {
    let directory = tempfile::tempdir()?;
    fs::create_dir(directory.path().join("share"))?;
    let file: Vec<_> = (0..CHUNK_COUNT).flat_map(generate_chunk).collect();
    fs::write(directory.path().join("share/file"), file)?;
    let backend = format!(
        "-fsdev local,id=share,path=share,security_model=none,throttling.iops-read={READS_PER_SECOND}"
    );
    Machine::start(config, directory, "virtio-9p", "fsdev=share,mount_tag=share", &backend)
}

/// Waits until QEMU would have performed the reads that it still had.
fn finish(machine: &Machine) -> Result<()> {
    thread::sleep(Duration::from_secs(READ_COUNT.into()) / READS_PER_SECOND);
    machine.check_memory()
}

fn generate_chunk(tag: u16) -> Vec<u8> {
    generate_bytes(tag.into(), CHUNK_LEN)
}

fn encode_message(kind: u8, tag: u16, fields: &[&[u8]]) -> Vec<u8> {
    let body = fields.concat();
    [Header::new((size_of::<Header>() + body.len()) as u32, kind, tag).as_bytes(), &body].concat()
}

fn encode_read(tag: u16) -> Vec<u8> {
    let offset = u64::from(tag) * CHUNK_LEN as u64;
    encode_message(
        TREAD,
        tag,
        &[&FILE_FID, &offset.to_le_bytes(), &(CHUNK_LEN as u32).to_le_bytes()],
    )
}

fn check_read_reply(tag: u16, reply: &[u8]) -> Result<()> {
    let count = (CHUNK_LEN as u32).to_le_bytes();
    let expected = encode_message(TREAD + 1, tag, &[&count, &generate_chunk(tag)]);
    ensure!(reply.starts_with(&expected), "the reply to the read with tag {tag} is wrong");
    Ok(())
}

/// Opens the file as `FILE_FID`. `call` sends a message and returns the reply.
fn open_file(mut call: impl FnMut(&[u8]) -> Result<Vec<u8>>) -> Result<()> {
    let messages: [(u8, u16, &[&[u8]]); _] = [
        (TVERSION, 0xffff, &[&65536_u32.to_le_bytes(), b"\x08\09P2000.L"]),
        (TATTACH, 0, &[&ROOT_FID, &NO_FID, b"\0\0", b"\0\0", &[0; 4]]),
        (TWALK, 0, &[&ROOT_FID, &FILE_FID, &[1, 0], b"\x04\0file"]),
        (TLOPEN, 0, &[&FILE_FID, &[0; 4]]),
    ];
    for (kind, tag, fields) in messages {
        let header = Header::from_message(&call(&encode_message(kind, tag, fields))?);
        ensure!(header.is_some_and(|it| it.type_ == kind + 1), "message {kind} got {header:?}");
    }
    Ok(())
}

fn open_share(machine: &Machine) -> Result<NineP> {
    let mut share = NineP::new(machine.probe()?, machine.ram.clone())?;
    open_file(|message| {
        let mut reply = vec![0; REPLY_LEN];
        share.request(message, &mut reply, Spin)?;
        Ok(reply)
    })?;
    Ok(share)
}

fn drop_reads(config: &Config) -> Result<()> {
    let machine = start(config)?;
    let mut share = open_share(&machine)?;
    for tag in 0..READ_COUNT {
        let request = machine.create_buffer(&encode_read(tag))?;
        let reply = Buffer::new(&machine.ram, REPLY_LEN)?;
        share.submit(Transaction { request, reply }).map_err(Error::from)?;
    }
    share.kick();
    // QEMU has taken every read by the time that the first completes.
    wait::block_on(&mut share, Spin, NineP::pop)?;
    drop(share);
    finish(&machine)
}

/// The next read must not take an abandoned one's reply. The driver is then dropped with another.
fn abandon_reads(config: &Config, abandon: Abandon) -> Result<()> {
    let machine = start(config)?;
    let mut share = open_share(&machine)?;
    let read_until_abandoned = |share: &mut NineP, tags: std::ops::Range<u16>| {
        for tag in tags {
            let (request, mut reply) = (encode_read(tag), Buffer::new(&machine.ram, REPLY_LEN)?);
            let result = match abandon {
                Timeout => share.request(&request, &mut reply, create_timeout()),
                Cancel => poll_then_cancel(share.request_async(&request, &mut reply)),
            };
            if allow_timeout(result)?.is_none() {
                return Ok(());
            }
        }
        anyhow::bail!("no read was throttled")
    };
    read_until_abandoned(&mut share, 1..CHUNK_COUNT / 2)?;
    let mut reply = [0; REPLY_LEN];
    share.request(&encode_read(0), &mut reply, Spin)?;
    check_read_reply(0, &reply)?;
    read_until_abandoned(&mut share, CHUNK_COUNT / 2..CHUNK_COUNT)?;
    drop(share);
    finish(&machine)
}

type RawRequest = (Readable<Buffer>, Writable<Buffer>);

/// QEMU confirms the reset at once, and completes the old requests later, into the new ring.
fn reset_queue(config: &Config) -> Result<()> {
    let machine = start(config)?;
    let mut queue = machine.open_queue(0)?;
    let submit = |queue: &mut Queue<RawRequest>, message: &[u8]| {
        let reply = Buffer::new(&machine.ram, REPLY_LEN)?;
        let request = (Readable(machine.create_buffer(message)?), Writable(reply));
        queue.submit(request).map_err(Error::from)?;
        queue.kick();
        anyhow::Ok(())
    };
    let call = |queue: &mut Queue<RawRequest>, message: &[u8]| {
        submit(queue, message)?;
        anyhow::Ok(wait::block_on(queue, Spin, Queue::pop)?.request.1.0.to_vec())
    };
    open_file(|message| call(&mut queue, message))?;
    (0..READ_COUNT).try_for_each(|tag| submit(&mut queue, &encode_read(tag)))?;
    wait::block_on(&mut queue, Spin, Queue::pop)?;
    queue.reset(drop)?;
    check_read_reply(READ_COUNT, &call(&mut queue, &encode_read(READ_COUNT))?)?;
    drop(queue);
    finish(&machine)
}
