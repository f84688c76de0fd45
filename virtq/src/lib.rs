//! Virtio drivers for kernels: `no_std`, no allocator, and right on every byte order and word size.
//!
//! A first disk read needs no trait to implement, and no `unsafe` past the addresses that only the
//! kernel can vouch for:
//!
//! ```no_run
//! use virtq::{Blk, Mmio, Pool, Spin};
//!
//! static DMA: Pool<{ 256 * 1024 }> = Pool::new();
//!
//! # fn main() -> Result<(), virtq::Error> {
//! // SAFETY: this kernel runs with virtual addresses equal to physical ones.
//! let platform = unsafe { DMA.identity_mapped() };
//! // SAFETY: a virtio-mmio slot is mapped here, and nothing else uses it.
//! if let Some(transport) = unsafe { Mmio::probe(0x1000_8000 as *mut u8, 0x200) }? {
//!     let mut disk = Blk::new(transport, platform)?;
//!     let mut sector = [0; 512];
//!     disk.read(0, &mut sector, Spin)?;
//! }
//! # Ok(()) }
//! ```
//!
//! Each module uses only those above it in this table.
//!
//! | module | job |
//! |---|---|
//! | [`wire`] | What the standard defines: endian types, descriptors, registers, messages |
//! | [`dma`] | DMA memory, provided by the kernel: [`Platform`], [`Pool`], [`Buffer`] |
//! | [`transport`] | How registers are reached: [`Mmio`], [`Pci`] and the [`Transport`] trait |
//! | [`device`] | Negotiation, configuration, interrupts and reset |
//! | [`wait`] | Blocking and `async`, written once |
//! | [`queue`] | [`Queue`], over split and packed rings |
//! | [`drivers`] | One module for each device type |

#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![deny(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;
// Lets exported macros name this crate in the same way inside and outside it.
extern crate self as virtq;

pub mod wire;

// Public only for the emulator and the tests.
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod mem;

mod error;

mod logging;

mod sync;

#[allow(unsafe_code)]
pub mod dma;

pub mod transport;

pub mod device;

pub mod wait;

pub mod queue;

pub mod drivers;

pub use device::{Interrupts, Options};
#[cfg(feature = "alloc")]
pub use dma::HeapPlatform;
pub use dma::{Buffer, FramePlatform, Platform, Pool};
pub use drivers::Blocking;
pub use drivers::balloon::{self, Balloon};
pub use drivers::blk::{self, Blk};
pub use drivers::console::{self, Console};
pub use drivers::fs::{self, Fs};
pub use drivers::gpu::{self, Gpu};
pub use drivers::input::{self, Input};
pub use drivers::net::{self, Net};
pub use drivers::ninep::{self, NineP};
pub use drivers::rng::{self, Rng};
pub use drivers::rtc::{self, Rtc};
pub use drivers::sound::{self, Sound};
pub use drivers::vsock::{self, Vsock};
pub use error::{
    Error, FrameError, GpuError, PciError, RequestError, RingError, SocketError, SoundError,
    SubmitError,
};
pub use queue::Queue;
pub use transport::{AnyTransport, Mmio, Pci, Transport, pci};
pub use wait::{Halt, Spin, Wait};
pub use wire::{DeviceAddress, DeviceType, Features};

/// Its `IntoBytes` and `FromBytes` turn a [`Wire`](wire::Wire) struct into bytes and back.
pub use zerocopy;
