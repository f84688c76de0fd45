//! What a back end does with valid rings. Only a difference from that is a finding.

use std::process::ExitStatus;
use std::time::Duration;

use virtq::wire::{Features, RingFormat};

use crate::guest::malformed::{Case, Framing};

/// What a back end does when its connection closes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Lifetime {
    /// It serves another.
    Persistent,
    /// It exits.
    Exits(ExitStatus),
    /// It does neither, so it is killed.
    #[default]
    Lingers,
}

/// A valid ring that the back end serves.
#[derive(Clone, Debug)]
pub(super) struct ValidRing {
    pub(super) framing: Framing,
    pub(super) case: Case,
    pub(super) used_lengths: Vec<u32>,
    /// Whether every request has a reply, whose used length distinguishes it from a discarded one.
    pub(super) reports_lengths: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Baseline {
    pub(super) offered: Features,
    /// One for each format that is probed.
    pub(super) valid_rings: Vec<ValidRing>,
    pub(super) lifetime: Lifetime,
    /// The location of a panic that follows every connection.
    pub(super) exit_panic: Option<String>,
    /// The least time that a valid ring has taken.
    pub(super) latency: Option<Duration>,
    /// Whether every thread sleeps between connections, so that one that runs is stuck.
    pub(super) sleeps_when_idle: bool,
    /// Whether the listening process stays the same between connections, so that a new one means a restart.
    pub(super) keeps_pid: bool,
    /// The same for the socket's file.
    pub(super) keeps_socket: bool,
}

impl Baseline {
    pub(super) fn find_valid_ring(&self, format: RingFormat) -> Option<&ValidRing> {
        self.valid_rings.iter().find(|ring| ring.case.format == format)
    }

    pub(super) fn record_latency(&mut self, latency: Duration) {
        self.latency = Some(self.latency.map_or(latency, |least| least.min(latency)));
    }
}
