//! The framing of 9P messages.

use crate::queue::Access;
use crate::queue::message::Protocol;
use crate::wire::ninep::Header;
use crate::{DeviceType, Error, RequestError};

const HEADER_LEN: usize = size_of::<Header>();

// Message types of 9P2000 and 9P2000.L.
const TREADDIR: u8 = 40;
const TLOCK: u8 = 52;
const TVERSION: u8 = 100;
const TFLUSH: u8 = 108;
const TREAD: u8 = 116;

/// The [`Protocol`] of a [`NineP`](super::NineP).
#[derive(Debug)]
pub enum NinePProtocol {}

fn get_type(message: &[u8]) -> Option<u8> {
    Header::from_message(message).map(|header| header.type_)
}

impl Protocol for NinePProtocol {
    const DEVICE_TYPE: DeviceType = DeviceType::NINE_P;
    const REPLY_HEADER_LEN: usize = HEADER_LEN;

    fn validate_request(request: &[u8], len: usize) -> Result<(), Error> {
        let is_valid =
            Header::from_message(request).is_some_and(|header| header.size() as usize == len);
        is_valid.then_some(()).ok_or(RequestError::MessageSize.into())
    }

    fn max_reply_len(request: &[u8]) -> usize {
        // size[4] type[1] tag[2] fid[4] offset[8] count[4]. The reply has a header, count[4] and the data.
        match (get_type(request), request.get(19..).map(<[u8; 4]>::try_from)) {
            (Some(TREAD | TREADDIR), Some(Ok(count))) => {
                (u32::from_le_bytes(count) as usize).saturating_add(HEADER_LEN + 4)
            }
            _ => 0,
        }
    }

    /// QEMU requires space for all of a `Tread`, however short the file.
    fn min_reply_capacity(request: &[u8]) -> usize {
        if get_type(request) == Some(TREAD) { Self::max_reply_len(request) } else { 0 }
    }

    /// Any two fids may name one file, so the whole share is one unit.
    fn get_access(request: &[u8]) -> Access {
        match get_type(request) {
            // These end an abandoned request, so they must not wait for it.
            Some(TFLUSH | TVERSION) => Access::NONE,
            // These can block indefinitely, and change no file.
            Some(TREAD | TREADDIR | TLOCK) => Access { range: 0..1, is_write: false },
            _ => Access { range: 0..1, is_write: true },
        }
    }

    fn validate_reply(request: &[u8], reply: &[u8], used_len: usize) -> Result<usize, Error> {
        let (request, reply) = Header::from_message(request)
            .zip(Header::from_message(reply))
            .ok_or(Error::BadReply)?;
        // A legacy device may report the whole buffer as written, so a shorter message is valid.
        let len = reply.size() as usize;
        let is_valid = (HEADER_LEN..=used_len).contains(&len) && reply.tag == request.tag;
        is_valid.then_some(len).ok_or(Error::BadReply)
    }
}
