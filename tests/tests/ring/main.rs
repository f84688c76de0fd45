//! Each half of a ring, with no transport: against the other, against the standard's bytes, and
//! against a peer that misbehaves.

mod allocation;
mod fixture;
mod golden;
mod inspect;
mod invalid_device;
mod invalid_driver;
mod layouts;
mod misuse;
mod mock_driver;
mod model;
mod notifications;
