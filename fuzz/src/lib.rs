//! The fuzz targets' logic. Each `run` takes any bytes, and panics if an oracle fails.
//!
//! `docs/fuzzing.md` describes what each target checks, and how to run it.

mod audit;
mod guest;
mod heap;
mod mock_driver;
mod ram;
mod ring;
mod warm_up;

pub mod device;
pub mod driver;
pub mod inspect;
#[cfg(target_pointer_width = "64")]
pub mod peer;
pub mod registers;
