//! An image that the host has a copy of, and the backing that it copies from.

use zerocopy::FromBytes;

use super::canvas::Canvas;
use super::command::CommandType;
use super::framebuffer::SharedBacking;
use crate::dma::{AnyPlatform, Direction, PlatformBox};
use crate::drivers::support::copy;
use crate::wire::gpu::{Pixel, Rect, Size};
use crate::{Buffer, Error, GpuError};

/// What the host has confirmed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Private,
    Created,
    Attached,
    Transferred,
}

pub(super) enum Backing {
    /// Drawn on through a [`Canvas`].
    Owned(Buffer),
    Shared(PlatformBox<dyn SharedBacking>),
}

pub(super) struct Resource {
    pub(super) backing: Backing,
    pub(super) size: Size,
    pub(super) stage: Stage,
    /// What has been drawn and not yet transferred.
    pub(super) damage: Rect,
    /// What has been transferred and not yet displayed.
    pub(super) unflushed: Rect,
}

impl Resource {
    #[inline(always)]
    pub(super) fn new(backing: Backing, size: Size) -> Self {
        let (damage, unflushed) = Default::default();
        Self { backing, size, stage: Stage::Private, damage, unflushed }
    }

    pub(super) fn canvas(&mut self) -> Result<Canvas<'_>, Error> {
        let Backing::Owned(buffer) = &mut self.backing else { return Err(GpuError::Shared.into()) };
        let misaligned = Error::UnusableAddress(buffer.address().get());
        let pixels = <[Pixel]>::mut_from_bytes(buffer).or(Err(misaligned))?;
        Ok(Canvas { pixels, size: self.size, damage: &mut self.damage })
    }

    /// The next command that brings the host's copy up to date.
    pub(super) fn next_upload(&self) -> Option<CommandType> {
        match self.stage {
            Stage::Private => Some(CommandType::Create),
            Stage::Created => Some(CommandType::AttachBacking),
            Stage::Transferred if self.damage.is_empty() => None,
            _ => Some(CommandType::Transfer),
        }
    }

    /// Bounces or cleans the damage, which no descriptor names, and returns its offset in the backing.
    pub(super) fn prepare_transfer(&mut self, is_coherent: bool) -> usize {
        if self.stage == Stage::Attached {
            self.damage = self.size.into();
        }
        let Rect { x, y, width, height } = self.damage;
        match &mut self.backing {
            _ if is_coherent => {}
            Backing::Shared(backing) => backing.sync_for_device(),
            Backing::Owned(buffer) => {
                for y in y..y + height {
                    let (_, rest) = buffer.span().split_at(get_offset(self.size, x, y));
                    let (mut row, _) = rest.split_at(get_offset(self.size, width, 0));
                    row.sync_for_device(Direction::ToDevice);
                }
            }
        }
        get_offset(self.size, x, y)
    }
}

/// Allocates a zeroed image of `size`.
pub(super) fn allocate_image(platform: &AnyPlatform, size: Size) -> Result<Buffer, Error> {
    Buffer::new(platform, size.byte_len().ok_or(GpuError::BadSize(size))? as usize)
}

/// Copies as much of the image `from` as fits in `to`.
pub(super) fn copy_image(to: &mut [u8], to_size: Size, from: &[u8], from_size: Size) {
    for y in 0..to_size.height.min(from_size.height) {
        let row = |size| get_offset(size, 0, y)..get_offset(size, 0, y + 1);
        let to = to.get_mut(row(to_size)).unwrap_or_default();
        copy(to, from.get(row(from_size)).unwrap_or_default());
    }
}

/// The offset in bytes of a pixel in an image of `size`.
fn get_offset(size: Size, x: u32, y: u32) -> usize {
    (y * size.width + x) as usize * size_of::<Pixel>()
}
