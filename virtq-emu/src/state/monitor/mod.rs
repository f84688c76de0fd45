//! Presets that make an emulated device behave like a real virtual machine monitor's.
//!
//! | file | job |
//! |---|---|
//! | `kind` | The monitors |
//! | `profile` | What each monitor offers: devices, interfaces, features, queue sizes and vectors |
//! | `preset` | One device's state under a monitor, and its messages |
//! | `requests` | How each monitor parses and completes a descriptor chain |
//! | `hooks` | How each monitor handles status writes, queue setup, resets and interrupts |

mod hooks;
mod kind;
mod preset;
mod profile;
mod requests;

pub use kind::Monitor;

pub(super) use hooks::StatusAction;
pub(super) use preset::Preset;
