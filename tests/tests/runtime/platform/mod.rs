//! DMA memory: allocators, bounce buffers and cache maintenance.

mod bounce;
mod coherence;
mod pool;
