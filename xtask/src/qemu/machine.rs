//! The machines that the kernel boots on, and how devices are attached to them.

use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::tools::output;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
    #[value(alias = "riscv64gc-unknown-none-elf")]
    Riscv64,
    #[value(alias = "riscv32imac-unknown-none-elf")]
    Riscv32,
    #[value(alias = "aarch64-unknown-none")]
    Aarch64,
    #[value(name = "aarch64_be", aliases = ["aarch64-be", "aarch64_be-unknown-none-softfloat"])]
    Aarch64Be,
    #[value(alias = "armebv7r-none-eabi")]
    Armeb,
    #[value(name = "x86_64", aliases = ["x86-64", "x86_64-unknown-none"])]
    X86_64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Transport {
    Mmio,
    LegacyMmio,
    Pci,
    LegacyPci,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Ring {
    Split,
    Packed,
}

/// Returns whether the devices of `qemu-system-{system}` have `in_order`, which came in QEMU 9.1. If
/// not, it prints that those runs are left out.
pub fn supports_in_order(system: &str) -> Result<bool> {
    let properties = output(super::system(system).args(["-device", "virtio-blk-device,help"]))?;
    let is_supported = properties.contains(" in_order=");
    if !is_supported {
        println!("in-order rings not run: qemu-system-{system} is older than 9.1");
    }
    Ok(is_supported)
}

impl Target {
    pub fn triple(self) -> &'static str {
        match self {
            Self::Riscv64 => "riscv64gc-unknown-none-elf",
            Self::Riscv32 => "riscv32imac-unknown-none-elf",
            Self::Aarch64 => "aarch64-unknown-none",
            Self::Aarch64Be => "aarch64_be-unknown-none-softfloat",
            Self::Armeb => "armebv7r-none-eabi",
            Self::X86_64 => "x86_64-unknown-none",
        }
    }

    /// The suffix of this target's `qemu-system-` program.
    pub fn system(self) -> &'static str {
        match self {
            Self::Riscv64 => "riscv64",
            Self::Riscv32 => "riscv32",
            Self::Aarch64 | Self::Aarch64Be => "aarch64",
            Self::Armeb => "arm",
            Self::X86_64 => "x86_64",
        }
    }

    /// A machine with no devices yet, whose serial port is standard output.
    pub fn create_command(self, transport: Transport) -> Command {
        let machine = match self {
            Self::Riscv64 | Self::Riscv32 => "-M virt -bios none",
            Self::Aarch64 | Self::Aarch64Be => "-M virt,highmem=off -cpu cortex-a57 -semihosting",
            Self::Armeb => "-M virt,highmem=off -cpu cortex-a15 -semihosting",
            Self::X86_64 if transport.is_pci() => "-M q35 -device isa-debug-exit,iobase=0xf4",
            Self::X86_64 => "-M microvm -device isa-debug-exit,iobase=0xf4",
        };
        let mut qemu = super::system(self.system());
        qemu.args(machine.split(' '));
        qemu.args(
            "-accel tcg -nic none -nodefaults -no-reboot -display none -serial stdio".split(' '),
        );
        if transport == Transport::Mmio {
            qemu.args(["-global", "virtio-mmio.force-legacy=false"]);
        }
        qemu
    }

    /// QEMU's exit status when the kernel succeeds.
    pub fn success_code(self) -> i32 {
        if self == Self::X86_64 { 33 } else { 0 }
    }
}

impl Transport {
    pub fn is_legacy(self) -> bool {
        matches!(self, Self::LegacyMmio | Self::LegacyPci)
    }

    pub fn is_pci(self) -> bool {
        matches!(self, Self::Pci | Self::LegacyPci)
    }

    /// Adds a device, such as `virtio-blk`. On PCI it may go behind a bridge.
    pub fn attach(self, qemu: &mut Command, model: &str, properties: &str, bridged: bool) {
        let (kind, bridge) = match self {
            Self::Mmio | Self::LegacyMmio => ("device", None),
            // It has no legacy interface, and so no property to disable one.
            Self::Pci if model == "vhost-user-fs" => ("pci", Some("pcie-root-port,chassis=1")),
            Self::Pci => ("pci,disable-legacy=on", Some("pcie-root-port,chassis=1")),
            Self::LegacyPci => ("pci,disable-modern=on", Some("pci-bridge,chassis_nr=1,shpc=off")),
        };
        // With eight vectors each queue gets its own. With the default, the last is shared.
        let bus_properties = match bridge {
            Some(bridge) if bridged => {
                qemu.args(["-device", &format!("{bridge},id=bridge")]);
                ",bus=bridge"
            }
            Some(_) => ",vectors=8",
            None => "",
        };
        qemu.args(["-device", &format!("{model}-{kind}{bus_properties},{properties}")]);
    }
}
