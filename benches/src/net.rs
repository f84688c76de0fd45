//! Whole network drivers, ours and that of `virtio-drivers`, on one device with plain split rings.
//!
//! On the zero-copy path each driver touches a frame's first word and nothing more. The device's
//! own time, which is the same for both, is not taken off.

use std::hint::black_box;
use std::time::Instant;

use virtio_drivers::device::net::VirtIONetRaw;
use virtq::net::NetOptions;
use virtq::{DeviceType, Net, Options, Spin};
use virtq_timing::Run;

use crate::drivers::{Identity, peer_name, with_ram};
use crate::null_device::{NullDevice, RECEIVE, SIZE, TRANSMIT};
use crate::ram::{Pages, Ram, pointer};
use crate::row::Row;

const HEADER: usize = 12;
const BUFFER: usize = HEADER + 1518;

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Send,
    Receive,
    SendCopy,
    ReceiveCopy,
}

#[rustfmt::skip]
pub fn rows() -> Vec<Row> {
    vec![
        row("net/send/64/full", 2.5, Path::Send, 64, SIZE),
        row("net/send/1514/full", 2.0, Path::Send, 1514, SIZE),
        row("net/receive/64/full", 2.5, Path::Receive, 64, SIZE),
        row("net/receive/1514/full", 2.0, Path::Receive, 1514, SIZE),
        row("net/send/64/single", 1.5, Path::Send, 64, 1),
        row("net/send/1514/single", 1.0, Path::Send, 1514, 1),
        row("net/receive/64/single", 1.5, Path::Receive, 64, 1),
        row("net/receive/1514/single", 1.0, Path::Receive, 1514, 1),
        row("net/send/64/copy", 1.0, Path::SendCopy, 64, 1),
        row("net/send/1514/copy", 1.25, Path::SendCopy, 1514, 1),
        row("net/receive/64/copy", 1.0, Path::ReceiveCopy, 64, SIZE),
        row("net/receive/1514/copy", 1.0, Path::ReceiveCopy, 1514, SIZE),
    ]
}

fn row(name: &'static str, target: f64, path: Path, len: usize, batch: usize) -> Row {
    let peer = peer_name(matches!(path, Path::SendCopy | Path::ReceiveCopy));
    Row::new(name, target, move || {
        vec![("virtq", run::<Net>(path, len, batch)), (peer, run::<Peer>(path, len, batch))]
    })
}

trait Driver: 'static {
    fn new(device: NullDevice, ram: &Ram) -> Self;

    /// Sends `count` frames, having taken back the buffers that it needs.
    fn send(&mut self, len: usize, count: usize);

    /// Copies `frame`, and sends the copy.
    fn send_copy(&mut self, frame: &[u8]);

    /// Shows `each` the `count` frames that have arrived, and posts their buffers again.
    fn receive(&mut self, count: usize, each: impl FnMut(&[u8]));

    /// Copies the next frame, and gives its length.
    fn receive_copy(&mut self, frame: &mut [u8]) -> usize;
}

fn run<D: Driver>(path: Path, len: usize, batch: usize) -> Run {
    let (ram, device) = (Ram::new(1), NullDevice::new(DeviceType::NETWORK, path == Path::SendCopy));
    let mut parts = (D::new(device.clone(), &ram), ram.take_pages(len));
    Box::new(move |frames| {
        let ((driver, frame), mut bytes) = (&mut parts, 0);
        let frame = frame.as_mut_slice();
        let (sent_before, start) = (device.completed_count(TRANSMIT), Instant::now());
        let (batches, arrive) = (0..frames / batch, || device.serve(RECEIVE, batch, HEADER + len));
        match path {
            Path::Send => batches.for_each(|_| {
                driver.send(len, batch);
                device.serve(TRANSMIT, batch, 0);
            }),
            Path::SendCopy => batches.for_each(|_| driver.send_copy(black_box(frame))),
            Path::Receive => batches.for_each(|_| {
                driver.receive(arrive(), |frame| bytes += frame.len() + usize::from(frame[0]));
            }),
            Path::ReceiveCopy => batches.for_each(|_| {
                (0..arrive()).for_each(|_| bytes += driver.receive_copy(black_box(frame)));
            }),
        }
        let elapsed = start.elapsed();
        let sent = device.completed_count(TRANSMIT).wrapping_sub(sent_before);
        let is_sending = matches!(path, Path::Send | Path::SendCopy);
        assert_eq!((sent, bytes), if is_sending { (frames as u16, 0) } else { (0, frames * len) });
        elapsed
    })
}

impl Driver for Net {
    fn new(device: NullDevice, ram: &Ram) -> Self {
        let options = NetOptions::from(Options::new().queue_size(SIZE as u16));
        Net::with_options(device, ram.clone(), options.buffers(SIZE as u16, SIZE as u16)).unwrap()
    }

    #[inline(never)]
    fn send(&mut self, len: usize, count: usize) {
        for number in 0..count {
            let pushed = self.tx.push(len, |frame| {
                frame[..8].copy_from_slice(&(number as u64).to_le_bytes());
                Ok(())
            });
            pushed.unwrap().unwrap();
        }
        self.tx.kick().unwrap();
    }

    #[inline(never)]
    fn send_copy(&mut self, frame: &[u8]) {
        self.tx.send(frame, Spin).unwrap();
    }

    #[inline(never)]
    fn receive(&mut self, count: usize, mut each: impl FnMut(&[u8])) {
        self.rx.reap(count, |frame| each(&frame.unwrap().data)).unwrap();
    }

    #[inline(never)]
    fn receive_copy(&mut self, frame: &mut [u8]) -> usize {
        self.rx.try_receive(frame).unwrap().unwrap()
    }
}

/// Its raw driver, which is the one with no allocation and no waiting.
struct Peer {
    net: Box<VirtIONetRaw<Identity, NullDevice, SIZE>>,
    /// For each queue, the buffer that goes with each token.
    posted: [[u64; SIZE]; 2],
    idle: Vec<u64>,
    staging: Pages,
}

/// # Safety
///
/// Nothing else is using the buffer at `address`.
#[inline(always)]
unsafe fn buffer<'a>(address: u64, len: usize) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(pointer(address), len) }
}

impl Peer {
    #[inline(always)]
    fn post(&mut self, address: u64) {
        // SAFETY: the buffer is idle, and is left alone until it completes.
        let token = unsafe { self.net.receive_begin(buffer(address, BUFFER)) }.unwrap();
        self.posted[RECEIVE][usize::from(token) % SIZE] = address;
    }

    #[inline(always)]
    fn receive_one(&mut self, each: impl FnOnce(&[u8])) {
        let token = self.net.poll_receive().unwrap();
        let address = self.posted[RECEIVE][usize::from(token) % SIZE];
        // SAFETY: this is the buffer that the token was given for, and it has completed.
        unsafe {
            let (header, len) = self.net.receive_complete(token, buffer(address, BUFFER)).unwrap();
            each(&buffer(address, BUFFER)[header..][..len]);
        }
        self.post(address);
    }
}

impl Driver for Peer {
    fn new(device: NullDevice, ram: &Ram) -> Self {
        let net = Box::new(with_ram(ram, || VirtIONetRaw::new(device)).unwrap());
        // An odd number of cache lines apart, as ours are, so that headers share no cache set.
        let take = |_| ram.take(25 * 64, 64);
        let mut peer = Self {
            net,
            posted: [[0; SIZE]; 2],
            idle: (0..SIZE).map(take).collect(),
            staging: ram.take_pages(BUFFER),
        };
        (0..SIZE).map(take).for_each(|address| peer.post(address));
        peer
    }

    #[inline(never)]
    fn send(&mut self, len: usize, count: usize) {
        while let Some(token) = self.net.poll_transmit() {
            let address = self.posted[TRANSMIT][usize::from(token) % SIZE];
            // SAFETY: this is the buffer that the token was given for.
            unsafe { self.net.transmit_complete(token, buffer(address, HEADER + len)) }.unwrap();
            self.idle.push(address);
        }
        for number in 0..count {
            let address = self.idle.pop().unwrap();
            // SAFETY: the buffer is idle, and is left alone until it completes.
            let token = unsafe {
                let frame = buffer(address, HEADER + len);
                let header = self.net.fill_buffer_header(frame).unwrap();
                frame[header..][..8].copy_from_slice(&(number as u64).to_le_bytes());
                self.net.transmit_begin(frame).unwrap()
            };
            self.posted[TRANSMIT][usize::from(token) % SIZE] = address;
        }
    }

    #[inline(never)]
    fn send_copy(&mut self, frame: &[u8]) {
        let staging = &mut self.staging.as_mut_slice()[..frame.len()];
        staging.copy_from_slice(frame);
        self.net.send(staging).unwrap();
    }

    #[inline(never)]
    fn receive(&mut self, count: usize, mut each: impl FnMut(&[u8])) {
        (0..count).for_each(|_| self.receive_one(&mut each));
    }

    #[inline(never)]
    fn receive_copy(&mut self, frame: &mut [u8]) -> usize {
        self.receive_one(|arrived| frame.copy_from_slice(arrived));
        frame.len()
    }
}
