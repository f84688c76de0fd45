//! The transports, against the emulator's register models and against devices that misbehave.

mod bad_input;
mod bus;
mod capabilities;
mod fixture;
mod interfaces;
mod interrupts;
mod models;
mod monitors;
mod wakeups;
