//! A front end and a block driver that write raw bytes, and so can break any rule.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{MemfdFlags, memfd_create};
pub use vhost::vhost_user::message::FrontendReq::{self, *};
use virtq::wire::RingFormat::{self, Packed, Split};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use super::TIMEOUT;

pub const MEMORY_LEN: u64 = 0x8000;
pub const QUEUE_SIZE: u16 = 8;

/// The memory's guest address, and its address in the front end.
const GUEST: u64 = 1 << 32;
const USER: u64 = 0x7000_0000;

// Offsets in the memory. The descriptors are at 0.
pub const DRIVER: u64 = 0x1000;
pub const DEVICE: u64 = 0x2000;
const HEADER: u64 = 0x3000;
const STATUS: u64 = 0x3100;
const DATA: u64 = 0x4000;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;

pub struct RawFrontEnd {
    pub stream: UnixStream,
    pub memory: File,
    pub kick: File,
    pub call: File,
    pub error: File,
    format: RingFormat,
    queue: u32,
    /// The chains offered so far if split, and the descriptors if packed.
    pub offered: u16,
}

pub fn create_memory(len: u64) -> File {
    let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    file
}

pub fn encode_message(request: u32, body: &[u8]) -> Vec<u8> {
    // Version 1, and with NEED_REPLY.
    [[request, 9, body.len() as u32].as_bytes(), body].concat()
}

/// The body of `SET_MEM_TABLE`. Each region is an offset from the first, and a length.
pub fn encode_memory_table(regions: &[(u64, u64)]) -> Vec<u8> {
    let regions: Vec<_> =
        regions.iter().map(|(offset, len)| [GUEST + offset, *len, USER + offset, 0]).collect();
    [[regions.len() as u32, 0].as_bytes(), regions.as_bytes()].concat()
}

/// Waits for a signal, and consumes it.
#[track_caller]
pub fn wait_for_signal(mut file: &File) {
    let timeout = Timespec::try_from(TIMEOUT).unwrap();
    assert_eq!(poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&timeout)), Ok(1), "no signal");
    file.read_exact(&mut [0; 8]).unwrap();
}

impl RawFrontEnd {
    /// Connects, negotiates features and shares its memory.
    pub fn connect(path: &Path, format: RingFormat) -> Self {
        Self::connect_queue(path, format, 0)
    }

    /// As [`connect`](Self::connect), with its one ring as this queue.
    pub fn connect_queue(path: &Path, format: RingFormat, queue: u32) -> Self {
        let front_end = Self::open(path, format, queue);
        front_end.negotiate();
        front_end
    }

    /// Sends only what QEMU does before the driver sets DRIVER_OK.
    pub fn connect_without_features(path: &Path) -> Self {
        let front_end = Self::open(path, Split, 0);
        front_end.negotiate_protocol();
        front_end.send_acked(SET_VRING_CALL, 0_u64.as_bytes(), &[&front_end.call]);
        front_end
    }

    fn open(path: &Path, format: RingFormat, queue: u32) -> Self {
        let (stream, memory) = (UnixStream::connect(path).unwrap(), create_memory(MEMORY_LEN));
        let [kick, call, error] =
            [(); 3].map(|()| eventfd(0, EventfdFlags::CLOEXEC).unwrap().into());
        Self { stream, memory, kick, call, error, format, queue, offered: 0 }
    }

    /// Shares the same memory with another server.
    pub fn reconnect(&mut self, path: &Path) {
        self.stream = UnixStream::connect(path).unwrap();
        self.negotiate();
    }

    fn negotiate_protocol(&self) {
        self.stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        self.send_request(GET_FEATURES, &[], &[]).unwrap();
        // REPLY_ACK, BACKEND_REQ, CONFIG, RESET_DEVICE and CONFIGURE_MEM_SLOTS.
        self.send_acked(SET_PROTOCOL_FEATURES, 0xa228u64.as_bytes(), &[]);
    }

    fn negotiate(&self) {
        self.negotiate_protocol();
        // As QEMU does for a network, before the features.
        self.set_enabled(true);
        self.set_features();
        self.send_acked(SET_MEM_TABLE, &encode_memory_table(&[(0, MEMORY_LEN)]), &[&self.memory]);
        self.send_acked(SET_VRING_CALL, u64::from(self.queue).as_bytes(), &[&self.call]);
        self.send_acked(SET_VRING_ERR, u64::from(self.queue).as_bytes(), &[&self.error]);
    }

    pub fn set_features(&self) {
        // FLUSH, for the disk's queue. On a network device this bit has a dependency.
        let flush = u64::from(self.queue == 0) << 9;
        let features = flush | 1 << 30 | 1 << 32 | u64::from(self.format == Packed) << 34;
        self.send_acked(SET_FEATURES, features.as_bytes(), &[]);
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.send_acked(SET_VRING_ENABLE, [self.queue, is_enabled.into()].as_bytes(), &[]);
    }

    /// Starts another queue, whose ring stays empty.
    pub fn start_idle_queue(&self, queue: u32) {
        let base = if self.format == Packed { 0x8000_8000 } else { 0 };
        self.send_acked(SET_VRING_NUM, [queue, QUEUE_SIZE.into()].as_bytes(), &[]);
        self.send_acked(SET_VRING_BASE, [queue, base].as_bytes(), &[]);
        let areas = [queue.into(), USER + 0x7000, USER + 0x7200, USER + 0x7100, 0];
        self.send_acked(SET_VRING_ADDR, areas.as_bytes(), &[]);
        self.send_acked(SET_VRING_KICK, (0x100 | u64::from(queue)).as_bytes(), &[]);
        self.send_acked(SET_VRING_ENABLE, [queue, 1].as_bytes(), &[]);
    }

    /// Connects and starts a new ring.
    pub fn with_running_ring(path: &Path, format: RingFormat) -> Self {
        let mut front_end = Self::connect(path, format);
        front_end.restart();
        front_end
    }

    /// Sends a message, and returns the eight bytes of its reply.
    pub fn send_request(
        &self,
        request: FrontendReq,
        body: &[u8],
        files: &[&File],
    ) -> io::Result<[u8; 8]> {
        let files: Vec<RawFd> = files.iter().map(|file| file.as_raw_fd()).collect();
        self.stream.send_with_fds(&[&encode_message(request.into(), body)[..]], &files)?;
        let mut reply = [0; 20];
        (&self.stream).read_exact(&mut reply)?;
        Ok(*reply.last_chunk().unwrap())
    }

    /// Sends a message that must be acknowledged with success.
    #[track_caller]
    pub fn send_acked(&self, request: FrontendReq, body: &[u8], files: &[&File]) {
        assert_eq!(self.send_request(request, body, files).unwrap(), [0; 8], "{request:?}");
    }

    /// Sends the ring's size, base and addresses, with its descriptors at this offset.
    pub fn configure_ring(&self, base: u32, descriptors: u64) {
        self.send_acked(SET_VRING_NUM, [self.queue, u32::from(QUEUE_SIZE)].as_bytes(), &[]);
        self.send_acked(SET_VRING_BASE, [self.queue, base].as_bytes(), &[]);
        let areas = [self.queue.into(), USER + descriptors, USER + DEVICE, USER + DRIVER, 0];
        self.send_acked(SET_VRING_ADDR, areas.as_bytes(), &[]);
    }

    pub fn start(&self, base: u32) {
        self.configure_ring(base, 0);
        self.send_acked(SET_VRING_KICK, u64::from(self.queue).as_bytes(), &[&self.kick]);
    }

    /// Starts a zeroed ring, as a guest does after a reset.
    pub fn restart(&mut self) {
        self.clear_ring();
        self.start(self.base());
    }

    pub fn clear_ring(&mut self) {
        self.write_memory(0, &[0; HEADER as usize]);
        self.offered = 0;
    }

    /// Stops the ring, and returns its base.
    pub fn stop(&self) -> u32 {
        let reply = self.send_request(GET_VRING_BASE, [self.queue, 0].as_bytes(), &[]).unwrap();
        u32::from_ne_bytes(*reply.last_chunk().unwrap())
    }

    /// The base of a ring that has completed all that was offered.
    pub fn base(&self) -> u32 {
        match self.format {
            Split => self.offered.into(),
            Packed => {
                let (slot, wrap) = (self.offered % QUEUE_SIZE, !(self.offered / QUEUE_SIZE) & 1);
                u32::from(wrap << 15 | slot) * 0x10001
            }
        }
    }

    pub fn write_memory(&self, offset: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, offset).unwrap();
    }

    pub fn read_memory<const N: usize>(&self, offset: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.memory.read_exact_at(&mut bytes, offset).unwrap();
        bytes
    }

    /// Offers a chain of offsets, lengths and flags.
    pub fn offer(&mut self, chain: &[(u64, u32, u16)]) {
        for (index, &(offset, len, flags)) in chain.iter().enumerate().rev() {
            let index = index as u16;
            let (slot, [first, last]) = match self.format {
                Split => (index, [flags, index + 1]),
                Packed => {
                    let position = self.offered + index;
                    let avail_flags = [1 << 7, 1 << 15][usize::from(position / QUEUE_SIZE % 2)];
                    (position % QUEUE_SIZE, [self.offered, flags | avail_flags])
                }
            };
            let start =
                [&(GUEST + offset).to_le_bytes()[..], &len.to_le_bytes(), &first.to_le_bytes()];
            self.write_memory(16 * u64::from(slot), &start.concat());
            self.write_memory(16 * u64::from(slot) + 14, &last.to_le_bytes());
        }
        if self.format == Split {
            // Every entry of the available ring names descriptor 0 already.
            self.offered = self.offered.wrapping_add(1);
            self.write_memory(DRIVER + 2, &self.offered.to_le_bytes());
        } else {
            self.offered += chain.len() as u16;
        }
    }

    /// Offers a request to fill `sector` with `byte`.
    pub fn offer_write(&mut self, sector: u64, byte: u8) {
        self.write_memory(HEADER, &[1, sector].map(u64::to_le_bytes).concat());
        self.write_memory(DATA, &[byte; 512]);
        self.write_memory(STATUS, &[0xff]);
        self.offer(&[(HEADER, 16, NEXT), (DATA, 512, NEXT), (STATUS, 1, WRITE)]);
    }

    pub fn kick(&self) {
        (&self.kick).write_all(1u64.as_bytes()).unwrap();
    }

    /// Waits for the request, and returns its status.
    #[track_caller]
    pub fn wait_for_completion(&self) -> u8 {
        wait_for_signal(&self.call);
        self.read_memory::<1>(STATUS)[0]
    }

    /// As [`wait_for_completion`](Self::wait_for_completion), where an interrupt may come before the completion. It leaves no
    /// interrupt pending.
    #[track_caller]
    pub fn wait_for_status(&self) -> u8 {
        let start = Instant::now();
        while self.read_memory(STATUS) == [0xff] {
            assert!(start.elapsed() < TIMEOUT, "the request has no status");
            thread::sleep(Duration::from_millis(1));
        }
        // The server replies only after the turn in which it signals.
        self.send_request(GET_FEATURES, &[], &[]).unwrap();
        self.wait_for_completion()
    }

    #[track_caller]
    pub fn write(&mut self, sector: u64, byte: u8) -> u8 {
        self.offer_write(sector, byte);
        self.kick();
        self.wait_for_completion()
    }
}
