//! The valid requests of each device type, with one buffer for each field, as Linux sends them.
//!
//! Unless `allow_writes` is set, a storage request names a sector or an inode made of [`FILLER`]. The
//! device parses and dispatches it, and it then fails, so no stored data enters guest memory.

use virtq::wire::Le32;
use virtq::wire::vsock::{self, Address, Cid, Port};
use zerocopy::IntoBytes;

use super::buffer::{Buffer, FILLER};

type Requests = Vec<Vec<Buffer>>;

const FILLER_U64: u64 = u64::from_le_bytes([FILLER; 8]);

fn create_payload(len: usize) -> Buffer {
    Buffer::readable(&vec![FILLER; len])
}

fn encode_words(words: &[u32]) -> Buffer {
    Buffer::readable(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>())
}

/// `readable`, followed by writable buffers of `writable_lens`.
fn create_request(readable: impl Into<Vec<Buffer>>, writable_lens: &[u32]) -> Vec<Buffer> {
    readable.into().into_iter().chain(writable_lens.iter().copied().map(Buffer::writable)).collect()
}

/// A request that only gives the device space to write.
pub(super) fn build_receive(lens: &[u32]) -> Requests {
    vec![create_request([], lens)]
}

/// A read of one sector. Only the type is zero, since eight zero bytes could be misread as sector 0.
pub(super) fn build_block(allow_writes: bool) -> Requests {
    let mut header = [if allow_writes { 0 } else { FILLER }; 16];
    header[..4].fill(0);
    vec![create_request([Buffer::readable(&header)], &[512, 1])]
}

/// A frame of the minimum length, with no offloads.
pub(super) fn build_network_transmit() -> Requests {
    vec![vec![Buffer::readable(&[0; 12]), create_payload(60)]]
}

/// Bytes with no header: console output, or a balloon's page frame numbers, which are not in RAM.
pub(super) fn build_payload() -> Requests {
    vec![vec![create_payload(64)]]
}

/// The packets of one stream, from CID 3 to the host.
pub(super) fn build_vsock_transmit() -> Requests {
    let source = Address { cid: Cid(3), port: Port(1024) };
    let destination = Address::host(Port(FILLER_U64 as u32));
    let create_packet = |(op, len): (u16, usize)| {
        let mut header = vsock::Header::new(source, destination, op);
        (header.len, header.buf_alloc) = (Le32::new(len as u32), Le32::new(0x1_0000));
        let payload = (len != 0).then(|| create_payload(len));
        [Buffer::readable(header.as_bytes())].into_iter().chain(payload).collect()
    };
    use vsock::Header as Op;
    [(Op::REQUEST, 0), (Op::RW, 1), (Op::RW, 64), (Op::RW, 4096), (Op::CREDIT_REQUEST, 0)]
        .map(create_packet)
        .into()
}

/// Target 0, LUN 0, with flat space addressing.
const SCSI_LUN: [u8; 8] = [1, 0, 0x40, 0, 0, 0, 0, 0];

/// `VIRTIO_SCSI_T_AN_QUERY`, for no events.
pub(super) fn build_scsi_control() -> Requests {
    let query = [&1_u32.to_le_bytes()[..], &SCSI_LUN, &[0; 4]].concat();
    vec![create_request([Buffer::readable(&query)], &[5])]
}

/// INQUIRY, TEST UNIT READY, READ CAPACITY (10) and READ (16), with the default CDB and sense sizes.
pub(super) fn build_scsi_commands(allow_writes: bool) -> Requests {
    let create_command = |cdb: &[u8], writable_lens: &[u32]| {
        let mut header = [&SCSI_LUN[..], &[FILLER; 8], &[0; 3], cdb].concat();
        header.resize(19 + 32, FILLER);
        create_request([Buffer::readable(&header)], writable_lens)
    };
    let lba = if allow_writes { 0 } else { FILLER_U64 };
    let read = [&[0x88, 0][..], &lba.to_be_bytes(), &1_u32.to_be_bytes(), &[0; 2]].concat();
    let mut commands = vec![
        create_command(&[0x12, 0, 0, 0, 96, 0], &[108, 96]),
        create_command(&[0; 6], &[108]),
        create_command(&[0x25, 0, 0, 0, 0, 0, 0, 0, 0, 0], &[108, 8]),
        create_command(&read, &[108, 512]),
    ];
    // Some devices have only READ (10). Any 32-bit LBA may exist, so it has no safe form.
    let short_read = create_command(&[0x28, 0, 0, 0, 0, 0, 0, 0, 1, 0], &[108, 512]);
    commands.extend(allow_writes.then_some(short_read));
    commands
}

/// A `fuse_in_header` from root, its argument, and space for the reply.
fn create_fuse_request(opcode: u32, inode: u64, argument: Buffer, lens: &[u32]) -> Vec<Buffer> {
    let [len, opcode] = [40 + argument.len, opcode].map(u32::to_le_bytes);
    let header = [&len[..], &opcode, &[FILLER; 8], &inode.to_le_bytes(), &[0; 16]].concat();
    create_request([Buffer::readable(&header), argument], lens)
}

/// `FUSE_FORGET`, which has no reply.
pub(super) fn build_fuse_high_priority() -> Requests {
    vec![create_fuse_request(2, FILLER_U64, create_payload(8), &[])]
}

/// `FUSE_INIT` for protocol 7.31, `FUSE_GETATTR` and `FUSE_LOOKUP`.
pub(super) fn build_fuse_requests(allow_writes: bool) -> Requests {
    let inode = if allow_writes { 1 } else { FILLER_U64 };
    vec![
        create_fuse_request(26, 0, encode_words(&[7, 31, 0, 0]), &[16, 64]),
        create_fuse_request(3, inode, encode_words(&[0; 4]), &[16, 104]),
        create_fuse_request(1, inode, Buffer::readable(b"virtq\0"), &[16, 128]),
    ]
}

/// `PCM_INFO`, `PCM_SET_PARAMS` (16-bit stereo at 48 kHz), `PCM_PREPARE` and `PCM_RELEASE`, of stream 0.
pub(super) fn build_sound_control() -> Requests {
    let format = u32::from_le_bytes([2, 5, 7, 0]);
    vec![
        create_request([encode_words(&[0x100, 0, 1, 32])], &[4, 32]),
        create_request([encode_words(&[0x101, 0, 4096, 1024, 0, format])], &[4]),
        create_request([encode_words(&[0x102, 0])], &[4]),
        create_request([encode_words(&[0x103, 0])], &[4]),
    ]
}

/// One period for stream 0.
pub(super) fn build_sound_transmit() -> Requests {
    vec![create_request([encode_words(&[0]), create_payload(1024)], &[8])]
}

/// One period from stream 1.
pub(super) fn build_sound_receive() -> Requests {
    vec![create_request([encode_words(&[1])], &[1024, 8])]
}

/// `REQ_CFG`, and `REQ_CLOCK_CAP` and `REQ_READ` of clock 0.
pub(super) fn build_rtc_requests() -> Requests {
    [&[0x1000, 0][..], &[0x1001, 0, 0, 0], &[0x0001, 0, 0, 0]]
        .map(|words| create_request([encode_words(words)], &[16]))
        .into()
}

/// One statistic, `VIRTIO_BALLOON_S_MEMFREE`.
pub(super) fn build_balloon_statistics() -> Requests {
    vec![vec![Buffer::readable(&[&4_u16.to_le_bytes()[..], &[FILLER; 8]].concat())]]
}
