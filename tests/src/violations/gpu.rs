//! A driver that sends a display arbitrary commands, and minimal sequences that violate each rule.

use virtq::device::{Needs, Setup};
use virtq::queue::{Exchange, Readable, Writable};
use virtq::wire::gpu::{Config, Header as H};
use virtq::wire::{Le32, QueueIndex};
use virtq::{Buffer, DeviceType, Features, Options, Spin, field};
use virtq_emu::rules;
use virtq_emu::{Attached, GpuDevice, Machine, Violation};

use super::Case;

/// A command's kind, and the 32-bit words that follow its header.
pub type Command<'a> = (u32, &'a [u32]);

/// It shares no code with the real driver, and fences nothing.
pub struct RawGpuDriver {
    /// The host side of the device.
    pub device: Attached<GpuDevice>,
    queues: [Exchange<(Readable, Option<Writable>)>; 2],
    backings: Vec<Buffer>,
}

impl RawGpuDriver {
    /// Sets `model` up.
    pub fn new(model: GpuDevice) -> Self {
        let machine = Machine::new();
        let device = machine.attach_mmio(model);
        let needs = Needs { device_type: DeviceType::GPU, features: Features::empty(), queues: 2 };
        let setup = Setup::new(device.transport(), machine.platform(), needs, Options::new());
        let mut setup = setup.unwrap();
        let queues = [0, 1].map(|index| Exchange::new(&mut setup, QueueIndex(index)).unwrap());
        setup.finish().unwrap();
        Self { device, queues, backings: Vec::new() }
    }

    /// Sends a command to its own queue, and returns the kind of reply.
    pub fn send(&mut self, command: Command<'_>) -> u32 {
        self.send_to(usize::from(command.0 >= H::UPDATE_CURSOR), command, 408)
    }

    /// Attaches a backing to `resource`, with an entry for each of `segments`.
    pub fn attach(&mut self, resource: u32, segments: &[&[u8]]) -> u32 {
        let mut words = vec![resource, segments.len() as u32];
        for segment in segments {
            let buffer = self.buffer(segment);
            let address = buffer.address().get();
            words.extend([address as u32, (address >> 32) as u32, segment.len() as u32, 0]);
            self.backings.push(buffer);
        }
        self.send((H::RESOURCE_ATTACH_BACKING, &words))
    }

    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = Buffer::new(self.queues[0].device().platform(), bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    fn send_to(&mut self, queue: usize, (kind, words): Command<'_>, reply_len: usize) -> u32 {
        let words = [&[kind, 0, 0, 0, 0, 0], words].concat();
        let request =
            self.buffer(&Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())));
        let reply = (reply_len != 0).then(|| Writable(self.buffer(&vec![0; reply_len])));
        let (_, reply) = self.queues[queue].call((Readable(request), reply), Spin).unwrap().request;
        reply.map_or(0, |reply| u32::from_le_bytes(*reply.0.first_chunk().unwrap()))
    }
}

/// Resource 1 is 8x4 and resource 2 is 64x64, each with a backing. Resource 3 has none.
fn violate_with(violate: impl FnOnce(&mut RawGpuDriver)) -> Vec<Violation> {
    let mut driver = RawGpuDriver::new(GpuDevice::new(8, 4));
    for [id, width, height] in [[1, 8, 4], [2, 64, 64], [3, 1, 1]] {
        driver.send((H::RESOURCE_CREATE_2D, &[id, 1, width, height]));
    }
    driver.attach(1, &[&[0; 8 * 4 * 4]]);
    driver.attach(2, &[&[0; 64 * 64 * 4]]);
    driver.device.assert_no_violations();
    violate(&mut driver);
    driver.device.violations()
}

/// Checks that the last command gets `reply`.
fn send(commands: &[Command<'_>], reply: u32) -> Vec<Violation> {
    violate_with(|driver| {
        assert_eq!(commands.iter().fold(0, |_, &command| driver.send(command)), reply)
    })
}

fn write_events(driver: &mut RawGpuDriver) {
    driver.queues[0].device().write_config(field!(Config, events_read), Le32::new(0)).unwrap();
}

const MAX: u32 = u32::MAX;

/// Each case violates its rule and no other.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    (rules::GPU_EVENTS, || violate_with(write_events)),
    (rules::GPU_REQUEST, || send(&[(0x108, &[0, 0])], H::ERR_UNSPEC)),
    (rules::GPU_REQUEST, || violate_with(|driver| assert_eq!(driver.send_to(0, (H::GET_EDID, &[0, 0]), 1056), H::ERR_UNSPEC))),
    (rules::GPU_REQUEST, || send(&[(H::RESOURCE_CREATE_2D, &[4, 1, 8])], H::ERR_UNSPEC)),
    (rules::GPU_REQUEST, || send(&[(H::RESOURCE_ATTACH_BACKING, &[3, 1])], H::ERR_UNSPEC)),
    (rules::GPU_REQUEST, || violate_with(|driver| _ = driver.send_to(0, (H::GET_DISPLAY_INFO, &[]), 407))),
    (rules::GPU_REQUEST, || violate_with(|driver| _ = driver.send_to(0, (H::RESOURCE_UNREF, &[1, 0]), 0))),
    (rules::GPU_REQUEST, || violate_with(|driver| _ = driver.send_to(0, (H::MOVE_CURSOR, &[0; 8]), 24))),
    (rules::GPU_REQUEST, || violate_with(|driver| _ = driver.send_to(1, (H::RESOURCE_UNREF, &[1, 0]), 24))),
    (rules::GPU_RESOURCE, || send(&[(H::RESOURCE_CREATE_2D, &[0, 1, 8, 8])], H::ERR_INVALID_RESOURCE_ID)),
    (rules::GPU_RESOURCE, || send(&[(H::RESOURCE_CREATE_2D, &[1, 1, 8, 8])], H::ERR_INVALID_RESOURCE_ID)),
    (rules::GPU_RESOURCE, || send(&[(H::RESOURCE_CREATE_2D, &[4, 0, 8, 8])], H::ERR_INVALID_PARAMETER)),
    (rules::GPU_RESOURCE, || send(&[(H::RESOURCE_CREATE_2D, &[4, 1, 0, 8])], H::ERR_INVALID_PARAMETER)),
    (rules::GPU_RESOURCE, || send(&[(H::RESOURCE_UNREF, &[1, 0]), (H::RESOURCE_FLUSH, &[0, 0, 1, 1, 1, 0])], H::ERR_INVALID_RESOURCE_ID)),
    (rules::GPU_BACKING, || send(&[(H::RESOURCE_ATTACH_BACKING, &[1, 0])], H::ERR_UNSPEC)),
    (rules::GPU_BACKING, || send(&[(H::RESOURCE_ATTACH_BACKING, &[3, MAX])], H::ERR_UNSPEC)),
    (rules::GPU_BACKING, || send(&[(H::RESOURCE_ATTACH_BACKING, &[3, 1, 0x1000, 0, 4, 0])], H::ERR_UNSPEC)),
    (rules::GPU_BACKING, || send(&[(H::RESOURCE_ATTACH_BACKING, &[3, 1, MAX, MAX, MAX, 0])], H::ERR_UNSPEC)),
    (rules::GPU_BACKING, || send(&[(H::RESOURCE_DETACH_BACKING, &[3, 0])], H::ERR_UNSPEC)),
    (rules::GPU_BACKING, || send(&[(H::RESOURCE_DETACH_BACKING, &[1, 0]), (H::TRANSFER_TO_HOST_2D, &[0, 0, 1, 1, 0, 0, 1, 0])], H::ERR_UNSPEC)),
    (rules::GPU_BACKING, || send(&[(H::TRANSFER_TO_HOST_2D, &[0, 0, 8, 4, 1, 0, 1, 0])], H::ERR_UNSPEC)),
    (rules::GPU_BACKING, || send(&[(H::TRANSFER_TO_HOST_2D, &[0, 0, 1, 1, MAX, MAX, 1, 0])], H::ERR_UNSPEC)),
    (rules::GPU_AREA, || send(&[(H::TRANSFER_TO_HOST_2D, &[1, 0, 8, 4, 0, 0, 1, 0])], H::ERR_INVALID_PARAMETER)),
    (rules::GPU_AREA, || send(&[(H::RESOURCE_FLUSH, &[0, 2, 1, MAX, 1, 0])], H::ERR_INVALID_PARAMETER)),
    (rules::GPU_AREA, || send(&[(H::SET_SCANOUT, &[0, 0, 8, 5, 0, 1])], H::ERR_INVALID_PARAMETER)),
    (rules::GPU_AREA, || send(&[(H::SET_SCANOUT, &[0, 0, 0, 0, 0, 1])], H::ERR_INVALID_PARAMETER)),
    (rules::GPU_SCANOUT, || send(&[(H::SET_SCANOUT, &[0, 0, 8, 4, 1, 1])], H::ERR_INVALID_SCANOUT_ID)),
    (rules::GPU_SCANOUT, || send(&[(H::MOVE_CURSOR, &[1, 0, 0, 0, 0, 0, 0, 0])], H::ERR_INVALID_SCANOUT_ID)),
    (rules::GPU_CURSOR, || send(&[(H::UPDATE_CURSOR, &[0, 0, 0, 0, 1, 0, 0, 0])], H::ERR_INVALID_PARAMETER)),
    (rules::GPU_CURSOR, || send(&[(H::UPDATE_CURSOR, &[0, 0, 0, 0, 2, 0, 0, 0])], H::ERR_INVALID_PARAMETER)),
    (rules::GPU_CURSOR_FENCE, || send(&[(H::TRANSFER_TO_HOST_2D, &[0, 0, 64, 64, 0, 0, 2, 0]), (H::UPDATE_CURSOR, &[0, 0, 0, 0, 2, 0, 0, 0])], H::OK_NODATA)),
];
