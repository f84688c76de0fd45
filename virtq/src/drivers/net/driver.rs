//! Device set-up, and waiting on a pair of queues.

use core::mem;

use super::control::Control;
use super::options::{MAX_PAIRS, NetOptions};
use super::pair::{Pair, PairConfig};
use super::rx::Rx;
use super::tx::Tx;
use crate::device::{Device, Needs, Setup};
use crate::dma::PlatformBox;
use crate::drivers::support::QueueIter;
use crate::logging::log_errors;
use crate::queue::BufferPoolConfig;
use crate::wait::Source;
use crate::wire::net::{self, Config};
use crate::wire::{Field, Le16, QueueIndex};
use crate::{DeviceType, Error, Features, Platform, Transport, field};

/// A network device. The [module](super) has examples.
///
/// Its parts can be moved and dropped independently; dropping the last one resets the device. A
/// [wait](crate::wait) on the whole ends with a frame, or with a free transmit buffer if there was
/// none.
#[derive(Debug)]
pub struct Net {
    /// The first receive queue.
    pub rx: Rx,
    /// The first transmit queue.
    pub tx: Tx,
    /// The address, link state, filters and additional queues.
    pub control: Control,
}

impl Net {
    /// Initialises the device with the default [`NetOptions`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, NetOptions::new())
    }

    /// Initialises the device with [`NetOptions`], or plain [`Options`](crate::Options).
    ///
    /// [`Error::OutOfMemory`] reports the total that the queues and their buffers need.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: impl Into<NetOptions>,
    ) -> Result<Self, Error> {
        log_errors!(NETWORK, {
            let options = options.into();
            let (features, queues) = (options.features, 2 * options.max_pairs + 1);
            let needs = Needs { device_type: DeviceType::NETWORK, features, queues };
            Self::create_queues(Setup::new(transport, platform, needs, options.common)?, &options)
        })
    }

    /// The device, for its [interrupts](Device::interrupts), features and platform.
    #[inline]
    pub fn device(&self) -> &Device {
        self.rx.device()
    }

    fn create_queues(mut setup: Setup, options: &NetOptions) -> Result<Self, Error> {
        let device = setup.device();
        let mtu = read_field(device, net::MTU, field!(Config, mtu), net::ETH_MIN_MTU, u16::MAX)?;
        let mtu = mtu.unwrap_or(options.mtu);
        let offered_pairs =
            read_field(device, net::MQ, field!(Config, max_virtqueue_pairs), 1, MAX_PAIRS)?;
        let offered_pairs = offered_pairs.unwrap_or(1);

        let pair_count = offered_pairs.min(options.max_pairs);
        let config = PairConfig::new(device.features(), mtu, options);
        let mut create_control = || {
            let mut pairs =
                PlatformBox::slice(setup.device().platform(), pair_count.into(), |_| None)?;
            for (slot, pair_index) in pairs.iter_mut().zip(0..) {
                *slot = Some(config.create_pair(&mut setup, pair_index)?);
            }
            Control::new(&mut setup, offered_pairs, mtu, QueueIter::new(pairs))
        };
        let mut control = match create_control() {
            Err(Error::OutOfMemory { .. }) => {
                // Everything has been freed again, so the caller needs the total. The control
                // queue takes no more than a queue of one small buffer.
                let [control_index, _] = net::pair_queues(offered_pairs);
                let control_len =
                    BufferPoolConfig::new(1, 1).estimate_memory(&mut setup, control_index);
                let pairs_len =
                    config.estimate_memory(&mut setup).saturating_mul(pair_count.into());
                return Err(Error::OutOfMemory { bytes: pairs_len.saturating_add(control_len) });
            }
            outcome => outcome?,
        };
        setup.finish()?;
        let Pair { mut rx, tx } = control.take_pair().ok_or(Error::NoQueue(QueueIndex(0)))?;
        rx.kick();
        Ok(Self { rx, tx, control })
    }
}

/// Reads a configuration field that exists only with `feature`, and must be within `min..=max`.
fn read_field(
    device: &Device,
    feature: Features,
    field: Field<Le16>,
    min: u16,
    max: u16,
) -> Result<Option<u16>, Error> {
    if !device.features().contains(feature) {
        return Ok(None);
    }
    let value = device.with_config(|config| config.get(field))?.get();
    (min..=max).contains(&value).then_some(Some(value)).ok_or(Error::BadConfig(field.offset()))
}

fn arm_pair(rx: &mut Rx, tx: &mut Tx) -> bool {
    // `can_send` reclaims used buffers, which would otherwise end every wait.
    let is_tx_ready = tx.is_full() && (!matches!(tx.can_send(), Ok(false)) || tx.arm());
    let is_rx_blocked = mem::take(&mut tx.is_blocking_rx) && tx.is_full();
    (rx.arm() && !is_rx_blocked) | is_tx_ready
}

macro_rules! impl_source {
    ($($name:ident),+) => {$(
        impl Source for $name {
            fn device(&self) -> &Device {
                self.rx.device()
            }

            fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
                self.rx.queues().into_iter().chain(self.tx.queues())
            }

            fn arm(&mut self) -> bool {
                arm_pair(&mut self.rx, &mut self.tx)
            }
        }
    )+};
}

impl_source!(Net, Pair);
