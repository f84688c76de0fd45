//! A virtio-fs transport, with a function as its FUSE server.

use std::fmt;

use virtq::wire::fs::{Config, HIPRIO, InHeader, OutHeader};
use virtq::wire::{ByteOrder, DeviceType, Le32, QueueIndex, Wire};
use zerocopy::IntoBytes;

pub use super::message_server::Reply;
use super::message_server::{CapacityRule, MAX_REQUEST_LEN, MessageServer, into_handler};
use super::{ConfigRules, Device, Queues};
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

const REPLY_CAPACITY: CapacityRule = CapacityRule {
    rule: rules::FS_REPLY_CAPACITY,
    hint: "follow the request with WRITE descriptors for `fuse_out_header` and the longest reply",
};

/// A file system device, with a function for its server. [`virtq::fs`] has an example.
pub struct FsDevice {
    config: Config,
    server: MessageServer,
    /// Whether the last `FUSE_INIT` was big-endian, if there has been one.
    is_session_big_endian: Option<bool>,
}

/// The reply to `request`, in its byte order: an [`OutHeader`], and then `body`. It is empty for a high-priority
/// request, and `None` if `request` has no header.
pub fn encode_reply(request: &[u8], errno: u32, body: &[u8]) -> Option<Vec<u8>> {
    let (request, is_big_endian) = InHeader::from_message(request)?;
    if request.is_hiprio() {
        return Some(Vec::new());
    }
    let len = (size_of::<OutHeader>() + body.len()).try_into().unwrap_or(u32::MAX);
    let header = OutHeader {
        len: Le32::new(len),
        error: Le32::new(errno.wrapping_neg()),
        unique: request.unique,
    };
    Some([(if is_big_endian { header.swap_bytes() } else { header }).as_bytes(), body].concat())
}

impl FsDevice {
    /// `server` receives each request of every queue as a whole message, and its reply is sent unchecked. If it
    /// returns `None`, that request and those behind it in its queue stay pending until the device is next polled.
    ///
    /// # Panics
    ///
    /// If `tag` is longer than 36 bytes.
    #[track_caller]
    pub fn new(
        tag: impl AsRef<[u8]>,
        server: impl FnMut(&[u8]) -> Option<Vec<u8>> + Send + 'static,
    ) -> Self {
        Self::with_handler(tag, into_handler(server))
    }

    /// As [`new`](Self::new), with a handler like that of
    /// [`NinePDevice::with_handler`](crate::NinePDevice::with_handler).
    ///
    /// # Panics
    ///
    /// If `tag` is longer than 36 bytes.
    #[track_caller]
    pub fn with_handler(
        tag: impl AsRef<[u8]>,
        handler: impl FnMut(&[u8], &mut Reply<'_, '_>) -> Outcome + Send + 'static,
    ) -> Self {
        let (tag, mut config) =
            (tag.as_ref(), Config { num_request_queues: Le32::new(1), ..Config::default() });
        let fits = tag.write_to_prefix(&mut config.tag).is_ok();
        assert!(fits, "a tag has up to 36 bytes, not {}", tag.len());
        Self { config, server: MessageServer::new(handler), is_session_big_endian: None }
    }

    /// Gives the device `count` request queues, at most 63. The standard forbids 0, which is for testing a
    /// driver's error handling.
    #[must_use]
    pub fn with_queues(mut self, count: u16) -> Self {
        self.config.num_request_queues = Le32::new(count.min(63).into());
        self
    }

    /// Replaces the server.
    pub fn set_server(&mut self, server: impl FnMut(&[u8]) -> Option<Vec<u8>> + Send + 'static) {
        self.server = MessageServer::new(into_handler(server));
    }

    fn handle_request(
        &mut self,
        queue: QueueIndex,
        chain: &mut Chain<'_>,
    ) -> Result<Outcome, Violation> {
        let (readable, mut bytes) = (chain.reader.remaining(), [0; size_of::<InHeader>()]);
        let read_len = chain.reader.read(&mut bytes);
        let Some((header, is_big_endian)) = InHeader::from_message(&bytes[..read_len]) else {
            return Err(violation!(
                rules::FS_REQUEST,
                "a request has {readable} readable bytes",
                "a request starts with the 40 bytes of `fuse_in_header`",
                readable
            ));
        };
        let (len, opcode) = (header.len.get(), header.opcode.get());
        if u64::from(len) != readable {
            return Err(violation!(
                rules::FS_REQUEST,
                "a request of {readable} readable bytes has the len {len}",
                "`len` counts the header and all data, in the byte order of `opcode`",
                readable,
                len
            ));
        } else if len > MAX_REQUEST_LEN {
            return Err(violation!(
                rules::FS_REQUEST,
                "a request has {len} bytes, and this device takes 16 MiB",
                len
            ));
        }
        if header.is_hiprio() != (queue == HIPRIO) {
            chain.note(violation!(
                rules::FS_HIPRIO,
                "opcode {opcode} is on the wrong queue",
                "queue 0 takes FORGET, BATCH_FORGET and INTERRUPT; the first request queue is 1",
                opcode
            ));
        }
        if opcode == InHeader::INIT {
            self.is_session_big_endian = Some(is_big_endian);
        } else if self.is_session_big_endian.is_none() {
            chain.note(violation!(
                rules::FS_SESSION,
                "opcode {opcode} comes before FUSE_INIT",
                opcode
            ));
        } else if self.is_session_big_endian != Some(is_big_endian) {
            chain.note(violation!(
                rules::FS_SESSION,
                "opcode {opcode} is not in the byte order of FUSE_INIT",
                opcode
            ));
        }
        if !header.is_hiprio() {
            REPLY_CAPACITY.check(size_of::<OutHeader>() as u64, chain.writer.remaining())?;
        }
        self.server.serve(chain, &bytes, len, &REPLY_CAPACITY)
    }
}

impl Device for FsDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::FS
    }

    fn queue_count(&self) -> u16 {
        self.config.num_request_queues.get() as u16 + 1
    }

    fn config_rules(&self) -> ConfigRules {
        ConfigRules::new::<Config>().read_only(
            0..size_of::<Config>(),
            rules::FS_CONFIG,
            "no field is writable",
        )
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        order.convert(self.config).as_bytes().into()
    }

    fn config_equals(&self, bytes: &[u8], order: ByteOrder) -> bool {
        order.convert(self.config).as_bytes() == bytes
    }

    fn reset(&mut self) {
        self.is_session_big_endian = None;
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        (0..self.queue_count())
            .map(QueueIndex)
            .try_for_each(|queue| queues.serve(queue, |chain| self.handle_request(queue, chain)))
    }
}

impl fmt::Debug for FsDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tag = self.config.tag.split(|&byte| byte == 0).next().unwrap_or_default();
        write!(f, "FsDevice(\"{}\")", tag.escape_ascii())
    }
}
