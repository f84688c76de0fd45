//! Offering a malformed ring to a device model.

use virtq::Transport;
use virtq::device::Needs;
use virtq::wire::{Notification, QueueIndex, RingFormat, Status};

use super::input::FuzzInput;
use super::machine::RAM;
use crate::guest::malformed::Ring;
use crate::{Attached, Device, Machine};

/// Starts the device with one ring that breaks a rule, kicks it, and resets it. No driver may hold any
/// of the machine's memory.
pub(super) fn offer_malformed_ring<D: Device>(
    needs: Needs,
    device: &Attached<D>,
    machine: &Machine,
    input: &mut FuzzInput<'_>,
) {
    let transport = device.transport();
    if transport.is_legacy() {
        // The catalogue's rings have the modern layout.
        return;
    }
    let format = RingFormat::from_features(transport.offered_features());
    let ring = Ring::random(format, RAM, input.read::<u32>().into()).expect("RAM holds a ring");
    let queue = QueueIndex(u16::from(input.read_u8()) % needs.queues.max(1));
    // SAFETY: the machine belongs to the harness, and has no buffers between drivers.
    unsafe { machine.memory() }.write(ring.address, &ring.bytes).expect("the ring is within RAM");

    let mut status = Status::empty();
    let mut add_status = |bit| {
        status |= bit;
        transport.set_status(status);
    };
    add_status(Status::ACKNOWLEDGE);
    add_status(Status::DRIVER);
    transport.accept_features((ring.features | needs.features) & transport.offered_features());
    add_status(Status::FEATURES_OK);
    // SAFETY: as above, and the device is reset before any buffer is allocated.
    if let Ok(doorbell) = unsafe { transport.enable_queue(queue, &ring.areas) } {
        add_status(Status::DRIVER_OK);
        transport.notify(doorbell, Notification { queue, next_off_wrap: None });
        device.step();
    }
    transport.set_status(Status::empty());
}
