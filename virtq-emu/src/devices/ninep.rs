//! A 9P transport, with a function as its server.

use std::fmt;

use virtq::wire::ninep::{Config, Header, MOUNT_TAG, REQUESTQ};
use virtq::wire::{ByteOrder, DeviceType, Features, Le16};
use zerocopy::IntoBytes;

pub use super::message_server::Reply;
use super::message_server::{CapacityRule, MAX_REQUEST_LEN, MessageServer, into_handler};
use super::{ConfigRules, Device, Queues};
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

const REPLY_CAPACITY: CapacityRule = CapacityRule {
    rule: rules::NINEP_REPLY_ROOM,
    hint: "follow the message with WRITE descriptors; the `msize` of `Rversion` is enough",
};

/// The longest mount tag that every transport's configuration space can hold.
const MAX_TAG_LEN: usize = 128;

/// A 9P device, with a function for its server.
///
/// ```
/// use virtq::ninep::{Header, NineP};
/// use virtq::Spin;
/// use virtq_emu::devices::ninep::message;
/// use virtq_emu::{Machine, NinePDevice};
///
/// // Every request fails, with an `Rlerror` of `EIO`.
/// let failing = |request: &[u8]| Some(message(7, Header::from_message(request)?.tag(), &[5, 0, 0, 0]));
/// let machine = Machine::new();
/// let device = machine.attach_mmio(NinePDevice::new("share", failing));
///
/// let mut share = NineP::new(device.transport(), machine.platform())?;
/// let mut reply = [0; 11];
/// share.request(&message(120, 9, &[0; 4]), &mut reply, Spin)?;
/// assert_eq!(reply, [11, 0, 0, 0, 7, 9, 0, 5, 0, 0, 0]);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct NinePDevice {
    mount_tag: Vec<u8>,
    server: MessageServer,
}

/// A 9P message: its [`Header`], and then `body`.
pub fn message(kind: u8, tag: u16, body: &[u8]) -> Vec<u8> {
    let size = (size_of::<Header>() + body.len()).try_into().unwrap_or(u32::MAX);
    [Header::new(size, kind, tag).as_bytes(), body].concat()
}

impl NinePDevice {
    /// The maximum length of a request.
    pub const MAX_REQUEST: u32 = MAX_REQUEST_LEN;

    /// `server` receives each request as a whole message, and its reply is sent unchecked. If it
    /// returns `None`, that request and those behind it stay pending until the device is next polled.
    ///
    /// # Panics
    ///
    /// If `mount_tag` is longer than 128 bytes.
    #[track_caller]
    pub fn new(
        mount_tag: impl Into<Vec<u8>>,
        server: impl FnMut(&[u8]) -> Option<Vec<u8>> + Send + 'static,
    ) -> Self {
        Self::with_handler(mount_tag, into_handler(server))
    }

    /// As [`new`](Self::new), with no allocation or extra copy for a reply: `handler` writes it to
    /// the driver's buffer, or returns [`Outcome::Later`].
    ///
    /// ```
    /// use virtq::{NineP, Spin};
    /// use virtq_emu::devices::ninep::message;
    /// use virtq_emu::queue::Outcome;
    /// use virtq_emu::{Machine, NinePDevice};
    ///
    /// let echo = NinePDevice::with_handler("share", |request, reply| {
    ///     reply.write(request);
    ///     Outcome::Done
    /// });
    /// let machine = Machine::new();
    /// let device = machine.attach_mmio(echo);
    /// let mut share = NineP::new(device.transport(), machine.platform())?;
    /// assert_eq!(share.request(&message(120, 9, &[0; 4]), &mut [0; 64], Spin)?, 11);
    /// # Ok::<(), virtq::Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `mount_tag` is longer than 128 bytes.
    #[track_caller]
    pub fn with_handler(
        mount_tag: impl Into<Vec<u8>>,
        handler: impl FnMut(&[u8], &mut Reply<'_, '_>) -> Outcome + Send + 'static,
    ) -> Self {
        let mount_tag = mount_tag.into();
        let len = mount_tag.len();
        assert!(len <= MAX_TAG_LEN, "a mount tag has up to {MAX_TAG_LEN} bytes, not {len}");
        Self { mount_tag, server: MessageServer::new(handler) }
    }

    /// Replaces the server.
    pub fn set_server(&mut self, server: impl FnMut(&[u8]) -> Option<Vec<u8>> + Send + 'static) {
        self.server = MessageServer::new(into_handler(server));
    }

    fn handle_request(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        let header = read_header(chain)?;
        REPLY_CAPACITY.check(size_of::<Header>() as u64, chain.writer.remaining())?;
        self.server.serve(chain, header.as_bytes(), header.size(), &REPLY_CAPACITY)
    }

    fn build_config_header(&self, order: ByteOrder) -> Config {
        order.convert(Config { tag_len: Le16::new(self.mount_tag.len() as u16) })
    }
}

fn read_header(chain: &mut Chain<'_>) -> Result<Header, Violation> {
    let readable = chain.reader.remaining();
    const HINT: &str = "a message starts with size[4] type[1] tag[2]; the size counts itself, and is little-endian";
    let Some(header) = chain.reader.read_value::<Header>() else {
        return Err(violation!(
            rules::NINEP_REQUEST,
            "a request has {readable} readable bytes",
            "{HINT}",
            readable
        ));
    };
    let size = header.size();
    let mismatch = || {
        violation!(
            rules::NINEP_REQUEST,
            "a request of {readable} readable bytes has the size {size}",
            "{HINT}",
            readable,
            size
        )
    };
    if !(size_of::<Header>() as u64..=readable).contains(&size.into()) {
        return Err(mismatch());
    } else if size > NinePDevice::MAX_REQUEST {
        let message = format!("a request has {size} bytes, and this device takes 16 MiB");
        return Err(Violation::new(rules::NINEP_REQUEST, message));
    } else if u64::from(size) < readable {
        chain.note(mismatch());
    }
    Ok(header)
}

impl Device for NinePDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::NINE_P
    }

    fn features(&self) -> Features {
        MOUNT_TAG
    }

    fn config_rules(&self) -> ConfigRules {
        ConfigRules::new::<Config>()
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        [self.build_config_header(order).as_bytes(), &self.mount_tag].concat()
    }

    fn config_equals(&self, bytes: &[u8], order: ByteOrder) -> bool {
        bytes.strip_prefix(self.build_config_header(order).as_bytes()) == Some(&self.mount_tag)
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(REQUESTQ, |chain| self.handle_request(chain))
    }
}

impl fmt::Debug for NinePDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NinePDevice(\"{}\")", self.mount_tag.escape_ascii())
    }
}
