//! A device that checks nothing and moves no payload, behind each driver's transport trait.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};

use virtio_drivers::PhysAddr;
use virtio_drivers::transport::{self as theirs, DeviceStatus, InterruptStatus};
use virtq::transport::{Doorbell, QueueLimit};
use virtq::wire::snd::{self, PcmInfo};
use virtq::wire::split::Descriptor;
use virtq::wire::{
    InterruptCause, Le64, Notification, QueueAreas, QueueIndex, QueueSize, Status, Width,
};
use virtq::{DeviceType, Error, Features};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::null_ring::NEXT;
use crate::ram::pointer;

pub const SIZE: usize = 256;
pub const RECEIVE: usize = 0;
pub const TRANSMIT: usize = 1;

#[derive(Clone)]
pub struct NullDevice {
    device_type: DeviceType,
    state: Arc<State>,
    /// It serves within the kick, for a driver that spins until its request is done.
    serves_on_kick: bool,
}

#[derive(Default)]
struct State {
    status: AtomicU8,
    /// The descriptors, available ring, used ring and size of each queue.
    queues: [[AtomicU64; 4]; 4],
}

impl NullDevice {
    pub fn new(device_type: DeviceType, serves_on_kick: bool) -> Self {
        Self { device_type, state: Arc::default(), serves_on_kick }
    }

    /// Completes up to `limit` buffers with the length `written`, and returns their count.
    #[inline(never)]
    pub fn serve(&self, queue: usize, limit: usize, written: usize) -> usize {
        self.complete(queue, limit, written, |_, _| {})
    }

    /// Completes every request as a read of 4096 bytes, with a good status in its last byte.
    #[inline(never)]
    pub fn serve_disk(&self) {
        // SAFETY: both drivers end each chain with a status byte, in the table that they gave.
        self.complete(0, SIZE, 4097, |table, head| unsafe {
            let descriptor = find_last_descriptor(table, head);
            pointer::<u8>(descriptor.addr.get() + u64::from(descriptor.len.get()) - 1).write(0);
        });
    }

    /// Completes every request with a good status. A response with capacity for it describes an output stream.
    #[inline(never)]
    fn serve_sound(&self, queue: usize) {
        // SAFETY: both drivers end each chain with the response, in the table that they gave.
        self.complete(queue, SIZE, 8, |table, head| unsafe {
            let descriptor = find_last_descriptor(table, head);
            pointer::<u32>(descriptor.addr.get()).write_unaligned(snd::S_OK.to_le());
            if descriptor.len.get() as usize >= 4 + size_of::<PcmInfo>() {
                let (formats, rates) = (Le64::new(u64::MAX), Le64::new(u64::MAX));
                let info = PcmInfo {
                    formats,
                    rates,
                    channels_min: 1,
                    channels_max: 2,
                    ..PcmInfo::default()
                };
                pointer::<PcmInfo>(descriptor.addr.get() + 4).write_unaligned(info);
            }
        });
    }

    #[inline(always)]
    pub fn complete(
        &self,
        queue: usize,
        limit: usize,
        written: usize,
        work: impl Fn(*mut Descriptor, u16),
    ) -> usize {
        let [table, available, used, size] =
            self.state.queues[queue].each_ref().map(|it| it.load(Relaxed));
        // SAFETY: the driver gave these rings, and is alive and waiting.
        unsafe {
            let [offered, completed] =
                [available, used].map(|it| AtomicU16::from_ptr(pointer(it + 2)));
            let start = u16::from_le(completed.load(Relaxed));
            let count = limit.min(u16::from_le(offered.load(Acquire)).wrapping_sub(start).into());
            for at in (usize::from(start)..).take(count).map(|at| at & (size as usize - 1)) {
                let head = u16::from_le(pointer::<u16>(available + 4).add(at).read());
                work(pointer(table), head);
                let entry = [head.into(), written as u32].map(u32::to_le);
                pointer::<[u32; 2]>(used + 4).add(at).write(entry);
            }
            completed.store(start.wrapping_add(count as u16).to_le(), Release);
            count
        }
    }

    /// How many buffers have been completed, modulo 65536.
    pub fn completed_count(&self, queue: usize) -> u16 {
        // SAFETY: as in `complete`.
        u16::from_le(unsafe {
            pointer::<u16>(self.state.queues[queue][2].load(Relaxed) + 2).read()
        })
    }

    fn enable(&self, queue: u16, rings: [u64; 4]) {
        let slots = &self.state.queues[usize::from(queue)];
        slots.iter().zip(rings).for_each(|(slot, ring)| slot.store(ring, Relaxed));
    }

    #[inline(never)]
    fn handle_kick(&self, queue: u16) {
        if self.serves_on_kick && self.device_type == DeviceType::BLOCK {
            self.serve_disk();
        } else if self.device_type == DeviceType::SOUND {
            if queue != snd::EVENTQ.0 {
                self.serve_sound(queue.into());
            }
        } else if self.serves_on_kick && usize::from(queue) == TRANSMIT {
            self.serve(TRANSMIT, SIZE, 0);
        }
    }

    /// Whether `offset` is that of a sound device's stream count, which is 1.
    fn is_stream_count(&self, offset: usize) -> bool {
        self.device_type == DeviceType::SOUND && offset == offset_of!(snd::Config, streams)
    }
}

/// # Safety
///
/// `head` starts a chain in `table`.
#[inline(always)]
unsafe fn find_last_descriptor<'a>(table: *mut Descriptor, head: u16) -> &'a Descriptor {
    // SAFETY: the caller's guarantee.
    unsafe {
        let mut descriptor = &*table.add(head.into());
        while descriptor.flags.get() & NEXT != 0 {
            descriptor = &*table.add(descriptor.next.get().into());
        }
        descriptor
    }
}

// SAFETY: it writes only to used rings and to the writable buffers of available chains, on the driver's
// thread. No benchmark calls it after dropping the driver.
unsafe impl virtq::Transport for NullDevice {
    fn device_type(&self) -> DeviceType {
        self.device_type
    }
    fn is_legacy(&self) -> bool {
        false
    }
    fn status(&self) -> Status {
        Status::from_bits_retain(self.state.status.load(Relaxed))
    }
    fn set_status(&self, status: Status) {
        self.state.status.store(status.bits(), Relaxed);
    }
    fn offered_features(&self) -> Features {
        Features::VERSION_1
    }
    fn accept_features(&self, _: Features) {}
    fn queue_limit(&self, _: QueueIndex) -> Option<QueueLimit> {
        QueueSize::new(SIZE as u16).map(QueueLimit::UpTo)
    }
    unsafe fn enable_queue(
        &self,
        queue: QueueIndex,
        areas: &QueueAreas,
    ) -> Result<Doorbell, Error> {
        self.enable(
            queue.0,
            [
                areas.descriptors.get(),
                areas.driver.get(),
                areas.device.get(),
                areas.size.get().into(),
            ],
        );
        Ok(Doorbell::default())
    }
    fn start_queue_reset(&self, _: QueueIndex) {}
    fn queue_reset_done(&self, _: QueueIndex) -> bool {
        true
    }
    fn notify(&self, _: Doorbell, notification: Notification) {
        self.handle_kick(notification.queue.0);
    }
    fn acknowledge(&self) -> InterruptCause {
        InterruptCause::empty()
    }
    fn config_generation(&self) -> u32 {
        0
    }
    fn read_config(&self, offset: usize, _: Width) -> Option<u32> {
        // A disk's capacity comes first.
        Some(if offset == 0 { 1 << 20 } else { self.is_stream_count(offset).into() })
    }
    fn write_config(&self, _: usize, _: Width, _: u32) -> Option<()> {
        None
    }
}

impl theirs::Transport for NullDevice {
    fn device_type(&self) -> theirs::DeviceType {
        self.device_type.0.try_into().unwrap()
    }
    fn requires_legacy_layout(&self) -> bool {
        false
    }
    fn get_status(&self) -> DeviceStatus {
        DeviceStatus::empty()
    }
    fn set_status(&mut self, _: DeviceStatus) {}
    fn read_device_features(&mut self) -> u64 {
        Features::VERSION_1.bits()
    }
    fn write_driver_features(&mut self, _: u64) {}
    fn set_guest_page_size(&mut self, _: u32) {}
    fn max_queue_size(&mut self, _: u16) -> u32 {
        SIZE as u32
    }
    fn queue_set(
        &mut self,
        queue: u16,
        size: u32,
        table: PhysAddr,
        driver: PhysAddr,
        device: PhysAddr,
    ) {
        self.enable(queue, [table, driver, device, size.into()]);
    }
    fn queue_unset(&mut self, _: u16) {}
    fn queue_used(&mut self, _: u16) -> bool {
        false
    }
    fn notify(&mut self, queue: u16) {
        self.handle_kick(queue);
    }
    fn ack_interrupt(&mut self) -> InterruptStatus {
        InterruptStatus::empty()
    }
    fn read_config_generation(&self) -> u32 {
        0
    }
    fn read_config_space<T: FromBytes + IntoBytes>(
        &self,
        offset: usize,
    ) -> virtio_drivers::Result<T> {
        let count = u32::from(self.is_stream_count(offset));
        Ok(T::read_from_bytes(count.as_bytes()).unwrap_or_else(|_| T::new_zeroed()))
    }
    fn write_config_space<T: IntoBytes + Immutable>(
        &mut self,
        _: usize,
        _: T,
    ) -> virtio_drivers::Result {
        Err(virtio_drivers::Error::ConfigSpaceMissing)
    }
}
