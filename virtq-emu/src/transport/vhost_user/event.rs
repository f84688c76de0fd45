//! The events that a server reports.

use std::fmt;

use virtq::wire::{DeviceType, Features, QueueIndex, QueueSize, RingFormat};

use crate::Violation;
use crate::faults::Fault;

/// An event in a [`Server`](super::Server). `Display` formats it as a report.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A front end connected.
    Connected,
    /// Another front end connected, and must wait for this one to leave.
    Waiting,
    /// The driver set a queue up.
    #[non_exhaustive]
    Started {
        /// Which queue.
        queue: QueueIndex,
        /// Its number of entries.
        size: QueueSize,
        /// What the driver accepted.
        features: Features,
        /// The device type, which gives the features their names.
        device_type: DeviceType,
    },
    /// A queue that an earlier back end had served resumes at that back end's position.
    Resumed {
        /// Which queue.
        queue: QueueIndex,
    },
    /// An earlier back end was killed while it served this packed ring, and the ring does not show
    /// where. The device has stopped, through no fault of the driver's.
    PositionLost {
        /// Which queue.
        queue: QueueIndex,
    },
    /// The driver broke a rule. Between two resets, only the first few violations of each are reported.
    Violation(Violation),
    /// The queue has been idle for over a second, in a state that violates no rule and that leaves a
    /// driver waiting.
    Stalled {
        /// Which queue.
        queue: QueueIndex,
        /// The symptom, its likely cause, the ring, and its history.
        diagnosis: String,
    },
    /// A queue that was reported as [stalled](Self::Stalled) has served a request.
    StallEnded {
        /// Which queue.
        queue: QueueIndex,
    },
    /// No queue was started, for this likely reason. It is reported when the device has been running
    /// without a queue for over a second, or when the front end disconnects.
    NotStarted(&'static str),
    /// The device's personality injected this kind of fault, for the first time since a reset.
    FaultInjected(Fault),
    /// The front end broke the protocol, for this reason, and is disconnected.
    Refused(String),
    /// The front end disconnected.
    Disconnected {
        /// The number of chains served on its connection.
        requests: u64,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connected => write!(f, "a front end connected"),
            Self::Waiting => write!(f, "another front end is waiting for this one to leave"),
            Self::Started { queue, size, features, device_type } => {
                let format = match RingFormat::from_features(*features) {
                    RingFormat::Split => "split",
                    RingFormat::Packed => "packed",
                };
                // The server assumes this feature, since QEMU does not pass it on.
                let names = (*features - Features::ANY_LAYOUT).display(*device_type);
                write!(f, "queue {queue} started: {format}, {size} entries, features {names}")?;
                match features.contains(Features::VERSION_1) {
                    true => Ok(()),
                    false => {
                        write!(f, "\n  without VERSION_1, which only a legacy interface allows")
                    }
                }
            }
            Self::Resumed { queue } => write!(f, "queue {queue} resumed from an earlier back end"),
            Self::PositionLost { queue } => write!(
                f,
                "queue {queue} cannot resume: the back end was restarted while it was busy, and the \
                 front end does not know the packed ring's position\n  the driver is not at fault; \
                 reset the device or reboot the guest. A split ring (packed=off) can always resume"
            ),
            Self::Violation(violation) => {
                write!(f, "{violation}")?;
                if violation.is_fatal() {
                    write!(f, "\n  the device stopped here, until the driver resets it")?;
                }
                let texts = violation.drawing().into_iter().chain(violation.history());
                texts.flat_map(str::lines).try_for_each(|line| write!(f, "\n  | {line}"))
            }
            Self::Stalled { queue, diagnosis } => {
                write!(f, "queue {queue} is stalled: {diagnosis}")
            }
            Self::StallEnded { queue } => write!(f, "queue {queue} is no longer stalled"),
            Self::NotStarted(cause) => write!(f, "no queue was started\n  {cause}"),
            Self::FaultInjected(fault) => {
                write!(f, "the device injected the fault {fault}: {}", fault.summary())
            }
            Self::Refused(reason) => write!(f, "disconnecting the front end: {reason}"),
            Self::Disconnected { requests } => {
                write!(f, "the front end disconnected; requests served: {requests}")
            }
        }
    }
}
