//! What a scanout should display, what it does display, and the next command from one to the other.

use zerocopy::IntoBytes;

use super::canvas::Canvas;
use super::command::CommandType;
use super::resource::{Backing, Resource, Stage, allocate_image, copy_image};
use crate::device::Device;
use crate::dma::Coherence;
use crate::drivers::support::copy;
use crate::queue::SerialQueue;
use crate::wait::Source;
use crate::wire::gpu::{
    self as wire, CURSOR_SIZE, DisplayOne, Header, Point, Rect, ResourceCreate2d, Scanout, Size,
};
use crate::wire::{Le32, Le64};
use crate::{Error, GpuError, Platform};

/// The index of one of a scanout's resources. A frame that has been replaced stays in its slot until
/// the host destroys it. One such frame may be displayed, and any other is destroyed before the next
/// is created, so three slots are enough.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    Cursor,
    Frame0,
    Frame1,
    Frame2,
}

pub(super) const MAX_COMMAND_LEN: usize = size_of::<wire::UpdateCursor>();

/// QEMU refuses to display a frame with a shorter side.
const MIN_FRAME_SIDE: u32 = 16;

const FRAME_SLOTS: &[Slot] = &[Slot::Frame0, Slot::Frame1, Slot::Frame2];
const SLOT_COUNT: usize = 1 + FRAME_SLOTS.len();

/// A command, and the resource that it names, if any.
pub(super) type Command = (CommandType, Option<Slot>);

#[derive(Default)]
pub(super) struct Screen {
    index: u8,
    /// The host's last report.
    pub(super) monitor: DisplayOne,
    resources: [Option<Resource>; SLOT_COUNT],
    /// The frame that is drawn on, and the one that the host displays.
    pub(super) frame: Option<Slot>,
    displayed: Option<Slot>,
    /// The command that is in flight on the control queue.
    pub(super) pending: Option<Command>,
    /// The cursor's position, and its hot spot unless it is hidden. Then those that were last sent.
    pub(super) position: Point,
    pub(super) hot_spot: Option<Point>,
    sent_position: Point,
    sent_hot_spot: Option<Point>,
}

impl Screen {
    pub(super) fn new(index: usize) -> Self {
        Self { index: index as u8, ..Self::default() }
    }

    pub(super) fn monitor_area(&self) -> Result<Option<Rect>, Error> {
        let area = Rect::from(self.monitor.r);
        if self.monitor.enabled.get() == 0 {
            Ok(None)
        } else if area.size().byte_len().is_some() && area.is_within(Size::new(u32::MAX, u32::MAX))
        {
            Ok(Some(area))
        } else {
            Err(GpuError::BadMonitor(Scanout(self.index), area.size()).into())
        }
    }

    /// The size of a frame that fills the monitor.
    #[inline(always)]
    pub(super) fn get_fitted_size(&self) -> Result<Size, Error> {
        let area = self.monitor_area()?.ok_or(GpuError::NoMonitor(Scanout(self.index)))?;
        Ok(Size::new(area.width.max(MIN_FRAME_SIDE), area.height.max(MIN_FRAME_SIDE)))
    }

    /// Whether the host may be reading the pixels in `slot`.
    pub(super) fn is_busy(&self, slot: Option<Slot>) -> bool {
        self.pending == Some((CommandType::Transfer, slot))
    }

    pub(super) fn canvas(&mut self, slot: Option<Slot>) -> Result<Canvas<'_>, Error> {
        let (is_busy, scanout) = (self.is_busy(slot), Scanout(self.index));
        match self.resource_mut(slot) {
            None => Err(GpuError::NoFrame(scanout).into()),
            Some(_) if is_busy => Err(GpuError::Busy.into()),
            Some(resource) => resource.canvas(),
        }
    }

    /// Replaces the frame with one of `size`, which starts with what fits of the old image. It does
    /// nothing while the frame is busy or shared.
    pub(super) fn resize(&mut self, device: &Device, size: Size) -> Result<(), Error> {
        let is_busy = self.is_busy(self.frame);
        let (old_pixels, old_size): (&[u8], _) = match self.resource_mut(self.frame) {
            None => (&[], Size::new(0, 0)),
            Some(Resource { backing: Backing::Owned(pixels), size: old_size, .. })
                if !is_busy && *old_size != size =>
            {
                (pixels, *old_size)
            }
            Some(_) => return Ok(()),
        };
        let mut pixels = allocate_image(device.platform(), size)?;
        copy_image(&mut pixels, size, old_pixels, old_size);
        self.replace_frame(Resource::new(Backing::Owned(pixels), size));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn replace_frame(&mut self, frame: Resource) {
        self.turn_off();
        if let Some(&slot) = FRAME_SLOTS.iter().find(|&&slot| self.resource(slot).is_none()) {
            (self.frame, self.resources[slot as usize]) = (Some(slot), Some(frame));
        }
    }

    /// Damages all of a shared frame, since the driver does not see writes to it.
    pub(super) fn damage_shared_frame(&mut self) {
        if let Some(frame @ Resource { backing: Backing::Shared(_), .. }) =
            self.resource_mut(self.frame)
        {
            frame.damage = frame.size.into();
        }
    }

    pub(super) fn turn_off(&mut self) {
        let slot = self.frame.take();
        self.free_if_unused(slot);
    }

    pub(super) fn show_cursor(&mut self, device: &Device, hot_spot: Point) -> Result<(), Error> {
        if let cursor @ None = &mut self.resources[Slot::Cursor as usize] {
            let pixels = allocate_image(device.platform(), CURSOR_SIZE)?;
            *cursor = Some(Resource::new(Backing::Owned(pixels), CURSOR_SIZE));
        }
        if !self.is_busy(Some(Slot::Cursor)) {
            self.hot_spot = Some(hot_spot);
        }
        Ok(())
    }

    /// The next command for the control queue, which is idle. Commands that free the host's memory
    /// come before those that may fail for lack of it.
    pub(super) fn next_control_command(&self) -> Option<Command> {
        for &slot in FRAME_SLOTS {
            let is_in_use = Some(slot) == self.frame || Some(slot) == self.displayed;
            if !is_in_use && self.resource(slot).is_some() {
                return Some((CommandType::Unref, Some(slot)));
            }
        }
        if self.frame.is_none() && self.displayed.is_some() {
            return Some((CommandType::SetScanout, None));
        }
        if let Some(type_) = self.resource(Slot::Cursor).and_then(Resource::next_upload) {
            return Some((type_, Some(Slot::Cursor)));
        }
        // A new frame is displayed only once the host has its pixels, so a resize does not flicker.
        let type_ = match self.resource(self.frame?)? {
            frame if frame.unflushed.is_empty() => frame.next_upload()?,
            _ if self.frame != self.displayed => CommandType::SetScanout,
            _ => CommandType::Flush,
        };
        Some((type_, self.frame))
    }

    /// The next command for the cursor queue, which is idle.
    pub(super) fn next_cursor_command(&self) -> Option<Command> {
        let cursor = self.resource(Slot::Cursor).filter(|cursor| cursor.next_upload().is_none())?;
        let type_ = if !cursor.unflushed.is_empty() || self.hot_spot != self.sent_hot_spot {
            CommandType::UpdateCursor
        } else if self.position != self.sent_position {
            CommandType::MoveCursor
        } else {
            return None;
        };
        // QEMU hides a cursor that is moved without its resource id.
        Some((type_, self.hot_spot.map(|_| Slot::Cursor)))
    }

    /// Encodes `command`, and sends it on `queue`.
    pub(super) fn send(
        &mut self,
        queue: &mut SerialQueue,
        command @ (type_, slot): Command,
        fence_id: u64,
    ) -> Result<(), Error> {
        let (hdr, padding) = (Header::default(), Le32::default());
        let first_id = 1 + u32::from(self.index) * SLOT_COUNT as u32;
        let resource_id = Le32::new(slot.map_or(0, |slot| first_id + slot as u32));
        let scanout_id = Le32::new(self.index.into());
        let (mut bytes, mut len) = ([0; MAX_COMMAND_LEN], 0);
        let mut encode = |part: &[u8]| {
            len += copy(bytes.get_mut(len..).unwrap_or_default(), part);
        };
        let (position, hot_spot) = (self.position, self.hot_spot.unwrap_or_default());
        let is_cursor_command =
            matches!(type_, CommandType::UpdateCursor | CommandType::MoveCursor);
        match (type_, self.resource_mut(slot)) {
            (CommandType::Create, Some(Resource { size, .. })) => {
                let format = Le32::new(match slot {
                    Some(Slot::Cursor) => ResourceCreate2d::B8G8R8A8_UNORM,
                    _ => ResourceCreate2d::B8G8R8X8_UNORM,
                });
                let (width, height) = (Le32::new(size.width), Le32::new(size.height));
                encode(ResourceCreate2d { hdr, resource_id, format, width, height }.as_bytes());
            }
            (CommandType::AttachBacking, Some(Resource { backing, .. })) => {
                let backing = match backing {
                    Backing::Owned(buffer) => buffer,
                    Backing::Shared(backing) => {
                        backing.send_attach(queue, resource_id)?;
                        self.pending = Some(command);
                        return Ok(());
                    }
                };
                let (addr, nr_entries) = (Le64::new(backing.address().get()), Le32::new(1));
                let length = Le32::new(backing.len() as u32);
                encode(wire::ResourceAttachBacking { hdr, resource_id, nr_entries }.as_bytes());
                encode(wire::MemEntry { addr, length, padding }.as_bytes());
            }
            (CommandType::Transfer, Some(resource)) => {
                let coherence = queue.device().platform().profile().coherence;
                let offset = resource.prepare_transfer(coherence == Coherence::Coherent);
                let (r, offset) = (resource.damage.into(), Le64::new(offset as u64));
                encode(wire::TransferToHost2d { hdr, r, offset, resource_id, padding }.as_bytes());
            }
            (CommandType::SetScanout, resource) => {
                let r = resource.map_or(Rect::default(), |frame| frame.size.into()).into();
                encode(wire::SetScanout { hdr, r, scanout_id, resource_id }.as_bytes());
            }
            (CommandType::Flush, Some(resource)) => {
                let r = resource.unflushed.into();
                encode(wire::ResourceFlush { hdr, r, resource_id, padding }.as_bytes());
            }
            (CommandType::UpdateCursor | CommandType::MoveCursor, _) => {
                let (x, y) = (Le32::new(position.x as u32), Le32::new(position.y as u32));
                let (hot_x, hot_y) = (Le32::new(hot_spot.x as u32), Le32::new(hot_spot.y as u32));
                let cursor = wire::UpdateCursor { hdr, scanout_id, x, y, ..Default::default() };
                encode(wire::UpdateCursor { resource_id, hot_x, hot_y, ..cursor }.as_bytes());
            }
            _ => encode(wire::ResourceUnref { hdr, resource_id, padding }.as_bytes()),
        }
        // One header for every arm takes less code.
        let mut header = Header::new(type_ as u32);
        if type_.is_fenced() {
            (header.flags, header.fence_id) = (Le32::new(Header::FENCE), Le64::new(fence_id));
        }
        copy(&mut bytes, header.as_bytes());
        // QEMU writes no response to a cursor command, so one is complete once it is sent.
        let response_len = if is_cursor_command { 0 } else { size_of::<Header>() };
        queue.send(bytes.get(..len).unwrap_or_default(), response_len)?;
        if !is_cursor_command {
            self.pending = Some(command);
        } else if let Some(cursor) = &mut self.resources[Slot::Cursor as usize] {
            cursor.unflushed = Rect::default();
            (self.sent_position, self.sent_hot_spot) = (self.position, self.hot_spot);
        }
        Ok(())
    }

    /// Records the outcome of the pending command. One that failed is the next command again.
    pub(super) fn complete(&mut self, is_success: bool) {
        let Some((type_, slot)) = self.pending.take() else { return };
        match (type_, self.resource_mut(slot)) {
            _ if !is_success => {}
            (CommandType::SetScanout, _) => self.displayed = slot,
            (CommandType::Create, Some(resource)) => resource.stage = Stage::Created,
            (CommandType::AttachBacking, Some(resource)) => resource.stage = Stage::Attached,
            (CommandType::Transfer, Some(resource)) => {
                resource.stage = Stage::Transferred;
                resource.unflushed = resource.damage;
                resource.damage = Rect::default();
            }
            (CommandType::Flush, Some(resource)) => resource.unflushed = Rect::default(),
            (CommandType::Unref, Some(resource)) => resource.stage = Stage::Private,
            _ => {}
        }
        self.free_if_unused(slot);
    }

    /// Frees a frame that has been replaced, unless the host has it or may be about to.
    fn free_if_unused(&mut self, slot: Option<Slot>) {
        let is_pending = self.pending.is_some_and(|(_, pending)| pending == slot);
        if let Some(index) = slot.filter(|_| slot != self.frame && !is_pending)
            && index != Slot::Cursor
            && let Some(resource @ Some(Resource { stage: Stage::Private, .. })) =
                self.resources.get_mut(index as usize)
        {
            *resource = None;
        }
    }

    fn resource(&self, slot: Slot) -> Option<&Resource> {
        self.resources.get(slot as usize)?.as_ref()
    }

    #[cfg_attr(optimize_for_size, inline(never))]
    pub(super) fn resource_mut(&mut self, slot: Option<Slot>) -> Option<&mut Resource> {
        self.resources.get_mut(slot? as usize)?.as_mut()
    }
}
