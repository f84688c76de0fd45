//! Setting the device up.

use super::protocol::NinePProtocol;
use crate::device::{Needs, Setup};
use crate::drivers::name::Name;
use crate::logging::log_errors;
use crate::queue::message::{Message, MessageQueue, Transaction};
use crate::wire::Field;
use crate::wire::ninep::{Config, MOUNT_TAG, REQUESTQ};
use crate::{DeviceType, Error, Options, Platform, Transport, field};

/// The name that identifies one of the host's shared directories.
pub type MountTag = Name<255>;

/// A 9P transport. The [module](super) has an example, and [`MessageQueue`] has the calls.
///
/// Unless a request that timed out or was cancelled is a read or a lock, later requests other than `Tflush`
/// and `Tversion` are ordered after it. Dropping the driver waits for its requests, and resets the device.
pub type NineP<M = Transaction> = MessageQueue<NinePProtocol, M>;

const NEEDS: Needs = Needs { device_type: DeviceType::NINE_P, features: MOUNT_TAG, queues: 1 };

impl NineP {
    /// Sets the device up with the default [`Options`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }

    /// Sets the device up.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        Self::with_payload(transport, platform, options)
    }
}

impl<M: Message> NineP<M> {
    /// Sets the device up for zero-copy requests of any type, such as a [`Transfer`](super::Transfer), which
    /// has an example.
    pub fn with_payload(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        log_errors!(NINE_P, {
            let mut setup = Setup::new(transport, platform, NEEDS, options)?;
            let share = Self::on_queue(&mut setup, REQUESTQ)?;
            setup.finish()?;
            Ok(share)
        })
    }

    /// Reads the mount tag from the device.
    pub fn mount_tag(&self) -> Result<MountTag, Error> {
        if !self.device().features().contains(MOUNT_TAG) {
            return Err(Error::missing_features(DeviceType::NINE_P, MOUNT_TAG));
        }
        let tag = self.device().with_config(|config| {
            let len = usize::from(config.get(field!(Config, tag_len))?.get());
            let mut bytes = [0; MountTag::MAX];
            let Some(bytes) = bytes.get_mut(..len) else { return Ok(None) };
            config.get_bytes(Field::new(size_of::<Config>()), bytes)?;
            Ok(MountTag::parse(bytes))
        })?;
        tag.ok_or(Error::NameTooLong { max_len: MountTag::MAX })
    }
}
