//! The 2D commands, and the checks on their responses.

use zerocopy::FromBytes;

use crate::wire::gpu::Header;
use crate::{Error, GpuError};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u16)]
pub(super) enum CommandType {
    Create = Header::RESOURCE_CREATE_2D as u16,
    Unref = Header::RESOURCE_UNREF as u16,
    SetScanout = Header::SET_SCANOUT as u16,
    Flush = Header::RESOURCE_FLUSH as u16,
    Transfer = Header::TRANSFER_TO_HOST_2D as u16,
    AttachBacking = Header::RESOURCE_ATTACH_BACKING as u16,
    UpdateCursor = Header::UPDATE_CURSOR as u16,
    MoveCursor = Header::MOVE_CURSOR as u16,
}

impl CommandType {
    /// Whether the driver reuses or frees memory after the response. A device may respond to an
    /// unfenced command before it has executed it.
    pub(super) fn is_fenced(self) -> bool {
        matches!(self, Self::Transfer | Self::Unref)
    }
}

/// Fails unless `response` has the type `expected`, and `fence_id` if there is one.
pub(super) fn validate_response(
    response: &[u8],
    expected: u32,
    fence_id: Option<u64>,
) -> Result<(), Error> {
    // Each command's length is a multiple of 8, so the response can be loaded in aligned words.
    let Ok((words, _)) = <[u64; 3]>::ref_from_prefix(response) else { return Err(Error::BadReply) };
    let header: Header = zerocopy::transmute!(*words);
    let is_executed = fence_id.is_none_or(|id| header.is_fenced() && header.fence_id.get() == id);
    match header.type_.get() {
        type_ if type_ == expected && is_executed => Ok(()),
        Header::ERR_OUT_OF_MEMORY => Err(GpuError::HostMemory.into()),
        type_ @ Header::ERR_UNSPEC..=Header::ERR_INVALID_PARAMETER => {
            Err(GpuError::Refused(type_).into())
        }
        _ => Err(Error::BadReply),
    }
}
