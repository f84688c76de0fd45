//! A function that serves whole messages, for the 9P and file system devices.

use crate::queue::{Chain, Outcome, Writer};
use crate::rules::{Rule, Violation};

type Handler = dyn FnMut(&[u8], &mut Reply<'_, '_>) -> Outcome + Send;

/// The maximum length of a request.
pub(super) const MAX_REQUEST_LEN: u32 = 16 << 20;

/// The driver's reply buffer, for the handler of a [9P](crate::NinePDevice::with_handler) or
/// [file system](crate::FsDevice::with_handler) device.
#[derive(Debug)]
pub struct Reply<'a, 'chain> {
    writer: &'a mut Writer<'chain>,
    /// The total length passed to `write`, whether or not it fitted.
    len: u64,
    capacity: u64,
}

impl Reply<'_, '_> {
    /// The length of the buffer.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Appends `bytes`. A reply that exceeds the capacity stops the device with
    /// [`NINEP_REPLY_ROOM`](crate::rules::NINEP_REPLY_ROOM) or
    /// [`FS_REPLY_CAPACITY`](crate::rules::FS_REPLY_CAPACITY).
    pub fn write(&mut self, bytes: &[u8]) {
        self.len += bytes.len() as u64;
        if self.len <= self.capacity {
            self.writer.write(bytes);
        }
    }
}

/// How a protocol reports a reply that does not fit.
pub(super) struct CapacityRule {
    pub(super) rule: &'static Rule,
    pub(super) hint: &'static str,
}

impl CapacityRule {
    pub(super) fn check(&self, len: u64, capacity: u64) -> Result<(), Violation> {
        if len <= capacity {
            return Ok(());
        }
        let message = format!("a reply needs {len} bytes, and the request has {capacity} writable");
        Err(Violation::new(self.rule, message).with_hint(self.hint))
    }
}

pub(super) struct MessageServer {
    handler: Box<Handler>,
    /// Holds the current request. It only grows, so that later requests need no allocation.
    request_buffer: Vec<u8>,
}

impl MessageServer {
    pub(super) fn new(
        handler: impl FnMut(&[u8], &mut Reply<'_, '_>) -> Outcome + Send + 'static,
    ) -> Self {
        Self { handler: Box::new(handler), request_buffer: Vec::new() }
    }

    /// Serves a request of `len` bytes, of which `header` has been read. `len` is at least the header's length.
    pub(super) fn serve(
        &mut self,
        chain: &mut Chain<'_>,
        header: &[u8],
        len: u32,
        capacity_rule: &CapacityRule,
    ) -> Result<Outcome, Violation> {
        self.request_buffer.resize(self.request_buffer.len().max(len as usize), 0);
        let request = &mut self.request_buffer[..len as usize];
        let (prefix, body) = request.split_at_mut(header.len());
        prefix.copy_from_slice(header);
        chain.reader.read(body);
        let capacity = chain.writer.remaining();
        let mut reply = Reply { writer: &mut chain.writer, len: 0, capacity };
        let outcome = (self.handler)(request, &mut reply);
        capacity_rule.check(reply.len, capacity).map(|()| outcome)
    }
}

/// Adapts a function that returns each reply, or `None` to leave the request pending.
pub(super) fn into_handler(
    mut server: impl FnMut(&[u8]) -> Option<Vec<u8>> + Send,
) -> impl FnMut(&[u8], &mut Reply<'_, '_>) -> Outcome + Send {
    move |request, reply| {
        let Some(bytes) = server(request) else { return Outcome::Later };
        reply.write(&bytes);
        Outcome::Done
    }
}
