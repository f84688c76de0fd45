//! Offering [malformed rings](crate::guest::malformed) to a back end, to see what it does.
//!
//! ```no_run
//! use virtq::wire::RingFormat;
//! use virtq_emu::guest::malformed::catalogue;
//! use virtq_emu::guest::vhost_user::probe::{Probe, Settings};
//!
//! let probe = Probe::new("disk.sock", Settings::default())?;
//! for fault in catalogue(RingFormat::Split) {
//!     let outcome = probe.offer(fault, 7)?;
//!     assert!(!outcome.reaction.is_finding(), "{outcome:?}");
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Probe::spawn`] also starts the back end, and a [`Campaign`] generates rings and shrinks its findings.

mod back_end;
mod backoff;
mod baseline;
mod calibration;
mod campaign;
mod finding;
mod framings;
mod memory;
mod outcome;
mod output;
mod prober;
mod process;
mod procfs;
mod runner;
mod session;
mod settings;
mod verdict;

pub use campaign::Campaign;
pub use finding::Finding;
pub use outcome::{Outcome, ProbeError, Reaction};
pub use prober::Probe;
pub use settings::Settings;
