//! The code under every driver: DMA memory, waiting, and the device lifecycle.

mod lifecycle;
mod platform;
mod waiting;
