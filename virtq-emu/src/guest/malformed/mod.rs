//! Malformed rings, for testing any device implementation.
//!
//! | to | use |
//! |---|---|
//! | Describe a device's valid requests | [`Template`] |
//! | Generate and mutate test cases | [`Generator`], [`Case`] |
//! | Fuzz a device in this process | `Generator::write_ring` under a fuzzer, `DeviceRunner` in a test |
//! | Run a case over any transport | [`Case::build`], [`Plan`] |
//! | Break one named rule | [`Fault`] |
//!
//! Each [`Fault`] in the [`catalogue`] breaks one rule. From a seed it generates a [`Ring`]: plain bytes
//! to copy into guest memory, and the features and addresses to tell the device. The seed selects the
//! queue's size, the valid requests before the fault, and the fault's position.
//!
//! ```
//! use virtq::wire::{DeviceAddress, QueueIndex, RingFormat};
//! use virtq_emu::guest::malformed::Fault;
//! use virtq_emu::memory::GuestMemory;
//! use virtq_emu::queue::{Outcome, Queue};
//!
//! let ram = (DeviceAddress::new(0x10_0000), 1 << 20);
//! let fault = Fault::named(RingFormat::Split, "loop").unwrap();
//! let ring = fault.ring(ram, 7)?;
//!
//! // Your device side goes here.
//! let memory = GuestMemory::new(&[ram])?;
//! memory.write(ring.address, &ring.bytes)?;
//! let mut queue = Queue::new(memory, QueueIndex(0), &ring.areas, ring.features)?;
//! let violation = queue.serve(usize::MAX, |_| Ok(Outcome::Done)).unwrap_err();
//! assert_eq!(violation.rule(), fault.rule);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod buffer;
mod builder;
mod case;
mod catalogue;
mod choices;
mod fault;
#[cfg(feature = "case-file")]
mod file;
mod footprint;
mod framing;
mod generator;
mod image;
#[cfg(target_pointer_width = "64")]
mod in_process;
mod limits;
mod mutation;
mod mutator;
mod oracle;
mod outcome;
mod plan;
mod protocols;
#[cfg(target_pointer_width = "64")]
mod runner;
mod safety;
mod scenario;
mod shrink;
mod template;

pub use buffer::{Buffer, FILLER, ParseError};
pub use case::{Case, Layout, Request, Step};
pub use catalogue::Verdict;
pub use fault::{Fault, Ring, catalogue};
#[cfg(feature = "case-file")]
pub use file::FileError;
pub use framing::Framing;
pub use generator::Generator;
#[cfg(target_pointer_width = "64")]
pub use in_process::Failure;
pub use limits::{CaseError, InvalidRegion};
pub use mutation::{Address, Area, AreaMutation, Edit, Flag, Mutation};
pub use oracle::Expected;
pub use outcome::{Completion, StrayWrite};
pub use plan::{Action, Plan};
#[cfg(target_pointer_width = "64")]
pub use runner::{DeviceRunner, Finding};
pub use template::{DeviceKind, Template};
