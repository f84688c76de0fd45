//! The protocol on the control queues (§5.3.6.2).
//!
//! Messages update a table of ports, from which the replies are derived, so memory use is fixed.

use core::mem;
use core::ops::Range;

use portable_atomic::Ordering::Release;
use zerocopy::{FromBytes, IntoBytes};

use super::info::{PortInfo, PortName, Selector};
use super::queues::PortQueues;
use crate::Error;
use crate::device::Setup;
use crate::dma::{PlatformArc, PlatformBox};
use crate::drivers::support::copy;
use crate::queue::{BufferPoolConfig, Receiver, Transmitter};
use crate::wait::{Shared, SharedState};
use crate::wire::ByteOrder;
use crate::wire::console::{CONTROL_RECEIVEQ, CONTROL_TRANSMITQ, Control, PortId, Resize, Size};

/// Each half waits on the channel numbered as its queue, and `Ports` on this one.
pub(super) const PORTS_CHANNEL: usize = CONTROL_RECEIVEQ.0 as usize;

pub(super) struct PortManager {
    rx: Receiver,
    tx: ControlSender,
    pub slots: PlatformBox<[Option<PortSlot>]>,
    /// The error of an invalid message, which the next call on `Ports` returns.
    pub message_error: Option<Error>,
    wakeups: Range<usize>,
}

struct ControlSender {
    queue: Transmitter,
    /// A message found no free buffer, and none has been freed since.
    is_blocked: bool,
}

/// The state of one port id.
pub(super) struct PortSlot {
    pub queues: PlatformArc<PortQueues>,
    /// `None` while no port has this id.
    pub info: Option<PortInfo>,
    /// `Ports::next_change` has yet to report a change to `info`.
    pub has_changed: bool,
    has_handle: bool,
    is_port_ready_pending: bool,
    /// The value of the last `PORT_OPEN` that was sent.
    sent_open: bool,
}

impl PortManager {
    /// Creates the control queues and `count` empty slots. A separate frame bounds the stack's depth.
    #[inline(never)]
    fn new(setup: &mut Setup, count: u8) -> Result<Shared<Self>, Error> {
        // QEMU drops a message that finds no buffer. It announces up to 31 ports at once, and answers
        // each `PORT_READY` with up to three messages. Two spare bytes reveal a name that is too long.
        let config = BufferPoolConfig::new(32, size_of::<Control>() + PortName::MAX + 2);
        let rx = Receiver::new(setup, CONTROL_RECEIVEQ, config)?;
        let config = BufferPoolConfig::new(8, size_of::<Control>());
        let queue = Transmitter::new(setup, CONTROL_TRANSMITQ, config)?;
        let slots = PlatformBox::slice(setup.device().platform(), count.into(), |_| None)?;
        let (tx, channel_count) = (ControlSender { queue, is_blocked: false }, 2 * slots.len() + 2);
        let manager = Self { rx, tx, slots, message_error: None, wakeups: 0..0 };
        Shared::new(setup.device(), &[CONTROL_RECEIVEQ, CONTROL_TRANSMITQ], channel_count, manager)
    }

    /// Creates the control queues and those of `count` ports, finishes `setup`, and sends `DEVICE_READY`.
    pub fn start(mut setup: Setup, count: u8) -> Result<Shared<Self>, Error> {
        let shared = Self::new(&mut setup, count)?;
        for id in 0..count {
            let queues = PortQueues::new(&mut setup, PortId(id), 512)?;
            shared
                .with(|manager| PortSlot::initialize(&mut manager.slots[usize::from(id)], queues));
        }
        setup.finish()?;
        shared.with(|manager| {
            manager.rx.kick();
            manager.slots.iter().flatten().for_each(|slot| slot.queues.rx.lock().kick());
            manager.tx.send(Control::new(0, Control::DEVICE_READY, true))
        })?;
        Ok(shared)
    }

    /// Handles received messages, sends pending ones, and returns whether any is still pending.
    pub fn poll(&mut self) -> Result<bool, Error> {
        if self.tx.is_blocked && self.tx.queue.can_send()? {
            (self.tx.is_blocked, self.wakeups) = (false, 0..2 * self.slots.len() + 2);
        }
        // One `PORT_READY` at a time, so that its replies are handled before the next brings more.
        for _ in 0..=self.slots.len() {
            self.receive()?;
            let mut slots = self.slots.iter_mut().flatten();
            let Some(slot) = slots.find(|slot| slot.is_port_ready_pending) else { break };
            let message = Control::new(slot.queues.id.0.into(), Control::PORT_READY, true);
            slot.is_port_ready_pending = !self.tx.send(message)?;
        }
        self.slots.iter_mut().flatten().try_for_each(|slot| slot.send_port_open(&mut self.tx))?;
        Ok(self.tx.is_blocked)
    }

    fn receive(&mut self) -> Result<(), Error> {
        let order = self.rx.device().byte_order();
        for _ in 0..self.rx.buffer_count() {
            // An invalid used length leaves `bytes` empty.
            let Some(bytes) = self.rx.peek_raw()? else { break };
            let message = Control::read_from_prefix(&bytes).ok();
            let mut is_valid = message.is_some();
            if let Some((message, rest)) = message.map(|(it, rest)| (order.convert(it), rest)) {
                if let Some(Some(slot)) = self.slots.get_mut(message.id.get() as usize) {
                    is_valid = slot.handle_message(message, rest, order).is_some();
                } else if message.event.get() == Control::DEVICE_ADD
                    && !self.tx.send(Control::new(message.id.get(), Control::PORT_READY, false))?
                {
                    break;
                }
            }
            self.message_error = self.message_error.or((!is_valid).then_some(Error::BadReply));
            self.wakeups = 0..2 * self.slots.len() + 2;
            self.rx.release();
        }
        Ok(())
    }

    /// Opens a port, if it exists and `PORT_OPEN` can be sent now.
    pub fn open(&mut self, port: Selector<'_>) -> Result<Option<PlatformArc<PortQueues>>, Error> {
        let mut slots = self.slots.iter_mut().flatten();
        let slot = match port {
            Selector::Id(id) => Some(slots.nth(id.0.into()).ok_or(Error::NoPort(id))?),
            Selector::Name(name) if name.len() > PortName::MAX => {
                return Err(Error::NameTooLong { max_len: PortName::MAX });
            }
            Selector::Name(name) => slots.find(|slot| {
                slot.info.and_then(|info| info.name).is_some_and(|candidate| candidate == name)
            }),
        };
        let slot = slot.filter(|slot| slot.info.is_some() && !slot.is_port_ready_pending);
        let Some(slot) = slot else { return Ok(None) };
        (!mem::replace(&mut slot.has_handle, true)).ok_or(Error::PortInUse(slot.queues.id))?;
        let result = slot.send_port_open(&mut self.tx);
        slot.has_handle = slot.sent_open;
        result.map(|()| slot.has_handle.then(|| slot.queues.clone()))
    }

    /// Closes a port. The next `poll` tells the device.
    pub fn close(&mut self, id: PortId) {
        if let Some(Some(slot)) = self.slots.get_mut(usize::from(id.0)) {
            slot.has_handle = false;
            slot.queues.recycle();
        }
    }

    pub fn info(&self, id: PortId) -> Option<PortInfo> {
        self.slots.get(usize::from(id.0))?.as_ref()?.info
    }
}

impl SharedState for PortManager {
    fn arm(&mut self) -> bool {
        if self.tx.is_blocked { self.tx.queue.arm() } else { self.rx.arm() }
    }

    fn disarm(&mut self) {
        self.rx.disarm();
        self.tx.queue.disarm();
    }

    fn take_wakeup(&mut self) -> Option<usize> {
        self.wakeups.next()
    }
}

impl ControlSender {
    /// Returns whether a buffer was free.
    fn send(&mut self, message: Control) -> Result<bool, Error> {
        let message = self.queue.device().byte_order().convert(message);
        let is_sent = self.queue.try_send(|buffer| Ok(copy(buffer, message.as_bytes())))?.is_some();
        self.is_blocked |= !is_sent;
        Ok(is_sent)
    }
}

impl PortSlot {
    /// It is not inlined, so that no `PortSlot` is on the stack while queues are created.
    #[inline(never)]
    fn initialize(slot: &mut Option<Self>, queues: PlatformArc<PortQueues>) {
        let [has_changed, has_handle, is_port_ready_pending, sent_open] = [false; 4];
        *slot = Some(Self {
            queues,
            info: None,
            has_changed,
            has_handle,
            is_port_ready_pending,
            sent_open,
        });
    }

    /// Returns `None` if the message is too short.
    fn handle_message(&mut self, message: Control, rest: &[u8], order: ByteOrder) -> Option<()> {
        let previous = self.info;
        match (message.event.get(), &mut self.info) {
            (Control::DEVICE_ADD, info) => {
                info.get_or_insert_default();
                self.is_port_ready_pending = true;
            }
            (Control::DEVICE_REMOVE, Some(_)) => {
                (self.info, self.is_port_ready_pending, self.sent_open) = (None, false, false);
                self.queues.is_removed.store(true, Release);
                if !self.has_handle {
                    self.queues.recycle();
                }
            }
            // This needs a `PORT_OPEN` in reply even if the port is open already.
            (Control::CONSOLE_PORT, Some(info)) => {
                (info.is_console, self.sent_open) = (true, false)
            }
            (Control::RESIZE, Some(info)) => {
                let Resize { cols, rows } = order.convert(Resize::read_from_prefix(rest).ok()?.0);
                info.size = Size::from_wire(cols, rows);
            }
            (Control::PORT_OPEN, Some(info)) => info.host_open = message.value.get() != 0,
            (Control::PORT_NAME, Some(info)) => info.name = PortName::parse(rest),
            // An unknown event, or an absent port: QEMU reports those when its host end connects early.
            _ => {}
        }
        self.has_changed |= self.info != previous;
        Some(())
    }

    /// Sends `PORT_OPEN`, if its value has changed and a buffer is free.
    fn send_port_open(&mut self, tx: &mut ControlSender) -> Result<(), Error> {
        // A port stays closed while a handle to its removed predecessor could read its data.
        let is_open = self.info.is_some_and(|info| self.has_handle || info.is_console)
            && self.queues.check_present().is_ok();
        let message = Control::new(self.queues.id.0.into(), Control::PORT_OPEN, is_open);
        if is_open != self.sent_open && !self.is_port_ready_pending && tx.send(message)? {
            self.sent_open = is_open;
        }
        Ok(())
    }
}
