//! Running a case on a device in this process, in the caller's `vm-memory` memory.

use std::time::Duration;

use virtq::wire::DeviceAddress;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::buffer::FILLER;
use super::case::Case;
use super::generator::Generator;
use super::limits::CaseError;
use super::outcome::StrayWrite;
use super::plan::Plan;

/// How an in-process device failed a case.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// It panicked, with this message.
    #[error("the device panicked: {0}")]
    Panic(String),
    /// It did not return within this timeout.
    #[error("the device did not return within {0:?}")]
    Hang(Duration),
    /// It wrote where it may not.
    #[error(transparent)]
    StrayWrite(#[from] StrayWrite),
    /// It did not complete each request of a valid ring once.
    #[error(
        "the ring is valid and has the ids {published:?}, but the device completed {completed:?}"
    )]
    WrongCompletions {
        /// The ids of the requests, in ascending order.
        published: Vec<u32>,
        /// The ids in the used ring, in ascending order.
        completed: Vec<u32>,
    },
    /// The case could not be run, so nothing was tested.
    #[error(transparent)]
    NotRun(#[from] CaseError),
}

impl Generator {
    /// Turns a fuzzer's input into a ring in `memory`, as [`Case::write_to`] does.
    ///
    /// ```
    /// use virtq_emu::guest::malformed::{DeviceKind, Expected, Failure, Generator, Template};
    /// use vm_memory::{GuestAddress, GuestMemoryMmap};
    ///
    /// let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), 1 << 20)])?;
    /// let plan = Generator::new(Template::new(DeviceKind::Vsock)).write_ring(b"", &memory)?;
    /// assert_eq!(plan.expected, [Expected::Serve]);
    ///
    /// // Set the queue up from `plan.areas` and `plan.start_index`, and run the device here.
    /// // A device that does nothing fails:
    /// assert!(matches!(plan.check_memory(&memory), Err(Failure::WrongCompletions { .. })));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write_ring(
        &self,
        bytes: &[u8],
        memory: &impl GuestMemoryBackend,
    ) -> Result<Plan, CaseError> {
        self.generate_from_bytes(bytes).write_to(memory)
    }
}

impl Case {
    /// Overwrites the highest region of `memory` with the ring as it is after the last step.
    ///
    /// The region has 1 MiB to 1 GiB. All of it is filled and later checked, so 1 MiB is the fastest.
    pub fn write_to(&self, memory: &impl GuestMemoryBackend) -> Result<Plan, CaseError> {
        let region = memory.iter().max_by_key(|region| region.start_addr());
        let (start, len) = region.map_or((0, 0), |region| (region.start_addr().0, region.len()));
        if len > 1 << 30 {
            return Err(CaseError::Memory(format!(
                "its highest region has {len} bytes, and the limit is 1 GiB; give the test a region of 1 MiB"
            )));
        }
        let plan = self.build((DeviceAddress::new(start), len as usize))?;
        // `Vec::resize` would store byte by byte in a debug build.
        let mut bytes = vec![FILLER; len as usize];
        bytes[..plan.bytes.len()].copy_from_slice(&plan.to_final_bytes());
        memory.write_slice(&bytes, GuestAddress(start)).map_err(CaseError::from_memory_error)?;
        Ok(plan)
    }
}

impl Plan {
    /// Checks `memory` after the device has run: for [stray writes](Self::check_writes), and that the
    /// device completed every request if the whole case is valid. So a harness that does not reach its
    /// device fails, except on a queue whose requests [wait for input](super::Template::completes_requests).
    pub fn check_memory(&self, memory: &impl GuestMemoryBackend) -> Result<(), Failure> {
        let mut bytes = vec![0; self.region_len];
        memory
            .read_slice(&mut bytes, GuestAddress(self.address.get()))
            .map_err(CaseError::from_memory_error)?;
        self.check_writes(&bytes)?;
        let is_valid = self.violation.is_none() && self.valid_count() == self.expected.len();
        if !is_valid || !self.case.template.completes_requests() {
            return Ok(());
        }
        let mut published: Vec<u32> = self.ids.iter().map(|&id| id.into()).collect();
        let mut completed: Vec<u32> =
            self.read_completions(&bytes).iter().map(|completion| completion.id).collect();
        published.sort_unstable();
        completed.sort_unstable();
        if published != completed {
            return Err(Failure::WrongCompletions { published, completed });
        }
        Ok(())
    }
}
