//! Frames that are written outside the driver, as by user space.

use core::fmt;
use core::ptr::NonNull;

use zerocopy::IntoBytes;

use crate::dma::{
    AnyPlatform, AsSpan, Coherence, Direction, PAGE_SIZE, Platform, PlatformArc, PlatformBox,
    SharedAllocation, Usage,
};
use crate::drivers::support::copy;
use crate::queue::SerialQueue;
use crate::wire::gpu::{Header, MemEntry, ResourceAttachBacking, Size};
use crate::wire::{DeviceAddress, Le32, Le64};
use crate::{Error, GpuError, RequestError};

/// A frame that a kernel can map into user space, from [`Gpu::fit_framebuffer`](super::Gpu::fit_framebuffer).
/// Every flush sends all of it.
///
/// It is whole pages, which hold nothing else, start zeroed and are contiguous for the device. Each pixel
/// is the four bytes blue, green, red and unused, and rows have no gaps.
///
/// This is a reference-counted handle. Keep a clone for as long as any mapping exists: the memory then stays
/// allocated even if the frame is replaced or the driver is dropped.
///
/// ```
/// use virtq::gpu::{Pixel, Scanout};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::GpuDevice::new(640, 480));
/// # let mut gpu = virtq::Gpu::new(device.transport(), machine.platform())?;
///
/// let framebuffer = gpu.fit_framebuffer(Scanout(0), virtq::Spin)?;
/// assert_eq!(framebuffer.physical_address().map(|address| address % 4096), Some(0));
///
/// // SAFETY: the handle keeps the memory allocated, and nothing else is using it.
/// unsafe { framebuffer.as_ptr().as_mut()[..3].copy_from_slice(&[0, 128, 255]) };
/// gpu.flush(virtq::Spin)?;
/// device.with(|host| assert_eq!(host.screen(Scanout(0)).unwrap()[(0, 0)], Pixel::rgb(255, 128, 0)));
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone)]
pub struct Framebuffer {
    allocation: PlatformArc<SharedAllocation>,
    size: Size,
    /// A multiple of `PAGE_SIZE`.
    len: u32,
}

impl Framebuffer {
    pub(super) fn new(platform: &AnyPlatform, size: Size) -> Result<Self, Error> {
        let len = size.byte_len().and_then(|len| len.checked_next_multiple_of(PAGE_SIZE as u32));
        let len = len.ok_or(GpuError::BadSize(size))?;
        let allocation = SharedAllocation::new(platform, len as usize, PAGE_SIZE, Usage::Buffer)
            .ok_or(Error::OutOfMemory { bytes: len as usize })?;
        allocation.check_alignment()?;
        Ok(Self { allocation: PlatformArc::new(platform, allocation)?, size, len })
    }

    /// Its width and height in pixels.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The length of its pages in bytes, which is the length to map.
    pub fn byte_len(&self) -> usize {
        self.len as usize
    }

    /// Its pages in the kernel's address space, valid while any handle exists.
    ///
    /// The driver never writes them or makes a reference to them, so they may be written at any time. A write
    /// that overlaps a flush may be displayed only by the next one.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.allocation.start().pointer, self.byte_len())
    }

    /// The physical address of the first page. It is `None` behind an IOMMU or under
    /// [`Bounce`](crate::dma::Bounce), where the driver does not know it: translate each page of
    /// [`as_ptr`](Self::as_ptr) instead.
    pub fn physical_address(&self) -> Option<u64> {
        let profile = self.allocation.platform().profile();
        let is_physical = !profile.translated && profile.coherence != Coherence::Bounced;
        is_physical.then(|| self.allocation.start().address.get())
    }

    pub(super) fn to_backing(&self) -> Result<PlatformBox<dyn SharedBacking>, Error> {
        let platform = self.allocation.platform();
        let mut command = AttachCommand::new(platform, 1)?;
        command.push(self.allocation.start().address, self.len);
        command.into_backing(platform, Some(self.clone()), ())
    }
}

impl fmt::Debug for Framebuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Framebuffer({} at {})", self.size, self.allocation.start().address)
    }
}

/// Takes ownership of `segments`, which together hold an image of `size`.
pub(super) fn import_segments<S: AsSpan + Send + Sync>(
    platform: &AnyPlatform,
    size: Size,
    mut segments: impl ExactSizeIterator<Item = S>,
) -> Result<PlatformBox<dyn SharedBacking>, Error> {
    let mut missing = size.byte_len().ok_or(GpuError::BadSize(size))?;
    let mut owners = PlatformBox::slice(platform, segments.len(), |_| segments.next())?;
    let mut command = AttachCommand::new(platform, owners.len())?;
    // Each span borrows from its owner, which is not used again until it is dropped.
    for mut span in owners.iter_mut().map(AsSpan::as_span) {
        if !span.is_usable_with(platform.profile()) {
            return Err(RequestError::PlatformMismatch.into());
        }
        span.sync_for_device(Direction::ToDevice);
        let len = missing.min(span.len() as u32);
        command.push(span.address(), len);
        missing -= len;
    }
    match missing {
        0 => command.into_backing(platform, None, owners),
        _ => Err(GpuError::BackingTooShort { missing }.into()),
    }
}

/// The memory of a frame that is written outside the driver. It is a trait object so that a kernel with no
/// such frame links none of this file.
pub(super) trait SharedBacking: Send + Sync {
    /// Sends `RESOURCE_ATTACH_BACKING` on `queue`, which is idle.
    fn send_attach(&mut self, queue: &mut SerialQueue, resource_id: Le32) -> Result<(), Error>;

    /// Bounces or cleans every pixel, while no transfer is in flight.
    fn sync_for_device(&mut self);

    /// The handle, unless the kernel supplied the memory.
    fn framebuffer(&self) -> Option<&Framebuffer>;
}

/// `RESOURCE_ATTACH_BACKING` and its entries.
struct AttachCommand {
    /// The first `HEADER_SLOTS` hold the command itself.
    slots: PlatformBox<[MemEntry]>,
    entry_count: usize,
}

const HEADER_SLOTS: usize = size_of::<ResourceAttachBacking>() / size_of::<MemEntry>();

impl AttachCommand {
    fn new(platform: &AnyPlatform, max_entries: usize) -> Result<Self, Error> {
        let slot_count = max_entries.saturating_add(HEADER_SLOTS);
        let slots = PlatformBox::slice(platform, slot_count, |_| MemEntry::default())?;
        Ok(Self { slots, entry_count: 0 })
    }

    /// Merges adjacent ranges, since QEMU accepts at most 16384 entries. The total is below 4 GiB.
    fn push(&mut self, address: DeviceAddress, len: u32) {
        let entries = self.slots.get_mut(HEADER_SLOTS..).unwrap_or_default();
        if let Some(last) = entries.get_mut(self.entry_count.wrapping_sub(1))
            && last.addr.get().checked_add(last.length.get().into()) == Some(address.get())
        {
            last.length = Le32::new(last.length.get() + len);
        } else if let Some(entry) = entries.get_mut(self.entry_count).filter(|_| len != 0) {
            (entry.addr, entry.length) = (Le64::new(address.get()), Le32::new(len));
            self.entry_count += 1;
        }
    }

    fn into_backing(
        self,
        platform: &AnyPlatform,
        framebuffer: Option<Framebuffer>,
        owners: impl Send + Sync + 'static,
    ) -> Result<PlatformBox<dyn SharedBacking>, Error> {
        let backing = Segments { command: self, framebuffer, _owners: owners };
        // SAFETY: the closure is a plain coercion.
        unsafe {
            PlatformBox::<dyn SharedBacking>::new_unsized(platform, backing, |pointer| pointer)
        }
    }
}

/// Memory that the host may read until this is dropped: `framebuffer`, or else that of `_owners`.
struct Segments<T> {
    command: AttachCommand,
    framebuffer: Option<Framebuffer>,
    _owners: T,
}

impl<T: Send + Sync> SharedBacking for Segments<T> {
    fn send_attach(&mut self, queue: &mut SerialQueue, resource_id: Le32) -> Result<(), Error> {
        let AttachCommand { slots, entry_count } = &mut self.command;
        let bytes = slots.get_mut(..HEADER_SLOTS + *entry_count).unwrap_or_default().as_mut_bytes();
        let hdr = Header::new(Header::RESOURCE_ATTACH_BACKING);
        let nr_entries = Le32::new(*entry_count as u32);
        copy(bytes, ResourceAttachBacking { hdr, resource_id, nr_entries }.as_bytes());
        queue.reserve(bytes.len() + size_of::<Header>())?;
        queue.send(bytes, size_of::<Header>())
    }

    fn sync_for_device(&mut self) {
        if let Some(Framebuffer { allocation, .. }) = &self.framebuffer {
            // SAFETY: it is whole pages, and only the driver, which is calling this, uses its shared copy.
            unsafe { allocation.sync_mapped_for_device() }
        }
    }

    fn framebuffer(&self) -> Option<&Framebuffer> {
        self.framebuffer.as_ref()
    }
}
