//! What a queue knows of the protocol that it carries.

use crate::queue::ring::Access;
use crate::{DeviceType, Error};

/// The framing of a protocol. Each `request` or `reply` argument is the start of a message: the bytes before
/// any scattered data.
pub trait Protocol: 'static {
    /// The device type, for the log.
    const DEVICE_TYPE: DeviceType;

    /// The minimum length of a reply buffer. It is 0 if requests need no reply.
    const REPLY_HEADER_LEN: usize;

    /// Rejects a request of `len` bytes in total that would make the device stop.
    fn validate_request(request: &[u8], len: usize) -> Result<(), Error>;

    /// The length of the longest successful reply, if the request states it, as a read does. Otherwise 0.
    fn max_reply_len(request: &[u8]) -> usize;

    /// The writable bytes that the device requires, however short the reply is.
    fn min_reply_capacity(request: &[u8]) -> usize {
        Self::max_reply_len(request)
    }

    /// How the request is ordered after those that timed out or were cancelled.
    fn get_access(request: &[u8]) -> Access;

    /// Checks a reply whose `used_len` is not 0, and returns its total length, which is at most that.
    fn validate_reply(request: &[u8], reply: &[u8], used_len: usize) -> Result<usize, Error>;
}

/// Checks a request of `len` bytes in total, with `reply_len` contiguous bytes for the start of its reply.
pub(super) fn validate_request<P: Protocol>(
    request: &[u8],
    len: usize,
    reply_len: usize,
) -> Result<(), Error> {
    P::validate_request(request, len)?;
    if reply_len < P::REPLY_HEADER_LEN {
        return Err(Error::BufferTooSmall { needed: P::REPLY_HEADER_LEN });
    }
    Ok(())
}
