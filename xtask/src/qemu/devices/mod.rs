//! The host's side of each device type's checks. The kernel's is in `examples/kernel/src/checks`.

mod balloon;
mod blk;
mod blk_features;
mod display;
mod edid;
mod entropy;
mod input;
mod net;
mod ninep;
mod scsi;
mod serial;
mod shared_directory;
mod sound;
#[cfg(target_os = "linux")]
mod tso;
#[cfg(target_os = "linux")]
pub mod virtio_fs;
mod vnc;
#[cfg(target_os = "linux")]
mod vsock;

use std::path::Path;
use std::process::Command;

use anyhow::Result;

pub use self::blk::StampedImage;
pub use self::input::InputKind;
use super::boot::{Combination, Variant};
use super::guest::{Guest, Log};
use super::machine::{Ring, Transport};

/// A type of device, or a feature of one.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Device {
    #[value(alias = "blk")]
    Block,
    #[value(alias = "serial")]
    Console,
    #[value(alias = "rng")]
    Entropy,
    #[value(alias = "net")]
    Network,
    /// A network device with offloads and two pairs of queues, on a tap.
    Tso,
    #[value(name = "9p", alias = "ninep")]
    NineP,
    #[value(alias = "fs")]
    VirtioFs,
    Balloon,
    Scsi,
    Input,
    #[value(alias = "gpu")]
    Display,
    Edid,
    #[value(alias = "snd")]
    Sound,
    #[value(alias = "socket")]
    Vsock,
}

/// A device's back end during one boot.
pub trait Fixture {
    /// QEMU's name for the model, without its transport, and the properties that lead to its back end.
    fn get_device_arguments(&self) -> (&str, &str);

    /// The properties of further devices of the same model, for the same boot.
    fn list_further_devices(&self) -> &[String] {
        &[]
    }

    /// Adds the devices on the device's own bus, whose arguments must follow its own.
    fn attach_children(&self, _qemu: &mut Command) {}

    /// Handles each `name: value` line as the kernel prints it. An error ends the boot.
    fn handle_line(&mut self, _name: &str, _value: &str, _guest: &mut Guest) -> Result<()> {
        Ok(())
    }

    /// Checks the kernel's effects, and returns notes for the report.
    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>>;
}

impl Device {
    /// Why QEMU cannot serve this device in `combination`, if it cannot.
    pub fn get_skip_reason(self, combination: &Combination) -> Option<&'static str> {
        let Combination { transport, ring, .. } = *combination;
        match self {
            Self::Input | Self::Display | Self::Edid | Self::Sound
                if transport == Transport::LegacyPci =>
            {
                Some("QEMU's PCI model of this device is modern only")
            }
            Self::VirtioFs if !cfg!(target_os = "linux") => Some("virtiofsd needs Linux"),
            Self::VirtioFs if transport.is_legacy() || ring == Ring::Packed => {
                Some("virtiofsd has only modern split rings")
            }
            Self::Tso if !cfg!(target_os = "linux") => Some("a network namespace needs Linux"),
            Self::Vsock if !cfg!(target_os = "linux") => Some("vhost-device-vsock needs Linux"),
            Self::Vsock if transport.is_legacy() || ring == Ring::Packed => {
                Some("vhost-device-vsock has only modern split rings")
            }
            _ => None,
        }
    }

    /// The name that `virtq::DeviceType` prints.
    pub fn get_type_name(self) -> String {
        match self {
            Self::Edid => "display".into(),
            Self::Scsi => "SCSI".into(),
            Self::Tso => "network".into(),
            _ => super::get_value_name(&self),
        }
    }

    /// Whether each combination boots with every set of ring features. If not, they rotate.
    pub fn runs_every_variant(self) -> bool {
        matches!(self, Self::Block | Self::Console | Self::Entropy | Self::Network)
    }

    /// Makes a back end in `directory`, where QEMU will run, and adds its arguments to `qemu`.
    pub fn prepare(
        self,
        directory: &Path,
        variant: &Variant,
        qemu: &mut Command,
    ) -> Result<Box<dyn Fixture>> {
        Ok(match self {
            Self::Block if variant.has_optional_features => {
                Box::new(blk_features::Disk::new(directory, variant.read_only, qemu)?)
            }
            Self::Block => Box::new(blk::Disk::new(directory, variant, qemu)?),
            Self::Console => Box::new(serial::Ports::new(directory, qemu)?),
            Self::Display => Box::new(display::Monitor::new(directory, qemu)),
            Self::Edid => Box::new(edid::Monitors::new(directory)),
            Self::Sound => Box::new(sound::Audio::new(directory, qemu)?),
            Self::Entropy => Box::new(entropy::Source::new(directory, qemu)?),
            Self::Network => Box::new(net::Network::new(qemu)?),
            #[cfg(target_os = "linux")]
            Self::Tso => Box::new(tso::Tap::new(directory, qemu)?),
            #[cfg(target_os = "linux")]
            Self::Vsock => Box::new(vsock::Sockets::new(directory, variant.long, qemu)?),
            #[cfg(not(target_os = "linux"))]
            Self::Tso | Self::Vsock | Self::VirtioFs => {
                unreachable!("`get_skip_reason` excludes it")
            }
            #[cfg(target_os = "linux")]
            Self::VirtioFs => Box::new(virtio_fs::FileSystem::new(directory, qemu)?),
            Self::Balloon => Box::new(balloon::Balloon::new(!variant.indirect, qemu)),
            Self::NineP => Box::new(ninep::Share::new(directory, qemu)?),
            Self::Scsi => Box::new(scsi::Host::new(directory, qemu)?),
            Self::Input => Box::new(input::InputInjector::new(directory, variant.input_kind, qemu)),
        })
    }
}
