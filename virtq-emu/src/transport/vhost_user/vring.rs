//! The back end's record of one ring.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::checkpoint::Checkpoint;
use super::notifier::Notifier;
use crate::queue::Base;

/// A ring's set-up, as the front end has sent it, and its state.
#[derive(Default)]
pub(super) struct Vring {
    pub(super) size: u32,
    /// The descriptor, driver and device areas, at the front end's addresses.
    pub(super) areas: Option<[u64; 3]>,
    pub(super) enabled: bool,
    /// A ring with none is stopped.
    pub(super) kick: Option<Kick>,
    pub(super) call: Option<Notifier>,
    pub(super) error: Option<Notifier>,
    /// The base at which the front end asked it to start.
    pub(super) base: Option<u32>,
    /// Its base when it was last closed.
    pub(super) last_base: Option<Base>,
    /// An interrupt is waiting for a descriptor to carry it.
    pub(super) is_call_pending: bool,
    /// It was described, started and enabled, after the last message.
    pub(super) is_active: bool,
    /// Its state when it last became inactive.
    pub(super) checkpoint: Option<Checkpoint>,
    /// Every ring has been inactive at once since then, as all are during a reset.
    pub(super) was_suspended: bool,
    /// It has been opened or reset on this connection, so no earlier back end has left its position.
    pub(super) is_initialized: bool,
    /// It is disabled, and may hold requests to discard.
    pub(super) needs_discard: bool,
}

#[derive(Clone)]
pub(super) enum Kick {
    Notifier(Arc<Notifier>),
    /// No kicks will come, and the device must poll the ring.
    Polled,
}

impl Kick {
    pub(super) fn as_fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Notifier(notifier) => Some(notifier.as_fd()),
            Self::Polled => None,
        }
    }
}
