//! The resources, screens and cursors on the host, within a memory limit.

use std::collections::BTreeMap;

use virtq::wire::Le32;
use virtq::wire::gpu::{
    CURSOR_SIZE, Header, MemEntry, Pixel, Point, RawRect, Rect, ResourceCreate2d, ResourceFlush,
    ResourceUnref, SetScanout, Size, TransferToHost2d, UpdateCursor,
};
use zerocopy::IntoBytes;

use super::backing::Backing;
use super::error::CommandError;
use super::picture::{self, Cursor, Picture, PixelConverter};
use crate::memory::{GuestMemory, MemoryError};
use crate::rules::{self, Violation, violation};

/// The bytes charged for a picture's bookkeeping, so that tiny ones reach the limit too.
const OVERHEAD: u64 = 256;

#[derive(Debug)]
pub(super) struct Compositor {
    resources: Resources,
    screens: BTreeMap<u32, Screen>,
    pub(super) cursors: BTreeMap<u32, Cursor>,
    pub(super) limit: u32,
    budget: Budget,
    pub(super) transferred: u64,
}

#[derive(Debug, Default)]
struct Resources(BTreeMap<u32, Resource>);

#[derive(Debug)]
struct Resource {
    picture: Picture,
    format: PixelConverter,
    backing: Option<Backing>,
    /// Whether its last transfer, if it has had one, was fenced.
    is_fenced: Option<bool>,
}

#[derive(Debug)]
struct Screen {
    resource: u32,
    /// The part of the resource that it shows.
    view: Rect,
    picture: Picture,
}

/// The unused part of the memory limit, in bytes.
#[derive(Debug)]
struct Budget(u64);

impl Budget {
    fn reallocate(&mut self, freed: u64, allocated: u64) -> Result<(), CommandError> {
        self.0 = (self.0 + freed).checked_sub(allocated).ok_or(CommandError::OUT_OF_MEMORY)?;
        Ok(())
    }
}

fn picture_cost(size: Size) -> u64 {
    size.byte_len().map_or(u64::MAX, |bytes| u64::from(bytes) + OVERHEAD)
}

impl Resources {
    fn get(&mut self, id: Le32) -> Result<&mut Resource, CommandError> {
        self.0.get_mut(&id.get()).ok_or_else(|| {
            let violation = violation!(
                rules::GPU_RESOURCE,
                "a command names resource {id:?}, which does not exist",
                "make it with RESOURCE_CREATE_2D, and check the reply; a reset destroys them all",
                id
            );
            CommandError::new(Header::ERR_INVALID_RESOURCE_ID, violation)
        })
    }

    /// A resource, and an area that lies within it.
    fn get_area(&mut self, id: Le32, area: RawRect) -> Result<(&mut Resource, Rect), CommandError> {
        let (resource, area) = (self.get(id)?, Rect::from(area));
        let size = resource.picture.size();
        if !area.is_within(size) {
            let violation = violation!(
                rules::GPU_AREA,
                "{area} is not within resource {id:?}, which is {size}",
                "a rectangle is a corner and a size, not two corners; after a resize, make a new resource",
                area,
                id,
                size
            );
            return Err(CommandError::new(Header::ERR_INVALID_PARAMETER, violation));
        }
        Ok((resource, area))
    }
}

fn no_backing(id: Le32) -> CommandError {
    violation!(
        rules::GPU_BACKING,
        "resource {id:?} has no backing",
        "give it one with RESOURCE_ATTACH_BACKING",
        id
    )
    .into()
}

fn memory_error(error: MemoryError) -> CommandError {
    Violation::new(rules::GPU_BACKING, format!("in a backing, {error}"))
        .with_hint("an extent has a device address of 64 bits, not a pointer")
        .into()
}

impl Compositor {
    pub(super) fn new(limit: u32) -> Self {
        let (resources, screens, cursors) = Default::default();
        // No allocation may be larger than `isize::MAX`.
        let budget = Budget(u64::from(limit).min(isize::MAX as u64));
        Self { resources, screens, cursors, limit, budget, transferred: 0 }
    }

    pub(super) fn screen(&self, scanout: u32) -> Option<&Picture> {
        self.screens.get(&scanout).map(|screen| &screen.picture)
    }

    pub(super) fn resource_count(&self) -> usize {
        self.resources.0.len()
    }

    pub(super) fn create_resource(
        &mut self,
        command: ResourceCreate2d,
    ) -> Result<(), CommandError> {
        let (id, size) =
            (command.resource_id.get(), Size::new(command.width.get(), command.height.get()));
        if id == 0 || self.resources.0.contains_key(&id) {
            let violation = violation!(
                rules::GPU_RESOURCE,
                "a new resource has the id {id}, which is taken",
                "0 means no resource, and any other id is taken until its RESOURCE_UNREF",
                id
            );
            return Err(CommandError::new(Header::ERR_INVALID_RESOURCE_ID, violation));
        }
        let Some(format) =
            picture::find_converter(command.format.get()).filter(|_| !Rect::from(size).is_empty())
        else {
            let violation = violation!(
                rules::GPU_RESOURCE,
                "resource {id} is to be {size}, in format {format:?}",
                "it needs at least one pixel, and a format of 1, 2, 3, 4, 67, 68, 121 or 134",
                id,
                size,
                format = command.format
            );
            return Err(CommandError::new(Header::ERR_INVALID_PARAMETER, violation));
        };
        self.budget.reallocate(0, picture_cost(size))?;
        let mut blank = [Pixel::default()];
        format(&mut blank);
        let picture = Picture::new(size, blank[0]);
        self.resources.0.insert(id, Resource { picture, format, backing: None, is_fenced: None });
        Ok(())
    }

    pub(super) fn destroy_resource(
        &mut self,
        ResourceUnref { resource_id: id, .. }: ResourceUnref,
    ) -> Result<(), CommandError> {
        let Resource { picture, backing, .. } = self.resources.get(id)?;
        let mut freed = picture_cost(picture.size()) + backing.as_ref().map_or(0, Backing::cost);
        self.resources.0.remove(&id.get());
        for (_, screen) in self.screens.extract_if(.., |_, screen| screen.resource == id.get()) {
            freed += picture_cost(screen.view.size());
        }
        self.budget.reallocate(freed, 0)
    }

    pub(super) fn attach_backing(
        &mut self,
        id: Le32,
        extents: &[MemEntry],
        memory: &GuestMemory,
    ) -> Result<(), CommandError> {
        let resource = self.resources.get(id)?;
        if resource.backing.is_some() {
            return Err(violation!(
                rules::GPU_BACKING,
                "resource {id:?} has a backing already",
                "take the old one away first, with RESOURCE_DETACH_BACKING",
                id
            )
            .into());
        }
        let backing = Backing::new(extents, memory).map_err(memory_error)?;
        self.budget.reallocate(0, backing.cost())?;
        resource.backing = Some(backing);
        Ok(())
    }

    pub(super) fn detach_backing(
        &mut self,
        ResourceUnref { resource_id: id, .. }: ResourceUnref,
    ) -> Result<(), CommandError> {
        let backing = self.resources.get(id)?.backing.take().ok_or_else(|| no_backing(id))?;
        self.budget.reallocate(backing.cost(), 0)
    }

    pub(super) fn transfer(
        &mut self,
        command: TransferToHost2d,
        memory: &GuestMemory,
    ) -> Result<(), CommandError> {
        let (id, offset) = (command.resource_id, command.offset.get());
        let (Resource { picture, format, backing, is_fenced }, area) =
            self.resources.get_area(id, command.r)?;
        let backing = backing.as_ref().ok_or_else(|| no_backing(id))?;
        if area.is_empty() {
            return Ok(());
        }
        let [stride, width] =
            [picture.size().width, area.width].map(|pixels| u64::from(pixels) * 4);
        let len = u64::from(area.height - 1) * stride + width;
        if offset.checked_add(len).is_none_or(|end| end > backing.len()) {
            return Err(violation!(rules::GPU_BACKING, "{area} takes {len} bytes from offset {offset}, and resource {id:?} has a backing of {backing_len}", "a pixel takes 4 bytes, and the offset is (y * the resource's width + x) * 4", area, len, offset, id, backing_len = backing.len()).into());
        }
        for (y, row) in (0..).zip(picture.rows_mut(area)) {
            backing.read(memory, offset + y * stride, row.as_mut_bytes()).map_err(memory_error)?;
            format(row);
        }
        *is_fenced = Some(command.hdr.is_fenced());
        self.transferred += u64::from(area.width) * u64::from(area.height);
        Ok(())
    }

    pub(super) fn set_scanout(&mut self, command: SetScanout) -> Result<(), CommandError> {
        let (scanout, id) = (command.scanout_id.get(), command.resource_id);
        let freed = self.screens.get(&scanout).map_or(0, |screen| picture_cost(screen.view.size()));
        if id.get() == 0 {
            self.screens.remove(&scanout);
            return self.budget.reallocate(freed, 0);
        }
        let (resource, view) = self.resources.get_area(id, command.r)?;
        if view.is_empty() {
            let violation = violation!(
                rules::GPU_AREA,
                "scanout {scanout} is to show {view}",
                "resource 0 turns it off",
                scanout,
                view
            );
            return Err(CommandError::new(Header::ERR_INVALID_PARAMETER, violation));
        }
        self.budget.reallocate(freed, picture_cost(view.size()))?;
        // A page flip keeps the size, and so the allocation. Otherwise the old one is freed first.
        let reused =
            self.screens.remove(&scanout).filter(|screen| screen.view.size() == view.size());
        let mut picture = reused
            .map_or_else(|| Picture::new(view.size(), Pixel::default()), |screen| screen.picture);
        picture.copy_area(&mut resource.picture, view, view);
        self.screens.insert(scanout, Screen { resource: id.get(), view, picture });
        Ok(())
    }

    pub(super) fn flush(
        &mut self,
        ResourceFlush { resource_id: id, r: area, .. }: ResourceFlush,
    ) -> Result<(), CommandError> {
        let (resource, area) = self.resources.get_area(id, area)?;
        for screen in self.screens.values_mut().filter(|screen| screen.resource == id.get()) {
            screen.picture.copy_area(&mut resource.picture, screen.view, area);
        }
        Ok(())
    }

    /// `note` receives a violation that real devices tolerate.
    pub(super) fn update_cursor(
        &mut self,
        command: UpdateCursor,
        note: impl FnOnce(Violation),
    ) -> Result<(), CommandError> {
        let point = |x: Le32, y: Le32| Point::new(x.get() as i32, y.get() as i32);
        let (scanout, id, position) =
            (command.scanout_id.get(), command.resource_id, point(command.x, command.y));
        if command.hdr.type_.get() == Header::MOVE_CURSOR {
            self.cursors.entry(scanout).and_modify(|cursor| cursor.position = position);
            return Ok(());
        }
        if id.get() == 0 {
            self.cursors.remove(&scanout);
            return Ok(());
        }
        let Resource { picture, is_fenced, .. } = self.resources.get(id)?;
        let invalid_cursor =
            |violation| Err(CommandError::new(Header::ERR_INVALID_PARAMETER, violation));
        match is_fenced {
            _ if picture.size() != CURSOR_SIZE => {
                return invalid_cursor(violation!(
                    rules::GPU_CURSOR,
                    "a cursor's resource {id:?} is {size}",
                    "leave the rest of a 64x64 resource clear",
                    id,
                    size = picture.size()
                ));
            }
            None => {
                return invalid_cursor(violation!(
                    rules::GPU_CURSOR,
                    "a cursor's resource {id:?} has had no transfer",
                    "send TRANSFER_TO_HOST_2D, and wait for its reply: the two queues keep no order",
                    id
                ));
            }
            Some(false) => note(violation!(
                rules::GPU_CURSOR_FENCE,
                "the transfer to a cursor's resource {id:?} had no fence",
                "set FLAG_FENCE on it: otherwise a device may reply before it has copied the image",
                id
            )),
            Some(true) => {}
        }
        let hot_spot = point(command.hot_x, command.hot_y);
        let new_cursor =
            || Cursor { image: Picture::new(CURSOR_SIZE, Pixel::default()), hot_spot, position };
        let cursor = self.cursors.entry(scanout).or_insert_with(new_cursor);
        cursor.image.copy_area(picture, CURSOR_SIZE.into(), CURSOR_SIZE.into());
        (cursor.hot_spot, cursor.position) = (hot_spot, position);
        Ok(())
    }
}
