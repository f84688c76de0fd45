//! The network driver and the network device.

mod bad_input;
mod control;
mod fixture;
mod frames;
mod memory;
mod monitors;
mod offloaded;
mod packets;
mod personalities;
mod rules;
mod segmentation;
mod teardown;
mod waiting;
