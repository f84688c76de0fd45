//! A timeline of requests, kicks, interrupts and violations, in the Chrome trace format that
//! [Perfetto](https://ui.perfetto.dev) opens.
//!
//! ```
//! use virtq::{Blk, Spin};
//! use virtq_emu::{BlkDevice, Machine, Trace};
//!
//! let trace = Trace::new();
//! let machine = Machine::new().with_trace(&trace);
//! let device = machine.attach_mmio(BlkDevice::in_memory(1 << 20));
//! Blk::new(device.transport(), machine.platform())?.write(7, &[1; 512], Spin)?;
//!
//! # #[cfg(feature = "trace")] {
//! let mut json = Vec::new();
//! trace.write_json(&mut json)?;
//! assert!(String::from_utf8(json)?.contains(r#""readable_len":528"#));
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Only `json` reads the records.
#![cfg_attr(not(feature = "trace"), allow(dead_code))]

#[cfg(feature = "trace")]
mod json;
mod recorder;
mod tracer;

pub use recorder::Trace;

pub(crate) use recorder::{Marker, RequestLens};
pub(crate) use tracer::{DeviceTracer, QueueTracer};
