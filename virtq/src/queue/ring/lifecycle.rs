//! Sizing a queue, giving it to the device, and getting its memory back.

use core::mem::ManuallyDrop;

use super::any::AnyRing;
use super::descriptors::DescriptorMemory;
use super::ops::RingOps;
use super::raw::{QueueShape, RawQueue};
use super::split::Split;
use super::state::{QueueState, RequestAreas};
use crate::device::{Device, Options, QueueMemory, QueueUse, Setup};
use crate::dma::{ErasedSlice, PlatformBox, SharedAllocation, Usage};
use crate::mem::{HeaderArea, MemoryAccess, SplitRing, Table};
use crate::transport::{Doorbell, QueueLimit};
use crate::wire::{Features, QueueAreas, QueueIndex, QueueSize, RingFormat, RingLayout};
use crate::{Error, Platform, RingError};

/// kvmtool ignores the ring size that a driver writes, and has no ring larger than this. Linux uses the
/// device's maximum everywhere, which would cost 26 KiB for each of QEMU's MMIO queues.
const MAX_FULL_SIZE_RING: u16 = 256;

#[inline(always)]
fn ring_format(features: Features) -> RingFormat {
    if cfg!(feature = "packed") { RingFormat::from_features(features) } else { RingFormat::Split }
}

impl QueueShape {
    #[inline(always)]
    fn new(
        device: &Device,
        index: QueueIndex,
        options: &Options,
        header_stride: usize,
    ) -> Result<Self, Error> {
        let features = device.features();
        let is_split = ring_format(features) == RingFormat::Split;
        if QueueSize::new(options.queue_size).is_none() {
            return Err(Error::BadQueueSize(options.queue_size));
        }
        let (max_size, is_fixed) = match device.queue_limit(index).ok_or(Error::NoQueue(index))? {
            QueueLimit::UpTo(size) => (size.get(), false),
            QueueLimit::Exactly(size) => (size.get(), true),
        };
        // In order, a split ring's descriptors are used in sequence, so the driver uses them all.
        let uses_whole_ring = is_split && features.contains(Features::IN_ORDER);
        let is_full_size = is_fixed
            || is_split
                && !uses_whole_ring
                && !options.is_size_explicit
                && max_size <= MAX_FULL_SIZE_RING;
        let mut depth = options.queue_size.min(options.queue_depth.max(1));
        let mut ring_size = if is_full_size { max_size } else { max_size.min(options.queue_size) };
        if is_split {
            // The smallest power of two that covers the depth, or the largest that is allowed.
            let mut power = 1;
            while power <= ring_size / 2 && (is_full_size || power < depth) {
                power *= 2;
            }
            ring_size = if is_fixed && power != max_size { 0 } else { power };
        } else if !is_fixed {
            ring_size = ring_size.min(depth);
        }
        depth = if uses_whole_ring { ring_size } else { depth.min(ring_size) };
        let (Some(ring_size), Some(depth)) = (QueueSize::new(ring_size), QueueSize::new(depth))
        else {
            return Err(Error::BadQueueSize(max_size));
        };
        let table_len = match options.indirect_entries.min(ring_size.get()) {
            len @ 2.. if features.contains(Features::INDIRECT_DESC) => len,
            _ => 0,
        };
        Ok(Self { index, ring_size, depth, table_len, header_stride })
    }

    /// The ring's layout. The indirect tables follow it, and then the header blocks.
    #[inline(never)]
    fn ring_layout(&self, features: Features) -> RingLayout {
        if features.contains(Features::VERSION_1) {
            RingLayout::modern(ring_format(features), self.ring_size)
        } else {
            RingLayout::legacy(self.ring_size, RingLayout::LEGACY_PAGE_SIZE)
        }
    }

    #[inline(never)]
    fn allocate(&self, device: &Device) -> Result<PlatformBox<QueueMemory>, Error> {
        let (platform, layout) = (device.platform(), self.ring_layout(device.features()));
        // Saturating makes an absurd size fail as an allocation.
        let block_len = self.header_stride.saturating_add(16 * usize::from(self.table_len));
        let bytes = self.depth.entries().saturating_mul(block_len).saturating_add(layout.len);
        let memory = PlatformBox::new_uninit(platform)?;
        let ring = SharedAllocation::new(platform, bytes, layout.align, Usage::Ring);
        let memory = memory.write(QueueMemory::new(ring.ok_or(Error::OutOfMemory { bytes })?));
        memory.ring.check_alignment().map(|()| memory)
    }

    /// Zeroes the ring, gives it to the device, and returns new views of it.
    ///
    /// # Safety
    ///
    /// Both allocations were made for this shape, and nothing else uses them. The views replace any
    /// earlier ones, and the memory is freed only through `Device::release_queue`.
    #[inline(always)]
    unsafe fn enable<M: MemoryAccess>(
        &self,
        device: &Device,
        memory: &SharedAllocation,
        descriptors: &mut DescriptorMemory,
    ) -> Result<(AnyRing<M>, QueueState<M>, Doorbell), Error> {
        let (features, start) = (device.features(), memory.start());
        let layout = self.ring_layout(features);
        let descriptor_count = self.depth.entries() * usize::from(self.table_len);
        let (tables, headers) = (layout.len, layout.len + 16 * descriptor_count);
        // SAFETY: the caller's guarantee; these are the offsets that `allocate` assumed.
        unsafe {
            memory.zero();
            let areas =
                [start.pointer, start.pointer.add(layout.driver), start.pointer.add(layout.device)];
            let mut ring = match ring_format(features) {
                #[cfg(feature = "packed")]
                RingFormat::Packed => AnyRing::Packed(super::packed::Packed::new(
                    crate::mem::PackedRing::new(areas, self.ring_size, features),
                )),
                _ => AnyRing::Split(Split::new(SplitRing::new(areas, self.ring_size, features))),
            };
            // A zeroed ring has interrupts enabled.
            if !device.keeps_interrupts_enabled() {
                ring.disarm();
            }
            let doorbell =
                device.enable_queue(self.index, &layout.to_areas(start.address, self.ring_size))?;
            let state = QueueState {
                descriptors: descriptors.view(),
                areas: RequestAreas {
                    tables: Table::new(
                        start.pointer.add(tables),
                        descriptor_count,
                        device.byte_order(),
                    ),
                    tables_address: start.address.offset(tables),
                    table_len: self.table_len.into(),
                    headers: HeaderArea::new(start.pointer.add(headers), self.header_stride),
                    headers_address: start.address.offset(headers),
                    byte_order: device.byte_order(),
                },
                domain: device.platform().profile().domain(),
                in_flight: 0,
                last_batch: (0, 0),
                batch_end: None,
                in_order: features.contains(Features::IN_ORDER),
                has_sent_data: false,
                is_broken: false,
                fault: RingError::Panicked,
            };
            Ok((ring, state, doorbell))
        }
    }
}

impl<M: MemoryAccess> RawQueue<M> {
    /// Makes and enables a queue with a header block of `header_stride` bytes for each request.
    /// `allocate_requests` takes the depth, and returns the owner's array of requests.
    #[inline(never)]
    pub(in crate::queue) fn new(
        setup: &mut Setup,
        index: QueueIndex,
        header_stride: usize,
        allocate_requests: &mut dyn FnMut(&Device, usize) -> Result<ErasedSlice, Error>,
    ) -> Result<PlatformBox<Self>, Error> {
        let options = *setup.options_mut();
        let device = setup.device();
        let (platform, shape) =
            (device.platform(), QueueShape::new(device, index, &options, header_stride)?);
        let mut memory = shape.allocate(device)?;
        memory.requests = Some(allocate_requests(device, shape.depth.entries())?);
        let mut descriptor_memory = DescriptorMemory::new(platform, shape.depth.entries())?;
        let queue = PlatformBox::new_uninit(platform)?;
        // SAFETY: both allocations are new, and move into the queue beside their views. After an error
        // the device does not have the ring.
        let (ring, state, doorbell) =
            unsafe { shape.enable(device, &memory.ring, &mut descriptor_memory) }?;
        device.retain_queue();
        Ok(queue.write(Self {
            device: device.clone(),
            ring,
            state,
            doorbell,
            shape,
            descriptor_memory,
            memory: ManuallyDrop::new(Some(memory)),
            is_enabled: true,
            can_defer_free: false,
        }))
    }

    /// Where the ring is, unless it has been released.
    pub(super) fn areas(&self) -> Option<QueueAreas> {
        let (layout, memory) =
            (self.shape.ring_layout(self.device.features()), self.memory.as_ref()?);
        Some(layout.to_areas(memory.ring.start().address, self.shape.ring_size))
    }

    /// Resets the queue alone, which leaves it broken until `reenable`.
    pub(super) fn disable(&mut self) -> Result<(), Error> {
        self.device.check_cached_status()?;
        self.state.fail(RingError::IncompleteReset);
        if self.is_enabled && !self.device.reset_queue(self.shape.index) {
            return Err(Error::ResetTimedOut);
        }
        (self.is_enabled, self.state.in_flight) = (false, 0);
        Ok(())
    }

    /// # Safety
    ///
    /// `disable` has succeeded, and the owner holds no requests.
    pub(super) unsafe fn reenable(&mut self) -> Result<(), Error> {
        let memory = self.memory.as_ref().ok_or(Error::Stopped)?;
        // SAFETY: the device has released the memory, and the views are replaced.
        (self.ring, self.state, self.doorbell) =
            unsafe { self.shape.enable(&self.device, &memory.ring, &mut self.descriptor_memory) }?;
        self.is_enabled = true;
        Ok(())
    }

    /// Takes the queue from the device. It returns the array of requests, unless the device may still
    /// hold some of them, and whether the device has released the ring or can be left with it.
    ///
    /// Data that was accepted is sent first. A receive queue is not waited for, since its buffers may
    /// never complete.
    #[inline(never)]
    pub(in crate::queue) fn release(&mut self) -> (Option<ErasedSlice>, bool) {
        if self.memory.is_some() && self.state.has_sent_data {
            self.drain(&mut |_| {});
        }
        let Some(mut memory) = self.memory.take() else { return (None, true) };
        // A queue that broke in the middle of a batch has no accurate count.
        let is_idle = self.state.in_flight == 0 && !self.state.is_broken;
        let requests = if is_idle { memory.requests.take() } else { None };
        let usage = match self.is_enabled {
            false => QueueUse::Disabled,
            true if is_idle || self.can_defer_free => QueueUse::Deferrable,
            true => QueueUse::Busy,
        };
        match self.device.release_queue(usage, memory) {
            Some(mut memory) => (requests.or(memory.requests.take()), true),
            None => (
                requests,
                is_idle && !matches!(self.device.check_cached_status(), Err(Error::Stopped)),
            ),
        }
    }
}

impl<M: MemoryAccess> Drop for RawQueue<M> {
    fn drop(&mut self) {
        self.release();
    }
}
