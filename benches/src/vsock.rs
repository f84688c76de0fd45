//! Whole socket drivers, ours and that of `virtio-drivers`, with one connection on one device.
//!
//! Packets arrive 8 at a time, which is all that the peer's queue holds, and we keep our default
//! buffers. The device writes headers and moves no payload, and its time is not taken off.

use std::hint::black_box;
use std::time::Instant;

use virtio_drivers::device::socket::{
    ConnectionInfo, VirtIOSocket, VsockAddr, VsockConnectionManager,
};
use virtq::vsock::{Address, Cid, Port, Stream, VsockOptions};
use virtq::wire::Le32;
use virtq::wire::vsock::Header;
use virtq::{DeviceType, Vsock};
use virtq_timing::Run;

use crate::drivers::{Identity, peer_name, with_ram};
use crate::null_device::{NullDevice, RECEIVE, TRANSMIT};
use crate::ram::{Pages, Ram, pointer};
use crate::row::Row;

const BATCH: usize = 8;
const WINDOW: usize = 64 << 10;
const BUFFER: usize = size_of::<Header>() + 4096;
const HOST: VsockAddr = VsockAddr { cid: 2, port: 1 };
const PEER_PORT: u32 = 1024;

#[derive(Clone, Copy)]
enum Path {
    Send,
    SendCopy,
    /// Reads this many packets' bytes at a time.
    Receive(usize),
}

#[rustfmt::skip]
pub fn rows() -> Vec<Row> {
    vec![
        // The peer waits for each packet that it sends, so both have one in flight.
        row::<Raw>("vsock/send/64/single", 1.0, Path::Send, 64),
        row::<Raw>("vsock/send/64/copy", 1.0, Path::SendCopy, 64),
        row::<Raw>("vsock/send/4096/copy", 1.25, Path::SendCopy, 4096),
        row::<Managed>("vsock/receive/64", 2.0, Path::Receive(BATCH), 64),
        row::<Managed>("vsock/receive/4096", 2.0, Path::Receive(BATCH), 4096),
        row::<Managed>("vsock/receive/64/single", 1.0, Path::Receive(1), 64),
        row::<Managed>("vsock/receive/4096/single", 1.0, Path::Receive(1), 4096),
        // The peer's lower layer, which holds no bytes for a slow reader or another connection.
        row::<Raw>("vsock/receive-raw/64", 1.0, Path::Receive(BATCH), 64),
        row::<Raw>("vsock/receive-raw/4096", 1.0, Path::Receive(BATCH), 4096),
    ]
}

fn row<P: Driver>(name: &'static str, target: f64, path: Path, len: usize) -> Row {
    let peer = peer_name(matches!(path, Path::SendCopy));
    Row::new(name, target, move || {
        vec![("virtq", run::<Ours>(path, len)), (peer, run::<P>(path, len))]
    })
}

trait Driver: 'static {
    /// Asks for a connection, and gives the guest's end of it.
    fn new(device: NullDevice, ram: &Ram) -> (Self, Address)
    where
        Self: Sized;

    /// Takes the control packet that has come.
    fn poll(&mut self);

    fn send_slice(&mut self, data: &[u8]);

    /// Sends a packet as long as `data`, and writes only its first word.
    #[inline(always)]
    fn send_in_place(&mut self, data: &mut [u8], number: u64) {
        data[..8].copy_from_slice(&number.to_le_bytes());
        self.send_slice(data);
    }

    /// Sends a copy of `data`.
    #[inline(always)]
    fn send_copy(&mut self, data: &[u8], staging: &mut [u8]) {
        staging.copy_from_slice(data);
        self.send_slice(staging);
    }

    /// Copies the payloads of `count` packets, keeps the host in credit, and gives their length.
    fn receive(&mut self, data: &mut [u8], count: usize) -> usize;
}

/// Fills `count` receive buffers.
#[inline(never)]
fn arrive(device: &NullDevice, count: usize, header: &Header) {
    let written = size_of::<Header>() + header.len.get() as usize;
    // SAFETY: both drivers post single buffers that hold a header, in the table that they gave.
    let arrived = device.complete(RECEIVE, count, written, |table, head| unsafe {
        pointer::<Header>((*table.add(head.into())).addr.get()).write_unaligned(*header);
    });
    assert_eq!(arrived, count);
}

fn run<D: Driver>(path: Path, len: usize) -> Run {
    let (ram, device) = (Ram::new(1), NullDevice::new(DeviceType::VSOCK, true));
    let (driver, guest) = D::new(device.clone(), &ram);
    let count = if let Path::Receive(count) = path { count } else { 1 };
    let (mut parts, mut sent) =
        ((driver, [count * len, len].map(|len| ram.take_pages(len))), 0_u32);
    let mut op = Header::RESPONSE;
    Box::new(move |packets| {
        let ((driver, buffers), mut bytes) = (&mut parts, 0);
        let [data, staging] = buffers.each_mut().map(Pages::as_mut_slice);
        // There is credit for the whole run.
        let (buf_alloc, fwd_cnt) = (Le32::new(u32::MAX), Le32::new(sent));
        let header =
            |op| Header { buf_alloc, fwd_cnt, ..Header::new(Address::host(Port(1)), guest, op) };
        arrive(&device, 1, &header(std::mem::replace(&mut op, Header::CREDIT_UPDATE)));
        driver.poll();
        let packet = Header { len: Le32::new(len as u32), ..header(Header::RW) };

        let (sent_before, start) = (device.completed_count(TRANSMIT), Instant::now());
        match path {
            Path::Send => (0..packets as u64).for_each(|number| driver.send_in_place(data, number)),
            Path::SendCopy => (0..packets).for_each(|_| driver.send_copy(black_box(data), staging)),
            Path::Receive(_) => (0..packets / BATCH).for_each(|_| {
                arrive(&device, BATCH, &packet);
                (0..BATCH / count).for_each(|_| bytes += driver.receive(black_box(data), count));
            }),
        }
        let elapsed = start.elapsed();
        let completed = device.completed_count(TRANSMIT).wrapping_sub(sent_before);
        if let Path::Receive(_) = path {
            assert_eq!(bytes, packets * len);
            assert!(usize::from(completed).abs_diff(bytes / (WINDOW / 2)) <= 1, "credit updates");
        } else {
            assert_eq!(completed, packets as u16);
            sent = sent.wrapping_add((packets * len) as u32);
        }
        elapsed
    })
}

struct Ours(Vsock, Stream);

impl Driver for Ours {
    fn new(device: NullDevice, ram: &Ram) -> (Self, Address) {
        let options = VsockOptions::new().window(WINDOW as u32);
        let vsock = Vsock::with_options(device, ram.clone(), options).unwrap();
        let stream = vsock.start_connect(Address::host(Port(HOST.port))).unwrap();
        let guest = Address { cid: vsock.cid(), port: stream.port() };
        (Self(vsock, stream), guest)
    }

    fn poll(&mut self) {
        self.0.poll().unwrap();
    }

    #[inline(never)]
    fn send_slice(&mut self, data: &[u8]) {
        assert!(self.1.output.try_write(data).unwrap() == Some(data.len()));
    }

    #[inline(never)]
    fn send_in_place(&mut self, data: &mut [u8], number: u64) {
        let mut pending = Some(number);
        let sent = self.1.output.try_write_with(|packet| {
            let Some(number) = pending.take() else { return 0 };
            packet[..8].copy_from_slice(&number.to_le_bytes());
            data.len()
        });
        assert!(sent.unwrap() == Some(data.len()));
    }

    /// The driver makes the copy.
    #[inline(always)]
    fn send_copy(&mut self, data: &[u8], _: &mut [u8]) {
        self.send_slice(data);
    }

    #[inline(never)]
    fn receive(&mut self, data: &mut [u8], _: usize) -> usize {
        self.1.input.try_read(data).unwrap().unwrap()
    }
}

type Socket = VirtIOSocket<Identity, NullDevice, BUFFER>;

fn socket(device: NullDevice, ram: &Ram) -> (Socket, Address) {
    let socket: Socket = with_ram(ram, || VirtIOSocket::new(device)).unwrap();
    let guest = Address { cid: Cid(socket.guest_cid() as u32), port: Port(PEER_PORT) };
    (socket, guest)
}

/// The peer leaves credit updates to its caller, who sends them as often as ours does.
#[derive(Default)]
struct Unannounced(usize);

impl Unannounced {
    #[inline(always)]
    fn is_due_after(&mut self, len: usize) -> bool {
        self.0 = if self.0 + len < WINDOW / 2 { self.0 + len } else { 0 };
        self.0 == 0
    }
}

/// The peer's layer that, like ours, has connections with a buffer each.
struct Managed(VsockConnectionManager<Identity, NullDevice, BUFFER>, Unannounced);

impl Driver for Managed {
    fn new(device: NullDevice, ram: &Ram) -> (Self, Address) {
        let (socket, guest) = socket(device, ram);
        let mut manager = VsockConnectionManager::new_with_capacity(socket, WINDOW as u32);
        manager.connect(HOST, PEER_PORT).unwrap();
        (Self(manager, Unannounced::default()), guest)
    }

    #[inline(always)]
    fn poll(&mut self) {
        self.0.poll().unwrap().unwrap();
    }

    fn send_slice(&mut self, data: &[u8]) {
        self.0.send(HOST, PEER_PORT, data).unwrap();
    }

    #[inline(never)]
    fn receive(&mut self, data: &mut [u8], count: usize) -> usize {
        (0..count).for_each(|_| self.poll());
        let len = self.0.recv(HOST, PEER_PORT, data).unwrap();
        if self.1.is_due_after(len) {
            self.0.update_credit(HOST, PEER_PORT).unwrap();
        }
        len
    }
}

struct Raw(Socket, ConnectionInfo, Unannounced);

impl Raw {
    #[inline(always)]
    fn take(&mut self, data: &mut [u8]) -> usize {
        let (Self(socket, info, _), mut len) = (self, 0);
        let cid = socket.guest_cid();
        let polled = socket.poll(|event, payload| {
            assert!(event.matches_connection(info, cid));
            info.update_for_event(&event);
            len = payload.len();
            data[..len].copy_from_slice(payload);
            Ok(None)
        });
        polled.map(|_| len).unwrap()
    }
}

impl Driver for Raw {
    fn new(device: NullDevice, ram: &Ram) -> (Self, Address) {
        let ((mut socket, guest), mut info) =
            (socket(device, ram), ConnectionInfo::new(HOST, PEER_PORT));
        info.buf_alloc = WINDOW as u32;
        socket.connect(&info).unwrap();
        (Self(socket, info, Unannounced::default()), guest)
    }

    fn poll(&mut self) {
        self.take(&mut []);
    }

    #[inline(never)]
    fn send_slice(&mut self, data: &[u8]) {
        self.0.send(data, &mut self.1).unwrap();
    }

    #[inline(never)]
    fn receive(&mut self, data: &mut [u8], count: usize) -> usize {
        let len = (0..count).fold(0, |len, _| len + self.take(&mut data[len..]));
        self.1.done_forwarding(len);
        if self.2.is_due_after(len) {
            self.0.credit_update(&self.1).unwrap();
        }
        len
    }
}
