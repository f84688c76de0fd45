//! What a kernel uses to embed the drivers: ready platforms, framebuffers, discovery and adapters.

mod adapters;
mod command_line;
mod framebuffer;
mod logging;
mod platforms;
