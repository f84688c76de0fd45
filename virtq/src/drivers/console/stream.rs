//! The handles to one open port.

use core::future::poll_fn;
use core::pin::pin;
use core::task::{Poll, ready};
use core::{fmt, mem};

use super::control::PortManager;
use super::queues::PortQueues;
use crate::device::{Device, Needs, Setup};
use crate::dma::PlatformArc;
use crate::drivers::duplex::{self, drain, duplex};
use crate::logging::log_errors;
use crate::wait::{self, Shared, Source};
use crate::wire::QueueIndex;
use crate::wire::console::{Config, EMERG_WRITE, PortId, SIZE, Size};
use crate::{Blocking, DeviceType, Error, Options, Platform, Transport, Wait, field};

/// An open port, whose halves can move to different tasks or locks. The [module](super) has an example.
///
/// Dropping both waits for the device to read written data, for up to
/// [`max_polls`](Transport::max_polls) polls without progress. It then closes a port from
/// [`Ports`](super::Ports), or resets a device from [`Console::new`].
#[derive(Debug)]
pub struct Console {
    /// The bytes from the host.
    pub input: Input,
    /// The bytes to the host.
    pub output: Output,
}

/// The read half of a [`Console`]. Data stays in the driver's buffers until a call returns it, so
/// none is lost to a slow reader, a timeout or a dropped future.
#[derive(Debug)]
pub struct Input(Half);

/// The write half of a [`Console`].
#[derive(Debug)]
pub struct Output(Half);

struct Half {
    port: PlatformArc<OpenPort>,
    queue: QueueIndex,
}

struct OpenPort {
    queues: PlatformArc<PortQueues>,
    manager: Option<Shared<PortManager>>,
}

pub(super) const NEEDS: Needs =
    Needs { device_type: DeviceType::CONSOLE, features: SIZE.union(EMERG_WRITE), queues: 2 };

impl Console {
    /// Sets a device up with the default [`Options`], and opens port 0 only.
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }

    /// As [`new`](Self::new). A port has at most 8 buffers in each direction.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        log_errors!(CONSOLE, {
            let mut setup = Setup::new(transport, platform, NEEDS, options)?;
            let console = Self::from_queues(PortQueues::new(&mut setup, PortId(0), 2048)?, None)?;
            setup.finish()?;
            console.input.0.port.queues.rx.lock().kick();
            Ok(console)
        })
    }

    pub(super) fn from_queues(
        queues: PlatformArc<PortQueues>,
        manager: Option<Shared<PortManager>>,
    ) -> Result<Self, Error> {
        let (id, platform) = (queues.id, queues.device.platform().clone());
        let port = PlatformArc::new(&platform, OpenPort { queues, manager })?;
        let input = Input(Half { port: port.clone(), queue: id.receive_queue() });
        Ok(Self { input, output: Output(Half { port, queue: id.transmit_queue() }) })
    }

    /// The port's id.
    pub fn id(&self) -> PortId {
        self.output.0.port.queues.id
    }

    /// The device, for its [interrupts](Device::interrupts) and features.
    pub fn device(&self) -> &Device {
        &self.output.0.port.queues.device
    }
}

impl Input {
    /// Reads available data, and returns its length, which is 0 only if `data` is empty.
    ///
    /// A removed port returns its remaining data, and then [`Error::PortRemoved`].
    pub fn try_read(&mut self, data: &mut [u8]) -> Result<Option<usize>, Error> {
        self.0.port.queues.read(data)
    }

    /// Whether there is data to read.
    pub fn is_ready(&mut self) -> Result<bool, Error> {
        Ok(self.0.port.queues.with_input(|_| 0)?.is_some())
    }

    /// Waits for at least one byte, and returns the length read.
    pub fn read(&mut self, data: &mut [u8], wait: impl Wait) -> Result<usize, Error> {
        self.0.block_on(wait, |queues| queues.read(data))
    }

    /// As [`read`](Self::read), on any executor. A dropped future has read nothing.
    pub async fn read_async(&mut self, data: &mut [u8]) -> Result<usize, Error> {
        self.0.await_on(|queues| queues.read(data)).await
    }
}

impl Output {
    /// Sends a prefix of `data` if a buffer is free, and returns its length: 0 only if `data` is empty.
    pub fn try_write(&mut self, data: &[u8]) -> Result<Option<usize>, Error> {
        self.0.port.queues.write(data)
    }

    /// Whether the next write accepts data at once.
    pub fn is_ready(&mut self) -> Result<bool, Error> {
        self.0.port.queues.check_present()?;
        self.0.port.queues.tx.lock().can_send()
    }

    /// Whether the device has taken all written data.
    pub fn is_flushed(&mut self) -> Result<bool, Error> {
        Ok(self.0.port.queues.count_in_flight()? == 0)
    }

    /// Waits until it can send a prefix of `data`, and returns its length. A timeout sends nothing.
    pub fn write(&mut self, data: &[u8], wait: impl Wait) -> Result<usize, Error> {
        self.0.block_on(wait, |queues| queues.write(data))
    }

    /// Waits until it [is flushed](Self::is_flushed).
    pub fn flush(&mut self, wait: impl Wait) -> Result<(), Error> {
        self.0.block_on(wait, |queues| Ok((queues.count_in_flight()? == 0).then_some(())))
    }

    /// As [`write`](Self::write), on any executor. A dropped future has sent nothing.
    pub async fn write_async(&mut self, data: &[u8]) -> Result<usize, Error> {
        self.0.await_on(|queues| queues.write(data)).await
    }

    /// As [`flush`](Self::flush), on any executor.
    pub async fn flush_async(&mut self) -> Result<(), Error> {
        self.0.await_on(|queues| Ok((queues.count_in_flight()? == 0).then_some(()))).await
    }

    /// The size of the host's terminal, if known. [`Ports::next_change`](super::Ports::next_change)
    /// reports a change, or [`Device::config_change`] for a console from [`Console::new`].
    pub fn size(&self) -> Result<Option<Size>, Error> {
        let OpenPort { queues, manager } = &*self.0.port;
        queues.check_present()?;
        let size =
            manager.as_ref().and_then(|shared| shared.with(|ports| ports.info(queues.id))?.size);
        if size.is_some() || queues.id != PortId(0) || !queues.device.features().contains(SIZE) {
            return Ok(size);
        }
        queues.device.with_config(|config| {
            Ok(Size::from_wire(
                config.get(field!(Config, cols))?,
                config.get(field!(Config, rows))?,
            ))
        })
    }
}

duplex!(Console);

/// Each `write!` ends with a flush, since this trait has no method for one.
impl<T: AsMut<Output>, W: Wait> fmt::Write for Blocking<T, W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.as_mut().write_all(text.as_bytes(), &mut self.1).or(Err(fmt::Error))
    }

    fn write_fmt(&mut self, arguments: fmt::Arguments<'_>) -> fmt::Result {
        struct WriteFn<F>(F);

        impl<F: FnMut(&str) -> Result<(), Error>> fmt::Write for WriteFn<F> {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                (self.0)(text).or(Err(fmt::Error))
            }
        }

        let (output, wait, mut has_written) = (self.0.as_mut(), &mut self.1, false);
        let write = |text: &str| {
            if mem::replace(&mut has_written, true) {
                wait::check_deadline(wait)?;
            }
            output.submit_all(text.as_bytes(), wait)
        };
        fmt::write(&mut WriteFn(write), arguments)?;
        output.flush(wait).or(Err(fmt::Error))
    }
}

/// With several ports, a wait also polls the control queues, which report the port's removal.
impl Half {
    fn block_on<T>(
        &self,
        wait: impl Wait,
        mut attempt: impl FnMut(&PortQueues) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let (OpenPort { queues, manager }, sleeps) = (&*self.port, wait.sleeps());
        let Some(manager) = manager else {
            return wait::block_on(&mut { self }, wait, |_| attempt(queues));
        };
        attempt(queues).transpose().unwrap_or_else(|| {
            manager.block_on(wait, |manager| {
                // Without `EVENT_IDX`, every completion that the attempt misses interrupts.
                _ = sleeps && { self }.arm();
                manager.poll().and_then(|_| attempt(queues))
            })
        })
    }

    async fn await_on<T>(
        &self,
        mut attempt: impl FnMut(&PortQueues) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let OpenPort { queues, manager } = &*self.port;
        let is_removed =
            |ports: &mut PortManager| ports.poll().map(|_| queues.check_present().err());
        let channel = self.queue.0.into();
        let mut removal = pin!(manager.as_ref().map(|ports| ports.await_on(channel, is_removed)));
        poll_fn(|context| {
            let poll = wait::poll(&mut { self }, context, |_| attempt(queues));
            let (Poll::Pending, Some(removal)) = (&poll, removal.as_mut().as_pin_mut()) else {
                return poll;
            };
            let error = ready!(removal.poll(context))?;
            Poll::Ready(attempt(queues)?.ok_or(error))
        })
        .await
    }
}

impl Source for &Half {
    fn device(&self) -> &Device {
        &self.port.queues.device
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        [self.queue]
    }

    fn arm(&mut self) -> bool {
        let queues = &self.port.queues;
        let is_input = self.queue == queues.id.receive_queue();
        if is_input { queues.rx.lock().arm() } else { queues.tx.lock().arm() }
    }
}

macro_rules! impl_source {
    ($($half:ty),+) => {$(
        impl Source for $half {
            fn device(&self) -> &Device {
                &self.0.port.queues.device
            }

            fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
                [self.0.queue]
            }

            fn arm(&mut self) -> bool {
                (&self.0).arm()
            }
        }
    )+};
}

impl_source!(Input, Output);

impl Drop for OpenPort {
    fn drop(&mut self) {
        let Self { queues, manager: Some(manager) } = self else { return };
        // `PORT_OPEN` is on another queue, and must not overtake the data.
        drain(&queues.device, || queues.count_in_flight().unwrap_or(0) as u64);
        manager.with(|manager| manager.close(queues.id));
        drain(&queues.device, || manager.with(PortManager::poll).unwrap_or(false).into());
    }
}

impl fmt::Debug for Half {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {}", self.port.queues.id)
    }
}
