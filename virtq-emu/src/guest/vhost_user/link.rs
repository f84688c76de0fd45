//! The front end's half of the protocol. It does not interpret the rings.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::retry_on_intr;
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag};
use vhost::vhost_user::{
    VhostUserFrontend, VhostUserProtocolFeatures as ProtocolFeatures, VhostUserVirtioFeatures,
};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtq::wire::packed::Position;
use virtq::wire::{DeviceAddress, Features, QueueAreas, QueueIndex, RingFormat};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};

use super::error::RemoteError;
use super::event_fd::SharedEventFd;
use super::socket::{MAX_QUEUES, Socket};

const PROTOCOL_FEATURES: Features =
    Features::from_bits_retain(VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits());

/// Rings are named by their addresses in the front end's process. A back end only subtracts one
/// from another, so it is given this address for guest memory, and learns nothing of this process.
const USER_START: u64 = 0x7000_0000_0000;

/// Guest memory, as a file that a back end can map and cannot resize.
pub(super) struct Ram {
    pub(super) file: File,
    pub(super) start: DeviceAddress,
    pub(super) len: usize,
}

impl Ram {
    pub(super) fn new((start, len): (DeviceAddress, usize)) -> Result<Self, RemoteError> {
        let file = memfd_create("virtq-emu", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
        let file = File::from(file.map_err(RemoteError::host)?);
        file.set_len(len as u64).map_err(RemoteError::host)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(RemoteError::host)?;
        Ok(Self { file, start, len })
    }

    pub(super) fn try_clone(&self) -> Result<Self, RemoteError> {
        Ok(Self { file: self.file.try_clone().map_err(RemoteError::host)?, ..*self })
    }

    /// Maps the file into this process.
    pub(super) fn map(&self) -> Result<GuestMemoryMmap, RemoteError> {
        let file = FileOffset::new(self.try_clone()?.file, 0);
        let region = (GuestAddress(self.start.get()), self.len, Some(file));
        GuestMemoryMmap::from_ranges_with_files([region]).map_err(RemoteError::host)
    }

    /// Reads the used index of the split ring at `areas`.
    pub(super) fn read_used_index(&self, areas: &QueueAreas) -> Result<u16, RemoteError> {
        let offset = areas.device.offset(2).get().wrapping_sub(self.start.get());
        let mut bytes = [0; 2];
        self.file.read_exact_at(&mut bytes, offset).map_err(RemoteError::host)?;
        Ok(u16::from_le_bytes(bytes))
    }

    fn user_address(&self, address: DeviceAddress) -> u64 {
        address.get().wrapping_sub(self.start.get()).wrapping_add(USER_START)
    }
}

/// The base of a ring with no request in flight. A packed ring's has its used position in the upper half.
pub(super) fn to_ring_base(format: RingFormat, position: u16) -> u32 {
    match format {
        RingFormat::Split => position.into(),
        RingFormat::Packed => u32::from(position) << 16 | u32::from(position),
    }
}

/// A connection that has completed the handshake. All its rings share one call and one error descriptor, as a
/// device's queues share a wired interrupt.
pub(super) struct Link {
    pub(super) socket: Socket,
    pub(super) ram: Ram,
    pub(super) offered: Features,
    protocol_features: ProtocolFeatures,
    kicks: Box<[OnceLock<SharedEventFd>]>,
    call: SharedEventFd,
    error: SharedEventFd,
}

impl Link {
    pub(super) fn connect(path: &Path, ram: Ram, timeout: Duration) -> Result<Self, RemoteError> {
        let socket = Socket::connect(path, timeout)?;
        let offered = socket.send("GET_FEATURES", |frontend| frontend.get_features())?;
        let offered = Features::from_bits_retain(offered);
        let mut protocol_features = ProtocolFeatures::empty();
        if offered.contains(PROTOCOL_FEATURES) {
            protocol_features = socket
                .send("GET_PROTOCOL_FEATURES", |frontend| frontend.get_protocol_features())?;
            protocol_features &= ProtocolFeatures::MQ
                | ProtocolFeatures::REPLY_ACK
                | ProtocolFeatures::CONFIG
                | ProtocolFeatures::RESET_DEVICE;
            socket.send("SET_PROTOCOL_FEATURES", |frontend| {
                frontend.set_protocol_features(protocol_features)?;
                if protocol_features.contains(ProtocolFeatures::REPLY_ACK) {
                    frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
                }
                Ok(())
            })?;
        }
        socket.send("SET_OWNER", |frontend| frontend.set_owner())?;
        let kicks = (0..MAX_QUEUES).map(|_| OnceLock::new()).collect();
        let (call, error) = (SharedEventFd::new()?, SharedEventFd::new()?);
        Ok(Self { socket, ram, offered, protocol_features, kicks, call, error })
    }

    /// Stops asking for a reply to each message, which saves a round trip each. An error then shows
    /// only if the back end closes the connection.
    pub(super) fn disable_acknowledgements(&mut self) {
        self.protocol_features.remove(ProtocolFeatures::REPLY_ACK);
        self.socket.clear_header_flags();
    }

    pub(super) fn has_config(&self) -> bool {
        self.protocol_features.contains(ProtocolFeatures::CONFIG)
    }

    /// The number of queues, if the back end has the `MQ` protocol feature.
    pub(super) fn query_queue_count(&self) -> Result<Option<u16>, RemoteError> {
        if !self.protocol_features.contains(ProtocolFeatures::MQ) {
            return Ok(None);
        }
        let count = self.socket.send("GET_QUEUE_NUM", |frontend| frontend.get_queue_num())?;
        Ok(Some(count.min(MAX_QUEUES.into()) as u16))
    }

    pub(super) fn set_config(&self, offset: usize, bytes: &[u8]) -> Result<(), RemoteError> {
        // No flag means a driver's write; the one that `vhost` calls `WRITABLE` means a migration.
        let flags = VhostUserConfigFlags::empty();
        self.socket.send("SET_CONFIG", |frontend| frontend.set_config(offset as u32, flags, bytes))
    }

    /// Sends the driver's features, and then guest memory.
    pub(super) fn negotiate(&self, features: Features) -> Result<(), RemoteError> {
        let features = features | (self.offered & PROTOCOL_FEATURES);
        self.socket.send("SET_FEATURES", |frontend| frontend.set_features(features.bits()))?;
        self.send_memory_table()
    }

    pub(super) fn send_memory_table(&self) -> Result<(), RemoteError> {
        let region = VhostUserMemoryRegionInfo {
            guest_phys_addr: self.ram.start.get(),
            memory_size: self.ram.len as u64,
            userspace_addr: USER_START,
            mmap_offset: 0,
            mmap_handle: self.ram.file.as_raw_fd(),
        };
        self.socket.send("SET_MEM_TABLE", |frontend| frontend.set_mem_table(&[region]).map(drop))
    }

    /// Starts a ring from its first entry. `queue` is below [`MAX_QUEUES`].
    pub(super) fn start_ring(
        &self,
        queue: QueueIndex,
        areas: &QueueAreas,
        format: RingFormat,
    ) -> Result<(), RemoteError> {
        let position = match format {
            RingFormat::Split => 0,
            RingFormat::Packed => Position::START.bits(),
        };
        self.start_ring_at(queue, areas, to_ring_base(format, position))
    }

    /// Starts a ring from `base`, which is the value of `SET_VRING_BASE`.
    pub(super) fn start_ring_at(
        &self,
        queue: QueueIndex,
        areas: &QueueAreas,
        base: u32,
    ) -> Result<(), RemoteError> {
        let (socket, index, size) = (&self.socket, usize::from(queue.0), areas.size.get());
        let addresses = VringConfigData {
            queue_max_size: size,
            queue_size: size,
            desc_table_addr: self.ram.user_address(areas.descriptors),
            avail_ring_addr: self.ram.user_address(areas.driver),
            used_ring_addr: self.ram.user_address(areas.device),
            ..VringConfigData::default()
        };
        let kick = SharedEventFd::new().map_err(|error| socket.fail(error))?;
        let kick = self.kicks[index].get_or_init(|| kick);

        socket.send("SET_VRING_NUM", |frontend| frontend.set_vring_num(index, size))?;
        socket.send_base(queue.0, base)?;
        socket.send("SET_VRING_ADDR", |frontend| frontend.set_vring_addr(index, &addresses))?;
        socket.send("SET_VRING_ERR", |frontend| frontend.set_vring_err(index, &self.error.0))?;
        socket.send("SET_VRING_CALL", |frontend| frontend.set_vring_call(index, &self.call.0))?;
        socket.send("SET_VRING_KICK", |frontend| frontend.set_vring_kick(index, &kick.0))?;
        if self.offered.contains(PROTOCOL_FEATURES) {
            socket.send("SET_VRING_ENABLE", |frontend| frontend.set_vring_enable(index, true))?;
        }
        // A ring that is still disabled may discard requests.
        self.synchronize()?;
        self.kick(queue);
        Ok(())
    }

    /// Returns once the back end has handled every earlier message.
    fn synchronize(&self) -> Result<(), RemoteError> {
        if !self.protocol_features.contains(ProtocolFeatures::REPLY_ACK) {
            self.socket.send("GET_FEATURES", |frontend| frontend.get_features())?;
        }
        Ok(())
    }

    /// Whether [`stop_rings`](Self::stop_rings) also resets the device, which ends every request in flight.
    pub(super) fn can_reset(&self) -> bool {
        self.protocol_features.contains(ProtocolFeatures::RESET_DEVICE)
    }

    /// Stops one ring with no reset, and returns its base.
    pub(super) fn stop_ring(&self, queue: QueueIndex) -> Result<u32, RemoteError> {
        self.socket.send("GET_VRING_BASE", |frontend| frontend.get_vring_base(queue.0.into()))
    }

    /// Stops `queues`, and returns the base of each.
    pub(super) fn stop_rings(
        &self,
        queues: impl Iterator<Item = QueueIndex>,
    ) -> Result<Vec<u32>, RemoteError> {
        let bases = queues.map(|queue| self.stop_ring(queue)).collect::<Result<_, _>>()?;
        if self.can_reset() {
            self.socket.send("RESET_DEVICE", |frontend| frontend.reset_device())?;
            self.synchronize()?;
        }
        Ok(bases)
    }

    /// Discards the error signal of rings that have stopped.
    pub(super) fn clear_ring_error(&self) {
        if self.check() == Err(RemoteError::Ring) {
            self.error.take_count();
        }
    }

    pub(super) fn kick(&self, queue: QueueIndex) {
        if let Some(kick) = self.kicks.get(usize::from(queue.0)).and_then(OnceLock::get) {
            kick.signal();
        }
    }

    /// Checks for a failure, without waiting.
    pub(super) fn check(&self) -> Result<(), RemoteError> {
        self.poll_descriptors(Duration::ZERO).map(drop)
    }

    /// Sleeps until a call, a failure or the end of `timeout`, and returns the number of new calls.
    pub(super) fn take_calls(&self, timeout: Duration) -> Result<u64, RemoteError> {
        Ok(if self.poll_descriptors(timeout)? { self.call.take_count() } else { 0 })
    }

    /// Waits up to `timeout`, and returns whether the call descriptor is signalled.
    fn poll_descriptors(&self, timeout: Duration) -> Result<bool, RemoteError> {
        self.socket.check_cached_failure()?;
        let mut descriptors = [
            PollFd::new(&self.socket, PollFlags::RDHUP),
            PollFd::new(&self.error, PollFlags::IN),
            PollFd::new(&self.call, PollFlags::IN),
        ];
        let start = Instant::now();
        let remaining = || timeout.saturating_sub(start.elapsed()).try_into().ok();
        retry_on_intr(|| poll(&mut descriptors, remaining().as_ref()))
            .map_err(RemoteError::host)?;
        match descriptors.map(|fd| !fd.revents().is_empty()) {
            [true, _, _] => Err(self.socket.fail(RemoteError::Closed)),
            [_, true, _] => Err(RemoteError::Ring),
            [_, _, has_call] => Ok(has_call),
        }
    }
}
