//! For each rule of a device type or of PCI, minimal drivers that violate it.

pub mod balloon;
pub mod fs;
pub mod gpu;
pub mod net;
pub mod pci;
pub mod responses;
pub mod rtc;
pub mod sound;
pub mod stream;
pub mod vsock;

use virtq_emu::Violation;
use virtq_emu::rules::Rule;

/// A rule, and a function that violates it and returns what the device reported.
pub type Case = (&'static Rule, fn() -> Vec<Violation>);
