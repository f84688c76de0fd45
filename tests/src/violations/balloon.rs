//! Minimal drivers that violate each rule of the balloon.

use virtq::device::{Needs, Setup};
use virtq::queue::{Exchange, Query, Readable, Writable};
use virtq::wire::balloon::{Config, DEFLATEQ, INFLATEQ, MUST_TELL_HOST};
use virtq::wire::{Le32, QueueIndex};
use virtq::{Buffer, DeviceType, Options, field};
use virtq_emu::{BalloonDevice, Machine, Violation, rules};

use super::Case;
use super::stream::send;
use crate::expire_after;

/// Each case violates its rule and no other.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    (rules::BALLOON_CONFIG, || run_steps(&[Step::WriteTarget])),
    (rules::BALLOON_PFN, || send(BalloonDevice::new(), 0, Readable, &[&[0; 6]])),
    (rules::BALLOON_PFN, || send(BalloonDevice::new(), 1, Writable, &[&[0; 4]])),
    (rules::BALLOON_PFN, || send(BalloonDevice::new(), 0, Readable, &[&[0xff; 4]])),
    (rules::BALLOON_ACK, || run_steps(&[Step::Send(DEFLATEQ)])),
    (rules::BALLOON_ACK, || run_steps(&[Step::Send(INFLATEQ), Step::Send(INFLATEQ)])),
    (rules::BALLOON_ACK, || run_steps(&[Step::Send(INFLATEQ), Step::WritePage, Step::Send(DEFLATEQ)])),
    (rules::BALLOON_STATS, || send(BalloonDevice::new(), 2, Readable, &[&[0; 16]])),
    (rules::BALLOON_STATS, || send(BalloonDevice::new(), 2, Writable, &[&[0; 10]])),
    (rules::BALLOON_REPORT, || send(BalloonDevice::new(), 3, Readable, &[&[0; 4096]])),
    (rules::BALLOON_REPORT, || send(BalloonDevice::new(), 3, Writable, &[&[0; 4]])),
];

enum Step {
    /// Sends the one page's frame number on this queue.
    Send(QueueIndex),
    WritePage,
    WriteTarget,
}

fn run_steps(steps: &[Step]) -> Vec<Violation> {
    let machine = Machine::new();
    let emulated = machine.attach_mmio(BalloonDevice::new());
    let needs = Needs { device_type: DeviceType::BALLOON, features: MUST_TELL_HOST, queues: 2 };
    let mut setup =
        Setup::new(emulated.transport(), machine.platform(), needs, Options::new()).unwrap();
    let mut queues = [INFLATEQ, DEFLATEQ].map(|index| Exchange::new(&mut setup, index).unwrap());
    let (device, mut page) =
        (setup.finish().unwrap(), Buffer::new(&machine.platform(), 4096).unwrap());
    let pfn = Le32::new((page.address().get() / 4096) as u32);
    for step in steps {
        match step {
            // A fatal violation fails the call.
            Step::Send(queue) => {
                _ = queues[usize::from(queue.0)]
                    .call(Query::new(&device, pfn, 0).unwrap(), expire_after(100));
            }
            Step::WritePage => page[4095] = 1,
            Step::WriteTarget => device.write_config(field!(Config, num_pages), pfn).unwrap(),
        }
    }
    emulated.violations()
}
