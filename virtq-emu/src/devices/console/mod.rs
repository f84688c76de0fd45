//! A console, whose ports are streams of bytes (§5.3).

mod port;

use std::collections::VecDeque;
use std::mem;

use virtq::field;
use virtq::wire::console::{self, Control, PortId};
use virtq::wire::{ByteOrder, DeviceType, Features, Le16, Le32, QueueIndex};
use zerocopy::IntoBytes;

use self::port::DriverView;
pub use self::port::HostPort;
use super::{ConfigRules, Device, Queues};
use crate::queue::{Chain, Outcome, Writer};
use crate::rules::{self, Violation, violation};

/// A console device. It offers its size and emergency writes, and can have several ports.
///
/// ```
/// use virtq::console::{Console, PortId};
/// use virtq::Spin;
/// use virtq_emu::{ConsoleDevice, Machine};
///
/// let machine = Machine::new();
/// let device = machine.attach_mmio(ConsoleDevice::new());
/// let mut console = Console::new(device.transport(), machine.platform())?;
///
/// device.with(|host| host.port(PortId(0)).send(b"y"));
/// let mut key = [0];
/// console.input.read(&mut key, Spin)?;
/// console.output.write_all(&key, Spin)?;
/// assert_eq!(device.with(|host| host.port(PortId(0)).receive()), b"y");
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct ConsoleDevice {
    slots: Vec<PortSlot>,
    is_multiport: bool,
    is_driver_ready: bool,
    injected: VecDeque<Vec<u8>>,
    emergency: Vec<u8>,
}

/// One port number.
#[derive(Debug, Default)]
struct PortSlot {
    port: Option<HostPort>,
    /// A port was unplugged, and the driver has not been sent `DEVICE_REMOVE`.
    is_removal_pending: bool,
}

impl ConsoleDevice {
    /// The maximum number of ports.
    pub const MAX_PORTS: u8 = 31;

    /// A device with one port, number 0, and no control queues.
    pub fn new() -> Self {
        Self { is_multiport: false, ..Self::multiport(1) }.with_port(PortId(0), HostPort::console())
    }

    /// A device that supports `max_ports` ports, and none plugged in.
    ///
    /// # Panics
    ///
    /// If `max_ports` is 0, or more than [`MAX_PORTS`](Self::MAX_PORTS).
    #[track_caller]
    pub fn multiport(max_ports: u8) -> Self {
        let limit = Self::MAX_PORTS;
        assert!(
            (1..=limit).contains(&max_ports),
            "a console has 1 to {limit} ports, not {max_ports}"
        );
        Self {
            slots: (0..max_ports).map(|_| PortSlot::default()).collect(),
            is_multiport: true,
            is_driver_ready: false,
            injected: VecDeque::new(),
            emergency: Vec::new(),
        }
    }

    /// As [`plug`](Self::plug), for a device that is not yet attached.
    #[must_use]
    #[track_caller]
    pub fn with_port(mut self, id: PortId, port: HostPort) -> Self {
        self.plug(id, port);
        self
    }

    /// Adds a port, replacing any with that number, and notifies the driver.
    ///
    /// # Panics
    ///
    /// If `id` is not below the device's `max_ports`.
    #[track_caller]
    pub fn plug(&mut self, id: PortId, port: HostPort) {
        let slot_count = self.slots.len();
        assert!(
            usize::from(id.0) < slot_count,
            "port {id} does not fit a console with {slot_count}"
        );
        self.unplug(id);
        self.slots[usize::from(id.0)].port = Some(port);
    }

    /// Removes a port, if it is plugged in, and notifies the driver.
    pub fn unplug(&mut self, id: PortId) -> Option<HostPort> {
        let slot = self.slots.get_mut(usize::from(id.0))?;
        let mut port = slot.port.take()?;
        slot.is_removal_pending |= mem::take(&mut port.driver).is_added;
        Some(port)
    }

    /// The host's end of a port.
    ///
    /// # Panics
    ///
    /// If it is not plugged in.
    #[track_caller]
    pub fn port(&mut self, id: PortId) -> &mut HostPort {
        match self.slots.get_mut(usize::from(id.0)) {
            Some(PortSlot { port: Some(port), .. }) => port,
            _ => panic!("port {id} is not plugged in"),
        }
    }

    /// Takes the bytes from emergency writes: the first [`HostPort::CAPACITY`] since the last call.
    pub fn take_emergency(&mut self) -> Vec<u8> {
        mem::take(&mut self.emergency)
    }

    /// Sends `message` on the control queue unchecked, for testing how a driver handles an invalid one.
    pub fn inject(&mut self, message: impl Into<Vec<u8>>) {
        self.injected.push_back(message.into());
    }

    fn write_next_message(&mut self, order: ByteOrder, writer: &mut Writer<'_>) -> Option<()> {
        for (id, slot) in (0..).zip(&mut self.slots) {
            if mem::take(&mut slot.is_removal_pending) {
                writer.write(
                    order.convert(Control::new(id, Control::DEVICE_REMOVE, true)).as_bytes(),
                );
                return Some(());
            }
            if let Some(port) = &mut slot.port
                && port.write_next_message(id, order, writer).is_some()
            {
                return Some(());
            }
        }
        writer.write(&self.injected.pop_front()?);
        Some(())
    }

    fn build_config(&self, order: ByteOrder) -> console::Config {
        let size = self.slots[0].port.as_ref().and_then(|port| port.size).unwrap_or_default();
        order.convert(console::Config {
            cols: Le16::new(size.columns),
            rows: Le16::new(size.rows),
            max_nr_ports: Le32::new(self.slots.len() as u32),
            emerg_wr: Le32::new(0),
        })
    }

    /// Writes the next control message to one of the driver's buffers.
    fn send_control_message(
        &mut self,
        chain: &mut Chain<'_>,
        order: ByteOrder,
    ) -> Result<Outcome, Violation> {
        check_receive_buffer(chain)?;
        let capacity = chain.writer.remaining();
        if capacity < size_of::<Control>() as u64 {
            let message = format!("a buffer for control messages has {capacity} bytes");
            return Err(Violation::new(rules::CONSOLE_CONTROL, message)
                .with_hint("a message is 8 bytes, and a size or a name may follow it"));
        }
        let is_written =
            self.is_driver_ready && self.write_next_message(order, &mut chain.writer).is_some();
        Ok(if is_written { Outcome::Done } else { Outcome::Later })
    }

    /// Handles a control message from the driver.
    fn handle_control_message(&mut self, control: Option<Control>) -> Result<(), Violation> {
        let control = control.ok_or_else(|| {
            violation!(rules::CONSOLE_CONTROL, "a control message is under 8 bytes")
        })?;
        let (id, event, value) = (control.id.get(), control.event.get(), control.value.get());
        if !matches!(event, Control::DEVICE_READY | Control::PORT_READY | Control::PORT_OPEN) {
            return Err(violation!(
                rules::CONSOLE_CONTROL,
                "the driver sends control event {event}",
                "a driver sends DEVICE_READY (0), PORT_READY (3) and PORT_OPEN (6)",
                event
            ));
        }
        if value > 1 {
            return Err(violation!(
                rules::CONSOLE_CONTROL,
                "control event {event} has the value {value}, not 0 or 1",
                event,
                value
            ));
        }
        if event == Control::DEVICE_READY {
            self.is_driver_ready = value == 1;
            return Ok(());
        }
        if !self.is_driver_ready {
            return Err(violation!(
                rules::CONSOLE_DEVICE_READY,
                "control event {event} comes before DEVICE_READY",
                event
            ));
        }
        let slot_count = self.slots.len();
        let slot = self.slots.get_mut(id as usize).ok_or_else(|| {
            violation!(
                rules::CONSOLE_CONTROL,
                "control event {event} names port {id}, on a console with {slot_count}",
                event,
                id,
                slot_count
            )
        })?;
        // A message may have raced with the port's removal, which is not a violation.
        match &mut slot.port {
            Some(HostPort { driver, .. }) if driver.is_added && event == Control::PORT_READY => {
                driver.is_ready = value == 1
            }
            Some(HostPort { driver, .. }) if driver.is_added => {
                driver.is_open = value == 1;
                driver.has_opened |= driver.is_open;
                driver.console_receipt.take_if(|_| value == 1);
            }
            _ => {}
        }
        Ok(())
    }
}

fn check_receive_buffer(chain: &Chain<'_>) -> Result<(), Violation> {
    check_direction(chain.reader.remaining(), "a receive buffer has", "readable")
}

fn check_transmit_buffer(chain: &Chain<'_>) -> Result<(), Violation> {
    check_direction(chain.writer.remaining(), "a transmit buffer has", "writable")
}

fn check_direction(len: u64, subject: &str, kind: &str) -> Result<(), Violation> {
    if len == 0 {
        return Ok(());
    }
    Err(Violation::new(rules::CONSOLE_DIRECTION, format!("{subject} {len} {kind} bytes"))
        .with_hint("even queues receive, with WRITE set; odd queues transmit, with it clear"))
}

impl Default for ConsoleDevice {
    fn default() -> Self {
        Self::new()
    }
}

impl Device for ConsoleDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::CONSOLE
    }

    fn features(&self) -> Features {
        let mut features = console::SIZE | console::EMERG_WRITE;
        features.set(console::MULTIPORT, self.is_multiport);
        features
    }

    fn queue_count(&self) -> u16 {
        2 * (self.slots.len() as u16 + u16::from(self.is_multiport))
    }

    fn is_stream(&self, queue: QueueIndex) -> bool {
        // Receive queues are the even ones, and their bytes count in the order that they complete.
        queue.0.is_multiple_of(2)
    }

    fn config_rules(&self) -> ConfigRules {
        // An emergency write works at any time.
        ConfigRules::new::<console::Config>()
            .optional(0..4, console::SIZE)
            .optional(4..8, console::MULTIPORT)
            .optional(8..12, console::EMERG_WRITE)
            .allow_early_writes()
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        self.build_config(order).as_bytes().to_vec()
    }

    fn config_equals(&self, bytes: &[u8], order: ByteOrder) -> bool {
        self.build_config(order).as_bytes() == bytes
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8], order: ByteOrder) {
        // Legacy PCI may write the field a byte at a time, and only the low one counts.
        let low_byte = field!(console::Config, emerg_wr).offset()
            + if order.convert(Le32::new(1)).get() == 1 { 0 } else { 3 };
        if self.emergency.len() < HostPort::CAPACITY {
            self.emergency.extend(low_byte.checked_sub(offset).and_then(|index| bytes.get(index)));
        }
    }

    fn list_overdue_responses(&self) -> Vec<Violation> {
        let slots = self.slots.iter().enumerate();
        let overdue =
            slots.filter(|(_, slot)| slot.port.as_ref().is_some_and(HostPort::is_open_overdue));
        let violations = overdue.map(|(id, _)| {
            violation!(
                rules::CONSOLE_PORT_OPEN,
                "CONSOLE_PORT for port {id} is not answered by PORT_OPEN",
                "send PORT_OPEN (6) with value 1; until then the device delivers no input",
                id
            )
        });
        violations.collect()
    }

    fn reset(&mut self) {
        self.is_driver_ready = false;
        for slot in &mut self.slots {
            slot.is_removal_pending = false;
            slot.port.iter_mut().for_each(|port| port.driver = DriverView::default());
        }
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        let is_multiport = queues.features().contains(console::MULTIPORT);
        if is_multiport {
            let order = ByteOrder::from_features(queues.features());
            queues.serve(console::CONTROL_TRANSMITQ, |chain| {
                check_transmit_buffer(chain)?;
                self.handle_control_message(chain.reader.read_value())
                    .unwrap_or_else(|violation| chain.note(violation));
                Ok(Outcome::Done)
            })?;
            queues.serve(console::CONTROL_RECEIVEQ, |chain| {
                self.send_control_message(chain, order)
            })?;
            let ports = self.slots.iter_mut().filter_map(|slot| slot.port.as_mut());
            for receipt in ports.filter_map(|port| port.driver.console_receipt.as_mut()) {
                receipt.update(queues.count_chains(console::CONTROL_RECEIVEQ));
            }
        }
        let count = if is_multiport { self.slots.len() } else { 1 };
        for (id, PortSlot { port, .. }) in (0..).map(PortId).zip(&mut self.slots[..count]) {
            queues.serve(id.transmit_queue(), |chain| {
                check_transmit_buffer(chain)?;
                Ok(port.as_mut().map_or(Outcome::Done, |port| port.drain_transmit_buffer(chain)))
            })?;
            queues.serve(id.receive_queue(), |chain| {
                check_receive_buffer(chain)?;
                let open_port = port.as_mut().filter(|port| !is_multiport || port.driver.is_open);
                Ok(open_port.map_or(Outcome::Later, |port| port.fill_receive_buffer(chain)))
            })?;
        }
        Ok(())
    }
}
