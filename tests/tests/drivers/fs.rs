//! The virtio-fs transport, and the scattered data that it shares with 9P.

use std::assert_matches;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use virtq::dma::{Bounce, DirectDma, Direction, PAGE_SIZE, Usage};
use virtq::fs::{InHeader, OutHeader, Scattered, Transaction, Transfer};
use virtq::queue::message::{MessageQueue, Protocol};
use virtq::wire::{Le32, Wire};
use virtq::zerocopy::IntoBytes;
use virtq::{Buffer, Error, Fs, NineP, Options, Platform, RequestError, Spin, wait};
use virtq_emu::devices::fs::encode_reply;
use virtq_emu::devices::ninep::message;
use virtq_emu::{Device, FsDevice, NinePDevice};
use virtq_tests::{
    Fixture, Task, TrackingPlatform, default_timeout, expire_after, for_each_model, random_bytes,
};

type Pages = Scattered<[Buffer; 2]>;

pub fn encode_request(opcode: u32, unique: u64, body: &[u8]) -> Vec<u8> {
    [InHeader::new(opcode, unique, 1, body.len()).as_bytes(), body].concat()
}

fn encode_read(unique: u64, size: u32) -> Vec<u8> {
    encode_request(InHeader::READ, unique, &[&[0; 16][..], &size.to_le_bytes(), &[0; 20]].concat())
}

fn swap_header(mut request: Vec<u8>) -> Vec<u8> {
    let (header, _) = InHeader::from_message(&request).unwrap();
    header.swap_bytes().write_to_prefix(&mut request).unwrap();
    request
}

/// A read gets up to `FILE_LEN` bytes that depend on its `unique`. Any other request gets its body, backwards.
pub fn serve_request(request: &[u8]) -> Option<Vec<u8>> {
    const FILE_LEN: u32 = 20_000;
    let (header, _) = InHeader::from_message(request)?;
    let body = match header.opcode.get() {
        InHeader::READ => {
            let size = u32::from_le_bytes(request[56..60].try_into().unwrap());
            random_bytes(header.unique.get(), size.min(FILE_LEN) as usize)
        }
        _ => request[40..].iter().rev().copied().collect(),
    };
    encode_reply(request, 0, &body)
}

pub fn create_device() -> FsDevice {
    FsDevice::new("share", serve_request)
}

fn start_session<M: virtq::queue::message::Message>(
    fixture: &Fixture<FsDevice>,
    platform: impl Platform,
) -> Fs<M> {
    let mut fs = Fs::with_payload(fixture.transport(), platform, Options::new()).unwrap();
    fixture.route_interrupts(fs.device());
    let init = encode_request(InHeader::INIT, 1, &[]);
    assert_eq!(fs.requests.request(&init, &mut [0; 16], default_timeout()), Ok(16));
    fs
}

fn create_buffer<D: Device>(fixture: &Fixture<D>, bytes: &[u8]) -> Buffer {
    let mut buffer = Buffer::new(&fixture.machine.platform(), bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

/// Sends `request` in every style, divided at `request_len`, and expects `reply`, divided at `reply_len`. One of
/// the two must be whole.
fn check_every_style<D: Device, P: Protocol>(
    fixture: &Fixture<D>,
    queue: &mut MessageQueue<P, Transfer<Pages>>,
    (request, request_len): (&[u8], usize),
    (expected, reply_len): (&[u8], usize),
    data_capacity: usize,
) {
    let (request, request_data) = request.split_at(request_len);
    let is_read = request_data.is_empty();
    let mut padded = expected.to_vec();
    padded.resize(reply_len + data_capacity, 0xee);
    for is_async in [false, true] {
        let mut actual = vec![0xee; padded.len()];
        let (reply, data) = actual.split_at_mut(reply_len);
        let len = match (is_read, is_async) {
            (true, false) => queue.request_read(request, reply, data, fixture.halt()),
            (true, true) => fixture.block_on(queue.request_read_async(request, reply, data)),
            (false, false) => queue.request_write(request, request_data, reply, fixture.halt()),
            (false, true) => {
                fixture.block_on(queue.request_write_async(request, request_data, reply))
            }
        };
        assert_eq!(len, Ok(expected.len()));
        assert!(actual == padded);
    }
    for style in 0..3 {
        let bytes = if is_read { &vec![0xee; data_capacity] } else { request_data };
        // The middle segment is empty.
        let [first, middle, last] =
            [&bytes[..100], &[], &bytes[100..]].map(|part| create_buffer(fixture, part));
        let transfer = Transfer {
            request: create_buffer(fixture, request),
            reply: create_buffer(fixture, &vec![0xee; reply_len]),
            data: Scattered { first, rest: [middle, last] },
            direction: if is_read { Direction::FromDevice } else { Direction::ToDevice },
        };
        let done = match style {
            0 => queue.call(transfer, fixture.halt()).unwrap(),
            1 => fixture.block_on(queue.call_async(transfer)).unwrap(),
            _ => {
                queue.submit(transfer).unwrap();
                queue.kick();
                wait::block_on(queue, fixture.halt(), MessageQueue::pop).unwrap()
            }
        };
        let Scattered { first, rest: [_, last] } = &done.transaction.data;
        let data = [&first[..], last].concat();
        assert!([done.reply().unwrap(), &data[..done.data_len().unwrap()]].concat() == expected);
        assert!(data == if is_read { &padded[reply_len..] } else { request_data });
    }
}

#[test]
fn scattered_fuse_messages_keep_their_bytes_in_every_style() {
    for_each_model(create_device, |fixture| {
        let mut fs = start_session(fixture, fixture.machine.platform());
        assert_eq!(fs.tag().unwrap(), "share");
        // The second read passes the end of the file.
        for size in [4096, 24_000] {
            let read = encode_read(size.into(), size);
            let reply = serve_request(&read).unwrap();
            check_every_style(fixture, &mut fs.requests, (&read, 80), (&reply, 16), size as usize);
        }
        let write = encode_request(InHeader::WRITE, 2, &random_bytes(2, 5000));
        check_every_style(
            fixture,
            &mut fs.requests,
            (&write, 80),
            (&serve_request(&write).unwrap(), 6000),
            0,
        );
    });
}

#[test]
fn scattered_9p_messages_keep_their_bytes_in_every_style() {
    let fixture = Fixture::mmio(crate::ninep::share());
    let mut share =
        NineP::with_payload(fixture.transport(), fixture.machine.platform(), Options::new())
            .unwrap();
    fixture.route_interrupts(share.device());
    let request = message(118, 3, &random_bytes(3, 5000));
    let reply = crate::ninep::mirror(&request).unwrap();
    check_every_style(&fixture, &mut share, (&request, 23), (&reply, 5007), 0);
    check_every_style(&fixture, &mut share, (&request, 5007), (&reply, 11), 6000);
    fixture.device.assert_no_violations();
}

/// A platform on which devices reach the pages of `memory` in reverse order.
fn reverse_pages<P: Platform + Clone>(inner: P, memory: &Buffer) -> impl Platform + use<P> {
    let (start, len, address) = (memory.as_ptr().addr(), memory.len(), memory.address());
    let translate = move |page: usize| {
        let offset = page.checked_sub(start).filter(|&offset| offset < len)?;
        Some(address.offset(len - PAGE_SIZE - offset))
    };
    // SAFETY: every frame is within the buffer, which the tests pass to the driver whole.
    unsafe { DirectDma::paged(inner, translate) }
}

fn reverse_chunks(bytes: &[u8]) -> Vec<u8> {
    bytes.chunks(PAGE_SIZE).rev().flatten().copied().collect()
}

/// The mapping reverses the pages, so their order shows whether the device used the slice itself.
#[test]
fn direct_dma_applies_only_to_a_whole_slice_with_no_deadline() {
    const LEN: usize = 4 * PAGE_SIZE;
    let fixture = Fixture::mmio(create_device());
    let mut memory = create_buffer(&fixture, &[0; LEN]);
    let platform = TrackingPlatform::new(&fixture.machine);
    let (read, file) = (encode_read(7, LEN as u32), random_bytes(7, LEN));

    let mut fs: Fs = start_session(&fixture, reverse_pages(platform.clone(), &memory));
    let buffer_count = platform.live_count_for(Usage::Buffer);
    assert_eq!(fs.requests.request_read(&read, &mut [0; 16], &mut memory, Spin), Ok(16 + LEN));
    assert!(reverse_chunks(&memory) == file);
    assert_eq!(platform.live_count_for(Usage::Buffer), buffer_count);
    let (header, mut reply) = (InHeader::new(InHeader::WRITE, 8, 1, LEN), vec![0; 16 + LEN]);
    assert_eq!(
        fs.requests.request_write(header.as_bytes(), &memory, &mut reply, Spin),
        Ok(16 + LEN)
    );
    assert!(reply[16..].iter().rev().eq(&file));

    assert_eq!(
        fs.requests.request_read(&read, &mut [0; 16], &mut memory, default_timeout()),
        Ok(16 + LEN)
    );
    assert!(*memory == file);
    // This reply would not fit the slices, and would stop the device.
    let result = fs.requests.request_read(&encode_read(7, 20_000), &mut [0; 16], &mut memory, Spin);
    assert_eq!(result, Err(Error::BufferTooSmall { needed: 20_016 }));
    drop(fs);

    // Four descriptors cannot carry four pages and both headers.
    let options = Options::new().queue_size(4);
    let mut fs =
        Fs::with_options(fixture.transport(), reverse_pages(platform, &memory), options).unwrap();
    fs.requests.request(&encode_request(InHeader::INIT, 1, &[]), &mut [0; 16], Spin).unwrap();
    memory.fill(0);
    assert_eq!(fs.requests.request_read(&read, &mut [0; 16], &mut memory, Spin), Ok(16 + LEN));
    assert!(*memory == file);
    fixture.device.assert_no_violations();
}

#[test]
fn a_9p_read_goes_straight_to_the_slice() {
    let file = random_bytes(1, 2 * PAGE_SIZE);
    let rread = message(117, 1, &[&8192_u32.to_le_bytes(), &file[..]].concat());
    let fixture = Fixture::mmio(NinePDevice::new("share", move |_| Some(rread.clone())));
    let mut memory = create_buffer(&fixture, &[0; 2 * PAGE_SIZE]);
    let mut share =
        NineP::new(fixture.transport(), reverse_pages(fixture.machine.platform(), &memory))
            .unwrap();
    let tread = message(116, 1, &[&[0; 12][..], &8192_u32.to_le_bytes()].concat());
    assert_eq!(share.request_read(&tread, &mut [0; 11], &mut memory, Spin), Ok(11 + 8192));
    assert!(reverse_chunks(&memory) == file);
}

#[test]
fn bounced_pages_receive_their_data() {
    let fixture = Fixture::mmio(create_device());
    let platform = Bounce(fixture.machine.platform());
    let mut fs = start_session(&fixture, platform.clone());
    let [mut request, reply, data] = [80, 16, 4096].map(|len| Buffer::new(&platform, len).unwrap());
    request.copy_from_slice(&encode_read(3, 4096));
    let transfer = Transfer { request, reply, data, direction: Direction::FromDevice };
    let done = fs.requests.call(transfer, default_timeout()).unwrap();
    assert_eq!(done.data_len(), Ok(4096));
    assert!(*done.transaction.data == random_bytes(3, 4096));
}

#[test]
fn high_priority_requests_pass_an_abandoned_write() {
    for_each_model(create_device, |fixture| {
        let mut fs: Fs = start_session(fixture, fixture.machine.platform());
        let opcodes = Arc::new(Mutex::new(Vec::new()));
        let served = opcodes.clone();
        // It holds the write until it has seen an interrupt.
        let server = move |request: &[u8]| {
            let (opcode, mut served) =
                (InHeader::from_message(request)?.0.opcode.get(), served.lock().unwrap());
            (opcode != InHeader::WRITE || served.contains(&InHeader::INTERRUPT))
                .then(|| served.push(opcode))?;
            serve_request(request)
        };
        fixture.device.with(|host| host.set_server(server));
        let [write, lookup, forget, interrupt] =
            [InHeader::WRITE, InHeader::LOOKUP, InHeader::FORGET, InHeader::INTERRUPT]
                .map(|opcode| encode_request(opcode, opcode.into(), &[0; 8]));
        assert!(
            Task::default()
                .poll(pin!(fs.requests.request_async(&write, &mut [0; 24])))
                .is_pending()
        );
        let transaction = Transaction {
            request: create_buffer(fixture, &lookup),
            reply: create_buffer(fixture, &[0; 24]),
        };
        assert_eq!(fs.requests.submit(transaction).unwrap_err().error, Error::WritePending);

        assert_eq!(fs.hiprio.request(&forget, &mut [], fixture.halt()), Ok(0));
        assert_eq!(fixture.block_on(fs.hiprio.request_async(&interrupt, &mut [0; 16])), Ok(0));
        assert_eq!(fs.requests.request(&lookup, &mut [0; 24], default_timeout()), Ok(24));
        let expected = [InHeader::FORGET, InHeader::INTERRUPT, InHeader::WRITE, InHeader::LOOKUP];
        assert_eq!(*opcodes.lock().unwrap(), expected);
    });
}

#[test]
fn an_invalid_request_never_reaches_the_device() {
    let fixture = Fixture::mmio(create_device());
    let mut fs: Fs = start_session(&fixture, fixture.machine.platform());
    let [lookup, forget] =
        [InHeader::LOOKUP, InHeader::FORGET].map(|opcode| encode_request(opcode, 2, &[0; 8]));
    let mut mixed_order = lookup.clone();
    mixed_order[..4].reverse();
    let bad_length = Error::from(RequestError::FuseLength);
    for (request, data_len, reply_len, error) in [
        (&lookup[..39], 9, 16, bad_length),
        (&lookup[..40], 7, 16, bad_length),
        (&lookup, 1, 16, bad_length),
        (&mixed_order, 0, 16, bad_length),
        (&forget, 0, 16, RequestError::FuseQueue(2).into()),
        (&lookup, 0, 15, Error::BufferTooSmall { needed: 16 }),
    ] {
        let result =
            fs.requests.request_write(request, &vec![0; data_len], &mut vec![0; reply_len], Spin);
        assert_eq!(result, Err(error));
    }
    assert_eq!(
        fs.hiprio.request(&lookup, &mut [0; 16], Spin),
        Err(RequestError::FuseQueue(1).into())
    );
    let request = create_buffer(&fixture, &encode_read(2, 4096));
    let rejected =
        fs.requests.submit(Transaction { request, reply: create_buffer(&fixture, &[0; 4111]) });
    assert_eq!(rejected.unwrap_err().error, Error::BufferTooSmall { needed: 4112 });
    fixture.settle();
    assert_eq!(fixture.device.counters().requests, 1);
}

#[test]
fn an_invalid_reply_fails_one_call_and_returns_no_bytes() {
    let fixture = Fixture::mmio(create_device());
    let mut fs: Fs = start_session(&fixture, fixture.machine.platform());
    let request = encode_request(InHeader::LOOKUP, 5, b"name");
    let encode_len =
        |len: u32| [&len.to_le_bytes(), &serve_request(&request).unwrap()[4..]].concat();
    for (sent, error) in [
        (vec![], Error::NoReply),
        (encode_len(20)[..15].to_vec(), Error::BadReply),
        (encode_len(15), Error::BadReply),
        (encode_len(21), Error::BadReply),
        (encode_len(20_u32.swap_bytes()), Error::ReplyByteOrder),
        (serve_request(&encode_request(InHeader::LOOKUP, 6, b"name")).unwrap(), Error::BadReply),
    ] {
        let (mut reply, mut data) = ([0xee; 16], [0xee; 8]);
        fixture.device.with(|host| host.set_server(move |_| Some(sent.clone())));
        assert_eq!(
            fs.requests.request_read(&request, &mut reply, &mut data, default_timeout()),
            Err(error)
        );
        assert_eq!((reply, data), ([0xee; 16], [0xee; 8]));
        fixture.device.with(|host| host.set_server(|request| encode_reply(request, 2, &[])));
        assert_eq!(fs.requests.request(&request, &mut reply, default_timeout()), Ok(16));
        assert_eq!(OutHeader::from_message(&reply).unwrap().errno(), 2);
    }
}

#[test]
fn a_big_endian_session_is_carried_unchanged() {
    let fixture = Fixture::mmio(create_device());
    let mut fs = Fs::new(fixture.transport(), fixture.machine.platform()).unwrap();
    let (init, mut reply) = (swap_header(encode_request(InHeader::INIT, 0x0102, b"ab")), [0; 18]);
    assert_eq!(fs.requests.request(&init, &mut reply, default_timeout()), Ok(18));
    assert_eq!(reply, *b"\0\0\0\x12\0\0\0\0\0\0\0\0\0\0\x01\x02ba");

    let request = create_buffer(&fixture, &swap_header(encode_read(2, 4096_u32.swap_bytes())));
    let rejected =
        fs.requests.submit(Transaction { request, reply: create_buffer(&fixture, &[0; 16]) });
    assert_eq!(rejected.unwrap_err().error, Error::BufferTooSmall { needed: 4112 });
    fixture.device.assert_no_violations();

    // As `virtiofsd` answers on a little-endian host.
    let enomem = |request: &[u8]| {
        let error = Le32::new(12_u32.wrapping_neg());
        Some(
            [
                OutHeader { len: Le32::new(16), error, ..Default::default() }.as_bytes()[..8]
                    .to_vec(),
                request[8..16].to_vec(),
            ]
            .concat(),
        )
    };
    fixture.device.with(|host| host.set_server(enomem));
    assert_eq!(
        fs.requests.request(&init, &mut reply, default_timeout()),
        Err(Error::ReplyByteOrder)
    );
}

#[test]
fn each_request_queue_outlives_the_others() {
    let fixture = Fixture::mmio(FsDevice::new([b't'; 36], serve_request).with_queues(3));
    let (fs, others): (Fs, _) = Fs::with_queues(
        fixture.transport(),
        fixture.machine.platform(),
        Options::new(),
        u16::MAX >> 8,
    )
    .unwrap();
    assert_eq!(fs.tag().unwrap().as_bytes(), [b't'; 36]);
    let Fs { requests, hiprio } = fs;
    drop(hiprio);
    let mut queue_count = 0;
    for mut queue in [requests].into_iter().chain(others) {
        queue_count += 1;
        let (request, mut reply) = (encode_request(InHeader::INIT, queue_count, b"body"), [0; 20]);
        assert_eq!(queue.request(&request, &mut reply, expire_after(100)), Ok(20));
        assert_eq!(reply[..], serve_request(&request).unwrap());
    }
    assert_eq!(queue_count, 3);
    fixture.device.assert_no_violations();

    let fixture = Fixture::mmio(create_device().with_queues(0));
    assert_matches!(
        Fs::new(fixture.transport(), fixture.machine.platform()),
        Err(Error::BadConfig(36))
    );
}
