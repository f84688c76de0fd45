//! A block back end with split rings that shares no code with the emulator, and injects the faults that a test selects.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vhost::vhost_user::message::FrontendReq as Message;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

pub const DISK_LEN: usize = 1 << 20;

/// Indirect tables, protocol features and `VERSION_1`.
const FEATURES: u64 = 1 << 28 | 1 << 30 | 1 << 32;
/// It can offer packed rings, but not serve them.
pub const PACKED: u64 = 1 << 34;
/// `REPLY_ACK` and `CONFIG`.
const PROTOCOL_FEATURES: u64 = 1 << 3 | 1 << 9;

const NEXT: u64 = 1;
const WRITE: u64 = 2;
const INDIRECT: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Sends nothing more on this connection.
    Stall,
    /// Sends nothing more on any connection.
    StallAll,
    Close,
    /// Closes, and stops listening.
    Exit,
    /// Closes, and listens on a new socket.
    Restart,
    /// Replies with a failure; in a ring, signals the error descriptor and goes no further.
    Refuse,
    /// Replies with bytes that are no message; in a ring, completes an id that is not in flight.
    InvalidReply,
    /// Sends half a reply; in a ring, completes the request with a length of 0.
    PartialReply,
    /// Continues without a reply.
    NoReply,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behavior {
    Conforming,
    /// Offers these features too.
    Offers(u64),
    /// Lacks protocol features, as the first back ends did.
    NoProtocolFeatures,
    /// Replies to `GET_CONFIG` with an error: a payload of this many zeroes.
    ConfigError(usize),
    /// Takes a request, and replies to `GET_VRING_BASE` with it still in flight. If `completes`, it
    /// executes the request some time after that.
    StopsEarly {
        completes: bool,
    },
    AtMessage(Message, Action),
    AtRequest(Action),
    /// Acts on a chain that loops, where it would have refused.
    AtLoop(Action),
    /// After each request it starts a chain at every descriptor, takes the first buffer for the
    /// header whatever its flags, and writes unless all is as a read should be.
    Unvalidated,
    /// Ends the session with `Exit` on an empty buffer and with `Stall` on a head out of range.
    /// From index 0x8000 on, it writes one byte past each request.
    Planted,
    /// Signals an error unless a request's first buffer is exactly its header, no table follows that,
    /// and the queue has at most 128 entries.
    Restrictive,
}

#[derive(Default)]
pub struct Record {
    pub disk: Vec<u8>,
    /// The type of each request.
    pub types: Vec<u64>,
    pub bases: Vec<u64>,
}

pub struct MockBackEnd {
    pub record: Arc<Mutex<Record>>,
    ended: Arc<AtomicBool>,
}

/// Its first sector is also valid as the header of a write to sector 2.
pub fn create_disk() -> Vec<u8> {
    let mut disk = vec![0; DISK_LEN];
    fastrand::Rng::with_seed(1).fill(&mut disk);
    disk[..16].copy_from_slice(&(2_u128 << 64 | 1).to_le_bytes());
    disk
}

impl MockBackEnd {
    pub fn start(path: &Path, behavior: Behavior) -> Self {
        let record = Arc::new(Mutex::new(Record { disk: create_disk(), ..Record::default() }));
        let mock = Self { record: Arc::clone(&record), ended: Arc::default() };
        let (path, ended) = (path.to_owned(), Arc::clone(&mock.ended));
        let mut listener = UnixListener::bind(&path).unwrap();
        thread::spawn(move || {
            let (mut stalled, mut stalls_all) = (Vec::new(), false);
            while !ended.load(Relaxed) {
                if !is_ready([PollFd::new(&listener, PollFlags::IN)])[0] {
                    continue;
                }
                let stream = listener.accept().unwrap().0;
                let mut session = Session::new(stream, behavior, Arc::clone(&record));
                match if stalls_all { Action::StallAll } else { session.run() } {
                    action @ (Action::Stall | Action::StallAll) => {
                        stalls_all = action == Action::StallAll;
                        stalled.push(session);
                    }
                    Action::Exit => return,
                    Action::Restart => {
                        let fresh = path.with_extension("new");
                        listener = UnixListener::bind(&fresh).unwrap();
                        fs::rename(fresh, &path).unwrap();
                    }
                    _ => {}
                }
            }
        });
        mock
    }
}

impl Drop for MockBackEnd {
    fn drop(&mut self) {
        self.ended.store(true, Relaxed);
    }
}

/// Serves one connection, and returns the action that ends it.
pub fn serve_connection(stream: &UnixStream, behavior: Behavior) -> Action {
    let record = Arc::new(Mutex::new(Record { disk: create_disk(), ..Record::default() }));
    Session::new(stream.try_clone().unwrap(), behavior, record).run()
}

fn is_ready<const N: usize>(mut fds: [PollFd<'_>; N]) -> [bool; N] {
    poll(&mut fds, Some(&Timespec { tv_sec: 0, tv_nsec: 50_000_000 })).ok();
    fds.map(|fd| !fd.revents().is_empty())
}

#[derive(Clone, Copy)]
struct Segment {
    address: u64,
    len: u64,
    writable: bool,
}

struct Session {
    stream: UnixStream,
    behavior: Behavior,
    record: Arc<Mutex<Record>>,
    /// Guest memory, and its guest address, length and user address.
    memory: Option<(File, [u64; 3])>,
    /// The guest addresses of the descriptors, the used ring and the available ring.
    areas: [u64; 3],
    size: u64,
    next: u16,
    kick: Option<File>,
    call: Option<File>,
    error: Option<File>,
}

impl Session {
    fn new(stream: UnixStream, behavior: Behavior, record: Arc<Mutex<Record>>) -> Self {
        let (memory, areas, size, next, kick, call, error) = Default::default();
        Self { stream, behavior, record, memory, areas, size, next, kick, call, error }
    }

    /// Returns the action that ends the session.
    fn run(&mut self) -> Action {
        loop {
            let stream = PollFd::new(&self.stream, PollFlags::IN);
            let kick = self.kick.as_ref().map(|kick| PollFd::new(kick, PollFlags::IN));
            let outcome = match is_ready([kick.unwrap_or(stream.clone()), stream]) {
                [true, _] if self.kick.is_some() => self.serve(),
                [_, true] => self.handle_message(),
                _ => Ok(()),
            };
            if let Err(action) = outcome {
                return action;
            }
        }
    }

    fn handle_message(&mut self) -> Result<(), Action> {
        let mut header = [0; 12];
        let Ok((12, file)) = self.stream.recv_with_fd(&mut header) else {
            return Err(Action::Close);
        };
        let read_u32 = |bytes: &[u8], offset: usize| {
            u32::from_ne_bytes(bytes[offset..offset + 4].try_into().unwrap())
        };
        let mut body = vec![0; read_u32(&header, 8) as usize];
        self.stream.read_exact(&mut body).map_err(|_| Action::Close)?;
        let read_u64 =
            |offset: usize| u64::from_ne_bytes(body[offset..offset + 8].try_into().unwrap());
        let encode_u64 = |value: u64| Some(value.to_ne_bytes().to_vec());

        let message = Message::try_from(read_u32(&header, 0)).unwrap();
        let mut reply = None;
        match message {
            Message::GET_FEATURES => {
                reply = encode_u64(match self.behavior {
                    Behavior::Offers(more) => FEATURES | more,
                    Behavior::NoProtocolFeatures => FEATURES & !(1 << 30),
                    _ => FEATURES,
                });
            }
            Message::GET_PROTOCOL_FEATURES => reply = encode_u64(PROTOCOL_FEATURES),
            Message::GET_CONFIG if let Behavior::ConfigError(len) = self.behavior => {
                reply = Some(vec![0; len]);
            }
            Message::GET_CONFIG => {
                let sectors = (self.record.lock().unwrap().disk.len() as u64 / 512).to_le_bytes();
                let config = sectors.into_iter().chain([0; 256]).take(body.len() - 12);
                reply = Some(body[..12].iter().copied().chain(config).collect());
            }
            Message::SET_MEM_TABLE => {
                let file = file.unwrap();
                assert!(file.set_len(0).is_err(), "a back end could make the front end fault");
                self.memory = Some((file, [8, 16, 24].map(read_u64)));
            }
            Message::SET_VRING_NUM => self.size = read_u32(&body, 4).into(),
            Message::SET_VRING_BASE => {
                self.next = read_u32(&body, 4) as u16;
                self.record.lock().unwrap().bases.push(read_u32(&body, 4).into());
            }
            Message::SET_VRING_ADDR => {
                let [guest, _, user] = self.memory.as_ref().unwrap().1;
                self.areas = [8, 16, 24]
                    .map(|offset| read_u64(offset).wrapping_sub(user).wrapping_add(guest));
            }
            Message::SET_VRING_KICK => self.kick = file,
            Message::SET_VRING_CALL => self.call = file,
            Message::SET_VRING_ERR => self.error = file,
            Message::GET_VRING_BASE => {
                let in_flight = u32::from(matches!(self.behavior, Behavior::StopsEarly { .. }));
                let state = [read_u32(&body, 0), u32::from(self.next) + in_flight];
                (self.kick, reply) = (None, Some(state.map(u32::to_ne_bytes).concat()));
            }
            _ => {}
        }
        let needs_reply = read_u32(&header, 4) & 8 != 0;
        let Some(reply) = reply.or(encode_u64(0).filter(|_| needs_reply)) else { return Ok(()) };
        let header = [read_u32(&header, 0), 5, reply.len() as u32].map(u32::to_ne_bytes);
        let mut bytes = [header.concat(), reply].concat();
        match self.behavior {
            Behavior::AtMessage(target, action) if target == message => match action {
                Action::Refuse => bytes[12..].fill(1),
                Action::InvalidReply => bytes.fill(b'?'),
                Action::PartialReply => bytes.truncate(10),
                Action::NoReply => bytes.clear(),
                _ => return Err(action),
            },
            _ => {}
        }
        self.stream.write_all(&bytes).map_err(|_| Action::Close)?;
        if message == Message::GET_VRING_BASE
            && self.behavior == (Behavior::StopsEarly { completes: true })
        {
            thread::sleep(Duration::from_millis(100));
            self.behavior = Behavior::Conforming;
            self.serve()?;
        }
        Ok(())
    }

    fn serve(&mut self) -> Result<(), Action> {
        self.kick.as_ref().map(|mut kick| kick.read_exact(&mut [0; 8]));
        let [_, used, available] = self.areas;
        let mut budget = self.size;
        while self.read_integer(available + 2, 2).is_some_and(|index| index as u16 != self.next)
            && budget != 0
        {
            let slot = u64::from(self.next) % self.size;
            let mut head = self.read_integer(available + 4 + 2 * slot, 2).unwrap();
            let (chain, chain_end) = self.walk_chain(head);
            let action = match (self.behavior, chain_end) {
                (Behavior::AtRequest(action), _) | (Behavior::AtLoop(action), ChainEnd::Loop) => {
                    Some(action)
                }
                (Behavior::StopsEarly { .. }, _) => Some(Action::NoReply),
                (Behavior::Planted, _) if head >= self.size => Some(Action::Stall),
                (Behavior::Planted, _) if chain.iter().any(|segment| segment.len == 0) => {
                    Some(Action::Exit)
                }
                (Behavior::Restrictive, ChainEnd::Valid)
                    if chain[0].len != 16 || self.size > 128 || self.has_indirect_tail(head) =>
                {
                    Some(Action::Refuse)
                }
                (Behavior::Unvalidated, _) | (_, ChainEnd::Valid) => None,
                _ => Some(Action::Refuse),
            };
            let len = match action {
                None => self.execute(&chain).unwrap_or(0),
                Some(Action::PartialReply) => 0,
                Some(Action::InvalidReply) => {
                    head = 0xffff;
                    1
                }
                Some(Action::NoReply) => return Ok(()),
                Some(Action::Refuse) => {
                    self.kick = None;
                    signal(&self.error);
                    return Ok(());
                }
                Some(action) => return Err(action),
            };
            if self.behavior == Behavior::Unvalidated {
                for head in 0..self.size.min(64) {
                    self.execute(&self.walk_chain(head).0);
                }
            }
            if let (Behavior::Planted, 0x8000.., Some(last)) =
                (self.behavior, self.next, chain.last())
            {
                self.write(last.address.wrapping_add(last.len), &[0xff]);
            }
            (self.next, budget) = (self.next.wrapping_add(1), budget - 1);
            self.write(used + 4 + 8 * slot, &(len << 32 | head).to_le_bytes());
            self.write(used + 2, &self.next.to_le_bytes());
            signal(&self.call);
        }
        Ok(())
    }

    /// As much of a chain as can be followed. Indices wrap around, as they do with a mask and no bounds check.
    fn walk_chain(&self, head: u64) -> (Vec<Segment>, ChainEnd) {
        let (mut table, mut entries, mut index) = (self.areas[0], self.size, head);
        let mut chain = Vec::new();
        for _ in 0..100 {
            let entry_address = table.wrapping_add(16 * (index % entries));
            let (Some(address), Some(rest)) = (
                self.read_integer(entry_address, 8),
                self.read_integer(entry_address.wrapping_add(8), 8),
            ) else {
                return (chain, ChainEnd::Outside);
            };
            let (len, flags) = (rest & 0xffff_ffff, rest >> 32);
            if flags & INDIRECT != 0 && len < 16 {
                return (chain, ChainEnd::Outside);
            } else if flags & INDIRECT != 0 {
                (table, entries, index) = (address, len / 16, 0);
                continue;
            }
            chain.push(Segment { address, len, writable: flags & WRITE != 0 });
            if flags & NEXT == 0 {
                return (chain, ChainEnd::Valid);
            }
            index = rest >> 48;
        }
        (chain, ChainEnd::Loop)
    }

    fn has_indirect_tail(&self, head: u64) -> bool {
        let read_flags_and_next = |index: u64| {
            self.read_integer(self.areas[0] + 16 * (index % self.size) + 12, 4).unwrap_or(0)
        };
        let first = read_flags_and_next(head);
        first & NEXT != 0 && read_flags_and_next(first >> 16) & INDIRECT != 0
    }

    /// Returns the used length. Its one check is that the sectors are on the disk.
    fn execute(&self, chain: &[Segment]) -> Option<u64> {
        let (first, last) = (chain.first()?, chain.last()?);
        let gathered = chain.iter().flat_map(|segment| {
            (0..segment.len).map(|offset| segment.address.wrapping_add(offset))
        });
        let header = match self.behavior {
            Behavior::Unvalidated => self.read(first.address, 16)?,
            _ => gathered
                .take(16)
                .map(|offset| Some(self.read(offset, 1)?[0]))
                .collect::<Option<_>>()?,
        };
        let header = u128::from_le_bytes(header.try_into().ok()?);
        let (kind, sector) = (u64::from(header as u32), (header >> 64) as u64);
        let is_write = kind != 0
            || (self.behavior == Behavior::Unvalidated
                && chain.get(1).is_some_and(|data| !data.writable));

        let mut record = self.record.lock().unwrap();
        record.types.push(kind);
        let mut rest = record.disk.get_mut(sector.wrapping_mul(512) as usize..).unwrap_or_default();
        let status = u8::from(rest.is_empty());
        for segment in chain[1..].iter().filter(|segment| segment.writable || is_write) {
            let bytes;
            (bytes, rest) = rest.split_at_mut(rest.len().min(segment.len as usize));
            match is_write {
                true => bytes.copy_from_slice(&self.read(segment.address, bytes.len())?),
                false => self.write(segment.address, bytes),
            }
        }
        if last.writable && last.len != 0 {
            self.write(last.address.wrapping_add(last.len - 1), &[status]);
        }
        Some(
            chain.iter().filter(|segment| segment.writable).map(|segment| segment.len).sum::<u64>()
                & 0xffff_ffff,
        )
    }

    fn translate(&self, address: u64, len: usize) -> Option<(&File, u64)> {
        let (file, [start, size, _]) = self.memory.as_ref()?;
        let offset = address.checked_sub(*start)?;
        (offset.checked_add(len as u64)? <= *size).then_some((file, offset))
    }

    fn read(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        let ((file, offset), mut bytes) = (self.translate(address, len)?, vec![0; len]);
        file.read_exact_at(&mut bytes, offset).unwrap();
        Some(bytes)
    }

    /// Reads twice and until both agree, since a copy by the kernel can tear.
    fn read_integer(&self, address: u64, len: usize) -> Option<u64> {
        loop {
            let bytes = self.read(address, len)?;
            if self.read(address, len)? == bytes {
                return Some(bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)));
            }
        }
    }

    fn write(&self, address: u64, bytes: &[u8]) {
        if let Some((file, offset)) = self.translate(address, bytes.len()) {
            file.write_all_at(bytes, offset).unwrap();
        }
    }
}

#[derive(Clone, Copy)]
enum ChainEnd {
    Valid,
    Loop,
    Outside,
}

fn signal(descriptor: &Option<File>) {
    descriptor.as_ref().unwrap().write_all(&1_u64.to_ne_bytes()).unwrap();
}
