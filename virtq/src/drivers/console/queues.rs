//! A port's two virtqueues. They last until the device is reset, whichever ports come and go.

use portable_atomic::AtomicBool;
use portable_atomic::Ordering::{Acquire, Release};
use spin::mutex::SpinMutex;

use crate::Error;
use crate::device::{Device, Setup};
use crate::dma::PlatformArc;
use crate::drivers::support::copy;
use crate::queue::{BufferPoolConfig, Receiver, Transmitter};
use crate::wire::console::PortId;

/// Each direction has its own lock, so the halves of an open port never contend.
pub(super) struct PortQueues {
    pub id: PortId,
    pub device: Device,
    pub rx: SpinMutex<Receiver>,
    pub tx: SpinMutex<Transmitter>,
    pub is_removed: AtomicBool,
}

impl PortQueues {
    /// `tx_len` is the length of each transmit buffer.
    pub fn new(setup: &mut Setup, id: PortId, tx_len: usize) -> Result<PlatformArc<Self>, Error> {
        let rx = Receiver::new(setup, id.receive_queue(), BufferPoolConfig::new(8, 512))?.into();
        let tx =
            Transmitter::new(setup, id.transmit_queue(), BufferPoolConfig::new(8, tx_len))?.into();
        let (device, is_removed) = (setup.device().clone(), AtomicBool::new(false));
        PlatformArc::new(setup.device().platform(), Self { id, device, rx, tx, is_removed })
    }

    pub fn check_present(&self) -> Result<(), Error> {
        (!self.is_removed.load(Acquire)).ok_or(Error::PortRemoved(self.id))
    }

    /// Discards a removed port's unread data, so that the next port with this id starts empty.
    pub fn recycle(&self) {
        if self.check_present().is_err() {
            let mut rx = self.rx.lock();
            for _ in 0..rx.buffer_count() {
                _ = rx.peek().map(drop).map(|()| rx.release());
            }
            self.is_removed.store(false, Release);
        }
    }

    /// Passes the next unread bytes, if any, to `consume`, which returns the length that it used.
    pub fn with_input(&self, consume: impl FnOnce(&[u8]) -> usize) -> Result<Option<usize>, Error> {
        // This comes first, so that data which preceded the removal is seen below.
        let (presence, mut rx) = (self.check_present(), self.rx.lock());
        let bytes @ [_, ..] = rx.fill_buf()? else { return presence.map(|()| None) };
        let len = consume(bytes);
        rx.consume(len);
        Ok(Some(len))
    }

    pub fn read(&self, data: &mut [u8]) -> Result<Option<usize>, Error> {
        if data.is_empty() { Ok(Some(0)) } else { self.with_input(|bytes| copy(data, bytes)) }
    }

    /// Submits as much of `data` as the free buffers hold, with one kick.
    pub fn write(&self, data: &[u8]) -> Result<Option<usize>, Error> {
        self.check_present()?;
        let (mut tx, mut rest) = (self.tx.lock(), data);
        if tx.is_full() {
            tx.reclaim()?;
        }
        while !rest.is_empty() && !tx.is_full() {
            tx.push(|buffer| {
                let len = copy(buffer, rest);
                rest = &rest[len..];
                buffer.set_len(len)
            })?;
        }
        let len = data.len() - rest.len();
        tx.kick().map(|()| (len != 0 || data.is_empty()).then_some(len))
    }

    /// The number of buffers that the device has yet to read.
    pub fn count_in_flight(&self) -> Result<usize, Error> {
        self.check_present()?;
        let mut tx = self.tx.lock();
        tx.reclaim().map(|()| tx.in_flight())
    }
}
