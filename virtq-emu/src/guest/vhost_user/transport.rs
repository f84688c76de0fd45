//! A `Transport` that maps register accesses to vhost-user messages.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use virtq::dma::AddressSpace;
use virtq::transport::{Doorbell, QueueLimit};
use virtq::wire::{
    InterruptCause, Notification, QueueAreas, QueueIndex, QueueSize, RingFormat, Status, Width,
    blk, console, net,
};
use virtq::{DeviceType, Error, Features, Transport};

use super::error::RemoteError;
use super::interrupts::InterruptLine;
use super::link::Link;
use super::socket::MAX_QUEUES;
use crate::state::lock;

/// A device's own features (§2.2), and those of the rings that need nothing of a front end.
const SUPPORTED_FEATURES: Features = Features::from_bits_retain(0xfffc_0600_00ff_ffff)
    .union(Features::VERSION_1)
    .union(Features::INDIRECT_DESC)
    .union(Features::EVENT_IDX)
    .union(Features::RING_PACKED)
    .union(Features::IN_ORDER);

/// The longest configuration that back ends accept in a message.
const MAX_CONFIG_LEN: usize = 256;

/// How long a driver polls for requests in flight when it drops a queue.
const POLL_DURATION: Duration = Duration::from_secs(2);

/// How often a stopped ring is checked for the completion of its last requests.
const DRAIN_INTERVAL: Duration = Duration::from_millis(1);

/// What a [`Remote`](super::Remote) and its transports share.
pub(super) struct Session {
    pub(super) link: Link,
    pub(super) device_type: DeviceType,
    pub(super) kicks: AtomicU64,
    pub(super) interrupts: InterruptLine,
    /// The features that a driver is offered.
    features: Features,
    /// The queues that a driver may set up.
    queue_count: u16,
    max_polls: OnceLock<u32>,
    space: AddressSpace,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The id of the connected transport. Two drivers on one device would break each other's invariants.
    transport_id: u64,
    status: Status,
    features: Features,
    /// The back end gets them at `DRIVER_OK`, and holds them for as long as that is set.
    queues: BTreeMap<QueueIndex, QueueAreas>,
    /// As much of the configuration as drivers have asked for.
    config: Vec<u8>,
    generation: u32,
}

impl Session {
    pub(super) fn new(
        link: Link,
        device_type: DeviceType,
        space: AddressSpace,
    ) -> Result<Self, RemoteError> {
        let mut features = link.offered & SUPPORTED_FEATURES;
        // A network back end offers these for a front end that serves them itself.
        if device_type == DeviceType::NETWORK {
            features -= net::CTRL_VQ | net::CTRL_RX | net::CTRL_VLAN | net::CTRL_MAC_ADDR;
            features -= net::MQ;
            if !link.has_config() {
                features -= net::MAC | net::MTU | net::STATUS;
            }
        }
        // The protocol's count applies only where the back end chooses the number of queues.
        let multi_queue = match device_type {
            DeviceType::BLOCK => blk::MQ,
            DeviceType::CONSOLE => console::MULTIPORT,
            _ => Features::empty(),
        };
        let mut queue_count = MAX_QUEUES;
        if features.intersects(multi_queue) {
            match link.query_queue_count()? {
                Some(count) => queue_count = count,
                None => features -= multi_queue,
            }
        }
        let (kicks, interrupts, max_polls, state) = Default::default();
        Ok(Self {
            link,
            device_type,
            kicks,
            interrupts,
            features,
            queue_count,
            max_polls,
            space,
            state,
        })
    }

    pub(super) fn features(&self) -> Features {
        self.features
    }

    /// Resets the device, and disconnects the earlier transport.
    pub(super) fn connect_transport(self: &Arc<Self>) -> RemoteTransport {
        let mut state = lock(&self.state);
        // The link keeps a failure, for `status` to report.
        let _ = self.write_status(&mut state, Status::empty());
        state.transport_id += 1;
        RemoteTransport { session: Arc::clone(self), transport_id: state.transport_id }
    }

    fn write_status(&self, state: &mut State, status: Status) -> Result<(), RemoteError> {
        if status.is_empty() {
            if state.status.contains(Status::DRIVER_OK) {
                self.stop_rings(state)?;
            }
            *state = State { transport_id: state.transport_id, ..State::default() };
        }
        let added = status - state.status - Status::NEEDS_RESET;
        if added.contains(Status::FEATURES_OK) {
            self.link.negotiate(state.features)?;
        }
        state.status |= added;
        if added.contains(Status::DRIVER_OK) {
            for (&queue, areas) in &state.queues {
                self.link.start_ring(queue, areas, RingFormat::from_features(state.features))?;
            }
        }
        Ok(())
    }

    /// Returns once the back end holds no memory.
    ///
    /// The protocol requires a back end to complete its requests before it stops a ring, but
    /// `qemu-storage-daemon` replies at once and goes on writing to their buffers. A split ring's base
    /// counts the requests that were taken, so its used index shows when they are complete.
    fn stop_rings(&self, state: &State) -> Result<(), RemoteError> {
        let link = &self.link;
        let bases = link.stop_rings(state.queues.keys().copied())?;
        link.clear_ring_error();
        if link.can_reset() || RingFormat::from_features(state.features) == RingFormat::Packed {
            return Ok(());
        }
        let (start, timeout) = (Instant::now(), link.socket.timeout);
        for ((&queue, areas), base) in state.queues.iter().zip(bases) {
            while link.ram.read_used_index(areas).map_err(|error| link.socket.fail(error))?
                != base as u16
            {
                if start.elapsed() >= timeout {
                    return Err(link.socket.fail(RemoteError::RequestsInFlight { queue, timeout }));
                }
                thread::sleep(DRAIN_INTERVAL);
            }
        }
        Ok(())
    }

    /// How many status reads last [`POLL_DURATION`]. Each is one system call, whose cost varies
    /// tenfold between hosts.
    fn measure_max_polls(&self) -> u32 {
        const BATCH_LEN: u32 = 32;
        let time_batch = |_| {
            let start = Instant::now();
            (0..BATCH_LEN).for_each(|_| drop(self.link.check()));
            start.elapsed()
        };
        let fastest = (0..8).map(time_batch).min().unwrap_or_default();
        // A clock that is too coarse to time a batch must not make the count huge.
        let poll_cost = (fastest / BATCH_LEN).max(Duration::from_nanos(100));
        POLL_DURATION.div_duration_f64(poll_cost) as u32
    }

    /// Reads `len` bytes of the configuration again. One message cannot be torn.
    fn refresh_config(&self, state: &mut State, len: usize) -> Option<()> {
        let config = self.link.socket.read_config(len).ok()?;
        if !config.starts_with(&state.config) {
            state.generation = state.generation.wrapping_add(1);
        }
        state.config = config;
        Some(())
    }

    /// The end offset of a field, if it can be within the configuration.
    fn field_end(&self, offset: usize, width: Width) -> Option<usize> {
        let end = offset.checked_add(width.bytes())?;
        (self.link.has_config() && end <= MAX_CONFIG_LEN).then_some(end)
    }
}

/// The transport to a back end, from [`Remote::transport`](super::Remote::transport).
pub struct RemoteTransport {
    session: Arc<Session>,
    transport_id: u64,
}

impl RemoteTransport {
    /// Runs `action`, unless a newer transport has disconnected this one.
    fn with_state<T>(&self, action: impl FnOnce(&Session, &mut State) -> Option<T>) -> Option<T> {
        let mut state = lock(&self.session.state);
        if state.transport_id == self.transport_id {
            action(&self.session, &mut state)
        } else {
            None
        }
    }
}

// SAFETY: only the newest transport reaches the back end, which maps nothing of this process but the
// memory of `space`. The status is empty only once the back end has stopped the rings, with no request
// in flight.
unsafe impl Transport for RemoteTransport {
    fn device_type(&self) -> DeviceType {
        self.session.device_type
    }

    fn is_legacy(&self) -> bool {
        false
    }

    fn reaches(&self, space: AddressSpace) -> bool {
        space == self.session.space
    }

    /// It takes a lock, which is safe here: an interrupt handler is a thread, and interrupts nothing.
    fn status(&self) -> Status {
        let state = lock(&self.session.state);
        let is_failed = |checked: Result<(), RemoteError>| match checked {
            // That error belongs to the newest transport, which only a confirmed reset admits.
            Err(RemoteError::Ring) => state.transport_id == self.transport_id,
            other => other.is_err(),
        };
        let mut status =
            if state.transport_id == self.transport_id { state.status } else { Status::empty() };
        if !state.status.is_empty() && is_failed(self.session.link.check()) {
            status |= Status::NEEDS_RESET;
        }
        status
    }

    fn set_status(&self, status: Status) {
        self.with_state(|session, state| session.write_status(state, status).ok());
    }

    fn offered_features(&self) -> Features {
        self.session.features()
    }

    fn accept_features(&self, features: Features) {
        self.with_state(|session, state| {
            state.features = features & session.features();
            Some(())
        });
    }

    /// The protocol cannot ask a back end for its limit, which shows when the ring is started.
    fn queue_limit(&self, queue: QueueIndex) -> Option<QueueLimit> {
        self.with_state(|_, state| {
            let is_free = queue.0 < self.session.queue_count && !state.queues.contains_key(&queue);
            is_free.then_some(QueueLimit::UpTo(QueueSize::MAX))
        })
    }

    unsafe fn enable_queue(
        &self,
        queue: QueueIndex,
        areas: &QueueAreas,
    ) -> Result<Doorbell, Error> {
        self.with_state(|_, state| {
            // Without `RING_RESET`, every queue is made before `DRIVER_OK`.
            (queue.0 < self.session.queue_count && !state.status.contains(Status::DRIVER_OK)).then(
                || {
                    state.queues.insert(queue, *areas);
                    Doorbell(queue.0.into())
                },
            )
        })
        .ok_or(Error::NoQueue(queue))
    }

    fn start_queue_reset(&self, _: QueueIndex) {}

    fn queue_reset_done(&self, _: QueueIndex) -> bool {
        false
    }

    fn notify(&self, doorbell: Doorbell, _: Notification) {
        self.session.kicks.fetch_add(1, Relaxed);
        self.session.link.kick(QueueIndex(doorbell.0 as u16));
    }

    fn acknowledge(&self) -> InterruptCause {
        let mut cause = InterruptCause::empty();
        cause.set(InterruptCause::QUEUE, self.session.interrupts.acknowledge());
        cause.set(InterruptCause::CONFIG, self.status().contains(Status::NEEDS_RESET));
        cause
    }

    fn max_polls(&self) -> u32 {
        match self.session.link.socket.check_cached_failure() {
            Ok(()) => *self.session.max_polls.get_or_init(|| self.session.measure_max_polls()),
            // The status never changes after the connection has ended.
            Err(_) => 1,
        }
    }

    fn config_generation(&self) -> u32 {
        let generation = self.with_state(|session, state| {
            if !state.config.is_empty() {
                session.refresh_config(state, state.config.len())?;
            }
            Some(state.generation)
        });
        generation.unwrap_or(0)
    }

    fn read_config(&self, offset: usize, width: Width) -> Option<u32> {
        self.with_state(|session, state| {
            let end = session.field_end(offset, width)?;
            session.link.socket.check_cached_failure().ok()?;
            if state.config.len() < end {
                session.refresh_config(state, end)?;
            }
            let bytes = state.config.get(offset..end)?;
            Some(bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)))
        })
    }

    fn write_config(&self, offset: usize, width: Width, value: u32) -> Option<()> {
        self.with_state(|session, state| {
            session.field_end(offset, width)?;
            // The write may be to a selector, which changes other fields.
            state.config.clear();
            session.link.set_config(offset, &value.to_le_bytes()[..width.bytes()]).ok()
        })
    }
}

impl fmt::Debug for RemoteTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RemoteTransport").field(&self.session.device_type).finish()
    }
}
