//! What one run of a driver reached.

use std::fmt;

use super::behavior::DeviceBehavior;

/// Why the device served no request in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[non_exhaustive]
pub enum IdleCause {
    /// The driver accessed none of the context's registers.
    #[strum(to_string = "the driver accessed no register through the context")]
    NoRegisterAccess,
    /// The driver never set `DRIVER_OK`.
    #[strum(
        to_string = "the driver never set DRIVER_OK (if it needs larger queues, raise `min_queue_size`)"
    )]
    SetupIncomplete,
    /// The driver kicked no queue.
    #[strum(
        to_string = "the driver kicked no queue (under libFuzzer, pass -len_control=0 for longer inputs)"
    )]
    NoKick,
    /// The driver kicked a queue, and the model completed nothing.
    #[strum(
        to_string = "the model completed no request (fill a receive queue through `with_model`)"
    )]
    NoCompletion,
}

/// The result of a [run](super::DriverHarness::run) with no finding.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunReport {
    /// How the device behaved.
    pub behavior: DeviceBehavior,
    /// The most entries that a queue could have.
    pub max_queue_size: u16,
    /// How many requests the device served.
    pub request_count: u64,
    /// Why `request_count` is 0, if it is.
    pub idle_cause: Option<IdleCause>,
    /// The first error that the driver returned to the harness.
    pub first_error: Option<String>,
}

impl fmt::Display for RunReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { behavior, max_queue_size, request_count, idle_cause, first_error } = self;
        write!(
            f,
            "{behavior:?} device, queues of up to {max_queue_size}, requests served {request_count}"
        )?;
        idle_cause.iter().try_for_each(|cause| write!(f, ": {cause}"))?;
        first_error.iter().try_for_each(|error| write!(f, "; first error {error}"))
    }
}
