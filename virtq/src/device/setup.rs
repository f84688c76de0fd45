//! The handshake (§3.1).

use core::any::Any;

use portable_atomic::Ordering::{Relaxed, Release};

use super::options::Options;
use super::recovery::RecoveredTransport;
use super::state::{Device, phase};
use crate::dma::{AnyPlatform, PlatformBox};
use crate::mem::{AtomicAccess, Barrier, BarrierScope, MemoryAccess};
use crate::wire::{DeviceType, Features, QueueIndex, Status};
use crate::{Error, Platform, Transport};

/// The ring and transport features that every driver gains with no code of its own.
const COMMON: Features = Features::VERSION_1
    .union(Features::ANY_LAYOUT)
    .union(Features::INDIRECT_DESC)
    .union(Features::EVENT_IDX)
    .union(Features::ACCESS_PLATFORM)
    .union(Features::ORDER_PLATFORM)
    .union(Features::IN_ORDER)
    .union(Features::NOTIFICATION_DATA)
    .union(Features::RING_RESET)
    .union(if cfg!(feature = "packed") { Features::RING_PACKED } else { Features::empty() });

/// Bits 24 to 40 and 43 to 49 (§2.2). They change how rings and transports work, so agreeing to one
/// that this crate does not implement would let the device access memory unchecked.
const RESERVED: Features = Features::from_bits_retain(0x0003_f9ff_ff00_0000);

/// What a driver requests of its device.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// The type of device that it drives.
    pub device_type: DeviceType,
    /// The device-specific features that it can use. It gets those that the device offers.
    pub features: Features,
    /// How many queues it makes at most. They are numbered from 0, except that the last may have
    /// any higher index, as a control queue does.
    pub queues: u16,
}

/// A device between negotiation and `DRIVER_OK`: the time to read its configuration and to make its
/// queues. Dropping it unfinished tells the device that the driver failed.
///
/// [`Queue`](crate::Queue) has an example.
#[derive(Debug)]
pub struct Setup {
    device: Device,
    options: Options,
}

impl Setup {
    /// Resets the device and negotiates features.
    #[inline]
    pub fn new(
        transport: impl Transport,
        platform: impl Platform,
        needs: Needs,
        options: Options,
    ) -> Result<Self, Error> {
        let (expected, found) = (needs.device_type, transport.device_type());
        if found != expected {
            return Err(Error::WrongDevice { expected, found });
        }
        let requested = (COMMON | (needs.features - RESERVED)) - options.masked;
        if let Some(recovered) = (&transport as &dyn Any).downcast_ref::<RecoveredTransport>() {
            return Self::restart(recovered.0.clone(), requested, needs, options);
        }
        if !transport.reaches(platform.profile().space) {
            return Err(Error::PlatformMismatch);
        }
        let platform = AnyPlatform::new(platform)?;
        // SAFETY: the closure is a plain coercion.
        let transport = unsafe {
            PlatformBox::<dyn Transport>::new_unsized(&platform, transport, |pointer| pointer)
        }?;
        let dependencies = expected.feature_dependencies();
        Self::start(&platform, transport, requested, dependencies, needs.queues, options)
    }

    #[inline(never)]
    fn start(
        platform: &AnyPlatform,
        transport: PlatformBox<dyn Transport>,
        requested: Features,
        dependencies: &[(Features, Features)],
        queue_count: u16,
        options: Options,
    ) -> Result<Self, Error> {
        let mut setup = Self::begin(Device::new(platform, transport, queue_count)?, options);
        let features = setup.negotiate(requested, Features::empty(), dependencies)?;
        // The device has not been shared yet.
        if let Some(shared) = setup.device.0.get_mut() {
            shared.features = features;
        }
        Ok(setup)
    }

    /// Other handles read the features without a lock, so they must not change.
    fn restart(
        device: Device,
        requested: Features,
        needs: Needs,
        options: Options,
    ) -> Result<Self, Error> {
        if usize::from(needs.queues) >= device.0.wakers.len() {
            return Err(Error::NoQueue(QueueIndex(needs.queues - 1)));
        }
        device.lock().setup_count += 1;
        let (setup, features) = (Self::begin(device.clone(), options), device.features());
        setup.negotiate(requested & features, features, &[])?;
        Ok(setup)
    }

    /// The caller has added the new value to `setup_count`, and dropping it subtracts it.
    fn begin(device: Device, options: Options) -> Self {
        if options.keeps_interrupts_enabled {
            device.0.keeps_interrupts_enabled.store(true, Relaxed);
        }
        Self { device, options }
    }

    fn negotiate(
        &self,
        requested: Features,
        mut required: Features,
        dependencies: &[(Features, Features)],
    ) -> Result<Features, Error> {
        let (device, transport) = (&self.device, self.device.transport());
        let mut control = device.lock();
        control.is_reset_complete = device.reset_transport();
        if !control.is_reset_complete {
            return Err(Error::ResetTimedOut);
        }
        Device::free_deferred(control);
        let mut control = device.lock();
        (control.is_reset_complete, control.last_queue) = (false, None);
        device.0.phase.store(phase::SETUP, Relaxed);

        transport.set_status(Status::ACKNOWLEDGE);
        transport.set_status(Status::ACKNOWLEDGE | Status::DRIVER);
        let (mut features, is_legacy) =
            (transport.offered_features() & requested, transport.is_legacy());
        if is_legacy {
            features &= Features::from_bits_retain(u32::MAX.into());
        } else {
            features -= Features::ANY_LAYOUT;
            required |= Features::VERSION_1;
        }
        for &(dependents, any_of) in dependencies {
            if !features.intersects(any_of) {
                features -= dependents;
            }
        }
        if device.platform().profile().translated {
            required |= Features::ACCESS_PLATFORM;
        }
        let device_type = transport.device_type();
        if !features.contains(required) {
            return Err(Error::missing_features(device_type, required - features));
        }
        transport.accept_features(features);
        if !is_legacy {
            transport.set_status(Status::ACKNOWLEDGE | Status::DRIVER | Status::FEATURES_OK);
            if !transport.status().contains(Status::FEATURES_OK) {
                return Err(Error::FeaturesRefused { device_type, features });
            }
        }
        #[cfg(feature = "log")]
        {
            drop(control);
            log::info!(target: "virtq", "{device_type} device: negotiated {}", features.display(device_type));
        }
        Ok(features)
    }

    /// The device, for its features and configuration.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The features that the device offers. Some devices number their queues by these, and not by those that
    /// were negotiated.
    pub fn offered_features(&self) -> Features {
        let _control = self.device.lock();
        self.device.transport().offered_features()
    }

    /// The options that the next queue will get. A driver changes them to size a queue its own way.
    #[inline]
    pub fn options_mut(&mut self) -> &mut Options {
        &mut self.options
    }

    /// Tells the device that the driver is ready. Queues that were filled before this need a kick.
    pub fn finish(self) -> Result<Device, Error> {
        let (device, transport) = (&self.device, self.device.transport());
        let _control = device.lock();
        device.check_cached_status()?;
        let mut status = Status::ACKNOWLEDGE | Status::DRIVER | Status::DRIVER_OK;
        status.set(Status::FEATURES_OK, !transport.is_legacy());
        // The device may read queues that were filled during set-up.
        AtomicAccess::barrier(Barrier::Doorbell, BarrierScope::Dma);
        transport.set_status(status);
        if transport.status().contains(Status::NEEDS_RESET) {
            return Err(Error::NeedsReset);
        }
        // Pairs with the load in `Device::check`.
        device.0.phase.store(phase::RUNNING, Release);
        Ok(device.clone())
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        let transport = self.device.transport();
        let mut control = self.device.lock();
        control.setup_count -= 1;
        if self.device.0.phase.load(Relaxed) == phase::SETUP || control.is_reset_complete {
            transport.set_status(transport.status() | Status::FAILED);
        }
    }
}
