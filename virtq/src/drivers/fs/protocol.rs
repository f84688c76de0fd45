//! The framing of FUSE messages.

use crate::queue::Access;
use crate::queue::message::Protocol;
use crate::wire::Wire;
use crate::wire::fs::{InHeader, OutHeader};
use crate::{DeviceType, Error, RequestError};

const OUT_HEADER_LEN: usize = size_of::<OutHeader>();

/// The [`Protocol`] of a request queue, or of the high-priority queue.
#[derive(Debug)]
pub enum Fuse<const IS_HIPRIO: bool> {}

impl<const IS_HIPRIO: bool> Protocol for Fuse<IS_HIPRIO> {
    const DEVICE_TYPE: DeviceType = DeviceType::FS;
    const REPLY_HEADER_LEN: usize = if IS_HIPRIO { 0 } else { OUT_HEADER_LEN };

    fn validate_request(request: &[u8], len: usize) -> Result<(), Error> {
        match InHeader::from_message(request).filter(|(header, _)| header.len.get() as usize == len)
        {
            None => Err(RequestError::FuseLength.into()),
            Some((header, _)) if header.is_hiprio() == IS_HIPRIO => Ok(()),
            Some((header, _)) => Err(RequestError::FuseQueue(header.opcode.get() as u16).into()),
        }
    }

    fn max_reply_len(request: &[u8]) -> usize {
        let Some((header, is_big_endian)) = InHeader::from_message(request) else { return 0 };
        // The offset of `size` in `fuse_read_in`, or in `fuse_getxattr_in`.
        let offset = match header.opcode.get() {
            InHeader::READ | InHeader::READDIR | InHeader::READDIRPLUS => 16,
            InHeader::GETXATTR | InHeader::LISTXATTR => 0,
            _ => return 0,
        };
        request.get(size_of::<InHeader>() + offset..).and_then(<[u8]>::first_chunk).map_or(
            0,
            |&size| {
                let size =
                    if is_big_endian { u32::from_be_bytes(size) } else { u32::from_le_bytes(size) };
                (size as usize).saturating_add(OUT_HEADER_LEN)
            },
        )
    }

    /// One request can change several nodes, so the whole file system is one unit.
    fn get_access(request: &[u8]) -> Access {
        match InHeader::from_message(request).map(|(header, _)| header.opcode.get()) {
            // An `INTERRUPT` ends an abandoned request, so it must not wait for it.
            _ if IS_HIPRIO => Access::NONE,
            Some(
                InHeader::LOOKUP
                | InHeader::GETATTR
                | InHeader::READLINK
                | InHeader::READ
                | InHeader::STATFS
                | InHeader::GETXATTR
                | InHeader::LISTXATTR
                | InHeader::READDIR
                | InHeader::READDIRPLUS
                | InHeader::SETLKW,
            ) => Access { range: 0..1, is_write: false },
            _ => Access { range: 0..1, is_write: true },
        }
    }

    fn validate_reply(request: &[u8], reply: &[u8], used_len: usize) -> Result<usize, Error> {
        let ((request, is_big_endian), reply) = InHeader::from_message(request)
            .zip(OutHeader::from_message(reply))
            .ok_or(Error::BadReply)?;
        let reply = if is_big_endian { reply.swap_bytes() } else { reply };
        let is_in_range = |len: u32| (OUT_HEADER_LEN..=used_len).contains(&(len as usize));
        match reply.len.get() {
            _ if reply.unique != request.unique => Err(Error::BadReply),
            len if is_in_range(len) => Ok(len as usize),
            len if is_in_range(len.swap_bytes()) => Err(Error::ReplyByteOrder),
            _ => Err(Error::BadReply),
        }
    }
}
