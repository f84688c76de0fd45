//! The emulator as a checker: it reports every violation, reports none for a conforming driver, and
//! injects quirks and faults.

mod config_rules;
mod conforming;
mod cost;
mod custom_config_rules;
mod declined_features;
mod docs;
mod faults;
mod fuzzer;
mod responses;
mod ring_dump;
// It starts copies of itself, which the targets that run under an emulator cannot.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod handshake;
mod hangs;
mod hints;
mod history;
mod in_flight;
mod rules;
