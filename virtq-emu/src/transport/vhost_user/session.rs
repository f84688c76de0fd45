//! A device's state, driven by a front end's messages instead of registers.
//!
//! Its operations are in `notifications`, `reset`, `position`, `activation`, `setup` and `polling`. Each of
//! those modules calls only the ones before it.

use std::io::{self, Error};
use std::os::fd::OwnedFd;

use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use virtq::wire::{DeviceType, Features, QueueIndex, QueueSize, RingFormat, Status};

use super::event_queue::EventQueue;
use super::memory::MemoryTable;
use super::startup::StartupTracker;
use super::vring::Vring;
use crate::memory::GuestMemory;
use crate::state::DeviceState;
use crate::{Device, Model, Violation};

/// With this feature, the front end enables each ring itself.
pub(super) const PROTOCOL_FEATURES: Features =
    Features::from_bits_retain(VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits());

/// The protocol's version, in the flags of each message.
pub(super) const VERSION: u32 = 1;

pub(super) struct Session {
    pub(super) state: DeviceState,
    pub(super) protocol: VhostUserProtocolFeatures,
    pub(super) table: MemoryTable,
    pub(super) rings: Vec<Vring>,
    /// The socket for the back end's requests to the front end.
    pub(super) backend_channel: Option<OwnedFd>,
    /// The front end has not yet been notified of a change to the configuration.
    pub(super) is_config_change_pending: bool,
    /// The negotiated features, once the front end has sent them.
    pub(super) features: Option<Features>,
    pub(super) events: EventQueue,
    pub(super) startup: StartupTracker,
}

impl Session {
    pub(super) fn new(device: Box<dyn Device>, model: Model) -> Self {
        let state = DeviceState::new(device, model, GuestMemory::none());
        Self {
            rings: state.queues.setups.iter().map(|_| Vring::default()).collect(),
            state,
            protocol: VhostUserProtocolFeatures::empty(),
            table: MemoryTable::default(),
            backend_channel: None,
            is_config_change_pending: false,
            features: None,
            events: EventQueue::default(),
            startup: StartupTracker::default(),
        }
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = QueueIndex> + use<> {
        (0..self.rings.len() as u16).map(QueueIndex)
    }

    pub(super) fn ring(&mut self, queue: QueueIndex) -> &mut Vring {
        &mut self.rings[usize::from(queue.0)]
    }

    pub(super) fn format(&self) -> RingFormat {
        RingFormat::from_features(self.state.negotiation.accepted)
    }

    pub(super) fn validate_size(
        &self,
        queue: QueueIndex,
        size: u32,
    ) -> Result<QueueSize, Violation> {
        self.state.queues.validate_size(queue, size, self.state.negotiation.accepted)
    }

    pub(super) fn is_broken(&self) -> bool {
        self.state.negotiation.status.contains(Status::NEEDS_RESET)
    }

    /// The queue that a message names.
    pub(super) fn resolve_queue(&self, index: u32) -> io::Result<QueueIndex> {
        let count = self.rings.len();
        self.state.queues.resolve_selector(index).map_err(|_| {
            Error::other(format!("it names queue {index}, and the device has {count}"))
        })
    }

    pub(super) fn resolve_ring(&mut self, index: u8) -> io::Result<&mut Vring> {
        self.resolve_queue(index.into()).map(|queue| self.ring(queue))
    }

    /// Whether the queue is started and disabled, and its requests must be discarded. The protocol asks
    /// that for a network device's frames. Any other request waits, since it has a result.
    pub(super) fn is_discarding(&self, queue: QueueIndex) -> bool {
        let ring = &self.rings[usize::from(queue.0)];
        let is_network = self.state.device.device_type() == DeviceType::NETWORK;
        is_network && queue.0 % 2 == 1 && ring.kick.is_some() && !ring.enabled
    }
}
