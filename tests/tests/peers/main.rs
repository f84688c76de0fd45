//! Each half against an independent implementation of the other.

#![cfg(target_pointer_width = "64")]

mod migration;
mod standalone_queue;
#[cfg(target_endian = "little")]
mod virtio_drivers;
mod virtio_queue;
