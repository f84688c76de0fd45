//! Device models for tests of the code under every driver.

use virtq::device::{Needs, Setup};
use virtq::queue::{Completion, Readable, Writable};
use virtq::wire::{ByteOrder, Le32, Le64, QueueIndex, blk};
use virtq::zerocopy::IntoBytes;
use virtq::{Buffer, DeviceType, Features, Options, Platform, Transport};
use virtq_emu::devices::Queues;
use virtq_emu::queue::Outcome;
use virtq_emu::{Device, Violation};

/// Completes each request, on any of its queues, with the request's first four bytes.
pub struct EchoDevice;

impl EchoDevice {
    /// A device id that the standard does not assign.
    pub const TYPE: DeviceType = DeviceType(200);
    /// The number of queues.
    pub const QUEUES: u16 = 3;
}

impl Device for EchoDevice {
    fn device_type(&self) -> DeviceType {
        Self::TYPE
    }

    fn queue_count(&self) -> u16 {
        Self::QUEUES
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        (0..Self::QUEUES).try_for_each(|index| {
            queues.serve(QueueIndex(index), |chain| {
                let mut bytes = [0; 4];
                chain.reader.read(&mut bytes);
                chain.writer.write(&bytes);
                Ok(Outcome::Done)
            })
        })
    }
}

/// Negotiates features with an [`EchoDevice`].
pub fn start_setup(transport: impl Transport, platform: impl Platform, options: Options) -> Setup {
    let device_type = transport.device_type();
    let needs = Needs { device_type, features: Features::empty(), queues: EchoDevice::QUEUES };
    Setup::new(transport, platform, needs, options).unwrap()
}

/// A number, and a buffer for its echo.
pub type EchoRequest = (Readable, Writable);

/// Allocates a request that holds `number`.
pub fn create_echo_request<P: Platform + Clone>(platform: &P, number: u32) -> EchoRequest {
    let [mut request, reply] = [4; 2].map(|len| Buffer::new(platform, len).unwrap());
    request.copy_from_slice(&number.to_le_bytes());
    (Readable(request), Writable(reply))
}

/// Asserts that the reply equals the request, and returns the number in it.
#[track_caller]
pub fn check_echo(done: Completion<EchoRequest>) -> u32 {
    let (Readable(request), Writable(reply)) = done.request;
    assert_eq!((done.written.get(), &*reply), (Ok(4), &*request));
    u32::from_le_bytes(reply[..].try_into().unwrap())
}

/// A device that serves requests only while `is_running` is set.
pub struct PausableDevice<D> {
    /// The wrapped device.
    pub inner: D,
    /// Whether it serves requests.
    pub is_running: bool,
    /// Whether its next step sets `DEVICE_NEEDS_RESET`.
    pub should_fail: bool,
}

impl<D> PausableDevice<D> {
    /// Wraps `inner`, paused.
    pub fn paused(inner: D) -> Self {
        Self { inner, is_running: false, should_fail: false }
    }
}

impl<D: Device> Device for PausableDevice<D> {
    fn device_type(&self) -> DeviceType {
        self.inner.device_type()
    }

    fn features(&self) -> Features {
        self.inner.features()
    }

    fn queue_count(&self) -> u16 {
        self.inner.queue_count()
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        self.inner.config(order)
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        if self.should_fail {
            return Err(Violation::new(virtq_emu::rules::BLK_REQUEST, "should_fail is set"));
        }
        if self.is_running { self.inner.serve(queues) } else { Ok(()) }
    }
}

/// A disk that reads as zeroes, with any configuration and status byte.
pub struct StubDisk {
    /// In sectors.
    pub capacity: u64,
    /// In bytes.
    pub block_size: u32,
    /// `None` leaves the status byte alone.
    pub status: Option<u8>,
}

impl StubDisk {
    /// A conforming disk of 1024 sectors.
    pub const DEFAULT: Self = Self { capacity: 1024, block_size: 512, status: Some(blk::S_OK) };
}

impl Device for StubDisk {
    fn device_type(&self) -> DeviceType {
        DeviceType::BLOCK
    }

    fn features(&self) -> Features {
        blk::BLK_SIZE
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        let (capacity, block_size) = (Le64::new(self.capacity), Le32::new(self.block_size));
        order
            .convert(blk::Config { capacity, blk_size: block_size, ..Default::default() })
            .as_bytes()
            .to_vec()
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(QueueIndex(0), |chain| {
            chain.writer.write_zeroes(chain.writer.remaining() - 1);
            chain.writer.write(self.status.as_slice());
            Ok(Outcome::Done)
        })
    }
}
