//! Properties that several drivers share.

mod allocation;
mod faults;
mod lifetimes;
mod sharing;
