//! Minimal drivers that violate each rule of the console, entropy, input and 9P devices.

use virtq::device::{Needs, Setup};
use virtq::queue::{Chain, Readable, Request, Writable};
use virtq::transport::Registers;
use virtq::wire::console::MULTIPORT;
use virtq::wire::{Features, QueueIndex, Width, input, mmio};
use virtq::{Buffer, Input, Options, Queue, field};
use virtq_emu::rules;
use virtq_emu::{
    ConsoleDevice, Device, InputDevice, Interface, Machine, Model, NinePDevice, RngDevice,
    Violation,
};

use super::Case;
use crate::raw_driver::RawDriver;

/// A control message is a port, an event and a value.
const DEVICE_READY: &[u8] = &[0, 0, 0, 0, 0, 0, 1, 0];

/// Each case violates its rule and no other.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    (rules::RNG_REQUEST, || send(RngDevice::seeded(1), 0, Readable, &[&[0; 8]])),
    (rules::CONSOLE_DIRECTION, || send(console(), 0, Readable, &[&[0; 8]])),
    (rules::CONSOLE_DIRECTION, || send(console(), 1, Writable, &[&[0; 8]])),
    (rules::CONSOLE_DIRECTION, || send(console(), 2, Readable, &[&[0; 8]])),
    (rules::CONSOLE_DIRECTION, || send(console(), 3, Writable, &[&[0; 8]])),
    (rules::CONSOLE_DEVICE_READY, || send(console(), 3, Readable, &[&[1, 0, 0, 0, 6, 0, 1, 0]])),
    (rules::CONSOLE_CONTROL, || send(console(), 2, Writable, &[&[0; 7]])),
    (rules::CONSOLE_CONTROL, || send(console(), 3, Readable, &[DEVICE_READY, &[0; 7]])),
    (rules::CONSOLE_CONTROL, || send(console(), 3, Readable, &[DEVICE_READY, &[2, 0, 0, 0, 6, 0, 1, 0]])),
    (rules::CONSOLE_CONTROL, || send(console(), 3, Readable, &[DEVICE_READY, &[1, 0, 0, 0, 1, 0, 1, 0]])),
    (rules::CONSOLE_CONTROL, || send(console(), 3, Readable, &[DEVICE_READY, &[1, 0, 0, 0, 6, 0, 0, 1]])),
    (rules::INPUT_QUERY, write_input_size),
    (rules::INPUT_SELECT, || query_input(&[0])),
    (rules::INPUT_SELECT, || query_input(&[1])),
    (rules::INPUT_EVENTS, || send(InputDevice::mouse(), 0, Readable, &[&[0; 8]])),
    (rules::INPUT_EVENTS, || send(InputDevice::mouse(), 0, Writable, &[&[0; 7]])),
    (rules::INPUT_EVENTS, || send(InputDevice::mouse(), 1, Writable, &[&[0; 8]])),
    (rules::INPUT_EVENTS, || send(InputDevice::mouse(), 1, Readable, &[&[0; 7]])),
    (rules::NINEP_REQUEST, || send(share(), 0, Writable, &[&[7, 0, 0, 0, 120, 0, 0]])),
    (rules::NINEP_REQUEST, || send(share(), 0, SplitBuffer, &[&[[6, 0, 0, 0, 120, 0, 0], [0; 7]].concat()])),
    (rules::NINEP_REQUEST, || send(share(), 0, SplitBuffer, &[&[[0, 0, 0, 7, 120, 0, 0], [0; 7]].concat()])),
    (rules::NINEP_REQUEST, || send(share(), 0, SplitBuffer, &[&[[7, 0, 0, 0, 120, 0, 0, 0], [0; 8]].concat()])),
    (rules::NINEP_REPLY_ROOM, || send(share(), 0, Readable, &[&[7, 0, 0, 0, 120, 0, 0]])),
    (rules::NINEP_REPLY_ROOM, || send(share(), 0, SplitBuffer, &[&[[7, 0, 0, 0, 120, 0, 0], [0; 7]].concat()])),
];

fn write_input_size() -> Vec<Violation> {
    let machine = Machine::new();
    let device = machine.attach_mmio(InputDevice::mouse());
    let mouse = Input::new(device.transport(), machine.platform()).unwrap();
    mouse.device().write_config(field!(input::Config, size), 1).unwrap();
    device.violations()
}

/// Writes 1 at each of the configuration's `offsets`, and reads `size`.
pub fn query_input(offsets: &[usize]) -> Vec<Violation> {
    let interface = Interface::Mmio;
    let driver =
        RawDriver::new(Machine::new(), InputDevice::mouse(), interface, Model::new(interface));
    driver.probe();
    driver.negotiate(Features::VERSION_1);
    offsets.iter().for_each(|offset| driver.registers.write(mmio::CONFIG + offset, Width::Byte, 1));
    driver.registers.read(mmio::CONFIG + 2, Width::Byte);
    driver.device.violations()
}

/// Each of its replies has 8 bytes.
fn share() -> NinePDevice {
    NinePDevice::new("share", |_| Some(vec![8, 0, 0, 0, 121, 0, 0, 0]))
}

/// The first half of a buffer is for the device to read, and the second for it to write.
pub(crate) struct SplitBuffer(pub(crate) Buffer);

impl Request for SplitBuffer {
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let half = self.0.len() / 2;
        let (first, second) = self.0.span().split_at(half);
        chain.readable(first);
        chain.writable(second);
    }
}

fn console() -> ConsoleDevice {
    ConsoleDevice::multiport(2)
}

pub(crate) fn send<R: Request>(
    model: impl Device,
    queue: u16,
    direction: fn(Buffer) -> R,
    messages: &[&[u8]],
) -> Vec<Violation> {
    let needs = Needs { device_type: model.device_type(), features: MULTIPORT, queues: 4 };
    let machine = Machine::new();
    let device = machine.attach_mmio(model);
    let setup = Setup::new(device.transport(), machine.platform(), needs, Options::new());
    let mut setup = setup.unwrap();
    let mut queue = Queue::new(&mut setup, QueueIndex(queue)).unwrap();
    setup.finish().unwrap();
    for message in messages {
        let mut buffer = Buffer::new(&machine.platform(), message.len()).unwrap();
        buffer.copy_from_slice(message);
        queue.submit(direction(buffer)).unwrap();
    }
    queue.kick();
    device.step();
    device.violations()
}
