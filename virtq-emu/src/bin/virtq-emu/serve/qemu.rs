//! The options that attach a served device to QEMU.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::units::shell_word;

#[derive(Clone, Copy)]
pub enum Device {
    Blk { queues: u16 },
    Entropy,
    Net,
}

#[derive(Clone, Copy, clap::ValueEnum, strum::Display)]
pub enum Transport {
    #[strum(to_string = "PCI")]
    Pci,
    #[strum(to_string = "virtio-mmio")]
    Mmio,
}

impl Transport {
    pub fn other(self) -> Self {
        match self {
            Self::Pci => Self::Mmio,
            Self::Mmio => Self::Pci,
        }
    }
}

/// A back end can map only memory that QEMU shares.
const MEMORY: &str =
    "-m 1G -object memory-backend-memfd,id=ram,size=1G,share=on -machine memory-backend=ram";

impl Device {
    /// One line for a shell. `packed=on` only offers the packed ring, so the driver chooses.
    pub fn format_options(self, transport: Transport, socket: &Path) -> String {
        let (bus_options, suffix) = match transport {
            Transport::Pci => ("", "-pci"),
            // QEMU's virtio-mmio devices are legacy by default.
            Transport::Mmio => ("-global virtio-mmio.force-legacy=false ", ""),
        };
        let (id, device) = match self {
            // QEMU would otherwise request a queue for each of the guest's processors.
            Self::Blk { queues } => {
                ("blk", format!("-device vhost-user-blk{suffix},chardev=blk,num-queues={queues}"))
            }
            Self::Entropy => ("rng", format!("-device vhost-user-rng{suffix},chardev=rng")),
            Self::Net => {
                let device = match transport {
                    // Without KVM, QEMU 7.2 crashes when a guest enables MSI-X for this device.
                    Transport::Pci => "virtio-net-pci,netdev=loop,vectors=0",
                    Transport::Mmio => "virtio-net-device,netdev=loop",
                };
                ("net", format!("-netdev vhost-user,id=loop,chardev=net -device {device}"))
            }
        };
        // QEMU takes a doubled comma as part of the value.
        let parts: Vec<_> = socket.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
        let path = shell_word(&parts.join(&b",,"[..]));
        format!("{MEMORY} {bus_options}-chardev socket,id={id},path={path} {device},packed=on")
    }
}
