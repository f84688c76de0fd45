//! A driver and a model for a type of device that `virtq` does not have: the SCSI host of virtio 1.4
//! §5.6, with the commands to identify and read a disk. It uses public APIs alone.
//!
//! ```sh
//! cargo test --package scsi
//! cargo xtask qemu --device scsi --target riscv64
//! cd examples/scsi
//! RUSTC_BOOTSTRAP=1 cargo fuzz run scsi_driver -- -len_control=0 -max_len=64    # or scsi_model
//! ```

#![cfg_attr(not(feature = "model"), no_std)]
#![forbid(unsafe_code)]

pub mod driver;
pub mod wire;

#[cfg(feature = "model")]
pub mod fuzz;
#[cfg(feature = "model")]
pub mod model;
