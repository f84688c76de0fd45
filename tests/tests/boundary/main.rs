//! The DMA boundary: layouts, byte order, and misuse that must not compile.

mod byte_order;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod layouts;
mod misuse;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod oracle;
