//! Displays (§5.7), in 2D: draw on a [`Canvas`], and then [flush](Gpu::flush).
//!
//! ```
//! use virtq::gpu::{Pixel, Rect, Scanout};
//! use virtq::{Gpu, Spin};
//! use virtq_emu::{GpuDevice, Machine};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(GpuDevice::new(640, 480));
//! let mut gpu = Gpu::new(device.transport(), machine.platform())?;
//!
//! let orange = Pixel::rgb(255, 128, 0);
//! gpu.fit(Scanout(0), Spin)?.fill(Rect::new(20, 20, 200, 100), orange);
//! gpu.flush(Spin)?;
//!
//! device.with(|host| assert_eq!(host.screen(Scanout(0)).unwrap()[(20, 119)], orange));
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! A frame takes four bytes a pixel from the platform, so QEMU's default 1280x800 needs a
//! [`Pool`](crate::Pool) of 4 MiB. When the host resizes its window, fit the frame again:
//!
//! ```
//! # use virtq::gpu::{Scanout, Size};
//! # use virtq::Spin;
//! # let machine = virtq_emu::Machine::new();
//! # let device = machine.attach_mmio(virtq_emu::GpuDevice::new(640, 480));
//! # let mut gpu = virtq::Gpu::new(device.transport(), machine.platform())?;
//! device.with(|host| host.resize(Scanout(0), 800, 600));
//!
//! gpu.wait_for_change(Spin)?;
//! assert_eq!(gpu.fit(Scanout(0), Spin)?.size(), Size::new(800, 600));
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! [`Gpu::edid`] lists a monitor's modes.
//!
//! A [`Framebuffer`] is a frame that user space can map. [`Gpu::import_framebuffer`] makes one of the kernel's own
//! pages.
//!
//! With the `embedded-graphics` cargo feature, a [`Canvas`] is a `DrawTarget`.

mod canvas;
mod command;
mod driver;
mod edid;
mod edid_query;
#[allow(unsafe_code)]
mod framebuffer;
mod geometry;
#[cfg(feature = "embedded-graphics")]
mod graphics;
mod resource;
mod screen;
mod sharing;

pub use canvas::Canvas;
pub use driver::Gpu;
pub use edid::{Edid, Mode};
pub use framebuffer::Framebuffer;

pub use crate::wire::gpu::{CURSOR_SIZE, Pixel, Point, Rect, Scanout, Size};
