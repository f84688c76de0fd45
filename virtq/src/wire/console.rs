//! The console device (§5.3).

use core::fmt;

use super::{Features, Le16, Le32, QueueIndex};

/// [`Config::cols`] and [`Config::rows`] are valid.
pub const SIZE: Features = Features::bit(0);
/// The device has control queues, and [`Config::max_nr_ports`] ports.
pub const MULTIPORT: Features = Features::bit(1);
/// [`Config::emerg_wr`] is writable, even before initialisation.
#[doc(alias = "VIRTIO_CONSOLE_F_EMERG_WRITE")]
pub const EMERG_WRITE: Features = Features::bit(2);

/// The queue of [`Control`] messages from the device.
pub const CONTROL_RECEIVEQ: QueueIndex = QueueIndex(2);
/// The queue of [`Control`] messages from the driver.
pub const CONTROL_TRANSMITQ: QueueIndex = QueueIndex(3);

/// A port's number. A device without [`MULTIPORT`] has only port 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId(pub u8);

impl PortId {
    /// The port's receiveq.
    pub const fn receive_queue(self) -> QueueIndex {
        QueueIndex(if self.0 == 0 { 0 } else { 2 * self.0 as u16 + 2 })
    }

    /// The port's transmitq.
    pub const fn transmit_queue(self) -> QueueIndex {
        QueueIndex(self.receive_queue().0 + 1)
    }
}

impl fmt::Display for PortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A console's size in characters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// The width.
    pub columns: u16,
    /// The height.
    pub rows: u16,
}

crate::wire_struct! {
    /// The device's configuration.
    #[doc(alias = "virtio_console_config")]
    #[repr(C, align(4))]
    pub struct Config: size 12, align 4 {
        /// The width of port 0.
        0 => cols: Le16,
        /// The height of port 0.
        2 => rows: Le16,
        /// The maximum number of ports.
        4 => max_nr_ports: Le32,
        /// A write outputs its low byte.
        8 => emerg_wr: Le32,
    }

    /// The start of every message on the control queues.
    #[doc(alias = "virtio_console_control")]
    #[repr(C, align(4))]
    pub struct Control: size 8, align 4 {
        /// The port id.
        0 => id: Le32,
        /// One of this type's constants.
        4 => event: Le16,
        /// 1 for true and 0 for false, if the event has a value.
        6 => value: Le16,
    }

    /// The payload of [`Control::RESIZE`].
    #[doc(alias = "virtio_console_resize")]
    #[repr(C, align(2))]
    pub struct Resize: size 4, align 2 {
        /// The width.
        0 => cols: Le16,
        /// The height.
        2 => rows: Le16,
    }
}

impl Control {
    /// From the driver: whether it is ready for control messages.
    pub const DEVICE_READY: u16 = 0;
    /// From the device: the port now exists.
    #[doc(alias = "VIRTIO_CONSOLE_DEVICE_ADD")]
    pub const DEVICE_ADD: u16 = 1;
    /// From the device: the port was removed.
    #[doc(alias = "VIRTIO_CONSOLE_DEVICE_REMOVE")]
    pub const DEVICE_REMOVE: u16 = 2;
    /// From the driver: whether it can use the port that was added.
    pub const PORT_READY: u16 = 3;
    /// From the device: the port is a text console, which the driver must open.
    pub const CONSOLE_PORT: u16 = 4;
    /// From the device: a [`Resize`] follows.
    pub const RESIZE: u16 = 5;
    /// From either side: whether its end of the port is open.
    pub const PORT_OPEN: u16 = 6;
    /// From the device: the port's name follows.
    pub const PORT_NAME: u16 = 7;

    /// A message with no payload.
    pub const fn new(port: u32, event: u16, value: bool) -> Self {
        Self { id: Le32::new(port), event: Le16::new(event), value: Le16::new(value as u16) }
    }
}
