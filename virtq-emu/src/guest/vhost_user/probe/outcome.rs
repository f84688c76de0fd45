//! What a back end did with one ring, and why a back end cannot be probed.

use std::process::ExitStatus;

use crate::guest::vhost_user::error::RemoteError;

/// The verdict on one ring. `Display` gives the word that the command prints.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Reaction {
    /// It reported an error, and did not serve the malformed request.
    Refused,
    /// It neither completed the malformed request nor reported an error, and still replied to messages.
    Unanswered,
    /// It completed the malformed request as it does a valid one, or took a malformed queue with no error.
    Accepted,
    /// It completed every request of a valid ring.
    Served,
    /// It did not serve a valid ring.
    Rejected,
    /// It wrote guest memory outside the writable buffers and its own area of the ring.
    Corrupted,
    /// It stopped replying or serving, or left a thread running.
    Hung,
    /// It crashed: it was killed by a signal, panicked, or exited when it does not after a valid ring.
    Died,
}

impl Reaction {
    /// Whether this is a fault of the back end. A device need not detect a driver's violation, so
    /// [`Accepted`](Self::Accepted) is none.
    pub fn is_finding(self) -> bool {
        matches!(self, Self::Rejected | Self::Corrupted | Self::Hung | Self::Died)
    }
}

/// The result of one ring.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// What the back end did.
    pub reaction: Reaction,
    /// The observation behind `reaction`. It may quote the back end, control characters included.
    pub evidence: String,
    /// Whether probing can go on: the back end served a valid ring afterwards, or can be started again.
    pub survived: bool,
    /// The number of valid requests that it completed.
    pub served_count: usize,
    /// How the command ended, if it did so by itself.
    pub exit_status: Option<ExitStatus>,
    /// The location in a panic message, a failed assertion or a sanitizer's report. After an exit
    /// with an error status, it is the last line printed, without its numbers.
    pub crash_location: Option<String>,
    /// The command's standard error and output: the first and last 4 KiB.
    pub stderr: String,
}

impl Outcome {
    pub(super) fn new(reaction: Reaction, evidence: impl ToString) -> Self {
        Self {
            reaction,
            evidence: evidence.to_string(),
            survived: true,
            served_count: 0,
            exit_status: None,
            crash_location: None,
            stderr: String::new(),
        }
    }

    /// Replaces the verdict with a more severe one. Of two equal ones, the earlier has the better evidence.
    pub(super) fn escalate(&mut self, reaction: Reaction, evidence: impl ToString) {
        if reaction > self.reaction {
            (self.reaction, self.evidence) = (reaction, evidence.to_string());
        }
    }
}

/// Why a back end cannot be probed. A message may quote the back end, control characters included.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProbeError {
    /// The connection or the handshake failed.
    #[error(transparent)]
    Unreachable(#[from] RemoteError),
    /// It has only the legacy interface.
    #[error("the back end does not offer VERSION_1")]
    Legacy,
    /// Packed rings were selected, and it has none.
    #[error("the back end does not offer packed rings")]
    NoPackedRings,
    /// It reports fewer queues than the template sets up.
    #[error("the back end's queue count is {count}, and the template needs {required}")]
    TooFewQueues {
        /// Its reply to `GET_QUEUE_NUM`.
        count: u16,
        /// The template's [`queue_count`](crate::guest::malformed::Template::queue_count).
        required: u16,
    },
    /// It fails on a valid ring.
    #[error("the back end fails on a valid ring: {0}")]
    FailsOnValidRing(String),
    /// It takes one connection, and no command starts it again.
    #[error("the back end takes only one connection")]
    SingleConnection,
    /// The command did not start a back end on the socket.
    #[error("cannot start the back end: {0}")]
    Start(String),
    /// The case cannot be offered to this back end, or with these settings.
    #[error("cannot offer the case: {0}")]
    UnusableCase(String),
}
