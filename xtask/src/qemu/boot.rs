//! Booting one combination, and checking the kernel's output.

use std::fmt;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Result, bail, ensure};

use super::devices::{Device, InputKind};
use super::get_value_name;
use super::guest::{Guest, Log, run_guest};
use super::machine::{Ring, Target, Transport};

/// One line of the report.
pub struct Combination {
    pub target: Target,
    pub transport: Transport,
    pub ring: Ring,
    pub device: Device,
}

/// One of a combination's boots.
#[derive(Clone, Copy)]
pub struct Variant {
    pub indirect: bool,
    event_index: bool,
    in_order: bool,
    /// The device has `iommu_platform=on`, so the kernel bounces its buffers.
    restricted: bool,
    /// On PCI, the device is behind a bridge.
    bridged: bool,
    /// The device gets enough work to wrap a ring's 16-bit indices, or a socket 10 MiB each way.
    pub long: bool,
    /// A disk has its optional features turned on.
    pub has_optional_features: bool,
    /// Such a disk refuses writes.
    pub read_only: bool,
    /// What an input device is.
    pub input_kind: InputKind,
}

impl Combination {
    /// Why QEMU cannot serve this, if it cannot.
    pub fn get_skip_reason(&self) -> Option<&'static str> {
        (self.transport.is_legacy() && self.ring == Ring::Packed)
            .then_some("a legacy interface has 32 feature bits, and the packed ring's is bit 34")
            .or(self.device.get_skip_reason(self))
    }

    /// `has_in_order` is whether this QEMU can offer `IN_ORDER`.
    pub fn list_variants(&self, has_in_order: bool) -> Vec<Variant> {
        let baseline = Variant {
            indirect: true,
            event_index: true,
            in_order: false,
            restricted: false,
            bridged: false,
            long: false,
            has_optional_features: false,
            read_only: false,
            input_kind: InputKind::Keyboard,
        };
        let modern = !self.transport.is_legacy();
        let long = self.target == Target::Riscv64 && self.transport == Transport::Mmio;
        let mut variants = vec![
            Variant { long, ..baseline },
            Variant { indirect: false, bridged: self.transport.is_pci(), ..baseline },
            Variant { event_index: false, restricted: modern, ..baseline },
            Variant { indirect: false, event_index: false, ..baseline },
        ];
        let rotation = self.target as usize + self.transport as usize + self.ring as usize;
        // The sound driver declines `IN_ORDER`.
        if has_in_order && modern && self.device != Device::Sound {
            variants.push(Variant {
                in_order: true,
                indirect: rotation.is_multiple_of(2),
                ..baseline
            });
        }
        if self.device == Device::Block {
            variants.extend([false, true].map(|read_only| Variant {
                has_optional_features: true,
                read_only,
                ..baseline
            }));
        }
        if !self.device.runs_every_variant() {
            variants = vec![variants[rotation % variants.len()]];
        }
        if self.device == Device::Vsock {
            // Its back end offers no indirect tables, restricted access or in-order rings.
            let is_big_endian =
                self.target == Target::Aarch64Be && self.transport == Transport::Pci;
            let long = long || is_big_endian;
            variants[0] = Variant {
                indirect: false,
                restricted: false,
                in_order: false,
                long,
                ..variants[0]
            };
        }
        if self.device == Device::VirtioFs {
            // Its back end offers no restricted access or in-order rings.
            variants[0] = Variant { restricted: false, in_order: false, ..variants[0] };
        }
        if self.device == Device::Input {
            let pointers = [InputKind::Mouse, InputKind::Tablet];
            variants.extend(pointers.map(|input_kind| Variant { input_kind, ..variants[0] }));
        }
        variants
    }

    /// Boots `kernel` and checks the outcome. It returns the notes for this combination's line.
    pub fn boot(&self, variant: &Variant, kernel: &Path, verbose: bool) -> Result<Vec<String>> {
        let directory = tempfile::tempdir()?;
        let mut qemu = self.target.create_command(self.transport);
        Guest::configure_command(qemu.arg("-kernel").arg(kernel), directory.path());
        let mut fixture = self.device.prepare(directory.path(), variant, &mut qemu)?;
        let switches = [
            ("packed", self.ring == Ring::Packed),
            ("indirect_desc", variant.indirect),
            ("event_idx", variant.event_index),
            ("iommu_platform", variant.restricted),
        ]
        .map(|(name, on)| format!("{name}={}", if on { "on" } else { "off" }));
        let (model, backend) = fixture.get_device_arguments();
        // QEMU 7.2 lacks the property, so it cannot be given as `off`.
        let in_order = if variant.in_order { ",in_order=on" } else { "" };
        let properties = format!("{backend},{}{in_order}", switches.join(","));
        self.transport.attach(&mut qemu, model, &properties, variant.bridged);
        for backend in fixture.list_further_devices() {
            let properties = format!("{backend},{}{in_order}", switches.join(","));
            self.transport.attach(&mut qemu, model, &properties, false);
        }
        fixture.attach_children(&mut qemu);

        let handle_line =
            |name: &str, value: &str, guest: &mut Guest| fixture.handle_line(name, value, guest);
        let (status, log) = run_guest(qemu, directory.path(), verbose, handle_line)?;
        let result = status.and_then(|status| {
            let mut notes = self.check_boot(variant, status, &log)?;
            notes.extend(fixture.check(&log)?);
            Ok(notes)
        });
        result.or_else(|error| bail!("{log}  {error:#}"))
    }

    /// Checks that the kernel passed, and that it ran what this combination claims.
    fn check_boot(&self, variant: &Variant, status: ExitStatus, log: &Log) -> Result<Vec<String>> {
        ensure!(status.code() == Some(self.target.success_code()), "QEMU ended with {status}");
        let (found, bus) =
            (log.get_value("found")?, if self.transport.is_pci() { "pci" } else { "mmio" });
        ensure!(
            found.starts_with(&format!("{} on {bus} at", self.device.get_type_name())),
            "the kernel found {found}"
        );
        ensure!(log.get_value("checks passed")? != "0", "the kernel has no checks for this device");

        for features in log.parse_features()? {
            // Drivers whose handles share queues decline `EVENT_IDX`. A console's bit 1 is `MULTIPORT`.
            let is_shared = matches!(self.device, Device::Vsock | Device::Sound)
                || matches!(self.device, Device::Console) && features & 2 != 0;
            for (name, bit, expected) in [
                ("INDIRECT_DESC", 28, variant.indirect),
                ("EVENT_IDX", 29, variant.event_index && !is_shared),
                ("VERSION_1", 32, !self.transport.is_legacy()),
                ("ACCESS_PLATFORM", 33, variant.restricted),
                ("RING_PACKED", 34, self.ring == Ring::Packed),
                ("IN_ORDER", 35, variant.in_order),
            ] {
                let negotiated = features >> bit & 1 == 1;
                ensure!(negotiated == expected, "{name} is {negotiated}, and should be {expected}");
            }
        }
        let buffers = if variant.restricted { "Bounced" } else { "Coherent" };
        ensure!(log.get_value("buffers")? == buffers, "buffers should be {buffers}");

        let has_messages = self.target == Target::X86_64 && self.transport.is_pci();
        let interrupts = if has_messages { "MSI-X interrupts" } else { "wired interrupts" };
        ensure!(log.get_value(interrupts)? != "0", "no {interrupts} woke the kernel");
        let notes = [
            (interrupts, true),
            ("bridge", variant.bridged),
            ("bouncing", variant.restricted),
            ("in order", variant.in_order),
        ];
        Ok(notes.into_iter().filter(|&(_, applies)| applies).map(|(note, _)| note.into()).collect())
    }
}

impl fmt::Display for Combination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_label(
            self.target,
            self.transport,
            self.ring,
            &get_value_name(&self.device),
        ))
    }
}

/// The first columns of a line of the report.
pub fn format_label(target: Target, transport: Transport, ring: Ring, subject: &str) -> String {
    let [target, transport, ring] =
        [get_value_name(&target), get_value_name(&transport), get_value_name(&ring)];
    format!("{target:11} {transport:12} {ring:7} {subject:8}")
}
