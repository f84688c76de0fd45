//! The host's end of one port.

use std::mem;

use virtq::wire::console::{Control, Resize, Size};
use virtq::wire::{ByteOrder, Le16};
use zerocopy::IntoBytes;

use crate::devices::byte_queue::ByteQueue;
use crate::devices::receipt::Receipt;
use crate::queue::{Chain, Outcome, Writer};

/// The host's end of a port: a stream of bytes in each direction.
///
/// Each holds [`CAPACITY`](Self::CAPACITY) bytes. Beyond that, [`send`](Self::send) accepts no more, and
/// the driver's writes wait for [`receive`](Self::receive).
#[derive(Debug, Default)]
pub struct HostPort {
    name: Option<String>,
    is_console: bool,
    is_host_open: bool,
    pub(super) size: Option<Size>,
    to_guest: ByteQueue,
    from_guest: ByteQueue,
    dropped: u64,
    pub(super) driver: DriverView,
}

/// The port's state as the driver knows it. Control messages are derived from how this differs from
/// the port, so none is ever queued.
#[derive(Debug, Default)]
pub(super) struct DriverView {
    pub(super) is_added: bool,
    pub(super) is_ready: bool,
    pub(super) is_open: bool,
    /// It has sent `PORT_OPEN` with value 1, at any time.
    pub(super) has_opened: bool,
    /// The `CONSOLE_PORT` message, while it needs a response.
    pub(super) console_receipt: Option<Receipt>,
    /// It has written to the port since that message was published.
    has_written: bool,
    is_console: bool,
    is_named: bool,
    is_host_open: bool,
    size: Option<Size>,
}

impl HostPort {
    /// The maximum number of buffered bytes in each direction.
    pub const CAPACITY: usize = 1 << 20;

    /// A text console, which the driver must open.
    pub fn console() -> Self {
        Self { is_console: true, is_host_open: true, ..Self::default() }
    }

    /// A port for data, which the driver finds by its name.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), is_host_open: true, ..Self::default() }
    }

    /// Queues bytes for the driver, and returns how many fitted. They stay buffered until it has
    /// the port open, and across a reset.
    pub fn send(&mut self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(Self::CAPACITY - self.to_guest.len());
        self.to_guest.push(&bytes[..len]);
        len
    }

    /// Takes all the bytes that the driver has written.
    pub fn receive(&mut self) -> Vec<u8> {
        self.from_guest.take_vec()
    }

    /// As [`receive`](Self::receive), with no allocation and no copy.
    pub fn receive_slice(&mut self) -> &[u8] {
        self.from_guest.pop(usize::MAX)
    }

    /// The number of [sent](Self::send) bytes that are not yet in the driver's buffers.
    pub fn unsent(&self) -> usize {
        self.to_guest.len()
    }

    /// The number of the driver's bytes that were discarded: those written while the host's end was
    /// closed, and those of a single request beyond the capacity.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Opens or closes the host's end, and notifies the driver.
    pub fn set_open(&mut self, is_open: bool) {
        self.is_host_open = is_open;
    }

    /// Whether the driver has reported that its end is open.
    pub fn is_guest_open(&self) -> bool {
        self.driver.is_open
    }

    /// Changes the size, and notifies the driver.
    pub fn resize(&mut self, size: Size) {
        self.size = Some(size);
    }

    /// Writes the next control message about this port, whose number is `id`, if one is due.
    pub(super) fn write_next_message(
        &mut self,
        id: u32,
        order: ByteOrder,
        writer: &mut Writer<'_>,
    ) -> Option<()> {
        let mut write = |event, value, payload: &[u8]| {
            writer.write(order.convert(Control::new(id, event, value)).as_bytes());
            writer.write(payload);
            Some(())
        };
        let known = &mut self.driver;
        if !mem::replace(&mut known.is_added, true) {
            write(Control::DEVICE_ADD, true, &[])
        } else if !known.is_ready {
            None
        } else if mem::replace(&mut known.is_console, self.is_console) != self.is_console {
            known.console_receipt = (!known.has_opened).then(Receipt::default);
            write(Control::CONSOLE_PORT, true, &[])
        } else if let Some(name) = &self.name
            && !mem::replace(&mut known.is_named, true)
        {
            write(Control::PORT_NAME, true, name.as_bytes())
        } else if let Some(size) = self.size
            && known.size.replace(size) != Some(size)
        {
            let resize = Resize { cols: Le16::new(size.columns), rows: Le16::new(size.rows) };
            write(Control::RESIZE, false, order.convert(resize).as_bytes())
        } else if mem::replace(&mut known.is_host_open, self.is_host_open) != self.is_host_open {
            write(Control::PORT_OPEN, self.is_host_open, &[])
        } else {
            None
        }
    }

    pub(super) fn fill_receive_buffer(&mut self, chain: &mut Chain<'_>) -> Outcome {
        if self.to_guest.is_empty() {
            return Outcome::Later;
        }
        self.to_guest.pop_to(&mut chain.writer, usize::MAX);
        Outcome::Done
    }

    /// Whether the driver has seen `CONSOLE_PORT`, and has not answered with `PORT_OPEN`.
    pub(super) fn is_open_overdue(&self) -> bool {
        let DriverView { console_receipt, has_written, .. } = self.driver;
        console_receipt.is_some_and(|receipt| receipt == Receipt::Replenished || has_written)
    }

    pub(super) fn drain_transmit_buffer(&mut self, chain: &mut Chain<'_>) -> Outcome {
        self.driver.has_written |=
            self.driver.console_receipt.is_some_and(|receipt| receipt != Receipt::Written);
        if self.is_host_open {
            let len = chain.reader.remaining().min(Self::CAPACITY as u64) as usize;
            if self.from_guest.len() + len > Self::CAPACITY {
                return Outcome::Later;
            }
            self.from_guest.push_from(&mut chain.reader, len);
        }
        self.dropped += chain.reader.remaining();
        Outcome::Done
    }
}
