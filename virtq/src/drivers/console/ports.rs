//! A device with several ports.

use core::{fmt, mem};

use super::control::{PORTS_CHANNEL, PortManager};
use super::info::{PortInfo, Selector};
use super::stream::{Console, NEEDS};
use crate::device::{Device, Needs, Setup};
use crate::logging::log_errors;
use crate::wait::Shared;
use crate::wire::console::{Config, MULTIPORT, PortId};
use crate::{DeviceType, Error, Features, Options, Platform, Transport, Wait, field};

/// A console device with several ports, which the host can add and remove. It is reset once this and
/// all open ports are dropped.
///
/// Control messages are handled during `open` and `change` calls, and during any wait on a port, as
/// [`Shared`] describes. An invalid message fails one `open` or `change` call.
///
/// ```
/// use virtq::console::{PortId, Ports};
/// use virtq::{Error, Spin};
/// use virtq_emu::devices::console::HostPort;
/// use virtq_emu::{ConsoleDevice, Machine};
///
/// let machine = Machine::new();
/// let host = ConsoleDevice::multiport(4).with_port(PortId(2), HostPort::named("agent"));
/// let device = machine.attach_mmio(host);
/// let mut ports = Ports::new(device.transport(), machine.platform())?;
///
/// let mut agent = ports.open("agent", Spin)?;
/// agent.output.write_all(b"ready", Spin)?;
/// let mut unplugged = device.with(|host| host.unplug(PortId(2))).unwrap();
/// assert_eq!(unplugged.receive(), b"ready");
///
/// while ports.info(PortId(2)).is_some() {
///     ports.next_change(Spin)?;
/// }
/// assert_eq!(agent.output.write(b"?", Spin), Err(Error::PortRemoved(PortId(2))));
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Ports(Shared<PortManager>);

impl Ports {
    /// Sets the device up with the default [`Options`], for ports 0 to 3. It needs [`MULTIPORT`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new(), 4)
    }

    /// Sets the device up for the ports with ids below `count`, and at least port 0. It allocates the
    /// queues of each now, and refuses any other port.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
        count: u8,
    ) -> Result<Self, Error> {
        log_errors!(CONSOLE, {
            let queues = 2 * u16::from(count.max(1)) + 2;
            let needs = Needs { features: NEEDS.features | MULTIPORT, queues, ..NEEDS };
            // `Shared` requires that `EVENT_IDX` be declined.
            let setup =
                Setup::new(transport, platform, needs, options.without(Features::EVENT_IDX))?;
            setup
                .device()
                .features()
                .contains(MULTIPORT)
                .ok_or(Error::missing_features(DeviceType::CONSOLE, MULTIPORT))?;
            let field = field!(Config, max_nr_ports);
            match setup.device().with_config(|config| config.get(field))?.get() {
                0 => Err(Error::BadConfig(field.offset())),
                max => PortManager::start(setup, max.min(count.max(1).into()) as u8).map(Self),
            }
        })
    }

    /// Opens a port, if it exists yet. Data that was unread when it was last closed is still readable.
    pub fn try_open<'a>(
        &mut self,
        port: impl Into<Selector<'a>>,
    ) -> Result<Option<Console>, Error> {
        let port = port.into();
        let queues = self.0.with(|manager| poll(manager)?.open(port))?;
        queues.map(|queues| Console::from_queues(queues, Some(self.0.clone()))).transpose()
    }

    /// Waits until a port exists, and opens it. A device never signals the end of its list of ports,
    /// so use a [deadline](Wait::until) if this one may be missing.
    pub fn open<'a>(
        &mut self,
        port: impl Into<Selector<'a>>,
        wait: impl Wait,
    ) -> Result<Console, Error> {
        let port = port.into();
        let queues = self.0.block_on(wait, |manager| poll(manager)?.open(port))?;
        Console::from_queues(queues, Some(self.0.clone()))
    }

    /// As [`open`](Self::open), on any executor.
    pub async fn open_async<'a>(
        &mut self,
        port: impl Into<Selector<'a>>,
    ) -> Result<Console, Error> {
        let port = port.into();
        let queues = self.0.await_on(PORTS_CHANNEL, |manager| poll(manager)?.open(port)).await?;
        Console::from_queues(queues, Some(self.0.clone()))
    }

    /// A port whose [`info`](Self::info) has changed, once or more, since this last returned it.
    pub fn try_next_change(&mut self) -> Result<Option<PortId>, Error> {
        self.0.with(take_change)
    }

    /// Waits until [`try_next_change`](Self::try_next_change) returns a port.
    pub fn next_change(&mut self, wait: impl Wait) -> Result<PortId, Error> {
        self.0.block_on(wait, take_change)
    }

    /// As [`next_change`](Self::next_change), on any executor.
    pub async fn next_change_async(&mut self) -> Result<PortId, Error> {
        self.0.await_on(PORTS_CHANNEL, take_change).await
    }

    /// The state of port `id`, if it exists.
    pub fn info(&self, id: PortId) -> Option<PortInfo> {
        self.0.with(|manager| manager.info(id))
    }

    /// The ports that exist.
    pub fn iter(&self) -> impl Iterator<Item = (PortId, PortInfo)> {
        let count = self.0.with(|manager| manager.slots.len() as u8);
        (0..count).map(PortId).filter_map(|id| Some((id, self.info(id)?)))
    }

    /// The device, for its [interrupts](Device::interrupts) and features.
    pub fn device(&self) -> &Device {
        self.0.device()
    }
}

fn poll(manager: &mut PortManager) -> Result<&mut PortManager, Error> {
    manager.poll()?;
    manager.message_error.take().map_or(Ok(manager), Err)
}

fn take_change(manager: &mut PortManager) -> Result<Option<PortId>, Error> {
    let mut slots = poll(manager)?.slots.iter_mut().flatten();
    Ok(slots.find_map(|slot| mem::take(&mut slot.has_changed).then_some(slot.queues.id)))
}

impl fmt::Debug for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
