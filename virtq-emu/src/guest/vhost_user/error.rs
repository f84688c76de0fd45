//! How a back end can fail.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use virtq::wire::QueueIndex;

/// A failure of a back end. Messages have the names that the protocol gives them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RemoteError {
    /// No connection was made.
    #[error("cannot connect to {path:?}: {cause}")]
    Connect {
        /// The socket.
        path: PathBuf,
        /// The reason.
        cause: String,
    },
    /// This process could not get memory, a file descriptor or a thread.
    #[error("cannot allocate a host resource for the front end: {0}")]
    Host(String),
    /// The back end exited, or closed its socket.
    #[error("the back end closed the connection")]
    Closed,
    /// The back end sent no reply, or an incomplete one.
    #[error("the back end sent no complete reply to {message} within {timeout:?}")]
    Timeout {
        /// The request.
        message: &'static str,
        /// The timeout that expired.
        timeout: Duration,
    },
    /// The reply to this message breaks the protocol.
    #[error("the back end's reply to {0} is not valid vhost-user")]
    InvalidReply(&'static str),
    /// The back end replied to this message with an error.
    #[error("the back end refused {0}")]
    Refused(&'static str),
    /// The back end stopped a ring with requests in flight, and did not complete them. It may still
    /// write to their buffers, so the reset is not confirmed.
    #[error(
        "the back end stopped queue {queue} with requests in flight, and did not complete them within {timeout:?}"
    )]
    RequestsInFlight {
        /// The ring's queue.
        queue: QueueIndex,
        /// The timeout that expired.
        timeout: Duration,
    },
    /// The back end signalled a ring's error descriptor. Unlike the others, a reset clears this.
    #[error("the back end signalled an error in a ring")]
    Ring,
}

impl RemoteError {
    pub(super) fn host(error: impl Display) -> Self {
        Self::Host(error.to_string())
    }
}
